"""Random MoE layers with their trials, and stand-ins for the libraries' expert kernels."""

from types import SimpleNamespace

import torch

from baton.kernels.cuda.moe.experts import pack_experts
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits, ExpertWeights
from baton.kernels.params import SWIGLU
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.noise import Noise
from tests.support.quantized import LAYOUTS, random_quantized


def random_experts(layout, count, hidden, inner, *, offset=0, has_gate=True, has_biases=False):
    """Returns packed bfloat16 experts, and each one's `ExpertWeights` in float32.

    `offset` is the number of the intermediate features of a block that belong to another rank.
    """
    noise, stored, plain = Noise(), [], []
    shapes = (inner, hidden, 0), (inner, hidden, 0), (hidden, inner, offset)
    for index in range(count):
        pairs = [
            random_quantized(
                LAYOUTS[layout],
                rows,
                columns,
                block_rows=128 if layout == "fp8-block" and rows % 128 == 0 else 1,
                offset=skipped % (LAYOUTS[layout].group_size or 1),
                seed=3 * index + number,
            )
            for number, (rows, columns, skipped) in enumerate(shapes)
        ]
        biases = [noise(rows).cpu().bfloat16().float() for rows, _, _ in shapes]
        if not has_gate:
            pairs[0], biases[0] = (None, None), None
        for target, matrices in zip((stored, plain), zip(*pairs, strict=True), strict=True):
            target.append(ExpertWeights(*matrices, tuple(biases) if has_biases else None))
    return pack_experts(count, stored, torch.bfloat16, DEVICE), plain


def trial_context(
    weight, routing, glu=SWIGLU, *, capability=0, dtype=torch.bfloat16, max_num_tokens=32, **options
):
    """Returns the context of a model with one MoE layer, in which all kernels take equal time.

    On a GPU, `capability` is ignored.
    """

    def timer(work):
        work()
        return 1e-3

    gpu = None if ON_GPU else Gpu("a GPU", capability, 4)
    selector = KernelSelector(DEVICE, gpu=gpu, repeats=20 if ON_GPU else 1, timer=timer)
    trace = SimpleNamespace(
        calls={"moe": [SimpleNamespace(weight=weight, routing=routing, glu=glu)]}
    )
    return TrialContext(selector, trace, BatchLimits(max_num_tokens, 2, 64), dtype, **options)


def outcomes(context):
    """Returns the outcome of each candidate in a context's only trial."""
    (record,) = context.selector.records
    return {name: result.outcome for name, result in record.results.items()}
