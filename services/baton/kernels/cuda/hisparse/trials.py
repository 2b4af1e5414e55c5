"""The trial of HiSparse's swap-in, whose threads pass values to each other through memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.hisparse.config import HiSparseConfig
from baton.kernels.cuda.hisparse.metadata import build_hisparse_metadata
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.hisparse.swap import swap_in
from baton.kernels.cuda.kv_cache.pool_trials import describe_rows, exactly, random_like
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Trial
from baton.kernels.interface import ForwardBatch

_NUM_STEPS = 4


def check_swap_in(context: TrialContext) -> None:
    """Raises `StartupError` if a swap-in does not locate every selected item's rows."""
    if not (pool := context.trace.hisparse_pool):
        return
    group, config = replace(pool.group, num_layers=1), pool.state.config
    config = replace(config, group_index=0, num_buffers=1, prefill_scratch_tokens=0, max_drafts=0)
    items = f"{config.top_k_items} of {config.buffer_items} items of {config.item_rows} rows"
    shape = f"{items} of {group.tokens_per_row} tokens, {describe_rows(group)}"
    cases = partial(_cases, context, group, config)
    context.choose(Trial("hisparse_swap_in", shape, [Candidate("triton", None)], cases))


def _cases(
    context: TrialContext, group: KVCacheGroup, config: HiSparseConfig, kernel: None
) -> Iterator[Case]:
    """Decodes a few steps of one request. Each completes an item, and selects others at random.

    The buffer starts full, with half of the context, so each step has hits, misses and evictions.
    """
    device, heads, random = context.device, group.num_heads, np.random.default_rng(0)
    capacity, top_k, item_rows = config.buffer_items, config.top_k_items, config.item_rows
    num_old_items = 2 * capacity
    num_pages = group.pages_for((num_old_items + _NUM_STEPS) * item_rows * group.tokens_per_row)
    pool = CudaHiSparsePool(group, num_pages, device, config, 1, context.dtype)
    pages, host = random.permutation(num_pages).astype(np.int32), random_like(pool.memory)
    # The sequence's items, as `[items, parts, heads, item_rows, width]`.
    items = torch.unflatten(host[0, pages], 3, (-1, item_rows))
    items = items.movedim(3, 1).flatten(0, 1).to(device)
    head = torch.arange(heads, device=device)[:, None]

    steps, expected = [], []
    for new_item in range(num_old_items, num_old_items + _NUM_STEPS):
        page, row = divmod((new_item + 1) * item_rows - 1, group.page_rows)
        host[0, pages[page], :, :, row] = 0  # only the step itself can supply its new row
        seq_lens = np.array([(new_item + 1) * item_rows * group.tokens_per_row], np.int32)
        zero, starts = np.zeros(1, np.int32), np.arange(2, dtype=np.int32)
        batch = ForwardBatch(torch.zeros(1), starts, seq_lens, [pages[None]], zero, (), zero)
        metadata, _ = build_hisparse_metadata(pool, batch, None, pool.device_items)
        older = [np.sort(random.permutation(new_item)[: top_k - 1]) for _ in range(heads)]
        selected = torch.tensor(np.insert(older, top_k - 1, new_item, 1), dtype=torch.int32)
        steps.append((metadata, selected.to(device), items[new_item]))
        expected.append(items[selected.to(device), :, head])

    def reset() -> None:
        pool.memory.copy_(host)
        pool.state.items[:] = pool.state.locations[:] = torch.arange(capacity, device=device)
        pool.device_items[pool.first_buffer_item(0) :] = items[:capacity]

    def run() -> Tensor:
        found = []
        for metadata, selected, new_rows in steps:
            pool.device_items[0] = new_rows  # the layer writes its new row to the scratch
            locations = torch.empty_like(selected)
            swap_in(pool, 0, metadata, selected, locations)
            found.append(pool.device_items[locations, :, head])
        return torch.stack(found)

    reset()  # a graph's warm-up run comes before the first repeat, and needs a valid buffer too
    yield Case("decode steps", run, exactly(torch.stack(expected)), reset, in_graph=True)
