"""The trial of the kernels that copy, gather, scatter and checksum a pool's rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels import checksum
from baton.kernels.cuda.kv_cache.pool import CudaPool, checksums
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, ErrorFn, Trial

_PAGES = np.array([2, 0, 3], np.int32)  # a sequence's block table, in a pool of four pages
_NUM_LAYERS = 2


def check_pools(context: TrialContext) -> None:
    """Raises `StartupError` if a kernel does not move the rows of one of the pools exactly."""
    pools = [*context.trace.pools.values(), context.trace.hisparse_pool]
    for group in (pool.group for pool in pools if pool):
        cases = partial(_cases, replace(group, num_layers=_NUM_LAYERS), context.device)
        context.choose(Trial("kv_pool", describe_rows(group), [Candidate("triton", None)], cases))


def describe_rows(group: KVCacheGroup) -> str:
    heads = f"{len(group.parts)} x {group.num_heads} heads of {group.width}"
    return f"{heads}, pages of {group.page_rows}, {group.codec_id or group.dtype}"


def random_like(memory: Tensor) -> Tensor:
    """Returns whole numbers that every pool's dtype holds exactly, and the same in every run."""
    generator = torch.Generator(memory.device).manual_seed(0)
    return torch.empty_like(memory).random_(1, 200, generator=generator)


def exactly(expected: Tensor) -> ErrorFn:
    return lambda found: 0 if torch.equal(found, expected.to(found.device)) else float("inf")


def _cases(group: KVCacheGroup, device: torch.device, kernel: None) -> Iterator[Case]:
    pool, size = CudaPool(group, len(_PAGES) + 1, device), group.page_rows

    def laid_out(pages: Tensor) -> Tensor:
        """Moves the tail of each row to the end of its page, as the pool keeps it."""
        parts = pages.tensor_split([group.width - pool.tail], dim=-1)
        return torch.cat([part.flatten(-2) for part in parts], dim=-1).view_as(pages)

    initial = random_like(pool.memory)
    reset = partial(pool.memory.copy_, laid_out(initial))
    # The rows begin and end inside pages, where a page has several.
    rows = range(size // 2, 3 * size - size // 2)
    page, row = (torch.from_numpy(each).to(device) for each in np.divmod(np.array(rows), size))
    page = torch.from_numpy(_PAGES).to(device)[page]
    gathered = initial[:, page, :, :, row].permute(3, 1, 2, 0, 4).contiguous()

    def gather() -> Tensor:
        out = torch.empty_like(gathered)
        pool.gather(_PAGES, rows, out)
        return out

    yield Case("gather", gather, exactly(gathered), reset)
    yield Case("checksums", partial(checksums, gathered), exactly(checksum.checksums(gathered)))

    scattered, data = initial.clone(), gathered + 1
    scattered[:, page, :, :, row] += 1

    def scatter() -> Tensor:
        pool.scatter(_PAGES, rows, data)
        return pool.memory

    yield Case("scatter", scatter, exactly(laid_out(scattered)), reset)

    copied, num_rows = initial.clone(), size - size // 2
    copied[:, 1, :, :, :num_rows] = initial[:, 3, :, :, :num_rows]

    def copy() -> Tensor:
        pool.copy(3, 1, num_rows)
        return pool.memory

    yield Case("copy", copy, exactly(laid_out(copied)), reset)
