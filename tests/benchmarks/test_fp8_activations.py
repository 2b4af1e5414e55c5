import torch

from baton.kernels.reference.activation_quantization import FP8_PER_TOKEN
from benchmarks.fp8_activations import logprobs
from tests.support.checkpoints import tiny_checkpoint


def test_only_the_activations_of_quantized_matrices_are_rounded(tmp_path):
    folder, contexts = tiny_checkpoint(tmp_path), torch.arange(20).view(2, 10)
    exact, weights_only = (logprobs(folder, contexts, each, None) for each in (None, "fp8"))
    assert len(exact) == 10
    assert torch.equal(logprobs(folder, contexts, None, FP8_PER_TOKEN), exact)
    assert 0 < (logprobs(folder, contexts, "fp8", FP8_PER_TOKEN) - weights_only).abs().mean() < 0.5
