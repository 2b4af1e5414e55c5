"""Drives a model runner with hand-made plans, in place of a scheduler."""

import numpy as np

from baton.runner.request_states import InputSpan, plan_from_spans
from baton.runner.sampling import SamplingState
from baton.runner.token_counts import TokenCounts
from baton.startup.load import load_model
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling

BACKENDS = ["reference", "cpu"]


def load_small(model, backend="reference", **settings):
    small = {"max_total_tokens": 2048, "max_running_requests": 8, "staging_size_mb": 1}
    return load_model(
        WorkerSettings(
            model_path=str(model),
            role="unified",
            device="cpu",
            kernel_backend=backend,
            **small | settings,
        )
    )


def sampling_state(num_requests, vocab_size, device="cpu"):
    return SamplingState(num_requests, vocab_size, TokenCounts(num_requests, vocab_size, device))


def sampling_metadata(spans, vocab_size, last_tokens):
    """Returns the sampler's input for spans that each belong to a new request."""
    state = sampling_state(len(spans), vocab_size, last_tokens.device)
    for span in spans:
        state.add_request(span.req_index, span.sampling)
    return state.build_metadata(spans, lambda: last_tokens)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 384, count).tolist()


class ManualRequest:
    """A request whose pages are the quarter of a shuffled pool that `req_index` selects."""

    def __init__(self, loaded, prompt, req_index=0, **sampling):
        self.groups = loaded.kv_groups
        shuffled = [np.random.default_rng(0).permutation(count) for count in loaded.pool_pages]
        self.tables = [np.array_split(pages.astype(np.int32), 4)[req_index] for pages in shuffled]
        self.pages = self.tables[0]
        self.req_index = req_index
        self.prompt, self.output, self.logprobs = list(prompt), [], []
        self.computed = 0
        self.sampling = Sampling(
            **{"top_p": 1, "repetition_penalty": 1, "top_logprobs": 0} | sampling
        )

    def span(self, max_tokens=None, *, pending=False):
        """Returns a span of the next `max_tokens` tokens, or by default of all known tokens."""
        known = self.prompt + self.output
        start, end = self.computed, min(len(known), self.computed + (max_tokens or len(known)))
        tokens = np.full(end + 4, -(2**30), np.int32)  # what is unset must not be read
        tokens[: end - pending] = known[: end - pending]
        self.computed = end
        sampling = self.sampling if end == len(known) else None
        pages, skipped = zip(*self.tables_for(start, end), strict=True)
        return InputSpan(
            self.req_index, start, end, tokens, pending, len(self.prompt), pages, sampling, skipped
        )

    def tables_for(self, start, end):
        """Yields each KV cache group's table and skipped pages. A window reuses pages in a ring."""
        for group, own in zip(self.groups, [self.pages, *self.tables[1:]], strict=True):
            if group.is_full_attn:
                yield own, 0
            elif group.spec.is_recurrent:
                yield np.array([own[0] if start else -1, own[0]], np.int32), 0
            else:
                first = group.spec.needed(start).start // group.page_size
                assert group.pages_for(end) - first <= len(own)
                yield own[np.arange(first, group.pages_for(end)) % len(own)], first

    def assert_matches(self, oracle, *, greedy=True):
        oracle.assert_matches(self.prompt, self.output, self.logprobs, greedy=greedy)


def step(loaded, spans, copies=()):
    """Runs `{request: span}`, and appends each sampled token to its request."""
    result = loaded.runner.launch(plan_from_spans(list(spans.values()), page_copies=copies))()
    sampling_requests = [request for request, span in spans.items() if span.sampling is not None]
    for request, token, logprobs in zip(
        sampling_requests, result.tokens, result.logprobs, strict=True
    ):
        request.output.append(token)
        request.logprobs.append(logprobs.logprob)
    return result


def generate(loaded, request, count, *, chunk=64, pending=False):
    """Runs steps until the request has `count` tokens of output."""
    while len(request.output) < count:
        step(loaded, {request: request.span(chunk, pending=pending and bool(request.output))})
    return request
