"""FlashInfer's attention over keys and values that lie in plain tensors, for unabsorbed MLA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda.launch import cdiv
from baton.kernels.interface import Ints
from baton.kernels.streams import pinned_buffer, to_pinned, upload

QK_DIM, V_DIM = 192, 128  # the only head of MLA that FlashInfer has these kernels for
# The most tiles of 256 queries that the CUTLASS kernel's planner has room for. It does not check.
MAX_CUTLASS_TILES = 131_072

# Takes Q, K and V as `[rows, num_heads, dim]`. Returns the result and its log-sum-exp, in base 2.
RaggedFn = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RaggedLayer:
    """What all calls of a `RaggedPrefill` have in common."""

    num_heads: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    max_num_tokens: int
    max_num_spans: Sequence[int]  # for each plan that a step can have


class RaggedPrefill(Protocol):
    """Attention that is planned once for each step, and run by each layer."""

    def plan(self, index: int, qo_indptr: Ints, kv_indptr: Ints, *, causal: bool) -> RaggedFn:
        """Replaces the plan with this `index`. A causal mask aligns the last query and key."""


class FlashAttentionPrefill:
    """A `RaggedPrefill` on FlashInfer's `fa2` or `fa3` backend."""

    def __init__(self, layer: RaggedLayer, backend: str) -> None:
        self._layer, self._backend = layer, backend
        # FA3 plans seven integers for each head and tile of 128 queries. FA2 plans far fewer.
        tiles = cdiv(layer.max_num_tokens, 128)
        sizes = [32 * layer.num_heads * (tiles + spans) + 2**16 for spans in layer.max_num_spans]
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=layer.device)
        self._plan_buffers = torch.split(memory, sizes)
        self._no_workspace = memory.new_empty(256)  # only split-KV results would need one
        self._wrappers: dict[int, Any] = {}

    def plan(self, index: int, qo_indptr: Ints, kv_indptr: Ints, *, causal: bool) -> RaggedFn:
        from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

        layer, buffer = self._layer, self._plan_buffers[index]
        if index not in self._wrappers:
            new = BatchPrefillWithRaggedKVCacheWrapper(self._no_workspace, backend=self._backend)
            new.reset_workspace_buffer(self._no_workspace, buffer)
            self._wrappers[index] = new
        wrapper = self._wrappers[index]
        # FlashInfer 0.7.0 would overwrite its pinned buffer before the last plan's copy has run.
        # The read that is queued below keeps torch from reusing this one too early.
        scratch = pinned_buffer(len(buffer), layer.device)
        wrapper._pin_memory_int_workspace_buffer = scratch
        wrapper.plan(
            *to_pinned([qo_indptr, kv_indptr], layer.device),
            num_qo_heads=layer.num_heads,
            num_kv_heads=layer.num_heads,
            head_dim_qk=QK_DIM,
            head_dim_vo=V_DIM,
            causal=causal,
            sm_scale=layer.scale,
            q_data_type=layer.dtype,
            disable_split_kv=True,
        )
        scratch[:1].to(layer.device, non_blocking=True)
        return partial(wrapper.run, return_lse=True)


class CutlassPrefill:
    """A `RaggedPrefill` on FlashInfer's CUTLASS kernel for sm_100.

    It plans on the GPU. FlashInfer's wrapper is left out, because that of 0.7.0 would wait for it.
    """

    def __init__(self, layer: RaggedLayer) -> None:
        self._layer = layer

    def plan(self, index: int, qo_indptr: Ints, kv_indptr: Ints, *, causal: bool) -> RaggedFn:
        from flashinfer import prefill

        layer, dtypes = self._layer, [self._layer.dtype] * 3
        # The variant has no positional encoding, no sliding window and no soft cap.
        variant = *dtypes, torch.int32, QK_DIM, V_DIM, 0, False, False, layer.device
        queries, keys = upload([qo_indptr, kv_indptr], layer.device)
        module = prefill.get_fmha_module(*variant)
        return partial(
            prefill.fmha_varlen,
            qo_segment_offsets=queries,
            kv_segment_offsets=keys,
            plan_info=prefill.fmha_varlen_plan(module, queries, keys, layer.num_heads, causal),
            max_qo_len=int(np.diff(qo_indptr).max()),
            causal=causal,
            sm_scale=layer.scale,
            return_lse=True,
        )


def merge_into(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Merges attention over further keys into the first rows of `out` and `lse`."""
    from flashinfer import merge_state_in_place

    # The kernel has 16 threads for each head in one block, which would be too many for 128 heads.
    heads, count = math.gcd(out.shape[1], 16), len(other_out)
    states = (out[:count], lse[:count], other_out, other_lse)
    merge_state_in_place(*(each.view(-1, heads, *each.shape[2:]) for each in states))
