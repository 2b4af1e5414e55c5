"""KV cache groups, and the specs that say which positions each kind of attention must keep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

from baton.cache.head_sharding import rank_heads
from baton.cache.indexer_format import IndexerCodec
from baton.cache.quantization import KVCodec

FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DTYPE_BYTES = FLOAT_BYTES | {"uint8": 1}


class CacheSpec(Protocol):
    """The rule for which positions of a sequence a kind of attention keeps in its cache.

    This is all that the scheduler, the radix tree and KV transfer know about a kind of attention.
    Unlike vLLM's `KVCacheSpec`, it is only a retention rule. The shape is in `KVCacheGroup`, and a
    model declares its groups as `KVGroupSpec`s.
    """

    @property
    def lookback(self) -> int | None:
        """The greatest length of `needed(n)`, or None if every earlier position is needed."""

    @property
    def is_recurrent(self) -> bool:
        """Whether it is a recurrent state, of which a span writes only the last position.

        The span may overwrite the state that it read.
        """

    def needed(self, n: int) -> range:
        """Returns the positions whose state is required to resume a sequence at position `n`.

        The range ends at `n`, and its start never decreases as `n` grows.
        """


@dataclass(frozen=True)
class FullAttentionSpec:
    """Full attention, which needs every earlier position."""

    lookback: ClassVar[None] = None
    is_recurrent: ClassVar[bool] = False

    def needed(self, n: int) -> range:
        return range(n)


@dataclass(frozen=True)
class SlidingWindowSpec:
    """Sliding-window attention, in which a token attends to `size` positions, including its own."""

    size: int
    is_recurrent: ClassVar[bool] = False

    @property
    def lookback(self) -> int:
        return self.size - 1

    def needed(self, n: int) -> range:
        return range(max(0, n - self.lookback), n)


@dataclass(frozen=True)
class OpenBlockSpec:
    """The pending inputs of a KV compressor, as in DeepSeek-V4.

    The compressor turns each block of `size` positions into one row. It needs the inputs of the
    unfinished block, and of the `overlap` blocks before that one.
    """

    size: int
    overlap: int = 0
    is_recurrent: ClassVar[bool] = False

    @property
    def lookback(self) -> int:
        return (self.overlap + 1) * self.size - 1

    def needed(self, n: int) -> range:
        return range(max(0, n // self.size - self.overlap) * self.size, n)


@dataclass(frozen=True)
class RecurrentSpec:
    """A recurrent state, as in Mamba or linear attention, which summarizes all earlier positions.

    The row of a position is the state after that position.
    """

    lookback: ClassVar[int] = 1
    is_recurrent: ClassVar[bool] = True

    def needed(self, n: int) -> range:
        return range(max(0, n - 1), n)


@dataclass(frozen=True)
class KVCacheGroup:
    """Layers whose cached state has the same shape and spec, and which share one page pool.

    A *row* is the state that these layers keep for one token, or for `tokens_per_row` tokens if the
    model compresses its KV. Row i exists once the sequence has `(i + 1) * tokens_per_row` tokens.
    Its shape is `[num_heads, num_layers, len(parts), width]`. Tensor parallelism shards the heads,
    so a group with one head is replicated on every rank.
    """

    name: str
    spec: CacheSpec
    num_layers: int
    num_heads: int
    width: int  # elements of `dtype` in one part of one head
    dtype: str
    page_size: int  # in tokens
    parts: tuple[str, ...] = ("k", "v")
    tokens_per_row: int = 1
    # If rows are quantized, the `str` of their `KVCodec` or `IndexerCodec`. `width` is then bytes.
    codec_id: str = ""
    # Identifies the draft model whose KV this is, and is empty for the target model's own groups.
    # A drafter's groups come last and keep every position. No answer depends on their contents.
    drafter_id: str = ""

    def __post_init__(self) -> None:
        assert self.page_size % self.tokens_per_row == 0
        assert self.tokens_per_row == 1 or self.is_full_attn
        assert self.page_size == 1 or not self.spec.is_recurrent

    @property
    def is_full_attn(self) -> bool:
        """Whether a sequence needs all its rows until it ends, as under full attention.

        Such groups are *full-attention* groups. Sliding windows and recurrent states are *bounded*.
        """
        return self.spec.lookback is None

    @property
    def kv_codec(self) -> KVCodec | None:
        return KVCodec.parse(self.codec_id) if self.codec_id and not self.indexer_codec else None

    @property
    def indexer_codec(self) -> IndexerCodec | None:
        return IndexerCodec.parse(self.codec_id)

    @property
    def num_features(self) -> int:
        """The number of values in one part of one head, before any quantization."""
        return codec.num_features if (codec := self.kv_codec or self.indexer_codec) else self.width

    @property
    def page_rows(self) -> int:
        return self.page_size // self.tokens_per_row

    @property
    def row_bytes(self) -> int:
        head_bytes = len(self.parts) * self.width * DTYPE_BYTES[self.dtype]
        return self.num_heads * self.num_layers * head_bytes

    @property
    def page_bytes(self) -> int:
        return self.page_rows * self.row_bytes

    @property
    def token_bytes(self) -> int:
        return -(-self.row_bytes // self.tokens_per_row)

    def quantized(self, codec: KVCodec | IndexerCodec) -> "KVCacheGroup":
        """Returns this group with its rows stored in the format of `codec`."""
        assert codec.num_features == self.num_features
        return replace(self, dtype="uint8", width=codec.width, codec_id=str(codec))

    def per_rank(self, tp_size: int) -> "KVCacheGroup":
        """Returns this group with only as many heads as one tensor-parallel rank holds."""
        return replace(self, num_heads=len(rank_heads(self.num_heads, tp_size, 0)))

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def rows_of(self, positions: range) -> range:
        """Returns the rows whose last token is in `positions`."""
        return range(positions.start // self.tokens_per_row, positions.stop // self.tokens_per_row)


def target_groups(groups: Sequence[KVCacheGroup]) -> list[KVCacheGroup]:
    """Returns the target model's own groups, which come before any of a drafter."""
    return [group for group in groups if not group.drafter_id]


def drafter_groups(groups: Sequence[KVCacheGroup]) -> list[KVCacheGroup]:
    return [group for group in groups if group.drafter_id]
