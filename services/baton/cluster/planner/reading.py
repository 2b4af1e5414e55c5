"""What the planner is told of a cluster, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from typing import Any, Literal, Self

Side = Literal["prefill", "decode"]
SIDES: tuple[Side, Side] = "prefill", "decode"


@dataclass(frozen=True)
class Work:
    """As in worker.proto: a worker's totals, or a pool's in each second."""

    seconds: float = 0
    requests: float = 0
    prompt_tokens: float = 0
    prompt_tokens_squared: float = 0
    steps: float = 0
    busy: float = 0
    spans: float = 0
    tokens: float = 0
    tokens_squared: float = 0
    token_seconds: float = 0

    @property
    def prompt_spread(self) -> float:
        """The standard deviation of the prompts' lengths, over their mean."""
        if not self.prompt_tokens:
            return 0
        mean = self.prompt_tokens / self.requests
        return sqrt(max(0, self.prompt_tokens_squared / self.prompt_tokens / mean - 1))

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Work") -> "Work":
        return self + other * -1

    def __mul__(self, factor: float) -> "Work":
        return Work(*(factor * each for each in vars(self).values()))


@dataclass(frozen=True)
class Worker:
    id: str
    role: str
    address: str
    is_draining: bool
    running: int
    queued: int
    seats: int  # its largest batch
    used_tokens: int
    pool_tokens: int
    work: Work

    @classmethod
    def of(cls, listed: Mapping[str, Any]) -> Self:
        """From an entry of `/workers`."""
        return cls(
            id=listed["id"],
            role=listed["role"],
            address=listed["address"],
            is_draining=listed["state"] == "draining",
            running=listed["running"],
            queued=listed["queued"],
            seats=listed["hot_buffers"]["total"] or listed["max_running_requests"],
            used_tokens=listed["kv_tokens"]["in_use"],
            pool_tokens=listed["kv_tokens"]["total"],
            work=Work(**{name: listed["work"][name] for name in Work.__dataclass_fields__}),
        )


@dataclass(frozen=True)
class Pool:
    """As its platform sees it."""

    size: int  # that was asked for, whether or not the workers are ready
    leaving: int = 0  # beyond those, the workers that still hold GPUs
    is_ordered: bool = False  # its last workers go first, whichever are spare


@dataclass(frozen=True)
class Latencies:
    """Of first tokens for prefill, and of later ones for decode."""

    count: float = 0
    late: float = 0


@dataclass(frozen=True)
class Reading:
    seconds: float  # since the last one, which is also the time that `latencies` cover
    workers: Sequence[Worker]
    pools: Mapping[Side, Pool]
    latencies: Mapping[Side, Latencies] = field(default_factory=dict)

    def ready(self, side: Side) -> list[Worker]:
        return [each for each in self.workers if each.role == side and not each.is_draining]


@dataclass(frozen=True)
class Resize:
    side: Side
    size: int
    spare: tuple[Worker, ...] = ()  # the ready workers that should drain and go


@dataclass(frozen=True)
class Decision:
    needed: Mapping[Side, int]  # by the present load, whatever the budget
    wanted: Mapping[Side, int]  # within the budget, and with what is kept against a return of load
    resizes: Sequence[Resize]  # as much of that as is to be done now
