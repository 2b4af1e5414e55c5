"""Measures the time that the host and storage tiers save."""

import asyncio
import tempfile
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator
from random import Random
from statistics import mean, median
from time import perf_counter

import click

from baton_loadtest.client import BenchClient, connect
from benchmarks.figures import Figure, benchmark_command
from benchmarks.serving import SMOL, generate, serve

POOL, DOCUMENT = 2048, 2000
# By their last turns, the chats together need four times the KV pool.
CHATS, AT_ONCE, TURNS, OPENING, QUESTION, ANSWER = 16, 3, 6, 224, 32, 16


def _tokens(random: Random, count: int) -> list[int]:
    return random.choices(range(100, 10_000), k=count)


async def _documents(client: BenchClient, rounds: int) -> AsyncIterator[Figure]:
    """Asks about two documents that evict each other. A flush then leaves them only in storage."""
    random, seconds = Random(0), defaultdict[str, list[float]](list)
    for _ in range(rounds):
        documents = _tokens(random, DOCUMENT), _tokens(random, DOCUMENT)
        for tier in (None, "host", "storage"):
            if tier == "storage":
                await client.flush_cache()
            for document in documents:
                first, reply = await generate(client, document + _tokens(random, 8), 2)
                cached = reply["meta_info"]["cached_tokens_details"]
                assert cached[tier] > 0.95 * DOCUMENT if tier else not any(cached.values()), cached
                seconds[tier or "recomputed"].append(first)
                await asyncio.sleep(0.5)  # The writes to the tiers finish meanwhile.
    cold = median(seconds["recomputed"])
    for tier, least in (("host", 84), ("storage", None)):
        detail = f"{1000 * median(seconds[tier]):.0f} ms against {1000 * cold:.0f} ms"
        saved = 100 * (1 - median(seconds[tier]) / cold)
        yield Figure(f"A document's TTFT saved by {tier}", saved, "%", detail, least=least)


async def _chats(client: BenchClient) -> tuple[float, float, float]:
    """Runs the chats in turns, and returns the output tokens/s, the mean TTFT and the hit rate."""
    random, firsts, metas = Random(1), [], []
    waiting = deque((_tokens(random, OPENING), TURNS) for _ in range(CHATS))

    async def talk() -> None:
        while waiting:
            history, turns = waiting.popleft()
            history += _tokens(random, QUESTION)
            first, reply = await generate(client, history, ANSWER)
            firsts.append(first)
            metas.append(reply["meta_info"])
            if turns > 1:
                waiting.append((history + reply["output_ids"], turns - 1))

    began = perf_counter()
    await asyncio.gather(*(talk() for _ in range(AT_ONCE)))
    cached, asked = (sum(meta[key] for meta in metas) for key in ("cached_tokens", "prompt_tokens"))
    return len(firsts) * ANSWER / (perf_counter() - began), mean(firsts), cached / asked


async def _run(plain_url: str, tiered_url: str, rounds: int) -> list[Figure]:
    async with connect(plain_url, None) as plain, connect(tiered_url, None) as tiered:
        figures = [figure async for figure in _documents(tiered, rounds)]
        await tiered.flush_cache()
        (rate, first, hits), (old_rate, old_first, old_hits) = [
            await _chats(client) for client in (tiered, plain)
        ]
    detail = f"{rate:.1f} against {old_rate:.1f} tok/s; hits {hits:.0%} against {old_hits:.0%}"
    figures.append(Figure("Chats' throughput with tiers", rate / old_rate, "x", detail, least=2))
    detail = f"mean {1000 * first:.0f} ms against {1000 * old_first:.0f} ms"
    return [*figures, Figure("Chats' TTFT saved", 100 * (1 - first / old_first), "%", detail, 56)]


@benchmark_command
@click.option("--model", default=SMOL)
@click.option("--rounds", type=click.IntRange(min=1), default=2)
@click.argument("flags", nargs=-1)
def main(model: str, rounds: int, flags: tuple[str, ...]) -> Iterator[Figure]:
    """Sends the same requests to servers with and without tiers. FLAGS go to both."""
    common = "--model-path", model, "--max-total-tokens", POOL, "--disaggregate", "always", *flags
    with tempfile.TemporaryDirectory() as folder:
        tiers = "--enable-hierarchical-cache", "--hicache-ratio", 5
        with (
            serve(common) as plain,
            serve([*common, *tiers, "--hicache-storage", f"file://{folder}"]) as tiered,
        ):
            yield from asyncio.run(_run(plain.url, tiered.url, rounds))


if __name__ == "__main__":
    main()
