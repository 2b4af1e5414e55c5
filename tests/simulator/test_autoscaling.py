"""Tests the real planner on simulated workers, under a load whose mix shifts."""

import pytest

from baton.cluster.planner.queueing import ALLOWED_LATE_FRACTION
from baton_sim import autoscaling
from baton_sim.autoscaling import AutoscalingResult, ShiftingLoad, best_split, run_load


def test_workers_follow_the_load_from_pool_to_pool_within_the_budget_and_drain():
    load = ShiftingLoad(
        phase_seconds=60, change_seconds=10, start_seconds=5, drain_seconds=90, rate=0.7
    )
    outcome = run_load(load, (3, 1), load.planner_config(max_gpus=5, interval=3))

    def sizes(role, start, end):
        return [size for time, of, size in outcome.resizes if of == role and start <= time < end]

    assert max(sizes("decode", 60, 140)) >= 3
    assert min(sizes("prefill", 60, 140)) <= 2
    assert max(sizes("prefill", 130, 300)) >= 3
    assert outcome.peak_gpus == 5
    assert outcome.migrations == 0  # `run_load` has also checked that every output is complete.


@pytest.mark.full
def test_a_drafter_lets_the_planner_meet_the_gap_target_with_fewer_decode_workers():
    def most_decode_workers(has_drafter):
        load = ShiftingLoad(
            phase_seconds=100, change_seconds=10, start_seconds=5, rate=1, has_drafter=has_drafter
        )
        outcome = run_load(load, (4, 1), load.planner_config(max_gpus=20, interval=5))
        print(has_drafter, outcome)
        assert outcome.late["decode"] <= ALLOWED_LATE_FRACTION or not has_drafter
        return max(size for _, role, size in outcome.resizes if role == "decode")

    assert most_decode_workers(True) < 0.7 * most_decode_workers(False)


def test_the_search_finds_a_cheaper_split_far_from_its_guess(monkeypatch):
    def outcome(_, split):
        is_enough = min(split) >= 4 or (split[0] >= 1 and split[1] >= 6)
        return AutoscalingResult({"prefill": 0, "decode": 0 if is_enough else 1}, {}, 0, 0, [], 0)

    monkeypatch.setattr(autoscaling, "run_load", outcome)
    assert best_split(ShiftingLoad(), (3, 2))[0] == (1, 6)


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_planner_meets_its_targets_with_fewer_gpu_hours_than_any_fixed_split():
    load = ShiftingLoad(seed=2)
    planned = run_load(load, (5, 5), load.planner_config(max_gpus=10, interval=10))
    assert planned.meets_targets
    assert planned.peak_gpus <= 10

    # A fixed split has its GPUs at least until the last request comes. Smaller ones do no better.
    gpus = int(planned.gpu_hours * 3600 / load.requests()[-1][0])
    print(f"the planner: {planned.gpu_hours:.2f} GPU-hours, {planned.late}; fixed: {gpus} GPUs")
    for prefill in range(1, gpus):
        assert not run_load(load, (prefill, gpus - prefill)).meets_targets


@pytest.mark.full
def test_decode_workers_that_fill_their_steps_with_prompts_are_not_taken_to_be_overloaded():
    load = ShiftingLoad(phase_seconds=100, change_seconds=1, start_seconds=5, itl_target=0.4)
    outcome = run_load(load, (1, 2), load.planner_config(max_gpus=20, interval=5))
    first_phase = [(role, size) for time, role, size in outcome.resizes if time < 100]
    # The prompts keep three workers busy, and at first the decode workers compute many of them.
    assert max(size for role, size in first_phase if role == "prefill") >= 4
    assert all(size <= 2 for role, size in first_phase if role == "decode")
