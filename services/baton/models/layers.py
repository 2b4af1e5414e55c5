"""The decoder that families share: attention and a gated MLP, each after an RMS norm."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.cache.groups import Full, StateGroup
from baton.kernels.interface import Attention, KvPool, Norm, Packed, Step
from baton.models.config import ModelConfig
from baton.models.weights import Weights


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Packed
    attention: Attention
    out: Packed

    def __call__(self, step: Step, x: Tensor, pools: Sequence[KvPool], *, last: bool) -> Tensor:
        qkv = step.linear(x, self.qkv, norm=self.norm)
        attended = step.attention(qkv, self.attention, pools[self.attention.group])
        if last:  # all KV is written, so only the rows whose logits are wanted need go on
            attended, x = step.output_rows(attended), step.output_rows(x)
        return step.linear(attended, self.out, residual=x)


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate_up: Packed
    down: Packed

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        return step.linear(step.swiglu(x, self.gate_up, norm=self.norm), self.down, residual=x)


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embedding: Packed
    layers: Sequence[tuple[SelfAttention, GatedMlp]]
    norm: Norm
    head: Packed
    tied: bool

    def forward(self, step: Step, pools: Sequence[KvPool]) -> Tensor:
        x = step.embed(self.embedding)
        for index, (attention, mlp) in enumerate(self.layers, start=1):
            x = mlp(step, attention(step, x, pools, last=index == len(self.layers)))
        return step.logits(x, self.head, norm=self.norm)

    def state_groups(self, dtype: str, page_size: int) -> tuple[StateGroup, ...]:
        heads, width = self.config.num_key_value_heads, self.config.head_dim
        return (StateGroup("full", Full(), len(self.layers), heads, width, dtype, page_size),)

    @property
    def lookup_parameters(self) -> int:
        return 0 if self.tied else self.config.vocab_size * self.config.hidden_size


def self_attention(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    *,
    qkv_bias: bool,
    out_bias: bool,
    qk_norm: bool = False,
) -> SelfAttention:
    name = f"model.layers.{layer}.self_attn"
    heads, kv_heads, width = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    projections = {
        f"{name}.q_proj": heads * width,
        f"{name}.k_proj": kv_heads * width,
        f"{name}.v_proj": kv_heads * width,
    }
    return SelfAttention(
        norm=weights.norm(f"model.layers.{layer}.input_layernorm", config.hidden_size),
        qkv=weights.linear(projections, config.hidden_size, bias=qkv_bias),
        attention=Attention(
            group=0,
            layer=layer,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=width,
            scale=width**-0.5,
            rope=weights.rope(),
            q_norm=weights.norm(f"{name}.q_norm", width) if qk_norm else None,
            k_norm=weights.norm(f"{name}.k_norm", width) if qk_norm else None,
        ),
        out=weights.linear({f"{name}.o_proj": config.hidden_size}, heads * width, bias=out_bias),
    )


def gated_mlp(config: ModelConfig, weights: Weights, layer: int, *, bias: bool = False) -> GatedMlp:
    name = f"model.layers.{layer}.mlp"
    hidden, inner = config.hidden_size, config.intermediate_size
    return GatedMlp(
        norm=weights.norm(f"model.layers.{layer}.post_attention_layernorm", hidden),
        gate_up=weights.gated(f"{name}.gate_proj", f"{name}.up_proj", inner, hidden, bias=bias),
        down=weights.linear({f"{name}.down_proj": hidden}, inner, bias=bias),
    )


def decoder(
    config: ModelConfig, weights: Weights, layers: Sequence[tuple[SelfAttention, GatedMlp]]
) -> Decoder:
    vocab, hidden = config.vocab_size, config.hidden_size
    embedding = weights.linear({"model.embed_tokens": vocab}, hidden)
    # A fine-tune may have trained its head apart and left the config alone. The head then counts.
    tied = config.tie_word_embeddings and not weights.differs("lm_head", "model.embed_tokens")
    head = embedding if tied else weights.linear({"lm_head": vocab}, hidden)
    return Decoder(config, embedding, layers, weights.norm("model.norm", hidden), head, tied)
