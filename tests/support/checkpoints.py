"""Tiny random checkpoints, written by transformers, with a tokenizer and a chat template."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)
from transformers.utils.logging import disable_progress_bar

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS_TOKENS = [2, 0]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SHAPE = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
# The types that transformers has under another name.
ALIASES = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 1, "patch_size": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
_QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 16, "deepstack_visual_indexes": []}
# The families that are published only as multimodal models: that model's type, its text model's
# type, and its vision config.
MULTIMODAL = {
    "qwen3_vl_text": ("qwen3_vl", "qwen3_vl_text", _QWEN_TOWER),
    "qwen3_vl_moe_text": ("qwen3_vl_moe", "qwen3_vl_moe_text", _QWEN_TOWER),
    "mistral3": ("mistral3", "mistral", _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "kimi_k25": ("kimi_k25", "deepseek_v3", _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}),
}
_CORPUS = """
The system tells the user and the assistant that this is a story of a small world. Hello there!
Once upon a time one quick brown fox would jump over the lazy dog, and then they were both tired.
What is the capital of France? Paris is the answer to that question, which you can find in a book.
Count with me: one two three four five six seven eight nine ten. Stop when you have had enough.
"""


def tiny_checkpoint(folder, model_type="llama", *, seed=0, max_shard_size="1GB", **config) -> Path:
    """Writes a float32 checkpoint into `folder`. `config` overrides keys of config.json."""
    folder = Path(folder)
    disable_progress_bar()
    model_config = _transformers_config(model_type, SHAPE | config)
    model = auto_class(model_config).from_config(model_config, dtype=torch.float32)
    _randomize(model, torch.Generator().manual_seed(seed))
    model.generation_config = GenerationConfig(bos_token_id=1, eos_token_id=EOS_TOKENS)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    if model_type in MULTIMODAL:
        for file in folder.glob("*.safetensors"):
            tensors = dict(_as_published(*each) for each in load_file(file).items())
            save_file(tensors, file, {"format": "pt"})
    if model_type in ALIASES:
        edit_config(folder, model_type=model_type)
    text = model.config.get_text_config()
    _write_tokenizer(folder, text.vocab_size, text.max_position_embeddings)
    return folder


def auto_class(config):
    """Returns the class with which transformers builds a model that generates text."""
    is_multimodal = any(config.model_type == outer for outer, _, _ in MULTIMODAL.values())
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def edit_config(folder, *, remove=(), **changes):
    """Edits config.json, for example to add legacy keys that transformers no longer writes."""
    path = Path(folder) / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | changes))


def _transformers_config(model_type, keys):
    keys = copy.deepcopy(keys)  # transformers fills in the dicts that it is given
    if model_type not in MULTIMODAL:
        return AutoConfig.for_model(ALIASES.get(model_type, model_type), **keys)
    outer, text_type, vision = MULTIMODAL[model_type]
    text = {
        "model_type": keys.pop("text_model_type", text_type),
        "tie_word_embeddings": False,
    } | keys
    tied = text["tie_word_embeddings"]
    return AutoConfig.for_model(
        outer, text_config=text, vision_config=dict(vision), tie_word_embeddings=tied
    )


def _as_published(name, tensor):
    """Undoes the two ways in which transformers saves Kimi K2.5 and Qwen3-VL differently."""
    is_experts = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    published = name.replace("language_model.model.blocks.", "language_model.model.layers.")
    return published, (tensor.mT if is_experts else tensor).contiguous().clone()


@torch.no_grad()
def _randomize(model, generator):
    """Sets large weights. With transformers' small ones, attention hardly affects the output."""
    family = model.config.model_type
    zero_centered = any(each in family for each in ("gemma3", "qwen3_5", "qwen3_next"))
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        # The heads' memory ranges from about one token to hundreds. Mamba's slowly decaying heads
        # also get a small time step, or their state would dominate the output.
        if name.endswith(("mamba.A_log", "mamba.dt_bias", "mixer.A_log", "mixer.dt_bias")):
            parameter.copy_(0.2 * noise + torch.linspace(-3, 0, len(noise)).roll(1))
        elif name.endswith("A_log"):
            parameter.copy_(0.2 * noise + torch.linspace(-7, 0, len(noise)).roll(1))
        elif name.endswith("sinks") and model.config.model_type == "gpt_oss":
            parameter.copy_(noise + 7)  # a smaller sink would vanish among hundreds of keys
        elif name.endswith(("position_bias", "sinks", "base")):
            parameter.copy_(noise)
        elif "gemma4" in family and name.endswith("k_norm.weight"):  # its softmax scale is 1
            parameter.copy_(0.06 * noise + 0.3)
        elif parameter.dim() > 1:
            parameter.copy_(noise * 1.5 / max(1, parameter.shape[-1]) ** 0.5)
        else:
            offset = zero_centered and "norm" in name and "linear_attn" not in name
            parameter.copy_(0.2 * noise + (0 if name.endswith("bias") or offset else 1))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        elif name.endswith("tid2eid"):
            scores = torch.rand(len(buffer), model.config.n_routed_experts, generator=generator)
            buffer.copy_(scores.topk(buffer.shape[1]).indices)


def _write_tokenizer(folder, vocab_size, context_length):
    """Writes a byte-level BPE with only English merges, so Korean and emoji span several tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
        "model_max_length": context_length,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
