"""Keeps DP groups in lockstep when they share experts, whose collectives need every group.

Such groups take one *joint step*, which lasts as long for each of them. They therefore size it by
the same rule, and fit their cost models to the same description of it: the largest decode batch of
any group, plus the most prompt work of any group. Each group's numbers travel with the batch sizes
that the runners exchange at the start of a step, and the other groups have them when it ends.
"""

from collections.abc import Callable

from msgspec.structs import replace

from baton.engine.step_work import StepWork
from baton.scheduler.events import PeerLoad
from baton.scheduler.plan import Plan, StepResult


class DPStepSync:
    """Counts steps, so that each DP group runs as many as the busiest one, and shares their sizes.

    A group that is behind and has no work runs an empty step. No messages are sent while every
    group is idle, so an idle worker sleeps.
    """

    def __init__(self, dp_rank: int, announce: Callable[[int], None]) -> None:
        """`announce` sends a step count to the other groups, which pass it to `observe`."""
        self._dp_rank = dp_rank
        self._announce = announce
        self._num_started = 0  # by this group
        self._max_started = 0  # by any group
        self._has_streams = False  # as of the latest step that has started
        self.others = PeerLoad()  # as of the latest step that has ended

    @property
    def is_behind(self) -> bool:
        return self._num_started < self._max_started

    @property
    def may_plan_ahead(self) -> bool:
        """Whether a step may be planned before the one in flight has ended.

        While no group has streams, chunks are large. The step in flight may give another group its
        first stream, which would then wait for one such chunk.
        """
        return self._has_streams or self.others.has_streams

    def start_step(self, plan: Plan, *, has_streams: bool) -> Plan:
        """Counts a step of this group, and tells the others if it is the first to get this far.

        Returns the plan, with what the other groups should know about it.
        """
        self._num_started += 1
        if self.observe(self._num_started):
            self._announce(self._num_started)
        self._has_streams = has_streams
        return replace(plan, shared_values=(int(has_streams), *StepWork.of(plan)))

    def finish_step(self, result: StepResult) -> StepWork:
        """Updates `others`, and returns the work of the joint step."""
        groups = result.shared_values
        others = [values for rank, values in enumerate(groups) if rank != self._dp_rank]
        has_streams, batch_size, context_tokens, *_ = map(max, zip(*others, strict=True))
        self.others = PeerLoad(batch_size, context_tokens, bool(has_streams))
        _, *work = map(max, zip(*groups, strict=True))
        return StepWork(*work)

    def observe(self, num_steps: int) -> bool:
        """Records that some group has started `num_steps`. Returns True for a new maximum."""
        is_new = num_steps > self._max_started
        self._max_started = max(num_steps, self._max_started)
        return is_new
