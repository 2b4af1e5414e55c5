"""Compares a quantized model with transformers on its dequantized weights, on one or two ranks."""

import re
import shutil

from baton.kernels.quantized import QuantizedWeight
from baton.models.quantization import online
from tests.support.experts import check_uneven_groups
from tests.support.fp8 import rewrite
from tests.support.plans import load_small

PARALLEL = {
    "tp1": {},
    "tp2": {"tp_size": 2},
    "tp2-ep2": {"tp_size": 2, "ep_size": 2},
    "dp2-ep2": {"dp_size": 2, "ep_size": 2},
}
# The matrices that `--quantization` must cover in the families of `tests.support.fp8.SIZES`.
_PROJECTIONS = (
    r"\.((q|k|v|o|out|gate|up|down|q_a|q_b)_proj|\w+_mqa|in_proj_(qkv|z)|wk|wq_b)\.weight"
)


def check_quantized(folder, plain, layout, backend, **settings):
    """Checks `folder` against transformers on `plain`, and that its id is that of a single rank.

    `layout` is a key of `PARALLEL`.
    """
    ranks = {"kernel_backend": backend} | PARALLEL[layout]
    ids, _, _ = check_uneven_groups(folder, steps=6, judged=plain, **ranks, **settings)
    assert ids == {load_small(folder, cpu_threads=1, **settings).weights_id}


def quantize_whole(matrix, quantization):
    """Returns a matrix as `--quantization` holds it, in float32."""
    encoding = online.ENCODINGS[quantization]
    found, size = online.quantize(matrix, encoding), encoding.layout.group_size
    weight = QuantizedWeight(quantization, found.codes, found.scales, size, encoding.block_rows)
    return weight.slice_rows(0, len(matrix)).dequantize()


def rounded_copy(folder, quantization):
    """Writes a float copy of a checkpoint next to it, with the values of `--quantization`."""
    target = shutil.copytree(folder, folder.with_name(f"{folder.name}-{quantization}"))

    def change(tensors):
        for name, tensor in tensors.items():
            if re.search(_PROJECTIONS, name):
                tensors[name] = quantize_whole(tensor, quantization)
            elif re.search("embed_tokens|lm_head", name) and quantization != "fp8":
                tensors[name] = quantize_whole(tensor, "int8")

    rewrite(target, change)
    return target
