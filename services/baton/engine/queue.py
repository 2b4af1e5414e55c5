"""The requests that wait for pages, and the order in which they get them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from baton.cache.tree import RadixTree
from baton.engine.request import Request

# How many later arrivals may go ahead of a request before it goes first, whatever its prefix.
MAX_OVERTAKES = 32
# Fewer shared tokens than this are cheaper to compute twice than to wait a step for.
WORTH_WAITING_TOKENS = 16


@dataclass(slots=True)
class _Entry:
    request: Request
    due: int  # the count of admissions at which it has waited long enough
    cached: int = 0
    cached_at: int = -1  # the tree's count of insertions when `cached` was looked up


class WaitingQueue:
    def __init__(self, tree: RadixTree, *, longest_prefix_first: bool, reuse: bool) -> None:
        self._tree = tree
        self._longest_prefix_first = longest_prefix_first
        self._reuse = reuse
        self._entries: dict[str, _Entry] = {}
        self._admissions = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, request: Request) -> None:
        """A preempted request is due at once: its client is in the middle of an answer."""
        patience = 0 if request.preemptions else len(self._entries) + MAX_OVERTAKES
        self._entries[request.id] = _Entry(request, self._admissions + patience)

    def remove(self, request: Request, *, admitted: bool) -> None:
        del self._entries[request.id]
        self._admissions += admitted

    def candidates(self, running: Iterable[Request]) -> Iterator[Request]:
        """In the order of admission. The caller admits each one that it gets, or stops.

        A request sits out while another is producing KV that it could reuse.
        """
        producing = [other for other in running if other.computed < other.prompt_length]
        for entry in self._entries.values():
            if entry.cached_at != self._tree.insertions:
                entry.cached = self._tree.match(entry.request.reusable, entry.request.salt).length
                entry.cached_at = self._tree.insertions
        for entry in sorted(self._entries.values(), key=self._rank):
            if not (self._reuse and any(_will_extend(other, entry) for other in producing)):
                yield entry.request
                producing.append(entry.request)

    def _rank(self, entry: _Entry) -> tuple[int, int]:
        """Ties stay in the order of arrival."""
        if entry.due <= self._admissions:
            return 0, entry.due if self._longest_prefix_first else -entry.request.preemptions
        return 1, -entry.cached if self._longest_prefix_first else 0


def _will_extend(other: Request, entry: _Entry) -> bool:
    n = entry.cached + WORTH_WAITING_TOKENS
    request = entry.request
    return (
        other.computed < n <= min(other.prompt_length, request.prompt_length)
        and other.hashes[n - 1] == request.hashes[n - 1]
    )
