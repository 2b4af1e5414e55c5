"""Checks whether any process's memory grows under steady, varied traffic."""

import asyncio
import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from statistics import linear_regression
from typing import Any

import click
import psutil

from baton_loadtest.client import BenchClient, connect
from baton_loadtest.workloads import random_words
from benchmarks.figures import Figure, benchmark_command
from benchmarks.serving import MIB, RunningServer, anonymous_bytes, cpu_seconds, serve, tiny_model

# The documents are twice the size of a KV pool, so that eviction runs. The grammar timeout is long,
# so that a busy machine rejects no grammar.
FLAGS = "--max-total-tokens", 4096, "--context-length", 1024, "--grammar-timeout", 60
DOCUMENTS, DOCUMENT = 32, 256
# The fraction of the run that is not sampled, while the KV pools and the grammar caches fill.
WARM_UP = 0.25
SAMPLES = 240
ALLOWED_MIB = 4  # two huge pages
TIMEOUT_SECONDS = 120

Samples = list[tuple[float, float]]  # minutes and MiB


class WrongResponseError(Exception):
    """A response is not what the client asked for."""


class SoakClients:
    """The simulated clients. Each method in `KINDS` is one visit of one or more requests."""

    def __init__(self, client: BenchClient, model: str, seed: int) -> None:
        self._client, self._model, self._random = client, model, Random(seed)
        self._documents = [self._text(DOCUMENT, DOCUMENT) for _ in range(DOCUMENTS)]
        self.requests = 0

    async def stream(self) -> None:
        self.requests += 1
        answer = await self._client.complete(self._model, self._question(), self._length())
        _check(not answer.error, answer.error)

    async def whole(self) -> None:
        length = self._length()
        sampling = {"max_new_tokens": length, "ignore_eos": True, "n": 2, "top_k": 20}
        body = {"text": self._question(), "sampling_params": sampling, "return_logprob": True}
        answers = await self._post("generate", body)
        _check([len(each["output_ids"]) for each in answers] == [length] * 2, answers)

    async def chat(self) -> None:
        messages = []
        for _ in range(2):
            messages.append({"role": "user", "content": self._text(8, 64)})
            body = {"messages": messages, "max_tokens": self._length(), "stop": [" the end"]}
            reply = await self._post("v1/chat/completions", body)
            content = reply["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": content})

    async def grammar(self) -> None:
        fields = {self._name(): {"type": "boolean"}, self._name(): {"enum": ["red", "green"]}}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        reply = await self._constrained(schema | {"additionalProperties": False})
        _check(list(json.loads(reply["text"])) == list(fields), reply)

    async def session(self) -> None:
        """Runs a session of two turns. Half of the sessions are left to time out."""
        name = await self._post("open_session", {"streaming": True, "timeout": TIMEOUT_SECONDS})
        for _ in range(2):
            body = {"text": self._text(8, 64), "session_params": {"id": name}}
            await self._post("generate", body | {"sampling_params": {"max_new_tokens": 4}})
        if self._random.random() < 0.5:
            await self._post("close_session", {"session_id": name})

    async def hang_up(self) -> None:
        """Disconnects after the first token, or before it."""
        self.requests += 1
        body = {"prompt": self._question(), "max_tokens": 500, "ignore_eos": True, "stream": True}
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(self._random.choice([0.005, None])),
                self._client.session.post(self._client.url / "v1/completions", json=body) as reply,
            ):
                _check(reply.ok, reply)
                await reply.content.readline()
                reply.close()

    async def refused(self) -> None:
        match self._random.randrange(4):
            case 0:
                await self._post("v1/completions", {"prompt": self._question(), "top_p": 7}, 400)
            case 1:
                await self._post("v1/completions", {"prompt": self._text(1100, 2000)}, 400)
            case 2:
                body = {"text": "Hi", "session_params": {"id": self._name()}}
                await self._post("generate", body, 404)
            case _:
                await self._constrained({"$ref": f"#/$defs/{self._name()}"}, 400)

    async def _constrained(self, schema: object, status: int = 200) -> Any:
        sampling = {"json_schema": json.dumps(schema), "max_new_tokens": 200}
        body = {"text": self._text(8, 64), "sampling_params": sampling}
        return await self._post("generate", body, status)

    async def _post(self, path: str, body: object, status: int = 200) -> Any:
        self.requests += 1
        async with self._client.session.post(self._client.url / path, json=body) as reply:
            text = await reply.text()
        _check(reply.status == status, f"{reply.status} from /{path}: {text}")
        return json.loads(text or "null")

    def _question(self) -> str:
        return self._random.choice(self._documents) + self._text(4, 200)

    def _text(self, least: int, most: int) -> str:
        return "".join(random_words(self._random, self._random.randint(least, most)))

    def _name(self) -> str:
        return f"field_{self._random.getrandbits(40):x}"

    def _length(self) -> int:
        return self._random.randint(2, 16)


KINDS = {"stream": 2, "whole": 1, "chat": 1, "grammar": 3, "session": 1, "hang_up": 1, "refused": 2}


def _check(holds: bool, evidence: object) -> None:
    if not holds:
        raise WrongResponseError(str(evidence)[:300])


@dataclass
class SoakResult:
    """The counts of a soak run, and the samples of each process's memory."""

    requests: int = 0
    visits: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    names: dict[psutil.Process, str] = field(default_factory=dict)
    samples: dict[psutil.Process, Samples] = field(default_factory=lambda: defaultdict(list))


async def soak(server: RunningServer, seconds: float, rate: float, seed: int) -> SoakResult:
    """Starts visits at random times, `rate` a second, without waiting for earlier ones."""
    run, random = SoakResult(), Random(seed)

    async def visit(kind: str) -> None:
        run.visits[kind] += 1
        try:
            await asyncio.wait_for(getattr(visitors, kind)(), TIMEOUT_SECONDS)
        except Exception as error:  # whatever it is, that client was not served
            run.failed += 1
            click.echo(f"A visit of the kind {kind} failed: {error!r}", err=True)

    async def sample() -> None:
        await asyncio.sleep(WARM_UP * seconds)
        run.names = server.processes()
        while (now := time.monotonic()) < began + seconds:
            for process in run.names:
                with suppress(psutil.NoSuchProcess):
                    run.samples[process].append(
                        ((now - began) / 60, anonymous_bytes(process) / MIB)
                    )
            await asyncio.sleep(seconds / SAMPLES)

    async with connect(server.url, None) as client, asyncio.TaskGroup() as tasks:
        visitors = SoakClients(client, await client.first_model(), seed)
        # Run every kind of visit first, so that the router's grammar compiler has started.
        await asyncio.gather(*map(visit, 2 * list(KINDS)))
        due = began = time.monotonic()
        tasks.create_task(sample())
        while (due := due + random.expovariate(rate)) < began + seconds:
            await asyncio.sleep(due - time.monotonic())
            tasks.create_task(visit(*random.choices(list(KINDS), list(KINDS.values()))))
    run.requests = visitors.requests
    return run


def climb(name: str, samples: Sequence[tuple[float, float]]) -> Figure:
    """Estimates the memory's growth by linear regression, so that no single sample decides."""
    minutes, sizes = zip(*samples, strict=True)
    slope = linear_regression(minutes, sizes).slope
    detail = f"{sizes[0]:.1f} after warm-up, {sizes[-1]:.1f} at the end; {slope:+.3f} a minute"
    grown = slope * (minutes[-1] - minutes[0])
    return Figure(f"Memory's climb: {name}", grown, " MiB", detail, most=ALLOWED_MIB)


def figures(server: RunningServer, seconds: float, rate: float, seed: int) -> Iterator[Figure]:
    before = sum(map(cpu_seconds, server.processes()))
    run = asyncio.run(soak(server, seconds, rate, seed))
    living = server.processes()
    for process, name in run.names.items():
        if process in living:
            yield climb(name, run.samples[process])
    ended = [name for process, name in run.names.items() if process not in living]
    yield Figure("Processes that ended", len(ended), "", ", ".join(ended), most=0)
    visits = ", ".join(f"{count} {kind}" for kind, count in run.visits.items())
    yield Figure("Requests served", run.requests - run.failed, "", f"visits: {visits}")
    yield Figure("Requests failed", run.failed, "", most=0)
    spent = sum(map(cpu_seconds, living)) - before
    yield Figure("The cluster's CPU, of a core", 100 * spent / seconds, "%")


@benchmark_command
@click.argument("flags", nargs=-1)
@click.option("--minutes", type=click.FloatRange(min=0.05), default=20.0)
@click.option("--rate", type=click.FloatRange(min=0.1), default=5.0, help="Visits a second.")
@click.option("--seed", default=0)
def main(flags: list[str], minutes: float, rate: float, seed: int) -> Iterator[Figure]:
    """Exits with 1 if memory climbs, a process ends or a request fails.

    The first quarter is the warm-up. The workers' caches of grammars fill within about 1,000
    visits, so a shorter warm-up shows that as a climb.
    FLAGS, after --, go to `baton serve`, which has a tiny random model.
    """
    with tiny_model() as model, serve([*model, *FLAGS, *flags]) as server:
        found = list(figures(server, 60 * minutes, rate, seed))
    yield from found
    sys.exit(any(each.most is not None and each.value > each.most for each in found))


if __name__ == "__main__":
    main()
