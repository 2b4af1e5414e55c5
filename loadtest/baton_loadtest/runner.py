"""Runs one workload against a server, and summarizes the results of its requests."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from baton_common.settings import ProcessSettings
from baton_loadtest.client import BenchClient, RequestResult
from baton_loadtest.timeline import TimelinePoint
from baton_loadtest.workloads import ClientGroup, Conversation, Turn


@dataclass(frozen=True)
class LatencyPercentiles:
    """Latency percentiles in milliseconds. They use nearest rank, so each is an observed value."""

    p50: float
    p99: float
    max: float

    @classmethod
    def from_seconds(cls, seconds: Sequence[float]) -> Self | None:
        if not seconds:
            return None
        ordered = sorted(seconds)
        return cls(*(1e3 * ordered[math.ceil(p * len(ordered) / 100) - 1] for p in (50, 99, 100)))


@dataclass(frozen=True)
class LatencyTargets:
    """The latencies, in seconds, that a request must meet. The defaults are a Baton server's."""

    ttft: float = ProcessSettings.model_fields["ttft_target"].default
    # This bounds a request's mean time per token after the first, which vLLM's `--goodput` and
    # DistServe call TPOT.
    itl: float = ProcessSettings.model_fields["itl_target"].default

    def are_met(self, result: RequestResult) -> bool:
        """Whether the request succeeded within both targets."""
        return (
            not result.error
            and result.token_times[0] <= self.ttft
            and time_per_token(result) <= self.itl
        )

    def describe(self) -> str:
        return f"a first token within {self.ttft:g} s and a mean gap within {self.itl:g} s"


@dataclass(frozen=True)
class Goodput:
    """The requests that succeeded within the latency targets."""

    requests_per_second: float
    share: float  # their fraction of all requests, including failed ones


@dataclass(frozen=True)
class TargetAttainment:
    """How often each target was met by itself. A failed request misses both."""

    ttft: float  # the share of requests
    itl: float  # the share of requests, by their mean time per token
    gaps: float | None  # the share of single gaps, which shows the stalls that a mean hides


@dataclass(frozen=True)
class SpeculationSummary:
    """What speculative decoding did in a run."""

    accept_length: float  # the mean output tokens of a decode step
    accept_rate: float  # the share of the drafts that were accepted

    @classmethod
    def of(cls, results: Sequence[RequestResult]) -> Self | None:
        counts = [result.drafts for result in results if result.drafts]
        steps = sum(each.spec_verify_ct for each in counts)
        proposed = sum(each.spec_num_proposed_drafts for each in counts)
        accepted = sum(each.spec_num_correct_drafts for each in counts)
        return cls(1 + accepted / steps, accepted / proposed) if steps and proposed else None


@dataclass(frozen=True)
class RunResult:
    """The summary of one run. Token counts and latencies cover only the successful requests."""

    requests: int
    seconds: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    ttft_ms: LatencyPercentiles | None
    inter_token_ms: LatencyPercentiles | None  # see `RequestResult.gaps`
    hit_rate: float | None
    miscounted_prompts: int  # prompts that the server tokenized to another length than intended
    errors: list[str]
    time_per_token_ms: LatencyPercentiles | None = None  # each request's mean time per output token
    tokens_per_chunk: float | None = None
    goodput: Goodput | None = None
    send_lag_ms: LatencyPercentiles | None = None  # how late the client sent open-loop requests
    timeline: list[TimelinePoint] | None = None
    attainment: TargetAttainment | None = None
    gaps_are_per_token: bool = False  # whether the server counted the tokens of every chunk
    speculation: SpeculationSummary | None = None  # if the server reported drafts


async def run_workload(
    client: BenchClient,
    model: str,
    groups: Sequence[ClientGroup],
    on_result: Callable[[], None],
    targets: LatencyTargets | None = None,
) -> RunResult:
    """Sends the groups' requests and returns their summary. `on_result` is called after each."""
    results: list[RequestResult] = []
    background: list[RequestResult] = []
    lags: list[float] = []
    miscounted = 0

    async def run_client(
        conversations: Iterator[Conversation], planned: float | None, into: list[RequestResult]
    ) -> None:
        """Acts as one client. `planned` is the `perf_counter` time at which it was due to start."""
        nonlocal miscounted
        for conversation in conversations:
            history = ""
            for turn in conversation:
                prompt, lag = history + "".join(turn.words), 0.0
                if planned is not None:
                    lags.append(lag := max(0.0, time.perf_counter() - planned))
                    planned = None
                result = await client.complete(model, prompt, turn.output_tokens)
                # Check only a first turn, because an output may not tokenize as it was generated.
                miscounted += not history and is_miscounted(turn, result)
                history = prompt + result.text
                into.append(result.delayed_by(lag))
                on_result()

    in_order = sorted(groups, key=lambda group: group.delay)
    started = time.perf_counter()
    async with asyncio.TaskGroup() as clients:
        for group in in_order:
            due, queue = started + group.delay, iter(group.conversations)
            if (wait := due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            into = background if group.is_background else results
            for _ in range(group.concurrency):
                clients.create_task(run_client(queue, due if group.is_open_loop else None, into))
    run = summarize(results, time.perf_counter() - started, miscounted, targets, background)
    return replace(run, send_lag_ms=LatencyPercentiles.from_seconds(lags))


def is_miscounted(turn: Turn, result: RequestResult) -> bool:
    """Whether the server did not count one token a word. It may add a BOS token."""
    return not result.error and result.prompt_tokens - len(turn.words) not in (0, 1)


def summarize(
    results: Sequence[RequestResult],
    seconds: float,
    miscounted: int,
    targets: LatencyTargets | None = None,
    background: Sequence[RequestResult] = (),
) -> RunResult:
    """Summarizes the requests of a run that took `seconds`.

    `background` requests add their tokens and errors, but not their latencies.
    """
    everything = [*results, *background]
    succeeded = [result for result in everything if not result.error]
    timed = [result for result in results if not result.error]
    prompt_tokens = sum(result.prompt_tokens for result in succeeded)
    output_tokens = sum(result.output_tokens for result in succeeded)
    num_chunks = sum(len(result.token_times) for result in succeeded)
    cached = [result.cached_tokens for result in succeeded if result.cached_tokens is not None]
    gaps = [gap for result in timed for gap in result.gaps()]
    goodput = attainment = None
    if targets:
        num_met = sum(map(targets.are_met, results))
        goodput = Goodput(num_met / seconds, num_met / len(results))
        attainment = TargetAttainment(
            ttft=sum(result.token_times[0] <= targets.ttft for result in timed) / len(results),
            itl=sum(time_per_token(result) <= targets.itl for result in timed) / len(results),
            gaps=sum(gap <= targets.itl for gap in gaps) / len(gaps) if gaps else None,
        )
    return RunResult(
        requests=len(everything),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        ttft_ms=LatencyPercentiles.from_seconds([result.token_times[0] for result in timed]),
        inter_token_ms=LatencyPercentiles.from_seconds(gaps),
        hit_rate=sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        miscounted_prompts=miscounted,
        errors=[result.error for result in everything if result.error],
        time_per_token_ms=LatencyPercentiles.from_seconds(
            [time_per_token(result) for result in timed if result.output_tokens > 1]
        ),
        tokens_per_chunk=output_tokens / num_chunks if succeeded else None,
        goodput=goodput,
        attainment=attainment,
        gaps_are_per_token=all(result.token_counts for result in succeeded),
        speculation=SpeculationSummary.of(succeeded),
    )


def time_per_token(result: RequestResult) -> float:
    """Returns a request's mean time per token after the first, or 0 if it has only one."""
    return (result.token_times[-1] - result.token_times[0]) / max(1, result.output_tokens - 1)
