"""FlashInfer must not download kernels, in a worker or in a test."""

import os
import subprocess
import sys

import pytest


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
