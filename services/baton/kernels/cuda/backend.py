"""The backend for NVIDIA GPUs: it holds the weights, and chooses how attention and decode run."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Literal, cast

import torch
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.cache.host_pool import HostPool
from baton.cache.offload import Offload
from baton.kernels import fp8
from baton.kernels.collectives import Collectives
from baton.kernels.cuda import checksum, flash, flash_latent, graphs
from baton.kernels.cuda.attention import TritonAttention
from baton.kernels.cuda.contexts import Attender, most_pages
from baton.kernels.cuda.experts import Experts
from baton.kernels.cuda.experts import pack as pack_experts
from baton.kernels.cuda.fp8 import Paired
from baton.kernels.cuda.fp8 import pack as pack_fp8
from baton.kernels.cuda.host import CudaCopies
from baton.kernels.cuda.hot.pool import CudaColdPool
from baton.kernels.cuda.hot.step import Cold
from baton.kernels.cuda.inputs import Uploader
from baton.kernels.cuda.launch import processors
from baton.kernels.cuda.pool import CudaPool
from baton.kernels.cuda.runner import Runner
from baton.kernels.cuda.step import Matrix, Workspace
from baton.kernels.cuda.survey import Survey
from baton.kernels.fp8 import Fp8, Weight
from baton.kernels.interface import Batch, KvPool, Limits, Step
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

    @property
    def weight_layout(self) -> str:
        return "cuda"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return Matrix(self._weight([weight]), None if bias is None else self._stack([bias]))

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> Matrix:
        return Matrix(self._weight([gate, up]), None if biases is None else self._stack(biases))

    def pack_heads(self, weight: Tensor) -> Matrix:
        return self.pack(weight)

    def pack_experts(self, count: int, experts: Iterable[tuple[Weight, Weight, Weight]]) -> Experts:
        return pack_experts(count, experts, self.dtype, self.device)

    def pool(self, group: StateGroup, pages: int) -> CudaPool:
        return CudaPool(group, pages, self.device)

    def cold_pool(
        self, group: StateGroup, pages: int, offload: Offload, spans: int
    ) -> CudaColdPool:
        return CudaColdPool(group, pages, self.device, offload, spans, self.dtype)

    def host_copies(
        self, pools: Sequence[KvPool], host: HostPool, heads: Sequence[range]
    ) -> CudaCopies:
        return CudaCopies(cast(Sequence[CudaPool], pools), host, heads)

    def checksums(self, rows: Tensor) -> Tensor:
        return checksum.checksums(rows)

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        survey = Survey(limits, processors(self.device))
        forward(cast(Step, survey))
        if not self._why_triton:
            self._fall_back(_why_refused(survey, limits, self.dtype))
        # Ranks must capture the same graphs, since each capture runs their collectives.
        if ranks and any(ranks.exchange(int(bool(self._why_triton)))) and not self._why_triton:
            self._fall_back("FlashInfer failed on another rank")

        capture = graphs.capturer(self.device) if self._wants_graphs else None
        buckets = graphs.buckets(limits.spans)
        groups = {index: pool.group for index, pool in survey.pools.items()}

        def sizes(index: int) -> tuple[Tensor, int, int]:
            pages = most_pages(groups[index], limits.context_length)
            return survey.pools[index].layers[0], buckets[-1] if capture else 0, pages

        kind = TritonAttention if self._why_triton else flash.FlashAttention
        attenders: dict[int, Attender] = {
            index: kind(layer, *sizes(index), groups[index].packing, self.dtype)
            for index, layer in survey.attentions.items()
        }
        if not self._why_triton:
            for index, dense in survey.dense.items():
                attenders[index] = flash_latent.FlashLatent(dense, *sizes(index))
        uploader = Uploader(groups, survey.attentions, limits.context_length, self.device)
        memory = torch.empty(survey.workspace_words, dtype=torch.float32, device=self.device)
        workspace = Workspace(memory, limits.context_length)
        cold, last = None, max(groups, default=0)
        if pool := survey.cold:
            layers, rows = (survey.cold_attention, survey.sharers), buckets[-1] if capture else 0
            cold, last = (
                Cold(pool, *layers, limits, rows, self.dtype),
                max(last, pool.hot.offload.group),
            )
            if not self._why_triton:
                logger.warning("the layers that HiSparse offloads use Triton attention")
        runner = Runner(forward, uploader, attenders, workspace, ranks, cold, self.dtype)
        if capture:
            runner.capture(capture, buckets, last + 1)
        return runner

    def _fall_back(self, reason: str | None) -> None:
        if reason is None:
            return
        if self._attention == "flashinfer":
            raise StartupError(f"--attention-backend flashinfer was asked for, but {reason}")
        logger.warning("using Triton attention, a slower path: %s", reason)
        self._why_triton = reason

    def _weight(self, parts: Sequence[Weight]) -> Tensor | Paired:
        if isinstance(parts[0], Fp8):
            return pack_fp8(fp8.stack(cast(Sequence[Fp8], parts)), self.device)
        return self._stack(cast(Sequence[Tensor], parts))

    def _stack(self, parts: Sequence[Tensor]) -> Tensor:
        sizes = [len(part) for part in parts]
        whole = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for target, part in zip(torch.split(whole, sizes), parts, strict=True):
            target.copy_(part)
        return whole


def _why_refused(survey: Survey, limits: Limits, dtype: torch.dtype) -> str | None:
    """FlashInfer takes all the groups that it has a kernel for, or none."""
    if not (survey.attentions or survey.dense):
        kind = "sparse or compressed" if survey.has_other_latents or survey.cold else "recurrent"
        return f"FlashInfer's paged attention has no kernel for {kind} layers"
    codecs = {index: pool.group.packing for index, pool in survey.pools.items()}
    if codec := next(filter(None, map(codecs.get, survey.dense)), None):
        return f"only Triton's MLA kernel reads {codec.name} rows"
    logger.info("trying FlashInfer; its first build for a head size takes minutes")
    caches = {index: pool.layers[0] for index, pool in survey.pools.items()}
    reasons = chain(
        (
            flash.why_refused(layer, caches[i], codecs[i], dtype)
            for i, layer in survey.attentions.items()
        ),
        (flash_latent.why_refused(layer, caches[i], limits) for i, layer in survey.dense.items()),
    )
    return next(filter(None, reasons), None)
