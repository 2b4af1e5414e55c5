"""Builds a model from its config.json as a worker of one rank does, without the worker."""

import torch

from baton.cache.groups import StateGroup
from baton.kernels.interface import Backend
from baton.kernels.select import select_backend, torch_threads
from baton.models.config import ModelConfig, parse_config
from baton.models.families import Model, find_family
from baton.models.loader import Loader
from baton.models.shard import Shard
from baton.models.survey import Survey
from baton.models.tensors import RandomTensors, Tensors
from baton.models.weights import Weights
from baton_proto.settings import WorkerSettings
from benchmarks.shapes import Shape


def config_of(shape: Shape, kv_cache_dtype: str = "auto") -> ModelConfig:
    return parse_config(shape, find_family(shape).DEFAULTS, kv_cache_dtype)


def groups_of(config: ModelConfig, page_size: int) -> tuple[StateGroup, ...]:
    """In bfloat16. It needs no weights and no device."""
    model = _build(config, Survey(RandomTensors(), Shard()))
    return model.state_groups("bfloat16", page_size)


def load(
    settings: WorkerSettings, config: ModelConfig, tensors: Tensors, context_length: int
) -> tuple[Backend, Model]:
    """In bfloat16."""
    backend = select_backend(settings, torch.bfloat16)
    loader = Loader(tensors, config, Shard(), backend, context_length, lambda count: None)
    model = _build(config, loader)
    torch.set_num_threads(torch_threads(settings))
    return backend, model


def _build(config: ModelConfig, weights: Weights) -> Model:
    return find_family({"model_type": config.model_type}).build(config, weights)
