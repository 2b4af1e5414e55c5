"""Checks which device and kernels a worker selects, and what it refuses."""

import sys
from types import SimpleNamespace

import pytest
import torch

from baton.kernels.reference import ReferenceBackend
from baton.kernels.select import describe_selection, select_backend, select_device, select_sampler
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.plans import load_small


def settings(**values):
    return WorkerSettings(model_path="/never/read", role="unified", **values)


@pytest.fixture
def gpu(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * request.param)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    h100 = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: h100)
    monkeypatch.setattr("baton.kernels.driver.find_driver", lambda: None)


@pytest.mark.parametrize("gpu", [False], indirect=True)
def test_a_cpu_gets_the_tuned_kernels_and_doctor_says_so(gpu):
    description = select_backend(settings(), torch.bfloat16).description
    assert description.startswith("cpu (")
    described = describe_selection(settings())
    assert (described["device"], described["kernels"]) == ("cpu", description)
    assert "CUDA" in described["why"] or "GPU" in described["why"]


@pytest.mark.parametrize("gpu", [True], indirect=True)
def test_a_gpu_gets_the_cuda_kernels_and_doctor_says_which_attention(gpu, monkeypatch):
    pytest.importorskip("flashinfer")
    monkeypatch.setattr("shutil.which", lambda program: program)
    assert select_sampler(settings()).__module__ == "baton.kernels.cuda.sampling"
    assert describe_selection(settings())["kernels"].startswith(
        "cuda (H100, decode graphs, FlashInfer 0."
    )
    plain = describe_selection(settings(dtype="float32", disable_decode_cuda_graph=True))["kernels"]
    assert plain == "cuda (H100, no graphs, Triton attention: FlashInfer has no float32 kernels)"
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert (
        "Triton attention: FlashInfer cannot be imported"
        in describe_selection(settings())["kernels"]
    )


@pytest.mark.parametrize("gpu", [True], indirect=True)
@pytest.mark.parametrize(
    "reason",
    ["Triton is not installed", "compute capability 8.0", "install gcc", "CC=", "Python.h"],
)
def test_a_gpu_that_triton_cannot_serve_is_refused_unless_the_reference_is_asked_for(
    gpu, monkeypatch, tmp_path, caplog, reason
):
    pytest.importorskip("triton")
    for name in "CC", "CPATH", "C_INCLUDE_PATH":
        monkeypatch.delenv(name, raising=False)
    match reason:
        case "Triton is not installed":
            monkeypatch.setitem(sys.modules, "triton", None)
        case "compute capability 8.0":
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
        case "install gcc":
            monkeypatch.setenv("PATH", str(tmp_path))
        case "CC=":
            monkeypatch.setenv("CC", str(tmp_path / "cc"))
        case "Python.h":
            monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    for choose in select_device, describe_selection:
        with pytest.raises(StartupError, match=f"{reason}.*--kernel-backend reference"):
            choose(settings())
    with pytest.raises(StartupError, match=reason):
        select_device(settings(kernel_backend="cuda"))
    assert select_device(settings(device="cpu")) == torch.device("cpu")
    backend = select_backend(settings(kernel_backend="reference"), torch.bfloat16)
    assert backend == ReferenceBackend(torch.device("cuda", 0), torch.bfloat16)
    assert "slower path" in caplog.text


@pytest.mark.parametrize("gpu", [True], indirect=True)
def test_each_rank_has_its_own_gpu(gpu):
    assert select_device(settings(tp_size=2), rank=1) == torch.device("cuda", 1)
    with pytest.raises(StartupError, match="needs GPU 2, but there are 2"):
        select_device(settings(tp_size=2, base_gpu_id=1))


@pytest.mark.parametrize("gpu", [False], indirect=True)
@pytest.mark.parametrize("flag", ["device", "kernel_backend"])
def test_cuda_without_a_gpu_is_refused(gpu, flag):
    with pytest.raises(StartupError, match=f"--{flag.replace('_', '-')} cuda was asked for, but"):
        select_backend(settings(**{flag: "cuda"}), torch.bfloat16)


def test_the_cuda_kernels_need_the_interpreter_to_run_on_a_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(StartupError, match="only run with TRITON_INTERPRET=1"):
        select_device(settings(device="cpu", kernel_backend="cuda"))


def test_torch_keeps_one_thread_beside_the_cpu_kernels(tmp_path):
    torch.set_num_threads(2)
    load_small(tiny_checkpoint(tmp_path), "cpu")
    assert torch.get_num_threads() == 1
