"""The router's picture of the prompts that one worker has yet to compute."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from baton_common.step_cost import StepCost
from baton_proto.v1.worker_pb2 import PromptSpan


class QueuePosition(NamedTuple):
    """A prompt's place in a worker's queue. The times are what the prompts add to steps."""

    seconds_ahead: float
    seconds_behind: float
    num_behind: int


class PromptQueue:
    """The uncomputed parts of a worker's prompts, from all routers, in their likely order.

    Under `--schedule-policy deadline`, that order is taken to be shortest first. The worker departs
    from it only to meet a deadline. Under the other policies it is the order of arrival.
    """

    def __init__(self, *, shortest_first: bool) -> None:
        self.num_own_tokens = 0  # in this router's prompts
        self.num_other_tokens = 0  # in those of other routers
        self._shortest_first = shortest_first
        self._own: dict[str, range] = {}  # the positions to compute, by attempt id
        self._others: list[range] = []
        # The order is computed on demand, and kept until the prompts or the cost model change.
        self._ordered_for: StepCost | None = None
        self._order: list[tuple[str, float]] = []  # attempt ids, or "" for others, with durations
        self._totals = [0.0]  # the duration of the first n prompts

    def __len__(self) -> int:
        return len(self._own) + len(self._others)

    def add(self, id: str, positions: range) -> None:
        self._own[id], self._ordered_for = positions, None
        self.num_own_tokens += len(positions)

    def remove(self, id: str) -> None:
        if (positions := self._own.pop(id, None)) is not None:
            self.num_own_tokens -= len(positions)
            self._ordered_for = None

    def set_progress(self, computed_tokens: Mapping[str, int]) -> None:
        """Takes the position that each of this router's running prompts has reached."""
        for id, position in computed_tokens.items():
            if (positions := self._own.get(id)) is not None:
                self.num_own_tokens -= len(positions)
                self.add(id, range(position, positions.stop))

    def set_others(self, prompts: Sequence[PromptSpan]) -> None:
        self._others, self._ordered_for = [range(each.start, each.end) for each in prompts], None
        self.num_other_tokens = sum(map(len, self._others))

    def total_seconds(self, cost: StepCost) -> float:
        """Returns the time that all prompts will add to steps."""
        self._update_order(cost)
        return self._totals[-1]

    def position_for(self, cost: StepCost, seconds: float) -> QueuePosition:
        """Returns the position that a new prompt would get, if it adds `seconds` to steps."""
        self._update_order(cost)
        index = size = len(self._order)
        if self._shortest_first:
            index = bisect_right(self._order, seconds, key=itemgetter(1))
        ahead = self._totals[index]
        return QueuePosition(ahead, self._totals[-1] - ahead, size - index)

    def own_prompts(self, cost: StepCost) -> Iterator[tuple[str, float, QueuePosition]]:
        """Yields the attempt id, duration and position of this router's prompts, in order."""
        self._update_order(cost)
        order, totals = self._order, self._totals
        for index, (id, seconds) in enumerate(order):
            if id:
                behind = totals[-1] - totals[index + 1]
                yield id, seconds, QueuePosition(totals[index], behind, len(order) - index - 1)

    def _update_order(self, cost: StepCost) -> None:
        if cost is self._ordered_for:
            return
        prompts = [*(("", positions) for positions in self._others), *self._own.items()]
        order = [(id, cost.span_seconds(span.start, span.stop)) for id, span in prompts]
        if self._shortest_first:
            order.sort(key=itemgetter(1))
        self._ordered_for, self._order = cost, order
        self._totals = list(accumulate(map(itemgetter(1), order), initial=0.0))
