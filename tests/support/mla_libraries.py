"""Stand-ins for the compiled kernels of sparse and unabsorbed MLA, beneath the real wrappers.

Each checks what the library's C++ source checks, and computes from exactly the arguments it gets.
"""

import math
import sys
from importlib import import_module
from itertools import pairwise, product
from types import ModuleType, SimpleNamespace

import torch

from baton.kernels.cuda.trials.trial import why_not_importable
from tests.support.cuda import attend


def attend_to_slots(q, keys, scale, sinks=None):
    """Attends from one token's `[heads, width]`, and also returns the natural log-sum-exp."""
    scores = q.double() @ keys.double().T * scale
    lse = scores.logsumexp(1)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double())
    return (scores - total[:, None]).exp() @ keys[:, :512].double(), lse


def sparse_prefill_fwd(q, kv, indices, scale, d_v, sinks, lengths, in_base_2, has_statistics):
    """Stands in for `torch.ops.flash_mla_legacy.sparse_prefill_fwd`."""
    num_tokens, heads, width = q.shape
    assert heads in (64, 128)
    assert (width, d_v) in ((512, 512), (576, 512))
    assert (q.dtype, kv.dtype) == (torch.bfloat16, torch.bfloat16)
    assert (indices.dtype, lengths.dtype) == (torch.int32, torch.int32)
    assert kv.shape[1:] == (1, width)
    assert (indices.shape[:2], lengths.shape) == ((num_tokens, 1), (num_tokens,))
    assert indices.shape[2] % 128 == 0
    assert all(each.stride(-1) == 1 for each in (q, kv, indices, lengths))
    assert has_statistics
    out, lse = q.new_zeros(num_tokens, heads, d_v), torch.full([num_tokens, heads], torch.inf)
    for token, length in enumerate(lengths.tolist()):
        assert 1 <= length <= indices.shape[2]
        assert (indices[token, 0, length:] == -1).all(), "the kernel may read these rows"
        if len(slots := (listed := indices[token, 0, :length])[listed >= 0]):
            out[token], lse[token] = attend_to_slots(q[token], kv[slots, 0], scale, sinks)
    return out, None, lse / math.log(2) if in_base_2 else lse


def install_flash_mla(monkeypatch, graphs=None):
    """Makes `flash_mla` importable. A test that has the real package checks this signature."""
    kernel = recorded_with_results(sparse_prefill_fwd, graphs)

    def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v, *, topk_length, use_legacy):
        assert use_legacy
        return kernel(q, kv, indices, sm_scale, d_v, None, topk_length, False, True)

    module = ModuleType("flash_mla")
    module.flash_mla_sparse_fwd = flash_mla_sparse_fwd
    monkeypatch.setitem(sys.modules, "flash_mla", module)
    uncached = why_not_importable.__wrapped__
    monkeypatch.setattr("baton.kernels.cuda.attention.latent_trial.why_not_importable", uncached)
    return module


def recorded_with_results(kernel, graphs):
    """Records a kernel that allocates its results, so that a replay writes to the same memory."""

    def call(*arguments):
        results = []

        def run():
            fresh = kernel(*arguments)
            for old, new in zip(results, fresh, strict=False):
                if old is not None:
                    old.copy_(new)
            results[:] = results or fresh

        (graphs.kernel(run) if graphs else run)()
        return results

    return call


class TrtllmSparseKernels:
    """Stands in for the sparse MLA kernels of FlashInfer's trtllm-gen module."""

    def __init__(self, monkeypatch, graphs=None):
        record = graphs.kernel if graphs else lambda kernel: kernel
        module = SimpleNamespace(
            trtllm_paged_attention_decode=record(self._v32),
            trtllm_paged_attention_decode_sparse_mla_dsv4=record(self._v4),
        )
        # If a later version moves its loader, the test fails, and does not use the network.
        monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
        answers = {
            "get_trtllm_gen_fmha_module": module,
            "get_compute_capability": (10, 0),
            "get_device_sm_count": 148,
            "device_support_pdl": True,
        }
        import_module("flashinfer.mla")
        callers = [each for name, each in sys.modules.items() if name.startswith("flashinfer.mla.")]
        for caller, (name, value) in product(callers, answers.items()):
            if name in vars(caller):
                monkeypatch.setattr(caller, name, lambda *_, value=value: value)

    def _v32(self, out, out_scales, q, keys, values, floats, counters, slots, lengths, *rest):
        max_query_len, max_seq_len, scale, value_scale = rest[:4]
        batch_size, window, top_k = rest[7:10]
        assert (max_query_len, value_scale, batch_size, window) == (1, 1, len(q), -1)
        assert slots.shape == (len(q), 1, top_k)
        assert top_k % 4 == 0
        assert slots.is_contiguous()
        for token, length in enumerate(lengths.tolist()):
            assert 1 <= length <= min(top_k, max_seq_len)
            rows = self._gather(keys, slots[token, 0, :length])
            out[token, 0] = attend_to_slots(q[token], rows, scale)[0]

    def _v4(self, out, q, compressed, window, floats, counters, slots, remapped, *rest):
        are_offsets, seq_lens, lengths, scale, value_scale, batch_size, max_query_len = rest[:7]
        assert (are_offsets, value_scale, batch_size, max_query_len) == (False, 1, len(q), 1)
        for token, (seq_len, length) in enumerate(zip(seq_lens, lengths, strict=True)):
            assert seq_len >= 1
            assert 128 <= length <= slots.shape[1]
            near = self._gather(window, slots[token, : min(seq_len, 128)])
            rows = torch.cat([near, self._gather(compressed, slots[token, 128:length])])
            out[token, 0] = attend_to_slots(q[token], rows, scale, rest[10])[0]

    @staticmethod
    def _gather(pool, slots):
        """Reads rows as TMA does: from the pool's address on, with zeros for a slot of -1."""
        width, offset = pool.shape[-1], pool.storage_offset()
        num_rows = (pool.untyped_storage().nbytes() // pool.itemsize - offset) // width
        rows = pool.as_strided((num_rows, width), (width, 1))
        return torch.where(slots[:, None] >= 0, rows[slots], 0)


class RaggedKernels:
    """Adds ragged prefill with MLA's heads, and the merge, to `FlashInferKernels`."""

    def __init__(self, monkeypatch):
        import flashinfer.prefill

        self.plans = []  # each plan's backend, query offsets, key offsets and whether it is causal
        others = flashinfer.prefill.get_batch_prefill_module

        def module(backend, *variant):
            if variant[4:6] != (192, 128):
                return others(backend, *variant)
            return SimpleNamespace(
                plan=lambda *arguments: self._plan(backend, *arguments), ragged_run=self._run
            )

        cutlass = SimpleNamespace(plan=self._plan_cutlass, run=self._run_cutlass)
        gpu = SimpleNamespace(multi_processor_count=148)
        for target, stand_in in {
            "flashinfer.prefill.get_batch_prefill_module": module,
            "flashinfer.prefill.get_fmha_module": lambda *variant: cutlass,
            "flashinfer.cascade.get_cascade_module": lambda: self,
            "torch.cuda.get_device_properties": lambda device: gpu,
            "baton.kernels.cuda.attention.flashinfer_backend.has_nvcc": lambda: True,
        }.items():
            monkeypatch.setattr(target, stand_in)

    def _plan(self, backend, floats, ints, pinned, qo_indptr, kv_indptr, lengths, *rest):
        num_tokens, num_spans, heads, kv_heads, _, in_graph, _, _, is_causal = rest[:9]
        assert (num_tokens, num_spans, kv_heads) == (qo_indptr[-1], len(lengths), heads)
        assert not in_graph
        assert backend == "fa3" or rest[11], "split-KV results have no workspace"
        tiles = int((-(-qo_indptr.diff() // 128)).sum())
        assert 28 * heads * tiles + 1024 <= min(len(ints), len(pinned))
        self.plans.append((backend, qo_indptr.tolist(), kv_indptr.tolist(), is_causal))
        schedule = torch.cat([qo_indptr, kv_indptr]).view(torch.uint8)
        pinned[: len(schedule)] = schedule
        ints[: len(schedule)].copy_(pinned[: len(schedule)], non_blocking=True)
        return [is_causal]

    def _run(self, floats, ints, plan, q, k, v, qo_indptr, kv_indptr, out, lse, is_causal, *rest):
        assert (plan, rest[:2]) == ([is_causal], (0, -1))  # NHD, and no window
        schedule = torch.cat([qo_indptr, kv_indptr]).view(torch.uint8)
        assert q.is_meta or torch.equal(ints[: len(schedule)], schedule), "the plan is another's"
        self._attend(q, k, v, qo_indptr, kv_indptr, out, lse, is_causal, rest[10])

    def _plan_cutlass(self, qo_indptr, kv_indptr, starts, tiles, heads, spans, *rest):
        if not tiles.is_meta:
            self.plans.append(("cutlass", qo_indptr.tolist(), kv_indptr.tolist(), rest[3]))
            tiles[: 2 * len(qo_indptr)] = torch.cat([qo_indptr, kv_indptr])

    def _run_cutlass(self, floats, q, k, v, qo_indptr, kv_indptr, starts, tiles, *rest):
        _, _, out, lse, is_causal, scale, *other_scales, max_query_len = rest
        assert other_scales == [1] * 4
        assert out.storage_offset() >= max_query_len * out.stride(0), "TMA starts before `out`"
        if not q.is_meta:
            assert max_query_len >= qo_indptr.diff().max()
            assert torch.equal(tiles[: 2 * len(qo_indptr)], torch.cat([qo_indptr, kv_indptr]))
        self._attend(q, k, v, qo_indptr, kv_indptr, out, lse, is_causal, scale)

    @staticmethod
    def _attend(q, k, v, qo_indptr, kv_indptr, out, lse, is_causal, scale):
        assert (q.shape[1:], k.shape[2], v.shape[2]) == (k.shape[1:], 192, 128)
        assert all(each.is_contiguous() for each in (q, k, v, out, lse))
        assert {each.device for each in (k, v, qo_indptr, kv_indptr)} == {q.device}
        if q.is_meta:
            return
        assert (qo_indptr[-1], kv_indptr[-1]) == (len(q), len(k))
        for queries, rows in zip(pairwise(qo_indptr), pairwise(kv_indptr), strict=True):
            own, keys, values = slice(*queries), *(x[slice(*rows)].transpose(0, 1) for x in (k, v))
            assert keys.shape[1] >= (len(q[own]) if is_causal else 1)
            out[own], natural = attend(q[own], keys, values, scale, is_causal)
            lse[own] = natural / math.log(2)

    def merge_state_in_place(self, out, lse, other, other_lse, mask):
        assert out.shape[1] * out.shape[2] // 8 <= 1024, "a block has too many threads"
        assert (out.shape, lse.shape) == (other.shape, other_lse.shape)
        assert all(each.is_contiguous() for each in (out, lse, other, other_lse))
        total = torch.logaddexp2(lse, other_lse)
        out.copy_(out.float().lerp(other.float(), (other_lse - total).exp2()[..., None]))
        lse.copy_(total)
