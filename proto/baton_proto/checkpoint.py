"""Finds a model's folder, downloading from the hub what is missing."""

import os
from pathlib import Path

from baton_proto.errors import StartupError

_TEXT_FILES = ["*.json", "*.jinja"]


def locate(model: str, *, weights: bool) -> Path:
    """The folder of `model`, a folder or a hub name. Without `weights`, only its small files."""
    folder = Path(os.path.expanduser(model))
    if os.path.isfile(folder):
        raise StartupError(f"{model} is a file; give the folder that holds config.json")
    if not os.path.isdir(folder):
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise StartupError(f"there is no folder {model}")
        folder = _download(model, weights)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json")
    return folder


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a folder needs none of it

    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and could not be fetched from the hub: {reason}"
        ) from error
