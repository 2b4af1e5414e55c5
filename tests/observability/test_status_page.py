"""The status page in headless Chromium."""

import asyncio
import re
import shutil
import signal
from contextlib import ExitStack, asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from baton_proto.v1.worker_pb2 import WorkerLoad, WorkerReport
from tests.router.scripted import COMPLETIONS, serving
from tests.support.answers import Stream, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Service, run_baton

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
]

# With these it contacts nothing but the page.
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=alert(1)>"
TIME = r"\d\d:\d\d:\d\d"

expect.set_options(timeout=30_000)


@asynccontextmanager
async def opened(url, **options):
    """Fails if the page's script fails, breaks its own policy, or asks for anything else."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=FLAGS
        )
        page, asked, faults = await browser.new_page(**options), set(), []
        page.on("request", lambda request: asked.add(request.url))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: faults.append(message.text))
        await page.goto(f"{url}/status")
        yield page
        await browser.close()
    assert asked == {f"{url}/status", f"{url}/status.json"}
    assert not [each for each in faults if not re.search("Failed to (load resource|fetch)", each)]


@pytest.fixture
def separate_processes(tmp_path):
    """A router, a prefill worker and a decode worker that nothing restarts."""
    model, env = tiny_checkpoint(tmp_path / "tiny"), {"BATON_CLUSTER_TOKEN": "shared"}
    flags = "--max-total-tokens", 4096, "--role"
    with ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(Service("worker", model, *flags, *own, env=env))
            for own in (["prefill", "--ttft-target", 5], ["decode"])
        )
        stack.callback(decode.process.send_signal, signal.SIGCONT)
        discovery = f"static://{prefill.grpc_address},{decode.grpc_address}"
        router = stack.enter_context(Service("router", model, "--discovery", discovery, env=env))
        router.wait_ready(2)
        yield router, prefill, decode


def tile(page, name):
    return page.locator("#tiles .card", has_text=name).locator("b")


async def test_it_asks_for_the_key_and_then_follows_a_real_cluster(watched):
    async with opened(watched.url) as page:
        key = page.get_by_label("API key")
        await expect(key).to_be_visible()
        for wrong in ("한", "wrong"):
            await key.fill(wrong)
            await key.press("Enter")
            await expect(page.get_by_role("alert")).to_have_text("That is not the key.")
        assert "tiny" not in await page.content()
        await key.fill("k-secret")
        await key.press("Enter")
        await expect(page.get_by_role("status")).to_have_text("Serving")
        await page.reload()

        ids = [watched.workers(role)[0]["id"] for role in ("prefill", "decode")]
        await expect(page.locator("#workers tbody tr")).to_contain_text(ids)
        await expect(page.locator("th")).to_contain_text(["KV pool", "Host tier", "HiSparse"])
        await asyncio.to_thread(watched.generate, words(700, 7), max_new_tokens=8)
        now = await asyncio.to_thread(watched.get, "/status.json")
        generated = str(now["totals"]["generation_tokens"])
        await expect(tile(page, "Tokens generated")).to_have_text(generated)
        for name in ("ttft", "transfer", "itl"):
            newest = now[name]["points"][-1]
            title = page.locator(f"#{name} rect title").last
            await expect(title).to_have_text(re.compile(f"of {newest['count']}$"))
            number, unit = (await title.text_content()).split(",")[0].split()[1:]
            shown = float(number) / {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
            assert shown == pytest.approx(newest["p50"], rel=0.005)
            await expect(page.locator(f"#{name} path.p50").last).to_be_attached()
        await expect(tile(page, "KV moved")).to_have_text(re.compile(r"[1-9].* [kM]B"))


async def test_it_shows_what_happens_and_keeps_names_as_text(tmp_path):
    async with (
        serving(tmp_path, ttft_target=1e-6) as router,
        opened(router.url, viewport={"width": 380, "height": 800}) as page,
    ):
        state = page.get_by_role("status")
        await expect(state).to_have_text("Waiting for workers")
        await expect(page.locator("#ttft svg")).to_have_text("No request in the last 5 minutes")
        await expect(page.locator("#no-workers")).to_be_visible()

        await router.join()
        router.worker_pool.handles[0].worker_id = MARKUP
        load = WorkerLoad(
            admitted=3, queued=12, in_use_tokens=128, evictable_tokens=256, free_tokens=128
        )
        router.worker._reports.put_nowait(WorkerReport(load=load))
        await router.post(COMPLETIONS, max_tokens=5)
        await expect(state).to_have_text("Serving")
        cells = [MARKUP, "unified", "ready", "3", "12", "75% of 512 tokens"]
        await expect(page.locator("#workers td")).to_contain_text(cells)
        await expect(page.locator("img")).to_have_count(0)
        bar, used = [await page.locator(each).bounding_box() for each in (".bar", ".bar .in-use")]
        assert used["width"] == pytest.approx(bar["width"] / 4, abs=1)
        await expect(page.locator("#ttft .legend .bad")).to_have_text("0%")
        await expect(tile(page, "Met both targets")).to_have_text("0%")
        await expect(page.locator("#ttft line.target")).to_be_attached()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 380
        for cell in await page.locator("#workers td").all():
            box = await cell.bounding_box()
            assert 0 <= box["x"] < box["x"] + box["width"] <= 380
            assert await cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")

        await page.context.set_offline(True)
        await expect(state).to_contain_text("No answer since")
        await page.context.set_offline(False)
        router.worker.die()
        await expect(page.locator("#tiles")).to_contain_text("1 worker lost")
        await expect(page.locator("#workers tbody tr")).to_have_count(0)
        await expect(page.locator("#losses td")).to_contain_text([MARKUP, "unified", "killed"])
        await router.health.drain()
        await expect(state).to_have_text("Draining")


async def test_it_shows_a_frozen_worker_a_killed_one_and_a_stopped_router(separate_processes):
    router, prefill, decode = separate_processes
    prefill_id, decode_id = (router.workers(role)[0]["id"] for role in ("prefill", "decode"))
    async with opened(router.url) as page:
        state, warnings = page.get_by_role("status"), page.locator("#warnings")
        losses = page.locator("#losses tbody tr")
        await expect(state).to_have_text("Serving")
        await expect(warnings).to_contain_text(f"{prefill_id} has --ttft-target 5 instead of 2.")

        stream = Stream(router, words(50, 0), 1900).reach(3)
        decode.process.send_signal(signal.SIGSTOP)
        await expect(losses).to_contain_text([re.compile(f"{decode_id}.*{TIME}.*silent for 3 s")])
        await expect(tile(page, "Failovers")).to_have_text("1")
        await expect(state).to_have_text("Degraded")
        await expect(warnings).to_contain_text("No decode worker is ready.")
        await asyncio.to_thread(stream.end)
        await expect(page.locator("#itl .longest b")).to_have_text(re.compile(r"[\d.]+ s$"))
        assert router.get("/status.json")["itl"]["last_minute"]["longest"] > 2.5
        # Each poll redraws the plot, so one script measures both lines.
        stall, target = await page.locator("#itl svg").evaluate(
            """svg => ["path.longest", "line.target"].map(kind =>
                Math.min(...[...svg.querySelectorAll(kind)].map(line => line.getBBox().y)))"""
        )
        assert stall < target
        await expect(page.locator("#itl line.loss")).to_have_count(1)

        decode.process.send_signal(signal.SIGCONT)
        await expect(state).to_have_text("Serving")
        await expect(losses).to_contain_text(["has rejoined"])
        prefill.process.kill()
        await expect(losses).to_contain_text([prefill_id, decode_id])
        await expect(state).to_have_text("Degraded")
        printed = (await asyncio.to_thread(run_baton, "status", "--url", router.url)).stdout
        assert "Warning: No prefill worker is ready." in printed
        assert re.search(f"{decode_id} was lost at .* {TIME}, and has rejoined", printed)

        router.process.kill()
        await expect(state).to_have_text(re.compile(f"No answer since .*{TIME}"))
        last_contact = (await state.text_content()).removeprefix("No answer since ")
        await expect(page.locator("#itl .period")).to_contain_text(f"Minute to {last_contact}")
        assert not re.search(
            r"\b(now|ago|Last minute)\b", await page.locator("main").text_content()
        )


async def test_its_policy_stops_any_other_script(tmp_path):
    async with serving(tmp_path) as router, async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=FLAGS
        )
        page = await browser.new_page()
        await page.goto(f"{router.url}/status")
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("text => document.body.innerHTML = text", MARKUP)
        with pytest.raises(Exception, match=r"Content Security Policy|TrustedScript"):
            await page.add_script_tag(content="document.title = 'ran'")
        assert await page.title() != "ran"
        await browser.close()
