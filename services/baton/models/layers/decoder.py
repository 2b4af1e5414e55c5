"""`DecoderModel`, the skeleton of every family: an embedding, decoder layers and an LM head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.interface import IndexerSelection, KVPool, Ops, PackedWeight
from baton.kernels.params import NormParams
from baton.models.config import ModelConfig
from baton.models.layers.norms import load_residual_norm, scale_norm
from baton.models.layers.per_layer_embeddings import PerLayerEmbeddings
from baton.models.loading.weights import Weights
from baton.models.shard import Shard, ShardRange
from baton_common.errors import StartupError

RowwiseBlock = Callable[[Ops, Tensor], Tensor]  # a block that treats each token alone, like an MLP

_EMBEDDING, _LM_HEAD = "model.embed_tokens", "lm_head"


class ForwardState(list[KVPool]):
    """The KV pools, one per KV cache group, and what else a forward pass hands to later layers."""

    # The positions that the latest sparse-attention indexer chose. Layers without one reuse them.
    selection: IndexerSelection | None = None
    per_layer_inputs: Sequence[Tensor] = ()  # from `PerLayerEmbeddings`


class TokenMixer(Protocol):
    """The block of a layer that looks at earlier tokens: attention or a recurrence."""

    def __call__(self, ops: Ops, x: Tensor, pools: ForwardState, *, is_last: bool) -> Tensor:
        """Writes the batch's KV or state to `pools`, and returns `x` plus the block's output.

        The last layer returns only the rows whose logits are wanted; see `keep_logits_rows`.
        """


@dataclass(frozen=True)
class HiddenStateTap:
    """Hands some of a model's hidden states to a draft head, with a row for every token."""

    # The layers whose inputs are wanted, ascending. The number of layers means the last's output.
    layers: Sequence[int]
    receive: Callable[[Ops, Sequence[Tensor]], None]


@dataclass(frozen=True)
class DecoderModel:
    """One rank's part of a loaded model: a stack of layers, each a token mixer and an MLP."""

    config: ModelConfig
    embedding: PackedWeight
    layers: Sequence[tuple[TokenMixer, RowwiseBlock]]
    norm: NormParams
    lm_head: PackedWeight
    shard: Shard
    vocab_range: ShardRange
    is_tied: bool  # `lm_head` is `embedding`
    after_embedding: RowwiseBlock | None = None
    before_final_norm: RowwiseBlock | None = None
    soft_cap: float | None = None  # applied to the logits
    per_layer_embeddings: PerLayerEmbeddings | None = None
    logit_scale: float = 1  # the weight of `norm` includes it
    can_drop_rows: bool = True  # False if the last layer's MLP needs every row of the batch

    def forward(
        self, ops: Ops, pools: Sequence[KVPool], tap: HiddenStateTap | None = None
    ) -> Tensor:
        """Runs a batch, and returns the logits of the requested rows.

        `pools` has one pool for each of `kv_groups`.
        """
        pools = ForwardState(pools)
        x = self.shard.embed(ops, self.embedding, self.vocab_range)
        x = self.after_embedding(ops, x) if self.after_embedding else x
        if self.per_layer_embeddings:
            pools.per_layer_inputs = self.per_layer_embeddings(ops, x)
        tapped_layers, states = tap.layers if tap else (), []
        taps_output = len(self.layers) in tapped_layers
        keeps_all_rows = taps_output or not self.can_drop_rows
        for index, (mixer, mlp) in enumerate(self.layers):
            if index in tapped_layers:
                states.append(ops.scale(x, 1))  # a copy, because the layer overwrites `x`
            is_last = index == len(self.layers) - 1 and not keeps_all_rows
            x = mlp(ops, mixer(ops, x, pools, is_last=is_last))
        if tap:
            tap.receive(ops, [*states, x] if taps_output else states)
        return self.logits(ops, ops.keep_logits_rows(x) if keeps_all_rows else x)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        """Returns the logits for the output of the last layer."""
        x = self.before_final_norm(ops, x) if self.before_final_norm else x
        logits = self.shard.logits(ops, x, self.lm_head, self.norm, self.vocab_range)
        return ops.soft_cap(logits, self.soft_cap) if self.soft_cap else logits

    def kv_groups(self, dtype: str, page_size: int) -> tuple[KVCacheGroup, ...]:
        """Returns the model's KV cache groups, with head counts over all ranks."""
        specs, kv_format = self.config.kv_group_specs(), self.config.kv_format
        if kv_format and not any(spec.is_kv for spec in specs):
            raise StartupError(f"--kv-cache-dtype {kv_format} needs a model with attention layers")
        formats = kv_format, self.config.indexer_format
        return tuple(spec.to_kv_group(dtype, page_size, *formats) for spec in specs)

    @property
    def num_lookup_parameters(self) -> int:
        """The number of parameters in embedding tables, of which a step reads only a few rows."""
        count = 0 if self.is_tied else len(self.vocab_range.local) * self.config.hidden_size
        per_layer = self.per_layer_embeddings
        return count + (per_layer.num_lookup_parameters if per_layer else 0)


def build_decoder(
    config: ModelConfig,
    weights: Weights,
    build_mixer: Callable[[int], TokenMixer],
    build_mlp: Callable[[int], RowwiseBlock],
    *,
    embedding_scale: float = 1,
    logit_scale: float = 1,
    soft_cap: float | None = None,
) -> DecoderModel:
    """Loads a whole model. `build_mixer` and `build_mlp` load the blocks of the given layer."""
    layers = [(build_mixer(layer), build_mlp(layer)) for layer in range(config.num_hidden_layers)]
    shard, hidden = weights.shard, config.hidden_size
    vocab, tied_name = shard.split(config.vocab_size), _tied_module(config, weights)
    embedding, tied = weights.linear({tied_name or _EMBEDDING: vocab}, hidden), bool(tied_name)
    lm_head = embedding if tied else weights.linear({_LM_HEAD: vocab}, hidden)
    norm = scale_norm(load_residual_norm(config, weights, "model.norm"), logit_scale)
    parts = config, embedding, layers, norm, lm_head, shard, vocab
    model = DecoderModel(*parts, is_tied=tied, soft_cap=soft_cap, logit_scale=logit_scale)
    if (factor := embedding_scale / config.residual_scale) != 1:
        model = replace(model, after_embedding=lambda ops, x: ops.scale(x, factor))
    return model


def _tied_module(config: ModelConfig, weights: Weights) -> str | None:
    """Returns the module that is both the embedding and the LM head, or None if they differ."""
    if not config.tie_word_embeddings:
        return None
    if not weights.has_distinct_weight(_LM_HEAD, _EMBEDDING):
        return _EMBEDDING
    # A fine-tune may have trained a separate LM head without changing the config. That head wins.
    # Some tools, such as AutoAWQ 0.2.7, save a tied matrix only under the LM head's name.
    return None if weights.has_distinct_weight(_EMBEDDING, _LM_HEAD) else _LM_HEAD


def no_mixer(ops: Ops, x: Tensor, pools: ForwardState, *, is_last: bool) -> Tensor:
    """The `TokenMixer` of a layer that has only an MLP."""
    return keep_logits_rows(ops, is_last, x)[0]


def no_mlp(ops: Ops, x: Tensor) -> Tensor:
    """The MLP of a layer whose token mixer is the whole layer."""
    return x


def keep_logits_rows(ops: Ops, is_last: bool, *tensors: Tensor) -> Sequence[Tensor]:
    """In the last layer, keeps only the rows of `tensors` whose logits are wanted.

    A token mixer calls this once it has written its KV or state, since nothing after that point
    needs the other rows.
    """
    return [ops.keep_logits_rows(x) for x in tensors] if is_last else tensors
