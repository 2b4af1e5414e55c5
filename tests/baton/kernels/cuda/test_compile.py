"""Checks that every kernel compiles for each GPU, as the backend launches it for real models.

Select cases by chip and model, as in `-k "sm100 and deepseek_v32"`. A case takes up to a few
minutes, or seconds once Triton has cached its kernels.
"""

# ruff: noqa: E402

import json
import pkgutil
import sys
from dataclasses import astuple
from importlib import import_module
from itertools import product

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from baton.cache.host.copies import (
    HostCopy,
    HostCopyPlan,
)
from baton.cache.host.pool import HostPool
from baton.distributed.moe_dispatch import RoutedTokens
from baton.engine.executor import StagingExtent
from baton.kernels import cuda
from baton.kernels.cuda.attention.split_kv import merge_attention_states
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.moe import routing
from baton.kernels.cuda.sampling import sample
from baton.kernels.interface import BatchLimits
from baton.kernels.params import (
    LocalExperts,
    MoERouting,
)
from baton.models.families import find_family
from baton.models.loading.tensors import RandomTensorSource
from baton.models.quantization.kv_scales import KVScaleLoader
from baton.runner import warmup
from baton.runner.request_states import plan_from_spans
from baton.scheduler.plan import PageCopy, Plan
from tests.support.compiler import compile_launches, find_defects, run_as_script
from tests.support.cuda import Traffic, idle_spans, pretend_to_pin, random_executor
from tests.support.families import FULL, HEAVY, LINEAR, SLIDING, SPARSE
from tests.support.meta import MetaTensors
from tests.support.mla_launches import launch_beside_libraries

KEYS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
DENSE = {
    "llama-8b": (4096, 14336, 32, 8, 128, 128_256),
    "qwen-0.5b": (896, 4864, 14, 2, 64, 151_936),
    "wide-heads": (2304, 9216, 8, 4, 256, 50_257),
}
# A family's defaults are those of a published model. A layer of each kind is enough.
FAMILIES = {
    "deepseek_v4": {"layer_types": [SPARSE, HEAVY], "mlp_layer_types": ["hash_moe", "moe"]},
    "deepseek_v32": {"first_k_dense_replace": 2},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "qwen3_5_text": {"layer_types": [LINEAR, FULL]},
    "gemma3_text": {"layer_types": [SLIDING, FULL], "final_logit_softcapping": 30},
}
# These have sinks and MXFP4, heads of 512 and shared KV, and the top 22 of 512 ungated experts.
FURTHER = {
    "gpt_oss": {
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "gemma4_text": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, FULL],
        "num_kv_shared_layers": 1,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": [LINEAR, FULL, "moe"],
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
    },
}
SHAPES = {
    name: dict(zip([*KEYS, "vocab_size"], sizes, strict=True)) for name, sizes in DENSE.items()
} | {name: {"model_type": name} | shape for name, shape in (FAMILIES | FURTHER).items()}
SHAPES["deepseek_v3"] = SHAPES["deepseek_v32"] | {"model_type": "deepseek_v3"}
SHAPES["deepseek-fp8"] = SHAPES["deepseek_v32"] | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
# The KV format follows a colon.
QUANTIZED = ["llama-8b:turboquant", "deepseek_v32:fp8_e4m3", "deepseek_v4:fp4_e2m1"]
# A second colon turns on HiSparse.
HISPARSE = ["llama-8b::hisparse", "deepseek_v32::hisparse"]
OTHER_HISPARSE = [
    "deepseek_v4:fp8_e4m3:hisparse",
    "wide-heads:turboquant:hisparse",
    "deepseek_v3::hisparse",
]
OTHER_FORMATS = [
    "llama-8b:fp8_e4m3",
    "qwen-0.5b:fp8_e5m2",
    "wide-heads:fp4_e2m1",
    "deepseek_v32:turboquant",
]
# Together, these launch every kernel.
MAIN = ["llama-8b", "deepseek-fp8", *FAMILIES, "nemotron_h", *QUANTIZED, *HISPARSE]
# These modules have kernels that run only beside a library's, or with `--indexer-cache-dtype`.
COMPILED_ELSEWHERE = {
    "recurrent.flashinfer_gdn",  # in test_compile_layers.py
    "moe.sorted_experts",  # in test_moe_libraries.py
    *("int4_matmul", "quantized_activations", "scaled_matmul"),  # in test_compile_linear.py
    *("attention.mqa_logits", "attention.topk", "kv_cache.indexer_keys"),  # in test_indexer.py
}
VARIANTS = [
    *((name, "bfloat16") for name in ("gemma4_text:fp8_e4m3:hisparse", *OTHER_HISPARSE)),
    *((name, "bfloat16") for name in OTHER_FORMATS),
    *((name, "float32") for name in ("llama-8b", "qwen-0.5b", "gemma4_text", QUANTIZED[0])),
    ("wide-heads", "float16"),
]
# The variants leave out sm_80 and sm_120, which have sm_89's matmuls and no less shared memory.
CASES = [
    *product((80, 89, 90, 100, 120), dict.fromkeys([*MAIN, *FURTHER]), ["bfloat16"]),
    *((chip, *variant) for chip in (89, 90, 100) for variant in VARIANTS),
]


@pytest.mark.parametrize(
    ("chip", "shape", "dtype"),
    [
        pytest.param(*case, marks=() if case == (90, "llama-8b", "bfloat16") else pytest.mark.full)
        for case in CASES
    ],
    ids=lambda value: f"sm{value}" if isinstance(value, int) else value,
)
def test_the_warm_up_compiles_sound_kernels_and_requests_compile_none(chip, shape, dtype):
    report = run_as_script(__file__, chip, dtype, shape)
    assert report["num_compiled"] > 0
    assert (report["defects"], report["compiled_late"]) == ([], [])


@pytest.mark.full
def test_those_models_leave_no_kernel_out():
    assert set(run_as_script(__file__)) - COMPILED_ELSEWHERE == set()


def compile_model(chip, dtype, shape):
    patch = pytest.MonkeyPatch()
    compiled = compile_launches(patch, int(chip))
    late = run_models(patch, dtype, [shape], compiled)
    return {
        "compiled_late": [compiled[key].name for key in late],
        "num_compiled": len(compiled),
        "defects": find_defects(compiled.values()),
    }


def modules_left_out():
    """Returns the modules with a Triton function that no model reaches. It compiles nothing."""
    patch, launched = pytest.MonkeyPatch(), set()
    compile_launches(patch, 90)
    patch.setattr(
        triton.JITFunction,
        "__getitem__",
        lambda kernel, grid: lambda *arguments, **constants: launched.add(kernel.src),
    )
    run_models(patch, "bfloat16", MAIN, launched)
    launch_beside_libraries(patch)
    sources = "".join(launched)
    kernels = [
        value
        for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, triton.JITFunction)
    ]
    for _ in kernels:  # a function is compiled with any kernel that calls it
        sources += "".join(
            k.src for k in kernels if f"{k.__name__}(" in sources and k.src not in sources
        )
    left_out = {kernel.__module__ for kernel in kernels if kernel.src not in sources}
    return sorted(name.removeprefix(f"{cuda.__name__}.") for name in left_out)


def run_models(patch, dtype, shapes, compiled):
    """Warms up and serves each model. Returns the keys that serving has added to `compiled`."""
    patch.setattr(RandomTensorSource, "integers", MetaTensors.integers)
    patch.setattr("baton.models.loading.hashing.hash_tensor_part", lambda *tensor: 0)
    patch.setattr(KVScaleLoader, "_balance", lambda scales, *head: np.ones(scales.config.head_dim))
    pinned = pretend_to_pin(patch)
    patch.setattr(
        "baton.kernels.cuda.kv_cache.host_memory.host_zeros",
        lambda size, kind: torch.empty(size, dtype=kind, device="meta"),
    )

    backend = CudaBackend(torch.device("meta"), getattr(torch, dtype), attention="triton")
    late, limits = [], BatchLimits(max_num_tokens=2048, max_num_spans=17, context_length=2**17)
    sizes = dict(zip(["rows", "spans", "context_length"], astuple(limits), strict=True))
    for name, kv, hisparse, *_ in (f"{each}::".split(":") for each in shapes):
        shape = dict(SHAPES[name])
        if "model_type" in shape:
            defaults = find_family(shape).DEFAULTS
            shape |= {key: defaults.get(key) for key in (*KEYS, "vocab_size")}
        executor = random_executor(
            backend, sample, **sizes, kv=kv or "auto", hisparse=bool(hisparse), **shape
        )
        with Traffic(pinned):
            executor.launch(warmup.largest_plan(limits, executor._groups))()
            warmup.warm_up(executor, executor._groups, 256, 256, 2**25)
            host = HostPool(executor._groups, [1] * len(executor._groups))
            executor._host_copier = executor._create_host_copier(host)
            warm = set(compiled)
            serve(executor)
        late += set(compiled) - warm
    parts = torch.empty(2, 3, 4, 128, dtype=backend.dtype, device="meta")
    merge_attention_states(parts, parts[..., 0].float(), parts[0])  # as a cascade calls it
    # The kernel for expert parallelism is launched by hand too.
    received = RoutedTokens(parts, parts[0, 0].int(), parts[0, 0].float())
    router = MoERouting(
        256, 128, local_experts=LocalExperts(range(64, 128), 128, only_logits_rows=False)
    )
    routing.assign_local_experts(
        received, router, torch.empty(64, dtype=torch.int64, device="meta")
    )
    return late


def serve(executor):
    """Runs counts of 1, 16 and 3, for which Triton would specialize a kernel unless told not to."""
    pages = np.arange(32, dtype=np.int32)
    for count in (1, 3, 16):
        for rows, start in ((1, 32), (2, 32), (16, 32), (1, 100_000), (100, 100_000)):
            spans = idle_spans(executor, count, start, start + rows)
            executor.launch(plan_from_spans(spans, page_copies=[PageCopy(0, count, rows, rows)]))()
        is_small = executor._groups[0].row_bytes < 2**20
        extents = [
            StagingExtent(0, range(count, count + (count if is_small else 1)), pages, 64 * count)
        ]
        executor.gather(extents)
        executor.scatter(extents)
        load, store = (
            [HostCopy(0, pages[:count], pages[:count], count, way)] for way in (True, False)
        )
        executor.launch(Plan(host_copies=HostCopyPlan(loads=load, stores=store)))()


if __name__ == "__main__":
    print(json.dumps(compile_model(*sys.argv[1:]) if sys.argv[1:] else modules_left_out()))
