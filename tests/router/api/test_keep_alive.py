"""A silent stream sends keep-alives, and a gRPC client may send pings."""

import asyncio
import json
import struct

import pytest

from baton_router.api import keep_alive, responses
from baton_router.api.grpc import service
from tests.router.scripted import CHAT, COMPLETIONS, GENERATE, named_events, serving

COMMENT = b": keep-alive\n\n"


@pytest.fixture(autouse=True)
def short_interval(monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_SECONDS", 0.02)


async def next_event(response):
    return await asyncio.wait_for(response.content.readuntil(b"\n\n"), 10)


async def test_a_queued_stream_sends_keep_alives_until_its_answer_comes(router):
    router.worker.script = None
    for path in CHAT, COMPLETIONS, GENERATE:
        async with router.send(path, stream=True) as response:
            assert [await next_event(response) for _ in range(3)] == [COMMENT] * 3
            router.worker.finish(*router.encode("!"))
            last, done = (await response.content.read()).replace(COMMENT, b"").split(b"\n\n", 1)
            assert (b'"!"' in last, done) == (True, b"data: [DONE]\n\n")


async def test_a_stream_that_stalls_after_a_token_sends_keep_alives(router):
    router.say("!")
    async with router.send(CHAT, stream=True) as response:
        while b'"!"' not in await next_event(response):
            pass
        assert await next_event(response) == COMMENT


async def test_a_silent_response_sends_numbered_events_since_codex_ignores_comments(router):
    for router.worker.script, kind in (None, "response.in_progress"), ([50], "keepalive"):
        async with router.send("/v1/responses", input="Hi", stream=True) as response:
            events = [
                json.loads((await next_event(response)).split(b"data: ")[1]) for _ in range(7)
            ]
            while events[-1]["type"] != kind:
                events.append(json.loads((await next_event(response)).split(b"data: ")[1]))
            router.worker.finish(*router.encode("!"))
            events += await named_events(response)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["type"] == "response.incomplete"


async def test_a_keep_alive_never_splits_an_event_that_is_written_in_chunks(router, monkeypatch):
    monkeypatch.setattr(responses, "CHUNK_BYTES", 64)
    monkeypatch.setattr(
        "baton_router.memory_budget.MemoryBudget.yield_to_event_loop", lambda _: asyncio.sleep(0.05)
    )
    async with router.send(CHAT, stream=True, max_tokens=1, return_token_ids=True) as response:
        while (event := await next_event(response)) == COMMENT:
            pass
    assert json.loads(event.removeprefix(b"data: "))["prompt_token_ids"] == router.worker.prompt


SETTINGS, PING, GOAWAY = 4, 6, 7  # types of HTTP/2 frames


def frame(kind, payload=b"", flags=0):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, 0) + payload


async def test_a_grpc_client_without_calls_may_ping_at_the_allowed_rate(tmp_path, monkeypatch):
    name, speedup = "grpc.http2.min_ping_interval_without_data_ms", 200
    monkeypatch.setitem(service._GRPC_OPTIONS, name, service._GRPC_OPTIONS[name] // speedup)
    async with serving(tmp_path) as router, router.http.get("/server_info") as response:
        port = (await response.json())["grpc_port"]
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS))
        for count in range(8):  # By default, gRPC closes the connection at the fourth.
            writer.write(frame(PING, sent := count.to_bytes(8)))
            kind = payload = None
            while (kind, payload) != (PING, sent):
                head = await reader.readexactly(9)
                kind, payload = head[3], await reader.readexactly(int.from_bytes(head[:3]))
                assert kind != GOAWAY, payload
            await asyncio.sleep(10 / speedup)
        writer.close()
