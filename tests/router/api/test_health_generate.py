"""`/health_generate` passes while the workers produce tokens, and costs them little."""

import asyncio

from baton_router.api.operations import generation_probe
from tests.router.scripted import CHAT, expect_error, serving, until

PATH = "/health_generate"


async def status(router):
    async with router.http.get(PATH) as response:
        return response.status


async def test_many_probes_without_a_key_share_one_uncounted_generation(tmp_path, monkeypatch):
    monkeypatch.setattr(generation_probe, "REUSE_SECONDS", 60)
    async with serving(tmp_path, api_key="k") as router:
        assert (await expect_error(router.http.get(PATH), 503))["code"] == "no_workers"
        await router.join()
        assert await asyncio.gather(*(status(router) for _ in range(20))) == [200] * 20
        assert (await status(router), len(router.worker.submits)) == (200, 1)
        async with router.http.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        names = "baton_requests_total", "baton_generation_tokens_total", "baton_prompt_tokens_total"
        assert {line.split()[-1] for line in lines if line.startswith(names)} == {"0.0"}


async def test_a_worker_that_generates_nothing_fails_it_until_it_recovers(router, monkeypatch):
    monkeypatch.setattr(generation_probe, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(generation_probe, "REUSE_SECONDS", 0)
    router.worker.script = None
    assert (await expect_error(router.http.get(PATH), 503))["code"] == "worker_unresponsive"
    await until(lambda: router.worker.aborts)
    monkeypatch.setattr(generation_probe, "TIMEOUT_SECONDS", 10)
    router.say("Hello")
    assert await status(router) == 200


async def test_it_passes_in_a_full_queue_when_a_client_gets_a_token(tmp_path):
    async with serving(tmp_path) as router:
        await router.join(max_queued_requests=1)
        router.worker.script = None
        async with router.send(CHAT, stream=True):
            await until(lambda: router.worker.submits)
            probe = asyncio.create_task(status(router))
            await until(lambda: len(router.worker.submits) == 2)
            router.worker.finish(*router.encode("!"), index=0)
            assert await probe == 200
        await until(lambda: not router.worker_pool.num_active)
