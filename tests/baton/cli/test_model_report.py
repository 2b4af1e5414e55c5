"""What `baton doctor` says of a model, as text and as JSON, from its config files alone."""

import json
import shlex

import pytest
from click.testing import CliRunner

from baton.cli.main import baton
from benchmarks.shapes import LLAMA_8B
from tests.baton.cli.test_sizing import doctor
from tests.support.published import DEEPSEEK_V32, config_folder

TINY = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 256, "intermediate_size": 64}


def report(folder, flags=""):
    result = CliRunner().invoke(baton, ["doctor", str(folder), "--json", *shlex.split(flags)])
    return result.exit_code, json.loads(result.stdout)


def test_the_json_has_the_first_ranks_size_and_the_formats(tmp_path):
    folder = config_folder(tmp_path, DEEPSEEK_V32 | {"num_hidden_layers": 4})
    flags = "--gpu-memory-gb 141 -tp 2 --trust-remote-code"
    status, found = report(folder, flags)
    assert (status, found["loads"], found["fits"], found["reason"]) == (0, True, True, None)
    assert found["weight_bytes"] == found["workers"][0]["ranks"][0]["weight_bytes"]
    assert (found["chats"], found["calls_tools"]) == (True, True)
    assert "FP8" in found["weight_format"]
    text = doctor(folder, flags)[1]
    assert f"{found['weight_bytes']:,}" in text
    assert f"tool calls: {found['tool_call_format']}" in text


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"model_type": "other"}, "", "model_type 'other'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "", "bitsandbytes"),
        ({}, "--tp 3 --gpu-memory-gb 80", "possible sizes"),
        ({}, "--enable-lora", "no LoRA"),
    ],
)
def test_a_refusal_is_json_too(tmp_path, changes, flags, reason):
    status, found = report(config_folder(tmp_path, LLAMA_8B | changes), flags)
    assert (status, found["loads"], found["fits"], found["weight_bytes"]) == (1, False, False, None)
    assert reason in found["reason"]


def test_a_model_that_is_too_large_for_the_gpus_fails_with_its_size(tmp_path):
    status, found = report(config_folder(tmp_path, LLAMA_8B), "--gpu-memory-gb 8")
    assert (status, found["loads"], found["fits"], found["chats"]) == (1, True, False, False)
    assert found["weight_bytes"] == pytest.approx(2 * 8.03e9, rel=0.01)
    assert "does not fit" in found["reason"]


@pytest.mark.parametrize(("vocab_size", "fits"), [(256, True), (2**32, False)])
def test_without_a_gpu_size_the_fit_is_that_of_this_machine(tmp_path, vocab_size, fits):
    folder = config_folder(tmp_path, TINY | {"vocab_size": vocab_size})
    status, found = report(folder, "--device cpu")
    assert (status, found["loads"], found["fits"]) == (0, True, fits)
    assert "Device and kernels" in found["machine"]


def test_overrides_and_quantization_change_the_report(tmp_path):
    flags = "--gpu-memory-gb 80 -q int4 --hf-overrides.max_position_embeddings 999"
    _, found = report(config_folder(tmp_path, LLAMA_8B), flags)
    assert (found["context_length"], found["weight_format"]) == (999, "INT4 (--quantization)")
    assert 4.5 < 8 * found["weight_bytes"] / found["parameters"] < 5.5


def test_a_flag_that_describes_a_model_needs_one():
    status, output = doctor("--tp 2")
    assert status == 1
    assert "--model-path (or BATON_MODEL_PATH) is required" in output


def test_a_draft_model_counts_in_the_weights_and_in_the_kv(tmp_path):
    folder = config_folder(tmp_path / "model", LLAMA_8B)
    draft = config_folder(tmp_path / "draft", LLAMA_8B | {"num_hidden_layers": 8})
    _, plain = report(folder, "--gpu-memory-gb 80")
    _, found = report(folder, f"--gpu-memory-gb 80 --speculative-draft-model-path {draft}")
    _, alone = report(draft, "--gpu-memory-gb 80")
    assert (plain["drafter"], found["drafter"]) == ("NGRAM", "STANDALONE")
    expected = plain["weight_bytes"] + alone["weight_bytes"]
    assert found["weight_bytes"] == pytest.approx(expected, rel=0.01)
    assert f"at {(32 + 8) * 4096:,} bytes per token" in found["workers"][0]["notes"][0]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("/no/such", "the draft model /no/such cannot be used: there is no folder"),
        ("{draft}", "its vocabulary has 256 tokens"),
        ("{draft} --speculative-draft-model-revision v2", "-revision is for the hub"),
    ],
)
def test_a_draft_model_that_cannot_work_is_refused(tmp_path, flags, reason):
    flags = flags.format(draft=config_folder(tmp_path / "draft", TINY))
    folder = config_folder(tmp_path / "model", LLAMA_8B)
    status, found = report(folder, f"--gpu-memory-gb 80 --speculative-draft-model-path {flags}")
    assert (status, found["loads"]) == (1, False)
    assert reason in found["reason"]


def test_auto_sizes_the_mtp_layer_and_leaves_it_out_where_it_does_not_fit(tmp_path):
    shape = DEEPSEEK_V32 | {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    folder = config_folder(tmp_path, shape)
    _, plain = report(folder, "--gpu-memory-gb 80 --speculative-algorithm none")
    _, found = report(folder, "--gpu-memory-gb 288")
    assert found["drafter"] == "NEXTN"
    assert found["weight_bytes"] - plain["weight_bytes"] == pytest.approx(11.6e9, rel=0.05)
    status, small = report(folder, "--gpu-memory-gb 37")
    assert (status, small["workers"][0]["ranks"][0]["weight_bytes"]) == (0, plain["weight_bytes"])
    assert (small["drafter"], small["weight_bytes"]) == ("NGRAM", plain["weight_bytes"])
    assert "MTP layer is left out" in small["workers"][0]["notes"][-1]
    assert report(folder, "--gpu-memory-gb 37 --speculative-algorithm NEXTN")[0] == 1


def test_the_report_names_each_roles_drafter_if_they_differ(tmp_path):
    folder = config_folder(tmp_path, DEEPSEEK_V32 | {"num_hidden_layers": 12})
    _, found = report(folder, "--gpu-memory-gb 50 --prefill-tp 8 --decode-dp 4 --decode-ep 4")
    assert found["drafter"] == "NEXTN for prefill, NGRAM for decode"
    assert [role["drafter"] for role in found["workers"]] == ["NEXTN", "NGRAM"]
