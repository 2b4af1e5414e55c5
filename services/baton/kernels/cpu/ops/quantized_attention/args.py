"""The arguments of attention over a quantized KV pool. They extend the unquantized ones."""

from baton.kernels.cpu.abi import BytePtr, F32Ptr, StructArray, StructPtr
from baton.kernels.cpu.ops.attention import args as unquantized
from baton.kernels.cpu.ops.common.args import CodecArgs

_UNIT = "quantized_attention"


class QuantizedPoolArgs(unquantized.KVPoolShape):
    """A pool of quantized keys and values. `layout.py` describes its memory."""

    memory: BytePtr
    num_slabs: int  # for each layer and head
    codec: StructPtr[CodecArgs]


class QuantizedWorkspace(unquantized.SoftmaxWorkspace):
    """One thread's scratch memory for quantized attention, which multiplies in float32."""

    queries: F32Ptr
    probs: F32Ptr
    scratch: BytePtr
    scales: F32Ptr  # [2, scales in a row, CHUNK]: of the chunk's keys, and then of its values
    scaled_probs: F32Ptr  # [2, tile_rows, CHUNK]: `probs` times the scales of one panel of values


class QuantizedAttentionArgs(unquantized.AttentionArgs):
    """Attends over a quantized pool. It does not use cascades."""

    unit = _UNIT
    pool: StructPtr[QuantizedPoolArgs]
    workspaces: StructArray[QuantizedWorkspace]


class QuantizedWriteKVArgs(QuantizedAttentionArgs):
    """Does what `WriteKVArgs` does, and quantizes the keys and values that it writes."""


class QuantizedGatherScatterArgs(unquantized.GatherScatterArgs):
    """Copies rows as bytes between a quantized pool and a contiguous tensor."""

    unit = _UNIT
    pool: StructPtr[QuantizedPoolArgs]
    rows: BytePtr


class QuantizedCopyPageArgs(unquantized.CopyPageArgs):
    """Copies the first rows of one page of a quantized pool to another page."""

    unit = _UNIT
    pool: StructPtr[QuantizedPoolArgs]
