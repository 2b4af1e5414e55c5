"""Exchanges tokens through DeepEP's `ElasticBuffer`, whose kernels send them from the GPU.

Without a CPU sync, its sizes stay on the device. One kind of call thus serves both decode steps and
prompts, and a CUDA graph holds all of it.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives, CommBuffer, get_moe_dispatcher
from baton.distributed.moe_dispatch import Dispatched, EPGroup, RoutedTokens, RunEagerly
from baton.kernels.cuda.comm.choice import SetUpError, shared_buffer

logger = logging.getLogger(__name__)

# This is what DeepEP takes when nothing overlaps its kernels. Its own estimate runs `ibstat`, and
# divides by zero on a node that lacks that program.
_NUM_SMS = 64
# Its kernels abort after waiting this long for a peer, which at start-up may still be compiling.
_GPU_TIMEOUT_SECONDS = 1800
_HIDDEN_MULTIPLE = 256
_MAX_TOP_K = 32
_MAX_EXPERTS, _MAX_EXPERTS_PER_RANK = 2048, 256


@dataclass(frozen=True)
class DeepEPShape:
    """What a buffer is sized for. DeepEP compiles its kernels for these values."""

    max_num_tokens: int  # on one rank
    hidden_size: int
    top_k: int


def why_unsupported(
    shape: DeepEPShape, group: EPGroup, num_local_experts: int, dtype: torch.dtype, capability: int
) -> str | None:
    """Returns why DeepEP is not meant for this worker, or None if it is."""
    if not group.spans_nodes:
        return "the worker has only one node"
    if capability // 10 not in (9, 10):
        return "it needs Hopper or a data center Blackwell"
    if dtype != torch.bfloat16:
        return "it adds results only in bfloat16"
    if shape.hidden_size % _HIDDEN_MULTIPLE:
        return f"the hidden size must be a multiple of {_HIDDEN_MULTIPLE}"
    if shape.top_k > _MAX_TOP_K:
        return f"a token may have at most {_MAX_TOP_K} experts"
    if num_local_experts > _MAX_EXPERTS_PER_RANK or num_local_experts * group.size > _MAX_EXPERTS:
        return f"it serves at most {_MAX_EXPERTS} experts, and {_MAX_EXPERTS_PER_RANK} on a rank"
    return None


class DeepEPExchange:
    """A `TokenExchange` for tokens that name no expert twice. All ranks must create it together."""

    def __init__(self, collectives: Collectives, shape: DeepEPShape, num_sms: int) -> None:
        import deep_ep

        dispatcher = get_moe_dispatcher(collectives)
        assert dispatcher.ep_group
        self._group, self._local_experts = dispatcher.ep_group, dispatcher.local_experts
        self._id_dtype = deep_ep.topk_idx_t
        self._num_sms = min(num_sms, _NUM_SMS)
        self._buffer = shared_buffer(
            collectives, shape, prepare=_find_nvcc, create=lambda: _create(self._group, shape)
        )

    def dispatch(
        self, local: RoutedTokens, counts: Sequence[int], run_eagerly: RunEagerly | None = None
    ) -> Dispatched:
        (x, ids, weights), experts, total = local, self._local_experts, sum(counts)
        # DeepEP numbers only the experts of this EP group.
        owners = self._group.expert_owners(ids, experts)
        ids = torch.where(owners >= 0, owners * len(experts) + ids % len(experts), -1)
        if not len(x):  # a padding token spares its kernels the null pointers of empty tensors
            x, weights = (each.new_zeros(1, each.shape[1]) for each in (x, weights))
            ids = ids.new_full(weights.shape, -1)
        received, ids, weights, handle, _ = self._buffer.dispatch(
            x,
            topk_idx=ids.to(self._id_dtype),
            topk_weights=weights,
            num_experts=self._group.size * len(experts),
            num_sms=self._num_sms,
            do_handle_copy=False,
            do_cpu_sync=False,
        )
        # The results have room for the largest step. The rows after those that have arrived are
        # uninitialized, and the others number this rank's experts from 0.
        rows = torch.arange(total, device=x.device)[:, None]
        is_real = (rows < handle.psum_num_recv_tokens_per_scaleup_rank[-1]) & (ids[:total] >= 0)
        ids = torch.where(is_real, ids[:total] + experts.start, -1).to(local.topk_ids.dtype)

        def combine(outputs: Tensor) -> Tensor:
            received[:total].copy_(outputs)
            summed: Tensor = self._buffer.combine(received, handle)[0]
            return summed[: len(local.x)]

        return Dispatched(RoutedTokens(received[:total], ids, weights[:total]), combine)


def release(collectives: Collectives, shape: DeepEPShape) -> None:
    """Frees the buffer that a trial has created, if it has. All ranks must call this together."""
    buffer = collectives.comm_buffers.get(shape)
    if not buffer or isinstance(buffer.handle, SetUpError):
        return
    try:
        buffer.handle.destroy()
    except RuntimeError as error:  # this compiles a barrier, which may be what failed in the trial
        logger.warning("DeepEP is not used, but its buffer could not be freed: %s", error)
    else:
        del collectives.comm_buffers[shape]


def _find_nvcc() -> None:
    """Fails now if the first dispatch could not compile, when the peers would wait on the GPU."""
    import deep_ep

    nvcc = os.environ.get("EP_JIT_NVCC_COMPILER") or f"{deep_ep.find_cuda_home()}/bin/nvcc"
    if not os.path.exists(nvcc):
        raise FileNotFoundError(f"DeepEP compiles with {nvcc}, which is missing; set CUDA_HOME")


def _create(group: EPGroup, shape: DeepEPShape) -> CommBuffer:
    import deep_ep

    buffer: Any = deep_ep.ElasticBuffer(
        group.device_group or torch.distributed.group.WORLD,
        num_max_tokens_per_rank=shape.max_num_tokens,
        hidden=shape.hidden_size,
        num_topk=shape.top_k,
        prefer_overlap_with_compute=False,
        sl_idx=0,  # the fabric's default service level; EP_OVERRIDE_RDMA_SL sets another
        num_gpu_timeout_secs=_GPU_TIMEOUT_SECONDS,
        explicitly_destroy=True,  # its destructor would wait for all ranks when one exits
    )
    return CommBuffer(buffer, buffer.num_bytes)
