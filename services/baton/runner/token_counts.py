"""Counts each request's tokens on the device, for the repetition and other penalties."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.kernels.sampling import IN_PROMPT, PER_OUTPUT
from baton.kernels.streams import upload
from baton.runner.request_states import InputSpan


class TokenCounts:
    """Keeps `SamplingMetadata.token_counts` up to date, for the requests that have penalties.

    A token is counted once it is final: when a span that samples ends at it or after it, unless it
    is a draft. So a rejected draft needs no undoing. A request that is preempted, rewound, retried
    or moved reaches the runner as a new one, and is counted anew.
    """

    def __init__(self, max_num_requests: int, vocab_size: int, device: torch.device) -> None:
        # A row is cleared when a request first needs it, so on a CPU the others take no memory.
        self.table = torch.empty(max_num_requests, vocab_size, dtype=torch.int32, device=device)
        self._entries = self.table.view(-1)
        self._num_counted = [0] * max_num_requests  # how many of each request's first tokens

    def forget(self, req_index: int) -> None:
        self._num_counted[req_index] = 0

    def update(self, spans: Sequence[InputSpan], rows: Sequence[int], last_tokens: Tensor) -> None:
        """Queues the counting of all tokens up to the end of `spans[row]`, for each of `rows`.

        `last_tokens` has the last token of each span, which the host may not know yet. It is the
        only new one in a plain decode step, which therefore uploads no tokens.
        """
        vocab_size, num_counted = self.table.shape[1], self._num_counted
        # Each span adds its increment to the entry at its offset plus its last token.
        offsets, increments = [0] * len(spans), [0] * len(spans)
        earlier = []  # the entries of the new output tokens before those
        for row in rows:
            span = spans[row]
            start, offset = num_counted[span.req_index], span.req_index * vocab_size
            if not span.output_start <= start <= span.end or not start:
                start = self._restart(span)
            if start < span.end - 1:
                earlier.append(span.tokens[start : span.end - 1] + np.int64(offset))
            if start < span.end:
                offsets[row], increments[row] = offset, PER_OUTPUT
            num_counted[span.req_index] = span.end
        if any(increments):
            all_offsets = np.concatenate([offsets, *earlier], dtype=np.int64)
            all_increments = np.full(len(all_offsets), PER_OUTPUT, np.int32)
            all_increments[: len(spans)] = increments
            indices, values = upload([all_offsets, all_increments], self.table.device)
            indices[: len(spans)].add_(last_tokens)
            self._entries.index_add_(0, indices, values)

    def _restart(self, span: InputSpan) -> int:
        """Makes the request's row hold only its prompt, and returns the position after that."""
        end = min(span.output_start, span.end)
        (prompt,) = upload([span.tokens[:end].astype(np.int64)], self.table.device)
        self.table[span.req_index].zero_().index_fill_(0, prompt, IN_PROMPT)
        return end


def stack_drafts(
    spans: Sequence[InputSpan], num_drafts: Sequence[int], last_tokens: Tensor
) -> Tensor:
    """Returns `SamplingMetadata.drafts`, given how many of each span's last tokens are drafts."""
    known = np.full((len(spans), max(num_drafts)), -1, np.int32)
    for row, (span, count) in enumerate(zip(spans, num_drafts, strict=True)):
        if count:  # column 0 is for the last draft, which the host may not know yet
            known[row, 1:count] = span.tokens[span.end - count : span.end - 1]
    drafts, has_drafts = upload([known.ravel(), np.array(num_drafts, bool)], last_tokens.device)
    drafts = drafts.view(known.shape)
    drafts[:, 0] = last_tokens.where(has_drafts, -1)
    return drafts
