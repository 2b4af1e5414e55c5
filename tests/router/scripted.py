"""A real router, with a fake worker that returns the tokens that a test gives it."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
import grpc
import numpy as np
import pytest
from tokenizers import Tokenizer

from baton_common.settings import RouterSettings
from baton_proto.rpc import StreamClosed
from baton_proto.v1.inference_pb2 import GenerateRequest
from baton_proto.v1.inference_pb2_grpc import InferenceStub
from baton_proto.v1.worker_pb2 import (
    FINISH_LENGTH,
    FINISH_STOP,
    RequestOutput,
    WorkerInfo,
    WorkerReport,
)
from baton_router.health import RouterHealth
from baton_router.main import serve_api
from baton_router.routing.worker_pool import WorkerPool
from tests.router.small_tokenizers import byte_level

VOCAB, CONTEXT, EOS = 300, 512, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}{{ m.name }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{{ mood }}"
)
HELLO = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hi"}, GENERATE: {"text": "Hi"}}


class ScriptedWorker:
    """A fake unified worker. It returns `script`, `batch` tokens at a time, and then waits.

    With a `speculative_algorithm`, the first token comes alone, each later step has one draft that
    is rejected, and an attempt continues the script where the one before it ended.
    """

    def __init__(self, id, script, context_length=CONTEXT, max_queued_requests=64, **fields):
        self.script, self.batch = script, 1
        self.submits, self.aborts, self.flushed = [], [], []
        self.closed_sessions, self._attempt_ids = [], []
        self._reports = asyncio.Queue()
        info = WorkerInfo(
            id=id,
            context_length=context_length,
            pool_tokens=context_length,
            vocab_size=VOCAB,
            eos_tokens=[EOS],
            max_queued_requests=max_queued_requests,
            **{"role": "unified"} | fields,
        )
        self._drafts = bool(info.speculative_algorithm)
        self._reports.put_nowait(WorkerReport(info=info))

    @property
    def prompt(self):
        return np.frombuffer(self.submits[-1].tokens, "<i4").tolist()

    def finish(self, *tokens, index=-1):
        """Ends a request that its script has left running, by default the latest."""
        output = RequestOutput(
            attempt_id=self._attempt_ids[index], tokens=tokens, finish=FINISH_LENGTH
        )
        self._reports.put_nowait(WorkerReport(outputs=[output]))

    def die(self):
        self._reports.put_nowait(None)

    async def receive(self):
        await asyncio.sleep(0)  # The router then handles each report by itself.
        if (report := await self._reports.get()) is None:
            raise StreamClosed("killed")
        return report

    async def send(self, commands):
        if not commands.commands:
            self._reports.put_nowait(WorkerReport())  # a heartbeat for a heartbeat
        for command in commands.commands:
            if command.HasField("submit"):
                self.submits.append(command.submit)
                self._attempt_ids.append(command.attempt_id)
                self._answer(command.attempt_id, command.submit)
            elif command.HasField("release"):
                self.aborts.append(command.attempt_id)
            elif command.HasField("close_session"):
                self.closed_sessions.append(command.close_session.session)
            else:
                flush = command.flush
                self.flushed.append(flush.namespace if flush.HasField("namespace") else None)
                self._reports.put_nowait(
                    WorkerReport(outputs=[RequestOutput(attempt_id=command.attempt_id)])
                )

    def _answer(self, name, submit):
        if self.script is None:  # The request stays queued.
            return
        outputs = [RequestOutput(attempt_id=name, cached_tokens=1)]
        start = submit.num_prior_output_tokens * self._drafts
        finish = FINISH_LENGTH if len(self.script) >= start + submit.max_tokens else None
        for position, token in enumerate(self.script[start : start + submit.max_tokens], start):
            if position == start or (position - start - self._drafts) % self.batch == 0:
                outputs.append(RequestOutput(attempt_id=name))
            if self._drafts and position > start:
                accepted = len(outputs[-1].tokens)
                outputs[-1].stats.update(
                    spec_verify_ct=1, spec_draft_tokens=accepted + 1, spec_accepted_tokens=accepted
                )
            outputs[-1].tokens.append(token)
            if submit.sampling.HasField("top_logprobs"):
                ranks = range(submit.sampling.top_logprobs)
                outputs[-1].logprobs.add(
                    logprob=-position,
                    top_tokens=[token + rank for rank in ranks],
                    top_logprobs=[-position if rank == 0 else float("-inf") for rank in ranks],
                )
            if token in submit.sampling.stop_tokens:
                finish = FINISH_STOP
                break
        if finish:
            outputs[-1].finish = finish
        for output in outputs:
            self._reports.put_nowait(WorkerReport(outputs=[output]))


@dataclass
class Router:
    url: str
    worker_pool: WorkerPool
    tokenizer: Tokenizer
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel
    tasks: list
    health: RouterHealth
    worker: ScriptedWorker = None

    async def join(self, **options):
        id = f"unified-{len(self.tasks) + 1}"  # Equal ids would mean DP groups of one worker.
        self.worker = ScriptedWorker(id, self.encode("Hello" * 200), **options)
        count = len(self.worker_pool.describe())
        self.tasks.append(asyncio.create_task(self.worker_pool.attach("nowhere", self.worker)))
        await until(lambda: len(self.worker_pool.describe()) > count)

    async def status(self):
        return await (await self.http.get("/status.json")).json()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def say(self, text):
        self.worker.script = self.encode(text)

    def send(self, path, **fields):
        return self.http.post(path, json=PROMPTS.get(path, {}) | fields)

    async def post(self, path, **fields):
        async with self.send(path, **fields) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def stream(self, path, **fields):
        async with self.send(path, stream=True, **fields) as response:
            return await events(response)

    def call(self, metadata=None, **fields):
        return InferenceStub(self.channel).Generate(GenerateRequest(**fields), metadata=metadata)


async def events(response):
    """Reads the rest of a stream's events, which must end with `[DONE]`."""
    assert (response.status, response.content_type) == (200, "text/event-stream")
    *chunks, done, rest = (await response.content.read()).split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(chunk.removeprefix(b"data: ")) for chunk in chunks]


async def named_events(response):
    """Reads the rest of a stream of named events, and returns the data of each.

    Each event's name must be the `type` in its data. Comments are skipped.
    """
    assert (response.status, response.content_type) == (200, "text/event-stream")
    *chunks, rest = (await response.content.read()).split(b"\n\n")
    assert rest == b""
    found = []
    for chunk in chunks:
        if not chunk.startswith(b":"):
            name, data = chunk.decode().split("\n")
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
    return found


async def expect_error(sending, status=400):
    async with sending as response:
        assert response.status == status, await response.text()
        error = (await response.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert isinstance(error["code"], str)
    return error


async def expect_grpc_error(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await (call.read() if hasattr(call, "read") else call)
    trailers = caught.value.trailing_metadata()
    return caught.value.code(), trailers["baton-error-code"], trailers["baton-error-param"]


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def serving(folder, tokenizer=None, template=TEMPLATE, **settings):
    """Runs a router. It has no worker until the test calls `join`."""
    tokenizer = tokenizer or byte_level()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    config = {"chat_template": template, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    settings = RouterSettings(
        model_path=str(folder), served_model_name="org/tiny", port=0, discovery="", **settings
    )
    worker_pool, tasks = WorkerPool(settings), []
    health = RouterHealth(worker_pool, settings.expected_workers)
    async with serve_api(settings, folder, worker_pool, health) as (port, grpc_port):
        url = f"http://127.0.0.1:{port}"
        async with (
            aiohttp.ClientSession(url) as http,
            grpc.aio.insecure_channel(
                f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]
            ) as channel,
        ):
            yield Router(url, worker_pool, tokenizer, http, channel, tasks, health)
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError, StreamClosed):
            await task
