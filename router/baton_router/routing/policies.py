"""The routing policies of `--router-policy`. Each chooses one worker from a list of candidates."""

import functools
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from baton_router.routing.cost_model import WORK_WEIGHT, RoutingCosts
from baton_router.routing.worker_handle import WorkerHandle

# Two costs are tied if they differ by less than this fraction of the work for the whole prompt.
TIE_FRACTION = 0.1
# `least_loaded` counts each request as this many tokens, on top of the tokens waiting for prefill.
TOKENS_PER_REQUEST = 128

Candidates = Sequence[WorkerHandle]


class RoutingPolicy(Protocol):
    """Chooses a worker for one stage of a request."""

    def choose(self, workers: Candidates, costs: RoutingCosts, for_decode: bool) -> WorkerHandle:
        """Returns the worker that computes the prompt, or with `for_decode` the decode worker."""


class CacheAwarePolicy:
    """Chooses the lowest predicted cost.

    Near-ties go to the longest cached prefix, and then to the most free pages, which spreads new
    prefixes. For prefill, if tied workers have over half of the prompt cached, the first is chosen.
    """

    def choose(self, workers: Candidates, costs: RoutingCosts, for_decode: bool) -> WorkerHandle:
        if len(workers) == 1:
            return workers[0]
        cost = functools.cache(costs.handoff_and_decode_cost if for_decode else costs.total_cost)
        length, best = costs.prompt.length, min(workers, key=cost)
        full_work = costs.models.typical_step.span_seconds(0, length)
        if for_decode:
            full_work = costs.models[best].transfer_seconds(length)
        max_cost = cost(best) + TIE_FRACTION * WORK_WEIGHT * full_work

        def tie_break_key(worker: WorkerHandle) -> tuple[int, float, int]:
            """Ranks by how many such prompts fit in free pages, then by cost, then by past use."""
            num_fitting = max(0, worker.load.free_tokens - worker.prompts.num_own_tokens) // length
            return -num_fitting, cost(worker), worker.assigned_tokens

        tied = [worker for worker in workers if cost(worker) <= max_cost]
        # Prefer the workers that have the prefix. Even a cheap fetch would cache it a second time.
        cached = functools.cache(costs.hit_after_pulls if for_decode else costs.hit_with_inflight)
        longest = max(map(cached, tied))
        holders = [worker for worker in tied if cached(worker) >= longest - TIE_FRACTION * length]
        if longest > length / 2 and not for_decode:
            return holders[0]  # Keep to one holder, so that the other copies get evicted.
        return min(holders, key=tie_break_key)


class LeastLoadedPolicy:
    """Chooses the worker with the fewest requests and waiting prompt tokens, from all routers."""

    def choose(self, workers: Candidates, costs: RoutingCosts, for_decode: bool) -> WorkerHandle:
        return min(workers, key=lambda w: w.total_backlog + TOKENS_PER_REQUEST * w.num_requests)


class RoundRobinPolicy:
    """Chooses the workers in turn."""

    def __init__(self) -> None:
        self._counter = count()

    def choose(self, workers: Candidates, costs: RoutingCosts, for_decode: bool) -> WorkerHandle:
        return workers[next(self._counter) % len(workers)]


ROUTING_POLICIES: dict[str, type[RoutingPolicy]] = {
    "cache_aware": CacheAwarePolicy,
    "least_loaded": LeastLoadedPolicy,
    "round_robin": RoundRobinPolicy,
}
