"""Each transport between real processes."""

import asyncio
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

from baton.engine.executor import StagingMemory
from baton.transfer import rdma, select, ucx
from baton.transfer.transport import RemoteRank
from baton_common.errors import StartupError
from tests.support.simulation import settings

SIZE = 8 << 20
SOURCE = "source/0"
POLLED = "ucx-polled"  # UCX without NIXL's progress thread, as it runs for GPU memory
spawn = multiprocessing.get_context("spawn")


def pattern():
    return np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)


def opened(name, buffer, id, token="secret"):
    if name == POLLED:  # this is a process of its own
        name, ucx.needs_polling = "ucx", lambda staging: True
    staging = StagingMemory(buffer, buffer.ctypes.data)
    return select.open_transport(settings(transport=name, transfer_timeout=30), staging, id, token)


def source(name, pipe):
    async def main():
        transport = opened(name, pattern(), SOURCE)
        pipe.send(transport.metadata)
        time.sleep(120)

    asyncio.run(main())


async def reads_spans(name, process, remote):
    transport = opened(name, buffer := np.zeros(SIZE, np.uint8), "reader")
    spans = [(0, 100, 1), (12345, 1 << 20, 3 << 20), (SIZE - 999, SIZE - 999, 999)]
    lanes = await asyncio.gather(
        transport.read(remote, spans[:2]), transport.read(remote, spans[2:])
    )
    expected = np.zeros(SIZE, np.uint8)
    for start, target, size in spans:
        expected[target : target + size] = pattern()[start : start + size]
    assert (buffer == expected).all()
    assert set(lanes) == {"tcp" if name == "tcp" else "tcp/lo"}, lanes


async def fails_when_the_peer_is_dead(name, process, remote):
    transport = opened(name, np.zeros(SIZE, np.uint8), "reader")
    await transport.read(remote, [(0, 0, 1)])
    process.kill()
    process.join()
    for _ in range(2):
        with pytest.raises(ConnectionError, match=SOURCE):
            await asyncio.wait_for(transport.read(remote, [(0, 0, SIZE)]), 20)


async def does_not_return_before_late_bytes_have_landed(name, process, remote):
    transport = opened(name, buffer := np.zeros(SIZE, np.uint8), "reader")
    await transport.read(remote, [(0, 0, 1)])
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    read = asyncio.ensure_future(transport.read(remote, [(0, 0, SIZE)]))
    await asyncio.sleep(0.3)
    assert not read.done()
    assert not buffer[1:].any()
    os.kill(process.pid, signal.SIGCONT)
    await read
    assert (buffer == pattern()).all()


async def refuses_a_wrong_token_and_a_span_outside_the_buffer(name, process, remote):
    buffer = np.zeros(SIZE, np.uint8)
    for token, start in (("wrong", 0), ("secret", SIZE - 1)):
        with pytest.raises(ConnectionError):
            await opened(name, buffer, "reader", token).read(remote, [(start, 0, 2)])
    assert not buffer.any()


def reader(scenario, name):
    os.environ["UCX_TLS"] = "tcp"  # a read over shared memory would not need the peer to run
    near, far = spawn.Pipe()
    process = spawn.Process(target=source, args=(name, far))
    process.start()
    try:
        assert near.poll(60)
        asyncio.run(scenario(name, process, RemoteRank(SOURCE, "127.0.0.1", near.recv())))
    finally:
        process.kill()


COMMON_SCENARIOS = [
    reads_spans,
    fails_when_the_peer_is_dead,
    does_not_return_before_late_bytes_have_landed,
]


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        *((name, scenario) for name in ("ucx", "tcp") for scenario in COMMON_SCENARIOS),
        (POLLED, reads_spans),
        *(pytest.param(POLLED, each, marks=pytest.mark.full) for each in COMMON_SCENARIOS[1:]),
        ("tcp", refuses_a_wrong_token_and_a_span_outside_the_buffer),
    ],
)
def test_a_transport(name, scenario):
    if name != "tcp" and select.choose_transport(settings()) != "ucx":
        pytest.skip("NIXL is not installed")
    process = spawn.Process(target=reader, args=(scenario, name))  # UCX is set up once a process
    process.start()
    process.join()
    assert process.exitcode == 0


def test_without_nixl_auto_says_that_it_takes_tcp_and_ucx_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(select, "find_spec", lambda name: None)
    transport = opened("auto", np.zeros(1, np.uint8), "worker")
    transport.close()
    assert transport.name == "tcp"
    assert "over TCP, which is slower" in caplog.text
    with pytest.raises(StartupError, match="nixl-cu13"):
        select.choose_transport(settings(transport="ucx"))


async def test_tcp_reaches_gpu_memory_through_its_pinned_host_copy():
    def staging(device_memory):
        host_copy = np.zeros_like(device_memory)

        def copy(target, source):
            return lambda at, size: np.copyto(target[at : at + size], source[at : at + size])

        return StagingMemory(
            host_copy, 0, 0, copy(host_copy, device_memory), copy(device_memory, host_copy)
        )

    memories = pattern(), np.zeros(SIZE, np.uint8)
    ends = [select.open_transport(settings(transport="tcp"), staging(m), "", "t") for m in memories]
    await ends[1].read(RemoteRank(SOURCE, "127.0.0.1", ends[0].metadata), [(10, 500, 99)])
    for end in ends:
        end.close()
    assert (memories[1][500:599] == memories[0][10:109]).all()


def test_rdma_says_what_is_missing_from_the_hardware_up(tmp_path, monkeypatch):
    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
        return rdma.unavailable_reason(2048, tmp_path)

    monkeypatch.setattr(rdma.resource, "getrlimit", lambda _: (1024, 1024))
    state = "sys/class/infiniband/mlx5_0/ports/1/state"
    assert "no RDMA adapter" in write("proc/self/status", "CapEff:\t00000000a80425fb\n")
    assert "mlx5_0:1 is DOWN" in write(state, "1: DOWN\n")
    assert "/dev/infiniband" in write(state, "4: ACTIVE\n")
    assert "IPC_LOCK" in write("dev/infiniband/uverbs0")
    assert write("proc/self/status", "CapEff:\t00000000a80465fb\n") is None


def insists_on_rdma():
    async def main():
        rdma.unavailable_reason = lambda size: None  # so that it is UCX that must refuse
        with pytest.raises(StartupError, match="rdma cannot be used: UCX did not start"):
            opened("rdma", pattern(), "worker")

    asyncio.run(main())


@pytest.mark.skipif(rdma.unavailable_reason(0) is None, reason="this machine has RDMA")
def test_under_rdma_ucx_does_not_fall_back():
    process = spawn.Process(target=insists_on_rdma)
    process.start()
    process.join()
    assert process.exitcode == 0


def rdma_with_own_lanes():
    async def main():
        rdma.unavailable_reason = lambda size: None
        os.environ["UCX_TLS"], os.environ["UCX_NET_DEVICES"] = "tcp", "lo"
        opened("rdma", pattern(), "worker").close()

    asyncio.run(main())


@pytest.mark.full
def test_under_rdma_ucx_takes_the_lanes_that_the_user_names():
    process = spawn.Process(target=rdma_with_own_lanes)
    process.start()
    process.join()
    assert process.exitcode == 0
