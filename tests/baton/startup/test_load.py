"""What loading reports, and what it refuses."""

import json
import logging
import math
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_common.errors import StartupError
from tests.support.checkpoints import SHAPE, edit_config, tiny_checkpoint
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.plans import BACKENDS, ManualRequest, generate, load_small, random_tokens

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


def edit_tensor(folder, name, change):
    file = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    changed = change(tensors.pop(name))
    save_file(tensors if changed is None else tensors | {name: changed.contiguous()}, file)


def test_it_describes_the_model_and_the_pool(folder):
    loaded = load_small(folder, max_total_tokens=1000, staging_size_mb=0.5)
    (group,) = loaded.kv_groups
    assert (group.num_layers, group.num_heads, group.width, group.dtype) == (2, 2, 16, "float32")
    assert (loaded.pool_tokens, len(loaded.staging.host)) == (992, 2**19)
    assert (loaded.context_length, loaded.vocab_size, loaded.dtype) == (4096, 384, "float32")


def test_a_quantized_draft_model_is_smaller_and_has_kv_of_its_own(folder):
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    plain, quantized = (
        load_small(folder, **drafter, speculative_draft_model_quantization=each)
        for each in ("unquant", "int8")
    )
    assert quantized.draft_model_share < plain.draft_model_share / 2
    assert quantized.kv_groups[-1].drafter_id != plain.kv_groups[-1].drafter_id
    assert (quantized.weights_id, quantized.step_bytes) == (plain.weights_id, plain.step_bytes)


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_reads_every_weight_but_an_untied_embedding(tmp_path, tied):
    tensors = load_file(tiny_checkpoint(tmp_path, tie_word_embeddings=tied) / "model.safetensors")
    read = [tensor for name, tensor in tensors.items() if tied or "embed" not in name]
    assert load_small(tmp_path, dtype="bfloat16").step_bytes == 2 * sum(map(torch.numel, read))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "deepseek_v4"])
def test_a_step_reads_only_the_chosen_experts(tmp_path, family):
    tensors = load_file(family_checkpoint(tmp_path, family) / "model.safetensors")
    read = sum(
        tensor.numel() // (2 if ".experts." in name else 1)  # two of four
        for name, tensor in tensors.items()
        if "embed" not in name and "tid2eid" not in name
    )
    assert load_small(tmp_path).step_bytes == 4 * read


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_on_dummy_weights(tmp_path, family):
    (tmp_path / "config.json").write_text(
        json.dumps(SHAPE | FAMILIES[family] | {"model_type": family})
    )
    loaded = load_small(tmp_path, load_format="dummy", dtype="bfloat16", cpu_threads=1)
    logprobs = generate(loaded, ManualRequest(loaded, random_tokens(130)), 3).logprobs
    assert all(map(math.isfinite, logprobs))
    assert len(set(logprobs)) == 3


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"dtype": "float16"}, "float16"), ({"torch_dtype": "bfloat16"}, "bfloat16"), ({}, "float32")],
)
def test_auto_dtype_follows_either_spelling_and_then_the_tensors(folder, config, expected):
    edit_config(folder, remove=["dtype"], **config)
    assert load_small(folder).dtype == expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.full)])
def test_a_float32_checkpoint_runs_in_a_narrower_type(folder, backend, dtype):
    wide, narrow = (load_small(folder, backend, dtype=name) for name in ("float32", dtype))
    exact, rounded = (generate(one, ManualRequest(one, range(40)), 1) for one in (wide, narrow))
    assert 0 < abs(rounded.logprobs[0] - exact.logprobs[0]) < 0.1


def test_every_eos_id_of_both_configs_counts(folder):
    edit_config(folder, eos_token_id=[7, 2])
    assert load_small(folder).eos_tokens == (2, 0, 7)
    (folder / "generation_config.json").unlink()
    assert load_small(folder).eos_tokens == (7, 2)


def test_yarn_extends_the_context(folder):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    edit_config(folder, rope_scaling=yarn)
    assert load_small(folder).context_length == 16_384
    assert load_small(folder, context_length=100).context_length == 100


def test_the_weights_id_ignores_where_and_how_they_are_stored(folder, tmp_path):
    sharded = tiny_checkpoint(tmp_path / "sharded", max_shard_size="100KB")
    edit_config(sharded, remove=["rope_parameters"], rope_theta=10_000, max_position_embeddings=99)
    assert load_small(sharded, page_size=4).weights_id == load_small(folder).weights_id


def test_the_weights_id_follows_each_value_and_the_arithmetic(folder):
    ids = [load_small(folder).weights_id]
    edit_tensor(folder, UP, lambda up: up.index_put((torch.tensor(9), torch.tensor(9)), up[0, 0]))
    ids.append(load_small(folder).weights_id)
    for change in ({"rms_norm_eps": 1e-5}, {"rope_scaling": {"type": "linear", "factor": 2}}):
        edit_config(folder, **change)
        ids.append(load_small(folder).weights_id)
    assert len(set(ids)) == 4


def test_dummy_weights_need_no_file_and_are_the_same_each_time(folder):
    real = load_small(folder)
    (folder / "model.safetensors").unlink()
    first, second = (load_small(folder, load_format="dummy") for _ in range(2))
    assert first.weights_id == second.weights_id != real.weights_id
    answers = [generate(one, ManualRequest(one, [5, 6]), 4) for one in (first, second)]
    assert answers[0].logprobs == answers[1].logprobs
    assert len(set(answers[0].logprobs)) == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_smallest_settings_load_and_answer(folder, backend):
    ones = ["max_total_tokens", "max_running_requests", "chunked_prefill_size", "page_size"]
    loaded = load_small(folder, backend, staging_size_mb=1e-5, **dict.fromkeys(ones, 1))
    assert len(generate(loaded, ManualRequest(loaded, [5]), 1).output) == 1


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("family", "backend"), [*(("qwen2", each) for each in BACKENDS), ("deepseek_v4", "reference")]
)
def test_the_checkpoint_is_not_left_mapped(tmp_path, family, backend):
    folder = family_checkpoint(tmp_path, family)
    loaded = load_small(folder, backend)
    assert not [area for area in psutil.Process().memory_maps() if str(folder) in area.path]
    assert generate(loaded, ManualRequest(loaded, [5]), 1).output


def test_it_logs_what_it_loads_and_a_slower_path(folder, caplog):
    with caplog.at_level(logging.INFO, "baton"):
        load_small(folder, "reference")
    assert "slower path" in caplog.text
    assert "0.1M parameters" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*llama, .*qwen2, qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\)"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "malformed"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor of 0.25"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        (
            {"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2},
            "sliding_attention need a sliding_window",
        ),
        ({"num_key_value_heads": 3}, r"\(4\) is not a multiple of .*\(3\)"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers is 'two'"),
        ({"head_dim": 15}, "head_dim is 15"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
        ({"eos_token_id": 384}, "eos_token_id 384"),
        ({"dtype": "float8_e4m3fn"}, "float8_e4m3fn.*--dtype"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[160, 64\].*\[128, 64\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, r"does not fit.*24,5\d\d\.\d\d GiB"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, config, message):
    edit_config(folder, **config)
    with pytest.raises(StartupError, match=message):
        load_small(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda up: None, rf"lacks the tensor {UP}, of shape \[160, 64\]"),
        (lambda up: up.T, rf"{UP} has shape \[64, 160\]"),
        (lambda up: up.to(torch.float8_e4m3fn), f"{UP} is F8_E4M3.*quantized"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, change, message):
    edit_tensor(folder, UP, change)
    with pytest.raises(StartupError, match=message):
        load_small(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_truncated_file_is_refused_by_name(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(StartupError, match=name):
        load_small(folder)


def test_missing_files_are_refused_by_name(tmp_path):
    index = tiny_checkpoint(tmp_path, max_shard_size="200KB") / "model.safetensors.index.json"
    shard = json.loads(index.read_text())["weight_map"][UP]
    (tmp_path / shard).unlink()
    with pytest.raises(StartupError, match=rf"lacks 1 of its \d shards: {shard}"):
        load_small(tmp_path)
    index.unlink()
    with pytest.raises(StartupError, match=r"neither model\.safetensors"):
        load_small(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_length": 4097}, "4097 is more than the model's 4096"),
        ({"max_total_tokens": 2**40}, r"needs 524,288.00 GiB, but only \d+ tokens fit"),
        ({"staging_size_mb": 2**30}, "staging 1,048,576.00 GiB"),
    ],
)
def test_settings_that_cannot_be_met_are_refused_with_the_numbers(folder, settings, message):
    with pytest.raises(StartupError, match=message):
        load_small(folder, **settings)
