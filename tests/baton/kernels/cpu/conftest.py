import pytest
import torch

from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.reference import ReferenceBackend
from tests.support.cpu import targets


@pytest.fixture(scope="module", params=targets())
def target(request):
    return request.param


@pytest.fixture(scope="module")
def backends(target):
    dtype = getattr(torch, target.dtype)
    reference = ReferenceBackend(torch.device("cpu"), dtype)
    return CpuBackend(dtype, threads=3, isa=target.isa), reference


@pytest.fixture(autouse=True)
def poisoned_activations(monkeypatch):
    """Fills each new activation and its padding with garbage, as a reused buffer would have."""
    allocate = Tape.activation

    def poisoned(*arguments):
        x = allocate(*arguments)
        padded = x.as_strided((len(x), x.stride(0)), x.stride())
        padded.fill_(torch.nan if x.is_floating_point() else min(2**30, torch.iinfo(x.dtype).max))
        return x

    monkeypatch.setattr(Tape, "activation", poisoned)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Limits torch to one thread, because the reference's tensors are too small to divide."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
