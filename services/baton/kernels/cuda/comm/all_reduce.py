"""Chooses the all-reduce for small steps, and fuses it with the RMSNorm that follows it.

A model asks for that norm only in its next operation. The trace says which one that will be, so the
all-reduce computes it in advance, and the next operation takes the result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, pairwise

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives
from baton.kernels.cuda import elementwise
from baton.kernels.cuda.comm import flashinfer_all_reduce
from baton.kernels.cuda.comm.choice import choose_and_set_up, for_size
from baton.kernels.cuda.comm.flashinfer_all_reduce import (
    AllReduceShape,
    FlashInferAllReduce,
    FusedNorm,
)
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import (
    Candidate,
    Case,
    Noise,
    Trial,
    matmul_tolerance,
    why_not_importable,
    within_row_max,
)
from baton.kernels.params import NormParams

# Returns the sum, and the normalized sum if it has computed that. It may overwrite its input.
AllReduceFn = Callable[[Tensor, FusedNorm | None], tuple[Tensor, Tensor | None]]

_STEP_SIZES = 16, 64, 256  # at which the candidates are compared; larger steps always use NCCL
_CALLS_PER_CASE = 4  # more than the buffers through which FlashInfer's one-shot kernel rotates


class FusedAllReduce:
    """Runs a model's all-reduces. `next_norms` has an entry for each of them, in their order."""

    def __init__(
        self,
        kernels: Mapping[int, AllReduceFn],
        shape: AllReduceShape,
        next_norms: Sequence[FusedNorm | None],
        collectives: Collectives,
    ) -> None:
        self._kernels, self._shape, self._collectives = kernels, shape, collectives
        self._next_norms = cycle(next_norms)
        self._pending: tuple[Tensor, NormParams, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """Implements `Ops.all_reduce`."""
        norm, shape, self._pending = next(self._next_norms), self._shape, None
        fits = 0 < len(x) <= shape.max_num_tokens and x.shape[1] == shape.width
        if not (fits and x.dtype == shape.dtype):
            return self._collectives.all_reduce(x)
        summed, normed = for_size(self._kernels, len(x))(x, norm)
        if norm and normed is not None:
            self._pending = summed, norm.params, normed
        return summed

    def take_normed(self, x: Tensor, norm: NormParams | None) -> Tensor | None:
        """Returns `norm(x)` if the latest all-reduce has computed it, and otherwise None."""
        pending, self._pending = self._pending, None
        return pending[2] if pending and pending[0] is x and pending[1] is norm else None


def choose_all_reduce(context: TrialContext) -> FusedAllReduce | None:
    """Returns the model's all-reduce, or None if NCCL serves all steps."""
    calls, collectives = context.trace.calls["all_reduce"], context.collectives
    if not (calls and collectives):
        return None
    largest = max(context.limits.max_num_tokens, context.max_decode_graph_size)
    sizes = sorted({min(size, largest) for size in _STEP_SIZES})
    shape = AllReduceShape(sizes[-1], calls[-1].x.width, context.dtype)
    nccl: AllReduceFn = partial(_nccl_all_reduce, collectives)
    why_not = flashinfer_all_reduce.why_unsupported(shape, collectives, context.capability)
    candidates: list[Candidate[Callable[[], AllReduceFn]]] = [
        Candidate(
            "flashinfer",
            partial(FlashInferAllReduce, collectives, shape),
            why_not,
            None if why_not else why_not_importable("flashinfer.comm", "cuda"),
        ),
        Candidate("nccl", lambda: nccl, is_deterministic=False),
    ]
    description = (
        f"{shape.width} wide in {shape.dtype}, TP {collectives.size} on "
        f"{'one node' if collectives.is_on_one_node else 'several nodes'}, "
        f"{'in graphs' if context.max_decode_graph_size else 'eager'}"
    )
    chosen: dict[int, AllReduceFn] = {}
    for size in sizes:
        name, cases = f"{size} tokens, {description}", partial(_cases, context, shape.width, size)
        trial = Trial("all_reduce", name, candidates, cases, is_collective=True)
        chosen[size] = choose_and_set_up(context, trial, nccl)
    if all(kernel is nccl for kernel in chosen.values()):
        return None
    norms = [FusedNorm.of(norm, shape.dtype) if norm else None for norm in _next_norms(context)]
    return FusedAllReduce(chosen, shape, norms, collectives)


def _nccl_all_reduce(
    collectives: Collectives, x: Tensor, norm: FusedNorm | None
) -> tuple[Tensor, None]:
    return collectives.all_reduce(x), None


def _next_norms(context: TrialContext) -> Iterator[NormParams | None]:
    """Yields for each all-reduce the plain RMSNorm that the next operation applies to its sum."""
    sequence = context.trace.sequence
    for (operation, call), (following, then) in pairwise([*sequence, sequence[0]]):
        if operation == "all_reduce":
            is_plain = following in ("linear", "linear_float32", "gate_up_glu") or (
                following == "rms_norm" and then.heads == 1 and then.residual is None
            )
            yield then.norm if is_plain and then.x is call.x else None


def _cases(
    context: TrialContext, width: int, size: int, set_up: Callable[[], AllReduceFn]
) -> Iterator[Case]:
    kernel, collectives, dtype = set_up(), context.collectives, context.dtype
    assert collectives
    noise = Noise(context.device, dtype)  # it is the same on all ranks
    weight = 1 + noise(width, scale=0.3).float()
    fused = FusedNorm.of(NormParams(weight, eps=1e-5), dtype)

    def case(name: str, num_tokens: int, norm: FusedNorm | None, *, is_timed: bool) -> Case:
        expected = torch.zeros(_CALLS_PER_CASE, num_tokens, width, device=context.device)
        for rank in range(collectives.size):
            term = noise(*expected.shape)
            term[:, :, ::7] = -0.0  # FlashInfer marks data that has not arrived with this value
            expected += term
            if rank == collectives.rank:
                own, inputs = term, term.clone()
        if norm:
            normed = torch.rms_norm(expected, [width], weight, norm.params.eps)
            expected = torch.stack([expected, normed], 1).flatten(0, 1)

        def run() -> Tensor:
            results = []
            for x in inputs:
                summed, normed = kernel(x, norm)
                if norm and normed is None:
                    normed = elementwise.rms_norm(summed, norm.params)
                results += [summed] if normed is None else [summed, normed]
            return torch.stack(results)

        error = within_row_max(expected, matmul_tolerance(dtype))
        in_graph = context.max_decode_graph_size > 0
        return Case(name, run, error, lambda: inputs.copy_(own), in_graph, is_timed)

    yield case("with a norm", size, fused, is_timed=True)
    yield case("one token with a norm", 1, fused, is_timed=False)
    yield case("without a norm", max(size - 1, 1), None, is_timed=False)
