"""Measures what staging and pipelining gain, and how much of a transfer overlaps prefill."""

import signal
import tempfile
from collections.abc import Iterator
from math import inf
from pathlib import Path

import click

from baton.kernels.select import select_device
from baton.transfer import select
from baton.transfer.staging import NUM_BUFFERS
from baton_common import logs
from baton_loadtest.machine import describe_processor
from benchmarks import (
    pipelined_transfer,
    shapes,
    simulated_handoff,
    staged_transfer,
    transfer_overlap,
)
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.ranks import REHEARSAL_SETTINGS, worker_settings
from benchmarks.serving import SMOL

_REHEARSAL = {**REHEARSAL_SETTINGS, "staging_size_mb": 1 / 16}
_PARTS = "staged", "pipelined", "simulated", "hidden"
_RANDOM_MODELS = {"random": shapes.SMOL_135M, "random-8b": shapes.LLAMA_8B}
_KV_SHAPES = {"llama-8b": shapes.LLAMA_8B, "qwen3-235b": shapes.QWEN3_235B}


@benchmark_command
@click.option("--only", type=click.Choice(_PARTS), help="Runs only this part.")
@click.option("--tokens", type=click.IntRange(2), default=2048, help="The prompt's length.")
@click.option("--repeats", type=click.IntRange(1), default=5, help="Figures are their median.")
@click.option("--kv", type=click.Choice(list(_KV_SHAPES)), default="llama-8b", help="Its shape.")
@click.option("--groups", type=click.IntRange(1, 8), default=4, help="DP groups, for `staged`.")
@click.option(
    "--gigabits",
    type=click.FloatRange(0.01),
    multiple=True,
    default=[2.5, 5, 10, inf],
    help="The links' speeds in Gb/s, for `pipelined`.",
)
@click.option("--buffer-mb", type=click.IntRange(1, 128), default=8, help="For `pipelined`.")
@click.option("--model", default=SMOL, help="For `hidden`. `random[-8b]` needs no download.")
@rehearse_option
@click.argument("serve_flags", nargs=-1)
def main(
    only: str | None,
    tokens: int,
    repeats: int,
    kv: str,
    groups: int,
    gigabits: tuple[float, ...],
    buffer_mb: int,
    model: str,
    rehearse: bool,
    serve_flags: tuple[str, ...],
) -> Iterator[Figure]:
    """Measures KV transfer, on a GPU if there is one. Flags after `--` go to `baton serve`."""
    logs.configure("benchmark", "info")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the cluster.
    print(describe_processor(), flush=True)
    flags = list(serve_flags)
    if rehearse:
        tokens, repeats, model = 32, 1, "random"
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in _REHEARSAL.items()]
    parts, shape = [only] if only else _PARTS, shapes.TINY if rehearse else _KV_SHAPES[kv]
    if "staged" in parts:
        yield from _staged(shape, tokens, repeats, groups, rehearse)
    if "pipelined" in parts:
        staging_bytes = NUM_BUFFERS * (4096 if rehearse else buffer_mb << 20)
        settings = worker_settings(**REHEARSAL_SETTINGS if rehearse else {})
        setup = pipelined_transfer.HandoffSetup(settings, shapes.kv_of(shape), staging_bytes)
        yield from pipelined_transfer.compare(setup, gigabits, repeats)
    if "simulated" in parts:
        yield from simulated_handoff.compare(tokens)
    if "hidden" in parts:
        with tempfile.TemporaryDirectory() as folder:
            if model in _RANDOM_MODELS:
                shape = shapes.TINY if rehearse else _RANDOM_MODELS[model]
                model = str(shapes.write(shape, Path(folder)))
                flags += "--load-format", "dummy"
            flags += "--model-path", model
            yield from transfer_overlap.measure(flags, tokens, repeats)


def _staged(
    shape: shapes.Shape, tokens: int, repeats: int, groups: int, rehearse: bool
) -> Iterator[Figure]:
    where = _REHEARSAL if rehearse else {}
    settings = worker_settings(transport="ucx", attention_backend="triton", **where)
    select.choose_transport(settings)
    on_gpu = select_device(settings).type == "cuda"
    yield from staged_transfer.compare(
        settings, shapes.kv_of(shape), tokens, repeats, groups, on_gpu=on_gpu
    )


if __name__ == "__main__":
    main()
