"""Chooses a worker's drafter, and works out what its draft model takes without reading weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.models.config import read_model_config, with_indexer_format, with_quantization
from baton.models.layers.mtp import is_mtp_export
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource, TensorSource
from baton.models.shard import Shard
from baton.runner.draft_model import DraftContext, DraftModel
from baton.speculative.drafters import DraftModelSpec, TargetCheckpoint, find_drafter, nextn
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
    shard: Shard

    def create(self, model: object, context: DraftContext) -> DraftModel:
        """Creates the runner's part of a built model, which is told only of experts it shares."""
        if context.collectives and not self.spec.shares_experts:
            collectives = replace(context.collectives, moe_dispatcher=None)
            context = replace(context, collectives=collectives)
        return self.spec.create(model, context)

    def kv_groups(self, dtype: str, page_size: int) -> list[KVCacheGroup]:
        """Returns its groups. A window keeps all positions, so that it needs no snapshots."""
        config = self.spec.config
        return [
            replace(
                each.to_kv_group(dtype, page_size, config.kv_format, config.indexer_format),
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
        if is_mtp_export(raw_config):
            return "NEXTN"
        return "EAGLE3" if is_head(raw_config) else "STANDALONE"
    return "NEXTN" if nextn.has_mtp(target) else "NGRAM"


class MtpUnusableError(Exception):
    """Makes all ranks start again with `NGRAM`, after `auto` has chosen `NEXTN`."""


class MtpTrial:
    """Watches the parts of a start that an MTP layer can make fail, if `auto` has chosen it.

    Ranks have different weights and different amounts of free memory. One that fails therefore
    keeps its error until all can learn of it.
    """

    def __init__(self) -> None:
        self.is_trying = self._is_auto = False
        self._error: str | None = None
        # The device's free memory before the trial. The collectives have taken some of it by the
        # second start, which would otherwise get a smaller pool than a first start with `NGRAM`.
        self.free_bytes = 0

    def begin(self, settings: WorkerSettings, algorithm: str) -> None:
        """Is called in each start, once its algorithm is known."""
        self._is_auto, self._error = not settings.names_a_drafter, None
        self.is_trying = self._is_auto and algorithm == "NEXTN"

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Runs a block that has no collectives. `check` must come before its results are used."""
        try:
            yield
        except (StartupError, torch.OutOfMemoryError) as error:
            if not self.is_trying:
                raise
            self._error = str(error)

    def check(self, all_gather: Callable[[int], list[int]]) -> None:
        """Raises `MtpUnusableError` on every rank, if any has failed or has no MTP layer."""
        if not self._is_auto:
            return
        if len(set(all_gather(int(self.is_trying) + bool(self._error)))) > 1 or self._error:
            raise MtpUnusableError(self._error or "not every rank can use it")


def find_draft_checkpoint(
    algorithm: str, settings: WorkerSettings, target: TargetCheckpoint, shard: Shard
) -> DraftCheckpoint | None:
    """Checks the drafter against the model, and downloads its weights if it has any."""
    if algorithm == "none":
        return None
    with naming_the_drafter(settings):
        if not (spec := find_drafter(algorithm).find_model(settings, target)):
            return None
        if quantization := settings.speculative_draft_model_quantization:
            flag = "--speculative-draft-model-quantization"
            spec = replace(spec, config=with_quantization(spec.config, quantization, flag))
        if spec.config.indexer_head_dim:
            config = with_indexer_format(spec.config, settings.indexer_cache_dtype)
            spec = replace(spec, config=config)
        shard.check_tp_size(spec.config)
        if any(each.cache_spec.is_recurrent for each in spec.config.kv_group_specs()):
            raise StartupError(
                "it has recurrent layers, which a draft model cannot roll back. Use a model "
                "with attention only, or --speculative-algorithm NEXTN or NGRAM"
            )
        if not spec.shares_experts:
            shard = Shard(shard.tp_rank, shard.tp_size)
        if not target.tensors.has_files:
            return DraftCheckpoint(spec, None, RandomTensorSource(), shard)
        revision = revision_of(spec.folder)
        folder = locate_checkpoint(spec.model_path, weights=True, revision=revision)
        if spec.folder == target.folder:
            return DraftCheckpoint(spec, folder, target.tensors, shard)
        tensors = SafetensorsSource(folder, spec.config.tensor_renames)
        return DraftCheckpoint(spec, folder, tensors, shard)
