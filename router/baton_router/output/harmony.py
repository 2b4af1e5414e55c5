"""The markup of harmony, the format of gpt-oss, in which an output is a series of messages.

A message is `<|start|>assistant HEADER <|message|> BODY <|end|>`, and the prompt has the first
one's `<|start|>assistant`. The header names a channel: `analysis` for reasoning, `commentary` or
`final` for text. A call's header also names a recipient, before or after the channel.
"""

import re
from typing import NamedTuple

START, MESSAGE, END = "<|start|>assistant", "<|message|>", "<|end|>"
BODY_ENDS = END, "<|call|>", "<|return|>"
ANALYSIS_HEADER = f"<|channel|>analysis{MESSAGE}"
COMMENTARY_HEADER = f"<|channel|>commentary{MESSAGE}"
FINAL_HEADER = f"<|channel|>final{MESSAGE}"
HEADER_STARTS = "<|start|>", "<|channel|>", "to="
MARKUP = " ".join([START, *BODY_ENDS, FINAL_HEADER, "<|constrain|>"])

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")


class MessageHeader(NamedTuple):
    """What the header of one message says."""

    is_analysis: bool
    recipient: str | None  # the name of the tool, if the message is a call


def parse_header(text: str) -> MessageHeader:
    channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text)
    name = recipient[1] if recipient and recipient[1] not in ("user", "assistant") else None
    return MessageHeader(channel is not None and channel[1] == "analysis", name)


def call_headers(name: str) -> list[str]:
    """Returns the headers with which gpt-oss or its chat template calls a tool."""
    recipient, channel = f" to=functions.{name}", "<|channel|>commentary"
    orders = channel + recipient, recipient + channel
    types = " <|constrain|>json", " json", ""
    return [order + each + MESSAGE for order in orders for each in types]
