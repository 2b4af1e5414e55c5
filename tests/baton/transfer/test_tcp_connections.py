"""Baton's TCP transport when its connections break, go silent or are left behind."""

import asyncio
import socket
import struct
import threading
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from baton.engine.executor import StagingMemory
from baton.transfer import tcp
from baton.transfer.transport import RemoteRank
from tests.support.cluster import wait_for
from tests.support.relay import RELAY_HOST, Link, Relay

SPANS = [(0, 0, 64)]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def opened(stack, timeout=60):
    staging = StagingMemory(np.zeros(64, np.uint8), 0)
    return stack.enter_context(closing(tcp.TcpTransport(staging, "127.0.0.1", "secret", timeout)))


def port_of(transport):
    return struct.unpack("<H", transport.metadata)[0]


def behind_relay(stack, timeout=60):
    """Returns a relay to a new source, and that source as its readers see it."""
    source = opened(stack, timeout)
    relay = stack.enter_context(closing(Relay(port_of(source), psutil.Process)))
    relay.routers = relay.peers
    return relay, RemoteRank("source/0", RELAY_HOST, source.metadata)


def connections(condition):
    return [
        each for each in psutil.Process().net_connections("tcp") if each.raddr and condition(each)
    ]


def to_relay(remote):
    return connections(lambda each: each.raddr == (RELAY_HOST, port_of(remote)))


async def fill_pool(reader, relay, remote, count):
    """Leaves the reader with `count` idle connections."""
    relay.peers.stall()
    reads = asyncio.gather(*(reader.read(remote, SPANS) for _ in range(count)))
    await asyncio.to_thread(wait_for, lambda: len(to_relay(remote)) == count, 60)
    relay.peers.flowing.set()
    await reads


async def test_a_read_succeeds_after_the_idle_connections_were_cut(stack):
    reader, (relay, remote) = opened(stack), behind_relay(stack)
    await fill_pool(reader, relay, remote, 3)
    relay.peers.cut()
    assert await reader.read(remote, SPANS) == "tcp"
    assert len(to_relay(remote)) == 1


async def test_silent_connections_cost_one_read_and_not_one_each(stack):
    reader, (relay, remote) = opened(stack, timeout=2), behind_relay(stack)
    await fill_pool(reader, relay, remote, 3)
    stack.enter_context(closing(relay.peers)).stall()
    relay.routers = relay.peers = Link()
    with pytest.raises(ConnectionError, match="timed out"):
        await reader.read(remote, SPANS)
    assert await reader.read(remote, SPANS) == "tcp"


async def test_both_sides_close_a_connection_whose_peer_has_vanished(stack, monkeypatch):
    monkeypatch.setattr(tcp, "IDLE_SECONDS", 0.5, raising=False)
    reader, (_, remote) = opened(stack), behind_relay(stack, timeout=2)
    await reader.read(remote, SPANS)
    monkeypatch.setattr("tests.support.relay._hang_up", lambda *_: None)  # no end is passed on

    def served():
        return connections(lambda each: each.laddr == ("127.0.0.1", port_of(remote)))

    wait_for(lambda: not to_relay(remote) and not served(), 20)
    monkeypatch.undo()


async def test_connections_without_the_token_are_bounded_and_do_not_disturb_readers(
    stack, monkeypatch
):
    monkeypatch.setattr(tcp, "MAX_UNAUTHENTICATED", 2, raising=False)
    reader, source = opened(stack), opened(stack)
    remote = RemoteRank("source/0", "127.0.0.1", source.metadata)
    await reader.read(remote, SPANS)
    address = remote.host, port_of(source)
    silent = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(3)]
    assert silent[2].recv(1) == b""
    assert await reader.read(remote, SPANS) == "tcp"
    silent[0].sendall(bytes(32))
    assert silent[0].recv(1) == b""
    assert await opened(stack).read(remote, SPANS) == "tcp"


async def test_a_stalled_peer_of_many_ranks_does_not_hold_up_reads_from_another(stack):
    reader, (relay, stalled), other = opened(stack), behind_relay(stack), opened(stack)
    relay.peers.stall()
    reads = asyncio.gather(*(reader.read(stalled, SPANS) for _ in range(4 * 8)))
    try:
        await asyncio.sleep(0)
        read = asyncio.create_task(
            reader.read(RemoteRank("other/0", "127.0.0.1", other.metadata), SPANS)
        )
        assert await asyncio.wait_for(read, 20) == "tcp"
    finally:
        relay.peers.flowing.set()
        await reads


def test_a_closed_transport_leaves_no_thread_that_could_free_its_memory_at_exit(stack):
    before = set(threading.enumerate())
    opened(stack).close()
    assert set(threading.enumerate()) <= before
