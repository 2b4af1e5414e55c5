"""Runs a model on batches: metadata goes up first, and then a graph or the kernels one by one."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels.collectives import Collectives
from baton.kernels.cuda.contexts import CASCADE_SPANS, Attender, Contexts
from baton.kernels.cuda.graphs import Capture, Work
from baton.kernels.cuda.step import CudaStep, GroupInputs
from baton.kernels.interface import Batch, Step
from baton.kernels.streams import ALIGNMENT, upload


@dataclass(frozen=True)
class Group:
    page_size: int
    attender: Attender


class Runner:
    def __init__(
        self,
        forward: Callable[[Step], Tensor],
        groups: Mapping[int, Group],
        device: torch.device,
        ranks: Collectives | None,
    ) -> None:
        self._forward = forward
        self._groups = groups
        self._device = device
        self._ranks = ranks
        self._can_cascade = all(group.attender.can_cascade for group in groups.values())
        self._buckets: list[int] = []
        self._graphs: dict[tuple[int, bool], Work] = {}  # by rows, and whether it is a cascade
        # What the graphs read and write, beside the attenders' metadata.
        self._tokens = self._logits = torch.empty(0)
        self._places: dict[int, Tensor] = {}

    def capture(self, capture: Capture, buckets: list[int]) -> None:
        """Captures decode steps of nothing but padding, which write no page."""
        self._buckets, largest = buckets, buckets[-1]
        self._tokens = torch.zeros(largest, dtype=torch.int32, device=self._device)
        self._places = {
            index: self._tokens.new_empty(2 * (4 * largest + ALIGNMENT), dtype=torch.uint8)
            for index in self._groups
        }
        for rows in reversed(buckets):  # the smaller then fit in the memory of the larger
            may_cascade = self._can_cascade and rows >= CASCADE_SPANS
            for shared in (0, 1) if may_cascade else (0,):
                groups = {
                    index: self._inputs(index, _no_spans(group.page_size), shared, rows)
                    for index, group in self._groups.items()
                }
                step = CudaStep(self._tokens[:rows], groups, None, self._ranks)
                self._graphs[rows, bool(shared)] = capture(partial(self._run_fixed, step))

    def __call__(self, batch: Batch) -> Tensor:
        contexts = {
            index: Contexts(
                batch.row_starts, batch.lengths, batch.page_tables[index], each.page_size
            )
            for index, each in self._groups.items()
        }
        shared = {
            i: each.shared_pages() if self._can_cascade else 0 for i, each in contexts.items()
        }
        is_cascade = all(shared.values())
        rows = len(batch.tokens)
        wants_all = np.array_equal(batch.output_rows, np.arange(rows))
        bucket = self._bucket(rows) if wants_all and rows == len(batch.lengths) else None
        groups = {
            index: self._inputs(index, each, shared[index] if is_cascade else 0, bucket)
            for index, each in contexts.items()
        }
        if bucket is None:
            outputs = None if wants_all else upload([batch.output_rows], self._device)[0]
            return self._forward(CudaStep(batch.tokens, groups, outputs, self._ranks))
        self._tokens[:rows].copy_(batch.tokens)
        self._graphs[bucket, is_cascade]()
        return self._logits[:rows]

    def _bucket(self, rows: int) -> int | None:
        index = bisect_left(self._buckets, rows)
        return self._buckets[index] if index < len(self._buckets) else None

    def _inputs(self, group: int, whole: Contexts, shared: int, bucket: int | None) -> GroupInputs:
        """With a bucket, they are padded, and go into the buffers that its graphs read."""
        rows = bucket or whole.rows
        positions, slots = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
        positions[: whole.rows], slots[: whole.rows] = whole.places()
        places = upload([positions, slots], self._device, self._places[group] if bucket else None)
        own = whole.after(shared).padded(rows)
        prefix = whole.prefix(shared, rows) if shared else None
        attend = self._groups[group].attender.plan(own, prefix, fixed=bool(bucket))
        return GroupInputs(places[0], places[1], attend)

    def _run_fixed(self, step: CudaStep) -> None:
        logits = self._forward(step)
        if not len(self._logits):  # the first run is of the largest batch, and is not recorded
            self._logits = torch.empty_like(logits)
        self._logits[: len(logits)].copy_(logits)


def _no_spans(page_size: int) -> Contexts:
    """Its table has two columns: one page to share, and one for the padding."""
    nothing = np.zeros(0, np.int32)
    return Contexts(np.zeros(1, np.int32), nothing, np.zeros((1, 2), np.int32), page_size)
