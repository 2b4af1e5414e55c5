"""Makes the checks of a router and its workers that need only a model's small files.

`baton serve` runs this module before it downloads weights. It is a process of its own, so that the
launcher never loads torch. The settings arrive on standard input, and a refusal leaves on standard
output.
"""

import logging
import sys
from contextlib import ExitStack
from pathlib import Path

from baton.cluster.process_settings import local_process_settings
from baton.kernels.select import describe_selection, select_device
from baton.models.config import read_model_config
from baton.models.loading.eos import read_eos_token_ids
from baton.models.loading.tensors import RandomTensorSource
from baton.models.shard import Shard
from baton.speculative.drafters import TargetCheckpoint
from baton.startup import load, memory_plan, weights
from baton.startup.drafter import choose_algorithm, find_draft_checkpoint
from baton.transfer.select import choose_transport
from baton_common import logs
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings, WorkerSettings
from baton_router.input.sampling_defaults import SamplingDefaults
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.input.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)


def check_workers(settings: ServeSettings, folder: Path) -> None:
    """Raises the error with which a worker on this machine would refuse the model in `folder`."""
    with ExitStack() as stack:
        processes = local_process_settings(settings, stack).values()
    for worker in {
        each.role: each for each in processes if isinstance(each, WorkerSettings)
    }.values():
        device, shard = select_device(worker, 0), Shard.for_rank(worker.parallel_config, 0)
        family, config = memory_plan.resolve_model(worker, raw_config := read_model_config(folder))
        shard.check_tp_size(config)
        overrides = worker.json_model_override_args
        read_eos_token_ids(folder, family.DEFAULTS, config.vocab_size, overrides)
        draft = None
        if worker.names_a_drafter:
            target = TargetCheckpoint.without_weights(worker, folder, raw_config, config)
            draft = find_draft_checkpoint(choose_algorithm(worker, target), worker, target, shard)
        model = family, config, RandomTensorSource(), shard
        free_bytes = load.free_device_bytes(worker, device)
        profile = memory_plan.profile_model(
            worker, device, *model, free_bytes=free_bytes, draft=draft
        )
        weights.check_fits(profile, shared=worker.weight_cache_mode != "off", resident=True)


def _check_cluster(settings: ServeSettings) -> None:
    folder = Path(settings.model_path)
    describe_selection(settings)
    choose_transport(settings)
    check_workers(settings, folder)
    ModelTokenizer.load(folder)
    if settings.sampling_defaults == "model":
        SamplingDefaults.from_checkpoint(folder)
    if problem := ChatTemplateAdapter.load(folder, settings).problem():
        log.warning("%s", problem)


if __name__ == "__main__":
    given = ServeSettings.model_validate_json(sys.stdin.buffer.read())
    logs.configure(
        "launcher", "error" if given.log_level == "error" else "warning", given.log_format
    )
    try:
        _check_cluster(given)
    except StartupError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(1)
