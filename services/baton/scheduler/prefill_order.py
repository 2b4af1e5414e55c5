"""The order in which prompts get a step's budget, under `--schedule-policy deadline`.

A prompt's *deadline* is its arrival plus the TTFT target. Within a priority, the order is:

1. Requests that are computed again in mid-output, whose clients' streams have stopped.
2. The largest set of prompts that can all meet their deadlines. Among those, a shorter one goes
   first wherever that makes no other late.
3. The prompts that will be late anyway, shortest first.
4. The further prompts of API calls that already have a request admitted or ahead, by their turn.

So that none starves, the oldest prompt goes first whenever it has had less than `OLDEST_SHARE` of
the recent prompt tokens. If it cannot run then, as when it waits for a prefix that another prompt
is computing, the oldest admitted prompt goes first in the next step.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from baton.scheduler.request import Request, RequestStatus
from baton_common.step_cost import OLDEST_SHARE


class Prompt(NamedTuple):
    """A running or waiting request that has more than one token to compute."""

    request: Request
    turn: int  # how many requests of its call go before it
    seconds: float  # the predicted time until it is computed, if it went first


class PrefillOrder:
    """Ranks the prompts for each step, and keeps count of what the oldest is owed."""

    def __init__(self, ttft_target: float) -> None:
        self._ttft_target = ttft_target
        self.oldest: Request | None = None  # in the latest ranking
        self._steps_owed = 0.0  # to the oldest prompt
        self._oldest_could_not_run = False  # in the latest step, although it went first

    def rank(self, prompts: Sequence[Prompt], now: float) -> dict[Request, int]:
        """Returns each prompt's place, from 0. `now` is when the step being planned will start."""
        by_age = sorted(prompts, key=lambda prompt: prompt.request.arrival_index)
        # Lower priorities get only what is left of a step, so their deadlines do not count yet.
        top_priority = max([prompt.request.priority for prompt in by_age], default=0)
        foremost = [prompt for prompt in by_age if prompt.request.priority == top_priority]
        self.oldest = self._choose_oldest(foremost)
        first_turns = [prompt for prompt in foremost if not prompt.turn]
        slacks = [each.request.arrival_time + self._ttft_target - now for each in first_turns]
        on_time = _schedule_on_time([prompt.seconds for prompt in first_turns], slacks)
        places = {first_turns[index].request: place for place, index in enumerate(on_time)}
        for request, _, _ in foremost:
            if request.num_tokens > request.num_prompt_tokens:
                places[request] = -1
        if self.oldest and self._steps_owed >= 1:
            places[self.oldest] = -2

        def sort_key(prompt: Prompt) -> tuple[int, int, int, float]:
            request, turn, seconds = prompt
            return (
                -request.priority,
                places.get(request, len(on_time)),
                turn,
                0 if turn else seconds,
            )

        return {each.request: place for place, each in enumerate(sorted(by_age, key=sort_key))}

    def record_step(self, oldest_share: float) -> None:
        """Takes the share of the step's prompt tokens that went to `oldest`."""
        self._oldest_could_not_run = self._steps_owed >= 1 and not oldest_share
        self._steps_owed = min(1, max(0, self._steps_owed + OLDEST_SHARE - oldest_share))

    def _choose_oldest(self, by_age: Sequence[Prompt]) -> Request | None:
        if self._oldest_could_not_run:
            by_age = [p for p in by_age if p.request.status is RequestStatus.RUNNING] or by_age
        return by_age[0].request if by_age else None


def _schedule_on_time(durations: Sequence[float], deadlines: Sequence[float]) -> list[int]:
    """Returns the indices of the most jobs that meet their ascending deadlines, in order to run.

    Moore and Hodgson's algorithm chooses them. Smith's rule then orders them for the least mean
    time: it fills the schedule from its end, with the longest job that may end there.
    """
    longest: list[tuple[float, int]] = []
    end = 0.0
    for index, (duration, deadline) in enumerate(zip(durations, deadlines, strict=True)):
        if duration <= deadline:
            heappush(longest, (-duration, -index))
            if (end := end + duration) > deadline:
                end += heappop(longest)[0]
    chosen = sorted(-index for _, index in longest)
    longest, backward = [], []
    while chosen or longest:
        while chosen and (deadlines[chosen[-1]] >= end or not longest):
            index = chosen.pop()
            heappush(longest, (-durations[index], -index))
        negative_duration, negative_index = heappop(longest)
        end += negative_duration
        backward.append(-negative_index)
    return backward[::-1]
