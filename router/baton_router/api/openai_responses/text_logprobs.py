"""Finds the tokens that wrote a message's text, since only those have logprobs in a response."""

from collections import deque
from typing import Any

from baton_proto.v1.worker_pb2 import Logprobs
from baton_router.api.responses import clamp_logprobs
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.output.blocks import BlockDelta, BlockKind
from baton_router.output.choice_stream import ChoiceDelta

_MAX_WAITING_TOKENS = 1024  # Older tokens that have produced no text are forgotten.


class TextLogprobs:
    """Matches each piece of text with its tokens, by finding it in the bytes of the output.

    The text lags behind the tokens, and has none of the markers around reasoning and tool calls.
    """

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._waiting: deque[tuple[int, int, Logprobs]] = deque()  # each offset, token and entry
        self._unmatched = bytearray()  # the output's bytes from `_offset` on
        self._offset = 0

    def match(self, delta: ChoiceDelta) -> list[list[dict[str, Any]]]:
        """Returns the logprobs for each piece in the delta's `blocks`. Only text has any."""
        if delta.parts:  # In the bytes of several tokens, a short text could be found in a marker.
            return [logprobs for part in delta.parts for logprobs in self.match(part)]
        for token, entry in zip(delta.tokens, delta.logprobs, strict=True):
            assert entry is not None  # A chat has no prompt logprobs.
            self._waiting.append((self._offset + len(self._unmatched), token, entry))
            self._unmatched += self._tokenizer.token_bytes[token]
        last = next((piece for piece in reversed(delta.blocks) if piece.text), None)
        matched = [self._match_piece(piece, is_last=piece is last) for piece in delta.blocks]
        if len(self._waiting) > _MAX_WAITING_TOKENS:
            self._take(0, self._waiting[-_MAX_WAITING_TOKENS][0] - self._offset)
        return matched

    def _match_piece(self, piece: BlockDelta, *, is_last: bool) -> list[dict[str, Any]]:
        if not piece.text or piece.block.kind is BlockKind.TOOL_CALL:
            return []
        data, unmatched = piece.text.encode(), self._unmatched
        # A block's first characters may also occur in the marker before it.
        start = unmatched.rfind(data) if piece.is_start and is_last else unmatched.find(data)
        if piece.block.kind is BlockKind.REASONING:
            self._take(0, start + len(data) if start >= 0 else 0)
            return []
        # Text is not found if it has a replacement for bytes that are not UTF-8.
        span = (start, start + len(data)) if start >= 0 else (0, len(unmatched))
        return [self._describe(token, entry) for token, entry in self._take(*span)]

    def _take(self, start: int, end: int) -> list[tuple[int, Logprobs]]:
        """Drops the unmatched bytes up to `end`, and returns the tokens among them from `start`."""
        taken = []
        while self._waiting and self._waiting[0][0] < self._offset + end:
            offset, token, entry = self._waiting.popleft()
            if offset + len(self._tokenizer.token_bytes[token]) > self._offset + start:
                taken.append((token, entry))
        del self._unmatched[:end]
        self._offset += end
        return taken

    def _describe(self, token: int, entry: Logprobs) -> dict[str, Any]:
        logprob, *top_logprobs = clamp_logprobs([entry.logprob, *entry.top_logprobs])
        top = list(map(self._describe_token, entry.top_tokens, top_logprobs))
        return self._describe_token(token, logprob) | {"top_logprobs": top}

    def _describe_token(self, token: int, logprob: float) -> dict[str, Any]:
        label, data = self._tokenizer.logprob_label(token), self._tokenizer.token_bytes[token]
        return {"token": label, "logprob": logprob, "bytes": list(data)}
