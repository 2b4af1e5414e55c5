"""The layout of quantized weights on the GPU, and the Triton functions that decode it.

A 16-bit *word* holds two 8-bit or four 4-bit codes, so that Triton moves the weights as it would
move 16-bit operands. Each row is cut into *stripes* of consecutive columns, and each stripe into
one *slice* for each code of a word. A stripe's word i holds column i of every slice, with the first
slice in its lowest bits. No slice straddles two scale groups.

The codes are converted with integer instructions. This needs no FP8 or FP4 hardware, and on Hopper
it is faster than the conversion instructions, which would not keep up with the memory bandwidth.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.cuda.launch import INTERPRETED, cdiv, next_pow2
from baton.kernels.quantized import (
    ELEMENT_BITS,
    Element,
    QuantizedWeight,
    pack_nibbles,
    unpack_nibbles,
)
from baton_common.errors import StartupError

MAX_BLOCK_K = 128  # the most columns that a kernel takes at a time
_MIN_SLICE, _MAX_SLICE = 16, 32  # `tl.dot` takes no fewer than 16 columns
# Kernels read these scales as bytes, because Triton has neither type before Ada.
_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}
_HAS_PTX = tl.constexpr(not INTERPRETED)


@dataclass(frozen=True)
class WordLayout:
    """Where a matrix's codes and scales are. Kernels take it as one constexpr.

    The fields that `QuantizedWeight` also has mean the same here.
    """

    element: Element
    in_features: int
    group_size: int  # `MAX_BLOCK_K` if there is only one group
    num_groups: int
    block_rows: int
    column_offset: int
    byte_scales: str | None  # "e4m3" or "e8m0", or None if the scales are wider floats
    allows_fp4_activations: bool = False

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def num_slices(self) -> int:
        return 16 // self.bits

    @property
    def scale_run(self) -> int:
        """A power of two such that each aligned run of this many columns has one scale."""
        return math.gcd(self.group_size, MAX_BLOCK_K)

    @property
    def slice_width(self) -> int:
        """The columns in a slice, which are also the words in a stripe."""
        return min(self.scale_run, _MAX_SLICE)

    @property
    def stripe_width(self) -> int:
        return self.num_slices * self.slice_width

    @property
    def row_words(self) -> int:
        """The words in a row, which is padded at both ends to align stripes with groups."""
        stripe = self.stripe_width
        return cdiv(self.column_offset % stripe + self.in_features, stripe) * self.slice_width

    def block_k(self, wanted: int) -> int:
        """Returns the columns for one step of a matmul: one stripe, or several with one scale."""
        return max(self.stripe_width, min(wanted, self.scale_run, next_pow2(self.in_features)))

    def num_steps(self, block_k: int) -> int:
        """Returns the number of steps that cover a row, if they are aligned with the groups."""
        return cdiv(self.column_offset % block_k + self.in_features, block_k)


@dataclass(frozen=True)
class CudaQuantizedWeight:
    """A `QuantizedWeight` in the kernels' layout. Each tensor may have a first axis of experts."""

    layout: WordLayout
    words: Tensor  # [out_features, layout.row_words] int16
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.layout.in_features

    @property
    def kernel_args(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.words, self.scales, self.zeros, self.row_scales

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.kernel_args if each is not None)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "CudaQuantizedWeight":
        """Returns a weight in which `change` has been applied to each tensor."""
        zeros, row_scales = (
            None if each is None else change(each) for each in (self.zeros, self.row_scales)
        )
        words, scales = change(self.words), change(self.scales)
        return CudaQuantizedWeight(self.layout, words, scales, zeros, row_scales)


def pack_quantized(weight: QuantizedWeight, device: torch.device) -> CudaQuantizedWeight:
    """Copies `weight` to the device, and arranges its codes in words."""
    layout = WordLayout(
        element=weight.element,
        in_features=weight.shape[-1],
        group_size=weight.layout.group_size or MAX_BLOCK_K,
        num_groups=weight.scales.shape[-1],
        block_rows=weight.block_rows,
        column_offset=weight.column_offset,
        byte_scales=_BYTE_SCALES.get(weight.scales.dtype),
        allows_fp4_activations=weight.allows_fp4_activations,
    )
    if layout.slice_width < _MIN_SLICE:
        raise StartupError(
            f"the CUDA backend needs a group_size that is a multiple of {_MIN_SLICE}, "
            f"but this checkpoint's is {layout.group_size}"
        )
    weight, stripe = weight.copy_to(device), layout.stripe_width
    codes = unpack_nibbles(weight.codes) if weight.bits == 4 else weight.codes
    end = layout.column_offset + layout.in_features
    codes = pad(codes, (layout.column_offset % stripe, -end % stripe))
    codes = torch.unflatten(codes, -1, (-1, layout.num_slices, layout.slice_width)).mT.flatten(-3)
    words = (pack_nibbles(codes) if weight.bits == 4 else codes).view(torch.int16)
    scales = weight.scales.view(torch.uint8) if layout.byte_scales else weight.scales
    return CudaQuantizedWeight(layout, words, scales, weight.zeros, weight.row_scales)


def unpack_quantized(weight: CudaQuantizedWeight) -> QuantizedWeight:
    """Reverses `pack_quantized`, on the weight's device and for any first axis of experts.

    The result shares the scales. Its new codes take temporaries of up to four times their size.
    """
    layout = weight.layout
    codes = weight.words.view(torch.uint8)
    codes = unpack_nibbles(codes) if layout.bits == 4 else codes
    codes = torch.unflatten(codes, -1, (-1, layout.slice_width, layout.num_slices)).mT.flatten(-3)
    codes = codes.narrow(-1, layout.column_offset % layout.stripe_width, layout.in_features)
    scale_dtypes = {name: dtype for dtype, name in _BYTE_SCALES.items()}
    return QuantizedWeight(
        layout.element,
        (pack_nibbles(codes) if layout.bits == 4 else codes).contiguous(),
        weight.scales.view(scale_dtypes.get(layout.byte_scales or "", weight.scales.dtype)),
        layout.group_size if layout.num_groups > 1 else layout.in_features,
        layout.block_rows,
        layout.column_offset,
        weight.zeros,
        weight.row_scales,
        layout.allows_fp4_activations,
    )


@triton.constexpr_function
def conversion_ptx(element: str, index: int, is_bfloat16: bool) -> str:
    """Returns the PTX that converts code `index` of the two words in $1 to 16-bit floats in $0.

    A float code is shifted until its mantissa is at the top of the wider mantissa. A multiplication
    then corrects the exponent bias, even for subnormal codes. An integer code becomes the mantissa
    of a float whose last bit is worth 1, from which an addition removes the rest.
    """
    kind, mantissa, bias = ("bf16", 7, 127) if is_bfloat16 else ("f16", 10, 15)
    bits, sign = 4 if element in ("int4", "fp4") else 8, 0x8000
    one, whole = bias << mantissa, bias + mantissa << mantissa  # 1 and 2 ** mantissa
    twice = 0x10001  # repeats a constant for both words
    if element == "fp8":
        factor, addend = 2 * bias - 7 << mantissa, sign
        steps = [
            f"prmt.b32 a, $1, 0, {0xA280 + 0x1111 * index:#x}",  # sign-extends the bytes
            f"shl.b32 a, a, {mantissa - 3}",
            f"and.b32 a, a, {(sign | 0x7F << mantissa - 3) * twice:#x}",
        ]
    elif element == "fp4":
        factor, addend = 2 * bias - 1 << mantissa, sign
        steps = [
            f"shl.b32 b, $1, {12 - 4 * index}",
            f"shr.b32 a, b, {13 - mantissa}",
            f"and.b32 a, a, {(7 << mantissa - 1) * twice:#x}",
            f"and.b32 b, b, {sign * twice:#x}",
            "or.b32 a, a, b",
        ]
    else:
        factor, addend = one, sign | whole | 1 << bits - 1
        steps = [
            f"shr.b32 b, $1, {bits * index}",
            f"and.b32 a, b, {((1 << min(bits, mantissa)) - 1) * twice:#x}",
            f"or.b32 a, a, {whole * twice:#x}",
        ]
    steps.append(f"mov.b32 factor, {factor * twice:#x}")
    if bits > mantissa and element == "int8":
        # The code's top bit does not fit in a bfloat16. It selects an addend of -128 or -256.
        steps += f"and.b32 b, b, {0x80 * twice:#x}", f"xor.b32 b, b, {addend * twice:#x}"
    else:
        steps.append(f"mov.b32 b, {addend * twice:#x}")
    return f"{{ .reg .b32 a, b, factor; {'; '.join(steps)}; fma.rn.{kind}x2 $0, a, factor, b; }}"


@triton.jit
def decode_slice(
    words: tl.tensor, INDEX: tl.constexpr, ELEMENT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Converts code `INDEX` of each word, taking an integer's zero point to be `2 ** (bits - 1)`.

    Every dtype holds every result exactly. The interpreter returns float32 for any `DTYPE`.
    """
    if _HAS_PTX and not DTYPE.is_fp32():
        PTX: tl.constexpr = conversion_ptx(ELEMENT, INDEX, DTYPE.is_bf16())
        values = tl.inline_asm_elementwise(PTX, "=r,r", [words], DTYPE.value, True, 2)
    elif ELEMENT == "fp8":
        values = decode_high_byte(words << 8 - 8 * INDEX)
    elif ELEMENT == "fp4":
        halves = (words << 12 - 4 * INDEX >> 3 & -0x7200).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 2**14
    elif ELEMENT == "int8":
        values = (words >> 8 * INDEX & 0xFF).to(tl.float32) - 128
    else:
        tl.static_assert(ELEMENT == "int4")
        values = (words >> 4 * INDEX & 0xF).to(tl.float32) - 8
    return values


@triton.jit
def decode_high_byte(words: tl.tensor) -> tl.tensor:
    """Converts the E4M3 code in the high byte of each word to float32."""
    return ((words >> 1) & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def find_group(scale_row: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Returns the index of a scale and zero point. `column` includes the column offset.

    Padding gets the row's last group.
    """
    group = scale_row * LAYOUT.num_groups
    if LAYOUT.num_groups > 1:
        group += tl.minimum(column // LAYOUT.group_size, LAYOUT.num_groups - 1)
    return group


@triton.jit
def load_prefetched(array: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns `array[index]`, by loading the aligned 4 bytes that contain it.

    Triton prefetches no narrower load in a loop, so a matmul would wait for memory in every step.
    For a value that changes a dot's operand, a plain load is better: Triton would move that operand
    through shared memory again.

    The array must start at a multiple of 4 bytes, as all allocations do. Up to 3 bytes beyond its
    end are then read, and are in the same page.
    """
    BITS: tl.constexpr = array.dtype.element_ty.primitive_bitwidth
    if BITS == 32:
        values = tl.load(array + index)
    else:
        wide = tl.load(array.to(tl.pointer_type(tl.int32)) + (index >> 16 // BITS))
        wide >>= (index.to(tl.int32) * BITS) & 31
        bits = wide.to(tl.int8 if BITS == 8 else tl.int16)
        values = bits.to(array.dtype.element_ty, bitcast=True)
    return values


@triton.jit
def decode_scales(stored: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Converts scales to float32."""
    if LAYOUT.byte_scales == "e4m3":
        values = decode_high_byte(stored.to(tl.int16) << 8)
    elif LAYOUT.byte_scales == "e8m0":  # the code 0 is 2 ** -127, which is subnormal
        values = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def load_zero_offsets(zeros: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Loads zero points, less the `2 ** (bits - 1)` that `decode_slice` has already subtracted."""
    return tl.load(zeros).to(tl.float32) - 2 ** (LAYOUT.bits - 1)
