"""Times each candidate for sparse MLA, and dense MLA's two forms on both sides of their switch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

import torch

from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.attention.flashinfer_mla import FlashInferMLABackend
from baton.kernels.cuda.attention.latent_cases import SourceShape
from baton.kernels.cuda.attention.latent_trial import latent_case, latent_trial
from baton.kernels.cuda.attention.unabsorbed_mla import MLADims
from baton.kernels.cuda.attention.unabsorbed_trial import UnabsorbedTrial
from baton.kernels.cuda.op_tracer import OpTracer
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import Candidate, Trial
from baton.kernels.interface import BatchLimits
from baton.kernels.params import LatentAttentionParams
from benchmarks import roofline
from benchmarks.roofline import KernelCase

K = TypeVar("K")


@dataclass(frozen=True)
class MLASizes:
    """The heads on a rank, and the batches to time."""

    heads: Sequence[int]
    sparse: Sequence[tuple[int, int, int]]  # each is (spans, new tokens, context length)
    dense: Sequence[tuple[int, int]]  # each is one span's (new tokens, context length)


REAL = MLASizes(
    heads=(16, 128),
    sparse=((1, 1, 8192), (32, 1, 8192), (128, 1, 8192), (1, 2048, 32_768)),
    dense=((128, 16_384), (256, 16_384), (512, 16_384), (2048, 2048), (2048, 32_768)),
)
REHEARSAL = MLASizes(heads=(1,), sparse=((1, 1, 20),), dense=((2, 9),))
_V32 = [SourceShape(576, 16, top_k=2048)]
_V4 = [SourceShape(512, 16, sliding_window=128), SourceShape(512, 4, tokens_per_row=4, top_k=512)]
_SCALE = 0.07


def cases(sizes: MLASizes, device: torch.device) -> Iterator[KernelCase]:
    limits = BatchLimits(max_num_tokens=2048, max_num_spans=128, context_length=2**17)
    context = TrialContext(KernelSelector(device), OpTracer(limits, 1), limits, torch.bfloat16)
    for heads in sizes.heads:
        yield from _sparse_cases(context, heads, sizes)
        yield from _dense_cases(context, heads, sizes)


def _sparse_cases(context: TrialContext, heads: int, sizes: MLASizes) -> Iterator[KernelCase]:
    for model, shapes in {"V3.2": _V32, "V4": _V4}.items():
        sinks = torch.zeros(heads) if model == "V4" else None
        layer, width = LatentAttentionParams(heads, 512, _SCALE, sinks), shapes[0].width
        trial = latent_trial(context, layer, shapes, has_many_tokens=True)
        for (count, new, length), each in product(sizes.sparse, _usable(trial)):
            name = f"{model}, {heads} heads, {count} x {new} at {length:,}: {each.name}"
            case = latent_case(context, layer, shapes, each.kernel, name, [(new, length)] * count)
            keys = sum(min(s.top_k or 128, length // s.tokens_per_row) for s in shapes)
            moved = 2 * count * (keys * width + new * heads * (width + 512))
            yield KernelCase(name, case.run, moved, 2 * count * new * heads * keys * (width + 512))


def _dense_cases(context: TrialContext, heads: int, sizes: MLASizes) -> Iterator[KernelCase]:
    """Both forms are held against the arithmetic of plain heads, so their figures compare."""
    backend, cache = None, torch.empty(0, dtype=context.dtype, device=context.device)
    if not flashinfer_backend.why_unavailable(context.device, context.dtype):
        layer, is_hopper = LatentAttentionParams(heads, 512, _SCALE), context.capability == 90
        backend = FlashInferMLABackend(layer, cache, 0, 0, kernel="fa3" if is_hopper else "fa2")
    dims = MLADims(heads, 512, 64, 128, 128)
    forms = UnabsorbedTrial(context, dims, _SCALE, SourceShape(576, 16), backend)
    for (new, length), each in product(sizes.dense, _usable(forms.trial)):
        name = f"V3, {heads} heads, {new} at {length:,}: {each.name}"
        case, pairs = forms.case(each.kernel, name, [(new, length)]), new * (length - new // 2)
        yield KernelCase(name, case.run, 2 * length * 576, 2 * heads * pairs * 320)


def _usable(trial: Trial[K]) -> list[Candidate[K]]:
    return [each for each in trial.candidates if not (each.why_unsupported or each.why_missing)]


if __name__ == "__main__":
    roofline.command(cases, REAL, REHEARSAL, gigabytes=8)()
