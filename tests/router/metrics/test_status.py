"""Tests what `/status.json` says when workers fail or differ from their router."""

import asyncio
import re
import time

import pytest

from baton_proto.v1.worker_pb2 import WorkerReport
from baton_router.routing.worker_pool import MAX_RECENT_LOSSES
from tests.router.scripted import COMPLETIONS, serving, until
from tests.support.cluster import BATON, environment
from tests.support.prometheus import value


async def kill(router, worker):
    count = len(router.worker_pool.handles)
    worker.die()
    await until(lambda: len(router.worker_pool.handles) < count)


async def test_a_loss_and_its_failover_show_while_the_request_is_still_open(tmp_path):
    async with serving(tmp_path) as router:
        await router.join()
        router.say("Hi")
        victim, reply = router.worker, await router.send(COMPLETIONS, stream=True)
        await router.join()
        router.say("!")
        before = time.time()
        await kill(router, victim)

        status = await router.status()
        assert (status["active_requests"], status["totals"]["migrations"]) == (1, 1)
        assert (
            value(await (await router.http.get("/metrics")).text(), "baton_migrations_total") == 1
        )
        [loss] = status["recent_losses"]
        assert before <= loss.pop("time") <= status["time"]
        assert loss == {
            "id": "unified-1",
            "role": "unified",
            "address": "nowhere",
            "reason": "killed",
            "num_requests": 1,
            "has_rejoined": False,
        }
        assert status["state"] == "serving"

        await until(lambda: router.worker.submits)
        router.worker.finish(router.encode("!")[0])
        await reply.read()
        assert (await router.status())["totals"]["migrations"] == 1


async def test_only_the_latest_losses_are_listed_and_a_drained_worker_is_not(tmp_path):
    async with serving(tmp_path) as router:
        for n in range(MAX_RECENT_LOSSES + 2):
            await router.join()
            if n > MAX_RECENT_LOSSES:
                router.worker._reports.put_nowait(WorkerReport(draining=True))
            await kill(router, router.worker)
        ids = [loss["id"] for loss in (await router.status())["recent_losses"]]
    assert ids == [f"unified-{n}" for n in range(MAX_RECENT_LOSSES + 1, 1, -1)]


@pytest.mark.parametrize(
    ("lost", "ready", "missing"),
    [
        ([], ["prefill", "decode"], []),
        ([], ["unified"], []),
        ([], ["decode"], ["prefill"]),
        ([], ["unified", "prefill"], ["decode"]),
        (["prefill"], ["prefill", "decode"], []),
        (["decode"], ["prefill"], ["decode"]),
        (["prefill", "decode"], ["unified"], ["decode", "prefill"]),
        (["unified"], ["prefill", "decode"], ["unified"]),
    ],
)
async def test_a_missing_role_is_degraded_but_healthy(tmp_path, lost, ready, missing):
    async with serving(tmp_path) as router:
        for role in lost:
            await router.join(role=role)
            await kill(router, router.worker)
        for role in ready:
            await router.join(role=role)
        status = await router.status()
        assert status["state"] == ("degraded" if missing else "serving")
        sentences = [warning.partition(".")[0] for warning in status["warnings"]]
        assert sentences == [f"No {role} worker is ready" for role in missing]
        assert (await router.http.get("/health")).status == 200


async def test_roles_that_cannot_exchange_kv_are_degraded(tmp_path):
    async with serving(tmp_path) as router:
        await router.join(role="prefill", fingerprint="bfloat16")
        await router.join(role="decode", fingerprint="float32")
        status = await router.status()
    assert status["state"] == "degraded"
    assert "no prefill worker with the same --dtype" in status["warnings"][1]


@pytest.mark.parametrize(("script", "waiting_for"), [("Hi", "itl"), (None, "ttft")])
async def test_a_stall_shows_before_its_token_comes(tmp_path, script, waiting_for):
    async with serving(tmp_path) as router:
        await router.join()
        router.worker.script = script and router.encode(script)
        response = asyncio.create_task(router.post(COMPLETIONS))
        async with asyncio.timeout(10):
            while ((await router.status())[waiting_for]["last_minute"] or {}).get(
                "longest", 0
            ) < 0.2:
                await asyncio.sleep(0.05)
        assert not response.done()
        router.worker.finish(router.encode("!")[0])
        await response


async def test_other_targets_are_logged_once_and_shown_while_a_worker_has_them(tmp_path, caplog):
    async with serving(tmp_path, ttft_target=2, itl_target=0.1) as router:
        await router.join(ttft_target=2, itl_target=0.1)
        assert (await router.status())["warnings"] == []
        odd = []
        for _ in range(2):
            await router.join(ttft_target=2, itl_target=0.05)
            odd.append(router.worker)
        status = await router.status()
        [warning] = status["warnings"]
        assert warning.startswith("unified-2 and 1 more have --itl-target 0.05 instead of 0.1.")
        assert status["state"] == "serving"
        assert status["workers"][1]["targets"] == {"ttft": 2, "itl": 0.05}
        text = await (await router.http.get("/metrics")).text()
        assert value(text, "baton_workers_with_other_targets") == 2
        for worker in odd:
            await kill(router, worker)
        assert (await router.status())["warnings"] == []
    assert caplog.text.count("--itl-target 0.05 instead of 0.1") == 1


@pytest.mark.parametrize("path", ["/", "/status/"])
async def test_the_root_and_a_trailing_slash_lead_to_the_page_without_a_key(tmp_path, path):
    async with serving(tmp_path, api_key="k") as router:
        reply = await router.http.get(path)
        assert (reply.status, reply.url.path, reply.content_type) == (200, "/status", "text/html")


@pytest.mark.full
async def test_baton_status_keeps_watching_and_says_when_the_router_last_answered(tmp_path):
    async with serving(tmp_path) as router:
        command = *BATON, "status", "--watch", "--url", router.url
        variables, pipe = environment(), asyncio.subprocess.PIPE
        watch = await asyncio.create_subprocess_exec(*command, env=variables, stdout=pipe)
        await watch.stdout.readuntil(b"0 of 0 requests met both")
    try:
        await watch.stdout.readuntil(b"No answer since ")
        assert re.match(rb"\w+ \d\d \d\d:\d\d:\d\d: no response", await watch.stdout.readline())
    finally:
        watch.kill()
        await watch.wait()
