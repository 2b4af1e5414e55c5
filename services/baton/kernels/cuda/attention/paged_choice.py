"""Chooses the kernels of planned attention for each KV group, and says what it has chosen.

A group of keys and values has one trial for decode and one for prompts. A group of dense MLA has
one for both.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import (
    flashinfer_backend,
    flashinfer_mla,
    flashinfer_trtllm,
)
from baton.kernels.cuda.attention.flashinfer_backend import FlashInferBackend
from baton.kernels.cuda.attention.metadata import (
    AttentionBackend,
    max_decode_pages,
)
from baton.kernels.cuda.attention.mixed import MixedAttention, WideOrSplitAttention
from baton.kernels.cuda.attention.paged_cases import AttentionCases, AttentionShape
from baton.kernels.cuda.attention.planned_triton_mla import PlannedTritonMLA
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Trial
from baton.kernels.params import AttentionParams, LatentAttentionParams
from baton_common.errors import StartupError

logger = logging.getLogger(__name__)

# Takes a layer of the pool, the size of the largest graph, and the most pages for each token.
Factory = Callable[[Tensor, int, int], AttentionBackend]

_TRITON, _FA2, _FA3, _TRTLLM = "triton", "flashinfer.fa2", "flashinfer.fa3", "flashinfer.trtllm"
_TRITON_ASKED = "--attention-backend triton was asked for"
_FLASHINFER_ASKED = "--attention-backend flashinfer was asked for"
_MAX_EAGER_DECODES = 512  # without graphs, a larger batch may get fewer splits than it should


@dataclass(frozen=True)
class ChosenAttention:
    """The backends of a model's KV groups. Triton's latent kernel needs no plan, and has none."""

    backends: Mapping[int, AttentionBackend] = field(default_factory=dict)
    description: str = ""


def expected_attention(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """Describes attention before any model is known, or refuses a library that cannot run here."""
    if requested == "triton":
        return f"Triton attention: {_TRITON_ASKED}"
    if not (reason := flashinfer_backend.why_unavailable(device, dtype)):
        return f"FlashInfer {flashinfer_backend.version()} attention"
    if requested == "flashinfer":
        raise StartupError(f"{_FLASHINFER_ASKED}, but {reason}")
    return f"Triton attention: {reason}"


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
    if not (trace.attention_layers or trace.dense_mla_layers):
        is_sparse = trace.has_sparse_latents or trace.hisparse_pool
        kind = "sparse or compressed" if is_sparse else "recurrent"
        chooser.use_triton(f"FlashInfer's paged attention has no kernel for {kind} layers")
    return ChosenAttention(backends, chooser.describe())


class _Chooser:
    """Runs the trials of one model, and remembers the winners and why FlashInfer lost."""

    def __init__(self, context: TrialContext) -> None:
        self._context = context
        self._uses: dict[str, None] = {}  # of FlashInfer's kernels; these two are ordered sets
        self._why_triton: dict[str, None] = {}

    def paged(self, index: int, layer: AttentionParams) -> AttentionBackend:
        context, pool = self._context, self._context.trace.pools[index]
        codec, sm_count = pool.group.kv_codec, num_sms(context.device)
        options: dict[str, Any] = {"codec": codec, "dtype": context.dtype}
        fa2 = partial(FlashInferBackend, layer, **options)
        triton = self._triton(partial(TritonAttentionBackend, layer, **options))

        def or_fa2(create: Factory, speedup: int) -> Factory:
            return lambda *sizes: WideOrSplitAttention(
                *(create(*sizes), fa2(*sizes)),
                speedup=speedup,
                num_heads=layer.num_heads,
                window=layer.sliding_window,
                sm_count=sm_count,
            )

        why_not = flashinfer_backend.why_no_kernel(layer, codec)
        why_no_fa3 = why_not or self._why_no_fa3()
        if codec:
            why_no_fa3 = why_no_fa3 or f"FA3 is not used with a KV cache in {codec.name}"
        why_no_trtllm = why_not or flashinfer_trtllm.why_no_kernel(
            context.capability, pool.group, context.dtype
        )
        trtllm_decode = partial(flashinfer_trtllm.TrtllmDecodeBackend, layer)
        trtllm_prompts = or_fa2(
            lambda cache, *_: flashinfer_trtllm.TrtllmPromptBackend(layer, cache), 4
        )
        for_decode = [
            self._flashinfer(_TRTLLM, trtllm_decode, why_no_trtllm),
            self._flashinfer(_FA2, fa2, why_not),
            triton,
        ]
        for_prompts = [
            self._flashinfer(_TRTLLM, trtllm_prompts, why_no_trtllm),
            self._flashinfer(_FA3, or_fa2(partial(fa2, kernel="fa3"), 2), why_no_fa3),
            self._flashinfer(_FA2, fa2, why_not),
            triton,
        ]
        shape = _shape(pool.group, layer)
        decode = self._choose("decode", shape, for_decode, AttentionCases.for_decode)
        prompts = self._choose("prompts", shape, for_prompts, AttentionCases.for_prompts)

        cache, max_pages = (
            pool.layers[0],
            max_decode_pages(pool.group, context.limits.context_length),
        )
        max_size = min(context.limits.max_num_spans, _MAX_EAGER_DECODES)
        backend = decode.kernel(cache, context.max_decode_graph_size or max_size, max_pages)
        if decode is triton and prompts is triton:  # it balances a mixed step by itself
            return backend
        return MixedAttention(backend, prompts.kernel(cache, 0, max_pages))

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
        winner = self._choose(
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
        if self._uses:
            self._note_triton("only Triton can read the pages that HiSparse selects")

    def use_triton(self, reason: str) -> None:
        """Records why Triton runs some attention, or refuses that if FlashInfer is required."""
        if self._context.attention_backend == "flashinfer":
            raise self._refusal(reason)
        self._note_triton(reason)

    def describe(self) -> str:
        reasons = "; ".join(self._why_triton)
        if not self._uses:
            return f"Triton attention: {reasons}"
        found = f"FlashInfer {flashinfer_backend.version()} attention: {', '.join(self._uses)}"
        return f"{found}, and in part Triton: {reasons}" if reasons else found

    def _choose(
        self,
        purpose: str,
        shape: AttentionShape,
        candidates: Sequence[Candidate[Factory]],
        select: Callable[[AttentionCases], Iterable[Case]],
    ) -> Candidate[Factory]:
        context = self._context
        reads_whole_pages = [each.kernel for each in candidates if each.name == _TRTLLM]

        def cases(create: Factory) -> Iterable[Case]:
            has_nan = create not in reads_whole_pages
            return select(AttentionCases(context, shape, create, has_nan=has_nan))

        trial = Trial(f"attention for {purpose}", shape.describe(context), candidates, cases)
        try:
            winner = context.selector.choose(trial, context.collectives)
        except StartupError as error:
            if context.attention_backend == "flashinfer" and (reason := self._why_lost(trial)):
                raise self._refusal(reason) from error
            raise
        if winner.name == _TRITON:
            self._note_triton(self._why_lost(trial))
        else:
            self._uses[f"{winner.name.partition('.')[2]} for {purpose}"] = None
        return winner

    def _why_lost(self, trial: Trial[Factory]) -> str | None:
        """Returns why none of FlashInfer's kernels won, or None if the trial did not end."""
        records = {(each.operation, each.shape): each for each in self._context.selector.records}
        if not (record := records.get((trial.operation, trial.shape))):
            return None
        results = {name: each for name, each in record.results.items() if name != _TRITON}
        if any(each.outcome == "passed" for each in results.values()):
            return None
        # FA2 is meant for every GPU and shape that any of the others is meant for.
        if (fa2 := results[_FA2]).outcome in ("unsupported", "missing"):
            return fa2.reason
        tried = {name: each for name, each in results.items() if each.outcome != "unsupported"}
        return "; ".join(f"{name} {each.outcome} ({each.reason})" for name, each in tried.items())

    def _note_triton(self, reason: str | None) -> None:
        """Without a `reason`, Triton has won by its speed."""
        if self._context.attention_backend == "triton":
            reason = _TRITON_ASKED
        elif reason and reason not in self._why_triton:
            where = "in the draft model, " if self._context.trace.is_draft_model else ""
            logger.warning("using Triton attention, a slower path: %s%s", where, reason)
        self._why_triton[reason or "it was the fastest in its trial"] = None

    def _refusal(self, reason: str) -> StartupError:
        where = "in the draft model, " if self._context.trace.is_draft_model else ""
        return StartupError(f"{_FLASHINFER_ASKED}, but {where}{reason}")

    def _flashinfer(self, name: str, create: Factory, why_not: str | None) -> Candidate[Factory]:
        context = self._context
        if context.attention_backend == "triton":
            why_not = _TRITON_ASKED
        elif context.dtype == torch.float32:
            why_not = flashinfer_backend.why_unavailable(context.device, context.dtype)
        if why_not:
            return Candidate(name, create, why_unsupported=why_not)
        why_missing = flashinfer_backend.why_unavailable(context.device, context.dtype)
        if name == _TRTLLM:
            why_missing = why_missing or flashinfer_trtllm.why_no_binaries()
        return Candidate(name, create, why_missing=why_missing)

    def _triton(self, create: Factory) -> Candidate[Factory]:
        is_excluded = self._context.attention_backend == "flashinfer"
        return Candidate(_TRITON, create, _FLASHINFER_ASKED if is_excluded else None)

    def _why_no_fa3(self) -> str | None:
        return None if self._context.capability == 90 else "FA3 needs sm_90"


def _shape(group: KVCacheGroup, layer: AttentionParams) -> AttentionShape:
    sizes = layer.num_heads, layer.head_dim, layer.scale
    return AttentionShape(group, *sizes, layer.sliding_window, layer.sinks is not None)
