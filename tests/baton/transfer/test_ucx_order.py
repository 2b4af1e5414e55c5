"""The order and the thread of the calls into NIXL, with fake bindings that a test controls."""

import asyncio
import os
import sys
import threading
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from baton.engine.executor import StagingMemory
from baton.startup.staging import use_staging_device
from baton.transfer.transport import RemoteRank
from baton.transfer.ucx import UcxTransport
from baton.transfer.ucx_log import UcxLog

RUNNING, DONE, FAILED = "running", "done", "failed"


class Nixl:
    """Stands in for the bindings. `reads` has the state of each read that has been posted."""

    def __init__(self):
        self.calls, self.threads, self.reads = [], set(), []
        self.bindings = MagicMock(NIXL_IN_PROG=RUNNING, nixlNotFoundError=KeyError)
        self.bindings.nixlAgent = self.recorded("nixlAgent", lambda *_: self)

    def recorded(self, name, function):
        def call(*arguments):
            self.calls.append(name)
            self.threads.add(threading.current_thread())
            return function(*arguments)

        return call

    def __getattr__(self, name):
        results = {
            "getLocalMD": lambda: b"",
            "createXferReq": lambda *_: len(self.reads),
            "estimateXferCost": lambda _: (1, 0, 0),
            "postXferReq": lambda _: self.reads.append(RUNNING) or RUNNING,
            "getXferStatus": self._status,
        }
        return self.recorded(name, results.get(name, lambda *_: None))

    def connection_calls(self):
        return [name for name in self.calls if name.endswith("RemoteMD")]

    def _status(self, handle):
        if self.reads[handle] == FAILED:
            raise RuntimeError("NIXL_ERR_REMOTE_DISCONNECT")
        return self.reads[handle]


@pytest.fixture
def nixl(monkeypatch):
    nixl = Nixl()
    monkeypatch.setattr(os, "environ", {})  # the agent sets UCX's defaults in it
    monkeypatch.setitem(sys.modules, "nixl_cu13", SimpleNamespace(_bindings=nixl.bindings))
    monkeypatch.setitem(sys.modules, "nixl_cu13._bindings", nixl.bindings)
    return nixl


def opened(gpu=None):
    staging = StagingMemory(np.zeros(64, np.uint8), 0, gpu)
    return closing(UcxTransport(staging, "reader", 60, lambda: use_staging_device(staging)))


def start_read(transport):
    remote = RemoteRank("source/0", "127.0.0.1", transport.metadata)
    return asyncio.create_task(transport.read(remote, [(0, 0, 8)]))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def test_a_connection_is_replaced_once_and_only_after_its_last_read_has_ended(nixl):
    with opened() as transport:
        reads = [start_read(transport) for _ in range(2)]
        await until(lambda: len(nixl.reads) == 2)
        nixl.reads[0] = FAILED
        polls = nixl.calls.count("getXferStatus")
        await until(lambda: nixl.calls.count("getXferStatus") > polls + 10)
        reads.append(start_read(transport))
        await until(lambda: nixl.calls.count("getXferStatus") > polls + 20)
        assert (nixl.connection_calls(), len(nixl.reads)) == (["loadRemoteMD"], 2)

        nixl.reads[1] = FAILED
        await until(lambda: len(nixl.reads) == 5)
        nixl.reads[2:] = [DONE] * 3
        await asyncio.gather(*reads)
        assert nixl.connection_calls() == ["loadRemoteMD", "invalidateRemoteMD", "loadRemoteMD"]


async def test_a_read_that_fails_on_a_new_connection_too_is_given_up(nixl):
    with opened() as transport:
        read = start_read(transport)
        for attempt in range(2):
            await until(lambda attempt=attempt: len(nixl.reads) > attempt)
            nixl.reads[attempt] = FAILED
        with pytest.raises(ConnectionError, match="source/0 failed: NIXL_ERR_REMOTE_DISCONNECT"):
            await read


async def test_nixl_is_called_on_one_thread_which_has_selected_the_gpu(nixl, monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "set_device", nixl.recorded("set_device", selected.append))
    with opened(gpu=3) as transport:
        read = start_read(transport)
        for attempt, state in enumerate([FAILED, DONE]):
            await until(lambda attempt=attempt: len(nixl.reads) > attempt)
            nixl.reads[attempt] = state
        await read
    assert (selected, nixl.calls[:2]) == ([3], ["set_device", "nixlAgent"])
    (thread,) = nixl.threads
    assert thread is not threading.current_thread()


@pytest.mark.parametrize("gpu", [None, 0])
async def test_with_gpu_memory_that_thread_polls_in_place_of_nixls_own(nixl, monkeypatch, gpu):
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    with opened(gpu):
        assert nixl.bindings.nixlAgentConfig().useProgThread == (gpu is None)
        assert os.environ.get("UCX_MEMTYPE_CACHE") == (None if gpu is None else "n")
        await until(lambda: gpu is None or nixl.calls.count("getNotifs") > 2)
    (thread,) = nixl.threads
    assert not thread.is_alive()
    assert ("getNotifs" in nixl.calls) == (gpu is not None)


def test_a_lane_that_ucx_does_not_print_is_one_of_those_printed_for_the_same_cost():
    log = UcxLog()

    def connect(cost, lane=None):
        if lane:
            with open(f"/proc/self/fd/{log._file}", "a") as file:
                print("[0] | remote memory read by ucp_get*(multi) into host memory |", file=file)
                print(f"[0] | 0..inf | zero-copy | {lane} |", file=file)
        return log.possible_lanes(cost)

    assert connect(40, "rc_mlx5/mlx5_0:1") == {"rc_mlx5/mlx5_0:1"}
    assert connect(900, "tcp/eth0") == {"tcp/eth0"}
    assert connect(40) == {"rc_mlx5/mlx5_0:1"}
    assert connect(41) == set()
    assert connect(40, "rc_mlx5/mlx5_1:1") == {"rc_mlx5/mlx5_1:1"}
    assert connect(40) == {"rc_mlx5/mlx5_0:1", "rc_mlx5/mlx5_1:1"}
