"""The headline figures of a `baton serve` on one GPU, measured through its router.

The tokens come over the workers' real gRPC streams, and every prompt is handed off.
"""

import asyncio
import shutil
import subprocess
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import mean, median
from threading import Thread
from time import perf_counter
from typing import Any

import numpy as np
import torch

from baton.models.config import ModelConfig
from baton_loadtest.client import BenchClient, connect
from benchmarks.figures import Figure
from benchmarks.gpu import GpuSizes, prefill_flops
from benchmarks.serving import fetch_json

_GREEDY = {"temperature": 0}
_PENALIZED = {"temperature": 1, "top_k": 50, "top_p": 0.9, "frequency_penalty": 0.5}
_SAMPLE_MS = 100


@dataclass(frozen=True)
class GpuLimits:
    """What the GPU can do at most, as `device_timing` measures it."""

    bandwidth: float  # in bytes per second
    matmul_rate: float  # in FLOP per second


@dataclass(frozen=True)
class _Stream:
    sent: float
    times: Sequence[float]  # when each token arrived


def measure(url: str, config: ModelConfig, sizes: GpuSizes, limits: GpuLimits) -> Iterator[Figure]:
    """Yields the figures of the cluster at `url`, which has one prefill and one decode worker."""
    workers = fetch_json(f"{url}/workers")["workers"]
    backend = next(each["backend"] for each in workers if each["role"] == "decode")
    yield Figure("Copy bandwidth", limits.bandwidth / 1e9, " GB/s", "bytes read and written")
    yield Figure("Matmul rate", limits.matmul_rate / 1e12, " TFLOP/s", backend)
    random = np.random.default_rng(0)

    def run(batch: int, prompt: int, output: int, sampling: dict[str, Any]) -> list[_Stream]:
        prompts = random.integers(config.vocab_size, size=(batch, prompt)).tolist()
        return asyncio.run(_generate(url, prompts, output, sampling))

    paces = {}
    for batch in sizes.batches:
        # The first requests must still decode when the last has been handed off.
        output = sizes.steps * (1 if batch == 1 else 6)
        prompt = max(2, sizes.context - output // 2)
        with _sampled_utilization() as samples:
            streams = run(batch, prompt, output, _GREEDY)
        paces[batch], begin, end, num_generated = _steady_decode(streams)
        floor = _step_bytes(config, batch * (prompt + num_generated)) / limits.bandwidth
        detail = f"{paces[batch] * 1e3:.2f} ms a token, {batch / paces[batch]:,.0f} tokens/s"
        name = f"Streamed decode over its floor, batch {batch}"
        yield Figure(name, paces[batch] / floor, "x", detail, most=1.3)
        # The driver reports the share of the last 1/6 to 1 s in which a kernel was running.
        if busy := [percent for at, percent in samples if begin + 1 < at < end]:
            name = f"GPU idle with gRPC streams, batch {batch}"
            yield Figure(name, 100 - mean(busy), "%", f"{len(busy)} samples of nvidia-smi", most=3)
    pace = _steady_decode(run(batch, prompt, output, _PENALIZED))[0]
    name = f"Top-k, top-p and a penalty, batch {batch}"
    yield Figure(name, pace / paces[batch], "x", f"{pace * 1e3:.2f} ms a token, against greedy")

    def ttft(prompt: int) -> float:
        streams = [run(1, prompt, 2, _GREEDY)[0] for _ in range(4)][1:]
        return median(each.times[0] - each.sent for each in streams)

    seconds = ttft(sizes.prompt)
    share = 100 * prefill_flops(config, sizes.prompt) / seconds / limits.matmul_rate
    name = f"TTFT of {sizes.prompt} tokens, of the matmul rate"
    yield Figure(name, share, "%", f"{seconds * 1e3:.1f} ms", least=70)
    yield Figure(f"TTFT of {sizes.short_prompt} tokens", ttft(sizes.short_prompt) * 1e3, " ms")


async def _generate(
    url: str, prompts: list[list[int]], output: int, sampling: dict[str, Any]
) -> list[_Stream]:
    async def stream(client: BenchClient, prompt: list[int]) -> _Stream:
        params = sampling | {"max_new_tokens": output, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": params, "stream": True}
        times: list[float] = []
        sent = perf_counter()
        async for event in client.post("generate", body):
            times += [perf_counter()] * (event["meta_info"]["completion_tokens"] - len(times))
        return _Stream(sent, times)

    async with connect(url, None) as client:
        return await asyncio.gather(*(stream(client, prompt) for prompt in prompts))


def _steady_decode(streams: Sequence[_Stream]) -> tuple[float, float, float, float]:
    """Looks at the time in which all streams decode, after the last handoff.

    Returns the seconds between a stream's tokens, the start and the end of that time, and the mean
    length of the outputs halfway through it.
    """
    begin, end = max(each.times[1] for each in streams), min(each.times[-1] for each in streams)
    first, last = (mean(bisect_right(each.times, at) for each in streams) for at in (begin, end))
    if last <= first:
        raise RuntimeError("some requests had finished before all had been handed off")
    return (end - begin) / (last - first), begin, end, (first + last) / 2


def _step_bytes(config: ModelConfig, context_tokens: float) -> float:
    """Returns the bytes of weights and KV that a decode step of a 16-bit Llama reads."""
    hidden, keys = config.hidden_size, config.num_key_value_heads * config.head_dim
    queries = config.num_attention_heads * config.head_dim
    layer = hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    layer_with_kv = layer + 2 * keys * context_tokens
    return 2 * (config.num_hidden_layers * layer_with_kv + hidden * config.vocab_size)


@contextmanager
def _sampled_utilization() -> Iterator[list[tuple[float, int]]]:
    """Yields a list that afterwards holds the GPU's utilization in percent, with the times."""
    samples: list[tuple[float, int]] = []
    if not (torch.cuda.is_available() and shutil.which("nvidia-smi")):
        yield samples
        return
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = (
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        f"--loop-ms={_SAMPLE_MS}",
    )
    with subprocess.Popen(
        ["nvidia-smi", gpu, *query], stdout=subprocess.PIPE, text=True
    ) as process:

        def read() -> None:
            assert process.stdout
            samples.extend((perf_counter(), int(x)) for x in process.stdout if x.strip().isdigit())

        reader = Thread(target=read)
        reader.start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()
