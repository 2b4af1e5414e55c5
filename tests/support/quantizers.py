"""Quantized checkpoints that each format's own library packs and dequantizes.

No code here knows how a format orders its bits, so a test that compares Baton with the dequantized
copy does not share a belief about the packing with Baton's reader.
"""

import functools
import importlib
import importlib.util
import json
import re
import shutil
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from tests.support.checkpoints import edit_config
from tests.support.fp8 import rewrite


@dataclass(frozen=True)
class Quantizer:
    """Writes one format. `pack` maps a matrix to its tensors, by suffix, and to their value."""

    config: dict  # the `quantization_config`
    pack: Callable
    other_keys: dict = field(default_factory=dict)  # further keys of config.json


def quantized_checkpoint(plain, folder, quantizer, modules=r".*_proj", **packers):
    """Writes `plain` with the matching `modules` quantized, and a float32 copy of the result.

    `packers` maps further patterns to functions that take the place of `quantizer.pack`.
    Returns the two folders.
    """
    packers = {**packers, modules: packers.get(modules, quantizer.pack)}
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(".weight")]:
            module = name.removesuffix(".weight")
            pack = next((each for key, each in packers.items() if re.fullmatch(key, module)), None)
            if pack and tensors[name].dim() == 2:
                weight = tensors.pop(name)
                stored, values[name] = pack(weight)
                assert 0 < (values[name] - weight).norm() < 0.3 * weight.norm()
                tensors |= {f"{module}.{key}": each.contiguous() for key, each in stored.items()}

    config = quantizer.other_keys | {"quantization_config": quantizer.config}
    return _write_copies(plain, folder, quantize, values, **config)


def _write_copies(plain, folder, quantize, values, **config):
    """Writes a copy that `quantize` changes, and one with the `values` that it has left."""
    quantized, floats = (shutil.copytree(plain, folder / name) for name in ("quantized", "floats"))
    rewrite(quantized, quantize)
    rewrite(floats, lambda tensors: tensors.update({n: v.contiguous() for n, v in values.items()}))
    edit_config(quantized, **config)
    return quantized, floats


def move_to_hf_quant_config(folder):
    """Declares a ModelOpt checkpoint's quantization only in hf_quant_config.json."""
    raw = json.loads((folder / "config.json").read_text())["quantization_config"]
    raw["exclude_modules"] = raw.pop("ignore")
    del raw["quant_method"]
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": raw}))
    edit_config(folder, remove=["quantization_config"])


def _import_alone(name, unused=(), instead=None):
    """Imports a module without running the `__init__.py` of any package of its library.

    Those import the whole library with its heavy dependencies, and some patch transformers.
    The modules in `unused` are replaced by mocks, and `instead` maps a package to the module that
    stands for it. `sys.modules` is left without the library.
    """
    roots = {name.split(".")[0], *(each.split(".")[0] for each in unused)}
    hidden = {key: sys.modules.pop(key) for key in list(sys.modules) if key.split(".")[0] in roots}
    for root in roots:
        spec = importlib.util.find_spec(root)
        folder = spec and Path(spec.origin).parent
        for init in folder.rglob("__init__.py") if folder else ():
            package = types.ModuleType(".".join(init.parent.relative_to(folder.parent).parts))
            package.__path__ = [str(init.parent)]
            sys.modules[package.__name__] = package
    sys.modules.update({each: mock.MagicMock() for each in unused})
    try:
        for package, module in (instead or {}).items():
            sys.modules[package].__getattr__ = vars(importlib.import_module(module)).get
        return importlib.import_module(name)
    finally:
        for key in [key for key in sys.modules if key.split(".")[0] in roots]:
            del sys.modules[key]
        sys.modules.update(hidden)


def _linear(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def _integer_grid(weight, bits, group_size, symmetric):
    """Returns float16 scales and zero points, `[out, groups]`, on which every weight has a code."""
    groups = weight.unflatten(1, (-1, group_size if group_size > 0 else weight.shape[1]))
    low, high = groups.aminmax(dim=2)
    if symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 1)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 2)).half().float()
    return scales, (-low / scales).round()


@functools.cache
def _autoawq():
    return _import_alone("awq.modules.linear.gemm", ["accelerate", "awq.modules.triton.gemm"])


def awq(group_size=128):
    """AutoAWQ packs and dequantizes."""

    def pack(weight):
        size = group_size if group_size > 0 else weight.shape[1]
        scales, zeros = (each.T.contiguous() for each in _integer_grid(weight, 4, size, False))
        gemm = _autoawq()
        layer = gemm.WQLinear_GEMM.from_linear(_linear(weight), 4, size, False, scales, zeros)
        values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
        return layer.state_dict(), values.T

    config = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Quantizer({"quant_method": "awq", "modules_to_not_convert": None} | config, pack)


@functools.cache
def _auto_round(module):
    unused = ["auto_round.utils", "auto_round.utils.bit_packing"]
    found = _import_alone(f"auto_round_extension.torch.{module}", unused)
    found.get_packing_device = lambda device: "cpu"
    found.requires_generic_bit_packing = lambda bits: False
    found.SUPPORTED_BITS = 4, 8
    return found


def gptq(bits=4, group_size=128, *, sym=True, checkpoint_format="gptq", **config):
    """AutoRound's GPTQ layers pack, and their forward pass on the identity dequantizes."""

    def pack(weight):
        module = _auto_round("qlinear_torch_zp" if checkpoint_format == "gptq" else "qlinear_torch")
        outputs, inputs = weight.shape
        layer = module.QuantLinear(bits, group_size, inputs, outputs, bias=False, g_idx=True)
        layer.device = "cpu"
        layer.pack(_linear(weight), *_integer_grid(weight, bits, group_size, sym))
        stored = layer.state_dict()
        del layer.g_idx  # with it, the forward pass fails if there are more outputs than inputs
        return stored, layer.float()(torch.eye(inputs)).T

    config |= {"bits": bits, "group_size": group_size, "sym": sym}
    usual = {"quant_method": "gptq", "checkpoint_format": checkpoint_format, "desc_act": False}
    return Quantizer(usual | config, pack)


def compressed_tensors(preset, stored_as, **changes):
    """compressed-tensors chooses the scales, packs and dequantizes, for one of its presets.

    `changes` replace fields of the preset's `weights`.
    """
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(stored_as)

    def pack(weight):
        rows, columns = weight.shape
        height = {"tensor": rows, "block": 128}.get(args.strategy, 1)
        width = 128 if args.strategy == "block" else args.group_size or columns
        blocks = weight.view(rows // height, height, -1, width)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        global_scale = state.get("weight_global_scale")
        scales, state["weight_zero_point"] = calculate_qparams(low, high, args, global_scale)
        state["weight_scale"] = scales if args.scale_dtype else scales.bfloat16()
        stored = compressor.compress(state, scheme)
        if scheme.input_activations and not scheme.input_activations.dynamic:
            stored["input_scale"] = torch.tensor([0.25])
        if global_scale is not None:  # `decompress` would round the values to bfloat16
            codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
            scales = stored["weight_scale"].float()
            return stored, dequantize(codes, scales, args=args, global_scale=global_scale)
        exact = {} if args.scale_dtype else {"weight_scale": stored["weight_scale"].float()}
        return stored, compressor.decompress(stored | exact, scheme)["weight"].float()

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=stored_as,
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    return Quantizer(json.loads(config.model_dump_json()), pack, {"dtype": "bfloat16"})


@functools.cache
def _modelopt(kind):
    unused = ["modelopt.torch.quantization.config", "modelopt.torch.utils"]
    utils = "modelopt.torch.quantization.utils"
    module = _import_alone(
        f"modelopt.torch.quantization.qtensor.{kind.lower()}_tensor",
        [*unused, "modelopt.torch.utils.network"],
        {utils: f"{utils}.core_utils"},
    )
    return getattr(module, f"{kind}QTensor")


def modelopt(algorithm):
    """ModelOpt's tensor classes pack and dequantize. The names and shapes are its exporter's."""

    def pack(weight):
        extra, arguments = {}, {}
        if "NVFP4" in algorithm:
            packed, scales, second = _modelopt("NVFP4").quantize(weight, 16)
            extra = {"weight_scale_2": second}
            arguments = {"double_scale": second, "block_sizes": {-1: 16}}
        elif "MXFP4" in algorithm:
            packed, scales = _modelopt("MXFP4").quantize(weight, 32)
            scales, arguments = scales.view(len(weight), -1), {"block_sizes": {-1: 32}}
        elif algorithm == "MXFP8":
            packed, scales = _modelopt("MXFP8").quantize(weight)
        else:
            arguments = {"block_sizes": {-1: 128, -2: 128}} if algorithm == "FP8_PB_WO" else {}
            axis = 0 if algorithm == "FP8_PER_CHANNEL_PER_TOKEN" else None
            packed, scales = _modelopt("FP8").quantize(weight, axis=axis, **arguments)
        values = packed.dequantize(torch.float32, scale=scales, **arguments)
        if algorithm == "FP8_PB_WO":
            scales = scales[:, None, :, None]
        elif algorithm.startswith("FP8"):
            scales = scales.squeeze()
        extra["input_scale"] = torch.tensor(0.25)
        return {"weight": packed._quantized_data, "weight_scale": scales} | extra, values

    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    return Quantizer(config | ({"group_size": 16} if "NVFP4" in algorithm else {}), pack)


def _transformers_values(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8_per_tensor(suffix="weight_scale"):
    """The `fp8` method without blocks. transformers dequantizes."""

    def pack(weight):
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        stored = {"weight": codes, suffix: scale, "input_scale": torch.tensor(0.25)}
        return stored, _transformers_values(codes, scale)

    return Quantizer({"quant_method": "fp8", "activation_scheme": "static"}, pack)


def deepseek_v4_fp8(weight):
    """Packs block FP8 with E8M0 scales, as DeepSeek V4 stores it. transformers dequantizes."""
    height, width = (min(128, size) for size in weight.shape)
    blocks = weight.view(len(weight) // height, height, -1, width)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    codes = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
    scales = scales[:, 0, :, 0].to(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scales}, _transformers_values(codes, scales)


def deepseek_v4_fp4(weight):
    """Packs an expert as DeepSeek V4 stores it. ModelOpt packs, and transformers dequantizes."""
    stored, _ = modelopt("MXFP4").pack(weight)
    codes = stored["weight"].view(torch.int8)
    scales = stored["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scales}, _transformers_values(codes, scales)


def gpt_oss_checkpoint(plain, folder):
    """Like `quantized_checkpoint`, for gpt-oss. ModelOpt packs, and transformers dequantizes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            weight = tensors.pop(name)  # [experts, in, out]
            stored, _ = modelopt("MXFP4").pack(weight.mT.flatten(0, 1))
            scales = stored["weight_scale"].unflatten(0, (len(weight), -1))
            blocks = stored["weight"].view(*scales.shape, 16)
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            assert 0 < (values[name] - weight).norm() < 0.3 * weight.norm()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return _write_copies(plain, folder, quantize, values, quantization_config=config)
