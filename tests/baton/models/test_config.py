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
from tests.support.checkpoints import ALIASES, MULTIMODAL, SHAPE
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
    text_type = MULTIMODAL[family][1] if family in MULTIMODAL else ALIASES.get(family, family)
    theirs = AutoConfig.for_model(text_type).to_dict() | {"model_type": family}
    if family in MULTIMODAL:  # transformers takes this key only from the outer config
        theirs["tie_word_embeddings"] = False
    config = parse({"model_type": family})
    assert config == parse(theirs)
    ours = json.loads(kv_key_json(config).replace("null]", "Infinity]"))
    ours["max_position_embeddings"] = config.max_position_embeddings
    shared = ours.keys() & theirs.keys()
    if theirs.get("head_dim") is None:  # the model derives it
        shared -= {"head_dim"}
    if family not in ("llama", "qwen2", "qwen3"):
        shared -= {"rope_parameters", "num_key_value_heads"}  # these may have another form
    assert len(shared) >= 10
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
        ("mistral", {"sliding_window": 25}),
        (
            "ministral3",
            {
                "rope_parameters": FAMILIES["ministral3"]["rope_parameters"]
                | {"llama_4_scaling_beta": 0}
            },
        ),
        ("glm4_moe", {"use_qk_norm": False}),
        ("minimax_m2", {"rotary_dim": 4}),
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
        ("deepseek_v3", {"quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\)"),
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "no indexer to share"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 4, 16]}, "ratio 16"),
        ("deepseek_v4", {"mlp_layer_types": ["moe"]}, "mlp_layer_types names 1 of 3"),
        ("deepseek_v4", {"o_groups": 3}, r"o_groups \(3\)"),
        ("deepseek_v4", {"scoring_func": "tanh"}, "scoring_func is 'tanh'"),
        ("llama", {"is_causal": False}, "is_causal is not supported with the value false"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func.*"softmax".*only "sigmoid"'),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v32", {"index_topk_freq": 4}, "index_topk_freq"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("deepseek_v4", {"n_shared_experts": 2}, "n_shared_experts"),
        ("kimi_k2", {"topk_method": "greedy"}, "topk_method"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "text_config.model_type 'llama'"),
        ("mistral3", {"architectures": ["Mistral3Model"]}, "not a causal language model"),
        ("phi3", {"partial_rotary_factor": 1}, "long_factor must have 8 values"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("qwen3_vl_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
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


def test_a_window_that_covers_the_whole_context_is_full_attention():
    assert parse(tiny("phi3", sliding_window=4096)) == parse(tiny("phi3"))
    assert parse(tiny("phi3", sliding_window=4095)).layer_types == (SLIDING, SLIDING)
    yarn = {"rope_type": "yarn", "factor": 2}
    assert parse(tiny("mixtral", sliding_window=4096, rope_scaling=yarn)).sliding_window == 4096


def test_yarns_attn_factor_multiplies_its_gain():
    yarn = {"rope_type": "yarn", "factor": 4, "attn_factor": 0.8782488562869419}
    assert parse(tiny("qwen3", rope_scaling=yarn)).rope_parameters.cos_sin_scale() == pytest.approx(
        1
    )


def test_mlas_epsilon_is_in_the_key_only_where_it_differs_from_that_of_older_kv():
    assert "latent_norm_eps" in kv_key_json(parse(tiny("glm_moe_dsa")))
    assert "latent_norm_eps" not in kv_key_json(parse(tiny("glm_moe_dsa", rms_norm_eps=1e-6)))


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
