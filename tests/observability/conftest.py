"""Small clusters with every feature that has metrics of its own."""

import json

import pytest

from tests.support.answers import words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.families import family_checkpoint


@pytest.fixture(scope="session")
def featured(tmp_path_factory):
    """Makes one, with further flags."""
    model = tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
    sparse = {"top_k": 64, "device_buffer_size": 96, "host_to_device_ratio": 1}

    def make(*flags):
        return Cluster(
            model,
            *("--served-model-name", "tiny", "--api-key", "k-secret", "--log-format", "json"),
            *("--max-total-tokens", 2048, "--enable-hierarchical-cache", "--hicache-ratio", 2),
            *("--hicache-storage", tmp_path_factory.mktemp("storage").as_uri()),
            *("--enable-hisparse", "--hisparse-config", json.dumps(sparse), *flags),
        )

    return make


@pytest.fixture(scope="session")
def watched(featured):
    """It has made a handoff."""
    with featured() as cluster:
        cluster.generate(words(100, 0), max_new_tokens=4)
        yield cluster


@pytest.fixture
def with_experts(tmp_path):
    """Its decode worker has two ranks that share the experts."""
    model = family_checkpoint(tmp_path / "experts", "qwen3_moe")
    with Cluster(model, "--decode-dp", 2, "--decode-ep", 2) as cluster:
        cluster.generate(words(100, 0), max_new_tokens=4)
        yield cluster
