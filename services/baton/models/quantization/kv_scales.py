"""The scales by which keys and values are divided before a quantized KV cache stores them.

FP8 formats use the checkpoint's scales. Formats that rotate a vector before quantizing it spread
the error of a key's largest features over all its features, even if the queries ignore the large
ones. For those formats, each key feature is scaled down and the matching query feature up, until
the projection weights make both equally large. That leaves the attention scores unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.head_sharding import rank_heads
from baton.cache.quantization import is_rotated
from baton.kernels.interface import Ops
from baton.kernels.params import KVScales
from baton.models.config import ModelConfig
from baton.models.loading.weights import ReadTensor, Weights
from baton_common.errors import StartupError

Floats = NDArray[np.float32]
QKNorm = bool | Literal["all_heads"]  # True normalizes each head on its own
_Scales = tuple[float, ...]
_MAX_IMBALANCE = 32.0  # bounds the scale of a feature whose weights are all close to zero


def _checkpoint_scales(config: ModelConfig, weights: Weights, layer: int, part: str) -> _Scales:
    """Returns the checkpoint's FP8 scale for each KV head of a layer, over all ranks.

    `part` is "k" or "v". Quantization tools store the scale under different names. It is 1 if the
    checkpoint has none, or if the KV cache is not FP8.
    """
    heads = config.num_key_value_heads  # 1 for a model with latent attention
    if not config.kv_format.startswith("fp8"):
        return (1.0,) * heads
    name, scale = f"{config.layer_name(layer)}.self_attn", f"{part}_scale"
    for suffix in (scale, f"{part}_proj.{scale}", f"attn.{scale}", "kv_scale"):
        if found := weights.optional_values(f"{name}.{suffix}"):
            if len(found) not in (1, heads) or not all(0 < each < np.inf for each in found):
                raise StartupError(
                    f"the tensor {name}.{suffix} must hold a positive scale for the layer, "
                    f"or for each of its {heads} KV heads, and not {list(found[:8])}"
                )
            return found * (heads // len(found))
    return (1.0,) * heads


def latent_kv_scale(config: ModelConfig, weights: Weights, layer: int) -> float:
    """Returns the FP8 scale of a latent, which is both key and value and takes the key's scale."""
    return _checkpoint_scales(config, weights, layer, "k")[0]


def maybe_scale(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)


@dataclass(frozen=True)
class KVScaleLoader:
    """Computes the `KVScales` of one GQA layer from its weights."""

    config: ModelConfig
    layer: int
    has_bias: bool
    qk_norm: QKNorm
    is_gated: bool
    rotary_dim: int
    input_norms: Sequence[str] = ("input_layernorm",)  # the input is their concatenated outputs

    def load(self, weights: Weights) -> KVScales | None:
        """Returns the scales of this rank's KV heads, or None if the KV cache is not quantized."""
        config, shard = self.config, weights.shard
        if not config.kv_format:
            return None
        heads = rank_heads(config.num_key_value_heads, shard.tp_size, shard.tp_rank)
        stored = [_checkpoint_scales(config, weights, self.layer, part) for part in "kv"]

        def compute(source: ReadTensor) -> Tensor:
            scales = np.array(stored, np.float32)[:, heads, None].repeat(config.head_dim, axis=2)
            if is_rotated(config.kv_format):
                scales[0] *= [self._balance(source, head) for head in heads]
            return torch.from_numpy(scales)

        shape = 2, len(heads), config.head_dim
        return KVScales(*weights.derived_parameter(f"scales of layer {self.layer}", shape, compute))

    def _balance(self, source: ReadTensor, head: int) -> Floats:
        """Returns the per-feature key scales that balance one KV head against its queries.

        It reads all query heads of that KV head, including those on other ranks, so the result is
        the same at every TP size.
        """
        config = self.config
        group_size = config.num_attention_heads // config.num_key_value_heads
        heads = range(head * group_size, (head + 1) * group_size)
        queries = sum(self._mean_squares(source, "q", each) for each in heads)
        scales = np.sqrt(np.sqrt(self._mean_squares(source, "k", head) / queries))
        median = np.sort(scales)[len(scales) // 2]
        balanced: Floats = np.clip(scales / median, 1 / _MAX_IMBALANCE, _MAX_IMBALANCE)
        return balanced

    def _mean_squares(self, source: ReadTensor, part: str, head: int) -> Floats:
        """Returns the mean square of each feature of a "q" or "k" head, for a white-noise input."""
        config, width = self.config, self.config.head_dim
        heads = config.num_attention_heads if part == "q" else config.num_key_value_heads
        stride = width * (2 if part == "q" and self.is_gated else 1)
        rows, hidden = range(head * stride, head * stride + width), config.hidden_size

        def read(name: str, shape: tuple[int, ...], first: range) -> Floats:
            name, others = f"{config.layer_name(self.layer)}.{name}", map(range, shape[1:])
            return source(name, shape, (first, *others)).float().numpy()

        def norm_weight(name: str, size: int) -> Floats:
            return read(f"{name}.weight", (size,), range(size)) + config.norm_offset

        gains = np.concatenate([norm_weight(name, hidden) for name in self.input_norms])
        matrix = read(f"self_attn.{part}_proj.weight", (heads * stride, len(gains)), rows)
        squares = _sum_of_squares(matrix * gains)
        if self.has_bias:
            squares += np.square(read(f"self_attn.{part}_proj.bias", (heads * stride,), rows))
        if self.qk_norm == "all_heads":
            squares *= np.square(norm_weight(f"self_attn.{part}_norm", heads * width)[rows])
        elif self.qk_norm:
            squares *= np.square(norm_weight(f"self_attn.{part}_norm", width))
        # RoPE mixes the two features of a pair, so they must get the same scale.
        rotated = squares[: self.rotary_dim]
        rotated[:] = (rotated + np.roll(rotated, self.rotary_dim // 2)) / 2
        return np.maximum(squares, np.float32(1e-12))


def _sum_of_squares(rows: Floats) -> Floats:
    """Sums each row's squares in fixed point, since float sums vary with the CPU's vector width."""
    squares = np.square(rows)
    step = np.maximum(squares.max(axis=1), np.float32(1e-24)) / 2**24
    total: Floats = (squares / step[:, None]).astype(np.int32).sum(axis=1).astype(np.float32) * step
    return total
