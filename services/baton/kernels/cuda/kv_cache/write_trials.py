"""The trials of `Ops.write_cache` and `Ops.compress_kv`, which have only Triton kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention.compressor import compress_kv
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.kv_cache.scratch import (
    UNWRITTEN_BYTE,
    PaddedBatch,
    ScratchLayer,
    describe_rows,
)
from baton.kernels.cuda.kv_cache.write import write_cache
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Noise, Trial, matmul_tolerance
from baton.kernels.params import CacheLayer, CompressorParams, NormParams
from baton.kernels.reference import ReferenceOps, ReferencePool
from baton.kernels.reference.kv_quantization import hadamard
from baton.kernels.reference.pool import decode_rows, encode_rows

# A value near the middle of two codes may get either, so quantized rows are not compared by their
# bytes. A row's error may be this many times that of the reference's quantization.
QUANTIZATION_TOLERANCE = 1.25

WriteKernel = Callable[[Tensor, TokenMetadata, PagedLayer], None]
CompressKernel = Callable[[TokenMetadata, CompressorParams, PagedLayer, PagedLayer], None]


def check_cache_writes(context: TrialContext) -> None:
    """Raises `StartupError` if a kernel that writes latent rows is wrong on this GPU."""
    dtype = str(context.dtype).removeprefix("torch.")
    for call in context.trace.calls["write_cache"]:
        shape = f"{dtype} to {describe_rows(call.pool.group)}"
        write_cases = partial(_write_cases, context, call.pool.group)
        context.choose(Trial("write_cache", shape, [Candidate("triton", write_cache)], write_cases))
    for call in context.trace.calls["compress_kv"]:
        layer, source, target = call.layer, call.source.group, call.target.group
        shape = (
            f"blocks of {target.tokens_per_row} tokens, {describe_rows(source)}, to "
            f"{describe_rows(target)}, {layer.rotary.cos_sin_cache.shape[1]} rotary"
        )
        cases = partial(_compress_cases, context, layer, source, target)
        context.choose(Trial("compress_kv", shape, [Candidate("triton", compress_kv)], cases))


def _write_cases(context: TrialContext, group: KVCacheGroup, kernel: WriteKernel) -> Iterator[Case]:
    size = group.page_size
    spans = [(3, 3), (1, 3 * size), (4, size + 3), (1, 2 * size + 1)]
    batch = PaddedBatch(spans, context.limits.context_length, context.device)
    target = batch.create_layer(group)
    x = Noise(context.device, context.dtype)(batch.num_tokens, group.num_features)
    expected = _float32_pool(target)
    reference = ReferenceOps(batch.forward_batch(target), torch.float32, None)
    reference.write_cache(x[: len(batch.positions)], CacheLayer(0, 0), expected)
    yield _case(context, partial(kernel, x, batch.tokens, target.paged), target, expected)


def _compress_cases(
    context: TrialContext,
    layer: CompressorParams,
    source_group: KVCacheGroup,
    group: KVCacheGroup,
    kernel: CompressKernel,
) -> Iterator[Case]:
    size, noise = group.tokens_per_row, Noise(context.device)
    # The first block has no earlier one, and the third span ends no block.
    spans = [(min(size, 3), size), (1, 3 * size), (1, size + 1), (min(size + 2, 6), 2 * size + 1)]
    batch = PaddedBatch(spans, context.limits.context_length, context.device)
    source, target = batch.create_layer(source_group), batch.create_layer(group)
    inputs, expected = _float32_pool(source), _float32_pool(target)
    for span, length in enumerate(batch.seq_lens.tolist()):
        rows = noise(1, 1, 1, length, source_group.width, dtype=source.pool.memory.dtype)
        source.write(span, 0, rows[0, 0, 0])
        inputs.scatter(source.block_table[span], range(length), rows.float())
    # The parameters are made up, because the result is cached for all models of this shape.
    angles = noise(3 * size, layer.rotary.cos_sin_cache.shape[1] // 2)
    layer = CompressorParams(
        *(CacheLayer(0, 0), CacheLayer(1, 0), layer.overlap, noise(*layer.bias.shape)),
        norm=NormParams(1 + noise(group.num_features, scale=0.2), layer.norm.eps),
        rotary=replace(layer.rotary, cos_sin_cache=torch.cat([angles.cos(), angles.sin()], dim=1)),
    )
    reference = ReferenceOps(batch.forward_batch(source, target), torch.float32, None)
    reference.compress_kv(layer, inputs, expected)
    run = partial(kernel, batch.tokens, layer, source.paged, target.paged)
    yield _case(context, run, target, expected)


def _float32_pool(layer: ScratchLayer) -> ReferencePool:
    """Returns a pool of NaN for the reference, which has the same pages but rounds nothing."""
    group = layer.pool.group
    plain = replace(group, dtype="float32", width=group.num_features, codec_id="")
    pool = ReferencePool(plain, len(layer.paged.memory), layer.pool.device)
    pool.rows.fill_(torch.nan)
    return pool


def _case(
    context: TrialContext, write: Callable[[], None], target: ScratchLayer, expected: ReferencePool
) -> Case:
    """The rows that `expected` has must be close to it, and the others must stay unwritten."""
    group, is_written = target.pool.group, ~expected.rows[0, 0, 0, :, 0].isnan()
    exact = expected.rows[0, 0, 0, is_written]
    rounded = decode_rows(encode_rows(exact, group), group)
    exact = hadamard(exact, group.num_features) if group.indexer_codec else exact
    allowed = QUANTIZATION_TOLERANCE * (rounded - exact).norm(dim=1)
    allowed += matmul_tolerance(context.dtype) * exact.norm(dim=1)

    def run() -> Tensor:
        write()
        return target.pool.memory.view(torch.uint8).view(torch.int8)

    def error(_: Tensor) -> float:
        rows = target.read_all()
        if (rows[~is_written].view(torch.uint8) != UNWRITTEN_BYTE).any():
            return float("inf")
        return float(((decode_rows(rows[is_written], group) - exact).norm(dim=1) / allowed).max())

    return Case("prompts, decode tokens and padding", run, error, target.clear, in_graph=True)
