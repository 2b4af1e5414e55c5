"""Triton functions that several kernels share. All but `dot` take float32."""

import triton
import triton.language as tl

from baton.kernels.cuda.launch import INTERPRETED

LOG2_E = tl.constexpr(1.4426950408889634)  # exp2 is one instruction, while exp takes five
_UPCAST_DOT = tl.constexpr(INTERPRETED)  # the interpreter cannot multiply in bfloat16


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Computes `log(1 + exp(x))`, with a series where `1 + small` would lose most digits."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Applies one of the activations in `params.Activation`."""
    if ACTIVATION == "silu":
        y = x * sigmoid(x)
    elif ACTIVATION == "sigmoid":
        y = sigmoid(x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 equals sigmoid(2 * u)
        y = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        y = tl.maximum(x, 0.0) * tl.maximum(x, 0.0)
    else:
        tl.static_assert(ACTIVATION == "relu")
        y = tl.maximum(x, 0.0)
    return y


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GLU: tl.constexpr) -> tl.tensor:
    """Combines a gate and an up projection as the `GluParams` in `GLU` define."""
    LIMIT: tl.constexpr = float(GLU.limit)
    ACTIVATION: tl.constexpr = GLU.activation
    activated = activate(GLU.alpha * tl.minimum(gate, LIMIT), ACTIVATION) * (1 / GLU.alpha)
    return activated * (tl.clamp(up, -LIMIT, LIMIT) + GLU.up_offset)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Returns `acc + left @ right` in float32, with both operands in the dtype of `right`.

    The "ieee" precision keeps float32 operands from being rounded to TF32.
    """
    left = left.to(right.dtype)
    if _UPCAST_DOT:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, acc, input_precision="ieee")
