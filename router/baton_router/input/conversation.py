"""Rewrites a conversation into one that a chat template renders in full.

Each rule applies only where the `TemplateCapabilities` say that the template would fail or lose
text, so any other conversation reaches the template unchanged. A rule leaves earlier messages as
they were when later ones are added, which keeps a conversation's earlier tokens in the cache.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from baton_router.input.chat_template import Content, as_content, join_text_parts
from baton_router.input.request import Message
from baton_router.input.template_probes import Opening, TemplateCapabilities
from baton_router.input.tool_history import (
    IS_REWRITTEN,
    SYSTEM_ROLES,
    CallWriter,
    adapt_tool_history,
)
from baton_router.output import harmony

# Claude Code's system prompt has this line, whose value changes with every request.
_BILLING_HEADER = "x-anthropic-billing-header"
_BILLING_LINE = re.compile(rf"^{_BILLING_HEADER}.*\n*", re.MULTILINE)
_CHANNEL_HEADER = re.compile(
    r"(?:<\|start\|>assistant)?<\|channel\|>(?:analysis|final)<\|message\|>"
)
_BLANK = " "  # the content of an empty message, for a template that refuses one


def adapt_conversation(
    messages: Sequence[Message], caps: TemplateCapabilities, write_calls: CallWriter, preamble: str
) -> list[Message]:
    """Returns the messages to give to the template. `preamble` is added to the system message."""
    messages = list(_normalize(messages, caps))
    systems = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    turns = messages[len(systems) :]
    if not caps.consecutive_assistants:
        turns = _merge_assistants(turns)
    turns = adapt_tool_history(turns, caps, write_calls)
    turns = _merge_inputs(_place_late_systems(turns, caps), caps)
    turns = list(_add_missing_answers(turns, caps))
    if _needs_first_user(turns, bool(systems or preamble), caps):
        turns.insert(0, {"role": "user", "content": ""})
    return [_adapt_empty(each, caps) for each in _add_systems(systems, preamble, turns, caps)]


def without_billing_header(text: str) -> str:
    """Removes only the header's line, since a proxy may have joined it to the instructions."""
    return _BILLING_LINE.sub("", text) if _BILLING_HEADER in text else text


def without_channel_headers(message: Message) -> Message:
    """Removes harmony's headers from an assistant's message, since gpt-oss's template refuses them.

    An answer that was written without `separate_reasoning` starts with its reasoning.
    """
    if message["role"] != "assistant":
        return message
    text = join_text_parts(message.get("content") or "")
    reasoning = message.get("reasoning_content") or ""
    if not (_CHANNEL_HEADER.search(text) or _CHANNEL_HEADER.search(reasoning)):
        return message
    if text.lstrip().startswith(harmony.ANALYSIS_HEADER):
        inline, _, text = text.lstrip().partition(harmony.END)
        reasoning += inline
    text, reasoning = ("\n".join(filter(None, _CHANNEL_HEADER.split(t))) for t in (text, reasoning))
    return {**message, "content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def _normalize(messages: Iterable[Message], caps: TemplateCapabilities) -> Iterator[Message]:
    """Replaces other names for roles, and removes billing headers."""
    is_first = True
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if role == "function":  # OpenAI's older name
            role = "tool"
        elif role == "developer" and not (is_first or caps.late_developer):
            role = "system"
        if role in SYSTEM_ROLES and content:
            content = _without_billing_headers(content)
            if not content:
                continue
        is_first = False
        yield {**message, "role": role, "content": content}


def _without_billing_headers(content: Content) -> Content:
    """Returns the content that a client without the header would send."""
    if isinstance(content, str):
        return without_billing_header(content)
    texts = [without_billing_header(part["text"]) for part in content]
    return content if texts == [part["text"] for part in content] else as_content(texts)


def _merge_assistants(turns: Sequence[Message]) -> list[Message]:
    """Makes one message of each run of assistant messages."""
    runs: list[list[Message]] = []
    for message in turns:
        if runs and message["role"] == runs[-1][-1]["role"] == "assistant":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) for run in runs]


def _place_late_systems(turns: Sequence[Message], caps: TemplateCapabilities) -> list[Message]:
    """Gives a system message in mid-conversation a role that the template takes in its place.

    It becomes part of the user message or tool result before it. After an assistant's message it
    becomes a user's, unless that alone would make the template remove the earlier reasoning.
    """
    next_roles, next_role = [], ""  # for each message, the next role that is not a system's
    for message in reversed(turns):
        next_roles.append(next_role)
        next_role = next_role if message["role"] in SYSTEM_ROLES else message["role"]
    prefers_result = caps.user_drops_reasoning and caps.result_after_answer
    placed: list[Message] = []
    previous_role = ""
    for message, next_role in zip(turns, reversed(next_roles), strict=True):
        if message["role"] not in SYSTEM_ROLES:
            previous_role = message["role"]
        elif previous_role not in caps.late_system_after:
            role = previous_role
            if role == "assistant":
                role = "tool" if prefers_result and next_role != "user" else "user"
            if text := join_text_parts(message["content"]):
                text = f"<system-reminder>\n{text}\n</system-reminder>"
            message = {"role": role, "content": text, IS_REWRITTEN: True}
        placed.append(message)
    return placed


def _merge_inputs(turns: Sequence[Message], caps: TemplateCapabilities) -> list[Message]:
    """Joins each rewritten message to its neighbors, and user messages that may not be adjacent."""
    runs: list[list[Message]] = []
    for message in turns:
        role, previous = message["role"], runs[-1][-1] if runs else {}
        joins = IS_REWRITTEN in message
        if role == "user":
            joins = joins or IS_REWRITTEN in previous or not caps.consecutive_users
        if joins and role == previous.get("role"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) for run in runs]


def _needs_first_user(
    turns: Sequence[Message], has_system: bool, caps: TemplateCapabilities
) -> bool:
    """Whether the template takes these turns only after a user's message."""
    has_user, first = any(map(_is_user_query, turns)), turns[0] if turns else {}
    if (has_user and first["role"] == "user") or (has_system and not caps.system):
        return False  # In the second case, the system message becomes a user's.
    first_turn = {"assistant": "a", "tool": "t"}.get(first.get("role", ""), "")
    if first.get("tool_calls"):
        first_turn = "ct"
    elif first.get("role") == "user":  # It holds only results, which most templates take.
        takes_no_user = Opening(has_system=True, first_turn="a", has_user=False) in caps.openings
        return caps.consecutive_users and not takes_no_user
    return Opening(has_system, first_turn, has_user) not in caps.openings


def _add_missing_answers(turns: Sequence[Message], caps: TemplateCapabilities) -> Iterator[Message]:
    """Adds an empty answer where the template insists on one between a result and a user's turn."""
    previous_role = ""
    for message in turns:
        if (previous_role, message["role"]) == ("tool", "user") and not caps.user_after_result:
            yield {"role": "assistant", "content": ""}
        previous_role = message["role"]
        yield message


def _is_user_query(message: Message) -> bool:
    """Whether a user wrote the message. Qwen's templates do not count a result given as text."""
    if message["role"] != "user":
        return False
    text = join_text_parts(message["content"]).strip()
    return not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))


def _add_systems(
    systems: list[Message], preamble: str, turns: list[Message], caps: TemplateCapabilities
) -> list[Message]:
    """Returns the whole conversation, with the leading system messages where they are rendered."""
    if preamble:
        systems = [*systems[:-1], _merge([*systems[-1:], {"role": "system", "content": preamble}])]
    if not systems:
        return turns
    if not caps.several_systems:
        systems = [_merge(systems)]
    users = [index for index, message in enumerate(turns) if message["role"] == "user"]
    if caps.system and (caps.system_in_tool_loop or not users or users[-1] == len(turns) - 1):
        return [*systems, *turns]
    # The text goes into a user message: the one where the template would put it, or the first.
    index = users[-1] if caps.system else 0
    if index not in users:
        return [{**_merge(systems), "role": "user"}, *turns]
    merged = {**turns[index], "content": _merge([*systems, turns[index]])["content"]}
    return [*turns[:index], merged, *turns[index + 1 :]]


def _adapt_empty(message: Message, caps: TemplateCapabilities) -> Message:
    """Gives a message without text the content that the template takes for it."""
    role = "system" if message["role"] == "developer" else message["role"]
    if message.get("tool_calls"):
        return {**message, "content": None} if caps.needs_null_content else message
    if role in caps.empty_content_roles or join_text_parts(message["content"]):
        return message
    return {**message, "content": _BLANK}


def _merge(run: Sequence[Message]) -> Message:
    """Returns the first message, with the text, reasoning and calls of all of them."""
    if len(run) == 1:
        return run[0]
    pieces: list[str] = []
    for message in run:
        if text := join_text_parts(message["content"]):
            separator = "\n" if IS_REWRITTEN in message else "\n\n"
            pieces += (separator, text)
    merged = {**run[0], "content": "".join(pieces[1:])}
    if reasoning := "\n\n".join(filter(None, (each.get("reasoning_content") for each in run))):
        merged["reasoning_content"] = reasoning
    if calls := [call for message in run for call in message.get("tool_calls") or ()]:
        merged["tool_calls"] = calls
    return merged
