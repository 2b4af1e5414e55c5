"""Finds a model's folder, downloading from the hub what is missing."""

import json
import logging
import os
import sys
import time
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from baton_proto.errors import StartupError

logger = logging.getLogger(__name__)

_TEXT_FILES = ["*.json", "*.jinja"]
_SECONDS_BETWEEN_LINES = 5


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


def read_object(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files. Most are optional, so one that is missing is empty."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a folder needs none of it
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        with ExitStack() as bars:
            bar = _progress(bars)
            try:
                found = snapshot_download(
                    model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=bar
                )
                # When it gets no listing, it answers with whatever is cached.
                if not weights or _has_weights(Path(found)):
                    return Path(found)
            except LocalEntryNotFoundError as error:
                if not isinstance(error.__cause__, HfHubHTTPError):
                    raise
            return _download_by_name(model, patterns, bar)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and could not be fetched from the hub: {reason}"
        ) from error


def _download_by_name(model: str, patterns: list[str], bar: Any) -> Path:
    """For a mirror that lists and serves the main branch, but no commit by its hash."""
    from huggingface_hub import hf_hub_download, list_repo_files

    names = [name for name in list_repo_files(model) if "/" not in name]
    wanted = [name for name in names if any(fnmatch(name, each) for each in patterns)]
    folders = {Path(hf_hub_download(model, name, tqdm_class=bar)).parent for name in wanted}
    if len(folders) != 1:
        raise ValueError("it changed during the download" if folders else "it has no config.json")
    return folders.pop()


def _has_weights(folder: Path) -> bool:
    if not (index := folder / "model.safetensors.index.json").is_file():
        return (folder / "model.safetensors").is_file()
    shards = json.loads(index.read_bytes()).get("weight_map", {}).values()
    return all((folder / name).is_file() for name in set(shards))


def _progress(bars: ExitStack) -> Any:
    """The hub's bars, made silent when all is cached, and a few log lines without a terminal."""
    from huggingface_hub.utils.tqdm import tqdm

    class Progress(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.terminal = sys.stderr.isatty()
            self.quiet_until = time.monotonic() + (1 if self.terminal else _SECONDS_BETWEEN_LINES)
            options = {"disable": False, "leave": False, "delay": 1}
            super().__init__(*args, **kwargs | options)  # type: ignore[no-untyped-call]
            bars.callback(self.close)  # the hub leaves some open

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if time.monotonic() < self.quiet_until:
                return False
            if self.terminal:
                return bool(super().display(msg, pos))
            if msg is None:
                self.quiet_until = time.monotonic() + _SECONDS_BETWEEN_LINES
                logger.info("%s", self)
            return False

    return Progress
