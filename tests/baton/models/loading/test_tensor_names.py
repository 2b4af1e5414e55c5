"""The same weights load alike under every published tensor naming and layout."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.models.config import parse_config, read_model_config
from baton.models.families import find_family
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource
from baton.models.quantization.format import QuantizationConfig
from baton.models.shard import Shard
from baton_common.errors import StartupError
from tests.support.checkpoints import edit_config
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, generate, load_small, random_tokens

# Maps transformers' tensor names to DeepSeek's. The replacements are applied in order.
DEEPSEEK_NAMES = {
    "self_attn.compressor.indexer.scorer.weights_proj": "attn.indexer.weights_proj",
    "self_attn.compressor.indexer.q_b_proj": "attn.indexer.wq_b",
    "self_attn.compressor.indexer": "attn.indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "kv_proj": "wkv",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "hc_head.hc_": "hc_head_",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "mlp": "ffn",
    "embed_tokens": "embed",
    "lm_head": "head",
    "model.": "",
}
VISION_CONFIGS = {
    "gemma3": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 2,
    },
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 64,
    },
}


def rewrite(folder, tensors):
    own = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    save_file(own, folder / "model.safetensors")


def unfuse_experts(tensors):
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for index, matrix in enumerate(tensor):
            for part, values in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{module}.{index}.{part}.weight", values


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "granitemoehybrid", "qwen3_5_moe_text", "deepseek_v3", "deepseek_v4"]
)
def test_experts_load_fused_or_unfused(tmp_path, family):
    saved = load_small(family_checkpoint(tmp_path, family), cpu_threads=1).weights_id
    fused = {name: each.clone() for name, each in Oracle(tmp_path).model.state_dict().items()}
    assert any(name.endswith("experts.gate_up_proj") for name in fused)
    for tensors in (fused, dict(unfuse_experts(fused))):
        rewrite(tmp_path, tensors)
        assert load_small(tmp_path, cpu_threads=1).weights_id == saved


def test_deepseeks_own_names_load_and_multi_token_prediction_is_left_out(tmp_path):
    saved = load_small(family_checkpoint(tmp_path, "deepseek_v4"), cpu_threads=1).weights_id
    tensors = {"mtp.0.attn.wkv.weight": torch.ones(3, 3), "mtp.0.hc_head_fn": torch.ones(3, 3)}
    for name, tensor in unfuse_experts(Oracle(tmp_path).model.state_dict()):
        for theirs, own in DEEPSEEK_NAMES.items():
            name = name.replace(theirs, own)
        tensors[name] = tensor
    assert tensors.keys() >= {
        "embed.weight",
        "norm.weight",
        "layers.0.attn.kv_norm.weight",
        "layers.0.ffn.gate.tid2eid",
        "layers.0.ffn.experts.0.w1.weight",
        "layers.1.attn.indexer.compressor.ape",
        "layers.1.ffn.gate.bias",
        "layers.2.hc_attn_fn",
    }
    rewrite(tmp_path, tensors)
    assert load_small(tmp_path, cpu_threads=1).weights_id == saved


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda table: table + 1, "values outside 0 to 3"), (torch.Tensor.float, "F32, not I32")],
)
def test_a_bad_hash_table_is_refused_by_name(tmp_path, change, message):
    tensors = load_file(family_checkpoint(tmp_path, "deepseek_v4") / "model.safetensors")
    (name,) = [name for name in tensors if name.endswith("tid2eid")]
    rewrite(tmp_path, tensors | {name: change(tensors[name])})
    with pytest.raises(StartupError, match=f"tid2eid.*{message}"):
        load_small(tmp_path, cpu_threads=1)


@pytest.mark.parametrize("wrapper", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, wrapper):
    tied = {"tie_word_embeddings": wrapper != "qwen3_5_moe"}
    text = Oracle(family_checkpoint(tmp_path / "text", f"{wrapper}_text", **tied))
    tower = VISION_CONFIGS[wrapper.removesuffix("_moe")]
    parts = {"text_config": text.model.config.to_dict(), "vision_config": tower}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(wrapper, **parts, **tied))
    model.model.language_model.load_state_dict(text.model.model.state_dict())
    model.lm_head.load_state_dict(text.model.lm_head.state_dict())
    folder = tmp_path / "wrapped"
    model.save_pretrained(folder)
    assert any(re.search("visual|vision", name) for name in load_file(folder / "model.safetensors"))
    loaded = load_small(folder, cpu_threads=1)
    generate(loaded, ManualRequest(loaded, random_tokens(60)), 3).assert_matches(text)

    rewrite(folder, model.state_dict())
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=[5])
    words = models.WordLevel({f"w{token}": token for token in range(10)}, unk_token="w0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    tokens = {"tokenizer_class": "TokenizersBackend", "eos_token": "w9"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    again = load_small(folder, cpu_threads=1)
    assert (again.weights_id, again.eos_tokens) == (loaded.weights_id, (5, 2, 9))

    edit_config(folder, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(StartupError, match=r"quantized \(bitsandbytes\)"):
        load_small(folder, cpu_threads=1)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_alone_gives_the_name_that_a_matrix_has_in_the_files(tmp_path, family):
    raw, modules = read_model_config(family_checkpoint(tmp_path, family)), []

    class Recorder(QuantizationConfig):
        def format_of(self, module):
            modules.append(module)

    config = parse_config(raw, find_family(raw).DEFAULTS)
    config = config.model_copy(update={"quant_config": Recorder()})
    find_family(raw).build(config, DryRunLoader(RandomTensorSource(), config, Shard()))
    files = SafetensorsSource(tmp_path, config.tensor_renames)
    # A part of a fused or stacked tensor has no name of its own in the files, and neither has a
    # matrix that is a parameter of a layer or of the model.
    stored = [each for each in modules if files.header(f"{each.name}.weight")]
    named = [(files.stored_name(each.name), each.checkpoint_names) for each in stored]
    unknown = [name for name, guesses in named if name not in guesses]
    assert named
    assert [
        name
        for name in unknown
        if not re.search(r"experts(\.\D|$)|\.\d+$|^model(\.hc_head)?$", name)
    ] == []
