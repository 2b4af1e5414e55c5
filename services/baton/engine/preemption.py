"""Decides who gives up pages when they run out: a running request, a parked one or a session."""

from collections.abc import Sequence

from baton.cache.kv import KvCache
from baton.engine.growth import Growth
from baton.engine.request import Request
from baton.engine.roster import Roster


class Preemption:
    """It preempts nobody while a step is in flight, since the pages would not come back yet."""

    def __init__(self, cache: KvCache, roster: Roster, growth: Growth) -> None:
        self.count = 0
        self.refused: Request | None = None  # by the last plan, if priorities count
        self._cache, self._roster, self._growth = cache, roster, growth

    def yield_to_priority(self) -> bool:
        """Preempts one request for a refused one of higher priority. False means: commit first."""
        refused = self.refused
        if refused and self._roster.requests.get(refused.id) is refused:
            lower = [each for each in self._victims() if each.priority < refused.priority]
            if lower and not self._end_parked():
                if self._roster.in_flight:
                    return False
                self._preempt(lower)
        self.refused = None
        return True

    def make_room(self) -> bool:
        """Gives each decoding request a place for its next token. False means: commit first."""
        for request in list(self._roster.running.values()):
            while (
                (lease := request.lease)
                and lease.assured == request.scheduled < request.last_position
                and not self._cache.grow(lease, request.scheduled + 1)
            ):
                if self._roster.in_flight:
                    return False
                self._growth.preempted()
                self._preempt(self._victims() or [request])
        return True

    def free_idle_pages(self) -> bool:
        """For when nothing could be planned. Returns whether some have become ordinary cache."""
        return self._end_parked() or self._release_session()

    def _end_parked(self) -> bool:
        """One gives way to a refused request of higher priority."""
        refused = self.refused
        if not (refused and self._roster.has_slot):
            return False
        last = min(reversed(self._roster.parked()), key=lambda each: each.priority, default=refused)
        if last.priority < refused.priority:
            self._roster.end(last)
        return last.priority < refused.priority

    def _release_session(self) -> bool:
        """One gives way if a request lacks pages that the end of no step or request would bring."""
        roster = self._roster
        if roster.in_flight:
            return False
        is_only_waiting = 0 < len(roster.waiting) == len(roster.requests)
        is_stuck = is_only_waiting or any(each.is_runnable for each in roster.running.values())
        return is_stuck and roster.publisher.sessions.release_oldest()

    def _victims(self) -> list[Request]:
        """Another worker may be waiting to pull from a held request."""
        running = self._roster.running.values()
        return [each for each in running if each.is_runnable and not each.hold]

    def _preempt(self, victims: Sequence[Request]) -> None:
        """Takes back the pages of the lowest priority's request that is cheapest to recompute."""
        victim = min(reversed(victims), key=lambda each: (each.priority, _recompute_cost(each)))
        self._roster.requeue(victim)
        victim.preemptions += 1
        self.count += 1


def _recompute_cost(request: Request) -> int:
    """The tokens that it would lose. Pages that another request has too stay where they are."""
    assert request.lease
    return request.scheduled - request.lease.shared_tokens()
