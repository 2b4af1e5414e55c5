"""A machine whose GPUs torch cannot use is refused, and never served on its CPU by surprise."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

from baton.cluster.process_settings import count_gpus
from baton.kernels.select import select_device
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings
from tests.support.cluster import run_baton

pytestmark = pytest.mark.skipif(
    not shutil.which("cc") or torch.cuda.is_available(), reason="needs a C compiler, and no GPU"
)

LIBCUDA = """
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("STAND_IN_STATUS")); }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("STAND_IN_VERSION")); return 0; }
"""
NO_DEVICE, DRIVER_MISMATCH = "100", "803"
BOTH_VERSIONS = r"driver supports CUDA 12\.4, and torch \S+ was built for CUDA 13\.0"


def settings(**values):
    return EngineSettings(model_path="/never/read", **values)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    return path


@pytest.fixture(autouse=True)
def _old_driver(library, monkeypatch):
    """Two GPUs and a driver for CUDA 12.4, here and in child processes."""
    monkeypatch.setattr("baton.kernels.driver._LIBRARY", str(library))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_STATUS", "0")
    monkeypatch.setenv("STAND_IN_VERSION", "12040")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def torch_for_cuda_13(monkeypatch, tmp_path):
    """The worker asks the imported torch, and the launcher reads its file."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.__spec__, "origin", str(tmp_path / "__init__.py"))
    (tmp_path / "version.py").write_text("__version__ = '2.13.0'\ncuda = '13.0'")


@pytest.mark.parametrize("check", [select_device, count_gpus])
@pytest.mark.parametrize("asked", [{}, {"device": "cuda"}, {"kernel_backend": "reference"}])
def test_a_driver_that_is_too_old_is_refused_with_both_versions(torch_for_cuda_13, check, asked):
    with pytest.raises(StartupError, match=f"{BOTH_VERSIONS}.*580 or later.*--device cpu"):
        check(settings(**asked))


@pytest.mark.parametrize("check", [select_device, count_gpus])
def test_a_driver_that_does_not_start_is_refused(torch_for_cuda_13, monkeypatch, check):
    monkeypatch.setenv("STAND_IN_STATUS", DRIVER_MISMATCH)
    with pytest.raises(StartupError, match="CUDA error 803"):
        check(settings())


def test_a_new_driver_is_counted_and_a_worker_still_checks_its_torch(
    torch_for_cuda_13, monkeypatch
):
    monkeypatch.setenv("STAND_IN_VERSION", "13000")
    assert count_gpus(settings()) == 2
    with pytest.raises(StartupError, match="torch cannot use this machine's GPUs"):
        select_device(settings())


@pytest.mark.parametrize(
    ("asked", "variables"),
    [
        ({"device": "cpu"}, {}),
        ({"kernel_backend": "cpu"}, {}),
        ({}, {"STAND_IN_STATUS": NO_DEVICE}),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}),
        ({}, {"CUDA_VISIBLE_DEVICES": "-1", "STAND_IN_STATUS": DRIVER_MISMATCH}),
    ],
)
def test_the_cpu_serves_when_it_is_asked_for_or_the_gpus_are_hidden(monkeypatch, asked, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert count_gpus(settings(**asked)) == 0
    assert select_device(settings(**asked)) == torch.device("cpu")


@pytest.mark.parametrize(
    "command",
    [
        "serve --model MODEL --port 0",
        pytest.param("doctor", marks=pytest.mark.full),
        pytest.param(
            "worker --model MODEL --role decode --cluster-token t --port 0", marks=pytest.mark.full
        ),
    ],
)
def test_each_command_fails_and_names_both_versions(command, pytestconfig):
    model = pytestconfig.rootpath / "tests/e2e/stores/llama/model"
    arguments = [{"MODEL": model}.get(word, word) for word in command.split()]
    result = run_baton(*arguments, env={"COLUMNS": "500"})
    output = result.stdout + result.stderr
    assert result.returncode == 1
    assert f"driver supports CUDA 12.4, and torch {torch.__version__} was built" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(("version", "warns"), [("12040", True), ("13000", False)])
def test_making_the_environment_names_both_versions(
    pytestconfig, tmp_path, monkeypatch, version, warns
):
    (programs := tmp_path / "bin").mkdir()
    for name in "nvidia-smi", "pip", "uv":
        (programs / name).write_text("#!/bin/sh\n")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("STAND_IN_VERSION", version)
    command = [sys.executable, pytestconfig.rootpath / "scripts/environment.py", tmp_path]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert ("supports CUDA 12.4" in said, "is for CUDA 13" in said) == (warns, warns)


def test_making_the_environment_for_a_gpu_tries_to_install_prebuilt_kernels(
    pytestconfig, tmp_path, monkeypatch
):
    (programs := tmp_path / "bin").mkdir()
    for name in "nvidia-smi", "pip", "uv", "flashinfer":
        fails = 'echo "flashinfer got $*"; exit 1' if name == "flashinfer" else ""
        (programs / name).write_text(f"#!/bin/sh\n{fails}")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("STAND_IN_VERSION", "13000")
    script = pytestconfig.rootpath / "scripts/environment.py"
    command = [sys.executable, script, tmp_path, "--editable", ".[cuda]"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "got install-jit-cache-wheel --mode minimal" in done.stdout
    assert "slower Triton kernels" in done.stderr


def test_the_script_expects_the_cuda_of_the_locked_packages(pytestconfig):
    script = runpy.run_path(str(pytestconfig.rootpath / "scripts/environment.py"))
    assert f"nixl-cu{script['TORCH_CUDA']}==" in script["LOCK"].read_text()
