"""Makes tools and reasoning work with any chat template, whatever the template itself supports.

Chat templates do not declare what they support. So `ChatTemplateAdapter` renders a few probe
conversations at start-up, as llama.cpp does, and looks for the probe word in each result.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from baton_router.errors import RequestError
from baton_router.input.chat_template import ChatTemplate, join_text_parts
from baton_router.input.request import ChatPrompt, Message
from baton_router.input.tools import ToolDefinition
from baton_router.output.output_format import OutputFormat

log = logging.getLogger(__name__)

_TOOL_ROLES = "tool", "function"  # `function` is OpenAI's older name for `tool`.
_PROBE = "probe_5f2c"  # a word that no template contains


class ChatTemplateAdapter:
    """A chat template, together with the model's formats for tool calls and reasoning.

    If the template would drop tool definitions, earlier tool calls or tool results, the adapter
    writes them into the messages as text. `tool_parser` and `reasoning` are the values of
    `--tool-call-parser` and `--reasoning-parser`.
    """

    def __init__(
        self, template: ChatTemplate | None, tool_parser: str = "auto", reasoning: str = "auto"
    ) -> None:
        self.template = template
        source = template.source if template else ""

        tool = ToolDefinition(_PROBE, description=None, parameters=None, strict=False, param="")
        self._renders_tools = _PROBE in self._probe([], [tool.for_template()])
        # Most templates take a call's arguments as an object, and some take them as a JSON string.
        self._takes_objects = self._renders_call({_PROBE: 1})
        self._renders_calls = self._takes_objects or self._renders_call(json.dumps({_PROBE: 1}))
        arguments = {} if self._takes_objects else "{}"
        self._renders_parallel_calls = _PROBE in self._probe([_probe_call(arguments, "f", _PROBE)])
        result = {"role": "tool", "content": _PROBE, "tool_call_id": "a" * 9}
        plain: Message = {"role": "assistant", "content": "a"}
        previous = _probe_call(arguments, "f") if self._renders_calls else plain
        self._renders_results = _PROBE in self._probe([previous, result])
        self._renders_system = _PROBE in self._probe([], system=_PROBE)

        self.output_format = OutputFormat.detect(
            source, tool_parser, reasoning, has_tools=self._renders_tools
        )
        self._format = self.output_format.tool_calls
        self._has_warned = False

    def log_findings(self) -> None:
        """Logs what the probes found, so that an operator can see why prompts look as they do."""
        if self.template is None:
            log.info("the model has no chat template, so chat requests need --chat-template")
            return
        findings = {
            "tool definitions": self._renders_tools,
            "tool calls": self._renders_calls,
            "parallel tool calls": self._renders_parallel_calls,
            "tool arguments as objects": self._takes_objects,
            "tool results": self._renders_results,
            "system messages": self._renders_system,
            "developer messages": self.template.has_developer_role,
            "user content as a list": "user" in self.template.content_format.roles_accepting_lists,
        }
        log.info(
            "the chat template supports: %s. Tool-call parser: %s. Reasoning parser: %s",
            ", ".join(name for name, is_found in findings.items() if is_found) or "only plain text",
            self.output_format.tool_call_parser or "none (unknown format)",
            "on" if self.output_format.has_reasoning else "off",
        )

    def render(self, chat: ChatPrompt) -> str:
        """Returns the prompt text for a chat."""
        if self.template is None:
            reason = "This model has no chat template. Send a text prompt, or set --chat-template."
            raise RequestError(400, "invalid_value", reason, "messages")
        messages = [self._adapt_calls(message) for message in self._adapt_results(chat.messages)]
        variables = {**chat.template_kwargs, "add_generation_prompt": chat.add_generation_prompt}
        if chat.tool_config and self._renders_tools:
            variables["tools"] = [tool.for_template() for tool in chat.tool_config.tools]
        elif chat.tool_config:
            messages = self._add_tool_prompt(chat.tool_config.tools, messages)
        return self.template.render(messages, variables)

    def _adapt_results(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Turns tool results into user text if the template would drop them.

        Adjacent results and user messages become one message, since some templates require the
        roles to alternate.
        """
        for is_input, group in groupby(messages, lambda m: m["role"] in ("user", *_TOOL_ROLES)):
            run = [{**m, "role": "tool"} if m["role"] in _TOOL_ROLES else m for m in group]
            if self._renders_results or not (is_input and any(m["role"] == "tool" for m in run)):
                yield from run
            else:
                yield {"role": "user", "content": "\n".join(map(_as_user_text, run))}

    def _adapt_calls(self, message: Message) -> Message:
        """Gives a message's tool calls the form that the template takes, or writes them as text."""
        if not (calls := message.get("tool_calls")):
            return message
        if not (self._renders_calls and (len(calls) == 1 or self._renders_parallel_calls)):
            functions = (call["function"] for call in calls)
            text = self._format.render([(f["name"], f["arguments"] or "{}") for f in functions])
            parts = filter(None, [join_text_parts(message["content"]), text])
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(parts)}
        if self._takes_objects:
            return {**message, "tool_calls": [_with_parsed_arguments(call) for call in calls]}
        return message

    def _add_tool_prompt(
        self, tools: Sequence[ToolDefinition], messages: Sequence[Message]
    ) -> list[Message]:
        """Describes the tools in the system message, or else in the first message."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("the chat template does not render tools, so they go into the messages")
        schemas = (json.dumps(t.for_template()["function"], ensure_ascii=False) for t in tools)
        example = self._format.render([("NAME", '{"PARAMETER": "VALUE"}')])
        text = "You can use these tools:\n{}\n\nTo call one, write:\n{}"
        text = text.format("\n".join(schemas), example)
        # Append to the last leading system message, since some templates keep only that one.
        if systems := list(takewhile(lambda m: m["role"] in ("system", "developer"), messages)):
            content = f"{join_text_parts(systems[-1]['content'])}\n\n{text}"
            return [*systems[:-1], {**systems[-1], "content": content}, *messages[len(systems) :]]
        if self._renders_system:
            return [{"role": "system", "content": text}, *messages]
        first, *others = messages
        return [{**first, "content": f"{text}\n\n{join_text_parts(first['content'])}"}, *others]

    def _renders_call(self, arguments: object) -> bool:
        """Whether the template renders these arguments of an earlier call, as JSON or as XML."""
        text = self._probe([_probe_call(arguments, "f")])
        return f'"{_PROBE}"' in text or f"={_PROBE}>" in text

    def _probe(
        self, messages: list[Message], tools: list[dict[str, Any]] | None = None, system: str = ""
    ) -> str:
        """Renders `messages` after a user message. Returns "" if the template rejects them."""
        try:
            systems = [{"role": "system", "content": system}] if system else []
            conversation = [*systems, {"role": "user", "content": "a"}, *messages]
            return self.template.render(conversation, {"tools": tools}) if self.template else ""
        except RequestError:
            return ""


def _probe_call(arguments: object, *names: str) -> Message:
    """Returns an assistant message that calls each of the named tools."""
    functions = ({"name": name, "arguments": arguments} for name in names)
    calls = [{"id": "a" * 9, "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _as_user_text(message: Message) -> str:
    text = join_text_parts(message["content"])
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Parses a call's arguments into an object. They stay a string if they are no JSON object."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # This rejects unpaired surrogates.
    except (ValueError, RecursionError):
        return call
    if not isinstance(arguments, dict):
        return call
    return {**call, "function": {**call["function"], "arguments": arguments}}
