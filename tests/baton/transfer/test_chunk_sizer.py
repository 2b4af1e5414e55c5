import asyncio

import pytest

from baton.transfer.chunk_sizer import MAX_CHUNKS, HandoffChunkSizer
from baton_common.step_cost import StepCost
from baton_sim.scenario import run_request
from tests.support.simulation import make_request, new_cluster, random_tokens, settings, simulated

PER_STEP, PER_TOKEN = 5e-3, 25e-6
COST = StepCost(PER_STEP, 0, PER_TOKEN, 0, 0)


def cut(num_tokens, transfer_per_token, ceiling=8192):
    sizer, chunks = HandoffChunkSizer(transfer_per_token), []
    while sum(chunks) < num_tokens:
        chunks.append(min(ceiling, sizer.max_tokens(COST, sum(chunks), num_tokens)))
        assert chunks[-1] > 0
    assert sum(chunks) == num_tokens
    return chunks


def handoff_seconds(chunks, transfer_per_token):
    computed = transferred = 0
    for length in chunks:
        computed += PER_STEP + length * PER_TOKEN
        transferred = max(transferred, computed) + length * transfer_per_token
    return transferred


def test_a_fast_link_gets_a_short_last_chunk_and_a_slow_link_a_short_first_one():
    first, last = cut(8000, PER_TOKEN / 10)
    assert first * PER_TOKEN / 10 == pytest.approx(PER_STEP + last * PER_TOKEN, rel=0.01)
    slow = cut(8000, 2 * PER_TOKEN)
    assert slow == sorted(slow)
    assert slow[0] < 1000


@pytest.mark.parametrize(("num_tokens", "ratio"), [(2, 1000), (300, 1), (3000, 0.1), (8000, 0.01)])
def test_a_prompt_is_not_cut_if_that_hides_less_than_two_steps_cost(num_tokens, ratio):
    assert cut(num_tokens, ratio * PER_TOKEN) == [num_tokens]


def test_chunks_that_the_ceiling_already_makes_short_are_left_alone():
    assert cut(4096, PER_TOKEN / 10, ceiling=512) == [512] * 8


@pytest.mark.parametrize("ratio", [0.03, 0.1, 0.5, 1, 2, 10, 1000])
@pytest.mark.parametrize("num_tokens", [1, 700, 4000, 8192, 8300, 30_000])
def test_each_extra_step_ends_the_handoff_sooner(num_tokens, ratio):
    transfer = ratio * PER_TOKEN
    chunks, uncut = cut(num_tokens, transfer), cut(num_tokens, 0)
    gain = handoff_seconds(uncut, transfer) - handoff_seconds(chunks, transfer)
    assert len(chunks) < len(uncut) + MAX_CHUNKS
    assert gain >= (len(chunks) - len(uncut)) * PER_STEP - 1e-9


@pytest.mark.parametrize(("role", "is_cut"), [("prefill", True), ("unified", False)])
@simulated
async def test_only_a_handed_off_prompt_with_none_behind_it_is_cut(role, is_cut):
    async with new_cluster(config={"disaggregate": "always"}) as cluster:
        sizes = {"chunked_prefill_size": 4096, "max_total_tokens": 4096, "itl_target": 1}
        worker = await cluster.add_worker(settings(role, **sizes))
        if role == "prefill":
            await cluster.add_worker(settings("decode", **sizes))
        await run_request(cluster, make_request(random_tokens(900, 0)))  # measures the steps
        worker.transfer_agent.chunk_sizer = lambda: HandoffChunkSizer(1e-4)
        run, chunks = worker.engine.executor.run, []
        worker.engine.executor.run = lambda plan: (
            chunks.extend(span.end - span.start for span in plan.spans) or run(plan)
        )
        cluster.link_gates[worker.info.id].clear()  # so that both prompts arrive at once
        requests = [make_request(random_tokens(n, seed)) for seed, n in [(1, 900), (2, 1000)]]
        running = asyncio.gather(*(run_request(cluster, each) for each in requests))
        await asyncio.sleep(0.01)
        cluster.link_gates[worker.info.id].set()
        await running
        assert chunks[0] == 900
        assert (1000 not in chunks) == is_cut
