"""Starts whole models with their kernel trials, and checks what a user is told about them."""

import json

import pytest
import torch

pytest.importorskip("triton")

from baton.cli import doctor
from baton.kernels.cuda import elementwise, rowwise_trials
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.trials import selector
from baton.worker import metrics
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.families import FAMILIES, family_checkpoint

pytestmark = pytest.mark.gpu
SMALL = {"disable_decode_cuda_graph": True, "max_running_requests": 2, "chunked_prefill_size": 32}


@pytest.fixture(autouse=True)
def _with_trials(tmp_path, monkeypatch):
    """Gives each test an empty cache, and makes the interpreter run the trials too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if not ON_GPU:
        monkeypatch.setitem(selector.REPEATS, "cpu", 1)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"] if ON_GPU else ["bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_operation_of_a_family_has_a_trial_and_no_kernel_has_a_defect(
    tmp_path, monkeypatch, family, dtype
):
    loaded = load_cuda(family_checkpoint(tmp_path / "model", family), dtype=dtype, **SMALL)
    outcomes = loaded.kernel_outcomes
    assert [each for each in outcomes if each[2] in selector.DEFECTS] == []
    assert {"embed", "rms_norm"} <= {operation for operation, _, _ in outcomes}


@pytest.mark.full
def test_doctor_and_the_metrics_show_the_results_and_a_second_start_reuses_them(
    tmp_path, capsys, monkeypatch
):
    def table():
        settings = EngineSettings(model_path="none", device=DEVICE.type, kernel_backend="cuda")
        assert doctor.report_machine(settings, as_json=True)
        return json.loads(capsys.readouterr().out)["machine"]["Kernel trials"]

    assert table()["results"].startswith("none yet")
    folder = tiny_checkpoint(tmp_path / "model")
    outcomes = load_cuda(folder, dtype="float32", **SMALL).kernel_outcomes
    assert table()["rms_norm"].startswith("1 x 64, float32: triton chosen (")
    assert set(table()) == {"cache", *(operation for operation, _, _ in outcomes)}
    series = 'baton_kernel_trials{kernel="triton",operation="rms_norm",outcome="chosen"} 1.0'
    assert series in metrics.to_text(metrics.kernel_metrics(outcomes))

    monkeypatch.setattr(selector, "measure", lambda *args, **options: pytest.fail("it was cached"))
    assert load_cuda(folder, dtype="float32", **SMALL).kernel_outcomes == outcomes


def test_a_worker_whose_only_kernel_is_wrong_refuses_to_start(tmp_path, monkeypatch):
    right = elementwise.swiglu
    monkeypatch.setattr(elementwise, "swiglu", lambda gate_up: right(gate_up) * 1.001)
    with pytest.raises(StartupError, match=r"No kernel is correct for glu .*times the tolerance"):
        load_cuda(tiny_checkpoint(tmp_path / "model"), dtype="float32", **SMALL)


@pytest.mark.full
def test_a_wrong_matmul_by_heads_stops_the_worker(tmp_path, monkeypatch):
    right = rowwise_trials.per_head_linear
    monkeypatch.setattr(rowwise_trials, "per_head_linear", lambda x, each: right(x, each.flip(0)))
    with pytest.raises(StartupError, match="No kernel is correct for per_head_linear"):
        load_cuda(family_checkpoint(tmp_path / "model", "deepseek_v3"), dtype="float32", **SMALL)


def test_the_references_of_a_bfloat16_model_do_not_use_tf32():
    torch.set_float32_matmul_precision("high")
    CudaBackend(DEVICE, torch.bfloat16)
    assert torch.get_float32_matmul_precision() == "highest"
