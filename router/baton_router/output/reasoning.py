"""The formats of a model's reasoning, and a tracker of where it ends among an output's tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate

from baton_router.output import harmony

_NUM_RECENT_TOKENS = 48  # No marker has more bytes than this, with the text that confirms it.
_MAX_PARTIAL_BYTES = 3  # of an unfinished UTF-8 character
_NUM_REST_TOKENS = 256  # This many tokens after the reasoning are kept, to find the content.


class ReasoningState(Enum):
    """Whether the output that follows is reasoning."""

    OFF = auto()  # The output is content from here on.
    MAY_START = auto()  # The output is reasoning if it begins with the format's `start`.
    STARTED = auto()  # The output is reasoning until the format's `end`, or a tool call.


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    signature: str  # a regex that finds this format in a chat template's source
    start: str
    end: str
    header_end: str = ""  # If set, the content follows a header that ends with this marker.
    omits_start: bool = False  # The output begins inside the reasoning, without `start`.

    def state_after(self, prompt_tail: str, *, is_new_turn: bool) -> ReasoningState:
        """Returns the model's state after a prompt that ends with `prompt_tail`."""
        prompt_tail = prompt_tail.rstrip()
        if prompt_tail.endswith(self.start):
            return ReasoningState.STARTED
        if not is_new_turn or prompt_tail.endswith(self.header_end or self.end):
            return ReasoningState.OFF
        return ReasoningState.STARTED if self.omits_start else ReasoningState.MAY_START

    def state_inside(self, message: str) -> ReasoningState:
        """Returns the model's state where it continues the text of an assistant `message`."""
        is_open = message.rfind(self.start) > message.rfind(self.end)
        return ReasoningState.STARTED if is_open else ReasoningState.OFF


THINK = ReasoningFormat("</?think>", "<think>", "</think>")
HARMONY = ReasoningFormat(r"<\|channel\|>", harmony.ANALYSIS_HEADER, harmony.END, harmony.MESSAGE)
GEMMA4 = ReasoningFormat(r"<\|channel>", "<|channel>thought", "<channel|>")
MISTRAL = ReasoningFormat(r"\[THINK\]", "[THINK]", "[/THINK]")

# The values of `--reasoning-parser` that mean something other than `THINK`.
_FORMATS_BY_PARSER = {
    "none": None,
    "gpt-oss": HARMONY,
    "openai_gptoss": HARMONY,
    "gemma4": GEMMA4,
    "mistral": MISTRAL,
    **dict.fromkeys(
        ["deepseek-r1", "deepseek_r1", "qwen3-thinking", "minimax", "minimax_m2"],
        replace(THINK, omits_start=True),
    ),
}


def find_reasoning_format(template: str, parser: str = "auto") -> ReasoningFormat | None:
    """Returns the format that `--reasoning-parser` names, or that a template's source shows."""
    if parser != "auto":
        return _FORMATS_BY_PARSER.get(parser, THINK)
    formats = HARMONY, GEMMA4, MISTRAL, THINK
    return next((each for each in formats if re.search(each.signature, template)), None)


class ReasoningTracker:
    """Follows an output's tokens to the end of its reasoning, by the `OutputParser`'s rules.

    The usage, the thinking budget and stop strings need that position in tokens, which the parser
    does not know. The result does not depend on how the tokens are batched.
    """

    def __init__(
        self,
        fmt: ReasoningFormat,
        state: ReasoningState,
        token_bytes: Mapping[int, bytes],
        call_start: str = "",
    ) -> None:
        """A match of the regex `call_start` ends the reasoning too."""
        self._format, self.state = fmt, state
        self._has_reasoned = False  # whether the output had reasoning, and that has ended
        self._rest: list[bytes] = []  # the first bytes after the reasoning
        self._token_bytes, self._start = token_bytes, fmt.start.encode()
        end = f"({re.escape(fmt.end)})"
        self._end = re.compile((f"{end}|{call_start}" if call_start else end).encode())
        self._first_byte = re.compile(rb"[<\[]")  # Every marker begins with one of these.
        self._recent: list[bytes] = []  # the latest tokens, in which a marker may have begun
        self._num_earlier = 0  # the reasoning's tokens before those

    @property
    def num_tokens(self) -> int:
        """The tokens of reasoning so far, without its markers."""
        return self._num_earlier + len(self._recent) * (self.state is ReasoningState.STARTED)

    @property
    def is_inside_character(self) -> bool:
        """Whether the latest token ends in the middle of a UTF-8 character."""
        data = b"".join(self._recent[-_MAX_PARTIAL_BYTES:])
        leads = zip(reversed(data), (0xC0, 0xE0, 0xF0), strict=False)
        return next((byte >= least for byte, least in leads if not 0x80 <= byte < 0xC0), False)

    def first_content(self) -> str:
        """Returns the content so far, or "" before it begins. It holds only the content's start."""
        text = b"".join(self._rest).decode(errors="ignore")
        if len(self._rest) >= _NUM_REST_TOKENS:  # No header is this long.
            return text[-1:] or " "
        if header_end := self._format.header_end:
            return text.partition(header_end)[2]
        return text.lstrip("\n") if self._has_reasoned else text

    def push(self, tokens: list[int]) -> None:
        if self.state is ReasoningState.OFF:
            if len(self._rest) < _NUM_REST_TOKENS:
                self._rest += map(self._token_bytes.__getitem__, tokens)
            return
        recent = self._recent
        recent += map(self._token_bytes.__getitem__, tokens)
        if self.state is ReasoningState.MAY_START:
            self._look_for_start()
        if self.state is not ReasoningState.STARTED:
            return
        data = b"".join(recent)
        may_end = self._first_byte.search(data)
        if may_end and (match := self._end.search(data)):
            self._num_earlier += bisect_right(list(accumulate(map(len, recent))), match.start())
            self.state, self._has_reasoned = ReasoningState.OFF, True
            self._rest = [data[match.end() if match[1] else match.start() :]]
        elif (num_old := len(recent) - (_NUM_RECENT_TOKENS if may_end else _MAX_PARTIAL_BYTES)) > 0:
            self._num_earlier += num_old
            del recent[:num_old]

    def _look_for_start(self) -> None:
        data = b"".join(self._recent)
        if (text := data.lstrip()).startswith(self._start):
            end = len(data) - len(text) + len(self._start)
            del self._recent[: bisect_left(list(accumulate(map(len, self._recent))), end) + 1]
            self.state = ReasoningState.STARTED
        elif not self._start.startswith(text):
            self.state, self._rest = ReasoningState.OFF, [data]
        elif not text:
            del self._recent[:-_NUM_RECENT_TOKENS]  # An output may be nothing but white space.
