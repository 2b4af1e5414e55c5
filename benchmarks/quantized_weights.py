"""Times the GPU's matmuls with each format of weights, against the roofline and bfloat16.

A dense case is Triton's unless it names a library's kernel, whose time includes quantizing the
activations. The calls cycle through enough copies of a weight that none is found in the L2 cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.launch import TileConfig, cdiv
from baton.kernels.cuda.linear import CudaLinearWeight, linear
from baton.kernels.cuda.linear_choice import linear_candidates
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.routing import route
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, pack_quantized
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.params import SWIGLU, GluParams, MoERouting
from baton.kernels.quantized import QuantizedWeight, WeightLayout
from benchmarks import roofline
from benchmarks.roofline import KernelCase, num_calls, tilings

FORMATS = {
    "fp8": WeightLayout("fp8", FP8_BLOCK_SIZE),
    "fp8-row": WeightLayout("fp8", None),
    "int8": WeightLayout("int8", 32, torch.float16),
    "int4": WeightLayout("int4", 32, torch.float16),
    "awq": WeightLayout("int4", 128, torch.float16, has_zeros=True),
    "nvfp4": WeightLayout("fp4", 16, torch.float8_e4m3fn, has_row_scales=True),
    "mxfp4": WeightLayout("fp4", 32, torch.float8_e8m0fnu),
}


@dataclass(frozen=True)
class QuantizedSizes:
    """The shapes of the dense and expert weights, and the batch sizes to time."""

    formats: tuple[str, ...]  # keys of `FORMATS`
    matrices: dict[str, tuple[int, int]]  # by name: output and input features
    # MoE layers by name: the routing, the hidden size and the intermediate size.
    mixtures: dict[str, tuple[MoERouting, int, int]]
    rows: tuple[int, ...]
    cache_bytes: int


_FORMATS = tuple(kind for kind in FORMATS if kind != "fp8-row")  # `benchmarks.fp8` has that one
REAL = QuantizedSizes(
    _FORMATS,
    {"8B gate and up": (28672, 4096), "8B output": (4096, 4096)},
    {"gpt-oss-20b": (MoERouting(32, 4), 2880, 2880)},
    (1, 16, 64, 256, 2048),
    2**27,
)
REHEARSAL = QuantizedSizes(
    _FORMATS, {"Tiny": (8, 40)}, {"Tiny": (MoERouting(2, 1), 8, 8)}, (1, 17), 1
)

# `--sweep` tries these tiles, for few, some and many rows. To save compilation time, it does so
# only for the first dense weight and the first MoE layer.
_FEW = [TileConfig(16, *each, 128) for each in ((64, 4, 6), (128, 4, 4), (32, 2, 4))]
_SOME = [TileConfig(*each, 128) for each in ((64, 128, 8, 4), (128, 64, 4, 3), (128, 128, 8, 3))]
_MANY = _SOME[:2] + [
    TileConfig(*each, 128) for each in ((64, 64, 4, 4), (128, 128, 8, 4), (64, 256, 8, 3))
]
_WAVES = 1, 4, 8


@dataclass(frozen=True)
class QuantizedCases:
    """Yields the kernel cases for dense and grouped matmuls with quantized weights."""

    sizes: QuantizedSizes
    device: torch.device
    dtype: torch.dtype = torch.bfloat16

    def __iter__(self) -> Iterator[KernelCase]:
        for index, (name, shape) in enumerate(self.sizes.matrices.items()):
            copies = range(cdiv(self.sizes.cache_bytes, prod(shape) // 2))
            bf16 = cycle([self._noise(*shape) for _ in copies])
            for kind in self.sizes.formats:
                packed = [self._quantized(kind, *shape) for _ in copies]
                title, weights = f"{name}, {kind}", cycle(packed)
                for count in self.sizes.rows:
                    yield self._dense(title, weights, bf16, count, is_swept=not index)
                yield from self._dense_by_libraries(title, packed, bf16)
        for index, (name, (router, hidden, inner)) in enumerate(self.sizes.mixtures.items()):
            for part, glu, stack in (
                ("gate and up", SWIGLU, (router.num_experts, 2 * inner, hidden)),
                ("down", None, (router.num_experts, hidden, inner)),
            ):
                plain, is_swept = self._noise(*stack), not index and glu is not None
                for kind in self.sizes.formats:
                    title, weight = f"{name}, {part}, {kind}", self._quantized(kind, *stack)
                    for count in self.sizes.rows:
                        yield self._grouped(title, router, glu, weight, plain, count, is_swept)

    def _dense(
        self,
        name: str,
        quantized: Iterator[CudaQuantizedWeight],
        bf16: Iterator[Tensor],
        count: int,
        is_swept: bool,
    ) -> KernelCase:
        one = next(quantized)
        x, options = self._noise(count, one.shape[1]), dict[str, dict[str, Any]]()

        def work(
            dequantize: bool = count > quantized_matmul.MAX_FUSED_ROWS, **options: Any
        ) -> Tensor:
            if dequantize:
                return functional.linear(x, quantized_matmul.dequantize(next(quantized), x.dtype))
            return quantized_matmul.matmul(x, next(quantized), **options)

        if count <= 2 * quantized_matmul.MAX_FUSED_ROWS:
            tiles = (_FEW if count <= 16 else _SOME) if is_swept else []
            options = {str(tile): {"dequantize": False, "tile": tile} for tile in tiles}
            options |= {f"{n} waves": {"dequantize": False, "waves": n} for n in _WAVES}
            options["dequantized"] = {"dequantize": True}
        plain = lambda: functional.linear(x, next(bf16))  # noqa: E731
        flops = 2 * count * prod(one.shape)
        return KernelCase(f"{name}, {count} rows", work, one.nbytes, flops, options, plain)

    def _dense_by_libraries(
        self, name: str, packed: list[CudaQuantizedWeight], bf16: Iterator[Tensor]
    ) -> Iterator[KernelCase]:
        """Yields the cases of each library's kernel that this GPU can run."""
        one = packed[0]

        def work(x: Tensor, weights: Iterator[CudaLinearWeight]) -> Tensor:
            return linear(x, next(weights))

        def plain(x: Tensor) -> Tensor:
            return functional.linear(x, next(bf16))

        for each in linear_candidates(one, Gpu.of(self.device).capability, self.dtype)[:-1]:
            if each.why_unsupported or each.why_missing:
                continue
            matrices = map(each.kernel.matrix_for, packed)
            weights = cycle([CudaLinearWeight(matrix, None) for matrix in matrices])
            for count in self.sizes.rows:
                x, flops = self._noise(count, one.shape[1]), 2 * count * prod(one.shape)
                title, run = f"{name} by {each.name}, {count} rows", partial(work, x, weights)
                yield KernelCase(title, run, one.nbytes, flops, plain=partial(plain, x))

    def _grouped(
        self,
        name: str,
        router: MoERouting,
        glu: GluParams | None,
        quantized: CudaQuantizedWeight,
        bf16: Tensor,
        count: int,
        is_swept: bool,
    ) -> KernelCase:
        choices = count * router.top_k
        x = self._noise(count if glu else choices, quantized.shape[2])
        tokens = torch.zeros(count, dtype=torch.int32, device=self.device)
        logits = torch.randn(num_calls(self.device), count, router.num_experts, device=self.device)
        routes = cycle([route(each.clone(), tokens, router) for each in logits])

        def work(weight: experts.StoredWeight, tile: TileConfig | None = None) -> Tensor:
            projection = experts.CudaExpertProjection(weight, is_gated=glu is not None)
            return experts.grouped_matmul(x, projection, next(routes), glu, tile)

        # The expected fraction of the experts that get a token.
        used = 1 - (1 - router.top_k / router.num_experts) ** count
        tiles = (_FEW if choices <= 16 * router.num_experts else _MANY) if is_swept else []
        return KernelCase(
            f"{name}, {count} rows",
            partial(work, quantized),
            int(used * quantized.nbytes),
            2 * choices * prod(quantized.shape[1:]),
            tilings(tiles),
            partial(work, bf16),
        )

    def _quantized(self, kind: str, *shape: int) -> CudaQuantizedWeight:
        layout, (*count, outputs, inputs) = FORMATS[kind], shape
        size = layout.group_size or inputs
        height = min(FP8_BLOCK_SIZE, outputs // 2) if kind == "fp8" else 1
        codes = self._noise(*count, outputs, inputs * layout.bits // 8).to(torch.float8_e4m3fn)
        scales = torch.rand(*count, outputs // height, cdiv(inputs, size), device=self.device)
        weight = QuantizedWeight(
            layout.element,
            codes.view(torch.uint8),
            scales.to(layout.scale_dtype),
            size,
            height,
            zeros=(16 * scales).to(torch.uint8) if layout.has_zeros else None,
            row_scales=scales[..., 0] if layout.has_row_scales else None,
            allows_fp4_activations=layout.element == "fp4",
        )
        return pack_quantized(weight, self.device)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


if __name__ == "__main__":
    roofline.command(QuantizedCases, REAL, REHEARSAL, gigabytes=10)()
