"""The interface through which KV transfer and the cache tiers read a worker's KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.cache.pool import Ints, Lease, PageRange
from baton.cache.spec import KVCacheGroup


@dataclass(frozen=True)
class LeasedKV:
    """Pages that cannot be evicted or reused until `lease` is released."""

    page_ranges: Sequence[PageRange]  # one for each KV cache group
    lease: Lease


class KVAccess(Protocol):
    """Finds and leases the KV on a worker's device. `Engine` implements it, on the event loop.

    Where a method takes a `attempt_id`, it uses that request's own pages if the request is admitted
    and `tokens` are its prompt. Otherwise it uses the radix tree. Pages are handed out only with a
    lease, so they stay valid across an `await`.
    """

    @property
    def kv_groups(self) -> Sequence[KVCacheGroup]: ...

    @property
    def needs_snapshots(self) -> bool:
        """Whether a prefix is usable only with a snapshot of window or recurrent state."""

    def match_length(self, tokens: Ints, salt: str) -> int:
        """Returns the length of the longest prefix of `tokens` in the device's radix tree."""

    async def prepare_prefix(self, tokens: Ints, salt: str) -> int:
        """Readies a prefix for a peer to pull, and returns how many tokens the device will have.

        It waits for just-finished requests to be cached, and starts a load from the host tier.
        """

    async def wait_for_kv(self, attempt_id: str, tokens: Ints, salt: str, position: int) -> None:
        """Waits until the token at `position` has KV, or until no more KV is coming."""

    def available_length(self, attempt_id: str, tokens: Ints, salt: str) -> int:
        """Returns how many of `tokens` have KV that can be read now."""

    def lease_kv(
        self, attempt_id: str, tokens: Ints, salt: str, positions: Sequence[range]
    ) -> LeasedKV | None:
        """Leases `positions[i]` in each KV cache group i, or returns None if any KV is missing."""

    def valid_draft_kv(
        self, attempt_id: str, tokens: Ints, salt: str, positions: range
    ) -> list[range]:
        """Returns the runs of `positions`, which must be available, that have the drafter's KV."""

    def mark_draft_kv(self, page_ranges: Sequence[PageRange], positions: range) -> None:
        """Records that a pull has written the drafter's KV to these pages."""

    def release_lease(self, lease: Lease) -> None:
        """Releases a lease, and wakes the scheduler in case a request needs the pages."""
