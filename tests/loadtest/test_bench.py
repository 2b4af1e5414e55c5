"""Tests the benchmark client and its report against a scripted server."""

import asyncio
import json
import random
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from rich.progress import Progress

from baton.cli import bench as command
from baton_common.errors import StartupError
from baton_loadtest import report
from baton_loadtest.bench import benchmark
from baton_loadtest.client import RequestResult, connect
from baton_loadtest.roofline import Roofline, compute_floor
from baton_loadtest.runner import LatencyPercentiles, run_workload, summarize
from baton_loadtest.workloads import WORKLOADS, ClientGroup, unrelated_requests
from tests.router.scripted import serving


@dataclass
class OtherServer:
    """An OpenAI-compatible server that is not Baton, and can be told to misbehave."""

    url: str = ""
    fault: str | None = None
    spared: int = 0  # requests that come before the fault
    prompts: list = field(default_factory=list)
    fields: set = field(default_factory=set)
    flushes: list = field(default_factory=list)  # the content type of each
    running: int = 0
    most_running: int = 0

    async def models(self, _):
        return web.json_response({"data": [{"id": "[other]"}]})

    async def flush(self, request):
        self.flushes.append(request.content_type)
        return web.Response()

    async def complete(self, request):
        body = await request.json()
        self.fields |= body.keys()
        assert (body["temperature"], body["ignore_eos"], body["stream"]) == (0, True, True)
        self.prompts.append(body["prompt"])
        fault = self.fault if len(self.prompts) > self.spared else None
        if fault == "overloaded":
            return web.Response(status=429, text="busy")
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0.05)
        self.running -= 1

        tokens = body["max_tokens"] - (fault == "early end")
        prompt_tokens = len(body["prompt"].split()) * (2 if fault == "other tokenizer" else 1) + 1
        events = [{"choices": [{"text": " é"}]}] * tokens
        events.append({"choices": [{"text": "", "finish_reason": "length"}]})
        if fault == "error event":
            events.append({"error": {"message": "worker lost"}})
        if fault != "no usage":
            events.append({"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}})
        lines = [f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events]
        data = "".join([": ping\n\n", *lines, "data: [DONE]\n\n"]).encode()
        reply = web.StreamResponse()
        await reply.prepare(request)
        for start in range(0, len(data), 37):  # cuts lines and characters in two
            await reply.write(data[start : start + 37])
            await asyncio.sleep(0)
            if fault == "hang-up":
                request.transport.close()
                break
        return reply


@pytest.fixture
async def server():
    other = OtherServer()
    app = web.Application()
    app.add_routes(
        [web.get("/v1/models", other.models), web.post("/v1/completions", other.complete)]
    )
    app.router.add_post("/flush_cache", other.flush)
    async with TestServer(app, host="127.0.0.1") as running:
        other.url = f"127.0.0.1:{running.port}/v1/"
        yield other


@pytest.fixture
async def client(server):
    async with connect(server.url, None) as connected:
        yield connected


async def test_a_stream_gives_one_time_per_token_however_it_is_cut(client):
    answer = await client.complete("m", " a b", 5)
    assert (answer.text, len(answer.token_times), answer.prompt_tokens) == (" é" * 5, 5, 3)
    assert 0.04 < answer.token_times[0] <= answer.token_times[-1]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("overloaded", "HTTP 429: busy"),
        ("early end", "4 tokens came instead of 5"),
        ("error event", "worker lost"),
        ("no usage", "without usage"),
        ("hang-up", "ClientPayloadError"),
    ],
)
async def test_an_incomplete_response_is_an_error(server, client, fault, error):
    server.fault = fault
    assert error in (await client.complete("m", " a", 5)).error


async def test_no_more_requests_run_at_once_than_the_workload_says(server, client):
    run = await run_workload(
        client, "m", [ClientGroup(unrelated_requests(random.Random(0), 9, 8, 2), 3)], lambda: None
    )
    assert (run.requests, run.output_tokens, server.most_running) == (9, 18, 3)


async def test_a_chat_carries_its_history_with_the_outputs(server, client):
    await run_workload(client, "m", WORKLOADS["chat"](random.Random(0)), lambda: None)
    first = server.prompts[0]
    turns = [prompt for prompt in server.prompts if prompt.startswith(first)]
    assert [len(prompt.split()) for prompt in turns] == [320, 416, 512, 608]
    assert turns[1].startswith(first + " é" * 32)


async def test_another_server_gets_new_prompts_and_no_flush_salt_or_floor(server, client):
    for _ in range(2):
        report = await benchmark(
            client,
            "m",
            {"single": WORKLOADS["single"]},
            repeat=2,
            progress=Progress(disable=True),
            measure=lambda _: pytest.fail("the server may be on another machine"),
        )
    assert len(set(server.prompts)) == 2 * (1 + 2 * 4)
    assert [run.hit_rate for run in report.workloads["single"]] == [None, None]
    assert (report.cache_flushed, report.floor) == (False, None)
    assert server.flushes == []
    assert "cache_salt" not in server.fields


async def test_flush_cache_flushes_before_each_run(server, capsys):
    assert await command.run(server.url, None, None, ["single"], 2, True, flush_cache=True)
    assert server.flushes == ["application/json"] * 2
    assert json.loads(capsys.readouterr().out)["cache_flushed"]


@pytest.mark.parametrize(
    ("fault", "succeeds", "note"),
    [
        (None, True, "[other] at http://127.0.0.1"),
        ("other tokenizer", True, "4 prompts were not one token a word"),
        ("overloaded", False, "4 failed: HTTP 429: busy"),
    ],
)
async def test_the_report_says_what_went_wrong(server, capsys, fault, succeeds, note):
    server.fault, server.spared = fault, 1
    assert await command.run(server.url, None, None, ["single"], 1, as_json=False) is succeeds
    assert note in capsys.readouterr().out


async def test_a_server_that_cannot_respond_stops_the_benchmark_at_once(server):
    server.fault = "overloaded"
    with pytest.raises(StartupError, match="HTTP 429"):
        await command.run(server.url, None, None, [], 1, as_json=True)
    assert len(server.prompts) == 1


def test_metrics_come_from_the_requests_that_succeeded():
    answers = [
        RequestResult("", [0.5, 0.75, 1.75], prompt_tokens=10, output_tokens=3, cached_tokens=0),
        RequestResult("", [1.0, 1.5], prompt_tokens=30, output_tokens=2, cached_tokens=10),
        RequestResult(error="lost"),
    ]
    run = summarize(answers, seconds=2.0, miscounted=0)
    assert (run.output_tokens_per_second, run.hit_rate, run.errors) == (2.5, 0.25, ["lost"])
    assert run.ttft_ms == LatencyPercentiles(p50=500, p99=1000, max=1000)
    assert run.inter_token_ms == LatencyPercentiles(p50=500, p99=1000, max=1000)


def test_percentiles_are_by_nearest_rank():
    assert LatencyPercentiles.from_seconds(range(200, 0, -1)) == LatencyPercentiles(
        p50=100_000, p99=198_000, max=200_000
    )


@pytest.mark.parametrize(("dtype", "seconds"), [("bfloat16", 1 + 2), ("float32", 1 + 1)])
def test_the_floor_is_a_read_per_output_token_plus_the_prompt_s_arithmetic(dtype, seconds):
    machine = Roofline(12e9, 20e9, 50e9).combined_with(Roofline(8e9, 9e9, 100e9))
    limit = compute_floor(machine, 10**9, dtype, prompt_tokens=200, output_tokens=10)
    assert limit.output_tokens_per_second == pytest.approx(10 / seconds)
    assert limit.at_peak_bandwidth == pytest.approx(10 / (seconds - 0.5))


def test_the_tokens_of_a_chunk_share_its_gap_if_the_server_counts_them():
    times = [1, 1.75, 2.75]
    assert RequestResult(token_times=times, token_counts=[2, 3, 1]).gaps() == [0.25] * 3 + [1]
    assert RequestResult(token_times=times).gaps() == [0.75, 1]


async def test_a_report_shows_the_accepted_length_and_warns_that_it_flatters(tmp_path):
    async with serving(tmp_path) as router, connect(router.url, None) as client:
        await router.join(speculative_algorithm="NGRAM")
        router.worker.batch = 4
        result = await client.with_new_salt().complete("org/tiny", "Hi", 9)
    assert sum(result.token_counts) == 9 > len(result.token_times)
    run = summarize([result], 1, 0)
    assert (run.speculation.accept_length, run.speculation.accept_rate) == (4, 0.75)
    shown = report.BenchReport("", "", "", True, {"single": [run]})
    assert list(report.notes(shown)) == [
        "single: the accepted length was 4.00 tokens a step, and 75% of the drafts were accepted."
    ]
    [warning] = report.warnings(shown)
    assert "overstate" in warning
