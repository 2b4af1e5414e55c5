"""Finds out which conversations a chat template renders without failing or losing text.

Chat templates do not declare what they support. So Baton renders short probe conversations at
start-up, as llama.cpp does, and looks for each message's own word in the result.

A probe conversation is written as a string with one letter for each message:

- `s` is a system message, `d` a developer message, `u` a user message and `t` a tool result.
- `a` is an assistant's answer, `c` a tool call, `p` two parallel calls, and `x` text with a call.
- `r` is a call with reasoning, and `b` a call with both reasoning and text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product, starmap
from typing import Any, NamedTuple

from baton_router.errors import RequestError
from baton_router.input.chat_template import ChatTemplate
from baton_router.input.request import Message
from baton_router.input.tools import ToolDefinition

_ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool"}  # The rest are an assistant's.
_WORD = "probe5f2c"  # No template contains this.
_TOOL = ToolDefinition(f"{_WORD}tool", None, None, strict=False, param="").for_template()
_KIMI_CALL_TOKEN = "<|tool_call_argument_begin|>"


class CallIdStyle(Enum):
    """The form that the ids of earlier tool calls must have."""

    ANY = auto()
    NINE_CHARACTERS = auto()  # Mistral's templates refuse any other length.
    NAME_AND_INDEX = auto()  # Kimi reads the function's name from `functions.NAME:INDEX`.


class Opening(NamedTuple):
    """How a conversation begins if its first turn is not a user's."""

    has_system: bool
    first_turn: str  # `a`, `ct` or `t`, or empty if there is none
    has_user: bool  # whether a user's message comes later

    @property
    def shapes(self) -> list[str]:
        start = "s" * self.has_system + self.first_turn
        if self.has_user:
            return [start + ("uau" if self.first_turn == "a" else "au")]
        return [start, start[:-1] or start, start + "a"] if start.endswith("t") else [start]


_OPENINGS = [
    Opening(has_system=True, first_turn="", has_user=False),
    *starmap(Opening, product((False, True), ("a", "ct", "t"), (False, True))),
]


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """What one template renders in full. It may differ for requests with and without tools."""

    tools: bool
    documents: bool
    empty_content_roles: frozenset[str]  # the roles whose content may be empty

    system: bool
    system_in_tool_loop: bool  # Mistral Nemo drops the system message unless a user's is last.
    several_systems: bool  # at the start of the conversation
    late_developer: bool  # a developer message that is not the first message
    late_system_after: frozenset[str]  # the roles after which a system message stays in its place

    openings: frozenset[Opening]  # the ways to begin other than with a user's message
    consecutive_users: bool
    consecutive_assistants: bool
    user_after_result: bool
    user_drops_reasoning: bool  # whether a new user message removes the earlier reasoning

    calls: bool
    parallel_calls: bool
    unanswered_calls: bool
    text_with_calls: bool
    text_with_later_calls: bool  # DeepSeek V3 keeps this text only beside the first calls.
    text_with_past_calls: bool  # gpt-oss drops this text once the assistant has answered.
    text_and_reasoning_with_calls: bool
    needs_null_content: bool  # DeepSeek R1 renders calls only if their message's content is null.
    object_arguments: bool
    string_arguments: bool
    call_id_style: CallIdStyle

    results: bool
    unmatched_results: bool  # a result whose id is that of no call
    result_after_answer: bool
    result_anywhere: bool  # also at the start, and after a user or system message


def probe_capabilities(template: ChatTemplate, *, with_tools: bool) -> TemplateCapabilities:
    """Probes the template for requests that have tools, or for those that have none."""
    probe = _Prober(template, with_tools)
    renders, (object_arguments, string_arguments) = probe.renders, probe.find_call_form()
    calls = object_arguments or string_arguments
    # the shortest conversation that ends with each role
    endings = {"user": "u", "assistant": "ua", "tool": "uct" if calls else "uat"}
    documents = [{"title": "a", "text": f"{_WORD}document"}]
    return TemplateCapabilities(
        tools=f"{_WORD}tool" in probe.render(probe.messages("u")),
        documents=f"{_WORD}document" in probe.render(probe.messages("u"), documents),
        empty_content_roles=frozenset(
            _ROLES.get(shape[index], "assistant")
            for shape, index in (("su", 0), ("u", 0), ("uau", 1), (endings["tool"], 2))
            if probe.render(probe.changed(shape, index, content=""))
        ),
        system=renders("su"),
        system_in_tool_loop=renders("sua") or not renders("ua"),
        several_systems=renders("ssuau"),
        late_developer=template.has_developer_role and renders("sduadu"),
        late_system_after=frozenset(
            role for role, shape in endings.items() if probe.keeps_system_after(shape)
        ),
        openings=frozenset(each for each in _OPENINGS if renders(*each.shapes)),
        consecutive_users=renders("uuauu"),
        consecutive_assistants=renders("uaau") and (renders("uactau") or not renders("uctau")),
        user_after_result=renders(endings["tool"] + "uau"),
        user_drops_reasoning=probe.shows_reasoning("urt") and not probe.shows_reasoning("urtu"),
        calls=calls,
        parallel_calls=renders("up"),
        unanswered_calls=renders("ucuau", "ucau", "ucc"),
        text_with_calls=renders("ux"),
        text_with_later_calls=renders("uctx"),
        text_with_past_calls=renders("uxtau"),
        text_and_reasoning_with_calls=renders("ub"),
        needs_null_content=probe.content_of_calls is None,
        object_arguments=object_arguments,
        string_arguments=string_arguments,
        call_id_style=probe.call_id_style(),
        results=renders(endings["tool"] + "au"),
        unmatched_results=probe.shows(probe.changed("uct", 2, tool_call_id="unmatched")),
        result_after_answer=renders("uatau"),
        result_anywhere=renders("utau", "utuau"),
    )


class _Prober:
    """Builds and renders the probe conversations of one template."""

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if with_tools else None
        # `find_call_form` sets these two, which say how the probes' calls are written.
        self._as_objects = True
        self.content_of_calls: str | None = ""

    def messages(self, shape: str) -> list[Message]:
        """Returns the conversation that `shape` describes. Each text in it is a distinct word."""
        messages: list[Message] = []
        unanswered: list[str] = []
        for index, letter in enumerate(shape):
            word = f"{_WORD}{index}"
            content = self.content_of_calls if letter in "cpr" else f"{word}text"
            message: dict[str, Any] = {"role": _ROLES.get(letter, "assistant"), "content": content}
            if letter in "rb":
                message["reasoning_content"] = f"{_WORD}_reasoning"
            if letter in "cpxrb":
                unanswered = [f"call{index:03}{n:02}" for n in range(2 if letter == "p" else 1)]
                message["tool_calls"] = [self._call(id, _WORD + id[4:]) for id in unanswered]
            elif letter == "t":
                message["tool_call_id"] = unanswered.pop(0) if unanswered else "unmatched"
            messages.append(message)
        return messages

    def changed(self, shape: str, index: int, **fields: object) -> list[Message]:
        """Returns the conversation with other `fields` in one of its messages."""
        messages = self.messages(shape)
        messages[index] = {**messages[index], **fields}
        return messages

    def render(
        self, messages: Sequence[Message], documents: Sequence[Mapping[str, str]] | None = None
    ) -> str:
        """Returns the prompt, or "" if the template rejects the messages."""
        variables = {"tools": self._tools, "documents": documents, "add_generation_prompt": True}
        try:
            return self._template.render(messages, variables)
        except RequestError:
            return ""

    def shows(self, messages: Sequence[Message]) -> bool:
        """Whether the prompt has every word of the messages, apart from their reasoning."""
        text = self.render(messages)
        return all(word in text for word in re.findall(rf"{_WORD}\d\w+", repr(messages)))

    def renders(self, *shapes: str) -> bool:
        """Whether each conversation is shown, both whole and up to each user message or result."""
        return all(
            self.shows(self.messages(shape[:end]))
            for shape in shapes
            for end in range(1, len(shape) + 1)
            if end == len(shape) or (shape[end - 1] in "ut" and "u" in shape[:end])
        )

    def shows_reasoning(self, shape: str) -> bool:
        return f"{_WORD}_reasoning" in self.render(self.messages(shape))

    def find_call_form(self) -> tuple[bool, bool]:
        """Returns whether a call's arguments may be an object, and whether they may be a string."""
        for content in ("", None):
            self.content_of_calls, self._as_objects = content, False
            takes_strings = self.renders("uc")
            self._as_objects = True
            is_python = "{'" + _WORD in self.render(self.messages("uc"))  # printed with `str`
            self._as_objects = self.renders("uc") and not is_python
            if self._as_objects or takes_strings:
                return self._as_objects, takes_strings
        self.content_of_calls = ""
        return False, False

    def keeps_system_after(self, shape: str) -> bool:
        """Whether a system message that follows `shape` leaves the text before it as it was."""
        if not self.renders(*(shape + rest for rest in ("s", "suau", "sau", "ssuau"))):
            return False
        shape, last_word = shape.replace("c", "r"), f"{_WORD}{len(shape) - 1}text"

        def start(rest: str) -> str:
            return self.render(self.messages(shape + rest)).partition(last_word)[0]

        # Some templates write an answer differently as soon as any message follows it.
        return start("s") == start("") or (shape.endswith("a") and start("s") == start("u"))

    def call_id_style(self) -> CallIdStyle:
        if _KIMI_CALL_TOKEN in self._template.source:
            return CallIdStyle.NAME_AND_INDEX
        long_id = self.changed("uc", 1, tool_calls=[self._call("call_" + "0" * 24, _WORD)])
        if self.renders("uc") and not self.render(long_id):
            return CallIdStyle.NINE_CHARACTERS
        return CallIdStyle.ANY

    def _call(self, id: str, word: str) -> dict[str, Any]:
        arguments = {f"{word}key": f"{word}value"}
        given = arguments if self._as_objects else json.dumps(arguments)
        # The name is no probe word, because Kimi's templates write only the id.
        return {"id": id, "type": "function", "function": {"name": "f", "arguments": given}}
