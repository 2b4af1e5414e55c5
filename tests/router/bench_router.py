"""What one router process costs, before a worker that computes nothing.

python -m tests.router.bench_router

The router, the worker and the clients are three processes with real sockets between them.
Events carry one token each, and are counted against the router's own CPU time. Flat out, the
worker never pauses, tokens may share an event, and both clocks are shown.
"""

import asyncio
import io
import json
import multiprocessing
import subprocess
import time
from contextlib import suppress
from itertools import pairwise
from statistics import median

import aiohttp
import grpc
import psutil
import uvloop

from baton_proto import rpc
from baton_proto.v1.inference_pb2 import GenerateRequest
from baton_proto.v1.inference_pb2_grpc import InferenceStub
from baton_proto.v1.worker_pb2 import FINISH_LENGTH, Report, WorkerInfo
from baton_proto.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from tests.support.cluster import BATON, environment, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = " word" * 128
STREAMS, TOKENS = 64, 128


class NullWorker(WorkerServicer):
    """Gives every request one token a step, so that the router sends one event per token."""

    def __init__(self, step_seconds):
        self._step_seconds = step_seconds

    async def Attach(self, commands, context):
        sizes = {"context_length": 8192, "pool_tokens": 1 << 20, "vocab_size": 49152}
        info = WorkerInfo(id="null", role="unified", max_queued_requests=1024, **sizes)
        await context.write(Report(info=info))
        left, busy = {}, asyncio.Event()

        async def step():
            while await busy.wait():
                report = Report()
                for name in list(left):
                    left[name] -= 1
                    output = report.outputs.add(request_id=name, tokens=[1000 + left[name]])
                    if not left[name]:
                        output.finish = FINISH_LENGTH
                        del left[name]
                if not left:
                    busy.clear()
                await context.write(report)
                if left:
                    await asyncio.sleep(self._step_seconds.value)

        stepping = asyncio.create_task(step())
        try:
            async for batch in commands:
                for command in batch.commands:
                    if command.HasField("submit"):
                        left[command.request_id] = command.submit.max_tokens
                        busy.set()
        finally:
            stepping.cancel()


def run_worker(port, step_seconds):
    async def serve():
        server = rpc.new_server(rpc.INTERNAL_MESSAGE_BYTES)
        add_WorkerServicer_to_server(NullWorker(step_seconds), server)
        rpc.bind(server, "127.0.0.1", port)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


async def measure(http, stub, step_seconds, router):
    async def post(path, **body):
        """When each piece of the reply arrived."""
        async with http.post(path, json=body) as reply:
            assert reply.status == 200
            return [time.perf_counter() async for _ in reply.content.iter_any()]

    async def call(**fields):
        return [time.perf_counter() async for _ in stub.Generate(GenerateRequest(**fields))]

    def cpu_seconds():
        return sum(router.cpu_times()[:2])

    def doors(tokens):
        limit = {"max_tokens": tokens, "stream": True}
        chat = {"messages": [{"role": "user", "content": PROMPT}], **limit}
        native = {"sampling_params": {"max_new_tokens": tokens}, "stream": True}
        return {
            "completions": lambda: post("/v1/completions", prompt=PROMPT, **limit),
            "chat": lambda: post("/v1/chat/completions", **chat),
            "chat, 4 stops": lambda: post("/v1/chat/completions", stop=[" zz", *"§¶¤"], **chat),
            "generate": lambda: post("/generate", text=PROMPT, **native),
            "gRPC": lambda: call(text=PROMPT, sampling_params={"max_tokens": tokens}),
        }

    print(
        " " * 16, " events/CPU s  flat out, tokens/s  and per CPU s  CPU ms/request  round trip ms"
    )
    for name, stream in doors(TOKENS).items():
        step_seconds.value = 0.02  # slow enough that tokens do not pile up and share an event
        before = cpu_seconds()
        await asyncio.gather(*(stream() for _ in range(STREAMS)))
        rate = STREAMS * TOKENS / (cpu_seconds() - before)
        step_seconds.value, before, start = 0, cpu_seconds(), time.perf_counter()
        await asyncio.gather(*(doors(4 * TOKENS)[name]() for _ in range(STREAMS)))
        peak = 4 * STREAMS * TOKENS / (time.perf_counter() - start)
        dense = 4 * STREAMS * TOKENS / (cpu_seconds() - before)
        before, trips = cpu_seconds(), []
        for _ in range(200):
            start = time.perf_counter()
            trips.append((await doors(1)[name]())[-1] - start)
        cost = (cpu_seconds() - before) / len(trips)
        rates = f"{rate:14,.0f}{peak:20,.0f}{dense:15,.0f}"
        print(f"{name:16}{rates}{cost * 1e3:16.2f}{median(trips) * 1e3:15.2f}")

    step_seconds.value = 0.002
    print("\nlongest gap in a stream of one token each 2 ms, beside:")
    for name, body in {
        "nothing": {"prompt": ""},
        "8 MB of text": {"prompt": " word" * 1_600_000},
        "8 MB of lists": {"prompt": "", "x": [[]] * 2_000_000},
        "50,000 fields": {str(number): 1 for number in range(50_000)},
        "15,000 messages": {"messages": [{"role": "user", "content": "Hi"}] * 15_000},
    }.items():
        data = io.BytesIO(json.dumps(body).encode())
        watching = asyncio.create_task(doors(400)["completions"]())
        await asyncio.sleep(0.05)
        start = time.perf_counter()
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with http.post(path, data=data) as reply:
            took = time.perf_counter() - start
        gap = max(later - earlier for earlier, later in pairwise(await watching))
        print(f"{name:16}{gap * 1e3:6.1f} ms   ({reply.status} after {took * 1e3:.0f} ms)")


async def main():
    port, grpc_port, worker_port = free_port(), free_port(), free_port()
    processes = multiprocessing.get_context("spawn")
    step_seconds = processes.RawValue("d")
    processes.Process(target=run_worker, args=(worker_port, step_seconds), daemon=True).start()
    discovery = f"static://127.0.0.1:{worker_port}"
    flags = f"--model {MODEL} --port {port} --grpc-port {grpc_port} --discovery {discovery}"
    router = psutil.Popen(
        [*BATON, "router", *flags.split(), "--log-level", "error"],
        env=environment(BATON_CLUSTER_TOKEN="bench"),
        stdin=subprocess.DEVNULL,
    )
    try:
        async with (
            aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http,
            grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
        ):
            while router.poll() is None:
                with suppress(aiohttp.ClientError):
                    if (await http.get("/health")).ok:
                        break
                await asyncio.sleep(0.1)
            await measure(http, InferenceStub(channel), step_seconds, router)
    finally:
        router.terminate()
        router.wait()


if __name__ == "__main__":
    uvloop.run(main())
