"""Compares serving a model with FP8 weights and with bfloat16 weights."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from random import Random
from statistics import median

import click

from baton_common.errors import StartupError
from baton_loadtest.client import connect
from baton_loadtest.runner import LatencyPercentiles, RunResult, run_workload
from baton_loadtest.workloads import WORKLOADS, random_words
from benchmarks.figures import Figure, benchmark_command
from benchmarks.serving import SMOL, serve

_NAME = "model"


async def _play(urls: Sequence[str], workload: str, rounds: int) -> list[list[RunResult]]:
    """Returns each round's results. The servers get the same requests, in alternating order."""
    runs = []
    for seed in range(rounds):
        found = {}
        for url in urls[::-1] if seed % 2 else urls:
            async with connect(url, None) as client:
                await client.complete(_NAME, "".join(random_words(Random(-1), 32)), 8)
                await client.flush_cache()
                groups = WORKLOADS[workload](Random(seed))
                found[url] = await run_workload(client, _NAME, groups, lambda: None)
            if found[url].errors:
                raise StartupError(f"a request failed: {found[url].errors[0]}")
        runs.append([found[url] for url in urls])
    return runs


def _p50(latency: LatencyPercentiles | None) -> float:
    return latency.p50 if latency else float("nan")


def figures(model: str, workload: str, rounds: int, flags: Sequence[str]) -> Iterator[Figure]:
    common = "--dtype", "bfloat16", "--served-model-name", _NAME, *flags
    with (
        serve(["--model-path", model, "--quantization", "fp8", *common]) as fp8,
        serve(["--model-path", model, *common]) as bf16,
    ):
        runs = asyncio.run(_play([fp8.url, bf16.url], workload, rounds))

    def ratio(
        name: str, unit: str, of: Callable[[RunResult], float], least: float | None = None
    ) -> Figure:
        pairs = [list(map(of, pair)) for pair in runs]
        ratios = sorted(fp8 / bf16 for fp8, bf16 in pairs)
        fp8, bf16 = map(median, zip(*pairs, strict=True))
        detail = f"{fp8:.1f} against {bf16:.1f} {unit}; {ratios[0]:.2f}x to {ratios[-1]:.2f}x"
        return Figure(f"{name} on {workload}", median(ratios), "x", detail, least=least)

    least = 1 if workload == "single" else None
    yield ratio("Output rate", "tok/s", lambda run: run.output_tokens_per_second, least)
    yield ratio("Inter-token time", "ms", lambda run: _p50(run.inter_token_ms))
    yield ratio("Time to first token", "ms", lambda run: _p50(run.ttft_ms))


@benchmark_command
@click.option("--model", default=SMOL)
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default="single")
@click.option("--rounds", type=click.IntRange(min=1), default=5)
@click.argument("flags", nargs=-1)
def main(model: str, workload: str, rounds: int, flags: tuple[str, ...]) -> Iterator[Figure]:
    """Serves the model both ways, and gives the median of the rounds' ratios."""
    yield from figures(model, workload, rounds, flags)


if __name__ == "__main__":
    main()
