"""Converts the flags with which SGLang and vLLM describe a drafter into Baton's settings."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from baton.cli.arguments import Argument, with_dashes
from baton.cli.compat_flags import matches
from baton.cli.options import SettingOption
from baton_common.errors import StartupError

SPECULATIVE_OPTIONS = (
    SettingOption(
        "speculative_num_steps", "Replaces `--speculative-num-draft-tokens`.", kind="integer"
    ),
)
_CONFIG = "speculative-config"
_ALGORITHM, _DRAFT_PATH = "speculative_algorithm", "speculative_draft_model_path"
_UNSUPPORTED_ALGORITHMS = (
    "eagle dflash dspark uno medusa mlp_speculator custom_class extract_hidden_states"
)


def split_speculative_config(argument: Argument) -> list[Argument]:
    """Turns each key of vLLM's `--speculative-config` into an argument `speculative-config-KEY`.

    Any other argument is returned as it is.
    """
    name, _, key = argument.name.partition(".")
    if name != _CONFIG:
        return [argument]
    if key:
        return [replace(argument, name=with_dashes(f"{_CONFIG}-{key}"))]
    try:
        config = {} if argument.shape == "null" else json.loads(argument.text)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise StartupError(f'{argument.source} takes a JSON object, such as {{"method": "ngram"}}.')
    return [
        Argument(
            with_dashes(f"{_CONFIG}-{key}"),
            value if isinstance(value, str) else json.dumps(value),
            f"{argument.source}.{key}",
            "nested" if isinstance(value, dict | list) else "scalar",
        )
        for key, value in config.items()
        if value is not None
    ]


def convert_speculative_flags(given: dict[str, Argument]) -> Iterator[str]:
    """Gives the drafter's settings in `given` Baton's values, and yields notes for the log.

    It raises `StartupError` for a drafter that Baton lacks, and takes that drafter out of `given`.
    """
    # SGLang's draft tokens are the nodes of a tree, with its root. Its steps are the tree's depth.
    if steps := given.pop("speculative_num_steps", None):
        given["speculative_num_draft_tokens"] = steps
        yield f"{steps.source} limits each request to {steps.text} drafts in a step"
    path = given.get(_DRAFT_PATH)
    if path and path.text in ("ngram", "[ngram]", "suffix"):  # vLLM takes these for a model's name
        given.setdefault(_ALGORITHM, replace(given.pop(_DRAFT_PATH), text="NGRAM"))
    if not (algorithm := given.get(_ALGORITHM)):
        return
    name, model = algorithm.text.lower(), given.get("model_path")
    if name in ("eagle", "nextn") and path and model and path.text == model.text:
        del given[_DRAFT_PATH]
        path = None
    # SGLang runs MTP layers as `EAGLE`, and exports them under names such as DeepSeek-R1-NextN.
    if name == "eagle" and (not path or re.search("nextn|mtp", path.text, re.IGNORECASE)):
        given[_ALGORITHM] = replace(algorithm, text="NEXTN")
    elif matches(name, _UNSUPPORTED_ALGORITHMS):
        del given[_ALGORITHM]
        kind = "EAGLE-1 or EAGLE-2 heads" if name == "eagle" else "such drafter"
        raise StartupError(
            f"{algorithm.source} {algorithm.text}: Baton has no {kind}. Use EAGLE3, NEXTN or "
            "STANDALONE, or remove the speculative flags: the answers stay the same."
        )
