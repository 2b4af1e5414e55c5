"""Measures the CPU time that a worker spends on a decode step, apart from the model.

The scheduler, the cache, the threads and the gRPC stream are the real ones, and the router's side
runs in another process. Each figure is the worker's CPU time on all its threads, while the batch is
full. The device is a stand-in that only takes time, as a small model or a fast GPU would.

With `--speculation`, each batch also runs with drafters, on made-up answers that seldom or mostly
repeat earlier tokens. Those rows show what drafting costs the host, not what a real model gains.
"""

import asyncio
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import click
import numpy as np
import uvloop

from baton.cache.manager import KVCacheManager
from baton.engine.executor import Checksums, LocalRankExecutor, StagingExtent
from baton.engine.loop import Engine
from baton.scheduler.events import SchedulerEvent, StepMeasured
from baton.scheduler.plan import Plan, StepResult
from baton.scheduler.proposer import Proposer
from baton.scheduler.scheduler import Scheduler
from baton.speculative.acceptance import AcceptanceProposer
from baton.speculative.ngram_proposer import NgramProposer
from baton.transfer.agent import KVTransferAgent
from baton.transfer.staging import StagingRing
from baton.worker.core import WorkerCore
from baton.worker.service import PeerDialer, WorkerService
from baton_common.grpc_server import bind_grpc_port, new_grpc_server
from baton_common.settings import WorkerSettings
from baton_common.step_cost import StepCost
from baton_proto import rpc
from baton_proto.v1.worker_pb2 import CommandBatch, Sampling, Submit, WorkerInfo
from baton_proto.v1.worker_pb2_grpc import WorkerStub, add_WorkerServicer_to_server
from benchmarks.figures import Figure, benchmark_command
from benchmarks.shapes import TINY, kv_of

TARGET_BATCH, TARGET_MS = 256, 3
PROMPT, PAGE, VOCABULARY, STOP = 128, 16, 49152, 0
MAX_STEPS = 320
COST = StepCost(6e-3, 20e-6, 0, 0, 0)  # of the device; a draft costs as much as a span
DRAFT_MODEL_SHARE = 0.05
# Each token of the text repeats the one this far before it, with the chance of its kind of text.
DISTANCE, REPEAT_CHANCES = 100, {"prose": 0.15, "editing": 0.95}
_TOKEN = "benchmark"


@dataclass(frozen=True)
class HostCase:
    """A drafter, and the text that it meets."""

    algorithm: str = "none"
    text: str = "prose"
    max_running: int = TARGET_BATCH  # drafts get the logits rows that the batch leaves of these

    def __str__(self) -> str:
        return "" if self.algorithm == "none" else f"{self.algorithm}, {self.text}, "

    def create_proposer(self, settings: WorkerSettings) -> Proposer | None:
        if self.algorithm == "NEXTN":
            return AcceptanceProposer(settings, DRAFT_MODEL_SHARE)
        return NgramProposer(settings) if self.algorithm == "NGRAM" else None


class Launch(NamedTuple):
    """The totals at the launch of a step."""

    cpu_seconds: float  # of the process, less the stand-in's own
    seconds: float
    num_tokens: int


class NullRunner:
    """A model runner that reads its samples from a text, and stops after `steps` full steps.

    A request's seed is where its prompt starts in the text. The draft model is right about the
    tokens that repeat earlier ones.
    """

    def __init__(self, text: Sequence[int], batch: int, steps: int) -> None:
        self.launches: list[Launch] = []  # of the steps with a full batch
        self._text, self._batch, self._steps = text, batch, steps
        self._positions: dict[int, int] = {}  # of each request's next token, in the text
        self._num_tokens, self._own_seconds, self._busy_until = 0, 0.0, 0.0

    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        start = time.thread_time()
        num_samples = len([span for span in plan.spans if span.samples_token])
        if len(self.launches) > self._steps + 1:
            counts = [(0, 0) for span in plan.spans if span.drafts]
            result = StepResult([STOP] * num_samples, [None] * num_samples, draft_counts=counts)
        else:
            if num_samples == self._batch:
                cpu_seconds = time.process_time() - self._own_seconds
                self.launches.append(Launch(cpu_seconds, time.monotonic(), self._num_tokens))
            result = self._sample(plan)
        self._num_tokens += len(result.tokens)
        lengths = [length for length, _ in result.draft_counts]
        seconds = COST.decode_seconds(num_samples + sum(lengths), 0)
        if any(span.drafts and not span.drafts.tokens for span in plan.spans):
            seconds += max(lengths) * DRAFT_MODEL_SHARE * COST.decode_seconds(num_samples, 0)
        end = self._busy_until = max(self._busy_until, time.monotonic()) + seconds
        self._own_seconds += time.thread_time() - start

        def wait() -> StepResult:
            time.sleep(max(0, end - time.monotonic()))
            return result

        return wait

    def gather(self, extents: Sequence[StagingExtent]) -> Checksums:
        return []

    scatter = gather

    def _sample(self, plan: Plan) -> StepResult:
        text, positions, counts = self._text, self._positions, []
        tokens: list[int] = []
        for request in plan.new_requests:
            positions[request.req_index] = request.sampling.seed + len(request.tokens)
        for span in plan.spans:
            start = end = positions[span.req_index]
            if span.drafts:
                drafts = span.drafts.tokens or text[start - DISTANCE : start]
                while end - start < span.drafts.max_tokens and drafts[end - start] == text[end]:
                    end += 1
                counts.append((span.drafts.max_tokens, end - start))
            positions[span.req_index] = end = end + span.samples_token
            tokens += text[start:end]
        return StepResult(tokens, [None] * len(tokens), draft_counts=counts)


class KnownCostScheduler(Scheduler):
    """Plans with the stand-in's true cost, so that noise does not change the plans."""

    def handle(self, event: SchedulerEvent) -> None:
        super().handle(
            StepMeasured(event.seconds, COST) if isinstance(event, StepMeasured) else event
        )


def make_text(kind: str, length: int) -> list[int]:
    """Returns tokens that are as unevenly frequent as words, and in part repeat earlier ones."""
    random = np.random.default_rng(0)
    text: list[int] = (1 + random.zipf(1.1, length) % (VOCABULARY - 1)).tolist()
    for n in np.flatnonzero(random.random(length - DISTANCE) < REPEAT_CHANCES[kind]):
        text[n + DISTANCE] = text[n]
    return text


async def serve(case: HostCase, batch: int, steps: int, routers: Executor) -> list[Launch]:
    """Returns the launches at the start and at the end of `steps` steps with a full batch."""
    settings = WorkerSettings.model_validate(
        {
            "model_path": "none",
            "role": "unified",
            "max_running_requests": max(batch, case.max_running),
            "speculative_algorithm": case.algorithm,
        }
    )
    chunk, proposer = settings.max_prefill_tokens(on_gpu=True), case.create_proposer(settings)
    # The first requests decode while the last are still prefilling, so they need extra tokens.
    answer = steps + PAGE + 2 * batch * (PROMPT + PAGE) // chunk
    answer *= 1 + settings.speculative_num_draft_tokens * bool(proposer)
    length = PROMPT + 2 * PAGE + answer
    group = kv_of(TINY | {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 64}, PAGE)
    cache = KVCacheManager([group], 2 * batch * length)
    text = make_text(case.text, batch * PROMPT + length)
    runner = NullRunner(text, batch, steps)
    executor = LocalRankExecutor(runner, is_synchronous=False)
    engine = Engine(KnownCostScheduler(cache, settings, chunk, proposer=proposer), executor)
    info = WorkerInfo(context_length=length, pool_tokens=cache.capacity, vocab_size=VOCABULARY)
    agent = KVTransferAgent(
        info.id, "", engine, engine.clock, StagingRing(0), [], PeerDialer(_TOKEN), timeout=1
    )
    core = WorkerCore(info, engine, agent, settings.handoff_lease)

    server = new_grpc_server(rpc.INTERNAL_MESSAGE_BYTES)
    add_WorkerServicer_to_server(WorkerService(core, _TOKEN), server)
    port = bind_grpc_port(server, "127.0.0.1", 0)
    await server.start()
    gc.freeze()  # as a worker does once it has loaded
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(core.run())
        await asyncio.wrap_future(routers.submit(route, port, text, batch, answer))
        running.cancel()
    await server.stop(None)
    executor.close()
    return [runner.launches[1], runner.launches[steps + 1]]


def route(port: int, text: Sequence[int], batch: int, answer: int) -> None:
    """Plays the router for `batch` requests, until all have finished."""
    commands = CommandBatch()
    for index in range(batch):  # Varied lengths spread the page allocations over the steps.
        start = index * PROMPT
        prompt = np.array(text[start : start + PROMPT + index % PAGE], "<i4").tobytes()
        greedy = Sampling(top_p=1, repetition_penalty=1, stop_tokens=[STOP], seed=start)
        submit = Submit(tokens=prompt, max_tokens=answer, sampling=greedy, cache_salt=str(index))
        commands.commands.add(attempt_id=f"{index:016x}", submit=submit)

    async def listen() -> None:
        num_finished = 0
        async with (
            rpc.channel(f"127.0.0.1:{port}") as channel,
            rpc.open_stream(WorkerStub(channel).Attach, _TOKEN) as stream,
        ):
            await stream.send(commands)
            last_heartbeat = time.monotonic()
            while num_finished < batch:
                outputs = (await stream.receive()).outputs
                if errors := [output.error for output in outputs if output.error]:
                    raise RuntimeError(errors[0])
                num_finished += sum(bool(output.finish) for output in outputs)
                if time.monotonic() > last_heartbeat + 0.4:  # The worker drops a silent router.
                    await stream.send(CommandBatch())
                    last_heartbeat = time.monotonic()

    uvloop.run(listen())


def drafting_cases(batch: int) -> list[HostCase]:
    """Returns the cases with a drafter. A batch that fills the default limit gets a higher one."""
    is_full = batch >= TARGET_BATCH
    limit = 4 * batch if is_full else TARGET_BATCH
    cases = [HostCase(name, text, limit) for name in ("NGRAM", "NEXTN") for text in REPEAT_CHANCES]
    return [HostCase("NGRAM", "editing"), *cases] if is_full else cases


def figures(batches: Sequence[int], tokens: int, *, speculation: bool = False) -> Iterator[Figure]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as routers:
        routers.submit(int).result()  # The process must start before gRPC has threads.
        for batch in batches:
            steps, rates = min(MAX_STEPS, PAGE * max(1, tokens // (batch * PAGE))), []
            for case in [HostCase(), *(drafting_cases(batch) if speculation else ())]:
                first, last = uvloop.run(serve(case, batch, steps, routers))
                cpu_seconds, seconds, num_tokens = np.subtract(last, first).tolist()
                rates.append(num_tokens / seconds)
                detail = f"{1e6 * cpu_seconds / num_tokens:.1f} us a token"
                if case.algorithm != "none":
                    detail += (
                        f", {num_tokens / steps / batch:.2f} tokens a span"
                        f", {rates[-1] / rates[0]:.3f}x the rate"
                        f", {max(batch, case.max_running) - batch} spare rows"
                    )
                yield Figure(
                    f"host time of a step, {case}batch {batch}",
                    1000 * cpu_seconds / steps,
                    " ms",
                    detail,
                    most=TARGET_MS if batch == TARGET_BATCH else None,
                )


@benchmark_command
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=[256, 2560])
@click.option("--tokens", default=250_000, help="The most tokens to decode at each batch size.")
@click.option("--speculation", is_flag=True, help="Also run each batch size with drafters.")
def main(batches: Sequence[int], tokens: int, speculation: bool) -> Iterator[Figure]:
    """Measures a worker's host time for a decode step at each batch size."""
    yield from figures(batches, tokens, speculation=speculation)


if __name__ == "__main__":
    main()
