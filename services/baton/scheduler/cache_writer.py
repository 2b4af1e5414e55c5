"""Inserts the KV that requests have computed into the prefix cache, and pins it for sessions.

A *snapshot* is the saved state of a sliding-window or recurrent model at one position.
"""

from collections.abc import Collection, Sequence

from baton.cache.block_table import BlockTable
from baton.cache.host.tier import HostTier
from baton.cache.manager import KVCacheManager, Reservation
from baton.cache.sessions import SessionLeases
from baton.cache.sizing import SNAPSHOT_MARGIN
from baton.cache.tree_node import StateSnapshot
from baton.scheduler.queue import MIN_SHARED_TOKENS, WaitingQueue
from baton.scheduler.request import Request
from baton_common.cache_namespace import in_namespace
from baton_common.settings import EngineSettings


class PrefixCacheWriter:
    """Decides when a request's KV enters the radix tree. Only committed positions ever do.

    It writes no KV itself, and only inserts references to the pages that steps have filled.

    A prompt is inserted chunk by chunk, and the output when the request stops running. A model
    with window or recurrent state can resume only from a snapshot of that state, so its prompts are
    inserted only at the positions that `on_admitted` chooses.
    """

    def __init__(
        self, cache: KVCacheManager, host: HostTier | None, settings: EngineSettings
    ) -> None:
        self.sessions = SessionLeases(cache.pools, settings.session_pool_share)
        # Requests that have stopped running, but whose recurrent state a step in flight is still
        # overwriting. They are inserted once that step is committed.
        self.awaiting_insert: dict[Request, BlockTable] = {}
        self._cache = cache
        self._host = host
        self._enabled = not settings.disable_radix_cache
        self._saves_snapshots = self._enabled and cache.tree.needs_snapshots

    def on_admitted(
        self, request: Request, reservation: Reservation, waiting: WaitingQueue
    ) -> None:
        """Chooses where to save snapshots: at the prompt's end, and where other prompts diverge."""
        common_length = reservation.match.common_length
        request.num_tokens_in_tree = reservation.num_shared_page_tokens
        request.unmarked_draft_kv = None
        # Tokens evicted since a preemption lost their use count, so count them again on insertion.
        if request.num_tokens_counted is not None:
            request.num_tokens_counted = min(request.num_tokens_counted, common_length)
        if request.session:
            self.sessions.release(request.session)  # the request's own lease covers those pages
        if not self._saves_snapshots:
            return
        end, num_cached = request.num_prompt_tokens, reservation.num_hit_tokens
        if request.pull_source:
            request.snapshot_positions = [end]
            return
        positions = {common_length, waiting.first_branch_point(request, num_cached), end}
        if end - SNAPSHOT_MARGIN >= MIN_SHARED_TOKENS:
            positions.add(end - SNAPSHOT_MARGIN)
        request.snapshot_positions = sorted(n for n in positions if n > num_cached)

    def on_computed(self, request: Request, end: int) -> None:
        """Records that the request has KV up to `end`, and inserts whatever is now due."""
        table = request.block_table
        assert table
        request.committed_end, request.pull_reservation = end, None
        while request.snapshot_positions and request.snapshot_positions[0] <= end:
            self._insert(request, table, request.snapshot_positions.pop(0))
        if request.num_tokens_in_tree < request.num_prompt_tokens and not self._saves_snapshots:
            self._insert(request, table, end)
        # Only bounded (sliding-window and recurrent) groups free pages as the request advances.
        if end <= table.last_bounded_end:
            table.trim(end)

    def on_left_running(self, request: Request, *, is_in_flight: bool) -> None:
        """Inserts all that the request has computed, now or after its step in flight."""
        table = request.block_table
        assert table
        if not is_in_flight:  # otherwise the end is not known yet, since drafts may be rejected
            table.freeze_state(request.scheduled_end)
        if self._insert(request, table, request.committed_end):
            self._pin_for_session(request, request.committed_end)
        elif is_in_flight and self._enabled:
            self.awaiting_insert[request] = table

    def on_late_result(self, request: Request, end: int, tokens: Sequence[int]) -> None:
        """Takes a span's result for a request that stopped running while the step was running.

        `tokens` are the span's accepted drafts and its sample, and `end` includes those drafts.
        """
        if request not in self.awaiting_insert:
            return
        if request.num_tokens + len(tokens) == end + 1:
            for token in tokens:
                request.append(token)  # the steps in flight have used it as their input
        if end == request.scheduled_end:
            (table := self.awaiting_insert.pop(request)).freeze_state(end)
            if self._insert(request, table, end):
                self._pin_for_session(request, end)

    def close_sessions(
        self, router_id: int, name: str | None, requests: Collection[Request]
    ) -> None:
        """Unpins one session of a router, or all of them if `name` is None.

        Requests that are still running in such a session will pin nothing when they finish.
        """
        for request in (*requests, *self.awaiting_insert):
            if (key := request.session) and key[0] == router_id and name in (None, key[1]):
                request.session = None
        for key in self.sessions if name is None else [(router_id, name)]:
            if key[0] == router_id:
                self.sessions.release(key)

    def flush(self, namespace: str | None = None) -> None:
        """Drops the cached prefixes and the sessions' KV of one namespace, or of all."""
        for key in self.sessions:
            if in_namespace(key[1], namespace):
                self.sessions.release(key)
        for request in list(self.awaiting_insert):
            if in_namespace(request.cache_salt, namespace):
                del self.awaiting_insert[request]
        self._cache.tree.clear(namespace)
        if self._host:
            self._host.clear(namespace)

    def _insert(self, request: Request, table: BlockTable, n: int) -> bool:
        """Inserts the first `n` tokens. Returns False if the state to resume there is missing."""
        request.num_tokens_in_tree = max(request.num_tokens_in_tree, n)
        if not self._enabled:
            return False
        snapshot = None
        if self._saves_snapshots:
            snapshot = StateSnapshot.capture(self._cache.groups, table.page_ranges(n), n)
            # Until a pulled request has run, some KV cache groups have fewer than `n` positions.
            if snapshot is None or request.pull_reservation:
                return False
        request.mark_draft_kv(self._cache.draft_kv, table)
        tokens, host = request.token_buffer[:n], self._host
        self._cache.tree.insert(tokens, request.cache_salt, table.pages, snapshot)
        self._count_use(request, n)
        if host and (n >= request.num_prompt_tokens - SNAPSHOT_MARGIN or not host.has_recurrence):
            host.on_computed(tokens, request.cache_salt, request.priority)
        return True

    def _count_use(self, request: Request, n: int) -> None:
        """Tells the eviction policy of one use of each token, however often it is inserted."""
        tree = self._cache.tree
        prefix = request.token_buffer[:n], request.cache_salt, request.priority
        if request.is_prefix_fetch:  # the request that it fetches for will count the use
            tree.extend_use(*prefix, n)
        elif request.num_tokens_counted is not None:
            tree.extend_use(*prefix, request.num_tokens_counted)
            request.num_tokens_counted = max(request.num_tokens_counted, n)
        # Counting waits for the whole prompt, so that its chunks grow a single leaf, or until the
        # request has left `running`, which makes its `req_index` negative.
        elif n >= request.num_prompt_tokens or request.req_index < 0:
            tree.record_use(*prefix)
            request.num_tokens_counted = n

    def _pin_for_session(self, request: Request, n: int) -> None:
        """Pins the KV to resume at `n` and, if there is room, just before the prompt's end.

        The second serves a next turn that drops the output, or that rewrites the end of the prompt.
        """
        if not request.session:
            return
        for ends in [n, request.num_prompt_tokens - SNAPSHOT_MARGIN], [n]:
            kv = self._cache.tree.pages_to_pin(request.token_buffer[:n], request.cache_salt, ends)
            if self.sessions.pin(request.session, kv):
                return
