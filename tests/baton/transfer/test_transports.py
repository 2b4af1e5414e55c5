"""Each transport between real processes."""

import asyncio
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

from baton.transfer import select
from baton_proto.errors import StartupError
from baton_proto.v1.worker_pb2 import Peer
from tests.support.simulation import settings

SIZE = 8 << 20
PEER = Peer(id="source", address="127.0.0.1:1")
spawn = multiprocessing.get_context("spawn")


def pattern():
    return np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)


def opened(name, buffer, id, token="secret"):
    return select.open_transport(settings(transport=name, transfer_timeout=30), buffer, id, token)


def source(name, pipe):
    async def main():
        transport = opened(name, pattern(), PEER.id)
        pipe.send(transport.metadata)
        time.sleep(120)

    asyncio.run(main())


async def reads_spans(name, process, metadata):
    transport = opened(name, buffer := np.zeros(SIZE, np.uint8), "reader")
    spans = [(0, 100, 1), (12345, 1 << 20, 3 << 20), (SIZE - 999, SIZE - 999, 999)]
    lanes = await asyncio.gather(*(transport.read(PEER, metadata, *span) for span in spans))
    expected = np.zeros(SIZE, np.uint8)
    for start, target, size in spans:
        expected[target : target + size] = pattern()[start : start + size]
    assert (buffer == expected).all()
    assert set(lanes) == {"tcp/lo" if name == "ucx" else "tcp"}, lanes


async def fails_when_the_peer_is_dead(name, process, metadata):
    transport = opened(name, np.zeros(SIZE, np.uint8), "reader")
    await transport.read(PEER, metadata, 0, 0, 1)
    process.kill()
    process.join()
    for _ in range(2):
        with pytest.raises(ConnectionError, match=PEER.id):
            await asyncio.wait_for(transport.read(PEER, metadata, 0, 0, SIZE), 20)


async def does_not_return_before_late_bytes_have_landed(name, process, metadata):
    transport = opened(name, buffer := np.zeros(SIZE, np.uint8), "reader")
    await transport.read(PEER, metadata, 0, 0, 1)
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    read = asyncio.ensure_future(transport.read(PEER, metadata, 0, 0, SIZE))
    await asyncio.sleep(0.3)
    assert not read.done()
    assert not buffer[1:].any()
    os.kill(process.pid, signal.SIGCONT)
    await read
    assert (buffer == pattern()).all()


async def refuses_a_wrong_token_and_a_span_outside_the_buffer(name, process, metadata):
    buffer = np.zeros(SIZE, np.uint8)
    for token, start in (("wrong", 0), ("secret", SIZE - 1)):
        with pytest.raises(ConnectionError):
            await opened(name, buffer, "reader", token).read(PEER, metadata, start, 0, 2)
    assert not buffer.any()


def reader(scenario, name):
    os.environ["UCX_TLS"] = "tcp"  # a read over shared memory would not need the peer to run
    near, far = spawn.Pipe()
    process = spawn.Process(target=source, args=(name, far))
    process.start()
    try:
        assert near.poll(60)
        asyncio.run(scenario(name, process, near.recv()))
    finally:
        process.kill()


EITHER = [reads_spans, fails_when_the_peer_is_dead, does_not_return_before_late_bytes_have_landed]


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        *((name, scenario) for name in ("ucx", "tcp") for scenario in EITHER),
        ("tcp", refuses_a_wrong_token_and_a_span_outside_the_buffer),
    ],
)
def test_a_transport(name, scenario):
    if name == "ucx" and select.choose(settings()) != "ucx":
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
        select.choose(settings(transport="ucx"))
