"""Scores each worker for a request, for cache-aware routing.

A score, or *cost*, is a weighted sum of predicted times in seconds, and not a latency.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from baton_proto.prefix import DEVICE, HOST, STORAGE
from baton_router.routing.prefix_index import HashedPrompt
from baton_router.routing.worker_handle import WorkerHandle
from baton_router.routing.worker_model import ClusterModel

# The weight of *work*, which here is prefill and transfer time, but not decoding. It counts three
# times: it delays the request itself, it delays the requests queued behind it, and its result takes
# space in the cache.
WORK_WEIGHT = 3
# Caps the predicted output length, because few requests reach a `max_tokens` above this.
MAX_EXPECTED_OUTPUT_TOKENS = 256


@dataclass(frozen=True)
class RoutingCosts:
    """The cache hits and predicted costs of one request on each worker.

    There are several measures of a worker's cached prefix, all in tokens. Only `in_memory_len` is
    a true length: what a peer could fetch. `tier_discounted_hit` is an estimate of the prefill that
    the cache saves now, and the others of what it will save when the request is admitted.

    Only workers with the same fingerprint can exchange KV, so several results are per fingerprint.
    """

    prompt: HashedPrompt
    max_tokens: int
    workers: Sequence[WorkerHandle]
    allow_prefix_fetch: bool
    decode_workers: Mapping[str, Sequence[WorkerHandle]]  # by fingerprint
    models: ClusterModel
    _handoff_and_decode_costs: dict[WorkerHandle, float] = field(default_factory=dict)

    @cached_property
    def in_memory_len(self) -> dict[WorkerHandle, int]:
        """The prefix length in each worker's device or host memory. Peers can fetch that much."""
        return {worker: max(lengths[:STORAGE]) for worker, lengths in self._tier_lengths.items()}

    @cached_property
    def longest_prefix_holders(self) -> dict[str, WorkerHandle]:
        """By fingerprint, the least busy of the workers with the longest prefix in memory."""
        ascending = sorted(self.workers, key=lambda w: (self.in_memory_len[w], -w.num_requests))
        return {worker.info.fingerprint: worker for worker in ascending}

    def tier_discounted_hit(self, worker: WorkerHandle) -> int:
        """Returns the worker's cached prefix length, with slower tiers discounted by load time.

        Say that the device has 100 tokens and the host 300, and that loading a token takes 5% of
        the time of computing it. The result is then 100 + 0.95 * 200 = 290.
        """
        lengths = self._tier_lengths[worker]
        if len(lengths) == 1:
            return lengths[DEVICE]
        covered, effective = lengths[DEVICE], float(lengths[DEVICE])
        savings = self.models[worker].tier_savings()
        for length, saving in zip(lengths[HOST:], savings, strict=False):
            effective += max(0, length - covered) * saving
            covered = max(covered, length)
        return int(effective)

    def hit_with_inflight(self, worker: WorkerHandle) -> int:
        """Returns `tier_discounted_hit`, or the prefix shared with a prompt in flight if longer.

        A prompt in flight is one that this router has already given the worker to compute. It will
        be cached by the time that this one is admitted.
        """
        return max(self.tier_discounted_hit(worker), worker.computed_prefixes.match(self.prompt))

    def hit_with_fetch(self, worker: WorkerHandle) -> int:
        """Returns `hit_with_inflight`, or a peer's longer prefix if that is worth fetching."""
        fetched = self._longest_prefix(worker) if self.fetch_saving(worker) else 0
        return max(self.hit_with_inflight(worker), fetched)

    def hit_after_pulls(self, decode: WorkerHandle) -> int:
        """Returns `hit_with_inflight`, or the prefix shared with an earlier handoff if longer."""
        return max(self.hit_with_inflight(decode), decode.pulled_prefixes.match(self.prompt))

    def fetch_saving(self, worker: WorkerHandle) -> float:
        """Returns the seconds saved by fetching the longest prefix instead of computing it."""
        start, end = self._span_to_fetch(worker)
        if start >= end:
            return 0.0
        step = self.models[worker].step
        saved = step.span_seconds(start, end) - step.span_seconds(end, end)
        return max(0.0, saved - self._fetch_seconds(worker))

    def first_token_seconds(self, worker: WorkerHandle) -> float:
        """Returns the predicted time to the first token, if `worker` computes the prompt."""
        model = self.models[worker]
        work = model.step.span_seconds(self.hit_with_fetch(worker), self.prompt.length)
        fetch = self._fetch_seconds(worker) if self.fetch_saving(worker) else 0.0
        return fetch + model.first_token_seconds(work, model.position_for(work))

    def handoff_seconds(self, decode: WorkerHandle | None) -> float:
        """Returns the time to transfer the KV that `decode` will lack."""
        if not decode:
            return 0.0
        missing = self.prompt.length - self.hit_after_pulls(decode)
        return self.models[decode].transfer_seconds(missing)

    def total_cost(self, worker: WorkerHandle) -> float:
        """Returns the cost of the whole request if `worker` computes its prompt.

        The output is decoded on the cheapest decode worker if `worker` has the prefill role, and
        otherwise on `worker` itself.
        """
        model, length = self.models[worker], self.prompt.length
        work = model.step.span_seconds(self.hit_with_inflight(worker), length)
        if saving := self.fetch_saving(worker):
            # A fetched prefix may evict others, so its saving counts for less in a fuller cache:
            # all of it in an empty cache, and a quarter of it in one that is half full.
            free_fraction = worker.load.free_tokens / max(1, worker.info.pool_tokens)
            without_fetch = model.step.span_seconds(self.tier_discounted_hit(worker), length)
            work = min(work, without_fetch - saving * free_fraction**2)
        position = model.position_for(work)
        # It waits for the prompts ahead of it, and it delays each of those that it passes.
        waits = model.first_token_seconds(work, position) - work + position.num_behind * work
        is_prefill = worker.info.role == "prefill"
        # Each prompt that is queued, or held for its handoff, also competes for pages.
        num_prompts = worker.num_requests - worker.decode_batch[0] if is_prefill else 0
        waits += (num_prompts or worker.queue_length) * model.step.per_step
        remote_decode = is_prefill and self._min_decode_costs.get(worker.info.fingerprint)
        return waits + WORK_WEIGHT * work + (remote_decode or self._decode_cost(worker))

    def handoff_and_decode_cost(self, worker: WorkerHandle) -> float:
        """Returns the cost of transferring the prompt's KV to `worker` and decoding there."""
        if (cost := self._handoff_and_decode_costs.get(worker)) is None:
            cost = WORK_WEIGHT * self.handoff_seconds(worker) + self._decode_cost(worker)
            self._handoff_and_decode_costs[worker] = cost
        return cost

    def _decode_cost(self, worker: WorkerHandle) -> float:
        output_len = min(self.max_tokens, MAX_EXPECTED_OUTPUT_TOKENS)
        return self.models[worker].decode_cost(self.prompt.length, output_len)

    def _longest_prefix(self, worker: WorkerHandle) -> int:
        return self.in_memory_len[self.longest_prefix_holders[worker.info.fingerprint]]

    def _span_to_fetch(self, worker: WorkerHandle) -> tuple[int, int]:
        if not self.allow_prefix_fetch:
            return 0, 0
        own = max(self.in_memory_len[worker], self.tier_discounted_hit(worker))
        return own, self._longest_prefix(worker)

    def _fetch_seconds(self, worker: WorkerHandle) -> float:
        model, (start, end) = self.models[worker], self._span_to_fetch(worker)
        # A fetch takes one more round trip than a handoff, to ask the peer what it has.
        return model.per_transfer + model.transfer_seconds(end - start)

    @cached_property
    def _tier_lengths(self) -> dict[WorkerHandle, list[int]]:
        """The matched prefix length in each cache tier that a worker has, device first."""

        def match(worker: WorkerHandle) -> list[int]:
            tiers = range(1 + bool(worker.info.host_pool_tokens) + worker.info.has_storage)
            return [worker.prefix_index.match_length(self.prompt, tier) for tier in tiers]

        return {worker: match(worker) for worker in self.workers}

    @cached_property
    def _min_decode_costs(self) -> dict[str, float]:
        """The `handoff_and_decode_cost` of the cheapest decode worker, by fingerprint."""
        pools, cost = self.decode_workers.items(), self.handoff_and_decode_cost
        return {key: min(map(cost, workers)) for key, workers in pools if workers}
