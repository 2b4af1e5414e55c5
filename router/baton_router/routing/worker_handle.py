"""The router's handle for one worker: its load, its cached prefixes and its outgoing commands."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import fields
from itertools import accumulate, takewhile
from typing import Any, Protocol

from baton_common.step_cost import StepCost
from baton_proto.v1.worker_pb2 import (
    Command,
    CommandBatch,
    MeasuredCosts,
    OtherRoutersLoad,
    RequestOutput,
    Resync,
    WorkerInfo,
    WorkerLoad,
    WorkerReport,
)
from baton_router.features import REQUEST_RESOURCES, zero_feature_counters
from baton_router.routing.prefix_index import HashedPrompt, InflightPrefixes, PrefixIndex
from baton_router.routing.prompt_queue import PromptQueue

_MAX_BATCH_BYTES = 32 << 20  # far below the largest gRPC message that a worker accepts
# The fields of `/workers` that are summed over DP groups: numbers, and objects of numbers.
_SUMMED_NUMBERS = "running", "queued", "sessions", "step_bytes", "max_running_requests"
_SUMMED_OBJECTS = "kv_tokens", "host_kv_tokens", *REQUEST_RESOURCES


class OutputListener(Protocol):
    """Receives a worker's outputs for one request."""

    def on_output(self, worker: "WorkerHandle", output: RequestOutput) -> None: ...

    def on_worker_lost(self, worker: "WorkerHandle") -> None:
        """Called when the connection to the worker ends."""


class WorkerHandle:
    """The router's state for one connected worker.

    A worker with data-parallel attention has one handle for each *DP group*: a replica with its own
    scheduler, cache and stream, which vLLM calls a DP rank. Routing treats those handles as
    separate workers.
    """

    def __init__(self, address: str, info: WorkerInfo, max_prefixes: int) -> None:
        self.address = address
        self.info = info
        self.dp_group_id = info.id  # of this one replica
        self.worker_id = info.worker_id or info.id  # shared by all DP groups of the worker
        self.dp_rank = info.dp_rank if info.dp_size > 1 else None
        self.dp_groups: Sequence[WorkerHandle] = ()  # all handles of the worker, once it has joined
        self.prefix_index = PrefixIndex(max_prefixes)
        self.max_length = min(info.context_length, info.pool_tokens)  # of prompt plus output
        self.zero_feature_counters = zero_feature_counters(info.request_resources)
        self.is_draining = False
        self.mismatch: str | None = None  # how its model differs from the router's, if it does

        # These come from the worker's reports, and so lag a little.
        self.load, self.measured = WorkerLoad(), MeasuredCosts()
        self.other_routers = OtherRoutersLoad()
        self.num_output_tokens = 0  # that the running requests of all routers have generated

        self.prompts = PromptQueue(shortest_first=info.orders_by_deadline)

        # These cover only this router's requests, and do not wait for the worker's load reports.
        self.listeners: dict[str, OutputListener] = {}  # by attempt id
        self.waiting: dict[str, str] = {}  # the call id of each request that is not yet admitted
        self.num_prompt_tokens = 0  # the total length of the requests' prompts
        self.assigned_tokens = 0  # all prompt tokens that it has ever been given to compute
        # The prompts that the worker computes itself, and those that it gets by a handoff.
        self.computed_prefixes, self.pulled_prefixes = InflightPrefixes(), InflightPrefixes()
        self._requests: dict[str, tuple[HashedPrompt, InflightPrefixes]] = {}
        self._decoding: set[str] = set()  # the requests that count in `decode_batch`
        self._num_decoding_prompt_tokens = 0
        self._commands: list[Command] = []
        self._has_commands = asyncio.Event()

    @property
    def state(self) -> str:
        """The worker's state as `/workers` and the metrics show it."""
        return "mismatched" if self.mismatch else "draining" if self.is_draining else "ready"

    @property
    def num_requests(self) -> int:
        """The running and queued requests from all routers."""
        return len(self.listeners) + self.other_routers.num_requests

    @property
    def queue_length(self) -> int:
        """This router's queued requests, plus one for each queued API call of other routers."""
        return len(self.waiting) + self.other_routers.num_waiting_calls

    @property
    def total_backlog(self) -> int:
        """The prompt tokens from all routers that the worker has yet to compute."""
        return self.prompts.num_own_tokens + self.prompts.num_other_tokens

    @property
    def decode_batch(self) -> tuple[int, int]:
        """The number of requests that decode here or are about to, and the sum of their contexts.

        It leaves out a request whose prompt is still waiting on a prefill worker.
        """
        others = self.other_routers
        if not (batch_size := len(self._decoding) + others.num_decoding):
            return 0, 0
        num_prompt_tokens = self._num_decoding_prompt_tokens + others.num_decoding_prompt_tokens
        return batch_size, num_prompt_tokens + self.num_output_tokens

    def is_full(self, call_size: int) -> bool:
        """Whether the worker's queue has no room for an API call of `call_size` generations.

        API calls take turns in the worker's scheduler, so a new call of n requests waits for at
        most n requests of each queued call. Only those count toward the queue's limit.
        """
        limit = self.info.max_queued_requests
        if self.queue_length < limit:
            return False
        ahead = sum(min(size, call_size) for size in Counter(self.waiting.values()).values())
        return ahead + self.other_routers.num_waiting_calls >= limit

    def add_request(
        self, id: str, listener: OutputListener, prompt: HashedPrompt, call_id: str, *, pulls: bool
    ) -> None:
        """Counts a request in the worker's load, and sends its outputs to `listener`.

        `pulls` says that the worker gets the prompt's KV by a handoff.
        """
        prefixes = self.pulled_prefixes if pulls else self.computed_prefixes
        self.listeners[id], self._requests[id] = listener, (prompt, prefixes)
        self.waiting[id] = call_id
        self.num_prompt_tokens += prompt.length
        prefixes.add(prompt)

    def add_to_decode_batch(self, id: str) -> None:
        self._decoding.add(id)
        self._num_decoding_prompt_tokens += self._requests[id][0].length

    def remove_request(self, id: str) -> bool:
        """Takes a request out of the load. Returns False if it had already been removed."""
        if id not in self._requests:
            return False
        prompt, prefixes = self._requests.pop(id)
        del self.listeners[id]
        self.waiting.pop(id, None)
        self.num_prompt_tokens -= prompt.length
        prefixes.remove(prompt)
        if id in self._decoding:
            self._decoding.remove(id)
            self._num_decoding_prompt_tokens -= prompt.length
        return True

    def send(self, command: Command) -> None:
        """Queues a command for the next batch."""
        self._commands.append(command)
        self._has_commands.set()

    def heartbeat(self) -> None:
        """Makes `next_message` return even if no command is queued."""
        self._has_commands.set()

    async def next_message(self) -> CommandBatch:
        """Waits for queued commands, and returns as many as fit in one message."""
        await self._has_commands.wait()
        sizes = accumulate(command.ByteSize() for command in self._commands)
        count = max(1, sum(1 for _ in takewhile(lambda size: size < _MAX_BATCH_BYTES, sizes)))
        commands, self._commands = self._commands[:count], self._commands[count:]
        if not self._commands:
            self._has_commands.clear()
        return CommandBatch(commands=commands)

    def apply(self, report: WorkerReport) -> None:
        """Updates the prefix index and the load, and passes each output to its listener."""
        if self.prefix_index.apply(report):
            self.send(Command(resync=Resync()))
        for field, name in (("load", "load"), ("costs", "measured"), ("others", "other_routers")):
            if report.HasField(field):
                # `CopyFrom` would leak, because a protobuf message frees memory only when it dies.
                setattr(self, name, deepcopy(getattr(report, field)))
        if report.HasField("others"):
            self.prompts.set_others(report.others.prompts)
        if report.HasField("progress"):
            self.num_output_tokens = report.progress.num_output_tokens
            self.prompts.set_progress(report.progress.computed_tokens)
        for output in report.outputs:
            if listener := self.listeners.get(output.attempt_id):
                listener.on_output(self, output)

    def describe(self) -> dict[str, Any]:
        """Returns the `/workers` fields of this DP group. `describe_worker` combines the groups."""
        info, load, work = self.info, self.load, self.measured.work
        resources = {name: info.request_resources.get(name, 0) for name in REQUEST_RESOURCES}
        step_cost = {each.name: getattr(self.measured, each.name) for each in fields(StepCost)}
        return {
            "id": info.id,
            "role": info.role,
            "state": self.state,
            "reason": self.mismatch,
            "model": info.model.name,
            "revision": info.model.revision or None,
            "host": info.host,
            "pid": info.pid,
            "tp": info.tp_size,
            "running": load.admitted,  # The public count includes requests held for a handoff.
            "queued": load.queued,
            "sessions": load.sessions,
            "kv_tokens": {
                "total": info.pool_tokens,
                "free": load.free_tokens,
                "cached": load.evictable_tokens,
                "in_use": load.in_use_tokens,
            },
            "host_kv_tokens": {"total": info.host_pool_tokens, "cached": load.host_cached_tokens},
            **{name: {"total": n, "in_use": min(n, load.running)} for name, n in resources.items()},
            "address": self.address,
            "http_port": info.http_port,
            "backend": info.backend,
            "transport": info.transport,
            "dtype": info.dtype,
            "step_bytes": info.step_bytes,
            "max_running_requests": info.max_running_requests,
            "targets": {"ttft": info.ttft_target, "itl": info.itl_target},
            "step_cost": step_cost if any(step_cost.values()) else None,
            "max_prefill_tokens": info.max_prefill_tokens,
            "speculative_algorithm": info.speculative_algorithm or None,
            "draft_model": info.draft_model or None,
            "work": {field.name: getattr(work, field.name) for field in work.DESCRIPTOR.fields},
        }


def describe_worker(handles: Sequence[WorkerHandle]) -> dict[str, Any]:
    """Returns the `/workers` entry of a worker, given the handles of its DP groups."""
    groups, info = [handle.describe() for handle in handles], handles[0].info

    def sum_objects(name: str) -> dict[str, float]:
        return {key: sum(group[name][key] for group in groups) for key in groups[0][name]}

    # The groups step concurrently, so one step of the worker contains the batches of all of them.
    work, dp_size = sum_objects("work"), len(groups)
    if dp_size > 1:
        times = "seconds", "steps", "busy", "draft_model_seconds"
        work |= {name: work[name] / dp_size for name in times}
    return {
        **groups[0],
        "id": handles[0].worker_id,
        "dp": dp_size,
        "ep": info.ep_size or 1,
        "nodes": info.num_nodes or 1,
        **{name: sum(group[name] for group in groups) for name in _SUMMED_NUMBERS},
        **{name: sum_objects(name) for name in _SUMMED_OBJECTS},
        "work": work,
        "step_cost": next(filter(None, (group["step_cost"] for group in groups)), None),
        "groups": [
            {name: group[name] for name in ("address", "pid", "running", "queued", "kv_tokens")}
            for group in groups
        ],
    }
