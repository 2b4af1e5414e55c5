"""Drives an executor with hand-made plans, where there is no scheduler."""

import numpy as np

from baton.engine.loading import load
from baton.engine.plan import Plan, Span
from baton_proto.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling

BACKENDS = ["reference", "cpu"]


def load_small(model, backend="reference", **settings):
    small = {"max_total_tokens": 2048, "max_running_requests": 8, "staging_size_mb": 1}
    return load(
        WorkerSettings(
            model_path=str(model),
            role="unified",
            device="cpu",
            kernel_backend=backend,
            **small | settings,
        )
    )


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 384, count).tolist()


class Request:
    """One request's tokens and answer. Its pages are the `slot`-th quarter of a shuffled pool."""

    def __init__(self, loaded, prompt, slot=0, **sampling):
        pages = np.random.default_rng(0).permutation(loaded.groups[0].pages_for(loaded.pool_tokens))
        self.pages = np.array_split(pages.astype(np.int32), 4)[slot]
        self.slot = slot
        self.prompt, self.output, self.logprobs = list(prompt), [], []
        self.computed = 0
        self.sampling = Sampling(
            **{"top_p": 1, "repetition_penalty": 1, "top_logprobs": 0} | sampling
        )

    def span(self, most=None, *, pending=False):
        """The next `most` tokens, by default all that are known."""
        known = self.prompt + self.output
        start, end = self.computed, min(len(known), self.computed + (most or len(known)))
        tokens = np.full(end + 4, -(2**30), np.int32)  # what is unset must not be read
        tokens[: end - pending] = known[: end - pending]
        self.computed = end
        sampling = self.sampling if end == len(known) else None
        return Span(
            self.slot, start, end, tokens, pending, len(self.prompt), [self.pages], sampling
        )

    def assert_matches(self, oracle, *, greedy=True):
        oracle.assert_matches(self.prompt, self.output, self.logprobs, greedy=greedy)


def step(loaded, spans, copies=()):
    """Runs `{request: span}`, and gives each request what was drawn for it."""
    result = loaded.executor.launch(Plan(copies, list(spans.values())))()
    drawing = [request for request, span in spans.items() if span.sampling is not None]
    for request, token, logprobs in zip(drawing, result.tokens, result.logprobs, strict=True):
        request.output.append(token)
        request.logprobs.append(logprobs.logprob)
    return result


def generate(loaded, request, count, *, chunk=64, pending=False):
    """Goes on until the request has `count` tokens of output."""
    while len(request.output) < count:
        step(loaded, {request: request.span(chunk, pending=pending and bool(request.output))})
    return request
