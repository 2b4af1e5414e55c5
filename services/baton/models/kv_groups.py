"""`KVGroupSpec`, with which a model declares the KV cache groups that its layers need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.cache.indexer_format import PAGE_ROWS, IndexerCodec
from baton.cache.quantization import FEATURE_ALIGNMENT, KVCodec
from baton.cache.spec import CacheSpec, KVCacheGroup
from baton_common.errors import StartupError


@dataclass(frozen=True)
class KVGroupSpec:
    """A model's description of a `KVCacheGroup`, before a dtype and a page size are chosen."""

    name: str
    cache_spec: CacheSpec
    layers: Sequence[int]  # the indices of the model's layers that store rows in this group
    num_heads: int  # over all ranks
    width: int  # features in one part of one head
    parts: tuple[str, ...] = ("k", "v")
    tokens_per_row: int = 1
    is_kv: bool = False  # rows are keys, values or latents, which `--kv-cache-dtype` quantizes
    is_indexer: bool = False  # rows are an indexer's keys, which `--indexer-cache-dtype` quantizes
    value_dim: int = 0  # for MLA, the leading features of a row that also serve as its value
    top_k: int = 0  # if an indexer selects the rows to attend to, how many it selects

    @property
    def is_dense(self) -> bool:
        """Whether each token attends to the KV of every earlier token."""
        is_full_attn = self.cache_spec.lookback is None
        return self.is_kv and is_full_attn and self.tokens_per_row == 1 and not self.top_k

    def split_after(self, num_layers: int | None) -> list["KVGroupSpec"]:
        """Splits a dense group into its first `num_layers` layers and the rest.

        Any other group, or any group if `num_layers` is None, stays whole.
        """
        if num_layers is None or not self.is_dense:
            return [self]
        halves = self.layers[:num_layers], self.layers[num_layers:]
        return [replace(self, layers=layers) for layers in halves]

    def to_kv_group(
        self, dtype: str, page_size: int, kv_format: str = "", indexer_format: str = ""
    ) -> KVCacheGroup:
        """Returns the group for a worker's dtype, page size and formats of quantized rows."""
        if self.cache_spec.is_recurrent:
            # A recurrent state is rewritten for every token, so rounding errors would accumulate.
            dtype, page_size = "float32", 1
        elif self.tokens_per_row > 1:
            # A page of compressed rows covers few tokens, so that a short request wastes little.
            page_size = self.tokens_per_row * max(1, 4 * page_size // self.tokens_per_row)
        shape = len(self.layers), self.num_heads, self.width
        group = KVCacheGroup(
            self.name, self.cache_spec, *shape, dtype, page_size, self.parts, self.tokens_per_row
        )
        if indexer_format and self.is_indexer:
            group = replace(group, page_size=PAGE_ROWS * self.tokens_per_row)
            return group.quantized(IndexerCodec(indexer_format, self.width))
        if not (kv_format and self.is_kv):
            return group
        if self.width % FEATURE_ALIGNMENT or self.value_dim % FEATURE_ALIGNMENT:
            sizes = " + ".join(str(n) for n in (self.value_dim, self.width - self.value_dim) if n)
            raise StartupError(
                f"--kv-cache-dtype {kv_format} needs heads of a multiple of {FEATURE_ALIGNMENT} "
                f"features, but the heads of this model's {self.name} attention have {sizes}"
            )
        return group.quantized(KVCodec.for_head(kv_format, self.width, self.value_dim))
