"""Finds a checkpoint's folder and files, and downloads them from the Hugging Face hub if needed."""

import glob
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from baton_common.errors import StartupError
from baton_common.settings import EngineSettings

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=EngineSettings)

_TEXT_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
# Subfolders hold the model in other formats. Only their chat templates are downloaded.
_IN_SUBFOLDERS = ["*/*.json", "*/*.model"]
_SINGLE_FILE = "model.safetensors"
_COMMIT = re.compile("[0-9a-f]{40}")
_LOG_INTERVAL_SECONDS = 5


def locate_checkpoint(model: str, *, weights: bool, revision: str | None = None) -> Path:
    """Returns the local folder of `model`, which is a path or a repository name on the hub.

    Without `weights`, only the config and tokenizer files are downloaded. `revision` is a branch, a
    tag or a commit on the hub.
    """
    folder = Path(os.path.expanduser(model))
    if os.path.isfile(folder):
        raise StartupError(f"{model} is a file; give the folder that holds config.json")
    if not os.path.isdir(folder):
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise StartupError(f"there is no folder {model}")
        folder = _download(model, weights, revision)
    elif revision not in (None, revision_of(folder)):
        raise StartupError(f"--revision is for a model on the hub, but {model} is a folder")
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json")
    return folder


def locate_draft_checkpoint(settings: EngineSettings, *, weights: bool = False) -> Path:
    """Returns the local folder of `--speculative-draft-model-path`, at its revision."""
    path, revision = (
        settings.speculative_draft_model_path,
        settings.speculative_draft_model_revision,
    )
    assert path
    folder = Path(os.path.expanduser(path))
    if os.path.isdir(folder) and revision not in (None, revision_of(folder)):
        raise StartupError("it is a folder, and --speculative-draft-model-revision is for the hub")
    return locate_checkpoint(path, weights=weights, revision=revision)


def pin_draft_model(settings: S, *, as_folder: bool = False, weights: bool = False) -> S:
    """Returns the settings with the commit to which the draft model's revision points now.

    With `as_folder`, they also name its local folder, so that no later step asks the hub.
    """
    if not settings.speculative_draft_model_path:
        return settings
    with naming_the_drafter(settings):
        folder = locate_draft_checkpoint(settings, weights=weights)
    changes = {"speculative_draft_model_revision": revision_of(folder)}
    if as_folder:
        changes["speculative_draft_model_path"] = str(folder.absolute())
        changes["given_draft_model_path"] = settings.draft_model_name
    return settings.model_copy(update=changes)


@contextmanager
def naming_the_drafter(settings: EngineSettings) -> Iterator[None]:
    """Makes a `StartupError` say that it is about the draft model, and not the target model."""
    try:
        yield
    except StartupError as error:
        name = settings.draft_model_name or f"in {settings.model_name}"
        raise StartupError(f"the draft model {name} cannot be used: {error}") from error


def resolve_revision(model: str, revision: str | None) -> str | None:
    """Returns the commit to which `revision` points now, or None for a local folder."""
    return revision_of(locate_checkpoint(model, weights=False, revision=revision))


def revision_of(folder: Path) -> str | None:
    """Returns the commit of a folder in the hub's cache, or None for any other folder."""
    is_snapshot = folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name)
    return folder.name if is_snapshot else None


def weight_files(folder: Path) -> list[Path]:
    """Returns the checkpoint's safetensors files, or an empty list if any is missing."""
    if (single := folder / _SINGLE_FILE).is_file():
        return [single]
    files = [folder / name for name in _shard_names(folder)]
    return files if all(map(Path.is_file, files)) else []


def _shard_names(folder: Path) -> list[str]:
    shards = read_json_object(folder / f"{_SINGLE_FILE}.index.json").get("weight_map")
    return sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files. Most are optional, so a missing one gives `{}`."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error


def _download(model: str, weights: bool, revision: str | None) -> Path:
    """Downloads the small files, and then only the weight files that their index names.

    Many repositories also hold the same weights in another format.
    """
    try:
        folder = _download_files(model, revision, [])
        if weights:
            # Some repositories keep an index whose shards have been merged into a single file.
            for names in filter(None, (_shard_names(folder), [_SINGLE_FILE])):
                if not weight_files(folder) and _download_files(model, revision, names) != folder:
                    raise ValueError("it changed during the download")
        return folder
    except StartupError:
        raise
    except Exception as error:  # The hub's HTTP and Xet clients have errors of their own.
        raise StartupError(_download_problem(model, revision, error)) from error


def _download_problem(model: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import get_token
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    token = "The token in use has no access to it. " if get_token() else ""
    if isinstance(error, GatedRepoError):
        return (
            f"{model} is a gated model. {token}Accept its terms on its page on the hub, and set "
            "HF_TOKEN to a token of that account"
        )
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"{model} is not a folder, and the hub has no public model of that name. {token}Check "
            "the name, and set HF_TOKEN if the model is private"
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if not isinstance(error, OSError | ValueError):
        return (
            f"the download of {model} was interrupted: {reason.rstrip('.')}. Check the network and "
            "run the command again, which keeps the files that are complete"
        )
    what = f"its revision {revision} " if revision else ""
    return f"{model} is not a folder, and {what}could not be fetched from the hub: {reason}"


def _download_files(model: str, revision: str | None, weight_names: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and only needed here
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    patterns = [*_TEXT_FILES, *map(glob.escape, weight_names)]
    with ExitStack() as bars:
        bar = _progress_bar_class(bars)
        try:
            found = snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=_IN_SUBFOLDERS,
                tqdm_class=bar,
            )
            # If the hub gives no file listing, this returns whatever is cached.
            if not weight_names or weight_files(Path(found)):
                return Path(found)
        except LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, HfHubHTTPError):
                raise
        return _download_each_file(model, revision, patterns, bar)


def _download_each_file(model: str, revision: str | None, patterns: list[str], bar: Any) -> Path:
    """Downloads file by file, for a hub mirror that serves branches but not commit hashes.

    A specific commit is then available only while the main branch points to it.
    """
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    commit = revision if _COMMIT.fullmatch(revision or "") else None
    branch = None if commit else revision
    names = list_repo_files(model, revision=branch)
    folders = set()
    for name in filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS):
        path = hf_hub_download(model, name, revision=branch, tqdm_class=bar)
        folders.add(folder := Path(path).parents[name.count("/")])
        if commit not in (None, folder.name):
            raise ValueError(f"the hub does not serve that commit, and main is at {folder.name}")
    if len(folders) != 1:
        raise ValueError("it changed during the download" if folders else "it has no config.json")
    return folders.pop()


def _progress_bar_class(bars: ExitStack) -> Any:
    """Returns a tqdm class for downloads. It is silent for cached files, and logs without a TTY."""
    from huggingface_hub.utils.tqdm import tqdm

    class _ProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.terminal = sys.stderr.isatty()
            self.quiet_until = time.monotonic() + (1 if self.terminal else _LOG_INTERVAL_SECONDS)
            options = {"disable": False, "leave": False, "delay": 1}
            super().__init__(*args, **kwargs | options)  # type: ignore[no-untyped-call]
            bars.callback(self.close)  # huggingface_hub leaves some bars open.

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if time.monotonic() < self.quiet_until:
                return False
            if self.terminal:
                return bool(super().display(msg, pos))
            if msg is None:
                self.quiet_until = time.monotonic() + _LOG_INTERVAL_SECONDS
                logger.info("%s", self)
            return False

    return _ProgressBar
