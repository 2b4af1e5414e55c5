"""Fixtures that use real CUDA graphs and FlashInfer on a GPU, and stand-ins on a CPU."""

from functools import cache

import pytest
import torch

from baton.kernels.cuda.trials.trial import Candidate
from baton_common.settings.field_types import KERNEL_LIBRARIES
from tests.support.cuda import DEVICE, ON_GPU, Graphs
from tests.support.flashinfer_attention import FlashInferKernels


def pytest_itemcollected(item):
    """Marks a test that has the fixture `flashinfer`, or whose file asks for that library."""
    if "flashinfer" in item.fixturenames or _asks_for_flashinfer(item.path):
        item.add_marker(pytest.mark.flashinfer)


@cache
def _asks_for_flashinfer(path):
    return 'importorskip("flashinfer")' in path.read_text()


@pytest.fixture(autouse=True)
def _every_kernel_can_be_excluded(monkeypatch):
    """Fails on a candidate whose name `--exclude-kernels` would refuse."""
    create = Candidate.__init__

    def checked(candidate, *args, **options):
        create(candidate, *args, **options)
        library, dot, kernel = candidate.name.partition(".")
        assert not dot or kernel in KERNEL_LIBRARIES[library], "add it to KERNEL_LIBRARIES"

    monkeypatch.setattr(Candidate, "__init__", checked)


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
