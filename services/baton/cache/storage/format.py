"""Version 1 of the format of stored KV. Later releases must be able to read it.

A prefix is stored as one entry for each whole block of 64 tokens. A model with sliding windows or
recurrent state also stores a snapshot entry at the end of the prefix. An entry is a header followed
by each group's rows, in the layout of `row_shape`. docs/reference/formats.md is the specification.

These entries have only the target model's groups, so they are the same with any drafter or none.
Each may be joined by a *draft entry*, with the drafter's rows of the same tokens.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import xxhash

from baton.cache.host.pool import Bytes, HostPool, row_shape
from baton.cache.pool import Ints, PageRange
from baton.cache.spec import KVCacheGroup, drafter_groups, target_groups

VERSION = 1
BLOCK_TOKENS = 64
_MAGIC = b"BATONKV\0"
_HEADER = struct.Struct("<8sQ32s16s")  # magic, version, key, checksum
# These tags are hashed into the keys, so their spelling is part of the format.
_BLOCK_TAG, _SNAPSHOT_TAG, _DRAFT_TAG = b"block", b"checkpoint", b"draft"
_NONE = range(0)


@dataclass(frozen=True)
class StorageEntry:
    """The key of a stored entry, and the positions that it holds of each KV cache group."""

    key: bytes
    positions: Sequence[range]


class KeyChain:
    """The storage keys of one sequence.

    Each key hashes the previous block's key and its own tokens. It therefore depends on the model,
    the salt and every token up to the end of its entry.
    """

    def __init__(self, codec: "EntryCodec", tokens: Ints, salt: str) -> None:
        self.length = len(tokens)
        self._groups, self._tokens = codec.groups, tokens.astype("<i4")
        self._drafter_identity = codec.drafter_identity
        self._keys = [sha256(codec.identity + salt.encode()).digest()]  # the root, then the blocks
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            self._keys.append(self._key(_BLOCK_TAG, end - BLOCK_TOKENS, end))
        self.block_keys = self._keys[1:]

    def block_entry(self, index: int) -> StorageEntry:
        """Returns the entry with one block's rows of the full-attention groups."""
        block = range(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS)
        positions = [block if g.is_full_attn and not g.drafter_id else _NONE for g in self._groups]
        return StorageEntry(self._keys[index + 1], positions)

    def snapshot_key(self, n: int) -> bytes:
        return self._key(_SNAPSHOT_TAG, n - n % BLOCK_TOKENS, n)

    def snapshot_entry(self, n: int) -> StorageEntry:
        """Returns the entry with all that is needed to resume at `n`, apart from whole blocks."""
        tail = range(n - n % BLOCK_TOKENS, n)
        positions = [
            _NONE if group.drafter_id else tail if group.is_full_attn else group.spec.needed(n)
            for group in self._groups
        ]
        return StorageEntry(self.snapshot_key(n), positions)

    def draft_entry(self, tokens: range) -> StorageEntry:
        """Returns the entry with the drafter's rows of a block, or of a snapshot's last tokens."""
        if len(tokens) == BLOCK_TOKENS:
            target_key = self._keys[tokens.stop // BLOCK_TOKENS]
        else:
            target_key = self.snapshot_key(tokens.stop)
        key = sha256(target_key + _DRAFT_TAG + self._drafter_identity).digest()
        return StorageEntry(key, [tokens if group.drafter_id else _NONE for group in self._groups])

    def _key(self, tag: bytes, start: int, end: int) -> bytes:
        previous = self._keys[start // BLOCK_TOKENS]
        return sha256(previous + tag + self._tokens[start:end].tobytes()).digest()


class EntryCodec:
    """Serializes rows of the host pool as storage entries, and deserializes them."""

    def __init__(self, weights_id: str, pool: HostPool) -> None:
        self.groups, self._pool = pool.groups, pool
        self.identity = _identity(weights_id, target_groups(self.groups))
        drafter = drafter_groups(self.groups)
        self.drafter_identity = _identity(drafter[0].drafter_id, drafter) if drafter else b""

    def size(self, entry: StorageEntry) -> int:
        pairs = zip(self.groups, entry.positions, strict=True)
        return _HEADER.size + sum(g.row_bytes * len(g.rows_of(positions)) for g, positions in pairs)

    def encode(self, entry: StorageEntry, source: Sequence[PageRange]) -> memoryview:
        needs = zip(self.groups, source, entry.positions, strict=True)
        assert all(part.covers(needed) or not g.rows_of(needed) for g, part, needed in needs)
        data = np.empty(self.size(entry), np.uint8)
        for in_pool, in_entry in self._paired_views(entry, data, source):
            in_entry[...] = in_pool
        data.data[: _HEADER.size] = _header(entry, data.data)
        return data.data

    def decode(self, entry: StorageEntry, data: bytes, target: Sequence[PageRange]) -> bool:
        """Copies `data` into the pages of `target`.

        Returns False, and writes nothing, unless the size, the key and the checksum all match.
        """
        if len(data) != self.size(entry) or not data.startswith(_header(entry, memoryview(data))):
            return False
        for in_pool, in_entry in self._paired_views(entry, np.frombuffer(data, np.uint8), target):
            in_pool[...] = in_entry
        return True

    def _paired_views(
        self, entry: StorageEntry, data: Bytes, page_ranges: Sequence[PageRange]
    ) -> Iterator[tuple[Bytes, Bytes]]:
        """Yields views of the same rows in the host pool and in `data`, for every group."""
        payload = data[_HEADER.size :]
        for index, (group, positions) in enumerate(zip(self.groups, entry.positions, strict=True)):
            num_rows = len(group.rows_of(positions))
            rows, payload = np.split(payload, [num_rows * group.row_bytes])
            rows = rows.reshape(row_shape(group, num_rows))
            yield from self._pool.paired_views(index, page_ranges[index], positions, rows)


def _header(entry: StorageEntry, data: memoryview) -> bytes:
    # The checksum includes the key. Otherwise a splice of two entries could pass as the first.
    checksum = xxhash.xxh3_128(entry.key)
    checksum.update(data[_HEADER.size :])
    return _HEADER.pack(_MAGIC, VERSION, entry.key, checksum.digest())


def _identity(weights_id: str, groups: Sequence[KVCacheGroup]) -> bytes:
    description = json.dumps([VERSION, weights_id, *map(_describe_group, groups)])
    return sha256(description.encode()).digest()


def _describe_group(group: KVCacheGroup) -> list[object]:
    """Returns the group's properties that keys hash. None depends on TP, page size or backend."""
    shape = group.num_heads, group.num_layers, len(group.parts), group.width
    return [group.spec.lookback, group.tokens_per_row, *shape, group.dtype, group.codec_id]
