"""Predicts what a worker's scheduler will do, from the `StepCost` that the worker has measured.

A `WorkerModel` predicts one worker's times at its current load. `ClusterModel` makes those models,
and keeps the noise in the workers' measurements out of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, median

from baton_common.draft_effect import DraftEffect
from baton_common.step_cost import (
    OLDEST_SHARE,
    TYPICAL_PROPORTIONS,
    HasLatencyTargets,
    StepCost,
    prefill_budget,
)
from baton_router.routing.prompt_queue import QueuePosition
from baton_router.routing.worker_handle import WorkerHandle

# Defaults that apply until some worker has measured the costs.
_DEFAULT_STEP_COST, _BYTES_PER_SECOND = TYPICAL_PROPORTIONS * 0.0004, 1e9
# The default cost of loading a token's KV, as a fraction of the cost of computing it.
_HOST_LOAD_FRACTION, _STORAGE_LOAD_FRACTION = 0.05, 0.25
# A worker's own cost is used only if it differs from the median by this factor or more.
_OUTLIER_FACTOR = 2
# Two `StepCost`s are compared on a decode step of one request, and on a prompt, of this length.
# Their single coefficients are much less certain than such sums.
_REFERENCE_TOKENS = 512
_STEP_FIELDS = [field.name for field in fields(StepCost)]
_DRAFT_FIELDS = [field.name for field in fields(DraftEffect)]

_DrafterKind = tuple[str, str, str]  # a role, a speculative algorithm and a draft model


@dataclass(frozen=True, slots=True)
class WorkerModel:
    """Predicts the times of one worker, in seconds. It reads the worker's load at each call."""

    worker: WorkerHandle
    targets: HasLatencyTargets
    step: StepCost  # that of a typical worker, unless this one is an outlier
    own_step: StepCost  # its own in any case, once it has measured one
    per_transfer: float  # the fixed time of a KV transfer
    per_byte: float
    safety_factor: float  # by which its scheduler scales `step` up when it sizes chunks
    _safe_step: StepCost
    # A new request is expected to draft like those of all workers with the same role and drafter.
    drafts: DraftEffect | None
    own_drafts: DraftEffect | None  # of the requests that this worker has now

    def transfer_seconds(self, num_tokens: int) -> float:
        """Returns the time to transfer the KV of `num_tokens` tokens to the worker."""
        info = self.worker.info
        num_bytes = info.state_bytes + num_tokens * info.kv_bytes_per_token
        return self.per_transfer + num_bytes * self.per_byte if num_tokens > 0 else 0.0

    def tier_savings(self) -> tuple[float, float]:
        """Returns the fraction of a token's prefill time saved by a host hit and a storage hit."""
        measured, per_token = self.worker.measured, self.step.per_token
        host = measured.per_host_token / per_token or _HOST_LOAD_FRACTION
        storage = measured.per_storage_token / per_token or _STORAGE_LOAD_FRACTION
        return max(0.0, 1 - host), max(0.0, 1 - host - storage)

    def gap_seconds(self, prompt_len: int) -> float:
        """Returns the time per token without prompts, once one more request is decoding."""
        batch_size, context_tokens = self.worker.decode_batch
        batch = batch_size + 1, context_tokens + prompt_len
        seconds, num_tokens = self._decode_step(self.own_step, *batch)
        return seconds / num_tokens

    def queue_seconds(self) -> float:
        """Returns the time until the worker has computed all the prompts that it has now."""
        if not self.worker.prompts:
            return 0.0
        decode, budget = self._step_parts()
        return self.worker.prompts.total_seconds(self.step) * (1 + decode / budget)

    def position_for(self, work: float) -> QueuePosition:
        """Returns the place in the queue of a new prompt, which adds `work` seconds to steps."""
        return self.worker.prompts.position_for(self.step, work)

    def first_token_seconds(self, work: float, position: QueuePosition) -> float:
        """Returns the time until the worker has computed a prompt that adds `work` to its steps."""
        decode, budget = self._step_parts()
        total = position.seconds_ahead + work
        if position.num_behind:
            # The prompts that it passes keep the steps in flight, and the oldest keeps its share.
            kept = budget + total * OLDEST_SHARE / (1 - OLDEST_SHARE)
            total += min(position.seconds_behind, kept)
        is_stepping = bool(self.worker.num_requests)
        return total + decode * (max(1, total / budget) + is_stepping)

    def decode_cost(self, prompt_len: int, output_len: int) -> float:
        """Returns the cost of decoding a request beside all that are assigned to the worker.

        It includes the request's own steps, the time that it adds to the steps of the other
        requests, and the wait for pages if the KV pool cannot hold them all.
        """
        worker = self.worker
        batch_size, pool_tokens = worker.num_requests, worker.info.pool_tokens
        held_tokens = worker.num_prompt_tokens + worker.other_routers.num_prompt_tokens
        excess = held_tokens + batch_size * output_len + prompt_len - pool_tokens
        # If their KV does not fit the pool, the requests run in this many waves, one after another.
        num_waves = 1 + max(0, excess) / max(1, pool_tokens - prompt_len)

        def step_cost(step: StepCost) -> float:
            own_step = step.decode_seconds(batch_size, held_tokens + worker.num_output_tokens)
            return own_step + batch_size * step.span_seconds(prompt_len, prompt_len + 1)

        per_token = step_cost(self.step)
        if drafts := self.drafts:
            per_token = min(per_token, step_cost(drafts.apply(self.step)) / drafts.accept_length)
        return output_len * per_token * num_waves

    def _decode_step(
        self, step: StepCost, batch_size: int, context_tokens: int
    ) -> tuple[float, float]:
        """Returns the duration of a decode step beside prompts, and the tokens for each stream.

        Such a step has hardly any drafts unless they lower the time per token of every stream.
        """
        plain = step.decode_seconds(batch_size, context_tokens)
        if drafts := self.own_drafts:
            drafted = drafts.apply(step).decode_seconds(batch_size, context_tokens)
            if drafted < plain * drafts.even_accept_length:
                return drafted, drafts.even_accept_length
        return plain, 1

    def _step_parts(self) -> tuple[float, float]:
        """Returns the duration of a step without prompts, and the most that prompts add to it."""
        worker, step = self.worker, self.step
        batch_size, context_tokens = worker.decode_batch
        decode, num_tokens = step.per_step, 1.0
        if batch_size:
            decode, num_tokens = self._decode_step(step, batch_size, context_tokens)
        has_streams = batch_size > 0 or worker.info.role == "decode"
        factor = self.safety_factor
        budget = prefill_budget(
            self._safe_step,
            self.targets,
            factor * decode,
            has_streams=has_streams,
            tokens_per_step=num_tokens,
        )
        budget /= factor
        if max_tokens := worker.info.max_prefill_tokens:
            budget = min(budget, step.span_seconds(0, max_tokens))
        return decode, budget


class ClusterModel:
    """The `WorkerModel` of each worker, from the costs that all had measured at one moment.

    Measurement noise between equal workers must not outweigh a cached prefix, but a worker that is
    really slower must get less traffic. So each has the median costs, unless it is an outlier.
    Decode workers have their own median, because their hardware or share of the cores may differ.
    """

    def __init__(self, workers: Sequence[WorkerHandle], targets: HasLatencyTargets) -> None:
        """`targets` apply to a worker that has not reported its own."""
        self._targets = targets
        decode = _median_step_cost([w for w in workers if w.info.role == "decode"])
        others = _median_step_cost([w for w in workers if w.info.role != "decode"])
        self.typical_step = others or decode or _DEFAULT_STEP_COST
        self._typical_decode_step = decode or self.typical_step
        self._per_transfer = _median(workers, "per_transfer") or self.typical_step.per_step / 4
        self._per_byte = _median(workers, "per_byte") or 1 / _BYTES_PER_SECOND
        self._drafts = _mean_drafts_by_kind(workers)
        self._models: dict[WorkerHandle, WorkerModel] = {}

    def __getitem__(self, worker: WorkerHandle) -> WorkerModel:
        if not (model := self._models.get(worker)):
            self._add_models(worker)
            model = self._models[worker]
        return model

    def _add_models(self, worker: WorkerHandle) -> None:
        typical = self._typical_decode_step if worker.info.role == "decode" else self.typical_step
        # With expert parallelism a worker's DP groups step together, so they share their costs.
        groups = worker.dp_groups if worker.info.ep_size > 1 else [worker]
        own = _median_step_cost(groups) or typical
        is_outlier = any(map(_is_outlier, _reference_seconds(own), _reference_seconds(typical)))
        per_transfer, per_byte = _median(groups, "per_transfer"), _median(groups, "per_byte")
        step = own if is_outlier else typical
        safety_factor = max(1.0, _median(groups, "safety_factor"))
        costs = (
            step,
            own,
            per_transfer if _is_outlier(per_transfer, self._per_transfer) else self._per_transfer,
            per_byte if _is_outlier(per_byte, self._per_byte) else self._per_byte,
            safety_factor,
            step * safety_factor,
        )
        targets = worker.info if worker.info.itl_target else self._targets
        drafts = self._drafts.get(_drafter_kind(worker))
        for each in groups:
            self._models[each] = WorkerModel(each, targets, *costs, drafts, _recent_drafts(each))


def _recent_drafts(worker: WorkerHandle) -> DraftEffect | None:
    drafts = worker.measured.drafts
    values = [getattr(drafts, name) for name in _DRAFT_FIELDS] if drafts.accept_length else None
    return DraftEffect(*values) if values else None


def _drafter_kind(worker: WorkerHandle) -> _DrafterKind:
    return worker.info.role, worker.info.speculative_algorithm, worker.info.draft_model


def _mean_drafts_by_kind(workers: Sequence[WorkerHandle]) -> dict[_DrafterKind, DraftEffect]:
    """Returns the mean effect of drafts on the workers of each kind that have drafted lately."""
    by_kind = defaultdict(list)
    for worker in workers:
        if worker.measured.HasField("drafts"):
            by_kind[_drafter_kind(worker)].append(worker.measured.drafts)
    return {
        kind: DraftEffect(*[fmean([getattr(each, name) for each in own]) for name in _DRAFT_FIELDS])
        for kind, own in by_kind.items()
    }


def _is_outlier(measured: float, typical: float) -> bool:
    return bool(measured) and not 1 / _OUTLIER_FACTOR < measured / typical < _OUTLIER_FACTOR


def _reference_seconds(cost: StepCost) -> tuple[float, float]:
    decode = cost.per_step + cost.span_seconds(_REFERENCE_TOKENS, _REFERENCE_TOKENS + 1)
    return decode, cost.per_step + cost.span_seconds(0, _REFERENCE_TOKENS)


def _median_step_cost(workers: Sequence[WorkerHandle]) -> StepCost | None:
    """Returns the median of each coefficient, or None if no worker has measured its steps."""
    cost = StepCost(*[_median(workers, name) for name in _STEP_FIELDS])
    return cost if cost.per_step else None


def _median(workers: Sequence[WorkerHandle], name: str) -> float:
    """Returns the median of a field of `MeasuredCosts` over the workers that have it, or 0."""
    if len(workers) == 1:
        return float(getattr(workers[0].measured, name))
    return float(median([cost for w in workers if (cost := getattr(w.measured, name))] or [0]))
