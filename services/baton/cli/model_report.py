"""The part of `baton doctor` that says whether a model loads and fits, from its small files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from baton.cli import sizing
from baton.cli.chat_report import ChatReport, describe_chat
from baton.cli.hardware import TargetHardware
from baton.cli.sizing import RoleSizing
from baton.cluster.preflight import check_workers
from baton.cluster.process_settings import count_gpus, with_default_workers
from baton.models.config import ModelConfig, read_model_config
from baton.models.quantization.config import describe_quantization
from baton.startup.capacity import WorkerEstimate
from baton_common.checkpoint import locate_checkpoint, pin_draft_model
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings


@dataclass(frozen=True)
class ModelReport:
    """What `baton doctor` knows of a model. The sizes are those of the first role's first rank."""

    model: str | None = None
    loads: bool = False  # whether Baton supports the checkpoint with these settings
    fits: bool = False  # on the GPUs that were described, or else on this machine
    reason: str | None = None  # why it does not load or does not fit
    model_type: str | None = None
    dtype: str | None = None
    weight_format: str | None = None
    context_length: int | None = None
    parameters: int | None = None
    weight_bytes: int | None = None
    layout: str | None = None
    drafter: str | None = None  # the speculative algorithm, as far as the small files show it
    chat: ChatReport = field(default_factory=ChatReport)
    workers: tuple[RoleSizing, ...] = ()  # only for GPUs that were described

    def as_json(self) -> dict[str, Any]:
        chat = self.chat
        return asdict(self) | {
            "chats": chat.chats,
            "calls_tools": chat.tool_call_format is not None,
            "tool_call_format": chat.tool_call_format,
            "chat": chat.facts,
        }

    def facts(self) -> dict[str, str]:
        """Returns the report's lines for people."""
        if not self.loads:
            return {"name": str(self.model), "loads": "no", "PROBLEM": str(self.reason)}
        gib = (self.weight_bytes or 0) / 2**30
        return {
            "name": str(self.model),
            "loads": f"yes, as {self.model_type} with a context of {self.context_length:,}",
            "weights": f"{self.weight_format}, computed in {self.dtype}",
            "size": f"{gib:,.2f} GiB and {self.parameters:,} parameters on a rank of {self.layout}",
            "drafter": str(self.drafter),
            "fits": "yes" if self.fits else "no" if self.workers else f"not here: {self.reason}",
        }


def describe_model(settings: ServeSettings, hardware: TargetHardware) -> ModelReport:
    """Returns the report for the model of `settings`, without downloading its weights."""
    report = ModelReport(settings.model_path)
    try:
        folder = locate_checkpoint(settings.model_path, weights=False, revision=settings.revision)
        report = replace(report, chat=describe_chat(settings, folder))
        raw_config = read_model_config(folder)
        paths = {"model_path": str(folder.absolute()), "given_model_path": settings.model_path}
        settings = pin_draft_model(settings.model_copy(update=paths), as_folder=True)
        estimates = sizing.estimate_roles(settings, hardware, raw_config)
    except StartupError as error:
        return replace(report, reason=str(error))
    report = _with_first_rank(report, estimates[0])
    if hardware.gpu_memory_gb:
        workers = tuple(sizing.size_role(each, hardware, raw_config) for each in estimates)
        reason = next((worker.notes[0] for worker in workers if not worker.fits), None)
        return replace(
            report,
            weight_bytes=workers[0].ranks[0].weight_bytes,
            drafter=_drafters(workers),
            workers=workers,
            fits=reason is None,
            reason=reason,
        )
    try:
        check_workers(with_default_workers(settings, count_gpus(settings)), folder)
    except StartupError as error:
        return replace(report, reason=str(error))
    return replace(report, fits=True)


def _drafters(roles: Sequence[RoleSizing]) -> str:
    """Returns the roles' common drafter, or else that of each role."""
    if len({each.drafter for each in roles}) == 1:
        return roles[0].drafter
    return ", ".join(f"{each.drafter} for {each.role}" for each in roles)


def _weight_format(config: ModelConfig) -> str | None:
    if config.quant_config:
        return describe_quantization(config.quant_config)
    return config.online_quantization and f"{config.online_quantization.upper()} (--quantization)"


def _with_first_rank(report: ModelReport, estimate: WorkerEstimate) -> ModelReport:
    config, rank = estimate.config, estimate.profiles[0]
    return replace(
        report,
        loads=True,
        model_type=config.model_type,
        dtype=rank.plan.dtype,
        weight_format=_weight_format(config) or rank.plan.dtype,
        context_length=rank.plan.context_length,
        parameters=rank.num_parameters,
        weight_bytes=rank.weight_bytes,
        layout=str(estimate.settings.parallel_config),
        drafter=estimate.speculative_algorithm,
    )
