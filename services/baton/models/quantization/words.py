"""What AWQ, GPTQ and compressed-tensors share: integer codes that are packed into int32 words."""

import torch
from torch import Tensor

from baton.kernels.quantized import Element, WeightLayout, unpack_nibbles
from baton.models.quantization.format import StoredModule, WeightEncoding
from baton_common.errors import StartupError

WORD_DTYPES = ("I32",)


def integer_encoding(
    bits: int, group_size: int | None, scale_dtype: torch.dtype, *, has_zeros: bool
) -> WeightEncoding:
    element: Element = "int4" if bits == 4 else "int8"
    return WeightEncoding(WeightLayout(element, group_size, scale_dtype, has_zeros))


def num_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // 32)


def word_range(codes: range, bits: int) -> range:
    """Returns the words that hold a range of codes, which must begin where a word does."""
    return range(num_words(codes.start, bits), num_words(codes.stop, bits))


def word_bytes(words: Tensor) -> Tensor:
    """Returns each row of words as bytes. They keep the codes' order, since words begin low."""
    if words.stride(-1) != 1:
        words = words.clone(memory_format=torch.contiguous_format)
    return words.view(torch.uint8)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Returns each row of words as one uint8 for each code."""
    return unpack_nibbles(word_bytes(words)) if bits == 4 else word_bytes(words)


def require_ordered_groups(module: StoredModule, tensor: str, encoding: WeightEncoding) -> None:
    """Refuses a module whose optional `g_idx` tensor does not keep a group's columns adjacent."""
    if not module.header(tensor):
        return
    module.check(tensor, module.shape[1:], ["I32", "I64"])
    ordered = torch.arange(module.shape[1]) // encoding.group_size(module.shape)
    if (module.read(tensor) != ordered).any():
        raise StartupError(
            f"the tensor {module.name}.{tensor} reorders the groups' columns (act-order), which is "
            "not supported. Use a checkpoint that was quantized without desc_act or actorder"
        )
