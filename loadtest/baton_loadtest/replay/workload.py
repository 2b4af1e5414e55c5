"""Turns a trace into a workload of random words that has the trace's times, lengths and sharing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from baton_common.errors import StartupError
from baton_loadtest.replay.arrivals import TraceRequest
from baton_loadtest.replay.trace_file import number_blocks
from baton_loadtest.workloads import ClientGroup, Turn, Workload, random_words

REPLAY = "replay"  # the name under which a trace is reported
_MAX_PROMPT_TOKENS = 200_000_000  # per run. Each takes 8 bytes of memory.
_RESERVED_TOKENS = 2  # A server may add a BOS token, and may want one position to stay free.


@dataclass(frozen=True)
class TraceSummary:
    """What a replay sends, after the lengths were scaled and cut."""

    file: str
    scale: float
    requests: int
    seconds: float  # from the first arrival to the last, at the trace's own speed
    prompt_tokens: int
    output_tokens: int
    context_length: int | None  # None if no server stated one
    cut_requests: int  # the requests that were shortened to fit the context

    @property
    def rate(self) -> float:
        """The mean number of arrivals a second, at the trace's own speed."""
        if not self.seconds:
            raise StartupError(f"the requests of {self.file} all arrive at once, so it has no rate")
        return (self.requests - 1) / self.seconds

    def describe(self) -> str:
        text = f"{self.requests:,} requests of {self.file}, which span {self.seconds:,.1f} s"
        text += f", with lengths divided by {self.scale:g}" * (self.scale != 1)
        text += f": {self.prompt_tokens:,} prompt and {self.output_tokens:,} output tokens."
        if self.cut_requests:
            text += f" {self.cut_requests:,} were cut to fit a context of {self.context_length:,}."
        return text


@dataclass(frozen=True)
class ScaledTrace:
    """A trace's requests at the lengths at which they are sent. Create it with `scale_trace`."""

    summary: TraceSummary
    requests: Sequence[TraceRequest]  # Their `block_tokens` are not scaled.

    def at_speed(self, speed: float) -> Workload:
        """Returns an open-loop workload whose arrivals come `speed` times as fast as recorded."""

        def make(rng: Random) -> list[ClientGroup]:
            return [
                ClientGroup([(turn,)], 1, request.seconds / speed, is_open_loop=True)
                for request, turn in zip(self.requests, self._turns(rng), strict=True)
            ]

        return make

    def at_rate(self, rate: float) -> Workload:
        """Returns the workload at the speed that gives a mean of `rate` arrivals a second."""
        return self.at_speed(rate / self.summary.rate)

    def _turns(self, rng: Random) -> list[Turn]:
        """Gives each distinct block new random words, and joins each request's blocks."""
        block_ids: dict[tuple[int, int], int] = {}
        block_words: dict[int, tuple[str, ...]] = {}
        turns = []
        for request in self.requests:
            words: list[str] = []
            num_shared = 0
            for count, block in enumerate(number_blocks(request.hashes, block_ids), 1):
                # Rounding each block's end, and not its size, keeps a prefix's length in scale even
                # where a block shrinks to less than a token.
                end = round(count * request.block_tokens / self.summary.scale)
                size = min(end, request.prompt_tokens) - len(words)
                known = block_words.get(block, ())
                num_shared += min(size, len(known))
                block_words[block] = known + random_words(rng, size - len(known))
                words += block_words[block][:size]
            words += random_words(rng, request.prompt_tokens - len(words))
            turns.append(Turn(tuple(words), request.output_tokens, num_shared))
        return turns


def scale_trace(
    file: str, requests: Sequence[TraceRequest], scale: float, context_length: int | None
) -> ScaledTrace:
    """Divides all lengths by `scale`, and cuts the requests that are still too long."""
    scaled = [
        replace(
            request,
            prompt_tokens=max(1, round(request.prompt_tokens / scale)),
            output_tokens=max(1, round(request.output_tokens / scale)),
        )
        for request in requests
    ]
    fitted = [_cut(request, context_length) for request in scaled] if context_length else scaled
    if (prompt_tokens := sum(each.prompt_tokens for each in fitted)) > _MAX_PROMPT_TOKENS:
        raise StartupError(
            f"{file} has {prompt_tokens:,} prompt tokens, and a run takes {_MAX_PROMPT_TOKENS:,}. "
            "Lower --num-requests, or raise --scale."
        )
    summary = TraceSummary(
        file,
        scale,
        requests=len(fitted),
        seconds=fitted[-1].seconds,
        prompt_tokens=prompt_tokens,
        output_tokens=sum(request.output_tokens for request in fitted),
        context_length=context_length,
        cut_requests=sum(a != b for a, b in zip(scaled, fitted, strict=True)),
    )
    return ScaledTrace(summary, fitted)


def _cut(request: TraceRequest, context_length: int) -> TraceRequest:
    """Cuts the prompt's end, so that its prefix stays. An output is cut only down to half."""
    room = max(2, context_length - _RESERVED_TOKENS)
    output = min(request.output_tokens, max(room // 2, room - request.prompt_tokens))
    prompt = min(request.prompt_tokens, room - output)
    return replace(request, prompt_tokens=prompt, output_tokens=output)
