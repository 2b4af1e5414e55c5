"""Plays one workload against a server and reduces the answers to figures."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from baton_loadtest.client import Answer, Client
from baton_loadtest.workloads import Conversation, Group


@dataclass(frozen=True)
class Latency:
    """In milliseconds. Percentiles are by nearest rank, so each is a time that was seen."""

    p50: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self | None:
        if not seconds:
            return None
        ordered = sorted(seconds)
        return cls(*(1e3 * ordered[math.ceil(p * len(ordered) / 100) - 1] for p in (50, 99, 100)))


@dataclass(frozen=True)
class Run:
    """The figures of one run. Tokens and latencies are those of the requests that succeeded."""

    requests: int
    seconds: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    ttft_ms: Latency | None
    inter_token_ms: Latency | None
    hit_rate: float | None
    miscounted_prompts: int  # whose length in the server's tokens was not the intended one
    errors: list[str]


async def play(
    client: Client, model: str, groups: Sequence[Group], on_answer: Callable[[], None]
) -> Run:
    answers: list[Answer] = []
    miscounted = 0

    async def converse(conversations: Iterator[Conversation], delay: float) -> None:
        nonlocal miscounted
        await asyncio.sleep(delay)
        for conversation in conversations:
            history = ""
            for turn in conversation:
                prompt = history + "".join(turn.words)
                answer = await client.complete(model, prompt, turn.output_tokens)
                # A server may add a BOS token, and an answer may not tokenize as it was generated.
                if not history and not answer.error:
                    miscounted += answer.prompt_tokens - len(turn.words) not in (0, 1)
                history = prompt + answer.text
                answers.append(answer)
                on_answer()

    started = time.perf_counter()
    async with asyncio.TaskGroup() as clients:
        for group in groups:
            queue = iter(group.conversations)
            for _ in range(group.at_once):
                clients.create_task(converse(queue, group.delay))
    return summarize(answers, time.perf_counter() - started, miscounted)


def summarize(answers: Sequence[Answer], seconds: float, miscounted: int) -> Run:
    good = [answer for answer in answers if not answer.error]
    prompt_tokens = sum(answer.prompt_tokens for answer in good)
    output_tokens = sum(answer.output_tokens for answer in good)
    cached = [answer.cached_tokens for answer in good if answer.cached_tokens is not None]
    gaps = [b - a for answer in good for a, b in itertools.pairwise(answer.token_times)]
    return Run(
        requests=len(answers),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        ttft_ms=Latency.of([answer.token_times[0] for answer in good]),
        inter_token_ms=Latency.of(gaps),
        hit_rate=sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        miscounted_prompts=miscounted,
        errors=[answer.error for answer in answers if answer.error],
    )
