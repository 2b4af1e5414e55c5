import os
import socket
import time
from contextlib import nullcontext

import numpy as np
import pytest

from benchmarks import (
    direct_transfer,
    pipelined_transfer,
    shapes,
    simulated_handoff,
    staged_transfer,
)
from benchmarks.delayed_link import DelayedLink
from benchmarks.figures import Figure
from benchmarks.ranks import shuffled, worker_settings


def test_a_piece_is_one_ranks_heads_of_a_token_or_a_page():
    ways = direct_transfer.direct_layouts(shapes.kv_of(shapes.LLAMA_8B), sources=4)
    assert [way.piece_bytes for way in ways.values()] == [512, 1024, 16 * 512]


@pytest.mark.parametrize(
    "way", direct_transfer.direct_layouts(shapes.kv_of(shapes.TINY), 4).values()
)
def test_pieces_cover_the_readers_pages_once(way):
    spans = [way.spans(rank, shuffled(3, 0), shuffled(3, 1), base=64) for rank in range(4)]
    targets = np.sort(np.concatenate(spans)[:, 1])
    size = 3 * 16 * way.group.token_bytes
    assert targets.tolist() == list(range(64, 64 + size, way.piece_bytes))


class Lossy:
    """Reads within this process, but for the last span of each post if it `drops`."""

    def __init__(self, sources, drops):
        self.sources, self.drops, self.target = sources, drops, None

    async def read(self, remote, spans):
        for there, here, size in np.array(spans)[: -1 if self.drops else None].tolist():
            self.target[here : here + size] = self.sources[remote.metadata][there : there + size]
        return "memory"


class Link:
    """Both ends of the link to a source rank."""

    def __init__(self, setup, index):
        self.source, self._reply = staged_transfer.SourceRank(setup, index), index

    def send(self, asked):
        self._reply = self.source.respond(asked)

    def recv(self):
        return self._reply


@pytest.mark.parametrize("drops", [False, True])
async def test_every_way_notices_bytes_that_do_not_arrive(monkeypatch, drops):
    group = shapes.kv_of(shapes.TINY)
    settings = worker_settings(device="cpu", kernel_backend="reference")
    setup = staged_transfer.TransferSetup(
        settings, group, tokens=48, buffer_bytes=20 * group.token_bytes
    )
    transport = Lossy([], drops)
    monkeypatch.setattr(staged_transfer, "open_transport", lambda *arguments: transport)
    links = [Link(setup, index) for index in range(staged_transfer.SOURCES)]
    reader = staged_transfer.ReaderRank(setup, 0, links)
    transport.sources += [link.source.rank.memory for link in links]
    transport.target = reader.rank.memory
    runs = [
        reader.staged(),
        *(reader.piecewise(way, 64) for way in direct_transfer.direct_layouts(group, 4).values()),
    ]
    for run, reads in zip(runs, [3 * 4, 48 * 4 * 4, 48 * 2 * 4, 3 * 4 * 4], strict=True):
        with pytest.raises(staged_transfer.WrongBytesError) if drops else nullcontext():
            assert (await run).reads == reads


@pytest.mark.full
def test_requests_go_to_four_groups_in_turn_over_ucx(monkeypatch):
    pytest.importorskip("nixl_cu13")
    asked, hand_over = [], staged_transfer._transfer
    monkeypatch.setattr(
        staged_transfer, "_transfer", lambda *how: asked.append(how) or hand_over(*how)
    )
    settings = worker_settings(device="cpu", kernel_backend="reference", transport="ucx")
    figures = list(
        staged_transfer.compare(settings, shapes.kv_of(shapes.TINY), 32, 5, 4, on_gpu=False)
    )
    readers = [link for link, *way in asked if not way]
    assert len(set(readers)) == 4
    assert readers == readers[:4] * 3  # the first round only warms them
    assert [figure.detail.split()[0] for figure in figures[1:5]] == ["4", "512", "256", "32"]


needs_splice = pytest.mark.skipif(not hasattr(os, "splice"), reason="the relay needs Linux")


@needs_splice
def test_the_link_delivers_every_byte_no_sooner_than_its_delay_and_speed_allow():
    data = os.urandom(100_000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = DelayedLink(0.02, 5e6).relay(server.getsockname()[1])
        with socket.create_connection(("127.0.0.1", port)) as near, server.accept()[0] as far:
            began = time.monotonic()
            near.sendall(b"?")
            assert far.recv(1) == b"?"
            far.sendall(data)
            far.shutdown(socket.SHUT_WR)
            assert b"".join(iter(lambda: near.recv(1 << 16), b"")) == data
            assert time.monotonic() - began >= 2 * 0.02 + len(data) / 5e6


@needs_splice
@pytest.mark.full
def test_a_handoff_and_its_stages_cross_the_delayed_link():
    settings = worker_settings(device="cpu", kernel_backend="reference")
    setup = pipelined_transfer.HandoffSetup(settings, shapes.kv_of(shapes.TINY), 1 << 16)
    slowest, pipelined, serial = pipelined_transfer.compare(setup, [1], repeats=1)
    delay_ms = pipelined_transfer.DELAY_SECONDS * 1e3
    assert slowest.value >= 2 * delay_ms
    assert pipelined.value * slowest.value >= 2 * 4 * delay_ms  # two rounds of four chunks
    assert serial.value * slowest.value >= 8 * 4 * delay_ms


@pytest.mark.parametrize("gigabits", [400, 25])
def test_a_cut_hides_most_of_the_transfer_at_an_h100s_step_times(gigabits):
    uncut, cut = (simulated_handoff.hand_off(8000, gigabits, may_cut=may) for may in (False, True))
    assert uncut.chunks == [8000]
    assert uncut.second_token_seconds - cut.second_token_seconds > uncut.transfer_seconds / 2
    assert cut.first_token_seconds < 1.15 * uncut.first_token_seconds


def test_a_figure_says_whether_it_meets_its_target():
    assert Figure("gain", 4.9, "x", least=5).target == ">= 5x: MISSED"
    assert Figure("idle", 2.9, "%", most=3).target == "<= 3%: met"
    assert Figure("idle", float("nan"), "%", most=3).target == "<= 3%: MISSED"
