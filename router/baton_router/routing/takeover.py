"""Moves prompts that wait on prefill workers to decode workers with spare time.

Such a *takeover* happens only under `--disaggregate auto`, and only before the prefill worker has
admitted the prompt, so no work is lost. A prompt never moves back. Each router moves only its own.
"""

import asyncio
from collections.abc import Sequence

from baton_router.routing.disaggregation import has_spare_time, least_busy_worker
from baton_router.routing.generation import Attempt
from baton_router.routing.placement import Placer
from baton_router.routing.worker_handle import WorkerHandle
from baton_router.routing.worker_model import ClusterModel

INTERVAL_SECONDS = 0.02  # between two rounds
MAX_PROMPTS_PER_ROUND = 16  # that are examined in full, which bounds the router's work
# A prompt moves only if its predicted wait shrinks to this fraction, so that noise moves none.
MAX_WAIT_RATIO = 0.8


class Takeovers:
    """Looks for prompts to move, in rounds that the workers' reports trigger."""

    def __init__(self, placer: Placer) -> None:
        self.count = 0  # of the prompts that have moved
        self._placer = placer
        self._is_round_due = False
        self._prompts_left = 0  # that the current round may examine

    def on_report(self) -> None:
        """Schedules a round, because a worker's load may have changed."""
        if self._placer.is_auto and not self._is_round_due:
            self._is_round_due = True
            asyncio.get_running_loop().call_later(INTERVAL_SECONDS, self._run_round)

    def _run_round(self) -> None:
        self._is_round_due, self._prompts_left = False, MAX_PROMPTS_PER_ROUND
        queued = [w for w in self._placer.workers if w.waiting and w.info.role == "prefill"]
        if not queued:
            return
        models = self._placer.models()
        spare = {
            fingerprint: [w for w in workers if has_spare_time(models[w], 0)]
            for fingerprint, workers in self._placer.decode_workers.items()
        }
        for prefill in sorted(queued, key=lambda w: models[w].queue_seconds(), reverse=True):
            decoders = spare.get(prefill.info.fingerprint)
            while decoders and self._move_one(prefill, decoders, models):
                self.count += 1

    def _move_one(
        self, prefill: WorkerHandle, decoders: Sequence[WorkerHandle], models: ClusterModel
    ) -> bool:
        """Moves the first prompt in the queue that gains by it. Returns whether there was one."""
        if not self._prompts_left:
            return False
        least_busy = least_busy_worker([models[worker] for worker in decoders])
        assert least_busy
        source, target = models[prefill], models[least_busy]
        for id, work, position in prefill.prompts.own_prompts(source.step):
            if id not in prefill.waiting:
                continue
            attempt = prefill.listeners[id]
            assert isinstance(attempt, Attempt)
            if not (position.seconds_ahead and attempt.owner.may_move):
                continue
            max_seconds = MAX_WAIT_RATIO * source.first_token_seconds(work, position)
            if target.step.span_seconds(*attempt.placement.uncached_span) >= max_seconds:
                continue  # This bound is much cheaper than the full prediction.
            self._prompts_left -= 1
            if attempt.owner.try_move(least_busy, max_seconds):
                return True
            if not self._prompts_left:
                break
        return False
