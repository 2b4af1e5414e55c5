"""Chooses the kernels of planned attention for each KV group.

A group of keys and values has one trial for decode and one for prompts. A group of dense MLA has
one for both.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import flashinfer_backend, flashinfer_mla
from baton.kernels.cuda.attention import flashinfer_trtllm as trtllm
from baton.kernels.cuda.attention.flashinfer_backend import FlashInferBackend
from baton.kernels.cuda.attention.metadata import (
    MAX_DECODE_TOKENS,
    AttentionBackend,
    AttentionMetadata,
    max_decode_pages,
)
from baton.kernels.cuda.attention.mixed import (
    MixedAttention,
    UndividedIfLight,
    WideOrSplitAttention,
)
from baton.kernels.cuda.attention.paged_cases import AttentionCases, AttentionShape
from baton.kernels.cuda.attention.planned_triton_mla import PlannedTritonMLA
from baton.kernels.cuda.attention.report import (
    FLASHINFER_ASKED,
    TRITON_ASKED,
    AttentionReport,
    why_no_library,
)
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Result
from baton.kernels.cuda.trials.trial import Candidate, Case, Trial
from baton.kernels.params import AttentionParams, LatentAttentionParams
from baton_common.errors import StartupError

# Takes a layer of the pool, the size of the largest graph, and the most pages for each token.
Factory = Callable[[Tensor, int, int], AttentionBackend]

_TRITON, _FA2, _FA3, _TRTLLM = "triton", "flashinfer.fa2", "flashinfer.fa3", "flashinfer.trtllm"
# The kernels for prompts that never split a context, with their published speed beside FA2's.
_WIDE_SPEEDUPS = {_FA3: 2, _TRTLLM: 4}
_MAX_EAGER_DECODES = 512  # without graphs, a larger batch may get fewer splits than it should


@dataclass(frozen=True)
class ChosenAttention:
    """The backends of a model's KV groups. Triton's latent kernel needs no plan, and has none."""

    backends: Mapping[int, AttentionBackend] = field(default_factory=dict)
    describe: Callable[[], str] = str  # `AttentionReport.finish`, to call after all other trials
    reads_whole_pages: Collection[int] = ()  # the groups that need `clean_page_tails`


def choose_attention(context: TrialContext) -> ChosenAttention:
    """Runs the trials of planned attention, and creates the winners' backends."""
    trace, chooser, backends = context.trace, _Chooser(context), {}
    for index, layer in trace.attention_layers.items():
        backends[index] = chooser.paged(index, layer)
    for index, mla in trace.dense_mla_layers.items():
        if backend := chooser.dense_mla(index, mla):
            backends[index] = backend
    if offloaded := trace.hisparse_attention:
        chooser.hisparse(offloaded)
    return ChosenAttention(backends, chooser.report.finish, chooser.reads_whole_pages)


class _Chooser:
    """Runs the trials of one model, and reports their winners."""

    def __init__(self, context: TrialContext) -> None:
        self._context = context
        self.report = AttentionReport(context)
        self.reads_whole_pages: list[int] = []

    def paged(self, index: int, layer: AttentionParams) -> AttentionBackend:
        context, pool = self._context, self._context.trace.pools[index]
        group, codec = pool.group, pool.group.kv_codec
        options: dict[str, Any] = {"codec": codec, "dtype": context.dtype}
        why_not = flashinfer_backend.why_no_kernel(layer, codec)
        why_no_fa3 = why_not or self._why_no_fa3()
        if codec:
            why_no_fa3 = why_no_fa3 or f"FA3 is not used with a KV cache in {codec.name}"
        why_no_trtllm = why_not or trtllm.why_no_kernel(context.capability, group, context.dtype)
        create_fa = partial(FlashInferBackend, layer, **options)
        fa2 = self._flashinfer(_FA2, create_fa, why_not)
        triton = self._triton(partial(TritonAttentionBackend, layer, **options))
        for_decode = [
            self._flashinfer(_TRTLLM, partial(trtllm.TrtllmDecodeBackend, layer), why_no_trtllm),
            *(fa2, triton),
        ]
        for_prompts = [
            self._flashinfer(_TRTLLM, partial(trtllm.TrtllmPromptBackend, layer), why_no_trtllm),
            self._flashinfer(_FA3, partial(create_fa, kernel="fa3"), why_no_fa3),
            *(fa2, triton),
        ]
        shape = _shape(group, layer)
        decode, _ = self._choose("decode", shape, for_decode, AttentionCases.for_decode)
        prompts, results = self._choose("prompts", shape, for_prompts, AttentionCases.for_prompts)
        if _TRTLLM in (decode.name, prompts.name):
            self.reads_whole_pages.append(index)

        cache, max_pages = pool.layers[0], max_decode_pages(group, context.limits.context_length)
        max_size = min(context.limits.max_num_spans, _MAX_EAGER_DECODES)
        decode_backend = decode.kernel(cache, context.max_decode_graph_size or max_size, max_pages)
        if decode is triton and prompts is triton:  # it balances a mixed step by itself
            return decode_backend

        @functools.cache
        def create(name: str) -> AttentionBackend:
            kernel = next(each.kernel for each in for_prompts if each.name == name)
            backend = kernel(cache, 0, max_pages)
            if context.selector.runs_trials:
                _warm_up(backend, layer, cache, context.dtype)
            return backend

        prompt_backend = create(prompts.name)
        splitting = [name for name in (_FA2, _TRITON) if results[name].outcome == "passed"]
        if prompts.name in _WIDE_SPEEDUPS and splitting:
            self.report.add(splitting[0], "short prompts", {_FA2: results[_FA2]})
            prompt_backend = WideOrSplitAttention(
                *(prompt_backend, create(splitting[0])),
                speedup=_WIDE_SPEEDUPS[prompts.name],
                num_heads=layer.num_heads,
                window=layer.sliding_window,
                sm_count=num_sms(context.device),
            )
        mixed = MixedAttention(decode_backend, prompt_backend)
        # FA2 merges its splits within its one launch from Python, unless there are sinks.
        has_two_launches = decode is fa2 and prompts is not triton and layer.sinks is None
        if has_two_launches or not splitting:
            return mixed
        return UndividedIfLight(mixed, create(splitting[-1]), layer.num_heads)

    def dense_mla(self, index: int, layer: LatentAttentionParams) -> AttentionBackend | None:
        context, pool = self._context, self._context.trace.pools[index]
        group, limits = pool.group, context.limits
        why_not = flashinfer_mla.why_no_kernel(layer, group, limits, num_sms(context.device))
        fa2 = partial(flashinfer_mla.FlashInferMLABackend, layer)
        candidates = [
            self._flashinfer(_FA3, partial(fa2, kernel="fa3"), why_not or self._why_no_fa3()),
            self._flashinfer(_FA2, fa2, why_not),
            self._triton(partial(PlannedTritonMLA, layer, group, limits)),
        ]
        shape = AttentionShape(group, layer.num_heads, layer.value_dim, layer.scale)
        winner, _ = self._choose(
            "MLA", shape, candidates, lambda cases: chain(cases.for_decode(), cases.for_prompts())
        )
        if winner.name == _TRITON:
            return None
        max_pages = max_decode_pages(group, limits.context_length)
        return winner.kernel(pool.layers[0], context.max_decode_graph_size, max_pages)

    def hisparse(self, layer: AttentionParams) -> None:
        context, pool = self._context, self._context.trace.hisparse_pool
        assert pool
        create = partial(
            TritonAttentionBackend, layer, codec=pool.group.kv_codec, dtype=context.dtype
        )
        shape = _shape(pool.group, layer)
        cases = AttentionCases(context, shape, create)
        candidates = [Candidate(_TRITON, create)]
        operation, described = "attention for HiSparse", shape.describe(context)
        context.choose(Trial(operation, described, candidates, lambda _: cases.for_hisparse()))

    def _choose(
        self,
        purpose: str,
        shape: AttentionShape,
        candidates: Sequence[Candidate[Factory]],
        select: Callable[[AttentionCases], Iterable[Case]],
    ) -> tuple[Candidate[Factory], Mapping[str, Result]]:
        """Returns a trial's winner, and the results of all candidates."""
        context = self._context
        reads_whole_pages = [each.kernel for each in candidates if each.name == _TRTLLM]

        def cases(create: Factory) -> Iterable[Case]:
            is_cleaned = create in reads_whole_pages
            return select(AttentionCases(context, shape, create, has_finite_tails=is_cleaned))

        trial = Trial(f"attention for {purpose}", shape.describe(context), candidates, cases)
        try:
            winner = context.selector.choose(trial, context.collectives)
        except StartupError as error:
            reason = why_no_library(self._results(trial))
            if reason and context.attention_backend == "flashinfer":
                raise self.report.refusal(reason) from error
            raise
        self.report.add(winner.name, purpose, results := self._results(trial))
        return winner, results

    def _results(self, trial: Trial[Factory]) -> Mapping[str, Result]:
        """Returns the results that the ranks have agreed on, or none if a kernel crashed."""
        records = {(each.operation, each.shape): each for each in self._context.selector.records}
        record = records.get((trial.operation, trial.shape))
        return record.results if record else {}

    def _flashinfer(self, name: str, create: Factory, why_not: str | None) -> Candidate[Factory]:
        context = self._context
        if context.attention_backend == "triton":
            why_not = TRITON_ASKED
        elif context.dtype == torch.float32:
            why_not = flashinfer_backend.why_unavailable(context.device, context.dtype)
        if why_not:
            return Candidate(name, create, why_unsupported=why_not)
        why_missing = flashinfer_backend.why_unavailable(context.device, context.dtype)
        if name == _TRTLLM:
            why_missing = why_missing or trtllm.why_no_binaries()
        return Candidate(name, create, why_missing=why_missing)

    def _triton(self, create: Factory) -> Candidate[Factory]:
        is_excluded = self._context.attention_backend == "flashinfer"
        return Candidate(_TRITON, create, FLASHINFER_ASKED if is_excluded else None)

    def _why_no_fa3(self) -> str | None:
        return None if self._context.capability == 90 else "FA3 needs sm_90"


def _warm_up(
    backend: AttentionBackend, layer: AttentionParams, cache: Tensor, dtype: torch.dtype
) -> None:
    """Loads a backend's kernels, which neither a cached trial nor the worker's warm-up may run."""
    page_size = cache.shape[3]
    for count in 1, MAX_DECODE_TOKENS + 1:
        starts, table = np.array([0, count], np.int32), np.zeros((1, count), np.int32)
        metadata = AttentionMetadata(starts, starts[1:], table, page_size)
        q = cache.new_zeros(count, layer.num_heads, layer.head_dim, dtype=dtype)
        backend.plan(metadata, None, for_graph=False)(q, cache, layer.sinks)


def _shape(group: KVCacheGroup, layer: AttentionParams) -> AttentionShape:
    sizes = layer.num_heads, layer.head_dim, layer.scale
    return AttentionShape(group, *sizes, layer.sliding_window, layer.sinks is not None)
