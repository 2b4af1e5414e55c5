"""Runs a model on batches: metadata goes up first, and then a graph or the kernels one by one."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from baton.kernels.collectives import Collectives
from baton.kernels.cuda import experts
from baton.kernels.cuda.contexts import CASCADE_SPANS, Attender, Contexts
from baton.kernels.cuda.graphs import Capture, Work
from baton.kernels.cuda.hot.step import Cold, ColdStep
from baton.kernels.cuda.inputs import Uploader
from baton.kernels.cuda.step import CudaStep, Workspace
from baton.kernels.idle import serve_experts
from baton.kernels.interface import Batch, Step


class Runner:
    def __init__(
        self,
        forward: Callable[[Step], Tensor],
        uploader: Uploader,
        attenders: Mapping[int, Attender],
        workspace: Workspace,
        ranks: Collectives | None,
        cold: Cold | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._dtype = dtype
        self._cold = cold
        self._forward = forward
        self._uploader = uploader
        self._attenders = attenders
        self._workspace = workspace
        self._ranks = ranks
        self._dispatch = ranks.experts if ranks else None
        self._cascading = [index for index, each in attenders.items() if each.can_cascade]
        if self._dispatch and self._dispatch.peers:  # all groups must replay the same graph
            self._cascading = []
        self._buckets: list[int] = []
        self._graphs: dict[tuple[int, bool], Work] = {}  # by rows, and whether it is a cascade
        # What the graphs read and write, beside the metadata.
        self._tokens = self._logits = torch.empty(0)

    def capture(self, capture: Capture, buckets: list[int], groups: int) -> None:
        """Captures decode steps of nothing but padding, which write no page."""
        self._buckets, largest = buckets, buckets[-1]
        self._tokens = self._workspace.memory.new_zeros(largest, dtype=torch.int32)
        self._uploader.reserve(largest)
        batch = Batch.empty(self._tokens.device, groups)
        contexts = self._uploader.contexts(batch)
        for rows in reversed(buckets):  # the smaller then fit in the memory of the larger
            if self._dispatch:
                self._dispatch.pad(rows)
            may_cascade = self._cascading and rows >= CASCADE_SPANS
            for is_cascade in (False, True) if may_cascade else (False,):
                shared = dict.fromkeys(self._cascading, int(is_cascade))
                step = self._step(batch, contexts, shared, rows, has_outputs=False)
                self._graphs[rows, is_cascade] = capture(partial(self._run_fixed, step))

    def __call__(self, batch: Batch) -> Tensor:
        rows, bucket = len(batch.tokens), self._bucket(batch)
        if bucket is None and not rows:
            return serve_experts(self._forward, self._idle(batch), batch.tokens.to(self._dtype))
        contexts = self._uploader.contexts(batch)
        shared = {index: contexts[index].shared_pages() for index in self._cascading}
        shared = shared if all(shared.values()) else {}
        step = self._step(batch, contexts, shared, bucket, has_outputs=not batch.wants_all)
        if bucket is None:
            try:
                return self._forward(step)
            finally:
                if step.cold:
                    step.cold.join()
        self._tokens[:rows].copy_(batch.tokens)
        self._graphs[bucket, bool(shared)]()
        return self._logits[:rows]

    def _bucket(self, batch: Batch) -> int | None:
        """Groups that share their experts take that of the largest batch, or else all take none."""
        agreed = self._dispatch.round if self._dispatch else None
        index = bisect_left(self._buckets, max(agreed.rows) if agreed else len(batch.tokens))
        if index == len(self._buckets) or not (agreed or batch).is_decode:
            return None
        return self._buckets[index]

    def _idle(self, batch: Batch) -> Callable[..., Tensor]:
        return lambda x, logits, router, weight, glu: experts.apply(
            x, logits, batch.tokens, router, weight, glu, ranks=self._ranks
        )

    def _step(
        self,
        batch: Batch,
        contexts: Mapping[int, Contexts],
        shared: Mapping[int, int],
        bucket: int | None,
        *,
        has_outputs: bool,
    ) -> CudaStep:
        """With a bucket, its inputs are padded, and go into the buffers that the graphs read."""
        inputs = self._uploader.send(batch, contexts, bucket, has_outputs)
        rows, attends = bucket or len(batch.tokens), {}
        for index, attender in self._attenders.items():
            whole, pages = contexts[index], shared.get(index, 0)
            prefix = whole.prefix(pages, rows) if pages else None
            own = whole.after(pages).padded(rows)
            attends[index] = attender.plan(own, prefix, fixed=bool(bucket))
        tokens = self._tokens[:bucket] if bucket else batch.tokens
        cold = ColdStep(self._cold, batch, bucket) if self._cold else None
        return CudaStep(tokens, inputs, attends, self._workspace, self._ranks, cold)

    def _run_fixed(self, step: CudaStep) -> None:
        logits = self._forward(step)
        if not len(self._logits):  # the first run is of the largest batch, and is not recorded
            self._logits = torch.empty_like(logits)
        self._logits[: len(logits)].copy_(logits)
