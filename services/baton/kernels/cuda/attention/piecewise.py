"""Attention in the CUDA graphs of steps with prompts, which it divides into pieces.

The plan of such a step depends on its spans' lengths, and so do the kernels' grids. Attention
therefore runs eagerly between two graphs, and exchanges its operands with them in fixed buffers.
"""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from baton.kernels.cuda.attention.metadata import AttentionFn
from baton.kernels.cuda.graphs import GraphCapturer


class PiecewiseAttention:
    """Gives graphs an `AttentionFn` for each KV group that calls the current step's own."""

    def __init__(self, capturer: GraphCapturer, value_dims: Mapping[int, int]) -> None:
        """`value_dims` has the size of each group's heads in the result."""
        self._capturer = capturer
        self._value_dims = value_dims
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}  # the queries and the result
        self._planned: Mapping[int, AttentionFn] = {}
        self._num_tokens = 0

    @property
    def for_capture(self) -> dict[int, AttentionFn]:
        """The functions to capture. The largest graph must be captured first."""
        return {group: partial(self._record, group) for group in self._value_dims}

    def set_step(self, planned: Mapping[int, AttentionFn], num_tokens: int) -> None:
        """Sets what the next replay calls, on its first `num_tokens`. The others are padding."""
        self._planned, self._num_tokens = planned, num_tokens

    def _record(
        self, group: int, q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        assert out is None
        if group not in self._buffers:  # this is the first graph's warm-up, and not captured
            result = q.new_zeros(*q.shape[:2], self._value_dims[group])
            self._buffers[group] = q.new_empty(q.shape), result
        queries, result = self._buffers[group]
        queries[: len(q)].copy_(q)
        self._capturer.run_eagerly(partial(self._run, group, cache, sinks))
        return result[: len(q)]

    def _run(self, group: int, cache: Tensor, sinks: Tensor | None) -> None:
        if count := self._num_tokens:
            queries, result = self._buffers[group]
            self._planned[group](queries[:count], cache, sinks, result[:count])
