"""A node of the radix tree: an edge of tokens, with their pages and what is known of their use."""

from dataclasses import dataclass, field

import numpy as np

from baton.cache.checkpoint import Checkpoint
from baton.cache.pool import Ints
from baton_proto.prefix import Hashes, marks


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"  # None for the root, and once it has left the tree
    salt: str
    start: int
    tokens: Ints
    hashes: Hashes  # of the prefix that ends at each token
    pages: list[Ints]  # per group; none for a group that is not permanent
    last_used: int
    children: dict[tuple[str, int], "Node"] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None  # at its end
    checkpoint_used: int = 0  # when it was last saved or matched
    hits: int = 0  # requests that reached it
    resumes: int = 0  # of those, the ones that had no better checkpoint than its own
    priority: int | None = None  # the highest of theirs; None until one has reached it

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def key(self) -> tuple[str, int]:
        return self.salt, int(self.tokens[0])

    def marked_hashes(self, after: int = 0) -> list[int]:
        lengths = np.array(marks(max(after, self.start), self.end), np.intp)
        return self.hashes[lengths - self.start - 1].tolist()  # type: ignore[no-any-return]
