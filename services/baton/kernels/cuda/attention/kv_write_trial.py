"""The trial of the kernels that come before attention: norms, RoPE, and the write of K and V."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention.rope import rope_and_write_kv
from baton.kernels.cuda.kv_cache.quantization import change_basis, write_quantized_kv
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import (
    Candidate,
    Case,
    Noise,
    Trial,
    rounding_tolerance,
    within,
)
from baton.kernels.params import AttentionParams, KVScales, NormParams, RopeParams
from baton.kernels.reference import rowwise
from baton.kernels.reference.kv_quantization import dequantize_kv, hadamard_rotate, quantize_kv

# A near tie may give another code or scale than the reference's, but not a larger error.
MAX_QUANTIZATION_ERROR = 1.05  # as a multiple of the reference's, for each head
_NUM_TOKENS = 5  # the last is padding


def check_kv_writes(context: TrialContext) -> None:
    """Raises `StartupError` if one of these kernels differs from the reference."""
    if not context.selector.runs_trials:
        return
    for call in context.trace.calls["attention"]:
        layer, group = call.layer, call.pool.group
        norms = zip("qkv", (layer.q_norm, layer.k_norm, layer.v_norm), strict=True)
        parts = [
            f"{layer.num_heads} + {layer.num_kv_heads * layer.writes_kv} x {layer.head_dim}",
            f"{layer.cos_sin_cache.shape[1]} rotated",
            *(f"{name} norm" for name, norm in norms if norm),
            str(context.dtype).removeprefix("torch."),
            *([codec.name] if (codec := group.kv_codec) else []),
            f"pages of {group.page_size}",
        ]
        cases = partial(_cases, context, layer, group)
        context.choose(
            Trial("rope and KV write", ", ".join(parts), [Candidate("triton", None)], cases)
        )


def _cases(
    context: TrialContext, layer: AttentionParams, group: KVCacheGroup, kernel: None
) -> Iterator[Case]:
    noise, size, codec = Noise(context.device, context.dtype), group.page_size, group.kv_codec
    slots = [5 * size - 1, size, 0, 3 * size + size // 2, -1]
    slot_mapping = torch.tensor(slots, dtype=torch.int32).to(context.device)
    # For a quantized cache, K and V first go to a temporary one with a page for each token.
    yield _rope_case(noise, layer, None if codec else slot_mapping, 1 if codec else size)
    if codec:
        scales = KVScales(*(_scales(noise, layer) for _ in "kv"))
        yield _quantize_case(noise, layer, scales, codec, slot_mapping, size)
        for inverse in False, True:
            yield _basis_case(noise, layer, scales.keys, codec, inverse=inverse)


def _rope_case(noise: Noise, layer: AttentionParams, slots: Tensor | None, size: int) -> Case:
    """Checks Q and the whole cache, in which all other rows must stay as they are."""

    def random(norm: NormParams | None) -> NormParams | None:
        return norm and NormParams(noise(layer.head_dim, dtype=torch.float32), norm.eps)

    q_norm, k_norm, v_norm = map(random, (layer.q_norm, layer.k_norm, layer.v_norm))
    layer = replace(layer, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    heads = [layer.num_heads, *[layer.num_kv_heads * layer.writes_kv] * 2]
    qkv, last = noise(_NUM_TOKENS, sum(heads), layer.head_dim), len(layer.cos_sin_cache) - 1
    positions = torch.tensor([last, 0, last // 2, min(last, 1), -1]).to(qkv.device)
    before = noise(_NUM_TOKENS, 2, layer.num_kv_heads, size, layer.head_dim)
    cache, expected_cache = before.clone(), before.float().clone()

    def rotated(x: Tensor, norm: NormParams | None) -> Tensor:
        rope = RopeParams(layer.cos_sin_cache, layer.head_dim)
        return rowwise.apply_rope(
            rowwise.rms_norm(x, norm).flatten(1), positions[:-1], rope
        ).view_as(x)

    q, k, v = torch.split(qkv[:-1].float(), heads, dim=1)
    if layer.writes_kv:
        rows = torch.arange(len(k), device=k.device) if slots is None else slots[:-1].long()
        kv = torch.stack([rotated(k, k_norm), rowwise.rms_norm(v, v_norm)], dim=1)
        expected_cache[rows // size, :, :, rows % size] = kv
    pages = slice(-1 if slots is None else None)  # a temporary cache has a page for the padding

    def run() -> Tensor:
        found = rope_and_write_kv(qkv.flatten(1), positions.int(), slots, layer, cache)
        return torch.cat([found[:-1].flatten(), cache[pages].flatten()])

    expected = torch.cat([rotated(q, q_norm).flatten(), expected_cache[pages].flatten()])
    error = within(expected, **rounding_tolerance(qkv.dtype))
    return Case("norms, RoPE and the write", run, error, reset=lambda: cache.copy_(before))


def _quantize_case(
    noise: Noise, layer: AttentionParams, scales: KVScales, codec: KVCodec, slots: Tensor, size: int
) -> Case:
    kv = noise(_NUM_TOKENS, 2, layer.num_kv_heads, layer.head_dim)
    cache = kv.new_zeros(_NUM_TOKENS, 2, layer.num_kv_heads, size, codec.width, dtype=torch.uint8)
    exact, rows = kv[:-1].float() / torch.stack([scales.keys, scales.values]), slots[:-1].long()

    def distance(packed: Tensor) -> Tensor:
        found: Tensor = torch.linalg.vector_norm(dequantize_kv(packed, codec) - exact, dim=-1)
        return found

    allowed = MAX_QUANTIZATION_ERROR * distance(quantize_kv(exact, codec))

    def run() -> Tensor:
        write_quantized_kv(kv, slots, scales, cache, codec)
        return cache.clone()

    def error(found: Tensor) -> float:
        written = found[rows // size, :, :, rows % size]
        if found.count_nonzero() != written.count_nonzero():
            return float("inf")
        return float((distance(written) / allowed).max())

    return Case(f"quantizing to {codec.name}", run, error, reset=cache.zero_)


def _basis_case(
    noise: Noise, layer: AttentionParams, scales: Tensor, codec: KVCodec, *, inverse: bool
) -> Case:
    x = noise(_NUM_TOKENS, layer.num_heads, layer.head_dim)
    factors = scales.repeat_interleave(layer.num_heads // layer.num_kv_heads, 0)
    if inverse:
        expected = hadamard_rotate(x.float(), codec, inverse=True) * factors
    else:
        expected = hadamard_rotate(x.float() * factors, codec)
    run = partial(change_basis, x, codec, scales, inverse=inverse)
    name = "results out of the cache's basis" if inverse else "queries into the cache's basis"
    return Case(name, run, within(expected, **rounding_tolerance(x.dtype)))


def _scales(noise: Noise, layer: AttentionParams) -> Tensor:
    return noise(layer.num_kv_heads, layer.head_dim, dtype=torch.float32, scale=0.3).exp()
