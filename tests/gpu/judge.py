"""Checks a cluster's outputs against transformers, and checks which kernels it selected."""

import torch

from baton.kernels.cuda.attention.fallback import is_fallback
from tests.support.oracle import TOLERANCE, Oracle


class Judge:
    """Allows an error of 1e-3 in float32, and twice transformers' own error in other dtypes."""

    def __init__(self, model, dtype, device="cpu"):
        self._exact = Oracle(model, device=device)
        self._rounded = None if dtype == "float32" else Oracle(model, getattr(torch, dtype), device)

    def fault(self, exchanges):
        """Describes the first mismatch in (prompt, greedy response) pairs, or returns None."""
        errors, theirs, shortfalls = [], [], []
        for prompt, response in exchanges:
            output, meta = response["output_ids"], response["meta_info"]
            rows = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
            entries = [[chosen, *top] for chosen, top in rows]
            found = torch.tensor([[entry[0] for entry in row] for row in entries])
            tokens = torch.tensor([[entry[1] for entry in row] for row in entries])
            exact = self._exact.logprobs(prompt, output)
            errors.append(found - exact.gather(1, tokens))
            shortfalls.append(exact.amax(1) - exact[range(len(output)), output])
            if self._rounded:
                theirs.append((self._rounded.logprobs(prompt, output) - exact).gather(1, tokens))
        error, shortfall = torch.cat(errors).abs().max(), torch.cat(shortfalls).max()
        allowed = 2 * torch.cat(theirs).abs().max() if theirs else TOLERANCE
        if not error <= allowed:
            return f"a logprob is off by {error:.5f}, and {allowed:.5f} is allowed"
        # With rounding, the token that was chosen and the best one may each be off by that much.
        if not shortfall <= (2 * allowed if theirs else allowed):
            return f"a token is {shortfall:.5f} below the best"
        return None


def assert_backend(description, attention, *, on_gpu):
    """Checks the backend's description, since a fallback would give correct outputs too."""
    wanted = ["cuda (", *(["decode graphs"] if on_gpu else [])]
    # Where FlashInfer is expected, Triton may still win a trial by its speed.
    is_right = ", Triton " in description if attention == "Triton" else not is_fallback(description)
    is_right &= all(each in description for each in wanted)
    assert is_right, f"{attention} fell back: {description}"
