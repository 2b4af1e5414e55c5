"""What HiSparse refuses at start-up, and how many requests it makes room for."""

import pytest
from pydantic import ValidationError

from baton_common.errors import StartupError
from tests.support.families import LINEAR, family_checkpoint
from tests.support.plans import load_small


def load(model, config, **settings):
    return load_small(model, "cpu", enable_hisparse=True, hisparse_config=config, **settings)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ('{"top_k": 64, "device_buffer_size": 63}', "is 63, but a step reads top_k = 64"),
        ('{"device_bufer_size": 64}', "unknown key device_bufer_size. Did you mean device_buffer"),
        ('{"host_to_device_ratio": 0.5}', "must be a number, 1 or more"),
        ('{"host_to_device_ratio": NaN}', "must be a number, 1 or more"),
        ('{"top_k": 64.5}', "top_k must be a whole number"),
        ('{"top_k": true}', "top_k must be a whole number"),
        ("[]", "must be a JSON object"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_is_looked_for(config, reason):
    with pytest.raises(ValidationError, match=reason):
        load("nowhere", config)


def test_a_config_needs_the_switch():
    with pytest.raises(ValidationError, match="needs --enable-hisparse"):
        load_small("nowhere", hisparse_config={"top_k": 64})


@pytest.mark.parametrize(
    ("family", "config", "settings", "reason"),
    [
        ("deepseek_v32", {"top_k": 32}, {}, "indexer chooses 24 rows"),
        ("deepseek_v4", {"device_buffer_size": 7}, {}, "is 7, but a step reads top_k = 8"),
        ("deepseek_v32", {"dense_layers": 1}, {}, "for models with no indexer"),
        ("deepseek_v32", {"host_to_device_ratio": 1e7}, {}, "host pool of 20,480,000,000 tokens"),
        ("llama", {"host_to_device_ratio": 1e7}, {"max_total_tokens": None}, "machine's memory"),
        ("llama", {"dense_layers": 2}, {}, "leaves none of this model's 2 layers"),
        ("llama", {"top_k": 64}, {"page_size": 8}, "must be a multiple of 16"),
        ("llama", {"top_k": 31}, {}, "at most half of top_k = 31"),
        ("llama", {"top_k": 64}, {"max_total_tokens": 112}, "no room for one hot buffer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, config, settings, reason):
    with pytest.raises(StartupError, match=reason):
        load(family_checkpoint(tmp_path, family), config, **settings)


def test_a_model_without_attention_is_refused(tmp_path):
    model = family_checkpoint(tmp_path, "qwen3_5_text", layer_types=[LINEAR] * 3)
    with pytest.raises(StartupError, match="layers of full attention"):
        load(model, None)


@pytest.mark.parametrize(("family", "is_exact"), [("deepseek_v32", True), ("llama", False)])
def test_only_exact_kv_is_shared_with_workers_that_do_not_offload(tmp_path, family, is_exact):
    model = family_checkpoint(tmp_path, family)
    offloading = load(model, {"top_k": 24 if is_exact else 64, "host_to_device_ratio": 2.5})
    assert offloading.pool_tokens == 2048 * 2.5
    assert (offloading.weights_id == load_small(model).weights_id) == is_exact


def test_a_draft_models_kv_stays_on_the_device_and_covers_the_host_pool(tmp_path):
    model = family_checkpoint(tmp_path, "llama")
    options = {"top_k": 64, "host_to_device_ratio": 4}
    plain = load(model, options, speculative_algorithm="none")
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(model)}
    loaded = load(model, options, **drafter)
    config, groups, pages = loaded.extension.config, loaded.kv_groups, loaded.pool_pages
    assert [bool(group.drafter_id) for group in groups] == [False, False, True]
    assert (config.group_index, set(pages)) == (1, {4 * 2048 // 16})
    without = plain.extension.config.device_bytes(plain.kv_groups, plain.pool_pages, "float32")
    draft_bytes = loaded.pool_tokens * groups[2].token_bytes
    assert config.device_bytes(groups, pages, "float32") == without + draft_bytes
    assert (plain.extension.config.max_drafts, config.max_drafts) == (0, 64)
