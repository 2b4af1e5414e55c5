"""Faults while several chunks of a pull are in flight, over real gRPC and TCP."""

import asyncio
import gc
import logging

import grpc
import pytest
import torch

from baton.scheduler.request import Request
from baton.transfer.staging import MAX_BUFFERS_PER_PULL
from baton.worker.service import PeerDialer, WorkerService
from baton_proto.v1.worker_pb2 import Peer, Submit
from baton_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from benchmarks import shapes
from benchmarks.pipelined_transfer import HandoffSetup, OneSequenceWorker
from benchmarks.ranks import worker_settings


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("fault", ["abort", "source timeout", "reader timeout", "source exit"])
async def test_reads_in_flight_are_quarantined_and_never_scattered(monkeypatch, caplog, fault):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    settings = worker_settings(device="cpu", kernel_backend="reference")
    setup = HandoffSetup(settings, shapes.kv_of(shapes.TINY), 1 << 16)
    source, reader = (OneSequenceWorker(setup, id) for id in ("source", "reader"))
    source.rank.fill(0)
    reader.rank.fill(1)
    server, agent = grpc.aio.server(), reader.transfer_agent
    add_WorkerServicer_to_server(WorkerService(source, "token"), server)
    peer = Peer(id="source", address=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    await server.start()
    agent.dial = PeerDialer("token")
    request = Request.from_submit("", 0, Submit(tokens=reader.tokens.tobytes(), prefill_peer=peer))
    request.pull_reservation = reader.reservation
    request.block_table = reader.reservation.block_table
    link_is_up, read = asyncio.Event(), reader.transport.read

    async def stalled_read(*arguments):
        await link_is_up.wait()
        return await read(*arguments)

    reader.transport.read = stalled_read
    if fault.endswith("timeout"):
        (source if fault.startswith("source") else reader).transfer_agent.timeout = 1
    try:
        pull = asyncio.ensure_future(agent.pull(request))
        await until(lambda: agent.ring.num_in_use == MAX_BUFFERS_PER_PULL)
        if fault == "abort":
            pull.cancel()
        elif fault == "source exit":
            await server.stop(None)
        await until(lambda: pull.done() and not source.transfer_agent.ring.num_in_use)
        assert fault == "abort" or pull.result().recomputed_tokens == len(reader.tokens)
        await until(lambda: agent.ring.num_quarantined == MAX_BUFFERS_PER_PULL)
        link_is_up.set()
        await until(lambda: not agent.ring.num_in_use)
        assert reader.rank.holds(1)
        if fault != "source exit":
            agent.timeout = source.transfer_agent.timeout = 30
            assert (await agent.pull(request)).tokens == len(reader.tokens)
            assert reader.rank.holds(0)
    finally:
        await server.stop(None)
        for worker in source, reader:
            worker.transport.close()
            worker.copier.close()
    gc.collect()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
