"""A worker that computes nothing, in a process of its own, so that only the router is measured."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from ctypes import c_double
from functools import cache
from typing import Any

import uvloop
from tokenizers import Tokenizer

from baton_common.checkpoint import locate_checkpoint
from baton_common.grpc_server import bind_grpc_port, new_grpc_server
from baton_common.model_identity import identify_model
from baton_proto import rpc
from baton_proto.v1.worker_pb2 import FINISH_LENGTH, CommandBatch, WorkerInfo, WorkerReport
from baton_proto.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from benchmarks.serving import SMOL

_INFO = WorkerInfo(
    id="null",
    role="unified",
    context_length=8192,
    pool_tokens=1 << 20,
    vocab_size=49152,
    max_queued_requests=1024,
)

# Returns the tokens of an output of the given length.
Script = Callable[[int], list[int]]


def plain_text(length: int) -> list[int]:
    return list(range(1000 + length - 1, 999, -1))


@cache
def reasoning_and_call(length: int) -> list[int]:
    """Returns reasoning and then a call of the tool `write`, which are about equally long."""
    tokenizer = Tokenizer.from_file(str(locate_checkpoint(SMOL, weights=False) / "tokenizer.json"))
    call = '</think>\n\n<tool_call>\n{"name": "write", "arguments": {"text": "'
    texts = "<think>\n", call, '"}}\n</tool_call>', " one of the words" * length
    opening, middle, closing, words = (list[int](tokenizer.encode(text).ids) for text in texts)
    spare = max(0, length - len(opening + middle + closing))
    return (opening + words[: spare // 2] + middle + words[spare // 2 : spare] + closing)[:length]


class _NullWorker(WorkerServicer):
    """A worker service that gives every request one token in each step."""

    def __init__(self, step_seconds: c_double, script: Script) -> None:
        self._step_seconds, self._script = step_seconds, script
        _INFO.model.CopyFrom(identify_model(SMOL, locate_checkpoint(SMOL, weights=False)))

    async def Attach(self, messages: AsyncIterator[CommandBatch], context: Any) -> None:
        await context.write(WorkerReport(info=_INFO))
        left: dict[str, list[int]] = {}  # each request's remaining tokens, with the next one last
        is_due = asyncio.Event()

        async def step() -> None:
            while await is_due.wait():
                report = WorkerReport()
                for name in list(left):
                    output = report.outputs.add(attempt_id=name, tokens=[left[name].pop()])
                    if not left[name]:
                        output.finish = FINISH_LENGTH
                        del left[name]
                if not left:
                    is_due.clear()
                await context.write(report)
                if left:
                    await asyncio.sleep(self._step_seconds.value)

        stepping = asyncio.create_task(step())
        try:
            async for message in messages:
                for command in message.commands:
                    if command.HasField("submit"):
                        left[command.attempt_id] = self._script(command.submit.max_tokens)[::-1]
                # An empty message is a heartbeat, which gets an empty report in return.
                if left or not message.commands:
                    is_due.set()
        finally:
            stepping.cancel()


@contextmanager
def null_worker(port: int, script: Script) -> Iterator[c_double]:
    """Runs the worker, and yields a shared value that sets the seconds between its steps."""
    processes = multiprocessing.get_context("spawn")
    step_seconds = processes.RawValue(c_double)
    process = processes.Process(target=_run, args=(port, step_seconds, script), daemon=True)
    process.start()
    try:
        yield step_seconds
    finally:
        process.kill()
        process.join()


def _run(port: int, step_seconds: c_double, script: Script) -> None:
    async def serve() -> None:
        server = new_grpc_server(rpc.INTERNAL_MESSAGE_BYTES)
        add_WorkerServicer_to_server(_NullWorker(step_seconds, script), server)
        bind_grpc_port(server, "127.0.0.1", port)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())
