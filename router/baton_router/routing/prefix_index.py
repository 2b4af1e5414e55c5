"""The router's index of the prefixes that a worker has cached, built from the worker's reports."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from baton_proto.prefix import DEVICE, Hashes, hash_boundaries, prefix_hashes, tag_with_tier
from baton_proto.v1.worker_pb2 import WorkerReport
from baton_router.routing.interface import GenerationRequest


@dataclass(frozen=True)
class HashedPrompt:
    """A prompt's prefix hashes, computed in the same way as those that workers report."""

    length: int
    hash_boundaries: Sequence[int]  # the prefix lengths whose hashes a worker would report
    boundary_hashes: Sequence[int]  # one for each of `hash_boundaries`
    all_hashes: Hashes  # one for every prefix length

    @classmethod
    def from_request(cls, request: GenerationRequest) -> "HashedPrompt":
        # Tokens whose prompt logprobs are wanted must be computed, so they are never a cache hit.
        lengths = hash_boundaries(0, request.prompt_logprobs_start or len(request.tokens))
        hashes = prefix_hashes(request.tokens, request.cache_salt)
        return cls(len(request.tokens), lengths, hashes[[n - 1 for n in lengths]].tolist(), hashes)

    @cached_property
    def inflight_keys(self) -> dict[int, int]:
        """Prefix hashes for matching prompts that have been sent but not yet reported as cached.

        It maps each hash to its length, longest first. The lengths start at 64 and grow by a
        quarter, so tracking a long prompt stays cheap.
        """
        by_hash, length = {}, 64.0
        while (index := bisect_left(self.hash_boundaries, length)) < len(self.hash_boundaries):
            by_hash[self.boundary_hashes[index]] = self.hash_boundaries[index]
            length *= 1.25
        return dict(reversed(by_hash.items()))


class PrefixIndex:
    """The hashes of the prefixes that one worker has cached.

    The index only guides routing, so it may be incomplete. When it is full it ignores new hashes,
    so newer prefixes look shorter than they are, or absent.
    """

    def __init__(self, capacity: int) -> None:
        self.hashes: set[int] = set()
        self._capacity = capacity
        self._sequence = 0  # of the last report
        self._has_dropped = False
        self._awaits_resync = False

    def apply(self, report: WorkerReport) -> bool:
        """Applies a report's cache events. Returns whether to ask the worker for all its hashes.

        That is needed after a missed report, and when there is room again for dropped hashes.
        """
        is_gap, self._sequence = report.sequence > self._sequence + 1, report.sequence
        if report.is_full_index:
            self.hashes = set()
            is_gap = self._has_dropped = self._awaits_resync = False
        if report.stored or report.evicted:
            self.hashes.difference_update(report.evicted)
            room = self._capacity - len(self.hashes)
            self.hashes.update(islice(report.stored, room))
            self._has_dropped |= len(report.stored) > room
        has_room_again = self._has_dropped and 2 * len(self.hashes) < self._capacity
        # A gap always asks again, because the missed report may have been the awaited resync.
        if needs_resync := is_gap or (has_room_again and not self._awaits_resync):
            self._awaits_resync = True
        return needs_resync

    def match_length(self, prompt: HashedPrompt, tier: int = DEVICE) -> int:
        """Returns how many of the prompt's tokens the worker has cached in `tier`."""
        (tag,) = tag_with_tier(tier, [0])
        # A worker that has a prefix has all shorter ones too, so a binary search is enough.
        count = bisect_left(prompt.boundary_hashes, True, key=lambda h: h ^ tag not in self.hashes)
        return prompt.hash_boundaries[count - 1] if count else 0


class InflightPrefixes:
    """The prefixes of prompts that were sent to a worker, so that similar ones can follow them."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()  # of the prompts' `inflight_keys`

    def match(self, prompt: HashedPrompt, *, ignore: int = 0) -> int:
        """Returns roughly how many tokens the prompt shares with more than `ignore` of them."""
        if counts := self._counts:
            for value, length in prompt.inflight_keys.items():
                if value in counts and counts[value] > ignore:
                    return length
        return 0

    def add(self, prompt: HashedPrompt) -> None:
        self._counts.update(prompt.inflight_keys.keys())

    def remove(self, prompt: HashedPrompt) -> None:
        for value in prompt.inflight_keys:
            self._counts[value] -= 1
            if not self._counts[value]:
                del self._counts[value]
