"""A rank's copy of the running requests, which each plan updates. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from baton.cache.host.copies import HostCopyPlan
from baton.cache.pool import Ints
from baton.scheduler.plan import Drafts, NewRequest, PageCopy, Plan, Span
from baton_proto.v1.worker_pb2 import Sampling


class InputSpan(Struct, gc=False):
    """A plan's `Span` together with its request's state. `Span` describes the shared fields."""

    req_index: int
    start: int
    end: int
    tokens: Ints  # from position 0; valid up to `end`, or `end - 1` if `input_in_flight`
    input_in_flight: bool
    output_start: int
    pages: Sequence[Ints]
    sampling: Sampling | None  # None if the span does not sample
    num_skipped_pages: Sequence[int] = ()  # empty if no KV cache group skips any
    prompt_logprob_positions: range = range(0)
    num_top_logprobs: int = 0  # the alternatives to report with each prompt logprob
    is_first: bool = False
    missing_draft_kv: Sequence[range] = ()  # from its `NewRequest`; of use only if `is_first`
    drafts: Drafts | None = None
    num_drafts: int = 0  # how many of its last tokens are drafts, each of which samples too


@dataclass(slots=True)
class _RequestState:
    """What a rank remembers of one request between steps."""

    tokens: Ints
    num_tokens: int
    output_start: int
    sampling: Sampling
    missing_draft_kv: Sequence[range]
    pages: Sequence[Ints] = ()
    num_skipped_pages: Sequence[int] = ()
    # The request's length after its latest step if that step had drafts, and otherwise 0.
    verified_length: int = 0


class RequestStates:
    """The state of each running request, by `req_index`."""

    def __init__(self) -> None:
        self._requests: dict[int, _RequestState] = {}

    def update(self, plan: Plan) -> list[InputSpan]:
        """Applies the plan's changes, and returns its spans. Later plans leave those valid."""
        for new in plan.new_requests:
            tokens = np.zeros(new.max_num_tokens + 1, np.int32)  # every position has a next token
            tokens[: len(new.tokens)] = new.tokens
            self._requests[new.req_index] = _RequestState(
                tokens, len(new.tokens), new.output_start, new.sampling, new.missing_draft_kv
            )
        spans = []
        for span in plan.spans:
            request = self._requests[span.req_index]
            for token in span.new_tokens:
                request.tokens[request.num_tokens] = token
                request.num_tokens += 1
            if span.pages is not None:
                request.pages, request.num_skipped_pages = span.pages, span.num_skipped_pages
            start, end, input_in_flight = span.start, span.end, span.input_in_flight
            if length := request.verified_length:
                request.verified_length = 0
                if input_in_flight:
                    start, end, input_in_flight = length - 1, length, False
            positions = span.prompt_logprob_positions
            input_span = InputSpan(
                req_index=span.req_index,
                start=start,
                end=end,
                tokens=request.tokens,
                input_in_flight=input_in_flight,
                output_start=request.output_start,
                pages=request.pages,
                sampling=request.sampling if span.samples_token else None,
                num_skipped_pages=request.num_skipped_pages,
                prompt_logprob_positions=positions,
                num_top_logprobs=request.sampling.top_logprobs if positions else 0,
                is_first=span.is_first,
                missing_draft_kv=request.missing_draft_kv,
                drafts=span.drafts,
            )
            spans.append(input_span)
        return spans

    def on_verified(self, spans: Sequence[InputSpan]) -> None:
        """Takes a step's spans after `Verification.accept`, so that the next can follow them."""
        for span in spans:
            if span.sampling is not None:
                self._requests[span.req_index].verified_length = span.end + 1


def plan_from_spans(
    spans: Sequence[InputSpan],
    *,
    page_copies: Sequence[PageCopy] = (),
    host_copies: HostCopyPlan | None = None,
) -> Plan:
    """Returns a plan that depends on no earlier one, for running a step without a scheduler."""
    last_spans = {span.req_index: span for span in spans}
    return Plan(
        new_requests=[
            NewRequest(
                req_index=span.req_index,
                tokens=span.tokens,
                max_num_tokens=len(span.tokens),
                output_start=span.output_start,
                sampling=span.sampling or Sampling(top_logprobs=span.num_top_logprobs),
                missing_draft_kv=span.missing_draft_kv,
            )
            for span in last_spans.values()
        ],
        spans=[
            Span(
                req_index=span.req_index,
                start=span.start,
                end=span.end,
                input_in_flight=span.input_in_flight,
                samples_token=span.sampling is not None,
                new_tokens=(),
                pages=span.pages,
                num_skipped_pages=span.num_skipped_pages,
                prompt_logprob_positions=span.prompt_logprob_positions,
                is_first=span.is_first,
                drafts=span.drafts,
            )
            for span in spans
        ],
        page_copies=page_copies,
        host_copies=host_copies,
        has_drafts=any(span.drafts for span in spans),
    )
