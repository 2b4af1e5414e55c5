"""Activation functions on vectors, accurate to about the precision of float32."""

import math

from baton.kernels.cpu.compiler.jit import Fields
from baton.kernels.cpu.compiler.vector import Value, Variable
from baton.kernels.cpu.ops.common.args import ACTIVATIONS

LOG2_E = math.log2(math.e)

# Formula 7.1.26 of Abramowitz and Stegun, for the complementary error function.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def exp(x: Value) -> Value:
    return (x * LOG2_E).exp2(exact=True)


def sigmoid(x: Value) -> Value:
    return x.like(1.0) / (exp(x * -1.0) + 1.0)


def softplus(x: Value) -> Value:
    """Computes `max(x, 0) + log(1 + y)` with `y = exp(-|x|)`, by the series for the logarithm."""
    y = exp(x.min(x * -1.0))
    z = y / (y + 2.0)  # log(1 + y) is 2 * atanh(z)
    return (z * z).polynomial([2 / n for n in range(1, 16, 2)]).fma(z, x.max(0.0))


def activate(x: Value, activation: Value) -> Value:
    """Applies the function whose index in `ACTIVATIONS` is `activation`."""
    functions = {
        "silu": lambda: x * sigmoid(x),
        "sigmoid": lambda: sigmoid(x),
        "gelu": lambda: x * _normal_cdf(x),
        "gelu_tanh": lambda: x * sigmoid((x * x).fma(0.044715, 1.0) * x * math.sqrt(8 / math.pi)),
        "relu": lambda: x.max(0.0),
        "relu2": lambda: x.max(0.0) * x.max(0.0),
    }
    result = Variable(x)
    for index, name in enumerate(ACTIVATIONS):
        with x.code.when(activation.equals(index)):
            result.value = functions[name]()
    return result.value


def glu(gate: Value, up: Value, params: Fields) -> Value:
    """Combines gates and ups. `params` is a `GluParamsArgs`."""
    limit: Value = params.limit
    alpha: Value = params.alpha
    activated = activate(gate.min(limit) * alpha, params.activation) / alpha
    offset: Value = params.up_offset
    return activated * (up.min(limit).max(limit * -1.0) + offset)


def _normal_cdf(x: Value) -> Value:
    t = x.like(1.0) / x.max(x * -1.0).fma(_ERFC_SCALE / math.sqrt(2), 1.0)
    tail = t.polynomial(_ERFC_TERMS) * exp(x * x * -0.5) * 0.5
    return tail.where(x < 0.0, x.like(1.0) - tail)
