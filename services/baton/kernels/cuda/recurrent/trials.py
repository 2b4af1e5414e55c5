"""The trials of the causal convolution, Mamba2 and the gated delta rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.batch_metadata import StateBlockTable, TokenMetadata
from baton.kernels.cuda.recurrent import conv1d, flashinfer_gdn, scan
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import (
    Candidate,
    Case,
    ErrorFn,
    Noise,
    Trial,
    matmul_tolerance,
    rounding_tolerance,
    within,
    within_row_max,
)
from baton.kernels.params import Conv1dParams, RecurrenceParams
from baton.kernels.reference import recurrent as reference
from baton.kernels.reference.pool import ReferencePool, SpanCacheView

ScanKernel = Callable[
    [scan.ScanInputs, RecurrenceParams, TokenMetadata, StateBlockTable, Tensor], Tensor
]
_ConvKernel = Callable[[Tensor, Conv1dParams, TokenMetadata, StateBlockTable, Tensor], Tensor]
_Span = tuple[int, int, int]  # its tokens, its source page and its target page
# Takes a slice of the batch's tokens, and the view of one span that has just those tokens.
_Reference = Callable[[slice, list[SpanCacheView]], Tensor]

_NUM_PAGES = 8
_MAX_TIMED_TOKENS = 4096  # the reference takes a few launches for each token
_REFERENCE_TOKENS = 256  # the tokens that the reference takes at a time, which bounds its memory


@dataclass(frozen=True)
class _Batch:
    """The spans of one case. In a graph, padding spans follow them."""

    name: str
    spans: Sequence[_Span]
    padding: Sequence[int] = ()  # the tokens of each padding span
    is_timed: bool = False

    @property
    def lengths(self) -> list[int]:
        return [*(length for length, _, _ in self.spans), *self.padding]

    @property
    def num_real_tokens(self) -> int:
        return sum(length for length, _, _ in self.spans)

    def metadata(self, device: torch.device) -> tuple[TokenMetadata, StateBlockTable]:
        lengths, in_graph = self.lengths, bool(self.padding)
        starts = np.array([0, *accumulate(lengths)], np.int32)
        pages = np.array([each[1:] for each in self.spans] + [(-1, -1)] * len(self.padding))
        rows = np.arange(starts[-1])
        positions = np.where(rows < self.num_real_tokens, rows, -1)
        arrays = positions, np.repeat(np.arange(len(lengths)), lengths), starts, pages
        *tensors, table = (torch.tensor(each, dtype=torch.int32, device=device) for each in arrays)
        longest = len(rows) if in_graph and max(lengths) > 1 else max(lengths)
        tokens = TokenMetadata(tensors[0], tensors[1], tensors[2], longest, len(rows), in_graph)
        return tokens, StateBlockTable(table, None if in_graph else (starts, pages))


# Each has chains, a state from zeros, a state that is updated in place, and one that moves.
_BATCHES = (
    _Batch("decode with drafts", [(1, 3, 3), (1, -1, 0), (1, 0, 1), (1, 1, 2), (1, 4, 5)], [1, 1]),
    _Batch(
        "prompts in a graph",
        [(1, 3, 3), (65, -1, 0), (1, 0, 1), (2, 1, 2), (1, 4, 5), (3, 6, 6)],
        padding=[7, 0, 0],
    ),
)


def check_recurrent_layers(context: TrialContext) -> None:
    """Runs the trials of the convolution and of Mamba2, which have only Triton kernels."""
    for call in context.trace.calls["causal_conv1d"]:
        layer, group = call.layer, call.pool.group
        taps, width = layer.weight.shape
        shape = f"{taps} taps, {len(group.parts)} x {group.num_heads} heads, {width} wide"
        shape += f", {layer.activation}{'' if layer.bias is None else ', bias'}, {context.dtype}"
        candidates = [Candidate[_ConvKernel]("triton", conv1d.causal_conv1d)]
        cases = partial(_conv_cases, context, layer, group)
        context.choose(Trial("causal_conv1d", shape, candidates, cases))
    for call in context.trace.calls["mamba"]:
        cases = partial(_scan_cases, context, call.layer, call.pool.group, is_mamba=True)
        shape = _scan_shape(context, call.layer)
        context.choose(Trial("mamba", shape, [Candidate[ScanKernel]("triton", scan.scan)], cases))


def choose_gated_delta(context: TrialContext) -> dict[int, ScanKernel]:
    """Returns the kernel of the gated delta rule for each KV group that has such layers."""
    chosen: dict[int, ScanKernel] = {}
    for call in context.trace.calls["gated_delta"]:
        layer, capability = call.layer, context.capability
        limit = context.limits.max_num_tokens
        unsupported = flashinfer_gdn.why_unsupported(layer, context.dtype, capability, limit)
        missing = None if unsupported else flashinfer_gdn.why_missing(capability)
        candidates = [
            Candidate[ScanKernel]("flashinfer", flashinfer_gdn.gated_delta, unsupported, missing),
            Candidate[ScanKernel]("triton", scan.scan),
        ]
        cases = partial(_scan_cases, context, layer, call.pool.group, is_mamba=False)
        trial = Trial("gated_delta", _scan_shape(context, layer), candidates, cases)
        kernel = context.choose(trial)
        if kernel is flashinfer_gdn.gated_delta and layer.state.kv_group not in chosen:
            flashinfer_gdn.warm_up(layer, context.dtype, context.device)
        chosen[layer.state.kv_group] = kernel
    return chosen


def _scan_shape(context: TrialContext, layer: RecurrenceParams) -> str:
    heads = f"{layer.num_heads} heads of {layer.key_dim} x {layer.value_dim}"
    limits = "dt from {:g} to {:g}".format(*layer.dt_limits)
    tokens = f"{_num_timed_tokens(context)} tokens"
    return f"{heads}, {layer.num_key_heads} key heads, {limits}, {tokens}, {context.dtype}"


def _num_timed_tokens(context: TrialContext) -> int:
    most = _MAX_TIMED_TOKENS if context.device.type == "cuda" else 70  # the interpreter is slow
    return min(context.limits.max_num_tokens, most)


def _conv_cases(
    context: TrialContext, layer: Conv1dParams, group: KVCacheGroup, kernel: _ConvKernel
) -> Iterator[Case]:
    noise, (taps, width) = Noise(context.device), layer.weight.shape
    bias = None if layer.bias is None else noise(width)
    layer = replace(layer, weight=noise(taps, width, scale=0.5), bias=bias)

    def case(batch: _Batch) -> Case:
        x, states = noise(sum(batch.lengths), width, dtype=context.dtype), _States(group, noise)
        out, memory = states.expected(
            batch, lambda rows, span: reference.causal_conv1d(x[rows].double(), layer, span)
        )
        errors = within(out, **rounding_tolerance(context.dtype)), within(memory, atol=0)
        return states.case(batch, partial(kernel, x, layer), *errors)

    return map(case, _BATCHES)


def _scan_cases(
    context: TrialContext,
    layer: RecurrenceParams,
    group: KVCacheGroup,
    kernel: ScanKernel,
    *,
    is_mamba: bool,
) -> Iterator[Case]:
    noise, heads, dtype = Noise(context.device), layer.num_heads, context.dtype
    # The heads remember from a few tokens to a few hundred, so that a lost state shows.
    decay_rate = torch.logspace(-2, -0.5, heads, dtype=torch.float32, device=context.device)
    layer = replace(layer, decay_rate=decay_rate, dt_bias=noise(heads))
    skip = noise(heads) if is_mamba else None

    def case(batch: _Batch) -> Case:
        count, states = sum(batch.lengths), _States(group, noise)
        qk = noise(count, 2 * layer.num_key_heads * layer.key_dim, dtype=dtype)
        values = noise(count, heads * layer.value_dim, dtype=dtype)
        gates = noise(count, heads if is_mamba else 2 * heads, dtype=dtype)

        def compute(rows: slice, span: list[SpanCacheView]) -> Tensor:
            operands = qk[rows].double(), values[rows].double(), gates[rows].double()
            if skip is None:
                return reference.gated_delta(*operands, layer, span)
            return reference.mamba(*operands, layer, skip, span)

        out, memory = states.expected(batch, compute)
        # Decode keeps the state in float32, and rounds only its output.
        state_dtype = torch.float32 if max(batch.lengths) == 1 else dtype
        return states.case(
            batch,
            partial(kernel, scan.ScanInputs(qk, values, gates, skip), layer),
            within(out, atol=matmul_tolerance(dtype) * out.abs().max().float()),
            within_row_max(memory, matmul_tolerance(state_dtype)),
        )

    # As in serving, the prompt is cut for a snapshot shortly before its end.
    spans = [(1, 4, 4), (_num_timed_tokens(context), 5, 0), (8, 0, 2)]
    return map(case, [*_BATCHES, _Batch("a long prompt", spans, is_timed=True)])


class _States:
    """One layer of a pool of random states, for one case."""

    def __init__(self, group: KVCacheGroup, noise: Noise) -> None:
        self._group = group
        self._initial = noise(_NUM_PAGES, len(group.parts), group.num_heads, 1, group.width)

    def expected(self, batch: _Batch, compute: _Reference) -> tuple[Tensor, Tensor]:
        """Returns the reference's output and pool. It computes in float64, and so without TF32."""
        memory, pool = self._initial.double(), ReferencePool(self._group, 0, self._initial.device)
        pool.rows = memory.permute(2, 3, 1, 0, 4)
        outputs, start = [], 0
        for length, source, target in batch.spans:
            for offset in range(0, length, _REFERENCE_TOKENS):
                count = min(length - offset, _REFERENCE_TOKENS)
                pages = np.array([target if offset else source, target], np.int32)
                view = SpanCacheView(slice(0, count), range(count), pool, 0, pages, 0)
                outputs.append(compute(slice(start, start + count), [view]).float())
                start += count
        return torch.cat(outputs), memory

    def case(
        self,
        batch: _Batch,
        kernel: Callable[[TokenMetadata, StateBlockTable, Tensor], Tensor],
        output_error: ErrorFn,
        state_error: ErrorFn,
    ) -> Case:
        """Returns a case whose result is the real tokens' output, followed by the whole pool."""
        memory, num_tokens = self._initial.clone(), batch.num_real_tokens
        tokens, table = batch.metadata(memory.device)

        def run() -> Tensor:
            return torch.cat([kernel(tokens, table, memory)[:num_tokens].ravel(), memory.ravel()])

        def error(found: Tensor) -> float:
            out, states = found[: -memory.numel()], found[-memory.numel() :]
            errors = output_error(out.view(num_tokens, -1)), state_error(states.view_as(memory))
            return float(np.max(errors))  # unlike Python's max, this keeps a NaN

        reset = partial(memory.copy_, self._initial)
        return Case(batch.name, run, error, reset, tokens.in_graph, batch.is_timed)
