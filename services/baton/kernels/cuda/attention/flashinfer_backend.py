"""Paged attention with FlashInfer's FA2 and FA3 batch-prefill kernels.

FA2 serves decode too. FlashInfer's own decode wrapper runs the same kernel when it uses tensor
cores. That kernel takes any GQA ratio, and leaves only one module to JIT-compile.

Attention sinks are added afterwards, from the log-sum-exp that the kernels return. FlashInfer's own
wrapper for sinks would need another module, which it compiles from a custom variant.

A graph's plan always has as many spans as tokens, because `AttentionMetadata.padded` adds empty
ones. FlashInfer chooses its tiles and its grid from these two numbers alone, so one graph serves
spans of any lengths, provided that it was captured with the causal mask.

FA2's planner stops splitting contexts once a batch fills the GPU, however uneven they are. For such
batches, this module sets the length of the splits. FlashInfer's `BatchAttention` would do that by
itself, but its `plan` waits for the GPU.
"""

import os
import shutil
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention import split_kv
from baton.kernels.cuda.attention.fa2_tiling import Fa2Tiling
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.launch import num_sms
from baton.kernels.interface import Ints
from baton.kernels.params import AttentionParams
from baton.kernels.reference.kv_quantization import FP8_DTYPES
from baton.kernels.streams import pinned_buffer, to_pinned, upload

HEAD_SIZES = (64, 128, 256)


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why FlashInfer cannot be used here with any model, or None if it can."""
    if dtype == torch.float32:
        return "FlashInfer has no float32 kernels"
    if reason := _why_no_build(device):
        return reason
    try:
        import_module("flashinfer")
    except Exception as error:  # the import also fails on mismatched versions of its packages
        return f"FlashInfer cannot be imported ({error}); it comes with the extra `cuda`"
    return None


def has_nvcc() -> bool:
    """Whether FlashInfer can build a kernel that flashinfer-jit-cache does not have."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return bool(shutil.which("nvcc")) or Path(home, "bin/nvcc").exists()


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


class _Spans(NamedTuple):
    """A batch in the form that FlashInfer plans from."""

    query_starts: Ints
    seq_lens: Ints
    page_starts: Ints
    pages: Ints

    @classmethod
    def of(cls, metadata: AttentionMetadata) -> "_Spans":
        return cls(metadata.query_start_loc, metadata.seq_lens, *metadata.page_lists())

    @classmethod
    def of_padding(cls, count: int) -> "_Spans":
        starts = np.arange(count + 1, dtype=np.int32)
        return cls(starts, np.ones(count, np.int32), starts, np.zeros(count, np.int32))

    def extended(self, count: int, last_pages: int, page_size: int) -> "_Spans":
        """Appends spans without queries, up to `count`. Only the last has a context."""
        pages = np.zeros(count - len(self.seq_lens), np.int32)
        pages[-1] = last_pages
        return _Spans(
            np.append(self.query_starts, np.full_like(pages, self.query_starts[-1])),
            np.append(self.seq_lens, pages * page_size),
            np.append(self.page_starts, self.page_starts[-1] + pages),
            np.append(self.pages, np.zeros(last_pages, np.int32)),
        )


class FlashInferBackend:
    """An `AttentionBackend` on FlashInfer. It takes `TritonAttentionBackend`'s arguments.

    FA3 never splits a context, and is only for eager steps.
    """

    def __init__(
        self,
        layer: AttentionParams,
        cache: Tensor,
        max_graph_size: int,
        max_pages: int,
        codec: KVCodec | None = None,
        dtype: torch.dtype | None = None,
        *,
        kernel: Literal["fa2", "fa3"] = "fa2",
    ) -> None:
        self.can_cascade = layer.sliding_window is None
        self._layer, self._kernel = layer, kernel
        self._device, self._dtype = cache.device, dtype or cache.dtype
        self._kv_dtype = FP8_DTYPES[codec.mantissa_bits] if codec else cache.dtype
        self._page_size = cache.shape[3]
        self._tiling = Fa2Tiling(layer, num_sms(cache.device))
        size = self._tiling.workspace_bytes(max_graph_size) if kernel == "fa2" else 2**20
        self._workspace = cache.new_zeros(size, dtype=torch.uint8)
        num_pages = (max_graph_size + 1) * max_pages + self._tiling.graph_spans(max_graph_size)
        self._graph_pages = cache.new_zeros(num_pages + 1, dtype=torch.int32)
        self._graph_prefix = cache.new_zeros(max_pages, dtype=torch.int32)
        self._wrappers: dict[tuple[bool, int | None], Any] = {}
        result = cache.new_empty(1, layer.num_heads, layer.head_dim, dtype=self._dtype)
        split_kv.compile_merge(result, layer.sinks, has_starts=False)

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
            return split_kv.merge_attention_states(partials, lse, out, sinks)

        return attend

    def _plan(self, metadata: AttentionMetadata, *, is_prefix: bool, for_graph: bool) -> Any:
        """Plans one level of attention, and returns the FlashInfer wrapper that holds the plan."""
        tiling, spans, size = self._tiling, _Spans.of(metadata), metadata.num_tokens
        split_pages = None
        has_spare_spans = for_graph and not is_prefix and tiling.graph_spans(size) > size
        if has_spare_spans:
            # A graph always merges splits, but a plan provides for that only if it has any. A
            # context that is longer than a split ensures it, and costs nothing without queries.
            split_pages = tiling.graph_split_pages(metadata)
            spans = spans.extended(tiling.graph_spans(size), split_pages + 1, self._page_size)
        elif self._kernel == "fa2" and not for_graph:
            split_pages = tiling.eager_split_pages(metadata, len(self._workspace))
        # Each graph needs a wrapper of its own, while eager steps share one.
        key, num_spans = (is_prefix, size if for_graph else None), len(spans.seq_lens)
        if key not in self._wrappers:
            self._wrappers[key] = self._create_wrapper(num_spans, is_prefix, for_graph)
            if has_spare_spans:  # the first plan sets the most tokens, and with them the grid
                self._plan_wrapper(self._wrappers[key], _Spans.of_padding(num_spans))
        is_causal = not is_prefix and (for_graph or not metadata.is_decode)
        self._plan_wrapper(self._wrappers[key], spans, is_causal, split_pages)
        return self._wrappers[key]

    def _plan_wrapper(
        self, wrapper: Any, spans: _Spans, is_causal: bool = True, split_pages: int | None = None
    ) -> None:
        # FlashInfer reads these on the host, and would synchronize if they were on the device.
        layer, last_page_lens = self._layer, (spans.seq_lens - 1) % self._page_size + 1
        arrays = spans.query_starts, spans.page_starts, last_page_lens, spans.seq_lens
        qo_indptr, kv_indptr, last_page_len, seq_lens = to_pinned(arrays, self._device)

        # FlashInfer's `plan` fills a pinned buffer and queues a copy from it, without torch's
        # knowledge. The previous step's copy may not have run yet, so each plan gets a new buffer.
        # Queuing a read from it afterwards keeps torch from reusing it until the stream has passed
        # this point. FlashInfer 0.7.0 needs this. Remove it once 0.7.8 is required.
        scratch = pinned_buffer(_plan_bytes(wrapper.is_cuda_graph_enabled), self._device)
        wrapper._pin_memory_int_workspace_buffer = scratch
        wrapper.plan(
            qo_indptr=qo_indptr,
            paged_kv_indptr=kv_indptr,
            paged_kv_indices=upload([spans.pages], self._device)[0],  # a host tensor would block
            paged_kv_last_page_len=last_page_len,
            num_qo_heads=layer.num_heads,
            num_kv_heads=layer.num_kv_heads,
            head_dim_qk=layer.head_dim,
            page_size=self._page_size,
            causal=is_causal,
            sm_scale=layer.scale,
            window_left=-1 if layer.sliding_window is None else layer.sliding_window - 1,
            q_data_type=self._dtype,
            kv_data_type=self._kv_dtype,
            seq_lens=seq_lens,
            max_token_per_sequence=int(np.diff(spans.query_starts).max()),
            fixed_split_size=split_pages,
        )
        scratch[:1].to(self._device, non_blocking=True)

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
            self._workspace, "HND", use_cuda_graph=for_graph, backend=self._kernel, **buffers
        )
        plans = self._workspace.new_empty(_plan_bytes(for_graph))
        wrapper.reset_workspace_buffer(self._workspace, plans)
        if not hasattr(wrapper, "_pin_memory_int_workspace_buffer"):
            raise NotImplementedError("this version has no _pin_memory_int_workspace_buffer")
        return wrapper


def _plan_bytes(for_graph: bool) -> int:
    """Returns the size of a wrapper's int workspace, which holds a plan.

    A graph's plan takes under 100 bytes for each token and SM. The other is FlashInfer's default.
    """
    return 2**18 if for_graph else 8 * 2**20


def _why_no_build(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "FlashInfer needs a GPU"
    # FlashInfer builds with ninja, which is installed in this virtual environment. That environment
    # need not be activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if has_nvcc() or find_spec("flashinfer_jit_cache"):
        return None
    return "FlashInfer finds neither nvcc (set CUDA_HOME) nor the package flashinfer-jit-cache"
