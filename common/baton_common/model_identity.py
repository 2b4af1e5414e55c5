"""Hashes a checkpoint's files, so that a router can check that its workers have the same model."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from baton_common.checkpoint import read_json_object, revision_of, weight_files
from baton_common.config_overrides import Overrides, read_overridden_config
from baton_proto.v1.worker_pb2 import ModelIdentity

RANDOM_WEIGHTS = "random"  # replaces the hash of the weight files under `--load-format dummy`

# These keys change when a checkpoint is saved again, but do not affect the model.
_INCIDENTAL_KEYS = {"transformers_version", "_name_or_path", "name_or_path", "is_local"}
_SLOW_TOKENIZER_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "*.model",
    "tekken.json",
    "added_tokens.json",
)
# The weight files are hashed from this many samples, so that a router need not read them all.
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def identify_model(
    name: str, folder: Path, *, is_random: bool = False, overrides: Overrides = None
) -> ModelIdentity:
    """Returns the identity of the checkpoint in `folder`, without the `weights` field.

    A worker fills in that field once it has read all the weights. A model with random weights takes
    only its config and its tokenizer from the folder.
    """
    configs = (
        read_overridden_config(folder, overrides),
        read_json_object(folder / "hf_quant_config.json"),
    )
    identity = ModelIdentity(
        name=name,
        config=_digest(map(_canonical, filter(None, configs))),
        tokenizer=_digest(_tokenizer_contents(folder)),
    )
    if is_random:
        identity.weight_files = RANDOM_WEIGHTS
    else:
        identity.revision = revision_of(folder) or ""
        files = weight_files(folder)
        identity.weight_files = _digest(_samples(files)) if files else ""
    return identity


def _canonical(content: dict[str, Any], *unused: str) -> bytes:
    """Returns a JSON file's content without formatting, key order, and the `unused` keys."""
    kept = content.keys() - _INCIDENTAL_KEYS - set(unused)
    return json.dumps({key: content[key] for key in kept}, sort_keys=True).encode()


def _tokenizer_contents(folder: Path) -> Iterator[bytes]:
    config = read_json_object(folder / "tokenizer_config.json")
    yield _canonical(config, "chat_template")  # workers use no template
    is_fast = (folder / "tokenizer.json").is_file()
    for pattern in ("tokenizer.json",) if is_fast else _SLOW_TOKENIZER_FILES:
        for path in sorted(folder.glob(pattern)):
            # Parsing a vocabulary would take hundreds of MB, so only whitespace is removed.
            yield path.read_bytes().translate(None, b" \t\r\n")


def _samples(files: list[Path]) -> Iterator[bytes]:
    """Yields blocks that are spread evenly over each file."""
    count = max(2, _SAMPLES // len(files))
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for index in range(count):
                file.seek(size * index // count)
                yield file.read(_SAMPLE_BYTES)


def _digest(parts: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
