"""How a chunk of KV lies in staging. It does not depend on page size or backend."""

from collections.abc import Sequence

import xxhash

from baton.cache.groups import StateGroup
from baton.cache.pool import Lease
from baton.engine.plan import Extent

FORMAT = 1


def fingerprint(weights_id: str, groups: Sequence[StateGroup], transport: str) -> str:
    """Equal for two workers exactly when one can use the other's KV."""
    shapes = [(g.retention, g.layers, g.heads, g.width, g.dtype, g.parts) for g in groups]
    return xxhash.xxh3_128_hexdigest(repr((FORMAT, weights_id, shapes, transport)).encode())


def token_bytes(groups: Sequence[StateGroup]) -> int:
    return sum(group.token_bytes for group in groups)


def lay_out(
    groups: Sequence[StateGroup], lease: Lease, chunk: range, resume_at: int, offset: int
) -> tuple[list[Extent], int]:
    """What each group needs of `chunk` to resume, one after another from `offset`; and the size."""
    extents, size = [], 0
    for index, group in enumerate(groups):
        needed = group.retention.needed(resume_at)
        if positions := range(max(chunk.start, needed.start), min(chunk.stop, needed.stop)):
            extents.append(Extent(index, positions, lease.pages[index], offset + size))
            size += len(positions) * group.token_bytes
    return extents, size
