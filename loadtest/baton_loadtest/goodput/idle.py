"""Measures a server that has no other work, with single requests.

No load makes a request faster than it is alone. These requests therefore show in seconds whether
any rate can pass, which trials at ever lower rates would take many minutes to show.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from baton_loadtest.client import BenchClient, RequestResult
from baton_loadtest.goodput.trial import allowed_misses
from baton_loadtest.runner import LatencyTargets, time_per_token
from baton_loadtest.workloads import Turn, random_words

DRAIN_SECONDS = 30
_SHORT_REQUEST = 16, 8  # its prompt and output tokens
_NOISE_SECONDS = 0.05


@dataclass(frozen=True)
class IdleLimits:
    """What a workload's requests achieve one at a time. Exactly one of the fields is set."""

    # If no rate can pass, the share of requests that meet the targets even alone.
    attainment: float | None = None
    prompt_tokens_per_second: float | None = None


@dataclass
class IdleProbe:
    """Sends single requests to one server. Call `calibrate` first, while the server is idle."""

    client: BenchClient
    model: str
    targets: LatencyTargets
    errors: list[str] = field(default_factory=list)
    failed_drains: int = 0
    _short_seconds: float = 0.0
    _seconds_per_token: float = 0.0

    async def calibrate(self) -> None:
        """Times a short request. The best of three counts, since noise only ever adds time."""
        results = [await self._send(*_SHORT_REQUEST) for _ in range(3)]
        if succeeded := [result for result in results if not result.error]:
            self._short_seconds = min(result.token_times[-1] for result in succeeded)
            self._seconds_per_token = min(map(time_per_token, succeeded))

    async def drain(self) -> None:
        """Waits until a short request is about as fast as on the idle server.

        A server notices a hang-up only between steps or at its next write, and no route that all
        servers have says when it has done so.
        """
        limit = 1.5 * self._short_seconds + _NOISE_SECONDS
        deadline = time.perf_counter() + DRAIN_SECONDS
        while time.perf_counter() < deadline:
            result = await self._send(*_SHORT_REQUEST)
            if result.error:
                break
            if result.token_times[-1] <= limit:
                return
        self.failed_drains += 1

    async def find_limits(self, turns: Sequence[Turn]) -> IdleLimits:
        """Finds whether enough of the requests can meet the targets when each runs alone.

        A request is stood in for by a prompt of only its uncached tokens, which is never slower. A
        longer prompt is assumed to be no faster, so that a bisection over the lengths is enough.
        """
        decodes_in_time = self._seconds_per_token <= self.targets.itl
        lengths = sorted(t.new_tokens for t in turns if decodes_in_time or t.output_tokens == 1)
        num_needed = len(turns) - allowed_misses(len(turns))
        if len(lengths) >= num_needed:
            deciding = lengths[num_needed - 1]
            # One slow step must not end the search, so this prompt gets a second try.
            if ttft := await self._ttft(deciding) or await self._ttft(deciding):
                return IdleLimits(prompt_tokens_per_second=deciding / ttft)
            lengths = [length for length in lengths if length < deciding]
        low, high = 0, len(lengths)  # `lengths[:low]` are in time, and `lengths[high:]` are not.
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if await self._ttft(lengths[middle]) else (low, middle)
        return IdleLimits(attainment=low / len(turns))

    async def _ttft(self, prompt_tokens: int) -> float | None:
        """Returns the TTFT of a new prompt, or None if it misses the target."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.targets.ttft + _NOISE_SECONDS):
                result = await self._send(prompt_tokens, 1)
            return result.token_times[0] if self.targets.are_met(result) else None
        await self.drain()
        return None

    async def _send(self, prompt_tokens: int, output_tokens: int) -> RequestResult:
        prompt = "".join(random_words(Random(), prompt_tokens))
        result = await self.client.complete(self.model, prompt, output_tokens)
        if result.error:
            self.errors.append(result.error)
        return result
