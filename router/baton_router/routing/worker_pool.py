"""`WorkerPool`, the entry point of routing, which tracks workers and starts generations."""

import asyncio
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from typing import Any

from baton_common.settings import FrontendSettings
from baton_proto.heartbeat import run_duplex
from baton_proto.rpc import DuplexStream, StreamClosed
from baton_proto.v1.worker_pb2 import (
    CloseSession,
    Command,
    CommandBatch,
    Flush,
    ModelIdentity,
    RequestOutput,
    WorkerReport,
)
from baton_router.errors import RequestError
from baton_router.routing.crash_isolation import CrashIsolation
from baton_router.routing.generation import Generation
from baton_router.routing.interface import GenerationRequest, WorkerLimits
from baton_router.routing.placement import Placer, SessionAffinity
from baton_router.routing.served_model import ServedModel
from baton_router.routing.takeover import Takeovers
from baton_router.routing.worker_handle import WorkerHandle, describe_worker

log = logging.getLogger(__name__)

FIRST_REPORT_SECONDS = 10
FLUSH_SECONDS = 10
MAX_RECENT_LOSSES = 10

WorkerStream = DuplexStream[CommandBatch, WorkerReport]
WorkerDialer = Callable[[str], AbstractAsyncContextManager[WorkerStream]]


@dataclass(frozen=True)
class ConnectedGroup:
    """An open stream to one DP group, with the first report that came on it."""

    address: str
    stream: WorkerStream
    first_report: WorkerReport


@dataclass(frozen=True)
class WorkerLoss:
    """The record of a worker that left without draining."""

    id: str
    role: str
    address: str
    time: float  # since the Unix epoch
    reason: str
    num_requests: int  # this router's requests that were on it


async def connect_dp_groups(
    address: str, stream: WorkerStream, dial: WorkerDialer | None, stack: AsyncExitStack
) -> list[ConnectedGroup]:
    """Reads the first report of DP group 0 from `stream`, and dials the groups that it lists.

    Discovery lists only group 0. The new streams close with `stack`. Raises `StreamClosed` unless
    every group responds.
    """
    name = "the worker"
    try:
        async with asyncio.timeout(FIRST_REPORT_SECONDS):
            groups = [ConnectedGroup(address, stream, await stream.receive())]
            if (info := groups[0].first_report.info).dp_rank:
                name = f"DP group {info.dp_rank} of {info.worker_id}"
                raise StreamClosed(f"this address is {name}: list only group 0")
            for peer in info.other_groups:
                assert dial
                # An address without a host is on the same host as group 0.
                host = address.rpartition(":")[0] if peer.address.startswith(":") else ""
                name = f"DP group {len(groups)} at {host}{peer.address}"
                other = await stack.enter_async_context(dial(host + peer.address))
                groups.append(ConnectedGroup(host + peer.address, other, await other.receive()))
                if groups[-1].first_report.info.id != peer.id:
                    raise StreamClosed(f"{name} belongs to another worker")
    except TimeoutError:
        raise StreamClosed(f"{name} sent no report within {FIRST_REPORT_SECONDS} s") from None
    return groups


class WorkerPool:
    """The workers that are connected to this router, and the generations that run on them."""

    def __init__(
        self,
        settings: FrontendSettings,
        clock: Callable[[], float] = time.perf_counter,  # uvloop's clock has only milliseconds
        model: ModelIdentity | None = None,
    ) -> None:
        self.model = ServedModel(model or ModelIdentity())
        # One for each DP group (data-parallel replica) of each worker that has the right model.
        self.handles: list[WorkerHandle] = []  # including draining ones
        self.mismatched: list[list[WorkerHandle]] = []  # the workers that have another model
        self.num_lost: Counter[str] = Counter()  # by role, the workers that left without draining
        self.recent_losses = deque[WorkerLoss](maxlen=MAX_RECENT_LOSSES)  # oldest first
        self._num_closed_failovers = 0  # the failovers of the generations that are closed
        self._logged_targets: set[tuple[float, float]] = set()
        self._settings, self._clock = settings, clock
        self._placer = Placer(settings, clock)
        self.takeovers = Takeovers(self._placer)
        self._ids = map(f"{secrets.token_hex(6)}-{{}}".format, count())  # unique across routers
        self._sessions: dict[str, SessionAffinity] = {}
        self._generations: dict[Generation, None] = {}  # the open ones, oldest first
        self._isolation = CrashIsolation()
        self._limits: WorkerLimits | None = None

    async def attach(
        self, address: str, stream: WorkerStream, dial: WorkerDialer | None = None
    ) -> None:
        """Routes requests to the worker on `stream`, until it disconnects or times out.

        It then fails the worker's requests over and raises `StreamClosed`. `dial` connects to the
        worker's other DP groups, which join and leave together.
        """
        async with AsyncExitStack() as stack:
            groups = await connect_dp_groups(address, stream, dial, stack)
            max_prefixes = self._settings.max_indexed_prefixes
            handles = [WorkerHandle(g.address, g.first_report.info, max_prefixes) for g in groups]
            streams = [group.stream for group in groups]
            if mismatch := self.model.find_mismatch(handles[0].info.model):
                await self._watch_mismatched(handles, streams, mismatch)
                return
            log.info("%s joined from %s", handles[0].worker_id, address)
            self._log_other_targets(handles[0])
            reason = "the router closed the connection"
            try:
                for handle, group in zip(handles, groups, strict=True):
                    handle.dp_groups = handles
                    self._on_report(handle, group.first_report)
                self._set_handles([*self.handles, *handles])
                await self._run_streams(handles, streams)
            except StreamClosed as error:
                reason = str(error)
                raise
            finally:
                self._detach(handles, reason)

    @property
    def workers(self) -> list[list[WorkerHandle]]:
        """The usable workers, each as the list of its DP groups."""
        return [list(groups) for _, groups in groupby(self.handles, lambda h: h.worker_id)]

    @property
    def num_active(self) -> int:
        """The number of open generations."""
        return len(self._generations)

    @property
    def num_failovers(self) -> int:
        """How often generations have failed over, including those that are still open."""
        return self._num_closed_failovers + sum(g.stats.num_failovers for g in self._generations)

    def other_targets(self, worker: WorkerHandle) -> str | None:
        """Describes how a worker's latency targets differ from this router's, if they do."""
        info, settings = worker.info, self._settings
        differences = [
            f"{flag} {theirs:g} instead of {ours:g}"
            for flag, theirs, ours in (
                ("--ttft-target", info.ttft_target, settings.ttft_target),
                ("--itl-target", info.itl_target, settings.itl_target),
            )
            if theirs and theirs != ours
        ]
        return " and ".join(differences) or None

    def can_serve(self) -> bool:
        """Whether the connected workers can both prefill and decode a request."""
        return self._limits is not None

    def limits(self) -> WorkerLimits:
        """Returns the limits for a new request, or raises a 503 if no worker can serve one."""
        if self._limits is None:
            connected = ", ".join(f"{h.dp_group_id} ({h.state})" for h in self.handles) or "none"
            unused = (f"; {h.worker_id} is not used: {h.mismatch}" for h, *_ in self.mismatched)
            raise RequestError(
                503,
                "no_workers",
                "A request needs a unified or a decode worker. A prefill worker serves only after "
                "a decode worker with the same weights, --dtype, --kv-cache-dtype, "
                "--indexer-cache-dtype and --transport has joined. "
                f"Connected workers: {connected}{''.join(unused)}",
            )
        return self._limits

    def start(
        self,
        request: GenerationRequest,
        *,
        never_reject: bool = False,
        sibling: Generation | None = None,
    ) -> Generation:
        """Sends a request to the workers. The caller must close the generation that is returned.

        `never_reject` ignores queue limits, and is for the later generations of an API call that
        has already begun. `sibling` is another sample of the same prompt. This one runs on the same
        workers, so that the prompt is computed once.
        """
        if not never_reject:
            self._check_limits(request)
        affinity = self._sessions.get(request.session)
        if request.session and not affinity:
            key = request.namespace + next(self._ids)
            affinity = self._sessions[request.session] = SessionAffinity(key, self._release_session)
        generation = Generation(
            next(self._ids),
            request,
            placer=self._placer,
            isolation=self._isolation,
            clock=self._clock,
            affinity=affinity,
            failover_timeout=self._settings.failover_timeout,
            on_close=self._on_generation_closed,
        )
        generation.start(never_reject=never_reject, sibling=sibling)
        self._generations[generation] = None
        return generation

    @property
    def max_generations_per_call(self) -> int:
        """How many generations one API call may have open: half of the total queue capacity."""
        return sum(w.info.max_queued_requests for w in self._placer.prefill_candidates) // 2

    def check_capacity(self, call_size: int = 1) -> None:
        """Raises the 503 or 429 that a call of `call_size` generations would get from `start`.

        The API layer calls this first, so that it does not tokenize a request that cannot run.
        """
        self.limits()
        self._placer.check_capacity(call_size)

    def close_session(self, id: str) -> None:
        """Releases a session's KV once its requests have ended. The id can be reused at once."""
        if affinity := self._sessions.pop(id, None):
            affinity.close()

    def describe(self) -> list[dict[str, Any]]:
        """Returns the entries of `/workers`."""
        return list(map(describe_worker, [*self.workers, *self.mismatched]))

    async def flush(self, namespace: str | None = None) -> None:
        """Empties every worker's prefix cache, or one namespace. Running requests keep their KV."""
        await asyncio.gather(*(_flush(h, next(self._ids), namespace) for h in self.handles))

    async def _watch_mismatched(
        self, handles: list[WorkerHandle], streams: list[WorkerStream], mismatch: str
    ) -> None:
        """Lists a worker with another model while it is connected, and sends it no requests."""
        first = handles[0]
        log.error(
            "%s at %s has loaded %s, and is not used: %s",
            *(first.worker_id, first.address, first.info.model.name, mismatch),
        )
        for handle in handles:
            handle.mismatch = mismatch
        self.mismatched.append(handles)
        try:
            await self._run_streams(handles, streams)
        finally:
            self.mismatched.remove(handles)

    def _log_other_targets(self, worker: WorkerHandle) -> None:
        """Logs the first worker that has each set of targets other than this router's."""
        targets = worker.info.ttft_target, worker.info.itl_target
        if (difference := self.other_targets(worker)) and targets not in self._logged_targets:
            self._logged_targets.add(targets)
            log.warning(
                "%s has %s. Give the router and its workers the same targets",
                *(worker.worker_id, difference),
            )

    def _on_generation_closed(self, generation: Generation) -> None:
        del self._generations[generation]
        self._num_closed_failovers += generation.stats.num_failovers

    def _on_report(self, handle: WorkerHandle, report: WorkerReport) -> None:
        if report.draining:
            log.info("%s is draining", handle.dp_group_id)
            handle.is_draining = True
            self._set_handles(self.handles)
        handle.apply(report)
        self.takeovers.on_report()

    async def _run_streams(self, handles: list[WorkerHandle], streams: list[WorkerStream]) -> None:
        """Exchanges commands and reports with a worker's DP groups, until any stream ends."""
        runs = [
            run_duplex(
                stream, handle, partial(self._on_report, handle), self._settings.worker_timeout
            )
            for handle, stream in zip(handles, streams, strict=True)
        ]
        await (runs[0] if len(runs) == 1 else _run_until_first_ends(runs))

    def _detach(self, handles: list[WorkerHandle], reason: str) -> None:
        """Removes a disconnected worker, and makes its requests fail over."""
        self._set_handles([other for other in self.handles if other not in handles])
        id, role, address = handles[0].worker_id, handles[0].info.role, handles[0].address
        if num_requests := sum(len(handle.listeners) for handle in handles):
            log.warning("%s is lost, with %d requests", id, num_requests)
        if not handles[0].is_draining:
            self.num_lost[role] += 1
            loss = WorkerLoss(id, role, address, time.time(), reason, num_requests)
            self.recent_losses.append(loss)
        for handle in handles:
            for listener in list(handle.listeners.values()):
                listener.on_worker_lost(handle)

    def _check_limits(self, request: GenerationRequest) -> None:
        # The API layer has checked the length, but the workers may have changed since then.
        needed, limit = len(request.tokens) + request.max_tokens, self.limits().context_length
        if needed > limit:
            message = f"The prompt and output need {needed} tokens, but the limit is now {limit}."
            raise RequestError(400, "context_length_exceeded", message)
        self._placer.check_capacity(request.call_size)

    def _release_session(self, dp_group_id: str, key: str) -> None:
        for handle in self.handles:
            if handle.dp_group_id == dp_group_id:
                handle.send(Command(close_session=CloseSession(session=key)))

    def _set_handles(self, handles: list[WorkerHandle]) -> None:
        """Recomputes the limits, and resumes the generations that were waiting for a worker."""
        self.handles = handles
        self._placer.set_workers(handles)
        self._limits = None
        if candidates := self._placer.prefill_candidates:
            usable = [handle for handle in handles if not handle.is_draining]
            self._limits = WorkerLimits(
                context_length=min(handle.max_length for handle in usable),
                vocab_size=min(handle.info.vocab_size for handle in usable),
                eos_tokens=tuple(candidates[0].info.eos_tokens),
            )
        for generation in list(self._generations):
            generation.try_place()


class _FlushDone(asyncio.Event):
    """An `OutputListener` that is set when the worker confirms a flush, or disconnects."""

    def on_output(self, worker: WorkerHandle, output: RequestOutput) -> None:
        self.set()

    def on_worker_lost(self, worker: WorkerHandle) -> None:
        self.set()


async def _flush(worker: WorkerHandle, id: str, namespace: str | None) -> None:
    done = worker.listeners[id] = _FlushDone()
    worker.send(Command(attempt_id=id, flush=Flush(namespace=namespace)))
    try:
        await asyncio.wait_for(done.wait(), FLUSH_SECONDS)
    except TimeoutError:
        message = f"Worker {worker.dp_group_id} did not flush its cache within {FLUSH_SECONDS} s."
        raise RequestError(503, "worker_unresponsive", message) from None
    finally:
        del worker.listeners[id]


async def _run_until_first_ends(coroutines: Sequence[Coroutine[Any, Any, None]]) -> None:
    """Runs the coroutines until one ends, stops the others, and raises that one's error, if any."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
