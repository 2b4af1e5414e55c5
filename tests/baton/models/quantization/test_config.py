"""Which modules a `quantization_config` covers, and which ones are refused."""

import json

import pytest

from baton.models.quantization.config import describe_quantization, parse_quantization_config
from baton.models.quantization.format import checkpoint_names
from baton_common.errors import StartupError
from tests.support.checkpoints import SHAPE
from tests.support.plans import load_small

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
MODULES = [
    "lm_head",
    "model.embed_tokens",
    "model.layers.1.mlp.gate",
    "model.layers.1.mlp.gate_proj",
    "model.layers.1.linear_attn.in_proj_a",
    "model.layers.11.linear_attn.in_proj_a",
    "model.layers.11.self_attn.indexer.weights_proj",
]


def compressed(*, targets=("Linear",), weights=(), **rest):
    usual = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    tokens = usual | {"strategy": "token", "dynamic": True}
    group = {
        "targets": list(targets),
        "weights": usual | dict(weights),
        "input_activations": tokens,
    }
    outer = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return outer | {"config_groups": {"group_0": group}, "kv_cache_scheme": None} | rest


def mixed(layers):
    listed = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}


@pytest.mark.parametrize(
    ("raw", "covered"),
    [
        (BLOCKS | {"fmt": "e4m3", "scale_fmt": "ue8m0"}, [3, 4, 5]),
        (BLOCKS | {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}, [3, 4, 5]),
        (BLOCKS | {"modules_to_not_convert": ["model.language_model.layers.1"]}, [5]),
        (BLOCKS | {"ignored_layers": ["in_proj_a"]}, [3]),
        (compressed(), [0, 3, 4, 5, 6]),
        (compressed(ignore=["lm_head", "re:.*linear_attn", "model.layers.1"]), [3, 6]),
        (compressed(targets=["re:.*mlp"]), [3]),
        (compressed(targets=["Embedding", "lm_head"]), [0, 1]),
        (AWQ | {"modules_to_not_convert": ["linear_attn", "gate"]}, [3, 6]),
        (AWQ | {"modules_to_not_convert": ["model.layers.1."]}, [5, 6]),
        (GPTQ | {"lm_head": True}, [0, 3, 4, 5, 6]),
        (GPTQ | {"dynamic": {r"+:.*\.11\.linear": {"bits": 8}, "-:.*attn": {}}}, [3, 5]),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.gate_proj"], ["in_proj_a"]]}, [3, 4, 5]),
        (GPTQ | {"desc_act": True, "group_size": -1}, [3, 4, 5, 6]),
        (GPTQ | {"desc_act": True, "static_groups": True}, [3, 4, 5, 6]),
        (NVFP4, [3, 4, 5, 6]),
        (NVFP4 | {"ignore": ["model.layers.1.*"]}, [0, 5, 6]),
        (NVFP4 | {"exclude_modules": ["lm_head", "*.linear_attn*"]}, [3, 6]),
        (mixed({"lm_head": "FP8", "model.language_model.layers.1": "NVFP4"}), [0, 3, 4]),
    ],
)
def test_module_lists_mean_what_they_mean_to_the_quantization_tools(raw, covered):
    quant_config = parse_quantization_config({"quantization_config": raw})
    assert [
        index
        for index, name in enumerate(MODULES)
        if quant_config.declared_format(checkpoint_names(name))
    ] == covered


@pytest.mark.parametrize(
    ("raw", "in_file", "described"),
    [
        (None, {"quant_algo": "FP8"}, "FP8 (modelopt)"),
        ({"quant_method": "modelopt_fp4"}, {"quant_algo": "NVFP4"}, "NVFP4 (modelopt)"),
        (NVFP4, {"quant_algo": "FP8"}, "NVFP4 (modelopt)"),
        (BLOCKS | mixed({"experts": "NVFP4"}), mixed({"experts": "NVFP4"}), "FP8 and NVFP4 (fp8)"),
        (None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, None),
    ],
)
def test_hf_quant_config_json_counts_unless_config_json_names_the_format(raw, in_file, described):
    config = {"quantization_config": raw, "hf_quant_config": {"quantization": in_file}}
    found = parse_quantization_config(config)
    assert (found and describe_quantization(found)) == described


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        *(
            ({"quant_method": name}, rf"\({name}\), which")
            for name in ("bitsandbytes", "auto-round", "quark")
        ),
        ({"load_in_4bit": True}, "unnamed method"),
        (BLOCKS | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt e5m2"),
        (BLOCKS | {"expert_dtype": "int4"}, "expert_dtype int4"),
        (BLOCKS | {"modules_to_not_convert": ["*.gate"]}, "a bad pattern"),
        (BLOCKS | {"modules_to_not_convert": ["(?P<a>x)", "(?P<a>y)"]}, "a bad pattern"),
        (BLOCKS | {"modules_to_not_convert": "lm_head"}, "for a list of names"),
        (compressed(weights={"strategy": "token"}), "the strategy token"),
        (compressed(weights={"symmetric": False}), "zero points"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {}}), "a transform_config"),
        (compressed(weights={"type": "int"}), "int8 weights in the format float-quantized"),
        (compressed(weights={"type": "int", "num_bits": 3}, format="pack-quantized"), "int3"),
        (compressed(weights={"num_bits": 4}, format="dense"), "float4 weights in the format dense"),
        (compressed(weights={"actorder": "group"}), "actorder group"),
        (compressed(weights={"strategy": "block", "block_structure": [1, 8]}), "block_structure"),
        (compressed(config_groups={}), "no group of weights"),
        *((AWQ | {"version": name}, f"version {name}") for name in ("gemv", "marlin")),
        (AWQ | {"bits": 8}, r"\(awq\) with bits 8"),
        (AWQ | {"backend": "llm-awq"}, "backend llm-awq"),
        *((AWQ | {"group_size": size}, f"group_size {size}") for size in (0, 24, "128", None)),
        (GPTQ | {"bits": 3}, r"\(gptq\) with bits 3"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "a bad pattern"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "modelopt"}, "quant_algo None"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, r"\(modelopt\) with quant_algo NVFP4_AWQ"),
        (NVFP4 | {"group_size": 32}, "group_size 32"),
        (mixed({"lm_head": "W4A8_AWQ"}), "quant_algo W4A8_AWQ"),
        (mixed({}), "no quantized_layers"),
        (compressed(config_groups=[1]), "config.json is malformed"),
        ("fp8", "config.json is malformed"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_from_the_config_alone(tmp_path, raw, message):
    config = SHAPE | {"model_type": "llama", "quantization_config": raw}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        load_small(tmp_path)


def compressed_nvfp4(activation_bits):
    weights = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    raw = compressed(weights=weights, format="nvfp4-pack-quantized")
    inputs = activation_bits and {"num_bits": activation_bits, "type": "float"}
    raw["config_groups"]["group_0"]["input_activations"] = inputs
    return raw


@pytest.mark.parametrize(
    ("raw", "is_w4a4"),
    [
        (NVFP4, True),
        (NVFP4 | {"quant_algo": "W4A16_NVFP4"}, False),
        (NVFP4 | {"quant_algo": "MXFP4", "group_size": 32}, True),
        (NVFP4 | {"quant_algo": "W4A8_MXFP4_FP8", "group_size": 32}, False),
        (compressed_nvfp4(4), True),
        (compressed_nvfp4(8), False),
        (compressed_nvfp4(None), False),
        ({"quant_method": "mxfp4"}, False),
        (BLOCKS | {"expert_dtype": "fp4"}, False),
    ],
)
def test_only_a_checkpoint_that_declares_4_bit_activations_allows_them(raw, is_w4a4):
    config = parse_quantization_config({"quantization_config": raw})
    found = config.declared_format(checkpoint_names("model.layers.1.mlp.experts.0.up_proj"))
    assert found.encoding.layout.element == "fp4"
    assert found.encoding.allows_fp4_activations == is_w4a4
