"""Attention backends that give each part of a step to the kernel that suits it."""

import numpy as np
from torch import Tensor

from baton.kernels.cuda.attention.metadata import (
    CASCADE_MIN_SPANS,
    AttentionBackend,
    AttentionFn,
    AttentionMetadata,
)

_WIDE_TILE = 128  # the tokens in a tile of FA3 and of trtllm-gen, for one head
# More scores than this take an H100 about 0.1 ms, in which the host can make several launches.
_MAX_LIGHT_SCORES = 2**26
_DECODE_COST = 32  # reading a context takes about as long as scoring it for this many tokens


class MixedAttention:
    """Runs a step's decodes on one backend, and its prompts on another.

    One kernel for both would have tiles that are too large for the first or too small for the rest.
    """

    def __init__(self, decode: AttentionBackend, prompts: AttentionBackend) -> None:
        self.can_cascade = decode.can_cascade
        self._decode, self._prompts = decode, prompts

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        num_spans = len(metadata.seq_lens)
        if for_graph or (cut := metadata.num_leading_decodes) == num_spans:
            return self._decode.plan(metadata, prefix, for_graph=for_graph)
        prompts = _plan_part(self._prompts, metadata.spans(cut, num_spans), prefix)
        if not cut:
            return prompts
        decodes = _plan_part(self._decode, metadata.spans(0, cut), prefix)
        first = int(metadata.query_start_loc[cut])

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            out = q.new_empty(q.shape) if out is None else out
            decodes(q[:first], cache, sinks, out[:first])
            prompts(q[first:], cache, sinks, out[first:])
            return out

        return attend


class UndividedIfLight:
    """Runs a mixed step on `single` if it is little work, and all other steps on `mixed`.

    It is for kernels that take several launches each, which would hold up such a short step.
    """

    def __init__(self, mixed: AttentionBackend, single: AttentionBackend, num_heads: int) -> None:
        self.can_cascade = mixed.can_cascade
        self._mixed, self._single, self._num_heads = mixed, single, num_heads

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        if not (for_graph or prefix) and 0 < metadata.num_leading_decodes < len(metadata.seq_lens):
            tokens = np.maximum(np.diff(metadata.query_start_loc), _DECODE_COST, dtype=np.int64)
            if tokens @ metadata.seq_lens * self._num_heads <= _MAX_LIGHT_SCORES:
                return self._single.plan(metadata, None, for_graph=False)
        return self._mixed.plan(metadata, prefix, for_graph=for_graph)


class WideOrSplitAttention:
    """Runs prompts on a `wide` kernel, which never splits a context, if they can fill the GPU so.

    Others, such as a short question about a long document, run on a kernel that can `split`. The
    wide kernel is taken to be `speedup` times as fast when both are busy.
    """

    def __init__(
        self,
        wide: AttentionBackend,
        split: AttentionBackend,
        *,
        speedup: int,
        num_heads: int,
        window: int | None,
        sm_count: int,
    ) -> None:
        self.can_cascade = split.can_cascade
        self._wide, self._split, self._speedup = wide, split, speedup
        self._num_heads, self._window, self._sm_count = num_heads, window, sm_count

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        whole = metadata.with_prefix(prefix) if prefix else metadata
        query_lens, lengths = np.diff(whole.query_start_loc), whole.seq_lens.astype(np.int64)
        if self._window:
            lengths = np.minimum(lengths, self._window + _WIDE_TILE)
        # Both times are in keys that one SM reads for a wide tile.
        tiles_per_sm = self._num_heads / self._sm_count
        wide = max(lengths.max(), (-(-query_lens // _WIDE_TILE) * lengths).sum() * tiles_per_sm)
        split = (query_lens / _WIDE_TILE * lengths).sum() * tiles_per_sm * self._speedup
        if wide <= split:
            return self._wide.plan(whole, None, for_graph=for_graph)
        return self._split.plan(metadata, prefix, for_graph=for_graph)


def _plan_part(
    backend: AttentionBackend, part: AttentionMetadata, prefix: AttentionMetadata | None
) -> AttentionFn:
    if prefix is None:
        return backend.plan(part, None, for_graph=False)
    if not backend.can_cascade or len(part.seq_lens) < CASCADE_MIN_SPANS:
        return backend.plan(part.with_prefix(prefix), None, for_graph=False)
    own_prefix = prefix.prefix(prefix.block_table.shape[1], part.num_tokens)
    return backend.plan(part, own_prefix, for_graph=False)
