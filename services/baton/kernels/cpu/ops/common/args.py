"""The structs and constants that several families of operations share."""

from baton.kernels.cpu.abi import (
    BytePtr,
    F32Ptr,
    I32Ptr,
    I64Ptr,
    OpArgs,
    Struct,
    StructArray,
    StructPtr,
)

ROWS_PER_TASK = 8  # in an operation that treats each row separately
# Structs hold an index into this.
ACTIVATIONS = ("silu", "sigmoid", "gelu", "gelu_tanh", "relu", "relu2")
INT_ELEMENTS = ("int8", "int4", "fp4")  # and into these two
SCALE_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu")
BLOCK_HEADER_BYTES = 8  # the float32 scale and sum that begin a block of activations


class BatchOpArgs(OpArgs):
    """The base of the operations whose number of rows changes with each batch."""

    num_rows: I64Ptr  # the address of a `BatchCount`


class RmsNormArgs(Struct):
    """An optional RMS norm that is fused into another operation."""

    weight: F32Ptr  # null for no norm
    eps: float


class GluParamsArgs(Struct):
    """A gated linear unit, as `GluParams` defines it."""

    activation: int
    limit: float
    alpha: float
    up_offset: float


class SpansArgs(Struct):
    """The spans of the current batch, as `ForwardBatch` describes them."""

    num_spans: I64Ptr
    query_start_loc: I32Ptr  # [spans + 1]
    seq_lens: I32Ptr  # [spans]: the length of each context, including the span's own rows


class BlockTableArgs(Struct):
    """One KV cache group's block table for the current batch."""

    pages: I32Ptr = 0  # [spans, stride]
    stride: int = 0
    num_skipped_rows: I32Ptr  # [spans]: the rows of the context that precede the first listed page
    # For recurrent states only. A chain is a run of spans that must be processed in order.
    num_chains: int = 0
    chain_starts: I32Ptr = 0  # [num_chains + 1]: the first span of each chain
    head_stride: int = 0  # within a span's row of the table, if each KV head has its own pages


class RopeArgs(Struct):
    """A rotary position embedding of `2 * num_pairs` features of each head."""

    table: F32Ptr  # [positions, 2 * num_pairs]: cosines, then sines
    num_pairs: int
    head_dim: int
    first_feature: int
    is_interleaved: int  # whether a pair is two neighbors, and not `num_pairs` apart
    sin_sign: float  # -1 for the inverse rotation


class CodecArgs(Struct):
    """A format of quantized KV rows, as `baton.cache.quantization` defines it."""

    num_features: int
    rotation_size: int  # the length of each run that a Hadamard transform mixes, or 0 for none
    mantissa_bits: int  # of an FP8 format; 0 in a 4-bit format
    max_value: float  # of an FP8 format
    block_size: int  # features that share a scale
    scale_bytes: int  # 0 for FP8, 1 for FP4, and 2 (a bfloat16) for TurboQuant
    code_bytes: int  # of one vector's codes, which its scales follow
    vector_bytes: int
    scale_offset: int  # FP4's scale is bits 20 and up of a float32, minus this
    num_candidates: int
    candidates: F32Ptr  # [num_candidates]: the adjustments of a block's scale that are tried
    levels: BytePtr  # [16] int8: the value of each 4-bit code
    signs: F32Ptr  # [rotation_size]: multiplied into the features before the transform


class Fp8Workspace(Struct):
    """One thread's scratch memory for matmuls with FP8 weights."""

    panel: BytePtr  # one panel with its codes converted to operands


class IntFormat(Struct):
    """The layout of a panel of int8, int4 or FP4 weights, and of the activations that it takes.

    A panel begins with a float32 scale for each column. Each group then has its columns' scales,
    their zeros if the format has them, and its codes. The codes are a run of steps, each of which
    has one 32-bit word of consecutive terms for each column.

    The depth is padded at both ends to whole blocks, which divide the groups. A TP rank whose
    columns begin and end with a block therefore quantizes its activations as a single rank would.
    """

    element: int
    scale_dtype: int
    has_zeros: int
    group_header_bytes: int  # of one group's scales and zeros
    group_blocks: int  # the blocks in a whole group
    skipped_blocks: int  # the blocks of the first group that belong to another rank
    padding: int  # the terms of the first block that belong to another rank
    num_blocks: int
    block_size: int  # 32 terms, or 16 if the groups require it
    block_bytes: int  # of one block of activations

    @property
    def row_bytes(self) -> int:
        """The size of one row of activations. Its extra line spreads rows over the cache's sets."""
        return (self.num_blocks * self.block_bytes // 64 + 1 | 1) * 64


class PanelFormat(Struct):
    """The size of a packed matrix's panels and, if it is quantized, how they are divided."""

    panel_bytes: int
    num_fp8_blocks: int  # 0 unless the matrix is FP8
    fp8_block_size: int
    fp8_offset: int  # the inputs of the first block that belong to another rank
    workspaces: StructArray[Fp8Workspace]  # null unless the matrix is FP8
    integers: StructPtr[IntFormat]  # null unless the matrix is int8, int4 or FP4
