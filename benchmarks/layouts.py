"""Compares `--disaggregate auto` with the fixed layouts, on simulated H100 workers."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from baton_sim.layouts import Layout, LayoutResult, MixedLoad, run_layout
from benchmarks.figures import Figure, benchmark_command


def compare(load: MixedLoad, splits: Sequence[int]) -> Iterator[Figure]:
    """Runs the load under `auto` with the last split, on unified workers, and on each split."""
    layouts = {f"auto, {splits[-1]} + {load.num_workers - splits[-1]}": Layout(splits[-1], "auto")}
    layouts[f"{load.num_workers} unified"] = Layout()
    layouts |= {f"always, {n} + {load.num_workers - n}": Layout(n) for n in splits}
    percents = []
    for name, layout in layouts.items():
        result = run_layout(load, layout)
        percents.append(100 * result.share_in_targets)
        yield Figure(f"Seed {load.seed}, {name}", percents[-1], "%", _describe(result))
    lead = percents[0] - max(percents[1:])
    yield Figure(f"Seed {load.seed}, lead of auto", lead, " points", least=0)


def _describe(result: LayoutResult) -> str:
    return (
        f"of {result.num_requests}: {result.num_late_first_tokens} late first tokens, "
        f"{result.num_late_gaps} slow streams; {result.num_local_prefills} computed on decode "
        f"({result.num_takeovers} taken over)"
    )


@benchmark_command
@click.option("--workers", type=click.IntRange(2, 256), default=MixedLoad.num_workers)
@click.option("--utilization", type=click.FloatRange(0.1, 1), default=MixedLoad.utilization)
@click.option("--phase-seconds", type=click.FloatRange(1, 600), default=MixedLoad.phase_seconds)
@click.option(
    "--prefill",
    "splits",
    type=click.IntRange(min=1),
    multiple=True,
    default=(36, 34),
    help="The prefill workers of a fixed split. `auto` runs on the last one.",
)
@click.option("--seed", "seeds", type=click.IntRange(min=0), multiple=True, default=(0, 1))
def main(
    workers: int,
    utilization: float,
    phase_seconds: float,
    splits: Sequence[int],
    seeds: Sequence[int],
) -> Iterator[Figure]:
    """Prints the share of requests that meet both targets. Each run takes minutes of one core."""
    if max(splits) >= workers:
        raise click.BadParameter(f"must be less than the {workers} workers", param_hint="--prefill")
    logging.disable(logging.WARNING)  # The simulated router would log each worker's exit.
    gc.set_threshold(200_000)  # Full collections would scan every worker's radix tree.
    load = MixedLoad(workers, utilization, phase_seconds)
    for seed in seeds:
        yield from compare(replace(load, seed=seed), splits)


if __name__ == "__main__":
    main()
