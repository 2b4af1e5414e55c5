"""The arguments of paged attention, and of the operations that move rows of its KV pool."""

from baton.kernels.cpu import abi
from baton.kernels.cpu.abi import F32Ptr, F32Rows, I64Ptr, OpArgs, Struct, StructArray, StructPtr
from baton.kernels.cpu.ops.common.args import BlockTableArgs, RmsNormArgs
from baton.kernels.cpu.units import CORE

SLAB = 16  # consecutive slots that the pool stores together, whatever the page size
# The most positions of the context that are scored at a time. This is FlashAttention's KV block
# (`BLOCK_N` in the CUDA kernels), and not a chunk of a prefill or of a transfer.
CHUNK = 256
SEGMENT_ROWS = 32  # the most rows in a `QuerySegment`


class KVPoolShape(Struct):
    """The fields that the unquantized and the quantized KV pool have in common."""

    memory: abi.StoredPtr
    page_size: int
    num_layers: int
    num_kv_heads: int
    head_dim: int
    padded_dim: int  # `head_dim`, rounded up to whole panels


class KVPoolArgs(KVPoolShape):
    """A pool of keys and values in the model's dtype. `layout.py` describes its memory."""

    slab_stride: int  # the elements from one slab group (a slab per layer and head) to the next


class QuerySegment(Struct):
    """Consecutive rows (tokens) of one span, which go through the context together."""

    span: int
    first_row: int  # in the batch
    num_rows: int
    position: int  # of the first row, in its context


class SegmentGroup(Struct):
    """The consecutive segments that one task handles. Usually there is only one.

    Several segments form a *cascade*: each has one row, and they read their common prefix together.
    """

    first_segment: int
    num_segments: int
    prefix_len: int  # a multiple of `SLAB`; 0 for a single segment


class SoftmaxWorkspace(Struct):
    """One thread's state of the online softmax. A task has a query for each row and query head."""

    head_scratch: F32Ptr  # [padded_dim]: one head's query, key or value
    queries: abi.OperandPtr  # [queries, padded_dim]
    acc: F32Ptr  # [queries, padded_dim]: the weighted sum of the values so far
    # [queries]: the reference score that is subtracted before `exp`. It may lag behind the true
    # maximum, and is raised to it only when the sum would grow too large.
    max_scores: F32Ptr
    denominators: F32Ptr  # [queries]: the sum of `probs` so far
    scores: F32Ptr  # [query_rows, CHUNK]
    probs: abi.OperandPtr  # [query_rows, CHUNK]: exp(score - max_score), not yet normalized
    slabs: I64Ptr  # [CHUNK / SLAB + 3]: addresses of the chunk's slabs, read up to 4 at a time
    next_slabs: I64Ptr  # likewise for the next chunk, which is prefetched
    # [CHUNK / SLAB] copies of slabs that cannot be read in place. `write_kv` builds a key and a
    # value here, and the inner loops take the type of a slab's elements from this pointer.
    scratch: abi.StoredPtr


class PagedWorkspace(SoftmaxWorkspace):
    """One thread's scratch memory for attention over an unquantized KV pool.

    Its counterpart is `QuantizedWorkspace`, whose pool is paged too.
    """

    amx_values: abi.StoredPtr  # [CHUNK / PACK, padded_dim, PACK]: a copy of the chunk's values


class AttentionArgs(OpArgs):
    """Normalizes and rotates the queries in `qkv`, and attends over each span's context."""

    unit = CORE
    num_segments: I64Ptr
    segments: StructArray[QuerySegment]
    block_table: StructPtr[BlockTableArgs]
    pool: StructPtr[KVPoolArgs]
    workspaces: StructArray[PagedWorkspace]
    layer: int
    num_heads: int
    num_kv_heads: int
    scale: float
    window: int  # how many positions a query sees, including its own
    cos_sin_cache: F32Ptr  # [positions, rotary_dim]: cosines, then sines
    rotary_dim: int
    q_norm: RmsNormArgs
    k_norm: RmsNormArgs
    v_norm: RmsNormArgs
    sinks: F32Ptr  # [num_heads]; may be null
    qkv: F32Rows
    out: F32Rows
    num_segment_groups: I64Ptr
    segment_groups: StructArray[SegmentGroup]  # if null, each segment is a task of its own
    # [num_kv_heads, head_dim]: what keys and values are divided by, if the pool is quantized.
    key_scales: F32Ptr
    value_scales: F32Ptr


class WriteKVArgs(AttentionArgs):
    """Normalizes the keys and values in `qkv`, rotates the keys, and writes both to the pool."""


class GatherScatterArgs(OpArgs):
    """Copies consecutive positions of one context between the pool and a contiguous tensor."""

    unit = CORE
    pool: StructPtr[KVPoolArgs]
    pages: abi.I32Ptr
    start: int
    count: int
    rows: abi.StoredPtr  # [heads, layers, 2, count, width]
    is_scatter: int  # whether the copy goes into the pool


class CopyPageArgs(OpArgs):
    """Copies the first rows of one page to another page, in every layer."""

    unit = CORE
    pool: StructPtr[KVPoolArgs]
    source: int
    target: int
    num_rows: int
