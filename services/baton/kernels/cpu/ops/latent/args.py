"""The arguments of the operations on latent rows.

When a batch has few rows, attention and the indexer divide each row's context into *splits*, as in
flash decoding, so that every thread has work. Each split leaves a partial result, and a second
operation merges them.
"""

from baton.kernels.cpu import abi
from baton.kernels.cpu.abi import F32Ptr, F32Rows, I32Ptr, I64Ptr, Struct, StructArray, StructPtr
from baton.kernels.cpu.ops.common import args as common

CHUNK = 192  # cached rows that are scored at a time: a multiple of 4 and of every tile height

FP4_BLOCK = 32  # the features of an indexer's FP4 key that share a scale
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # twice the magnitude of each E2M1 code
FP4_KEY_OFFSET = 96  # makes a key's integers unsigned
FP4_TABLES = 9  # the last of `IndexerCodecArgs.tables` rounds every code to zero


class IndexerCodecArgs(Struct):
    """A format of an indexer's keys and queries, as `baton.cache.indexer_format` defines it."""

    rotation_size: int  # the Hadamard transform mixes all features, so this is their number
    signs: F32Ptr  # [rotation_size]: all ones
    is_fp4: int
    mantissa_bits: int
    min_normal: float
    inverse_max_value: float
    min_block_max: float
    block_size: int
    code_bytes: int
    # [FP4_TABLES, 16]: table i has `FP4_KEY_OFFSET` plus each code's value times 16 / 2 ** i.
    tables: abi.BytePtr


class LatentCacheArgs(Struct):
    """One layer of a pool that has one head and one part, and the rows of it that a query sees."""

    block_table: StructPtr[common.BlockTableArgs]
    memory: int  # the address of this layer's rows in the first page
    page_bytes: int
    page_rows: int
    vector_bytes: int
    width: int  # in features
    is_float32: int  # if not, the rows have the model's dtype or are quantized
    codec: StructPtr[common.CodecArgs]  # null unless the rows are quantized KV
    indexer_codec: StructPtr[IndexerCodecArgs]  # null unless they are an indexer's quantized keys
    tokens_per_row: int
    max_visible: int  # a query sees at most this many rows: the latest, or those in `selection`
    selection: abi.I32Rows = abi.NO_ROWS  # an indexer's choice for each row of the batch
    # With HiSparse, a span that has a hot buffer reads its selected rows from that buffer.
    hot_buffers: I32Ptr = 0  # [spans]: negative for a span that has none
    hot_table: StructPtr[common.BlockTableArgs] = 0  # the hot row of each selected row, or -1
    hot_memory: int = 0


class LatentArgs(common.BatchOpArgs):
    """The fields that all operations on latent rows have."""

    unit = "latent"
    spans: StructPtr[common.SpansArgs]
    caches: StructArray[LatentCacheArgs]  # only attention has more than one


class LatentWriteWorkspace(Struct):
    """One thread's scratch memory for writing latent rows."""

    addresses: I64Ptr  # of the rows that are being compressed
    row: F32Ptr


class WriteLatentArgs(LatentArgs):
    """Writes each row of `x` to the cache, at its position."""

    x: F32Rows
    workspaces: StructArray[LatentWriteWorkspace]


class CompressArgs(LatentArgs):
    """Compresses each block of positions that ends in this batch. See `CompressorParams`."""

    target: StructPtr[LatentCacheArgs]
    overlap: int
    bias: F32Ptr
    norm: common.RmsNormArgs
    rope: StructPtr[common.RopeArgs]
    workspaces: StructArray[LatentWriteWorkspace]


class LatentReadWorkspace(Struct):
    """One thread's scratch memory for reading a context. Heads are the columns of each tile."""

    addresses: I64Ptr  # [2 * CHUNK]: of this chunk's rows, and of the next ones to prefetch
    queries: abi.OperandPtr  # [panels, depth / k_pack, panel_width, k_pack]
    keys: abi.OperandPtr  # [CHUNK, pitch]
    scores: F32Ptr  # [panels, CHUNK, panel_width]
    acc: F32Ptr  # [panels, pitch, panel_width]: the weighted sum of the values so far
    # Only attention uses the remaining fields.
    rotated_queries: F32Ptr  # [heads, width]: after the codec's Hadamard transform
    values: abi.OperandPtr  # [CHUNK / 2, pitch, 2]: the keys in pairs of rows, for bfloat16 dots
    probs: abi.OperandPtr  # [panels, CHUNK / k_pack, panel_width, k_pack]
    max_scores: F32Ptr  # [panels, panel_width]: the largest score so far
    denominators: F32Ptr  # likewise: the softmax denominator so far
    rescales: F32Ptr  # likewise: the factor by which this chunk's maximum shrinks `acc`


class LatentReadArgs(LatentArgs):
    """The fields that attention and the indexer have in common."""

    num_caches: int
    num_partials: int  # the splits of all rows together cannot exceed this
    max_splits: int  # of one row
    min_split_rows: int  # the fewest cached rows that are worth a split
    workspaces: StructArray[LatentReadWorkspace]
    num_heads: int
    depth: int  # the rows' width, rounded up to whole vectors of operands
    pitch: int  # the stride of rows in a workspace
    q: F32Rows


class TopKCandidates(Struct):
    """The indexer's partial result: the rows that may still be among the best, in order."""

    size: I64Ptr  # the number of candidates
    scores: I32Ptr  # as integers that sort in the same order as the float scores
    rows: I32Ptr


class IndexerWorkspace(Struct):
    """One thread's scratch memory for scoring a chunk of an indexer's keys."""

    head_weights: F32Ptr  # [panels, panel_width]
    sums: F32Ptr  # [CHUNK, lanes]: each key's score, of which every lane has some heads' part
    key_scales: F32Ptr  # [CHUNK]: the factor that each sum still lacks
    ranks: I32Ptr  # [CHUNK]: the scores, as integers that sort in the same order
    # Only FP4 that is multiplied as integers uses the remaining fields.
    query_words: I32Ptr  # [panels, width / 4, panel_width]: four int8 features in each
    dot_offsets: I32Ptr  # [panels, panel_width]: cancels `FP4_KEY_OFFSET` in each head's dots
    key_bytes: abi.BytePtr  # [tile_rows, 4 * FP4_BLOCK]


class QuantizeQueriesArgs(LatentArgs):
    """Rotates and rounds each head like the keys of `caches`, for the rows that need scores."""

    q: F32Rows
    num_heads: int
    top_k: int
    out: F32Rows
    workspaces: StructArray[LatentWriteWorkspace]


class IndexerArgs(LatentReadArgs):
    """Scores every cached row, and selects the best `top_k` for each row of the batch."""

    partials: StructArray[TopKCandidates]
    scans: StructArray[IndexerWorkspace]
    head_weights: F32Rows
    top_k: int
    out: abi.I32Rows


class MergeIndexerArgs(IndexerArgs):
    """Merges the candidates of each row that `IndexerArgs` divided into splits."""


class PartialAttention(Struct):
    """The result of attention over one split of a context."""

    out: F32Ptr  # [heads, value_dim]
    max_scores: F32Ptr  # [heads]
    denominators: F32Ptr  # [heads]


class LatentAttentionArgs(LatentReadArgs):
    """Attends over the visible rows of all `caches`, with one softmax."""

    partials: StructArray[PartialAttention]
    value_dim: int
    scale: float  # includes the factor log2(e), because the softmax uses base 2
    sinks: F32Ptr  # [heads], also multiplied by log2(e); may be null
    out: F32Rows


class MergeLatentAttentionArgs(LatentAttentionArgs):
    """Merges the partial results of each row that `LatentAttentionArgs` divided into splits."""
