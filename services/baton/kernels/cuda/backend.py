"""The `KernelBackend` for NVIDIA GPUs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, cast

import torch
from torch import Tensor

from baton.cache.host.pool import HostPool
from baton.cache.spec import KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.hisparse.config import HiSparseConfig
from baton.kernels import quantized
from baton.kernels.cuda import graph_shapes, graphs
from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.attention.metadata import AttentionBackend, max_decode_pages
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.compiled import CudaForward
from baton.kernels.cuda.hisparse.forward import HiSparseWorkspace
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.kernel_choice import choose_kernels
from baton.kernels.cuda.kv_cache.host_memory import CudaHostCopier
from baton.kernels.cuda.kv_cache.pool import CudaPool, checksums
from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.linear import CudaLinearWeight
from baton.kernels.cuda.moe.experts import CudaExpertWeights, pack_experts
from baton.kernels.cuda.op_tracer import OpTracer
from baton.kernels.cuda.quantized_weight import pack_quantized
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits, ExpertWeights, ForwardBatch, KVPool, Ops
from baton.kernels.quantized import QuantizedWeight, Weight
from baton_common.errors import StartupError

logger = logging.getLogger(__name__)


class CudaBackend:
    """Packs weights and creates pools on one GPU, and compiles a model's forward function.

    Attention uses FlashInfer where it supports the model, and Triton otherwise. All work is queued
    on the calling thread's current device and stream. For tests, the backend also runs on a CPU, in
    Triton's interpreter.
    """

    weight_layout = "cuda"
    checksums = staticmethod(checksums)

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        attention: Literal["auto", "flashinfer", "triton"] = "auto",
        graphs: bool = True,
        max_prefill_graph_size: int = 0,
        selector: KernelSelector | None = None,
        has_shared_weights: bool = False,
    ) -> None:
        self.selector = selector or KernelSelector(device)
        self._has_shared_weights = has_shared_weights
        self.device = device
        self.dtype = dtype
        self._requested_attention = attention
        self._wants_graphs = graphs
        self._max_prefill_graph_size = max_prefill_graph_size  # in tokens
        # The reason why Triton runs attention. It is also the switch: None means FlashInfer.
        self._why_triton: str | None = None
        if attention == "triton":
            self._why_triton = "--attention-backend triton was asked for"
        else:
            self._use_triton_if(flashinfer_backend.why_unavailable(device, dtype))
        if dtype == torch.float32:
            torch.set_float32_matmul_precision("highest")  # some container images enable TF32

    @property
    def kernel_outcomes(self) -> dict[tuple[str, str, str], int]:
        return self.selector.outcomes

    @property
    def description(self) -> str:
        """The GPU and the attention backend, which `compile` may still change to Triton."""
        on_gpu = self.device.type == "cuda"
        where = torch.cuda.get_device_name(self.device) if on_gpu else "Triton's interpreter"
        decode = "decode graphs" if on_gpu and self._wants_graphs else "no graphs"
        if self._why_triton:
            return f"cuda ({where}, {decode}, Triton attention: {self._why_triton})"
        return f"cuda ({where}, {decode}, FlashInfer {flashinfer_backend.version()} attention)"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> CudaLinearWeight:
        return self._pack_rows([weight], None if bias is None else [bias])

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> CudaLinearWeight:
        return self._pack_rows([gate, up], biases)

    pack_heads = pack

    def pack_experts(self, num_experts: int, experts: Iterable[ExpertWeights]) -> CudaExpertWeights:
        return pack_experts(num_experts, experts, self.dtype, self.device)

    def create_pool(self, group: KVCacheGroup, num_pages: int) -> CudaPool:
        return CudaPool(group, num_pages, self.device)

    def create_row_buffer(self, num_rows: int, features: int) -> Tensor:
        return torch.zeros(num_rows, features, dtype=self.dtype, device=self.device)

    def create_hisparse_pool(
        self, group: KVCacheGroup, num_pages: int, config: HiSparseConfig, max_num_spans: int
    ) -> CudaHiSparsePool:
        return CudaHiSparsePool(group, num_pages, self.device, config, max_num_spans, self.dtype)

    def create_host_copier(
        self, pools: Sequence[KVPool], host_pool: HostPool, heads: Sequence[range]
    ) -> CudaHostCopier:
        return CudaHostCopier(cast(Sequence[CudaPool], pools), host_pool, heads)

    def compile(
        self,
        forward: Callable[[Ops], Tensor],
        limits: BatchLimits,
        collectives: Collectives | None = None,
    ) -> Callable[[ForwardBatch], Tensor]:
        trace = OpTracer(limits, num_sms(self.device))
        forward(cast(Ops, trace))
        why_triton = self._why_triton or _why_flashinfer_unsupported(trace, limits, self.dtype)
        # All ranks must capture the same graphs, because each capture runs their collectives.
        if collectives and any(collectives.all_gather_int(int(bool(why_triton)))):
            why_triton = why_triton or "FlashInfer failed on another rank"
        if why_triton and not self._why_triton:
            if trace.is_draft_model:  # the target model may still use FlashInfer
                self._report_fallback(f"in the draft model, {why_triton}")
            else:
                self._use_triton_if(why_triton)

        capture = graphs.graph_capturer(self.device) if self._wants_graphs else None
        graph_sizes = graph_shapes.decode_sizes(limits.max_num_spans)
        max_graph_size, context_length = graph_sizes[-1] if capture else 0, limits.context_length
        context = TrialContext(
            *(self.selector, trace, limits, self.dtype, collectives),
            max_decode_graph_size=max_graph_size,
            has_shared_weights=self._has_shared_weights,
        )
        kernels = choose_kernels(context)
        backends = self._attention_backends(
            trace, max_graph_size, context_length, use_triton=bool(why_triton)
        )
        hisparse, last_group = None, max(trace.pools, default=0)
        if pool := trace.hisparse_pool:
            layer, sharers = trace.hisparse_attention, trace.selection_sharers
            hisparse = HiSparseWorkspace(pool, layer, sharers, limits, max_graph_size, self.dtype)
            last_group = max(last_group, pool.state.config.group_index)
            if not self._why_triton:
                logger.warning("the layers that HiSparse offloads use Triton attention")
        cuda_forward = CudaForward(forward, context, kernels, backends, hisparse)
        if capture:
            # HiSparse plans a prompt's copies on the host.
            has_prefill_graphs = not (trace.is_draft_model or hisparse)
            largest = min(self._max_prefill_graph_size, limits.max_num_tokens) * has_prefill_graphs
            sizes = graph_sizes, graph_shapes.prefill_sizes(largest), limits.max_num_spans
            graph_set = graph_shapes.GraphSet(*sizes, is_draft_model=trace.is_draft_model)
            cuda_forward.capture(capture, graph_set, last_group + 1)
        return cuda_forward

    def _attention_backends(
        self, trace: OpTracer, max_graph_size: int, context_length: int, *, use_triton: bool
    ) -> dict[int, AttentionBackend]:
        """Creates a backend for each KV group whose attention is planned on the host.

        Latent attention in Triton needs no plan, so its groups get none.
        """
        backends: dict[int, AttentionBackend] = {}
        kind = TritonAttentionBackend if use_triton else flashinfer_backend.FlashInferBackend
        for index, pool in trace.pools.items():
            sizing = pool.layers[0], max_graph_size, max_decode_pages(pool.group, context_length)
            if layer := trace.attention_layers.get(index):
                backends[index] = kind(layer, *sizing, pool.group.kv_codec, self.dtype)
            elif (mla := trace.dense_mla_layers.get(index)) and not use_triton:
                backends[index] = flashinfer_backend.FlashInferMLABackend(mla, *sizing)
        return backends

    def _use_triton_if(self, reason: str | None) -> None:
        """Falls back to Triton attention if there is a `reason`, unless FlashInfer is required."""
        if reason is not None:
            self._report_fallback(reason)
            self._why_triton = reason

    def _report_fallback(self, reason: str) -> None:
        if self._requested_attention == "flashinfer":
            raise StartupError(f"--attention-backend flashinfer was asked for, but {reason}")
        logger.warning("using Triton attention, a slower path: %s", reason)

    def _pack_rows(
        self, weights: Sequence[Weight], biases: Sequence[Tensor] | None
    ) -> CudaLinearWeight:
        """Packs several linear layers as one, by stacking their weights' rows (output features)."""
        bias = None if biases is None else self._concat(biases)
        if isinstance(weights[0], QuantizedWeight):
            weight = quantized.concat_rows(cast(Sequence[QuantizedWeight], weights))
            return CudaLinearWeight(pack_quantized(weight, self.device), bias)
        return CudaLinearWeight(self._concat(cast(Sequence[Tensor], weights)), bias)

    def _concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenates host tensors directly into a new device tensor of the backend's dtype."""
        sizes = [len(part) for part in parts]
        out = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for target, part in zip(torch.split(out, sizes), parts, strict=True):
            target.copy_(part)
        return out


def _why_flashinfer_unsupported(
    trace: OpTracer, limits: BatchLimits, dtype: torch.dtype
) -> str | None:
    """Returns why FlashInfer cannot run this model's attention, or None if it can.

    If it fails on any KV group that it has a kernel for, it is used for none.
    """
    if not (trace.attention_layers or trace.dense_mla_layers):
        is_sparse = trace.has_sparse_latents or trace.hisparse_pool
        kind = "sparse or compressed" if is_sparse else "recurrent"
        return f"FlashInfer's paged attention has no kernel for {kind} layers"
    for index in trace.dense_mla_layers:
        if codec := trace.pools[index].group.kv_codec:
            return f"only Triton's MLA kernel can read a KV cache in {codec.name}"
    for index, layer in trace.attention_layers.items():  # before any build, which takes minutes
        if reason := flashinfer_backend.why_no_kernel(layer, trace.pools[index].group.kv_codec):
            return reason
    logger.info("trying FlashInfer; its first build for a head size takes minutes")
    for index, layer in trace.attention_layers.items():
        cache, codec = trace.pools[index].layers[0], trace.pools[index].group.kv_codec
        if reason := flashinfer_backend.why_build_fails(layer, cache, codec, dtype):
            return reason
    for index, mla in trace.dense_mla_layers.items():
        cache = trace.pools[index].layers[0]
        if reason := flashinfer_backend.why_mla_unsupported(mla, cache, limits):
            return reason
    return None
