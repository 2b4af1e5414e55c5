"""The events that `Scheduler.handle` takes, and the actions that the scheduler asks for.

The scheduler does no I/O. It records what should be sent, pulled or computed elsewhere in
`SchedulerActions`, and the engine carries that out and reports back with events.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.cache.pool import Ints
from baton.scheduler.request import Request
from baton_common.step_cost import StepCost
from baton_proto.v1.worker_pb2 import RequestOutput, TransferStats, WorkerReport


@dataclass(slots=True)
class MaskRequest:
    """Asks a request's grammar matcher to accept new output tokens and compute the next mask."""

    request: Request
    output_tokens: Ints  # the whole output so far
    max_forced_tokens: int
    is_awaited: bool  # whether the next step waits for the result


@dataclass(slots=True)
class MaskResult:
    """The result of a `MaskRequest`."""

    bits: Ints | None  # the tokens allowed after `forced_tokens`, as a row of `GrammarMasks`
    forced_tokens: Sequence[int] = ()  # from jump-forward decoding; never a stop token
    is_slow: bool = False  # the grammar is so slow that no step should wait for its next mask
    error: str = ""  # why the output cannot continue, in which case `bits` is None


class SchedulerEvent:
    """The base class of the events that `Scheduler.handle` takes."""


@dataclass(frozen=True)
class RequestArrived(SchedulerEvent):
    """A new request is ready to be queued."""

    request: Request


@dataclass(frozen=True)
class FirstTokenArrived(SchedulerEvent):
    """The router has passed on the first output token, which the prefill worker sampled."""

    attempt_id: str
    tokens: Sequence[int]


@dataclass(frozen=True)
class PullFinished(SchedulerEvent):
    """A request's KV pull has ended. Whatever did not arrive is computed on this worker."""

    attempt_id: str
    transfer: TransferStats


@dataclass(frozen=True)
class ReleaseCommand(SchedulerEvent):
    """Aborts a request, or ends its hold after a handoff. Either way it releases its pages."""

    attempt_id: str


@dataclass(frozen=True)
class SessionClosed(SchedulerEvent):
    """A session has ended, so its KV becomes evictable."""

    router_id: int
    session: str | None  # None closes all of the router's sessions


@dataclass(frozen=True)
class PrefixRequested(SchedulerEvent):
    """A peer is about to pull this prefix, so it should be loaded from the host to the device."""

    tokens: Ints
    cache_salt: str


@dataclass(frozen=True)
class FlushCommand(SchedulerEvent):
    """The cached prefixes of a namespace must be dropped."""

    namespace: str | None = None  # None flushes every namespace


@dataclass(frozen=True)
class MasksReady(SchedulerEvent):
    """The grammar backend has finished some `MaskRequest`s."""

    results: Sequence[tuple[Request, MaskResult]]


@dataclass(frozen=True)
class MasksLate(SchedulerEvent):
    """The deadline for the awaited grammar masks has passed, so the step goes on without them."""


@dataclass(frozen=True)
class StepMeasured(SchedulerEvent):
    """A step has ended, and the engine has updated the model by which later steps are sized."""

    seconds: float
    cost: StepCost


@dataclass(frozen=True)
class PeerLoad(SchedulerEvent):
    """Other schedulers' requests wait for the same steps. This is the most that any of them has."""

    batch_size: int = 0  # the requests that are decoding
    context_tokens: int = 0  # the sum of their lengths
    has_streams: bool = False
    # Their decoding requests that get no drafts, divided among the schedulers that want to draft.
    delayed_streams: float = 0


@dataclass
class SchedulerActions:
    """The work that the scheduler leaves to the engine and the worker."""

    # The outputs for each router, by `router_id`. They are built inside the report, so that a whole
    # batch is passed on as one message.
    reports: dict[int, WorkerReport] = field(default_factory=lambda: defaultdict(WorkerReport))
    pulls: list[Request] = field(default_factory=list)  # admitted requests whose pull can start
    # The requests that a failed step has ended. Their pulls must be canceled.
    interrupted_ids: list[str] = field(default_factory=list)
    mask_requests: list[MaskRequest] = field(default_factory=list)

    def emit(self, request: Request, **fields: Any) -> RequestOutput:
        """Adds an output for the request's router, and returns it for further fields to be set."""
        assert request.router_id is not None
        return self.reports[request.router_id].outputs.add(attempt_id=request.id, **fields)

    def take(self) -> "SchedulerActions":
        """Returns the actions recorded so far, and leaves this object empty."""
        taken = SchedulerActions(self.reports, self.pulls, self.interrupted_ids, self.mask_requests)
        self.reports = defaultdict(WorkerReport)
        self.pulls, self.interrupted_ids, self.mask_requests = [], [], []
        return taken
