"""State groups: what a model's layers remember, and how much of it is needed to go on."""

from dataclasses import dataclass, replace
from typing import Protocol

from baton.cache.heads import heads_of

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Retention(Protocol):
    """A kind of state. The scheduler, the tree and the mover know it by this alone."""

    def needed(self, n: int) -> range:
        """The positions whose rows are required to resume at position `n`."""


@dataclass(frozen=True)
class Full:
    """Full attention looks at everything before it."""

    def needed(self, n: int) -> range:
        return range(n)


@dataclass(frozen=True)
class StateGroup:
    """Layers that keep the same payload under the same rule, and so share one pool.

    A position's payload is `[heads, layers, parts, width]`. Heads are the shard axis.
    """

    name: str
    retention: Retention
    layers: int
    heads: int
    width: int
    dtype: str
    page_size: int
    parts: tuple[str, ...] = ("k", "v")

    @property
    def token_bytes(self) -> int:
        return self.heads * self.layers * len(self.parts) * self.width * DTYPE_BYTES[self.dtype]

    def on_one_of(self, ranks: int) -> "StateGroup":
        """What each of so many TP ranks holds."""
        return replace(self, heads=len(heads_of(self.heads, ranks, 0)))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
