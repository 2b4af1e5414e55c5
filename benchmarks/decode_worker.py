"""Runs a decode worker's scheduler and model runner over KV pools that hold random values."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch

from baton.cache.manager import KVCacheManager
from baton.cache.spec import KVCacheGroup
from baton.engine.executor import StagingExtent
from baton.hisparse.extension import make_config
from baton.kernels.interface import BatchLimits, KernelBackend, Ops
from baton.kernels.reference.pool import encode_rows
from baton.kernels.select import select_sampler
from baton.models.config import ModelConfig
from baton.models.layers.decoder import DecoderModel
from baton.runner.model_runner import ModelRunner
from baton.scheduler.events import FirstTokenArrived, PullFinished, RequestArrived
from baton.scheduler.plan import StepResult
from baton.scheduler.request import Request
from baton.scheduler.scheduler import Scheduler
from baton.startup.memory_plan import MemoryPlan
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Peer, Submit, TransferStats
from benchmarks.ranks import GREEDY


@dataclass(frozen=True)
class DecodeResult:
    """The measurements of one run of decode steps."""

    batch: int  # the number of requests that were admitted
    step_seconds: float
    held_bytes: int
    miss_rate: float


def memory_plan(
    settings: WorkerSettings,
    device: torch.device,
    config: ModelConfig,
    groups: Sequence[KVCacheGroup],
    limits: BatchLimits,
) -> MemoryPlan:
    """Returns a plan for the KV pools alone, with HiSparse if the settings enable it."""
    return MemoryPlan(
        settings=settings,
        device=device,
        kv_groups=groups,
        context_length=limits.context_length,
        hisparse=make_config(config, groups, settings, limits),
    )


def admit(scheduler: Scheduler, requests: int, context: int, output: int) -> int:
    """Submits requests as if their KV had been pulled, and returns how many were admitted."""
    prompt = bytes(4 * context)
    submit = Submit(tokens=prompt, max_tokens=output, sampling=GREEDY, prefill_peer=Peer())
    for index in range(requests):
        scheduler.handle(RequestArrived(Request.from_submit(str(index), 0, submit)))
    scheduler.plan()
    admitted = scheduler.take_actions().pulls
    for request in admitted:
        scheduler.handle(PullFinished(request.id, TransferStats(tokens=context)))
        scheduler.handle(FirstTokenArrived(request.id, [1 + int(request.id)]))
    return len(admitted)


class DecodeWorker:
    """A model runner with filled pools, on which decode steps can be timed."""

    def __init__(
        self,
        settings: WorkerSettings,
        backend: KernelBackend,
        model: DecoderModel,
        config: ModelConfig,
        context_length: int,
        wrap: Callable[[Ops], Any] | None = None,
    ) -> None:
        """If `wrap` is given, the model runs on `wrap(ops)` instead of on the backend's ops."""
        assert settings.max_total_tokens
        spans, device = settings.max_running_requests, backend.device
        limits = BatchLimits(spans + 1, spans, context_length)
        groups = model.kv_groups("bfloat16", settings.page_size)
        plan = memory_plan(settings, device, config, groups, limits)
        pools = plan.pool_sizes(settings.max_total_tokens)
        self.device_bytes = pools.device_bytes
        self._staging = torch.empty(2**24, dtype=torch.bfloat16, device=device)
        self._runner = ModelRunner(
            lambda step, pools: model.forward(wrap(step) if wrap else step, pools),
            backend,
            select_sampler(settings),
            groups=groups,
            pool_tokens=pools.tokens,
            num_pages=pools.pages,
            hooks=pools.extension.runner_hooks(limits),
            staging=self._staging.view(torch.uint8),
            limits=limits,
            vocab_size=config.vocab_size,
        )
        self._settings, self._groups, self._pools = settings, groups, pools
        for index, (group, total) in enumerate(zip(groups, pools.pages, strict=True)):
            self._fill(index, group, total)

    def run(
        self,
        context: int,
        steps: int,
        requests: int = 1,
        warm: int = 1,
        before_step: Callable[[int], object] = lambda number: None,
    ) -> DecodeResult:
        """Times `steps` overlapped steps after `warm` untimed ones, for the requests that fit."""
        cache = KVCacheManager(self._groups, self._pools.tokens, self._pools.pages)
        limits = self._pools.extension.scheduler_limits()
        scheduler = Scheduler(cache, self._settings, 1, limits=limits)
        batch = admit(scheduler, requests, context, warm + steps + 1)
        held = sum(pool.num_in_use * pool.group.page_bytes for pool in scheduler.cache.pools)
        in_flight: deque[Callable[[], StepResult]] = deque()
        for first, count in (0, warm), (warm, steps):
            scheduler.stats.clear()
            began = perf_counter()
            for number in range(first, first + count):
                plan = scheduler.plan()
                assert plan
                assert len(plan.spans) == batch
                before_step(number)
                in_flight.append(self._runner.launch(plan))
                while len(in_flight) > (number < first + count - 1):
                    scheduler.commit(in_flight.popleft()())
        hits, misses = scheduler.stats["hisparse_hits"], scheduler.stats["hisparse_misses"]
        return DecodeResult(
            batch, (perf_counter() - began) / steps, held, misses / max(1, hits + misses)
        )

    def _fill(self, index: int, group: KVCacheGroup, pages: int) -> None:
        at_once = self._staging.nbytes // group.page_bytes
        if group.indexer_codec:  # random bytes would give scales of any size, and NaN
            noise = torch.randn(
                min(2**17, pages * group.page_rows) + 1,
                group.num_features,
                device=self._staging.device,
            )
            keys = encode_rows(noise, group).flatten()
            used = self._staging.view(torch.uint8)[: pages * group.page_bytes]
            for part in torch.split(used, len(keys)):
                part.copy_(keys[: len(part)])
        else:
            self._staging[: min(pages, at_once) * group.page_bytes // 2].normal_()
        self._wait()
        for first in range(0, pages, at_once):
            table = np.arange(first, min(pages, first + at_once), dtype=np.int32)
            self._runner.scatter(
                [StagingExtent(index, range(len(table) * group.page_rows), table, 0)]
            )
        self._wait()

    def _wait(self) -> None:
        """Orders the writes to the staging buffer and the copies, which use another stream."""
        if self._staging.is_cuda:
            torch.cuda.synchronize(self._staging.device)
