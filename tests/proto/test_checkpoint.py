"""Finding a model's folder."""

import logging
import time

import huggingface_hub
import pytest

from baton_proto.checkpoint import locate
from baton_proto.errors import StartupError


def test_a_folder_needs_a_config(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        locate(str(tmp_path), weights=True)
    (tmp_path / "config.json").write_text("{}")
    assert locate(str(tmp_path), weights=True) == tmp_path


def test_a_file_is_refused(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartupError, match="is a file"):
        locate(str(tmp_path / "model.gguf"), weights=True)


@pytest.mark.parametrize("path", ["/no/such", "./missing", "~nobody-here/model", "a/b/c"])
def test_a_mistyped_path_is_not_sought_on_the_hub(path):
    with pytest.raises(StartupError, match="there is no folder"):
        locate(path, weights=False)


@pytest.mark.parametrize(
    ("error", "reason"), [(OSError("gated\nmore"), "gated$"), (TimeoutError(), "TimeoutError$")]
)
def test_a_failed_download_gives_its_reason_in_one_line(monkeypatch, error, reason):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(StartupError, match=f"^owner/model is not a folder.*{reason}"):
        locate("owner/model", weights=True)


@pytest.mark.parametrize(("seconds", "lines"), [(0, 0), (12, 2)])
def test_only_a_slow_download_logs_progress(tmp_path, monkeypatch, caplog, capsys, seconds, lines):
    huggingface_hub.utils.enable_progress_bars()  # the oracle turns them off
    clock = [0]

    def download(model, tqdm_class, **patterns):
        with tqdm_class(total=12, desc="Downloading") as bar:
            for _ in range(seconds):
                clock[0] += 1
                bar.update()
                bar.refresh()
        (tmp_path / "config.json").touch()
        return tmp_path

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with caplog.at_level(logging.INFO, "baton_proto"):
        assert locate("owner/model", weights=True) == tmp_path
    assert sum("Downloading" in message for message in caplog.messages) == lines
    assert capsys.readouterr().err == ""
