"""`--quantization`, compared with transformers on the dequantized weights."""

import os
import subprocess
import sys
from functools import partial
from hashlib import sha256

import numpy as np
import pytest
import torch

from baton.models.loading.tensors import RandomTensorSource
from baton.models.quantization import online
from baton_common.errors import StartupError
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.fp8 import SIZES, fp8_checkpoint, rewrite
from tests.support.plans import BACKENDS, ManualRequest, generate, load_small, random_tokens
from tests.support.quantized_models import PARALLEL, check_quantized, quantize_whole, rounded_copy

MODES = list(online.ENCODINGS)
# Stored KV depends on these results. If they change, so must `online_quantization` in its key.
DIGESTS = {"fp8": "2a2e95de2454cc5e", "int8": "a270620075fe5b73", "int4": "05388c8895eb6d5d"}
QUICK = {
    ("qwen2", "fp8", "tp1", "reference"),
    ("qwen2", "int8", "tp2", "cpu"),
    ("qwen3_moe", "int4", "tp2", "cpu"),
    ("qwen3_moe", "int4", "dp2-ep2", "reference"),
}
load = partial(load_small, cpu_threads=1)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives a cached checkpoint whose sizes end inside groups, and its rounded copy."""
    made = {}

    def checkpoint(family, mode="fp8"):
        if family not in made:
            folder = tmp_path_factory.mktemp(family) / "plain"
            made[family] = family_checkpoint(folder, family, **SIZES[family])
        if (family, mode) not in made:
            made[family, mode] = rounded_copy(made[family], mode)
        return made[family], made[family, mode]

    return checkpoint


def cases():
    for family in ("qwen2", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v32"):
        layouts = ["tp1", "tp2"] if family == "qwen2" else PARALLEL
        for case in ((family, m, each, b) for m in MODES for each in layouts for b in BACKENDS):
            if family.startswith(("qwen2", "qwen3_moe")) or case[2:] == ("tp2", "cpu"):
                yield pytest.param(*case, marks=() if case in QUICK else pytest.mark.full)


@pytest.mark.parametrize(("family", "mode", "layout", "backend"), list(cases()))
def test_a_mode_matches_in_a_layout_and_keeps_its_id(checkpoints, family, mode, layout, backend):
    check_quantized(*checkpoints(family, mode), layout, backend, quantization=mode)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_shrinks_in_int8_and_answers_almost_alike(tmp_path, family):
    folder = family_checkpoint(tmp_path, family)
    plain, small = (load(folder, quantization=each) for each in (None, "int8"))
    assert small.step_bytes < 0.7 * plain.step_bytes
    first = [generate(m, ManualRequest(m, random_tokens(20)), 1).logprobs for m in (plain, small)]
    assert first[1] != first[0]
    assert first[1] == pytest.approx(first[0], abs=0.2)


def test_each_mode_has_its_own_kv_but_is_the_same_model_to_a_router(checkpoints):
    models = [load(checkpoints("qwen2")[0], quantization=mode) for mode in (None, *MODES)]
    assert len({model.weights_id for model in models}) == 4
    assert all(model.model_identity == models[0].model_identity for model in models)


def test_dummy_weights_have_the_size_of_real_ones(checkpoints):
    real, dummy = (
        load(checkpoints("qwen3_moe")[0], quantization="int4", load_format=each)
        for each in ("auto", "dummy")
    )
    assert real.step_bytes == dummy.step_bytes
    request = generate(dummy, ManualRequest(dummy, random_tokens(8)), 1)
    assert torch.tensor(request.logprobs).isfinite().all()


def test_a_quantized_checkpoint_accepts_only_the_name_of_its_own_format(tmp_path):
    folder = fp8_checkpoint(tmp_path, "qwen2")
    assert load(folder, quantization="fp8").weights_id == load(folder).weights_id
    with pytest.raises(StartupError, match=r"--quantization int4 .* quantized already \(fp8\)"):
        load(folder, quantization="int4")


@pytest.mark.parametrize(
    ("mode", "value"), [("fp8", torch.inf), ("int8", torch.nan), ("int4", 1e9)]
)
def test_a_value_that_cannot_be_encoded_is_refused_with_the_tensor_s_name(tmp_path, mode, value):
    folder, name = family_checkpoint(tmp_path, "llama"), "model.layers.0.mlp.up_proj.weight"
    rewrite(folder, lambda tensors: tensors[name][3, 5].fill_(value))
    with pytest.raises(StartupError, match=f"cannot encode {name}"):
        load(folder, quantization=mode)


def scaled_by_largest(groups, number):
    """Rounds each row at the float16 scale that turns its largest value into `number`."""
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / number).half().float()
    return (groups / scales).round().clamp(max=max(number, -number - 1)) * scales


def test_the_int8_search_errs_less_than_scaling_each_group_by_its_largest_value():
    groups = torch.randn(2048, 32, generator=torch.Generator().manual_seed(0))
    searched, simple = quantize_whole(groups, "int8"), scaled_by_largest(groups, 127)
    assert (searched - groups).square().sum() < 0.85 * (simple - groups).square().sum()


def test_int4_keeps_the_largest_value_of_each_group():
    groups = torch.randn(2048, 32, generator=torch.Generator().manual_seed(0))
    assert torch.equal(quantize_whole(groups, "int4"), scaled_by_largest(groups, -8))


@pytest.mark.parametrize("mode", MODES)
def test_zeros_and_tiny_values_become_zeros(mode):
    matrix = torch.tensor([[0.0], [1e-41], [-1e-30]]).expand(3, 64)
    assert quantize_whole(matrix, mode).abs().max() < 1e-29


def digest(mode):
    shape = 700, 300
    a, b = (RandomTensorSource().integers(name, shape, tuple(map(range, shape))) for name in "ab")
    matrix = (a.float() * b / 2**17).bfloat16()
    return sha256(quantize_whole(matrix, mode).numpy().tobytes()).hexdigest()[:16]


def test_the_result_is_the_pinned_one():
    assert {mode: digest(mode) for mode in MODES} == DIGESTS


@pytest.mark.full
def test_the_result_is_the_same_without_wide_vectors(pytestconfig):
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    code = f"import {__name__} as tests; tests.test_the_result_is_the_pinned_one()"
    environment = os.environ | {
        "ATEN_CPU_CAPABILITY": "default",
        "NPY_DISABLE_CPU_FEATURES": features,
    }
    subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=pytestconfig.rootpath, check=True
    )
