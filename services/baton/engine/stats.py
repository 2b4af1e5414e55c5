"""A worker's measurements of its own speed and load, for routers, metrics and the planner."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from baton.engine.step_cost_fit import StepCostFit
from baton.engine.step_work import StepWork
from baton.scheduler.plan import StepResult
from baton_common.draft_effect import DraftEffect
from baton_proto.v1.worker_pb2 import WorkTotals

# The median of this many samples is not moved by a compilation, a first connection or one stall.
_MIN_SAMPLES, _MAX_SAMPLES = 3, 31
# A bad estimate keeps work away, so that no new sample corrects it. Samples must therefore expire.
_MAX_SAMPLE_AGE_SECONDS = 120
# The time of a host load of up to this many tokens is that of its kernel launches.
_SMALL_LOAD_TOKENS = 64
# Each decode step multiplies the weight of the earlier ones by this, for the effect of drafts.
_DRAFT_DECAY = 0.99
_MIN_DRAFTS_PER_SPAN = 0.001  # below this, drafts count as having stopped


class LatencyEstimator:
    """Estimates the time of some work as a fixed part plus a part for each unit of its size."""

    def __init__(self, max_small_size: int, clock: Callable[[], float]) -> None:
        """Work of up to `max_small_size` units measures the fixed part."""
        self.total_units, self.total_seconds = 0, 0.0
        self._max_small_size = max_small_size
        self._clock = clock
        # The latest samples of small work and of large work, each as (time, size, seconds).
        self._samples: list[deque[tuple[float, int, float]]] = [
            deque(maxlen=_MAX_SAMPLES) for _ in range(2)
        ]

    def add(self, size: int, seconds: float) -> None:
        self.total_units += size
        self.total_seconds += seconds
        self._samples[size > self._max_small_size].append((self._clock(), size, seconds))

    def estimate(self) -> tuple[float, float]:
        """Returns the fixed seconds and the seconds per unit. Each is 0 without recent samples."""
        oldest = self._clock() - _MAX_SAMPLE_AGE_SECONDS
        small, large = ([each[1:] for each in kind if each[0] >= oldest] for kind in self._samples)
        fixed = _median_or_zero([seconds for _, seconds in small])
        per_unit = [max(seconds - fixed, seconds / 4) / size for size, seconds in large]
        return fixed, _median_or_zero(per_unit)


def _median_or_zero(values: list[float]) -> float:
    return median(values) if len(values) >= _MIN_SAMPLES else 0.0


@dataclass(slots=True)
class _RecentDecodeSteps:
    """The sums for a `DraftEffect`, in which older steps weigh less."""

    steps: float = 0
    decode_tokens: float = 0
    draft_tokens: float = 0
    accepted_tokens: float = 0
    evenly_accepted_tokens: float = 0
    draft_model_seconds: float = 0

    def add(self, step: WorkTotals) -> None:
        for name in self.__dataclass_fields__:
            setattr(self, name, _DRAFT_DECAY * getattr(self, name) + getattr(step, name))


class WorkStats:
    """Running totals of a worker's requests and steps. Two readings give its load."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._start_time = clock, clock()
        self._totals = WorkTotals()
        self._recent, self._last_decode_time = _RecentDecodeSteps(), self._start_time

    def add_request(self, num_prompt_tokens: int) -> None:
        self._totals.requests += 1
        self._totals.prompt_tokens += num_prompt_tokens
        self._totals.prompt_tokens_squared += num_prompt_tokens * num_prompt_tokens

    def add_step(self, work: StepWork, result: StepResult, seconds: float) -> None:
        step = WorkTotals(
            steps=1,
            busy=seconds,
            spans=work.decode_tokens + work.chunks,
            tokens=work.decode_tokens + work.chunk_tokens,
            decode_tokens=work.decode_tokens,
            decode_context_tokens=work.decode_context_tokens,
            chunk_attention_pairs=work.chunk_attention_pairs,
            draft_tokens=work.draft_tokens,
            draft_model_seconds=result.draft_seconds,
        )
        accepted = [num_accepted for num_drafts, num_accepted in result.draft_counts if num_drafts]
        step.accepted_tokens = sum(accepted)
        step.evenly_accepted_tokens = step.accepted_tokens * (len(accepted) == work.decode_tokens)
        for field, value in step.ListFields():
            setattr(self._totals, field.name, getattr(self._totals, field.name) + value)
        if work.decode_tokens:
            self._recent.add(step)
            self._last_decode_time = self._clock()

    def recent_drafts(self) -> DraftEffect | None:
        """Returns the effect of drafts on the latest decode steps, or None if they had none."""
        effect = DraftEffect.of(self._recent)
        is_recent = self._clock() - self._last_decode_time < _MAX_SAMPLE_AGE_SECONDS
        return effect if is_recent and effect.drafts_per_span >= _MIN_DRAFTS_PER_SPAN else None

    def read(self) -> WorkTotals:
        totals = WorkTotals(seconds=self._clock() - self._start_time)
        totals.MergeFrom(self._totals)
        return totals


class EngineStats:
    """The measurements that an `Engine` records.

    They are created before the engine, because the host tier's cost model reads them too.
    """

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.clock = clock
        self.num_steps = 0
        self.step_cost = StepCostFit(clock)
        self.host_load_latency = LatencyEstimator(_SMALL_LOAD_TOKENS, clock)  # by tokens loaded
        self.work = WorkStats(clock)
