"""Builds a response's output items from the blocks of a chat's output, one item for each block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton_router.api.json_chunks import EncodedArray
from baton_router.api.openai_responses.custom_input import CustomInputDecoder
from baton_router.api.openai_responses.input_items import Item, pack_reasoning, text_part
from baton_router.api.openai_responses.store import item_id
from baton_router.api.openai_responses.tools import ToolTable
from baton_router.output.blocks import Block, BlockKind

Event = tuple[str, dict[str, Any]]  # an event's type, and its fields apart from the sequence number


@dataclass(frozen=True)
class _ItemType:
    name: str
    id_prefix: str
    event: str  # the type of its text's events, without the final `.delta` or `.done`
    text_field: str  # where the `.done` event has the text
    part: str = ""  # the type of its one content part. A call has none.


_MESSAGE = _ItemType("message", "msg", "response.output_text", "text", "output_text")
_REASONING = _ItemType("reasoning", "rs", "response.reasoning_text", "text", "reasoning_text")
_FUNCTION_CALL = _ItemType("function_call", "fc", "response.function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemType("custom_tool_call", "ctc", "response.custom_tool_call_input", "input")


class OutputItem:
    """One output item as it grows, and the events that open and close it."""

    def __init__(self, response_id: str, index: int, block: Block, tools: ToolTable) -> None:
        self._index = index
        self._fields: dict[str, Any]
        if block.kind is BlockKind.TEXT:
            self._type, self._fields = _MESSAGE, {"role": "assistant"}
        elif block.kind is BlockKind.REASONING:
            self._type, self._fields = _REASONING, {"summary": []}
        else:
            tool = tools.by_flat_name.get(block.name)
            self._type = _CUSTOM_CALL if tool and tool.is_custom else _FUNCTION_CALL
            name = tool.definition.name if tool else block.name
            self._fields = {"call_id": block.call_id, "name": name}
            if tool and tool.namespace:
                self._fields["namespace"] = tool.namespace
        self._id = item_id(self._type.id_prefix, response_id, index)
        self._place = {"item_id": self._id, "output_index": index}
        if self._type.part:
            self._place["content_index"] = 0
        self.status = "in_progress"
        self.text = bytearray()
        self.decoder = CustomInputDecoder() if self._type is _CUSTOM_CALL else None
        self.logprobs = EncodedArray() if self._type is _MESSAGE else None

    def as_input(self) -> Item:
        """Returns the item as a later turn reads it."""
        item = {"id": self._id, "type": self._type.name, "status": self.status, **self._fields}
        if self._type.part:
            return item | {"content": [text_part(self._type.part, self.text.decode())]}
        return item | {self._type.text_field: self.text.decode()}

    def as_output(self) -> Item:
        """Returns the item as a response has it."""
        item = self.as_input()
        if self.logprobs is not None:
            item["content"][0]["logprobs"] = self.logprobs.value()
        elif self._type is _REASONING and self.text:
            # Some clients send back only this field of the reasoning, and do not ask for it.
            item["encrypted_content"] = pack_reasoning(self.text)
        return item

    def start_events(self) -> Iterator[Event]:
        item = self.as_output()
        parts = item.get("content", ())
        if parts:
            item["content"] = []
        yield "response.output_item.added", {"output_index": self._index, "item": item}
        for part in parts:
            yield "response.content_part.added", {**self._place, "part": part}

    def delta_event(self) -> Event:
        """Returns the type of the item's delta events, and the fields that they all share."""
        return f"{self._type.event}.delta", self._place

    def end_events(self) -> Iterator[Event]:
        item = self.as_output()
        done: dict[str, Any] = {**self._place, self._type.text_field: self.text.decode()}
        if self.logprobs is not None:
            done["logprobs"] = self.logprobs.value()
        elif self._type is _FUNCTION_CALL:
            done["name"] = item["name"]  # Earlier versions of OpenAI's SDK require it here.
        yield f"{self._type.event}.done", done
        for part in item.get("content", ()):
            yield "response.content_part.done", {**self._place, "part": part}
        yield "response.output_item.done", {"output_index": self._index, "item": item}
