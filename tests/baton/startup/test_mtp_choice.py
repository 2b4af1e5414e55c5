"""When a worker drafts with its checkpoint's MTP layer, and what it says when it cannot."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.startup import load
from baton_common.errors import StartupError
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.experts import settings_of
from tests.support.fp8 import rewrite
from tests.support.fp8_converter import convert
from tests.support.mtp import mtp_checkpoint
from tests.support.plans import ManualRequest, generate, load_small, random_tokens
from tests.support.ranks import on_ranks

full = pytest.mark.full
LAYER = "model.layers.2."


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return mtp_checkpoint(tmp_path_factory.mktemp("mtp"), "deepseek_v3")


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def loaded_with(model, algorithm, **settings):
    return load_small(model, speculative_algorithm=algorithm, cpu_threads=1, **settings)


def remove(model, prefix):
    rewrite(model, lambda tensors: [tensors.pop(n) for n in list(tensors) if n.startswith(prefix)])


def identities(loaded):
    own_groups = [group for group in loaded.kv_groups if not group.drafter_id]
    return loaded.weights_id, loaded.model_identity.weights, own_groups


def test_auto_uses_the_layer_and_the_model_keeps_its_identity(model):
    loaded = loaded_with(model, "auto")
    assert loaded.speculative_algorithm == "NEXTN"
    assert 0 < loaded.draft_model_share < 1
    remove(model, LAYER)
    assert identities(loaded) == identities(loaded_with(model, "none"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: remove(model, LAYER), "its weights lack model.layers.2.enorm.weight"),
        (lambda model: edit_config(model, num_nextn_predict_layers=0), "declares no MTP layer"),
        (lambda model: remove(model, f"{LAYER}mlp.gate.weight"), "lacks the tensor .*2.mlp.gate"),
    ],
    ids=["stripped", "undeclared", "incomplete"],
)
def test_without_a_whole_layer_auto_uses_ngrams_and_nextn_is_refused(model, change, cause):
    change(model)
    assert loaded_with(model, "auto").speculative_algorithm == "NGRAM"
    with pytest.raises(StartupError, match=cause):
        loaded_with(model, "NEXTN")


def test_nextn_is_refused_for_another_family_before_its_weights_are_looked_for(tmp_path):
    (tiny_checkpoint(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="no MTP layer that Baton can run for a llama"):
        loaded_with(tmp_path, "NEXTN")


def test_auto_uses_ngrams_if_the_model_fits_only_without_the_layer(model, monkeypatch, caplog):
    # Without the layer, the weights, the staging buffer and the KV take 2.65 MiB.
    monkeypatch.setattr(load, "free_device_bytes", lambda *_: 3 * 2**20)
    assert loaded_with(model, "auto", mem_fraction_static=1).speculative_algorithm == "NGRAM"
    assert "NGRAM instead of the MTP layer: --max-total-tokens 2048 needs" in caplog.text
    with pytest.raises(StartupError, match="--max-total-tokens 2048 needs"):
        loaded_with(model, "NEXTN", mem_fraction_static=1)


@pytest.mark.parametrize(
    ("mib", "context_length", "expected"),
    [(4.5, 64, "NGRAM"), (40, 64, "NEXTN"), (40, "all that fits", "NGRAM")],
)
def test_auto_keeps_most_of_the_pool_and_a_context_that_fitted(
    tmp_path, monkeypatch, caplog, mib, context_length, expected
):
    shape = {"num_hidden_layers": 5, "max_position_embeddings": 2**17}
    model = mtp_checkpoint(tmp_path, "deepseek_v3", **shape)
    monkeypatch.setattr(load, "free_device_bytes", lambda *_: int(mib * 2**20))
    settings = {"max_total_tokens": None, "mem_fraction_static": 1, "context_length": 64}
    if context_length != 64:
        most = loaded_with(model, "NGRAM", **settings).pool_tokens
        settings["context_length"] = int(0.85 * most)
    loaded = loaded_with(model, "auto", **settings)
    assert loaded.speculative_algorithm == expected
    assert loaded.pool_tokens >= loaded.context_length
    assert ("it would shrink the KV pool" in caplog.text) == (expected == "NGRAM")
    assert ("less than one context" in caplog.text) == (context_length != 64)


@pytest.fixture
def runner_runs_out_of_memory(monkeypatch):
    """Makes a model runner fail if it has a draft model, and takes free memory away."""
    create, free_bytes = load.ModelRunner, [2**25]

    def create_unless_drafting(*args, **options):
        if options["create_draft_model"]:
            free_bytes[0] = 2**20
            raise torch.OutOfMemoryError("CUDA out of memory")
        return create(*args, **options)

    monkeypatch.setattr(load, "ModelRunner", create_unless_drafting)
    monkeypatch.setattr(load, "free_device_bytes", lambda *_: free_bytes[0])
    return free_bytes


def test_auto_starts_again_with_as_much_memory_if_it_runs_out(model, runner_runs_out_of_memory):
    loaded = loaded_with(model, "auto")
    assert (loaded.speculative_algorithm, loaded.pool_tokens) == ("NGRAM", 2048)
    runner_runs_out_of_memory[0] = 2**25
    with pytest.raises(StartupError, match=r"ran out of memory.*--max-running-requests\."):
        loaded_with(model, "NEXTN")


@pytest.mark.usefixtures("runner_runs_out_of_memory")
def test_several_ranks_that_run_out_of_memory_name_the_layer(model):
    with pytest.raises(StartupError, match="leave out the MTP layer with --speculative-algorithm"):
        on_ranks(settings_of(model, speculative_algorithm="auto", dp_size=2), lambda *_: None)


def test_a_gpu_loads_no_layer_that_leaves_no_room_for_a_step(model, monkeypatch):
    class LoadingError(Exception):
        """Has the draft model whose weights a start would load, or None."""

    def stop(settings, family, target, checkpoint, draft, *_):
        raise LoadingError(draft)

    def loads_the_layer(free_bytes):
        monkeypatch.setattr(load, "free_device_bytes", lambda *_: free_bytes)
        with pytest.raises(LoadingError) as stopped:
            loaded_with(model, "auto")
        return stopped.value.args[0] is not None

    monkeypatch.setattr(load, "select_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(load, "_reserved_gpu_bytes", lambda _: 0)
    monkeypatch.setattr(load, "load_weights", stop)
    assert (loads_the_layer(2**29), loads_the_layer(2**32)) == (False, True)


@full
@pytest.mark.parametrize("damage", ["missing", "not a number"])
def test_all_ranks_use_ngrams_if_one_cannot_load_its_experts(model, tmp_path, damage, caplog):
    convert(model, fp8 := tmp_path / "fp8")
    name = f"{LAYER}mlp.experts.7.up_proj.weight"  # only the second rank reads it
    if damage == "missing":
        remove(fp8, name)
    else:
        rewrite(fp8, lambda tensors: tensors[name].view(torch.uint8).fill_(0x7F))

    def work(loaded, _):
        request = generate(loaded, ManualRequest(loaded, random_tokens(20)), 3)
        return loaded.speculative_algorithm, request.output

    expected = work(loaded_with(fp8, "NGRAM"), 0)
    settings = settings_of(fp8, speculative_algorithm="auto", dp_size=2, ep_size=2)
    assert on_ranks(settings, work) == [expected] * 2
    assert "experts.7.up_proj" in caplog.text
    assert "not every rank can use it" in caplog.text


@full
def test_the_layer_may_come_from_sglangs_separate_export(model, tmp_path):
    expected = loaded_with(model, "NEXTN").kv_groups
    (export := tmp_path / "export").mkdir()
    tensors = load_file(model / "model.safetensors").items()
    layer = {n.replace(LAYER, "model.layers.0."): t for n, t in tensors if n.startswith(LAYER)}
    save_file(layer, export / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "architectures": ["DeepseekV3ForCausalLMNextN"]}
    (export / "config.json").write_text(json.dumps(config))
    remove(model, LAYER)
    for algorithm in ("NEXTN", "auto"):
        loaded = loaded_with(model, algorithm, speculative_draft_model_path=str(export))
        assert loaded.speculative_algorithm == "NEXTN"
        assert [group.name for group in loaded.kv_groups] == [group.name for group in expected]
    edit_config(export, vocab_size=500)
    with pytest.raises(StartupError, match="its vocab_size is 500, and the model's is 384"):
        loaded_with(model, "NEXTN", speculative_draft_model_path=str(export))
