"""Finding a model's folder."""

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
