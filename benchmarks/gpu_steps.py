"""Times single steps on one GPU: a skewed batch, short and long prompts, and FP8 weights.

The steps are made by hand over KV that was never computed, so that no long prompt has to run first.
"""

import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import click
import numpy as np

from baton.kernels.select import select_device
from baton.runner.model_runner import ModelRunner
from baton.runner.request_states import InputSpan, plan_from_spans
from baton.startup.load import load_model
from baton_common import logs
from baton_common.settings import WorkerSettings
from benchmarks import device_timing, shapes
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.gpu import REAL, REHEARSAL, GpuSizes, prefill_flops
from benchmarks.ranks import GREEDY, shuffled, worker_settings
from benchmarks.timed_engine import TimedEngine

_REPEATS = 7
_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@dataclass(frozen=True)
class StepSizes:
    """The sizes of the steps, beyond those of `benchmarks.gpu`."""

    base: GpuSizes
    short_context: int  # of all but one request of the skewed batch
    long_context: int
    long_prompt: int
    moe_shape: shapes.Shape
    fp8_layers: int  # the FP8 models are cut to this many, since their weights are made on the host


_REAL = StepSizes(REAL, 2048, 131_072, 32_768, shapes.QWEN3_30B, 8)
_REHEARSAL = StepSizes(REHEARSAL, 8, 48, 40, shapes.TINY_MOE, 1)


@dataclass(frozen=True)
class _Stepper:
    """Runs hand-made steps on a model with one KV cache group."""

    runner: ModelRunner
    settings: WorkerSettings

    def seconds(self, spans: Sequence[tuple[int, int]], *, on_device: bool = False) -> float:
        """Returns the time from a step's launch to its result, or else its time `on_device`.

        A span is a start and an end.
        """
        assert self.settings.max_total_tokens
        size = self.settings.page_size
        ends = np.cumsum([-(-end // size) for _, end in spans])
        tables = np.split(shuffled(self.settings.max_total_tokens // size, seed=0), ends)
        tokens = np.random.default_rng(0).integers(256, size=ends[-1] * size, dtype=np.int32)
        inputs = [
            InputSpan(index, start, end, tokens[:end], False, end, [tables[index]], GREEDY)
            for index, (start, end) in enumerate(spans)
        ]
        device, times = select_device(self.settings), []
        for _ in range(_REPEATS if device.type == "cuda" else 1):
            launch, began = partial(self.runner.launch, plan_from_spans(inputs)), perf_counter()
            if on_device:
                wait, seconds = device_timing.timed_on_device(device, launch)
                wait()
                times.append(seconds())
            else:
                launch()()
                times.append(perf_counter() - began)
        return median(times)


def batches(settings: WorkerSettings, sizes: StepSizes) -> Iterator[Figure]:
    """Times a skewed decode batch, steps with a short prompt, and a long prompt."""
    base, device = sizes.base, select_device(settings)
    bandwidth = device_timing.copy_bandwidth(device, base.copy_bytes, base.calls)
    rate = device_timing.matmul_rate(device, base.matrix, base.calls)
    model = TimedEngine(settings, base.shape | {"max_position_embeddings": sizes.long_context})
    steps, others = _Stepper(model.runner, settings), max(base.batches) - 1

    contexts = [sizes.long_context, *[sizes.short_context] * others]
    seconds = steps.seconds([(end - 1, end) for end in contexts], on_device=True)
    token_bytes = sum(group.token_bytes for group in model.groups)
    floor = (model.step_bytes + sum(contexts) * token_bytes) / bandwidth
    detail = f"{others} x {sizes.short_context} and one of {sizes.long_context}"
    detail += f": {seconds * 1e3:.2f} ms on {model.backend.description}"
    yield Figure("Skewed decode step over its floor", seconds / floor, "x", detail, most=1.3)

    decode = base.context - 1, base.context
    for batch in 0, others:
        plain = steps.seconds([decode] * (batch + 1))
        seconds = steps.seconds([*[decode] * batch, (0, base.short_prompt)])  # decodes come first
        name = f"A {base.short_prompt}-token prompt beside {batch} decodes"
        detail = f"{seconds * 1e3:.2f} ms, against a decode step of {plain * 1e3:.2f} ms"
        yield Figure(name, seconds / plain, "x", detail, most=1.5)

    chunk, length = base.prompt, sizes.long_prompt
    seconds = sum(steps.seconds([(at, min(at + chunk, length))]) for at in range(0, length, chunk))
    share = 100 * prefill_flops(model.config, length) / seconds / rate
    name = f"Prefill of {length} tokens, of the matmul rate"
    yield Figure(name, share, "%", f"{seconds * 1e3:.0f} ms", least=70)


def fp8(settings: WorkerSettings, sizes: StepSizes) -> Iterator[Figure]:
    """Compares a prompt's step with FP8 weights and with bfloat16 weights."""

    def prefill_seconds(shape: shapes.Shape) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = shapes.write(shape | {"num_hidden_layers": sizes.fp8_layers}, Path(folder))
            changes = {"model_path": str(path), "load_format": "dummy", "staging_size_mb": 1}
            changes["max_total_tokens"] = 4 * sizes.base.prompt
            changes["disable_decode_cuda_graph"] = True
            own = settings.model_copy(update=changes)
            return _Stepper(load_model(own).runner, own).seconds([(0, sizes.base.prompt)])

    for name, shape in ("Llama-8B", sizes.base.shape), ("Qwen3-30B-A3B", sizes.moe_shape):
        times = []
        for each in shape, shape | _BLOCK_FP8:
            times.append(prefill_seconds(each))
            gc.collect()
        detail = f"{times[1] * 1e3:.1f} against {times[0] * 1e3:.1f} ms, {sizes.fp8_layers} layers"
        yield Figure(f"FP8 prefill speedup, {name}", times[0] / times[1], "x", detail, least=1.4)


SECTIONS: dict[str, Callable[[WorkerSettings, StepSizes], Iterator[Figure]]] = {
    "batches": batches,
    "fp8": fp8,
}


@benchmark_command
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@rehearse_option
def main(sections: list[str], rehearse: bool) -> Iterator[Figure]:
    """Times single steps. It needs about 55 GB on an otherwise idle GPU."""
    logs.configure("benchmark", "info")
    sizes = _REHEARSAL if rehearse else _REAL
    batch = max(sizes.base.batches)
    settings = worker_settings(
        device="cpu" if rehearse else "cuda",
        kernel_backend="cuda",
        max_running_requests=batch,
        max_total_tokens=sizes.long_context + batch * (sizes.short_context + 64),
        chunked_prefill_size=sizes.base.prompt,
    )
    for section in sections or SECTIONS:
        yield from SECTIONS[section](settings, sizes)


if __name__ == "__main__":
    main()
