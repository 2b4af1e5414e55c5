"""Fits a worker's `StepCost` to the steps that it has run."""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from baton_common.step_cost import TYPICAL_PROPORTIONS, StepCost, StepSize

# Steps are grouped by size, and each group keeps its latest samples. Thousands of decode steps
# therefore do not displace the few samples of a large chunk.
_SAMPLES_PER_GROUP = 4
# A sample's weight halves once it is this many seconds of steps old, and falls no lower than this.
_HALF_WEIGHT_SECONDS, _MIN_WEIGHT = 4, 0.05
# The expected distance of a cost from `TYPICAL_PROPORTIONS`, and the least assumed error of a
# sample. Both are natural logarithms of a factor.
_PRIOR_SPREAD, _MIN_NOISE = 0.9, 0.02
_ITERATIONS = 8
# Beyond this multiple of the median error, a sample pulls the fit no harder, as in Huber's loss. It
# may have been disturbed, but it may also be the only one of its size.
_OUTLIER_FACTOR = 3
# The fit is repeated after this many seconds of steps. A prediction with this error brings that
# forward, but once the first steps are over, to no less than this many seconds.
_REFIT_SECONDS, _REFIT_ERROR, _MIN_REFIT_SECONDS, _FIRST_STEPS = 3, 0.15, 0.25, 8
# The scheduler's model is scaled so that it covers this share of the latest steps with prompts.
_COVERED_SHARE, _RECENT_PROMPT_STEPS = 0.96, 24
# A bad estimate keeps work away, so that no new sample corrects it. Routers are therefore told of
# the model only while it rests on this many steps, and its latest is younger than this.
_MIN_REPORTED_STEPS, _MAX_REPORTED_AGE_SECONDS = 3, 120

_Sample = tuple[float, ...]  # the fields of a `StepSize`, the duration, and the `_busy_seconds`
_NUM_FEATURES = len(StepSize._fields)
_CENTERING = np.eye(_NUM_FEATURES) - 1 / _NUM_FEATURES  # subtracts a vector's mean from it


class StepCostFit:
    """Keeps a `StepCost` that predicts the worker's recent steps with a small relative error."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.cost: StepCost | None = None  # the best estimate, or None before the first step
        self._clock = clock
        self._groups: dict[tuple[int, ...], deque[_Sample]] = {}
        self._prompt_steps: deque[tuple[StepSize, float]] = deque(maxlen=_RECENT_PROMPT_STEPS)
        self._ratios: deque[float] = deque(maxlen=_RECENT_PROMPT_STEPS)  # measured over predicted
        self._num_steps = 0
        self._busy_seconds = self._seconds_at_fit = self._last_step_time = 0.0
        self.cautious_cost: StepCost | None = None  # `cost`, scaled so that few steps exceed it

    def add(self, size: StepSize, seconds: float) -> None:
        """Records a step, and updates `cost` and `cautious_cost`."""
        if seconds <= 0:
            return
        self._num_steps += 1
        self._busy_seconds += seconds
        self._last_step_time = self._clock()
        mean_context = size.attention_pairs / size.tokens
        key = _magnitude(size.spans, 2), _magnitude(size.tokens, 1), _magnitude(mean_context, 1)
        group = self._groups.setdefault(key, deque(maxlen=_SAMPLES_PER_GROUP))
        group.append((*size, seconds, self._busy_seconds))
        ratio = seconds / self.cost.seconds(size) if self.cost else 0
        if has_prompt := size.tokens > size.spans:
            self._prompt_steps.append((size, seconds))
            self._ratios.append(ratio)
        if self._needs_refit(ratio, is_new_size=len(group) == 1):
            self._seconds_at_fit = self._busy_seconds
            self.cost = cost = self._fit()
            self._ratios.clear()
            self._ratios.extend([took / cost.seconds(each) for each, took in self._prompt_steps])
        elif not has_prompt:
            return
        assert self.cost
        ratios = sorted(self._ratios) or [1.0]
        self.cautious_cost = self.cost * ratios[int(_COVERED_SHARE * (len(ratios) - 1))]

    def reported_cost(self) -> StepCost | None:
        """Returns the model for routers, or None if it rests on too few or too old steps."""
        is_recent = self._clock() - self._last_step_time < _MAX_REPORTED_AGE_SECONDS
        return self.cost if is_recent and self._num_steps >= _MIN_REPORTED_STEPS else None

    def _needs_refit(self, ratio: float, *, is_new_size: bool) -> bool:
        if (age := self._busy_seconds - self._seconds_at_fit) >= _REFIT_SECONDS:
            return True
        may_refit = age >= _MIN_REFIT_SECONDS or is_new_size or self._num_steps <= _FIRST_STEPS
        return may_refit and abs(ratio - 1) > _REFIT_ERROR

    def _fit(self) -> StepCost:
        """Minimizes the weighted relative error, so that a 10 ms step counts like a 1 s step."""
        samples = np.array([sample for group in self._groups.values() for sample in group])
        sizes, seconds, times = samples[:, :_NUM_FEATURES], samples[:, -2:-1], samples[:, -1]
        prior = np.array(TYPICAL_PROPORTIONS.coefficients)
        recency = 1 / (1 + ((self._busy_seconds - times) / _HALF_WEIGHT_SECONDS) ** 2)
        multiples = _fit_multiples(sizes * prior / seconds, np.maximum(recency, _MIN_WEIGHT))
        return StepCost(*(multiples * prior).tolist())


def _magnitude(value: float, bits_per_class: int) -> int:
    return int(value).bit_length() // bits_per_class


def _fit_multiples(rows: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the x for which `rows @ x` is nearest to 1, with entries as equal as noise allows.

    This is Gauss-Newton on the logarithms, so no entry can reach 0. That matters for a cost that
    the samples barely show, such as that of a prompt token on a worker that has only decoded.
    """
    x = np.full(_NUM_FEATURES, 1 / np.median(rows.sum(1)))
    for _ in range(_ITERATIONS):
        predicted = rows @ x
        errors, shares = np.log(predicted), rows * x / predicted[:, None]
        noise = max(_MIN_NOISE, np.median(abs(errors)))
        weighted = shares.T * (weights / np.maximum(1, abs(errors) / (_OUTLIER_FACTOR * noise)))
        penalty = (noise / _PRIOR_SPREAD) ** 2 * _CENTERING
        step = np.linalg.solve(weighted @ shares + penalty, weighted @ errors + penalty @ np.log(x))
        x *= np.exp(-step / max(1, abs(step).max()))
    return x
