"""Runs one request on the workers, including the prefill-to-decode handoff and failover.

A `Generation` lasts as long as the request. An `Attempt` is its stay on one pair of workers. When a
worker fails, or a decode worker takes over its prompt, the generation starts another attempt.

A "worker" here is one *DP group*: a single data-parallel replica (vLLM's DP rank), and not the set
of all replicas as in torch. `dp_group_id` names the replica, and `worker_id` the whole worker that
it belongs to. Without `--dp-size`, a worker is a single replica.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import numpy as np

from baton_common import logs
from baton_proto.v1.worker_pb2 import (
    FINISH_BAD_GRAMMAR,
    FINISH_ERROR,
    FINISH_INTERRUPTED,
    FINISH_LENGTH,
    FINISH_NONE,
    Command,
    Logprobs,
    Peer,
    Release,
    RequestOutput,
    Sampling,
    StartDecode,
    StartHoldTimer,
    Submit,
    TransferStats,
)
from baton_router.errors import RequestError
from baton_router.routing.crash_isolation import (
    CRASHES_BEFORE_ISOLATION,
    MAX_ISOLATED_CRASHES,
    TOKENS_TO_CLEAR,
    CrashIsolation,
)
from baton_router.routing.draft_history import DraftHistory
from baton_router.routing.interface import (
    GenerationOutput,
    GenerationRequest,
    GenerationStats,
    GenerationTimings,
)
from baton_router.routing.placement import Placement, Placer, SessionAffinity
from baton_router.routing.worker_handle import WorkerHandle

log = logging.getLogger(__name__)

# Two separate mechanisms find a request that causes failures. If a step raised an error and the
# worker lives, the request is retried in *solo* steps, whose batch has no other request. If the
# worker was *lost*, which counts as a crash, the request may be *isolated* from other suspects, but
# still shares its steps with ordinary requests (see `crash_isolation.py`).
MAX_STEP_ERRORS = 2  # A request fails once it has been in this many failed steps without progress.
# A request from a failed step samples this many tokens in steps of its own. If those succeed, it
# was not the cause of the failure.
SOLO_TOKENS = 4


class Generation:
    """One request's output, as an async iterator of `GenerationOutput`.

    Tokens are buffered here, so a slow client does not hold up a worker.

    In a failover, the prompt plus the output so far become the prompt of a new attempt. Sampling
    noise depends only on the seed and the position, so given the same logits the new attempt
    samples what the old one would have. Recomputed logits can differ in their last bits, though.
    """

    def __init__(
        self,
        id: str,
        request: GenerationRequest,
        *,
        placer: Placer,
        isolation: CrashIsolation,
        clock: Callable[[], float],
        affinity: SessionAffinity | None,
        failover_timeout: float,
        on_close: Callable[["Generation"], None],
    ) -> None:
        """`failover_timeout` is how many seconds it waits each time that no worker can take it."""
        self.id = id
        self.stats = GenerationStats("", None)
        self.prompt_logprobs: list[Logprobs] = []  # complete before the first `GenerationOutput`
        self._request, self._placer, self._affinity = request, placer, affinity
        self._clock, self._failover_timeout, self._on_close = clock, failover_timeout, on_close
        self._output_tokens: list[int] = []
        self._unread = GenerationOutput()
        self._error: RequestError | None = None
        self._closed = False
        self._changed, self._logprobs_done = asyncio.Event(), asyncio.Event()
        self._attempt: Attempt | None = None
        self._num_attempts = 0
        # The open samples of its prompt, in order. They share this dict, and they move together.
        self._samples: dict[Generation, None] = {}
        self._is_failing_over = False  # whether the next attempt replaces one that failed
        self._kv_fingerprint: str | None = None  # of the latest attempt's workers
        self._failover_timer: asyncio.TimerHandle | None = None  # runs while it has no worker

        # The `worker_id` of each failed step that this request was in. The list is cleared once the
        # output has `_clear_failures_at` tokens.
        self._failed_on: list[str] = []
        self._clear_failures_at = 0
        self._isolation, self._call_id = isolation, request.call_id or id
        # How many workers died while running it since the output had `_length_at_crash` tokens.
        # After `CRASHES_BEFORE_ISOLATION` it is a *suspect*: it may be what crashes them.
        self._num_workers_lost = self._num_isolated_crashes = self._length_at_crash = 0

        self._start_time = clock()
        self._admit_time: float | None = None
        self._first_token_time: float | None = None
        self._attempt_token_time: float | None = None  # of the current attempt's first token
        self._kv_received_time: float | None = None
        self._end_time: float | None = None

    def start(self, *, never_reject: bool, sibling: "Generation | None") -> None:
        """Starts the first attempt. `WorkerPool.start` describes the arguments."""
        request = self._remaining_request()
        if sibling and sibling._attempt:
            self._samples = sibling._samples
            # The sibling caches the prompt, so this one computes only its last token.
            self._start_attempt(request, replace(sibling._attempt.placement, num_uncached_tokens=1))
        elif never_reject:
            self._place_or_wait(timeout_error="No worker became available")
        else:
            self._start_attempt(request, self._placer.place(request, self._affinity))
        self._samples[self] = None

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> GenerationOutput:
        await self.wait()
        if (output := self.take()) is None:
            raise StopAsyncIteration
        return output

    @property
    def num_unread_tokens(self) -> int:
        """How many tokens have arrived that `take` has not yet returned."""
        return len(self._unread.tokens)

    def free_buffers(self) -> None:
        """Frees the tokens, logprobs, logit bias and grammar of a closed generation."""
        self._output_tokens, self._unread, self.prompt_logprobs = [], GenerationOutput(), []
        self._request = replace(self._request, sampling=Sampling(), grammar=None)

    async def wait(self) -> None:
        """Waits until there are unread tokens, or the generation is closed."""
        while not (self._unread.tokens or self._closed):
            self._changed.clear()
            await self._changed.wait()

    async def wait_for_prompt_logprobs(self) -> None:
        """Waits until `prompt_logprobs` is complete, or the generation is closed."""
        await self._logprobs_done.wait()

    def take(self) -> GenerationOutput | None:
        """Returns the unread output. If there is none, it returns None or raises the failure."""
        if self._unread.tokens or self._unread.finish:
            output, self._unread = self._unread, GenerationOutput()
            return output
        if self._error:
            raise self._error
        return None

    def close(self) -> None:
        """Ends the generation, and aborts the request on any worker that still has it."""
        if self._closed:
            return
        self._closed = True
        self._samples.pop(self, None)
        self._end_time = self._clock()
        self._changed.set()
        self._logprobs_done.set()
        self._end_attempt()
        if self._failover_timer:
            self._failover_timer.cancel()
        self._on_close(self)
        self._forget_crashes()

    def timings(self) -> GenerationTimings:
        """Returns the time spent in each stage. A stage that has not ended counts until now."""
        now = self._clock() if self._end_time is None else self._end_time
        times = [self._start_time]
        for time in (self._admit_time, self._first_token_time, self._kv_received_time, now):
            # The decode worker can report the KV before the first token reaches the router.
            times.append(max(times[-1], now if time is None else time))
        return GenerationTimings(*(end - start for start, end in pairwise(times)))

    def try_place(self) -> None:
        """Starts a new attempt, if the generation needs one and a worker can take it."""
        if self._attempt or self._closed or self._is_held_by_isolation():
            return
        request = self._remaining_request()
        # Before there is any output, any weights will do. An upgrade may have replaced them.
        fingerprint = self._kv_fingerprint if self._output_tokens or self.prompt_logprobs else None
        placement = self._placer.try_place(request, self._affinity, fingerprint, self._failed_on)
        if placement:
            self.stats.num_failovers += self._is_failing_over
            self._start_attempt(request, placement)

    @property
    def may_move(self) -> bool:
        """Whether it is the first sample of a prompt that a decode worker may take over."""
        if not self._attempt or self is not next(iter(self._samples)):
            return False
        prefill = self._attempt.placement.prefill
        return all(sample._is_movable_from(prefill) for sample in self._samples)

    def try_move(self, offered: WorkerHandle, max_seconds: float) -> bool:
        """Moves all samples if `Placer.try_take_over` finds a worker. Returns whether it did."""
        assert self._attempt
        placement = self._placer.try_take_over(
            self._attempt.placement,
            self._attempt.max_tokens,
            self._affinity,
            num_samples=len(self._samples),
            offered=offered,
            max_seconds=max_seconds,
        )
        if not placement:
            return False
        for sample in self._samples:
            sample._end_attempt()
            sample._is_failing_over, sample.stats.was_taken_over = False, True
            sample._start_attempt(sample._remaining_request(), placement)
            placement = replace(placement, num_uncached_tokens=1)
        return True

    def on_output(self, worker: WorkerHandle, output: RequestOutput) -> None:
        """Handles an output of the current attempt: an error, admission, handoff or tokens."""
        if output.finish == FINISH_INTERRUPTED and output.error:  # It was in a step that failed.
            self._failed_on.append(worker.worker_id)
            self._clear_failures_at = len(self._output_tokens) + SOLO_TOKENS
        if output.finish == FINISH_ERROR or len(self._failed_on) == MAX_STEP_ERRORS:
            self._fail(500, "worker_error", f"Worker {worker.dp_group_id} failed: {output.error}")
            return
        if output.finish == FINISH_BAD_GRAMMAR:
            self._fail(400, "grammar_failed", f"The grammar failed: {output.error[:500]}")
            return
        if output.finish == FINISH_INTERRUPTED:
            self._fail_over(worker)
            return
        assert self._attempt
        placement, stats, generated = self._attempt.placement, self.stats, self._output_tokens
        # A worker sets `cached_tokens`, even to 0, to report that it has admitted the request.
        if output.HasField("cached_tokens") and worker is placement.prefill and not generated:
            self._on_admission(output)
        if output.HasField("transfer"):
            self._on_pull(placement.prefill, worker, output.transfer)
        tokens = output.tokens[:]  # A list is several times faster to iterate than protobuf's type.
        if not (tokens or output.finish):
            self.prompt_logprobs += output.prompt_logprobs
            return
        num_known = len(generated)
        if not generated:
            self._logprobs_done.set()
            generated += self._request.forced_prefix
            self._unread.tokens += self._request.forced_prefix
            stats.forced_positions += range(len(generated))
        if output.is_forced:
            stats.forced_positions += range(len(generated), len(generated) + len(tokens))
        if worker.zero_feature_counters or output.stats:
            stats.counters.update({**worker.zero_feature_counters, **output.stats})
        if num_known and worker.info.speculative_algorithm:
            stats.drafts = stats.drafts or DraftHistory()
            if num_proposed := output.stats.get("spec_draft_tokens"):
                stats.drafts.add(num_known, num_proposed, output.stats["spec_accepted_tokens"])
        generated += tokens
        if self._failed_on and len(generated) >= self._clear_failures_at:
            self._failed_on = []
        if self._num_workers_lost and len(generated) >= self._length_at_crash + TOKENS_TO_CLEAR:
            self._forget_crashes()
        self._unread.tokens += tokens
        self._unread.logprobs += output.logprobs[:]
        self._changed.set()
        if self._attempt_token_time is None:
            self._attempt_token_time = self._clock()
            if self._first_token_time is None:
                self._first_token_time = self._attempt_token_time
        if self._kv_received_time is None and placement.decode in (None, placement.prefill):
            self._kv_received_time = self._first_token_time  # There is no handoff.
        forcer = self._request.forcer
        if forcer and (forced := forcer.push(generated[num_known:])):
            self._force(num_known + forced.num_kept, forced.tokens)
        elif output.finish:
            self._unread.finish = output.finish
            stats.num_preemptions = output.preemptions
            self.close()

    def on_worker_lost(self, worker: WorkerHandle) -> None:
        """Fails over to other workers, unless this request appears to be what crashes them."""
        if not worker.is_draining:
            if not self._num_workers_lost:
                self._length_at_crash = len(self._output_tokens)
            self._num_workers_lost += 1
            if self._num_workers_lost == CRASHES_BEFORE_ISOLATION:
                self._isolation.add(self._call_id, self.try_place)
            elif self._num_workers_lost > CRASHES_BEFORE_ISOLATION:
                self._num_isolated_crashes += self._isolation.record_loss(self._call_id, worker)
        if self._num_isolated_crashes == MAX_ISOLATED_CRASHES:
            id, crashes = self._request.client_request_id, self._num_workers_lost
            log.error("stopping request %r, because %d workers died while running it", id, crashes)
            message = f"The request was stopped: {crashes} workers in a row failed on it."
            self._fail(500, "worker_error", message)
        else:
            self._fail_over(worker)

    def _force(self, position: int, tokens: Sequence[int]) -> None:
        """Replaces the unread output from `position` on, and continues with a new attempt."""
        output, unread, positions = self._output_tokens, self._unread, self.stats.forced_positions
        tokens = tokens[: self._request.max_tokens - position]
        unread_position = position - len(output) + len(unread.tokens)
        output[position:] = unread.tokens[unread_position:] = tokens
        positions[self.stats.num_forced_before(position) :] = range(position, len(output))
        if self.stats.drafts:
            self.stats.drafts.truncate(position)
        if self._request.sampling.HasField("top_logprobs"):  # A forced token is certain.
            num_top = min(1, self._request.sampling.top_logprobs)
            unread.logprobs[unread_position:] = [
                Logprobs(top_tokens=[token] * num_top, top_logprobs=[0] * num_top)
                for token in tokens
            ]
        if len(output) == self._request.max_tokens:
            unread.finish = FINISH_LENGTH
            self.close()
            return
        self._end_attempt()
        self._is_failing_over = False
        self._place_or_wait("No worker became available")

    def _on_admission(self, output: RequestOutput) -> None:
        """Records the cache hit that the prefill worker reports when it admits the request."""
        stats, offloaded = self.stats, output.host_hit_tokens + output.storage_hit_tokens
        # If the grammar forces the start of the output, those tokens were sent as part of the
        # prompt. The client did not send them, so they must not count as cached prompt tokens.
        stats.cached_tokens = min(output.cached_tokens, len(self._request.tokens))
        offloaded = max(0, offloaded - (output.cached_tokens - stats.cached_tokens))
        stats.host_tokens = min(output.host_hit_tokens, offloaded)
        stats.storage_tokens = offloaded - stats.host_tokens
        self._admit_time = self._clock()

    def _on_pull(self, prefill: WorkerHandle, decode: WorkerHandle, pull: TransferStats) -> None:
        now, pull = self._clock(), deepcopy(pull)  # A submessage keeps its whole parent alive.
        self._placer.pair_health.record(prefill, decode, pull)
        waited = 0 if self._attempt_token_time is None else now - self._attempt_token_time
        self.stats.handoffs.append((pull, waited))
        if self._kv_received_time is None:
            self.stats.transfer, self._kv_received_time = pull, now

    def _is_movable_from(self, prefill: WorkerHandle) -> bool:
        attempt, request = self._attempt, self._request
        if not (attempt and attempt.is_queued and attempt.placement.prefill is prefill):
            return False
        # A request that may have caused a failure is not carried to another worker's streams.
        is_suspect = self._failed_on or self._num_workers_lost
        return request.max_tokens > 0 and not (request.force_handoff or is_suspect)

    def _is_held_by_isolation(self) -> bool:
        is_suspect = self._num_workers_lost >= CRASHES_BEFORE_ISOLATION
        return is_suspect and not self._isolation.try_run(self._call_id)

    def _forget_crashes(self) -> None:
        was_suspect = self._num_workers_lost >= CRASHES_BEFORE_ISOLATION
        self._num_workers_lost = self._num_isolated_crashes = 0
        if was_suspect:
            self._isolation.remove(self._call_id, self.try_place)

    def _fail_over(self, worker: WorkerHandle) -> None:
        self._end_attempt()
        self._is_failing_over = True
        if not self._output_tokens:
            self._kv_received_time = self.stats.transfer = None
        self._place_or_wait(f"No worker took over the request from worker {worker.dp_group_id}")

    def _place_or_wait(self, timeout_error: str) -> None:
        """Starts an attempt now, or as soon as a worker can take it, unless that times out."""
        loop, timeout = asyncio.get_running_loop(), self._failover_timeout
        self._failover_timer = loop.call_later(timeout, self._on_timeout, timeout_error)
        self.try_place()

    def _on_timeout(self, reason: str) -> None:
        # The timeout applies to waiting for a worker, not to waiting behind other suspects.
        if self._placer.prefill_candidates and self._is_held_by_isolation():
            self._place_or_wait(reason)
        else:
            self._fail(503, "worker_lost", f"{reason} within {self._failover_timeout:g} s.")

    def _remaining_request(self) -> GenerationRequest:
        """Returns the request for the next attempt, whose prompt includes the output so far."""
        request, known_output = self._request, self._output_tokens or self._request.forced_prefix
        if not (known_output or self.prompt_logprobs):
            return request
        logprobs_start = request.prompt_logprobs_start + len(self.prompt_logprobs)
        return replace(
            request,
            tokens=np.concatenate([request.tokens, np.array(known_output, np.int32)]),
            max_tokens=request.max_tokens - len(known_output),
            prompt_logprobs_start=logprobs_start if logprobs_start < len(request.tokens) else 0,
        )

    def _start_attempt(self, request: GenerationRequest, placement: Placement) -> None:
        stats, prefill, decode = self.stats, placement.prefill, placement.decode
        self._kv_fingerprint, self._attempt_token_time = prefill.info.fingerprint, None
        if self._failover_timer:
            self._failover_timer.cancel()
        stats.prefill_worker, stats.prefill_dp_rank = prefill.worker_id, prefill.dp_rank
        if not self._output_tokens:
            stats.prefill_role = prefill.info.role
        if decode or not self._output_tokens:
            stats.decode_worker = decode.worker_id if decode else None
            stats.decode_dp_rank = decode.dp_rank if decode else None
        if self._affinity:
            self._affinity.begin_attempt(prefill, decode)
        submit = Submit(
            tokens=request.tokens.astype("<i4", copy=False).tobytes(),
            num_prior_output_tokens=len(request.tokens) - len(self._request.tokens),
            cache_salt=request.cache_salt,
            sampling=request.sampling,
            max_tokens=request.max_tokens,
            priority=request.priority,
            grammar=request.grammar,
            prompt_logprobs_start=request.prompt_logprobs_start,
            solo_tokens=SOLO_TOKENS if self._failed_on else 0,
            session=self._affinity.key if self._affinity else "",
            client_request_id=request.client_request_id,
            call_id=self._call_id,
        )
        # Each attempt has a new id, because a worker that timed out may still send old outputs.
        attempt_id = f"{self.id}.{self._num_attempts}"
        self._num_attempts += 1
        self._attempt = Attempt(attempt_id, submit, placement, self)
        logs.request_event(  # The log's word for a failover is "moved".
            "moved" if self._is_failing_over else "placed",
            request.client_request_id,
            attempt=attempt_id,
            prefill_worker=stats.prefill_worker,
            decode_worker=stats.decode_worker,
        )

    def _end_attempt(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.close()
            if self._output_tokens:
                self._placer.remember_decode_worker(attempt.placement)
            if self._affinity:
                self._affinity.end_attempt()

    def _fail(self, status: int, code: str, message: str) -> None:
        self._error = RequestError(status, code, message)
        logs.request_event("failed", self._request.client_request_id, status=status, code=code)
        self.close()


class Attempt:
    """Runs a request on one placement, and drives the handoff from prefill to decode.

    With two workers, the messages are:

    1. Prefill gets a `Submit` for one token, which tells it to hold the prompt's KV.
    2. When prefill has admitted the request, decode gets a `Submit` that tells it to pull that KV.
    3. When decode has admitted the request, prefill gets `StartHoldTimer`. The time limit for the
       pull runs from then, or from the end of the prefill if that is later.
    4. When prefill returns the first token, decode gets it in a `StartDecode`.
    5. When prefill has returned the token and decode's pull has ended, successfully or not, prefill
       gets a `Release`, which releases the held pages. With prefix caching, their KV stays cached.

    A worker reports an admission by setting `cached_tokens` in an output, and the end of its pull,
    successful or not, by setting `transfer`.

    Decode reserves pages only after prefill has. Otherwise each worker could hold pages while it
    waits for the other to find some, and they would deadlock.
    """

    def __init__(self, id: str, submit: Submit, placement: Placement, owner: Generation) -> None:
        """Submits the request to the prefill worker. `owner` gets the outputs of both workers."""
        self.placement, self.owner, self.max_tokens = placement, owner, submit.max_tokens
        self._id, self._submit = id, submit
        self._prefill = prefill = placement.prefill
        # The target of the handoff. Unlike `placement.decode`, it is also None if prefill decodes.
        self._decode = placement.decode if placement.decode is not prefill else None
        # The first is set when the prefill ends, even by an error or an abort, and the second when
        # the pull ends. The hold on prefill's pages is released once both are set.
        self._is_prefilled = self._must_release_prefill = False

        prefill.prompts.add(id, range(*placement.uncached_span))
        prefill.assigned_tokens += placement.num_uncached_tokens
        for worker in self._workers:
            worker.add_request(
                id, self, placement.prompt, submit.call_id, pulls=worker is not prefill
            )
        if placement.decode is prefill and submit.max_tokens > 1:
            prefill.add_to_decode_batch(id)
        prefill_submit = Submit(prefix_source=_as_peer(placement.prefix_source))
        prefill_submit.MergeFrom(submit)
        if self._decode:
            prefill_submit.max_tokens, prefill_submit.hold_kv = 1, True
        prefill.send(Command(attempt_id=id, submit=prefill_submit))

    @property
    def is_queued(self) -> bool:
        """Whether it waits for admission on a worker that is only to compute its prompt."""
        return self._id in self._prefill.waiting and self.placement.decode is not self._prefill

    def close(self) -> None:
        """Aborts the request, or ends its hold, on the workers that still have it."""
        self._end_prefill()
        for worker in reversed(self._workers):  # Decode goes first, or its pull would fail.
            self._release(worker)

    def on_output(self, worker: WorkerHandle, output: RequestOutput) -> None:
        """Advances the handoff, and passes the output on to the owner."""
        if output.HasField("cached_tokens"):  # The worker has admitted the request.
            self._on_admission(worker)
        self._must_release_prefill |= output.HasField("transfer")  # The pull has ended.
        if (output.tokens or output.finish) and not self._is_prefilled:
            self._end_prefill()
            if self._decode and output.finish == FINISH_LENGTH:
                output.finish = FINISH_NONE  # That was only prefill's own limit of one token.
                start = StartDecode(tokens=output.tokens)
                self._decode.send(Command(attempt_id=self._id, start_decode=start))
        if self._is_prefilled and self._must_release_prefill:
            self._must_release_prefill = False
            self._release(self._prefill)
        self.owner.on_output(worker, output)

    def on_worker_lost(self, worker: WorkerHandle) -> None:
        worker.remove_request(self._id)
        self.owner.on_worker_lost(worker)

    @property
    def _workers(self) -> list[WorkerHandle]:
        return [self._prefill, self._decode] if self._decode else [self._prefill]

    def _on_admission(self, worker: WorkerHandle) -> None:
        worker.waiting.pop(self._id, None)
        if worker is not self._prefill:
            self._prefill.send(Command(attempt_id=self._id, start_hold_timer=StartHoldTimer()))
        elif self._decode:
            submit = Submit(prefill_peer=_as_peer(worker))
            submit.MergeFrom(self._submit)
            submit.prompt_logprobs_start = 0  # The prefill worker returns those.
            self._decode.add_to_decode_batch(self._id)
            self._decode.send(Command(attempt_id=self._id, submit=submit))

    def _end_prefill(self) -> None:
        if not self._is_prefilled:
            self._is_prefilled = True
            self._prefill.prompts.remove(self._id)

    def _release(self, worker: WorkerHandle) -> None:
        """Aborts the request on the worker, or ends its hold. A finished request needs neither."""
        if worker.remove_request(self._id):
            worker.send(Command(attempt_id=self._id, release=Release()))


def _as_peer(worker: WorkerHandle | None) -> Peer | None:
    return Peer(id=worker.dp_group_id, address=worker.address) if worker else None
