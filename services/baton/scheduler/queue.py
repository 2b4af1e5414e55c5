"""The waiting queue, which decides the order in which requests are admitted.

A *call* is one API call. It has a request for each of the `n` samples of each of its prompts, and
the requests of one prompt are *siblings*. If every call has one request, the rules below amount to
the order of `--schedule-policy`, with aging.

Waiting time is counted in admissions, not in seconds. A *round* is as many admissions as there are
other calls waiting, which is how long a call would wait if all took turns. A call in the queue is:

- *new* until one of its requests is admitted, and *served*, meaning partly admitted, after that;
- *aged* once it has waited for a round plus `MAX_OVERTAKES` if it is new, or for a round since its
  last admission if it is served;
- *starved* if it is partly running and overdue for more: some of its requests have pages, and the
  next has waited for a round plus `MAX_OVERTAKES`. A call that has no pages is never starved,
  however long it waits. It is only aged.

Requests are admitted in this order, where each rule breaks the ties of the one before:

1. Higher priority first.
2. Fair share: first the request whose call has the fewest admitted requests. If call A has two
   running and call B has none, two of B's go before A's third. As an exception, one request of a
   starved call goes first, so that a stream of small calls cannot stall a large one.
3. Preempted requests first. Then aged calls, in queue order. Then new calls: in the order of
   `prefill_order.py`, or with `--schedule-policy lpm` by longest cached prefix. Then served calls,
   in queue order. So aging bounds how often a call can be overtaken. With `--schedule-policy fcfs`,
   every call counts as aged.

A prompt is admitted only in a step that has some budget for it, so that it holds no pages idly.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count
from operator import itemgetter

import numpy as np

from baton.cache.radix_tree import RadixTree
from baton.scheduler.prefill_policy import PromptLineup
from baton.scheduler.request import Request
from baton_common.settings import EngineSettings

MAX_OVERTAKES = 32
# A shorter shared prefix than this is cheaper to compute twice than to wait a step for.
MIN_SHARED_TOKENS = 16
# Every step ranks the waiting prompts, but only this many of one call. The rest go behind them all.
MAX_RANKED_PER_CALL = 8
_PREEMPTED, _AGED, _NEW, _ALREADY_SERVED = range(4)  # the classes of rule 3, in order


@dataclass(slots=True)
class _Call:
    """A call with waiting requests. It moves to the back whenever one of them is admitted."""

    position: int  # in the queue; lower is earlier
    aged_at: int  # the queue's number of admissions at which the call is aged
    starved_at: int  # and at which it is starved
    num_waiting: int = 0
    was_served: bool = False


@dataclass(slots=True)
class _Entry:
    """A waiting request, with the length of its cached prefix."""

    request: Request
    call: _Call
    num_cached_tokens: int = 0
    tree_version: int = -1  # the tree's `num_insertions` when the prefix was last matched
    was_blocked: bool = False  # whether it has been at the front, and found no room

    @property
    def needs_prefill(self) -> bool:
        return not self.request.pull_source and self.num_cached_tokens < self.request.num_tokens - 1


class WaitingQueue:
    """The requests that wait for pages.

    Its methods take `num_admitted`, which counts the requests of each call that have pages.
    """

    def __init__(self, tree: RadixTree, settings: EngineSettings) -> None:
        self._tree = tree
        self._is_fcfs = settings.schedule_policy == "fcfs"
        self._is_caching = not settings.disable_radix_cache
        self._entries: dict[str, _Entry] = {}
        self._calls: dict[str, _Call] = {}
        self._positions = count()
        self._num_admissions = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, request: Request) -> None:
        if not (call := self._calls.get(request.call_id)):
            aged_at = self._num_admissions + len(self._calls) + MAX_OVERTAKES
            call = self._calls[request.call_id] = _Call(next(self._positions), aged_at, aged_at)
        if request.was_admitted:  # a preempted request was ahead of all that are waiting
            call.starved_at = min(call.starved_at, self._num_admissions + MAX_OVERTAKES)
        call.num_waiting += 1
        self._entries[request.id] = _Entry(request, call)

    def remove(self, request: Request, *, admitted: bool) -> None:
        call = self._entries.pop(request.id).call
        self._num_admissions += admitted
        call.num_waiting -= 1
        if not call.num_waiting:
            del self._calls[request.call_id]
        elif admitted:
            call.position, call.was_served = next(self._positions), True
            call.aged_at = self._num_admissions + len(self._calls) - 1
            call.starved_at = call.aged_at + MAX_OVERTAKES

    def is_starved(self, call_id: str, num_admitted: Mapping[str, int]) -> bool:
        """Returns whether a call with some requests admitted has waited too long for another."""
        return call_id in num_admitted and self._calls[call_id].starved_at <= self._num_admissions

    def cached_length(self, request: Request) -> int:
        """Returns the request's cached prefix as of its last match, or 0 if it is not waiting."""
        return entry.num_cached_tokens if (entry := self._entries.get(request.id)) else 0

    def mark_blocked(self, request: Request) -> None:
        """Lets a request that found no room keep its claim, even in steps without budget for it."""
        self._entries[request.id].was_blocked = True

    def prompts(self, num_admitted: Mapping[str, int]) -> Iterator[tuple[Request, int, int]]:
        """Yields the prompts to rank: each request, with its turn and its cached length."""
        self._match_prefixes()
        num_ahead: dict[str, int] = {}
        for entry in self._entries.values():
            request = entry.request
            ahead = num_ahead.get(request.call_id, 0)
            num_ahead[request.call_id] = ahead + 1
            if ahead < MAX_RANKED_PER_CALL and entry.needs_prefill:
                turn = num_admitted.get(request.call_id, 0) + ahead
                yield request, turn, max(entry.num_cached_tokens, request.tier_match_lengths[-1])

    def candidates(
        self,
        *,
        running: Iterable[Request],
        awaiting_insert: Collection[Request],
        num_admitted: Mapping[str, int],
        lineup: PromptLineup,
        starved_first: bool,
    ) -> Iterator[Request]:
        """Yields requests in order of admission. The caller must admit each one, or stop.

        A request is skipped if it has a prompt to compute and the step has no budget for it.
        It is also skipped while another request is producing KV that it could reuse: one that is
        `running`, or one in `awaiting_insert`, whose output is about to be cached. No request
        passes a skipped one of higher priority.
        """
        producers = [each for each in running if each.num_tokens_in_tree < each.num_prompt_tokens]
        self._match_prefixes()
        skipped: Request | None = None
        for entry in self._in_order(num_admitted, lineup.places, starved_first):
            request = entry.request
            if skipped and skipped.priority > request.priority:
                return
            has_claim = entry.was_blocked or request.was_admitted
            has_room = has_claim or not entry.needs_prefill or lineup.has_room(request)
            if has_room and not self._should_wait(entry, producers, awaiting_insert):
                yield request
                producers.append(request)
            else:
                skipped = skipped or request

    def first_branch_point(self, request: Request, num_cached_tokens: int) -> int:
        """Returns the first position at which a waiting prompt diverges from `request`'s, or 0.

        Only prompts that share enough uncached tokens to wait for `request` count.
        """
        points = []
        for other in (entry.request for entry in self._entries.values()):
            if request.shares_prefix(other, num_cached_tokens + MIN_SHARED_TOKENS):
                n = min(request.num_prompt_tokens, other.num_prompt_tokens - 1)
                is_equal = request.prompt_hashes[:n] == other.prompt_hashes[:n]
                points.append(np.count_nonzero(is_equal))
        return int(min(points, default=0))

    def _match_prefixes(self) -> None:
        """Updates each entry's cached length, if the tree has grown since it was matched."""
        for entry in self._entries.values():
            if entry.tree_version != self._tree.num_insertions:
                request, is_pulled = entry.request, entry.request.pull_source is not None
                entry.num_cached_tokens = self._tree.match_length(
                    request.reusable_tokens, request.cache_salt, ignore_snapshots=is_pulled
                )
                entry.tree_version = self._tree.num_insertions

    def _should_wait(
        self, entry: _Entry, producers: Iterable[Request], awaiting_insert: Iterable[Request]
    ) -> bool:
        """Returns whether another request is about to cache KV that the entry can reuse."""
        if any(entry.request.shares_prefix(r, r.num_prompt_tokens) for r in awaiting_insert):
            return True
        return self._is_caching and any(self._is_useful(each, entry) for each in producers)

    def _is_useful(self, producer: Request, entry: _Entry) -> bool:
        """Returns whether `producer` will cache enough of the entry's prompt to be worth a wait."""
        request, min_shared = entry.request, entry.num_cached_tokens + MIN_SHARED_TOKENS
        num_reusable = len(request.reusable_tokens)
        # Siblings wait for each other however short their prompt is.
        may_be_siblings = request.sampling.sample_index != producer.sampling.sample_index
        can_reuse = request.pull_source or not self._tree.needs_snapshots
        if may_be_siblings and can_reuse and entry.num_cached_tokens < num_reusable:
            min_shared = min(min_shared, num_reusable)
        # Pulled KV is cached only after the whole pull. That wait is worthwhile only if the entry
        # shares at least half of the tokens that are being pulled.
        if producer.pull_source:
            halfway = (producer.scheduled_end + producer.num_prompt_tokens) // 2
            min_shared = max(min_shared, halfway)
        elif producer.snapshot_positions:  # likewise, nothing is cached before its next snapshot
            halfway = (producer.num_tokens_in_tree + producer.snapshot_positions[0]) // 2
            min_shared = max(min_shared, halfway)
        return (
            (not request.prompt_logprob_positions or min_shared <= num_reusable)
            and producer.num_tokens_in_tree < min_shared
            and request.shares_prefix(producer, min_shared)
        )

    def _in_order(
        self, num_admitted: Mapping[str, int], places: Mapping[Request, int], starved_first: bool
    ) -> list[_Entry]:
        """Sorts the entries by priority, then by turn, and then by `_sort_key`.

        A request's *turn* (not a chat turn) is its index in its call: the number of the call's
        requests that would have pages before it. If a call has two admitted, its waiting requests
        have turns 2, 3 and so on. The first waiting request of a starved call has turn -1.
        """
        entries = sorted(self._entries.values(), key=lambda entry: self._sort_key(entry, places))
        if len(self._calls) == len(entries) and num_admitted.keys().isdisjoint(self._calls):
            return entries  # every turn is 0
        turns: dict[str, Iterator[int]] = {}
        for call_id in self._calls:
            turns[call_id] = count(num_admitted.get(call_id, 0))
            if starved_first and self.is_starved(call_id, num_admitted):
                turns[call_id] = chain([-1], count(num_admitted[call_id] + 1))
        keyed = [(-e.request.priority, next(turns[e.request.call_id]), e) for e in entries]
        return [entry for _, _, entry in sorted(keyed, key=itemgetter(0, 1))]

    def _sort_key(self, entry: _Entry, places: Mapping[Request, int]) -> tuple[int, int, int, int]:
        """Orders requests by priority, and then by class. Ties keep their order of arrival."""
        priority, longest_first = -entry.request.priority, -entry.num_cached_tokens
        call = entry.call
        if entry.request.was_admitted:  # it was preempted, so its client is waiting in mid-stream
            return priority, _PREEMPTED, 0, 0
        if self._is_fcfs:
            return priority, _AGED, call.position, 0
        if call.aged_at <= self._num_admissions:
            return priority, _AGED, call.position, longest_first if call.was_served else 0
        # A served call has cached its own prompt. By prefix length, all its siblings would go next.
        if call.was_served:
            return priority, _ALREADY_SERVED, call.position, longest_first
        if places and entry.needs_prefill:
            return priority, _NEW, places.get(entry.request, len(places)), longest_first
        return priority, _NEW, -1, longest_first
