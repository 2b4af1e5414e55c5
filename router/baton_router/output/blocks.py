"""The blocks into which a chat's output is parsed: reasoning, text and tool calls, in order.

Every chat API is rendered from these blocks. One block is open at a time, and each block that
starts also ends, even if the output is cut off. The blocks and their texts do not depend on how the
tokens were batched. Only their division into deltas does.
"""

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
