"""Multi-token prediction (MTP): an extra layer of a checkpoint, which predicts one token further.

The layer merges the model's state at a position with the embedding of the next token. It is built
like a model of its own, from a config that has only this layer. It uses the model's embedding and
LM head, so the copies of them that some checkpoints store with it are never read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from baton.kernels.interface import KVPool, Ops
from baton.models.config import Json, ModelConfig
from baton.models.layers.decoder import DecoderModel, ForwardState, RowwiseBlock, TokenMixer
from baton.models.layers.norms import load_residual_norm
from baton.models.loading.weights import Weights

C = TypeVar("C", bound=ModelConfig)


@dataclass(frozen=True, kw_only=True)
class MtpModel:
    """One rank's part of a loaded MTP layer."""

    target: DecoderModel
    decoder: DecoderModel  # has the layer's own blocks and final norm
    merge: Callable[[Ops, Tensor, Tensor], Tensor]  # takes the embeddings and the states
    state_size: int
    # Whether a state is taken after the final norm. This holds both for the target model's states,
    # and for the layer's own, which are its input when it predicts further tokens.
    normalizes_states: bool

    def to_state(self, ops: Ops, x: Tensor, model: DecoderModel) -> Tensor:
        """Returns the state for the output of the last layer of `target` or of `decoder`."""
        return ops.rms_norm(x, model.norm) if self.normalizes_states else x

    def forward(self, ops: Ops, pools: Sequence[KVPool], states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs a batch of next tokens. Returns the states and the logits of its logits rows."""
        decoder, pools = self.decoder, ForwardState(pools)
        embeddings = decoder.shard.embed(ops, decoder.embedding, decoder.vocab_range)
        x = self.merge(ops, embeddings, states)
        for index, (mixer, mlp) in enumerate(decoder.layers):
            x = mlp(ops, mixer(ops, x, pools, is_last=index == len(decoder.layers) - 1))
        return self.to_state(ops, x, decoder), decoder.logits(ops, x)


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """A family's description of the MTP layer that a config declares."""

    config: ModelConfig  # from `mtp_config`. Only its last layer may have experts.
    marker: str  # a tensor that is in the checkpoint unless the layer has been stripped
    build: Callable[[Weights, DecoderModel], MtpModel]  # takes the target model


@dataclass(frozen=True)
class MtpModules:
    """The names of an MTP layer's modules outside its blocks."""

    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str


def is_mtp_export(raw_config: Json) -> bool:
    """Returns whether a checkpoint is SGLang's export of a model's MTP layer alone."""
    return "ForCausalLMNextN" in str(raw_config.get("architectures"))


def mtp_config(config: C, layer_names: Sequence[str], **changes: object) -> C:
    """Returns the config of a model that has only the named layers.

    `changes` must give their kinds, in each field that has a value for every layer.
    """
    own = {"layer_names": tuple(layer_names), "num_hidden_layers": len(layer_names)}
    return config.model_copy(update={"layer_types": (), "dense_layers": None} | own | changes)


def concatenating_mtp(
    config: C,
    modules: MtpModules,
    build_mixer: Callable[[C, Weights, int], TokenMixer],
    build_mlp: Callable[[C, Weights, int], RowwiseBlock],
) -> MtpSpec:
    """Describes DeepSeek V3's design, which projects the embedding followed by the state."""

    def build(weights: Weights, target: DecoderModel) -> MtpModel:
        hidden = config.hidden_size
        embedding_norm, state_norm, final_norm = (
            load_residual_norm(config, weights, name)
            for name in (modules.embedding_norm, modules.state_norm, modules.final_norm)
        )
        projection = weights.linear({modules.projection: hidden}, 2 * hidden)
        layers = [
            (build_mixer(config, weights, layer), build_mlp(config, weights, layer))
            for layer in range(config.num_hidden_layers)
        ]

        def merge(ops: Ops, embeddings: Tensor, states: Tensor) -> Tensor:
            parts = ops.rms_norm(embeddings, embedding_norm), ops.rms_norm(states, state_norm)
            return ops.linear(ops.concat(parts), projection)

        decoder = replace(target, config=config, layers=layers, norm=final_norm)
        return MtpModel(
            target=target, decoder=decoder, merge=merge, state_size=hidden, normalizes_states=True
        )

    return MtpSpec(config=config, marker=f"{modules.embedding_norm}.weight", build=build)
