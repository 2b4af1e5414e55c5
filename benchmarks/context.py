"""Measures what a long context costs in decode speed and in memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from statistics import median
from typing import Any

import click
import numpy as np
import torch

from baton.cache.indexer_format import IndexerCodec
from baton.cache.manager import KVCacheManager
from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.cpu.roofline import measure_matmul_flops, measure_read_bandwidth
from baton.kernels.interface import IndexerSelection, Ops
from baton.kernels.reference.indexer_quantization import (
    dequantize_keys,
    indexer_scores,
    quantize_keys,
)
from baton.models.config import ModelConfig, with_indexer_format
from baton.models.loading.tensors import RandomTensorSource
from baton.startup.memory_plan import MemoryPlan
from baton_common import logs
from baton_common.settings import WorkerSettings
from benchmarks.decode_worker import DecodeWorker
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.model_loading import config_of, kv_groups_of, load_bf16
from benchmarks.ranks import REHEARSAL_SETTINGS, worker_settings
from benchmarks.shapes import Shape

_GIB = 2**30
_RATIOS = 0.1, 0.2, 0.5, 1, 2, 5

# The family's defaults are the other sizes of DeepSeek-V4-Flash.
V4_FLASH: Shape = {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
# This has DeepSeek V4's real window, KV row width, indexer and top-k, but only 8 narrow layers with
# 32 experts.
SMALL_V4: Shape = {
    "model_type": "deepseek_v4",
    "vocab_size": 16_384,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "compress_ratios": [4, 128] * 4,
    "num_attention_heads": 16,
    "q_lora_rank": 256,
    "o_groups": 2,
    "o_lora_rank": 512,
    "n_routed_experts": 32,
    "moe_intermediate_size": 512,
}
TINY_V4: Shape = SMALL_V4 | {
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 4],
    "sliding_window": 8,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "hc_sinkhorn_iters": 1,
    **dict.fromkeys(["num_attention_heads", "index_n_heads", "index_topk", "hc_mult"], 2),
    **dict.fromkeys(["hidden_size", "head_dim", "index_head_dim", "moe_intermediate_size"], 16),
    **dict.fromkeys(["q_lora_rank", "o_lora_rank"], 16),
}
GEMMA_27B: Shape = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
}


@dataclass(frozen=True)
class ContextSizes:
    """The model's shape, the context lengths to try, and how long to time each."""

    shape: Shape
    contexts: tuple[int, ...]
    steps: int
    rounds: int
    formats: tuple[str, ...] = "auto", "fp8", "fp4"  # values of `--indexer-cache-dtype`
    # Each model's indexer heads, its top-k, and its keys at a context of 128K.
    indexers: tuple[tuple[str, int, int, int], ...] = (
        ("V4", 64, 512, 2**15),
        ("V3.2", 64, 2048, 2**17),
    )


def flash_layers(count: int) -> Shape:
    """Returns some of V4-Flash's 43 layers, which read as many bytes for a token as they do there.

    They have their share of the vocabulary, and 8 experts, of which a token still uses 6.
    """
    return V4_FLASH | {
        "num_hidden_layers": count,
        "compress_ratios": [4, 128] * (count // 2),
        "vocab_size": 3072 * count,
        "n_routed_experts": 8,
        "num_hash_layers": 0,
    }


CPU = ContextSizes(flash_layers(4), (4096, 131_072, 921_600), 5, 13)
GPU = ContextSizes(flash_layers(8), (4096, 131_072, 921_600), 200, 5)
REHEARSAL = ContextSizes(
    TINY_V4 | {"index_head_dim": 32}, (16, 48), 2, 1, ("fp4",), (("V4", 4, 32, 256),)
)


class _OneScan:
    """An `Ops` wrapper in which only the first indexer scans, and the others reuse its result."""

    def __init__(self, step: Ops) -> None:
        self._step = step
        self._selections: list[IndexerSelection] = []

    def indexer_topk(self, *arguments: Any) -> IndexerSelection:
        if not self._selections:
            self._selections.append(self._step.indexer_topk(*arguments))
        return self._selections[0]

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._step, operation)


def compressed(settings: WorkerSettings, sizes: ContextSizes) -> Iterator[Figure]:
    """Times one request's decode steps at each context, for each format of the indexer's keys."""
    longest = max(sizes.contexts) + sizes.steps + 256
    settings = settings.model_copy(update={"max_total_tokens": longest})
    backend, model = load_bf16(settings, config_of(sizes.shape), RandomTensorSource(), longest)
    roofline = None
    if isinstance(backend, CpuBackend) and sizes is not REHEARSAL:
        roofline = measure_read_bandwidth()[0], measure_matmul_flops()
    configs = {name: with_indexer_format(model.config, name) for name in sizes.formats}
    decoders = {
        (name, wrap): DecodeWorker(
            settings, backend, replace(model, config=config), config, longest, wrap
        )
        for name, config in configs.items()
        for wrap in (None, _OneScan)
    }
    short, long = sizes.contexts[0], sizes.contexts[-1]
    times = defaultdict(list)
    for _ in range(sizes.rounds):  # all runs take turns, since a machine's speed can drift
        for (name, wrap), decoder in decoders.items():
            for n in [long] if wrap else sizes.contexts:
                times[name, wrap, n].append(decoder.run(n, sizes.steps).step_seconds)

    for name, config in configs.items():
        step = {n: median(times[name, None, n]) for n in sizes.contexts}
        for n in sizes.contexts:
            detail = f"{step[n] * 1e3:.3f} ms a step"
            yield Figure(f"V4 decode, {name} keys, at {n:,}", 1 / step[n], " tok/s", detail)
        most = 10 if backend.device.type == "cuda" and name == "fp4" else None
        loss = 100 * (1 - step[short] / step[long])
        yield Figure(f"Speed lost, {name} keys", loss, "%", backend.description, most=most)
        saved = np.median(np.subtract(times[name, None, long], times[name, _OneScan, long]))
        scan = float(saved) / (sizes.shape["compress_ratios"].count(4) - 1)
        detail = f"with its top-k; {_describe_floor(config, long, *roofline)}" if roofline else ""
        yield Figure(f"One layer's scan of {name} keys at {long:,}", scan * 1e3, " ms", detail)


def _describe_floor(config: ModelConfig, context: int, bandwidth: float, flops: float) -> str:
    """A scan must read its keys, and must multiply each of them by every head."""
    (group,) = (each for each in kv_groups_of(config, 16) if each.name == "index")
    num_keys, heads = context // group.tokens_per_row, dict(config)["index_n_heads"]
    reading = num_keys * group.row_bytes / group.num_layers / bandwidth
    multiplying = 2 * num_keys * heads * group.num_features / flops
    return (
        f"floors of {reading * 1e3:.2f} ms at {bandwidth / 1e9:.0f} GB/s, and "
        f"{multiplying * 1e3:.2f} ms at bfloat16's {flops / 1e9:.0f} GFLOP/s"
    )


def selection(_: WorkerSettings, sizes: ContextSizes) -> Iterator[Figure]:
    """Counts the selected rows that quantizing changes, for normal keys, queries and weights.

    Such scores have no structure, so many rows are close to the last selected one.
    """
    generator = torch.Generator().manual_seed(0)
    noise = partial(torch.randn, generator=generator)
    for model, heads, top_k, num_keys in sizes.indexers:
        keys, q, weights = noise(num_keys, 128), noise(16, heads * 128), noise(16, heads)
        best = indexer_scores(q, weights, keys, None).topk(top_k).indices
        for codec in IndexerCodec("fp8", 128), IndexerCodec("fp4", 128):
            stored = dequantize_keys(quantize_keys(keys, codec), codec)
            scores = indexer_scores(q, weights, stored, codec)
            is_lost = scores.gather(1, best) < scores.topk(top_k).values[:, -1:]
            lost, of_best = (
                100 * is_lost[:, :n].float().mean().item() for n in (top_k, top_k // 4)
            )
            detail = f"of {top_k} from {num_keys:,} normal keys; {of_best:.2f}% of the best quarter"
            yield Figure(f"{model}'s selected rows that {codec.name} changes", lost, "%", detail)


def windowed(settings: WorkerSettings, _: ContextSizes) -> Iterator[Figure]:
    """Counts the tokens that fit with sliding windows. It needs no weights and no device."""
    groups = kv_groups_of(config_of(GEMMA_27B), settings.page_size)
    all_full = [replace(group, spec=FullAttentionSpec()) for group in groups]
    for length in 1024, 8192, 32_768:
        ours, theirs = (tokens_that_fit(each, 40 * _GIB, length) for each in (groups, all_full))
        best, ratio = max((tokens_that_fit(groups, 40 * _GIB, length, r), r) for r in _RATIOS)
        detail = (
            f"in 40 GiB: {ours / theirs:.1f}x the {theirs:,} with every layer's full KV; "
            f"{best:,} with --state-memory-ratio {ratio}"
        )
        yield Figure(f"Gemma 3 27B, in requests of {length}", ours, " tokens", detail)


def tokens_that_fit(
    groups: Sequence[KVCacheGroup], room: int, length: int, ratio: float | None = None
) -> int:
    settings = worker_settings(mem_fraction_static=1, state_memory_ratio=ratio)
    gpu = torch.device("cuda")
    free = room + settings.staging_bytes(on_gpu=True)
    plan = MemoryPlan(
        settings=settings, device=gpu, kv_groups=groups, context_length=length, free_bytes=free
    )
    pools = plan.pool_sizes(plan.max_total_tokens())
    cache = KVCacheManager(groups, pools.tokens, pools.pages)
    prompt = np.zeros(length, np.int32)
    tries = (
        cache.reserve(prompt, "", length, 0, max_length=length, external_kv=True) for _ in count()
    )
    return length * len(list(takewhile(bool, tries)))


SECTIONS = {"compressed": compressed, "selection": selection, "windowed": windowed}


@benchmark_command
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@rehearse_option
def main(sections: list[str], rehearse: bool) -> Iterator[Figure]:
    """Runs the given sections, or all of them, on the GPU if there is one."""
    logs.configure("benchmark", "info")
    sizes = REHEARSAL if rehearse else GPU if torch.cuda.is_available() else CPU
    where = REHEARSAL_SETTINGS if rehearse else {}
    settings = worker_settings(
        max_running_requests=1, chunked_prefill_size=1, disable_radix_cache=True, **where
    )
    for section in sections or SECTIONS:
        yield from SECTIONS[section](settings, sizes)


if __name__ == "__main__":
    main()
