"""Measures how CPU time and memory grow when a size is multiplied by ten.

Each figure is the ratio of the two costs. Its target is twice the ratio of an ideal implementation.
That leaves room for noise and for the processor's caches, but not for a cost of higher order.
"""

import asyncio
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from typing import TypeVar

import click
import numpy as np

from baton.cache.manager import KVCacheManager
from baton.cache.pool import Ints
from baton_common.settings import FrontendSettings
from baton_loadtest.client import connect
from baton_loadtest.workloads import random_words
from baton_proto.v1.worker_pb2 import Sampling, WorkerInfo, WorkerReport
from baton_router.routing.interface import GenerationRequest
from baton_router.routing.placement import Placer
from baton_router.routing.prefix_index import HashedPrompt, PrefixIndex
from baton_router.routing.worker_handle import WorkerHandle
from benchmarks.figures import Figure, benchmark_command
from benchmarks.serving import MIB, RunningServer, anonymous_bytes, cpu_seconds, serve, tiny_model
from benchmarks.shapes import TINY, kv_of

T = TypeVar("T")

TIMES, SLACK = 10, 2
CONSTANT, LINEAR, QUADRATIC = 1, TIMES, TIMES**2
USUAL = {"prompt": 1000, "streams": 32, "tree": 1000, "index": 1000, "workers": 8}
# The number of prompts that are sent at the larger size, and the output tokens of each stream.
PROMPTS, ANSWER = 12, 200
SEQUENCE, PROBES, REPEATS = 128, 200, 5


@dataclass(frozen=True)
class Cost:
    """A measured cost, with the growth that its work makes unavoidable."""

    amount: float
    unit: str
    needed: float  # the factor by which an ideal implementation's cost grows at ten times the size


Costs = dict[str, Cost]


def compare(part: str, size: int, measure: Callable[[int], Costs]) -> Iterator[Figure]:
    usual, large = measure(size), measure(TIMES * size)
    for name, cost in large.items():
        before = usual[name].amount
        detail = f"needs {cost.needed:g}x; {before:,.2f} to {cost.amount:,.2f} {cost.unit}"
        ratio = cost.amount / before if before > 0 else float("nan")
        label = f"{part} {size:,}: {name}"
        yield Figure(label, ratio, "x", detail, most=SLACK * cost.needed)


# These parts run through a real router, prefill worker and decode worker, and always hand off.


def prompt(usual: int) -> Iterator[Figure]:
    """Sends one new prompt at a time. Only prefill's attention may grow quadratically."""

    def measure(server: RunningServer, length: int) -> Costs:
        rounds = PROMPTS * TIMES * usual // length
        return _measure_serving(server, rounds, 1, length, 2, {"prefill-0": QUADRATIC})

    return _on_a_cluster("Prompt of", usual, measure, ["--context-length", TIMES * usual + 16])


def streams(usual: int) -> Iterator[Figure]:
    def measure(server: RunningServer, at_once: int) -> Costs:
        return _measure_serving(server, TIMES * usual // at_once, at_once, 32, ANSWER, {})

    most = TIMES * usual
    flags = "--max-running-requests", most, "--max-queued-requests", most
    return _on_a_cluster("Streams", usual, measure, [*flags, "--max-total-tokens", 512 * most])


def _on_a_cluster(
    part: str, usual: int, measure: Callable[[RunningServer, int], Costs], flags: Sequence[object]
) -> Iterator[Figure]:
    """Measures each size on a new cluster, because a process keeps the memory that it frees."""

    def afresh(size: int) -> Costs:
        with tiny_model() as model, serve([*model, *flags, "--disaggregate", "always"]) as server:
            asyncio.run(_send_requests(server, 8, 1, 16, 2))  # Touches every staging buffer.
            return measure(server, size)

    return compare(part, usual, afresh)


def _measure_serving(
    server: RunningServer,
    rounds: int,
    at_once: int,
    length: int,
    answer: int,
    needs: Mapping[str, int],
) -> Costs:
    """Returns each process's CPU time for one round, and the peak memory that they added."""
    busy = {name: server.process(name) for name in ("router", "prefill-0", "decode-0")}

    def clocks() -> dict[str, float]:
        prefill = busy["prefill-0"]
        loop = next(thread for thread in prefill.threads() if thread.id == prefill.pid)
        whole = {name: cpu_seconds(each) for name, each in busy.items()}
        return whole | {"prefill's event loop": loop.user_time + loop.system_time}

    async def watch() -> int:
        sizes = [sum(map(anonymous_bytes, busy.values()))]
        playing = asyncio.create_task(_send_requests(server, rounds, at_once, length, answer))
        while not playing.done():
            await asyncio.wait([playing], timeout=0.02)
            sizes.append(sum(map(anonymous_bytes, busy.values())))
        await playing
        return max(sizes) - sizes[0]

    before = clocks()
    added = asyncio.run(watch())
    costs = {
        name: Cost(1e3 * (seconds - before[name]) / rounds, "CPU ms", needs.get(name, LINEAR))
        for name, seconds in clocks().items()
    }
    return costs | {"memory": Cost(added / MIB, "MiB above idle", LINEAR)}


async def _send_requests(
    server: RunningServer, rounds: int, at_once: int, length: int, answer: int
) -> None:
    random = Random(length)
    async with connect(server.url, None) as client:
        model = await client.first_model()
        for _ in range(rounds):
            prompts = ["".join(random_words(random, length)) for _ in range(at_once)]
            for reply in await asyncio.gather(
                *(client.complete(model, p, answer) for p in prompts)
            ):
                if reply.error:
                    raise click.ClickException(reply.error)


# These parts run in this process.


def tree(usual: int) -> Iterator[Figure]:
    """Measures matches, insertions and evictions in a worker's radix tree."""

    def measure(nodes: int) -> Costs:
        sequences = _sequences(nodes)
        held = [next(sequences) for _ in range(nodes)]
        cache, size = _traced(partial(_filled, held))
        pool = cache.pools[0]

        def evict(_: Ints) -> None:
            cache.tree.evict(0, pool.num_free + pool.group.pages_for(SEQUENCE // 2))

        def once() -> dict[str, float]:
            new = [next(sequences) for _ in range(PROBES)]
            return {
                "match": _cpu_micros(lambda tokens: cache.tree.match(tokens, ""), held[-PROBES:]),
                "insert": _cpu_micros(partial(_insert, cache), new),
                "evict": _cpu_micros(evict, new),
            }

        return _fastest(once, CONSTANT) | size

    return compare("Tree of", usual, measure)


def index(usual: int) -> Iterator[Figure]:
    """Measures matches, insertions and evictions in a router's prefix index."""

    def measure(nodes: int) -> Costs:
        sequences = _sequences(nodes)
        held = [_prompt(next(sequences)) for _ in range(nodes)]
        known, size = _traced(lambda: _with_prefixes(PrefixIndex(2**24), held))

        def once() -> dict[str, float]:
            leaves = [_prompt(next(sequences)).boundary_hashes[-4:] for _ in range(PROBES)]
            return {
                "match": _cpu_micros(known.match_length, held[-PROBES:]),
                "insert": _cpu_micros(known.apply, [WorkerReport(stored=each) for each in leaves]),
                "evict": _cpu_micros(known.apply, [WorkerReport(evicted=each) for each in leaves]),
            }

        return _fastest(once, CONSTANT) | size

    return compare("Index of", usual, measure)


def workers(usual: int) -> Iterator[Figure]:
    """Measures the router's choice of a prefill and a decode worker, which examines each worker."""

    def measure(size: int) -> Costs:
        sequences = _sequences(1000)
        jobs = [GenerationRequest(next(sequences), Sampling(), ANSWER) for _ in range(PROBES)]

        def worker(number: int) -> WorkerHandle:
            role = ("prefill", "decode")[number % 2]
            info = WorkerInfo(id=f"{role}-{number}", role=role, max_queued_requests=256)
            info.pool_tokens, info.kv_bytes_per_token = 65_536, 23_040
            added = WorkerHandle(info.id, info, max_prefixes=2**20)
            _with_prefixes(added.prefix_index, [_prompt(next(sequences)) for _ in range(100)])
            return added

        handles, memory = _traced(lambda: list(map(worker, range(size))))
        placer = Placer(FrontendSettings(model_path="-"), time.monotonic)
        placer.set_workers(handles)
        place = partial(placer.place, affinity=None)
        return _fastest(lambda: {"choice": _cpu_micros(place, jobs)}, LINEAR) | memory

    return compare("Workers", usual, measure)


def _sequences(nodes: int) -> Iterator[Ints]:
    """Yields sequences that begin with one of a few documents, and end in a leaf of their own."""
    random = np.random.default_rng(0)
    documents = random.integers(49_152, size=(1 + nodes // 100, SEQUENCE // 2))
    for number in count():
        own = number + np.arange(SEQUENCE // 2)
        yield np.concatenate([random.choice(documents), own], dtype=np.int32)


def _filled(sequences: Sequence[Ints]) -> KVCacheManager:
    cache = KVCacheManager([kv_of(TINY)], (len(sequences) + PROBES) * SEQUENCE)
    for tokens in sequences:
        _insert(cache, tokens)
    return cache


def _insert(cache: KVCacheManager, tokens: Ints) -> None:
    reservation = cache.reserve(tokens, "", len(tokens), 0)
    assert reservation
    cache.tree.insert(tokens, "", reservation.block_table.pages)
    reservation.block_table.release()
    reservation.partial_pages.release()
    cache.tree.take_events()


def _prompt(tokens: Ints) -> HashedPrompt:
    return HashedPrompt.from_request(GenerationRequest(tokens, Sampling(), ANSWER))


def _with_prefixes(known: PrefixIndex, prompts: Sequence[HashedPrompt]) -> PrefixIndex:
    for each in prompts:
        known.apply(WorkerReport(stored=each.boundary_hashes))
    return known


def _traced(build: Callable[[], T]) -> tuple[T, Costs]:
    """Calls `build`, and returns its result with the memory that the result holds."""
    tracemalloc.start()
    try:
        built = build()
        return built, {"memory": Cost(tracemalloc.get_traced_memory()[0] / MIB, "MiB", LINEAR)}
    finally:
        tracemalloc.stop()


def _cpu_micros(operation: Callable[[T], object], operands: Sequence[T]) -> float:
    """Returns the mean CPU time of the operation over the operands."""
    began = time.thread_time()
    for operand in operands:
        operation(operand)
    return 1e6 * (time.thread_time() - began) / len(operands)


def _fastest(once: Callable[[], dict[str, float]], needed: float) -> Costs:
    runs = [once() for _ in range(REPEATS)]
    return {name: Cost(min(run[name] for run in runs), "µs", needed) for name in runs[0]}


PARTS = {part.__name__: part for part in (prompt, streams, tree, index, workers)}


@benchmark_command
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True, help="Default: all.")
@click.option("--scale", type=click.FloatRange(min=0.25), default=1.0, help="Multiplies the sizes.")
def main(only: Sequence[str], scale: float) -> Iterator[Figure]:
    """Measures each part at its usual size, which the row names, and at ten times that size."""
    for name in only or PARTS:
        yield from PARTS[name](round(scale * USUAL[name]))


if __name__ == "__main__":
    main()
