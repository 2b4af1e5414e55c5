import numpy as np
import pytest
import torch

from benchmarks.llama_cpp import divergences, read_saved_logits


def test_saved_logits_are_read_with_their_tokens_and_without_their_padding(tmp_path):
    header = b"_logits_" + np.array([2, 3, 1, 7, 9], np.int32).tobytes()
    row = np.array([0.5, -4], np.float32).tobytes() + np.array([0, 2, 6, 99], np.uint16).tobytes()
    (tmp_path / "logits").write_bytes(header + 2 * row)
    tokens, logprobs = read_saved_logits(tmp_path / "logits")
    assert (tokens.tolist(), logprobs.tolist()) == ([[7, 9]], [[-4, -3, -1]] * 2)


def test_the_divergence_ignores_a_shift_and_what_lies_below_the_floor():
    reference = torch.tensor([[0.0, 0.0, -50.0]] * 2)
    logits = torch.tensor([[5.0, 5.0, -11.0], [float(np.log(3)), 0.0, -50.0]])
    expected = [0, np.log(4 / 3) / 2]
    assert divergences(reference, logits).tolist() == pytest.approx(expected, abs=1e-6)
