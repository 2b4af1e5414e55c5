"""The oracle: transformers, as the reference for Baton's outputs."""

import math

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from baton_common.checkpoint import locate_checkpoint, read_json_object
from tests.support.checkpoints import ALIASES, auto_class

TOLERANCE = 1e-3
# A fraction of a row's largest score: about the float32 rounding error after a few layers.
NEAR_TIE = 4e-6


class _Margins(TorchFunctionMode):
    """Records the smallest gap, in any top-k, between the last score kept and the first dropped."""

    smallest = math.inf

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            scores, k = args[0], result.indices.shape[-1]
            if 0 < k < scores.shape[-1]:
                taken, left = scores.topk(k + 1).values[..., -2:].unbind(-1)
                gaps = (taken - left) / scores.nan_to_num(neginf=0).abs().amax(-1).clamp(min=1e-30)
                self.smallest = min(
                    self.smallest, gaps.where(left > -math.inf, math.inf).min().item()
                )
        return result


class Oracle:
    """Scores token sequences with transformers. `model` is a folder or a Hugging Face name."""

    def __init__(self, model, dtype=torch.float32, device="cpu"):
        disable_progress_bar()
        folder = locate_checkpoint(str(model), weights=True)
        raw = read_json_object(folder / "config.json")
        if alias := ALIASES.get(raw["model_type"]):
            config = AutoConfig.for_model(**raw | {"model_type": alias})
        else:
            config = AutoConfig.from_pretrained(folder)
        # The default, a grouped matmul, needs sizes that are multiples of 16 bytes.
        options = {"config": config, "dtype": dtype, "experts_implementation": "eager"}
        self.model = auto_class(config).from_pretrained(folder, **options).eval().to(device)
        # Baton follows vLLM and SGLang for MLA's two norms, whose epsilon transformers fixes.
        for name, module in self.model.named_modules():
            if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
                module.variance_epsilon = config.get_text_config().rms_norm_eps

    @torch.no_grad()
    def logprobs(self, prompt_ids, output_ids):
        """Returns `[len(output_ids), vocab]`: teacher-forced logprobs before each output token."""
        assert len(output_ids) > 0, "there is no output to judge"
        tokens = torch.tensor([[*map(int, prompt_ids), *map(int, output_ids[:-1])]])
        tokens = tokens.to(self.model.device)
        logits = self.model(tokens, logits_to_keep=len(output_ids), use_cache=False).logits
        return logits[0].float().log_softmax(-1).cpu()

    def top_k_margin(self, prompt_ids, output_ids):
        """Returns the smallest relative margin by which a router or an indexer chose its top-k."""
        with _Margins() as margins:
            self.logprobs(prompt_ids, output_ids)
        return margins.smallest

    def has_near_tie(self, prompt_ids, output_ids):
        """Whether rounding could change a top-k. Only then may a failing case be reseeded."""
        return self.top_k_margin(prompt_ids, output_ids) < NEAR_TIE

    def assert_matches(self, prompt_ids, output_ids, logprobs, *, greedy=True):
        """Asserts that each logprob is within 1e-3, and if `greedy`, also within 1e-3 of the best.

        The logprobs are the stronger check, since damaged KV often leaves the top token unchanged.
        """
        assert len(logprobs) == len(output_ids), (
            f"{len(logprobs)} logprobs for {len(output_ids)} tokens"
        )
        rows = self.logprobs(prompt_ids, output_ids)
        for index, (token, logprob, row) in enumerate(zip(output_ids, logprobs, rows, strict=True)):
            expected, best = row[token].item(), row.max().item()
            assert abs(logprob - expected) <= TOLERANCE, (
                f"output {index}, token {token}: logprob {logprob:.5f}, expected {expected:.5f}"
            )
            assert not greedy or best - expected <= TOLERANCE, (
                f"output {index}: token {token} is {best - expected:.5f} below {row.argmax()}"
            )
