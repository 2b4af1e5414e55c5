"""The radix tree: which token prefixes have KV, in which pages, and which to give up first.

Edges end at any token. A node has every page that one of its positions lies in, and that page
also holds all earlier positions of the same page. A page across a split therefore belongs to both
nodes, and where two nodes of a path offer a page for the same place, the deeper one's is fuller.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import numpy as np

from baton.cache.pool import NO_PAGES, Ints, PagePool
from baton_proto.prefix import Hashes, marks, prefix_hashes

Array = TypeVar("Array", bound=np.ndarray[Any, Any])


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

    def match_length(self, tokens: Ints, salt: str) -> int:
        return self._walk(tokens, salt)[1]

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
        node = path[-1] if path else self._root
        if node.children or node is self._root:
            empty = [NO_PAGES for _ in self._pools]
            child = Node(node, salt, length, NO_PAGES, self._root.hashes, empty, now)
            node.children[salt, int(tokens[length])] = child
            node = child
            self._nominate(node)
        # A leaf grows in place, so that a long prompt does not become a chain of its chunks.
        node.tokens = tokens[node.start :].copy()
        node.hashes = np.concatenate([node.hashes, prefix_hashes(tokens, salt)[length:]])
        for index, pool in enumerate(self._pools):
            size = pool.group.page_size
            added = pages[index][length // size : pool.group.pages_for(len(tokens))]
            kept = length // size - node.start // size
            pool.cache(added)
            pool.uncache(node.pages[index][kept:])  # a page that the fuller one replaces
            node.pages[index] = np.concatenate([node.pages[index][:kept], added])
        self._events.append((True, node.marked_hashes(after=length)))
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
            keep = max(0, len(pages) - (wanted - pool.free))
            if len(leased := np.flatnonzero(pool.leases(pages[keep:]))):
                keep += int(leased[-1]) + 1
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
        n = at - node.start
        tokens, hashes = _part(node.tokens[:n]), _part(node.hashes[:n])
        upper = Node(node.parent, node.salt, node.start, tokens, hashes, [], node.last_used)
        node.parent.children[upper.key] = upper
        for index, pool in enumerate(self._pools):
            pages, first = node.pages[index], node.start // pool.group.page_size
            above, below = pool.group.pages_for(at) - first, at // pool.group.page_size - first
            upper.pages.append(_part(pages[:above]))
            node.pages[index] = _part(pages[below:])
            pool.cache(pages[below:above])  # the page across the split, if there is one
        node.parent, node.start = upper, at
        node.tokens, node.hashes = _part(node.tokens[n:]), _part(node.hashes[n:])
        upper.children[node.key] = node
        return upper

    def _cut(self, leaf: Node, end: int) -> None:
        """Drops a leaf's positions from `end` on, and the leaf itself if none is left."""
        assert leaf.parent
        self._events.append((False, leaf.marked_hashes(after=end)))
        n = end - leaf.start
        for index, pool in enumerate(self._pools):
            kept = pool.group.pages_for(end) - leaf.start // pool.group.page_size if n > 0 else 0
            pool.uncache(leaf.pages[index][kept:])
            leaf.pages[index] = _part(leaf.pages[index][:kept])
        if n > 0:
            leaf.tokens, leaf.hashes = _part(leaf.tokens[:n]), _part(leaf.hashes[:n])
            self._nominate(leaf)
        else:
            del leaf.parent.children[leaf.key]
            self._nominate(leaf.parent)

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


def _part(view: Array) -> Array:
    """Trimming copies nothing, until a view would keep twice its own size alive."""
    return view.copy() if view.base is not None and 2 * view.size < view.base.size else view
