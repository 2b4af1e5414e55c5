"""Checkpoints that each format's own library wrote, compared with what it dequantizes them to."""

import functools
import json
import shutil
from dataclasses import replace

import pytest
import torch

from baton.models.config import parse_config, read_model_config
from baton.models.families import find_family
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.matrices import MatrixFinder
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource
from baton.models.shard import Shard
from baton_common.errors import StartupError
from tests.support import quantizers
from tests.support.checkpoints import edit_config
from tests.support.families import family_checkpoint
from tests.support.fp8 import rewrite
from tests.support.plans import BACKENDS, load_small
from tests.support.quantized_models import check_quantized
from tests.support.quantizers import awq, compressed_tensors, gptq, modelopt, quantized_checkpoint

# One dense layer and one of experts. At TP 2, both kinds of MLP are cut inside a group of 128.
SIZES = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 384, "mlp_only_layers": [0]}
SIZES |= {"moe_intermediate_size": 384}
DOWN = "model.layers.0.mlp.down_proj"
FORMATS = {
    "awq": awq,
    "awq-rows": lambda: awq(-1),
    "gptq": gptq,
    "gptq-zeros": lambda: gptq(4, 32, sym=False),
    "gptq-8-rows": lambda: gptq(8, -1, desc_act=True),
    "gptq-v2": lambda: gptq(4, 64, checkpoint_format="gptq_v2"),
    "gptq-v2-8-zeros": lambda: gptq(8, sym=False, checkpoint_format="gptq_v2"),
    "ct-w4a16": lambda: compressed_tensors("W4A16", "pack-quantized"),
    "ct-w4a16-zeros": lambda: compressed_tensors("W4A16_ASYM", "pack-quantized", group_size=32),
    "ct-w8a16": lambda: compressed_tensors("W8A16", "pack-quantized"),
    "ct-w8a16-zeros": lambda: compressed_tensors("W8A8", "pack-quantized", symmetric=False),
    "ct-w4a8": lambda: compressed_tensors("W4A8", "int-quantized"),
    "ct-w8a8": lambda: compressed_tensors("W8A8", "int-quantized"),
    "ct-w8a8-tensor-zeros": lambda: compressed_tensors(
        "W8A8", "int-quantized", strategy="tensor", symmetric=False
    ),
    "ct-w8a8-block": lambda: compressed_tensors(
        "W8A8", "int-quantized", strategy="block", block_structure=[128, 128]
    ),
    "ct-fp8-tensor": lambda: compressed_tensors("FP8", "float-quantized"),
    "ct-fp8-channel": lambda: compressed_tensors("FP8_DYNAMIC", "float-quantized"),
    "ct-fp8-block": lambda: compressed_tensors("FP8_BLOCK", "float-quantized"),
    "ct-fp8-group": lambda: compressed_tensors(
        "FP8_DYNAMIC", "float-quantized", strategy="group", group_size=64
    ),
    "ct-mxfp8": lambda: compressed_tensors("MXFP8", "mxfp8-quantized"),
    "ct-nvfp4": lambda: compressed_tensors("NVFP4", "nvfp4-pack-quantized"),
    "ct-mxfp4": lambda: compressed_tensors("MXFP4", "mxfp4-pack-quantized"),
    "modelopt-fp8": lambda: modelopt("FP8"),
    "modelopt-fp8-channel": lambda: modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": lambda: modelopt("FP8_PB_WO"),
    "modelopt-mxfp8": lambda: modelopt("MXFP8"),
    "modelopt-nvfp4": lambda: modelopt("NVFP4"),
    "modelopt-mxfp4": lambda: modelopt("MXFP4"),
    "fp8-tensor": quantizers.fp8_per_tensor,
    "fp8-tensor-inv": lambda: quantizers.fp8_per_tensor("weight_scale_inv"),
}
LAYOUTS = "tp1", "tp2", "tp2-ep2"
QUICK = {("awq", "tp2"), ("modelopt-nvfp4", "tp2-ep2")}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp("plain"), "qwen3_moe", **SIZES)


@pytest.fixture(scope="module")
def checkpoints(plain, tmp_path_factory):
    """Gives a format's cached checkpoint and its float copy, which tests must not modify."""
    return functools.cache(
        lambda name: quantized_checkpoint(plain, tmp_path_factory.mktemp(name), FORMATS[name]())
    )


def parse(folder):
    raw = read_model_config(folder)
    family = find_family(raw)
    return family, parse_config(raw, family.DEFAULTS)


def read_down(folder, rows=range(128), columns=range(384)):
    matrix = MatrixFinder(SafetensorsSource(folder), parse(folder)[1]).find(DOWN, 128, 384)
    matrix.check(columns)
    return matrix.read(rows, columns)[0]


def check_sizes(folder):
    """Checks that the config alone gives the size that the files do."""
    family, config = parse(folder)
    sizes = set()
    for source in (SafetensorsSource(folder, config.tensor_renames), RandomTensorSource()):
        family.build(config, dry_run := DryRunLoader(source, config, Shard(1, 2)))
        sizes.add(dry_run.packed_bytes("bfloat16"))
    assert len(sizes) == 1


def check_model(folders, layout="tp2", backend="cpu"):
    check_quantized(*folders, layout, backend, dtype="float32")
    check_sizes(folders[0])


@pytest.mark.parametrize("name", FORMATS)
def test_any_slice_of_a_matrix_has_the_library_s_values(plain, tmp_path, name):
    folder, floats = quantized_checkpoint(plain, tmp_path, FORMATS[name](), DOWN)
    for part in [(range(128), range(384)), (range(13, 77), range(138, 330)), (range(3), range(2))]:
        found, expected = read_down(folder, *part).dequantize(), read_down(floats, *part)
        # NVFP4's two scales are applied in another order.
        torch.testing.assert_close(found, expected, atol=0, rtol=2**-21 * ("nvfp4" in name))


@pytest.mark.parametrize(
    ("name", "layout", "backend"),
    [
        pytest.param(
            name,
            layout,
            backend,
            marks=() if (name, layout) in QUICK and backend == "cpu" else pytest.mark.full,
        )
        for name in FORMATS
        for layout in LAYOUTS
        for backend in BACKENDS
    ],
)
def test_a_model_matches_transformers_and_keeps_its_id(checkpoints, name, layout, backend):
    check_model(checkpoints(name), layout, backend)


def test_modelopt_may_mix_formats_and_declare_them_only_in_its_own_file(plain, tmp_path):
    modules = {
        "FP8": ["model.layers.0.self_attn", "model.layers.1.self_attn.q_proj"],
        "MXFP8": ["model.layers.0.mlp", "model.layers.1.self_attn.k_proj"],
        "W4A16_NVFP4": ["model.layers.1.mlp.experts", "lm_head"],
    }
    layers = {name: {"quant_algo": each} for each in modules for name in modules[each]}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    packers = {rf"{name}(\..*_proj)?": modelopt(layers[name]["quant_algo"]).pack for name in layers}
    quantizer = quantizers.Quantizer(modelopt("FP8").config | config, None)
    folders = quantized_checkpoint(plain, tmp_path, quantizer, **packers)
    quantizers.move_to_hf_quant_config(folders[0])
    check_model(folders)


@pytest.mark.full
def test_gptq_s_dynamic_rules_and_lm_head_apply(plain, tmp_path):
    dynamic = {"-:.*k_proj": {}, "+:.*down_proj|.*up_proj|.*gate_proj": {"bits": 8, "sym": False}}
    packers = {".*k_proj": None, ".*mlp.*_proj": gptq(8, sym=False).pack}
    quantizer = gptq(dynamic=dynamic, lm_head=True)
    check_model(quantized_checkpoint(plain, tmp_path, quantizer, ".*_proj|lm_head", **packers))


@pytest.mark.full
def test_compressed_tensors_may_have_several_groups_and_an_int8_embedding(plain, tmp_path):
    rest, experts, table = (FORMATS[name]() for name in ("ct-fp8-block", "ct-nvfp4", "ct-w8a16"))
    groups = {
        target: each.config["config_groups"]["group_0"]
        | {"targets": [target], "format": each.config["format"]}
        for target, each in {"Linear": rest, "re:.*experts": experts, "Embedding": table}.items()
    }
    config = rest.config | {"config_groups": groups, "format": "mixed-precision"}
    packers = {".*experts.*": experts.pack, ".*embed_tokens": table.pack}
    check_model(quantized_checkpoint(plain, tmp_path, replace(rest, config=config), **packers))


@pytest.mark.full
@pytest.mark.parametrize("name", ["awq", "gptq", "ct-w4a16-zeros"])
def test_phi3_s_fused_matrices_are_cut_by_their_outputs(tmp_path, name):
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "intermediate_size": 384}
    plain = family_checkpoint(tmp_path / "plain", "phi3", **sizes)
    check_model(quantized_checkpoint(plain, tmp_path, FORMATS[name]()))


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("experts", ["fp8", "fp4", "nvfp4"])
def test_deepseek_v4_matches_as_it_is_published(tmp_path, experts, layout):
    plain = family_checkpoint(tmp_path / "plain", "deepseek_v4", intermediate_size=96)
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    if experts == "nvfp4":
        listed = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4"} for layer in range(3)}
        config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    pack = quantizers.deepseek_v4_fp8
    quantizer = quantizers.Quantizer(config, pack, {"expert_dtype": experts.removeprefix("nv")})
    of_experts = {"fp8": pack, "fp4": quantizers.deepseek_v4_fp4, "nvfp4": modelopt("NVFP4").pack}
    modules = r".*(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|\.w[123])"
    packers = {r".*\.experts\..*": of_experts[experts]}
    check_model(quantized_checkpoint(plain, tmp_path, quantizer, modules, **packers), layout)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gpt_oss_matches_as_it_is_published(tmp_path, layout, backend):
    plain = family_checkpoint(tmp_path / "plain", "gpt_oss", intermediate_size=96)
    check_model(quantizers.gpt_oss_checkpoint(plain, tmp_path), layout, backend)


@pytest.mark.full
def test_the_scales_of_the_kv_cache_are_read_and_those_of_activations_are_not(
    checkpoints, tmp_path
):
    folder = shutil.copytree(checkpoints("modelopt-nvfp4")[0], tmp_path / "copy")
    ids = []
    for name in ("", "q_proj.input_scale", "k_proj.k_scale"):
        scale = {f"model.layers.0.self_attn.{name}": torch.tensor(0.5)} if name else {}
        rewrite(folder, lambda tensors, scale=scale: tensors.update(scale))
        ids.append(load_small(folder, kv_cache_dtype="fp8_e4m3").weights_id)
    assert ids[0] == ids[1] != ids[2]


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


def shortened(tensor):
    return tensor[:-1] if tensor.dim() else tensor.expand(2)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        *(
            (name, tensor, change, message)
            for name, tensors in {
                "awq": ["qweight", "qzeros", "scales"],
                "gptq": ["qweight", "qzeros", "scales"],
                "ct-w4a16-zeros": ["weight_packed", "weight_scale", "weight_zero_point"],
                "ct-nvfp4": ["weight_packed", "weight_scale", "weight_global_scale"],
                "modelopt-nvfp4": ["weight_scale_2"],
                "modelopt-fp8": ["weight_scale"],
            }.items()
            for tensor in tensors
            for change, message in [(None, ", of shape"), (shortened, " has shape")]
        ),
        ("awq", "scales", filled(torch.nan), " is damaged"),
        ("gptq", "scales", filled(torch.inf), " is damaged"),
        ("gptq", "qzeros", filled(0), " has a zero point other than 8"),
        ("gptq", "g_idx", lambda groups: groups.flip(0), " reorders"),
        ("ct-w8a8", "weight_scale", filled(torch.nan), " is damaged"),
        ("ct-nvfp4", "weight_scale", filled(torch.nan), " is damaged"),
        ("ct-nvfp4", "weight_global_scale", filled(0), " is damaged"),
        ("ct-mxfp4", "weight_scale", filled(255), " is damaged"),
        ("modelopt-nvfp4", "weight_scale_2", filled(-1), " is damaged"),
        ("modelopt-nvfp4", "weight_scale", torch.Tensor.half, " is F16, not F8_E4M3"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(plain, tmp_path, name, tensor, change, message):
    folder, _ = quantized_checkpoint(plain, tmp_path, FORMATS[name](), DOWN)

    def damage(tensors):
        stored = tensors.pop(f"{DOWN}.{tensor}")
        tensors |= {f"{DOWN}.{tensor}": change(stored).contiguous()} if change else {}

    rewrite(folder, damage)
    with pytest.raises(StartupError, match=f"{DOWN}.{tensor}{message}"):
        read_down(folder)


def test_integer_scales_may_be_negative_and_keep_their_stored_dtype(plain, tmp_path):
    folder, floats = quantized_checkpoint(plain, tmp_path, gptq(), DOWN)
    name = f"{DOWN}.scales"
    rewrite(folder, lambda tensors: tensors.update({name: -tensors[name].float()}))
    assert read_down(folder).scales.dtype == torch.float32
    assert torch.equal(read_down(folder).dequantize(), -read_down(floats))


def test_stored_zero_points_apply_even_if_the_config_says_symmetric(plain, tmp_path):
    folder, floats = quantized_checkpoint(plain, tmp_path, FORMATS["ct-w4a16-zeros"](), DOWN)
    symmetric = compressed_tensors("W4A16", "pack-quantized", group_size=32)
    edit_config(folder, quantization_config=symmetric.config)
    assert torch.equal(read_down(folder).dequantize(), read_down(floats))


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_s_zero_points_of_0_leave_their_neighbors_alone(plain, tmp_path, bits):
    """GPTQModel converts `gptq_v2` to `gptq` by subtracting from whole words."""
    quantizer = gptq(bits, sym=False, checkpoint_format="gptq_v2")
    folder, _ = quantized_checkpoint(plain, tmp_path, quantizer, DOWN)
    name, ones = f"{DOWN}.qzeros", {4: 0x11111111, 8: 0x01010101}[bits]
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name] & ~0xFF00}))
    expected = read_down(folder).zeros.clone()
    assert 0 < expected.count_nonzero() < expected.numel()
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name] - ones}))
    edit_config(folder, quantization_config=quantizer.config | {"checkpoint_format": "gptq"})
    assert torch.equal(read_down(folder).zeros, expected)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("gptq-v2", "quantize_config.json", None),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        ("awq", "quantize_config.json", {"bits": 4, "group_size": 128, "zero_point": True}),
        ("ct-w8a8", None, None),
    ],
)
def test_a_format_may_be_declared_outside_quantization_config(plain, tmp_path, name, file, content):
    quantizer = FORMATS[name]()
    folder, floats = quantized_checkpoint(plain, tmp_path, quantizer, DOWN)
    edit_config(folder, remove=["quantization_config"])
    if file:
        (folder / file).write_text(json.dumps(content or quantizer.config))
    else:
        edit_config(folder, compression_config=quantizer.config)
    assert torch.equal(read_down(folder).dequantize(), read_down(floats))


def test_a_tool_s_own_file_is_refused_without_weights_unless_config_json_decides(plain, tmp_path):
    shutil.copy(plain / "config.json", tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 3}))
    with pytest.raises(StartupError, match=r"\(gptq\) with bits 3"):
        parse(tmp_path)
    edit_config(tmp_path, quantization_config=gptq(8).config)
    assert parse(tmp_path)[1].quant_config.elements == ["int8"]


@pytest.mark.parametrize("layout", [pytest.param("tp2", marks=pytest.mark.full), "tp1"])
def test_a_tied_matrix_may_be_stored_only_as_the_lm_head(tmp_path, layout):
    sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 384}
    plain = family_checkpoint(tmp_path / "plain", "qwen2", tie_word_embeddings=True, **sizes)
    folders = quantized_checkpoint(plain, tmp_path, awq())
    table = "model.embed_tokens.weight"
    rewrite(folders[0], lambda tensors: tensors.update({"lm_head.weight": tensors.pop(table)}))
    check_model(folders, layout)


@pytest.mark.full
@pytest.mark.parametrize("name", ["ct-w4a16", "ct-fp8-channel", "modelopt-nvfp4"])
def test_a_router_may_be_quantized(plain, tmp_path, name):
    folders = quantized_checkpoint(plain, tmp_path, FORMATS[name](), r".*_proj|.*\.gate")
    check_quantized(*folders, "tp2", "cpu", dtype="float32")
