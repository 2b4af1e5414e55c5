"""Collective operations between a worker's ranks, over NCCL on GPUs and over gloo on CPUs."""

import os
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed import HashStore, ProcessGroup, Store  # type: ignore[attr-defined]
from torch.nn import functional

from baton.distributed.dist_init import DistInitInfo
from baton.distributed.moe_dispatch import EPGroup, MoEDispatcher, all_gather_into
from baton_common.parallel_config import ParallelConfig

# The timeout is long because the slowest rank may still be downloading or loading weights. A dead
# rank is detected much sooner, by its IPC channel.
_TIMEOUT = timedelta(hours=2)
_POLL_SECONDS = 0.01

T = TypeVar("T")


class CommBuffer(NamedTuple):
    """GPU memory that a library has mapped into several ranks, outside torch's allocator."""

    handle: Any  # the library's own object
    num_bytes: int  # on this rank


@dataclass(frozen=True)
class Collectives:
    """The tensor-parallel collectives of one DP group. `rank` and `size` are within that group.

    All of its ranks must make the same calls in the same order, and all get identical results.
    """

    rank: int
    size: int
    device: torch.device
    dp_size: int = field(default=1, kw_only=True)
    tp_group: ProcessGroup | None = field(default=None, kw_only=True)  # None is the world group
    moe_dispatcher: MoEDispatcher | None = field(default=None, kw_only=True)  # set under EP
    # Whether the TP ranks are processes on one node, which can map each other's GPU memory.
    is_on_one_node: bool = field(default=False, kw_only=True)
    # A worker compiles its model twice and may have a draft model, and all of them share these.
    comm_buffers: dict[Hashable, CommBuffer] = field(default_factory=dict, kw_only=True)
    store: Store = field(default_factory=HashStore, kw_only=True)  # shared by the worker's ranks

    @classmethod
    def join(
        cls,
        dist_init: DistInitInfo,
        parallel: ParallelConfig,
        device: torch.device,
        local_experts: range | None = None,
    ) -> "Collectives":
        """Initializes `torch.distributed`, and blocks until all of the worker's ranks have joined.

        Under expert parallelism, `local_experts` are the ids of the experts on this rank.
        """
        store = _init_process_group(dist_init, parallel.world_size, device)
        dp_size, tp_size = parallel.dp_size, parallel.tp_size
        dp_rank, tp_rank = divmod(dist_init.rank, tp_size)
        grid = torch.arange(parallel.world_size).view(dp_size, tp_size)
        tp_group = _new_subgroup(grid) if dp_size > 1 and tp_size > 1 else None
        ep_group = None
        if local_experts and dp_size > 1:
            device_group = _new_subgroup(grid.T) if tp_size > 1 else None
            cpu_group = _new_subgroup(grid.T, "gloo") if device.type == "cuda" else device_group
            ep_group = EPGroup(
                *(dp_rank, dp_size, device_group, cpu_group),
                tp_size=tp_size,
                spans_nodes=parallel.nnodes > 1,
            )
        moe = MoEDispatcher(local_experts, device, ep_group) if local_experts else None
        return cls(
            *(tp_rank, tp_size, device),
            dp_size=dp_size,
            tp_group=tp_group,
            moe_dispatcher=moe,
            is_on_one_node=tp_size <= parallel.ranks_per_node,
            store=store,
        )

    @property
    def comm_buffer_bytes(self) -> int:
        """The GPU memory that the collectives' libraries hold, which torch does not count."""
        return sum(each.num_bytes for each in self.comm_buffers.values())

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of `x` over the ranks. A contiguous `x` is overwritten with it."""
        x = x.contiguous()
        if x.numel():
            distributed.all_reduce(x, group=self.tp_group)
        return x

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        """Concatenates the ranks' columns into `[rows, features]`.

        Each rank has `ceil(features / size)` columns, except that the last has what remains.
        """
        num_rows, width = len(x), -(-features // self.size)
        parts = x.new_empty(self.size, num_rows, width)
        if num_rows:
            padded = x if x.shape[1] == width else functional.pad(x, (0, width - x.shape[1]))
            all_gather_into(parts.flatten(0, 1), padded.contiguous(), self.tp_group)
        return join_columns(parts, features)

    def broadcast(self, x: Tensor) -> None:
        """Overwrites a contiguous `x` with its values on the TP leader."""
        if self.size > 1:
            distributed.broadcast(x, group=self.tp_group, group_src=0)

    def all_gather_object(self, value: T) -> list[T]:
        """Returns the picklable `value` of every rank of this DP group."""
        values = [value] * self.size
        distributed.all_gather_object(values, value, self.tp_group)
        return values

    def all_gather_int(self, value: int) -> list[int]:
        """Returns the signed 64-bit `value` of every rank of the worker, in all DP groups."""
        return [values[0] for values in self.all_gather_ints([value])]

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        """Returns the `values` of every rank of the worker. All ranks must have equally many."""
        local = torch.tensor([values], dtype=torch.int64, device=self.device)
        world = self if self.dp_size == 1 else Collectives(0, self.size * self.dp_size, self.device)
        return world.all_gather(local, world.size * len(values)).view(world.size, -1).tolist()

    def meet_on_host(self, seconds: float) -> bool:
        """Returns whether all of the worker's ranks have called this, waiting at most `seconds`.

        Unlike a collective, it is safe while other ranks are inside a different one. Between two
        calls there must be a collective of all ranks.
        """
        count, deadline = self.store.add("arrivals", 1), time.monotonic() + seconds
        complete = count + -count % (self.size * self.dp_size)
        while count < complete and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            count = self.store.add("arrivals", 0)
        return count >= complete


def join_columns(parts: Tensor, features: int) -> Tensor:
    """Puts `[ranks, rows, width]` side by side as `[rows, features]`, with at most one copy."""
    _, num_rows, width = parts.shape
    if num_rows <= 1:
        return parts.flatten()[: num_rows * features].view(num_rows, features)
    out, (num_whole, rest) = parts.new_empty(num_rows, features), divmod(features, width)
    whole = out[:, : num_whole * width].view(num_rows, num_whole, width)
    whole.copy_(parts[:num_whole].transpose(0, 1))
    if rest:
        out[:, -rest:].copy_(parts[num_whole, :, :rest])
    return out


def get_moe_dispatcher(collectives: Collectives | None) -> MoEDispatcher:
    """Returns the dispatcher, which exists whenever a layer's experts are sharded."""
    assert collectives
    assert collectives.moe_dispatcher
    return collectives.moe_dispatcher


def _init_process_group(info: DistInitInfo, world_size: int, device: torch.device) -> Store:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", info.interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={info.interface}")  # "=" makes the match exact
    if info.interface != "lo":
        # Over RDMA, CUDA graphs of different sizes can hang if NCCL registers their buffers.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    is_master, on_gpu = info.rank == 0, device.type == "cuda"
    store: Store = distributed.TCPStore(  # type: ignore[attr-defined]
        info.host, info.port, world_size, is_master, _TIMEOUT, master_listen_fd=info.listener_fd
    )
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=info.rank,
        world_size=world_size,
        timeout=_TIMEOUT,
        device_id=device if on_gpu else None,
    )
    return store


def _new_subgroup(grid: Tensor, backend: str | None = None) -> ProcessGroup:
    """Creates a process group for each row of `grid`, and returns the one that has this rank.

    NCCL creates each group by a communicator split, in which all ranks take part. The splits match
    up across ranks only because every rank is absent from equally many rows.
    """
    group: ProcessGroup
    group, _ = distributed.new_subgroups_by_enumeration(  # type: ignore[no-untyped-call]
        grid.tolist(), _TIMEOUT, backend
    )
    return group
