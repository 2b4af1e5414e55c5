"""GPTQ checkpoints of 4 or 8 bits, as AutoGPTQ, GPTQModel and AutoRound write them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
    require_ordered_groups,
    unpack_words,
    word_bytes,
    word_range,
)
from baton_common.errors import StartupError


@dataclass(frozen=True)
class GptqFormat:
    """Codes in `qweight`, `[in / 8, out]` at 4 bits, with `qzeros` and `scales` as AWQ has them."""

    encoding: WeightEncoding
    zero_offset: int  # `gptq` stores each zero point less 1, and `gptq_v2` stores it as it is
    scale_name: str = "scales"

    def as_stored(self, module: StoredModule) -> Self | None:
        encoding = with_stored_scale_dtype(self.encoding, module, "scales")
        return replace(self, encoding=encoding) if module.header("qweight") else None

    def check(self, module: StoredModule) -> None:
        (outputs, groups), bits = self.encoding.scale_shape(module.shape), self.encoding.layout.bits
        module.check("qweight", (num_words(module.shape[1], bits), outputs), WORD_DTYPES)
        module.check("qzeros", (groups, num_words(outputs, bits)), WORD_DTYPES)
        module.check("scales", (groups, outputs), FLOAT_DTYPES)

    def read(self, module: StoredModule, rows: range, columns: range) -> StoredSlice:
        require_ordered_groups(module, "g_idx", self.encoding)
        encoding, bits = self.encoding, self.encoding.layout.bits
        _, groups = encoding.scale_slice(module.shape, rows, columns)
        codes = word_bytes(module.read("qweight", word_range(columns, bits), rows).T)
        scales = valid_scales(module, "scales", module.read("scales", groups, rows).T, encoding)
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next one.
        offsets = sum(self.zero_offset << shift for shift in range(0, 32, bits))
        words = module.read("qzeros", groups, word_range(rows, bits)) + offsets
        zeros = unpack_words(words, bits)[:, : len(rows)]
        if encoding.layout.has_zeros:
            return StoredSlice(codes, scales, zeros.T.contiguous())
        if (zeros != 2 ** (bits - 1)).any():
            raise StartupError(
                f"the tensor {module.name}.qzeros has a zero point other than {2 ** (bits - 1)}, "
                "so it is damaged, or quantization_config has the wrong sym or checkpoint_format"
            )
        return StoredSlice(codes, scales)


def parse_gptq(raw: Mapping[str, Any]) -> list[FormatRule]:
    skipped = name_part_patterns(raw.get("modules_to_not_convert"))
    rules = [pattern_rule(None, skipped if raw.get("lm_head") else [*skipped, "lm_head$"])]
    # A key of `dynamic` is a pattern, after `-:` to skip modules or `+:` to override their keys.
    for key, overrides in (raw.get("dynamic") or {}).items():
        if key.startswith("-:"):
            rules.append(pattern_rule(None, [key.removeprefix("-:")]))
        else:
            rules.append(
                pattern_rule(_parse_format({**raw, **overrides}), [key.removeprefix("+:")])
            )
    stages = raw.get("modules_in_block_to_quantize") or []
    listed = [pattern for stage in stages for pattern in name_part_patterns(stage)]
    targets = [*listed, "lm_head$"] if listed else [LINEAR_MODULES]
    return [*rules, pattern_rule(_parse_format(raw), targets)]


def _parse_format(raw: Mapping[str, Any]) -> GptqFormat:
    key = "checkpoint_format" if raw.get("checkpoint_format") else "format"
    version = one_of("gptq", raw, key, ["gptq", "gptq_v2"])
    one_of("gptq", raw, "pack_dtype", ["int32"])
    for key in ("is_marlin_format", "adapter", "rotation"):
        if raw.get(key):
            refuse("gptq", f"{key} {raw[key]}")
    size = parse_group_size("gptq", raw.get("group_size", 128))
    # With one group or with static groups, act-order changes only how the codes were chosen.
    if raw.get("desc_act") and size and not raw.get("static_groups"):
        refuse("gptq", "desc_act (act-order) in groups")
    bits = one_of("gptq", raw, "bits", [4, 8])
    is_symmetric = one_of("gptq", raw, "sym", [True, False])
    encoding = integer_encoding(bits, size, torch.float16, has_zeros=not is_symmetric)
    return GptqFormat(encoding, zero_offset=int(version == "gptq"))
