"""Reads the lines of a trace file, which may be gzipped, and names the line of any error."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from baton_common.errors import StartupError

MOONCAKE_BLOCK_TOKENS = 512
_GZIP_MAGIC = b"\x1f\x8b"


class TraceLine(msgspec.Struct, kw_only=True):
    """The fields of a request that every trace in JSON Lines has."""

    hash_ids: list[int]
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    block_size: Annotated[int, msgspec.Meta(ge=1)] | None = None  # Only Baton's traces have it.


L = TypeVar("L", bound=TraceLine)


def text_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each line that is not blank, after its place in the form that errors use."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_MAGIC) else raw
            for number, text in enumerate(io.TextIOWrapper(file, "utf-8", "replace"), 1):
                where = f"{path}, line {number}"
                if "\0" in text:
                    raise StartupError(f"{where}: not UTF-8 text; save it as that, or gzip it")
                # Concatenated files can have a byte order mark in the middle.
                if (text := text.removeprefix("\ufeff").rstrip("\n")).strip():
                    yield where, text
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot read {path}: {reason}") from None


def json_lines(
    lines: Iterable[tuple[str, str]], line_type: type[L], block_tokens: int | None
) -> Iterator[tuple[L, int]]:
    """Yields each line's request, with the trace's block size.

    `block_tokens` is needed only if the trace does not state its block size and is not Mooncake's.
    """
    decoder = msgspec.json.Decoder(line_type, strict=False)
    for where, text in lines:
        try:
            line = decoder.decode(text.strip())
        except (msgspec.DecodeError, RecursionError) as error:
            hint = "Each line must be one request's object."
            raise StartupError(f"{where}: {error}. {hint}") from None
        block_tokens = block_tokens or line.block_size or MOONCAKE_BLOCK_TOKENS
        _check_blocks(where, line, block_tokens)
        yield line, block_tokens


def number_blocks(hashes: Iterable[int], block_ids: dict[tuple[int, int], int]) -> list[int]:
    """Returns an id for each block, which two blocks share only if their whole prefixes are equal.

    `block_ids` holds the ids given so far, by the previous block's id and the block's hash.
    """
    last = -1
    return [last := block_ids.setdefault((last, each), len(block_ids)) for each in hashes]


def _check_blocks(where: str, line: TraceLine, block_tokens: int) -> None:
    """Checks a line against the block size. A wrong size would silently scale all results."""
    if line.block_size not in (None, block_tokens):
        raise StartupError(f"{where}: block_size is {line.block_size}, not {block_tokens}")
    if len(line.hash_ids) - line.input_length // block_tokens not in (0, 1):
        hint = "" if line.block_size else " If blocks have another size, give --block-size."
        raise StartupError(
            f"{where}: {len(line.hash_ids)} hash_ids do not fit an input_length of "
            f"{line.input_length} in blocks of {block_tokens} tokens.{hint}"
        )
