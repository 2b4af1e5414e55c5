"""The backend for NVIDIA GPUs: it holds the weights, and chooses how attention and decode run."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, cast

import torch
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.kernels.collectives import Collectives
from baton.kernels.cuda import checksum, flash, graphs
from baton.kernels.cuda.attention import TritonAttention
from baton.kernels.cuda.launch import blocks
from baton.kernels.cuda.pool import CudaPool
from baton.kernels.cuda.runner import Group, Runner
from baton.kernels.cuda.step import Matrix
from baton.kernels.interface import Attention, Batch, Limits, Step
from baton_proto.errors import StartupError

logger = logging.getLogger(__name__)


class CudaBackend:
    """Its work goes to the calling thread's current device and stream."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        attention: Literal["auto", "flashinfer", "triton"] = "auto",
        graphs: bool = True,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._attention = attention
        self._wants_graphs = graphs
        self._why_triton: str | None = None
        if attention == "triton":
            self._why_triton = "--attention-backend triton was asked for"
        else:
            self._fall_back(flash.why_missing(device, dtype))
        if dtype == torch.float32:
            torch.set_float32_matmul_precision("highest")  # some images switch TF32 on

    @property
    def description(self) -> str:
        """Only after `compile` is it sure that FlashInfer takes the model."""
        on_gpu = self.device.type == "cuda"
        where = torch.cuda.get_device_name(self.device) if on_gpu else "Triton's interpreter"
        decode = "decode graphs" if on_gpu and self._wants_graphs else "no graphs"
        if self._why_triton:
            return f"cuda ({where}, {decode}, Triton attention: {self._why_triton})"
        return f"cuda ({where}, {decode}, FlashInfer {flash.version()} attention)"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(self._stack([weight]), None if bias is None else self._stack([bias]))

    def pack_gated(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None = None
    ) -> Matrix:
        return Matrix(self._stack([gate, up]), None if biases is None else self._stack(biases))

    def pool(self, group: StateGroup, pages: int) -> CudaPool:
        return CudaPool(group, pages, self.device)

    def checksums(self, rows: Tensor) -> Tensor:
        return checksum.checksums(rows)

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        survey = _Survey()
        forward(cast(Step, survey))
        for layer, pool in survey.groups.values():
            if not self._why_triton:
                logger.info("trying FlashInfer; its first build for a head size takes minutes")
                self._fall_back(flash.why_refused(layer, pool.layers[0]))
        # Ranks must capture the same graphs, since each capture runs their collectives.
        if ranks and any(ranks.exchange(int(bool(self._why_triton)))) and not self._why_triton:
            self._fall_back("FlashInfer failed on another rank")

        capture = graphs.capturer(self.device) if self._wants_graphs else None
        buckets = graphs.buckets(limits.spans)
        kind = TritonAttention if self._why_triton else flash.FlashAttention
        groups = {}
        for index, (layer, pool) in survey.groups.items():
            most_pages = blocks(limits.context_length, pool.page_size)
            attender = kind(layer, pool.layers[0], buckets[-1] if capture else 0, most_pages)
            groups[index] = Group(pool.page_size, attender)
        runner = Runner(forward, groups, self.device, ranks)
        if capture:
            runner.capture(capture, buckets)
        return runner

    def _fall_back(self, reason: str | None) -> None:
        if reason is None:
            return
        if self._attention == "flashinfer":
            raise StartupError(f"--attention-backend flashinfer was asked for, but {reason}")
        logger.warning("using Triton attention, a slower path: %s", reason)
        self._why_triton = reason

    def _stack(self, parts: Sequence[Tensor]) -> Tensor:
        sizes = [len(part) for part in parts]
        whole = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for target, part in zip(torch.split(whole, sizes), parts, strict=True):
            target.copy_(part)
        return whole


class _Survey:
    """A `Step` that computes nothing, and notes each group's attention and pool."""

    def __init__(self) -> None:
        self.groups: dict[int, tuple[Attention, CudaPool]] = {}

    def attention(self, qkv: None, layer: Attention, pool: CudaPool) -> None:
        first, _ = self.groups.setdefault(layer.group, (layer, pool))
        assert (first.heads, first.scale) == (layer.heads, layer.scale), "a group has one plan"

    def __getattr__(self, operation: str) -> Callable[..., None]:
        return lambda *arguments, **options: None
