"""The router's health and draining state, which the HTTP and gRPC servers share."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from baton_router.errors import RequestError
from baton_router.routing.worker_pool import WorkerPool

_PARTNER_ROLES = {"prefill": "decode", "decode": "prefill"}
# A role that has lost a worker is expected back for this long, as in the alert `BatonRoleLost`.
_ROLE_EXPECTED_SECONDS = 3600


class RouterHealth:
    """Reports whether the router can serve, and tracks accepted requests so that it can drain."""

    def __init__(
        self, worker_pool: WorkerPool, expected_workers: int, own_workers: Collection[str] = ()
    ) -> None:
        """The router is unhealthy until `expected_workers` have joined for the first time.

        If `own_workers` has addresses, only the workers at those addresses are counted.
        """
        self._worker_pool = worker_pool
        self._num_expected = expected_workers  # set to 0 once they have all joined
        self._own_workers = own_workers
        self._is_draining = False
        self._num_accepted = 0
        self._idle = asyncio.Event()

    def is_healthy(self) -> bool:
        """Whether the router accepts requests, and has the workers to serve them."""
        if self._num_expected and self._num_joined() >= self._num_expected:
            self._num_expected = 0
        return self.is_ready() and not self._num_expected and self._worker_pool.can_serve()

    def is_ready(self) -> bool:
        """Whether the router accepts requests, even if it has no workers."""
        return not self._is_draining

    def missing_roles(self) -> list[str]:
        """Returns the roles that should have a ready worker, and have none.

        A role is expected if it has recently lost a worker, or if a worker of the other role needs
        it for handoffs. Only a worker with the same KV fingerprint can take part in those.
        """
        pool, oldest = self._worker_pool, time.time() - _ROLE_EXPECTED_SECONDS
        ready = {(w.info.role, w.info.fingerprint) for w in pool.handles if not w.is_draining}
        partners = {(_PARTNER_ROLES.get(role, role), fingerprint) for role, fingerprint in ready}
        lost = {loss.role for loss in pool.recent_losses if loss.time > oldest}
        return sorted({role for role, _ in partners - ready} | (lost - {role for role, _ in ready}))

    def unavailable_error(self) -> RequestError:
        """Returns the 503 that explains why `is_healthy` is false."""
        if self._is_draining:
            return RequestError(503, "shutting_down", "This router is shutting down.")
        return RequestError(503, "no_workers", "The workers are not ready.")

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Counts a request from before its body is read until its response is written.

        It raises a 503 if the router is draining.
        """
        if self._is_draining:
            raise self.unavailable_error()
        self._num_accepted += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._num_accepted -= 1
            if not self._num_accepted:
                self._idle.set()

    async def drain(self) -> None:
        """Refuses new requests, and returns once the accepted ones have ended."""
        self._is_draining = True
        if self._num_accepted:
            await self._idle.wait()

    def _num_joined(self) -> int:
        addresses = [worker.address for worker, *_ in self._worker_pool.workers]
        return sum(not self._own_workers or address in self._own_workers for address in addresses)
