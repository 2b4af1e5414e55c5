"""Finds the keys of vLLM's `--attention-config` that change answers. The rest are ignored."""

import json
from dataclasses import replace

from baton.cli.arguments import Argument, with_dashes

_CONFIG = "attention-config"
_KEYS = "use-fp4-indexer-cache", "indexer-kv-dtype"


def split_attention_config(argument: Argument) -> list[Argument]:
    """Turns each of these keys into an argument `attention-config-KEY`, and keeps all else."""
    name, _, key = argument.name.partition(".")
    if name != _CONFIG:
        return [argument]
    if key:
        is_known = with_dashes(key) in _KEYS
        return [replace(argument, name=with_dashes(f"{name}-{key}")) if is_known else argument]
    try:
        items = json.loads(argument.text).items()
    except (ValueError, RecursionError, AttributeError):
        return [argument]
    found = [
        Argument(with_dashes(f"{name}-{key}"), str(value), f"{argument.source}.{key}")
        for key, value in items
        if with_dashes(key) in _KEYS and value is not None
    ]
    return found if found and len(found) == len(items) else [*found, argument]
