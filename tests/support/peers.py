"""Servers on loopback that stream completions in the formats of Baton's peers.

The shapes are those of llama.cpp's `tools/server/server-task.cpp` and of vLLM 0.32's
`entrypoints/openai/completion/serving.py`. Neither server has `/flush_cache`.
"""

import asyncio
import json
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer

CACHED = 2  # tokens of every prompt


def _chunk(text, finish=None, **more):
    choice = {"text": text, "index": 0, "logprobs": None, "finish_reason": finish}
    return {"object": "text_completion", "choices": [choice], **more}


def _usage(prompt, output):
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def llama_cpp(prompt, output, details=True):
    """A chunk a token, but none in the middle of a character; then one with the counts."""
    yield from (_chunk(" a") for _ in range(output - 3))
    yield _chunk("한")
    usage = _usage(prompt, output)
    if details:
        usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
    timings = {"cache_n": CACHED, "prompt_n": prompt - CACHED, "predicted_n": output}
    yield _chunk("", "length", usage=usage, timings=timings)


def older_llama_cpp(prompt, output):
    return llama_cpp(prompt, output, details=False)


def vllm(prompt, output, *, at_once=1, running_usage=False, details=False, text=" a"):
    """The last token's chunk has the finish reason, and one with no choice has the counts."""
    for sent in range(0, output, at_once):
        now = min(sent + at_once, output)
        usage = {"usage": _usage(prompt, now)} if running_usage else {}
        yield _chunk(text * (now - sent), "length" if now == output else None, **usage)
    cached = {"prompt_tokens_details": {"cached_tokens": CACHED}} if details else {}
    yield {"choices": [], "usage": _usage(prompt, output) | cached}


@dataclass
class Peer:
    format: Callable = vllm
    model: str = "model"
    url: str = ""
    log: list = field(default_factory=list)  # of (peer, prompt); peers may share one
    keys: set = field(default_factory=set)
    refuses: Callable = lambda number: False  # the warm-up is number 1
    hold: Callable | None = None  # awaited between the headers and the first token
    delay: Callable = lambda prompt_tokens: 0  # seconds before the first token
    listed: dict = field(default_factory=dict)  # further fields of its entry in `/v1/models`
    requests: int = 0

    async def _models(self, _):
        return web.json_response({"data": [{"id": self.model, **self.listed}]})

    async def _metrics(self, _):
        return web.Response(text="vllm:num_requests_running 0.0\n")

    async def _complete(self, request):
        body = await request.json()
        self.log.append((self, body["prompt"]))
        self.keys.add(request.headers.get("Authorization"))
        self.requests += 1
        if body["model"] != self.model or self.refuses(self.requests):
            return web.Response(status=503, text="<b>busy</b>")
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(b":\n\n")  # llama.cpp's ping
        await (self.hold() if self.hold else asyncio.sleep(0))
        await asyncio.sleep(self.delay(prompt_tokens := len(body["prompt"].split())))
        for event in self.format(prompt_tokens, body["max_tokens"]):
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())
        await reply.write(b"data: [DONE]\n\n")
        return reply


@asynccontextmanager
async def serving(**settings):
    peer, app = Peer(**settings), web.Application()
    app.router.add_get("/v1/models", peer._models)
    app.router.add_get("/metrics", peer._metrics)
    app.router.add_post("/v1/completions", peer._complete)
    async with TestServer(app, host="127.0.0.1") as running:
        peer.url = f"http://127.0.0.1:{running.port}"
        yield peer
