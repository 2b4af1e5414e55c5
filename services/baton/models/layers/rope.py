"""Rotary position embeddings (RoPE): the config of each scaling method, and its cos/sin cache."""

import math
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor

from baton.models.kv_key import KeyedConfig

_CHUNK_POSITIONS = 4096  # positions computed at a time, so that temporaries stay small


class _BaseRope(KeyedConfig):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(1, ge=0, le=1)

    kv_key_fields: ClassVar[tuple[str, ...]] = ("rope_theta", "partial_rotary_factor")

    def rotary_dim(self, head_dim: int) -> int:
        """Returns how many of a head's features are rotated, rounded up to whole pairs."""
        dim = int(head_dim * self.partial_rotary_factor)
        return dim + dim % 2

    def cos_sin_cache(self, positions: int, head_dim: int) -> Tensor:
        """Returns `[positions, rotary_dim]`, with each position's cosines followed by its sines.

        The angles are computed in float32, because models were trained with that rounding at
        distant positions.
        """
        frequencies = self.scale_frequencies(self.base_frequencies(head_dim))
        table = torch.empty(positions, self.rotary_dim(head_dim))
        for start in range(0, positions, _CHUNK_POSITIONS):
            rows = table[start : start + _CHUNK_POSITIONS]
            angles = torch.outer(torch.arange(start, start + len(rows)).float(), frequencies)
            torch.cat([angles.cos(), angles.sin()], dim=1, out=rows).mul_(self.cos_sin_scale())
        return table

    def base_frequencies(self, head_dim: int) -> Tensor:
        """Returns the frequency of each rotated pair of features, before scaling."""
        return self._geometric_frequencies(int(head_dim * self.partial_rotary_factor))

    def scale_frequencies(self, frequencies: Tensor) -> Tensor:
        return frequencies

    def cos_sin_scale(self) -> float:
        return 1.0

    def _geometric_frequencies(self, dim: int) -> Tensor:
        return 1.0 / self.rope_theta ** (torch.arange(0, dim, 2).float() / dim)


class DefaultRope(_BaseRope):
    """RoPE without scaling."""

    rope_type: Literal["default"]

    kv_key_fields: ClassVar[tuple[str, ...]] = (*_BaseRope.kv_key_fields, "rope_type")


class LinearRope(_BaseRope):
    """Linear scaling (position interpolation), which divides every frequency by `factor`."""

    rope_type: Literal["linear"]
    factor: PositiveFloat

    kv_key_fields: ClassVar[tuple[str, ...]] = (*_BaseRope.kv_key_fields, "rope_type", "factor")

    def scale_frequencies(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class ProportionalRope(_BaseRope):
    """Gemma 4's partial RoPE, which keeps the pairs and frequencies of a whole head.

    Only the fastest `partial_rotary_factor` of the pairs rotate. The others have frequency 0.
    """

    rope_type: Literal["proportional"]
    factor: PositiveFloat = 1

    kv_key_fields: ClassVar[tuple[str, ...]] = (*_BaseRope.kv_key_fields, "rope_type", "factor")

    def rotary_dim(self, head_dim: int) -> int:
        return head_dim + head_dim % 2

    def base_frequencies(self, head_dim: int) -> Tensor:
        frequencies = self._geometric_frequencies(head_dim)
        frequencies[int(self.partial_rotary_factor * head_dim // 2) :] = 0
        return frequencies

    def scale_frequencies(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class Llama3Rope(_BaseRope):
    """Llama 3's scaling, which divides low frequencies by `factor` and keeps high ones.

    A frequency is low if it makes fewer than `low_freq_factor` rotations over the original context,
    and high if it makes more than `high_freq_factor`. Those between are blended.
    """

    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *_BaseRope.kv_key_fields,
        *("rope_type", "factor", "low_freq_factor", "high_freq_factor"),
        "original_max_position_embeddings",
    )

    def scale_frequencies(self, frequencies: Tensor) -> Tensor:
        rotations = frequencies * self.original_max_position_embeddings / math.tau
        unscaled = _ramp(rotations, self.low_freq_factor, self.high_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, unscaled)


class YarnRope(_BaseRope):
    """YaRN scaling, which blends scaled and unscaled frequencies by index, and scales attention."""

    rope_type: Literal["yarn"]
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *_BaseRope.kv_key_fields,
        *("rope_type", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"),
        *("truncate", "attention_factor", "mscale", "mscale_all_dim"),
    )

    def scale_frequencies(self, frequencies: Tensor) -> Tensor:
        pairs, context = len(frequencies), self.original_max_position_embeddings
        # The indices of the frequencies that make `beta_fast` and `beta_slow` rotations over the
        # original context.
        first, last = (
            pairs * math.log(context / math.tau / rotations, self.rope_theta)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        scaled = _ramp(torch.arange(pairs).float(), max(first, 0), min(last, 2 * pairs - 1))
        return torch.lerp(frequencies, frequencies / self.factor, scaled)

    def cos_sin_scale(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.get_mscale(self.mscale) / self.get_mscale(self.mscale_all_dim)
        return self.get_mscale(1)

    def get_mscale(self, mscale: float) -> float:
        return yarn_mscale(self.factor, mscale)


class LongRope(_BaseRope):
    """Phi-3's LongRoPE, which divides each frequency by its own factor, and scales attention.

    transformers switches from `short_factor` to `long_factor` when a sequence outgrows the original
    context, and then recomputes its KV. Cached KV cannot switch, so a worker uses one list for all
    sequences: `long_factor` if its context length exceeds the original one.
    """

    rope_type: Literal["longrope"]
    factor: PositiveFloat
    original_max_position_embeddings: int = Field(gt=1)
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    attention_factor: float | None = None
    use_long_factor: bool

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *_BaseRope.kv_key_fields,
        *("rope_type", "factor", "original_max_position_embeddings", "short_factor"),
        *("long_factor", "attention_factor", "use_long_factor"),
    )

    def scale_frequencies(self, frequencies: Tensor) -> Tensor:
        factors = self.long_factor if self.use_long_factor else self.short_factor
        return frequencies / torch.tensor(factors)

    def cos_sin_scale(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_max_position_embeddings))


RopeConfig = Annotated[
    DefaultRope | LinearRope | ProportionalRope | Llama3Rope | YarnRope | LongRope,
    Field(discriminator="rope_type"),
]


def yarn_mscale(factor: float, mscale: float = 1) -> float:
    """Returns the gain that YaRN gives queries and keys in a context `factor` times as long."""
    return 1 + 0.1 * math.log(max(factor, 1)) * mscale


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """Rises linearly from 0 at `start` to 1 at `end`, and is constant outside that range."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)
