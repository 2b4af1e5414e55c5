"""Clusters that end-to-end tests share."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.oracle import Oracle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_oracle(tiny_model):
    return Oracle(tiny_model)


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """One prefill and one decode worker on a tiny float32 checkpoint."""
    with Cluster(tiny_model) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def smol_oracle():
    return Oracle(SMOL)


@pytest.fixture(scope="session")
def smol():
    """The same with a real model, in float32."""
    with Cluster(SMOL, "--dtype", "float32") as cluster:
        yield cluster
