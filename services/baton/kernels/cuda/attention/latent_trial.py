"""Chooses the kernels of latent attention with a window, a selection, two sources or HiSparse.

These kernels treat every token alike, whether it is a decode's or a prompt's. What decides their
speed is whether a step has enough tokens to fill the GPU, or needs a kernel that splits the keys.
A layer therefore has one trial for steps with few tokens, and one for steps with many.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from baton.kernels.cuda.attention import (
    flashinfer_backend,
    flashinfer_trtllm,
    sparse_mla,
    triton_mla,
)
from baton.kernels.cuda.attention.latent_cases import (
    SCORE_SPREAD,
    ScratchSource,
    SourceShape,
    TrialSpans,
)
from baton.kernels.cuda.attention.triton_mla import MANY_TOKENS, PagedLatentSource
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.cuda.kv_cache.quantization import change_basis
from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.op_tracer import is_dense_mla
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Noise, Trial, why_not_importable
from baton.kernels.interface import LatentSource
from baton.kernels.params import CacheLayer, LatentAttentionParams

# Takes the queries, the tokens, the layer, its sources and `AttentionWorkspace.memory`.
LatentKernel = Callable[
    [Tensor, TokenMetadata, LatentAttentionParams, Sequence[PagedLatentSource], Tensor], Tensor
]

_MAX_TRTLLM_TOKENS = 65_535  # the limit of its grid


def triton_kernel(
    q: Tensor,
    tokens: TokenMetadata,
    layer: LatentAttentionParams,
    sources: Sequence[PagedLatentSource],
    workspace: Tensor,
) -> Tensor:
    """The portable `LatentKernel`, which takes every shape and every KV format."""
    if codec := sources[0].paged.codec:
        q = change_basis(q, codec, inverse=False)
    out = triton_mla.latent_attention(q, tokens, layer, sources, workspace)
    return change_basis(out, codec, inverse=True) if codec else out


@dataclass(frozen=True)
class LatentKernels:
    """The winners, by the cache layer of a call's last source and by whether tokens are many."""

    winners: Mapping[tuple[CacheLayer, bool], LatentKernel] = field(default_factory=dict)

    def for_call(self, sources: Sequence[LatentSource], num_tokens: int) -> LatentKernel:
        return self.winners.get((sources[-1].cache_layer, num_tokens >= MANY_TOKENS), triton_kernel)


def choose_latent_attention(context: TrialContext) -> LatentKernels:
    """Runs the trials of each layer, except dense MLA, which is tried as planned attention."""
    winners = {}
    for call in context.trace.calls["latent_attention"]:
        last = call.sources[-1]
        if isinstance(last.pool, CudaHiSparsePool) or not is_dense_mla(call.layer, call.sources):
            shapes = [source_shape(source) for source in call.sources]
            for has_many in {False, context.limits.max_num_tokens >= MANY_TOKENS}:
                trial = latent_trial(context, call.layer, shapes, has_many_tokens=has_many)
                winners[last.cache_layer, has_many] = context.choose(trial)
    return LatentKernels(winners)


def source_shape(source: LatentSource) -> SourceShape:
    """Describes a source of a traced call, whose selection is the indexer's parameters."""
    assert isinstance(source.pool, CudaPool)
    group, top_k = source.pool.group, source.selection and source.selection.top_k
    rows = group.num_features, group.page_rows, group.kv_codec, group.tokens_per_row
    return SourceShape(*rows, source.sliding_window, top_k)


def latent_trial(
    context: TrialContext,
    layer: LatentAttentionParams,
    shapes: Sequence[SourceShape],
    *,
    has_many_tokens: bool,
) -> Trial[LatentKernel]:
    """Describes the trial of one layer, for steps with few tokens or with many."""
    context_length = context.limits.context_length
    why_not_flash_mla = _why_not_flash_mla(context, layer, shapes)
    why_not_trtllm = _why_not_trtllm(context, layer, shapes)
    candidates: list[Candidate[LatentKernel]] = [
        Candidate(
            "flashinfer.trtllm",
            sparse_mla.TrtllmSparse(context_length),
            why_not_trtllm,
            None if why_not_trtllm else _why_trtllm_missing(context),
            is_deterministic=False,  # its source is closed, and it promises no order of sums
        ),
        Candidate(
            "flash_mla",
            sparse_mla.FlashMlaSparse(context_length),
            why_not_flash_mla,
            None if why_not_flash_mla else why_not_importable("flash_mla", "flash-mla"),
        ),
        Candidate("triton", triton_kernel),
    ]
    batches = _batches(context, has_many_tokens)
    parts = (
        f"{layer.num_heads} heads of {layer.value_dim}{'' if layer.sinks is None else ', sinks'}",
        *map(str, shapes),
        f"{str(context.dtype).removeprefix('torch.')}, contexts to {context_length}",
        "graphs" if context.max_decode_graph_size else "no graphs",
    )

    def cases(kernel: LatentKernel) -> Iterator[Case]:
        for name, spans in batches.items():
            yield latent_case(context, layer, shapes, kernel, name, spans)

    operation = f"latent attention, {'many' if has_many_tokens else 'few'} tokens"
    return Trial(operation, "; ".join(parts), candidates, cases)


def why_not_asked(context: TrialContext) -> str | None:
    """Returns the setting that rules out all libraries for attention, if it is given."""
    is_triton = context.attention_backend == "triton"
    return "--attention-backend triton was asked for" if is_triton else None


def _why_trtllm_missing(context: TrialContext) -> str | None:
    why_missing = flashinfer_backend.why_unavailable(context.device, context.dtype)
    return why_missing or flashinfer_trtllm.why_no_binaries()


def _why_no_library(
    context: TrialContext, layer: LatentAttentionParams, shapes: Sequence[SourceShape]
) -> str | None:
    width, value_dim = shapes[0].width, sparse_mla.VALUE_DIM
    if context.dtype != torch.bfloat16 or shapes[0].codec:
        return "it needs an unquantized bfloat16 cache"
    if layer.value_dim != value_dim or width - value_dim not in (0, sparse_mla.ROPE_DIM):
        return f"it has no kernel for rows of {width} with values of {layer.value_dim}"
    for shape in shapes:
        num_rows = context.limits.context_length // shape.tokens_per_row
        is_dense = shape.tokens_per_row == 1 and not (shape.top_k or shape.sliding_window)
        if is_dense or (shape.top_k or shape.sliding_window or num_rows) > sparse_mla.MAX_KEYS:
            return f"it is for sparse attention to at most {sparse_mla.MAX_KEYS} rows of a source"
    return why_not_asked(context)


def _why_not_flash_mla(
    context: TrialContext, layer: LatentAttentionParams, shapes: Sequence[SourceShape]
) -> str | None:
    if context.capability not in (90, 100, 103):
        return "it needs sm_90, sm_100 or sm_103"
    if layer.num_heads > max(sparse_mla.FLASH_MLA_HEADS):
        return f"it has no kernel for {layer.num_heads} heads"
    return _why_no_library(context, layer, shapes)


def _why_not_trtllm(
    context: TrialContext, layer: LatentAttentionParams, shapes: Sequence[SourceShape]
) -> str | None:
    if context.capability not in (100, 103):
        return "it needs sm_100 or sm_103"
    if layer.num_heads not in sparse_mla.TRTLLM_HEADS:
        return f"it has no kernel for {layer.num_heads} heads"
    if context.limits.max_num_tokens > _MAX_TRTLLM_TOKENS:
        return f"it takes at most {_MAX_TRTLLM_TOKENS} tokens in a step"
    if shapes[0].width == sparse_mla.VALUE_DIM:
        is_known = shapes[0].sliding_window == sparse_mla.V4_WINDOW
    else:
        is_known = len(shapes) == 1 and layer.sinks is None
    if not is_known:
        return "it has kernels only for the attention of DeepSeek-V3.2 and V4"
    return _why_no_library(context, layer, shapes)


def _batches(context: TrialContext, has_many_tokens: bool) -> dict[str, list[tuple[int, int]]]:
    """Returns each case's spans. On a large GPU, a long context is split for its length alone."""
    sm_count = num_sms(context.device)
    longest = context.limits.context_length
    short, medium, long = (min(size, longest) for size in (5, 24 * sm_count + 1, 64 * sm_count + 3))

    def decodes(count: int) -> list[tuple[int, int]]:
        return [(1, 1), (1, min(130, longest)), *[(1, medium)] * (count - 2)]

    # An eager step's list of slots is only as wide as its contexts, and a library picks its kernel
    # by that width.
    narrow = {"short prompts": [(short, short)]}
    if has_many_tokens:
        chunk = min(max(8 * sm_count, MANY_TOKENS), long)
        prompts = [(short, short), (1, medium), (chunk, long)]
        return {"decode": decodes(max(sm_count, MANY_TOKENS)), "prompts": prompts} | narrow
    return {
        "long decode": [(1, long)],
        "decode": decodes(min(sm_count, 23)),
        "prompts": [(short, short), (min(3, medium), medium)],
    } | narrow


def latent_case(
    context: TrialContext,
    layer: LatentAttentionParams,
    shapes: Sequence[SourceShape],
    kernel: LatentKernel,
    name: str,
    spans: Sequence[tuple[int, int]],
) -> Case:
    """Builds one call on spans of (query length, sequence length). Only decodes run in graphs."""
    device, dtype, width = context.device, context.dtype, shapes[0].width
    batch, noise = TrialSpans(spans, device, num_padding=1), Noise(device, dtype)
    scratch = [ScratchSource(shape, batch, dtype, seed) for seed, shape in enumerate(shapes)]
    if layer.sinks is not None:  # sinks of this size take a good part of the softmax
        layer = replace(layer, sinks=noise(layer.num_heads, dtype=torch.float32, scale=2) + 4)
    spread = SCORE_SPREAD / (layer.scale * width**0.5)
    q = noise(len(batch.positions), layer.num_heads * width, scale=spread)

    def expected(token: int) -> Tensor:
        keys = torch.cat([each.keys(token) for each in scratch])
        scores = q[token].view(-1, width).double() @ keys.T * layer.scale
        lse = scores.logsumexp(1)
        lse = lse if layer.sinks is None else torch.logaddexp(lse, layer.sinks.double())
        return (scores - lse[:, None]).exp() @ keys[:, : layer.value_dim]

    is_decode = all(count == 1 for count, _ in spans)
    in_graph = is_decode and context.max_decode_graph_size > 0
    tokens = batch.tokens(context.limits.context_length if in_graph else None)
    words = triton_mla.workspace_words(layer, 1, num_sms(device))
    workspace = torch.full([words], torch.nan, device=device)
    run = partial(kernel, q, tokens, layer, [each.source for each in scratch], workspace)
    is_timed = is_decode or len(q) >= MANY_TOKENS
    return Case(name, run, batch.error(expected, dtype), in_graph=in_graph, is_timed=is_timed)
