"""How `--json-model-override-args` changes a config, and what then follows the change."""

import json

import pytest

from baton.models.kv_key import kv_key_json
from baton.models.loading.eos import read_eos_token_ids
from baton.startup.memory_plan import resolve_model
from baton_common.config_overrides import apply_overrides
from baton_common.model_identity import identify_model
from baton_common.settings import WorkerSettings

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN3 = {"model_type": "qwen3", "max_position_embeddings": 32768}
SAVED_BY_TRANSFORMERS = {
    4: QWEN3 | {"rope_theta": 1e6, "rope_scaling": None},
    5: QWEN3 | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "scaled": QWEN3 | {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}},
}
QWEN3_5 = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "max_position_embeddings": 32768,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.5,
        },
    },
}


def resolve(raw, overrides=None):
    settings = WorkerSettings(model="m", role="unified", hf_overrides=overrides)
    return resolve_model(settings, raw)[1]


@pytest.mark.parametrize("raw", SAVED_BY_TRANSFORMERS.values(), ids=SAVED_BY_TRANSFORMERS)
@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
def test_yarn_extends_the_context_and_keeps_the_models_theta(raw, name):
    config = resolve(raw, json.dumps({name: YARN}))
    rope = config.rope_parameters
    assert (config.context_length, rope.rope_type, rope.rope_theta) == (131072, "yarn", 1e6)
    assert kv_key_json(config) != kv_key_json(resolve(raw))


@pytest.mark.parametrize("raw", SAVED_BY_TRANSFORMERS.values(), ids=SAVED_BY_TRANSFORMERS)
def test_theta_can_be_changed_and_scaling_removed(raw):
    rope = resolve(raw, {"rope_theta": 5e5, "rope_scaling": None}).rope_parameters
    assert (rope.rope_type, rope.rope_theta) == ("default", 5e5)


@pytest.mark.parametrize(
    "overrides", [{"text_config": {"rope_parameters": YARN}}, {"rope_scaling": YARN}]
)
def test_a_text_config_keeps_what_is_not_overridden(overrides):
    config = resolve(QWEN3_5, overrides)
    rope = config.rope_parameters
    assert (config.context_length, config.hidden_size) == (131072, 1024)
    assert (rope.rope_theta, rope.partial_rotary_factor) == (1e7, 0.5)


def test_a_key_of_the_top_level_stays_there_and_other_objects_are_replaced():
    raw = QWEN3_5 | {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}
    overrides = {"model_type": "other", "quantization_config": {"quant_method": "awq"}}
    assert apply_overrides(raw, overrides) == raw | overrides


def test_the_identity_is_that_of_a_checkpoint_with_the_same_edit(tmp_path):
    path, raw = tmp_path / "config.json", SAVED_BY_TRANSFORMERS[4]
    path.write_text(json.dumps(raw))
    plain = identify_model("m", tmp_path)
    overridden = identify_model("m", tmp_path, overrides={"rope_scaling": YARN})
    path.write_text(json.dumps(raw | {"rope_scaling": YARN}))
    assert plain != overridden == identify_model("m", tmp_path)


def test_the_eos_token_can_be_overridden(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')
    assert read_eos_token_ids(tmp_path, {}, 8, {"eos_token_id": [2, 3]}) == (2, 3)
