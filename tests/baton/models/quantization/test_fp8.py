"""FP8 checkpoints, compared with transformers on their dequantized weights."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.reference import ReferenceBackend
from baton.models.config import parse_config, read_json
from baton.models.families import find_family
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource
from baton.models.shard import Shard
from baton_common.errors import StartupError
from tests.support import kv_quantization
from tests.support.checkpoints import edit_config
from tests.support.families import FAMILIES
from tests.support.fp8 import KINDS, SIZES, dequantized, fp8_checkpoint, rewrite
from tests.support.oracle import Oracle
from tests.support.plans import BACKENDS, ManualRequest, generate, load_small, random_tokens
from tests.support.quantized_models import PARALLEL, check_quantized

CPU = torch.device("cpu")
LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives a cached FP8 checkpoint and its float copy, which tests must not modify."""
    made = {}

    def checkpoint(family, kind="block"):
        if (family, kind) not in made:
            folder = fp8_checkpoint(tmp_path_factory.mktemp(family), family, kind)
            made[family, kind] = folder, dequantized(folder)
        return made[family, kind]

    return checkpoint


@pytest.fixture
def dense(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("qwen2")[0], tmp_path / "fp8")


def generate_output(folder, backend="reference", **settings):
    loaded = load_small(folder, backend, cpu_threads=1, **settings)
    return generate(loaded, ManualRequest(loaded, random_tokens(40)), 4), loaded.weights_id


def assert_matches(folder, backend="reference"):
    generate_output(folder, backend)[0].assert_matches(Oracle(dequantized(folder)))


def cases():
    """Yields all cases. The quick ones cover each family and layout, alternating the scale kind."""
    for row, family in enumerate(SIZES):
        for column, layout in enumerate(PARALLEL):
            if family == "qwen2" and "ep" in layout:
                continue
            for kind in KINDS:
                for backend in BACKENDS:
                    is_quick = (kind, backend) == (KINDS[(row + column) % 2], "cpu")
                    marks = () if is_quick and family != "glm_moe_dsa" else pytest.mark.full
                    yield pytest.param(family, kind, layout, backend, marks=marks)


@pytest.mark.parametrize(("family", "kind", "layout", "backend"), list(cases()))
def test_a_checkpoint_matches_in_a_layout_and_keeps_its_id(
    checkpoints, family, kind, layout, backend
):
    check_quantized(*checkpoints(family, kind), layout, backend)


@pytest.mark.full
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {*SIZES, "qwen3_vl_moe_text"}))
def test_each_other_family_matches_once_converted(tmp_path, family):
    assert_matches(fp8_checkpoint(tmp_path, family), "cpu")


def test_bfloat16_errs_at_most_twice_as_much_as_transformers(checkpoints):
    folder, plain = checkpoints("qwen2")
    loaded = load_small(folder, "cpu", cpu_threads=1, dtype="bfloat16")
    request = generate(loaded, ManualRequest(loaded, random_tokens(40)), 24)
    chosen = torch.arange(24), torch.tensor(request.output)
    exact, theirs = (
        Oracle(plain, dtype).logprobs(request.prompt, request.output)[chosen]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (torch.tensor(request.logprobs) - exact).abs().max() <= 2 * (theirs - exact).abs().max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fused_projection_may_mix_precisions_and_the_lm_head_may_be_fp8(dense, backend):
    plain = load_file(dequantized(dense) / "model.safetensors")

    def change(tensors):
        del tensors[f"{LAYER}.self_attn.k_proj.weight_scale_inv"]
        tensors[f"{LAYER}.self_attn.k_proj.weight"] = plain[f"{LAYER}.self_attn.k_proj.weight"] + 0
        tensors["lm_head.weight"] = (tensors["lm_head.weight"] * 64).to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale_inv"] = torch.linspace(1, 2, 6).view(3, 2) / 64

    rewrite(dense, change)
    assert_matches(dense, backend)


def test_scales_that_are_powers_of_two_are_the_same_in_each_type(dense):
    stored = load_file(dense / "model.safetensors")
    powers = {name: each.log2().round() for name, each in stored.items() if "_scale" in name}
    written = read_json(dense / "config.json")["quantization_config"]
    edit_config(dense, quantization_config=written | {"scale_fmt": "ue8m0"})
    found = []
    for store in (
        lambda power: (power + 127).to(torch.uint8),
        lambda power: power.exp2().to(torch.float8_e8m0fnu),
        lambda power: power.exp2().bfloat16(),
        torch.exp2,
    ):
        scales = {name: store(power) for name, power in powers.items()}
        rewrite(dense, lambda tensors, scales=scales: tensors.update(scales))
        request, weights_id = generate_output(dense)
        found.append((weights_id, request.logprobs))
    assert found == found[:1] * 4
    assert_matches(dense)


def test_a_rotated_kv_format_balances_keys_by_the_scaled_weights(checkpoints):
    models = (
        kv_quantization.build_model(f, kv_quantization.REFERENCE, "turboquant")
        for f in checkpoints("qwen2")
    )
    in_fp8, in_floats = (model.layers[0][0].attention.kv_scales.keys for model in models)
    assert torch.equal(in_fp8, in_floats)


def test_one_scale_changes_the_id(dense):
    before = generate_output(dense)[1]
    rewrite(dense, lambda tensors: tensors[f"{DOWN}_scale_inv"][-1, -1].mul_(1 + 2**-20))
    assert generate_output(dense)[1] != before


def test_the_id_of_unquantized_weights_is_the_released_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED))
    assert (
        load_small(tmp_path, load_format="dummy").weights_id == "7a532b22b62c643ba600b5d622a3e817"
    )


RELEASED = {
    "model_type": "qwen2",
    **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
    "max_position_embeddings": 256,
}


def build(folder, weights):
    written = read_json(folder / "config.json")
    family = find_family(written)
    config = parse_config(written, family.DEFAULTS)
    made = weights(config)
    return family.build(config, made), made


def dry_run(folder, tensors, shard):
    return build(folder, lambda config: DryRunLoader(tensors, config, shard))[1]


def packed_bytes_in(value):
    """Returns the bytes of all packed matrices inside `value`."""
    if isinstance(value, list | tuple):
        return sum(map(packed_bytes_in, value))
    if not dataclasses.is_dataclass(value):
        return 0
    fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    module = type(value).__module__
    if module.startswith("baton.kernels") and module != "baton.kernels.params":
        return sum(getattr(field, "nbytes", 0) or packed_bytes_in(field) for field in fields)
    return packed_bytes_in(fields)


def cuda_backend():
    pytest.importorskip("triton")
    from baton.kernels.cuda.backend import CudaBackend

    return CudaBackend(CPU, torch.bfloat16, attention="triton")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: ReferenceBackend(CPU, torch.bfloat16),
        lambda: CpuBackend(torch.bfloat16),
        cuda_backend,
    ],
    ids=["reference", "cpu", "cuda"],
)
def test_quantized_layers_take_half_the_bytes_as_the_dry_run_predicts(tmp_path, kind, make):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 256}
    folder, backend = fp8_checkpoint(tmp_path, "qwen3_moe", kind, **sizes), make()

    def measure(folder):
        tensors = SafetensorsSource(folder)
        model, _ = build(
            folder, lambda c: WeightLoader(tensors, c, Shard(), backend, 8, lambda _: None)
        )
        return packed_bytes_in(model.layers), dry_run(folder, tensors, Shard()).packed_bytes(
            "bfloat16"
        )

    (in_fp8, fp8_estimate), (in_floats, plain_estimate) = (
        measure(folder),
        measure(tmp_path / "plain"),
    )
    assert 0.5 < in_fp8 / in_floats < 0.52
    # The CPU keeps a block's scale for each of its rows.
    slack = 0.035 if isinstance(backend, CpuBackend) else 0
    assert in_floats - in_fp8 == pytest.approx(plain_estimate - fp8_estimate, rel=slack, abs=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v32"])
def test_the_config_alone_gives_the_sizes_that_the_files_do(checkpoints, family, kind):
    folder, plain = checkpoints(family, kind)
    for shard in (Shard(), Shard(1, 2), Shard(0, 1, 1, 2)):
        sources = (
            (folder, SafetensorsSource(folder)),
            (folder, RandomTensorSource()),
            (plain, RandomTensorSource()),
        )
        files, alone, in_floats = (
            (each.packed_bytes("bfloat16"), each.decode_step_bytes("bfloat16", 0))
            for each in (dry_run(*source, shard) for source in sources)
        )
        assert files == alone
        assert all(
            0.5 * whole < part < 0.8 * whole for part, whole in zip(files, in_floats, strict=True)
        )


def test_dummy_weights_are_fp8_and_the_same_on_two_ranks(checkpoints):
    folder, plain = checkpoints("qwen3_moe")
    in_fp8, in_floats = (load_small(each, load_format="dummy") for each in (folder, plain))
    assert in_fp8.step_bytes < 0.5 * in_floats.step_bytes

    def partial_hash(shard):
        def loader(config):
            return WeightLoader(
                RandomTensorSource(), config, shard, kv_quantization.REFERENCE, 8, lambda _: None
            )

        return build(folder, loader)[1].partial_hash

    assert (partial_hash(Shard()) - sum(partial_hash(Shard(r, 2)) for r in (0, 1))) % 2**64 == 0


def without(name):
    return lambda tensors: tensors.pop(name)


def replaced(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


def poked(name, value):
    return lambda tensors: tensors[name][-1, -1].fill_(value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            without(f"{DOWN}_scale_inv"),
            r"lacks the tensor .*down_proj.weight_scale_inv, .*\[2, 3\]",
        ),
        (replaced(f"{DOWN}_scale_inv", torch.t), r"has shape \[3, 2\], but .* implies \[2, 3\]"),
        (replaced(f"{DOWN}_scale_inv", torch.Tensor.int), "weight_scale_inv is I32, not F32"),
        *(
            (poked(f"{DOWN}_scale_inv", value), "down_proj.weight_scale_inv is damaged")
            for value in (torch.nan, torch.inf, -1)
        ),
        (poked(DOWN, torch.nan), "down_proj.weight is damaged: it holds NaN"),
        (replaced(DOWN, lambda codes: codes.view(torch.float8_e5m2)), "weight is F8_E5M2"),
        (
            replaced(f"{LAYER}.mlp.up_proj.weight", torch.Tensor.float),
            r"gate_proj is quantized \(fp8\), so .*up_proj must be",
        ),
        (
            replaced("model.embed_tokens.weight", lambda table: table.to(torch.float8_e4m3fn)),
            "embed_tokens.weight is F8_E4M3",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_tensor_s_name(dense, damage, message):
    rewrite(dense, damage)
    with pytest.raises(StartupError, match=message):
        load_small(dense)


def test_codes_without_a_quantization_config_are_refused(dense):
    edit_config(dense, remove=["quantization_config"])
    with pytest.raises(StartupError, match=r"is F8_E4M3, .* only with a quantization_config"):
        load_small(dense)


def test_an_expert_that_is_stored_unlike_the_first_is_refused(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("qwen3_moe")[0], tmp_path / "fp8")
    rewrite(folder, replaced(f"{LAYER}.mlp.experts.2.up_proj.weight", torch.Tensor.float))
    with pytest.raises(StartupError, match=r"experts.2.up_proj.weight is F32, .* stored alike"):
        load_small(folder)
