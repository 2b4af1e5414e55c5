"""Runs a step's moves with any backend's gather and scatter. On a GPU, see `cuda.host`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import torch
from torch import Tensor

from baton.cache.host_pool import HostPool
from baton.cache.moves import Move, Moves
from baton.kernels.interface import KvPool


def typed_arrays(host: HostPool) -> list[Tensor]:
    """Per group, `[pages, heads, layers, parts, page_rows, width]`."""
    return [
        torch.unflatten(torch.from_numpy(array).view(getattr(torch, g.dtype)), 2, (g.layers, -1))
        for g, array in zip(host.groups, host.arrays, strict=True)
    ]


class PlainCopies:
    """Loads come before the step: where the same cores do both, overlap would gain nothing."""

    def __init__(self, pools: Sequence[KvPool], host: HostPool, heads: Sequence[range]) -> None:
        pairs = zip(typed_arrays(host), heads, strict=True)
        self._arrays = [array[:, own.start : own.stop] for array, own in pairs]
        self._pools = pools
        self._thread = ThreadPoolExecutor(1, "offload")

    def begin(self, moves: Moves, *, by_layer: bool) -> Callable[[], float]:
        self._run(moves.before)
        seconds = self._run(moves.loads)
        storing = self._thread.submit(self._run, moves.stores) if moves.stores else None

        def wait() -> float:
            if storing:
                storing.result()
            return seconds

        return wait

    def end(self) -> None:
        pass

    def _run(self, moves: Sequence[Move]) -> float:
        began = perf_counter()
        for move in moves:
            pool, array = self._pools[move.group], self._arrays[move.group]
            size = array.shape[-2]
            for at, page in enumerate(move.host_pages.tolist()):
                if not (rows := range(at * size, min((at + 1) * size, move.rows))):
                    break
                on_host = array[page, ..., : len(rows), :]
                if move.is_load:
                    pool.scatter(move.device_pages, rows, on_host)
                elif on_host.is_contiguous():
                    pool.gather(move.device_pages, rows, on_host)
                else:
                    pool.gather(move.device_pages, rows, part := on_host.new_empty(on_host.shape))
                    on_host.view(torch.uint8).numpy()[...] = part.view(torch.uint8).numpy()
        return perf_counter() - began
