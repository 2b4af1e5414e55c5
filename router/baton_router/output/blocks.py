"""The blocks into which a chat's output is parsed: reasoning, text and tool calls, in order.

Every chat API is rendered from these blocks. One block is open at a time, and each block that
starts also ends, even if the output is cut off. The blocks and their texts do not depend on how the
tokens were batched. Only their division into deltas does.
"""

import secrets
from dataclasses import dataclass
from enum import Enum, auto


class BlockKind(Enum):
    """What a block holds."""

    TEXT = auto()
    REASONING = auto()
    TOOL_CALL = auto()


@dataclass(slots=True, eq=False)
class Block:
    """One run of text or reasoning, which is never empty, or one tool call."""

    index: int  # among the blocks of its output
    kind: BlockKind
    # Only a tool call uses the other fields.
    call_index: int = 0  # among the tool calls of its output
    call_id: str = ""
    name: str = ""
    is_cut_off: bool = False  # It is set at the block's end if the arguments are unfinished.


@dataclass(slots=True)
class BlockDelta:
    """A piece of one block. The pieces of a tool call join to its arguments, as JSON."""

    block: Block
    text: str = ""
    is_start: bool = False  # whether this is the block's first piece
    is_end: bool = False  # whether this is its last piece


class BlockWriter:
    """Collects what a parser finds as `BlockDelta`s, and starts and ends the blocks."""

    def __init__(self) -> None:
        self.num_tool_calls = 0
        self._num_blocks = 0
        self._open: Block | None = None
        self._deltas: list[BlockDelta] = []

    def write(self, kind: BlockKind, text: str) -> None:
        """Adds text to the open block, or to a new one if that is of another kind."""
        if not text:
            return
        if self._open is None or self._open.kind is not kind:
            self._start(Block(self._num_blocks, kind), text)
        elif self._deltas:
            self._deltas[-1].text += text
        else:
            self._deltas.append(BlockDelta(self._open, text))

    def start_call(self, name: str) -> None:
        id = f"call_{secrets.token_hex(12)}"
        self._start(Block(self._num_blocks, BlockKind.TOOL_CALL, self.num_tool_calls, id, name), "")
        self.num_tool_calls += 1

    def end(self, *, is_cut_off: bool = False) -> None:
        """Ends the open block, if there is one."""
        if block := self._open:
            if not self._deltas:
                self._deltas.append(BlockDelta(block))
            self._deltas[-1].is_end, block.is_cut_off, self._open = True, is_cut_off, None

    def take(self) -> list[BlockDelta]:
        """Returns the deltas since the last call. Each block has at most one of them."""
        deltas, self._deltas = self._deltas, []
        return deltas

    def _start(self, block: Block, text: str) -> None:
        self.end()
        self._open = block
        self._num_blocks += 1
        self._deltas.append(BlockDelta(block, text, is_start=True))
