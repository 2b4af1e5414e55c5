"""Chooses the kernel of each dense matrix by a trial, and keeps the choice with the weight."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from baton.kernels.cuda import int4_matmul, quantized_matmul, scaled_matmul
from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.launch import cdiv
from baton.kernels.cuda.linear import CudaLinearWeight, Matrix, linear, linear_float32
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, unpack_quantized
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.selector import release_memory
from baton.kernels.cuda.trials.trial import (
    Candidate,
    Case,
    Noise,
    Trial,
    matmul_tolerance,
    rounding_tolerance,
    within,
)
from baton.kernels.reference.activation_quantization import ActivationFormat, round_activations

_DECODE_ROWS, _PREFILL_ROWS = (1, 64, 256), 2048  # these are timed, within the limits
# These lie just beyond a kernel's change of tile or method, and need padding.
_AWKWARD_ROWS = 17, quantized_matmul.MAX_FUSED_ROWS + 1
_DISTINCT_ROWS = 61  # larger batches repeat these, so that the reference is cheap
_MAX_RESULT = 2**25  # the most elements in a case's result
_REFERENCE_CHUNK = 2**24  # the weights that the reference holds in float32 at a time


@dataclass(frozen=True)
class LinearKernel:
    """One way to multiply with a dense weight."""

    name: str
    # Prepares a quantized weight for a library. None means that the packed weight is used as it is.
    prepare: Callable[[CudaQuantizedWeight], Matrix] | None = None
    activations: ActivationFormat | None = None  # None if they are not quantized

    def matrix_for(self, packed: Tensor | CudaQuantizedWeight) -> Matrix:
        return self.prepare(packed) if self.prepare and not isinstance(packed, Tensor) else packed


_TRITON, _CUBLAS = LinearKernel("triton"), LinearKernel("torch")


@dataclass(frozen=True)
class _Layer:
    """A matrix, and how the model uses it."""

    matrix: Tensor | CudaQuantizedWeight
    has_bias: bool
    has_residual: bool
    is_float32: bool


def choose_linear(context: TrialContext) -> None:
    """Runs the trials of all dense matrices, and prepares each for its winner."""
    calls = context.trace.calls
    for call in calls["embed"]:
        if isinstance(table := call.table.weight, CudaQuantizedWeight):
            shape = f"{_describe(table)}, {context.dtype}".replace("torch.", "")
            cases = partial(_embed_cases, context, table)
            context.choose(Trial("embed", shape, [Candidate(_TRITON.name, _TRITON)], cases))
    for call in calls["linear_float32"]:
        _choose(context, call.weight, is_float32=True)
    for call in calls["gate_up_glu"]:
        _choose(context, call.weight)
    for call in calls["linear"]:
        _choose(context, call.weight, has_residual=call.residual is not None)
    release_memory(context.device)  # the conversions' temporaries are not part of a step


def linear_candidates(
    matrix: Tensor | CudaQuantizedWeight,
    capability: int,
    dtype: torch.dtype,
    *,
    is_shared: bool = False,
) -> list[Candidate[LinearKernel]]:
    """Lists the kernels for `Ops.linear`. Their names depend only on the checkpoint's format.

    `is_shared` says that other workers use the packed weight, so a copy would double its memory.
    """
    if isinstance(matrix, Tensor):
        # Nothing could replace cuBLAS, so it is only required to be within the tolerance.
        return [Candidate(_CUBLAS.name, _CUBLAS, is_deterministic=False)]
    layout, found = matrix.layout, []
    why_no_copy = "it needs another layout than the weight cache has" if is_shared else None
    if layout.element == "int4":
        kernel = LinearKernel("torch.int4", int4_matmul.for_tinygemm)
        why = int4_matmul.why_unsupported(matrix, capability, dtype) or why_no_copy
        found.append(Candidate(kernel.name, kernel, why))
    if layout.element in ("fp8", "fp4"):
        fmt = scaled_matmul.activation_format(layout)
        why_exact = (
            "--dtype float32 never quantizes activations" if dtype == torch.float32 else None
        )
        kernel = LinearKernel(f"torch.{layout.element}", scaled_matmul.for_torch, fmt)
        why = why_exact or scaled_matmul.why_torch_unsupported(matrix, capability)
        why = why or (why_no_copy if layout.byte_scales else None)
        found.append(Candidate(kernel.name, kernel, why, quantizes_activations=True))
        if layout.element == "fp8":
            kernel = LinearKernel("flashinfer.fp8", scaled_matmul.for_flashinfer, fmt)
            why = why_exact or scaled_matmul.why_flashinfer_unsupported(matrix, capability)
            device = matrix.words.device
            missing = None if why else flashinfer_backend.why_unavailable(device, dtype)
            found.append(Candidate(kernel.name, kernel, why, missing, quantizes_activations=True))
    return [*found, Candidate(_TRITON.name, _TRITON)]


def _choose(
    context: TrialContext,
    weight: CudaLinearWeight,
    *,
    has_residual: bool = False,
    is_float32: bool = False,
) -> None:
    if weight.kernel_name:  # the model has been compiled before, or uses this weight twice
        return
    matrix, is_shared = weight.weight, context.has_shared_weights
    assert isinstance(matrix, Tensor | CudaQuantizedWeight)
    layer = _Layer(matrix, weight.bias is not None, has_residual, is_float32)
    candidates = linear_candidates(matrix, context.capability, context.dtype, is_shared=is_shared)
    if is_float32:  # logits keep their precision, and a tied embedding keeps its layout
        candidates = candidates[-1:]
    most = min(context.limits.max_num_tokens, max(1, _MAX_RESULT // matrix.shape[0]))
    decode = (min(rows, context.limits.max_num_spans, most) for rows in _DECODE_ROWS)
    timed = sorted({*decode, min(_PREFILL_ROWS, most)})
    parts = (
        _describe(matrix),
        str(context.dtype),
        "bias" * layer.has_bias,
        "residual" * has_residual,
    )
    shape = ", ".join([*filter(None, parts), f"rows {timed}"]).replace("torch.", "")
    operation = "linear_float32" if is_float32 else "linear"
    cases = partial(_matmul_cases, context, layer, timed)
    kernel = context.choose(Trial(operation, shape, candidates, cases))
    weight.weight, weight.kernel_name = kernel.matrix_for(matrix), kernel.name


def _describe(matrix: Tensor | CudaQuantizedWeight) -> str:
    size = " x ".join(map(str, matrix.shape))
    if isinstance(matrix, Tensor):
        return size
    layout = matrix.layout
    block = f"{layout.block_rows} x {layout.group_size if layout.num_groups > 1 else 'all'}"
    return "".join(
        (
            f"{size} {layout.element}",
            f", {layout.byte_scales or matrix.scales.dtype} scales by {block}",
            f" from column {layout.column_offset}" * (layout.column_offset > 0),
            ", zero points" * (matrix.zeros is not None),
            ", row scales" * (matrix.row_scales is not None),
            ", W4A4" * layout.allows_fp4_activations,
        )
    )


def _matmul_cases(
    context: TrialContext, layer: _Layer, timed: list[int], kernel: LinearKernel
) -> Iterator[Case]:
    """Yields batches of several sizes. In all but the smallest, the last row is NaN padding."""
    noise, dtype = Noise(context.device, context.dtype), context.dtype
    matrix = _with_varied_scales(layer.matrix, noise)
    outputs, inputs = matrix.shape
    x = round_activations(noise(_DISTINCT_ROWS, inputs), kernel.activations).to(dtype)
    expected = _reference(round_activations(x, kernel.activations), matrix)
    # A checkpoint may have garbage in rows that it never uses, such as its vocabulary's padding.
    is_valid = (expected.abs() < torch.finfo(dtype).max / 4).all(0)
    size = float(expected.where(is_valid, 0).abs().max())
    bias = noise(outputs, scale=size / 8) if layer.has_bias else None
    residual = noise(_DISTINCT_ROWS, outputs, scale=size / 8) if layer.has_residual else None
    for addend in (bias, residual):
        expected += 0 if addend is None else addend
    # The largest value of all rows sets the tolerance, since a row may have only one output.
    atol = matmul_tolerance(dtype) * size + torch.finfo(dtype).smallest_normal
    weight = CudaLinearWeight(kernel.matrix_for(matrix), bias)

    def error(found: Tensor) -> float:
        real = found[:-1] if len(found) > 2 else found
        errors = [
            within(expected[: len(rows), is_valid], atol=atol)(rows[:, is_valid])
            for rows in torch.split(real, _DISTINCT_ROWS)
            if is_valid.any()
        ]
        return float(torch.tensor([0, *errors]).max())  # unlike Python's max, this keeps a NaN

    for count in sorted({*timed, *(each for each in _AWKWARD_ROWS if each < timed[-1])}):
        index = torch.arange(count, device=context.device) % _DISTINCT_ROWS
        batch, reset = x[index], None
        if count > 2:
            batch[-1] = torch.nan
        run = partial(linear_float32 if layer.is_float32 else linear, batch, weight)
        if residual is not None:
            out = residual[index]
            run = partial(linear, batch, weight, out)
            reset = partial(torch.index_select, residual, 0, index, out=out)
        in_graph = context.max_decode_graph_size > 0
        yield Case(f"{count} rows", run, error, reset, in_graph, is_timed=count in timed)


def _embed_cases(
    context: TrialContext, table: CudaQuantizedWeight, kernel: LinearKernel
) -> Iterator[Case]:
    """Yields a lookup of the table's first and last rows, and of the ids on both sides of it."""
    first, vocab = 5, table.shape[0]
    ids = [first - 1, first, first + vocab - 1, first + vocab]
    tokens = torch.tensor(ids, dtype=torch.int32, device=context.device)
    step = table.layout.block_rows
    head, tail = _float_rows(table, 0, step)[0], _float_rows(table, vocab - step, vocab)[-1]
    expected = torch.stack([torch.zeros_like(head), head, tail, torch.zeros_like(head)])
    run = partial(quantized_matmul.embed, tokens, table, first, context.dtype)
    yield Case("4 tokens", run, within(expected, **rounding_tolerance(context.dtype)))


def _with_varied_scales(
    matrix: Tensor | CudaQuantizedWeight, noise: Noise
) -> Tensor | CudaQuantizedWeight:
    """Shares the model's own codes, which costs no memory, but makes all float scales differ.

    With one scale for a whole tensor, a kernel that took the wrong scale would pass, and its result
    would be cached for other checkpoints.
    """
    if isinstance(matrix, Tensor):
        return matrix

    def vary(scales: Tensor) -> Tensor:
        return noise(*scales.shape, dtype=scales.dtype).sigmoid_().add_(0.5).mul_(scales)

    if matrix.row_scales is not None:
        return replace(matrix, row_scales=vary(matrix.row_scales))
    return matrix if matrix.layout.byte_scales else replace(matrix, scales=vary(matrix.scales))


def _reference(x: Tensor, matrix: Tensor | CudaQuantizedWeight) -> Tensor:
    """Returns `x @ matrix.T` in float32, without dequantizing the whole matrix at once."""
    outputs, inputs = matrix.shape
    block_rows = 1 if isinstance(matrix, Tensor) else matrix.layout.block_rows
    step = cdiv(_REFERENCE_CHUNK, inputs * block_rows) * block_rows
    parts = [x @ _float_rows(matrix, start, start + step).T for start in range(0, outputs, step)]
    return torch.cat(parts, dim=1)


def _float_rows(matrix: Tensor | CudaQuantizedWeight, start: int, stop: int) -> Tensor:
    """Returns whole blocks of rows in float32."""
    if isinstance(matrix, Tensor):
        return matrix[start:stop].float()
    block_rows = matrix.layout.block_rows
    rows = matrix.map_tensors(lambda each: each[start:stop])
    scales = matrix.scales[start // block_rows : stop // block_rows]
    return unpack_quantized(replace(rows, scales=scales)).dequantize()
