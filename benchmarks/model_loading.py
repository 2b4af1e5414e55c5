"""Builds a model from its config as a single-rank worker does, but without the worker."""

import torch

from baton.cache.spec import KVCacheGroup
from baton.kernels.interface import KernelBackend
from baton.kernels.select import select_backend, torch_threads
from baton.models.config import ModelConfig, parse_config
from baton.models.families import find_family
from baton.models.layers.decoder import DecoderModel
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import RandomTensorSource, TensorSource
from baton.models.loading.weights import Weights
from baton.models.shard import Shard
from baton_common.settings import WorkerSettings
from benchmarks.shapes import Shape


def config_of(shape: Shape, kv_cache_dtype: str = "auto") -> ModelConfig:
    return parse_config(shape, find_family(shape).DEFAULTS, kv_cache_dtype)


def kv_groups_of(config: ModelConfig, page_size: int) -> tuple[KVCacheGroup, ...]:
    """Returns the model's KV cache groups in bfloat16. It needs no weights and no device."""
    model = _build(config, DryRunLoader(RandomTensorSource(), config, Shard()))
    return model.kv_groups("bfloat16", page_size)


def load_bf16(
    settings: WorkerSettings, config: ModelConfig, tensors: TensorSource, context_length: int
) -> tuple[KernelBackend, DecoderModel]:
    """Loads the model in bfloat16 on the backend that the settings select."""
    backend = select_backend(settings, torch.bfloat16)
    loader = WeightLoader(tensors, config, Shard(), backend, context_length, lambda count: None)
    model = _build(config, loader)
    torch.set_num_threads(torch_threads(settings))
    return backend, model


def _build(config: ModelConfig, weights: Weights) -> DecoderModel:
    return find_family({"model_type": config.model_type}).build(config, weights)
