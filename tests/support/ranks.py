"""Runs a worker's ranks as threads of this process, which may all use one GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode

from baton.distributed.collectives import Collectives, join_columns
from baton.distributed.dist_init import DistInitInfo
from baton.distributed.moe_dispatch import EPGroup, MoEDispatcher
from baton.kernels import select
from baton.kernels.cuda.trials import selector
from baton.startup import load


def in_graph(collective):
    """Makes the stand-in for a CUDA graph, if this thread has one, record a call as one kernel."""
    mode = _get_current_dispatch_mode()
    return mode.kernel(collective) if hasattr(mode, "kernel") else collective


class ThreadGroup:
    """A process group whose ranks are threads."""

    def __init__(self, size):
        self.barrier, self._values = threading.Barrier(size, timeout=240), [None] * size
        self.size = size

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

    def all_to_all(self, x, send, receive, out):
        def take_own_parts(sent):
            assert [len(parts[self.rank]) for parts in sent] == list(receive)
            out.copy_(torch.cat([parts[self.rank] for parts in sent]))

        in_graph(self.threads.exchange)(self.rank, x.split(list(send)), take_own_parts)


@dataclass(frozen=True)
class ThreadCollectives(Collectives):
    threads: ThreadGroup
    world: ThreadGroup
    global_rank: int

    def all_reduce(self, x):
        out = torch.empty_like(x)
        in_graph(self.threads.exchange)(self.rank, x, lambda terms: out.copy_(sum(terms)))
        return out

    def all_gather(self, x, features):
        padded = functional.pad(x, (0, -(-features // self.size) - x.shape[1]))
        return join_columns(self.threads.exchange(self.rank, padded, torch.stack), features)

    def all_gather_object(self, value):
        return self.threads.exchange(self.rank, value)

    def all_gather_ints(self, values):
        return self.world.exchange(self.global_rank, list(values))


class ThreadRanks:
    """The ranks of one worker. `options` are further fields of their `Collectives`."""

    def __init__(self, tp_size=1, dp_size=1, *, spans_nodes=False, **options):
        self._tp_size, self._dp_size = tp_size, dp_size
        self._ep_options, self._options = {"tp_size": tp_size, "spans_nodes": spans_nodes}, options
        self._options |= {"dp_size": dp_size, "store": torch.distributed.HashStore()}
        self._world = ThreadGroup(tp_size * dp_size)
        self._tp_groups = [ThreadGroup(tp_size) for _ in range(dp_size)]
        self._ep_groups = [ThreadGroup(dp_size) for _ in range(tp_size)]

    def join(self, rank, device, local_experts=None):
        dp_rank, tp_rank = divmod(rank, self._tp_size)
        threads = self._ep_groups[tp_rank]
        groups = (dp_rank, threads), None, threads  # the first is what a library would get
        ep_group = ThreadEPGroup(dp_rank, self._dp_size, *groups, **self._ep_options)
        moe = local_experts and MoEDispatcher(
            local_experts, device, ep_group if self._dp_size > 1 else None
        )
        place = tp_rank, self._tp_size, device, self._tp_groups[dp_rank], self._world, rank
        return ThreadCollectives(*place, moe_dispatcher=moe, **self._options)

    def run(self, job):
        """Returns each rank's `job(rank)`. An error on one rank stops the others, and is raised."""
        size, errors = self._tp_size * self._dp_size, []

        def run(rank):
            try:
                return job(rank)
            except BaseException as error:
                errors.append(error)
                for group in (self._world, *self._tp_groups, *self._ep_groups):
                    group.barrier.abort()

        with ThreadPoolExecutor(size) as threads:
            results = list(threads.map(run, range(size)))
        if errors:
            raise errors[0]
        return results


def on_ranks(settings, job):
    """Loads the model on every rank, and returns each rank's `job(loaded, dp_rank)`."""
    ranks, select_device = ThreadRanks(settings.tp_size, settings.dp_size), select.select_device

    def join(dist_init, parallel, device, local_experts=None):
        return ranks.join(dist_init.rank, device, local_experts)

    def first_device(settings, rank=0):
        return select_device(settings.model_copy(update={"tp_size": 1, "dp_size": 1}))

    def run(rank):
        return job(load.load_model(settings, DistInitInfo(rank)), rank // settings.tp_size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collectives, "join", join)
        # A trial's capture would fail when another thread waits for the GPU that they share.
        patch.setitem(selector.REPEATS, "cuda", 0)
        for module in (select, load):
            patch.setattr(module, "select_device", first_device)
        return ranks.run(run)
