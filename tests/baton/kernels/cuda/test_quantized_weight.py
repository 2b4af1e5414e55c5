"""Checks the packing of quantized weights, and the PTX that the interpreter does not run."""

import re

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.quantized_weight import conversion_ptx, pack_quantized, unpack_quantized
from baton.kernels.interface import ExpertWeights
from baton.kernels.quantized import ELEMENT_BITS, QuantizedWeight, WeightLayout
from baton.weight_cache import manifest
from baton_common.errors import StartupError
from tests.baton.weight_cache.test_loading import FakeLoader, build, recorded, unpacked
from tests.support.quantized import LAYOUTS, random_quantized

CPU = torch.device("cpu")


def permute_bytes(low, high, selectors):
    """Emulates `prmt`. A selector's top bit replaces its byte with copies of that byte's sign."""
    result = 0
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (low | high << 32) >> 8 * (selector & 7) & 0xFF
        result |= torch.where(selector & 8 > 0, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


INTEGER_INSTRUCTIONS = {
    "mov": lambda a: a,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": lambda a, count: a << count & 0xFFFFFFFF,
    "shr": torch.bitwise_right_shift,
    "prmt": permute_bytes,
}


def emulate(ptx, words, dtype):
    """Runs a conversion on 32-bit `words`, and returns the floats of both halves of each."""
    registers = {"$1": words}
    for instruction in ptx.split(";")[1:-1]:
        name, target, *sources = re.split(r"[ ,]+", instruction.strip())
        values = [
            torch.full_like(words, int(each, 0)) if each[0].isdigit() else registers[each]
            for each in sources
        ]
        if name.endswith(".b32"):
            registers[target] = INTEGER_INSTRUCTIONS[name.removesuffix(".b32")](*values)
    assert (name, target) == (f"fma.rn.{'bf16' if dtype == torch.bfloat16 else 'f16'}x2", "$0")
    a, b, c = (each.int().view(dtype).double() for each in values)
    return (a * b + c).to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("element", ELEMENT_BITS)
def test_the_ptx_converts_every_code_exactly_whatever_its_neighbors_are(element, dtype):
    low = torch.arange(2**16)
    words = low | torch.randperm(2**16, generator=torch.Generator().manual_seed(0)) << 16
    codes = words.int().view(torch.uint8).view(-1, 2)
    expected = QuantizedWeight(element, codes, torch.ones(len(codes), 1), 4).dequantize()
    for index, column in enumerate(expected.T):
        found = emulate(conversion_ptx(element, index, dtype == torch.bfloat16), words, dtype)
        assert torch.equal(found[~column.isnan()], column[~column.isnan()])


@pytest.mark.parametrize("name", LAYOUTS)
def test_packing_adds_at_most_a_few_percent(name):
    weight, _ = random_quantized(LAYOUTS[name], 4, 2880)  # gpt-oss's width is not aligned to 128
    assert weight.nbytes <= pack_quantized(weight, CPU).nbytes < 1.03 * weight.nbytes


@pytest.mark.parametrize("name", LAYOUTS)
def test_unpacking_restores_a_shard_and_a_stack_of_experts(name):
    weight, values = random_quantized(LAYOUTS[name], 4, 300, offset=14)
    packed = pack_quantized(weight, CPU)
    found = unpack_quantized(packed)
    assert found.layout == weight.layout
    torch.testing.assert_close(found.dequantize(), values)
    stack = unpack_quantized(packed.map_tensors(lambda each: torch.stack([each, each])))
    assert torch.equal(stack.codes, torch.stack([weight.codes] * 2))


@pytest.mark.parametrize("name", ["int4-128-zeros", "nvfp4", "mxfp4"])
def test_the_weight_cache_shares_them_packed(name):
    weight, _ = random_quantized(LAYOUTS[name], 8, 256)
    backend, bias = CudaBackend(CPU, torch.bfloat16, attention="triton"), torch.ones(8)
    experts = [ExpertWeights(weight, weight, weight, (bias, bias, bias))] * 2
    packed = [backend.pack(weight), backend.pack_experts(2, experts)]
    found = manifest.replay(build, FakeLoader(), backend, *recorded(packed, backend))
    assert unpacked(found) == unpacked(packed)
    assert found[0].weight.nbytes == weight.nbytes


def test_a_group_that_no_dot_fits_is_refused():
    weight, _ = random_quantized(WeightLayout("int4", 24), 4, 48)
    with pytest.raises(StartupError, match=r"group_size that is a multiple of 16.* 24"):
        pack_quantized(weight, CPU)
