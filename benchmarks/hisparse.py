"""Measures how many more requests fit with HiSparse, and how much throughput that gains."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor

from baton.cache.manager import KVCacheManager
from baton.kernels.interface import BatchLimits, IndexerSelection, Ops
from baton.models.loading.tensors import RandomTensorSource
from baton.scheduler.scheduler import Scheduler
from baton.startup.memory_plan import MemoryPlan, PoolSizes, resolve_model
from baton_common import logs
from baton_common.settings import WorkerSettings
from benchmarks.context import V4_FLASH
from benchmarks.decode_worker import DecodeWorker, admit, memory_plan
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.model_loading import config_of, kv_groups_of, load_bf16
from benchmarks.ranks import REHEARSAL_SETTINGS, worker_settings
from benchmarks.shapes import Shape

V32: Shape = {"model_type": "deepseek_v32", "max_position_embeddings": 2**17}
# This is one GPU's share of two DeepSeek V3.2 layers at EP 8: all heads, and 32 experts.
V32_SLICE: Shape = V32 | {
    "vocab_size": 4096,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_routed_experts": 32,
}
# This keeps V3.2's KV row width and top-k. It has few heads and dense MLPs, so that a step on two
# cores is limited by reading the weights.
V32_NARROW: Shape = V32_SLICE | {
    "hidden_size": 4096,
    "first_k_dense_replace": 2,
    "q_lora_rank": 512,
    "num_attention_heads": 16,
    "index_n_heads": 16,
}
V32_TINY: Shape = V32_NARROW | {
    **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "q_lora_rank"], 16),
    **dict.fromkeys(["kv_lora_rank", "qk_rope_head_dim", "index_head_dim"], 16),
    **dict.fromkeys(["num_attention_heads", "index_n_heads", "num_hidden_layers"], 1),
    "index_topk": 20,
}
IMPOSED = 5, 15, 30  # the hot buffer miss rates that the benchmark forces, in percent


@dataclass(frozen=True)
class HiSparseSizes:
    """The model's shape, the context length, and the concurrencies to try."""

    shape: Shape
    context: int
    fitting: int  # the requests that the device has room for without HiSparse
    concurrencies: tuple[int, ...]
    steps: int
    rounds: int


CPU = HiSparseSizes(V32_NARROW, 32_768, 4, (1, 2, 4, 8, 14, 20), 8, 5)
GPU = HiSparseSizes(V32_SLICE, 32_768, 12, (1, 4, 12, 24, 42, 64), 40, 3)
REHEARSAL = HiSparseSizes(V32_TINY, 160, 1, (2,), 1, 1)

Curves = dict[str, dict[float, float]]


def with_hisparse(
    settings: WorkerSettings, buffer: int, context: int, count: int
) -> WorkerSettings:
    """Returns the settings with hot buffers and host pages for `count` requests."""
    config = {"device_buffer_size": buffer, "host_to_device_ratio": context / buffer}
    tokens = -(-count * buffer // settings.page_size) * settings.page_size
    changes = {"enable_hisparse": True, "hisparse_config": config, "max_total_tokens": tokens}
    return settings.model_copy(update=changes)


def requests_at_once(settings: WorkerSettings, room: int, context: int) -> int:
    """Counts the DeepSeek V3.2 requests that a decode worker admits into `room` bytes."""
    config, gpu = config_of(V32), torch.device("cuda")
    spans, groups = settings.max_running_requests, kv_groups_of(config, 16)
    plan = memory_plan(settings, gpu, config, groups, BatchLimits(spans, spans, context))
    free = room + settings.staging_bytes(on_gpu=True)
    plan = replace(plan, free_bytes=free, host_free_bytes=2**50, working_bytes=plan.scratch_bytes)
    return _admitted(plan, plan.pool_sizes(plan.max_total_tokens()), 128)


def v4_requests_at_once(
    shape: Shape, room: int, context: int, indexer_cache_dtype: str, *, hisparse: bool
) -> int:
    """Counts the DeepSeek V4 requests that a decode worker admits into `room` bytes.

    The worker has the highest `--max-running-requests` whose contexts all fit, with the default hot
    buffers. Its windows, unfinished blocks and prefill scratch count too.
    """
    base = worker_settings(disable_radix_cache=True, indexer_cache_dtype=indexer_cache_dtype)
    _, config = resolve_model(base, shape)
    groups = kv_groups_of(config, base.page_size)
    hot_tokens = max(2 * spec.top_k * spec.tokens_per_row for spec in config.kv_group_specs())

    def sized_for(count: int) -> tuple[MemoryPlan, PoolSizes]:
        changes: dict[str, Any] = {"max_running_requests": count, "enable_hisparse": hisparse}
        changes["hisparse_config"] = (
            {"host_to_device_ratio": context / hot_tokens} if hisparse else {}
        )
        limits, settings = BatchLimits(count, count, context), base.model_copy(update=changes)
        plan = memory_plan(settings, torch.device("cuda"), config, groups, limits)
        return plan, plan.pool_sizes(count * (hot_tokens if hisparse else context))

    def device_bytes(count: int) -> int:
        plan, pools = sized_for(count)
        return pools.device_bytes + plan.scratch_bytes

    count = bisect_right(range(1, 1024), room, key=device_bytes)
    return _admitted(*sized_for(count), count + 1)


def _admitted(plan: MemoryPlan, pools: PoolSizes, num_offered: int) -> int:
    cache = KVCacheManager(plan.kv_groups, pools.tokens, pools.pages)
    scheduler = Scheduler(cache, plan.settings, 1, limits=pools.extension.scheduler_limits())
    return admit(scheduler, num_offered, plan.context_length - 32, 1)


def capacity() -> Iterator[Figure]:
    """Compares the admitted requests with and without HiSparse. It needs no weights or device."""
    context, count = 128_000, 20
    plain = worker_settings(mem_fraction_static=1, disable_radix_cache=True)
    room = count * context * 61 * 2 * (576 + 128)
    hot = with_hisparse(plain, context // 50, context, 1).model_copy(
        update={"max_total_tokens": None}
    )
    ours, theirs = (requests_at_once(each, room, context) for each in (hot, plain))
    detail = f"{ours} against {theirs} of {context:,} tokens, in {room / 2**30:.0f} GiB"
    yield Figure("V3.2's requests at once, with 2% hot", ours / theirs, "x", detail, least=5)

    context, room = 2**17, 32 * 2**30
    for name in "auto", "fp8", "fp4":
        count_v4 = partial(v4_requests_at_once, V4_FLASH, room, context, name)
        ours, alone = count_v4(hisparse=True), count_v4(hisparse=False)
        theirs = alone if name == "auto" else theirs
        detail = f"{ours} against {theirs} of 128K tokens in 32 GiB; {alone} without HiSparse"
        least = 5 if name == "fp4" else None
        yield Figure(f"V4's requests at once, {name} keys", ours / theirs, "x", detail, least)


class _FixedSelectionOps:
    """An `Ops` wrapper whose indexers scan as usual, but then select the given rows."""

    def __init__(self, rows: Tensor, step: Ops) -> None:
        self._rows, self._step = rows, step

    def indexer_topk(self, *arguments: Any) -> IndexerSelection:
        chosen = self._step.indexer_topk(*arguments)
        if isinstance(chosen, Tensor):
            return self._rows[: len(chosen)]
        return replace(chosen, rows=self._rows) if hasattr(chosen, "rows") else chosen

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._step, operation)


class HiSparseBenchmark:
    """Times decode steps with and without HiSparse, and keeps the curves for the plot."""

    def __init__(self, settings: WorkerSettings, sizes: HiSparseSizes) -> None:
        config = config_of(sizes.shape)
        self._top_k = max(state.top_k for state in config.declared_kv_groups())
        # the KV tokens that one request needs
        self._room = sizes.context + 16 * (sizes.steps // 16 + 4)
        backend, model = load_bf16(settings, config, RandomTensorSource(), self._room)
        self._settings, self._sizes, self._device = settings, sizes, backend.device
        self._decoder = partial(
            DecodeWorker, backend=backend, model=model, config=config, context_length=self._room
        )
        self.description = backend.description
        self.rates: Curves = defaultdict(dict)
        self.misses: dict[float, float] = {}

    def throughput(self) -> Iterator[Figure]:
        """Alternates both workers, which have equal device memory and equal selections."""
        sizes, buffer = self._sizes, 2 * self._top_k
        spans = self._settings.max_running_requests
        rows = torch.zeros(spans + 1, self._top_k, dtype=torch.int32, device=self._device)
        whole = self._settings.model_copy(update={"max_total_tokens": sizes.fitting * self._room})
        plain = self._decoder(whole, wrap=partial(_FixedSelectionOps, rows))
        one = self._decoder(with_hisparse(self._settings, buffer, self._room, 1)).device_bytes
        settings = with_hisparse(self._settings, buffer, self._room, plain.device_bytes // one)
        hot = self._decoder(settings, wrap=partial(_FixedSelectionOps, rows))
        assert hot.device_bytes <= plain.device_bytes

        cases = {"No HiSparse": (plain, IMPOSED[0])} | {f"{n}% misses": (hot, n) for n in IMPOSED}
        runs = defaultdict(list)
        for _ in range(sizes.rounds):
            for count in sizes.concurrencies:
                for name, (decoder, percent) in cases.items():
                    table = self._selections(percent)
                    impose = lambda step: rows.copy_(table[step])  # noqa: B023, E731
                    runs[name, count].append(
                        decoder.run(sizes.context, sizes.steps, count, 2, impose)
                    )
        for (name, count), own in runs.items():
            self.rates[name][count] = own[0].batch / median(run.step_seconds for run in own)
        for (name, count), (run, *_) in runs.items():
            if name != "No HiSparse":
                rate, base = self.rates[name][count], self.rates["No HiSparse"][count]
                detail = (
                    f"{rate:,.0f} against {base:,.0f} tok/s; batch {run.batch} against "
                    f"{runs['No HiSparse', count][0].batch}; {run.miss_rate:.1%} counted"
                )
                is_judged = self._device.type == "cuda" and count == sizes.concurrencies[-1]
                least = 3 if is_judged and name == f"{IMPOSED[0]}% misses" else None
                yield Figure(f"HiSparse, {count} requests, {name}", rate / base, "x", detail, least)

    def miss_rates(self) -> Iterator[Figure]:
        """Measures the misses of the indexer's own choices, which are almost uniform here."""
        sizes, buffer = self._sizes, self._top_k
        while buffer < 2 * sizes.context:
            decoder = self._decoder(
                with_hisparse(self._settings, min(buffer, self._room), self._room, 1)
            )
            rate = decoder.run(sizes.context, sizes.steps, warm=24).miss_rate
            self.misses[buffer] = 100 * rate
            yield Figure(f"Misses of random weights, {buffer} rows hot", 100 * rate, "%")
            buffer *= 2

    def _selections(self, percent: int) -> Tensor:
        """Returns `[steps, top_k]` rows, of which `percent` are new in each step."""
        order = np.random.default_rng(0).permutation(self._sizes.context - 2 * self._top_k)
        starts = np.arange(self._sizes.steps + 2)[:, None] * round(self._top_k * percent / 100)
        chosen = np.sort(order[(starts + np.arange(self._top_k)) % len(order)])
        return torch.from_numpy(chosen.astype(np.int32)).to(self._device)


def save_plot(bench: HiSparseBenchmark, path: Path) -> None:
    from matplotlib.figure import Figure as Plot

    plot = Plot(figsize=(10, 4), layout="constrained")
    left, right = plot.subplots(1, 2)
    for (name, curve), marker in zip(bench.rates.items(), "os^v", strict=True):
        left.plot(list(curve), list(curve.values()), marker=marker, fillstyle="none", label=name)
    left.set(xlabel="Concurrent requests", ylabel="Output tokens a second", ylim=0)
    left.set_title("The same device bytes")
    left.xaxis.get_major_locator().set_params(integer=True)
    left.legend()
    right.plot(list(bench.misses), list(bench.misses.values()), marker="o", fillstyle="none")
    right.set(xlabel="Rows in a hot buffer", ylabel="Misses (%)", ylim=(0, 100))
    right.set_xscale("log", base=2)
    right.set_title("Random weights, which have no locality")
    same = ". On a CPU, both tiers are the same memory" * bench.description.startswith("cpu")
    plot.suptitle(f"HiSparse on {bench.description}{same}")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    plot.savefig(path, dpi=110)


@benchmark_command
@click.option("--plot", type=Path, help="Also measure the miss rates, and draw all into this file.")
@rehearse_option
def main(plot: Path | None, rehearse: bool) -> Iterator[Figure]:
    """Measures HiSparse on the GPU if there is one, and otherwise on the CPU."""
    logs.configure("benchmark", "warning")
    sizes = REHEARSAL if rehearse else GPU if torch.cuda.is_available() else CPU
    where = REHEARSAL_SETTINGS if rehearse else {}
    settings = worker_settings(
        max_running_requests=max(sizes.concurrencies), disable_radix_cache=True, **where
    )
    yield from capacity()
    bench = HiSparseBenchmark(settings, sizes)
    if sizes is not GPU:
        click.echo("On a CPU both tiers are the same memory: the device's is only a budget.")
    yield from bench.throughput()
    if plot:
        yield from bench.miss_rates()
        save_plot(bench, plot)


if __name__ == "__main__":
    main()
