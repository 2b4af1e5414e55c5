"""Runs a worker's ranks as threads of this process, which may all use one GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from baton.distributed.collectives import Collectives
from baton.distributed.dist_init import DistInitInfo
from baton.distributed.moe_dispatch import EPGroup, MoEDispatcher
from baton.kernels import select
from baton.startup import load


class ThreadGroup:
    """A process group whose ranks are threads."""

    def __init__(self, size):
        self.barrier, self._values = threading.Barrier(size, timeout=240), [None] * size

    def exchange(self, rank, value, reduce=list):
        """Returns `reduce` of all ranks' values. It must copy them, as their owners then go on."""
        self._values[rank] = value
        self._synchronize()
        result = reduce(self._values)
        self._synchronize()
        return result

    def _synchronize(self):
        if torch.cuda.is_available():  # each thread has a stream of its own
            torch.cuda.current_stream().synchronize()
        self.barrier.wait()


@dataclass(frozen=True)
class ThreadEPGroup(EPGroup):
    threads: ThreadGroup

    def all_gather(self, values):
        return self.threads.exchange(self.rank, values)

    def all_to_all(self, x, send, receive):
        def take_own_parts(sent):
            assert [len(parts[self.rank]) for parts in sent] == list(receive)
            return torch.cat([parts[self.rank] for parts in sent])

        return self.threads.exchange(self.rank, x.split(list(send)), take_own_parts)


@dataclass(frozen=True)
class ThreadCollectives(Collectives):
    threads: ThreadGroup
    world: ThreadGroup
    global_rank: int

    def all_reduce(self, x):
        return self.threads.exchange(self.rank, x, sum)

    def all_gather(self, x, features):
        padded = functional.pad(x, (0, -(-features // self.size) - x.shape[1]))
        joined = self.threads.exchange(self.rank, padded, lambda parts: torch.cat(parts, 1))
        return joined[:, :features].contiguous()

    def all_gather_ints(self, values):
        return self.world.exchange(self.global_rank, list(values))


def on_ranks(settings, job):
    """Loads the model on every rank, and returns each rank's `job(loaded, dp_rank)`."""
    tp_size, dp_size, select_device = settings.tp_size, settings.dp_size, select.select_device
    world = ThreadGroup(world_size := tp_size * dp_size)
    tp_groups = [ThreadGroup(tp_size) for _ in range(dp_size)]
    ep_groups = [ThreadGroup(dp_size) for _ in range(tp_size)]
    errors = []

    def join(dist_init, parallel, device, local_experts=None):
        dp_rank, tp_rank = divmod(dist_init.rank, tp_size)
        ep_group = ThreadEPGroup(dp_rank, dp_size, None, None, ep_groups[tp_rank])
        moe = local_experts and MoEDispatcher(
            local_experts, device, ep_group if dp_size > 1 else None
        )
        return ThreadCollectives(
            tp_rank, tp_size, device, tp_groups[dp_rank], world, dist_init.rank, moe_dispatcher=moe
        )

    def first_device(settings, rank=0):
        return select_device(settings.model_copy(update={"tp_size": 1, "dp_size": 1}))

    def run(rank):
        try:
            return job(load.load_model(settings, DistInitInfo(rank)), rank // tp_size)
        except BaseException as error:
            errors.append(error)
            for group in (world, *tp_groups, *ep_groups):
                group.barrier.abort()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(world_size) as threads:
        patch.setattr(Collectives, "join", join)
        for module in (select, load):
            patch.setattr(module, "select_device", first_device)
        results = list(threads.map(run, range(world_size)))
    if errors:
        raise errors[0]
    return results
