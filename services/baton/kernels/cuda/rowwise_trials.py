"""The trials of the small operations between matmuls, each of which has only one kernel.

Norm weights and other parameters are random, so that a result holds for every model of its shape.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from baton.kernels.cuda import elementwise, hyper_connections
from baton.kernels.cuda.attention.rope import apply_rope
from baton.kernels.cuda.linear import per_head_linear
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import (
    Candidate,
    Case,
    Noise,
    Trial,
    matmul_tolerance,
    rounding_tolerance,
    within,
    within_row_max,
)
from baton.kernels.params import SWIGLU, NormParams
from baton.kernels.reference import rowwise as reference

_NUM_ROWS = 5  # not a multiple of any tile

# A function that runs the kernel on random inputs, and the reference's result for them.
Problem = tuple[Callable[[], Tensor], Tensor]
MakeProblem = Callable[[Noise], Problem]


def check_rowwise_kernels(context: TrialContext) -> None:
    """Raises `StartupError` if a kernel that the model uses differs from the reference."""
    if not context.selector.runs_trials:
        return
    dtype = str(context.dtype).removeprefix("torch.")
    for operation, shape, make_problem in _problems(context):

        def cases(kernel: None, make_problem: MakeProblem = make_problem) -> Iterator[Case]:
            run, expected = make_problem(Noise(context.device, context.dtype))
            error = within(expected, **rounding_tolerance(run().dtype))
            yield Case("random rows", run, error, is_timed=True)

        context.choose(Trial(operation, f"{shape}, {dtype}", [Candidate("triton", None)], cases))
    for call in context.trace.calls["per_head_linear"]:
        shape = "{} x {} x {}, {}".format(*call.weight.shape, dtype)
        cublas = Candidate("torch", None, is_deterministic=False)
        per_head_cases = partial(_per_head_cases, context, call.weight.shape)
        context.choose(Trial("per_head_linear", shape, [cublas], per_head_cases))


def _per_head_cases(context: TrialContext, shape: tuple[int, ...], kernel: None) -> Iterator[Case]:
    """Includes a single row, whose strides are ambiguous and for which cuBLAS has other kernels."""
    noise, (num_heads, _, in_dim) = Noise(context.device, context.dtype), shape
    matrices = noise(*shape, scale=in_dim**-0.5)
    for count in 1, _NUM_ROWS:
        x = noise(count, num_heads, in_dim)
        expected = torch.einsum("thi,hoi->tho", x.float(), matrices.float()).flatten(1)
        error = within_row_max(expected, matmul_tolerance(context.dtype))
        run = partial(per_head_linear, x.flatten(1), matrices)
        yield Case(f"{count} rows", run, error, is_timed=True)


def _problems(context: TrialContext) -> Iterator[tuple[str, str, MakeProblem]]:
    """Yields the operation, the shape and the problem of each call that the model makes."""
    calls = context.trace.calls
    for call in calls["embed"]:
        if isinstance(table := call.table.weight, Tensor):
            yield "embed", "{} x {}".format(*table.shape), partial(_embed, table)
    for name in "linear", "linear_float32", "gate_up_glu", "rms_norm", "layer_norm":
        for call in calls[name]:
            if call.norm:
                heads = getattr(call, "heads", 1)
                has_residual = name == "rms_norm" and call.residual is not None
                shape = f"{heads} x {call.x.width // heads}{', residual' * has_residual}"
                problem = partial(_norm, call, heads, has_residual, name == "layer_norm")
                yield "layer_norm" if name == "layer_norm" else "rms_norm", shape, problem
    for call in calls["gate_up_glu"]:
        glu, width = call.glu, call.weight.shape[0] // 2
        kind = "SwiGLU" if glu == SWIGLU else ", ".join(map(str, vars(glu).values()))
        yield "glu", f"{width}, {kind}", partial(_glu, call, width)
    for call in calls["activate"]:
        yield "activate", f"{call.x.width}, {call.activation}", partial(_activate, call)
    for call in calls["gate"]:
        shape = f"{call.x.width} by {call.gate.width}, {call.activation}"
        yield "gate", shape, partial(_gate, call)
    for call in calls["soft_cap"]:
        yield "soft_cap", f"{call.logits.width}, cap {call.cap}", partial(_soft_cap, call)
    for call in calls["split"]:
        yield "split", f"{call.heads} x {list(call.widths)}", partial(_split, call)
    for call in calls["apply_rope"]:
        rope, rotary_dim = call.rope, call.rope.cos_sin_cache.shape[1]
        shape = f"{call.x.width // rope.head_dim} x {rope.head_dim}, {rotary_dim} at {rope.offset}"
        shape += ", interleaved" * rope.interleaved + ", inverse" * rope.inverse
        yield "rope", shape, partial(_rope, call)
    for name in "hyper_read", "hyper_write":
        for call in calls[name]:
            shape = f"{call.streams.width} in {call.layer.num_streams}, mix {call.mix.width}"
            shape += f", {call.layer.sinkhorn_iterations} iterations"
            yield name, shape, partial(_hyper_connections, call)


def _rows(noise: Noise, traced: SimpleNamespace) -> Tensor:
    return noise(_NUM_ROWS, traced.width, dtype=torch.float32 if traced.is_float32 else None)


def _embed(table: Tensor, noise: Noise) -> Problem:
    """Looks up the first and the last row of a shard, and the tokens on either side of it."""
    first, last = 7, 7 + len(table) - 1
    tokens = torch.tensor([first, last, first - 1, last + 1], dtype=torch.int32).to(table.device)
    expected = torch.cat([table[:1], table[-1:], table.new_zeros(2, table.shape[1])])
    return partial(elementwise.embed, tokens, table, first), expected


def _norm(
    call: SimpleNamespace, heads: int, has_residual: bool, is_centered: bool, noise: Noise
) -> Problem:
    x, (weight, bias) = _rows(noise, call.x), noise(2, call.x.width, dtype=torch.float32)
    norm = NormParams(weight.clone(), call.norm.eps)
    if is_centered:
        expected = torch.layer_norm(x.float(), weight.shape, weight, bias, norm.eps)
        return partial(elementwise.layer_norm, x, norm, bias.clone()), expected
    residual = _rows(noise, call.x) if has_residual else None
    expected = reference.rms_norm(x.float(), norm, heads) + (0 if residual is None else residual)
    return partial(elementwise.rms_norm_per_head, x, norm, heads, residual), expected


def _glu(call: SimpleNamespace, width: int, noise: Noise) -> Problem:
    gate_up = noise(_NUM_ROWS, 2 * width)
    kernel = elementwise.swiglu if call.glu == SWIGLU else partial(elementwise.glu, glu=call.glu)
    gate, up = gate_up.float().chunk(2, dim=1)
    return partial(kernel, gate_up), reference.gated(gate, up, call.glu)


def _activate(call: SimpleNamespace, noise: Noise) -> Problem:
    x = _rows(noise, call.x)
    expected = reference.ACTIVATIONS[call.activation](x.float())
    return partial(elementwise.activation_of, x, call.activation), expected


def _gate(call: SimpleNamespace, noise: Noise) -> Problem:
    x, gate = _rows(noise, call.x), _rows(noise, call.gate)
    expected = x * reference.ACTIVATIONS[call.activation](gate.float())
    return partial(elementwise.gate, x, gate, call.activation), expected


def _soft_cap(call: SimpleNamespace, noise: Noise) -> Problem:
    """Keeps the logits away from 0, where the result is a difference of two larger numbers."""
    logits = _rows(noise, call.logits)
    logits = (logits + logits.sign() / 4) * call.cap
    return partial(elementwise.soft_cap, logits, call.cap), call.cap * (logits / call.cap).tanh()


def _split(call: SimpleNamespace, noise: Noise) -> Problem:
    x = _rows(noise, call.x)
    return lambda: elementwise.concat(elementwise.split(x, call.widths, call.heads), call.heads), x


def _rope(call: SimpleNamespace, noise: Noise) -> Problem:
    x, last = _rows(noise, call.x), len(call.rope.cos_sin_cache) - 1
    positions = torch.arange(_NUM_ROWS, device=x.device) * last // (_NUM_ROWS - 1)
    expected = reference.apply_rope(x.float(), positions, call.rope)
    return partial(apply_rope, x, positions.int(), call.rope), expected


def _hyper_connections(call: SimpleNamespace, noise: Noise) -> Problem:
    streams, mix = _rows(noise, call.streams), _rows(noise, call.mix)
    scale, bias = (noise(len(call.layer.scale), dtype=torch.float32) for _ in range(2))
    layer = replace(call.layer, scale=scale, bias=bias)
    if not hasattr(call, "x"):
        expected = reference.hyper_read(streams.float(), mix, layer)
        return partial(hyper_connections.read, streams, mix, layer), expected
    x = _rows(noise, call.x)
    expected = reference.hyper_write(streams.float(), mix, x.float(), layer)
    return partial(hyper_connections.write, streams, mix, x, layer), expected
