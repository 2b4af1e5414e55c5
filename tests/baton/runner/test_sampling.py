"""Both samplers, against the distribution that was asked for and against each other."""

import math
from functools import cache

import numpy as np
import pytest
import torch

from baton.kernels import sampling as torch_sampling
from baton.kernels.cpu import sampling as cpu_sampling
from baton.runner.request_states import InputSpan
from baton_proto.v1.worker_pb2 import Sampling
from tests.support.masks import sample_with_masks
from tests.support.plans import sampling_metadata, sampling_state

SAMPLERS = {"torch": lambda: torch_sampling.sample, "cpu": cache(cpu_sampling.CpuSampler)}
PROBABILITIES = torch.tensor([0.05, 0.3, 0.02, 0.2, 0.08, 0.25, 0.1])


@pytest.fixture(params=SAMPLERS)
def sampler(request):
    return SAMPLERS[request.param]()


def row(prompt=(0,), output=(), **sampling):
    tokens = np.array([*prompt, *output], np.int32)
    message = Sampling(**{"top_p": 1, "repetition_penalty": 1} | sampling)
    return InputSpan(0, len(tokens) - 1, len(tokens), tokens, False, len(prompt), (), message)


def sample(sampler, logits, rows, allowed=None):
    logits = torch.as_tensor(logits, dtype=torch.float32)
    logits = logits.expand(len(rows), -1).contiguous()
    for req_index, span in enumerate(rows):
        span.req_index = req_index
    last_tokens = torch.tensor([span.tokens[-1] for span in rows], dtype=torch.int32)
    metadata = sampling_metadata(rows, logits.shape[1], last_tokens)
    return sample_with_masks(sampler, logits, metadata, allowed)


def assert_distributed(tokens, weights):
    expected = (len(tokens) * weights / weights.sum()).numpy()
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all(), (counts, expected)


def varied_rows(count, vocab):
    rng = np.random.default_rng(0)

    def either(*values):
        return values[rng.integers(len(values))]

    def tokens(most):
        return rng.integers(0, min(vocab, 30), rng.integers(1, most)).tolist()

    return [
        row(
            tokens(20),
            either([], tokens(20)),
            temperature=either(0, 0.3, 1, 2),
            top_k=either(0, 0, 1, 7, 500, 10**6),
            top_p=either(1, 1, 0.95, 0.5, 1e-9),
            min_p=either(0, 0, 0.05, 1),
            repetition_penalty=either(1, 1, 0.5, 2),
            frequency_penalty=either(0, 0, -1, 1),
            presence_penalty=either(0, 0, -2, 2),
            logit_bias=either({}, dict.fromkeys(tokens(5), 6)),
            stop_tokens=tokens(4),
            min_tokens=either(0, 10),
            top_logprobs=either(None, 0, 3, 20),
            seed=int(rng.integers(2**63)),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        ({"temperature": 1}, range(7)),
        ({"temperature": 0.5}, range(7)),
        ({"temperature": 2}, range(7)),
        ({"temperature": 1, "top_k": 3}, [1, 5, 3]),
        ({"temperature": 1, "top_p": 0.8}, [1, 5, 3, 6]),
        ({"temperature": 0.5, "top_p": 0.8}, [1, 5, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [1, 5]),  # 0.55 of 0.75 reaches 0.7
        ({"temperature": 1, "min_p": 0.25}, [1, 5, 3, 6, 4]),
        ({"temperature": 1, "top_p": 0.6, "min_p": 0.5}, [1, 5, 3]),
        ({"temperature": 1e300, "top_k": 2}, [1, 5]),
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_asked_for(sampler, sampling, kept):
    weights = torch.zeros(7)
    weights[list(kept)] = PROBABILITIES[list(kept)] ** (1 / sampling["temperature"])
    rows = [row(seed=seed, **sampling) for seed in range(6000)]
    assert_distributed(sample(sampler, PROBABILITIES.log(), rows).tokens, weights)


@pytest.mark.parametrize("varying", ["seed", "sample_index", "position"])
def test_neighboring_samples_are_independent(sampler, varying):
    rows = [
        row([0] * (n + 1), temperature=1)
        if varying == "position"
        else row(temperature=1, **{varying: n})
        for n in range(3000)
    ]
    tokens = np.array(sample(sampler, [0, 0, 0], rows).tokens)
    assert_distributed(3 * tokens[:-1] + tokens[1:], torch.ones(9))


def test_a_long_tail_of_unlikely_tokens_gets_its_share(sampler):
    logits = torch.zeros(4001)
    logits[1234] = math.log(4000)
    tokens = sample(sampler, logits, [row(temperature=1, seed=n) for n in range(1500)]).tokens
    assert_distributed([int(token == 1234) for token in tokens], torch.ones(2))


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.6}])
def test_tokens_that_tie_at_the_edge_are_all_kept(sampler, cut):
    rows = [row(temperature=1, seed=seed, **cut) for seed in range(200)]
    assert set(sample(sampler, [0, 1, -5, 0], rows).tokens) == {0, 1, 3}


@pytest.mark.parametrize(("vocab", "count"), [(5, 300), (1003, 600), (49_152, 40)])
def test_the_samplers_agree(vocab, count):
    logits = 3 * torch.randn(count, vocab, generator=torch.Generator().manual_seed(0))
    rows = varied_rows(count, vocab)
    plain, fast = (sample(make(), logits, rows) for make in SAMPLERS.values())
    assert fast.tokens == plain.tokens
    for ours, theirs in zip(fast.logprobs, plain.logprobs, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.top_tokens == theirs.top_tokens
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_a_row_samples_the_same_alone_and_in_a_batch(sampler):
    logits = torch.randn(60, 200, generator=torch.Generator().manual_seed(0))
    rows = varied_rows(60, 200)
    alone = [sample(sampler, logits[i], [rows[i]]).tokens[0] for i in range(60)]
    assert sample(sampler, logits, rows).tokens == alone


@pytest.mark.parametrize(
    ("logits", "span", "expected"),
    [
        ([1, 3, 3], row(), 1),
        ([1, 1.0001, 0], row(temperature=1e-30), 1),
        ([1, 1.0001, 0], row(temperature=5e-324, top_p=0.5), 1),
        ([1, 3, 2], row(logit_bias={0: 2.1}), 0),
        ([1, 3, 2], row(logit_bias={1: -math.inf, 2: math.inf}, temperature=1), 2),
        ([1, 3, 2], row(logit_bias={-1: 9, 3: 9}, stop_tokens=[10**9], min_tokens=1), 1),
        ([1, 3, 2], row([1], repetition_penalty=1.6), 2),
        ([1, 3, 2], row([1, 1, 0], [1], repetition_penalty=1.4), 1),  # once, however often seen
        ([-3, -1, -2], row([1, 0], repetition_penalty=2.1), 2),
        ([1, 3, 2], row([1], logit_bias={1: 1.5}, repetition_penalty=2.4), 2),  # bias first
        ([1, 3, 2], row([1, 1], frequency_penalty=2, presence_penalty=2), 1),  # not the prompt
        ([1, 3, 2], row([1], [1], frequency_penalty=0.6), 1),
        ([1, 3, 2], row([0], [1, 1], frequency_penalty=0.6), 2),
        ([1, 3, 2], row([0], [1, 1], presence_penalty=0.6), 1),
        ([1, 3, 2], row([0], [1, 0], presence_penalty=1.1), 2),
        ([1, 3, 2], row([0], [0], stop_tokens=[1], min_tokens=2, logit_bias={1: math.inf}), 2),
        ([1, 3, 2], row([0], [0, 0], stop_tokens=[1], min_tokens=2), 1),
        ([1, 3, 2], row(stop_tokens=[1, 2], min_tokens=1, temperature=1e300), 0),
    ],
)
def test_options_choose_the_expected_token(sampler, logits, span, expected):
    assert sample(sampler, logits, [span]).tokens == [expected]


def test_logprobs_are_of_the_raw_distribution(sampler):
    edited = {"temperature": 0.5, "top_k": 1, "logit_bias": {2: 100}, "repetition_penalty": 3}
    rows = [row([1], top_logprobs=count, **edited) for count in (None, 0, 2, 20)]
    unwanted, *wanted = sample(sampler, PROBABILITIES.log() + 7, rows).logprobs
    assert unwanted is None
    ranked = PROBABILITIES.log().sort(descending=True)
    for count, logprobs in zip((0, 2, 7), wanted, strict=True):
        assert logprobs.logprob == pytest.approx(math.log(0.02), abs=1e-5)
        assert logprobs.top_tokens == ranked.indices[:count].tolist()
        assert logprobs.top_logprobs == pytest.approx(ranked.values[:count].tolist(), abs=1e-5)


@pytest.mark.parametrize("damage", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("columns", [slice(None), slice(0, None, 7)], ids=["all", "some"])
def test_broken_logits_yield_a_valid_token_and_harm_no_other_row(sampler, damage, columns):
    logits = torch.randn(100, 300, generator=torch.Generator().manual_seed(0))
    rows = varied_rows(100, 300)
    healthy = sample(sampler, logits, rows)
    logits[::2, columns] = damage
    result = sample(sampler, logits, rows)
    assert result.tokens[1::2] == healthy.tokens[1::2]
    assert result.logprobs[1::2] == healthy.logprobs[1::2]
    assert all(0 <= token < 300 for token in result.tokens)
    for logprobs in filter(None, result.logprobs):
        assert all(map(math.isfinite, [logprobs.logprob, *logprobs.top_logprobs]))


def test_a_reused_req_index_forgets_the_parameters_of_its_previous_request(sampler):
    state, logits = sampling_state(1, 3), torch.tensor([[1.0, 3, 2]])
    for span, expected in [(row(logit_bias={0: 9}), 0), (row(), 1)]:
        state.add_request(span.req_index, span.sampling)
        metadata = state.build_metadata([span], lambda: torch.zeros(1, dtype=torch.int32))
        assert sampler(logits, metadata).tokens.tolist() == [expected]


@pytest.mark.parametrize(("rule", "kept"), [({}, [0, 2, 4, 6]), ({"top_k": 2}, [4, 6])])
def test_a_mask_comes_before_the_filters_and_leaves_the_odds_alone(sampler, rule, kept):
    rows = [row(temperature=1, seed=seed, **rule) for seed in range(2000)]
    allowed = dict.fromkeys(range(len(rows)), (0, 2, 4, 6))
    weights = torch.zeros(7).index_copy(0, torch.tensor(kept), PROBABILITIES[kept])
    assert_distributed(sample(sampler, PROBABILITIES.log(), rows, allowed).tokens, weights)


@pytest.mark.parametrize("vocab", [33, 1000])
def test_no_option_gets_past_a_mask_and_other_rows_are_untouched(sampler, vocab):
    rng, rows = np.random.default_rng(1), varied_rows(200, vocab)
    logits = torch.randn(len(rows), vocab, generator=torch.Generator().manual_seed(0)) * 3
    allowed = {i: rng.choice(vocab, rng.choice([1, 2, 20])) for i in range(0, len(rows), 2)}
    masked, unmasked = (
        sample(sampler, logits, rows, allowed).tokens,
        sample(sampler, logits, rows).tokens,
    )
    assert all(masked[index] in tokens for index, tokens in allowed.items())
    assert masked[1::2] == unmasked[1::2]
    assert masked == sample(torch_sampling.sample, logits, rows, allowed).tokens
