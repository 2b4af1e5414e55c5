"""The scans of Mamba2 and of the gated delta rule.

A decode token is a single update of the state, in `_step`. Longer spans are cut into chunks, which
run on the tensor cores. With S the state before a chunk:

    u = v                                       for Mamba2 (its SSD form)
    u = solver @ (v - k_decay * (k @ S))        for the gated delta rule (its WY form)
    out = q_decay * (q @ S) + scores @ u
    S = chunk_decay * S + k.T @ (end_decay * u)

`q_decay` and `k_decay` are each token's decay since the chunk's start, `end_decay` is its decay
until the chunk's end, and `chunk_decay` is that of the whole chunk. These factors include the
normalization of q and k, or Mamba's time step. `scores` and `solver` are `[chunk, chunk]` matrices.

None of them depends on S, so `_prepare_chunks` computes them for all chunks in parallel. Then
`_scan_chunks` walks through each chain of spans, with S in registers. In the kernels, Mamba2 is the
case that has a `skip` and no `solvers`.
"""

from dataclasses import dataclass
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.batch_metadata import StateBlockTable, TokenMetadata
from baton.kernels.cuda.device_math import LOG2_E, dot, sigmoid, softplus
from baton.kernels.cuda.launch import (
    TileConfig,
    cdiv,
    compute_capability,
    dot_block,
    launch,
    next_pow2,
    num_sms,
    stages_that_fit,
)
from baton.kernels.cuda.recurrent import chains
from baton.kernels.cuda.recurrent.chains import chain_end, is_done, is_single_token, state_pages
from baton.kernels.params import RecurrenceParams

_STEP_TILE = TileConfig(1, 32)
_SCAN_TILE = TileConfig(64, 64, stages=3)
# With 64 rows or columns, Triton keeps a matmul's result in the tensor memory of sm_100 to sm_110.
# It has had races there in loops that carry a result into the next matmul, as these kernels do.
_NO_TENSOR_MEMORY_TILE = TileConfig(32, 32, warps=2, stages=3)
_FLOAT32_TILE = TileConfig(16, 32)
_KEY_BYTES = 2**14  # the budget for one chunk's keys, so wider keys give shorter chunks
_MAX_HEADS_PER_PROGRAM = 8  # the most heads that share one program's `q @ k.T`


@dataclass(frozen=True)
class ScanInputs:
    """The activations of `Ops.mamba` or, if `skip` is None, of `Ops.gated_delta`."""

    qk: Tensor  # k and then q for Mamba2; q and then k for the delta rule
    values: Tensor
    gates: Tensor  # dt for Mamba2; b and then dt for the delta rule
    skip: Tensor | None


def shape_constants(layer: RecurrenceParams) -> dict[str, int]:
    """Returns the layer's shape as constexpr arguments for the kernels."""
    heads = {"HEADS": layer.num_heads, "KEY_HEADS": layer.num_key_heads}
    return heads | {"KEY_DIM": layer.key_dim, "VALUE_DIM": layer.value_dim}


def scan(
    inputs: ScanInputs,
    layer: RecurrenceParams,
    tokens: TokenMetadata,
    table: StateBlockTable,
    memory: Tensor,
    tile: TileConfig = _STEP_TILE,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Runs the recurrence over a batch. `memory` is the layer's states in the pool."""
    out = torch.empty_like(inputs.values) if out is None else out
    is_mixed = tokens.max_query_len > 1
    if is_mixed:
        scan_chunks(inputs, layer, tokens, table, memory, out)
    columns = min(next_pow2(layer.value_dim), tile.columns)
    launch(
        _step,
        (layer.num_heads * cdiv(layer.value_dim, columns), chains.num_spans(tokens)),
        *(inputs.qk, inputs.values, inputs.gates, inputs.skip, layer.decay_rate, layer.dt_bias),
        *(out, memory, *map(float, layer.dt_limits), *chains.chain_args(tokens, table)),
        **shape_constants(layer),
        IS_MIXED=is_mixed,
        BLOCK_K=next_pow2(layer.key_dim),
        BLOCK_N=columns,
        num_warps=tile.warps,
    )
    return out


def scan_chunks(
    inputs: ScanInputs,
    layer: RecurrenceParams,
    tokens: TokenMetadata,
    table: StateBlockTable,
    memory: Tensor,
    out: Tensor,
    tile: TileConfig | None = None,
) -> None:
    """Fills `out` for all spans except single decode tokens, which `_step` handles."""
    tile = tile or _scan_tile(out)
    key_block = dot_block(layer.key_dim)
    chunk = min(tile.rows, max(16, _KEY_BYTES // (key_block * out.itemsize)))
    max_chunks = chains.num_spans(tokens) + cdiv(len(out), chunk)
    factors = out.new_empty(max_chunks, layer.num_heads, 6, chunk, dtype=torch.float32)
    scores = out.new_empty(layer.num_heads, len(out), chunk)
    solvers = torch.empty_like(scores) if inputs.skip is None else None
    shared = factors, scores, solvers, len(out), *chains.chain_args(tokens, table)
    constants = shape_constants(layer) | {"BLOCK_K": key_block, "CHUNK": chunk}

    heads_per_program = gcd(layer.num_heads // layer.num_key_heads, _MAX_HEADS_PER_PROGRAM)
    launch(
        _prepare_chunks,
        (max_chunks, layer.num_heads // heads_per_program),
        *(inputs.qk, inputs.gates, inputs.skip, layer.decay_rate, layer.dt_bias),
        *(*map(float, layer.dt_limits), tokens.span_indices, *shared),
        **constants,
        BLOCK_H=heads_per_program,
        LEVELS=chunk.bit_length() - 1,
        num_stages=1,
    )
    columns = min(tile.columns, dot_block(layer.value_dim))
    stage_bytes = chunk * (2 * key_block + 2 * chunk + 2 * columns) * out.itemsize
    # A program takes most of an SM even if it exits at once, so the grid has none for the many
    # spans that are empty or decode. Its programs loop over a list of the other chains.
    per_chain = layer.num_heads * cdiv(layer.value_dim, columns)
    parallel_chains = min(chains.num_spans(tokens), cdiv(4 * num_sms(out.device), per_chain))
    launch(
        _scan_chunks,
        (per_chain, parallel_chains),
        *(inputs.qk, inputs.values, out, memory, chains.list_long_chains(tokens, table), *shared),
        **constants,
        BLOCK_N=columns,
        STAGES=stages_that_fit(tile, stage_bytes, out.device),
        num_warps=tile.warps,
    )


def _scan_tile(out: Tensor) -> TileConfig:
    if out.dtype == torch.float32:
        return _FLOAT32_TILE
    return _NO_TENSOR_MEMORY_TILE if 100 <= compute_capability(out.device) < 120 else _SCAN_TILE


@triton.jit(do_not_specialize=chains.CHAIN_ARG_NAMES)
def _step(
    qk: tl.tensor, values: tl.tensor, gates: tl.tensor, skip: tl.tensor, decay_rate: tl.tensor,
    dt_bias: tl.tensor, out: tl.tensor, memory: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor,
    positions: tl.tensor, starts: tl.tensor, pages: tl.tensor, stride: tl.tensor, spans: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    IS_MIXED: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Advances the state token by token, over a chain in which every span has one token.

    A program holds some columns of one head's state. If the batch has longer spans (`IS_MIXED`), it
    takes only chains of a single token, and leaves the others to `_scan_chunks`.
    """
    batch = positions, starts, pages, stride, spans
    first = tl.program_id(1)
    source = state_pages(batch, first)[0]
    end = (
        first + is_single_token(batch, first).to(tl.int32) if IS_MIXED else chain_end(batch, first)
    )
    if end == first:
        return
    head = tl.program_id(0) // ((VALUE_DIM + BLOCK_N - 1) // BLOCK_N)
    block = tl.program_id(0) % ((VALUE_DIM + BLOCK_N - 1) // BLOCK_N)
    feature, column = tl.arange(0, BLOCK_K), block * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (feature < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    states = memory + (head * KEY_DIM + feature[:, None]) * VALUE_DIM + column[None, :]
    state = tl.load(states + source * (HEADS * KEY_DIM * VALUE_DIM), mask & (source >= 0), 0.0)

    for span in range(first, end):
        row = tl.load(starts + span).to(tl.int64)
        qk_ptrs = qk + (row * (2 * KEY_HEADS) + head // (HEADS // KEY_HEADS)) * KEY_DIM + feature
        k_or_q = tl.load(qk_ptrs, feature < KEY_DIM, other=0.0).to(tl.float32)
        q_or_k = tl.load(qk_ptrs + KEY_HEADS * KEY_DIM, feature < KEY_DIM, other=0.0).to(tl.float32)
        element = (row * HEADS + head) * VALUE_DIM + column
        value = tl.load(values + element, column < VALUE_DIM, other=0.0).to(tl.float32)
        gate = gates + (row if skip is not None else 2 * row + 1) * HEADS + head
        dt = softplus(tl.load(gate).to(tl.float32) + tl.load(dt_bias + head))
        dt = tl.clamp(dt, min_dt, max_dt)

        state *= tl.exp(-tl.load(decay_rate + head) * dt)
        if skip is not None:
            state += k_or_q[:, None] * (dt * value)[None, :]
            result = tl.sum(state * q_or_k[:, None], 0) + tl.load(skip + head) * value
        else:
            beta = sigmoid(tl.load(gate - HEADS).to(tl.float32))
            k_scale = tl.rsqrt(tl.sum(q_or_k * q_or_k, 0) + 1e-6)
            error = value - tl.sum(state * q_or_k[:, None], 0) * k_scale
            state += q_or_k[:, None] * (error * (beta * k_scale))[None, :]
            q_scale = tl.rsqrt((tl.sum(k_or_q * k_or_q, 0) + 1e-6) * KEY_DIM)
            result = tl.sum(state * k_or_q[:, None], 0) * q_scale
        tl.store(out + element, result.to(out.dtype.element_ty), column < VALUE_DIM)
        target = state_pages(batch, span)[1]
        tl.debug_barrier()  # several threads may share an element of a small state
        tl.store(states + target * (HEADS * KEY_DIM * VALUE_DIM), state, mask & (target >= 0))


@triton.jit(do_not_specialize=["span_indices", "num_tokens", *chains.CHAIN_ARG_NAMES])
def _prepare_chunks(
    qk: tl.tensor, gates: tl.tensor, skip: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor,
    min_dt: tl.tensor, max_dt: tl.tensor, span_indices: tl.tensor, factors: tl.tensor,
    scores: tl.tensor, solvers: tl.tensor, num_tokens: tl.tensor, positions: tl.tensor,
    starts: tl.tensor, pages: tl.tensor, stride: tl.tensor, spans: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_H: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the decay factors, `scores` and `solvers` of one chunk, for some heads."""
    # The grid must not depend on the span lengths. It has a program for the first chunk of each
    # span, and another for every CHUNK tokens of the batch. At most one later chunk can start
    # within those tokens, and it belongs to the span of the first of them.
    is_later = tl.program_id(0) >= spans
    boundary = (tl.program_id(0) - spans) * CHUNK
    span = tl.where(is_later, tl.load(span_indices + boundary, is_later, 0), tl.program_id(0))
    begin, end = tl.load(starts + span), tl.load(starts + span + 1)
    first = begin + tl.where(is_later, (boundary - begin + CHUNK - 1) // CHUNK * CHUNK, 0)
    if (first >= end) | (is_later & (first == begin)):
        return
    batch = positions, starts, pages, stride, spans
    if is_single_token(batch, span) | is_done(batch, span):
        return

    index, head_offset = tl.arange(0, CHUNK), tl.arange(0, BLOCK_H)[:, None]
    mask, first_head = first + index < end, tl.program_id(1) * BLOCK_H
    key_head = first_head // (HEADS // KEY_HEADS)
    q, k = _load_qk(qk, first, mask, key_head, skip is None, KEY_HEADS, KEY_DIM, BLOCK_K)
    head, row = first_head + head_offset, (first + index[None, :]).to(tl.int64)
    gate = gates + (row if skip is not None else 2 * row + 1) * HEADS + head
    dt = softplus(tl.load(gate, mask[None, :], 0.0).to(tl.float32) + tl.load(dt_bias + head))
    dt = tl.where(mask[None, :], tl.clamp(dt, min_dt, max_dt), 0.0)
    log_decay = tl.cumsum(dt * (tl.load(decay_rate + head) * -LOG2_E), 1)  # cumulative, in base 2
    log_total = tl.sum(tl.where(index[None, :] == CHUNK - 1, log_decay, 0.0), 1)[:, None]

    factor = _chunk_factors(factors, span, first, head, HEADS, CHUNK) + index[None, :]
    qk_dots = dot(q, tl.trans(k))
    if skip is not None:
        q_decay, end_decay, strengths = tl.exp2(log_decay), tl.exp2(log_total - log_decay) * dt, dt
    else:
        q_scale = tl.rsqrt((_norm_squared(q) + 1e-6) * KEY_DIM)
        k_scale = tl.rsqrt(_norm_squared(k) + 1e-6)
        qk_dots *= q_scale[:, None] * k_scale[None, :]
        kk_dots = dot(k, tl.trans(k)) * (k_scale[:, None] * k_scale[None, :])
        strengths = sigmoid(tl.load(gate - HEADS, mask[None, :], 0.0).to(tl.float32))
        q_decay = tl.exp2(log_decay) * q_scale[None, :]
        end_decay = tl.exp2(log_total - log_decay) * k_scale[None, :]
        tl.store(factor + 3 * CHUNK, tl.exp2(log_decay) * k_scale[None, :])
    tl.store(factor, q_decay)
    tl.store(factor + CHUNK, end_decay)
    tl.store(factor + 2 * CHUNK, tl.exp2(log_total))
    # These two go through memory, because Triton 3.6 otherwise gives the cumsum a layout that it
    # fails to compile.
    tl.store(factor + 4 * CHUNK, log_decay)
    tl.store(factor + 5 * CHUNK, strengths)
    tl.debug_barrier()

    i, j = index[:, None], index[None, :]
    for each in range(BLOCK_H):
        stored = _chunk_factors(factors, span, first, first_head + each, HEADS, CHUNK) + index
        log, strength = tl.load(stored + 4 * CHUNK), tl.load(stored + 5 * CHUNK)
        decays = tl.where(i >= j, tl.exp2(log[:, None] - log[None, :]), 0.0)
        square = ((first_head + each).to(tl.int64) * num_tokens + first) * CHUNK
        weights = qk_dots * decays
        if skip is not None:
            weights *= strength[None, :]
            weights += tl.where(i == j, tl.load(skip + first_head + each), 0.0)
        tl.store(scores + square + (i * CHUNK + j), weights.to(q.dtype), mask[:, None])
        if skip is None:
            inverse = _invert(kk_dots * decays * strength[:, None], q.dtype, LEVELS)
            solver = (inverse * strength[None, :]).to(q.dtype)
            tl.store(solvers + square + (i * CHUNK + j), solver, mask[:, None])


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Inverts the identity plus the strictly lower triangle of `lower`.

    Each iteration doubles the size of the inverted diagonal blocks. A power series would overflow
    when keys repeat. Here no entry grows beyond about 1, so float16 has enough range, and it has
    three more bits than bfloat16.
    """
    OPERAND: tl.constexpr = tl.float32 if DTYPE.is_fp32() else tl.float16
    index = tl.arange(0, lower.shape[0])
    index_xor = tl.where(index[:, None] >= index[None, :], index[:, None] ^ index[None, :], -1)
    inverse = tl.where(index_xor == 0, 1.0, tl.where(index_xor == 1, -lower, 0.0))
    negated = (-lower).to(OPERAND)
    for level in range(1, LEVELS):
        corners = tl.where(index_xor >> level == 1, negated, 0.0).to(OPERAND)
        known = inverse.to(OPERAND)
        inverse = dot(dot(known, corners), known, inverse)
    return inverse


@triton.jit(do_not_specialize=["num_tokens", *chains.CHAIN_ARG_NAMES])
def _scan_chunks(
    qk: tl.tensor, values: tl.tensor, out: tl.tensor, memory: tl.tensor, long_chains: tl.tensor,
    factors: tl.tensor, scores: tl.tensor, solvers: tl.tensor, num_tokens: tl.tensor,
    positions: tl.tensor, starts: tl.tensor, pages: tl.tensor, stride: tl.tensor, spans: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some columns of one head's state through the chunks of each of some chains.

    All matrices are transposed, so that each result is the left operand of the next dot, and stays
    in registers.
    """
    batch = positions, starts, pages, stride, spans
    STATE_SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    head = tl.program_id(0) // ((VALUE_DIM + BLOCK_N - 1) // BLOCK_N)
    block = tl.program_id(0) % ((VALUE_DIM + BLOCK_N - 1) // BLOCK_N)
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    feature, index = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, CHUNK)
    is_state = (feature < KEY_DIM) & (column < VALUE_DIM)
    states = memory + (head * KEY_DIM + feature) * VALUE_DIM + column
    IS_DELTA: tl.constexpr = solvers is not None
    key_head, cell = head // (HEADS // KEY_HEADS), index[None, :] * CHUNK + index[:, None]
    element = (index[None, :] * HEADS + head) * VALUE_DIM + column

    for chain in range(tl.program_id(1), tl.load(long_chains), tl.num_programs(1)):
        first_span = tl.load(long_chains + 1 + chain)
        source = state_pages(batch, first_span)[0]
        state = tl.load(states + source * STATE_SIZE, is_state & (source >= 0), 0.0)
        for span in range(first_span, chain_end(batch, first_span)):
            end = tl.load(starts + span + 1)
            for start in tl.range(tl.load(starts + span), end, CHUNK, num_stages=STAGES):
                first, mask = tl.cast(start, tl.int64), index < end - start
                q, k = _load_qk(qk, first, mask, key_head, IS_DELTA, KEY_HEADS, KEY_DIM, BLOCK_K)
                factor = _chunk_factors(factors, span, first, head, HEADS, CHUNK)
                square = (head.to(tl.int64) * num_tokens + first) * CHUNK
                is_value = mask[None, :] & (column < VALUE_DIM)
                u = tl.load(values + first * (HEADS * VALUE_DIM) + element, is_value, other=0.0)
                state0 = state.to(q.dtype)
                if IS_DELTA:
                    u -= dot(state0, tl.trans(k)) * tl.load(factor + 3 * CHUNK + index)[None, :]
                    u = dot(u, tl.load(solvers + square + cell, mask[None, :], other=0.0))
                result = dot(state0, tl.trans(q)) * tl.load(factor + index)[None, :]
                result = dot(u, tl.load(scores + square + cell, mask[None, :], 0.0), result)
                tl.store(out + first * (HEADS * VALUE_DIM) + element, result.to(q.dtype), is_value)
                decayed = u * tl.load(factor + CHUNK + index)[None, :]
                state = dot(decayed, k, state * tl.load(factor + 2 * CHUNK))
            target = state_pages(batch, span)[1]
            tl.store(states + target * STATE_SIZE, state, is_state & (target >= 0))


@triton.jit
def _chunk_factors(
    factors: tl.tensor,
    span: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Points to the `[6, CHUNK]` factors of the chunk that starts at token `first`.

    Their rows are `q_decay`, `end_decay`, `chunk_decay`, `k_decay`, the cumulative log decay, and
    the update's strength, which is dt for Mamba2 and beta for the delta rule.
    """
    return factors + (first // CHUNK + span).to(tl.int64) * (HEADS * 6 * CHUNK) + head * (6 * CHUNK)


@triton.jit
def _load_qk(
    qk: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    key_head: tl.tensor,
    Q_IS_FIRST: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads a chunk's q and k, each `[CHUNK, BLOCK_K]`."""
    row, feature = tl.arange(0, mask.shape[0])[:, None], tl.arange(0, BLOCK_K)[None, :]
    qk += (first.to(tl.int64) * (2 * KEY_HEADS) + key_head) * KEY_DIM
    qk_ptrs = qk + (row * (2 * KEY_HEADS * KEY_DIM) + feature)
    exists = mask[:, None] & (feature < KEY_DIM)
    q = tl.load(qk_ptrs + (0 if Q_IS_FIRST else KEY_HEADS * KEY_DIM), exists, other=0.0)
    return q, tl.load(qk_ptrs + (KEY_HEADS * KEY_DIM if Q_IS_FIRST else 0), exists, other=0.0)


@triton.jit
def _norm_squared(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
