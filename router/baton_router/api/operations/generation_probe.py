"""The check behind `/health_generate`: whether the workers produce tokens."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

import numpy as np

from baton_common.cache_namespace import DEFAULT_NAMESPACE
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.api.state import ApiState
from baton_router.errors import RequestError
from baton_router.routing.interface import GenerationRequest

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20.0
REUSE_SECONDS = 1.0  # how long a result answers further probes
_POLL_SECONDS = 0.1
_NAME = "health_generate"
_REQUEST = GenerationRequest(
    tokens=np.zeros(1, np.int32),
    sampling=Sampling(top_p=1, repetition_penalty=1),
    max_tokens=2,  # The second token needs the KV handoff and a decode worker.
    force_handoff=True,
    cache_salt=DEFAULT_NAMESPACE + _NAME,
    priority=-(2**31),  # It never preempts a client's request.
    client_request_id=_NAME,
    namespace=DEFAULT_NAMESPACE,
)


class GenerationProbe:
    """Runs a tiny generation, which bypasses the router's request metrics and its trace.

    The route needs no key, so all callers share one generation, and its result for a while.
    """

    def __init__(self, state: ApiState) -> None:
        self._health, self._pipeline = state.health, state.pipeline
        self._task: asyncio.Task[RequestError | None] | None = None
        self._end_time = 0.0

    async def check(self) -> RequestError | None:
        """Returns the 503 that says why the workers produce no tokens, or None if they do."""
        if not self._health.is_healthy():
            return self._health.unavailable_error()
        if not self._task or (self._task.done() and monotonic() - self._end_time > REUSE_SECONDS):
            self._task = asyncio.create_task(self._run())
        return await asyncio.shield(self._task)

    async def _run(self) -> RequestError | None:
        try:
            await self._generate()
        except RequestError as error:
            log.warning("/health_generate failed: %s", error.message)
            # A worker's error text is only for the log, since the caller has shown no key.
            message = "The workers did not generate a token. The router's log has the cause."
            return RequestError(503, error.code, message)
        finally:
            self._end_time = monotonic()
        return None

    async def _generate(self) -> None:
        """Returns when the generation has finished, or when any client has received a token.

        The latter passes a cluster that is too busy to admit the generation.
        """
        deadline, num_tokens = monotonic() + TIMEOUT_SECONDS, self._num_client_tokens()
        generation = self._pipeline.worker_pool.start(_REQUEST, never_reject=True)
        try:
            while self._num_client_tokens() == num_tokens:
                with suppress(TimeoutError):
                    await asyncio.wait_for(generation.wait(), _POLL_SECONDS)
                if (output := generation.take()) and output.finish:
                    return
                if not self._health.is_healthy():
                    raise self._health.unavailable_error()
                if monotonic() > deadline:
                    message = f"No token arrived within {TIMEOUT_SECONDS:g} s."
                    raise RequestError(503, "worker_unresponsive", message)
        finally:
            generation.close()

    def _num_client_tokens(self) -> int:
        return int(self._pipeline.metrics.totals()["generation_tokens"])
