"""The decoder that families share: attention and a gated MLP, each after an RMS norm."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.cache.groups import Full, StateGroup
from baton.kernels.interface import Attention, KvPool, Norm, Packed, Step
from baton.models.config import ModelConfig
from baton.models.shard import Cut, Shard
from baton.models.weights import Weights


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Packed
    attention: Attention
    out: Packed
    shard: Shard

    def __call__(self, step: Step, x: Tensor, pools: Sequence[KvPool], *, last: bool) -> Tensor:
        qkv = step.linear(x, self.qkv, norm=self.norm)
        attended = step.attention(qkv, self.attention, pools[self.attention.group])
        if last:  # all KV is written, so only the rows whose logits are wanted need go on
            attended, x = step.output_rows(attended), step.output_rows(x)
        return self.shard.add_product(step, attended, self.out, x)


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate_up: Packed
    down: Packed
    shard: Shard

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        inner = step.swiglu(x, self.gate_up, norm=self.norm)
        return self.shard.add_product(step, inner, self.down, x)


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embedding: Packed
    layers: Sequence[tuple[SelfAttention, GatedMlp]]
    norm: Norm
    head: Packed
    tied: bool
    shard: Shard
    vocabulary: Cut

    def forward(self, step: Step, pools: Sequence[KvPool]) -> Tensor:
        x = self.shard.embed(step, self.embedding, self.vocabulary)
        for index, (attention, mlp) in enumerate(self.layers, start=1):
            x = mlp(step, attention(step, x, pools, last=index == len(self.layers)))
        return self.shard.logits(step, x, self.head, self.norm, self.vocabulary)

    def state_groups(self, dtype: str, page_size: int) -> tuple[StateGroup, ...]:
        heads, width = self.config.num_key_value_heads, self.config.head_dim
        return (StateGroup("full", Full(), len(self.layers), heads, width, dtype, page_size),)

    @property
    def lookup_parameters(self) -> int:
        return 0 if self.tied else len(self.vocabulary.part) * self.config.hidden_size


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
    width, shard = config.head_dim, weights.shard
    q = shard.heads(config.num_attention_heads, width)
    kv = shard.heads(config.num_key_value_heads, width)
    projections = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
    return SelfAttention(
        norm=weights.norm(f"model.layers.{layer}.input_layernorm", config.hidden_size),
        qkv=weights.linear(projections, config.hidden_size, bias=qkv_bias),
        attention=Attention(
            group=0,
            layer=layer,
            heads=len(q.part) // width,
            kv_heads=len(kv.part) // width,
            head_dim=width,
            scale=width**-0.5,
            rope=weights.rope(),
            q_norm=weights.norm(f"{name}.q_norm", width) if qk_norm else None,
            k_norm=weights.norm(f"{name}.k_norm", width) if qk_norm else None,
        ),
        out=weights.linear({f"{name}.o_proj": config.hidden_size}, q, bias=out_bias),
        shard=shard,
    )


def gated_mlp(config: ModelConfig, weights: Weights, layer: int, *, bias: bool = False) -> GatedMlp:
    name = f"model.layers.{layer}.mlp"
    hidden, inner = config.hidden_size, weights.shard.split(config.intermediate_size)
    return GatedMlp(
        norm=weights.norm(f"model.layers.{layer}.post_attention_layernorm", hidden),
        gate_up=weights.gated(f"{name}.gate_proj", f"{name}.up_proj", inner, hidden, bias=bias),
        down=weights.linear({f"{name}.down_proj": hidden}, inner, bias=bias),
        shard=weights.shard,
    )


def decoder(
    config: ModelConfig, weights: Weights, layers: Sequence[tuple[SelfAttention, GatedMlp]]
) -> Decoder:
    vocab, hidden = weights.shard.split(config.vocab_size), config.hidden_size
    embedding = weights.linear({"model.embed_tokens": vocab}, hidden)
    # A fine-tune may have trained its head apart and left the config alone. The head then counts.
    tied = config.tie_word_embeddings and not weights.differs("lm_head", "model.embed_tokens")
    head = embedding if tied else weights.linear({"lm_head": vocab}, hidden)
    norm = weights.norm("model.norm", hidden)
    return Decoder(config, embedding, layers, norm, head, tied, weights.shard, vocab)
