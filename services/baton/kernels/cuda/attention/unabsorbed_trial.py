"""Decides whether the prompts of a dense MLA model are unabsorbed, and on which kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda.attention import flashinfer_backend, ragged_prefill
from baton.kernels.cuda.attention.latent_cases import (
    SCORE_SPREAD,
    ScratchSource,
    SourceShape,
    TrialSpans,
)
from baton.kernels.cuda.attention.latent_trial import source_shape, triton_kernel, why_not_asked
from baton.kernels.cuda.attention.metadata import AttentionBackend, AttentionMetadata
from baton.kernels.cuda.attention.ragged_prefill import (
    CutlassPrefill,
    FlashAttentionPrefill,
    RaggedLayer,
    RaggedPrefill,
)
from baton.kernels.cuda.attention.unabsorbed_mla import MLADims, UnabsorbedMLA
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.elementwise import concat
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.launch import cdiv, num_sms
from baton.kernels.cuda.linear import CudaLinearWeight, per_head_linear
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Noise, Trial
from baton.kernels.interface import MLAParams
from baton.kernels.params import LatentAttentionParams

Kernel = Callable[[RaggedLayer], RaggedPrefill] | None  # None stands for the absorbed form


def choose_unabsorbed_mla(
    context: TrialContext, backends: Mapping[int, AttentionBackend]
) -> dict[int, UnabsorbedMLA]:
    """Returns the planner of the dense MLA group, if the unabsorbed form wins its trial.

    `backends` run the absorbed form. A draft model's one layer is not worth a chunk's memory.
    """
    calls, trace = context.trace.calls["mla"], context.trace
    if not calls or trace.has_sparse_latents or trace.hisparse_pool or trace.is_draft_model:
        return {}
    layer, source = calls[0].layer, calls[0].source
    group, shape = source.cache_layer.kv_group, source_shape(source)
    dims = MLADims.of(layer, shape.width)
    assert all(call.source.pool is source.pool for call in calls), "MLA layers share one group"
    has_kernel = (dims.key_dim, dims.value_dim) == (ragged_prefill.QK_DIM, ragged_prefill.V_DIM)
    if not has_kernel or dims.saving_per_pair <= 0 or context.dtype == torch.float32:
        return {}
    scale, limits, device = layer.attention.scale, context.limits, context.device
    kernel = context.choose(UnabsorbedTrial(context, dims, scale, shape, backends.get(group)).trial)
    if kernel is None:
        return {}
    planner = UnabsorbedMLA(kernel, dims, scale, limits, context.dtype, device)
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    planner.warm_up(layer, PagedLayer(source.pool.layers[0], zero, zero, codec=shape.codec))
    return {group: planner}


@dataclass(frozen=True)
class UnabsorbedTrial:
    """Compares the two forms on steps with prompts, from the queries to the heads' results."""

    context: TrialContext
    dims: MLADims
    scale: float
    shape: SourceShape
    absorbed_backend: AttentionBackend | None  # None for Triton's kernel, which needs no plan

    @property
    def trial(self) -> Trial[Kernel]:
        context, dims, limits = self.context, self.dims, self.context.limits
        why_no_cutlass = None if context.capability in (100, 103) else "it needs sm_100 or sm_103"
        max_tiles = dims.num_heads * (cdiv(limits.max_num_tokens, 256) + limits.max_num_spans)
        if max_tiles > ragged_prefill.MAX_CUTLASS_TILES:
            why_no_cutlass = why_no_cutlass or "it cannot plan so many requests in one step"
        why_no_fa3 = None if context.capability == 90 else "it needs sm_90"
        why_no_fa2 = None if context.capability >= 80 else "it needs a GPU"
        if context.capability == 90 or not why_no_cutlass:  # building it would take minutes
            why_no_fa2 = "this GPU has a faster kernel"
        candidates = [
            self._flashinfer("cutlass", CutlassPrefill, why_no_cutlass),
            self._flashinfer("fa3", partial(FlashAttentionPrefill, backend="fa3"), why_no_fa3),
            self._flashinfer("fa2", partial(FlashAttentionPrefill, backend="fa2"), why_no_fa2),
            Candidate[Kernel]("absorbed", None, is_deterministic=False),
        ]
        parts = (
            f"{dims.num_heads} heads of {dims.nope_dim} + {dims.rope_dim} and {dims.value_dim}",
            f"{self.shape}, {str(context.dtype).removeprefix('torch.')}",
            f"absorbed in {'FlashInfer' if self.absorbed_backend else 'Triton'}",
        )
        return Trial("MLA for prompts", "; ".join(parts), candidates, self._cases)

    def _flashinfer(self, name: str, kernel: Kernel, why_not: str | None) -> Candidate[Kernel]:
        context = self.context
        if why_not := why_not_asked(context) or why_not:
            return Candidate(f"flashinfer.{name}", kernel, why_not)
        why_missing = flashinfer_backend.why_unavailable(context.device, context.dtype)
        if name == "fa2" and not (why_missing or flashinfer_backend.has_nvcc()):
            why_missing = "flashinfer-jit-cache lacks these heads, so it needs nvcc; set CUDA_HOME"
        return Candidate(f"flashinfer.{name}", kernel, why_missing=why_missing)

    def _cases(self, kernel: Kernel) -> Iterator[Case]:
        """The timed case is large enough to hide its launches, as the steps that gain are."""
        sm_count = num_sms(self.context.device)
        size = max(2, min(sm_count**2 // 4, 1000 * sm_count // self.dims.num_heads))
        yield replace(self.case(kernel, "a long prompt", [(size, 3 * size)]), is_timed=True)
        size = 4 * sm_count + 1
        spans = [(5, 5), (1, 3 * size), (size // 2, 3 * size), (size, 11 * size)]
        yield self.case(kernel, "prefixes that end in different chunks", spans, 3 * size + 12)

    def case(
        self,
        kernel: Kernel,
        name: str,
        spans: Sequence[tuple[int, int]],
        chunk_rows: int | None = None,
    ) -> Case:
        """Builds one call on spans of (query length, sequence length), the longest prefix last."""
        context, dims, scale = self.context, self.dims, self.scale
        device, dtype, heads, rank = (
            context.device,
            context.dtype,
            dims.num_heads,
            dims.kv_lora_rank,
        )
        batch, noise = TrialSpans(spans, device), Noise(device, dtype)
        scratch = ScratchSource(self.shape, batch, dtype)
        w_uk = noise(heads, rank, dims.nope_dim, scale=rank**-0.5)
        w_uv = noise(heads, dims.value_dim, rank, scale=rank**-0.5)
        attention = LatentAttentionParams(heads, rank, scale)
        spread = SCORE_SPREAD / (scale * dims.key_dim**0.5)
        q_nope = noise(batch.num_real, heads * dims.nope_dim, scale=spread)
        q_rope = noise(batch.num_real, heads * dims.rope_dim, scale=spread)

        def expected(token: int) -> Tensor:
            rows, own = scratch.keys(token), q_nope[token].view(heads, -1, 1).double()
            q = torch.cat([(w_uk.double() @ own)[..., 0], q_rope[token].view(heads, -1)], dim=1)
            latents = (q @ rows.T * scale).softmax(1) @ rows[:, :rank]
            return w_uv.double() @ latents[..., None]

        def plan_absorbed(
            metadata: AttentionMetadata | None, tokens: TokenMetadata | None
        ) -> Callable[[Tensor, Tensor], Tensor]:
            backend = self.absorbed_backend
            planned = backend and metadata and backend.plan(metadata, None, for_graph=False)

            def absorbed(q_nope: Tensor, q_rope: Tensor) -> Tensor:
                assert tokens
                q = concat([per_head_linear(q_nope, w_uk), q_rope], heads)
                if planned:
                    y = planned(q.view(len(q), heads, -1), scratch.source.paged.memory, None)
                else:
                    y = triton_kernel(q, tokens, attention, [scratch.source], workspace)
                return per_head_linear(y, w_uv)

            return absorbed

        metadata = scratch.attention_metadata()
        workspace = torch.empty(num_sms(device) * heads * (rank + 1), device=device)
        if kernel is None:
            run = partial(plan_absorbed(metadata, batch.tokens()), q_nope, q_rope)
        else:
            max_tokens = max(batch.num_real, 2 * dims.min_query_len)
            limits = replace(context.limits, max_num_tokens=max_tokens, max_num_spans=len(spans))
            planner = UnabsorbedMLA(kernel, dims, scale, limits, dtype, device, chunk_rows)
            prompts = np.flatnonzero(batch.query_lens > 1)[::-1].astype(np.int32)
            step = planner.plan_spans(metadata, prompts)
            layer = MLAParams(attention, CudaLinearWeight(w_uk, None), CudaLinearWeight(w_uv, None))
            others = plan_absorbed(step.absorbed_metadata, step.absorbed_tokens)
            run = partial(step.attend, q_nope, q_rope, layer, scratch.source.paged, others)
        return Case(name, run, batch.error(expected, dtype))
