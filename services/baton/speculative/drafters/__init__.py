"""Each module here is named for a `--speculative-algorithm`, and implements `Drafter`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar, cast

from baton.models.config import Json, ModelConfig
from baton.models.layers.decoder import DecoderModel
from baton.models.loading.tensors import RandomTensorSource, TensorSource
from baton.models.loading.weights import Weights
from baton.runner.draft_model import DraftContext, DraftModel
from baton.scheduler.proposer import Proposer
from baton.speculative.head import DraftHead
from baton_common.config_overrides import apply_overrides
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings

# Models that share a tokenizer may pad their embeddings differently, by up to this many rows.
_MAX_VOCAB_DIFFERENCE = 1024

M = TypeVar("M", bound=DecoderModel | DraftHead)


@dataclass(frozen=True, kw_only=True)
class TargetCheckpoint:
    """What is known of the target model before its weights are read."""

    folder: Path
    raw_config: Json  # with the overrides applied
    config: ModelConfig
    tensors: TensorSource

    @classmethod
    def without_weights(
        cls, settings: WorkerSettings, folder: Path, raw_config: Json, config: ModelConfig
    ) -> Self:
        """Describes a model by its small files alone. `raw_config` has no overrides yet."""
        overridden = apply_overrides(raw_config, settings.json_model_override_args)
        return cls(
            folder=folder, raw_config=overridden, config=config, tensors=RandomTensorSource()
        )


@dataclass(frozen=True, kw_only=True)
class DraftModelSpec(Generic[M]):
    """Says where a draft model's weights are, and how to build it. `M` is the built model."""

    folder: Path  # has its config; if this is a copy from the hub, the weights may be missing
    model_path: str  # for downloading the weights
    config: ModelConfig  # gives its KV cache groups, its quantization and its tensors' names
    # Builds it on the given weights. It may use parts of the target model, such as the embedding.
    build: Callable[[Weights, DecoderModel], M]
    create: Callable[[M, DraftContext], DraftModel]
    shares_lm_head: bool = False  # whether each pass also reads the target model's LM head
    # Whether expert parallelism divides its experts like the target model's. Only its last layer
    # may then have any. Otherwise each DP group has the whole draft model, and runs it alone.
    shares_experts: bool = False


class Drafter(Protocol):
    """The functions that a drafter's module must define."""

    def find_model(
        self, settings: WorkerSettings, target: TargetCheckpoint
    ) -> DraftModelSpec[Any] | None:
        """Returns its draft model, or None if it needs none. It reads no weights.

        It raises `StartupError` if the drafter cannot work with the target model.
        """

    def create_proposer(self, settings: WorkerSettings, model_share: float) -> Proposer:
        """Returns the scheduler's part. `model_share` is for `Proposer.model_share`."""


def find_drafter(algorithm: str) -> Drafter:
    return cast(Drafter, importlib.import_module(f"{__name__}.{algorithm.lower()}"))


def check_vocab_size(draft: ModelConfig, target: ModelConfig) -> None:
    """Raises a `StartupError` if the sizes show that the two models have different tokenizers."""
    if abs(draft.vocab_size - target.vocab_size) > _MAX_VOCAB_DIFFERENCE:
        raise StartupError(
            f"its vocabulary has {draft.vocab_size} tokens, and the model's has "
            f"{target.vocab_size}. Choose a draft model with the same tokenizer"
        )
