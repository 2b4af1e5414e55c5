"""Chooses a worker's drafter, and works out what its draft model takes without reading weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.models.config import read_model_config
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource, TensorSource
from baton.models.shard import Shard
from baton.speculative.drafters import DraftModelSpec, TargetCheckpoint, find_drafter
from baton.speculative.drafters.eagle3 import is_head
from baton_common.checkpoint import (
    locate_checkpoint,
    locate_draft_checkpoint,
    naming_the_drafter,
    revision_of,
)
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings

_UNHASHED_ID = "drafter"  # stands for a `drafter_id` until the weights have been read


@dataclass(frozen=True)
class DraftCheckpoint:
    """A draft model, and its weights."""

    spec: DraftModelSpec[Any]
    folder: Path | None  # None for random weights
    tensors: TensorSource

    def kv_groups(self, dtype: str, page_size: int) -> list[KVCacheGroup]:
        """Returns its groups. A window keeps all positions, so that it needs no snapshots."""
        config = self.spec.config
        return [
            replace(
                each.to_kv_group(dtype, page_size, config.kv_format),
                name=f"draft {each.name}",
                spec=FullAttentionSpec(),
                drafter_id=_UNHASHED_ID,
            )
            for each in config.kv_group_specs()
        ]


def choose_algorithm(settings: WorkerSettings, target: TargetCheckpoint) -> str:
    """Returns `--speculative-algorithm`, with `auto` resolved."""
    if settings.speculative_algorithm != "auto":
        return settings.speculative_algorithm
    if settings.speculative_draft_model_path:
        with naming_the_drafter(settings):
            raw_config = read_model_config(locate_draft_checkpoint(settings))
        return "EAGLE3" if is_head(raw_config) else "STANDALONE"
    return "NGRAM"


def find_draft_checkpoint(
    algorithm: str, settings: WorkerSettings, target: TargetCheckpoint, shard: Shard
) -> DraftCheckpoint | None:
    """Checks the drafter against the model, and downloads its weights if it has any."""
    if algorithm == "none":
        return None
    with naming_the_drafter(settings):
        if not (spec := find_drafter(algorithm).find_model(settings, target)):
            return None
        shard.check_tp_size(spec.config)
        if any(each.cache_spec.is_recurrent for each in spec.config.kv_group_specs()):
            raise StartupError(
                "it has recurrent layers, which a draft model cannot roll back. Use a model "
                "with attention only, or --speculative-algorithm NEXTN or NGRAM"
            )
        if not target.tensors.has_files:
            return DraftCheckpoint(spec, None, RandomTensorSource())
        revision = revision_of(spec.folder)
        folder = locate_checkpoint(spec.model_path, weights=True, revision=revision)
        return DraftCheckpoint(spec, folder, SafetensorsSource(folder, spec.config.tensor_renames))
