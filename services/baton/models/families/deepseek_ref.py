"""DeepSeek V4, under the `model_type` of SGLang's FP8 checkpoints."""

from baton.models.families import deepseek_v4

DEFAULTS = deepseek_v4.DEFAULTS

build = deepseek_v4.build
find_mtp = deepseek_v4.find_mtp
