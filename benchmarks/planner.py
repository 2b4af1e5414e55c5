"""Compares the GPU-hours of the planner and of the best fixed pools, in the simulator."""

import logging
from collections.abc import Iterator

import click

from baton_sim.autoscaling import AutoscalingResult, ShiftingLoad, Split, best_split, run_load
from benchmarks.figures import Figure, benchmark_command


def compare(shifts: ShiftingLoad, max_gpus: int, interval: float) -> Iterator[Figure]:
    """Runs the load under the planner, and then on the best fixed pools.

    The planner starts with its whole budget divided evenly, and those GPU-hours count against it.
    """
    even = max_gpus // 2, max_gpus - max_gpus // 2
    planned = run_load(shifts, even, shifts.planner_config(max_gpus, interval))
    detail = f"{len(planned.resizes)} resizes; {planned.migrations} streams moved"
    yield Figure("GPU-hours, planner", planned.gpu_hours, " h", detail)
    ttft, gap = planned.p90["prefill"], planned.p90["decode"]
    yield Figure("TTFT p90, planner", ttft, " s", _late(planned), most=shifts.ttft_target)
    yield Figure("Gap p90, planner", 1e3 * gap, " ms", most=1e3 * shifts.itl_target)

    def show(split: Split, outcome: AutoscalingResult) -> None:
        verdict = "meets the targets" if outcome.meets_targets else "misses, and was stopped"
        click.echo(f"  {split[0]} + {split[1]} {verdict}: {_late(outcome)}", err=True)

    split, fixed = best_split(shifts, even, show)
    name = f"{split[0]} prefill + {split[1]} decode"
    yield Figure(f"GPU-hours, {name}", fixed.gpu_hours, " h")
    yield Figure(f"TTFT p90, {name}", fixed.p90["prefill"], " s", _late(fixed))
    yield Figure(f"Gap p90, {name}", 1e3 * fixed.p90["decode"], " ms")
    yield Figure("GPU-hours saved", 100 * (1 - planned.gpu_hours / fixed.gpu_hours), "%", least=0)


def _late(outcome: AutoscalingResult) -> str:
    first, later = outcome.late["prefill"], outcome.late["decode"]
    return f"{first:.1%} of first tokens and {later:.1%} of gaps late"


_SECONDS, _CHANGE_SECONDS = click.FloatRange(1, 900), click.FloatRange(1, 300)


@benchmark_command
@click.option("--phase-seconds", type=_SECONDS, default=ShiftingLoad.phase_seconds)
@click.option("--change-seconds", type=_CHANGE_SECONDS, default=ShiftingLoad.change_seconds)
@click.option("--start-seconds", type=_SECONDS, default=ShiftingLoad.start_seconds)
@click.option("--seed", default=0)
@click.option("--max-gpus", type=click.IntRange(min=2), default=10)
@click.option("--interval", type=_SECONDS, default=10)
def main(max_gpus: int, interval: float, seed: int, **times: float) -> Iterator[Figure]:
    logging.disable(logging.WARNING)  # The simulated router would log every resize.
    yield from compare(ShiftingLoad(seed=seed, has_drafter=False, **times), max_gpus, interval)


if __name__ == "__main__":
    main()
