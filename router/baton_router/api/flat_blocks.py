"""Joins a delta's blocks by kind, for chat completions and gRPC, which have one field for each."""

from collections.abc import Sequence
from dataclasses import replace

from baton_router.output.blocks import BlockDelta, BlockKind

# Every delta is compared with these, and looking up an enum's member takes longer than the rest.
_TEXT, _REASONING = BlockKind.TEXT, BlockKind.REASONING


def flatten_blocks(pieces: Sequence[BlockDelta]) -> tuple[str, str, list[BlockDelta]]:
    """Returns the text, the reasoning, and one piece for each tool call that starts or grows."""
    text = reasoning = ""
    calls: list[BlockDelta] = []
    for piece in pieces:
        if (kind := piece.block.kind) is _TEXT:
            text += piece.text
        elif kind is _REASONING:
            reasoning += piece.text
        elif calls and calls[-1].block is piece.block:
            calls[-1] = replace(calls[-1], text=calls[-1].text + piece.text)
        elif piece.is_start or piece.text:
            calls.append(piece)
    return text, reasoning, calls
