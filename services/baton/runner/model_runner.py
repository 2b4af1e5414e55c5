"""Runs one rank's steps: a plan becomes a forward batch, and the logits become sampled tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from baton.cache.head_sharding import rank_heads
from baton.cache.host.copies import HostCopy, HostCopyPlan
from baton.cache.host.pool import HostPool
from baton.cache.spec import KVCacheGroup, target_groups
from baton.distributed.collectives import Collectives
from baton.distributed.moe_dispatch import DPStepShape
from baton.engine.dp_sync import with_real_drafts
from baton.engine.executor import Checksums, StagingExtent
from baton.kernels.interface import (
    BatchLimits,
    ForwardBatch,
    HostCopier,
    KernelBackend,
    KVPool,
)
from baton.kernels.sampling import Sampler, SamplerOutput, SamplingMetadata
from baton.kernels.streams import DeviceStream, upload
from baton.runner.draft_model import DraftContext, DraftModel, DraftModelFactory, SampledDrafts
from baton.runner.forward_batch import build_forward_batch
from baton.runner.hooks import RunnerHook
from baton.runner.request_states import InputSpan, RequestStates
from baton.runner.sampling import (
    PendingLogprobs,
    SamplingState,
    download,
    queue_prompt_logprobs,
    to_step_result,
)
from baton.runner.token_counts import TokenCounts
from baton.runner.verification import Verification
from baton.scheduler.plan import GrammarMasks, PageCopy, Plan, StepResult


class ModelRunner:
    """Runs one model on one device. It implements `RankRunner`, which describes its threads.

    Steps go to one stream and staging copies to another. On a GPU, `launch` queues the work, and
    the function that it returns waits for the device. `launch` itself blocks only in a step with
    grammar masks or drafts, or after an error. On a CPU, `launch` runs the whole step.
    """

    def __init__(
        self,
        forward: Callable[..., Tensor],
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
        create_draft_model: DraftModelFactory | None = None,
        num_layers: int = 0,
        max_running_requests: int | None = None,
    ) -> None:
        """Allocates a KV pool for each of `groups`, and has the backend prepare `forward`.

        `forward` is like `DecoderModel.forward`. `num_pages` gives the number of pages in each
        pool. By default, each holds `pool_tokens`. `num_layers` is needed with a draft model.
        `max_running_requests` sizes the token counts, and is `limits.max_num_spans` by default.
        """
        pages = num_pages or [group.pages_for(pool_tokens) for group in groups]
        self._backend = backend
        self._device = backend.device
        self._groups = groups
        self._target_groups = target_groups(groups)
        self._staging = staging
        self._sampler = sampler
        self._collectives = collectives
        self._moe_dispatcher = collectives.moe_dispatcher if collectives else None
        self._hooks = hooks
        self._states = RequestStates()
        self._step_stream = DeviceStream(self._device)
        self._copy_stream = DeviceStream(self._device, for_copies=True)
        with self._step_stream.current():
            self._pools = pools = [self._create_pool(*each) for each in enumerate(pages)]
            counts = TokenCounts(
                max_running_requests or limits.max_num_spans, vocab_size, self._device
            )
            # `max_num_spans` bounds the running requests too, so it sizes the small tables.
            self._sampling_state = SamplingState(limits.max_num_spans, vocab_size, counts)
            # The last token that each request sampled, for spans with `input_in_flight`.
            self._last_sampled = torch.zeros(
                limits.max_num_spans, dtype=torch.int32, device=self._device
            )
            num_own = len(self._target_groups)
            self._draft_model: DraftModel | None = None
            self._keeps_all_rows = False
            if create_draft_model:
                context = DraftContext(
                    backend=backend,
                    limits=limits,
                    collectives=collectives,
                    vocab_size=vocab_size,
                    groups=groups[num_own:],
                    pools=pools[num_own:],
                    sampling_state=self._sampling_state,
                    sampler=sampler,
                    last_sampled=self._last_sampled,
                )
                self._draft_model = create_draft_model(context)
                if tap := self._draft_model.tap:
                    forward = partial(forward, tap=tap)
                    self._keeps_all_rows = num_layers in tap.layers
            own = pools[:num_own]
            self._forward = backend.compile(lambda ops: forward(ops, own), limits, collectives)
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
        # needs all layers at once, and so may a hook or a draft model.
        by_layer = plan.num_tokens > len(spans) and not (self._hooks or self._draft_model)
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
            self._copy_pages(plan.page_copies)
            run = self._run_with_drafts if plan.has_drafts else self._run_model
            read_result = run(plan, spans) if spans else self._run_idle(plan)
        wait = self._step_stream.record_for_host()
        dispatcher = self._moe_dispatcher if plan.shared_values else None
        shared = dispatcher.shared_values if dispatcher else ()

        def wait_for_result() -> StepResult:
            wait()  # even if nothing is sampled, because a gather on the copy stream may follow
            return replace(read_result(), shared_values=shared) if shared else read_result()

        return wait_for_result

    def _run_idle(self, plan: Plan) -> Callable[[], StepResult]:
        """Queues a step without spans, which runs this rank's experts for other DP groups."""
        if self._moe_dispatcher:
            batch = ForwardBatch.empty(self._device, len(self._target_groups))
            if any(self._sync_step_shape(plan, batch).num_tokens):
                self._forward(batch)
        return lambda: StepResult((), ())

    def _sync_step_shape(self, plan: Plan, batch: ForwardBatch) -> DPStepShape:
        """Announces the target model's batch, and serves other groups' remaining draft passes."""
        assert self._moe_dispatcher
        num_tokens = len(batch.input_ids)
        num_outputs = num_tokens if self._keeps_all_rows else len(batch.logits_indices)
        announcement = num_tokens, num_outputs, batch.is_decode, plan.shared_values
        while (shape := self._moe_dispatcher.sync_step_shape(*announcement)).is_draft:
            assert self._draft_model
            self._draft_model.run_idle()
        return shape

    def _run_model(self, plan: Plan, spans: Sequence[InputSpan]) -> Callable[[], StepResult]:
        """Queues the forward pass and the sampling, and returns a function to read their result."""
        sampling_spans = [span for span in spans if span.sampling is not None]
        batch, logits, read_prompt_logprobs = self._run_forward(plan, spans, len(sampling_spans))
        sampled = None
        if sampling_spans:
            masks = plan.masks.result() if plan.masks else None  # This thread waits for them.
            metadata, output = self._sample(batch, sampling_spans, logits, masks)
            if masks and self._collectives:  # only the leader has the masks
                self._collectives.broadcast(output.tokens)
            self._set_last_sampled(sampling_spans, output.tokens)
            sampled = metadata, download(metadata, output)
        pending_stats = [hook.after_forward(spans) for hook in self._hooks]
        draft_kv: Sequence[range] = ()
        if self._draft_model:
            draft_kv = self._draft_model.after_step(spans, batch.query_start_loc[:-1].tolist())

        def read_result() -> StepResult:
            result = to_step_result(*sampled) if sampled else StepResult((), ())
            for read_stats in pending_stats:
                result = replace(result, stats={**result.stats, **read_stats()})
            if read_prompt_logprobs:
                result = replace(result, prompt_logprobs=read_prompt_logprobs())
            return replace(result, draft_kv=draft_kv) if draft_kv else result

        return read_result

    def _run_with_drafts(self, plan: Plan, spans: Sequence[InputSpan]) -> Callable[[], StepResult]:
        """Runs a step that verifies drafts, and waits for its tokens.

        The next step's positions depend on them, so it could not be launched any earlier.
        """
        self._download_inflight_tokens(spans)
        start_time = perf_counter()
        drafts = self._draft_model.sample_drafts(spans) if self._draft_model else SampledDrafts({})
        draft_seconds = perf_counter() - start_time if drafts.num_passes else 0
        layouts = [hook.chain_layout() for hook in self._hooks]
        verification = Verification(spans, drafts.tokens, self._target_groups, layouts)
        verification.request_masks(plan.draft_matchers)
        if plan.shared_values:
            plan = with_real_drafts(plan, verification.num_drafts, draft_seconds)
        forward_spans, rows = verification.forward_spans, verification.sample_spans
        batch, logits, read_prompt_logprobs = self._run_forward(plan, forward_spans, len(rows))
        masks = verification.masks(plan.masks.result()) if plan.masks else None
        metadata, output = self._sample(batch, rows, logits, masks, verification.sample_depths)
        output = download(metadata, output)
        pending_stats = [hook.after_forward(forward_spans) for hook in self._hooks]
        self._step_stream.synchronize()

        sampled = to_step_result(metadata, output)
        tokens = list(sampled.tokens)
        if masks:
            verification.drop_unmasked(tokens)
            tokens = self._leaders_tokens(tokens)
        acceptance = verification.accept(tokens)
        self._states.on_verified(spans)
        self._copy_pages(acceptance.page_copies)
        first_spans = verification.first_forward_spans
        draft_kv: Sequence[range] = ()
        if self._draft_model:
            sampling = [span for span in spans if span.sampling is not None]
            last_tokens = np.array([span.tokens[span.end] for span in sampling], np.int32)
            self._set_last_sampled(sampling, upload([last_tokens], self._device)[0])
            first_rows = batch.query_start_loc[first_spans].tolist()
            draft_kv = self._draft_model.after_step(spans, first_rows)
        result = StepResult(
            tokens=[tokens[row] for row in acceptance.rows],
            logprobs=[sampled.logprobs[row] for row in acceptance.rows],
            prompt_logprobs=read_prompt_logprobs() if read_prompt_logprobs else (),
            stats={
                name: np.add.reduceat(values, first_spans).tolist()
                for read_stats in pending_stats
                for name, values in read_stats().items()
            },
            draft_counts=acceptance.draft_counts,
            num_draft_passes=drafts.num_passes,
            draft_seconds=draft_seconds,
            draft_kv=draft_kv,
        )
        return lambda: result

    def _run_forward(
        self, plan: Plan, spans: Sequence[InputSpan], num_samples: int
    ) -> tuple[ForwardBatch, Tensor, PendingLogprobs | None]:
        """Queues the target model. Returns its batch, the samples' logits, and prompt logprobs."""
        batch = build_forward_batch(spans, self._target_groups, self._last_sampled)
        for hook in self._hooks:
            batch = hook.before_forward(batch, spans)
        if self._moe_dispatcher:
            self._sync_step_shape(plan, batch)
        logits = self._forward(batch)  # [samples + prompt logprob positions, vocab]
        if len(batch.logits_indices) == num_samples:
            return batch, logits, None
        if self._collectives and self._collectives.rank:  # only the leader reports prompt logprobs
            return batch, logits[:num_samples], None
        return batch, logits[:num_samples], queue_prompt_logprobs(logits[num_samples:], spans)

    def _sample(
        self,
        batch: ForwardBatch,
        spans: Sequence[InputSpan],
        logits: Tensor,
        masks: GrammarMasks | None,
        num_drafts: Sequence[int] = (),
    ) -> tuple[SamplingMetadata, SamplerOutput]:
        """Queues the sampler, for one span in each row of `logits`."""

        def last_tokens() -> Tensor:
            (rows,) = upload([batch.logits_indices[: len(spans)]], self._device)
            return batch.input_ids.index_select(0, rows)

        metadata = self._sampling_state.build_metadata(spans, last_tokens, num_drafts)
        if masks and masks.indices:
            metadata.masked_rows, metadata.masks = masks.indices, np.array(masks.bits)
        return metadata, self._sampler(logits, metadata)

    def _set_last_sampled(self, spans: Sequence[InputSpan], tokens: Tensor) -> None:
        (req_indices,) = upload([np.array([s.req_index for s in spans], np.int64)], self._device)
        self._last_sampled.index_copy_(0, req_indices, tokens)

    def _download_inflight_tokens(self, spans: Sequence[InputSpan]) -> None:
        """Waits for the input tokens that the previous step is sampling, if there are any."""
        if in_flight := [span for span in spans if span.input_in_flight]:
            last_sampled = self._last_sampled.tolist()
            for span in in_flight:
                span.tokens[span.end - 1] = last_sampled[span.req_index]
                span.input_in_flight = False

    def _leaders_tokens(self, tokens: list[int]) -> list[int]:
        """Returns the `tokens` of the TP leader, which alone has the grammar masks."""
        if not (self._collectives and self._collectives.size > 1):
            return tokens
        shared = torch.tensor(tokens, dtype=torch.int32, device=self._device)
        self._collectives.broadcast(shared)
        return shared.tolist()

    def _copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for copy in copies:
            self._pools[copy.kv_group].copy(copy.source, copy.target, copy.num_rows)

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
