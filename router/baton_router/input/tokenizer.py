"""The model's tokenizer: it encodes text, decodes token ids, and gives the bytes of each token."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from baton_common.errors import StartupError
from baton_common.tokenizer import read_tokenizer
from baton_router.input.grammar.spec import MarkerTokens

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# With these decoders, a token's text depends only on whether it is the first token. That is what
# lets the detokenizer decode each token by itself.
_PIECE_DECODERS = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace", "WordPiece"}


def _byte_alphabet() -> dict[str, int]:
    """Maps the characters of a byte-level BPE vocabulary to the bytes that they stand for.

    Printable bytes are written as themselves, and the others as the characters from U+0100 up.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(256 + rank): byte for rank, byte in enumerate(others)
    }


_BYTE_ALPHABET = _byte_alphabet()


class TokenBytesCache(dict[int, bytes]):
    """Maps token ids to bytes. It fills on demand, so a large vocabulary costs no start-up time."""

    def __init__(self, compute: Callable[[int], bytes]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> bytes:
        self[token] = data = self._compute(token)
        return data


class ModelTokenizer:
    """Wraps a `tokenizers.Tokenizer`, adding BOS handling and token bytes. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, required_bos: int | None = None) -> None:
        """`required_bos` is prepended to text prompts if the tokenizer itself adds no BOS."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        decoder = tokenizer.decoder
        decoder_types = _decoder_types(json.loads(decoder.__getstate__())) if decoder else set()
        self.is_byte_level = decoder_types == {"ByteLevel"}
        if not self.is_byte_level and not decoder_types <= _PIECE_DECODERS:
            raise StartupError(
                f"the tokenizer's decoder {sorted(decoder_types)} cannot decode a stream. Baton "
                "supports byte-level BPE, SentencePiece and WordPiece tokenizers"
            )

        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self.markers = MarkerTokens(
            {
                entry.content: token
                for token, entry in added.items()
                if entry.special or (entry.content[0], entry.content[-1]) == ("<", ">")
            }
        )
        self._has_byte_fallback = "ByteFallback" in decoder_types
        self._anchor_token = next(
            token
            for token in range(tokenizer.get_vocab_size())
            if self.has_token(token) and not self.is_raw_byte(token)
        )
        probe = tokenizer.encode("a")
        adds_bos = probe.special_tokens_mask[:1] == [1]
        self._added_bos = probe.ids[0] if adds_bos else required_bos
        self._missing_bos = None if adds_bos else required_bos
        space = tokenizer.token_to_id("<0x20>")
        self.strips_leading_space = space is not None and not self.decode([space], False)
        # Each token's bytes when it is not the first token, so with any leading space.
        self.token_bytes = TokenBytesCache(self._compute_token_bytes)

    @classmethod
    def load(cls, folder: Path) -> "ModelTokenizer":
        loaded = read_tokenizer(folder)
        if loaded is None:
            raise StartupError(
                f"{folder} has no tokenizer.json, tokenizer.model, tiktoken.model, vocab.json or "
                "vocab.txt. Point --model-path at a checkpoint that includes its tokenizer"
            )
        tokenizer = Tokenizer.from_buffer(loaded.serialized)
        tokenizer.encode_special_tokens = loaded.split_special_tokens
        return cls(tokenizer, loaded.required_bos_token_id)

    @cached_property
    def special_texts(self) -> dict[int, str]:
        """The text of each special token, by its id."""
        return {token: self.decode([token], False) for token in self.special_ids}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenizes `text`. Text that starts with its own BOS does not get a second one."""
        # Only the batch methods of `Tokenizer` release the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        tokens: list[int] = encoding.ids
        if add_special_tokens and self._missing_bos is not None:
            tokens.insert(0, self._missing_bos)
        if add_special_tokens and tokens[:2] == [self._added_bos] * 2:
            del tokens[0]
        return tokens

    def without_bos(self, tokens: list[int]) -> list[int]:
        """Removes a leading BOS, if it is one that `encode` would add.

        Some checkpoints declare the token that starts every chat message as their BOS. It stays.
        """
        return tokens[1:] if tokens[:1] == [self._added_bos] else tokens

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        texts: list[str] = self._tokenizer.decode_batch([tokens], skip_special_tokens)
        return texts[0]

    def encode_markup(self, text: str) -> list[int]:
        """Tokenizes text that a model writes, with each marker as its own token."""
        runs = (
            [p] if isinstance(p, int) else self.encode(p, False) for p in self.markers.split(text)
        )
        return [token for run in runs for token in run]

    def has_token(self, token: int) -> bool:
        """Whether the id is in the vocabulary. A model's embedding is often padded beyond it."""
        return self._tokenizer.id_to_token(token) is not None

    def is_raw_byte(self, token: int) -> bool:
        """Whether this is one of SentencePiece's `<0xNN>` byte fallback tokens."""
        return self._has_byte_fallback and bool(
            _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "")
        )

    def logprob_label(self, token: int) -> str:
        """Returns the token's text for logprobs. Invalid UTF-8 uses OpenAI's `bytes:` notation."""
        data = self.token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _compute_token_bytes(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self.is_byte_level:
            try:
                return bytes(_BYTE_ALPHABET[char] for char in piece)
            except KeyError:  # An added token is stored as plain text.
                return piece.encode()
        if self.is_raw_byte(token):
            return bytes.fromhex(piece[3:5])
        # Decoders strip the first token's leading space, so decode the token after another one.
        anchor_text = self.decode([self._anchor_token], False)
        return self.decode([self._anchor_token, token], False)[len(anchor_text) :].encode()


def _decoder_types(decoder: dict[str, Any]) -> set[str]:
    if decoder["type"] == "Sequence":
        return {kind for step in decoder["decoders"] for kind in _decoder_types(step)}
    return {decoder["type"]}
