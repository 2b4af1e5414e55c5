"""Keeps DP groups in lockstep when they share experts, whose collectives need every group.

Such groups take one *joint step*, which lasts as long for each of them. They therefore size it by
the same rule, and fit their cost models to the same description of it: the largest decode batch of
any group, plus the most prompt work of any group. Each group's numbers travel with the batch sizes
that the runners exchange at the start of a step, and the other groups have them when it ends.

Drafts lengthen the joint step, but groups that draft at the same time share that cost. So a group's
drafts must pay only for its share of the streams in the groups that would not draft themselves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from baton.engine.step_work import StepWork
from baton.scheduler.events import PeerLoad
from baton.scheduler.plan import Plan, StepResult


class _GroupStep(NamedTuple):
    """What a group tells the others about its part of a step. It travels as a list of integers."""

    has_streams: int
    wants_drafts: int  # as in `Speculator`
    draft_microseconds: int  # spent in the draft model's passes
    work: StepWork

    @classmethod
    def parse(cls, values: Sequence[int]) -> "_GroupStep":
        return cls(values[0], values[1], values[2], StepWork(*values[3:]))

    def attach(self, plan: Plan) -> Plan:
        return replace(plan, shared_values=(*self[:3], *self.work))


def with_real_drafts(plan: Plan, num_drafts: Sequence[int], draft_seconds: float) -> Plan:
    """Corrects a plan's `shared_values` once its drafts have been sampled.

    `num_drafts` has a number for each span with `drafts`, which may be less than it allows.
    """
    work = StepWork.of(plan, StepResult((), (), draft_counts=[(n, 0) for n in num_drafts]))
    step = _GroupStep.parse(plan.shared_values)
    return step._replace(draft_microseconds=round(1e6 * draft_seconds), work=work).attach(plan)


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

    def start_step(self, plan: Plan, *, has_streams: bool, wants_drafts: bool) -> Plan:
        """Counts a step of this group, and tells the others if it is the first to get this far.

        Returns the plan, with what the other groups should know about it.
        """
        self._num_started += 1
        if self.observe(self._num_started):
            self._announce(self._num_started)
        self._has_streams = has_streams
        return _GroupStep(int(has_streams), int(wants_drafts), 0, StepWork.of(plan)).attach(plan)

    def finish_step(self, result: StepResult) -> tuple[StepWork, float]:
        """Updates `others`. Returns the work of the joint step, and its seconds of draft passes."""
        groups = [_GroupStep.parse(values) for values in result.shared_values]
        others = [group for rank, group in enumerate(groups) if rank != self._dp_rank]
        undrafted = [group.work.decode_tokens for group in others if not group.wants_drafts]
        self.others = PeerLoad(
            batch_size=max(group.work.decode_tokens for group in others),
            context_tokens=max(group.work.decode_context_tokens for group in others),
            has_streams=any(group.has_streams for group in others),
            delayed_streams=sum(undrafted) / (len(groups) - len(undrafted)),
        )
        work = StepWork(*map(max, zip(*[group.work for group in groups], strict=True)))
        return work, max(group.draft_microseconds for group in groups) / 1e6

    def observe(self, num_steps: int) -> bool:
        """Records that some group has started `num_steps`. Returns True for a new maximum."""
        is_new = num_steps > self._max_started
        self._max_started = max(num_steps, self._max_started)
        return is_new
