"""Times steps with drafts at Llama-3.1-8B's shape on one GPU, against steps without.

The weights are random, so nearly all drafts are rejected. That keeps the contexts of both runs
equal, and it means that these figures are costs, which say nothing of the gain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

import click

from baton.scheduler.proposer import Proposal
from baton.scheduler.request import Request
from baton.speculative.acceptance import AcceptanceProposer
from baton_common import logs
from baton_common.settings import WorkerSettings
from benchmarks import device_timing, gpu, shapes
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.ranks import worker_settings
from benchmarks.timed_engine import StepTiming, TimedEngine

DRAFTS = 4


@dataclass(frozen=True)
class SpeculationSizes:
    """The two models' shapes, and the lengths of the runs."""

    shape: shapes.Shape
    draft_shape: shapes.Shape
    contexts: tuple[int, ...]
    steps: int
    probes: gpu.GpuSizes


_LONG = {"max_position_embeddings": 65_536}
REAL = SpeculationSizes(
    shapes.LLAMA_8B | _LONG, shapes.LLAMA_1B | _LONG, (1024, 32_768), 64, gpu.REAL
)
REHEARSAL = SpeculationSizes(
    shapes.TINY, shapes.TINY | {"num_hidden_layers": 1}, (8,), 13, gpu.REHEARSAL
)


class _FixedProposer(AcceptanceProposer):
    """Proposes the same tokens in every step, as an n-gram drafter with a match would."""

    def propose(self, request: Request, max_tokens: int) -> Proposal:
        return Proposal([1] * max_tokens, [1] * max_tokens)


def verify(settings: WorkerSettings, sizes: SpeculationSizes) -> Iterator[Figure]:
    """Compares the device times of steps with and without drafts, and then the engine's paces."""
    model, proposer = TimedEngine(settings, sizes.shape), _FixedProposer(settings, model_share=0)
    for context in sizes.contexts:
        run = partial(model.run, 1, context, sizes.steps)
        plain = median(step.on_device for step in _decode_steps(run(held=True), 0))
        held = _decode_steps(run(held=True, proposer=proposer), DRAFTS)
        alone = median(step.on_device for step in held)
        name = f"{DRAFTS} drafts over a plain step, context {context}"
        detail = f"{alone * 1e3:.2f} ms against {plain * 1e3:.2f} ms, at batch 1"
        yield Figure(name, alone / plain, "x", detail, most=1.15)
        pace = _pace(_decode_steps(run(proposer=proposer), DRAFTS))
        name = f"GPU idle between such steps, context {context}"
        yield Figure(name, 100 * (1 - alone / pace), "%", f"one ends every {pace * 1e3:.2f} ms")
    gpu.refuse_fallback(settings, model)


def draft(settings: WorkerSettings, sizes: SpeculationSizes) -> Iterator[Figure]:
    """Compares a standalone draft model's pass, host time included, with reading its weights."""
    model, probes = TimedEngine(settings, sizes.shape, sizes.draft_shape), sizes.probes
    bandwidth = device_timing.copy_bandwidth(model.backend.device, probes.copy_bytes, probes.calls)
    proposer = AcceptanceProposer(settings, model.draft_step_bytes / model.step_bytes)
    steps = _decode_steps(model.run(1, sizes.contexts[0], sizes.steps, proposer=proposer), DRAFTS)
    seconds, floor = median(step.draft_pass for step in steps), model.draft_step_bytes / bandwidth
    detail = f"{seconds * 1e3:.2f} ms, and its weights take {floor * 1e3:.2f} ms"
    yield Figure("Draft pass over its floor", seconds / floor, "x", detail)
    yield Figure(f"Step with {DRAFTS} draft passes", _pace(steps) * 1e3, " ms", "at batch 1")
    gpu.refuse_fallback(settings, model)


def _decode_steps(steps: Sequence[StepTiming], drafts: int) -> list[StepTiming]:
    """Returns the decode steps with this many drafts, except the first."""
    return [step for step in steps if step.rows == 1 and step.drafts == drafts][1:]


def _pace(steps: Sequence[StepTiming]) -> float:
    """Returns the seconds from the end of one step to the end of the next."""
    return median(later.finished - earlier.finished for earlier, later in pairwise(steps))


SECTIONS = {"verify": verify, "draft": draft}


@benchmark_command
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--attention-backend", type=click.Choice(["auto", "triton"]), default="auto")
@rehearse_option
def main(sections: list[str], attention_backend: str, rehearse: bool) -> Iterator[Figure]:
    """Times verification and drafting. It needs about 35 GB on an otherwise idle GPU."""
    logs.configure("benchmark", "info")
    sizes = REHEARSAL if rehearse else REAL
    settings = worker_settings(
        device="cpu" if rehearse else "cuda",
        kernel_backend="cuda",
        attention_backend=attention_backend,
        max_running_requests=2,
        max_total_tokens=max(sizes.contexts) + 1024,
        chunked_prefill_size=sizes.probes.prompt,
        speculative_algorithm="NGRAM",  # this only makes room for drafts; each run has its proposer
        speculative_num_draft_tokens=DRAFTS,
        disable_adaptive_speculation=True,
    )
    for section in sections or SECTIONS:
        yield from SECTIONS[section](settings, sizes)


if __name__ == "__main__":
    main()
