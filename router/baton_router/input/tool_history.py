"""Gives a conversation's earlier tool calls and results a form that its chat template renders."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton_router.input.chat_template import join_text_parts
from baton_router.input.request import Message
from baton_router.input.template_probes import CallIdStyle, TemplateCapabilities

Call = Mapping[str, Any]
# Writes calls as the model would. Each is a name, and its arguments as a JSON object.
CallWriter = Callable[[list[tuple[str, str]]], str]

SYSTEM_ROLES = "system", "developer"
# The key that marks a message whose role was changed. Such a message joins its neighbors.
IS_REWRITTEN = "is_rewritten"

_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")


@dataclass
class _Exchange:
    """One message with the tool results that follow it."""

    message: Message | None  # None for results at the start of the conversation
    results: list[Message] = field(default_factory=list)
    # System messages between calls and their results are moved behind the results.
    systems: list[Message] = field(default_factory=list)


def adapt_tool_history(
    turns: Sequence[Message], caps: TemplateCapabilities, write_calls: CallWriter
) -> list[Message]:
    """Returns the turns with each call and result in the template's own form, or else as text."""
    exchanges = _group(turns)
    answers = (i for i, each in enumerate(exchanges) if _is_answer(each.message))
    last_answer, num_calls = max(answers, default=-1), 0
    adapted: list[Message] = []
    for index, exchange in enumerate(exchanges):
        message, results = exchange.message, exchange.results
        if message and message.get("tool_calls"):
            message, results = _with_ids(message, results, caps.call_id_style, num_calls)
            keeps_text = caps.text_with_later_calls if num_calls else caps.text_with_calls
            keeps_text &= caps.text_with_past_calls or index > last_answer
            adapted += _adapt_calls(message, results, caps, write_calls, keeps_text)
            num_calls += len(message["tool_calls"])
        else:
            adapted += [message] if message else []
            is_taken = caps.result_after_answer if _is_answer(message) else caps.result_anywhere
            adapted += results if is_taken else map(_as_user_text, results)
        adapted += exchange.systems
    return adapted


def _group(turns: Sequence[Message]) -> list[_Exchange]:
    exchanges = [_Exchange(None)]
    for message in turns:
        if message["role"] == "tool":
            exchanges[-1].results.append(message)
        elif message["role"] in SYSTEM_ROLES:
            exchanges[-1].systems.append(message)
        else:
            exchanges.append(_Exchange(message))
    return exchanges


def _is_answer(message: Message | None) -> bool:
    return message is not None and message["role"] == "assistant" and not message.get("tool_calls")


def _adapt_calls(
    message: Message,
    results: Sequence[Message],
    caps: TemplateCapabilities,
    write_calls: CallWriter,
    keeps_text: bool,
) -> Iterator[Message]:
    """Adapts a message with calls, and its results. `keeps_text` is for the text beside them."""
    calls, text = message["tool_calls"], join_text_parts(message["content"])
    ids = {call["id"] for call in calls}
    drops_text = bool(text) and not keeps_text
    drops_calls = len(calls) > 1 and not caps.parallel_calls
    is_matched = bool(results) and all(each.get("tool_call_id") in ids for each in results)
    if (
        not caps.calls
        or (drops_text and not caps.consecutive_assistants)
        or (drops_calls and caps.result_after_answer)
        or not (results or caps.unanswered_calls)
    ):
        written = write_calls([(call["function"]["name"], _json_arguments(call)) for call in calls])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        yield rest | {"content": f"{text}\n{written}" if text else written}
        yield from results if caps.result_after_answer else map(_as_user_text, results)
        return

    if drops_text:
        yield {"role": "assistant", "content": text}
        message = {**message, "content": ""}
    elif text and message.get("reasoning_content") and not caps.text_and_reasoning_with_calls:
        reasoning = f"{message['reasoning_content']}\n\n{text}"
        message = {**message, "content": "", "reasoning_content": reasoning}
    calls = [_with_arguments(call, caps) for call in calls]
    if not caps.results or not (is_matched or caps.unmatched_results):
        results = [_as_user_text(each) for each in results]
    if drops_calls:
        yield from _one_call_at_a_time(message, calls, results)
    else:
        yield {**message, "tool_calls": calls}
        yield from results


def _one_call_at_a_time(
    message: Message, calls: Sequence[Call], results: Sequence[Message]
) -> Iterator[Message]:
    """Gives each of several parallel calls a message of its own, which its result follows."""
    by_id: dict[str | None, list[Message]] = {}
    for result in results:
        by_id.setdefault(result.get("tool_call_id"), []).append(result)
    for call in calls:
        yield {**message, "tool_calls": [call]}
        yield from by_id.pop(call["id"], ())
        message = {"role": "assistant", "content": ""}
    for unmatched in by_id.values():
        yield from unmatched


def _as_user_text(result: Message) -> Message:
    text = f"<tool_response>\n{join_text_parts(result['content'])}\n</tool_response>"
    return {"role": "user", "content": text, IS_REWRITTEN: True}


def _with_ids(
    message: Message, results: list[Message], style: CallIdStyle, first_index: int
) -> tuple[Message, list[Message]]:
    """Gives calls and results ids in the template's style. The same history gets the same ids."""
    if style is CallIdStyle.ANY:
        return message, results
    calls, new_ids = [], {}
    for index, call in enumerate(message["tool_calls"], first_index):
        id = call["id"]
        if style is CallIdStyle.NAME_AND_INDEX:
            id = f"functions.{call['function']['name']}:{index}"
        elif not _NINE_CHARACTERS.fullmatch(id):
            id = hashlib.sha256(f"{index} {id}".encode()).hexdigest()[:9]
        new_ids[call["id"]] = id
        calls.append({**call, "id": id})
    results = [
        {**result, "tool_call_id": new_ids.get(result.get("tool_call_id"), calls[-1]["id"])}
        for result in results
    ]
    return {**message, "tool_calls": calls}, results


def _with_arguments(call: Call, caps: TemplateCapabilities) -> Call:
    """Returns the call with its arguments as an object, if the template takes them so."""
    text = call["function"]["arguments"] or "{}"
    arguments = _parse_object(text) if caps.object_arguments else None
    if arguments is None and not caps.string_arguments:
        arguments = {"arguments": text}  # DeepSeek's encoder keeps malformed arguments this way.
    function = {**call["function"], "arguments": text if arguments is None else arguments}
    return {**call, "function": function}


def _json_arguments(call: Call) -> str:
    """Returns the call's arguments as the text of a JSON object, even if they are malformed."""
    text: str = call["function"]["arguments"] or "{}"
    if _parse_object(text) is None:
        return json.dumps({"arguments": text}, ensure_ascii=False)
    return text


def _parse_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()  # This rejects unpaired surrogates.
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
