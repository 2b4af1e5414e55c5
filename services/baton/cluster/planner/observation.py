"""The planner's input and output: an observation of the cluster, and a scaling decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from typing import Any, Literal, Self

from baton_common.step_cost import StepCost

PoolRole = Literal["prefill", "decode"]
POOL_ROLES: tuple[PoolRole, PoolRole] = "prefill", "decode"


@dataclass(frozen=True)
class WorkCounters:
    """The work counters that `/workers` lists, which worker.proto defines.

    They hold either one worker's totals since it started, or several workers' rates per second.
    """

    seconds: float = 0
    requests: float = 0
    prompt_tokens: float = 0
    prompt_tokens_squared: float = 0
    steps: float = 0
    busy: float = 0
    spans: float = 0
    tokens: float = 0
    decode_tokens: float = 0
    decode_context_tokens: float = 0
    chunk_attention_pairs: float = 0
    draft_tokens: float = 0
    accepted_tokens: float = 0
    evenly_accepted_tokens: float = 0
    draft_model_seconds: float = 0

    @property
    def output_tokens(self) -> float:
        """The tokens that decoding gave. Unlike `decode_tokens`, they do not depend on drafting."""
        return self.decode_tokens + self.accepted_tokens

    @property
    def chunks(self) -> float:
        """The spans that were chunks of prompts."""
        return self.spans - self.decode_tokens

    @property
    def chunk_tokens(self) -> float:
        """The prompt tokens that were computed. `prompt_tokens` also counts cached ones."""
        return self.tokens - self.decode_tokens

    @property
    def prompt_length_cv(self) -> float:
        """The coefficient of variation (standard deviation over mean) of the prompt lengths."""
        if not self.prompt_tokens:
            return 0
        mean = self.prompt_tokens / self.requests
        return sqrt(max(0, self.prompt_tokens_squared / self.prompt_tokens / mean - 1))

    def __add__(self, other: "WorkCounters") -> "WorkCounters":
        return WorkCounters(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "WorkCounters") -> "WorkCounters":
        return self + other * -1

    def __mul__(self, factor: float) -> "WorkCounters":
        return WorkCounters(*(factor * each for each in vars(self).values()))


@dataclass(frozen=True)
class ObservedWorker:
    """One worker, as a router reports it."""

    id: str
    role: str
    address: str
    is_draining: bool
    num_running: int
    num_queued: int
    max_batch_size: int
    used_tokens: int  # KV tokens in use
    pool_tokens: int  # KV capacity
    work: WorkCounters
    step_cost: StepCost | None  # None unless the worker has run steps lately
    dp_size: int
    max_prefill_tokens: int  # in one step of one DP group

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Parses an entry of the router's `/workers` response."""
        work = {name: entry["work"].get(name, 0) for name in WorkCounters.__dataclass_fields__}
        return cls(
            id=entry["id"],
            role=entry["role"],
            address=entry["address"],
            is_draining=entry["state"] == "draining",
            num_running=entry["running"],
            num_queued=entry["queued"],
            max_batch_size=entry["hot_buffers"]["total"] or entry["max_running_requests"],
            used_tokens=entry["kv_tokens"]["in_use"],
            pool_tokens=entry["kv_tokens"]["total"],
            work=WorkCounters(**work),
            step_cost=StepCost(**entry["step_cost"]) if entry["step_cost"] else None,
            dp_size=entry["dp"],
            max_prefill_tokens=entry["max_prefill_tokens"],
        )


@dataclass(frozen=True)
class PoolStatus:
    """A pool of workers, as Kubernetes or Ray reports it."""

    size: int  # the requested size, whether or not those workers are ready
    num_leaving: int = 0  # further workers that are shutting down and still hold GPUs
    is_ordered: bool = False  # shrinking always removes the last workers, as in a StatefulSet


@dataclass(frozen=True)
class LatencyCounts:
    """How many latencies were measured, and how many missed the target.

    For prefill these are times to first token, and for decode they are inter-token latencies.
    """

    total: float = 0
    num_late: float = 0


@dataclass(frozen=True)
class ClusterObservation:
    """Everything that the planner learns about a cluster in one round."""

    seconds: float  # since the previous observation; `latencies` cover this period
    workers: Sequence[ObservedWorker]
    pools: Mapping[PoolRole, PoolStatus]
    latencies: Mapping[PoolRole, LatencyCounts] = field(default_factory=dict)

    def ready_workers(self, role: PoolRole) -> list[ObservedWorker]:
        return [each for each in self.workers if each.role == role and not each.is_draining]


@dataclass(frozen=True)
class PoolResize:
    """An instruction to change a pool's size."""

    role: PoolRole
    size: int
    workers_to_drain: tuple[ObservedWorker, ...] = ()  # the ready workers to remove


@dataclass(frozen=True)
class ScalingDecision:
    """The result of one round of planning."""

    needed: Mapping[PoolRole, int]  # the sizes that the load calls for, ignoring the GPU budget
    wanted: Mapping[PoolRole, int]  # within the budget, and after the scale-down delay
    resizes: Sequence[PoolResize]  # the steps toward `wanted` that can be taken now
