"""What is fetched from a local stand-in for the hub, and what is refused before the weights are."""

import json
import subprocess
import sys

import pytest

from tests.router.small_tokenizers import byte_fallback, byte_level, save_tokenizer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster, environment, run_baton, wait_for
from tests.support.stand_in_hub import stand_in_hub

MODEL, COMMIT = "owner/model", "a" * 40
LLAMA = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "dtype": "float32"}
SMALL_FILES = {
    *("config.json", "hf_quant_config.json", "quantize_config.json", "tiktoken.model"),
    "additional_chat_templates/tool_use.jinja",
}
DUPLICATES = {
    *("consolidated.safetensors", "model-old.safetensors", "modeling.py", "metal/model.bin"),
    *("original/model.safetensors", "original/config.json"),
}
INDEX = "model.safetensors.index.json"


def repository(tmp_path, names, shards=()):
    folder = tmp_path / "repository"
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"file": name}))
    if shards:
        (folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in shards}}))
    return {COMMIT: folder}


def variables(tmp_path, url, token=""):
    own = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": token}
    return own | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}


def download(tmp_path, url, model=MODEL, token=""):
    """Returns the message of the download's `StartupError`, or an empty one."""
    code = (
        "import time; from baton_common.checkpoint import *\n"
        "time.sleep = lambda _: None\n"  # between the attempts of the hub's client
        f"try: locate_checkpoint({model!r}, weights=True)\n"
        "except StartupError as error: print(error)"
    )
    env = environment() | variables(tmp_path, url, token)
    return subprocess.check_output([sys.executable, "-c", code], text=True, env=env)


def downloaded(tmp_path):
    snapshot = tmp_path / "cache/models--owner--model/snapshots" / COMMIT
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("weights", "shards"),
    [
        ({"layers-0.safetensors", "parts/[1].safetensors"}, None),
        pytest.param({"model.safetensors"}, (), marks=pytest.mark.full),
        pytest.param({"model.safetensors"}, ["merged.safetensors"], marks=pytest.mark.full),
    ],
)
def test_only_the_small_files_and_one_copy_of_the_weights_are_fetched(tmp_path, weights, shards):
    shards = weights if shards is None else shards
    commits = repository(tmp_path, SMALL_FILES | DUPLICATES | weights, shards)
    with stand_in_hub(MODEL, commits) as (url, branches):
        branches["main"] = COMMIT
        assert download(tmp_path, url) == ""
    assert downloaded(tmp_path) - {INDEX} == SMALL_FILES | weights


@pytest.mark.parametrize(
    ("model", "token", "message"),
    [
        (MODEL, "", "is a gated model. Accept its terms"),
        pytest.param(MODEL, "other", "The token in use has no access", marks=pytest.mark.full),
        pytest.param("owner/private", "", "no public model of that name", marks=pytest.mark.full),
    ],
)
def test_a_model_that_needs_a_token_says_so(tmp_path, model, token, message):
    with stand_in_hub(MODEL, repository(tmp_path, ["config.json"]), gated=True) as (url, branches):
        branches["main"] = COMMIT
        error = download(tmp_path, url, model, token)
    assert message in error
    assert "HF_TOKEN" in error


def test_a_download_that_keeps_being_cut_says_what_to_do(tmp_path):
    commits = repository(tmp_path, ["config.json", "model.safetensors"])
    with stand_in_hub(MODEL, commits, cut=["model.safetensors"]) as (url, branches):
        branches["main"] = COMMIT
        assert "was interrupted: peer closed connection" in download(tmp_path, url)


def serve(tmp_path, config, *flags, **hub):
    commits = repository(tmp_path, ["model.safetensors"])
    save_tokenizer(commits[COMMIT], byte_level(), "llama")
    (commits[COMMIT] / "config.json").write_text(json.dumps(config))
    with stand_in_hub(MODEL, commits, **hub) as (url, branches):
        branches["main"] = COMMIT
        flags = "--port", 0, "--device", "cpu", *flags
        return run_baton("serve", MODEL, *flags, env=variables(tmp_path, url))


@pytest.mark.full
@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"model_type": "other"}, (), "model_type 'other'"),
        ({"vocab_size": 2**34}, (), "does not fit"),
        ({}, ("--chat-template", "/no/such.jinja"), "--chat-template"),
    ],
)
def test_serve_refuses_before_it_downloads_the_weights(tmp_path, changes, flags, reason):
    result = serve(tmp_path, LLAMA | changes, *flags)
    assert result.returncode == 1
    assert reason in result.stderr.splitlines()[-1]
    assert "model.safetensors" not in downloaded(tmp_path)


@pytest.mark.full
def test_serve_warns_that_a_model_cannot_chat_before_it_downloads_the_weights(tmp_path):
    result = serve(tmp_path, LLAMA, cut=["model.safetensors"])
    assert 0 < result.stderr.index("cannot chat") < result.stderr.index("was interrupted")
    assert "Traceback" not in result.stderr


@pytest.mark.full
def test_serve_refuses_a_draft_model_with_another_tokenizer_before_any_download(tmp_path):
    (draft := tmp_path / "draft").mkdir()
    save_tokenizer(draft, byte_fallback(), "llama")
    (draft / "config.json").write_text(json.dumps(LLAMA))
    result = serve(tmp_path, LLAMA, "--speculative-draft-model-path", draft)
    assert f"the draft model {draft} cannot be used" in result.stderr.splitlines()[-1]
    assert "of its token ids mean other tokens" in result.stderr.splitlines()[-1]
    assert "model.safetensors" not in downloaded(tmp_path)


@pytest.mark.full
def test_serve_downloads_a_draft_model_at_its_revision_and_reports_its_drafts(tmp_path):
    model, draft = (tiny_checkpoint(tmp_path / name) for name in ("model", "draft"))
    # The draft model has the same vocabulary, in a file with other bytes.
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer, sort_keys=True))
    flags = "--speculative-draft-model-path", MODEL, "--speculative-draft-model-revision", "v2"
    flags += "--unified", 1, "--disable-adaptive-speculation", "--speculative-num-steps", 3
    with stand_in_hub(MODEL, {COMMIT: draft}) as (url, branches):
        branches["v2"] = COMMIT
        with Cluster(model, *flags, env=variables(tmp_path, url)) as cluster:
            meta = cluster.generate(range(10, 30), max_new_tokens=41)["meta_info"]
            wait_for(lambda: cluster.workers()[0]["work"]["accepted_tokens"] == 30, 5, cluster.log)
            [worker] = cluster.workers()
            status = run_baton("status", "--url", cluster.url).stdout
    assert (meta["spec_verify_ct"], meta["spec_accept_rate"]) == (10, 1)
    assert (worker["speculative_algorithm"], worker["draft_model"]) == ("STANDALONE", MODEL)
    assert f"speculative decoding: STANDALONE with {MODEL}, up to 3 drafts" in cluster.log()
    assert "accepted length 4.00, 30 of 30 drafts (100%) accepted" in status
    assert "model.safetensors" in downloaded(tmp_path)
