"""Times the quantized experts of one MoE layer with each kernel that the GPU supports.

A case covers queuing the tokens, both matmuls, and the weighted sum, but not the routing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor

from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.cuda.launch import cdiv
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.expert_layer import ExpertLayer, quantized
from baton.kernels.cuda.moe.expert_trial import expert_candidates
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.interface import ExpertWeights
from baton.kernels.params import SWIGLU, LocalExperts, MoERouting
from baton.kernels.quantized import QuantizedWeight
from benchmarks import roofline
from benchmarks.quantized_weights import FORMATS
from benchmarks.roofline import KernelCase, num_calls


@dataclass(frozen=True)
class ExpertShape:
    """One rank's part of an MoE layer, and the numbers of tokens to time it with."""

    num_experts: int
    top_k: int
    hidden: int
    inner: int
    formats: tuple[str, ...]  # keys of `FORMATS`
    batches: tuple[int, ...] = 1, 64, 512, 8192
    ep_size: int = 1


REAL = {
    "Qwen3-30B": ExpertShape(128, 8, 2048, 768, ("fp8", "fp8-row", "nvfp4")),
    "V3 at TP 8": ExpertShape(256, 8, 7168, 256, ("fp8",)),
    "V3 at EP 32": ExpertShape(256, 8, 7168, 2048, ("fp8",), (32, 4096, 16384), ep_size=32),
    "gpt-oss-20b": ExpertShape(32, 4, 2880, 2880, ("mxfp4",)),
}
REHEARSAL = {"Tiny": ExpertShape(4, 2, 128, 128, ("fp8",), (2,), ep_size=2)}


def expert_cases(shapes: dict[str, ExpertShape], device: torch.device) -> Iterator[KernelCase]:
    """Yields a case for each layer, format, usable kernel and batch size."""
    for name, shape in shapes.items():
        for kind in shape.formats:
            layer = _random_layer(shape, kind, device)
            for candidate in expert_candidates(layer, Gpu.of(device).capability):
                if candidate.why_unsupported or candidate.why_missing:
                    continue
                kernel = candidate.kernel.prepare(layer) if candidate.kernel else None
                weight = replace(layer.weight, library_kernel=kernel)
                for count in shape.batches:
                    title = f"{name}, {kind} by {candidate.name}, {count} rows"
                    yield _case(title, replace(layer, weight=weight), count)


def _case(name: str, layer: ExpertLayer, count: int) -> KernelCase:
    routing, device = layer.routing, layer.device
    x = torch.randn(count, layer.hidden_size, dtype=layer.dtype, device=device)
    # Each call is routed differently, because otherwise its experts would be in the L2 cache.
    scores = torch.rand(num_calls(device), count, routing.num_experts, device=device)
    chosen = [each.topk(routing.top_k) for each in scores]
    batches = cycle([(each.indices.int(), each.values) for each in chosen])
    load = x.new_zeros(layer.num_experts, dtype=torch.int64)

    def work() -> Tensor:
        tokens = RoutedTokens(x, *next(batches))
        return experts.run_local_experts(tokens, routing, layer.weight, layer.glu, load)

    share = routing.top_k / routing.num_experts
    used = 1 - (1 - share) ** count  # the expected fraction of the experts that get a token
    stored = quantized(layer.weight.up).nbytes + quantized(layer.weight.down).nbytes
    flops = 6 * share * layer.num_experts * x.numel() * layer.intermediate_size
    return KernelCase(name, work, int(used * stored) + x.nbytes, int(flops))


def _random_layer(shape: ExpertShape, kind: str, device: torch.device) -> ExpertLayer:
    layout, count = FORMATS[kind], shape.num_experts // shape.ep_size

    def matrix(outputs: int, inputs: int) -> QuantizedWeight:
        size, height = layout.group_size or inputs, FP8_BLOCK_SIZE if kind == "fp8" else 1
        codes = torch.randn(outputs, inputs * layout.bits // 8, device=device)
        scales = torch.full((outputs // height, cdiv(inputs, size)), 2**-6, device=device)
        return QuantizedWeight(
            layout.element,
            codes.to(torch.float8_e4m3fn).view(torch.uint8),
            scales.to(layout.scale_dtype),
            size,
            height,
            row_scales=scales.new_ones(outputs) if layout.has_row_scales else None,
        )

    up, down = matrix(shape.inner, shape.hidden), matrix(shape.hidden, shape.inner)
    expert = ExpertWeights(up, up, down, input_scales=(2**-8, 2**-8))
    weight = experts.pack_experts(count, [expert] * count, torch.bfloat16, device)
    local = LocalExperts(range(count), shape.hidden, only_logits_rows=False)
    routing = MoERouting(shape.num_experts, shape.top_k, local_experts=local)
    max_num_tokens = min(max(shape.batches), experts.MAX_RECEIVED_TOKENS)
    return ExpertLayer(weight, routing, SWIGLU, torch.bfloat16, device, max_num_tokens)


if __name__ == "__main__":
    roofline.command(expert_cases, REAL, REHEARSAL, gigabytes=12)()
