"""How each family parses its config.json, without any weights."""

import json

import pytest
from pydantic import Field
from transformers import AutoConfig

from baton.models.config import parse_config
from baton.models.families import find_family
from baton.models.kv_key import KeyedConfig, kv_key_json
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.tensors import RandomTensorSource
from baton.models.shard import Shard
from baton_common.errors import StartupError
from tests.support.checkpoints import SHAPE
from tests.support.families import FAMILIES, FULL, LINEAR, SLIDING
from tests.support.plans import load_small


def parse(raw):
    return parse_config(raw, find_family(raw).DEFAULTS)


def tiny(family, **changes):
    return SHAPE | FAMILIES[family] | {"model_type": family} | changes


def dry_run(raw):
    config = parse(raw)
    return find_family(raw).build(config, DryRunLoader(RandomTensorSource(), config, Shard()))


@pytest.mark.every_family
@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_transformers_defaults(family):
    theirs = AutoConfig.for_model(family).to_dict()
    config = parse({"model_type": family})
    assert config == parse(theirs)
    ours = json.loads(kv_key_json(config).replace("null]", "Infinity]"))
    ours["max_position_embeddings"] = config.max_position_embeddings
    shared = ours.keys() & theirs.keys()
    if family not in ("llama", "qwen2", "qwen3"):
        shared -= {"rope_parameters", "num_key_value_heads"}  # these may have another form
    assert len(shared) >= 12
    for key in shared:
        expected = list(theirs[key]) if isinstance(theirs[key], tuple) else theirs[key]
        assert ours[key] == expected, key


@pytest.mark.parametrize(
    ("family", "weights_id"),
    [
        ("llama", "f85d16a198a33733066a5852eb2e719d"),
        ("qwen2", "6b3e136d03f2a122b08168447b8b269a"),
    ],
)
def test_workers_of_different_releases_agree_on_a_weights_id(tmp_path, family, weights_id):
    (tmp_path / "config.json").write_text(json.dumps(tiny(family)))
    assert load_small(tmp_path, load_format="dummy").weights_id == weights_id


@pytest.mark.every_family
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma3_text", {"sliding_window": 25}),
        ("gemma3_text", {"rope_local_base_freq": 500}),
        ("granitemoehybrid", {"residual_multiplier": 0.5}),
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("qwen3_5_text", {"partial_rotary_factor": 0.25}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v32", {"index_topk": 25}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 4}),
    ],
    ids=str,
)
def test_a_familys_own_keys_are_part_of_its_identity(family, change):
    assert kv_key_json(parse(tiny(family))) != kv_key_json(parse(tiny(family, **change)))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma3_text", {"full": (1, 2, 16, 16), "window": (2, 2, 16, 16)}),
        ("deepseek_v3", {"latent": (2, 1, 48, 16)}),
        ("glm_moe_dsa", {"latent": (3, 1, 48, 16), "index": (2, 1, 32, 16)}),
        (
            "granitemoehybrid",
            {
                "full": (1, 2, 16, 16),
                "recurrent": (2, 4, 256, 1),
                "conv_values": (2, 4, 48, 1),
                "conv_keys": (2, 1, 48, 1),
            },
        ),
        (
            "deepseek_v4",
            {
                "sparse": (1, 1, 32, 64),
                "index": (1, 1, 32, 64),
                "heavy": (1, 1, 32, 128),
                "window": (3, 1, 32, 16),
                "sparse_open": (1, 1, 128, 16),
                "index_open": (1, 1, 128, 16),
                "heavy_open": (1, 1, 64, 16),
            },
        ),
    ],
)
def test_kv_groups_that_keep_all_tokens_come_first(family, expected):
    groups = dry_run(tiny(family)).kv_groups("bfloat16", 16)
    found = [
        (each.name, (each.num_layers, each.num_heads, each.width, each.page_size))
        for each in groups
    ]
    assert found == list(expected.items())
    assert all((each.dtype == "float32") == each.spec.is_recurrent for each in groups)


@pytest.mark.every_family
@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5.*only 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": [SLIDING, FULL]}, "layer_types names 2 of 3"),
        ("gemma3_text", {"layer_types": [SLIDING, FULL, LINEAR]}, "type linear_attention"),
        ("granitemoehybrid", {"mamba_n_groups": 3}, r"mamba_n_heads \(4\).*mamba_n_groups \(3\)"),
        ("granitemoehybrid", {"mamba_n_heads": 5}, "multiple of mamba_n_heads"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, r"linear_num_key_heads \(3\)"),
        ("deepseek_v3", {"n_group": 3}, r"8 experts.*n_group \(3\)"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, r"quantized \(fp8\)"),
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "no indexer to share"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 4, 16]}, "ratio 16"),
        ("deepseek_v4", {"mlp_layer_types": ["moe"]}, "mlp_layer_types names 1 of 3"),
        ("deepseek_v4", {"o_groups": 3}, r"o_groups \(3\)"),
        ("deepseek_v4", {"scoring_func": "tanh"}, "scoring_func is 'tanh'"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(family, change, message):
    with pytest.raises(StartupError, match=message):
        dry_run(tiny(family, **change))


@pytest.mark.parametrize(
    ("family", "change", "size", "message"),
    [
        ("granitemoehybrid", {"mamba_n_heads": 2}, 4, "2 recurrent heads.*sizes: 1, 2$"),
        (
            "qwen3_5_text",
            {"linear_num_key_heads": 3, "linear_num_value_heads": 12},
            2,
            "3 recurrent key heads.*sizes: 1$",
        ),
        ("deepseek_v3", {}, 3, "4 attention heads; possible sizes: 1, 2, 4$"),
        ("deepseek_v4", {"num_attention_heads": 6, "o_groups": 3}, 2, "groups.*sizes: 1, 3, 6$"),
    ],
    ids=str,
)
def test_an_impossible_tp_size_is_refused_with_the_possible_ones(family, change, size, message):
    with pytest.raises(StartupError, match=message):
        Shard(0, size).check_tp_size(parse(tiny(family, **change)))


def test_a_config_cannot_have_a_field_that_is_missing_from_the_key_of_stored_kv():
    with pytest.raises(TypeError, match=r"add gain to Forgetful\.kv_key_fields"):

        class Forgetful(KeyedConfig):
            gain: float = 1


def test_a_renamed_field_keeps_its_place_and_its_name_in_the_key():
    class Renamed(KeyedConfig):
        second: int = 2
        new_name: float = Field(1, serialization_alias="first")
        kv_key_fields = "first", "second"

    assert kv_key_json(Renamed()) == '{"first":1.0,"second":2}'
