"""Each fixture gives the real thing on a GPU, and a stand-in on a CPU."""

import pytest

from tests.support.cuda import ON_GPU, FlashInferKernels, Graphs


@pytest.fixture
def graphs(monkeypatch):
    return None if ON_GPU else Graphs(monkeypatch)


@pytest.fixture
def flashinfer(monkeypatch, graphs):
    pytest.importorskip("flashinfer")
    return None if ON_GPU else FlashInferKernels(monkeypatch, graphs)
