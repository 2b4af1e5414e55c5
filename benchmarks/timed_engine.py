"""Runs requests through a real scheduler, engine loop and model runner, and times each step."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import cast

import numpy as np
import torch
from torch import Tensor

from baton.cache.manager import KVCacheManager
from baton.engine.executor import Checksums, LocalRankExecutor, RankRunner, StagingExtent
from baton.engine.loop import Engine
from baton.kernels.interface import BatchLimits, KernelBackend, PackedWeight
from baton.kernels.params import NormParams
from baton.kernels.select import select_backend, select_sampler, torch_threads
from baton.models.config import ModelConfig, parse_config
from baton.models.families import find_family
from baton.models.layers.decoder import DecoderModel
from baton.models.loading.weights import Weights
from baton.models.shard import Axis, Shard
from baton.runner.model_runner import ModelRunner
from baton.scheduler.events import RequestArrived, SchedulerActions
from baton.scheduler.plan import Plan, StepResult
from baton.scheduler.proposer import Proposer
from baton.scheduler.request import Request
from baton.scheduler.scheduler import Scheduler
from baton.speculative.drafters.standalone import StandaloneDraftModel
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Submit
from benchmarks.device_timing import timed_on_device
from benchmarks.ranks import GREEDY
from benchmarks.shapes import Shape


@dataclass
class StepTiming:
    """The size of one step, and when it was launched and finished."""

    spans: int
    rows: int
    context_tokens: int  # the sum of its spans' context lengths
    launched: float
    finished: float = 0  # when the host had its result
    on_device: float = 0  # the step's device time in seconds; measured only with `held=True`
    drafts: int = 0  # those that it verified, which `rows` does not count
    draft_pass: float = 0  # the mean seconds of a draft model's pass, with its sampling


class TimedEngine:
    """An engine like a worker's, whose random weights are generated on the device."""

    def __init__(self, settings: WorkerSettings, shape: Shape, draft: Shape | None = None) -> None:
        """`draft` is the shape of a standalone draft model."""
        assert settings.max_total_tokens
        self._settings, self._pool_tokens = settings, settings.max_total_tokens
        self.backend = backend = select_backend(settings, getattr(torch, shape["dtype"]))
        model, self.step_bytes = _random_model(shape, backend)
        self.config = config = model.config
        self.groups = model.kv_groups(shape["dtype"], settings.page_size)
        create_draft_model, self.draft_step_bytes = None, 0
        if draft:
            draft_model, self.draft_step_bytes = _random_model(draft, backend)
            (group,) = draft_model.kv_groups(shape["dtype"], settings.page_size)
            self.groups += (replace(group, name="draft", drafter_id="random"),)
            create_draft_model = partial(StandaloneDraftModel, draft_model)
        torch.set_num_threads(torch_threads(settings))
        self._chunk, spans = settings.max_prefill_tokens(on_gpu=True), settings.max_logits_rows
        self.runner = ModelRunner(
            model.forward,
            backend,
            select_sampler(settings),
            groups=self.groups,
            pool_tokens=self._pool_tokens,
            staging=torch.empty(0),
            limits=BatchLimits(self._chunk + spans, spans, config.context_length),
            vocab_size=config.vocab_size,
            create_draft_model=create_draft_model,
        )

    def run(
        self,
        requests: int,
        prompt: int,
        output: int,
        *,
        held: bool = False,
        proposer: Proposer | None = None,
    ) -> list[StepTiming]:
        """Serves `requests` random prompts to the end, and returns the timing of each step.

        With `held`, the device waits before each step until the host has queued all of it.
        """
        timed = _TimedRunner(self.runner, self.backend.device, held)
        prompts = np.random.default_rng(0).integers(self.config.vocab_size, size=(requests, prompt))
        submits = [
            Submit(tokens=each.astype("<i4").tobytes(), max_tokens=output, sampling=GREEDY)
            for each in prompts
        ]
        asyncio.run(self._serve(timed, submits, proposer))
        return timed.steps

    async def _serve(
        self, runner: RankRunner, submits: Sequence[Submit], proposer: Proposer | None
    ) -> None:
        cache = KVCacheManager(self.groups, self._pool_tokens)
        scheduler = Scheduler(cache, self._settings, self._chunk, proposer=proposer)
        executor = LocalRankExecutor(runner, is_synchronous=False)
        engine = Engine(scheduler, executor)
        for index, submit in enumerate(submits):
            engine.handle(RequestArrived(Request.from_submit(str(index), 0, submit)))

        def apply(actions: SchedulerActions) -> None:
            if actions.interrupted_ids:
                raise RuntimeError(actions.reports[0].outputs[-1].error)
            if not scheduler.requests:
                loop.cancel()

        loop = asyncio.ensure_future(engine.run(apply))
        await asyncio.wait([loop])
        executor.close()
        if not loop.cancelled():
            loop.result()


class _TimedRunner:
    def __init__(self, runner: RankRunner, device: torch.device, held: bool) -> None:
        self._runner, self._device, self._held = runner, device, held
        self.steps: list[StepTiming] = []

    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        ends = sum(span.end for span in plan.spans)
        rows = ends - sum(span.start for span in plan.spans)
        timing = StepTiming(len(plan.spans), rows, ends, perf_counter())
        self.steps.append(timing)
        if self._held:
            wait, seconds = timed_on_device(self._device, lambda: self._runner.launch(plan))
        else:
            wait, seconds = self._runner.launch(plan), lambda: 0.0

        def result() -> StepResult:
            step_result = wait()
            timing.finished, timing.on_device = perf_counter(), seconds()
            timing.drafts = sum(count for count, _ in step_result.draft_counts)
            timing.draft_pass = step_result.draft_seconds / max(step_result.num_draft_passes, 1)
            return step_result

        return result

    def gather(self, extents: Sequence[StagingExtent]) -> Checksums:
        return self._runner.gather(extents)

    def scatter(self, extents: Sequence[StagingExtent]) -> Checksums:
        return self._runner.scatter(extents)


def _random_model(shape: Shape, backend: KernelBackend) -> tuple[DecoderModel, int]:
    """Returns a model with random weights, and the bytes of them that a decode step reads."""
    family = find_family(shape)
    config = parse_config(shape, family.DEFAULTS)
    weights = _RandomWeights(config, backend)
    model = family.build(config, cast(Weights, weights))  # Llama needs only these methods.
    return model, (weights.parameters - model.num_lookup_parameters) * backend.dtype.itemsize


class _RandomWeights:
    """A `Weights` whose random values are scaled so that activations stay near 1."""

    def __init__(self, config: ModelConfig, backend: KernelBackend) -> None:
        self.shard = Shard()
        self.parameters = 0
        self._config, self._backend = config, backend
        table = config.rope_parameters.cos_sin_cache(config.context_length, config.head_dim)
        self._rope = table.to(backend.device)

    def linear(
        self, outputs: Mapping[str, Axis], inputs: Axis, *, bias: bool = False
    ) -> PackedWeight:
        assert not bias
        return self._backend.pack(self._random(sum(map(_size, outputs.values())), _size(inputs)))

    def gate_up(
        self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool
    ) -> PackedWeight:
        assert not bias
        rows = _size(outputs)
        return self._backend.pack_gated(self._random(rows, inputs), self._random(rows, inputs))

    def norm(self, name: str, size: int) -> NormParams:
        return NormParams(torch.ones(size, device=self._backend.device), self._config.rms_norm_eps)

    def rope(self, rope: object = None, head_dim: int | None = None) -> Tensor:
        assert rope in (None, self._config.rope_parameters)
        assert head_dim in (None, self._config.head_dim)
        return self._rope

    def has_distinct_weight(self, name: str, original: str) -> bool:
        return False

    def _random(self, outputs: int, inputs: int) -> Tensor:
        self.parameters += outputs * inputs
        empty = torch.empty(outputs, inputs, dtype=self._backend.dtype, device=self._backend.device)
        return empty.normal_(std=inputs**-0.5)


def _size(axis: Axis) -> int:
    return axis if isinstance(axis, int) else axis.full_size
