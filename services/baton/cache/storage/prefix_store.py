"""Looks up, loads and saves whole prefixes, each of which is a chain of storage entries."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from baton.cache.host.tier import HostPrefix
from baton.cache.pool import Ints, PageRange
from baton.cache.storage import StorageBackend
from baton.cache.storage.format import BLOCK_TOKENS, EntryCodec, KeyChain, StorageEntry

log = logging.getLogger(__name__)

# A lookup tries this many positions for a snapshot, going back from the end of the stored blocks.
_MAX_SNAPSHOT_PROBES = 512
# While a prefix is being saved, its entries are touched about this many times. A prefix that is
# larger than the store then loses its end, and not its beginning, on which the rest depends.
_TOUCHES_PER_SAVE = 8


class PrefixStore:
    """Moves prefixes between the host pool and a storage backend.

    Its methods block and may raise `OSError`. They use no radix tree and no page allocator, so they
    may run on any thread while the caller holds a lease on the pages.
    """

    def __init__(self, backend: StorageBackend, codec: EntryCodec) -> None:
        self._backend, self._codec = backend, codec
        self._needs_snapshots = not all(group.is_full_attn for group in codec.groups)

    def match_length(self, tokens: Ints, salt: str) -> int:
        """Returns the length of the longest prefix whose keys exist. No entry is verified."""
        chain = KeyChain(self._codec, tokens, salt)
        keys, n = chain.block_keys, 0
        # The batches grow geometrically, so that a miss is cheap and a long hit takes few queries.
        while n < len(keys) and all(found := self._backend.has(keys[n : 4 * n + 4])):
            n += len(found)
        length = BLOCK_TOKENS * (n if n == len(keys) else n + found.index(False))
        if not self._needs_snapshots:
            return length
        ends = range(min(len(tokens), length + BLOCK_TOKENS - 1), 0, -1)[:_MAX_SNAPSHOT_PROBES]
        for first in range(0, len(ends), BLOCK_TOKENS):
            batch = ends[first : first + BLOCK_TOKENS]
            if any(found := self._backend.has(list(map(chain.snapshot_key, batch)))):
                return batch[found.index(True)]
        return 0

    def load(self, chain: KeyChain, positions: range, missing: Sequence[PageRange]) -> str:
        """Reads the entries that end within `positions` into the host pages of `missing`.

        Returns "" on success, "vanished" if an entry is gone, or "damaged" if one is corrupt. A
        corrupt entry is deleted.
        """
        for entry in self._entries(chain, positions):
            if not any(r.positions for r in map(PageRange.intersect, missing, entry.positions)):
                continue
            if (data := self._backend.read(entry.key, self._codec.size(entry))) is None:
                return "vanished"
            if not self._codec.decode(entry, data, missing):
                self._backend.delete(entry.key)
                return "damaged"
        if positions.stop == chain.length:
            with suppress(OSError):  # a store that is full or read-only can still be read
                self._backend.touch(self._all_keys(chain))
        return ""

    def load_draft_kv(
        self, chain: KeyChain, positions: range, missing: Sequence[PageRange]
    ) -> list[range]:
        """Like `load`, but reads whichever draft entries it can, and returns their positions.

        It raises no `OSError`, because a prefix is usable without them.
        """
        wanted = {each: chain.draft_entry(each) for each in self._draft_ranges(chain, positions)}
        loaded = []
        with suppress(OSError):
            found = self._backend.has([entry.key for entry in wanted.values()]) if wanted else ()
            for tokens, entry in compress(wanted.items(), found):
                if (data := self._backend.read(entry.key, self._codec.size(entry))) is None:
                    continue
                if self._codec.decode(entry, data, missing):
                    loaded.append(tokens)
                else:
                    log.warning("deleted a damaged entry of the drafter's KV from storage")
                    self._backend.delete(entry.key)
        return loaded

    def save(self, prefix: HostPrefix) -> int:
        """Writes the entries of `prefix` that are not stored yet, and returns their total size."""
        chain = KeyChain(self._codec, prefix.tokens, prefix.salt)
        entries, written_bytes = self._entries(chain, range(chain.length)), 0
        for tokens in self._draft_ranges(chain, range(chain.length)):
            if any(tokens.start in run and tokens.stop <= run.stop for run in prefix.draft_kv):
                entries.append(chain.draft_entry(tokens))
        keys = self._all_keys(chain)
        # Touch first, or making room for the prefix's end could evict its beginning.
        self._backend.touch(keys)
        pairs = zip(entries, self._backend.has([entry.key for entry in entries]), strict=True)
        for count, entry in enumerate((entry for entry, is_stored in pairs if not is_stored), 1):
            self._backend.write(entry.key, self._codec.encode(entry, prefix.page_ranges))
            written_bytes += self._codec.size(entry)
            if count % max(1, len(entries) // _TOUCHES_PER_SAVE) == 0:
                self._backend.touch(keys)
        self._backend.touch(keys)
        return written_bytes

    def _all_keys(self, chain: KeyChain) -> list[bytes]:
        """Returns a prefix's keys, with those last that the store should evict first."""
        everything = range(chain.length)
        drafts = map(chain.draft_entry, self._draft_ranges(chain, everything))
        return [entry.key for entry in (*self._entries(chain, everything), *drafts)]

    def _draft_ranges(self, chain: KeyChain, positions: range) -> list[range]:
        """Returns the tokens of each draft entry that ends within `positions`."""
        if not self._codec.drafter_identity:
            return []
        first, tail = (n - n % BLOCK_TOKENS for n in (positions.start, positions.stop))
        ranges = [range(start, start + BLOCK_TOKENS) for start in range(first, tail, BLOCK_TOKENS)]
        if self._needs_snapshots and tail < positions.stop == chain.length:
            ranges.append(range(tail, chain.length))
        return ranges

    def _entries(self, chain: KeyChain, positions: range) -> list[StorageEntry]:
        """Returns the entries that end within `positions`."""
        blocks = range(positions.start // BLOCK_TOKENS, positions.stop // BLOCK_TOKENS)
        entries = list(map(chain.block_entry, blocks))
        if self._needs_snapshots and positions.stop == chain.length:
            entries.append(chain.snapshot_entry(chain.length))
        return entries
