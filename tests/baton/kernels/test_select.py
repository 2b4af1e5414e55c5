"""Which device and kernels are chosen."""

import pytest
import torch

from baton.kernels.reference import ReferenceBackend
from baton.kernels.select import describe, select_backend
from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.plans import load_small


def settings(**values):
    return WorkerSettings(model_path="/never/read", role="unified", **values)


@pytest.fixture
def gpu(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param)


@pytest.mark.parametrize("gpu", [False], indirect=True)
def test_a_cpu_gets_the_tuned_kernels_and_doctor_says_so(gpu):
    description = select_backend(settings(), torch.bfloat16).description
    assert description.startswith("cpu (")
    described = describe(settings())
    assert (described["device"], described["kernels"]) == ("cpu", description)
    assert "CUDA" in described["why"] or "GPU" in described["why"]


@pytest.mark.parametrize("gpu", [True], indirect=True)
def test_a_gpu_gets_the_reference_with_a_warning(gpu, caplog):
    backend = select_backend(settings(), torch.bfloat16)
    assert backend == ReferenceBackend(torch.device("cuda"), torch.bfloat16)
    assert "slower path" in caplog.text


@pytest.mark.parametrize("gpu", [False], indirect=True)
def test_cuda_without_a_gpu_is_refused(gpu):
    with pytest.raises(StartupError, match="--device cuda was asked for, but"):
        select_backend(settings(device="cuda"), torch.bfloat16)


def test_torch_keeps_one_thread_beside_the_cpu_kernels(tmp_path):
    torch.set_num_threads(2)
    load_small(tiny_checkpoint(tmp_path), "cpu")
    assert torch.get_num_threads() == 1
