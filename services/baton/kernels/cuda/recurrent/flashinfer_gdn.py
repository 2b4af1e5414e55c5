"""The gated delta rule with FlashInfer's `chunk_gated_delta_rule` for long spans.

FlashInfer's sequences all run in parallel, so it cannot follow a chain in one call, and it needs
each state transposed. It therefore gets one call for each long span that starts a chain or follows
another such span. Triton then processes the other spans, from the states that those calls left.

With a single sequence, FlashInfer divides the tokens among the SMs if the heads cannot fill them.
It also needs only one compiled variant, whatever the batch.
"""

from importlib import import_module

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.batch_metadata import StateBlockTable, TokenMetadata
from baton.kernels.cuda.device_math import sigmoid, softplus
from baton.kernels.cuda.launch import cdiv, launch, next_pow2
from baton.kernels.cuda.recurrent import chains, scan
from baton.kernels.cuda.trials.trial import why_not_importable
from baton.kernels.interface import Ints
from baton.kernels.params import RecurrenceParams
from baton.kernels.streams import upload

MIN_SPAN_TOKENS = 2048  # for a shorter span, a call takes longer on the host than on the GPU
HEAD_DIM = 128
_MODULE = "flashinfer.gdn_prefill"  # it needs the CuTe DSL, which compiles without nvcc
_KERNELS = {9: "sm90", 10: "sm100", 12: "sm120"}  # by major compute capability
_BLOCK_TOKENS = 16


def why_unsupported(
    layer: RecurrenceParams, dtype: torch.dtype, capability: int, max_num_tokens: int
) -> str | None:
    if capability // 10 not in _KERNELS:
        return "it needs Hopper or Blackwell"
    if dtype == torch.float32:
        return "it needs a 16-bit dtype"
    if (layer.key_dim, layer.value_dim) != (HEAD_DIM, HEAD_DIM):
        return f"it needs keys and values of {HEAD_DIM}"
    if max_num_tokens < MIN_SPAN_TOKENS:
        return f"it is used only for chunks of at least {MIN_SPAN_TOKENS} tokens"
    if capability // 10 == 10 and int((torch.version.cuda or "0").partition(".")[0]) < 13:
        return "on this GPU it needs a build of torch for CUDA 13"
    return None


def why_missing(capability: int) -> str | None:
    """Returns what the user has to install on a GPU that FlashInfer supports."""
    if reason := why_not_importable(_MODULE, "cuda"):
        return reason
    name = f"chunk_gated_delta_rule_{_KERNELS[capability // 10]}"
    if getattr(import_module(_MODULE), name) is None:
        return f"FlashInfer could not import {name}; upgrade nvidia-cutlass-dsl"
    return None


def gated_delta(
    inputs: scan.ScanInputs,
    layer: RecurrenceParams,
    tokens: TokenMetadata,
    table: StateBlockTable,
    memory: Tensor,
) -> Tensor:
    """Does what `scan.scan` does. A graph's lengths are unknown, so it leaves graphs to that."""
    if tokens.in_graph or tokens.max_query_len < MIN_SPAN_TOKENS or not table.on_host:
        return scan.scan(inputs, layer, tokens, table, memory)
    starts, pages = table.on_host
    spans, remaining = _long_spans(starts, pages), pages.astype(np.int32)
    remaining[spans] = -1, chains.DONE.value
    bounds = (np.array([0, starts[span + 1] - starts[span]], np.int64) for span in spans)
    remaining_pages, *cu_seqlens = upload([remaining.ravel(), *bounds], memory.device)
    out = torch.empty_like(inputs.values)
    states = memory.view(-1, 1, layer.num_heads, HEAD_DIM, HEAD_DIM).mT
    for span, own_cu_seqlens in zip(spans, cu_seqlens, strict=True):
        rows, (source, target) = slice(*starts[span : span + 2]), pages[span].tolist()
        initial = states[source].contiguous() if source >= 0 else states.new_zeros(states.shape[1:])
        final = _run_span(inputs, rows, layer, initial, own_cu_seqlens, out)
        states[target].copy_(final)
    table = StateBlockTable(remaining_pages.view(-1, 2))
    return scan.scan(inputs, layer, tokens, table, memory, out=out)


def warm_up(layer: RecurrenceParams, dtype: torch.dtype, device: torch.device) -> None:
    """Compiles the kernels now. The worker's own warm-up has no span that is long enough."""
    qk, values, gates = (
        torch.zeros(MIN_SPAN_TOKENS, width, dtype=dtype, device=device)
        for width in (
            2 * layer.num_key_heads * HEAD_DIM,
            layer.num_heads * HEAD_DIM,
            2 * layer.num_heads,
        )
    )
    initial = torch.zeros(1, layer.num_heads, HEAD_DIM, HEAD_DIM, device=device)
    (cu_seqlens,) = upload([np.array([0, MIN_SPAN_TOKENS], np.int64)], device)
    inputs, out = scan.ScanInputs(qk, values, gates, skip=None), torch.empty_like(values)
    _run_span(inputs, slice(None), layer, initial, cu_seqlens, out)


def _run_span(
    inputs: scan.ScanInputs,
    rows: slice,
    layer: RecurrenceParams,
    initial: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
) -> Tensor:
    """Fills `out[rows]`, and returns the final state. States are `[1, heads, values, keys]`."""
    q, k, decay, beta = prepare_inputs(inputs.qk[rows], inputs.gates[rows], layer)
    final = torch.empty_like(initial)
    import_module(_MODULE).chunk_gated_delta_rule(
        *(q, k, inputs.values[rows].view(len(q), -1, HEAD_DIM), decay, beta),
        scale=HEAD_DIM**-0.5,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=cu_seqlens,
        output=out[rows].view(len(q), -1, HEAD_DIM),
        output_state=final,
        backend="flashinfer",  # in 0.7.0, "auto" can take a kernel that waits for the GPU
    )
    return final


def prepare_inputs(
    qk: Tensor, gates: Tensor, layer: RecurrenceParams
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the normalized q and k, and each token's decay factor and beta in float32.

    FlashInfer 0.7.0 ignores `use_qk_l2norm_in_kernel`, and takes no raw gates.
    """
    q, k = (qk.new_empty(len(qk), layer.num_key_heads, HEAD_DIM) for _ in range(2))
    decay, beta = (qk.new_empty(len(qk), layer.num_heads, dtype=torch.float32) for _ in range(2))
    # A slice of the gates starts at any alignment, which `_prepare_inputs` does not specialize on.
    launch(
        _prepare_inputs,
        (cdiv(len(qk), _BLOCK_TOKENS), layer.num_key_heads),
        *(qk, gates, layer.decay_rate, layer.dt_bias, q, k, decay, beta),
        *(*map(float, layer.dt_limits), len(qk)),
        HEADS=layer.num_heads,
        KEY_HEADS=layer.num_key_heads,
        DIM=HEAD_DIM,
        BLOCK_M=_BLOCK_TOKENS,
        BLOCK_H=next_pow2(layer.num_heads // layer.num_key_heads),
    )
    return q, k, decay, beta


def _long_spans(starts: Ints, pages: Ints) -> list[int]:
    """Returns the long spans whose initial state does not depend on a short one, ascending."""
    spans: list[int] = []
    for span in np.flatnonzero(np.diff(starts) >= MIN_SPAN_TOKENS).tolist():
        continues = span > 0 and pages[span, 0] == pages[span - 1, 1]
        if not continues or span - 1 in spans:
            spans.append(span)
    return spans


@triton.jit(do_not_specialize=["gates", "num_tokens"])
def _prepare_inputs(
    qk: tl.tensor, gates: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor, q: tl.tensor,
    k: tl.tensor, decay: tl.tensor, beta: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor,
    num_tokens: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """Serves some tokens of one key head, and the gates of the heads that share it."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    feature = tl.program_id(1) * DIM + tl.arange(0, DIM)[None, :]
    source, target = qk + row * (2 * KEY_HEADS * DIM) + feature, row * (KEY_HEADS * DIM) + feature
    _normalize(source, q + target, row < num_tokens)
    _normalize(source + KEY_HEADS * DIM, k + target, row < num_tokens)

    RATIO: tl.constexpr = HEADS // KEY_HEADS
    offset = tl.arange(0, BLOCK_H)[None, :]
    head, mask = tl.program_id(1) * RATIO + offset, (row < num_tokens) & (offset < RATIO)
    gate = gates + row * (2 * HEADS) + head
    tl.store(beta + row * HEADS + head, sigmoid(tl.load(gate, mask).to(tl.float32)), mask)
    raw_dt = tl.load(gate + HEADS, mask).to(tl.float32) + tl.load(dt_bias + head, offset < RATIO)
    rate, dt = (
        tl.load(decay_rate + head, offset < RATIO),
        tl.clamp(softplus(raw_dt), min_dt, max_dt),
    )
    tl.store(decay + row * HEADS + head, tl.exp(-rate * dt), mask)


@triton.jit
def _normalize(source: tl.tensor, target: tl.tensor, mask: tl.tensor) -> None:
    x = tl.load(source, mask, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    tl.store(target, x.to(target.dtype.element_ty), mask)
