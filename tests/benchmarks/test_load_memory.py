"""The peak memory of loading, measured on a checkpoint whose shards are small."""

import json
import subprocess
import sys

import pytest

from tests.support.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 256}
    folder = tmp_path_factory.mktemp("model")
    return tiny_checkpoint(folder, num_hidden_layers=12, max_shard_size="128MB", **sizes)


@pytest.mark.parametrize("quantization", [None, "fp8", "int8", "int4"])
def test_loading_takes_little_more_than_the_packed_weights_and_one_shard(
    pytestconfig, model, tmp_path, quantization
):
    path, flags = tmp_path / "figures", ["--quantization", quantization] if quantization else []
    command = [sys.executable, "-m", "benchmarks.load_memory", "--model", model, "--json", path]
    subprocess.run([*command, *flags], cwd=pytestconfig.rootpath, check=True)
    figures = {each["name"]: each for each in map(json.loads, path.read_text().splitlines())}
    peak = figures["Peak memory"]
    assert figures["Packed weights"]["value"] < peak["value"] < peak["most"]
