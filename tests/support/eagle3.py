"""An EAGLE-3 head in plain torch, written from the paper, and its checkpoints in each layout."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

from tests.support.checkpoints import SHAPE

VOCAB, TARGET_HIDDEN = SHAPE["vocab_size"], SHAPE["hidden_size"]
_HEADS, _KV_HEADS, _HEAD_DIM, _INNER, _EPS, _THETA = 4, 2, 16, 96, 1e-5, 5000.0
_TRAINED_DEPTH = 3
_FLAGS = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"


@dataclass(frozen=True)
class Variant:
    """The architecture of a head."""

    layers: tuple = (0, 1, 2)  # of the target, whose inputs it takes; () for its final state
    hidden: int = TARGET_HIDDEN
    num_layers: int = 1
    draft_vocab: int = 300
    own_embedding: bool = False
    own_lm_head: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    qk_norm: bool = False
    attention_bias: bool = False
    window: int | None = None


class _Layer(nn.Module):
    def __init__(self, variant, is_first):
        super().__init__()
        self.variant, hidden, bias = variant, variant.hidden, variant.attention_bias
        inputs = hidden * (1 + is_first)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(inputs, _HEADS * _HEAD_DIM, bias),
                "k_proj": nn.Linear(inputs, _KV_HEADS * _HEAD_DIM, bias),
                "v_proj": nn.Linear(inputs, _KV_HEADS * _HEAD_DIM, bias),
                "o_proj": nn.Linear(_HEADS * _HEAD_DIM, hidden, bias),
            }
        )
        for name in ("q_norm", "k_norm") if variant.qk_norm else ():
            self.self_attn[name] = nn.RMSNorm(_HEAD_DIM, _EPS)
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": nn.Linear(hidden, _INNER, False),
                "up_proj": nn.Linear(hidden, _INNER, False),
                "down_proj": nn.Linear(_INNER, hidden, False),
            }
        )
        self.input_layernorm = nn.RMSNorm(hidden, _EPS)
        self.post_attention_layernorm = nn.RMSNorm(hidden, _EPS)
        self.hidden_norm = nn.RMSNorm(hidden, _EPS) if is_first else None

    def forward(self, x, embedded):
        if self.hidden_norm:
            inputs = torch.cat([self.input_layernorm(embedded), self.hidden_norm(x)], -1)
            x = self.hidden_norm(x) if self.variant.norm_before_residual else x
        else:
            inputs = self.input_layernorm(x)
        x = x + self._attend(inputs)
        y = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(silu(self.mlp.gate_proj(y)) * self.mlp.up_proj(y))

    def _attend(self, x):
        parts = self.self_attn
        q, k, v = (
            parts[f"{name}_proj"](x).unflatten(-1, (-1, _HEAD_DIM)).transpose(-2, -3)
            for name in "qkv"
        )
        if self.variant.qk_norm:
            q, k = parts.q_norm(q), parts.k_norm(k)
        positions = torch.arange(x.shape[-2])
        distance = positions[:, None] - positions
        mask = (distance >= 0) & (distance < (self.variant.window or len(positions)))
        y = scaled_dot_product_attention(_rotate(q), _rotate(k), v, mask, enable_gqa=True)
        return parts.o_proj(y.transpose(-2, -3).flatten(-2))


def _rotate(x):
    frequencies = _THETA ** -(torch.arange(0, _HEAD_DIM, 2) / _HEAD_DIM)
    angles = torch.arange(x.shape[-2])[:, None] * frequencies
    cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class TorchHead(nn.Module):
    """A head with random weights. It has no KV cache, so each draft recomputes all rows."""

    def __init__(self, variant, target_ids=None):
        super().__init__()
        self.variant, hidden, count = variant, variant.hidden, len(variant.layers)
        self.layers = nn.ModuleList(_Layer(variant, i == 0) for i in range(variant.num_layers))
        self.norm = nn.RMSNorm(hidden, _EPS)
        if count:
            self.fc = nn.Linear(count * TARGET_HIDDEN, hidden, False)
        if variant.norm_before_fc:
            self.input_norm = nn.RMSNorm(count * TARGET_HIDDEN, _EPS)
        if variant.fc_norm:
            self.fc_norm = nn.ModuleList(nn.RMSNorm(TARGET_HIDDEN, _EPS) for _ in range(count))
        if variant.own_embedding:
            self.embed_tokens = nn.Embedding(VOCAB, hidden)
        if variant.own_lm_head:
            self.lm_head = nn.Linear(hidden, variant.draft_vocab, False)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_matrix = noise.dim() > 1
            parameter.data = noise * 1.5 / noise.shape[-1] ** 0.5 if is_matrix else 1 + noise / 5
        if target_ids is None:
            target_ids = torch.randperm(VOCAB, generator=generator)[: variant.draft_vocab]
        self.target_ids = target_ids.sort().values

    def fuse(self, states):
        """Takes the result of `target_states`, and returns the head's input states."""
        if not self.variant.layers:
            return states[0]
        if self.variant.fc_norm:
            states = [norm(state) for norm, state in zip(self.fc_norm, states, strict=True)]
        x = torch.cat(states, -1)
        return self.fc(self.input_norm(x) if self.variant.norm_before_fc else x)

    def forward(self, target, x, next_tokens):
        """Returns each row's output state, and its logits over the reduced vocabulary."""
        variant = self.variant
        embedding = self.embed_tokens if variant.own_embedding else target.get_input_embeddings()
        embedded = embedding.weight[next_tokens]  # without a family's embedding scale
        for layer in self.layers:
            x = layer(x, embedded)
        lm_head = self.lm_head if variant.own_lm_head else target.get_output_embeddings()
        return self.norm(x) if variant.norm_output else x, lm_head(self.norm(x))

    @torch.no_grad()
    def chain(self, target, states, tokens, length, drafts=None):
        """Returns the logits of `length` drafts after `tokens`, over the whole vocabulary.

        `states` are from `fuse`. Each draft is the most likely token, unless `drafts` are given.
        """
        x, tokens, chain = states[: len(tokens) - 1], list(tokens), []
        for depth in range(length):
            outputs, logits = self(target, x, torch.tensor(tokens[1:]))
            chain.append(
                torch.full((VOCAB,), -torch.inf).index_copy(0, self.target_ids, logits[-1])
            )
            tokens.append(drafts[depth] if drafts else chain[-1].argmax().item())
            x = torch.cat([x, outputs[-1:]])
        return torch.stack(chain)

    def save(self, folder, layout="specforge", **changes) -> Path:
        """Writes the head as the tool `layout` does. `changes` override keys of config.json."""
        folder, tensors = Path(folder), dict(self.state_dict())
        if layout in ("original", "specforge"):
            tensors = {k.replace("layers.0.", "midlayer."): v for k, v in tensors.items()}
        if self.variant.draft_vocab < VOCAB:
            tensors["d2t"] = self.target_ids - torch.arange(len(self.target_ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.target_ids)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(_config(self.variant, layout) | changes))
        return folder


def random_head_checkpoint(folder):
    """Writes a head that fits every family's tiny model. It lacks only some of the last tokens."""
    target_ids = torch.tensor([i for i in range(VOCAB) if i < 300 or i % 2])
    return TorchHead(Variant(draft_vocab=len(target_ids)), target_ids).save(folder, "speculators")


def _config(variant, layout):
    layer = {
        "model_type": "qwen3" if variant.qk_norm else "llama",
        "vocab_size": VOCAB,
        "hidden_size": variant.hidden,
        "intermediate_size": _INNER,
        "num_hidden_layers": variant.num_layers,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_DIM,
        "attention_bias": variant.attention_bias,
        "rms_norm_eps": _EPS,
        "rope_theta": _THETA,
        "max_position_embeddings": 32,  # published heads, too, state less than their targets
        "sliding_window": variant.window or 8,  # it counts only together with `layer_types`
    }
    if variant.window:
        layer["layer_types"] = ["sliding_attention"] * variant.num_layers
    options = {"draft_vocab_size": variant.draft_vocab if variant.own_lm_head else None}
    options |= {flag: getattr(variant, flag) for flag in _FLAGS}
    if variant.hidden != TARGET_HIDDEN:
        options["target_hidden_size"] = TARGET_HIDDEN
    if layout == "original":  # it always takes the default layers
        return layer | options | {"architectures": ["LlamaForCausalLM"]}
    if layout == "speculators":
        return options | {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer,
            "eagle_aux_hidden_state_layer_ids": list(variant.layers),
        }
    eagle = {
        "use_aux_hidden_state": bool(variant.layers),
        "eagle_aux_hidden_state_layer_ids": [each - 1 for each in variant.layers],
    }
    if layout == "modelopt":
        eagle |= {"use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
        eagle |= {"use_mtp_layernorm": False, "norm_before_fc": options.pop("norm_before_fc")}
    return layer | options | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": eagle}


@torch.no_grad()
def target_states(target, tokens, layers):
    """Returns the inputs of transformers' `layers`, or its final state, for `[batch, tokens]`."""
    decoder, found = target.get_decoder(), []

    def keep(state):
        state = state[0] if isinstance(state, tuple) else state
        found.append(state.mean(2) if state.dim() == 4 else state.clone())  # hyper-connections

    hooks = [decoder.layers[0].register_forward_pre_hook(lambda _, args: keep(args))]
    hooks += [each.register_forward_hook(lambda *call: keep(call[2])) for each in decoder.layers]
    final = decoder(tokens, use_cache=False).last_hidden_state
    for hook in hooks:
        hook.remove()
    return [found[layer] for layer in layers] or [final]


def train_head(target, variant, sequences, num_prompt_tokens, steps):
    """Returns a head that has learned the outputs in `sequences`, and their commonest tokens."""
    counts = sequences[:, num_prompt_tokens:].flatten().bincount(minlength=VOCAB)
    head = TorchHead(variant, counts.argsort(descending=True, stable=True)[: variant.draft_vocab])
    columns = torch.full((VOCAB,), -100).index_copy(
        0, head.target_ids, torch.arange(variant.draft_vocab)
    )
    states = target_states(target.requires_grad_(False), sequences[:, :-2], variant.layers)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    labels = columns[sequences[:, 2:]]
    labels[:, : num_prompt_tokens - 2] = -100  # which the loss ignores
    for _ in range(steps):
        optimizer.zero_grad()
        x, losses = head.fuse(states), []
        for _ in range(_TRAINED_DEPTH):  # each pass takes the last one's outputs, as a chain does
            outputs, logits = head(target, x, sequences[:, 1:-1])
            losses.append(cross_entropy(logits.mT, labels))
            x = torch.cat([x[:, :1], outputs[:, :-1]], 1)
        sum(losses).backward()
        optimizer.step()
    return head
