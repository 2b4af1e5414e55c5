"""What release 0.1.0 stored still opens and hits, with no key and with the first of any keys."""

import json
import shutil
from pathlib import Path

import pytest

from tests.e2e.test_draft_kv import drafter, sources_without_loss
from tests.e2e.test_tiers import KEPT, flags, sources, tiers
from tests.support.cluster import Cluster, run_baton
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle

PROMPT = [3 + 7 * index % 251 for index in range(150)]


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param([], marks=pytest.mark.full),
        pytest.param(["a"], marks=pytest.mark.full),
        ["a", "b"],
    ],
    ids=["no key", "one key", "two keys"],
)
def test_released_kv_hits_for_the_first_key_alone(tmp_path, tiny_model, keys):
    shutil.copytree(KEPT / "llama", tmp_path, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, tmp_path / "model")
    oracle, given = Oracle(tmp_path / "model"), [f"--api-key={key}" for key in keys]
    with Cluster(
        tmp_path / "model", "--unified", 1, *given, *flags(f"file://{tmp_path}")
    ) as cluster:
        for index, cluster.api_key in reversed(list(enumerate(keys or [None]))):
            assert sources(cluster, oracle, PROMPT) == (0, 0, 0 if index else 128)


def test_released_kv_hits_with_a_draft_model(tmp_path, tiny_model):
    shutil.copytree(KEPT / "llama", tmp_path, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, tmp_path / "model")
    model = tmp_path / "model"
    with InProcess(
        model, **tiers(f"file://{tmp_path}", cpu_threads=1), **drafter(model)
    ) as cluster:
        assert sources_without_loss(cluster, PROMPT) == (0, 0, 128)


def test_a_released_trace_replays_with_the_released_hit_rates():
    """Release 0.1.0 recorded the trace, and printed the rates beside it."""
    trace = Path(__file__).parent / "traces/v0.1.0.jsonl"
    replay = run_baton("bench", "--trace", trace, "--json")
    assert json.loads(replay.stdout) == json.loads(trace.with_suffix(".json").read_text())
