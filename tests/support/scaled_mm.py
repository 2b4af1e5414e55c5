"""Stands in for the compiled FP8, FP4 and 4-bit integer matmuls of torch and FlashInfer.

Each computes from the memory that the kernel would get, and checks what the library's C++ checks.
"""

from types import SimpleNamespace

import torch
from torch._meta_registrations import meta__weight_int4pack_mm
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import ScalingType, SwizzleType
from torch.utils._python_dispatch import _disable_current_modes

from baton.kernels.quantized import FP4_VALUES

_GROUPS = {ScalingType.BlockWise1x16: 16, ScalingType.BlockWise1x32: 32}


class ScaledMatmuls:
    """Replaces the operators of a GPU with this compute capability, and counts their calls."""

    def __init__(self, monkeypatch, capability, graphs=None):
        self.capability, self.calls = capability, 0
        self._patch, self._kernel = monkeypatch, graphs.kernel if graphs else lambda call: call
        monkeypatch.setattr(torch, "_scaled_mm_v2", self._scaled_mm)
        monkeypatch.setattr(torch, "_convert_weight_to_int4pack", _convert_to_int4pack)
        monkeypatch.setattr(torch, "_weight_int4pack_mm", self._int4_mm)

    def with_flashinfer(self):
        """Also replaces the modules beneath FlashInfer's installed Python wrapper."""
        from flashinfer.gemm import gemm_base

        from baton.kernels.cuda.attention import flashinfer_backend

        patch, version = self._patch.setattr, divmod(self.capability, 10)
        module = SimpleNamespace(gemm_fp8_nt_groupwise=self._kernel(self._groupwise))
        patch(flashinfer_backend, "why_unavailable", lambda device, dtype: None)
        patch("flashinfer.utils.get_compute_capability", lambda device: version)
        # The newest FlashInfer caches these two by device, which would outlast the test.
        patch(gemm_base, "is_sm100a_supported", lambda device: version[0] == 10)
        patch(gemm_base, "is_sm12x_supported", lambda device: version[0] == 12)
        patch(gemm_base, f"get_gemm_sm{self.capability}_module", lambda: module)
        for name in ("_get_cache_buf", "_get_stream_cache_buf"):
            patch(gemm_base, name, lambda *_: torch.empty(0), raising=False)
        return self

    def _scaled_mm(self, a, b, *arguments):
        (scale_a,), (recipe_a,), swizzle_a, (scale_b,), (recipe_b,), swizzle_b = arguments[:6]
        recipes, (bias, dtype, _, fast_accum) = (recipe_a, recipe_b), arguments[6:]
        assert bias is None
        assert not fast_accum
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        assert a.shape[1] % 16 == b.shape[1] % 16 == 0
        recipe_a, recipe_b = map(ScalingType, recipes)
        is_mxfp4 = a.dtype == torch.float4_e2m1fn_x2 and recipe_a == ScalingType.BlockWise1x32
        if not is_mxfp4:  # for that, the meta kernel counts bytes where the real one counts codes
            torch.ops.aten._scaled_mm_v2(*map(_on_meta, (a, b, *arguments)))
        if recipe_a in _GROUPS:
            assert self.capability // 10 == 10 if is_mxfp4 else self.capability >= 100
            assert swizzle_a == swizzle_b == [SwizzleType.SWIZZLE_32_4_4.value]
        elif recipe_a == ScalingType.BlockWise1x128:
            assert self.capability == 90
            assert len(a) % 4 == 0
        else:
            assert self.capability >= 89

        def kernel():
            left, right = _scaled(a, scale_a, recipe_a), _scaled(b.T, scale_b, recipe_b)
            out.copy_(left @ right.T)

        out = torch.empty(len(a), b.shape[1], dtype=dtype, device=a.device)
        return self._run(kernel, out)

    def _int4_mm(self, x, tiles, group_size, pairs):
        with _disable_current_modes(), FakeTensorMode() as mode:
            fakes = [mode.from_tensor(each) for each in (x, tiles, pairs)]
            shape = meta__weight_int4pack_mm(*fakes[:2], group_size, fakes[2]).shape
        assert x.dtype == pairs.dtype == torch.bfloat16
        assert all(each.is_contiguous() for each in (x, tiles, pairs))
        assert pairs.shape == (x.shape[1] // group_size, shape[1], 2)

        def kernel():
            codes = torch.empty(shape[1], x.shape[1])
            for rows, columns, shift in _int4_places(*codes.shape):
                codes[rows, columns] = (tiles >> shift & 15).float()
            scales, offsets = pairs.float().repeat_interleave(group_size, 0).permute(2, 1, 0)
            out.copy_(x.float() @ ((codes - 8) * scales + offsets).bfloat16().float().T)

        out = x.new_empty(shape)
        return self._run(kernel, out)

    def _groupwise(self, workspace, a, b, scale_a, scale_b, out, *options):
        self.calls += 1
        (rows, inputs), outputs = a.shape, len(b)
        assert options[:4] == (1, 128, 128, "MN")
        assert rows % 4 == outputs % 128 == inputs % 128 == 0
        assert rows > 32, "FlashInfer's kernel for small batches has a race"
        assert all(each.is_contiguous() for each in (a, b, scale_a, scale_b, out))
        assert scale_a.dtype == scale_b.dtype == torch.float32
        by_row = scale_b.view(inputs // 128, outputs // 128).repeat_interleave(128, 1).T
        left = _scaled(a, scale_a.view(inputs // 128, rows).T, ScalingType.BlockWise1x128)
        out.copy_(left @ _scaled(b, by_row, ScalingType.BlockWise1x128).T)

    def _run(self, kernel, out):
        self.calls += 1
        if not out.is_meta:
            self._kernel(kernel)()
        return out


def unswizzle(flat, rows, groups):
    """Reads `[rows, groups]` scales from tiles of 128 x 4, by the formula in cuBLAS's manual."""
    assert flat.is_contiguous()
    assert len(flat) == -(-rows // 128) * 128 * -(-groups // 4) * 4
    row, group = torch.arange(rows)[:, None], torch.arange(groups)
    tile = row // 128 * -(-groups // 4) + group // 4
    return flat.cpu().float()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4]


def numbers_of(codes):
    """Returns the values of FP8 codes, or of pairs of FP4 codes."""
    if codes.dtype != torch.float4_e2m1fn_x2:
        return codes.cpu().float()
    pairs = codes.view(torch.uint8).cpu().int()
    return torch.tensor(FP4_VALUES)[torch.stack([pairs % 16, pairs // 16], 2).flatten(1)]


def _scaled(codes, scales, recipe):
    """Dequantizes an operand of `[rows, inputs]`."""
    numbers = numbers_of(codes)
    rows, inputs = numbers.shape
    if recipe in _GROUPS:
        scales = unswizzle(scales, rows, inputs // _GROUPS[recipe])
    elif recipe == ScalingType.BlockWise128x128:
        scales = scales.T[:, : inputs // 128].repeat_interleave(128, 0)
    elif recipe == ScalingType.RowWise:
        scales = scales.view(rows, 1)
    return numbers * scales.repeat_interleave(inputs // scales.shape[1], 1)


def _int4_places(outputs, inputs):
    """Yields the rows and columns whose codes are at each shift in tinygemm's int32s."""
    sizes = outputs // 8, inputs // 128, 32, 4
    tile, block, lane, word = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    first = 128 * block + 32 * word + lane % 4 * 2
    for position, offset in enumerate([0, 8, 16, 24, 1, 9, 17, 25]):
        yield 8 * tile + lane // 4, first + offset, 4 * position


def _convert_to_int4pack(pairs, inner_k_tiles):
    assert inner_k_tiles == 8
    assert pairs.is_contiguous()
    tiles = torch.ops.aten._convert_weight_to_int4pack(_on_meta(pairs), inner_k_tiles)
    if pairs.is_meta:
        return tiles
    codes = torch.stack([pairs // 16, pairs % 16], 2).flatten(1).long()
    packed = sum(
        codes[rows, columns] << shift for rows, columns, shift in _int4_places(*codes.shape)
    )
    return packed.to(tiles.dtype).view(tiles.shape)


def _on_meta(value):
    if isinstance(value, list):
        return list(map(_on_meta, value))
    if torch.is_tensor(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value
