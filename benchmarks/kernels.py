"""Times one layer's MoE, recurrent and elementwise GPU kernels against the roofline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from baton.kernels.cuda import elementwise, hyper_connections
from baton.kernels.cuda.batch_metadata import StateBlockTable, TokenMetadata
from baton.kernels.cuda.launch import TileConfig
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.moe.routing import ExpertAssignments, route
from baton.kernels.cuda.recurrent import conv1d, scan
from baton.kernels.params import (
    SWIGLU,
    CacheLayer,
    Conv1dParams,
    GluParams,
    HyperConnectionParams,
    MoERouting,
    NormParams,
    RecurrenceParams,
)
from benchmarks import roofline
from benchmarks.roofline import KernelCase, num_calls, tilings


@dataclass(frozen=True)
class LayerSizes:
    """The shapes of the layers, and the batch sizes and prompt lengths to time."""

    # MoE layers by name: the routing, the hidden size and the intermediate size.
    mixtures: dict[str, tuple[MoERouting, int, int]]
    mamba: tuple[int, int, int, int]  # heads, key heads, key dim, value dim
    delta: tuple[int, int, int, int]
    hidden: int
    batches: tuple[int, ...]
    prompts: tuple[int, ...]


_V3 = MoERouting(256, 8, "sigmoid", num_expert_groups=8, topk_groups=4)
_MIXTURES = {"Qwen3-30B": (MoERouting(128, 8), 2048, 768), "V3 at TP 8": (_V3, 7168, 256)}
_GRANITE_SMALL, _QWEN_3_5 = (128, 1, 128, 64), (32, 16, 128, 128)
REAL = LayerSizes(_MIXTURES, _GRANITE_SMALL, _QWEN_3_5, 4096, (1, 64), (512, 8192))
_TINY = 1, 1, 8, 8
REHEARSAL = LayerSizes({"Tiny": (MoERouting(2, 1), 8, 8)}, _TINY, _TINY, 8, (1,), (2,))

_MATMUL_TILES = [
    *(TileConfig(16, columns, 4, 4, 128) for columns in (32, 64, 128)),
    TileConfig(16, 32, 4, 4, 256),
    TileConfig(16, 64, 4, 3, 64),
    TileConfig(32, 128, 4, 3, 64),
    TileConfig(64, 64, 4, 4, 64),
    TileConfig(64, 128, 4, 3, 64),
    TileConfig(64, 128, 4, 4, 64),
    TileConfig(64, 256, 4, 2, 64),
    *(TileConfig(128, 128, warps, 3, 64) for warps in (4, 8)),
    *(TileConfig(128, 256, 8, stages, 64) for stages in (3, 4)),
]
_STEPS = [TileConfig(1, columns, warps) for columns in (16, 32, 64) for warps in (1, 2, 4, 8)]
_SCANS = [
    *(TileConfig(64, 64, 4, stages) for stages in (1, 2, 3)),
    *(TileConfig(32, 64, 4, stages) for stages in (2, 4)),
    TileConfig(64, 32, 4, 3),
    TileConfig(64, 64, 8, 3),
    TileConfig(64, 128, 8, 3),
]
_WINDOWS = [
    *(TileConfig(*shape) for shape in ((16, 256), (32, 128), (32, 64), (64, 64))),
    *(TileConfig(*shape, 1) for shape in ((8, 128), (4, 256))),
]


@dataclass(frozen=True)
class LayerCases:
    """Yields the kernel cases for MoE, recurrent and elementwise layers."""

    sizes: LayerSizes
    device: torch.device
    dtype: torch.dtype = torch.bfloat16

    def __iter__(self) -> Iterator[KernelCase]:
        for name, mixture in self.sizes.mixtures.items():
            yield from self._experts(name, *mixture)
        for spans, length in self._batches():
            yield self._recurrence("Mamba2", self.sizes.mamba, spans, length)
            yield self._recurrence("Gated delta", self.sizes.delta, spans, length)
            yield self._convolution(spans, length)
            yield from self._rows(spans * length)

    def _experts(
        self, name: str, router: MoERouting, hidden: int, inner: int
    ) -> Iterator[KernelCase]:
        gate_up = self._noise(router.num_experts, 2 * inner, hidden).mul_(hidden**-0.5)
        weight = experts.CudaExpertWeights(
            experts.CudaExpertProjection(gate_up, is_gated=True),
            experts.CudaExpertProjection(self._noise(router.num_experts, hidden, inner)),
        )
        for count in (*self.sizes.batches, *self.sizes.prompts):
            yield from self._moe_cases(f"{name}, {count} rows", router, weight, count)

    def _moe_cases(
        self, name: str, router: MoERouting, weight: experts.CudaExpertWeights, count: int
    ) -> Iterator[KernelCase]:
        _, hidden, inner = weight.down.weight.shape
        x, tokens = self._noise(count, hidden), self._range(count)
        inside = self._noise(count * router.top_k, inner)
        # Each call is routed differently, because otherwise its experts would be in the L2 cache.
        logits = [self._floats(count, router.num_experts) for _ in range(num_calls(self.device))]
        all_logits, routes = cycle(logits), cycle([route(each, tokens, router) for each in logits])
        # The expected fraction of the experts that get a token.
        used = 1 - (1 - router.top_k / router.num_experts) ** count
        matrix, flops = int(used * weight.down.weight.nbytes), 2 * inside.numel() * hidden

        def whole() -> Tensor:
            return fused_moe(x, next(all_logits), tokens, router, weight, SWIGLU, x)

        yield KernelCase(f"Experts of {name}", whole, 3 * (matrix + x.nbytes), 3 * flops)
        up = partial(_grouped_matmul, x, weight.up, routes, SWIGLU)
        moved = 2 * matrix + x.nbytes + inside.nbytes
        yield KernelCase("  gate and up", up, moved, 2 * flops, tilings(_MATMUL_TILES))
        down = partial(_grouped_matmul, inside, weight.down, routes, None)
        moved = matrix + inside.nbytes + router.top_k * x.nbytes
        yield KernelCase("  down", down, moved, flops, tilings(_MATMUL_TILES))

    def _recurrence(
        self, name: str, shape: tuple[int, int, int, int], spans: int, length: int
    ) -> KernelCase:
        (heads, key_heads, key_dim, value_dim), count = shape, spans * length
        per_head = self._floats(heads).abs(), self._floats(heads) - 4
        layer = RecurrenceParams(CacheLayer(0, 0), *shape, *per_head)
        skip = self._floats(heads) if name == "Mamba2" else None
        pairs = self._noise(count, 2 * key_heads * key_dim)
        v = self._noise(count, heads * value_dim)
        inputs = scan.ScanInputs(pairs, v, self._noise(count, heads * (1 + (skip is None))), skip)
        memory = self._floats(spans, 1, heads, 1, key_dim * value_dim)
        arguments = inputs, layer, *self._metadata(spans, length), memory
        name = f"{name}, {spans} x {length} rows"
        moved = pairs.nbytes + 2 * (v.nbytes + memory.nbytes)
        if length == 1:
            return KernelCase(name, partial(scan.scan, *arguments), moved, variants=tilings(_STEPS))
        work = partial(scan.scan_chunks, *arguments, torch.empty_like(v))
        flops = (6 if skip is None else 4) * v.numel() * key_dim
        return KernelCase(name, work, moved, flops, tilings(_SCANS))

    def _convolution(self, spans: int, length: int) -> KernelCase:
        heads, _, _, channels = self.sizes.mamba
        x = self._noise(spans * length, heads * channels)
        weight, bias = self._floats(4, x.shape[1]), self._floats(x.shape[1])
        layer = Conv1dParams(CacheLayer(0, 0), weight, bias)
        memory = self._floats(spans, 1, heads, 1, 3 * channels)
        work = partial(conv1d.causal_conv1d, x, layer, *self._metadata(spans, length), memory)
        name, moved = f"Convolution, {spans} x {length} rows", 2 * (x.nbytes + memory.nbytes)
        return KernelCase(name, work, moved, variants=tilings(_WINDOWS if length > 1 else ()))

    def _rows(self, count: int) -> Iterator[KernelCase]:
        width = self.sizes.hidden
        x, other, streams = (self._noise(count, n * width) for n in (1, 1, 4))
        layer = HyperConnectionParams(4, self._floats(24), self._floats(24), 1e-6, 20)
        mix = self._floats(count, 24)
        norm, logits = NormParams(self._floats(width), 1e-6), self._floats(count, width)
        kernels: list[tuple[str, Callable[[], object], int]] = [
            ("Hyper read", partial(hyper_connections.read, streams, mix, layer), 5),
            ("Hyper write", partial(hyper_connections.write, streams, mix, x, layer), 9),
            ("Norm of heads", partial(elementwise.rms_norm_per_head, x, norm, 8, other), 3),
            ("Layer norm", partial(elementwise.layer_norm, x, norm, norm.weight), 2),
            ("Gate", partial(elementwise.gate, x, other, "silu"), 3),
            ("GLU", partial(elementwise.glu, streams, GluParams("gelu_tanh")), 6),
            ("Soft cap", partial(elementwise.soft_cap, logits, 30), 8 // x.itemsize),
            ("Split", partial(elementwise.split, streams, [width // 8, 3 * width // 8], 8), 8),
            ("Join", partial(elementwise.concat, [x, streams], 8), 10),
        ]
        for name, work, passes in kernels:
            yield KernelCase(f"{name}, {count} rows", work, passes * x.nbytes)

    def _batches(self) -> list[tuple[int, int]]:
        return [*((n, 1) for n in self.sizes.batches), *((1, n) for n in self.sizes.prompts)]

    def _metadata(self, spans: int, length: int) -> tuple[TokenMetadata, StateBlockTable]:
        row, page = self._range(spans * length), self._range(spans)
        starts = self._range(spans + 1) * length
        rows = TokenMetadata(row % length, row // length, starts, length, length)
        return rows, StateBlockTable(torch.stack([page, page], dim=1))

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)


def _grouped_matmul(
    x: Tensor,
    weight: experts.CudaExpertProjection,
    routes: Iterator[ExpertAssignments],
    glu: GluParams | None,
    tile: TileConfig | None = None,
) -> Tensor:
    return experts.grouped_matmul(x, weight, next(routes), glu, tile)


if __name__ == "__main__":
    roofline.command(LayerCases, REAL, REHEARSAL, gigabytes=8)()
