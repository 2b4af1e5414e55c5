"""`NEXTN`: drafts with the multi-token prediction (MTP) layer of the model's own checkpoint.

The model's family declares the layer. Of several, only the first is used, once for each draft.
"""

import logging

from baton.models.config import parse_config, read_model_config
from baton.models.families import find_family, find_mtp
from baton.models.layers.mtp import MtpModel, MtpSpec
from baton.speculative.acceptance import AcceptanceProposer
from baton.speculative.drafters import DraftModelSpec, TargetCheckpoint
from baton.speculative.head import DraftHead, HeadDraftModel
from baton_common.checkpoint import locate_draft_checkpoint
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings

logger = logging.getLogger(__name__)

_INSTEAD = "Use --speculative-algorithm NGRAM, or a checkpoint that has one"

create_proposer = AcceptanceProposer


def has_mtp(target: TargetCheckpoint) -> bool:
    """Returns whether a checkpoint has an MTP layer. Many fine-tunes declare one and lack it."""
    mtp = find_mtp(target.raw_config, target.config)
    if mtp and _is_stripped(mtp, target):
        logger.info("the checkpoint has no MTP layer to draft with: it lacks %s", mtp.marker)
        return False
    return mtp is not None


def find_model(settings: WorkerSettings, target: TargetCheckpoint) -> DraftModelSpec[DraftHead]:
    """With a draft model path, the layer comes from that checkpoint of the same model."""
    path = settings.speculative_draft_model_path or settings.model_path
    folder, raw_config, config = target.folder, target.raw_config, target.config
    if settings.speculative_draft_model_path:
        raw_config = read_model_config(folder := locate_draft_checkpoint(settings))
        config = parse_config(raw_config, find_family(raw_config).DEFAULTS, settings.kv_cache_dtype)
        for key in ("hidden_size", "vocab_size"):
            if (own := getattr(config, key)) != (wanted := getattr(target.config, key)):
                raise StartupError(f"its {key} is {own}, and the model's is {wanted}")
        if type(config) is not type(target.config):
            raise StartupError(f"it is a {config.model_type}, not a {target.config.model_type}")
    if not (mtp := find_mtp(raw_config, config)):
        raise StartupError(
            f"its config.json declares no MTP layer that Baton can run for a {config.model_type}. "
            + _INSTEAD
        )
    if folder == target.folder and _is_stripped(mtp, target):
        raise StartupError(
            f"its config.json declares an MTP layer, but its weights lack {mtp.marker}. {_INSTEAD}"
        )
    return DraftModelSpec(
        folder=folder,
        model_path=path,
        config=mtp.config,
        build=lambda weights, model: _as_head(mtp.build(weights, model)),
        create=HeadDraftModel,
        shares_lm_head=True,
        shares_experts=True,
    )


def _is_stripped(mtp: MtpSpec, target: TargetCheckpoint) -> bool:
    return target.tensors.has_files and not target.tensors.header(mtp.marker)


def _as_head(model: MtpModel) -> DraftHead:
    return DraftHead(
        target_layers=[len(model.target.layers)],
        combine=lambda ops, outputs: model.to_state(ops, outputs[0], model.target),
        state_size=model.state_size,
        forward=model.forward,
        vocab_size=model.target.config.vocab_size,
    )
