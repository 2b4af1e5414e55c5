"""Runs one rank's steps: a plan becomes a forward batch, and the logits become sampled tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from baton.cache.head_sharding import rank_heads
from baton.cache.host.copies import HostCopy, HostCopyPlan
from baton.cache.host.pool import HostPool
from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.engine.executor import Checksums, StagingExtent
from baton.kernels.interface import (
    BatchLimits,
    ForwardBatch,
    HostCopier,
    KernelBackend,
    KVPool,
    Ops,
)
from baton.kernels.sampling import Sampler, SamplerOutput, SamplingMetadata
from baton.kernels.streams import DeviceStream, upload
from baton.runner.hooks import RunnerHook
from baton.runner.request_states import InputSpan, RequestStates
from baton.runner.sampling import SamplingState, download, queue_prompt_logprobs, to_step_result
from baton.scheduler.plan import Plan, StepResult


class ModelRunner:
    """Runs one model on one device. It implements `RankRunner`, which describes its threads.

    Steps go to one stream and staging copies to another. On a GPU, `launch` queues the work, and
    the function that it returns waits for the device. `launch` itself blocks only in a step with
    grammar masks, or after an error. On a CPU, `launch` runs the whole step.
    """

    def __init__(
        self,
        forward: Callable[[Ops, Sequence[KVPool]], Tensor],
        backend: KernelBackend,
        sampler: Sampler,
        *,
        groups: Sequence[KVCacheGroup],
        pool_tokens: int,
        staging: Tensor,
        limits: BatchLimits,
        vocab_size: int,
        collectives: Collectives | None = None,
        num_pages: Sequence[int] = (),
        host: HostPool | None = None,
        hooks: Sequence[RunnerHook] = (),
    ) -> None:
        """Allocates a KV pool for each of `groups`, and has the backend prepare `forward`.

        `num_pages` gives the number of pages in each pool. By default, each holds `pool_tokens`.
        """
        pages = num_pages or [group.pages_for(pool_tokens) for group in groups]
        self._backend = backend
        self._device = backend.device
        self._groups = groups
        self._staging = staging
        self._sampler = sampler
        self._collectives = collectives
        self._moe_dispatcher = collectives.moe_dispatcher if collectives else None
        self._hooks = hooks
        self._states = RequestStates()
        # `max_num_spans` bounds the running requests too, so it sizes the tables by `req_index`.
        self._sampling_state = SamplingState(limits.max_num_spans, vocab_size)
        self._step_stream = DeviceStream(self._device)
        self._copy_stream = DeviceStream(self._device, for_copies=True)
        with self._step_stream.current():
            self._pools = pools = [self._create_pool(*each) for each in enumerate(pages)]
            self._forward = backend.compile(lambda ops: forward(ops, pools), limits, collectives)
            # The last token that each request sampled, for spans with `input_in_flight`.
            self._last_sampled = torch.zeros(
                limits.max_num_spans, dtype=torch.int32, device=self._device
            )
        self._step_stream.synchronize()  # the copy stream must find the pools ready
        self._host_copier = self._create_host_copier(host) if host else None

    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        # This comes first, since later plans build on this one even if its step fails.
        spans = self._states.update(plan)
        for request in plan.new_requests:
            self._sampling_state.add_request(request.req_index, request.sampling)
        if not (copies := plan.host_copies):
            return self._launch_step(plan, spans)

        assert self._host_copier
        for hook in self._hooks:
            for copy in (*copies.write_backs, *copies.loads):
                if copy.is_load:
                    hook.on_pages_written(copy.group, copy.device_pages)
        # A prefill can start on the first layer while later ones are still loading. A decode graph
        # needs all layers at once, and so may a hook.
        by_layer = plan.num_tokens > len(spans) and not self._hooks
        wait_for_copies = self._host_copier.begin(copies, by_layer=by_layer)
        try:
            wait_for_step = self._launch_step(plan, spans)
        except BaseException:
            wait_for_copies()  # the scheduler is about to free the pages that they use
            raise
        finally:
            self._host_copier.end()
        return lambda: replace(wait_for_step(), load_seconds=wait_for_copies())

    def gather(self, extents: Sequence[StagingExtent]) -> Checksums:
        with self._copy_stream.current():
            for extent in extents:
                pool = self._pools[extent.kv_group]
                pool.gather(extent.pages, extent.row_range, self._staging_view(extent))
            return self._checksums(extents)

    def scatter(self, extents: Sequence[StagingExtent]) -> Checksums:
        with self._copy_stream.current():
            for extent in extents:
                index, rows = extent.kv_group, extent.row_range
                self._pools[index].scatter(extent.pages, rows, self._staging_view(extent))
                for hook in self._hooks:
                    page_rows = self._groups[index].page_rows
                    completed = extent.pages[rows.start // page_rows : rows.stop // page_rows]
                    hook.on_pages_written(index, completed)
            return self._checksums(extents)

    def expert_load(self) -> dict[int, int]:
        """Returns the tokens routed to each local expert so far, without waiting for a step.

        The result is empty without expert parallelism.
        """
        if not (dispatcher := self._moe_dispatcher):
            return {}
        with self._copy_stream.current():
            return dict(zip(dispatcher.local_experts, dispatcher.expert_load.tolist(), strict=True))

    def _create_pool(self, index: int, num_pages: int) -> KVPool:
        group = self._groups[index]
        for hook in self._hooks:
            if (pool := hook.create_pool(self._backend, index, group, num_pages)) is not None:
                return pool
        return self._backend.create_pool(group, num_pages)

    def _create_host_copier(self, host: HostPool) -> HostCopier:
        """Creates the copier for the host tier, and compiles its kernels by copying no rows."""
        collectives = self._collectives
        tp_size, tp_rank = (collectives.size, collectives.rank) if collectives else (1, 0)
        heads = [rank_heads(group.num_heads, tp_size, tp_rank) for group in host.groups]
        copier = self._backend.create_host_copier(self._pools, host, heads)
        page = np.zeros(1, np.int32)
        empty_copies = [
            HostCopy(index, page, page, num_rows=0, is_load=is_load)
            for index in range(len(heads))
            for is_load in (False, True)
        ]
        copier.begin(HostCopyPlan(empty_copies), by_layer=False)()
        return copier

    def _launch_step(self, plan: Plan, spans: Sequence[InputSpan]) -> Callable[[], StepResult]:
        with self._step_stream.current():
            for copy in plan.page_copies:
                self._pools[copy.kv_group].copy(copy.source, copy.target, copy.num_rows)
            read_result = self._run_model(plan, spans) if spans else self._run_idle(plan)
        wait = self._step_stream.record_for_host()
        dispatcher = self._moe_dispatcher if plan.shared_values else None
        shared = dispatcher.step_shape.shared_values if dispatcher else ()

        def wait_for_result() -> StepResult:
            wait()  # even if nothing is sampled, because a gather on the copy stream may follow
            return replace(read_result(), shared_values=shared) if shared else read_result()

        return wait_for_result

    def _run_idle(self, plan: Plan) -> Callable[[], StepResult]:
        """Queues a step without spans, which runs this rank's experts for other DP groups."""
        if dispatcher := self._moe_dispatcher:
            shape = dispatcher.sync_step_shape(0, 0, True, plan.shared_values)
            if any(shape.num_tokens):
                self._forward(ForwardBatch.empty(self._device, len(self._groups)))
        return lambda: StepResult((), ())

    def _run_model(self, plan: Plan, spans: Sequence[InputSpan]) -> Callable[[], StepResult]:
        """Queues the forward pass and the sampling, and returns a function to read their result."""
        batch = self._prepare_inputs(spans)
        for hook in self._hooks:
            batch = hook.before_forward(batch, spans)
        if self._moe_dispatcher:
            self._moe_dispatcher.sync_step_shape(
                len(batch.input_ids), len(batch.logits_indices), batch.is_decode, plan.shared_values
            )
        logits = self._forward(batch)  # [sampling spans + prompt logprob positions, vocab]

        sampling_spans = [span for span in spans if span.sampling is not None]
        read_prompt_logprobs = None
        if len(batch.logits_indices) > (num_samples := len(sampling_spans)):
            logits, prompt_logits = logits[:num_samples], logits[num_samples:]
            if not (self._collectives and self._collectives.rank):  # only the leader reports them
                read_prompt_logprobs = queue_prompt_logprobs(prompt_logits, spans)
        sampled = self._sample(plan, batch, sampling_spans, logits) if sampling_spans else None
        pending_stats = [hook.after_forward(spans) for hook in self._hooks]

        def read_result() -> StepResult:
            result = to_step_result(*sampled) if sampled else StepResult((), ())
            for read_stats in pending_stats:
                result = replace(result, stats={**result.stats, **read_stats()})
            if read_prompt_logprobs:
                result = replace(result, prompt_logprobs=read_prompt_logprobs())
            return result

        return read_result

    def _prepare_inputs(self, spans: Sequence[InputSpan]) -> ForwardBatch:
        """Flattens the spans into one batch, with a row for each token."""
        query_start_loc = [0, *accumulate(span.end - span.start for span in spans)]
        known_ids = np.zeros(query_start_loc[-1], np.int32)
        inflight_rows, inflight_req_indices, sample_rows = [], [], []
        prompt_logprob_rows: list[int] = []
        for span, row, end_row in zip(spans, query_start_loc, query_start_loc[1:], strict=False):
            if span.input_in_flight:
                inflight_rows.append(end_row - 1)
                inflight_req_indices.append(span.req_index)
            if num_known := end_row - row - span.input_in_flight:
                known_ids[row : row + num_known] = span.tokens[span.start : span.start + num_known]
            if span.sampling is not None:
                sample_rows.append(end_row - 1)
            if positions := span.prompt_logprob_positions:
                prompt_logprob_rows += (position - span.start + row for position in positions)
        inflight = np.array([inflight_rows, inflight_req_indices], np.int64)
        input_ids, rows, req_indices = upload([known_ids, *inflight], self._device)
        if inflight_rows:
            input_ids.index_copy_(0, rows, self._last_sampled.index_select(0, req_indices))
        tables = [stack_block_tables(spans, *each) for each in enumerate(self._groups)]
        return ForwardBatch(
            input_ids=input_ids,
            query_start_loc=np.array(query_start_loc, np.int32),
            seq_lens=np.array([span.end for span in spans], np.int32),
            block_tables=[table for table, _ in tables],
            logits_indices=np.array(sample_rows + prompt_logprob_rows, np.int32),
            num_skipped_rows=[num_skipped for _, num_skipped in tables],
        )

    def _sample(
        self, plan: Plan, batch: ForwardBatch, spans: Sequence[InputSpan], logits: Tensor
    ) -> tuple[SamplingMetadata, SamplerOutput]:
        """Queues the sampler. If the plan has grammar masks, this thread first waits for them."""
        indices = np.array([span.req_index for span in spans], np.int64)
        rows, req_indices = upload([batch.logits_indices[: len(spans)], indices], self._device)
        metadata = self._sampling_state.build_metadata(spans, batch.input_ids.index_select(0, rows))
        if plan.masks and (masks := plan.masks.result()).indices:
            metadata.masked_rows, metadata.masks = masks.indices, np.array(masks.bits)
        output = self._sampler(logits, metadata)
        if plan.masks and self._collectives:  # only the leader has the masks
            self._collectives.broadcast(output.tokens)
        self._last_sampled.index_copy_(0, req_indices, output.tokens)
        return metadata, output if self._device.type == "cpu" else download(metadata, output)

    def _checksums(self, extents: Sequence[StagingExtent]) -> Checksums:
        """Computes the checksums of staged extents. It waits for the copy stream only."""
        checksums = [self._backend.checksums(self._staging_view(extent)) for extent in extents]
        on_host = [each.to("cpu", non_blocking=True) for each in checksums]
        self._copy_stream.synchronize()
        return [each.tolist() for each in on_host]

    def _staging_view(self, extent: StagingExtent) -> Tensor:
        """Returns the extent's part of staging memory, as `[heads, layers, parts, rows, width]`."""
        group, num_rows = self._groups[extent.kv_group], len(extent.row_range)
        data = self._staging.narrow(0, extent.offset, num_rows * group.row_bytes)
        shape = group.num_heads, group.num_layers, len(group.parts), num_rows, group.width
        return data.view(getattr(torch, group.dtype)).view(shape)


def stack_block_tables(
    spans: Sequence[InputSpan], index: int, group: KVCacheGroup
) -> tuple[Ints, Ints]:
    """Returns the spans' pages in KV cache group `index`, and the cache rows that each skips.

    The first is `[spans, pages]`, padded with page 0. The second is `[spans]`.
    """
    if group.spec.is_recurrent:
        return np.array([span.pages[index] for span in spans]), np.zeros(len(spans), np.int32)
    page_size = group.page_size
    skipped = [span.num_skipped_pages[index] if span.num_skipped_pages else 0 for span in spans]
    counts = [-(-span.end // page_size) - n for span, n in zip(spans, skipped, strict=True)]
    table = np.zeros((len(spans), max(counts)), np.int32)
    for span_pages, span, count in zip(table, spans, counts, strict=True):
        span_pages[:count] = span.pages[index][:count]
    return table, np.array(skipped, np.int32) * group.page_rows
