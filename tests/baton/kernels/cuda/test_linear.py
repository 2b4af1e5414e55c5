"""Checks the libraries' dense matmuls with quantized weights, and the choice among them."""

import math
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import int4_matmul, quantized_activations, scaled_matmul
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.linear import CudaLinearWeight, linear
from baton.kernels.cuda.linear_choice import choose_linear, linear_candidates
from baton.kernels.cuda.op_tracer import OpTracer, TracedTensor
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, pack_quantized
from baton.kernels.cuda.trials import results
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits
from baton.kernels.quantized import QuantizedWeight, WeightLayout
from baton.kernels.reference import activation_quantization as reference
from baton.models.config import read_json, with_quantization
from baton.models.families import find_family
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import SafetensorsSource
from baton.models.shard import Shard
from baton_common.errors import StartupError
from benchmarks import quantized_weights
from benchmarks.model_loading import config_of
from benchmarks.quantized_weights import QuantizedSizes
from tests.support.cuda import DEVICE, ON_GPU, Traffic, load_cuda, random_executor, skip_launches
from tests.support.families import family_checkpoint
from tests.support.noise import Noise, assert_near
from tests.support.plans import ManualRequest, generate, random_tokens
from tests.support.quantized import LAYOUTS, random_quantized
from tests.support.scaled_mm import ScaledMatmuls, numbers_of, unswizzle

# The interpreter warns about the rows of padding.
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
META = torch.device("meta")
FORMATS = LAYOUTS | {
    "mxfp8": WeightLayout("fp8", 32, torch.float8_e8m0fnu),
    "int4-256": WeightLayout("int4", 256, BF16),
}
WHOLE_BLOCKS = {"block_rows": 128}
FLASHINFER_CHECK = "baton.kernels.cuda.attention.flashinfer_backend.why_unavailable"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def random_weight(name, outputs, inputs, *, w4a4=True, **cut):
    weight, values = random_quantized(FORMATS[name], outputs, inputs, **cut)
    return replace(weight, allows_fp4_activations=w4a4 and weight.element == "fp4"), values


@pytest.fixture(autouse=True)
def trial_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def pretend(monkeypatch, graphs):
    """Returns a function that stands in for a GPU's libraries, and returns the capability.

    On a GPU, it replaces nothing and returns that GPU's own capability.
    """

    def stand_in(capability, kernel=""):
        if ON_GPU:
            return Gpu.of(DEVICE).capability
        libraries = ScaledMatmuls(monkeypatch, capability, graphs)
        if kernel.startswith("flashinfer"):
            pytest.importorskip("flashinfer")
            libraries.with_flashinfer()
        return capability

    return stand_in


def choose(weight, capability, *, dtype=BF16, rows=3, use=OpTracer.linear, shared=False, **options):
    """Runs the trial of one packed weight, and returns the selector's records."""
    limits = BatchLimits(rows, 1, 16)
    trace = OpTracer(limits, 4)
    use(trace, TracedTensor(weight.shape[1]), weight)
    device = getattr(weight.weight, "words", torch.empty(0, device=DEVICE)).device
    selector = KernelSelector(device, gpu=Gpu("test", capability, 4), **options)
    choose_linear(TrialContext(selector, trace, limits, dtype, None, 1, has_shared_weights=shared))
    return selector.records


def with_residual(trace, x, weight):
    trace.linear(x, weight, residual=x)


def as_tied_head(trace, x, weight):
    trace.embed(weight)
    trace.linear_float32(x, weight)


def slower_each_time():
    """Returns a timer by which the first candidate that passes is the fastest."""
    ticks = count(1)
    return lambda work: [work(), next(ticks)][1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fmt", "inputs", "width"),
    [
        (reference.FP8_PER_TOKEN, 300, 320),
        (reference.FP8_PER_GROUP, 384, 384),
        (reference.MXFP8, 384, 384),
        (reference.MXFP4, 384, 384),
        (reference.NVFP4, 320, 320),
    ],
    ids=str,
)
def test_activations_get_the_codes_and_scales_of_the_reference(monkeypatch, fmt, inputs, width):
    for name in ("_BLOCK", "_TOKEN_BLOCK"):  # each row then has a whole block and a short one
        monkeypatch.setattr(quantized_activations, name, 256)
    x = Noise()(3, inputs) * torch.logspace(-6, 2, inputs, device=DEVICE)
    x = torch.stack([x[0], x[1].flip(0), x[2] * 0]).to(BF16)
    is_swizzled = fmt.scale_dtype != F32
    rows = 128 if is_swizzled else 4
    found = quantized_activations.quantize_activations(x, fmt, rows, width)
    numbers, scales = numbers_of(found.codes), torch.ones(rows, 1)
    if is_swizzled:
        scales = unswizzle(found.group_scales, rows, width // fmt.group_size)
    else:
        numbers = numbers.view(rows, -1, 32, 2).mT.flatten(1)
        scales = scales if found.group_scales is None else found.group_scales.T.cpu()
    if found.token_scales is not None:
        scales = scales * found.token_scales.cpu()[:, None]
    values = numbers * scales.repeat_interleave(width // scales.shape[1], 1)
    expected = torch.zeros(3, width)
    expected[:, :inputs] = reference.round_activations(x.cpu(), fmt)
    # A GPU's division is not exact, so there a value that is halfway may get the other code.
    assert (~values[:3].isclose(expected, rtol=1e-6, atol=0)).sum() <= 8 * ON_GPU


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "capability", "name", "dtype", "rows", "outputs", "inputs", "cut"),
    [
        ("torch.fp8", 89, "fp8-row", F16, 3, 16, 100, {}),
        ("torch.fp8", 90, "fp8-block", BF16, 1, 256, 384, WHOLE_BLOCKS),
        ("torch.fp8", 90, "fp8-block", BF16, 3, 48, 256, {"block_rows": 16}),
        ("torch.fp8", 90, "fp8-block", BF16, 2, 128, 96, WHOLE_BLOCKS),  # a shard of one group
        ("torch.int4", 80, "int4-128-zeros", BF16, 3, 24, 256, {}),
        ("torch.int4", 80, "int4-256", BF16, int4_matmul.MAX_TINYGEMM_ROWS + 1, 40, 512, {}),
        ("torch.int4", 80, "int4-128-zeros", BF16, int4_matmul.MAX_TINYGEMM_ROWS + 1, 8, 256, {}),
        full("flashinfer.fp8", 100, "fp8-block", BF16, 3, 256, 384, WHOLE_BLOCKS),
        full("flashinfer.fp8", 120, "fp8-block", F16, 65, 128, 256, WHOLE_BLOCKS),
        full("torch.fp8", 120, "mxfp8", BF16, 3, 144, 256, {}),
        full("torch.fp4", 120, "nvfp4", F16, 130, 144, 192, {}),
        full("torch.fp4", 100, "mxfp4", BF16, 3, 144, 256, {}),
        *[
            (kernel, 0, name, BF16, rows, 1024, 4096, WHOLE_BLOCKS if name == "fp8-block" else {})
            for kernel, names in {
                "torch.fp8": ["fp8-row", "fp8-block", "mxfp8"],
                "flashinfer.fp8": ["fp8-block"],
                "torch.fp4": ["nvfp4", "mxfp4"],
                "torch.int4": ["int4-128", "int4-128-zeros"],
            }.items()
            for name in names
            for rows in [1, 33, 1001] * ON_GPU
        ],
    ],
    ids=str,
)
def test_a_library_matmul_matches_a_reference_that_quantizes_alike(
    pretend, kernel, capability, name, dtype, rows, outputs, inputs, cut
):
    weight, values = random_weight(name, outputs, inputs, **cut)
    packed, noise = pack_quantized(weight, DEVICE), Noise()
    candidates = linear_candidates(packed, pretend(capability, kernel), dtype)
    (found,) = (each for each in candidates if each.name == kernel)
    assert found.quantizes_activations == (found.kernel.activations is not None)
    if reason := found.why_unsupported or found.why_missing:
        assert ON_GPU, reason
        pytest.skip(reason)
    fmt, matrix = found.kernel.activations, found.kernel.matrix_for(packed)
    x = reference.round_activations(noise(rows, inputs), fmt).to(dtype)
    expected = reference.round_activations(x, fmt) @ values.to(DEVICE).T
    assert_near(linear(x, CudaLinearWeight(matrix, None)), expected, dtype)
    assert linear(x[:0], CudaLinearWeight(matrix, None)).shape == (0, outputs)

    padded = torch.cat([x, torch.full_like(x[:1], torch.nan)])
    bias, residual = noise(outputs, dtype=dtype), noise(rows + 1, outputs, dtype=dtype)
    expected += bias + residual[:rows].float()
    assert linear(padded, CudaLinearWeight(matrix, bias), residual) is residual
    assert_near(residual[:rows], expected, dtype)


def usable(weight, capability, dtype=BF16, **options):
    candidates = linear_candidates(pack_quantized(weight, META), capability, dtype, **options)
    return " ".join(each.name for each in candidates[:-1] if not each.why_unsupported)


@pytest.mark.parametrize(
    ("name", "cut", "by_capability"),
    [
        ("fp8-row", {}, ["", *["torch.fp8"] * 4]),
        ("fp8-block", WHOLE_BLOCKS, ["", "", "torch.fp8", "flashinfer.fp8", "flashinfer.fp8"]),
        ("fp8-block", {"block_rows": 64}, ["", "", "torch.fp8", "", ""]),
        ("fp8-block", WHOLE_BLOCKS | {"offset": 64}, [""] * 5),
        ("mxfp8", {}, ["", "", "", "torch.fp8", "torch.fp8"]),
        ("nvfp4", {}, ["", "", "", "torch.fp4", "torch.fp4"]),
        ("nvfp4", {"w4a4": False}, [""] * 5),
        ("nvfp4", {"offset": 8}, [""] * 5),
        ("mxfp4", {}, ["", "", "", "torch.fp4", ""]),
        ("mxfp4", {"w4a4": False}, [""] * 5),
        ("int4-128-zeros", {}, ["torch.int4"] * 5),
        ("int4-128", {"offset": 64}, [""] * 5),
        ("int4-32", {}, [""] * 5),
        ("int8-32", {}, [""] * 5),
    ],
    ids=str,
)
def test_each_gpu_gets_the_library_kernels_that_it_can_run(monkeypatch, name, cut, by_capability):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(FLASHINFER_CHECK, lambda device, dtype: None)
    weight, _ = random_weight(name, 128, 256, **cut)
    assert [usable(weight, each) for each in (80, 89, 90, 100, 120)] == by_capability
    assert {usable(weight, each, F32) for each in (80, 89, 90, 100, 120)} == {""}


def test_shapes_and_versions_that_a_library_lacks_are_left_to_triton(monkeypatch):
    assert usable(random_weight("fp8-row", 24, 256)[0], 90) == ""
    assert usable(random_weight("fp8-block", 128, 192, **WHOLE_BLOCKS)[0], 90) == ""
    assert usable(random_weight("nvfp4", 16, 96)[0], 100) == ""
    assert usable(random_weight("int4-128", 12, 256)[0], 90) == ""
    assert usable(random_weight("int4-128", 16, 256)[0], 90, F16) == ""
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert usable(random_weight("fp8-block", 128, 256, **WHOLE_BLOCKS)[0], 90) == ""


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("fp8-row", 90, "torch.fp8"),
        ("fp8-block", 90, "torch.fp8"),
        ("mxfp8", 100, "triton"),
        ("nvfp4", 100, "triton"),
        ("int4-128", 90, "triton"),
    ],
)
def test_shared_weights_are_read_in_place_or_left_to_triton(name, capability, expected):
    cpu = torch.device("cpu")
    weight = CudaLinearWeight(pack_quantized(random_weight(name, 16, 256)[0], cpu), None)
    words = weight.weight.words
    choose(weight, capability, shared=True)
    assert weight.kernel_name == expected
    found = weight.weight.words if expected == "triton" else weight.weight.codes
    assert found.data_ptr() == words.data_ptr()


@pytest.mark.parametrize(
    ("name", "capability", "cut"),
    [
        ("fp8-row", 89, {}),
        ("fp8-block", 90, WHOLE_BLOCKS),
        ("fp8-block", 90, {"block_rows": 64}),
        ("mxfp8", 100, {}),
        ("nvfp4", 100, {}),
        ("mxfp4", 100, {}),
        ("int4-128", 80, {}),
    ],
    ids=str,
)
def test_a_winner_adds_at_most_a_few_percent_and_only_queues_work(
    monkeypatch, name, capability, cut
):
    libraries, _ = ScaledMatmuls(monkeypatch, capability), skip_launches(monkeypatch)
    plain, _ = random_weight(name, 128, 512, **cut)
    weight = CudaLinearWeight(pack_quantized(plain, META), None)
    choose(weight, capability)
    prepared = weight.weight
    choose(weight, capability)  # a worker compiles its model twice
    assert weight.weight is prepared
    tensors = [each for each in vars(prepared).values() if torch.is_tensor(each)]
    assert sum(each.nbytes for each in tensors) < 1.032 * plain.nbytes
    with Traffic([]) as traffic:
        for rows in (1, 300):
            linear(torch.empty(rows, 512, dtype=BF16, device=META), weight)
    assert libraries.calls
    assert not traffic.downloads


@pytest.mark.parametrize("setting", [{"excluded": ["torch.fp8"]}, {"quantizes_activations": False}])
def test_a_setting_keeps_the_activations_unquantized(setting):
    weight = CudaLinearWeight(pack_quantized(random_weight("fp8-row", 16, 64)[0], META), None)
    choose(weight, 90, **setting)
    assert weight.kernel_name == "triton"
    assert isinstance(weight.weight, CudaQuantizedWeight)


def test_a_w4a16_layer_does_not_inherit_the_choice_of_a_w4a4_layer_of_its_shape():
    backend, limits = CudaBackend(META, BF16, attention="triton"), BatchLimits(1, 1, 16)
    parts = [random_weight("nvfp4", 16, 64, w4a4=each)[0] for each in (True, False)]
    weights = [*map(backend.pack, parts), backend.pack_gated(*parts)]
    trace, selector = OpTracer(limits, 4), KernelSelector(META, gpu=Gpu("B200", 100, 148))
    for weight in weights:
        trace.linear(TracedTensor(64), weight)
    choose_linear(TrialContext(selector, trace, limits, BF16))
    assert [weight.kernel_name for weight in weights] == ["torch.fp4", "triton", "triton"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "capability", "dtype", "outputs", "cut"),
    [
        ("fp8-row", 89, F16, 16, {}),
        full("int4-128-zeros", 80, BF16, 8, {}),
        ("int8-32", 90, F32, 1, {"offset": 7}),
        full("fp8-block", 90, BF16, 128, WHOLE_BLOCKS),
        full("fp8-block", 100, BF16, 128, WHOLE_BLOCKS),
        full("mxfp8", 120, BF16, 16, {}),
        full("nvfp4", 100, F16, 16, {}),
        full("mxfp4", 100, BF16, 16, {}),
    ],
    ids=str,
)
def test_every_usable_kernel_passes_its_trial(pretend, name, capability, dtype, outputs, cut):
    capability = pretend(capability, "flashinfer" * (capability == 100 and name == "fp8-block"))
    matrix = pack_quantized(random_weight(name, outputs, 256, **cut)[0], DEVICE)
    weight = CudaLinearWeight(matrix, Noise()(outputs, dtype=dtype))
    options = {"rows": 2048} if ON_GPU else {"repeats": 1, "timer": slower_each_time()}
    (record,) = choose(weight, capability, dtype=dtype, use=with_residual, **options)
    outcomes = [each.outcome for each in record.results.values()]
    assert set(outcomes) <= {"passed", "unsupported", *["missing"] * ON_GPU}, record
    assert weight.kernel_name == record.winner
    assert ON_GPU or (record.winner == "triton") == (name == "int8-32")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("use", [with_residual, OpTracer.gate_up_glu, as_tied_head])
def test_cublas_passes_its_trial_even_with_unused_rows_of_garbage(dtype, use):
    matrix = Noise()(6, 40, dtype=dtype)
    matrix[4], matrix[5] = torch.nan, torch.finfo(dtype).max
    weight = CudaLinearWeight(matrix, Noise()(6, dtype=dtype))
    (record,) = choose(weight, 90, dtype=dtype, rows=300, use=use, repeats=2)
    assert record.winner == "torch"


@pytest.mark.gpu
def test_a_tied_head_is_checked_as_both_and_never_gets_quantized_activations():
    matrix = pack_quantized(random_weight("fp8-row", 16, 64)[0], DEVICE)
    weight = CudaLinearWeight(matrix, None)
    records = choose(weight, 90, use=as_tied_head, repeats=1)
    found = [(each.operation, *each.results) for each in records]
    assert found == [("embed", "triton"), ("linear_float32", "triton")]
    assert weight.weight is matrix


@pytest.mark.gpu
def test_a_kernel_that_mixes_up_scales_is_dropped_although_the_checkpoint_has_only_one(
    monkeypatch, pretend
):
    if (capability := pretend(89)) < 89:
        pytest.skip("the GPU has no FP8")
    right = scaled_matmul._torch_rowwise

    def wrong(x, codes, scales, dtype):
        return right(x, codes, scales.roll(1), dtype)

    monkeypatch.setattr(scaled_matmul, "_torch_rowwise", wrong)
    plain, _ = random_weight("fp8-row", 16, 64)
    matrix = pack_quantized(QuantizedWeight("fp8", plain.codes, torch.ones(16, 1), 64), DEVICE)
    weight = CudaLinearWeight(matrix, None)
    (record,) = choose(weight, capability, rows=1, repeats=1)
    assert (record.results["torch.fp8"].outcome, weight.kernel_name) == ("wrong", "triton")
    assert weight.weight is matrix


@pytest.mark.gpu
def test_a_worker_does_not_start_if_its_only_matmul_ignores_the_bias(monkeypatch):
    monkeypatch.setattr("baton.kernels.cuda.linear.functional", SimpleNamespace(linear=no_bias))
    weight = CudaLinearWeight(Noise()(6, 40, dtype=BF16) / 1000, torch.zeros(6))
    with pytest.raises(StartupError, match=r"linear \(6 x 40, bfloat16, bias, rows \[1, 3\]\)"):
        choose(weight, 90, repeats=1)


def no_bias(x, matrix, bias):
    return x @ matrix.T


@pytest.mark.parametrize(
    ("algorithm", "kernel"), [("NVFP4", "torch.fp4"), ("W4A16_NVFP4", "triton")]
)
def test_a_checkpoint_gets_4_bit_activations_only_if_it_declares_them(
    monkeypatch, algorithm, kernel
):
    ScaledMatmuls(monkeypatch, 100), skip_launches(monkeypatch)
    selector = KernelSelector(META, gpu=Gpu("B200", 100, 148))
    backend = CudaBackend(META, BF16, attention="triton", selector=selector)
    declared = {"quant_method": "modelopt", "quant_algo": algorithm}
    random_executor(backend, None, quantization_config=declared, intermediate_size=128, head_dim=64)
    assert {each.winner for each in selector.records if each.operation == "linear"} == {kernel}


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_a_model_runs_in_graphs_with_fp8_matmuls_close_to_those_of_triton(
    tmp_path, monkeypatch, pretend, family
):
    if pretend(90) != 90:
        pytest.skip("torch has FP8 block scales only on sm_90")
    if not ON_GPU:
        monkeypatch.setattr(Gpu, "of", lambda device: Gpu("H100", 90, 4))
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    folder = family_checkpoint(tmp_path / "model", family, **sizes)
    settings = {"quantization": "fp8", "dtype": "bfloat16", "attention_backend": "triton"}
    settings |= {"max_running_requests": 1, "chunked_prefill_size": 16}
    exact = load_cuda(folder, **settings, exclude_kernels="torch.fp8,flashinfer.fp8")
    monkeypatch.setattr(results, "_MIN_SPEEDUP", math.inf)  # the first correct kernel wins
    rounded = load_cuda(folder, **settings)
    assert ("linear", "torch.fp8", "chosen") not in exact.kernel_outcomes
    assert ("linear", "torch.fp8", "chosen") in rounded.kernel_outcomes

    expected = generate(exact, ManualRequest(exact, random_tokens(9)), 3)
    found = ManualRequest(rounded, expected.prompt)
    for index, token in enumerate(expected.output):  # both continue with the same tokens
        generate(rounded, found, index + 1).output[-1] = token
    assert found.logprobs != expected.logprobs
    assert found.logprobs == pytest.approx(expected.logprobs, abs=0.25)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        (80, {"awq by torch.int4"}),
        (90, {"awq by torch.int4", "fp8 by torch.fp8", "fp8-row by torch.fp8"}),
        (120, {"awq by torch.int4", "fp8-row by torch.fp8", "nvfp4 by torch.fp4"}),
    ],
)
def test_the_benchmark_times_each_usable_library_kernel(monkeypatch, capability, expected):
    libraries, _ = ScaledMatmuls(monkeypatch, capability), skip_launches(monkeypatch)
    monkeypatch.setattr(Gpu, "of", lambda device: Gpu("test", capability, 4))
    sizes = QuantizedSizes(tuple(quantized_weights.FORMATS), {"Tiny": (256, 256)}, {}, (3,), 1)
    cases = [each for each in quantized_weights.QuantizedCases(sizes, META) if " by " in each.name]
    assert {each.name.split(", ")[1] for each in cases} == expected
    assert all(each.work().shape == each.plain().shape for each in cases)
    assert libraries.calls == len(cases)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "deepseek_v4"])
def test_the_trials_reject_no_matrix_of_a_quantized_model(tmp_path, family):
    """Between them, these have gates with one output, tied embeddings and float32 mixers."""
    backend = CudaBackend(DEVICE, BF16, selector=KernelSelector(DEVICE, repeats=1))
    folder = family_checkpoint(tmp_path / "model", family)
    config = with_quantization(config_of(read_json(folder / "config.json")), "int4", "")
    loader = WeightLoader(
        SafetensorsSource(folder, config.tensor_renames), config, Shard(), backend, 16, int
    )
    model = find_family({"model_type": family}).build(config, loader)
    pools = [backend.create_pool(group, 1) for group in model.kv_groups("bfloat16", 16)]
    trace = OpTracer(limits := BatchLimits(3, 1, 16), 4)
    model.forward(trace, pools)
    choose_linear(TrialContext(backend.selector, trace, limits, BF16))
    found = {(operation, outcome) for operation, _, outcome in backend.selector.outcomes}
    assert {("embed", "chosen"), ("linear", "chosen"), ("linear_float32", "chosen")} <= found
    assert {outcome for _, outcome in found} <= {"chosen", "unsupported"}
