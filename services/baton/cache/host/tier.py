"""Decides which prefixes are copied between the device and the host tier, and in which step.

A *store* copies from the device to the host, and a *load* copies back. Both are part of a step, and
steps run in order, so a prefix can enter the target's radix tree as soon as its copy is planned.
Code that reads pages outside a step must therefore first check that their copy has finished, with
`is_loading` or `lease_prefix`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.cache.host.copies import HostCopy, HostCopyPlan, IncomingPrefix
from baton.cache.manager import KVCacheManager
from baton.cache.pool import Ints, Lease, PageRange
from baton.cache.radix_tree import RadixTree
from baton.cache.tree_node import TreeNode
from baton_common.cache_namespace import in_namespace

# A step may store as many tokens as it computes, plus this many. Copying more would take longer
# than a decode step.
EXTRA_STORE_TOKENS = 512


@dataclass(frozen=True)
class HostPrefix:
    """A prefix in host pages. Whoever receives it must release its lease."""

    tokens: Ints
    salt: str
    page_ranges: Sequence[PageRange]
    lease: Lease
    draft_kv: Sequence[range]  # the positions at which the drafter's groups are valid


@dataclass
class HostCopyBatch:
    """The host copies of one step, with the leases that protect their pages until it is done."""

    copies: HostCopyPlan = field(default_factory=HostCopyPlan)
    leases: list[Lease] = field(default_factory=list)
    stored_prefixes: list[HostPrefix] = field(default_factory=list)


class HostTier:
    """A second prefix cache in host memory, with its own pools, radix tree and eviction.

    The write policy says when a prefix is stored: `write_through` once it has been computed,
    `write_through_selective` once it has been reused, and `write_back` when the device evicts it.
    The device's cache must be constructed with `on_device_evict` as its eviction listener.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        write_policy: str,
        *,
        is_worth_loading: Callable[[int], bool],
        on_offload: Callable[[HostPrefix], None],
    ) -> None:
        """`is_worth_loading` takes a number of tokens. `on_offload` receives each stored prefix."""
        self.cache, self.groups, self.capacity = cache, cache.groups, cache.capacity
        self.tree, self.needs_snapshots = cache.tree, cache.tree.needs_snapshots
        self.num_loaded_tokens = self.num_stored_tokens = 0
        # How often the whole tier was cleared. Pages leased before that may never have been filled.
        self.num_resets = 0
        self.has_recurrence = any(group.spec.is_recurrent for group in cache.groups)
        self._write_policy = write_policy
        self._is_worth_loading, self._on_offload = is_worth_loading, on_offload
        self._store_queue: deque[tuple[Ints, str, int]] = deque()  # tokens, salt and priority
        self._next = HostCopyBatch()  # for the step that is being planned
        self._in_flight: list[HostCopyBatch] = []

    @property
    def has_write_backs(self) -> bool:
        """Whether the next step must store evicted device pages before they may be overwritten."""
        return bool(self._next.copies.write_backs)

    @property
    def is_idle(self) -> bool:
        return not (self._store_queue or self._in_flight or self._next.leases)

    @property
    def pinned_fraction(self) -> float:
        """The leased fraction of the fullest pool."""
        return max(pool.num_in_use / pool.num_pages for pool in self.cache.pools)

    def reserve(self, tokens: Ints, salt: str) -> IncomingPrefix:
        """Reserves host pages for a prefix that will come from the device or from storage."""
        return IncomingPrefix(self.cache, tokens, salt)

    def match_length(self, tokens: Ints, salt: str) -> int:
        return self.tree.match_length(tokens, salt)

    def is_loading(self, page_ranges: Sequence[PageRange]) -> bool:
        """Returns whether an unfinished load writes to any of these device pages."""
        return any(batch.copies.loads_into(page_ranges) for batch in (*self._in_flight, self._next))

    def lease_prefix(self, tokens: Ints, salt: str) -> HostPrefix | None:
        """Leases the host's longest match, or returns None if a store to it is still unfinished."""
        prefix, unfinished = self._lease_match(tokens, salt), (*self._in_flight, self._next)
        if any(batch.copies.stores_into(prefix.page_ranges) for batch in unfinished):
            prefix.lease.release()
            return None
        return prefix

    def on_computed(self, tokens: Ints, salt: str, priority: int) -> None:
        if self._write_policy == "write_through":
            self._store_queue.append((tokens, salt, priority))

    def on_reused(self, tokens: Ints, salt: str, priority: int) -> None:
        """Counts a device hit here too, or else the host would evict the most used prefixes."""
        self.tree.record_use(tokens, salt, priority)
        if self._write_policy == "write_through_selective" and len(tokens):
            self._store_queue.append((tokens, salt, priority))

    def on_device_evict(self, device_tree: RadixTree, node: TreeNode) -> None:
        """Plans a write-back of a node that the device is about to evict, if it is to be stored."""
        if self._write_policy == "write_back":
            # Recurrent snapshots are large, so those in the middle of a branch are not stored.
            if not (self.has_recurrence and node.children):
                priority = node.priority or 0
                self._store(device_tree, _path_tokens(node), node.salt, priority, write_back=True)
        elif self._store_queue:
            path = _path_tokens(node)[: node.start + 1]
            for _ in range(len(self._store_queue)):
                tokens, salt, _ = queued = self._store_queue.popleft()
                if salt == node.salt and np.array_equal(tokens[: len(path)], path):
                    self._store(device_tree, *queued, write_back=True)
                else:
                    self._store_queue.append(queued)

    def load(self, device: KVCacheManager, tokens: Ints, salt: str, room: int) -> None:
        """Plans a load of the host's prefix of `tokens`, if it is longer than the device's.

        It does nothing if computing would be faster, or unless the device would still have space
        for the rest of `tokens` and for `room` more.
        """
        num_new = self.match_length(tokens, salt) - device.tree.match_length(tokens, salt)
        if num_new <= 0 or not self._is_worth_loading(num_new):
            return
        # Lease the source first. Making room on the device can cause stores, which evict here.
        source = self._lease_match(tokens, salt)
        num_remaining = len(tokens) - len(source.tokens)
        incoming = IncomingPrefix(device, source.tokens, salt, room + num_remaining)
        if not incoming.fits:
            source.lease.release()
            return
        loads = incoming.copies_from(self.tree.draft_kv, source.page_ranges, is_load=True)
        self._next.copies.loads += loads
        self._next.leases += source.lease, incoming.publish()
        self._next.copies.num_loaded_tokens += num_new
        self.num_loaded_tokens += num_new

    def absorb_page_copy(self, group: int, source: int, target: int, num_rows: int) -> bool:
        """Turns a device page copy into a load if this step loads its source. Returns if it did.

        A copy on the device would have to wait until every layer of its source had been loaded.
        """
        for load in self._next.copies.loads:
            if load.group == group and len(at := np.flatnonzero(load.device_pages == source)):
                pages = np.array([target], np.int32), load.host_pages[at]
                self._next.copies.loads.append(HostCopy(group, *pages, num_rows, is_load=True))
                return True
        return False

    def take_batch(self, device_tree: RadixTree, step_tokens: int) -> HostCopyBatch | None:
        """Returns the copies for the step that was just planned. Pass them to `finish_batch`."""
        budget = step_tokens + EXTRA_STORE_TOKENS
        while self._store_queue and budget > 0:
            tokens, salt, priority = queued = self._store_queue.popleft()
            # A prefix that needs a snapshot can be resumed only at its end, so it is stored in one
            # piece.
            end = len(tokens) if self.needs_snapshots else self.match_length(tokens, salt) + budget
            num_stored = self._store(device_tree, tokens[:end], salt, priority, write_back=False)
            budget -= num_stored
            if num_stored and end < len(tokens):
                self._store_queue.appendleft(queued)
        if not (self._next.copies or self._next.leases or self._next.stored_prefixes):
            return None
        batch, self._next = self._next, HostCopyBatch()
        self._in_flight.append(batch)
        return batch

    def finish_batch(self, batch: HostCopyBatch, *, has_failed: bool) -> None:
        """Releases the oldest batch in flight, and passes its stored prefixes to `on_offload`.

        After a failed step, both trees refer to pages that were never filled. The caller must then
        clear them.
        """
        assert self._in_flight.pop(0) is batch
        if has_failed:
            for unfinished in (batch, *self._in_flight, self._next):
                while unfinished.stored_prefixes:
                    unfinished.stored_prefixes.pop().lease.release()
        for lease in batch.leases:
            lease.release()
        for prefix in batch.stored_prefixes:
            self._on_offload(prefix)

    def clear(self, namespace: str | None = None) -> None:
        """Removes the prefixes and queued stores of one cache namespace, or of all."""
        self.num_resets += namespace is None  # flushing one namespace must not cancel others' reads
        self._store_queue = deque(q for q in self._store_queue if not in_namespace(q[1], namespace))
        self.tree.clear(namespace)

    def _lease_match(self, tokens: Ints, salt: str) -> HostPrefix:
        match = self.tree.match(tokens, salt)
        lease = Lease(self.cache.pools, match.pages)
        draft_kv = self.tree.draft_kv.valid(match.page_ranges, range(match.length))
        return HostPrefix(tokens[: match.length], salt, match.page_ranges, lease, draft_kv)

    def _store(
        self, device_tree: RadixTree, tokens: Ints, salt: str, priority: int, *, write_back: bool
    ) -> int:
        """Plans a store of the device's prefix of `tokens`. Returns how many tokens are new."""
        batch, match = self._next, device_tree.match(tokens, salt)
        tokens = tokens[: match.length]
        if (num_new := match.length - self.match_length(tokens, salt)) <= 0:
            return 0
        if not (incoming := self.reserve(tokens, salt)).fits:
            return 0
        copies = incoming.copies_from(device_tree.draft_kv, match.page_ranges, is_load=False)
        if not write_back:
            batch.copies.stores += copies
            batch.leases.append(Lease(device_tree.pools, match.pages))
        elif batch.copies.loads_into(match.page_ranges):  # those loads must come first
            batch.copies.write_backs += *batch.copies.loads, *copies
            batch.copies.loads = []
        else:
            batch.copies.write_backs += copies
        batch.leases.append(incoming.publish())
        self.tree.extend_use(tokens, salt, priority, counted=match.length - num_new)
        # Match again, since the tree may have kept pages that it already had. All of them will be
        # filled once this step is done.
        batch.stored_prefixes.append(self._lease_match(tokens, salt))
        self.num_stored_tokens += num_new
        return num_new


def _path_tokens(node: TreeNode) -> Ints:
    """Returns the tokens from the root to the end of `node`."""
    parts = []
    while node.parent:
        parts.append(node.tokens)
        node = node.parent
    return np.concatenate(parts[::-1])
