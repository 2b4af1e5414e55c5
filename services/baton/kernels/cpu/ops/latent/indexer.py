"""The kernels of the sparse attention indexer, which scores every cached row and keeps the best.

A row that beats the `top_k`-th best score so far becomes a candidate. Once there are twice `top_k`
candidates, the worse half is dropped. That takes linear time and a fixed amount of memory.
"""

from baton.kernels.cpu.compiler.jit import as_bytes, ceil_div, jitted
from baton.kernels.cpu.ops.common.rows import keep_top_k, locate_row
from baton.kernels.cpu.ops.latent import context
from baton.kernels.cpu.ops.latent.args import (
    CHUNK,
    IndexerArgs,
    QuantizeQueriesArgs,
    TopKCandidates,
)
from baton.kernels.cpu.ops.latent.indexer_codec import quantize_key
from baton.kernels.cpu.ops.latent.scores import prepare_queries, score_chunk

_BELOW_ANY_SCORE = -(2**31) - 1


@jitted
def quantize_queries(op: QuantizeQueriesArgs, row: int, thread: int) -> None:
    cache, out = op.caches[0], op.out.data + row * op.out.stride
    span, position = locate_row(op.spans, row)
    if context.count_visible(cache, span, position) <= op.top_k:
        return
    for k in range(op.num_heads * cache.width):
        out[k] = op.q.data[row * op.q.stride + k]
    unused_codes = as_bytes(op.workspaces[thread].row)
    for head in range(op.num_heads):
        quantize_key(cache.indexer_codec, out + head * cache.width, unused_codes)


@jitted
def select_rows(op: IndexerArgs, task: int, thread: int) -> None:
    tasks_per_row, cache = context.tasks_per_row(op), op.caches[0]
    row, split = divmod(task, tasks_per_row)
    span, position, num_visible, num_splits = context.split_context(op, row)
    if split >= num_splits:
        return
    out = op.out.data + row * op.out.stride
    if num_visible <= op.top_k:
        for index in range(num_visible):
            out[index] = index
        return

    work, best = op.workspaces[thread], op.partials[task if tasks_per_row > 1 else thread]
    scan = op.scans[thread]
    prepare_queries(op, work, scan, row)
    first, end = num_visible * split // num_splits, num_visible * (split + 1) // num_splits
    scores, threshold, best.size[0] = scan.ranks, _BELOW_ANY_SCORE, 0
    for chunk in range(ceil_div(end - first, CHUNK)):
        start = first + chunk * CHUNK
        size, count = min(CHUNK, end - start), best.size[0]
        context.list_chunk(cache, row, span, position, start, end, work.addresses)
        score_chunk(op, work, scan, size)
        for index in range(size):
            if scores[index] > threshold:
                best.scores[count], best.rows[count] = scores[index], start + index
                count += 1
        best.size[0] = count
        if count >= 2 * op.top_k or start + size == end:
            threshold = _prune(best, op.top_k)
    for index in range(op.top_k if num_splits == 1 else 0):
        out[index] = best.rows[index]


@jitted
def merge(op: IndexerArgs, row: int, thread: int) -> None:
    """Merges the candidates of a row's later splits into those of its first split."""
    num_splits, first = context.split_context(op, row)[3], row * context.tasks_per_row(op)
    best = op.partials[first]
    for split in range(1, num_splits):
        more = op.partials[first + split]
        for index in range(op.top_k):  # every split has at least this many rows
            best.scores[op.top_k + index] = more.scores[index]
            best.rows[op.top_k + index] = more.rows[index]
        best.size[0] = 2 * op.top_k
        _prune(best, op.top_k)
    for index in range(op.top_k if num_splits > 1 else 0):
        op.out.data[row * op.out.stride + index] = best.rows[index]


@jitted
def _prune(best: TopKCandidates, top_k: int) -> int:
    """Keeps the best `top_k` candidates, and returns the lowest score among them."""
    lowest = keep_top_k(best.scores, best.rows, best.size[0], top_k)
    best.size[0] = min(best.size[0], top_k)
    return lowest
