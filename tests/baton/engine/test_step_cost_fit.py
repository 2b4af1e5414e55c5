"""The fit of a worker's cost model to steps of known costs."""

from random import Random

import pytest

from baton.engine.step_cost_fit import StepCostFit
from baton.engine.step_work import StepWork
from baton_common.step_cost import StepCost, StepSize

# The proportions of each are far from the prior's, and from each other's.
MACHINES = {
    "small model on a CPU": StepCost(0.008, 0.0008, 0.0006, 2e-6, 4e-7),
    "large model on a CPU": StepCost(0.15, 0.001, 0.012, 1e-5, 1e-6),
    "GPU": StepCost(0.006, 5e-6, 2.5e-5, 4e-8, 8e-10),
}


def size_of(batch_size, context, start=0, length=0):
    """A step of `batch_size` decoding requests and, if it has a length, one chunk."""
    end, decode_context = start + length, batch_size * context
    pairs = decode_context + (end**2 - start**2) / 2
    return StepSize(1, batch_size + bool(length), batch_size + length, decode_context + end, pairs)


def run_steps(fit, cost, count, noise=0.0, stall_share=0.0, seed=0):
    """Adds varied steps, and returns the share of those with prompts that took too long."""
    random, num_prompt_steps, num_over = Random(seed), 0, 0
    for _ in range(count):
        chunk = (
            (random.randint(0, 6000), 2 ** random.randint(3, 9)) if random.random() < 0.5 else ()
        )
        size = size_of(random.randint(1, 32), random.randint(50, 2000), *chunk)
        seconds = cost.seconds(size) * random.uniform(1 - noise, 1 + noise)
        seconds *= 10 if random.random() < stall_share else 1
        if chunk and fit.cautious_cost:
            num_prompt_steps += 1
            num_over += seconds > fit.cautious_cost.seconds(size)
        fit.add(size, seconds)
    return num_over / num_prompt_steps


def largest_error(fit, cost):
    sizes = size_of(1, 100), size_of(30, 1500), size_of(8, 500, 0, 100), size_of(0, 0, 5000, 500)
    return max(abs(fit.cost.seconds(size) / cost.seconds(size) - 1) for size in sizes)


@pytest.mark.parametrize("cost", MACHINES.values(), ids=MACHINES)
def test_the_fit_finds_a_machines_costs_despite_noise_and_stalls(cost):
    fit = StepCostFit(lambda: 0)
    run_steps(fit, cost, 600, noise=0.1, stall_share=0.03)
    assert largest_error(fit, cost) < 0.12


@pytest.mark.parametrize("reads_for_each_draft", [False, True])
def test_a_decode_worker_learns_whether_each_draft_reads_the_context(reads_for_each_draft):
    """Steps without drafts cannot tell the cost of reading KV from that of attending to it."""
    gpu, fit, random = MACHINES["GPU"], StepCostFit(lambda: 0), Random(0)
    per_read = gpu.per_context_token * reads_for_each_draft

    def with_drafts(batch_size, context, drafts):
        tokens = batch_size * context
        size = StepWork(batch_size, tokens, 0, 0, 0, 0, drafts, drafts * context).size
        return size, gpu.seconds(size) + drafts * context * per_read

    for step in range(1000):
        drafts = random.randint(0, 8) if step > 500 else 0
        size, seconds = with_drafts(random.randint(1, 4), random.randint(1000, 60_000), drafts)
        fit.add(size, seconds * random.uniform(0.97, 1.03))
    for drafts in 0, 4:
        size, seconds = with_drafts(1, 50_000, drafts)
        assert fit.cost.seconds(size) == pytest.approx(seconds, rel=0.05)


def test_few_steps_exceed_the_cautious_cost():
    fit = StepCostFit(lambda: 0)
    assert 0.03 < run_steps(fit, MACHINES["small model on a CPU"], 1000, noise=0.2) < 0.2


@pytest.mark.parametrize("factor", [0.5, 2])
def test_the_fit_follows_a_machine_whose_speed_changes(factor):
    fit, cost = StepCostFit(lambda: 0), MACHINES["small model on a CPU"]
    run_steps(fit, cost, 300)
    run_steps(fit, cost * factor, 400, seed=1)
    assert largest_error(fit, cost * factor) < 0.1


def test_many_decode_steps_do_not_displace_the_cost_of_a_chunk():
    fit, cost = StepCostFit(lambda: 0), MACHINES["GPU"]
    run_steps(fit, cost, 300)
    for _ in range(3000):
        fit.add(size_of(1, 100), cost.seconds(size_of(1, 100)))
    assert largest_error(fit, cost) < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_noisy_decode_steps_alone_do_not_make_prompts_look_free(seed):
    fit, cost, random = StepCostFit(lambda: 0), MACHINES["small model on a CPU"], Random(seed)
    for index in range(500):
        size = size_of(random.choice([1, 1, 1, 2]), 100 + index % 200)
        fit.add(size, cost.seconds(size) * random.lognormvariate(0, 0.5))
    chunk = size_of(0, 0, 0, 256)
    assert fit.cost.seconds(chunk) > cost.seconds(chunk) / 4


def test_two_slow_chunks_among_noisy_decode_steps_are_not_taken_for_stalls():
    fit, chunk = StepCostFit(lambda: 0), size_of(0, 0, 0, 300)
    for _ in range(2):
        fit.add(chunk, 0.3)
        for seconds in (0.002, 0.003, 0.003, 0.006) * 2:
            fit.add(size_of(1, 300), seconds)
    assert fit.cost.seconds(chunk) == pytest.approx(0.3, rel=0.25)


def test_a_first_step_that_compiles_kernels_is_soon_outweighed():
    fit, cost = StepCostFit(lambda: 0), MACHINES["GPU"]
    fit.add(size_of(0, 0, 0, 500), 30)
    run_steps(fit, cost, 30)
    chunk = size_of(0, 0, 0, 500)
    assert fit.cautious_cost.seconds(chunk) < 1.5 * cost.seconds(chunk)


def test_routers_are_told_only_of_a_model_that_rests_on_enough_recent_steps():
    now = [0]
    fit = StepCostFit(lambda: now[0])
    reports = []
    for _ in range(3):
        fit.add(size_of(1, 100), 0.01)
        reports.append(fit.reported_cost())
    now[0] = 121
    assert (*reports, fit.reported_cost()) == (None, None, fit.cost, None)


@pytest.mark.parametrize("cost", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("start", [0, 10_000])
def test_a_span_of_the_longest_length_takes_the_whole_budget(cost, start):
    length = cost.max_span_tokens(start, 0.5)
    with_span = cost.seconds(size_of(4, 100, start, length))
    assert with_span - cost.decode_seconds(4, 400) == pytest.approx(0.5)
    assert cost.span_seconds(start, start + length) == pytest.approx(0.5)
