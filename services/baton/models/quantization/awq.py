"""AWQ checkpoints in the GEMM layout, as AutoAWQ writes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from baton.models.loading.tensors import FLOAT_DTYPES
from baton.models.quantization.format import StoredModule, StoredSlice, WeightEncoding
from baton.models.quantization.rules import (
    LINEAR_MODULES,
    FormatRule,
    name_part_patterns,
    one_of,
    parse_group_size,
    pattern_rule,
    refuse,
)
from baton.models.quantization.scales import valid_scales, with_stored_scale_dtype
from baton.models.quantization.words import (
    WORD_DTYPES,
    integer_encoding,
    num_words,
    unpack_words,
    word_bytes,
    word_range,
)

_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble that holds each of a word's eight outputs
_LOW_NIBBLES = 0x0F0F0F0F


@dataclass(frozen=True)
class AwqFormat:
    """4-bit codes in `qweight`, `[in, out / 8]`, with `qzeros` and `scales` by group and output."""

    encoding: WeightEncoding
    scale_name: str = "scales"

    def as_stored(self, module: StoredModule) -> Self | None:
        encoding = with_stored_scale_dtype(self.encoding, module, "scales")
        return type(self)(encoding) if module.header("qweight") else None

    def check(self, module: StoredModule) -> None:
        outputs, groups = self.encoding.scale_shape(module.shape)
        module.check("qweight", (module.shape[1], num_words(outputs, 4)), WORD_DTYPES)
        module.check("qzeros", (groups, num_words(outputs, 4)), WORD_DTYPES)
        module.check("scales", (groups, outputs), FLOAT_DTYPES)

    def read(self, module: StoredModule, rows: range, columns: range) -> StoredSlice:
        encoding, words = self.encoding, word_range(rows, 4)
        _, groups = encoding.scale_slice(module.shape, rows, columns)
        codes = _codes_by_output(module.read("qweight", columns, words))
        zeros = unpack_words(module.read("qzeros", groups, words), 4)
        zeros = zeros.reshape(len(groups), len(words), -1)[..., _NIBBLES].flatten(1).T.contiguous()
        scales = valid_scales(module, "scales", module.read("scales", groups, rows).T, encoding)
        return StoredSlice(codes[: len(rows)], scales, zeros[: len(rows)])


def _codes_by_output(qweight: Tensor) -> Tensor:
    """Converts words of eight outputs, `[in, out / 8]`, to bytes of two inputs, `[out, in / 2]`."""
    words = qweight.contiguous().T.contiguous()  # torch transposes a contiguous matrix in tiles
    even, odd = words[:, 0::2], words[:, 1::2]
    # Byte b of `pairs[h]` holds nibble `2 * b + h` of an even input and of the odd one after it.
    pairs = [(even >> by & _LOW_NIBBLES) | (odd >> by & _LOW_NIBBLES) << 4 for by in (0, 4)]
    codes = torch.empty(len(words), len(_NIBBLES), even.shape[1], dtype=torch.uint8)
    for output, nibble in enumerate(_NIBBLES):
        codes[:, output] = word_bytes(pairs[nibble % 2])[:, nibble // 2 :: 4]
    return codes.flatten(0, 1)


def parse_awq(raw: Mapping[str, Any]) -> list[FormatRule]:
    for key in ("bits", "w_bit"):
        one_of("awq", raw, key, [4])
    for key in ("version", "format", "checkpoint_format"):
        one_of("awq", raw, key, ["gemm", "GEMM"])
    if raw.get("backend") == "llm-awq":  # its files have another layout, whatever the version
        refuse("awq", "backend llm-awq")
    size = parse_group_size("awq", raw.get("group_size", raw.get("q_group_size", 128)))
    # The GEMM layout has zero points even if `zero_point` is false.
    stored_as = AwqFormat(integer_encoding(4, size, torch.float16, has_zeros=True))
    skipped = ["lm_head$", *name_part_patterns(raw.get("modules_to_not_convert"))]
    return [pattern_rule(None, skipped), pattern_rule(stored_as, [LINEAR_MODULES])]
