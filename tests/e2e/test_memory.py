"""Memory is released neither too early nor too late, on real processes and real sockets."""

import asyncio
import urllib.error
from random import Random

import pytest

from tests.support.answers import ask, ask_together, check, generate, metric, words
from tests.support.cluster import Cluster, wait_for
from tests.support.relay import RelayedCluster

POOL = 1024


@pytest.fixture(scope="module")
def started(tiny_model):
    flags = "--max-total-tokens", POOL, "--handoff-lease", 0.3, "--transfer-timeout", 30
    prefill = "--chunked-prefill-size", 128, "--page-size", 64  # decode's pages have 16 tokens
    with RelayedCluster(tiny_model, *flags, prefill=prefill) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    started.post("/flush_cache", {})
    yield started
    started.data.flowing.set()
    started.control.flowing.set()
    started.wait_clean()
    for worker in started.workers():
        wait_for(lambda w=worker: metric(w, "baton_staging_slots_in_use") == 0, 5, started.log)
    assert "Traceback" not in started.log()


async def until(condition):
    await asyncio.to_thread(wait_for, condition, 20)


async def test_the_late_bytes_of_a_cancelled_request_harm_nobody(cluster, tiny_oracle):
    (decode,) = cluster.workers("decode")
    cluster.data.stall()
    first = asyncio.ensure_future(generate(cluster, words(900, 1), 100))
    await until(cluster.data.holding.is_set)
    first.cancel()
    await asyncio.to_thread(cluster.wait_clean)
    num_held = metric(decode, "baton_staging_slots_quarantined")  # one for each chunk in flight
    assert 1 <= num_held == metric(decode, "baton_staging_slots_in_use")

    prompt = words(900, 2)  # the pool has room for only one of the two
    second = asyncio.ensure_future(generate(cluster, prompt, 100))
    await until(lambda: metric(decode, "baton_staging_slots_in_use") > num_held)
    cluster.data.flowing.set()
    assert check(tiny_oracle, prompt, await second)["kv_transfer"]["tokens"] == 900


async def test_after_many_cancels_and_cuts_the_whole_pool_is_there(cluster, tiny_oracle):
    random, finished = Random(0), []

    async def client(index):
        await asyncio.sleep(index * 0.02)
        prompt = words(random.randint(1, 100), index % 3) + words(random.randint(1, 200), index)
        if index % 5 == 0:
            relay = random.choice([cluster.data, cluster.control])
            asyncio.get_running_loop().call_later(random.uniform(0, 0.02), relay.cut)
        answer = asyncio.ensure_future(generate(cluster, prompt, 500 if index % 11 else 10))
        if index % 11:
            await asyncio.sleep(random.expovariate(1 / 0.04))
            answer.cancel()
        else:
            finished.append((prompt, await answer))

    await asyncio.gather(*map(client, range(110)))
    await asyncio.to_thread(cluster.wait_clean)
    assert len(finished) == 10
    for prompt, reply in finished:
        check(tiny_oracle, prompt, reply)
    ask(cluster, tiny_oracle, words(POOL - 2, 0), 2)


async def test_kv_that_was_reused_after_its_hold_expired_is_recomputed(cluster, tiny_oracle):
    prompt = words(300, 1)
    cluster.control.stall()
    answer = asyncio.ensure_future(generate(cluster, prompt, 8))
    await until(cluster.control.holding.is_set)
    await generate(cluster, words(POOL - 1, 2), 1)  # outlasts the hold, then takes every page
    cluster.control.flowing.set()
    assert check(tiny_oracle, prompt, await answer)["kv_transfer"]["tokens"] == 0
    assert "recomputing 300 tokens" in cluster.log()


async def test_of_eight_that_overfill_the_pool_the_uncancelled_half_match(cluster, tiny_oracle):
    (decode,) = cluster.workers("decode")
    prompts = [words(64, seed) for seed in range(8)]
    cluster.data.stall()  # so that all eight are there together
    answers = [asyncio.ensure_future(generate(cluster, prompt, 256)) for prompt in prompts]
    await until(
        lambda: sum(metric(decode, f"baton_{s}_requests") for s in ("running", "queued")) == 8
    )
    assert 1 < metric(decode, "baton_running_requests") < 8  # admission leaves room to grow
    cluster.data.flowing.set()
    for answer in answers[::2]:
        await asyncio.sleep(0.01)
        answer.cancel()
    for prompt, answer in zip(prompts[1::2], answers[1::2], strict=True):
        assert check(tiny_oracle, prompt, await answer)["completion_tokens"] == 256


def test_a_damaged_chunk_is_recomputed_and_counted(cluster, tiny_oracle):
    (decode,) = cluster.workers("decode")
    before = metric(decode, "baton_kv_checksum_failures_total")
    cluster.data.flips = 1
    assert ask(cluster, tiny_oracle, words(100, 0))["kv_transfer"]["recomputed_tokens"] == 100
    assert metric(decode, "baton_kv_checksum_failures_total") == before + 1


def test_a_prompt_larger_than_the_pool_is_refused(cluster):
    with pytest.raises(urllib.error.HTTPError) as error:
        cluster.generate(words(POOL + 1, 0), max_new_tokens=1)
    assert "context_length_exceeded" in error.value.__notes__[0]


@pytest.mark.parametrize("length", [1, 15, 16, 17, 63, 64, 65, 127, 128, 129])
def test_lengths_around_either_sides_page_and_a_chunk_match(cluster, tiny_oracle, length):
    assert ask(cluster, tiny_oracle, words(length, 0), 3)["kv_transfer"]["tokens"] == length


def test_closed_idle_connections_are_opened_again(cluster, tiny_oracle):
    def handoff(seed):
        return ask(cluster, tiny_oracle, words(40, seed))["kv_transfer"]

    assert handoff(0)["tokens"] == 40
    cluster.data.cut()
    assert handoff(1)["tokens"] == 40
    joins = cluster.log().count(" joined from ")
    cluster.control.cut()
    cluster.router_link.cut()
    handoff(2)  # with or without prefill
    wait_for(lambda: cluster.log().count(" joined from ") > joins, 10, cluster.log)
    assert handoff(3)["tokens"] == 40


def test_three_hundred_requests_pass_through_a_small_pool(cluster, tiny_oracle):
    prompts = [words(1 + i % 50, i % 7) + words(i % 90, i) for i in range(300)]
    assert len(ask_together(cluster, tiny_oracle, prompts, 6, at_once=100)) == 300


@pytest.mark.parametrize("transport", ["ucx", pytest.param("tcp", marks=pytest.mark.full)])
def test_a_ring_far_smaller_than_a_prompt_wraps_and_runs_empty(tiny_model, tiny_oracle, transport):
    with Cluster(tiny_model, "--transport", transport, "--staging-size-mb", 1 / 32) as cluster:
        for _ in range(2):  # the ring holds 64 tokens, and is empty between the rounds
            cluster.post("/flush_cache", {})
            metas = ask_together(cluster, tiny_oracle, [words(300, i) for i in range(12)], 4)
            transfers = {(m["kv_transfer"]["transport"], m["kv_transfer"]["tokens"]) for m in metas}
            assert transfers == {(transport, 300)}
            cluster.wait_clean()
