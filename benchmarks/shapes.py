"""The configs of the models that are measured with random weights."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from baton.cache.spec import FullAttentionSpec, KVCacheGroup

Shape = dict[str, Any]  # as in config.json

LLAMA_8B: Shape = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16_384,
    "rope_theta": 500_000,
    "dtype": "bfloat16",
}
LLAMA_1B: Shape = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
QWEN3_30B: Shape = LLAMA_8B | {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
QWEN3_235B: Shape = {  # only the fields that determine its KV's shape
    "num_hidden_layers": 94,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "dtype": "bfloat16",
}
SMOL_135M: Shape = LLAMA_8B | {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
TINY: Shape = LLAMA_8B | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
}
TINY_MOE: Shape = QWEN3_30B | TINY | {"model_type": "qwen3_moe", "moe_intermediate_size": 32}
TINY_MOE |= {"num_experts": 4, "num_experts_per_tok": 2}


def kv_of(shape: Shape, page_size: int = 16) -> KVCacheGroup:
    sizes = shape["num_hidden_layers"], shape["num_key_value_heads"], shape["head_dim"]
    return KVCacheGroup("full", FullAttentionSpec(), *sizes, shape["dtype"], page_size)


def write(shape: Shape, folder: Path) -> Path:
    """Writes a config and a tokenizer, which is all that `--load-format dummy` needs."""
    (folder / "config.json").write_text(json.dumps(shape))
    words = {f"w{token}": token for token in range(shape["vocab_size"])}
    Tokenizer(models.WordLevel(words, unk_token="w0")).save(str(folder / "tokenizer.json"))
    return folder
