"""The text model of Qwen3-VL, which is Qwen3.

Its multimodal RoPE (M-RoPE) is plain RoPE on text, where all three axes have the same position.
"""

from typing import ClassVar

from baton.models.config import Json, ModelConfig
from baton.models.families import qwen3


class Qwen3VLTextConfig(ModelConfig):
    """The config of Qwen3-VL's text model, which has no sliding windows."""

    fixed_keys: ClassVar[Json] = {"use_sliding_window": False}


DEFAULTS = qwen3.DEFAULTS | {
    "schema": Qwen3VLTextConfig,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
}

build = qwen3.build
