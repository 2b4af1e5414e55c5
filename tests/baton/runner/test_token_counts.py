"""The token counts for penalties follow each request from step to step, on the device."""

import numpy as np
import psutil
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from baton.kernels import sampling, streams
from baton.kernels.cpu.sampling import CpuSampler
from baton.kernels.reference import ReferenceBackend
from baton.runner.request_states import InputSpan
from baton.scheduler.plan import NewRequest, Plan, Span
from baton_proto.v1.worker_pb2 import Sampling
from tests.support.cuda import Traffic, pretend_to_pin, random_executor
from tests.support.plans import sampling_state

VOCAB = 150
PENALTIES = Sampling(repetition_penalty=1.5, frequency_penalty=0.25, presence_penalty=0.5)


def penalized(logits, tokens, output_start):
    """Applies `PENALTIES` to one row, given all of its tokens."""
    logits = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([tokens]), logits[None])[0]
    counts = torch.tensor(tokens[output_start:], dtype=torch.int64).bincount(minlength=VOCAB)
    return logits - (0.25 * counts + 0.5 * (counts > 0))


class Request:
    """A request that grows in every way that one can, and hides its last token from the host."""

    def __init__(self, state, req_index, random):
        self.req_index, self.random = req_index, random
        self.sampling = PENALTIES if random.random() < 0.8 else Sampling()
        self.output_start = random.integers(1, 9)
        # After a preemption, a failover or a handoff, a request comes with some output.
        self.tokens = self.draw(self.output_start + random.choice([0, 0, 1, 7]))
        state.add_request(req_index, self.sampling)

    def draw(self, count):
        return self.random.choice([0, 1, 2, 127, 128, VOCAB - 1], count).tolist()

    def rows(self):
        """Returns the tokens and the number of drafts of each row, and accepts some drafts."""
        drafts = self.draw(self.random.choice([0, 0, 1, 4]))
        rows = [(self.tokens + drafts[:depth], depth) for depth in range(len(drafts) + 1)]
        if self.random.random() < 0.9:  # otherwise the position is sampled again
            sampled_and_forced = self.draw(self.random.choice([1, 1, 1, 3]))
            self.tokens += drafts[: self.random.integers(len(drafts) + 1)] + sampled_and_forced
        return rows

    def span(self, tokens):
        end, known = len(tokens), np.array(tokens, np.int32)
        if in_flight := end > self.output_start:
            known[-1] = -(2**30)
        shared = in_flight, self.output_start, (), self.sampling
        return InputSpan(self.req_index, end - 1, end, known, *shared)


@pytest.mark.parametrize("by_depth", [False, True], ids=["verification", "draft model"])
def test_penalties_are_those_of_the_whole_history_in_every_step(by_depth):
    random, state, cpu_sampler = np.random.default_rng(0), sampling_state(4, VOCAB), CpuSampler()
    state._counts.table.fill_(12345)  # the table starts uninitialized
    requests = [Request(state, index, random) for index in range(4)]
    for _ in range(40):
        if random.random() < 0.3:
            index = int(random.integers(4))
            requests[index] = Request(state, index, random)
        batch = [requests[index] for index in random.permutation(4)[:3]]
        rows = [(request, *row) for request in batch for row in request.rows()]
        calls = [[row for row in rows if row[2] == n] for n in range(5)] if by_depth else [rows]
        for call in filter(None, calls):
            spans = [request.span(tokens) for request, tokens, _ in call]
            last = torch.tensor([tokens[-1] for _, tokens, _ in call], dtype=torch.int32)
            metadata = state.build_metadata(spans, last.clone, [depth for *_, depth in call])
            logits = torch.from_numpy(random.normal(size=(len(call), VOCAB))).float()
            logits[:, call[0][0].draw(6)] += 6
            expected = torch.stack([
                penalized(row, tokens, each.output_start) if each.sampling is PENALTIES else row
                for row, (each, tokens, _) in zip(logits, call, strict=True)
            ])  # fmt: skip
            assert cpu_sampler(logits, metadata).tokens.tolist() == expected.argmax(1).tolist()
            assert torch.equal(sampling.process_logits(logits, metadata), expected)


def test_a_decode_step_uploads_the_same_bytes_at_any_context_length(monkeypatch):
    pinned = pretend_to_pin(monkeypatch)
    backend = ReferenceBackend(torch.device("meta"), torch.bfloat16)
    runner = random_executor(backend, sampling.sample, context_length=2**16)
    monkeypatch.setattr(runner, "_forward", lambda batch: torch.empty(2, 384, device="meta"))
    sizes, allocate = [], streams.pinned_buffer
    monkeypatch.setattr(
        streams, "pinned_buffer", lambda size, device: sizes.append(size) or allocate(size, device)
    )

    def uploaded_bytes(length):
        """Returns those of a first step, and of three overlapped steps after it."""
        tokens, pages, totals = np.zeros(length, np.int32), [np.zeros(2**12, np.int32)], []
        new = [NewRequest(index, tokens, length + 4, length // 2, PENALTIES) for index in (0, 1)]
        for step, end in enumerate(range(length, length + 4)):
            spans = [Span(i, end - 1, end, step > 0, True, [0] * (step > 1), pages) for i in (0, 1)]
            sizes.clear()
            with Traffic(pinned):
                runner.launch(Plan(new_requests=() if step else new, spans=spans))
            totals.append(sum(sizes))
        return totals

    short, long = uploaded_bytes(100), uploaded_bytes(50_000)
    assert long[0] > 2 * 4 * 50_000
    assert long[1:] == short[1:]
    assert max(long[1:]) < 1000


def test_on_a_cpu_only_requests_with_penalties_take_memory_for_counts():
    vocab, tokens, process = 2**18, np.zeros(1, np.int32), psutil.Process()

    def growth(options):
        before = process.memory_info().rss
        state = sampling_state(64, vocab)
        for index in range(64):
            state.add_request(index, options)
        spans = [InputSpan(index, 0, 1, tokens, False, 1, (), options) for index in range(64)]
        metadata = state.build_metadata(spans, lambda: torch.zeros(64, dtype=torch.int32))
        return (process.memory_info().rss - before) / metadata.token_counts.nbytes

    assert growth(Sampling(temperature=1, logit_bias={1: 1})) < 0.1
    assert growth(PENALTIES) > 0.5
