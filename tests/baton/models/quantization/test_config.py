"""Which modules a `quantization_config` covers, and which ones are refused."""

import json

import pytest

from baton.models.quantization.config import parse_quantization_config
from baton.models.quantization.format import checkpoint_names
from baton_common.errors import StartupError
from tests.support.checkpoints import SHAPE
from tests.support.plans import load_small

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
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
    ],
)
def test_module_lists_mean_what_they_mean_to_the_quantization_tools(raw, covered):
    quant_config = parse_quantization_config({"quantization_config": raw})
    assert [
        index
        for index, name in enumerate(MODULES)
        if quant_config.is_quantized(checkpoint_names(name))
    ] == covered


def test_compressed_tensors_may_have_blocks_too():
    raw = compressed(weights={"strategy": "block", "block_structure": [128, 128]})
    quant_config = parse_quantization_config({"quantization_config": raw})
    assert (quant_config.scale_suffix, quant_config.per_channel) == ("_scale", False)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        *(
            ({"quant_method": name}, rf"\({name}\), which")
            for name in ("gptq", "mxfp4", "modelopt")
        ),
        ({"load_in_4bit": True}, "unnamed method"),
        (BLOCKS | {"weight_block_size": None}, r"\(fp8\) with weight_block_size None"),
        (BLOCKS | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt e5m2"),
        (BLOCKS | {"expert_dtype": "fp4"}, "expert_dtype fp4"),
        (BLOCKS | {"modules_to_not_convert": ["*.gate"]}, "a bad pattern"),
        (BLOCKS | {"modules_to_not_convert": ["(?P<a>x)", "(?P<a>y)"]}, "a bad pattern"),
        (BLOCKS | {"modules_to_not_convert": "lm_head"}, "for a list of names"),
        (compressed(weights={"type": "int"}), r"\(compressed-tensors\) with int8 weights"),
        (compressed(weights={"num_bits": 4}, format="nvfp4-pack-quantized"), "float4 .* nvfp4"),
        (compressed(weights={"strategy": "tensor"}), "the strategy tensor"),
        (compressed(weights={"symmetric": False}), "zero points"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {}}), "a transform_config"),
        (compressed(config_groups=[1]), "config.json is malformed"),
        ("fp8", "config.json is malformed"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_from_the_config_alone(tmp_path, raw, message):
    config = SHAPE | {"model_type": "llama", "quantization_config": raw}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        load_small(tmp_path)
