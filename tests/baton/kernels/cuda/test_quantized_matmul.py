"""Checks the matmuls and the embedding with quantized weights against the dequantized weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.quantized_weight import pack_quantized
from baton.kernels.interface import ExpertWeights, ForwardBatch
from baton.kernels.params import GluParams, MoERouting
from baton.kernels.quantized import ELEMENT_BITS, QuantizedWeight, WeightLayout
from baton.kernels.reference import ReferenceBackend
from baton.kernels.reference.ops import ReferenceOps
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.fp8 import dequantized, fp8_checkpoint
from tests.support.noise import DTYPES, Noise, assert_near, assert_rounded, ints
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, generate, random_tokens
from tests.support.quantized import LAYOUTS, random_quantized

pytestmark = pytest.mark.gpu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


# No checkpoint is known to have the last three, but the kernels take them.
ALL_LAYOUTS = LAYOUTS | {
    "int4-64": WeightLayout("int4", 64, BF16),
    "int4-row-zeros": WeightLayout("int4", None, F16, has_zeros=True),
    "int8-48-zeros": WeightLayout("int8", 48, has_zeros=True),
    "int4-256": WeightLayout("int4", 256),
    "fp8-32": WeightLayout("fp8", 32, torch.float8_e8m0fnu),
}


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [BF16], ids=str)
@pytest.mark.parametrize("element", ELEMENT_BITS)
def test_every_code_is_dequantized_exactly(element, dtype):
    codes = ((torch.arange(128) + torch.arange(256)[:, None]) % 256).to(torch.uint8)
    if element == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    weight = QuantizedWeight(element, codes, torch.ones(256, 1), 256)
    weight, values = pack_quantized(weight, DEVICE), weight.dequantize().to(DEVICE)
    assert torch.equal(quantized_matmul.dequantize(weight, dtype).float(), values)
    for count in (4, 128) if ON_GPU else (4,):
        width = values.shape[1]  # the columns picked below are in every slice of a word
        x = torch.eye(width, dtype=dtype, device=DEVICE)[torch.arange(count) * 33 % width]
        assert torch.equal(quantized_matmul.matmul(x, weight).float(), x.float() @ values.T)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=str)
def test_every_scale_of_one_byte_is_read_exactly(dtype):
    scales = torch.arange(256, dtype=torch.uint8)
    scales = scales[~scales.view(dtype).float().isnan(), None].view(dtype)
    ones = torch.full([len(scales), 1], 0x22, dtype=torch.uint8)
    weight = pack_quantized(QuantizedWeight("fp4", ones, scales, 2), DEVICE)
    assert torch.equal(quantized_matmul.dequantize(weight, F32).cpu(), scales.float().expand(-1, 2))


@pytest.mark.parametrize(
    ("name", "dtype", "count", "outputs", "inputs", "cut"),
    [
        ("fp8-block", BF16, 0, 16, 16, {}),
        ("fp8-block", BF16, 1, 256, 256, {"block_rows": 128}),
        ("fp8-block", BF16, 3, 40, 1100, {"block_rows": 8, "offset": 75}),  # uses split-K
        ("fp8-block", BF16, 70, 96, 192, {"block_rows": 32, "offset": 64}),
        ("fp8-row", F16, 17, 70, 1024, {}),
        ("fp8-block", F16, 2, 6, 5, {"offset": 125}),
        ("fp8-block", F32, 19, 35, 300, {"offset": 22}),
        ("fp8-32", BF16, 2, 12, 100, {"block_rows": 4, "offset": 31}),
        ("int8-32", BF16, 2, 20, 171, {"offset": 7}),
        ("int8-row", F16, 17, 9, 130, {}),
        ("int8-128-zeros", BF16, 3, 20, 260, {"offset": 100}),
        ("int8-48-zeros", F32, 3, 20, 150, {"offset": 41}),
        ("int4-32", F32, 2, 70, 256, {}),
        ("int4-64", F16, 2, 20, 200, {"offset": 62}),
        ("int4-128", BF16, 2, 6, 6, {"offset": 124}),
        ("int4-128-zeros", F16, 3, 20, 1100, {"offset": 76}),  # uses split-K
        ("int4-256", BF16, 1, 20, 400, {"offset": 200}),
        ("int4-row", F32, 1, 3, 2, {}),
        ("int4-row-zeros", BF16, 2, 20, 140, {}),
        ("nvfp4", BF16, 3, 20, 530, {"offset": 14}),  # uses split-K
        ("nvfp4", BF16, 17, 5, 70, {"offset": 2}),
        ("mxfp4", BF16, 17, 5, 140, {"offset": 30}),
        ("mxfp4", F16, 18, 20, 180, {"offset": 20}),
        full("fp8-block", BF16, 9, 512, 4096, {"block_rows": 128}),
        full("fp8-block", BF16, 200, 192, 2048, {"block_rows": 64}),
        # A GPU runs other code for each dtype and tile, which the interpreter does not.
        *[
            (name, dtype, count, 512, 4096, {})
            for name in LAYOUTS
            for dtype, count in [(BF16, 9), (BF16, 200), (F16, 9)] * ON_GPU
        ],
    ],
    ids=str,
)
def test_a_matmul_matches(name, dtype, count, outputs, inputs, cut):
    weight, values = random_quantized(ALL_LAYOUTS[name], outputs, inputs, **cut)
    weight, values, noise = pack_quantized(weight, DEVICE), values.to(DEVICE), Noise()
    x, residual = noise(count, inputs, dtype=dtype), noise(count, outputs, dtype=dtype)
    bias, expected = noise(outputs, dtype=dtype), x.float() @ values.T
    assert_rounded(quantized_matmul.dequantize(weight, dtype), values)
    found = quantized_matmul.matmul(x, weight, dtype=F32)
    assert_near(found, expected, F32)
    for _ in range(50 * ON_GPU):  # a race shows only now and then
        assert torch.equal(quantized_matmul.matmul(x, weight, dtype=F32), found)
    expected += bias + residual.float()
    assert quantized_matmul.matmul(x, weight, bias, residual) is residual
    assert_near(residual, expected, dtype)


@pytest.mark.parametrize(("name", "dtype"), [("int8-32", BF16), ("int8-row", F32)], ids=str)
def test_an_embedding_gives_zeros_for_the_tokens_of_other_ranks(name, dtype):
    table, values = random_quantized(LAYOUTS[name], 5, 150)
    tokens = ints([7, 11, 6, 12, 0, 9] * 6)
    found = quantized_matmul.embed(tokens, pack_quantized(table, DEVICE), 7, dtype)
    expected = values[[0, 4, 0, 0, 0, 2]] * torch.tensor([1, 1, 0, 0, 0, 1])[:, None]
    assert found.dtype == dtype
    assert_rounded(found, expected.repeat(6, 1).to(DEVICE))


@pytest.mark.parametrize(
    ("names", "dtype", "count", "hidden", "inner", "cut", "extra"),
    [
        ("fp8-block", BF16, 3, 256, 128, {"block_rows": 128}, ""),
        ("fp8-block", BF16, 60, 136, 96, {"block_rows": 8, "offset": 64}, ""),
        ("fp8-row", F16, 2, 70, 35, {}, ""),
        ("fp8-block", F32, 5, 140, 21, {"offset": 117}, ""),
        ("fp8-block", F32, 2, 132, 12, {"block_rows": 4}, "no gate"),
        ("mxfp4", F32, 3, 40, 36, {"offset": 8}, "biases"),
        ("nvfp4", F32, 3, 40, 20, {"offset": 4}, "no gate"),
        ("nvfp4 int8-row", F16, 3, 40, 20, {}, ""),
        ("int4-128-zeros", F16, 30, 136, 20, {"offset": 120}, ""),
        full("fp8-block", BF16, 300, 1280, 256, {"block_rows": 128}, ""),
        *[(name, BF16, n, 1280, 256, {}, "") for name in LAYOUTS for n in [5, 300] * ON_GPU],
    ],
    ids=str,
)
def test_an_moe_layer_matches(names, dtype, count, hidden, inner, cut, extra):
    routing, noise, glu = MoERouting(3, 2), Noise(), GluParams(limit=2)
    up_layout, down_layout = (LAYOUTS[names.split()[at]] for at in (0, -1))
    quantized, exact = [], []
    for seed in range(0, 3 * routing.num_experts, 3):
        gate, up = (
            random_quantized(up_layout, inner, hidden, **cut | {"offset": 0}, seed=seed + i)
            for i in range(2)
        )
        down = random_quantized(down_layout, hidden, inner, **cut, seed=seed + 2)
        biases = tuple(noise(size).cpu() for size in (inner, inner, hidden))
        change = {"": {}, "no gate": {"gate": None}, "biases": {"biases": biases}}[extra]
        for side, *matrices in zip((quantized, exact), gate, up, down, strict=True):
            side.append(replace(ExpertWeights(*matrices), **change))
    x, logits, tokens = noise(count, hidden, dtype=dtype), noise(count, 3), ints([0] * count)
    batch = ForwardBatch(tokens, np.array([0, count]), np.array([count]), (), np.array([]))
    plain = ReferenceBackend(DEVICE, F32).pack_experts(routing.num_experts, exact)
    expected = ReferenceOps(batch, F32, None).moe(x.float(), logits, routing, plain, glu=glu)
    weight = experts.pack_experts(routing.num_experts, quantized, dtype, DEVICE)
    assert_near(fused_moe(x, logits, tokens, routing, weight, glu), expected, dtype)


@pytest.mark.full
@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "block"), ("qwen2", "channel")])
def test_a_checkpoint_matches_in_short_steps_and_in_one_long_enough_for_cublas(
    tmp_path, monkeypatch, family, kind
):
    monkeypatch.setattr(quantized_matmul, "MAX_FUSED_ROWS", 32)
    folder = fp8_checkpoint(tmp_path, family, kind, num_hidden_layers=1)
    loaded = load_cuda(folder, attention_backend="triton", max_running_requests=2)
    request = generate(loaded, ManualRequest(loaded, random_tokens(40)), 3)
    request.assert_matches(Oracle(dequantized(folder)))
