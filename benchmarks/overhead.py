"""Measures what one router process costs, in front of a worker that computes nothing.

The router, the worker and the clients are three processes with real sockets between them.

- "flat out" is the throughput when the worker never pauses, so that tokens may share an event.
- "events/CPU s" is the number of one-token events that the router sends per second of its CPU time.
- "added" is the router's latency. One-token requests go alternately through the router and straight
  to the worker, one at a time. The figure is the difference between the two medians.
- "parsed" marks requests with a tool, whose output is half reasoning and half a call of that tool.

The routes take turns over several rounds, and each figure is the median of its rounds.
"""

import asyncio
import io
import json
import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from ctypes import c_double
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
import click
import psutil
import uvloop

from baton.cluster.ports import reserve
from baton_proto import rpc
from baton_proto.v1.inference_pb2 import GenerateRequest, SamplingParams
from baton_proto.v1.inference_pb2_grpc import InferenceStub
from baton_proto.v1.worker_pb2 import Command, CommandBatch, Submit, WorkerReport
from baton_proto.v1.worker_pb2_grpc import WorkerStub
from benchmarks.figures import Figure
from benchmarks.null_worker import null_worker, plain_text, reasoning_and_call
from benchmarks.serving import SMOL, cpu_seconds

HOST = "127.0.0.1"
PROMPT_TOKENS, STREAMS, TOKENS, TRIPS = 128, 64, 128, 100
PROMPT = " word" * PROMPT_TOKENS
MESSAGES = [{"role": "user", "content": PROMPT}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL = {"name": "write", "parameters": SCHEMA}


class ChatApi(NamedTuple):
    """How one of the chat APIs spells a request."""

    path: str
    messages_field: str
    length_field: str
    tool: dict[str, Any]

    def body(self, tokens: int, has_tool: bool) -> dict[str, Any]:
        tools = {"tools": [self.tool]} if has_tool else {}
        return {"model": SMOL, self.messages_field: MESSAGES, self.length_field: tokens, **tools}


CHAT_APIS = {
    "chat": ChatApi(
        "/v1/chat/completions", "messages", "max_tokens", {"type": "function", "function": TOOL}
    ),
    "responses": ChatApi(
        "/v1/responses", "input", "max_output_tokens", {"type": "function", **TOOL}
    ),
    "messages": ChatApi(
        "/v1/messages", "messages", "max_tokens", {"name": "write", "input_schema": SCHEMA}
    ),
}

# Requests the given number of tokens, and returns the arrival time of each piece of the response.
Route = Callable[[int], Awaitable[list[float]]]


@dataclass(frozen=True)
class RouterUnderTest:
    """A router process, with connections to it and directly to its null worker."""

    router: psutil.Process
    http: aiohttp.ClientSession
    stub: InferenceStub
    worker: rpc.DuplexStream[CommandBatch, WorkerReport]
    step_seconds: c_double
    is_parsed: bool  # whether chats have a tool, and the worker writes reasoning and a call

    def routes(self) -> dict[str, Route]:
        chats = {name: partial(self._chat, api) for name, api in CHAT_APIS.items()}
        if self.is_parsed:
            return {f"{name}, parsed": route for name, route in chats.items()}
        return {
            "completions": lambda n: self._post("/v1/completions", prompt=PROMPT, max_tokens=n),
            **chats,
            "chat, 4 stops": lambda n: chats["chat"](n, stop=[" zz", *"§¶¤"]),
            "generate": lambda n: self._post(
                "/generate", text=PROMPT, sampling_params={"max_new_tokens": n}
            ),
            "gRPC": self._call,
        }

    async def direct(self, tokens: int) -> list[float]:
        """Sends a request straight to the worker, without the router."""
        submit = Submit(tokens=bytes(4 * PROMPT_TOKENS), max_tokens=tokens)
        await self.worker.send(CommandBatch(commands=[Command(attempt_id="direct", submit=submit)]))
        return [perf_counter() for _ in range(tokens) if await self.worker.receive()]

    async def check_parsing(self, api: ChatApi) -> None:
        """Ends the benchmark if the reasoning or the call comes back as plain text."""
        async with self.http.post(api.path, json=api.body(TOKENS, has_tool=True)) as reply:
            text = await reply.text()
        if not reply.ok or "think>" in text or "tool_call>" in text:
            sys.exit(f"{api.path} did not parse the output: {text}")

    async def _chat(self, api: ChatApi, tokens: int, **more: object) -> list[float]:
        return await self._post(api.path, **api.body(tokens, self.is_parsed), **more)

    async def _post(self, path: str, **body: object) -> list[float]:
        async with self.http.post(path, json=body | {"stream": True}) as reply:
            reply.raise_for_status()
            return [perf_counter() async for _ in reply.content.iter_any()]

    async def _call(self, tokens: int) -> list[float]:
        request = GenerateRequest(text=PROMPT, sampling_params=SamplingParams(max_tokens=tokens))
        return [perf_counter() async for _ in self.stub.Generate(request)]


async def streams(
    rig: RouterUnderTest, route: Route, tokens: int, step_seconds: float
) -> tuple[float, float]:
    """Returns the tokens per second of wall time, and per second of the router's CPU time."""
    rig.step_seconds.value = step_seconds
    start, before = perf_counter(), cpu_seconds(rig.router)
    await asyncio.gather(*(route(tokens) for _ in range(STREAMS)))
    total = STREAMS * tokens
    return total / (perf_counter() - start), total / (cpu_seconds(rig.router) - before)


async def one_at_a_time(rig: RouterUnderTest, route: Route) -> tuple[float, float, float]:
    """Returns a request's CPU time in the router, and its round trip with and without it."""

    async def trip(by: Route) -> float:
        start = perf_counter()
        return (await by(1))[-1] - start

    before = cpu_seconds(rig.router)
    trips = [(await trip(route), await trip(rig.direct)) for _ in range(TRIPS)]
    routed, direct = map(median, zip(*trips, strict=True))
    return (cpu_seconds(rig.router) - before) / TRIPS, routed, direct


class RouteCosts(NamedTuple):
    """One row of the table."""

    flat_out: float
    events: float
    cpu_seconds: float
    trip_seconds: float
    added_seconds: float


async def measure(rig: RouterUnderTest, route: Route) -> RouteCosts:
    await streams(rig, route, 4, 0)  # opens the connections
    flat_out, _ = await streams(rig, route, 4 * TOKENS, 0)
    _, events = await streams(rig, route, TOKENS, 0.02)  # too slow for tokens to pile up
    cpu, routed, direct = await one_at_a_time(rig, route)
    return RouteCosts(flat_out, events, cpu, routed, routed - direct)


async def show_routes(routes: dict[str, tuple[RouterUnderTest, Route]], rounds: int) -> None:
    samples: dict[str, list[RouteCosts]] = {name: [] for name in routes}
    for _ in range(rounds):
        for name, (rig, route) in routes.items():
            samples[name].append(await measure(rig, route))
    costs = {
        name: RouteCosts(*map(median, zip(*rows, strict=True))) for name, rows in samples.items()
    }

    row = "{:24}{:>20}{:>14}{:>16}{:>15}{:>10}".format
    print(row("", "flat out, tokens/s", "events/CPU s", "CPU ms/request", "round trip ms", "added"))
    for name, (flat_out, events, *times) in costs.items():
        milliseconds = (f"{1e3 * seconds:.2f}" for seconds in times)
        print(row(name, f"{flat_out:,.0f}", f"{events:,.0f}", *milliseconds))
    print()
    for figure in ratios(costs):
        print(figure, flush=True)


def ratios(costs: dict[str, RouteCosts]) -> Iterator[Figure]:
    """Compares the other chat APIs with chat, and chat with the baseline's if there is one."""
    for kind in "", ", parsed":
        pairs = ("responses", "chat", 0.2), ("messages", "chat", 0.2), ("chat", "baseline", 0.0)
        for name, other, margin in pairs:
            if (theirs := costs.get(other + kind)) is None:
                continue
            ours, title = costs[name + kind], f"{name} / {other}{kind}"
            added = ours.added_seconds / theirs.added_seconds
            yield Figure(f"{title}: added", added, "x", most=1 + margin)
            yield Figure(
                f"{title}: flat out", ours.flat_out / theirs.flat_out, "x", least=1 - margin
            )
            yield Figure(
                f"{title}: events/CPU s", ours.events / theirs.events, "x", least=1 - margin
            )


async def show_pauses(rig: RouterUnderTest) -> None:
    bodies: dict[str, dict[str, Any]] = {
        "nothing": {"prompt": ""},
        "8 MB of text": {"prompt": " word" * 1_600_000},
        "8 MB of lists": {"prompt": "", "x": [[]] * 2_000_000},
        "50,000 fields": {str(number): 1 for number in range(50_000)},
        "15,000 messages": {"messages": [{"role": "user", "content": "Hi"}] * 15_000},
    }
    rig.step_seconds.value = 0.002
    print("\nThe longest gap in a stream of one token each 2 ms, beside:")
    for name, body in bodies.items():
        data = io.BytesIO(json.dumps(body).encode())
        watching = asyncio.ensure_future(rig.routes()["completions"](400))
        await asyncio.sleep(0.05)
        start = perf_counter()
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with rig.http.post(path, data=data) as reply:
            took = perf_counter() - start
        gap = max(later - earlier for earlier, later in pairwise(await watching))
        print(f"{name:16}{gap * 1e3:6.1f} ms   ({reply.status} after {took * 1e3:.0f} ms)")


@contextmanager
def _router(
    port: int, grpc_port: int, worker_port: int, is_parsed: bool, checkout: Path | None
) -> Iterator[subprocess.Popen[bytes]]:
    command = [
        *(sys.executable, "-m", "baton", "router", "--model", SMOL, "--log-level", "error"),
        *("--host", HOST, "--port", str(port), "--grpc-port", str(grpc_port)),
        *("--discovery", f"static://{HOST}:{worker_port}"),
        *(("--reasoning-parser", "qwen3") if is_parsed else ()),
    ]
    variables = {name: text for name, text in os.environ.items() if not name.startswith("BATON_")}
    variables["BATON_CLUSTER_TOKEN"] = secrets.token_hex(16)
    if checkout:
        folders = "proto", "common", "router", "services", "loadtest"
        variables["PYTHONPATH"] = os.pathsep.join(str(checkout / name) for name in folders)
    with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


async def _until_healthy(http: aiohttp.ClientSession, router: subprocess.Popen[bytes]) -> None:
    while router.poll() is None:
        with suppress(aiohttp.ClientError):
            async with http.get("/health") as reply:
                if reply.ok:
                    return
        await asyncio.sleep(0.1)
    sys.exit(f"The router ended with status {router.returncode}.")


@asynccontextmanager
async def _rig(*, is_parsed: bool, checkout: Path | None = None) -> AsyncIterator[RouterUnderTest]:
    """Runs a null worker and a router, whose code is that of `checkout` if one is given."""
    with ExitStack() as held:
        port, grpc_port, worker_port = (reserve(held, HOST) for _ in range(3))
        script = reasoning_and_call if is_parsed else plain_text
        step_seconds = held.enter_context(null_worker(worker_port, script))
        router = held.enter_context(_router(port, grpc_port, worker_port, is_parsed, checkout))
        async with aiohttp.ClientSession(f"http://{HOST}:{port}") as http:
            await _until_healthy(http, router)
            async with (
                rpc.channel(f"{HOST}:{grpc_port}") as to_router,
                rpc.channel(f"{HOST}:{worker_port}") as to_worker,
                rpc.open_stream(WorkerStub(to_worker).Attach, "") as worker,
            ):
                await worker.receive()  # The first report has the worker's info.
                process, stub = psutil.Process(router.pid), InferenceStub(to_router)
                yield RouterUnderTest(process, http, stub, worker, step_seconds, is_parsed)


async def run(baseline: Path | None, rounds: int) -> None:
    async with AsyncExitStack() as held:
        plain = await held.enter_async_context(_rig(is_parsed=False))
        parsed = await held.enter_async_context(_rig(is_parsed=True))
        for api in CHAT_APIS.values():
            await parsed.check_parsing(api)
        routes = {}
        for rig, kind in (plain, ""), (parsed, ", parsed"):
            if baseline:
                old = await held.enter_async_context(
                    _rig(is_parsed=rig.is_parsed, checkout=baseline)
                )
                routes[f"baseline{kind}"] = old, old.routes()[f"chat{kind}"]
            routes |= {name: (rig, route) for name, route in rig.routes().items()}
        await show_routes(routes, rounds)
        await show_pauses(plain)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--baseline", type=Path, help="Another checkout, whose chat route is measured too.")
@click.option("--rounds", type=click.IntRange(1), default=5, help="Measurements of each route.")
def main(baseline: Path | None, rounds: int) -> None:
    if baseline and not (baseline / "router/baton_router").is_dir():
        raise click.BadParameter(f"{baseline} is not a checkout of Baton.", param_hint="--baseline")
    uvloop.run(run(baseline, rounds))


if __name__ == "__main__":
    main()
