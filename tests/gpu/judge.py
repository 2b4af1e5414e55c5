"""Says what is wrong with a cluster's answers, or with the kernels that it chose."""

import torch

from tests.support.oracle import TOLERANCE, Oracle


class Judge:
    """float32 must be within 1e-3. Another type may err twice as much as transformers in it."""

    def __init__(self, model, dtype):
        self._exact = Oracle(model)
        self._rounded = None if dtype == "float32" else Oracle(model, getattr(torch, dtype))

    def fault(self, answers):
        """Of (prompt, greedy reply with top logprobs) pairs. None if they match."""
        errors, theirs, shortfalls = [], [], []
        for prompt, reply in answers:
            output, meta = reply["output_ids"], reply["meta_info"]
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
    """A fallback gives right answers too, so only the description shows it."""
    wanted = ["cuda (", f", {attention} ", *(["decode graphs"] if on_gpu else [])]
    assert all(each in description for each in wanted), f"{attention} fell back: {description}"
