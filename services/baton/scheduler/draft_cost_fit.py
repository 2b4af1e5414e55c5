"""Learns the two costs of drafts that a worker's `StepCost` does not describe.

One is a draft model's pass. The other is a draft in a small step, whose arithmetic partly hides
behind the reading of the weights, and so costs less than the linear model says. Both are kept for
each magnitude of the batch size, as shares of a plain step, which hold when the device's speed
changes.
"""

from collections import defaultdict, deque
from math import inf
from statistics import median, median_low
from typing import NamedTuple

from baton.scheduler.plan import StepResult

# Each estimate is the median of at most this many samples.
_PASS_SAMPLES, _DRAFT_SAMPLES = 9, 31
_MIN_DRAFT_SAMPLES = 7
# Slow passes stop the drafting, and then no new sample corrects them. So they are forgotten after
# this many steps without a pass.
_PASS_LIFETIME_STEPS = 2000
# Two steps give a sample if their drafts differ by at least this many. Less would drown in noise.
_MIN_DRAFT_DIFFERENCE = 3
_MIN_DRAFT_FACTOR = 0.3  # A draft costs at least this share of what the linear model says.


class _Step(NamedTuple):
    """A measured decode step. Its seconds leave out the draft model's."""

    batch_size: int
    num_drafts: int
    seconds: float


class _Shares:
    """The latest samples for batches of one magnitude, and their medians."""

    def __init__(self, model_share: float) -> None:
        self.drafts: deque[float] = deque(maxlen=_DRAFT_SAMPLES)
        self.per_draft = inf
        self._model_share = model_share
        self._forget_passes()

    def add_pass(self, share: float) -> None:
        self._passes.append(share)
        self.per_pass, self._num_steps_without_pass = median_low(self._passes), 0

    def add_step_without_pass(self) -> None:
        self._num_steps_without_pass += 1
        if self._num_steps_without_pass == _PASS_LIFETIME_STEPS:
            self._forget_passes()

    def _forget_passes(self) -> None:
        # The guess outvotes one slow sample. The first pass is often slow, because it catches up.
        self._passes = deque([self._model_share], maxlen=_PASS_SAMPLES)
        self.per_pass, self._num_steps_without_pass = self._model_share, 0


class DraftCostFit:
    """Estimates both costs from the steps that have only decode spans."""

    def __init__(self, model_share: float) -> None:
        """`model_share` stands for the share of a pass until passes have been measured."""
        self._shares: dict[int, _Shares] = defaultdict(lambda: _Shares(model_share))
        self._last_step = _Step(0, 0, 0)

    def pass_share(self, batch_size: int) -> float:
        return self._shares[batch_size.bit_length()].per_pass

    def draft_share(self, batch_size: int, predicted: float) -> float:
        """Returns a draft's share, which is never more than the `predicted` one.

        A higher estimate could stop the drafting, and then no new sample would correct it.
        """
        measured = self._shares[batch_size.bit_length()].per_draft
        return min(max(measured, _MIN_DRAFT_FACTOR * predicted), predicted)

    def add(self, batch_size: int, result: StepResult, seconds: float, draft_share: float) -> None:
        """Records a step. `draft_share` is the estimate with which its drafts were chosen."""
        num_drafts = sum([count for count, _ in result.draft_counts])
        step = _Step(batch_size, num_drafts, seconds - result.draft_seconds)
        if step.seconds <= 0:
            return
        last, self._last_step = self._last_step, step
        shares = self._shares[batch_size.bit_length()]
        if result.num_draft_passes:
            plain_seconds = step.seconds / (1 + num_drafts * draft_share)
            shares.add_pass(result.draft_seconds / result.num_draft_passes / plain_seconds)
        else:
            shares.add_step_without_pass()
        is_different = abs(num_drafts - last.num_drafts) >= _MIN_DRAFT_DIFFERENCE
        if is_different and last.batch_size == batch_size:
            shares.drafts.append(_draft_share(last, step))
            if len(shares.drafts) >= _MIN_DRAFT_SAMPLES:
                shares.per_draft = median(shares.drafts)


def _draft_share(first: _Step, second: _Step) -> float:
    """Solves `seconds = plain * (1 + share * num_drafts)` for two steps of the same batch."""
    per_draft = (second.seconds - first.seconds) / (second.num_drafts - first.num_drafts)
    plain = first.seconds - per_draft * first.num_drafts
    return per_draft / plain if plain > 0 else inf
