"""Compares routers' hit rates and TTFT, on documents that fit only in all four pools together."""

import asyncio
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from random import Random
from statistics import median, quantiles

import click

from baton.cluster.ports import reserve
from baton_common.errors import StartupError
from baton_loadtest.client import RequestResult, connect
from baton_loadtest.workloads import random_words
from benchmarks.figures import Figure, benchmark_command
from benchmarks.serving import SMOL, serve

WORKERS, DOCUMENTS, QUESTIONS, CLIENTS = 4, 28, 10, 4
DOCUMENT, QUESTION, ANSWER = 256, 8, 2
# A pool holds eight documents with a few questions each. A worker's even share is seven.
POOL = 2304
EACH_WORKER = "--max-total-tokens", POOL, "--cpu-threads", 1


def prompts(seed: int) -> list[str]:
    random = Random(seed)
    documents = [random_words(random, DOCUMENT) for _ in range(DOCUMENTS)]
    asked = ["".join(each + random_words(random, QUESTION)) for each in documents * QUESTIONS]
    return random.sample(asked, len(asked))


async def play(url: str, model: str, seed: int) -> tuple[float, float]:
    """Runs the workload, and returns the hit rate in percent and the p90 TTFT in milliseconds."""
    unsent = iter(prompts(seed))
    async with connect(url, None) as client:
        if not await client.flush_cache():
            raise click.ClickException(f"{url} did not empty its caches")

        async def ask() -> list[RequestResult]:
            return [await client.complete(model, prompt, ANSWER) for prompt in unsent]

        lists = await asyncio.gather(*(ask() for _ in range(CLIENTS)))
    results = [result for each in lists for result in each]
    if errors := [result.error for result in results if result.error]:
        raise click.ClickException(f"{len(errors)} requests failed: {errors[0]}")
    cached = sum(each.cached_tokens or 0 for each in results)
    hits = cached / sum(each.prompt_tokens for each in results)
    return 100 * hits, 1e3 * quantiles([each.token_times[0] for each in results], n=10)[-1]


def compare(urls: Mapping[str, str], model: str, repeats: int) -> Iterator[Figure]:
    """Runs each URL in turn, with new documents in each repeat. The first URL is the baseline."""
    runs = defaultdict(list)
    for seed in range(repeats):
        for name, url in urls.items():
            runs[name].append(asyncio.run(play(url, model, seed)))
    ours = median(hits for hits, _ in runs[next(iter(urls))])
    for name, results in runs.items():
        hits, ttfts = zip(*results, strict=True)
        detail = (
            f"{ours / median(hits):.2f}x for cache_aware; p90 TTFT {median(ttfts):.0f} ms "
            f"({min(ttfts):.0f} to {max(ttfts):.0f})"
        )
        yield Figure(f"Hit rate, {name}", median(hits), "%", detail)


def policies(model: str, repeats: int) -> Iterator[Figure]:
    """Compares Baton's policies on four prefill workers, without prefix fetches from peers."""
    layout = "--prefill", WORKERS, "--disaggregate", "always"
    flags = "--model", model, *layout, "--disable-peer-pulls", *EACH_WORKER
    with ExitStack() as stack:
        urls = {
            policy: stack.enter_context(serve([*flags, "--router-policy", policy])).url
            for policy in ("cache_aware", "round_robin")
        }
        yield from compare(urls, model, repeats)


def against_sglang(model: str, repeats: int, python: Path) -> Iterator[Figure]:
    """Compares Baton with four unified workers to sglang-router over four one-worker servers."""
    flags = "--model", model, *EACH_WORKER
    with ExitStack() as stack:
        urls = {"cache_aware": stack.enter_context(serve([*flags, "--unified", WORKERS])).url}
        servers = [stack.enter_context(serve([*flags, "--unified", 1])).url for _ in range(WORKERS)]
        for threshold in 64, 2:
            name = f"sglang-router, balancing from {threshold}"
            urls[name] = stack.enter_context(_sglang_router(python, servers, threshold))
        yield from compare(urls, model, repeats)


@contextmanager
def _sglang_router(python: Path, servers: Sequence[str], threshold: int) -> Iterator[str]:
    with ExitStack() as held:
        port, metrics = (reserve(held, "127.0.0.1") for _ in range(2))
    command = [
        *(python, "-m", "sglang_router.launch_router", "--policy", "cache_aware"),
        *("--host", "127.0.0.1", "--port", port, "--log-level", "error"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics),
        *("--balance-abs-threshold", threshold, "--worker-urls", *servers),
    ]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while asyncio.run(_healthy_workers(url)) < len(servers):
                if process.poll() is not None:
                    raise click.ClickException(f"sglang-router ended with {process.returncode}")
                time.sleep(0.5)
            yield url
        finally:
            process.kill()


async def _healthy_workers(url: str) -> int:
    async with connect(url, None) as client:
        with suppress(StartupError):
            listed = await client.get("workers") or {}
            return sum(worker["is_healthy"] for worker in listed.get("workers", []))
    return 0


@benchmark_command
@click.option("--model", default=SMOL)
@click.option("--repeats", default=3)
@click.option("--sglang-python", type=Path, help="Compare with the sglang-router that it has.")
def main(model: str, repeats: int, sglang_python: Path | None) -> Iterator[Figure]:
    """Compares `cache_aware` routing with round robin, or with sglang-router."""
    if sglang_python:
        return against_sglang(model, repeats, sglang_python)
    return policies(model, repeats)


if __name__ == "__main__":
    main()
