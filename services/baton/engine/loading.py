"""From settings to a warm executor. All that can be refused is, before any weight is read."""

import logging
import time
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from baton.cache.groups import DTYPE_BYTES, StateGroup
from baton.engine import memory
from baton.engine.executor import ModelExecutor
from baton.engine.plan import Executor, Extent, PageCopy, Plan, Span
from baton.engine.progress import progress
from baton.kernels.interface import Limits
from baton.kernels.select import select_backend, select_device, select_sampler, torch_threads
from baton.models.config import ModelConfig, eos_tokens, parse_config, read_json
from baton.models.families import Family, find_family
from baton.models.tensors import RandomTensors, Safetensors, Tensors
from baton.models.weights import Loader, Survey
from baton_proto.checkpoint import locate
from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    groups: tuple[StateGroup, ...]
    pool_tokens: int  # each group's pool has pool_tokens / page_size pages, numbered from 0
    staging: NDArray[np.uint8]  # what `Extent.offset` indexes
    context_length: int
    vocab_size: int
    eos_tokens: tuple[int, ...]
    weights_id: str  # a hash of the weights' contents and the config that affects the arithmetic
    backend: str
    dtype: str
    step_bytes: int  # of weights that one decode step reads


@dataclass(frozen=True)
class _Footprint:
    dtype: str
    parameters: int
    step_bytes: int
    groups: tuple[StateGroup, ...]
    pool_tokens: int


def load(settings: WorkerSettings) -> Loaded:
    started = time.monotonic()
    device = select_device(settings)
    folder = locate(settings.model_path, weights=False)
    written = read_json(folder / "config.json")
    family = find_family(written)
    config = parse_config(written, family.DEFAULTS)
    eos = eos_tokens(folder, family.DEFAULTS, config.vocab_size)
    context_length = _context_length(settings, config)

    # The config alone shows whether the model fits, which spares a download that is of no use.
    tensors: Tensors = RandomTensors()
    footprint = _survey(settings, device, family, config, tensors)
    if settings.load_format != "dummy":
        tensors = Safetensors(locate(settings.model_path, weights=True))
        footprint = _survey(settings, device, family, config, tensors)

    backend = select_backend(settings, getattr(torch, footprint.dtype))
    logger.info(
        "loading %.1fM parameters of %s as %s",
        footprint.parameters / 1e6,
        settings.model_path if settings.load_format != "dummy" else "random weights",
        footprint.dtype,
    )
    with progress("loading weights", footprint.parameters) as advance:
        loader = Loader(tensors, config, backend, context_length, advance)
        model = family.build(config, loader)
    torch.set_num_threads(torch_threads(settings))

    staging = np.zeros(memory.staging_bytes(settings), np.uint8)
    spans = settings.max_running_requests
    loaded = Loaded(
        executor=ModelExecutor(
            model.forward,
            backend,
            select_sampler(settings),
            groups=footprint.groups,
            pool_tokens=footprint.pool_tokens,
            staging=staging,
            limits=Limits(settings.chunked_prefill_size + spans, spans, context_length),
            vocab_size=config.vocab_size,
        ),
        groups=footprint.groups,
        pool_tokens=footprint.pool_tokens,
        staging=staging,
        context_length=context_length,
        vocab_size=config.vocab_size,
        eos_tokens=eos,
        weights_id=loader.weights_id,
        backend=backend.description,
        dtype=footprint.dtype,
        step_bytes=footprint.step_bytes,
    )
    _warm_up(loaded, settings.chunked_prefill_size)
    logger.info(
        "loaded in %.1f s on %s, with KV for %d tokens and a context of %d",
        time.monotonic() - started,
        loaded.backend,
        loaded.pool_tokens,
        context_length,
    )
    return loaded


def _context_length(settings: WorkerSettings, config: ModelConfig) -> int:
    length = settings.context_length or config.context_length
    if length > config.context_length:
        raise StartupError(
            f"--context-length {length} is more than the model's {config.context_length}"
        )
    return length


def _survey(
    settings: WorkerSettings,
    device: torch.device,
    family: Family,
    config: ModelConfig,
    tensors: Tensors,
) -> _Footprint:
    """Checks every tensor's name, type and shape, and that the model and its pool fit."""
    dtype = (config.dtype or tensors.dtype) if settings.dtype == "auto" else settings.dtype
    if dtype not in DTYPE_BYTES:
        raise StartupError(
            f"the checkpoint's dtype is {dtype!r}; set --dtype to one of {', '.join(DTYPE_BYTES)}"
        )
    survey = Survey(tensors)
    model = family.build(config, survey)
    groups = model.state_groups(dtype, settings.page_size)
    pool_tokens = memory.pool_tokens(
        settings,
        device,
        free=memory.free_bytes(device),
        weight_bytes=survey.parameters * DTYPE_BYTES[dtype],
        token_bytes=sum(group.token_bytes for group in groups),
        context_length=_context_length(settings, config),
    )
    step_bytes = (survey.parameters - model.lookup_parameters) * DTYPE_BYTES[dtype]
    return _Footprint(dtype, survey.parameters, step_bytes, groups, pool_tokens)


def _warm_up(loaded: Loaded, chunk: int) -> None:
    """Takes each path once, so that no request waits for a kernel to be compiled or loaded."""
    executor = loaded.executor
    length = min(32, chunk, loaded.pool_tokens, loaded.context_length)
    tokens = np.zeros(length, np.int32)
    pages = [np.arange(group.pages_for(length), dtype=np.int32) for group in loaded.groups]
    sampling = Sampling(temperature=1, top_k=8, top_p=0.9, presence_penalty=1, top_logprobs=1)
    for start, pending in ((0, False), (length - 1, True)):
        executor.run(Plan((), [Span(0, start, length, tokens, pending, length, pages, sampling)]))
    for index, group in enumerate(loaded.groups):
        if loaded.pool_tokens > group.page_size:
            executor.run(Plan([PageCopy(index, source=0, target=1, rows=1)], ()))
        if group.token_bytes <= len(loaded.staging):
            extents = [Extent(index, range(1), pages[index], offset=0)]
            executor.gather(extents)
            executor.scatter(extents)
