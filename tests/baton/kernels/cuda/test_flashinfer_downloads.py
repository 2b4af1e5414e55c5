"""FlashInfer must not download kernels, in a worker or in a test."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import Candidate, Case, Trial


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("", "")])
def test_the_backend_turns_downloads_off_unless_the_user_decides(given, expected):
    name = "FLASHINFER_NO_DOWNLOAD"
    environment = {key: value for key, value in os.environ.items() if key != name}
    environment |= {} if given is None else {name: given}
    code = f"import os, baton.kernels.cuda; print(os.environ['{name}'], end='')"
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert found == expected


def test_flashinfer_refuses_to_fetch_a_kernel(monkeypatch):
    loader = pytest.importorskip("flashinfer.jit.cubin_loader")
    monkeypatch.setattr(loader, "download_file", lambda *_, **__: pytest.fail("it downloads"))
    with pytest.raises(RuntimeError, match="FLASHINFER_NO_DOWNLOAD"):
        loader.get_artifact("absent.cubin", "0" * 64)


def test_a_candidate_whose_cubin_is_absent_is_missing(monkeypatch, tmp_path):
    loader = pytest.importorskip("flashinfer.jit.cubin_loader")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    candidates = [
        Candidate("flashinfer", lambda: loader.get_artifact("absent.cubin", "0" * 64)),
        Candidate("triton", lambda: torch.ones(1)),
    ]
    selector = KernelSelector(torch.device("cpu"), repeats=1)
    selector.choose(Trial("ones", "1", candidates, lambda run: [Case("one", run, lambda _: 0)]))
    result = selector.records[0].results["flashinfer"]
    assert result.outcome == "missing"
    assert "flashinfer-cubin" in result.reason
