"""The `KernelBackend` for NVIDIA GPUs."""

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
from baton.kernels.cuda.attention.report import expected_attention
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


class CudaBackend:
    """Packs weights and creates pools on one GPU, and compiles a model's forward function.

    All work is queued on the calling thread's current device and stream. For tests, the backend
    also runs on a CPU, in Triton's interpreter.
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
        self._attention_description = expected_attention(attention, device, dtype)
        # Some container images enable TF32. The trials' references need float32 in any dtype.
        torch.set_float32_matmul_precision("highest")

    @property
    def kernel_outcomes(self) -> dict[tuple[str, str, str], int]:
        return self.selector.outcomes

    @property
    def description(self) -> str:
        """The GPU and what runs attention, which is only an expectation until `compile`."""
        on_gpu = self.device.type == "cuda"
        where = torch.cuda.get_device_name(self.device) if on_gpu else "Triton's interpreter"
        decode = "decode graphs" if on_gpu and self._wants_graphs else "no graphs"
        return f"cuda ({where}, {decode}, {self._attention_description})"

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
        capture = graphs.graph_capturer(self.device) if self._wants_graphs else None
        graph_sizes = graph_shapes.decode_sizes(limits.max_num_spans)
        max_graph_size = graph_sizes[-1] if capture else 0
        context = TrialContext(
            *(self.selector, trace, limits, self.dtype, collectives),
            max_decode_graph_size=max_graph_size,
            has_shared_weights=self._has_shared_weights,
            attention_backend=self._requested_attention,
        )
        kernels = choose_kernels(context)
        description = kernels.attention.describe()
        if not trace.is_draft_model:
            self._attention_description = description
        hisparse, last_group = None, max(trace.pools, default=0)
        if pool := trace.hisparse_pool:
            layer, sharers = trace.hisparse_attention, trace.selection_sharers
            hisparse = HiSparseWorkspace(pool, layer, sharers, limits, max_graph_size, self.dtype)
            last_group = max(last_group, pool.state.config.group_index)
        cuda_forward = CudaForward(forward, context, kernels, hisparse)
        if capture:
            # HiSparse plans a prompt's copies on the host.
            has_prefill_graphs = not (trace.is_draft_model or hisparse)
            largest = min(self._max_prefill_graph_size, limits.max_num_tokens) * has_prefill_graphs
            sizes = graph_sizes, graph_shapes.prefill_sizes(largest), limits.max_num_spans
            graph_set = graph_shapes.GraphSet(*sizes, is_draft_model=trace.is_draft_model)
            cuda_forward.capture(capture, graph_set, last_group + 1)
        return cuda_forward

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
