"""Predicts with queueing models how many workers a load needs.

The time of a step comes from the `StepCost` that the workers report, and the part of it that goes
to prompts from `prefill_budget`, as in their schedulers. Each DP group is one server.

Workers draft only where that pays, so each prediction for decode workers is made both with the
drafts that they have had lately and with none, and the better one counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, exp, sqrt
from statistics import fmean
from typing import Self

from baton.cluster.planner.load import ClusterLoad
from baton.cluster.planner.observation import ObservedWorker, WorkCounters
from baton_common.draft_effect import NO_DRAFTS, DraftEffect
from baton_common.step_cost import HasLatencyTargets, StepCost, prefill_budget

ALLOWED_LATE_FRACTION = 0.1  # the targets are for the 90th percentile
# The models aim for half of that. The rest allows for the time that new workers take to start.
_MODEL_LATE_FRACTION = ALLOWED_LATE_FRACTION / 2
_Z_SCORE = 1.65  # that fraction of a normal distribution lies this many deviations above the mean
_MAX_SERVERS = 10_000  # bounds the search when a pool has almost stalled
_CATCH_UP_SECONDS = 30  # the time within which an existing queue should be cleared
_JITTER = 1.05  # a margin for varying step times, and for batches that are not evenly balanced
# A target that even a single request's step would miss is raised to this multiple of that step.
_MIN_TARGET_STEPS = 1.25


@dataclass(frozen=True)
class TypicalWorker:
    """The speed and the layout of a pool's workers."""

    cost: StepCost  # of one DP group
    dp_size: int
    max_prefill_tokens: int

    @classmethod
    def of(cls, workers: Sequence[ObservedWorker]) -> Self | None:
        """Returns the mean of the workers that report costs. One with few steps counts little."""
        costs = [each.step_cost.coefficients for each in workers if each.step_cost]
        weights = [1 + each.work.steps for each in workers if each.step_cost]
        if not costs:
            return None
        cost = StepCost(*(fmean(values, weights) for values in zip(*costs, strict=True)))
        return cls(cost, workers[0].dp_size, workers[0].max_prefill_tokens)

    def prompt_token_rate(self, load: ClusterLoad, decode_seconds: float, budget: float) -> float:
        """Returns the prompt tokens per second of a DP group whose steps use up their budget."""
        work = load.work
        length = work.chunk_tokens / load.admission_rate
        start = work.chunk_attention_pairs / work.chunk_tokens - length / 2
        per_token = self.cost.span_seconds(start, start + length) / length
        tokens = min(budget / per_token, self.max_prefill_tokens)
        return tokens / (decode_seconds + tokens * per_token)

    def decode_step(self, work: WorkCounters, drafts: DraftEffect) -> tuple[float, float]:
        """Returns a decode step's fixed time, and what a request with the mean context adds."""
        context = work.decode_context_tokens / work.decode_tokens if work.decode_tokens else 0
        cost = drafts.apply(self.cost)
        return cost.per_step, cost.decode_seconds(1, context) - cost.per_step


def prefill_workers_needed(
    load: ClusterLoad, worker: TypicalWorker, targets: HasLatencyTargets, spare_tokens: float
) -> int:
    """Returns the fewest prefill workers that meet the TTFT target.

    They must compute all prompts, except those that decode workers compute now and have room for
    within `spare_tokens` per second. The pool is modeled as an M/G/c queue. A prompt one standard
    deviation longer than the mean must meet the target, including its wait.
    """
    work, per_step = load.work, worker.cost.per_step
    if not (work.chunk_tokens > 0 and load.admission_rate):
        return 1
    budget = prefill_budget(worker.cost, targets, per_step, has_streams=False)
    rate = worker.prompt_token_rate(load, per_step, budget)
    service = work.chunk_tokens / load.admission_rate / rate
    share = 1 - min(load.work_on_decode.chunk_tokens, spare_tokens) / work.chunk_tokens
    offered = service * (share * work.requests + load.num_queued_prompts / _CATCH_UP_SECONDS)
    cv = work.prompt_length_cv
    max_wait = max(0, targets.ttft_target - per_step - service * (1 + cv))
    wait_scale = service * (1 + cv**2) / 2  # the Allen-Cunneen approximation
    blocked = 1.0  # the Erlang B formula, computed by its recurrence
    for servers in range(1, _MAX_SERVERS + 1):
        blocked = offered * blocked / (servers + offered * blocked)
        if servers > offered:
            must_wait = servers * blocked / (servers - offered * (1 - blocked))  # Erlang C
            if must_wait * exp((offered - servers) * max_wait / wait_scale) <= _MODEL_LATE_FRACTION:
                break
    return ceil(servers / worker.dp_size)


def decode_workers_needed(
    load: ClusterLoad, worker: TypicalWorker, targets: HasLatencyTargets
) -> int:
    """Returns the fewest decode workers that meet the gap target, if they decode every request."""
    needed = (_decode_workers_with(each, load, worker, targets) for each in _draft_effects(load))
    return min(filter(None, needed))


def _decode_workers_with(
    drafts: DraftEffect, load: ClusterLoad, worker: TypicalWorker, targets: HasLatencyTargets
) -> int | None:
    """Returns the fewest decode workers, or None if these drafts alone make a step too long.

    A gap is the time of one step without prompts, because those get only the time that is left,
    divided by the tokens that the step gives each stream. That time grows with the batch. Slower
    steps keep requests running for longer, which grows the batch further.
    """
    rate = load.work.output_tokens / drafts.accept_length  # of decode spans
    per_step, per_stream = worker.decode_step(load.work, drafts)
    # Drafts do not raise a target that is out of reach, because the worker can do without them.
    shortest_gap = _MIN_TARGET_STEPS * sum(worker.decode_step(load.work, NO_DRAFTS))
    target = drafts.even_accept_length * max(targets.itl_target / _JITTER, shortest_gap)
    if target < per_step + per_stream:
        return None
    batch = min(load.max_batch_size, worker.dp_size * (target - per_step) / per_stream)
    # Count the requests that are present too: an overloaded pool's throughput understates demand.
    least = max(1, ceil(load.num_on_decode / load.max_batch_size), ceil(load.num_streams / batch))
    for workers in range(least, least + _MAX_SERVERS):
        if (idle := 1 - per_stream * rate / (workers * worker.dp_size)) > 0:
            streams = rate * per_step / idle  # Little's law
            if streams + _Z_SCORE * sqrt(streams) <= workers * batch:
                break
    return workers


def spare_prompt_tokens(
    load: ClusterLoad, worker: TypicalWorker, targets: HasLatencyTargets, num_workers: int
) -> float:
    """Returns the prompt tokens per second that decode workers can compute in spare time."""
    if not (load.work.chunk_tokens > 0 and load.admission_rate):
        return 0
    servers, rates = num_workers * worker.dp_size, [0.0]
    for drafts in _draft_effects(load):
        # Steps that are filled with prompts all last as long as the target allows, which sets the
        # batch size. Only the drafts that every stream has count in such steps.
        num_tokens = drafts.even_accept_length
        batch = load.work.output_tokens * targets.itl_target / servers
        per_step, per_stream = worker.decode_step(load.work, drafts)
        decode_seconds = per_step + batch * per_stream
        budget = prefill_budget(
            worker.cost, targets, decode_seconds, has_streams=True, tokens_per_step=num_tokens
        )
        keeps_gap = budget <= num_tokens * targets.itl_target - decode_seconds
        if keeps_gap and batch * worker.dp_size <= load.max_batch_size:
            rates.append(worker.prompt_token_rate(load, decode_seconds, budget))
    return servers * max(rates)


def _draft_effects(load: ClusterLoad) -> set[DraftEffect]:
    return {NO_DRAFTS, DraftEffect.of(load.work_on_decode)}
