"""A worker's ranks as threads of this process, which may all use one GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from baton.engine import loading
from baton.kernels import select
from baton.kernels.collectives import Collectives
from baton.kernels.dispatch import Dispatch, Peers


class Table:
    def __init__(self, size):
        self.barrier, self._offers = threading.Barrier(size, timeout=240), [None] * size

    def everyones(self, place, offer, take=list):
        """`take` makes its own copies of the offers, before their owners go on."""
        self._offers[place] = offer
        self._meet()
        taken = take(self._offers)
        self._meet()
        return taken

    def _meet(self):
        if torch.cuda.is_available():  # each thread has a stream of its own
            torch.cuda.current_stream().synchronize()
        self.barrier.wait()


@dataclass(frozen=True)
class ThreadPeers(Peers):
    table: Table

    def all_gather(self, values):
        return self.table.everyones(self.rank, values)

    def all_to_all(self, rows, sent, received):
        def take(offers):
            assert [len(parts[self.rank]) for parts in offers] == list(received)
            return torch.cat([parts[self.rank] for parts in offers])

        return self.table.everyones(self.rank, rows.split(list(sent)), take)


@dataclass(frozen=True)
class ThreadRanks(Collectives):
    table: Table
    worker: Table
    seat: int

    def all_reduce(self, x):
        return self.table.everyones(self.rank, x, sum)

    def all_gather(self, x, features):
        padded = functional.pad(x, (0, -(-features // self.size) - x.shape[1]))
        joined = self.table.everyones(self.rank, padded, lambda parts: torch.cat(parts, 1))
        return joined[:, :features].contiguous()

    def exchange(self, value):
        return self.worker.everyones(self.seat, value)


def on_ranks(settings, job):
    """Loads every rank, and returns each one's `job(loaded, group)`."""
    layout, select_device = settings.layout, select.select_device
    worker, groups = Table(layout.ranks), [Table(layout.tp) for _ in range(layout.dp)]
    columns = [Table(layout.dp) for _ in range(layout.tp)]
    errors = []

    def join(rank, size, device, *meeting):
        (group, index), experts = divmod(rank, layout.tp), meeting[-1]
        peers = ThreadPeers(group, layout.dp, None, None, columns[index])
        dispatch = experts and Dispatch(experts, device, peers if layout.dp > 1 else None)
        return ThreadRanks(index, layout.tp, device, groups[group], worker, rank, experts=dispatch)

    def first_device(settings, rank=0):
        return select_device(settings.model_copy(update={"tp_size": 1, "dp_size": 1}))

    def run(rank):
        try:
            return job(loading.load(settings, loading.Seat(rank)), rank // layout.tp)
        except BaseException as error:
            errors.append(error)
            for table in (worker, *groups, *columns):
                table.barrier.abort()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(layout.ranks) as threads:
        patch.setattr(Collectives, "join", join)
        for module in (select, loading):
            patch.setattr(module, "select_device", first_device)
        results = list(threads.map(run, range(layout.ranks)))
    if errors:
        raise errors[0]
    return results
