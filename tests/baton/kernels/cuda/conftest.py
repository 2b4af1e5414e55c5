"""Fixtures that use real CUDA graphs and FlashInfer on a GPU, and stand-ins on a CPU."""

from functools import cache

import pytest
import torch

from tests.support.cuda import DEVICE, ON_GPU, Graphs
from tests.support.flashinfer_attention import FlashInferKernels


def pytest_itemcollected(item):
    """Marks a test that has the fixture `flashinfer`, or whose file asks for that library."""
    if "flashinfer" in item.fixturenames or _asks_for_flashinfer(item.path):
        item.add_marker(pytest.mark.flashinfer)


@cache
def _asks_for_flashinfer(path):
    return 'importorskip("flashinfer")' in path.read_text()


@pytest.fixture
def graphs(monkeypatch):
    return None if ON_GPU else Graphs(monkeypatch)


@pytest.fixture
def flashinfer(monkeypatch, graphs):
    pytest.importorskip("flashinfer")
    if not ON_GPU:
        return FlashInferKernels(monkeypatch, graphs)
    from baton.kernels.cuda.attention.flashinfer_backend import why_unavailable

    if reason := why_unavailable(DEVICE, torch.bfloat16):
        pytest.skip(reason)
    return None
