"""Finds the tokens that end an answer, which a checkpoint may name in any of three files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton.models.config import Json, read_json
from baton_proto.errors import StartupError


def eos_tokens(folder: Path, defaults: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Every id that either file names: chat models often list their end of turn in only one."""
    paths = [folder / "generation_config.json", folder / "config.json"]
    files = [read_json(path) for path in paths if path.is_file()]
    if wrapped := [text for file in files if isinstance(text := file.get("text_config"), dict)]:
        files += wrapped + _tokenizer_eos(folder / "tokenizer_config.json")
    tokens = []
    for content in [file for file in files if "eos_token_id" in file] or [dict(defaults)]:
        named = content.get("eos_token_id")
        if named is not None:
            tokens += named if isinstance(named, list) else [named]
    for token in tokens:
        if not isinstance(token, int) or not 0 <= token < vocab_size:
            raise StartupError(f"eos_token_id {token!r} is not in the vocabulary of {vocab_size}")
    return tuple(dict.fromkeys(tokens))


def _tokenizer_eos(path: Path) -> list[Json]:
    """A multimodal checkpoint may name its end of turn nowhere else."""
    settings = read_json(path) if path.is_file() else {}
    try:
        added = settings.get("added_tokens_decoder", {}).items()
        end = settings.get("eos_token")
        return [{"eos_token_id": int(key)} for key, token in added if token["content"] == end]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{path} is malformed: {error!r}") from error
