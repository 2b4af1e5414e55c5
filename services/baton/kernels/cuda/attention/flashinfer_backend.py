"""Paged attention and dense MLA with FlashInfer, and the checks that decide if it can be used.

All attention except MLA (prefill, decode and both cascade levels) uses the FA2 batch-prefill
kernel. FlashInfer's own decode wrapper runs the same kernel when it uses tensor cores. That kernel
takes any GQA ratio, and leaves only one module to JIT-compile.

Attention sinks are added afterwards, from the log-sum-exp that this kernel returns. FlashInfer's
own wrapper for sinks would need another module, which it compiles from a custom variant.

A graph's plan always has as many spans as tokens, because `AttentionMetadata.padded` adds empty
ones. FlashInfer chooses its tiles and its grid from these two numbers alone, so one graph serves
spans of any lengths, provided that it was captured with the causal mask.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention import triton_mla
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.attention.triton_backend import (
    TritonAttentionBackend,
    merge_attention_states,
)
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.launch import cdiv, num_sms
from baton.kernels.interface import BatchLimits
from baton.kernels.params import AttentionParams, LatentAttentionParams
from baton.kernels.reference.kv_quantization import FP8_DTYPES
from baton.kernels.streams import pinned_buffer, to_pinned, upload

HEAD_SIZES = (64, 128, 256)
_PLAN_BYTES = 8 * 2**20  # the default size of FlashInfer's int workspace, which holds a plan
_DECODE_PLAN_BYTES = 2**18  # a decode plan takes under 100 bytes for each token and SM
KV_LORA_RANK, ROPE_HEAD_DIM = 512, 64  # the only latent that FlashInfer's MLA kernel takes
# The most query tiles that FlashInfer's MLA planner has room for. It does not check for overflow.
_MAX_MLA_TILES = 16_384
_MLA_TILE_QUERIES = 64  # or twice as many, if there are more heads than this


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why FlashInfer cannot be used here with any model, or None if it can."""
    if dtype == torch.float32:
        return "FlashInfer has no float32 kernels"
    try:
        import_module("flashinfer")
    except Exception as error:  # the import also fails on mismatched versions of its packages
        return f"FlashInfer cannot be imported ({error}); it comes with the extra `cuda`"
    return _why_no_build(device)


def version() -> str:
    """Returns the version of the installed FlashInfer."""
    return str(import_module("flashinfer").__version__)


def why_no_kernel(layer: AttentionParams, codec: KVCodec | None) -> str | None:
    """Returns why FlashInfer has no kernel for this layer, or None if it has one."""
    if layer.head_dim not in HEAD_SIZES:
        return f"FlashInfer has no kernel for a head size of {layer.head_dim}"
    if codec and not codec.mantissa_bits:
        return f"FlashInfer cannot read a KV cache in {codec.name}"
    if codec and layer.sliding_window:
        # FlashInfer reads the rows before the window in its first page, and weights them by 0. A
        # transfer does not send those rows, so they may hold a NaN, which would survive that.
        return f"FlashInfer cannot safely read a sliding window in {codec.name}"
    return None


def why_build_fails(
    layer: AttentionParams,
    cache: Tensor,
    codec: KVCodec | None = None,
    dtype: torch.dtype | None = None,
) -> str | None:
    """Builds this layer's kernel, compares it with Triton's, and describes any failure."""
    return why_self_test_fails(lambda: _self_test(layer, cache, codec, dtype or cache.dtype))


def why_self_test_fails(self_test: Callable[[], float]) -> str | None:
    """Runs `self_test`, which returns its difference from Triton, and describes any failure."""
    # FlashInfer builds with ninja, which is installed in this virtual environment. That environment
    # need not be activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    try:
        difference = self_test()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a failed build or an unsupported shape can raise anything
        summary = " ".join(str(error).split())[:400]
        return f"FlashInfer failed with {type(error).__name__}: {summary}"
    return None if difference < 0.05 else f"FlashInfer differs from Triton by {difference:.2g}"


class FlashInferBackend:
    """An `AttentionBackend` on FlashInfer. It takes `TritonAttentionBackend`'s arguments."""

    def __init__(
        self,
        layer: AttentionParams,
        cache: Tensor,
        max_graph_size: int,
        max_pages: int,
        codec: KVCodec | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.can_cascade = layer.sliding_window is None
        self._layer = layer
        self._device, self._dtype = cache.device, dtype or cache.dtype
        self._kv_dtype = FP8_DTYPES[codec.mantissa_bits] if codec else cache.dtype
        size = _workspace_bytes(layer, max_graph_size, num_sms(cache.device))
        self._workspace = cache.new_zeros(size, dtype=torch.uint8)
        self._graph_pages = cache.new_zeros(max_graph_size * max_pages, dtype=torch.int32)
        self._graph_prefix = cache.new_zeros(max_pages, dtype=torch.int32)
        self._wrappers: dict[tuple[bool, int | None], Any] = {}

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        # Without a cascade, this is the whole attention. With one, it covers each span's suffix.
        levels = [self._plan(metadata, is_prefix=False, for_graph=for_graph)]
        if prefix is not None:
            levels.insert(0, self._plan(prefix, is_prefix=True, for_graph=for_graph))

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            cache = cache.view(self._kv_dtype)
            out = torch.empty_like(q) if out is None else out
            if prefix is None and sinks is None:
                levels[0].run(q, cache, out=out)
                return out
            partials = q.new_empty(len(levels), *q.shape)
            lse = q.new_empty(partials.shape[:-1], dtype=torch.float32)
            for level, wrapper in enumerate(levels):
                wrapper.run(q, cache, out=partials[level], lse=lse[level], return_lse=True)
            return merge_attention_states(partials, lse, out, sinks)

        return attend

    def _plan(self, metadata: AttentionMetadata, *, is_prefix: bool, for_graph: bool) -> Any:
        """Plans one level of attention, and returns the FlashInfer wrapper that holds the plan."""
        # Each graph needs a wrapper of its own, while eager steps share one.
        key = is_prefix, metadata.num_tokens if for_graph else None
        if key not in self._wrappers:
            self._wrappers[key] = self._create_wrapper(len(metadata.seq_lens), is_prefix, for_graph)
        wrapper, layer = self._wrappers[key], self._layer

        # FlashInfer reads these on the host, and would synchronize if they were on the device.
        page_starts, pages = metadata.page_lists()
        last_page_lens = (metadata.seq_lens - 1) % metadata.page_size + 1
        arrays = metadata.query_start_loc, page_starts, last_page_lens, metadata.seq_lens
        qo_indptr, kv_indptr, last_page_len, seq_lens = to_pinned(arrays, self._device)

        # FlashInfer's `plan` fills a pinned buffer and queues a copy from it, without torch's
        # knowledge. The previous step's copy may not have run yet, so each plan gets a new buffer.
        # Queuing a read from it afterwards keeps torch from reusing it until the stream has passed
        # this point. FlashInfer 0.7.0 needs this. Remove it once 0.7.8 is required.
        scratch = pinned_buffer(_DECODE_PLAN_BYTES if for_graph else _PLAN_BYTES, self._device)
        wrapper._pin_memory_int_workspace_buffer = scratch
        wrapper.plan(
            qo_indptr=qo_indptr,
            paged_kv_indptr=kv_indptr,
            paged_kv_indices=upload([pages], self._device)[0],  # a host tensor would block
            paged_kv_last_page_len=last_page_len,
            num_qo_heads=layer.num_heads,
            num_kv_heads=layer.num_kv_heads,
            head_dim_qk=layer.head_dim,
            page_size=metadata.page_size,
            causal=not is_prefix and (for_graph or not metadata.is_decode),
            sm_scale=layer.scale,
            window_left=-1 if layer.sliding_window is None else layer.sliding_window - 1,
            q_data_type=self._dtype,
            kv_data_type=self._kv_dtype,
            seq_lens=seq_lens,
            max_token_per_sequence=int(np.diff(metadata.query_start_loc).max()),
        )
        scratch[:1].to(self._device, non_blocking=True)
        return wrapper

    def _create_wrapper(self, num_spans: int, is_prefix: bool, for_graph: bool) -> Any:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        buffers = {}
        if for_graph:
            buffers = {
                "qo_indptr_buf": self._graph_pages.new_zeros(num_spans + 1),
                "paged_kv_indptr_buf": self._graph_pages.new_zeros(num_spans + 1),
                "paged_kv_indices_buf": self._graph_prefix if is_prefix else self._graph_pages,
                "paged_kv_last_page_len_buf": self._graph_pages.new_zeros(num_spans),
            }
        wrapper = BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, kv_layout="HND", use_cuda_graph=for_graph, backend="fa2", **buffers
        )
        plans = self._workspace.new_empty(_DECODE_PLAN_BYTES if for_graph else _PLAN_BYTES)
        wrapper.reset_workspace_buffer(self._workspace, plans)
        if not hasattr(wrapper, "_pin_memory_int_workspace_buffer"):
            raise NotImplementedError("this version has no _pin_memory_int_workspace_buffer")
        return wrapper


def _workspace_bytes(layer: AttentionParams, max_graph_size: int, sm_count: int) -> int:
    """Returns the most memory that FlashInfer's planner asks for, to hold split-KV results.

    The planner splits contexts until each SM has two programs, with tiles of up to 128 queries. For
    a graph, it also reserves a tile for each token.
    """
    gqa_ratio = layer.num_heads // layer.num_kv_heads
    eager_queries = cdiv(2 * sm_count, layer.num_kv_heads) * 128
    graph_queries = max_graph_size * (gqa_ratio + (16 if gqa_ratio <= 16 else 128)) + 128
    return layer.num_heads * max(eager_queries, graph_queries) * (layer.head_dim + 1) * 4 + 2**20


def _why_no_build(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "FlashInfer needs a GPU"
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if shutil.which("nvcc") or Path(home, "bin/nvcc").exists() or find_spec("flashinfer_jit_cache"):
        return None
    return "FlashInfer finds neither nvcc (set CUDA_HOME) nor the package flashinfer-jit-cache"


def _seeded_noise(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Returns a function from a shape to random values, which are the same in every run."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _self_test(
    layer: AttentionParams, like: Tensor, codec: KVCodec | None, dtype: torch.dtype
) -> float:
    """Returns the largest difference between FlashInfer and Triton, on values of about 1.

    It covers prefill, decode and drafts, with and without a cascade. `like` has the cache's shape.
    """
    noise, page_size = _seeded_noise(like.device, dtype), like.shape[3]
    window = layer.sliding_window and min(layer.sliding_window, 20)  # short enough to hide keys
    layer = replace(layer, sliding_window=window)
    seq_lens = np.array([page_size + 40, page_size + 3], np.int32)
    num_pages = cdiv(page_size + 40, page_size)
    table = np.arange(2 * num_pages, dtype=np.int32).reshape(2, num_pages)
    table[:, 0] = 0
    cache = noise(2 * num_pages, *like.shape[1:])
    if codec:
        cache = cache.to(FP8_DTYPES[codec.mantissa_bits]).view(torch.uint8)
    sizes = cache, 8, num_pages, codec, dtype
    triton, flash = TritonAttentionBackend(layer, *sizes), FlashInferBackend(layer, *sizes)
    # Sinks of this size take about as much of the softmax as all the keys.
    sinks = None if layer.sinks is None else noise(layer.num_heads).float() + 4
    differences = []
    for starts, for_graph in ([0, 37, 38], False), ([0, 1, 2], True), ([0, 5, 8], True):
        whole = AttentionMetadata(np.array(starts, np.int32), seq_lens, table, page_size)
        q = noise(whole.num_tokens, layer.num_heads, layer.head_dim)
        expected = triton.plan(whole, None, for_graph=False)(q, cache, sinks)
        cascade = whole.suffix(1), whole.prefix(1, whole.num_tokens)
        for suffix, prefix in [(whole, None), cascade] if flash.can_cascade else [(whole, None)]:
            padded = suffix.padded(whole.num_tokens) if for_graph else suffix
            found = flash.plan(padded, prefix, for_graph=for_graph)(q, cache, sinks)
            differences.append((found.float() - expected.float()).abs().max())
    return float(torch.stack(differences).max())


def why_mla_unsupported(
    layer: LatentAttentionParams, cache: Tensor, limits: BatchLimits
) -> str | None:
    """Returns why FlashInfer cannot run this MLA layer, or None if it can.

    The last check builds the kernel, and compares it with Triton's on the layer's shape.
    """
    shape = layer.value_dim, cache.shape[-1] - layer.value_dim
    if shape != (KV_LORA_RANK, ROPE_HEAD_DIM):
        return f"FlashInfer has no MLA kernel for a latent of {shape[0]} + {shape[1]}"
    tokens, heads = limits.max_num_tokens, layer.num_heads
    if _MLA_TILE_QUERIES % heads and heads % (2 * _MLA_TILE_QUERIES):
        # Where a tile ends within a token's heads, the kernel can miss the token's last key.
        return f"FlashInfer's causal MLA kernel is not exact for {heads} heads"
    if (
        cdiv(tokens * heads, 128) + 2 * limits.max_num_spans + num_sms(cache.device)
        > _MAX_MLA_TILES
    ):
        return (
            f"FlashInfer cannot plan MLA for {tokens} tokens with {heads} heads; "
            "lower --chunked-prefill-size"
        )
    return why_self_test_fails(lambda: _mla_self_test(layer, cache))


class FlashInferMLABackend:
    """An `AttentionBackend` for dense MLA layers, on FlashInfer's MLA kernel."""

    can_cascade = False

    def __init__(
        self, layer: LatentAttentionParams, cache: Tensor, max_graph_size: int, max_pages: int
    ) -> None:
        """Prepares for graphs of up to `max_graph_size` spans with `max_pages` pages each."""
        self._layer = layer
        self._device, self._dtype = cache.device, cache.dtype
        # The workspace holds split-KV results: two tiles of 64 queries for each SM.
        size = 2 * num_sms(cache.device) * 64 * (2 * KV_LORA_RANK + 4) + 2**20
        self._workspace = cache.new_zeros(size, dtype=torch.uint8)
        sizes = [max_graph_size * max_pages, *[max_graph_size + 1] * 3]
        self._graph_buffers = torch.split(cache.new_zeros(sum(sizes), dtype=torch.int32), sizes)
        self._wrappers: dict[int | None, Any] = {}

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        from flashinfer.mla import MLAPlanMetadata

        assert prefix is None
        key = metadata.num_tokens if for_graph else None  # each graph needs its own wrapper
        if key not in self._wrappers:
            self._wrappers[key] = self._create_wrapper(metadata.num_tokens, for_graph)
        wrapper, layer = self._wrappers[key], self._layer
        page_starts, pages = metadata.page_lists()
        arrays = metadata.query_start_loc, page_starts, metadata.seq_lens
        qo_indptr, kv_indptr, kv_lens = to_pinned(arrays, self._device)
        (kv_indices,) = upload([pages], self._device)
        wrapper.plan(
            metadata=MLAPlanMetadata.csr(qo_indptr, kv_indptr, kv_indices, kv_lens),
            num_heads=layer.num_heads,
            head_dim_ckv=KV_LORA_RANK,
            head_dim_kpe=ROPE_HEAD_DIM,
            page_size=metadata.page_size,
            causal=for_graph or not metadata.is_decode,
            sm_scale=layer.scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
        )
        # Each plan pins a new buffer and queues a copy from it, without torch's knowledge. Queuing
        # a read from it keeps torch from reusing it until the stream has passed this point.
        wrapper._pin_memory_int_workspace_buffer[:1].to(self._device, non_blocking=True)

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            assert sinks is None
            out = q.new_empty(len(q), layer.num_heads, KV_LORA_RANK) if out is None else out
            wrapper.run(query=q, kv_cache=cache[:, 0, 0], out=out)
            return out

        return attend

    def _create_wrapper(self, num_spans: int, for_graph: bool) -> Any:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        pages, qo_indptr, kv_indptr, kv_lens = self._graph_buffers
        buffers = {
            "qo_indptr": qo_indptr[: num_spans + 1],
            "kv_indptr": kv_indptr[: num_spans + 1],
            "kv_indices": pages,
            "kv_len_arr": kv_lens[:num_spans],
        }
        backend = "auto" if self._device.type == "cuda" else "fa2"  # "auto" is FA3 on Hopper
        return BatchMLAPagedAttentionWrapper(
            self._workspace,
            use_cuda_graph=for_graph,
            backend=backend,
            **(buffers if for_graph else {}),
        )


def _mla_self_test(layer: LatentAttentionParams, like: Tensor) -> float:
    """Returns the largest difference between FlashInfer and Triton, on values of about 1."""
    noise, page_size = _seeded_noise(like.device, like.dtype), like.shape[3]

    length, num_pages = 43, cdiv(43, page_size)
    table = np.arange(num_pages, dtype=np.int32)[::-1].copy()
    cache = noise(num_pages, *like.shape[1:])
    flash = FlashInferMLABackend(layer, like, 3, num_pages)
    differences = []
    for count, for_graph in (3, False), (1, True), (3, True):
        starts, positions = np.array([0, count], np.int32), np.arange(length - count, length)
        arrays = positions.astype(np.int32), np.zeros(count, np.int32), starts, table
        *tensors, pages = upload(arrays, like.device)
        tokens = TokenMetadata(tensors[0], tensors[1], tensors[2], count, length)
        q = noise(count, layer.num_heads, KV_LORA_RANK + ROPE_HEAD_DIM) * (layer.scale**-1 / 24)
        keys = [triton_mla.PagedLatentSource(PagedLayer(cache, tokens.span_indices, pages))]
        workspace = q.new_empty(16, dtype=torch.float32)
        expected = triton_mla.latent_attention(q, tokens, layer, keys, workspace)
        metadata = AttentionMetadata(starts, np.array([length], np.int32), table[None], page_size)
        metadata = metadata.padded(count) if for_graph else metadata
        found = flash.plan(metadata, None, for_graph=for_graph)(q, cache, None)
        differences.append((found.flatten(1).float() - expected.float()).abs().max())
    return float(torch.stack(differences).max())
