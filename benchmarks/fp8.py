"""Times the GPU's matmuls with FP8 weights, at more shapes than `quantized_weights` does."""

from dataclasses import replace

from baton.kernels.params import MoERouting
from benchmarks import quantized_weights, roofline

REAL = replace(
    quantized_weights.REAL,
    formats=("fp8", "fp8-row"),
    matrices={
        "V3 output": (7168, 16384),
        "8B gate and up": (28672, 4096),
        "8B output": (4096, 4096),
    },
    mixtures={
        "V3, 32 experts": (MoERouting(32, 8), 7168, 2048),
        "Qwen3.5-35B": (MoERouting(256, 8), 2048, 512),
    },
    rows=(1, 16, 64, 256, 512, 2048, 8192),
)
REHEARSAL = replace(quantized_weights.REHEARSAL, formats=("fp8",))

if __name__ == "__main__":
    roofline.command(quantized_weights.QuantizedCases, REAL, REHEARSAL, gigabytes=10)()
