"""Times Llama-3.1-8B's shape on one GPU, against that GPU's bandwidth and matmul rate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import mean, median

import click
import torch

from baton.kernels.cuda.attention.fallback import is_fallback
from baton.kernels.select import select_backend, select_device
from baton.models.config import ModelConfig
from baton_common import logs
from baton_common.settings import WorkerSettings
from benchmarks import device_timing, shapes
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.ranks import shuffled, worker_settings
from benchmarks.timed_engine import StepTiming, TimedEngine


@dataclass(frozen=True)
class GpuSizes:
    """The model's shape, and the sizes of the batches, prompts and probes."""

    shape: shapes.Shape
    batches: tuple[int, ...]
    context: int  # the context length halfway through the decode steps
    steps: int
    prompt: int  # the tokens that are prefilled in one step, or gathered in one launch
    short_prompt: int
    copy_bytes: int
    matrix: int  # the side of the square matrices that measure the matmul rate
    calls: int  # the calls in each timed run


REAL = GpuSizes(shapes.LLAMA_8B, (1, 64), 1024, 128, 8192, 128, 2**31, 8192, 20)
REHEARSAL = GpuSizes(shapes.TINY, (1, 2), 8, 4, 20, 6, 2**16, 32, 1)


def decode(settings: WorkerSettings, sizes: GpuSizes) -> Iterator[Figure]:
    """Compares the engine's time per decode step with its floor, and with the GPU's busy time."""
    bandwidth = device_timing.copy_bandwidth(select_device(settings), sizes.copy_bytes, sizes.calls)
    model = TimedEngine(settings, sizes.shape)
    yield Figure("Copy bandwidth", bandwidth / 1e9, " GB/s", model.backend.description)
    token_bytes = sum(group.token_bytes for group in model.groups)
    for batch in sizes.batches:
        run = partial(model.run, batch, sizes.context - sizes.steps // 2, sizes.steps)
        alone = median(step.on_device for step in _whole_batches(run(held=True), batch))
        steps = _whole_batches(run(), batch)
        pace = (steps[-1].finished - steps[0].finished) / (len(steps) - 1)
        context = mean(step.context_tokens for step in steps)
        floor = (model.step_bytes + context * token_bytes) / bandwidth
        detail = (
            f"{pace * 1e3:.2f} ms a step at a context of {context / batch:.0f}, "
            f"and its bytes take {floor * 1e3:.2f} ms"
        )
        yield Figure(
            f"Decode step over its floor, batch {batch}", pace / floor, "x", detail, most=1.3
        )
        name, idle = f"GPU idle between decode steps, batch {batch}", 100 * (1 - alone / pace)
        yield Figure(name, idle, "%", f"a queued step takes {alone * 1e3:.2f} ms", most=3)
    refuse_fallback(settings, model)


def prefill(settings: WorkerSettings, sizes: GpuSizes) -> Iterator[Figure]:
    rate = device_timing.matmul_rate(select_device(settings), sizes.matrix, sizes.calls)
    model = TimedEngine(settings, sizes.shape)
    yield Figure("Matmul rate", rate / 1e12, " TFLOP/s", model.backend.description)
    runs = [model.run(1, sizes.prompt, 1) for _ in range(4)][1:]  # Run 0 compiles.
    seconds = median(steps[-1].finished - steps[0].launched for steps in runs)
    reached = prefill_flops(model.config, sizes.prompt) / seconds
    name = f"Prefill of {sizes.prompt} tokens, of the matmul rate"
    detail = f"{seconds * 1e3:.1f} ms, {reached / 1e12:.0f} TFLOP/s"
    yield Figure(name, 100 * reached / rate, "%", detail, least=70)
    refuse_fallback(settings, model)


def copies(settings: WorkerSettings, sizes: GpuSizes) -> Iterator[Figure]:
    group, tokens = shapes.kv_of(sizes.shape), sizes.prompt
    backend = select_backend(settings, getattr(torch, group.dtype))
    bandwidth = device_timing.copy_bandwidth(backend.device, sizes.copy_bytes, sizes.calls)
    yield Figure("Copy bandwidth", bandwidth / 1e9, " GB/s", "bytes read and written")
    pages = shuffled(group.pages_for(tokens), seed=0)
    pool = backend.create_pool(group, len(pages))
    shape = group.num_heads, group.num_layers, len(group.parts), tokens, group.width
    rows = torch.randn(shape, dtype=backend.dtype, device=backend.device)
    kernels: list[tuple[str, Callable[[], object], int, int | None]] = [
        ("Scatter", partial(pool.scatter, pages, range(tokens), rows), 2, 70),
        ("Gather", partial(pool.gather, pages, range(tokens), rows), 2, 70),
        ("Checksum", partial(backend.checksums, rows), 1, None),
    ]
    for name, work, passes, least in kernels:
        seconds = device_timing.device_seconds(backend.device, work, sizes.calls)
        share = 100 * passes * rows.nbytes / seconds / bandwidth
        detail = f"{tokens} tokens on shuffled pages in {seconds * 1e3:.3f} ms"
        yield Figure(f"{name} kernel, of copy bandwidth", share, "%", detail, least)


def prefill_flops(config: ModelConfig, tokens: int) -> int:
    """Counts a prefill's FLOP. Attention is causal, and the last MLP runs for one token only."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    queries = config.num_attention_heads * config.head_dim
    before = hidden * (queries + 2 * config.num_key_value_heads * config.head_dim)
    after = hidden * (queries + 3 * config.intermediate_size)
    matmuls = before * layers * tokens + after * ((layers - 1) * tokens + 1)
    attention = layers * queries * tokens * (tokens + 1)
    return 2 * (matmuls + attention + hidden * config.vocab_size)


def _whole_batches(steps: list[StepTiming], batch: int) -> list[StepTiming]:
    """Returns the decode steps with a full batch, except the first, which follows a prefill."""
    return [step for step in steps if step.spans == step.rows == batch][1:]


def refuse_fallback(settings: WorkerSettings, model: TimedEngine) -> None:
    """Fails the command if attention fell back to Triton although that was not asked for."""
    description = model.backend.description
    is_unasked = settings.attention_backend != "triton" and is_fallback(description)
    if is_unasked and model.backend.device.type == "cuda":
        raise click.ClickException(f"these figures measure a fallback backend: {description}")


SECTIONS: dict[str, Callable[[WorkerSettings, GpuSizes], Iterator[Figure]]] = {
    "decode": decode,
    "prefill": prefill,
    "copies": copies,
}


@benchmark_command
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--attention-backend", type=click.Choice(["auto", "triton"]), default="auto")
@rehearse_option
def main(sections: list[str], attention_backend: str, rehearse: bool) -> Iterator[Figure]:
    """Times decode, prefill and KV copies. It needs about 35 GB on an otherwise idle GPU."""
    logs.configure("benchmark", "info")
    sizes = REHEARSAL if rehearse else REAL
    settings = worker_settings(
        device="cpu" if rehearse else "cuda",
        kernel_backend="cuda",
        attention_backend=attention_backend,
        speculative_algorithm="none",
        max_running_requests=max(sizes.batches),
        max_total_tokens=max(sizes.batches) * (sizes.context + sizes.steps) + 2 * sizes.prompt,
        chunked_prefill_size=sizes.prompt,
    )
    for section in sections or SECTIONS:
        yield from SECTIONS[section](settings, sizes)


if __name__ == "__main__":
    main()
