"""`baton planner` with a real router and real workers."""

import itertools
import subprocess
from contextlib import suppress

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.planner.router_client import RouterClient
from tests.support.answers import words
from tests.support.cluster import BATON, environment, free_port


async def wanted(port):
    with suppress(aiohttp.ClientConnectionError):
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as reply:
            samples = (
                s for f in text_string_to_metric_families(await reply.text()) for s in f.samples
            )
            return {s.labels["role"]: s.value for s in samples if s.labels.get("state") == "wanted"}
    return {}


@pytest.mark.timeout(120)
async def test_it_advises_more_prefill_workers_for_a_stream_of_prompts(tiny):
    port = free_port()
    command = [
        *(*BATON, "planner", "--router-url", f"http://127.0.0.1:{free_port()},{tiny.url}"),
        *("--ttft-target", "0.001", "--itl-target", "60", "--max-gpus", "3", "--advise-only"),
        *("--interval", "0.5", "--port", str(port)),
    ]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as planner:
        try:
            for seed in itertools.count(9000):
                tiny.generate(words(2000, seed), max_new_tokens=2)
                assert planner.poll() is None, planner.stderr.read()
                if await wanted(port) == {"prefill": 2, "decode": 1}:
                    break
        finally:
            planner.terminate()
        assert "advises 2 prefill + 1 decode workers" in planner.stderr.read()
    assert planner.returncode == 0


async def test_a_router_reports_each_workers_counters_and_the_late_latencies(tiny):
    routers = RouterClient([tiny.url], None, {"prefill": 0.001, "decode": 500})
    _, latencies = await routers.read()
    assert latencies["prefill"].total == 0  # earlier requests are not part of this interval
    tiny.generate(words(2000, 8999), max_new_tokens=5)
    workers, latencies = await routers.read()
    assert [(each.total, each.num_late) for each in latencies.values()] == [(1, 1), (4, 0)]
    assert {(each.role, each.max_batch_size) for each in workers} == {
        ("prefill", 256),
        ("decode", 256),
    }
    assert all(each.work.seconds > each.work.busy for each in workers)
    prefill, decode = (next(w for w in workers if w.role == role) for role in ("prefill", "decode"))
    assert prefill.work.chunk_tokens >= 2000
    assert decode.work.decode_context_tokens >= 4 * 2000
    assert all(w.step_cost.per_step > 0 < w.max_prefill_tokens for w in (prefill, decode))
