"""A TP rank without a model, which has a real KV pool and staging memory with known contents."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from baton.cache.head_sharding import rank_heads
from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup
from baton.engine.executor import StagingExtent
from baton.kernels.interface import BatchLimits, KernelBackend
from baton.kernels.sampling import sample
from baton.kernels.select import select_backend
from baton.kernels.streams import DeviceStream
from baton.runner.model_runner import ModelRunner
from baton.startup import staging
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling

GREEDY = Sampling(top_p=1, repetition_penalty=1)
# These settings run the CUDA backend in Triton's interpreter.
REHEARSAL_SETTINGS = {"device": "cpu", "kernel_backend": "cuda"}


def worker_settings(**settings: Any) -> WorkerSettings:
    """Returns settings with no drafter, since the answers of random weights repeat themselves."""
    settings.setdefault("speculative_algorithm", "none")
    return WorkerSettings(model_path="none", role="unified", **settings)


def noise(size: int, *seed: int) -> Tensor:
    """Returns random host bytes that are never all zero, and not NaN in any float type."""
    words = np.random.PCG64(seed).random_raw(-(-size // 8)) & 0xBFFF_BFFF_BFFF_BFFF | 1
    return torch.from_numpy(words.view(np.uint8)[:size])


def shuffled(count: int, seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(count).astype(np.int32)


class BareRank:
    """A rank whose pool has shuffled pages for one sequence of `tokens` tokens."""

    def __init__(
        self,
        settings: WorkerSettings,
        whole: KVCacheGroup,
        *,
        rank: int,
        ranks: int,
        tokens: int,
        staging_bytes: int,
    ) -> None:
        backend = select_backend(settings, getattr(torch, whole.dtype))
        self.kernels, self.device = backend.description, backend.device
        self.group = whole.per_rank(ranks)
        self.pages = shuffled(whole.pages_for(tokens), seed=ranks)
        self.memory, self.staging = staging.allocate_staging(staging_bytes, backend.device)
        self.executor = ModelRunner(
            lambda step, pools: torch.empty(0),
            cast(KernelBackend, _WithoutSteps(backend)),
            sample,
            groups=[self.group],
            pool_tokens=tokens,
            staging=self.memory,
            limits=BatchLimits(1, 1, tokens),
            vocab_size=1,
        )
        self._heads = rank_heads(whole.num_heads, ranks, rank)
        self._tokens = tokens
        self._kv: dict[int, Tensor] = {}

    def write(self, offset: int, data: Tensor) -> None:
        """Writes into the staging memory, and returns when any stream or peer can see the bytes."""
        self.memory[offset : offset + len(data)].copy_(data)
        DeviceStream(self.device).synchronize()

    def clear(self, offset: int, size: int) -> None:
        self.memory[offset : offset + size].zero_()
        DeviceStream(self.device).synchronize()

    def fill(self, seed: int) -> None:
        """Writes the KV that `seed` generates. A head has the same KV on whichever rank it lies."""
        for extent, data in self._pieces(seed):
            self.write(0, data)
            self.executor.scatter([extent])

    def holds(self, seed: int) -> bool:
        for extent, data in self._pieces(seed):
            self.clear(0, len(data))
            self.executor.gather([extent])
            if not torch.equal(self.memory[: len(data)].cpu(), data):
                return False
        return True

    def kv(self, seed: int) -> Tensor:
        """Returns the bytes that `fill` writes, as `[heads, layers * parts, tokens, row]`."""
        group, planes = self.group, self.group.num_layers * len(self.group.parts)
        if seed not in self._kv:
            size = self._tokens * group.token_bytes // group.num_heads
            self._kv[seed] = torch.stack([noise(size, seed, head) for head in self._heads])
        return self._kv[seed].view(group.num_heads, planes, self._tokens, -1)

    def _pieces(self, seed: int) -> Iterator[tuple[StagingExtent, Tensor]]:
        group, kv = self.group, self.kv(seed).flatten(0, 1)
        most = len(self.memory) // group.token_bytes
        for start in range(0, self._tokens, most):
            positions = range(start, min(start + most, self._tokens))
            yield (
                StagingExtent(0, positions, self.pages, 0),
                kv[:, start : positions.stop].flatten(),
            )


class _WithoutSteps:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend

    def compile(self, *arguments: object) -> None:
        """Does nothing, since there is no model."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
