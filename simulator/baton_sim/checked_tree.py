"""A radix tree that checks each of its matches against a brute-force search."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from baton.cache.eviction import EvictionPolicy
from baton.cache.host.tier import HostTier
from baton.cache.pool import Ints, PagePool
from baton.cache.radix_tree import PrefixMatch, RadixTree
from baton.cache.tree_node import TreeNode
from baton_proto.prefix import prefix_hashes
from baton_sim.device import CheckingDevice


class CheckedTree(RadixTree):
    """A `RadixTree` that asserts the length of every match, and the KV in the matched pages."""

    def __init__(
        self,
        pools: Sequence[PagePool],
        devices: Sequence[CheckingDevice],
        policy: EvictionPolicy,
        host: HostTier | None,
    ) -> None:
        super().__init__(pools, policy, host.on_device_evict if host else None)
        self._devices = devices
        self.is_loading = host.is_loading if host else lambda page_ranges: False

    def match(self, tokens: Ints, salt: str, *, ignore_snapshots: bool = False) -> PrefixMatch:
        match = super().match(tokens, salt, ignore_snapshots=ignore_snapshots)
        assert (match.length, match.common_length) == self._search(tokens.tolist(), salt)
        hashes, devices = prefix_hashes(tokens, ""), self._devices
        # Pages that are still loading are checked by the step that loads them.
        if self.is_loading(match.page_ranges):
            devices = ()
        draft_kv = self.draft_kv.valid(match.page_ranges, match.page_ranges[-1].positions)
        for index, (group, rows) in enumerate(zip(self._groups, match.page_ranges, strict=True)):
            is_whole = ignore_snapshots and group.is_full_attn
            end = match.common_length if is_whole else match.length
            assert rows.positions.stop == end
            assert rows.covers(group.spec.needed(end))
            for positions in draft_kv if group.drafter_id else [rows.positions]:
                for device in devices:
                    device.check(index, positions, rows.pages, rows.num_skipped_pages, hashes)
        return match

    def _search(self, tokens: list[int], salt: str) -> tuple[int, int]:
        """Returns the longest prefix that can be resumed from, and the longest one in the tree."""
        resumable = longest = 0
        for node in self.nodes():
            assert node.children or self._can_resume(node, node.end), "a leaf is not resumable"
            same = map(eq, _sequence(node) if node.salt == salt else [], tokens)
            common = sum(takewhile(bool, same))
            longest = max(longest, common)
            candidates = range(common, max(node.start, resumable), -1)
            resumable = next((n for n in candidates if self._can_resume(node, n)), resumable)
        return resumable, longest

    def _can_resume(self, node: TreeNode, n: int) -> bool:
        ranges = node.snapshot.page_ranges if node.snapshot else {}
        return all(
            group.is_full_attn or (index in ranges and ranges[index].covers(group.spec.needed(n)))
            for index, group in enumerate(self._groups)
        )


def _sequence(node: TreeNode) -> list[int]:
    """Returns the tokens from the root to the end of `node`."""
    return [*_sequence(node.parent), *node.tokens.tolist()] if node.parent else []
