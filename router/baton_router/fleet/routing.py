"""Chooses the workers for a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from baton_proto.prefix import marks, prefix_hashes
from baton_router.fleet.job import Job
from baton_router.fleet.member import Member

# "Much busier" is this many more tokens of work than the prefix would save.
IMBALANCE_TOKENS = 512
# What one more request in a batch counts for, beside tokens that wait to be computed.
REQUEST_TOKENS = 128


@dataclass(frozen=True)
class Prompt:
    """A job's tokens in the terms of the workers' cache events."""

    length: int
    marks: Sequence[int]
    hashes: Sequence[int]

    @classmethod
    def of(cls, job: Job) -> "Prompt":
        lengths = marks(0, len(job.tokens))
        hashes = prefix_hashes(job.tokens, job.cache_salt)[[n - 1 for n in lengths]]
        return cls(len(job.tokens), lengths, hashes.tolist())

    def cached_on(self, member: Member) -> int:
        held = member.holds(self.hashes)
        return self.marks[held - 1] if held else 0


class Policy(Protocol):
    def choose(self, members: Sequence[Member], prompt: Prompt) -> Member: ...


class CacheAware:
    """The holder of the longest prefix, unless it is much busier than another worker."""

    def choose(self, members: Sequence[Member], prompt: Prompt) -> Member:
        cached = {member.id: prompt.cached_on(member) for member in members}

        def cost(member: Member) -> int:
            return _work(member) + prompt.length - cached[member.id]

        # Between equals, the emptier cache: new prefixes then spread over an idle cluster.
        holder = min(members, key=lambda m: (-cached[m.id], _work(m), -m.load.free_tokens))
        cheapest = min(members, key=cost)
        return cheapest if cost(holder) > cost(cheapest) + IMBALANCE_TOKENS else holder


class LeastLoaded:
    def choose(self, members: Sequence[Member], prompt: Prompt) -> Member:
        return min(members, key=_work)


class RoundRobin:
    def __init__(self) -> None:
        self._turns = count()

    def choose(self, members: Sequence[Member], prompt: Prompt) -> Member:
        return members[next(self._turns) % len(members)]


POLICIES: dict[str, type[Policy]] = {
    "cache_aware": CacheAware,
    "least_loaded": LeastLoaded,
    "round_robin": RoundRobin,
}


def _work(member: Member) -> int:
    return member.backlog + REQUEST_TOKENS * len(member.listeners)
