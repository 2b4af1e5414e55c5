"""FlashInfer's all-reduce over peer memory, which can also apply the RMSNorm that follows it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives, CommBuffer
from baton.kernels.cuda.comm.choice import shared_buffer
from baton.kernels.params import NormParams

# It has one buffer for its two-shot kernel and three for its one-shot kernel.
_NUM_BUFFERS = 4


@dataclass(frozen=True)
class FusedNorm:
    """An RMSNorm whose weight is `gamma + bias`, with `gamma` in the activations' dtype."""

    params: NormParams
    gamma: Tensor
    bias: float

    @classmethod
    def of(cls, norm: NormParams, dtype: torch.dtype) -> "FusedNorm":
        """Some checkpoints store a weight minus 1, which only a bias of 1 keeps exact."""
        weight = norm.weight.float()
        options = [cls(norm, (weight - bias).to(dtype), bias) for bias in (0.0, 1.0)]
        return min(options, key=lambda o: float((o.gamma.float() + o.bias - weight).abs().max()))


@dataclass(frozen=True)
class AllReduceShape:
    """What a workspace is sized for."""

    max_num_tokens: int
    width: int
    dtype: torch.dtype


def why_unsupported(shape: AllReduceShape, collectives: Collectives, capability: int) -> str | None:
    """Returns why FlashInfer's all-reduce is not meant for this worker, or None if it is."""
    if capability // 10 not in (9, 10):
        return "it needs Hopper or a data center Blackwell"
    if not collectives.is_on_one_node or collectives.size not in (2, 4, 8):
        return "it needs 2, 4 or 8 TP ranks on one node"
    if shape.dtype.itemsize != 2 or shape.width % 8:
        return "it needs a 16-bit dtype, and a width that is a multiple of 8"
    return None


class FlashInferAllReduce:
    """Sums in float32 in the order of the ranks. All ranks must create it together."""

    def __init__(self, collectives: Collectives, shape: AllReduceShape) -> None:
        from flashinfer import comm

        self._comm = comm
        self._workspace, self._zeros = shared_buffer(
            collectives,
            shape,
            prepare=comm.trtllm_ar.get_trtllm_comm_module,
            create=lambda: _create(collectives, shape),
        )

    def __call__(self, x: Tensor, norm: FusedNorm | None) -> tuple[Tensor, Tensor | None]:
        """Returns the sum, and with `norm` also the normalized sum."""
        patterns, summed = self._comm.AllReduceFusionPattern, torch.empty_like(x)
        options = {"output": summed, "launch_with_pdl": True, "fp32_acc": True}
        if norm is None:
            self._comm.allreduce_fusion(x, self._workspace, patterns.kAllReduce, **options)
            return summed, None
        # The first rank's matmul has added the residual, but no pattern has a norm without one.
        normed = self._comm.allreduce_fusion(
            *(x, self._workspace, patterns.kARResidualRMSNorm),
            residual_in=self._zeros[: len(x)],
            residual_out=summed,
            norm_out=torch.empty_like(x),
            rms_gamma=norm.gamma,
            rms_eps=norm.params.eps,
            weight_bias=norm.bias,
            **options,
        )
        return summed, normed


def _create(collectives: Collectives, shape: AllReduceShape) -> CommBuffer:
    from flashinfer import comm

    peers = _Peers(collectives)
    try:
        zeros = torch.zeros(
            shape.max_num_tokens, shape.width, dtype=shape.dtype, device=collectives.device
        )
        workspace = comm.create_allreduce_fusion_workspace(
            backend="trtllm",
            world_size=collectives.size,
            rank=collectives.rank,
            max_token_num=shape.max_num_tokens,
            hidden_dim=shape.width,
            dtype=shape.dtype,
            comm_backend=peers,
            group=collectives.tp_group,
        )
    finally:
        peers.leave()
    return CommBuffer((workspace, zeros), _NUM_BUFFERS * collectives.size * zeros.nbytes)


class _Peers:
    """The part of FlashInfer's `CommBackend` through which the ranks exchange memory handles.

    A rank whose set-up fails says so in one last exchange. The others then raise an error at their
    next step, where they would otherwise wait for that rank forever.
    """

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._has_lost_peer = False

    def Get_rank(self) -> int:
        return self._collectives.rank

    def Get_size(self) -> int:
        return self._collectives.size

    def allgather(self, data: Any) -> tuple[Any, ...]:
        have_left, values = zip(*self._collectives.all_gather_object((False, data)), strict=True)
        if any(have_left):
            self._has_lost_peer = True
            raise RuntimeError(f"TP rank {have_left.index(True)} has failed")
        return tuple(values)

    def barrier(self) -> None:
        self.allgather(None)

    def leave(self) -> None:
        if not self._has_lost_peer:
            self._collectives.all_gather_object((True, None))
