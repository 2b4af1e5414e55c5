"""Compares attention with sinks, a value norm or shared KV with the reference backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.cache.quantization import KVCodec
from baton.cache.spec import FullAttentionSpec, KVCacheGroup, SlidingWindowSpec
from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.cpu.ops.attention import tasks
from baton.kernels.params import AttentionParams, KVScales, NormParams
from tests.support import hisparse, kv_quantization
from tests.support.cpu import LIMITS, assert_close, filled, random, rope, rows_of, spans

STEPS = [[1, 37, 250], [1, 1, 40], [1, 1, 1]]
SINKS = torch.tensor([-200, 0.5, 4, 200])  # the first takes no probability, and the last takes all


def two_layers(width, window=None, kv_scales=None):
    """Builds a layer with a value norm and sinks, and one that shares its KV, for `compare`."""
    q_norm, v_norm = (NormParams(1 + random(width, seed=seed) / 4, 1e-3) for seed in (0, 1))
    sizes = 4, 2, width, width**-0.5, rope(width)
    writer = AttentionParams(0, 1, *sizes, q_norm, None, window, kv_scales, v_norm, SINKS)
    reader = replace(writer, writes_kv=False, sinks=None)

    def build(backend, pools):
        qkv, q = rows_of(backend, 8 * width, scale=2), rows_of(backend, 4 * width, seed=1)
        return lambda ops: ops.concat(
            [ops.attention(qkv(ops), writer, pools[0]), ops.attention(q(ops), reader, pools[0])]
        )

    return build


def group_of(width, window, dtype):
    retention = SlidingWindowSpec(window) if window else FullAttentionSpec()
    return KVCacheGroup("kv", retention, 2, 2, width, dtype, 16)


@pytest.mark.parametrize(("width", "window"), [(96, 24), (512, None)])
def test_sinks_a_value_norm_and_shared_kv_match(backends, target, width, window):
    group, build = group_of(width, window, target.dtype), two_layers(width, window)
    runs = [each.compile(build(each, [filled(each, group, 57)]), LIMITS) for each in backends]
    for counts, lengths in zip(STEPS, np.cumsum(STEPS, axis=0), strict=True):
        batch = spans(counts, lengths, [np.arange(57).reshape(3, -1)])
        assert_close(runs[0](batch), runs[1](batch), target.dtype)


@pytest.mark.parametrize("name", ["fp8_e4m3", "turboquant"])
@pytest.mark.parametrize(("width", "window"), [(96, 24), (512, None)])
def test_they_match_with_quantized_kv(backends, name, width, window):
    group = group_of(width, window, "float32").quantized(KVCodec.for_head(name, width))
    build = two_layers(width, window, KVScales(*(random(2, 2, width) / 2).exp()))
    kv_quantization.compare(backends[0], [group], build, [[1, 37], [1, 20], [1, 1]], "float32")


def test_a_cascade_counts_each_sink_once(backends, target, monkeypatch):
    monkeypatch.setattr(tasks, "_MIN_TASKS_PER_THREAD", 1)
    group, build = group_of(32, None, target.dtype), two_layers(32)
    runs = [each.compile(build(each, [filled(each, group, 11)]), LIMITS) for each in backends]
    tables = [[0, 1, 2, 3, 4, own] for own in range(5, 11)]  # six spans share 80 positions
    for batch in (spans([80], [80], [tables[:1]]), spans([1] * 6, [81] * 6, [tables])):
        assert_close(runs[0](batch), runs[1](batch), target.dtype)


class SharedKVRig(hisparse.Rig):
    """Checks a second layer, which repeats the first one's queries and so hits all its pages."""

    def _forward(self, ops):
        x, shape = ops.embed(self._table), (self.heads, self.kv_heads, hisparse.WIDTH)
        writer = AttentionParams(0, 1, *shape, 0.3, self._operands[0])
        ops.attention(x, writer, self.pool)
        q, _ = ops.split(x, [self.heads * hisparse.WIDTH, 2 * self.kv_heads * hisparse.WIDTH])
        return ops.keep_logits_rows(ops.attention(q, replace(writer, writes_kv=False), self.pool))

    def _swap(self, span, layer, head, items):
        return np.add(super()._swap(span, layer, head, items), (len(items), 0))

    def _look_up(self, span, layer, head, items):
        return np.multiply(super()._look_up(span, layer, head, items), 2)


@pytest.mark.parametrize("drafts", [0, 3])
def test_layers_that_share_kv_share_its_hot_buffers(drafts):
    backend = CpuBackend(torch.float32, threads=2)
    rig = SharedKVRig(backend, "heads", 5, 7, longest=250, drafts=drafts)
    assert rig.play(60).all()
