"""Finds a model's end-of-sequence (EOS) token ids in its config files and its tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton.models.config import read_json
from baton_common.config_overrides import Overrides, read_overridden_config
from baton_common.errors import StartupError
from baton_common.tokenizer import read_tokenizer


def read_eos_token_ids(
    folder: Path, defaults: Mapping[str, Any], vocab_size: int, overrides: Overrides = None
) -> tuple[int, ...]:
    """Returns every EOS id that generation_config.json, config.json or the tokenizer names.

    All sources count, because a chat model often lists its end-of-turn token in only one of them.
    The family's `defaults` apply if no config file has an `eos_token_id`.
    """
    generation = folder / "generation_config.json"
    configs = [read_json(generation)] if generation.is_file() else []
    configs.append(read_overridden_config(folder, overrides))
    configs += [text for each in configs if isinstance(text := each.get("text_config"), dict)]
    tokens = []
    for config in [each for each in configs if "eos_token_id" in each] or [dict(defaults)]:
        named = config.get("eos_token_id")
        if named is not None:
            tokens += named if isinstance(named, list) else [named]
    for token in tokens:
        if not isinstance(token, int) or not 0 <= token < vocab_size:
            raise StartupError(f"eos_token_id {token!r} is not in the vocabulary of {vocab_size}")

    # If the vocabulary lacks the tokenizer's EOS, transformers appends it under an id that the
    # model cannot generate.
    tokenizer = read_tokenizer(folder)
    if tokenizer and tokenizer.eos_token_id is not None and tokenizer.eos_token_id < vocab_size:
        tokens.append(tokenizer.eos_token_id)
    return tuple(dict.fromkeys(tokens))
