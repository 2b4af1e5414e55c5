"""The CPU's sampler, which computes `baton.kernels.sampling.sample` in one native call.

It runs right after a forward pass has flushed the processor's caches, when every call into torch
or NumPy is slow. So everything that depends only on a batch's shape is prepared once and reused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cpu.abi import pack_array
from baton.kernels.cpu.backend import choose_target
from baton.kernels.cpu.isa import Isa
from baton.kernels.cpu.ops.sampling.args import SamplerArgs
from baton.kernels.cpu.runtime.library import c_function, load_unit
from baton.kernels.sampling import SAMPLING_PARAMS, SamplerOutput, SamplingMetadata

_STEPS_IN_FLIGHT = 2
_MAX_CACHED_SHAPES = 256


class CpuSampler:
    """A `Sampler` for use by one thread. A result stays valid until the call after the next."""

    def __init__(self, isa: Isa | None = None) -> None:
        # Logits are always float32, so one build of this unit serves models of every dtype.
        unit = load_unit(choose_target(torch.float32, isa), "sampler")
        self._sample = c_function(unit, "sample", num_arguments=4)
        scratch_for = lru_cache(1)(lambda vocab: torch.empty(3, vocab, dtype=torch.float32))
        allocate = partial(_allocate, scratch_for)
        self._buffers = [lru_cache(_MAX_CACHED_SHAPES)(allocate) for _ in range(_STEPS_IN_FLIGHT)]
        self._turn = 0

    def __call__(self, logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        logits, counts = logits.contiguous(), metadata.token_counts
        num_rows, vocab = logits.shape
        drafts = b"" if metadata.drafts is None else metadata.drafts.contiguous().numpy()
        max_drafts = 0 if metadata.drafts is None else metadata.drafts.shape[1]
        # Copying these arrays into one buffer is faster than asking NumPy for each one's address.
        # The kernel expects them in this order.
        arrays = (
            metadata.params,
            _mask_addresses(metadata, vocab) if metadata.masked_rows else bytes(8 * num_rows),
            metadata.positions,
            metadata.req_indices,
            metadata.bias_starts,
            metadata.bias_tokens,
            metadata.bias_values,
            drafts,
        )
        packed = b"".join(arrays)  # type: ignore[arg-type]
        num_words = (5 + max_drafts) * num_rows + 1 + 2 * len(metadata.bias_tokens)
        if (
            len(packed) != num_rows * SAMPLING_PARAMS.itemsize + 4 * num_words
            or logits.dtype is not torch.float32
            or counts.stride() != (vocab, 1)
        ):
            raise ValueError(f"expected float32 logits, and 32-bit metadata for {num_rows} rows")
        max_top_logprobs = max(0, *metadata.params["top_logprobs"].tolist())
        self._turn = (self._turn + 1) % _STEPS_IN_FLIGHT
        buffers = self._buffers[self._turn](num_rows, vocab, max_top_logprobs, max_drafts)
        self._sample(buffers.args_address, logits.data_ptr(), counts.data_ptr(), packed)
        return buffers.output


def _mask_addresses(metadata: SamplingMetadata, vocab: int) -> NDArray[np.int64]:
    """Returns the address of each row's grammar mask, or 0 for a row that has none."""
    masks, count = metadata.masks, len(metadata.masked_rows)
    if masks is None or len(masks) != count or 8 * masks[0].nbytes < vocab or masks.strides[1] != 4:
        raise ValueError(f"expected {count} masks of {vocab} bits")
    addresses = np.zeros(len(metadata.params), np.int64)
    addresses[metadata.masked_rows] = masks.ctypes.data + masks.strides[0] * np.arange(count)
    return addresses


@dataclass(frozen=True, slots=True)
class _Buffers:
    """The output for one batch shape, and the other memory that its `SamplerArgs` needs alive."""

    output: SamplerOutput
    scratch: Tensor
    args: NDArray[np.int64]
    args_address: int


def _allocate(
    scratch_for: Callable[[int], Tensor], num_rows: int, vocab: int, top: int, max_drafts: int
) -> _Buffers:
    """Allocates the buffers for `[num_rows, vocab]` logits and `top` top logprobs in each row."""
    tokens, logprobs, top_tokens, top_logprobs = (
        torch.zeros(shape, dtype=dtype)
        for shape in ((num_rows,), (num_rows, top))
        for dtype in (torch.int32, torch.float32)
    )
    args = SamplerArgs(
        num_rows=num_rows,
        vocab_size=vocab,
        max_top_logprobs=top,
        max_drafts=max_drafts,
        scratch=scratch_for(vocab).data_ptr(),
        tokens=tokens.data_ptr(),
        logprobs=logprobs.data_ptr(),
        top_tokens=top_tokens.data_ptr(),
        top_logprobs=top_logprobs.data_ptr(),
    )
    output, packed = SamplerOutput(tokens, logprobs, top_tokens, top_logprobs), pack_array(args)
    return _Buffers(output, scratch_for(vocab), packed, packed.ctypes.data)
