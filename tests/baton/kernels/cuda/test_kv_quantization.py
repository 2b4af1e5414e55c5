"""Checks quantized keys, values and latents on the CUDA backend against the reference."""

import logging
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from baton.cache.quantization import KVCodec
from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.params import AttentionParams, KVScales, NormParams
from baton_common.errors import StartupError
from tests.support import kv_quantization
from tests.support.cpu import random, rope, rows_of
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.families import family_checkpoint
from tests.support.plans import ManualRequest, generate, random_tokens

pytestmark = pytest.mark.gpu
every_format = pytest.mark.parametrize("name", kv_quantization.FORMATS)
FULL = pytest.mark.full


@pytest.fixture(autouse=True)
def rounding_as_a_gpu_does(monkeypatch):
    """Rounds to bfloat16 as a GPU does. The interpreter truncates, and that error adds up."""
    if ON_GPU:
        return
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def nearest(values, source, target, mode):
        if target.is_bf16():
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", nearest)


def backend(dtype="float32"):
    return CudaBackend(DEVICE, getattr(torch, dtype), attention="triton", graphs=False)


@every_format
@pytest.mark.parametrize(
    ("dtype", "shape"),  # heads, KV heads, head size, page size, window
    [
        ("float32", (3, 1, 96, 5, None)),
        pytest.param("bfloat16", (4, 2, 128, 16, None), marks=FULL),
        pytest.param("float16", (2, 1, 256, 16, 21), marks=FULL),
    ],
    ids=str,
)
def test_attention_matches(name, dtype, shape):
    exact = slice(None) if dtype == "float32" else slice(1, 2)  # keys are rounded after RoPE
    steps = [[2, 35], [1, 1]]
    kv_quantization.check_attention(backend(dtype), name, shape, steps, dtype, exact_parts=exact)


@pytest.mark.parametrize(
    ("name", "width"), [("fp8_e4m3", 96), pytest.param("turboquant", 512, marks=FULL)]
)
def test_sinks_a_value_norm_and_shared_kv_match(name, width):
    def build(backend, pools):
        qkv, q = rows_of(backend, 4 * width), rows_of(backend, 2 * width, seed=1)
        table, gain, scales, sinks = (
            each.to(backend.device)
            for each in (rope(width), random(width), (random(2, 1, width) / 2).exp(), random(2))
        )
        options = {"kv_scales": KVScales(*scales), "v_norm": NormParams(gain, 1e-3), "sinks": sinks}
        writer = AttentionParams(0, 1, 2, 1, width, width**-0.5, table, **options)
        reader = replace(writer, writes_kv=False, sinks=-sinks)
        return lambda ops: ops.concat(
            [ops.attention(qkv(ops), writer, pools[0]), ops.attention(q(ops), reader, pools[0])]
        )

    group = KVCacheGroup("kv", FullAttentionSpec(), 2, 1, width, "float32", 5)
    groups = [group.quantized(KVCodec.for_head(name, width))]
    kv_quantization.compare(backend(), groups, build, [[2, 7], [1, 1]], "float32")


@every_format
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float32", (3, 80, 48, 5)), pytest.param("bfloat16", (16, 576, 512, 16), marks=FULL)],
    ids=str,
)
def test_latent_attention_matches(name, dtype, shape):
    kv_quantization.check_latent(backend(dtype), name, shape, [[1, 6], [1, 1]], dtype)


@FULL
@every_format
def test_a_window_and_compressed_blocks_match(name):
    kv_quantization.check_compressed(backend(), name, [[3, 11], [1, 1]], "float32")


@every_format
def test_extreme_values_are_quantized_alike(name):
    kv_quantization.check_extremes(backend(), name)


def test_rows_move_as_bytes():
    kv_quantization.check_moves(backend(), "fp4_e2m1", 5)


@FULL
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "deepseek_v32", "deepseek_v4"])
def test_a_family_matches_the_reference_through_padded_graphs(tmp_path, graphs, family):
    folder = family_checkpoint(tmp_path, family)
    loaded = load_cuda(folder, max_running_requests=2, kv_cache_dtype="turboquant")
    request = generate(loaded, ManualRequest(loaded, random_tokens(11)), 5, pending=True)
    generated = request.prompt, request.output, request.logprobs
    kv_quantization.assert_answers_as_the_reference(folder, "turboquant", *generated)


@FULL
@pytest.mark.parametrize("name", kv_quantization.FORMATS[:2])
def test_flashinfer_reads_fp8_in_place(flashinfer, name):
    flash = CudaBackend(DEVICE, torch.bfloat16, attention="flashinfer", graphs=False)
    shape, steps = (4, 2, 128, 16, None), [[2, 35], [1, 1]]
    kv_quantization.check_attention(flash, name, shape, steps, "bfloat16", exact_parts=slice(1, 2))


@FULL
@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "fp4_e2m1"), ("gemma3_text", "fp8_e4m3"), ("deepseek_v3", "fp8_e5m2")],
)
def test_leaving_flashinfer_is_logged_or_refused(tmp_path, flashinfer, caplog, family, name):
    shape = {"head_dim": 128} if family != "deepseek_v3" else {}
    layers = {"layer_types": ["sliding_attention"] * 3} if family == "gemma3_text" else {}
    folder = family_checkpoint(tmp_path, family, **shape | layers)
    settings = {"kv_cache_dtype": name, "dtype": "bfloat16", "max_running_requests": 1}
    settings |= {"chunked_prefill_size": 16, "disable_decode_cuda_graph": True}
    with pytest.raises(StartupError, match=name):
        load_cuda(folder, attention_backend="flashinfer", **settings)
    with caplog.at_level(logging.WARNING):
        assert "Triton attention" in load_cuda(folder, **settings).backend
    assert "a slower path" in caplog.text
    assert name in caplog.text
