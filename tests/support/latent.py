"""Batches over latent groups, as both the CUDA kernels and the reference see them."""

import numpy as np
import pytest
import torch

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import indexer
from baton.kernels.cuda.attention.latent_cases import latent_tolerance
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache import paged
from baton.kernels.interface import ForwardBatch
from baton.kernels.reference import ReferenceOps, ReferencePool
from tests.support.cuda import DEVICE

CPU = torch.device("cpu")
# Each span is (query length, sequence length).
BATCHES = {"mixed": [(5, 5), (1, 150), (4, 37)], "decode": [(1, 300), (1, 1)], "one": [(1, 203)]}
every_batch = pytest.mark.parametrize("spans", BATCHES.values(), ids=BATCHES)


def noise(*shape, dtype="float32"):
    """Returns float32 values on the host that `dtype` can represent exactly."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(getattr(torch, dtype)).float()


def ints(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def latent_group(spec, width, dtype, page_size, stride=1):
    return KVCacheGroup("rows", spec, 1, 1, width, dtype, page_size, ("row",), stride)


class Problem:
    """One batch as both backends see it. The CUDA side has one more token, which is padding.

    Cache rows that were never written hold NaN.
    """

    def __init__(self, spans, *groups, fill=noise):
        counts, lengths = np.array(spans, np.int32).T.copy()
        starts = np.cumsum([0, *counts], dtype=np.int32)
        self.pools, self.paged, tables, skips = [], [], [], []
        for group in groups:
            firsts = np.array([group.spec.needed(n).start for n in lengths - counts])
            skipped, columns = firsts // group.page_size, group.pages_for(lengths.max())
            order = np.random.default_rng(len(tables)).permutation(len(spans) * columns)
            table = order.astype(np.int32).reshape(len(spans), columns)
            pool = ReferencePool(group, table.size, CPU)
            pool.rows.fill_(torch.nan)
            for pages, first, length, skip in zip(table, firsts, lengths, skipped, strict=True):
                base = skip * group.page_rows
                held = range(first - base, length // group.tokens_per_row - base)
                values = fill(1, 1, 1, len(held), group.width, dtype=group.dtype)
                pool.scatter(pages, held, values.to(pool.rows.dtype))
            memory = pool.rows.view(-1, 1, 1, group.page_rows, group.width).to(DEVICE, copy=True)
            page_offsets = ints([*np.arange(len(spans)) * columns - skipped, 0])
            self.paged.append(
                paged.PagedLayer(memory, page_offsets, ints(order), group.tokens_per_row)
            )
            self.pools.append(pool)
            tables.append(table)
            skips.append((skipped * group.page_rows).astype(np.int32))
        batch = ForwardBatch(
            torch.zeros(starts[-1]), starts, lengths, tables, starts[1:] - 1, skips
        )
        self.reference, self.count = ReferenceOps(batch, torch.float32, None), int(starts[-1])
        positions = [at for new, length in spans for at in range(length - new, length)]
        owners = np.repeat(np.arange(len(spans) + 1), [*counts, 1])
        bounds = int(counts.max()), 2 * int(lengths.max())
        self.rows = TokenMetadata(ints([*positions, -1]), ints(owners), ints([*starts, 0]), *bounds)
        self.dtype = groups[0].dtype if groups else "float32"

    def ours(self, x):
        return torch.cat([x, x[:1]]).to(DEVICE, getattr(torch, self.dtype))

    def check(self, found, expected):
        close = latent_tolerance(getattr(torch, self.dtype)) | {"equal_nan": True}
        torch.testing.assert_close(found.float().cpu(), expected.float(), **close)

    def check_pool(self, index):
        self.check(self.paged[index].memory.flatten(), self.pools[index].rows.flatten())

    def select(self, q, weights, layer, workspace_rows=64):
        keys, limit = self.paged[layer.key_cache.kv_group], self.rows.max_seq_len
        words = indexer.workspace_words(workspace_rows, limit // keys.tokens_per_row)
        workspace = torch.full([words], torch.nan, device=DEVICE)
        q, weights = self.ours(q), self.ours(weights)
        return indexer.indexer_topk(q, weights, self.rows, layer, keys, limit, workspace)


def on_device(layer):
    """Returns a copy of a layer's parameters, with their tensors on the device."""
    if torch.is_tensor(layer):
        return layer.to(DEVICE)
    if not hasattr(layer, "__dataclass_fields__"):
        return layer
    return type(layer)(**{name: on_device(value) for name, value in vars(layer).items()})


def small_integers(*shape, dtype=None):
    """Returns small integers, whose scores are exact in any order of summation, and often tie."""
    return noise(*shape).round()
