"""Pinned host memory that kernels access directly, and copies to and from the host tier."""

import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.host.copies import HostCopy, HostCopyPlan
from baton.cache.host.pool import HostPool
from baton.kernels.cuda.kv_cache.paged import page_offset
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.cuda.launch import launch, next_pow2
from baton.kernels.host_copier import host_pool_tensors
from baton.kernels.streams import DeviceStream, upload
from baton_common.errors import StartupError

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped
# PCIe is the bottleneck, and a few programs saturate it. More would only take SMs from the step.
_NUM_PROGRAMS, _BLOCK = 32, 4096


def pin_memory(owner: object, memory: Tensor, device: torch.device, flag: str) -> None:
    """Pins `memory` for as long as `owner` lives. An error tells the user to lower `flag`."""
    if device.type != "cuda":
        return
    register = torch.cuda.cudart().cudaHostRegister
    if error := int(register(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED)):
        raise StartupError(
            f"{memory.nbytes >> 20} MiB cannot be pinned (CUDA error {error}); lower {flag}"
        )
    weakref.finalize(owner, _unpin, memory, device).atexit = False


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates host memory for `pin_memory`. torch's pinned allocator would round its size up."""
    region = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(region, dtype=dtype).view(shape)


def _unpin(memory: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class CudaHostCopier:
    """A `HostCopier` that runs on a copy stream, overlapped with the step.

    Its kernel reads and writes the pinned host pool directly, with no staging buffer.
    """

    def __init__(
        self, pools: Sequence[CudaPool], host_pool: HostPool, heads: Sequence[range]
    ) -> None:
        self._pools, self._heads, self._host_tensors = pools, heads, host_pool_tensors(host_pool)
        self._device = device = pools[0].device
        self._step_stream, self._copy_stream = (
            DeviceStream(device),
            DeviceStream(device, for_copies=True),
        )
        self._wait_for_loads: Callable[[], None] = lambda: None
        pin_memory(self, torch.from_numpy(host_pool.memory), device, "--hicache-ratio")

    def begin(self, plan: HostCopyPlan, *, by_layer: bool) -> Callable[[], float]:
        with self._copy_stream.current():
            for copy in plan.write_backs:
                self._copy(copy.group, self._table([copy]), copy.is_load)
            if plan.write_backs:
                self._copy_stream.record_for_stream(self._step_stream)()
            stop_timer = self._copy_stream.start_timer()
            self._load(plan.loads)
            self._wait_for_loads, seconds = (
                self._copy_stream.record_for_stream(self._step_stream),
                stop_timer(),
            )
            for group, table in self._tables(plan.stores).items():
                self._copy(group, table, is_load=False)
        if not by_layer:
            self.end()
        done = self._copy_stream.record_for_host()

        def wait() -> float:
            done()
            return seconds()

        return wait

    def end(self) -> None:
        self._wait_for_loads()
        for pool in self._pools:
            pool.layers.pending_loads.clear()

    def _load(self, copies: Sequence[HostCopy]) -> None:
        """Queues the loads layer by layer, in about the order in which the model needs them."""
        tables = self._tables(copies)
        layer_counts = {group: len(self._pools[group].memory) for group in tables}
        order = [
            (layer / n, group, layer) for group, n in layer_counts.items() for layer in range(n)
        ]
        for _, group, layer in sorted(order):
            self._copy(group, tables[group], is_load=True, layers=range(layer, layer + 1))
            wait = self._copy_stream.record_for_stream(self._step_stream)
            self._pools[group].layers.pending_loads[layer] = wait

    def _tables(self, copies: Sequence[HostCopy]) -> dict[int, Tensor]:
        ordered = sorted(copies, key=lambda copy: copy.group)
        return {g: self._table(list(run)) for g, run in groupby(ordered, lambda copy: copy.group)}

    def _table(self, copies: Sequence[HostCopy]) -> Tensor:
        """Uploads a flat table with (device page, host page, number of rows) for each page."""
        size, entries = self._pools[copies[0].group].group.page_rows, []
        for copy in copies:
            rows = (copy.num_rows - size * np.arange(len(copy.host_pages))).clip(0, size)
            entries.append(np.stack([copy.device_pages, copy.host_pages, rows], 1))
        return upload([np.concatenate(entries, dtype=np.int32).ravel()], self._device)[0]

    def _copy(self, group: int, table: Tensor, is_load: bool, layers: range | None = None) -> None:
        memory, host_tensor = self._pools[group].memory, self._host_tensors[group]
        if tail := self._pools[group].tail // 4:  # such rows are not moved in vectors, so use words
            memory, host_tensor = memory.view(torch.int32), host_tensor.view(torch.int32)
        num_layers, pages, parts, heads, page_rows, width = memory.shape
        layers = layers or range(num_layers)
        launch(
            _copy_pages,
            (_NUM_PROGRAMS,),
            *(memory, host_tensor, table, pages, len(table) // 3),
            *(layers.start, len(layers), self._heads[group].start),
            IS_LOAD=is_load,
            LAYERS=num_layers,
            PARTS=parts,
            HEADS=heads,
            ALL_HEADS=host_tensor.shape[1],
            PAGE_ROWS=page_rows,
            WIDTH=width,
            TAIL=tail,
            BLOCK=min(next_pow2(page_rows * width), _BLOCK),
        )


@triton.jit(do_not_specialize=["num_pages", "num_entries", "first_layer", "layers", "first_head"])
def _copy_pages(
    pool: tl.tensor, host: tl.tensor, table: tl.tensor, num_pages: tl.tensor,
    num_entries: tl.tensor, first_layer: tl.tensor, layers: tl.tensor, first_head: tl.tensor,
    IS_LOAD: tl.constexpr, LAYERS: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr, PAGE_ROWS: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the pages in `table`. The programs loop over blocks of each head, layer and part."""
    num_blocks = tl.cdiv(PAGE_ROWS * WIDTH, BLOCK)
    task = tl.program_id(0)
    while task < num_entries * HEADS * layers * PARTS * num_blocks:
        plane = (task // num_blocks).to(tl.int64)
        part, layer = plane % PARTS, first_layer + plane // PARTS % layers
        head, entry = plane // PARTS // layers % HEADS, plane // PARTS // layers // HEADS
        page, host_page = tl.load(table + 3 * entry), tl.load(table + 3 * entry + 1).to(tl.int64)
        element = task % num_blocks * BLOCK + tl.arange(0, BLOCK)
        mask = element < tl.load(table + 3 * entry + 2) * WIDTH
        pool_plane = ((layer * num_pages + page) * PARTS + part) * HEADS + head
        host_plane = ((host_page * ALL_HEADS + first_head + head) * LAYERS + layer) * PARTS + part
        pool_ptrs = pool + pool_plane * (PAGE_ROWS * WIDTH)
        pool_ptrs += page_offset(element, PAGE_ROWS, WIDTH, TAIL)
        host_ptrs = host + host_plane * (PAGE_ROWS * WIDTH) + element
        if IS_LOAD:
            tl.store(pool_ptrs, tl.load(host_ptrs, mask), mask)
        else:
            tl.store(host_ptrs, tl.load(pool_ptrs, mask), mask)
        task += tl.num_programs(0)
