"""The radix tree: which token prefixes have KV, in which pages, and which to give up first.

Edges end at any token. A node has every page that one of its positions lies in, and that page
also holds all earlier positions of the same page. A page across a split therefore belongs to both
nodes, and where two nodes of a path offer a page for the same place, the deeper one's is fuller.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from baton.cache.pool import NO_PAGES, Ints, PagePool
from baton_proto.prefix import Hashes, marks, prefix_hashes


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    salt: str
    start: int
    tokens: Ints
    hashes: Hashes  # of the prefix that ends at each token
    pages: list[Ints]  # per group
    last_used: int
    children: dict[tuple[str, int], "Node"] = field(default_factory=dict)
    is_candidate: bool = False  # has an entry in the eviction heap

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def key(self) -> tuple[str, int]:
        return self.salt, int(self.tokens[0])

    def marked_hashes(self, after: int = 0) -> list[int]:
        lengths = np.array(marks(max(after, self.start), self.end), np.intp)
        return self.hashes[lengths - self.start - 1].tolist()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Match:
    """The longest prefix in the tree. Its pages are safe only until the tree next changes."""

    length: int
    pages: Sequence[Ints]  # per group; the last one may be partly another sequence's


class RadixTree:
    def __init__(self, pools: Sequence[PagePool]) -> None:
        self._pools = pools
        self._root = Node(None, "", 0, NO_PAGES, np.empty(0, np.uint64), [], 0)
        self._ticks = count(1)
        self._candidates: list[tuple[int, int, Node]] = []  # a heap with every leaf in it
        self._events: list[tuple[bool, list[int]]] = []
        self.insertions = 0  # a match can only have grown if this has

    def match(self, tokens: Ints, salt: str) -> Match:
        path, length = self._walk(tokens, salt)
        tables = []
        for index, pool in enumerate(self._pools):
            table = np.empty(pool.group.pages_for(length), np.int32)
            for node in path:
                first = node.start // pool.group.page_size
                pages = node.pages[index][: len(table) - first]
                table[first : first + len(pages)] = pages
            tables.append(table)
        return Match(length, tables)

    def insert(self, tokens: Ints, salt: str, pages: Sequence[Ints]) -> None:
        """Adds what is new of a sequence whose KV is in `pages`, and counts as a use of it all."""
        path, length = self._walk(tokens, salt)
        if path and length < path[-1].end:
            path[-1] = self._split(path[-1], length)
        now = next(self._ticks)
        for node in path:
            node.last_used = now
        if length == len(tokens):
            return
        parent = path[-1] if path else self._root
        hashes = prefix_hashes(tokens, salt)[length:].copy()
        own = self._covering(pages, 0, length, len(tokens))
        leaf = Node(parent, salt, length, tokens[length:].copy(), hashes, own, now)
        parent.children[leaf.key] = leaf
        self._own(leaf, own, previously=[])
        self._nominate(leaf)
        self._events.append((True, leaf.marked_hashes()))
        self.insertions += 1

    def evict(self, group: int, wanted: int) -> None:
        """Trims the least recently used leaves until `wanted` of a group's pages are free."""
        pool = self._pools[group]
        assert wanted <= pool.available
        in_use: list[Node] = []
        while pool.free < wanted:
            leaf = self._oldest_leaf()
            if leaf is None:
                # What is left to free lies above leaves in use, whose requests have the same
                # KV in pages of their own. They insert it again when they end.
                self._cut(in_use.pop(), 0)
                continue
            pages = leaf.pages[group]
            keep, least = len(pages), max(0, len(pages) - (wanted - pool.free))
            while keep > least and not pool.leases(pages[keep - 1]):
                keep -= 1
            if keep == len(pages):
                in_use.append(leaf)
            else:
                size = pool.group.page_size
                self._cut(leaf, (leaf.start // size + keep) * size)
        for leaf in in_use:
            leaf.last_used = next(self._ticks)
            self._nominate(leaf)

    def clear(self) -> None:
        while leaf := self._oldest_leaf():
            self._cut(leaf, 0)

    def snapshot(self) -> list[int]:
        """The announced hashes of everything in the tree."""
        return [value for node in self.nodes() for value in node.marked_hashes()]

    def take_events(self) -> list[tuple[bool, list[int]]]:
        """The hashes stored (True) and evicted (False) since the last call, in order."""
        events, self._events = self._events, []
        return events

    def nodes(self) -> Iterator[Node]:
        stack = list(self._root.children.values())
        while stack:
            node = stack.pop()
            stack.extend(node.children.values())
            yield node

    def _walk(self, tokens: Ints, salt: str) -> tuple[list[Node], int]:
        path, node, length = [], self._root, 0
        while length == node.end and length < len(tokens):
            child = node.children.get((salt, int(tokens[length])))
            if child is None:
                break
            node = child
            path.append(node)
            rest = tokens[length : node.end]
            differs = rest != node.tokens[: len(rest)]
            first = int(differs.argmax())
            length += first if differs[first] else len(rest)
        return path, length

    def _split(self, node: Node, at: int) -> Node:
        """Returns the new upper part. `node` stays the lower, and keeps its place in the heap."""
        assert node.parent
        n, start, pages = at - node.start, node.start, node.pages
        tokens, hashes = node.tokens[:n].copy(), node.hashes[:n].copy()
        upper = Node(node.parent, node.salt, start, tokens, hashes, [], node.last_used)
        node.parent.children[upper.key] = upper
        self._own(upper, self._covering(pages, start, start, at), previously=[])
        self._own(node, self._covering(pages, start, at, node.end), previously=pages)
        node.parent, node.start = upper, at
        node.tokens, node.hashes = node.tokens[n:], node.hashes[n:]
        upper.children[node.key] = node
        return upper

    def _cut(self, leaf: Node, end: int) -> None:
        """Drops a leaf's positions from `end` on, and the leaf itself if none is left."""
        assert leaf.parent
        self._events.append((False, leaf.marked_hashes(after=end)))
        if end > leaf.start:
            self._own(leaf, self._covering(leaf.pages, leaf.start, leaf.start, end), leaf.pages)
            n = end - leaf.start
            leaf.tokens, leaf.hashes = leaf.tokens[:n].copy(), leaf.hashes[:n].copy()
            self._nominate(leaf)
        else:
            self._own(leaf, [], previously=leaf.pages)
            del leaf.parent.children[leaf.key]
            self._nominate(leaf.parent)

    def _covering(self, pages: Sequence[Ints], origin: int, start: int, end: int) -> list[Ints]:
        """The pages of positions `start` to `end`, from tables that begin at position `origin`."""
        covering = []
        for pool, table in zip(self._pools, pages, strict=True):
            size = pool.group.page_size
            skipped = origin // size
            covering.append(table[start // size - skipped : pool.group.pages_for(end) - skipped])
        return covering

    def _own(self, node: Node, pages: list[Ints], previously: list[Ints]) -> None:
        for pool, table in zip(self._pools, pages, strict=False):
            pool.cache(table.tolist())
        for pool, table in zip(self._pools, previously, strict=False):
            pool.uncache(table[::-1].tolist())
        node.pages = [table.copy() for table in pages]

    def _nominate(self, node: Node) -> None:
        if node.parent and not node.children and not node.is_candidate:
            node.is_candidate = True
            heapq.heappush(self._candidates, (node.last_used, next(self._ticks), node))

    def _oldest_leaf(self) -> Node | None:
        """Entries are not updated when a node is used or gets children, but corrected here."""
        while self._candidates:
            last_used, _, node = heapq.heappop(self._candidates)
            node.is_candidate = False
            if last_used == node.last_used and not node.children:
                return node
            self._nominate(node)
        return None
