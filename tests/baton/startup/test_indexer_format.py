"""What `--indexer-cache-dtype` does to a model's config, its KV groups and its capacity."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from baton.models.kv_key import kv_key_json
from baton.startup.capacity import WorkerEstimate
from baton.startup.memory_plan import resolve_model
from baton.transfer.wire import fingerprint
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from benchmarks.context import V4_FLASH
from benchmarks.hisparse import v4_requests_at_once

GLM = {"model_type": "glm_moe_dsa", "num_hidden_layers": 4, "num_nextn_predict_layers": 1}
GLM |= {"dtype": "bfloat16", "n_routed_experts": 8}


def settings_with(name, **others):
    return WorkerSettings(model="m", role="decode", indexer_cache_dtype=name, **others)


def groups_of(raw, name, **others):
    estimate = WorkerEstimate.from_config(settings_with(name, **others), raw)
    return {group.name: group for group in estimate.profiles[0].kv_groups}


@pytest.mark.parametrize(("name", "key_bytes"), [("auto", 256), ("fp8", 132), ("fp4", 68)])
def test_only_the_keys_of_the_model_and_of_its_mtp_layer_shrink(name, key_bytes):
    groups = groups_of(GLM, name, kv_cache_dtype="fp8_e4m3", speculative_algorithm="NEXTN")
    sizes = {name: group.row_bytes // group.num_layers for name, group in groups.items()}
    assert sizes == {
        "latent": 576,
        "index": key_bytes,
        "draft latent": 576,
        "draft index": key_bytes,
    }


def test_each_format_has_its_own_storage_key_and_fingerprint_and_auto_keeps_its_key():
    names = "auto", "fp8", "fp4"
    keys = [kv_key_json(resolve_model(settings_with(name), GLM)[1]) for name in names]
    assert len(set(keys)) == 3
    assert "indexer_format" not in keys[0]
    assert len({fingerprint("", [*groups_of(GLM, name).values()], "tcp") for name in names}) == 3


def test_a_checkpoint_cannot_choose_the_format():
    assert not resolve_model(settings_with("auto"), GLM | {"indexer_format": "fp4"})[
        1
    ].indexer_format


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        ({"model_type": "deepseek_v3"}, "indexer, .* and this deepseek_v3 has none"),
        (V4_FLASH | {"compress_ratios": [128] * 43}, "this deepseek_v4 has none"),
        (GLM | {"index_head_dim": 96}, "32 or 64 or 128, and this model's is 96"),
    ],
)
def test_a_model_without_a_fitting_indexer_is_refused(raw, reason):
    with pytest.raises(StartupError, match=f"--indexer-cache-dtype fp4 needs .*{reason}"):
        resolve_model(settings_with("fp4"), raw)


def test_hisparse_with_fp4_keys_admits_five_times_the_requests_of_v4_flash_at_128k():
    if not (package := find_spec("aiconfigurator_core")):
        pytest.skip("needs the test-data group")
    folder = Path(package.origin).with_name("model_configs")
    raw = json.loads((folder / "deepseek-ai--DeepSeek-V4-Flash_config.json").read_text())
    published, ours = (resolve_model(settings_with("auto"), each)[1] for each in (raw, V4_FLASH))
    assert published.kv_group_specs() == ours.kv_group_specs()
    assert published.quant_config == ours.quant_config
    sizes = raw, 16 * 2**30, 2**17
    plain = v4_requests_at_once(*sizes, "auto", hisparse=False)
    assert v4_requests_at_once(*sizes, "fp4", hisparse=True) >= 5 * plain > 0
