"""Checks the libraries' kernels for the experts: which is chosen, and what it computes.

Without a GPU the libraries' Python wrappers run over stand-ins. With one, each kernel that the GPU
supports runs for real.
"""

import json
import sys
import weakref
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.moe import expert_layer, flashinfer_experts, sorted_experts
from baton.kernels.cuda.moe.expert_cases import experts_error
from baton.kernels.cuda.moe.expert_layer import ExpertLayer
from baton.kernels.cuda.moe.expert_trial import choose_experts
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.moe.routing import route
from baton.kernels.params import SWIGLU, GluParams, LocalExperts, MoERouting
from baton.kernels.reference import activation_quantization as formats
from baton.kernels.reference import rowwise
from benchmarks import experts as benchmark
from tests.support.compiler import compile_launches, find_defects, run_as_script, spilled_bytes
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.expert_kernels import (
    INPUT_SCALES,
    ExpertLibraries,
    outcomes,
    random_experts,
    trial_context,
)
from tests.support.noise import Noise, ints

ROUTER = MoERouting(3, 2, expert_scales=Noise()(3))
SHARDED = MoERouting(12, 4, local_experts=LocalExperts(range(3, 6), 256, False))
GPT_OSS, RELU2 = GluParams(limit=1, alpha=1.702, up_offset=1), GluParams("relu2")
FP8, NVFP4 = "flashinfer.cutlass_fp8", "flashinfer.cutlass_nvfp4"
MXFP4, MXFP4_A16 = "flashinfer.cutlass_mxfp4", "flashinfer.cutlass_mxfp4_a16"
BY_BLOCK, BY_CHANNEL = "flashinfer.grouped_fp8", "torch.grouped_fp8"
# Each kernel's weights, one GPU that has it, and its activations.
KERNELS = {
    FP8: ("fp8-block", 90, formats.FP8_PER_GROUP),
    NVFP4: ("nvfp4", 100, formats.NVFP4),
    MXFP4: ("mxfp4", 120, formats.MXFP8),
    MXFP4_A16: ("mxfp4", 90, None),
    BY_BLOCK: ("fp8-block", 100, formats.FP8_PER_GROUP),
    BY_CHANNEL: ("fp8-row", 90, formats.FP8_PER_TOKEN),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def layer_of(layout, hidden=128, inner=128, router=ROUTER, glu=SWIGLU, **options):
    """Returns a layer of three experts, and their weights in float32."""
    options = {"is_calibrated": layout == "nvfp4"} | options
    weight, plain = random_experts(layout, 3, hidden, inner, **options)
    return ExpertLayer(weight, router, glu, torch.bfloat16, DEVICE, 32), plain


def candidates(layer, capability):
    found = [each.candidates(layer, capability) for each in (flashinfer_experts, sorted_experts)]
    return {each.name: each for some in found for each in some}


@pytest.fixture
def supported(monkeypatch):
    """Returns a function that lists the kernels that are meant for a layer on a GPU."""
    monkeypatch.setattr(flashinfer_experts.flashinfer_backend, "why_unavailable", lambda *_: None)
    monkeypatch.setattr(flashinfer_experts, "_why_not_built", lambda capability: None)
    return lambda layer, capability: [
        name for name, each in candidates(layer, capability).items() if not each.why_unsupported
    ]


def use_library(monkeypatch, name, layer, graphs=None):
    """Returns a kernel's candidate and capability, or skips the test if this GPU lacks it."""
    pytest.importorskip("flashinfer")
    capability = KERNELS[name][1]
    if ON_GPU:
        capability = trial_context(None, None).capability
    else:
        ExpertLibraries(monkeypatch, capability, graphs)
    candidate = candidates(layer, capability)[name]
    assert candidate.quantizes_activations == (candidate.kernel.activations is not None)
    if ON_GPU and (reason := candidate.why_unsupported or candidate.why_missing):
        pytest.skip(reason)
    return candidate, capability


@pytest.mark.parametrize(
    ("layout", "by_capability"),
    [
        ("fp8-block", {90: FP8, 100: BY_BLOCK}),
        ("fp8-row", {90: BY_CHANNEL}),
        ("nvfp4", {100: NVFP4, 120: NVFP4}),
        ("mxfp4", {90: MXFP4_A16, 100: MXFP4, 120: MXFP4}),
        ("int4-128", {}),
    ],
)
def test_each_gpu_gets_the_kernel_for_its_format(supported, layout, by_capability):
    layer, _ = layer_of(layout, hidden=256)
    found = {capability: supported(layer, capability) for capability in (80, 89, 90, 100, 120)}
    assert found == {each: [by_capability[each]] if each in by_capability else [] for each in found}


def test_layers_that_a_kernel_would_get_wrong_or_enlarge_are_left_to_triton(supported):
    fp8, _ = layer_of("fp8-block", hidden=256)
    nvfp4, _ = layer_of("nvfp4")
    hashed = replace(ROUTER, token_to_experts=ints([[0, 0]]))
    on_hopper = [
        replace(fp8, dtype=torch.float32),
        replace(fp8, has_shared_weights=True),
        replace(fp8, routing=hashed),
        replace(fp8, glu=GluParams("gelu_tanh", limit=1)),
        layer_of("fp8-block", inner=192)[0],
        layer_of("fp8-block", hidden=256, offset=64)[0],
        layer_of("fp8-row", has_biases=True)[0],
        layer_of("fp8-row", inner=24)[0],
        layer_of("mxfp4", offset=16)[0],
        layer_of("mxfp4", inner=160)[0],
    ]
    assert [supported(each, 90) for each in on_hopper] == [[]] * len(on_hopper)
    assert supported(replace(nvfp4, weight=replace(nvfp4.weight, input_scales=None)), 100) == []
    nvfp4.weight.up.weight.row_scales[1, 0::2] *= 2  # one expert's gate has a scale of its own
    assert supported(nvfp4, 100) == []


def test_the_fp8_kernel_is_missing_without_nvcc(supported, monkeypatch, tmp_path):
    monkeypatch.delenv("TRTLLM_DG_NVCC_COMPILER", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "need nvcc" in candidates(layer_of("fp8-block")[0], 90)[FP8].why_missing


@pytest.mark.full
@pytest.mark.parametrize(("name", "capability"), [(MXFP4_A16, 90), (MXFP4, 121)])
def test_a_kernel_is_missing_until_flashinfer_has_its_module(
    monkeypatch, tmp_path, name, capability
):
    jit = pytest.importorskip("flashinfer.jit")
    uncached = flashinfer_experts._why_not_built.__wrapped__
    monkeypatch.setattr(flashinfer_experts, "_why_not_built", uncached)
    monkeypatch.setattr(flashinfer_experts.flashinfer_backend, "why_unavailable", lambda *_: None)
    monkeypatch.setattr(jit.core, "check_cuda_arch", lambda: None)
    monkeypatch.setattr(jit.fused_moe, "generate_gemm_operations", lambda *_, **__: None)
    context = jit.fused_moe.current_compilation_context
    monkeypatch.setattr(context, "get_nvcc_flags_list", lambda *_, **__: [])
    monkeypatch.setattr(jit.env, "FLASHINFER_AOT_PROVIDERS", ())
    for folder in "AOT", "JIT", "GEN_SRC":
        monkeypatch.setattr(jit.env, f"FLASHINFER_{folder}_DIR", tmp_path / folder)
    layer, _ = layer_of("mxfp4")
    assert "install-jit-cache-wheel" in candidates(layer, capability)[name].why_missing

    module = f"fused_moe_{capability // 10}0"
    (tmp_path / "AOT" / module).mkdir(parents=True)
    (tmp_path / "AOT" / module / f"{module}.so").touch()
    assert candidates(layer, capability)[name].why_missing is None


def test_the_fp8_kernel_is_warmed_up_for_every_tile_and_with_its_largest_workspace_first():
    def decides_tile(size):
        """FlashInfer swaps the operands below 32 or 64 tokens, and then steps by 8 tokens."""
        return size < 32, size < 64, size <= 64, -(-size // (8 if size < 64 else 128))

    for limit in 5, 32, 100, 8192:
        sizes = flashinfer_experts.fp8_warm_up_sizes(limit)
        unseen = {*map(decides_tile, range(1, limit + 1))} - {*map(decides_tile, sizes)}
        assert (unseen, max(sizes), sizes[0]) == (set(), limit, limit)


def expected_results(layer, plain, x, assigned, activations):
    """Computes each token on its own, from the weights before they were packed."""

    def project(values, matrix, bias, matmul):
        scale = INPUT_SCALES[matmul] if activations == formats.NVFP4 else None
        values = formats.round_activations(values.bfloat16(), activations, global_scale=scale)
        return (values @ matrix.T).bfloat16().float() + (0 if bias is None else bias)

    out, x = torch.zeros(x.shape), x.cpu()
    for row, k in (assigned.topk_ids >= 0).nonzero().tolist():
        expert, token = plain[assigned.topk_ids[row, k]], x[row, None]
        biases = expert.biases or [None] * 3
        up = project(token, expert.up, biases[1], 0)
        if expert.gate is None:
            hidden = rowwise.ACTIVATIONS[layer.glu.activation](up)
        else:
            hidden = rowwise.gated(project(token, expert.gate, biases[0], 0), up, layer.glu)
        out[row] += (
            project(hidden, expert.down, biases[2], 1)[0] * assigned.topk_weights[row, k].item()
        )
    return out.to(DEVICE)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"hidden": 256, "inner": 384}) for name in KERNELS),
        *((name, {"glu": RELU2, "has_gate": False}) for name in (FP8, NVFP4, BY_BLOCK)),
        *((name, {"glu": GluParams("gelu_tanh")}) for name in (FP8, BY_CHANNEL)),
        *((name, {"glu": GluParams(limit=0.5)}) for name in (FP8, BY_BLOCK)),
        (BY_CHANNEL, {"hidden": 80, "inner": 48, "glu": GPT_OSS}),
        *(
            (name, {"hidden": 480, "inner": 608, "glu": GPT_OSS, "has_biases": True})
            for name in (NVFP4, MXFP4, MXFP4_A16)
        ),
    ],
)
def test_a_kernel_matches_the_weights_before_packing(monkeypatch, name, options):
    check_kernel(monkeypatch, name, **options)


@pytest.mark.gpu
def test_the_fused_fp8_kernel_matches_on_one_block(monkeypatch):
    check_kernel(monkeypatch, FP8)


def check_kernel(monkeypatch, name, **options):
    (layout, _, activations), noise = KERNELS[name], Noise()
    layer, plain = layer_of(layout, **options)
    candidate, _ = use_library(monkeypatch, name, layer)
    assert (candidate.why_unsupported, candidate.kernel.activations) == (None, activations)
    layer.weight.replace_with(candidate.kernel.prepare(layer))

    x, logits = noise(7, layer.hidden_size, dtype=torch.bfloat16), noise(7, 3)
    tokens, positions, residual = ints([0] * 7), ints([0, 1, -1, 2, 3, 4, 5]), x / 16
    x[2] = torch.nan
    assigned = route(logits, tokens, ROUTER, positions)
    expected = expected_results(layer, plain, x, assigned, activations) + residual
    found = fused_moe(x, logits, tokens, ROUTER, layer.weight, layer.glu, residual, positions)
    assert experts_error(found, expected, activations) <= 1
    assert found.is_contiguous()
    assert torch.equal(found[2], residual[2])
    assert fused_moe(x[:0], logits[:0], tokens[:0], ROUTER, layer.weight).shape == x[:0].shape


@pytest.mark.gpu
@pytest.mark.full
@every_kernel
def test_a_kernel_wins_its_trial_in_a_graph_and_replaces_the_weights_once(
    monkeypatch, graphs, name
):
    layer, _ = layer_of(KERNELS[name][0], hidden=256, router=SHARDED)
    _, capability = use_library(monkeypatch, name, layer, None if ON_GPU else graphs)
    context = trial_context(layer.weight, SHARDED, capability=capability, max_num_tokens=12)
    words = weakref.ref(layer.weight.up.weight.words)
    choose_experts(context)
    passed = [each for each, outcome in outcomes(context).items() if outcome != "unsupported"]
    assert passed == [name, "triton"]
    assert context.selector.records[0].winner == name
    assert words() is None
    kernel = layer.weight.library_kernel
    choose_experts(context)
    assert layer.weight.library_kernel is kernel is not None


@pytest.mark.gpu
@pytest.mark.full
@every_kernel
def test_a_kernel_that_swaps_gate_and_up_is_dropped_for_triton(monkeypatch, name):
    def swapped(projection, tensor, *shape):
        return right(projection, tensor, *shape).roll(shape[0], 1)

    layer, _ = layer_of(KERNELS[name][0], hidden=256)
    _, capability = use_library(monkeypatch, name, layer)
    right = expert_layer.stack_rows
    for module in expert_layer, flashinfer_experts:
        monkeypatch.setattr(module, "stack_rows", swapped)
    context = trial_context(layer.weight, ROUTER, capability=capability, max_num_tokens=2)
    choose_experts(context)
    assert (outcomes(context)[name], outcomes(context)["triton"]) == ("wrong", "passed")
    assert layer.weight.library_kernel is None


def test_only_a_few_tokens_may_have_the_error_of_a_neighboring_code():
    expected = Noise()(9, 64)
    few, all_of_them = expected.clone(), expected * 1.08
    few[:2] = all_of_them[:2]
    assert experts_error(few.bfloat16(), expected, formats.FP8_PER_GROUP) <= 1
    assert experts_error(few.bfloat16(), expected) > 1
    assert experts_error(all_of_them.bfloat16(), expected, formats.NVFP4) > 1
    for value in 0, torch.nan:
        few[0] = value
        assert experts_error(few.bfloat16(), expected, formats.NVFP4) > 1


def test_a_token_of_a_dead_expert_may_be_flushed_to_zero():
    found = Noise()(2, 64).bfloat16()
    found[1] *= 1e-38
    flushed = found.float().masked_fill(found.abs() < torch.finfo().tiny, 0)
    assert not torch.equal(found.float(), flushed)
    assert experts_error(found, flushed) <= 1
    found[1] = 1e-6
    assert experts_error(found, flushed) > 1


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="the benchmark itself runs there")
@pytest.mark.parametrize(
    ("capability", "kernels"), [(90, {FP8, BY_CHANNEL, MXFP4_A16}), (100, {BY_BLOCK, NVFP4, MXFP4})]
)
def test_the_benchmark_runs_every_kernel_of_a_gpu(monkeypatch, capability, kernels):
    pytest.importorskip("flashinfer")
    libraries = ExpertLibraries(monkeypatch, capability)
    monkeypatch.setattr(benchmark.Gpu, "of", lambda device: benchmark.Gpu("a GPU", capability))
    shape = benchmark.ExpertShape(1, 1, 256, 128, ("fp8", "fp8-row", "nvfp4", "mxfp4"), (2,))
    found = {
        case.name.split()[3].rstrip(","): case.work()
        for case in benchmark.expert_cases({"Tiny": shape}, DEVICE)
        if "triton" not in case.name
    }
    assert set(found) == kernels
    assert all(each.isfinite().all() and each.any() for each in found.values())
    assert libraries.num_tunings == len(kernels & {NVFP4, MXFP4, MXFP4_A16})


@pytest.mark.full
@pytest.mark.parametrize("chip", [80, 90, 100])
def test_the_kernel_that_sorts_and_quantizes_compiles_once_for_all_batches(chip):
    assert run_as_script(__file__, chip) == {"binaries": 4, "defects": [], "spilled": 0}


def compile_sorting(chip):
    compiled = compile_launches(pytest.MonkeyPatch(), chip)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def matmul(x, scales, weight, weight_scales, starts):
        return empty(len(x), weight.shape[1])

    up, down = (
        empty(256, *each, dtype=torch.float8_e4m3fn) for each in [(3072, 7168), (7168, 1536)]
    )
    for activations in formats.FP8_PER_GROUP, formats.FP8_PER_TOKEN:
        run = sorted_experts._SortedExperts(matmul, activations, SWIGLU, (up, None), (down, None))
        for count in 1, 16, 999:
            logits = empty(count, 256, dtype=torch.float32)
            run(empty(count, 7168), route(logits, None, MoERouting(256, 8)), None)
    own = [each for each in compiled.values() if each.name == "_quantize_sorted"]
    defects = find_defects(compiled.values())
    return {"binaries": len(own), "defects": defects, "spilled": max(map(spilled_bytes, own))}


if __name__ == "__main__":
    print(json.dumps(compile_sorting(int(sys.argv[1]))))
