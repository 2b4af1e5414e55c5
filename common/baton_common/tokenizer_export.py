"""The child process that loads a tokenizer with transformers, for `tokenizer.read_tokenizer`.

No other module may import transformers or this module. The argument is the checkpoint's folder, and
standard input has the relevant part of config.json. The process writes a `LoadedTokenizer` as
MessagePack to standard output, or exits with the reason as the last line of standard error.
"""

import base64
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import msgspec

from baton_common.checkpoint import read_json_object
from baton_common.tokenizer import LoadedTokenizer

# transformers uses these wherever they are installed. torch would triple the time and the memory,
# and mistral_common would supply a tokenizer that has no `tokenizers` object.
_HIDDEN_PACKAGES = ("torch", "torchvision", "torchaudio", "mistral_common")

# Kimi's checkpoints define these two only in their Python code, which is never run. The pattern
# splits text before BPE. It keeps runs of Chinese characters apart from words, which it cuts where
# the case changes.
_KIMI_SPECIAL_IDS = 256  # the number of ids after the vocabulary that are kept for special tokens
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = (
    r"\p{Han}+"
    f"|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    f"|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _load_auto(folder: Path, config: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

    is_known = config.get("model_type") in CONFIG_MAPPING
    model_config = AutoConfig.for_model(**config) if is_known else PreTrainedConfig(**config)
    return AutoTokenizer.from_pretrained(
        folder, config=model_config, trust_remote_code=False, local_files_only=True
    )


def _load_kimi(folder: Path, settings: dict[str, Any]) -> Any:
    """Converts Kimi's tiktoken.model to a tokenizer.json, and loads that with the other files."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _read_ranks(folder / "tiktoken.model")
    converter: Any = TikTokenConverter(pattern=_KIMI_PATTERN)  # type: ignore[no-untyped-call]
    converter.load_tiktoken_bpe = lambda _: ranks  # its own reader needs the tiktoken package
    backend = converter.converted()

    named = {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    ids = range(len(ranks), len(ranks) + _KIMI_SPECIAL_IDS)
    for id in ids:
        token = named.get(id, {"content": f"<|reserved_token_{id}|>", "special": True})
        backend.add_tokens(
            [AddedToken(token["content"], special=token["special"], normalized=False)]
        )
    for id, token in named.items():
        if backend.token_to_id(token["content"]) != id:
            raise ValueError(
                f"tokenizer_config.json gives {token['content']!r} the id {id}, but tiktoken.model "
                f"leaves the ids {ids[0]} to {ids[-1]} for distinct special tokens"
            )

    settings = settings | {"tokenizer_class": "TokenizersBackend", "auto_map": {}}
    with tempfile.TemporaryDirectory() as name:
        converted = Path(name)
        backend.save(str(converted / "tokenizer.json"))
        (converted / "tokenizer_config.json").write_text(json.dumps(settings))
        for kept in ("chat_template.jinja", "additional_chat_templates", "special_tokens_map.json"):
            (converted / kept).symlink_to(folder / kept)
        return _load_auto(converted, {})


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Reads a tiktoken vocabulary, whose lines each hold a token in base64 and its id."""
    try:
        lines = filter(None, map(bytes.split, path.read_bytes().splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise ValueError(f"{path.name} is not a tiktoken vocabulary: {error}") from error
    has_all_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_all_bytes or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{path.name} is incomplete: it lacks some ids or some single bytes")
    return ranks


def _export(folder: Path, config: dict[str, Any]) -> LoadedTokenizer:
    settings = read_json_object(folder / "tokenizer_config.json")
    is_kimi = settings.get("tokenizer_class") == "TikTokenTokenizer"
    has_ranks = (folder / "tiktoken.model").is_file()
    tokenizer = (
        _load_kimi(folder, settings) if is_kimi and has_ranks else _load_auto(folder, config)
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not built on the `tokenizers` library")

    # transformers discards this setting whenever the folder has a tokenizer.json.
    adds_bos = settings.get("add_bos_token") is True
    # Older multimodal checkpoints keep their template in a file that only a processor reads.
    templates = (
        tokenizer.chat_template
        or read_json_object(folder / "chat_template.json").get("chat_template")
        or {}
    )
    return LoadedTokenizer(
        serialized=tokenizer.backend_tokenizer.to_str().encode(),
        split_special_tokens=bool(tokenizer.split_special_tokens),
        special_tokens=tokenizer.special_tokens_map,
        eos_token_id=tokenizer.eos_token_id,
        required_bos_token_id=tokenizer.bos_token_id if adds_bos else None,
        chat_templates=msgspec.convert(
            {"default": templates} if isinstance(templates, str) else templates, dict[str, str]
        ),
    )


def main() -> None:
    for package in _HIDDEN_PACKAGES:
        sys.modules[package] = None  # type: ignore[assignment]  # Python's mark for "not installed"
    try:
        with redirect_stdout(sys.stderr):
            loaded = _export(Path(sys.argv[1]), msgspec.json.decode(sys.stdin.buffer.read()))
    except Exception as error:  # transformers and tokenizers raise errors of every class
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    sys.stdout.buffer.write(msgspec.msgpack.encode(loaded))


if __name__ == "__main__":
    main()
