"""The rules of `--disaggregate auto`, which say when one worker serves a request with no handoff.

A decode worker computes a prompt itself, which is a *local prefill*, if the prompt is short or if
that beats the prefill queue. It must have spare time inside its gap target, and spare pages.

A prefill worker does not decode in return. One stream would limit its steps to the gap target for
as long as the answer lasts, which makes more first tokens late than it saves streams.
"""

from collections.abc import Iterable, Sequence

from baton_common.step_cost import MIN_PREFILL_SHARE
from baton_router.routing.cost_model import MAX_EXPECTED_OUTPUT_TOKENS, RoutingCosts
from baton_router.routing.worker_handle import WorkerHandle
from baton_router.routing.worker_model import WorkerModel

# A part of a prompt is *short* if it has at most this many tokens, or is at most this fraction of
# the prompt, up to a cap: 200 tokens of a prompt of 2,000, but 512 of one of 20,000.
SHORT_TOKENS, SHORT_FRACTION, SHORT_FRACTION_CAP = 64, 0.1, 512
# A worker has nothing to spare beyond this share of its gap target or of its KV pool. The rest
# allows for the errors of the prediction, and for the requests that will arrive meanwhile.
MAX_LOAD = 0.9
# A worker gets no further long prompt while those that it has will take this share of the TTFT
# target. It may lose its spare time at any moment, and it can take over more once it is done.
MAX_QUEUE_SHARE_OF_TTFT = 1 / 4


def choose_sole_worker(
    costs: RoutingCosts,
    prefill: WorkerHandle,
    decode: WorkerHandle | None,
    *,
    decode_workers: Sequence[WorkerHandle],
) -> WorkerHandle | None:
    """Returns a decode worker that should serve the whole request, if there is one.

    `decode` is None if the request ends with its first token. It is a candidate, as is each of
    `decode_workers`.
    """
    length, hit = costs.prompt.length, costs.hit_with_fetch(prefill)
    remote = costs.first_token_seconds(prefill) + costs.handoff_seconds(decode)
    if decode and _is_short(length - costs.hit_with_inflight(decode), length):
        model = costs.models[decode]
        limit = max(remote, MAX_QUEUE_SHARE_OF_TTFT * model.targets.ttft_target)
        is_unused = not decode.decode_batch[0]  # It has no gaps to keep, whatever its speed.
        if (is_unused or _has_slack(model, length)) and costs.first_token_seconds(decode) <= limit:
            return decode
    if not prefill.prompts:
        return None
    worker, local = fastest_spare_worker(costs, decode, decode_workers, hit)
    return worker if local < remote else None


def fastest_spare_worker(
    costs: RoutingCosts,
    preferred: WorkerHandle | None,
    workers: Iterable[WorkerHandle],
    cached_elsewhere: int,
) -> tuple[WorkerHandle | None, float]:
    """Returns the worker with spare time that would give the first token soonest, and that time.

    Only `preferred`, which may have a cached prefix, and the least busy of `workers` are compared.
    Neither may compute again more than a short part of the `cached_elsewhere` tokens.
    """
    length, models = costs.prompt.length, costs.models
    least_busy = least_busy_worker([models[worker] for worker in workers])
    options = [
        (worker, costs.first_token_seconds(worker))
        for worker in dict.fromkeys((preferred, least_busy))
        if worker
        and has_spare_time(models[worker], length)
        and length + costs.max_tokens <= worker.max_length
        and _is_short(cached_elsewhere - costs.hit_with_fetch(worker), length)
    ]
    return min(options, key=lambda option: option[1], default=(None, float("inf")))


def least_busy_worker(models: Iterable[WorkerModel]) -> WorkerHandle | None:
    """Returns the worker with the least work in its next decode step and its prompts together."""

    def seconds(model: WorkerModel) -> float:
        return model.gap_seconds(0) + model.worker.prompts.total_seconds(model.step)

    least_busy = min(models, key=seconds, default=None)
    return least_busy.worker if least_busy else None


def has_spare_time(model: WorkerModel, prompt_len: int) -> bool:
    """Returns whether a worker can take one more prompt of any length, and then decode it."""
    max_queue_seconds = MAX_QUEUE_SHARE_OF_TTFT * model.targets.ttft_target
    return _has_slack(model, prompt_len) and model.queue_seconds() <= max_queue_seconds


def _has_slack(model: WorkerModel, prompt_len: int) -> bool:
    """Returns whether the share of a step that prompts always get fits inside the gap target."""
    gap = model.gap_seconds(prompt_len) / (1 - MIN_PREFILL_SHARE)
    limit = model.targets.itl_target * min(MAX_LOAD, 1 / model.safety_factor)
    return gap <= limit and _has_room(model.worker, prompt_len)


def _has_room(worker: WorkerHandle, prompt_len: int) -> bool:
    """Returns whether the worker would admit one more request, and leave its batch room to grow."""
    info, (batch_size, context_tokens) = worker.info, worker.decode_batch
    # The worker's own count lags, but it counts a shared prefix once, and it includes held prompts.
    in_use = worker.load.in_use_tokens + worker.total_backlog
    growth = min(context_tokens, batch_size * MAX_EXPECTED_OUTPUT_TOKENS // 2)
    has_pages = in_use + prompt_len + growth <= MAX_LOAD * info.pool_tokens
    max_batch_size = min([info.max_running_requests, *info.request_resources.values()])
    return has_pages and batch_size < max_batch_size


def _is_short(num_tokens: int, prompt_len: int) -> bool:
    return num_tokens <= max(SHORT_TOKENS, min(SHORT_FRACTION * prompt_len, SHORT_FRACTION_CAP))
