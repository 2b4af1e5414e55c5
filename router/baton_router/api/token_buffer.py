"""Buffers the tokens and logprobs of a response that is not streamed, until it is written.

They are kept as arrays and serialized protobuf, which take at most a tenth of the memory of their
JSON. The samples of a prompt share one copy of its logprobs.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton_proto.v1.worker_pb2 import Logprobs, RequestOutput
from baton_router.api.json_chunks import LazyArray
from baton_router.output.choice_stream import ChoiceDelta, ChoiceStream

_BLOCK_TOKENS = 32  # A block is turned into JSON at once. A new one starts beyond this size.
_BLOCK_OVERHEAD_BYTES = 256

# Builds the items of a JSON array from tokens and their logprobs.
ItemBuilder = Callable[[Sequence[int], Sequence[Logprobs | None]], list[Any]]


@dataclass(slots=True)
class _Block:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    # Serialized `RequestOutput`s. When protobuf parses concatenated messages, it joins their lists.
    packed_logprobs: bytes = b""

    def add(self, delta: ChoiceDelta) -> int:
        """Appends the delta's tokens and logprobs, and returns the number of bytes added."""
        packed = RequestOutput(logprobs=filter(None, delta.logprobs)).SerializeToString()
        overhead = 0 if self.tokens else _BLOCK_OVERHEAD_BYTES
        self.tokens.extend(delta.tokens)
        self.packed_logprobs += packed
        return overhead + len(packed) + self.tokens.itemsize * len(delta.tokens)

    def logprobs(self) -> list[Logprobs | None]:
        """Returns one entry for each token, with None for the first listed token of a prompt."""
        entries = RequestOutput.FromString(self.packed_logprobs).logprobs[:]
        return [*[None] * (len(self.tokens) - len(entries)), *entries]


class TokenBuffer:
    """The prompt and output tokens of all choices of one response, with their logprobs."""

    def __init__(self) -> None:
        self._prompts = defaultdict[int, list[_Block]](list)  # by `first_choice_index`
        self._num_prompt_blocks = defaultdict[ChoiceStream, int](int)  # that each choice has seen
        self._outputs = defaultdict[ChoiceStream, list[_Block]](list)

    def add(self, delta: ChoiceDelta) -> int:
        """Stores the delta's tokens and logprobs, and returns the number of bytes added."""
        choice = delta.choice
        if not delta.tokens:
            return 0
        if delta.is_prompt:
            blocks = self._prompts[choice.first_choice_index]
            self._num_prompt_blocks[choice] += 1
            if self._num_prompt_blocks[choice] <= len(blocks):  # Another sample has stored it.
                return 0
        else:
            blocks = self._outputs[choice]
        if delta.is_prompt or not blocks or len(blocks[-1].tokens) >= _BLOCK_TOKENS:
            blocks.append(_Block())
        return blocks[-1].add(delta)

    def array(
        self, choice: ChoiceStream, build: ItemBuilder, *, prompt: bool = True, output: bool = True
    ) -> LazyArray:
        """Returns the items that `build` makes of the prompt's tokens and then the output's."""

        def batches() -> Iterator[list[Any]]:
            num_blocks = self._num_prompt_blocks[choice] if prompt else 0
            blocks = self._prompts[choice.first_choice_index][:num_blocks]
            for block in blocks + (self._outputs[choice] if output else []):
                yield build(block.tokens, block.logprobs())

        return LazyArray(batches())

    def output_ids(self, choice: ChoiceStream) -> LazyArray:
        return LazyArray(block.tokens.tolist() for block in self._outputs[choice])
