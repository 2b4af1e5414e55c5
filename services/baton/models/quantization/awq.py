"""AWQ checkpoints in the GEMM layout, as AutoAWQ writes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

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
    word_range,
)

_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble that holds each of a word's eight outputs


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
        stored = module.read("qweight", columns, words)
        even, odd = stored[0::2].T.contiguous(), stored[1::2].T.contiguous()
        codes = torch.empty(len(words), len(_NIBBLES), len(columns) // 2, dtype=torch.uint8)
        for output, nibble in enumerate(_NIBBLES):
            codes[:, output] = (even >> 4 * nibble & 0xF) | (odd >> 4 * nibble & 0xF) << 4
        zeros = unpack_words(module.read("qzeros", groups, words), 4)
        zeros = zeros.unflatten(1, (-1, len(_NIBBLES)))[..., _NIBBLES].flatten(1).T.contiguous()
        scales = valid_scales(module, "scales", module.read("scales", groups, rows).T, encoding)
        return StoredSlice(codes.flatten(0, 1)[: len(rows)], scales, zeros[: len(rows)])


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
