"""Matrices in every layout, cut for ranks and taken out of fused and stacked tensors."""

from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from baton.kernels.quantized import dequantize
from baton.kernels.reference import ReferenceBackend
from baton.models.config import parse_config
from baton.models.families import find_family
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource
from baton.models.quantization.format import QuantizationConfig, StoredSlice, WeightEncoding
from baton.models.shard import Shard, ShardRange
from baton_common.errors import StartupError
from tests.support.quantized import LAYOUTS, random_quantized
from tests.support.quantized_models import quantize_whole

BACKEND = ReferenceBackend(torch.device("cpu"), torch.float32)
HIDDEN, INNER, HEAD = 144, 600, 36  # 2 and 4 ranks cut `INNER` inside a group of every size
RAW = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIG = parse_config(RAW, find_family(RAW).DEFAULTS)
ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"


@dataclass(frozen=True)
class PlainFormat:
    """A format whose tensors are the fields of a `QuantizedWeight`."""

    encoding: WeightEncoding
    scale_name = "scales"

    def check(self, module):
        module.check(
            "scales", self.encoding.scale_shape(module.shape), [module.header("scales").dtype]
        )

    def read(self, module, rows, columns):
        layout, blocks = (
            self.encoding.layout,
            self.encoding.scale_slice(module.shape, rows, columns),
        )
        in_bytes = range(columns.start * layout.bits // 8, columns.stop * layout.bits // 8)
        return StoredSlice(
            module.read("codes", rows, in_bytes),
            module.read("scales", *blocks),
            module.read("zeros", *blocks) if layout.has_zeros else None,
            module.read("row_scales", rows) if layout.has_row_scales else None,
        )


class PlainConfig(QuantizationConfig):
    layouts: dict[str, str]  # by the end of a module's name
    kv_key_fields = ("layouts",)

    def format_of(self, module):
        name = next(each for end, each in self.layouts.items() if module.name.endswith(end))
        return PlainFormat(encoding_of(name))


def encoding_of(name):
    return WeightEncoding(LAYOUTS[name], 24 if name == "fp8-block" else 1)


def config_with(layouts):
    return CONFIG.model_copy(update={"quant_config": PlainConfig(layouts=layouts)})


def stored(name, outputs, inputs, seed=0):
    block_rows = encoding_of(name).block_rows
    weight, values = random_quantized(
        LAYOUTS[name], outputs, inputs, block_rows=block_rows, seed=seed
    )
    return weight.tensors, values


def source_of(folder, tensors):
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return SafetensorsSource(folder)


def on_ranks(source, config, tp_size, load, ep_size=1):
    """Returns what `load` gives on each rank, the bytes that each predicted, and the whole hash."""
    results, predicted, total = [], [], 0
    for rank in range(tp_size):
        shard = Shard(rank, tp_size, rank % ep_size, ep_size)
        load(dry_run := DryRunLoader(source, config, shard))
        results.append(load(loader := WeightLoader(source, config, shard, BACKEND, 8, lambda _: 0)))
        predicted.append(dry_run.packed_bytes("float32"))
        total += loader.partial_hash
    return results, predicted, total % 2**64


def load_experts(**options):
    def load(weights):
        shard = weights.shard
        inner = ShardRange(INNER, range(INNER)) if shard.ep_size > 1 else shard.split(INNER)
        return weights.experts(EXPERTS, 2, inner, HIDDEN, top_k=1, **options)

    return load


def joined(ranks, expert, matrix):
    """Puts together the ranks' slices of an expert's gate (0), up (1) or down (2)."""
    return torch.cat([dequantize(rank[expert][matrix].weight) for rank in ranks], int(matrix == 2))


def bytes_of(experts):
    packed = [each for expert in experts for each in expert if each]
    return sum(
        each.weight.nbytes + (0 if each.bias is None else each.bias.nbytes) for each in packed
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_stacked_experts_keep_their_values_hash_and_size_at_every_tp_size(
    tmp_path, name, interleaved
):
    shapes, tensors, values = {"gate_up": (2 * INNER, HIDDEN), "down": (HIDDEN, INNER)}, {}, {}
    for matrix, shape in shapes.items():
        experts, values[matrix] = zip(
            *(stored(name, *shape, seed) for seed in range(2)), strict=True
        )
        for field in experts[0]:
            tensors[f"{EXPERTS}.{matrix}_proj_{field}"] = torch.stack([e[field] for e in experts])
    fused = values["gate_up"][1]
    expected = *((fused[0::2], fused[1::2]) if interleaved else fused.chunk(2)), values["down"][1]
    source, config, hashes = source_of(tmp_path, tensors), config_with({"": name}), set()
    for tp_size in (1, 2, 4):
        ranks, predicted, total = on_ranks(
            source, config, tp_size, load_experts(interleaved=interleaved)
        )
        assert all(torch.equal(joined(ranks, 1, index), expected[index]) for index in range(3))
        assert list(map(bytes_of, ranks)) == predicted
        hashes.add(total)
    assert len(hashes) == 1


@pytest.mark.parametrize("name", LAYOUTS)
def test_random_experts_are_the_same_at_every_tp_size(name):
    (whole, _, first), (ranks, predicted, second) = (
        on_ranks(RandomTensorSource(), config_with({"": name}), size, load_experts())
        for size in (1, 4)
    )
    assert torch.equal(down := joined(whole, 1, 2), joined(ranks, 1, 2))
    assert 0.5 < down.std() * INNER**0.5 < 2
    assert (first, predicted) == (second, list(map(bytes_of, ranks)))


@pytest.mark.parametrize(
    ("name", "field"),
    [("nvfp4", "codes"), ("nvfp4", "scales"), ("nvfp4", "row_scales"), ("int4-128-zeros", "zeros")],
)
def test_every_tensor_of_a_module_is_in_the_hash(tmp_path, name, field):
    tensors, hashes = {f"m.{key}": each for key, each in stored(name, 8, INNER)[0].items()}, set()
    for _ in range(2):
        source, config = source_of(tmp_path, tensors), config_with({"": name})
        hashes.add(
            on_ranks(source, config, 2, lambda w: w.linear({"m": 8}, w.shard.split(INNER)))[2]
        )
        tensors[f"m.{field}"].view(torch.uint8).view(-1)[-1] ^= 1
    assert len(hashes) == 2


def test_a_tp_size_that_would_split_a_byte_is_refused_before_loading():
    with pytest.raises(StartupError, match=r"down_proj has two 4-bit .* use a TP size"):
        load_experts()(DryRunLoader(RandomTensorSource(), config_with({"": "mxfp4"}), Shard(0, 8)))


def load_qkv(weights):
    q, kv = (weights.shard.split_heads(heads, HEAD) for heads in (4, 2))
    rows = {f"{ATTENTION}.q_proj": q, f"{ATTENTION}.k_proj": kv, f"{ATTENTION}.v_proj": kv}
    return weights.linear(rows, HIDDEN)


@pytest.mark.parametrize("name", ["floats", "fp8-block", "int4-128-zeros", "nvfp4"])
def test_a_fused_qkv_gives_each_rank_its_heads(tmp_path, name):
    fields, values = stored("nvfp4" if name == "floats" else name, 8 * HEAD, HIDDEN)
    fields, config = (
        ({"weight": values}, CONFIG) if name == "floats" else (fields, config_with({"": name}))
    )
    source = source_of(tmp_path, {f"{ATTENTION}.qkv_proj.{key}": fields[key] for key in fields})
    (whole, _, first), (ranks, predicted, second) = (
        on_ranks(source, config, n, load_qkv) for n in (1, 4)
    )
    assert torch.equal(dequantize(whole[0].weight), values)
    assert torch.equal(
        dequantize(ranks[2].weight), values.view(8, HEAD, -1)[[2, 5, 7]].flatten(0, 1)
    )
    assert (first, predicted) == (second, [rank.weight.nbytes for rank in ranks])


def test_a_stack_has_one_matrix_for_each_layout():
    config = config_with({"k_proj": "nvfp4", "": "fp8-row"})
    (mixed,), (predicted,), _ = on_ranks(RandomTensorSource(), config, 1, load_qkv)
    assert mixed.segments == [(0, 4 * HEAD), (1, 2 * HEAD), (0, 2 * HEAD)]
    assert [each.weight.element for each in mixed.matrices] == ["fp8", "fp4"]
    assert sum(each.weight.nbytes for each in mixed.matrices) == predicted


@pytest.mark.parametrize("quantization", ["", "int4"])
def test_transposed_and_interleaved_experts_count_their_down_bias_once(tmp_path, quantization):
    gate_up, down = torch.randn(2, HIDDEN, 2 * INNER), torch.randn(2, INNER, HIDDEN)
    gate_up_bias, down_bias = torch.randn(2, 2 * INNER), torch.randn(2, HIDDEN)
    tensors = {"gate_up_proj": gate_up, "gate_up_proj_bias": gate_up_bias}
    tensors |= {"down_proj": down, "down_proj_bias": down_bias}
    source = source_of(tmp_path, {f"{EXPERTS}.{name}": each for name, each in tensors.items()})
    config = CONFIG.model_copy(update={"online_quantization": quantization})
    load = load_experts(bias=True, interleaved=True)
    ranks, predicted, total = on_ranks(source, config, 2, load)
    for index, matrix in enumerate([gate_up[1].T[0::2], gate_up[1].T[1::2], down[1].T]):
        expected = quantize_whole(matrix, quantization) if quantization else matrix
        assert torch.equal(joined(ranks, 1, index), expected)
    assert torch.equal(torch.cat([rank[1][1].bias for rank in ranks]), gate_up_bias[1, 1::2])
    assert torch.equal(sum(rank[1][2].bias for rank in ranks), down_bias[1])
    assert list(map(bytes_of, ranks)) == predicted

    ranks, _, under_ep = on_ranks(source, config, 2, load, ep_size=2)
    assert torch.equal(ranks[1][0][2].bias, down_bias[1])
    assert total == under_ep == on_ranks(source, config, 1, load)[2]


def test_experts_may_have_no_gate(tmp_path):
    up, down = torch.randn(2, INNER, HIDDEN), torch.randn(2, HIDDEN, INNER)
    source = source_of(tmp_path, {f"{EXPERTS}.up_proj": up, f"{EXPERTS}.down_proj": down})
    ranks, predicted, _ = on_ranks(source, CONFIG, 2, load_experts(gated=False))
    assert ranks[0][1][0] is None
    assert torch.equal(joined(ranks, 1, 1), up[1])
    assert torch.equal(joined(ranks, 1, 2), down[1])
    assert list(map(bytes_of, ranks)) == predicted
