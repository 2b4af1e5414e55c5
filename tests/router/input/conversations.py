"""Builds the bodies of chat requests from short strings, and renders them as the router does.

Each letter is one message: `s` system, `d` developer, `u` user, `a` an answer, `t` a tool result,
`c` a call, `p` parallel calls, `x` text with a call, and `m` a call with malformed arguments. An
assistant's letter in upper case adds reasoning. A `0` empties the message before it.
"""

import json
import re

from baton_router.api.body import JsonBody
from baton_router.api.openai.chat_messages import parse_chat_prompt, tool_call_dict

ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "<a> & é", "parameters": SCHEMA}}
    for name in ("weather", "clock")
]


def conversation(shape, id_format="call{:04}{}"):
    """Every text in it is a distinct word, such as `text3x`."""
    messages, unanswered = [], []
    for index, letter in enumerate(shape):
        kind = letter.lower()
        if kind == "0":
            messages[-1]["content"] = ""
            continue
        message = {"role": ROLES.get(kind, "assistant"), "content": f"text{index}x"}
        if letter != kind:
            message["reasoning_content"] = f"thought{index}x"
        if kind in "cpxm":
            calls = []
            for n, name in enumerate(["weather", "clock"][: 1 + (kind == "p")]):
                arguments = json.dumps({"city": f"text{index}{name}x", "days": [1, True]})
                arguments = arguments[:-9] if kind == "m" else arguments
                calls.append(tool_call_dict(id_format.format(index, n), name, arguments))
            message |= {"tool_calls": calls} | ({} if kind == "x" else {"content": None})
            unanswered = [call["id"] for call in calls]
        elif kind == "t":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "unmatched"
        messages.append(message)
    return messages


def texts_of(value):
    """Returns the words that stand for the messages' texts and arguments, but not for reasoning."""
    return re.findall(r"text\d+[a-z]*x", str(value))


def render(adapter, messages, **fields):
    messages = conversation(messages) if isinstance(messages, str) else messages
    return adapter.render(parse_chat_prompt(JsonBody({"messages": messages, **fields}, 0, {})))
