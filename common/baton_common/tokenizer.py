"""Loads a checkpoint's tokenizer and chat templates exactly as transformers does.

Importing transformers takes seconds and about 100 MB, or more if torch is installed. It therefore
runs in a short-lived child process (`tokenizer_export.py`). The result is cached on disk, and
shared by the router, the workers and their grammar processes.
"""

import fcntl
import filecmp
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

import msgspec

from baton_common.cache_folder import cache_folder
from baton_common.checkpoint import read_json_object
from baton_common.errors import StartupError

log = logging.getLogger(__name__)

LOAD_TIMEOUT_SECONDS = 300
MAX_CACHE_BYTES = 1 << 30  # The largest published tokenizers take about 35 MB each.

# A folder has a tokenizer if it has one of these files.
_VOCABULARY_FILES = ("tokenizer.*", "vocab.*", "*.model", "tekken.json")
# transformers may also read these, so they are part of the cache's key.
_OTHER_FILES = ("*token*.json", "merges.txt", "chat_template.*")
_TEMPLATE_FILES = "additional_chat_templates/*.jinja"
# These are the keys of config.json by which transformers chooses and patches a tokenizer class.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_LIBRARIES = ("transformers", "tokenizers", "sentencepiece")


class LoadedTokenizer(msgspec.Struct, frozen=True, kw_only=True):
    """The parts of an `AutoTokenizer` that Baton uses."""

    serialized: bytes  # its `tokenizers.Tokenizer`, in the format of tokenizer.json
    split_special_tokens: bool  # an option that tokenizer.json does not store
    special_tokens: dict[str, str]  # by the names that templates use, such as `bos_token`
    eos_token_id: int | None
    required_bos_token_id: int | None  # set if tokenizer_config.json has `add_bos_token: true`
    chat_templates: dict[str, str]  # by name; a single template is named `default`


def read_tokenizer(folder: Path) -> LoadedTokenizer | None:
    """Returns the tokenizer in `folder`, or None if it has none. A cache miss takes seconds."""
    if not _matching_files(folder, _VOCABULARY_FILES):
        return None
    key = _cache_key(folder)
    entry = Path(cache_folder(), "tokenizers", f"{key}.msgpack")
    if loaded := _read_entry(entry):
        return loaded
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(entry.with_suffix(".lock").open("w"))
        except OSError as error:
            return _load_without_cache(folder, key, str(error))
        # Processes that start together wait for the first. If locks are unsupported, each loads its
        # own.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        stack.callback(entry.with_suffix(".lock").unlink, missing_ok=True)
        if loaded := _read_entry(entry):
            return loaded
        loaded = _load(folder, key)
        try:
            _write_entry(entry, loaded)
        except OSError as error:
            _warn_of_no_cache(str(error))
        return loaded


@cache
def vocabulary_mismatch(first: Path, second: Path) -> float:
    """Returns the share of token ids that mean different tokens to the tokenizers of two folders.

    Added tokens do not count, and the result is 0 if either folder has no tokenizer.
    """
    files = [folder / "tokenizer.json" for folder in (first, second)]
    if all(map(Path.is_file, files)) and filecmp.cmp(files[0], files[1], shallow=False):
        return 0.0
    if not ((one := read_tokenizer(first)) and (other := read_tokenizer(second))):
        return 0.0
    from tokenizers import Tokenizer  # Most workers never need it.

    ids, other_ids = (
        Tokenizer.from_buffer(each.serialized).get_vocab(with_added_tokens=False)
        for each in (one, other)
    )
    return 1 - len(ids.items() & other_ids.items()) / max(1, len(ids), len(other_ids))


def _matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    files = (path for path in folder.glob("*") if path.is_file())
    return sorted(path for path in files if any(fnmatch(path.name, each) for each in patterns))


def _tokenizer_model_config(folder: Path) -> bytes:
    """Returns the part of config.json that affects the tokenizer, as JSON."""
    config = read_json_object(folder / "config.json")
    return msgspec.json.encode({key: config[key] for key in _CONFIG_KEYS if key in config})


def _cache_key(folder: Path) -> str:
    key = hashlib.sha256(_loader_version() + _tokenizer_model_config(folder))
    files = _matching_files(folder, _VOCABULARY_FILES + _OTHER_FILES)
    for path in [*files, *sorted(folder.glob(_TEMPLATE_FILES))]:
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}") from error
        key.update(os.fsencode(path.relative_to(folder)) + b"\0" + digest)
    return key.hexdigest()


@cache
def _loader_version() -> bytes:
    """Returns a hash of the code that creates a cache entry: the libraries and the exporter."""
    version = hashlib.sha256(Path(__file__).with_name("tokenizer_export.py").read_bytes())
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            version.update(f"{library}=={metadata.version(library)}".encode())
    return version.digest()


def _load(folder: Path, key: str) -> LoadedTokenizer:
    """Runs transformers in a child process, and checks that the files still match `key`."""
    problem = f"transformers cannot load the tokenizer in {folder}"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "baton_common.tokenizer_export", folder.absolute()],
            input=_tokenizer_model_config(folder),
            capture_output=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"},
            timeout=LOAD_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise StartupError(f"{problem} within {LOAD_TIMEOUT_SECONDS} s") from error
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1] if lines else f"its process ended with status {child.returncode}"
        raise StartupError(f"{problem}: {reason}")
    if _cache_key(folder) != key:
        raise StartupError(f"the tokenizer's files in {folder} changed while they were being read")
    return msgspec.msgpack.decode(child.stdout, type=LoadedTokenizer)


@lru_cache(maxsize=1)
def _load_without_cache(folder: Path, key: str, reason: str) -> LoadedTokenizer:
    """Loads the tokenizer and keeps it in memory, for when the disk cache cannot be used."""
    _warn_of_no_cache(reason)
    return _load(folder, key)


def _warn_of_no_cache(reason: str) -> None:
    log.warning("Cannot cache the tokenizer, so each process loads it for itself: %s", reason)


def _read_entry(entry: Path) -> LoadedTokenizer | None:
    """Returns None for an entry that is missing or damaged."""
    try:
        stored = memoryview(entry.read_bytes())
        digest, content = stored[:32], stored[32:]
        if hashlib.sha256(content).digest() != digest:
            return None
        return msgspec.msgpack.decode(content, type=LoadedTokenizer)
    except (OSError, msgspec.DecodeError):
        return None


def _write_entry(entry: Path, loaded: LoadedTokenizer) -> None:
    """Writes the entry atomically, and removes the oldest ones beyond `MAX_CACHE_BYTES`."""
    content = msgspec.msgpack.encode(loaded)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        partial = Path(scratch, entry.name)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(entry)
    with suppress(FileNotFoundError):  # another process is removing old entries too
        entries = [(path.stat(), path) for path in entry.parent.glob("*.msgpack")]
        total = 0
        for status, path in sorted(entries, key=lambda each: each[0].st_mtime_ns, reverse=True):
            total += status.st_size
            if total > MAX_CACHE_BYTES and path != entry:
                path.unlink()
