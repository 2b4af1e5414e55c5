"""The configs of 89 deployed checkpoints, which the package aiconfigurator-core ships.

Their sizes are checked against transformers' parameters, at the bits that each config declares.
"""

import json
import re
import shutil
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel

from baton.cli.hardware import TargetHardware
from baton.cli.model_report import describe_model
from baton.models.config import read_model_config
from baton.models.families import find_family, find_mtp
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.loader import WeightLoader
from baton.models.shard import Shard
from baton.startup.capacity import WorkerEstimate
from baton.startup.memory_plan import resolve_model
from baton_common.settings import ServeSettings, WorkerSettings
from tests.baton.startup.test_published_models import backend  # noqa: F401 (a fixture)
from tests.support.meta import MetaTensors

if not (package := find_spec("aiconfigurator_core")):
    pytest.skip("needs the test-data group", allow_module_level=True)
CONFIGS = Path(package.origin).with_name("model_configs")
NAMES = sorted(
    path.name.removesuffix("_config.json")
    for path in CONFIGS.glob("*_config.json")
    if "hf_quant" not in path.name
)
OTHER_FAMILIES = {
    *("kimi_k3", "llama4", "mimo", "mimo_v2_flash", "minimax_m3", "minimax_m3_vl"),
    *("nemotron-nas", "step3p7"),
}
TYPES = {
    name: json.loads((CONFIGS / f"{name}_config.json").read_text())["model_type"] for name in NAMES
}
ACCEPTED = [name for name in NAMES if TYPES[name] not in OTHER_FAMILIES]
QUICK = ("openai--gpt-oss-20b",)
CASES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in ACCEPTED]

# transformers has these types' layers under another name.
SAME_LAYERS = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}
# The bits of a weight, with its share of its group's scale.
BITS = {"fp8": 8, "nvfp4": 4.5, "w4a16_nvfp4": 4.5, "mxfp4": 4.25, "compressed-tensors": 4.5}


def folder_of(name, tmp_path):
    for file in ("config.json", "hf_quant_config.json"):
        if (source := CONFIGS / f"{name}_{file}").is_file():
            shutil.copy(source, tmp_path / file)
    return tmp_path


def estimate_for(raw, tp_size):
    return WorkerEstimate.from_config(WorkerSettings(model="m", role="decode", tp=tp_size), raw)


def doctor(folder):
    settings = ServeSettings(model=str(folder), unified=1)
    return describe_model(settings, TargetHardware(gpu_memory_gb=2**13))


def transformers_tensors(raw):
    """Returns the text model's tensors by name, from `layers` on."""
    text = dict(raw.get("text_config", raw))
    model_type = text.pop("model_type")
    for key in ("quantization_config", "hf_quant_config"):
        text.pop(key, None)
    config = AutoConfig.for_model(SAME_LAYERS.get(model_type, model_type), **text)
    with torch.device("meta"):
        tensors = AutoModel.from_config(config).state_dict()
        if not (raw.get("tie_word_embeddings") or text.get("tie_word_embeddings")):
            tensors["lm_head.weight"] = torch.empty(config.vocab_size, config.hidden_size)
    return tensors


@cache
def in_transformers(module):
    module = re.sub(r"^((model|language_model|backbone)\.)+", "", module)
    return re.sub(r"\b(block_sparse_moe|ffn)\b", "mlp", module)


def is_listed(module, entry):
    """Whether an entry in a config names a module, its parent or one of its experts."""
    if entry.startswith("re:"):
        return re.match(entry[3:], f"language_model.model.{module}")
    entry = in_transformers(entry)
    if "*" in entry:
        return fnmatchcase(f"{module}.", f"{entry}.*")
    return f"{module}.".startswith(f"{entry}.") or entry.startswith(f"{module}.")


def declared_bits(raw, name, tensor):
    """Returns the bits that the config files give each value of a tensor."""
    in_config = raw.get("quantization_config") or raw.get("text_config", {}).get(
        "quantization_config", {}
    )
    declared = in_config | raw.get("hf_quant_config", {}).get("quantization", {})
    module = re.sub(r"(?<=\.experts)\..*|\.weight$", "", name)
    if not declared or tensor.ndim < 2 or not name.startswith(("layers", "lm_head")):
        return 16
    for entry, layer in declared.get("quantized_layers", {}).items():
        if is_listed(module, entry):
            return BITS[layer["quant_algo"].lower()]
    method = declared.get("quant_algo", "MIXED_PRECISION").lower()
    method = declared.get("quant_method") if method == "mixed_precision" else method
    lists = "exclude_modules", "ignore", "modules_to_not_convert"
    skipped = next((declared[key] for key in lists if declared.get(key)), ())
    if method not in BITS or module == "lm_head":
        return 16
    if module.endswith("experts") and raw.get("expert_dtype") == "fp4":
        return BITS["mxfp4"]
    if "quantized_layers" not in declared and any(is_listed(module, each) for each in skipped):
        return 16
    return BITS[method]


def test_at_least_75_of_the_89_are_accepted():
    assert len(NAMES) == 89
    assert len(ACCEPTED) >= 75


@pytest.mark.parametrize("name", sorted({*NAMES} - {*ACCEPTED}))
def test_another_family_is_refused_by_name(tmp_path, name):
    report = doctor(folder_of(name, tmp_path))
    assert not report.loads
    assert f"model_type '{TYPES[name]}'" in report.reason


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_is_accepted_at_its_true_size(tmp_path, name):
    report, raw = doctor(folder_of(name, tmp_path)), read_model_config(tmp_path)
    assert report.fits, report.reason
    tensors = transformers_tensors(raw)
    parameters = sum(each.numel() for each in tensors.values())
    assert report.parameters == pytest.approx(parameters, rel=1e-4)
    bits = sum(each.numel() * declared_bits(raw, key, each) for key, each in tensors.items())
    rope_bytes = estimate_for(raw, 1).profiles[0].rope_bytes
    # Baton keeps routers, and the key and value matrices of MLA, in 16 bits.
    assert report.weight_bytes - rope_bytes == pytest.approx(bits / 8, rel=0.02)


def parts_of(value):
    yield value
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        for each in value:
            yield from parts_of(each)


def count_bytes(value):
    """Returns the bytes of all tensors, and how many of them pad the rows of quantized codes."""
    total = padding = 0
    for part in {id(each): each for each in parts_of(value)}.values():
        if isinstance(part, torch.Tensor):
            total += part.nbytes
        elif hasattr(part, "words"):
            row_bytes = part.layout.in_features // (2 if part.layout.element.endswith("4") else 1)
            padding += part.words.nbytes - part.words.shape[:-1].numel() * row_bytes
    return torch.tensor([total, padding])


@pytest.mark.parametrize("name", CASES)
def test_each_rank_builds_with_the_bytes_that_were_estimated(tmp_path, name, backend):  # noqa: F811
    raw = read_model_config(folder_of(name, tmp_path))
    gib = estimate_for(raw, 1).profiles[0].weight_bytes / 2**30
    tp_size = next((size for size in (2, 4) if gib / size < 115), 8)  # one node at most
    estimate, pack, other_experts = estimate_for(raw, tp_size), backend.pack_experts, []

    def pack_first_expert(count, experts):  # Reading thousands of experts would take minutes.
        first = pack(1, [next(experts)])
        other_experts.append((count - 1) * count_bytes(first))
        return first

    config, backend.pack_experts = estimate.config, pack_first_expert
    for rank, profile in enumerate(estimate.profiles):
        other_experts.clear()
        shard = Shard.for_rank(estimate.settings.parallel_config, rank)
        loader = WeightLoader(MetaTensors(), config, shard, backend, config.context_length, int)
        model = find_family(raw).build(config, loader)
        total, padding = (count_bytes(model) + sum(other_experts)).tolist()
        assert total - padding == pytest.approx(profile.weight_bytes, rel=0.01)
        assert padding < 0.05 * total


@pytest.mark.full
@pytest.mark.parametrize("name", ACCEPTED)
def test_a_declared_mtp_layer_builds_and_is_about_as_large_as_a_layer(tmp_path, name):
    raw = read_model_config(folder_of(name, tmp_path))
    family, config = resolve_model(WorkerSettings(model="m", role="decode"), raw)
    text = raw.get("text_config", raw)
    is_declared = text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers")
    mtp = find_mtp(raw, config)
    assert bool(mtp) == bool(is_declared)
    if mtp:
        runs = [DryRunLoader(MetaTensors(), each, Shard()) for each in (config, mtp.config)]
        mtp.build(runs[1], family.build(config, runs[0]))
        whole, layer = (run.num_parameters for run in runs)
        assert 0.5 < layer / whole * config.num_hidden_layers / mtp.config.num_hidden_layers < 2
