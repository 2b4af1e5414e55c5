"""Times the GPU's matmuls with FP8 weights, against the roofline and against bfloat16.

The calls cycle through enough copies of a weight that none is found in the L2 cache.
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
from baton.kernels.cuda import fp8_matmul
from baton.kernels.cuda.launch import TileConfig, cdiv
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.routing import route
from baton.kernels.params import SWIGLU, GluParams, MoERouting
from baton.kernels.quantized import QuantizedWeight
from benchmarks import roofline
from benchmarks.roofline import KernelCase, num_calls, tilings


@dataclass(frozen=True)
class Fp8Sizes:
    """The shapes of the dense and expert weights, and the batch sizes to time."""

    matrices: dict[str, tuple[int, int]]  # by name: output and input features
    # MoE layers by name: the routing, the hidden size and the intermediate size.
    mixtures: dict[str, tuple[MoERouting, int, int]]
    rows: tuple[int, ...]
    cache_bytes: int


REAL = Fp8Sizes(
    {"V3 output": (7168, 16384), "8B gate and up": (28672, 4096), "8B output": (4096, 4096)},
    {
        "V3, 32 experts": (MoERouting(32, 8), 7168, 2048),
        "Qwen3.5-35B": (MoERouting(256, 8), 2048, 512),
    },
    (1, 16, 64, 256, 512, 2048, 8192),
    2**27,
)
REHEARSAL = Fp8Sizes({"Tiny": (8, 8)}, {"Tiny": (MoERouting(2, 1), 8, 8)}, (1, 17), 1)

# `--sweep` tries these tiles, for few, some and many rows. To save compilation time, it does so
# only for the first dense weight and the first MoE layer.
_FEW = [TileConfig(16, *each, 128) for each in ((64, 4, 6), (128, 4, 4), (32, 2, 4))]
_SOME = [TileConfig(*each, 128) for each in ((64, 128, 8, 4), (128, 64, 4, 3), (128, 128, 8, 3))]
_MANY = _SOME[:2] + [
    TileConfig(*each, 128) for each in ((64, 64, 4, 4), (128, 128, 8, 4), (64, 256, 8, 3))
]
_WAVES = 1, 4, 8


@dataclass(frozen=True)
class Fp8Cases:
    """Yields the kernel cases for dense and grouped FP8 matmuls."""

    sizes: Fp8Sizes
    device: torch.device
    dtype: torch.dtype = torch.bfloat16

    def __iter__(self) -> Iterator[KernelCase]:
        for index, (name, shape) in enumerate(self.sizes.matrices.items()):
            copies = range(cdiv(self.sizes.cache_bytes, shape[0] * shape[1]))
            fp8 = cycle([self._fp8(*shape) for _ in copies])
            bf16 = cycle([self._noise(*shape) for _ in copies])
            for count in self.sizes.rows:
                yield self._dense(name, fp8, bf16, count, is_swept=not index)
        for index, (name, (router, hidden, inner)) in enumerate(self.sizes.mixtures.items()):
            for part, glu, stack in (
                ("gate and up", SWIGLU, (router.num_experts, 2 * inner, hidden)),
                ("down", None, (router.num_experts, hidden, inner)),
            ):
                weights = self._fp8(*stack), self._noise(*stack)
                for count in self.sizes.rows:
                    is_swept = not index and glu is not None
                    yield self._grouped(f"{name}, {part}", router, glu, *weights, count, is_swept)

    def _dense(
        self,
        name: str,
        fp8: Iterator[fp8_matmul.PackedFp8],
        bf16: Iterator[Tensor],
        count: int,
        is_swept: bool,
    ) -> KernelCase:
        one = next(fp8)
        x, options = self._noise(count, one.shape[1]), dict[str, dict[str, Any]]()

        def work(dequantize: bool = count > fp8_matmul.MAX_FUSED_ROWS, **options: Any) -> Tensor:
            if dequantize:
                return functional.linear(x, fp8_matmul.dequantize(next(fp8), x.dtype))
            return fp8_matmul.matmul(x, next(fp8), **options)

        if count <= 2 * fp8_matmul.MAX_FUSED_ROWS:
            tiles = (_FEW if count <= 16 else _SOME) if is_swept else []
            options = {str(tile): {"dequantize": False, "tile": tile} for tile in tiles}
            options |= {f"{n} waves": {"dequantize": False, "waves": n} for n in _WAVES}
            options["dequantized"] = {"dequantize": True}
        plain = lambda: functional.linear(x, next(bf16))  # noqa: E731
        flops = 2 * count * prod(one.shape)
        return KernelCase(f"{name}, {count} rows", work, one.nbytes, flops, options, plain)

    def _grouped(
        self,
        name: str,
        router: MoERouting,
        glu: GluParams | None,
        fp8: fp8_matmul.PackedFp8,
        bf16: Tensor,
        count: int,
        is_swept: bool,
    ) -> KernelCase:
        choices = count * router.top_k
        x = self._noise(count if glu else choices, fp8.shape[2])
        tokens = torch.zeros(count, dtype=torch.int32, device=self.device)
        logits = torch.randn(num_calls(self.device), count, router.num_experts, device=self.device)
        routes = cycle([route(each.clone(), tokens, router) for each in logits])

        def work(weight: experts.StoredWeight, tile: TileConfig | None = None) -> Tensor:
            return experts.grouped_matmul(x, weight, next(routes), glu, tile)

        # The expected fraction of the experts that get a token.
        used = 1 - (1 - router.top_k / router.num_experts) ** count
        tiles = (_FEW if choices <= 16 * router.num_experts else _MANY) if is_swept else []
        return KernelCase(
            f"{name}, {count} rows",
            partial(work, fp8),
            int(used * fp8.nbytes),
            2 * choices * prod(fp8.shape[1:]),
            tilings(tiles),
            partial(work, bf16),
        )

    def _fp8(self, *shape: int) -> fp8_matmul.PackedFp8:
        *count, outputs, inputs = shape
        height = min(FP8_BLOCK_SIZE, outputs // 2)
        codes = self._noise(*shape).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.rand(
            *count, outputs // height, cdiv(inputs, FP8_BLOCK_SIZE), device=self.device
        )
        return fp8_matmul.pack(
            QuantizedWeight("fp8", codes, scales, FP8_BLOCK_SIZE, height), self.device
        )

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


if __name__ == "__main__":
    roofline.command(Fp8Cases, REAL, REHEARSAL, gigabytes=10)()
