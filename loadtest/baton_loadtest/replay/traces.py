"""Reads a trace of prompts' block hashes: Mooncake's JSONL, or a file from `--record-trace`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton_common.errors import StartupError
from baton_loadtest.replay.trace_file import TraceLine, json_lines, number_blocks, text_lines


class _Line(TraceLine, kw_only=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0)] | None = None
    priority: int | None = None


@dataclass(frozen=True)
class TracePrompt:
    """One request of a trace."""

    # Block ids count from 0. Two blocks have the same id only if their whole prefixes are equal.
    blocks: NDArray[np.int32]
    priority: int = 0


@dataclass(frozen=True)
class PrefixTrace:
    """A sequence of prompts, each given as the ids of its blocks."""

    prompts: list[TracePrompt]  # in the order of arrival
    block_tokens: int
    distinct_blocks: int

    @property
    def longest_prompt_tokens(self) -> int:
        return max(len(prompt.blocks) for prompt in self.prompts) * self.block_tokens

    @property
    def total_blocks(self) -> int:
        return sum(len(prompt.blocks) for prompt in self.prompts)


def read_trace(path: Path, block_tokens: int | None = None) -> PrefixTrace:
    """Reads a trace file, which may be gzipped.

    `block_tokens` is needed only if the trace does not state its block size and is not Mooncake's.
    """
    block_ids: dict[tuple[int, int], int] = {}
    arrivals: list[tuple[float, TracePrompt]] = []
    time = 0.0
    for line, size in json_lines(text_lines(path), _Line, block_tokens):
        block_tokens, blocks = size, number_blocks(line.hash_ids, block_ids)
        time = time if line.timestamp is None else line.timestamp
        arrivals.append((time, TracePrompt(np.array(blocks, np.int32), line.priority or 0)))
    if not (block_ids and block_tokens):
        raise StartupError(f"{path} holds no request with any hash_ids")
    # A router records requests in the order in which they end.
    arrivals.sort(key=lambda each: each[0])
    return PrefixTrace([prompt for _, prompt in arrivals], block_tokens, len(block_ids))
