"""What each worker has of one request, and what serving it there would cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from baton_proto.prefix import DEVICE, HOST, STORAGE
from baton_router.fleet.costs import Speed
from baton_router.fleet.index import Prompt
from baton_router.fleet.member import Member

# Work costs its own request that time, the requests behind it the same, and cache besides.
WORK_WEIGHT = 3
# An answer seldom reaches a `max_tokens` beyond this.
LIKELY_TOKENS = 256


@dataclass(frozen=True)
class Demand:
    """One request, before workers that could serve it."""

    prompt: Prompt
    max_tokens: int
    members: Sequence[Member]
    may_fetch: bool
    decoders: Mapping[str, Sequence[Member]]  # by fingerprint

    @cached_property
    def held(self) -> dict[Member, int]:
        """In memory, from where a peer can fetch it too."""
        return {member: max(tiers[:STORAGE]) for member, tiers in self._by_tier.items()}

    @cached_property
    def _by_tier(self) -> dict[Member, list[int]]:
        def of(member: Member) -> list[int]:
            tiers = 1 + bool(member.info.host_tokens) + member.info.has_storage
            return [member.index.held(self.prompt, tier) for tier in range(tiers)]

        return {member: of(member) for member in self.members}

    def worth(self, member: Member) -> int:
        """What it has in all its tiers, as the tokens on its device that would save as much."""
        tiers = self._by_tier[member]
        if len(tiers) == 1:
            return tiers[DEVICE]
        reach, worth = tiers[DEVICE], float(tiers[DEVICE])
        for length, share in zip(tiers[HOST:], self.speed.on(member).savings(member), strict=False):
            worth += max(0, length - reach) * share
            reach = max(reach, length)
        return int(worth)

    @cached_property
    def speed(self) -> Speed:
        return Speed.usual(self.members)

    @cached_property
    def holders(self) -> dict[str, Member]:
        """Of the longest prefix, by fingerprint."""
        ascending = sorted(self.members, key=lambda each: (self.held[each], -each.requests))
        return {member.info.fingerprint: member for member in ascending}

    @cached_property
    def _handed_over(self) -> dict[str, float]:
        """The least that its answer costs on a decode worker, by fingerprint."""
        return {
            key: min(map(self.decoding_on, each)) for key, each in self.decoders.items() if each
        }

    def cached_on(self, member: Member) -> int:
        """By the time of its turn."""
        return max(self.worth(member), member.index.coming(self.prompt))

    def saving(self, member: Member) -> float:
        """The seconds gained by fetching the longest prefix in place of computing it."""
        if not self.may_fetch:
            return 0.0
        more = self.held[self.holders[member.info.fingerprint]]
        more -= max(self.held[member], self.worth(member))
        speed = self.speed.on(member)
        return max(0.0, more * speed.token - speed.fetch(member, more))

    def starting_on(self, member: Member) -> float:
        """The cost of its prompt there, and of its answer there or on the best partner."""
        speed = self.speed.on(member)
        # A fetched copy displaces other prefixes, which is the dearer the fuller the cache.
        room = member.load.free_tokens / max(1, member.info.pool_tokens)
        fetched = self.worth(member) * speed.token + self.saving(member) * room**2
        work = self.prompt.length * speed.token - max(self.cached_on(member) * speed.token, fetched)
        handed = member.info.role == "prefill" and self._handed_over.get(member.info.fingerprint)
        answer = handed or self._answer_on(member)
        return speed.queue(member) + WORK_WEIGHT * work + answer

    def decoding_on(self, member: Member) -> float:
        work = self.speed.on(member).transfer(member, self.prompt.length - self.cached_on(member))
        return WORK_WEIGHT * work + self._answer_on(member)

    def _answer_on(self, member: Member) -> float:
        tokens = min(self.max_tokens, LIKELY_TOKENS)
        return self.speed.on(member).decode(member, self.prompt.length, tokens)
