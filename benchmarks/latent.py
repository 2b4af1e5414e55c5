"""Times one layer's indexer and latent attention GPU kernels against the roofline."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from baton.kernels.cuda.attention import indexer, topk, triton_mla
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.indexer_keys import IndexerQueries
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.launch import cdiv, num_sms
from baton.kernels.params import CacheLayer, IndexerParams, LatentAttentionParams
from benchmarks import roofline
from benchmarks.roofline import KernelCase, tilings


@dataclass(frozen=True)
class LatentSizes:
    """The batches to time for DeepSeek V4 and V3, each as (spans, new rows, context length)."""

    v4: tuple[tuple[int, int, int], ...]
    v3: tuple[tuple[int, int, int], ...]
    limit: int = 2**20
    shrink: int = 1  # divides heads, widths, the window and the top-k


REAL = LatentSizes(
    v4=((1, 1, 4096), (1, 1, 900_000), (64, 1, 32_768), (1, 2048, 131_072)),
    v3=((1, 1, 4096), (1, 1, 131_072), (64, 1, 8192), (1, 1024, 8192)),
)
REHEARSAL = LatentSizes(v4=((1, 1, 130),), v3=((1, 2, 70),), limit=256, shrink=32)
_PAGE_ROWS = 16
_LAYERS = 4  # Calls rotate among this many layers, so that none finds its rows in the L2 cache.

_ATTENDS = [
    triton_mla.LatentTiling(*each)
    for each in ((16, 64, 8, 2), (16, 32, 4, 2), (32, 64, 8, 2), (64, 64, 8, 2), (64, 32, 8, 3))
]
_SCANS = [
    indexer.IndexerTiling(*each)
    for each in (
        *((1, 64, 4, 5, waves) for waves in (3, 6)),
        *((1, 128, 4, 3, 2), (1, 128, 8, 3, 2), (1, 64, 4, 3, 4), (1, 64, 4, 1, 8)),
        *((2, 128, 4, 3, 2), (2, 64, 4, 3, 3), (4, 64, 4, 3, 2), (4, 128, 8, 3, 1)),
    )
]


class LatentCases:
    """Yields the kernel cases for one batch.

    Decode kernels are launched as in a CUDA graph, with a grid for the model's longest context.
    """

    def __init__(
        self, shape: tuple[int, int, int], sizes: LatentSizes, device: torch.device
    ) -> None:
        self._spans, new, self._length = shape
        self._sizes, self._device = sizes, device
        self._name = f"{self._spans} x {new} rows at {self._length:,}"
        row = torch.arange(self._spans * new, dtype=torch.int32, device=device)
        bound = sizes.limit if new == 1 else self._length
        self._rows = TokenMetadata(self._length - new + row % new, row // new, row[:0], new, bound)
        self._count = len(row)

    def v4(self) -> Iterator[KernelCase]:
        chosen = yield from self._select("V4", stride=4, top_k=512)
        window = self._pools(512, 1, 128 // self._sizes.shrink)
        sparse = [replace(each, selection=chosen) for each in self._pools(512, 4)]
        yield self._attend("V4 C4", 64, window, sparse)
        yield self._attend("V4 C128", 64, window, self._pools(512, 128))

    def v3(self) -> Iterator[KernelCase]:
        chosen = yield from self._select("DSA", stride=1, top_k=2048)
        dense = self._pools(576, 1)
        yield self._attend("DSA", 128, [replace(each, selection=chosen) for each in dense])
        yield self._attend("MLA", 128, dense)

    def _select(self, name: str, stride: int, top_k: int) -> Generator[KernelCase, None, Tensor]:
        shrink, limit, rows = self._sizes.shrink, self._sizes.limit, self._rows
        layer = IndexerParams(CacheLayer(0, 0), 64 // shrink, top_k // shrink)
        pools, keys = cycle(each.paged for each in self._pools(128, stride)), self._length // stride
        q = self._noise(self._count, layer.num_heads * 128 // shrink)
        weights = self._noise(self._count, layer.num_heads)
        words = topk.words_per_row(rows.max_seq_len // stride)
        ranks = q.new_empty(self._count, words, dtype=torch.int32)
        out = ranks.new_empty(self._count, layer.top_k)
        kernel, queries = indexer.TritonScores(rows.max_query_len == 1), IndexerQueries(q, weights)
        usual = kernel.default_tiling(layer.num_heads, next(pools))

        def scan(tile: indexer.IndexerTiling = usual) -> None:
            replace(kernel, tiling=tile)(queries, rows, range(len(q)), layer, next(pools), ranks)

        choose = partial(topk.select_topk, ranks, rows.positions, stride, limit // stride, out)
        scan()
        choose()
        tiles = [each for each in _SCANS if (each.rows == 1) == (usual.rows == 1)]
        moved = self._spans * keys * 128 // shrink * q.itemsize
        yield KernelCase(
            f"{name} scan, {self._name}", scan, moved, 2 * q.numel() * keys, tilings(tiles)
        )
        yield KernelCase(f"{name} top-k, {self._name}", choose, 4 * keys * self._count)
        return out

    def _attend(
        self, name: str, heads: int, *sources: list[triton_mla.PagedLatentSource]
    ) -> KernelCase:
        heads, values = heads // self._sizes.shrink, 512 // self._sizes.shrink
        layer, width = LatentAttentionParams(heads, values, 0.05), sources[0][0].paged.width
        q, turns = self._noise(self._count, heads * width), cycle(zip(*sources, strict=True))
        words = triton_mla.workspace_words(layer, 256, num_sms(self._device))
        workspace = q.new_empty(words, dtype=torch.float32)
        seen = sum(
            min(each[0].max_keys, self._length // each[0].paged.tokens_per_row) for each in sources
        )

        def attend(tile: triton_mla.LatentTiling | None = None) -> Tensor:
            return triton_mla.latent_attention(q, self._rows, layer, next(turns), workspace, tile)

        moved = self._spans * seen * width * q.itemsize + 2 * q.nbytes
        flops = 2 * self._count * heads * seen * (width + values)
        return KernelCase(
            f"{name} attention, {self._name}", attend, moved, flops, tilings(_ATTENDS)
        )

    def _pools(
        self, width: int, stride: int, window: int | None = None
    ) -> list[triton_mla.PagedLatentSource]:
        columns = cdiv(self._length // stride, _PAGE_ROWS)
        pages = torch.randperm(self._spans * columns, dtype=torch.int32, device=self._device)
        origins = torch.arange(self._spans, dtype=torch.int32, device=self._device) * columns
        layers = self._noise(_LAYERS, len(pages), 1, 1, _PAGE_ROWS, width // self._sizes.shrink)
        return [
            triton_mla.PagedLatentSource(PagedLayer(each, origins, pages, stride), window)
            for each in layers
        ]

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self._device)


def cases(sizes: LatentSizes, device: torch.device) -> Iterator[KernelCase]:
    for shape in sizes.v4:
        yield from LatentCases(shape, sizes, device).v4()
    for shape in sizes.v3:
        yield from LatentCases(shape, sizes, device).v3()


if __name__ == "__main__":
    roofline.command(cases, REAL, REHEARSAL, gigabytes=16)()
