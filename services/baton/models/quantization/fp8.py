"""`Fp8Format`, which reads FP8 matrices with a scale for each block or for each output channel."""

from dataclasses import dataclass

import torch

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.quantized import WeightLayout
from baton.models.loading.tensors import FLOAT_DTYPES
from baton.models.quantization.format import StoredModule, StoredSlice, WeightEncoding
from baton_common.errors import StartupError

FP8_DTYPE = "F8_E4M3"
FP8_BY_BLOCK = WeightEncoding(WeightLayout("fp8", FP8_BLOCK_SIZE), FP8_BLOCK_SIZE)
FP8_BY_ROW = WeightEncoding(WeightLayout("fp8", None))
_SCALE_DTYPES = *FLOAT_DTYPES, "F8_E8M0", "U8"  # F8_E8M0 and U8 hold only an exponent


@dataclass(frozen=True)
class Fp8Format:
    """E4M3 codes in `weight`, with scales that are read as float32."""

    encoding: WeightEncoding
    scale_name: str

    def check(self, module: StoredModule) -> None:
        module.check("weight", module.shape, [FP8_DTYPE])
        module.check(self.scale_name, self.encoding.scale_shape(module.shape), _SCALE_DTYPES)

    def read(self, module: StoredModule, rows: range, columns: range) -> StoredSlice:
        codes = module.read("weight", rows, columns).view(torch.uint8)
        if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
            raise StartupError(f"the tensor {module.name}.weight is damaged: it holds NaN")
        stored = module.read(
            self.scale_name, *self.encoding.scale_slice(module.shape, rows, columns)
        )
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e8m0fnu)
        scales = stored.to(torch.float32, copy=True)
        if not (scales.isfinite() & (scales >= 0)).all():
            raise StartupError(
                f"the tensor {module.name}.{self.scale_name} is damaged: "
                "a scale is negative or not finite"
            )
        return StoredSlice(codes, scales)
