"""The prefix cache: a radix tree from token prefixes to the pages that hold their KV.

A node can end at any token, and not only at a page boundary. In the full-attention groups, a
node refers to every page that holds one of its positions. Such a page is valid from its first slot,
even where those tokens belong to an ancestor. A page that straddles two nodes therefore belongs to
both. If a parent and its child have different pages for the same page index, the child's is used,
as it has more tokens.

Bounded groups (sliding windows and recurrent states) have pages only in snapshots, which are
attached to the ends of nodes. A model with such a group can resume only where a snapshot allows,
so every leaf of its tree has a snapshot.

The target model's rows that the tree refers to are never rewritten. A drafter's rows may be missing
(see `DraftKVMap`), and its draft model may fill them in later.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from baton.cache.draft_kv import DraftKVMap
from baton.cache.eviction import EvictionOrder, EvictionPolicy, LRUPolicy
from baton.cache.pool import NO_PAGES, Ints, PagePool, PageRange
from baton.cache.sizing import SNAPSHOT_MARGIN
from baton.cache.tree_node import StateSnapshot, TreeNode
from baton_common.cache_namespace import in_namespace
from baton_proto.prefix import prefix_hashes

Array = TypeVar("Array", bound=np.ndarray[Any, Any])


@dataclass(frozen=True)
class PrefixMatch:
    """The longest cached prefix that a sequence can resume from.

    Its pages are not leased, so they are valid only until the tree next changes.
    """

    length: int
    # The number of tokens that the sequence shares with the tree. It exceeds `length` if there is
    # no snapshot at that position, which makes it a good place to save one.
    common_length: int
    page_ranges: Sequence[PageRange]  # per group; the last page may continue with other tokens

    @property
    def pages(self) -> list[Ints]:
        return [part.pages for part in self.page_ranges]


# Is called with a node that is about to lose pages or its snapshot. It may match prefixes in the
# tree, but must not insert or evict.
EvictionListener = Callable[["RadixTree", TreeNode], None]


class RadixTree:
    """The cached prefixes of one tier. Sequences with different salts share nothing."""

    def __init__(
        self,
        pools: Sequence[PagePool],
        policy: EvictionPolicy | None = None,
        on_evict: EvictionListener | None = None,
    ) -> None:
        self._on_evict = on_evict or (lambda tree, node: None)
        self.pools = pools
        self.draft_kv = DraftKVMap(pools)
        self._groups = [pool.group for pool in pools]
        # The pools of the full-attention groups, each with its group's index.
        self._full_attn_pools = [(i, p) for i, p in enumerate(pools) if p.group.is_full_attn]
        self.needs_snapshots = len(self._full_attn_pools) < len(pools)
        self._root = TreeNode(None, "", 0, NO_PAGES, np.empty(0, np.uint64), [], 0)
        self._order = EvictionOrder(policy or LRUPolicy())
        self._events: list[tuple[bool, list[int]]] = []
        self.num_insertions = 0  # while this stays the same, no match can have become longer

    def match_length(self, tokens: Ints, salt: str, *, ignore_snapshots: bool = False) -> int:
        """Returns `match(...).length`, or its `common_length` if `ignore_snapshots` is set."""
        path, common_length = self._walk(tokens, salt)
        return common_length if ignore_snapshots else self._resume_point(path, common_length)[1]

    def match(self, tokens: Ints, salt: str, *, ignore_snapshots: bool = False) -> PrefixMatch:
        """Finds the longest prefix of `tokens` that a sequence can resume from.

        With `ignore_snapshots`, the full-attention groups return their pages for the whole
        common prefix, even past the last snapshot. That helps if the missing state is copied in.
        """
        path, common_length = self._walk(tokens, salt)
        node, length = self._resume_point(path, common_length)
        page_ranges = [PageRange(range(0), NO_PAGES, group.page_size) for group in self._groups]
        if node and node.snapshot:
            self._order.touch_snapshot(node)
            for index, saved in node.snapshot.page_ranges.items():
                oldest = self._groups[index].spec.needed(max(0, length - SNAPSHOT_MARGIN)).start
                part, empty = saved.intersect(range(oldest, length)), range(length, length)
                page_ranges[index] = part if part.positions else part.intersect(empty)
        end = common_length if ignore_snapshots else length
        for index, pool in self._full_attn_pools:
            page_size = pool.group.page_size
            table = np.empty(pool.group.pages_for(end), np.int32)
            for node in takewhile(lambda node: node.start < end, path):
                pages = node.pages[index][: len(table) - node.start // page_size]
                table[node.start // page_size :][: len(pages)] = pages
            page_ranges[index] = PageRange(range(end), table, page_size)
        return PrefixMatch(length, common_length, page_ranges)

    def insert(
        self, tokens: Ints, salt: str, pages: Sequence[Ints], snapshot: StateSnapshot | None = None
    ) -> None:
        """Adds the new part of a sequence whose KV is in `pages`, and marks all of it as recent."""
        assert (snapshot is not None) == self.needs_snapshots
        path = self._touch(tokens, salt)
        node = path[-1] if path else self._root
        if node.end < len(tokens):
            node = self._append(node, tokens, salt, pages)
        if snapshot and node.parent:
            # Keep the old snapshot if it covers as much, or if it is leased, as by a session.
            old = node.snapshot
            keep_old = old and (old.earliest <= snapshot.earliest or self._is_leased(old))
            self._set_snapshot(node, old if keep_old else snapshot)

    def record_use(self, tokens: Ints, salt: str, priority: int) -> None:
        """Counts one request's use of `tokens`, on as many of them as the tree has."""
        path = self._touch(tokens, salt)
        if not self._order.counts_uses:
            return
        # Credit only the snapshot that the request could resume from. Otherwise the earlier turns
        # of a chat would always outrank the latest. A request that needs logits recomputes its last
        # token, so the snapshot for one token less is credited too.
        preexisting = [node for node in path if node.num_uses]
        for node in {self._resume_point(preexisting, len(tokens) - n)[0] for n in (0, 1)}:
            if node:
                node.num_resumes += 1
        self._order.add_use(path, priority, 0)
        self._order.age(self.nodes())

    def extend_use(self, tokens: Ints, salt: str, priority: int, counted: int) -> None:
        """Extends a request's use to more tokens. The first `counted` are not counted again."""
        if self._order.counts_uses:
            self._order.add_use(self._touch(tokens, salt), priority, counted)

    def pages_to_pin(self, tokens: Ints, salt: str, lengths: Sequence[int]) -> list[Ints]:
        """Returns, per group, the pages that keep `tokens` cached and resumable at `lengths`."""
        path, common_length = self._walk(tokens, salt)
        pages = [[NO_PAGES, *(node.pages[i] for node in path)] for i in range(len(self.pools))]
        for length in lengths:
            above = [node for node in path if node.start < length]
            node, _ = self._resume_point(above, min(common_length, length))
            for index, part in node.snapshot.page_ranges.items() if node and node.snapshot else ():
                pages[index].append(part.pages)
        return [np.unique(np.concatenate(parts)) for parts in pages]

    def evict(self, group_index: int, num_pages: int) -> None:
        """Evicts in the policy's order until a group's pool has `num_pages` free pages."""
        assert num_pages <= self.pools[group_index].num_available
        if self._groups[group_index].is_full_attn:
            self._evict_leaves(group_index, num_pages)
        else:
            self._evict_snapshots(group_index, num_pages)

    def clear(self, namespace: str | None = None) -> None:
        """Removes the sequences of one cache namespace, or all sequences if it is None."""
        for node in reversed([node for node in self.nodes() if in_namespace(node.salt, namespace)]):
            if node.parent:  # otherwise it was already pruned, together with its last child
                self._evict_tail(node, 0)

    def all_hashes(self) -> list[int]:
        """Returns the prefix hashes that routers index, for the whole tree."""
        return [value for node in self.nodes() for value in node.boundary_hashes()]

    def take_events(self) -> list[tuple[bool, list[int]]]:
        """Returns the prefix hashes stored (True) and evicted (False) since the last call."""
        events, self._events = self._events, []
        return events

    def nodes(self) -> Iterator[TreeNode]:
        """Yields every node but the root, parents before their children."""
        stack = list(self._root.children.values())
        while stack:
            node = stack.pop()
            stack.extend(node.children.values())
            yield node

    def _walk(self, tokens: Ints, salt: str) -> tuple[list[TreeNode], int]:
        """Returns the nodes that `tokens` pass through, and the length of the common prefix."""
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

    def _resume_point(self, path: Sequence[TreeNode], limit: int) -> tuple[TreeNode | None, int]:
        """Returns the node with the best snapshot up to `limit`, and the position to resume at."""
        if not self.needs_snapshots:
            return None, limit
        for node in reversed(path):
            if node.snapshot and node.snapshot.earliest <= limit:
                return node, min(limit, node.end)
        return None, 0

    def _touch(self, tokens: Ints, salt: str) -> list[TreeNode]:
        """Marks the common prefix as recently used, and returns the nodes that hold exactly it."""
        path, length = self._walk(tokens, salt)
        if not path:
            return path
        if length < path[-1].end:
            path[-1] = self._split(path[-1], length)
        self._order.touch(path)
        return path

    def _split(self, node: TreeNode, at: int) -> TreeNode:
        """Splits `node` at position `at`, and returns the new upper half.

        `node` itself becomes the lower half, so that it keeps its place in the eviction order.
        """
        assert node.parent
        n = at - node.start
        tokens, hashes = _compact(node.tokens[:n]), _compact(node.hashes[:n])
        empty = [NO_PAGES for _ in self.pools]
        upper = TreeNode(node.parent, node.salt, node.start, tokens, hashes, empty, node.last_used)
        upper.num_uses, upper.priority = node.num_uses, node.priority
        node.parent.children[upper.key] = upper
        for index, pool in self._full_attn_pools:
            pages, first = node.pages[index], node.start // pool.group.page_size
            upper_end = pool.group.pages_for(at) - first
            lower_start = at // pool.group.page_size - first
            upper.pages[index] = _compact(pages[:upper_end])
            node.pages[index] = _compact(pages[lower_start:])
            pool.cache(pages[lower_start:upper_end])  # a page that straddles the split, if any
        node.parent, node.start = upper, at
        node.tokens, node.hashes = _compact(node.tokens[n:]), _compact(node.hashes[n:])
        upper.children[node.key] = node
        if node.snapshot:
            self._set_snapshot(upper, node.snapshot.truncated(at))
        return upper

    def _append(self, node: TreeNode, tokens: Ints, salt: str, pages: Sequence[Ints]) -> TreeNode:
        """Adds the tokens from position `node.end` on, and returns the leaf that holds them."""
        length = node.end
        # A plain leaf grows in place, so that a long prompt does not become a chain of its chunks.
        # A node has a `priority` once a use of it is recorded. It then gets a child, so that the
        # new tokens do not inherit its statistics.
        if node.children or node.snapshot or node.priority is not None or node is self._root:
            empty = [NO_PAGES for _ in self.pools]
            child = TreeNode(node, salt, length, NO_PAGES, self._root.hashes, empty, 0)
            node.children[salt, int(tokens[length])] = child
            self._order.update(node)
            self._order.touch([child])
            node = child
        node.tokens = tokens[node.start :].copy()
        node.hashes = np.concatenate([node.hashes, prefix_hashes(tokens, salt)[length:]])
        for index, pool in self._full_attn_pools:
            page_size = pool.group.page_size
            added = pages[index][length // page_size : pool.group.pages_for(len(tokens))]
            num_kept = length // page_size - node.start // page_size
            pool.cache(added)
            pool.uncache(node.pages[index][num_kept:])  # a partial page, which `added` replaces
            node.pages[index] = np.concatenate([node.pages[index][:num_kept], added])
        self._events.append((True, node.boundary_hashes(after=length)))
        self.num_insertions += 1
        return node

    def _set_snapshot(self, node: TreeNode, snapshot: StateSnapshot | None) -> None:
        old, node.snapshot = node.snapshot, snapshot
        self._order.snapshots.discard(node)
        if snapshot:
            self._order.touch_snapshot(node)
            self.num_insertions += 1
            for index, part in snapshot.page_ranges.items():
                self.pools[index].cache(part.pages)
        if old:
            for index, part in old.page_ranges.items():
                self.pools[index].uncache(part.pages)

    def _evict_leaves(self, group_index: int, num_pages: int) -> None:
        """Trims leaves from their ends, by no more pages than are needed."""
        pool = self.pools[group_index]
        in_use: list[TreeNode] = []
        while pool.num_free < num_pages:
            leaf = self._order.leaves.pop()
            if leaf is None:
                # Every remaining leaf is in use, so the evictable pages belong to their ancestors.
                # The requests that use those leaves have the same KV in pages of their own, and
                # will insert it again when they finish.
                leaf = next(n for n in reversed(in_use) if self._has_unleased_page(n, group_index))
                in_use.remove(leaf)
                self._on_evict(self, leaf)
                self._evict_tail(leaf, 0)
                continue
            pages = leaf.pages[group_index]
            num_kept = max(0, len(pages) - (num_pages - pool.num_free))
            if len(leased := np.flatnonzero(pool.lease_counts[pages[num_kept:]])):
                num_kept += int(leased[-1]) + 1
            if num_kept == len(pages):
                in_use.append(leaf)
            else:
                page_size = pool.group.page_size
                self._on_evict(self, leaf)
                self._evict_tail(leaf, (leaf.start // page_size + num_kept) * page_size)
        for leaf in in_use:
            self._order.touch([leaf])

    def _evict_snapshots(self, group_index: int, num_pages: int) -> None:
        pool = self.pools[group_index]
        in_use: list[TreeNode] = []
        while pool.num_free < num_pages:
            node = self._order.snapshots.pop()
            assert node
            assert node.snapshot
            if pool.lease_counts[node.snapshot.page_ranges[group_index].pages].all():
                in_use.append(node)
            else:
                self._on_evict(self, node)
                self._set_snapshot(node, None)
                self._prune(node)
        for node in in_use:
            self._order.touch_snapshot(node)

    def _has_unleased_page(self, node: TreeNode, group_index: int) -> bool:
        """Returns whether `node` or one of its ancestors has a page that is not in use."""
        while node.parent and self.pools[group_index].lease_counts[node.pages[group_index]].all():
            node = node.parent
        return node.parent is not None

    def _is_leased(self, snapshot: StateSnapshot) -> bool:
        page_ranges = snapshot.page_ranges.items()
        return all(self.pools[i].lease_counts[part.pages].all() for i, part in page_ranges)

    def _evict_tail(self, leaf: TreeNode, end: int) -> None:
        """Removes a leaf's positions from `end` on, and any nodes that this makes unusable."""
        if leaf.snapshot:
            self._set_snapshot(leaf, leaf.snapshot.truncated(end) if end > leaf.start else None)
        self._prune(self._truncate(leaf, end))

    def _prune(self, node: TreeNode) -> None:
        """Removes the nodes after a branch's last snapshot, since nothing can resume from them."""
        while self.needs_snapshots and node.parent and not (node.children or node.snapshot):
            node = self._truncate(node, 0)

    def _truncate(self, leaf: TreeNode, end: int) -> TreeNode:
        """Cuts `leaf` off at `end`. Returns the leaf, or its parent if nothing is left of it."""
        assert leaf.parent
        self._events.append((False, leaf.boundary_hashes(after=end)))
        n = end - leaf.start
        for index, pool in self._full_attn_pools:
            kept = pool.group.pages_for(end) - leaf.start // pool.group.page_size if n > 0 else 0
            pool.uncache(leaf.pages[index][kept:])
            leaf.pages[index] = _compact(leaf.pages[index][:kept])
        if n > 0:
            leaf.tokens, leaf.hashes = _compact(leaf.tokens[:n]), _compact(leaf.hashes[:n])
            last = leaf
        else:
            last, leaf.parent = leaf.parent, None
            del last.children[leaf.key]
            self._order.leaves.discard(leaf)
        self._order.update(last)
        return last


def _compact(view: Array) -> Array:
    """Returns `view`, or a copy if the view would keep over twice its own size alive."""
    return view.copy() if view.base is not None and 2 * view.size < view.base.size else view
