"""Checks that the Triton sampler gives exactly the tokens that the torch sampler gives."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.kernels import sampling as torch_sampling
from baton.kernels.cuda import sampling, sampling_trial
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.sampling import sample
from baton.kernels.cuda.sampling_trial import TOLERANCE, token_errors, try_sampler
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.runner.request_states import InputSpan
from baton_common.errors import StartupError
from baton_proto.v1.worker_pb2 import Sampling
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.masks import sample_with_masks
from tests.support.plans import sampling_metadata

pytestmark = pytest.mark.gpu
PARAMS = [
    {},
    {"temperature": 1},
    {"temperature": 3, "min_p": 0.3},
    {"temperature": 3, "min_p": 1},
    {"temperature": 2, "top_k": 1},
    {"temperature": 5, "top_k": 3},
    {"temperature": 2, "top_p": 0.5},
    {"temperature": 9, "top_p": 1e-9},
    {"temperature": 2, "top_k": 20, "top_p": 0.6, "min_p": 0.01},
    {"temperature": 1e-38},
    {"temperature": 1e38, "top_k": 6},
]
PENALTIES = [
    {"logit_bias": {1: 100}, "top_logprobs": 0},
    {"logit_bias": {2: 9}, "min_tokens": 9, "stop_tokens": [2]},
    {"temperature": 1, "repetition_penalty": 0.2, "top_logprobs": 3},
    {"frequency_penalty": -2, "presence_penalty": -2},
]


def metadata_for(logits, params):
    tokens = np.array([3, 5, 5, 4], np.int32)
    spans = [
        InputSpan(index, 3, 4, tokens, False, 1, (), Sampling(seed=index, **options))
        for index, options in enumerate(params)
    ]
    last_tokens = torch.full([len(params)], 4, dtype=torch.int32, device=logits.device)
    return sampling_metadata(spans, logits.shape[1], last_tokens)


def run_sampler(sampler, logits, params, allowed):
    return sample_with_masks(sampler, logits, metadata_for(logits, params), allowed)


def both(logits, params, allowed=None):
    found = run_sampler(sample, logits.to(DEVICE), params, allowed)
    return found, run_sampler(torch_sampling.sample, logits, params, allowed)


@pytest.mark.parametrize("vocab", [7, 4101])
@pytest.mark.parametrize("ties", [False, True])
def test_all_parameters_sample_the_same_token(vocab, ties):
    torch.manual_seed(vocab)
    logits = torch.randn(len(PARAMS), vocab) * 2
    found, expected = both(logits.round() if ties else logits, PARAMS)
    assert found == expected


def test_a_step_in_flight_does_not_keep_the_samplers_scratch_memory():
    logits = torch.randn(1, 100, device=DEVICE)
    output = sample(logits, metadata_for(logits, [{}]))
    for tensor in output.tokens, output.logprobs, output.top_tokens, output.top_logprobs:
        assert tensor.untyped_storage().nbytes() <= 4


def test_bias_penalties_and_logprobs_match():
    torch.manual_seed(0)
    found, expected = both(torch.randn(len(PENALTIES), 50), PENALTIES)
    assert found.tokens == expected.tokens
    assert found.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-5)
    assert found.logprobs[2].top_tokens == expected.logprobs[2].top_tokens


@pytest.mark.parametrize("rest", [math.nan, -math.inf, math.inf, 0])
def test_logits_that_are_not_numbers_still_give_the_same_token(rest):
    logits = torch.tensor([rest, math.nan, rest, -math.inf, rest, rest, rest])
    found, expected = both(logits.repeat(len(PARAMS), 1), PARAMS)
    assert found == expected


def test_all_parameters_keep_within_a_mask():
    torch.manual_seed(0)
    allowed = {row: (row, 31, 69) for row in range(1, len(PARAMS))}
    found, expected = both(torch.randn(len(PARAMS), 70), PARAMS, allowed)
    assert found == expected
    assert all(found.tokens[row] in tokens for row, tokens in allowed.items())


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes a small vocabulary have many tiles, and its groups fill several."""
    monkeypatch.setattr(sampling, "TILE_SIZE", 64)
    monkeypatch.setattr(sampling, "_layout", sampling._layout.__wrapped__)


@pytest.mark.full
@pytest.mark.parametrize("ties", [False, True])
def test_many_tiles_sample_the_same_token(small_tiles, ties):
    torch.manual_seed(0)
    params = [*PARAMS[:1], *PARAMS[2:9], {"temperature": 4, "top_k": 100, "top_p": 0.3}]
    logits = torch.randn(len(params), 2100) * 2
    found, expected = both(logits.round() if ties else logits, params)
    assert found == expected


def test_biases_reach_their_tiles_and_greedy_ties_go_to_the_first_token(small_tiles):
    others = dict.fromkeys(range(300), -1)
    params = [{"logit_bias": others | {token: 1, 299: 1}} for token in (63, 64)]
    assert run_sampler(sample, torch.zeros(2, 300, device=DEVICE), params, None).tokens == [63, 64]


@pytest.fixture
def selector(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return KernelSelector(DEVICE, repeats=None if ON_GPU else 1)


@pytest.mark.parametrize(
    "vocab",
    [
        100,
        pytest.param(4101, marks=pytest.mark.full),
        *([32_000, 50_257, 151_936, 262_144] if ON_GPU else []),
    ],
)
def test_the_sampler_passes_its_trial(selector, vocab):
    try_sampler(selector, vocab)
    (record,) = selector.records
    assert (record.operation, record.winner) == ("sampling", "triton")


def test_a_worker_tries_its_sampler_before_it_loads_weights(monkeypatch, selector, tmp_path):
    def wrong(logits, metadata):
        return torch_sampling.sample(-logits, metadata)

    monkeypatch.setattr(sampling_trial, "sample", wrong)
    backend = CudaBackend(DEVICE, torch.bfloat16, selector=selector)
    monkeypatch.setattr("baton.startup.load.select_backend", lambda *_: backend)
    monkeypatch.delattr("baton.startup.load.load_weights")
    with pytest.raises(StartupError, match=r"sampling \(384 tokens\)"):
        load_cuda(tiny_checkpoint(tmp_path / "model"))


def with_param(name, value):
    def change(metadata):
        params = metadata.params.copy()
        params[name] = value
        return replace(metadata, params=params)

    return change


FAULTS = {
    "top-k": with_param("top_k", 1000),
    "top-p": with_param("top_p", 1),
    "min-p": with_param("min_p", 0),
    "repetition": with_param("repetition_penalty", 1),
    "frequency": with_param("frequency_penalty", 0),
    "presence": with_param("presence_penalty", 0),
    "logprobs": with_param("top_logprobs", -1),
    "noise": lambda metadata: replace(metadata, positions=metadata.positions + 1),
    "slots": lambda metadata: replace(metadata, req_indices=np.sort(metadata.req_indices)),
    "biases": lambda metadata: replace(metadata, bias_values=0 * metadata.bias_values),
    "drafts": lambda metadata: replace(metadata, drafts=None),
    "masks": lambda metadata: replace(metadata, masked_rows=()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_refuses_a_sampler_that_gets_one_thing_wrong(monkeypatch, selector, fault):
    def faulty(logits, metadata):
        return torch_sampling.sample(logits, FAULTS[fault](metadata))

    monkeypatch.setattr(sampling_trial, "sample", faulty)
    with pytest.raises(StartupError, match=r"No kernel is correct for sampling .* the tolerance"):
        try_sampler(selector, 1000)


@pytest.mark.parametrize(("gap", "num_right"), [(TOLERANCE / 4, 2), (4 * TOLERANCE, 1)])
@pytest.mark.parametrize("edge", ["race", "top_p", "min_p"])
def test_the_trial_lets_rounding_decide_only_a_near_tie(edge, gap, num_right):
    logits = torch.tensor([[0.6, 0.4]]).log().repeat(64, 1)
    options = {"race": {}, "top_p": {"top_p": 0.6 * (1 + gap)}, "min_p": {"min_p": (1 - gap) / 1.5}}
    metadata = metadata_for(logits, [{"temperature": 1} | options[edge]] * len(logits))
    noisy = torch_sampling.noisy_scores(logits, metadata.params, metadata.positions)
    if edge == "race":
        logits[:, 1] += noisy[:, 0] - noisy[:, 1] + gap
    rows = noisy.argmax(1) == 1
    is_right = [token_errors(logits, metadata, torch.full([64], each)) <= 1 for each in (0, 1, 2)]
    assert set(sum(is_right)[rows].tolist()) == {num_right}
