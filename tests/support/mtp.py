"""Tiny checkpoints with an MTP layer in its published layout, and a plain torch version of it."""

import json
import re
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.speculative.draft_runner import DraftRunner
from tests.support.checkpoints import edit_config
from tests.support.families import FULL, SLIDING, family_checkpoint
from tests.support.fp8 import rewrite
from tests.support.oracle import TOLERANCE, Oracle

_FILE = "model.safetensors"
_BLOCK = re.compile(r"^(model\.(?:language_model\.)?|backbone\.)?layers\.(\d+)\.")
_SPARSE = {"first_k_dense_replace": 0}
# For each family, the config of a model whose layers are those of its MTP layer.
MTP_FAMILIES = {
    "deepseek_v3": _SPARSE,
    "deepseek_v32": _SPARSE,
    "deepseek_v4": {"layer_types": [SLIDING], "mlp_layer_types": ["moe"]},
    "glm4_moe": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"indexer_types": ["full"]},
    "qwen3_5_text": {"layer_types": [FULL]},
    "qwen3_5_moe_text": {"layer_types": [FULL]},
    "qwen3_next": {"layer_types": [FULL], "mlp_only_layers": []},
    "nemotron_h": {"num_hidden_layers": 2, "layers_block_type": [FULL, "moe"]},
}


def _layout(family, num_layers):
    """Returns the prefix of the blocks, which ends in their index, and the other modules' names."""
    if family.startswith("qwen"):
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        return r"mtp.layers.\2.", [f"mtp.{name}" for name in names]
    if family == "nemotron_h":
        names = "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"
        return r"mtp.layers.\2.", [f"mtp.layers.{name}" for name in names]
    if family == "deepseek_v4":
        return "mtp.0.", [f"mtp.0.{n}" for n in ("enorm", "hnorm", "e_proj", "h_proj", "norm")]
    prefix = f"model.layers.{num_layers}."
    return prefix, [prefix + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]


def mtp_checkpoint(folder, family, **overrides):
    """Writes the family's tiny checkpoint with an MTP layer into `folder`.

    The layer's blocks come from a second model, which is written to the subfolder `blocks`.
    """
    family_checkpoint(folder, family, **overrides)
    shape = overrides | {"num_hidden_layers": 1} | MTP_FAMILIES[family]
    blocks = load_file(family_checkpoint(folder / "blocks", family, 1, **shape) / _FILE)
    prefix, (enorm, hnorm, *projections, norm) = _layout(family, _num_layers(folder))
    tensors, generator = load_file(folder / _FILE), torch.Generator().manual_seed(2)
    for name, tensor in blocks.items():
        if _BLOCK.match(name):
            tensors[_BLOCK.sub(prefix, name)] = tensor
        elif found := re.search(r"hc_head\W*_?(hc_)?(fn|base|scale)", name):
            tensors[f"{prefix}hc_head_{found[2]}"] = tensor
        elif re.search(r"norm(_f)?\.weight", name):
            tensors[f"{norm}.weight"], hidden = tensor, len(tensor)
    for name in (enorm, hnorm):
        noise = 0.2 * torch.randn(hidden, generator=generator)
        tensors[f"{name}.weight"] = noise if family.startswith("qwen") else noise + 1
    for name in projections:
        noise = torch.randn(hidden, 2 * hidden // len(projections), generator=generator)
        tensors[f"{name}.weight"] = noise / (2 * hidden) ** 0.5
    save_file(tensors, folder / _FILE, {"format": "pt"})
    if family != "qwen3_next":  # whose published config declares nothing
        key = "mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers"
        edit_config(folder, **{key: 1})
    return folder


def copy_to_blocks(folder, family):
    """Brings the subfolder `blocks` up to date, after the layer's values have been changed."""
    tensors, (prefix, _) = load_file(folder / _FILE), _layout(family, _num_layers(folder))

    def update(blocks):
        for name in filter(_BLOCK.match, blocks):
            blocks[name] = tensors[_BLOCK.sub(prefix, name)].clone()

    rewrite(folder / "blocks", update)


def _num_layers(folder):
    return json.loads((folder / "config.json").read_text()).get("num_hidden_layers")


class MtpOracle:
    """Computes an `mtp_checkpoint`'s drafts, with transformers' blocks and without a cache."""

    def __init__(self, folder, family):
        self.target, self._blocks = Oracle(folder).model, Oracle(folder / "blocks").model
        tensors, (_, names) = load_file(folder / _FILE), _layout(family, _num_layers(folder))
        self._enorm, self._hnorm, *self._projections, _ = (tensors[f"{n}.weight"] for n in names)
        self._has_streams, self._norm_offset = family == "deepseek_v4", family.startswith("qwen")
        config = self.target.config
        self._eps = getattr(config, "layer_norm_epsilon", None) or config.rms_norm_eps

    @torch.no_grad()
    def logits(self, tokens, start):
        """Returns the logits of the draft after `tokens`, which from `start` on are drafts too."""
        tokens = torch.tensor([tokens])
        states, _ = self._run(self.target, tokens[:, : start - 1])
        for end in range(start, tokens.shape[1] + 1):
            embeddings = self.target.get_input_embeddings()(tokens[:, 1:end])
            own, output = self._run(self._blocks, tokens[:, 1:end], self._merge(embeddings, states))
            states = torch.cat([states, own[:, -1:]], 1)
        return self.target.lm_head(output[0, -1])

    def _merge(self, embeddings, states):
        embeddings, states = self._norm(embeddings, self._enorm), self._norm(states, self._hnorm)
        if self._has_streams:
            e_proj, h_proj = self._projections
            return (embeddings @ e_proj.T)[:, :, None] + states @ h_proj.T
        return torch.cat([embeddings, states], -1) @ self._projections[0].T

    def _norm(self, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + self._eps).rsqrt()
        return x * scale * (weight + self._norm_offset)

    def _run(self, model, tokens, inputs=None):
        """Returns the model's states and final output. `inputs` replaces its first layer's."""
        stack, outputs = model.base_model, []
        hooks = [stack.layers[-1].register_forward_hook(lambda *call: outputs.append(call[2]))]
        if inputs is not None:
            replace_inputs = stack.layers[0].register_forward_pre_hook
            hooks.append(replace_inputs(lambda _, args: (inputs, *args[1:])))
        final = stack(tokens, use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return outputs[0] if self._has_streams else final, final

    def assert_matches(self, passes):
        """Checks the result of `recorded_passes`, which must have first passes and later ones."""
        assert {len(tokens) - start for tokens, start, _ in passes} >= {0, 1, 2}
        for tokens, start, logits in passes:
            expected = self.logits(tokens, start).log_softmax(-1)
            torch.testing.assert_close(logits.log_softmax(-1), expected, atol=TOLERANCE, rtol=0)


@contextmanager
def recorded_passes():
    """Yields a list of each draft of this process: the tokens, where drafts start, the logits."""
    passes, sample_chains = [], DraftRunner.sample_chains

    def recording(runner, spans, extend):
        def record(chains):
            logits = extend(chains)
            if chains[0].span.sampling.logit_bias == {0: 1}:  # the warm-up's KV is meaningless
                return logits
            for chain, row in zip(chains, logits, strict=True):
                passes.append((chain.span.tokens[: chain.end].tolist(), chain.start, row.clone()))
            return logits

        return sample_chains(runner, spans, record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftRunner, "sample_chains", recording)
        yield passes
