"""The formats of an indexer's keys, as `--indexer-cache-dtype` selects them.

They are those of DeepSeek's inference code, which runs V3.2 with FP8 and V4 with FP4. A key gets a
Hadamard transform over its whole width. Each block of features is then divided by the smallest
power of two that brings it into the element's range, and rounded to nearest, with ties to even.
Queries are quantized in the same way. The reference backend defines the arithmetic.

A row has the key's codes, followed by `SCALE_BYTES`: one float32 for FP8, and an E8M0 exponent for
each block of FP4, padded with zeros. Two FP4 codes share a byte, the earlier one in the low half.
"""

from dataclasses import dataclass

# Part of the key of stored KV. Raise it whenever the meaning of the bytes changes.
_REVISION = 1
_PREFIX = "indexer_"

SCALE_BYTES = 4
FP4_BLOCK = 32
HEAD_DIMS = (32, 64, 128)
# DeepGEMM's and FlashInfer's kernels take pages of this many keys, on every GPU that they support.
PAGE_ROWS = 64


@dataclass(frozen=True)
class IndexerCodec:
    """A quantized format for an indexer's keys and queries."""

    name: str  # `fp8` for E4M3, or `fp4` for E2M1
    num_features: int

    @staticmethod
    def parse(text: str) -> "IndexerCodec | None":
        """Returns None if `text` is not the `str` of an `IndexerCodec`."""
        if not text.startswith(_PREFIX):
            return None
        name, _, num_features = text.removeprefix(_PREFIX).split("/")
        return IndexerCodec(name, int(num_features))

    def __str__(self) -> str:
        return f"{_PREFIX}{self.name}/v{_REVISION}/{self.num_features}"

    @property
    def is_fp4(self) -> bool:
        return self.name == "fp4"

    @property
    def mantissa_bits(self) -> int:
        return 1 if self.is_fp4 else 3

    @property
    def min_normal(self) -> float:
        """The smallest element that is not subnormal."""
        return 1.0 if self.is_fp4 else 2.0**-6

    @property
    def max_value(self) -> float:
        return 6.0 if self.is_fp4 else 448.0

    @property
    def min_block_max(self) -> float:
        """A block gets the scale of at least this magnitude, so that no scale is zero."""
        return 6 * 2.0**-126 if self.is_fp4 else 1e-4

    @property
    def block_size(self) -> int:
        """The number of features that share a scale."""
        return FP4_BLOCK if self.is_fp4 else self.num_features

    @property
    def code_bytes(self) -> int:
        return self.num_features // 2 if self.is_fp4 else self.num_features

    @property
    def width(self) -> int:
        """The size of a row in bytes."""
        return self.code_bytes + SCALE_BYTES
