"""The core of a worker: turns routers' commands into engine events, and outputs into reports.

It has no sockets, so the simulator runs it unchanged. A worker's role is only a label for routers.
What a request does here depends on its `Submit`: with `hold_kv` it is the prefill half of a
handoff, with `prefill_peer` the decode half, and with neither it runs here from start to finish.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np

from baton.engine.loop import Engine
from baton.scheduler import events
from baton.scheduler.request import Request
from baton.transfer.agent import KVTransferAgent
from baton.worker.pending_requests import PendingRequests
from baton.worker.report_buffer import ReportBuffer
from baton.worker.request_logger import RequestLogger
from baton.worker.tiers import LowerTiers
from baton_common import logs
from baton_proto.heartbeat import TICK_SECONDS, run_duplex
from baton_proto.rpc import DuplexStream, StreamClosed
from baton_proto.v1 import worker_pb2 as pb

ROUTER_TIMEOUT_SECONDS = 10  # a router that is silent for this long is detached


class WorkerCore:
    """Connects one DP group's engine to its routers, and runs the pulls that its requests need.

    `hold_seconds` is how long a finished prompt's pages are held for a decode worker's pull.
    The worker counts as stuck once a step has taken longer than `watchdog_seconds`.
    """

    def __init__(
        self,
        info: pb.WorkerInfo,
        engine: Engine,
        transfer_agent: KVTransferAgent,
        hold_seconds: float,
        watchdog_seconds: float = 60,
        tiers: LowerTiers | None = None,
    ) -> None:
        self.info = info
        self.engine = engine
        self.transfer_agent = transfer_agent
        self.tiers = tiers
        info.max_prefill_tokens = engine.scheduler.prefill.max_tokens
        info.orders_by_deadline = engine.scheduler.prefill.orders_by_deadline
        if tiers:
            info.host_pool_tokens = tiers.host.capacity
            info.has_storage = bool(tiers.storage)
        self.is_draining = False
        self._hold_seconds = hold_seconds
        self._watchdog_seconds = watchdog_seconds
        self._report_buffers: dict[int, ReportBuffer] = {}  # by router id
        self._router_ids = count()  # each attached stream gets a new one
        self._request_logger = RequestLogger(engine.clock)
        self._reported_load = engine.scheduler.load_report()
        self._tasks = asyncio.TaskGroup()
        # By attempt id: a request's pull, for a handoff or a prefix fetch, or its hold timer.
        self._handoff_tasks: dict[str, asyncio.Task[None]] = {}
        self._pending = PendingRequests(
            engine,
            transfer_agent,
            tiers,
            self._tasks,
            pool_tokens=info.pool_tokens,
            send_output=self._send_output,
            release=self._release,
        )

    async def run(self) -> None:
        """Runs the engine until it is canceled. Any exception from here ends the worker."""
        async with self._tasks:
            await self.engine.run(self._apply_actions)

    @property
    def is_stuck(self) -> bool:
        return self.engine.current_step_seconds > self._watchdog_seconds

    @property
    def state(self) -> str:
        return "stuck" if self.is_stuck else "draining" if self.is_draining else "ready"

    def prefix_hashes(self) -> list[int]:
        """Returns the hashes of the prefixes in all cache tiers, for a router's prefix index."""
        tiers = self.tiers.prefix_hashes() if self.tiers else []
        return self.engine.scheduler.cached_prefix_hashes() + tiers

    async def drain(self) -> None:
        """Asks the routers to send no more requests, and returns once all requests have ended."""
        self.is_draining = True
        for reports in self._report_buffers.values():
            reports.add(pb.WorkerReport(draining=True))
        while True:
            await self.engine.wait_until(lambda: not self._requests())
            # The pause lets requests that are already on their way arrive, and the last reports go.
            await asyncio.sleep(TICK_SECONDS)
            if self.tiers:
                await self.tiers.flush_writes()
            if not self._requests():
                return

    async def attach(self, stream: DuplexStream[pb.WorkerReport, pb.CommandBatch]) -> None:
        """Serves a router until it is gone, then aborts its requests and raises `StreamClosed`."""
        self._raise_if_stuck()
        # Send pending cache events first, or the new router would get them after its full index.
        self._report_prefixes()
        router_id = next(self._router_ids)
        first = pb.WorkerReport(info=self.info, load=self._reported_load, draining=self.is_draining)
        reports = self._report_buffers[router_id] = ReportBuffer(first)
        reports.set_full_index(self.prefix_hashes())

        def on_commands(batch: pb.CommandBatch) -> None:
            for command in batch.commands:
                self.handle_command(command, router_id)

        def on_tick() -> None:
            self._raise_if_stuck()
            if self.tiers:  # storage reads and writes change both of these without a step
                self._report_prefixes()
                self._report_load()
            reports.set_estimates(self._measured_costs(), self._other_routers_load(router_id))
            reports.set_progress(self._progress(router_id))

        try:
            on_tick()
            await run_duplex(stream, reports, on_commands, ROUTER_TIMEOUT_SECONDS, on_tick)
        finally:
            del self._report_buffers[router_id]
            self.engine.handle(events.SessionClosed(router_id, None))
            for request in self._requests():
                if request.router_id == router_id:
                    self._release(request.id)
            self._request_logger.router_detached(router_id)

    def handle_command(self, command: pb.Command, router_id: int) -> None:
        """Carries out one command without blocking. `worker.proto` describes each kind."""
        id = command.attempt_id
        match command.WhichOneof("kind"):
            case "submit":
                self._submit(id, router_id, command.submit)
            case "start_decode":
                self._start_decode(id, router_id, command.start_decode.tokens)
            case "start_hold_timer" if id not in self._handoff_tasks:
                if request := self.engine.scheduler.requests.get(id):
                    self._handoff_tasks[id] = self._tasks.create_task(self._expire_hold(request))
            case "release":
                self._request_logger.released(id)
                self._release(id)
            case "close_session":
                self.engine.handle(events.SessionClosed(router_id, command.close_session.session))
                self._pending.close_session(router_id, command.close_session.session)
            case "resync":
                self._report_prefixes()
                self._report_buffers[router_id].set_full_index(self.prefix_hashes())
            case "flush":
                namespace = command.flush.namespace if command.flush.HasField("namespace") else None
                self.engine.handle(events.FlushCommand(namespace))
                self._report_prefixes()
                self._report_load()
                self._send_output(router_id, id)

    def _submit(self, id: str, router_id: int, submit: pb.Submit) -> None:
        is_in_use = id in self.engine.scheduler.requests or id in self._pending.requests
        error = "the request's id is in use" if is_in_use else validate_submit(submit, self.info)
        if error:
            self._send_output(router_id, id, finish=pb.FINISH_ERROR, error=error)
            return
        request = Request.from_submit(id, router_id, submit)
        if submit.hold_kv:
            request.chunk_sizer = self.transfer_agent.chunk_sizer()
        self._request_logger.received(request, submit)
        if not request.pull_source:
            self.engine.stats.work.add_request(request.num_prompt_tokens)
        self._pending.add(request, submit)

    def _start_decode(self, id: str, router_id: int, tokens: Sequence[int]) -> None:
        request = self._pending.requests.get(id) or self.engine.scheduler.requests.get(id)
        if request is None:
            return
        if error := validate_start_decode(tokens, request, self.info):
            self._release(id)
            self._send_output(router_id, id, finish=pb.FINISH_ERROR, error=error)
        elif id in self._pending.requests:
            request.start_decode(tokens)
        else:
            self.engine.handle(events.FirstTokenArrived(id, tokens))

    def _release(self, id: str) -> None:
        self._pending.cancel(id)
        if task := self._handoff_tasks.pop(id, None):
            task.cancel()
        self.engine.handle(events.ReleaseCommand(id))

    def _apply_actions(self, actions: events.SchedulerActions) -> None:
        """Sends the outputs and starts the pulls of one iteration of the engine's loop."""
        for router_id, report in actions.reports.items():
            if reports := self._report_buffers.get(router_id):
                reports.add(report)
        for request in actions.pulls:
            self._handoff_tasks[request.id] = self._tasks.create_task(self._pull(request))
        for id in actions.interrupted_ids:
            self._release(id)
        self._report_prefixes()
        self._report_load()

    async def _pull(self, request: Request) -> None:
        logs.request_id.set(request.client_request_id)  # `request.id` is the attempt id instead.
        transfer = await self.transfer_agent.pull(request)
        self._request_logger.pulled(request, transfer)
        # If the local hit ended mid-page, a step copies that page's rows (copy-on-write). For a
        # prefix fetch, `PullFinished` puts the page into the radix tree, so wait for the copy.
        if request.is_prefix_fetch:
            await self.engine.wait_until(lambda: not self.engine.scheduler.is_copying_page(request))
        self._handoff_tasks.pop(request.id, None)
        self.engine.handle(events.PullFinished(request.id, transfer))

    async def _expire_hold(self, request: Request) -> None:
        """Ends a prefill request whose KV has been held for `hold_seconds` (`--handoff-lease`).

        The time counts from `StartHoldTimer` or from the end of the prefill, whichever is later.
        Its pages then become ordinary cache, which a late pull may still find.
        """
        prompt = request.prompt_tokens
        await self.engine.wait_for_kv(request.id, prompt, request.cache_salt, len(prompt) - 1)
        await asyncio.sleep(self._hold_seconds)
        del self._handoff_tasks[request.id]
        self.engine.handle(events.ReleaseCommand(request.id))

    def _raise_if_stuck(self) -> None:
        if self.is_stuck:
            raise StreamClosed(f"a step has taken over {self._watchdog_seconds:g} s")

    def _requests(self) -> list[Request]:
        return [*self.engine.scheduler.requests.values(), *self._pending.requests.values()]

    def _measured_costs(self) -> pb.MeasuredCosts:
        costs = pb.MeasuredCosts(work=self.engine.stats.work.read())
        if step_cost := self.engine.stats.step_cost.reported_cost():
            costs.MergeFrom(pb.MeasuredCosts(**asdict(step_cost)))
            costs.safety_factor = self.engine.scheduler.prefill.cost.per_step / step_cost.per_step
        if drafts := self.engine.stats.work.recent_drafts():
            costs.drafts.CopyFrom(pb.RecentDrafts(**asdict(drafts)))
        costs.per_transfer, costs.per_byte = self.transfer_agent.latency.estimate()
        if self.tiers:
            costs.per_host_token, costs.per_storage_token = self.tiers.seconds_per_token()
        return costs

    def _other_routers_load(self, router_id: int) -> pb.OtherRoutersLoad:
        if len(self._report_buffers) == 1:
            return pb.OtherRoutersLoad()
        others = [r for r in self._requests() if r.router_id not in (router_id, None)]
        decoding = [r for r in others if r.max_tokens > 1]
        prompts = [
            pb.PromptSpan(start=start, end=r.num_prompt_tokens)
            for r in others
            if r.is_runnable and (start := self._computed_length(r)) < r.num_prompt_tokens
        ]
        return pb.OtherRoutersLoad(
            num_requests=len(others),
            num_waiting_calls=len({r.call_id for r in others if not r.was_admitted}),
            prompts=prompts,
            num_prompt_tokens=sum(r.num_prompt_tokens for r in others),
            num_decoding=len(decoding),
            num_decoding_prompt_tokens=sum(r.num_prompt_tokens for r in decoding),
        )

    def _computed_length(self, request: Request) -> int:
        """Returns the position that a request has reached, or that the cache will give it."""
        waiting = self.engine.scheduler.waiting
        return request.scheduled_end if request.was_admitted else waiting.cached_length(request)

    def _progress(self, router_id: int) -> pb.RequestProgress:
        running = self.engine.scheduler.running.values()
        computing = (r for r in running if r.committed_end < r.num_prompt_tokens and r.is_runnable)
        return pb.RequestProgress(
            computed_tokens={r.id: r.committed_end for r in computing if r.router_id == router_id},
            num_output_tokens=sum([r.num_tokens - r.num_prompt_tokens for r in running]),
        )

    def _send_output(self, router_id: int, id: str, **fields: Any) -> None:
        output = pb.RequestOutput(attempt_id=id, **fields)
        self._report_buffers[router_id].add(pb.WorkerReport(outputs=[output]))

    def _report_prefixes(self) -> None:
        """Tells all routers which prefixes have entered or left a cache tier."""
        changes = self.engine.scheduler.take_prefix_events()
        for stored, hashes in changes + (self.tiers.take_events() if self.tiers else []):
            for reports in self._report_buffers.values():
                reports.add_prefixes(stored, hashes)

    def _report_load(self) -> None:
        if (load := self.engine.scheduler.load_report()) != self._reported_load:
            self._reported_load = load
            for reports in self._report_buffers.values():
                reports.set_load(load)


def validate_submit(submit: pb.Submit, info: pb.WorkerInfo) -> str | None:
    """Returns why this worker cannot run a request, or None if it can.

    The router has validated it already, but kernels use these values to index memory.
    """
    if not submit.tokens or len(submit.tokens) % 4:
        return "the prompt is empty or malformed"
    tokens, sampling = np.frombuffer(submit.tokens, "<i4"), submit.sampling
    if submit.num_prior_output_tokens >= len(tokens):
        return "num_prior_output_tokens must be less than the number of tokens"
    if submit.prompt_logprobs_start and submit.HasField("prefill_peer"):
        return "prompt logprobs cannot be computed for a prompt whose KV is pulled"
    limit = min(info.context_length, info.pool_tokens)
    if (total := len(tokens) + submit.max_tokens) > limit:
        return f"the prompt and max_tokens need {total} tokens, but this worker's limit is {limit}"
    ids = [tokens.min(), tokens.max(), *sampling.logit_bias, *sampling.stop_tokens]
    return _validate_token_ids(ids, info)


def validate_start_decode(ids: Sequence[int], request: Request, info: pb.WorkerInfo) -> str | None:
    """Returns why a request cannot start to decode after the tokens `ids`, or None if it can."""
    if not request.awaits_first_token or request.num_tokens + len(ids) > len(request.token_buffer):
        return "the request is not waiting for StartDecode, or the tokens exceed its max_tokens"
    return _validate_token_ids(ids, info)


def _validate_token_ids(ids: Sequence[int], info: pb.WorkerInfo) -> str | None:
    if not all(0 <= id < info.vocab_size for id in ids):
        return f"a token id is outside the vocabulary of {info.vocab_size}"
    return None
