"""Random inputs for kernels, and the tolerances for comparing results with the reference."""

import torch

from baton.kernels.cuda.trials.trial import matmul_tolerance, rounding_tolerance
from tests.support.cuda import DEVICE

DTYPES = torch.float32, torch.float16, torch.bfloat16


class Noise:
    """Returns new random values at each call, and the same sequence in every run."""

    def __init__(self):
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, dtype=torch.float32, scale=1.0):
        return (torch.randn(shape, generator=self._generator) * scale).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_rounded(found, expected):
    torch.testing.assert_close(found.float(), expected, **rounding_tolerance(found.dtype))


def assert_near(found, expected, dtype):
    """Compares matmuls whose operands were rounded to `dtype`, relative to each row's maximum."""
    size = expected.abs().amax(-1, keepdim=True) + 1e-30
    torch.testing.assert_close(
        found.float() / size, expected / size, rtol=0, atol=matmul_tolerance(dtype)
    )
