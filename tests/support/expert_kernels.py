"""Random MoE layers with their trials, and stand-ins for the libraries' expert kernels."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch

from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.moe import flashinfer_experts
from baton.kernels.cuda.moe.experts import pack_experts
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits, ExpertWeights
from baton.kernels.params import SWIGLU
from baton.kernels.quantized import FP4_VALUES, unpack_nibbles
from baton.kernels.reference import activation_quantization as formats
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.noise import Noise
from tests.support.quantized import LAYOUTS, random_quantized

INPUT_SCALES = 2**-9, 3e-3  # these suit activations of up to about 5 and 8


def random_experts(
    layout, count, hidden, inner, *, offset=0, has_gate=True, has_biases=False, is_calibrated=False
):
    """Returns packed bfloat16 experts, and each one's `ExpertWeights` in float32.

    `offset` is the number of the intermediate features of a block that belong to another rank.
    Calibrated experts have input scales, and one global scale for each projection.
    """
    noise, stored, plain = Noise(), [], []

    def matrix(rows, columns, seed, skipped=0):
        block_rows = 128 if layout == "fp8-block" and rows % 128 == 0 else 1
        skipped %= LAYOUTS[layout].group_size or 1
        weight, values = random_quantized(
            LAYOUTS[layout], rows, columns, block_rows=block_rows, offset=skipped, seed=seed
        )
        if is_calibrated:
            single = torch.full([rows], (1 + seed // 3 / count) / 200 / columns**0.5)
            values *= (single / weight.row_scales)[:, None]
            weight = replace(weight, row_scales=single)
        return weight, values

    for seed in range(0, 3 * count, 3):
        gate = matrix(inner, hidden, seed) if has_gate else (None, None)
        pairs = gate, matrix(inner, hidden, seed + 1), matrix(hidden, inner, seed + 2, offset)
        biases = [noise(rows).cpu().bfloat16().float() for rows in (inner, inner, hidden)]
        biases = (biases[0] if has_gate else None, *biases[1:]) if has_biases else None
        scales = INPUT_SCALES if is_calibrated else None
        for target, matrices in zip((stored, plain), zip(*pairs, strict=True), strict=True):
            target.append(ExpertWeights(*matrices, biases, scales))
    return pack_experts(count, stored, torch.bfloat16, DEVICE), plain


def trial_context(
    weight, routing, glu=SWIGLU, *, capability=0, dtype=torch.bfloat16, max_num_tokens=32, **options
):
    """Returns the context of a model with one MoE layer, in which all kernels take equal time.

    On a GPU, `capability` is ignored.
    """

    def timer(work):
        work()
        return 1e-3

    gpu = None if ON_GPU else Gpu("a GPU", capability, 4)
    selector = KernelSelector(DEVICE, gpu=gpu, repeats=20 if ON_GPU else 1, timer=timer)
    trace = SimpleNamespace(
        calls={"moe": [SimpleNamespace(weight=weight, routing=routing, glu=glu)]}
    )
    return TrialContext(selector, trace, BatchLimits(max_num_tokens, 2, 64), dtype, **options)


def outcomes(context):
    """Returns the outcome of each candidate in a context's only trial."""
    (record,) = context.selector.records
    return {name: result.outcome for name, result in record.results.items()}


class ExpertLibraries:
    """Stands in for the compiled code beneath FlashInfer's Python wrappers, and for torch's.

    Each function computes in torch from exactly the arguments that the kernel would get.
    """

    def __init__(self, monkeypatch, capability, graphs=None):
        flashinfer = import_module("flashinfer")
        core, prepare, gemm, quantization = (
            import_module(f"flashinfer.{name}")
            for name in (
                *("fused_moe.core", "fused_moe.prepare"),
                *("gemm.gemm_base", "quantization.fp8_quantization"),
            )
        )
        self.capability = capability
        self.num_tunings = 0
        self._kernel = graphs.kernel if graphs else lambda function: function
        self._meta_grouped_mm, patch = torch._scaled_grouped_mm, monkeypatch.setattr
        patch(torch, "_scaled_grouped_mm", self._scaled_grouped_mm)
        patch(torch.cuda, "device", lambda device: nullcontext())
        patch(flashinfer_backend, "_why_no_build", lambda device: None)
        patch(flashinfer_experts, "_why_no_nvcc", lambda: None)
        patch(flashinfer_experts, "_why_not_built", lambda capability: None)
        patch(flashinfer, "autotune", self._autotune)
        for module in core, prepare, gemm, flashinfer.utils:
            patch(module, "get_compute_capability", lambda device: divmod(capability, 10))
        patch(core, "is_cuda_version_at_least", lambda version: True)
        patch(gemm, "is_sm12x_supported", lambda device: capability // 10 == 12)
        patch(gemm, "is_sm100a_supported", lambda device: capability // 10 == 10)
        patch(gemm, "get_gemm_sm100_module", lambda: self)
        for name in "_get_cache_buf", "_get_stream_cache_buf":
            patch(gemm, name, lambda *args: None, raising=False)
        spec = SimpleNamespace(build_and_load=lambda: self)
        patch(core, f"gen_cutlass_fused_moe_sm{capability}_module", lambda *_: spec, raising=False)
        getter = core.get_cutlass_fused_moe_module
        patch(core, getter.__name__, cache(getter.__wrapped__))
        patch(quantization, "get_mxfp8_quantization_sm100_module", lambda: self)

        def interleave(*args):
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                return prepare.interleave_moe_weights_for_sm90_mixed_gemm(*args)

        patch(flashinfer.fused_moe, "interleave_moe_weights_for_sm90_mixed_gemm", interleave)

    @contextmanager
    def _autotune(self):
        self.num_tunings += 1
        yield

    def set_deepgemm_jit_include_dirs(self, folders):
        """The stand-in builds nothing."""

    def interleave_moe_weights_for_sm90_mixed_gemm(self, weight, out, quant_type):
        """The real order is private to the library, so any other than the given one will do."""
        assert (self.capability, quant_type, weight.shape[1] % 16) == (90, 1, 0)
        out.copy_(weight.flip(2))

    def mxfp8_quantize_sm100(self, x, layout, alignment, enable_pdl):
        assert (layout.name, alignment) == ("layout_128x4", 32)
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(-(-len(x) // 128) * 128 * x.shape[1] // 32, dtype=torch.uint8)

        def quantize():
            found = formats.quantize_activations(x.nan_to_num(0), formats.MXFP8)
            codes.view(torch.uint8).copy_(found.codes)
            scales[_swizzled_places(*found.scales.shape)] = found.scales.view(torch.uint8)

        self._kernel(quantize)()
        return codes, scales

    def init(self, x_dtype, weight_dtype, out_dtype, blocks, w4, mxfp8, packed, fused, humming):
        assert (out_dtype, packed, fused, humming) == (torch.bfloat16, False, False, False)
        kind = {
            (torch.bfloat16, torch.float8_e4m3fn, True, False, False, True): "fp8",
            (torch.bfloat16, torch.uint8, False, True, False, True): "mxfp4_a16",
            (torch.bfloat16, torch.int64, False, False, False, False): "nvfp4",
            (torch.float8_e4m3fn, torch.int64, False, False, True, False): "mxfp4",
        }[x_dtype, weight_dtype, blocks, w4, mxfp8, self.capability == 90]
        return SimpleNamespace(run_moe=self._kernel(lambda *args: self._run_moe(kind, *args)))

    def _run_moe(self, kind, out, x, ids, weights, fc1, bias1, fc2, bias2, scales, *rest):
        x_scales, alpha, beta, limit = rest[:4]
        rest = [each for each in rest[4:] if each is not None]  # the versions have different ones
        assert rest[:9] == [True, 1, 0, 1, 0, 1, 0, False, False]  # swizzled, and not parallel
        activation, tensors = rest[11].name, [out, x, ids, weights, fc1, fc2, *scales]
        assert all(each.is_contiguous() for each in tensors)
        assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
        assert all(each is None or each.dtype == out.dtype for each in (bias1, bias2))
        assert all(each is None or each.shape == (len(fc1),) for each in (alpha, beta, limit))
        assert out.shape == x.shape == (len(ids), fc2.shape[1])
        if kind == "mxfp4":
            found = x_scales[_swizzled_places(len(x), x.shape[1] // 32)]
            x = x.float() * found.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
        half, total = len(scales) // 2, torch.zeros(out.shape)
        for expert in range(len(fc1)):
            rows, k = (ids == expert).nonzero().unbind(1)
            if not len(rows):
                continue
            assert len(rows.unique()) == len(rows), "the kernel would lose a token's second choice"
            hidden = _expert_matmul(kind, x[rows], fc1, scales[:half], expert)
            hidden = hidden + (0 if bias1 is None else bias1[expert])
            up, gate = hidden.chunk(2, dim=1)
            if activation == "Relu2":
                hidden = hidden.relu().square()
            elif activation == "GegluTanh":
                hidden = torch.nn.functional.gelu(gate, approximate="tanh") * up
            elif limit is None:
                hidden = gate * gate.sigmoid() * up
            else:
                gate, up = gate.clamp(max=limit[expert]), up.clamp(-limit[expert], limit[expert])
                hidden = gate * (alpha[expert] * gate).sigmoid() * (up + beta[expert])
            results = _expert_matmul(kind, hidden.bfloat16(), fc2, scales[half:], expert)
            results = results + (0 if bias2 is None else bias2[expert])
            total[rows] += results * weights[rows, k, None]
        out.copy_(total)

    def group_gemm_fp8_nt_groupwise(self, ints, floats, x, weight, scales, blocks, out, *rest):
        starts, n, k, *granularity, major, _ = rest
        assert (granularity, major, weight.shape[1:]) == ([1, 128, 128], "K", (n, k))
        assert (scales.shape, blocks.shape[1:]) == ((len(x), k // 128), (n // 128, k // 128))
        assert all(each.is_contiguous() for each in (x, weight, scales, blocks, starts))
        self._kernel(_grouped_matmul)(out, x, scales, weight, blocks, starts)

    def _scaled_grouped_mm(self, x, weight, scales, weight_scales, ends, **options):
        assert self.capability == 90
        tensors = x, weight, scales, weight_scales, ends
        with mock.patch("torch._meta_registrations._create_grouped_mm_output_tensor", _new_result):
            like = self._meta_grouped_mm(*(_on_meta(each) for each in tensors), **options)
        out, starts = torch.empty_like(like, device=x.device), torch.nn.functional.pad(ends, (1, 0))
        args = x, scales[:, None], weight.mT, weight_scales[:, :, None], starts
        self._kernel(_grouped_matmul)(out, *args)
        return out


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _new_result(x, weight, ends, dtype):
    """Replaces the last step of the meta kernel, which needs a CUDA build of torch."""
    assert len(ends) == len(weight)
    return x.new_empty(len(x), weight.shape[2], dtype=dtype)


def _grouped_matmul(out, x, scales, weight, weight_scales, starts):
    assert not (starts % 4).any()
    assert starts[0] == 0 <= starts[-1] <= len(x)
    out.fill_(torch.nan)
    for expert, (start, end) in enumerate(pairwise(starts.tolist())):
        if start < end:
            inputs = _scaled(x[start:end].float(), scales[start:end])
            out[start:end] = inputs @ _scaled(weight[expert].float(), weight_scales[expert]).T


def _scaled(numbers, scales):
    """Multiplies each block of a matrix by its scale."""
    for axis in range(2):
        assert numbers.shape[axis] % scales.shape[axis] == 0
        scales = scales.repeat_interleave(numbers.shape[axis] // scales.shape[axis], axis)
    return numbers * scales


def _swizzled_places(num_rows, num_groups):
    """Returns the index of each scale in CUTLASS's layout, which has tiles of 128 by 4."""
    row, group = torch.arange(num_rows)[:, None], torch.arange(num_groups)
    tile = row // 128 * (num_groups // 4) + group // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4


def _expert_matmul(kind, x, weights, scales, expert):
    """Runs one expert's part of a matmul of `cutlass_fused_moe`, given that matmul's scales."""
    (num_rows, width), weight = (weights.shape[1], x.shape[1]), weights[expert]
    assert num_rows % 128 == width % 128 == 0
    if kind == "fp8":
        (blocks,) = scales
        assert (blocks.dtype, blocks.shape[1:]) == (torch.float32, (num_rows // 128, width // 128))
        x, matrix = formats.round_activations(x, formats.FP8_PER_GROUP), weight.float()
        return (x @ _scaled(matrix, blocks[expert]).T).bfloat16().float()

    size, blocks = (16, scales[1]) if kind == "nvfp4" else (32, scales[0])
    assert blocks.dtype == torch.int32
    codes, stored = weight.view(torch.uint8), blocks[expert].view(torch.uint8)
    if kind == "mxfp4_a16":
        assert stored.shape == (num_rows // 64, width // 128, 16, 16)
        stored = stored.unflatten(3, (4, 4)).permute(0, 3, 2, 1, 4).reshape(num_rows, -1)
        codes, x, alpha = codes.flip(1), x.float(), 1
    else:
        assert stored.shape == (num_rows, width // size)
        stored, alpha = stored.flatten()[_swizzled_places(*stored.shape)], scales[-1][expert]
        if kind == "nvfp4":
            x = formats.round_activations(x, formats.NVFP4, global_scale=1 / scales[0].item())
            x *= scales[0]
        elif x.dtype == torch.bfloat16:  # the first matmul's input is quantized already
            x = formats.round_activations(x, formats.MXFP8)
    stored = stored.view(torch.float8_e4m3fn if kind == "nvfp4" else torch.float8_e8m0fnu)
    matrix = _scaled(torch.tensor(FP4_VALUES)[unpack_nibbles(codes).long()], stored.float())
    return (x @ matrix.T * alpha).bfloat16().float()
