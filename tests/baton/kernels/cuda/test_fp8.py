"""Checks the FP8 matmuls against matmuls with the dequantized weights."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import fp8_matmul
from baton.kernels.cuda.moe import experts
from baton.kernels.interface import ExpertWeights, ForwardBatch
from baton.kernels.params import GluParams, MoERouting
from baton.kernels.reference import ReferenceBackend
from baton.kernels.reference.ops import ReferenceOps
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.fp8 import dequantized, every_code, fp8_checkpoint, random_fp8
from tests.support.noise import DTYPES, Noise, assert_near, assert_rounded, ints
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, generate, random_tokens

pytestmark = pytest.mark.gpu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_is_dequantized_exactly(dtype):
    weight, values = every_code()
    weight, values = fp8_matmul.pack(weight, DEVICE), values.to(DEVICE)
    assert torch.equal(fp8_matmul.dequantize(weight, dtype).float(), values)
    for count in (4, 40) if ON_GPU else (4,):
        x = torch.eye(256, dtype=dtype, device=DEVICE)[126 : 126 + count]
        assert torch.equal(fp8_matmul.matmul(x, weight).float(), values.T[126 : 126 + count])


@pytest.mark.parametrize(
    ("dtype", "count", "outputs", "inputs", "layout"),
    [
        (BF16, 0, 16, 16, {}),
        (BF16, 1, 256, 256, {"height": 128}),
        (BF16, 3, 40, 1100, {"height": 8, "offset": 75}),  # uses split-K
        (BF16, 70, 96, 192, {"height": 32, "offset": 64}),
        (F16, 17, 70, 1024, {"by_row": True}),
        (F16, 2, 6, 5, {"offset": 125}),
        (F32, 19, 35, 300, {"offset": 22}),
        full(BF16, 9, 512, 4096, {"height": 128}),
        full(BF16, 200, 192, 2048, {"height": 64}),
    ],
)
def test_a_matmul_matches(dtype, count, outputs, inputs, layout):
    weight, values = random_fp8(outputs, inputs, **layout)
    weight, values, noise = fp8_matmul.pack(weight, DEVICE), values.to(DEVICE), Noise()
    x, residual = noise(count, inputs, dtype=dtype), noise(count, outputs, dtype=dtype)
    bias, expected = noise(outputs, dtype=dtype), x.float() @ values.T
    assert_rounded(fp8_matmul.dequantize(weight, dtype), values)
    assert_near(fp8_matmul.matmul(x, weight, dtype=F32), expected, F32)
    expected += bias + residual.float()
    assert fp8_matmul.matmul(x, weight, bias, residual) is residual
    assert_near(residual, expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "count", "hidden", "inner", "cut"),
    [
        (BF16, 3, 256, 128, {"height": 128}),
        (BF16, 60, 136, 96, {"height": 8, "offset": 64}),
        (F16, 2, 70, 35, {"by_row": True}),
        (F32, 5, 140, 21, {"offset": 117}),
        full(BF16, 300, 1280, 256, {"height": 128}),
    ],
)
def test_an_moe_layer_matches(dtype, count, hidden, inner, cut):
    routing, noise, glu = MoERouting(3, 2), Noise(), GluParams(limit=2)
    up_layout = cut | {"offset": 0}
    shapes = (inner, hidden, up_layout), (inner, hidden, up_layout), (hidden, inner, cut)
    pairs = [
        [random_fp8(*size, **rest, seed=3 * expert + i) for i, (*size, rest) in enumerate(shapes)]
        for expert in range(routing.num_experts)
    ]
    quantized, exact = ([[pair[side] for pair in each] for each in pairs] for side in range(2))
    x, logits, tokens = noise(count, hidden, dtype=dtype), noise(count, 3), ints([0] * count)
    batch = ForwardBatch(tokens, np.array([0, count]), np.array([count]), (), np.array([]))
    plain = ReferenceBackend(DEVICE, F32).pack_experts(
        routing.num_experts, [ExpertWeights(*each) for each in exact]
    )
    expected = ReferenceOps(batch, F32, None).moe(x.float(), logits, routing, plain, glu=glu)
    weight = experts.pack_experts(routing.num_experts, quantized, dtype, DEVICE)
    assert_near(experts.fused_moe(x, logits, tokens, routing, weight, glu), expected, dtype)


@pytest.mark.full
@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "block"), ("qwen2", "channel")])
def test_a_checkpoint_matches_in_short_steps_and_in_one_long_enough_for_cublas(
    tmp_path, monkeypatch, family, kind
):
    monkeypatch.setattr(fp8_matmul, "MAX_FUSED_ROWS", 32)
    folder = fp8_checkpoint(tmp_path, family, kind, num_hidden_layers=1)
    loaded = load_cuda(folder, attention_backend="triton", max_running_requests=2)
    request = generate(loaded, ManualRequest(loaded, random_tokens(40)), 3)
    request.assert_matches(Oracle(dequantized(folder)))
