"""Stand-ins for FlashInfer's compiled attention modules, beneath its installed Python wrappers.

They compute attention in torch from exactly the arguments that the kernels would get.
"""

import math
from bisect import bisect_left
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from tests.support.cuda import attend, pretend_to_pin

_MLA = "flashinfer.mla._batch_mla._backends"


class FlashInferKernels:
    """Replaces the modules, and records what is planned and launched."""

    def __init__(self, monkeypatch, graphs=None):
        import flashinfer.prefill

        from baton.kernels.cuda.attention import flashinfer_backend, flashinfer_trtllm

        self.pinned = pretend_to_pin(monkeypatch)
        self.num_sms = 4
        self.plan_buffers, self.fa2_plans = [], []
        self.launches = []  # each kernel's name and its number of tokens
        self.kernel = graphs.kernel if graphs else lambda function: function
        paged = {name: _Paged(self, name) for name in ("fa2", "fa3")}
        monkeypatch.setattr(flashinfer_backend, "_why_no_build", lambda device: None)
        monkeypatch.setattr(flashinfer_trtllm, "find_spec", lambda name: name == "flashinfer_cubin")
        monkeypatch.setattr(
            flashinfer.prefill, "get_batch_prefill_module", lambda name, *variant: paged[name]
        )
        for name in paged:
            module = _Latent(self, name)
            monkeypatch.setattr(
                f"{_MLA}.{name}_backend.get_batch_mla_module", lambda *variant, it=module: it
            )
        trtllm = _Trtllm(self)
        for name in "prefill", "decode":
            monkeypatch.setattr(f"flashinfer.{name}.get_trtllm_gen_fmha_module", lambda: trtllm)
        self._answer_for_the_gpu(monkeypatch)

    def _answer_for_the_gpu(self, monkeypatch):
        """The wrappers ask these of torch and of the GPU, the later versions more of them."""
        event = SimpleNamespace(query=lambda: True, record=lambda stream: None)
        monkeypatch.setattr(torch.cuda, "Event", lambda **options: event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: None)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
        for module in "flashinfer.prefill", "flashinfer.decode":
            monkeypatch.setattr(f"{module}.get_device_sm_count", lambda device: self.num_sms)
        for name, answer in {
            "get_device_sm_count": lambda device: self.num_sms,
            "get_compute_capability": lambda device: (9, 0),
            "is_sm90a_supported": lambda device: True,
            "_get_fa_shared_memory_limits": lambda device: (228 * 1024, 227 * 1024),
        }.items():
            monkeypatch.setattr(f"{_MLA}._fa_common.{name}", answer, raising=False)
        monkeypatch.setattr(
            "flashinfer.mla._batch_mla._wrapper.get_compute_capability", lambda _: (9, 0)
        )


class Fa2Plan(NamedTuple):
    """What FA2's planner decides. A graph keeps the first three from its capture."""

    tile: int  # in queries
    grid: int  # in tiles
    is_split: bool
    pages: np.ndarray  # that each tile reads


def plan_fa2(query_lens, pages, rows, shape, num_sms, in_graph, split_pages):
    """Follows `PrefillSplitQOKVIndptr` in FlashInfer's `scheduler.cuh`."""
    heads, kv_heads, width, page_size, window_left = shape
    queries, spans = query_lens * (heads // kv_heads), len(pages)
    assert rows >= spans or not in_graph, "the planner's unsigned arithmetic would wrap"
    typical = (rows - spans + 1) * heads // kv_heads if in_graph else queries.sum() // spans
    tile = 128 if typical > 64 and width < 256 else 64 if typical > 16 else 16
    tiles, budget = -(-queries // tile), 2 * num_sms // kv_heads
    if window_left >= 0:
        pages = np.minimum(pages, -(-(window_left + tile) // page_size))
    pages = np.maximum(pages, 1)
    if split_pages > 0:
        is_split = pages.max() > split_pages
    else:
        lengths = range(min(max(128 // page_size, 1), pages.max()), pages.max())
        split_pages = lengths.start + bisect_left(
            lengths, True, key=lambda length: (tiles * -(-pages // length)).sum() <= budget
        )
        is_split = in_graph or split_pages < pages.max()
    read = [
        np.tile(np.diff([*range(0, count, split_pages), count]), num_tiles)
        for count, num_tiles in zip(pages, tiles, strict=True)
    ]
    read = np.concatenate(read)
    grid = max(budget, -(-rows * heads // kv_heads // tile) + spans - 1) if in_graph else len(read)
    assert len(read) <= grid, "new batch size should not exceed padded batch size"
    return Fa2Plan(int(tile), int(grid), bool(is_split), read)


class _Paged:
    """FA2's or FA3's batch-prefill module."""

    def __init__(self, kernels, name):
        self._kernels, self._name = kernels, name
        self.paged_run = kernels.kernel(self.paged_run)

    def plan(self, floats, ints, pinned, qo_indptr, kv_indptr, lengths, rows, spans, heads, *rest):
        kv_heads, page_size, in_graph, width, _, _, window_left, *for_fa2 = rest
        assert len(qo_indptr) == len(kv_indptr) == spans + 1
        assert rows >= qo_indptr[-1] if in_graph else rows == qo_indptr[-1]
        assert (kv_indptr.diff() == -(-lengths // page_size)).all()
        info = [heads, kv_heads, page_size]
        if self._name == "fa2":
            counts = qo_indptr.diff().numpy(), kv_indptr.diff().numpy()
            shape = heads, kv_heads, width, page_size, window_left
            plan = plan_fa2(*counts, rows, shape, self._kernels.num_sms, in_graph, for_fa2[0])
            assert plan.is_split * heads * plan.grid * plan.tile * (width + 1) * 4 <= len(floats)
            assert 13 * plan.grid + 4 * (spans + rows) + 256 <= len(ints)
            self._kernels.fa2_plans.append(plan)
            info += plan[:3]
        self._kernels.plan_buffers.append(pinned)
        schedule = _schedule(info, qo_indptr, kv_indptr)
        pinned[: len(schedule)] = schedule
        ints[: len(schedule)].copy_(pinned[: len(schedule)], non_blocking=True)
        return info

    def paged_run(self, floats, ints, plan, q, k, v, qo_indptr, kv_indptr, pages, last, *rest):
        out, lse, is_causal, layout, window = rest[:5]
        scale = rest[13]
        assert layout == 1  # HND
        assert plan[:3] == [q.shape[1], k.shape[1], k.shape[2]]
        assert {x.dtype for x in (qo_indptr, kv_indptr, pages, last)} == {torch.int32}
        assert {x.device for x in (k, v, qo_indptr, kv_indptr, pages, last, out)} == {q.device}
        assert self._name == "fa2" or q.dtype == k.dtype
        self._kernels.launches.append((self._name, len(q)))
        if q.is_meta:
            return
        schedule = _schedule(plan, qo_indptr, kv_indptr)
        assert torch.equal(ints[: len(schedule)], schedule), "the plan is of another batch or grid"
        assert kv_indptr[-1] <= len(pages)
        spans = zip(pairwise(qo_indptr), pairwise(kv_indptr), last, strict=True)
        for (start, end), (first, stop), last_rows in spans:
            if start == end:
                continue
            assert 1 <= last_rows <= k.shape[2]
            length = (stop - first - 1) * k.shape[2] + last_rows
            keys, values = (_context(x, pages[first:stop])[:, :length] for x in (k, v))
            attended, log_sum = attend(q[start:end], keys, values, scale, is_causal, window + 1)
            out[start:end] = attended
            if lse is not None:
                lse[start:end] = log_sum / math.log(2)


class _Latent:
    """The MLA module, whose plan holds all but the pages."""

    def __init__(self, kernels, name):
        self._kernels, self._name = kernels, name
        self.run = kernels.kernel(self.run)

    def plan(self, floats, ints, pinned, qo_indptr, kv_indptr, lengths, heads, values, is_causal):
        schedule = torch.cat([qo_indptr, kv_indptr, lengths]).view(torch.uint8)
        pinned[: len(schedule)] = schedule
        ints[: len(schedule)].copy_(pinned[: len(schedule)], non_blocking=True)
        return [len(lengths)]

    def run(self, floats, ints, plan, q_front, q_back, front, back, pages, out, lse, *rest):
        is_causal, heads, page_size, scale = rest[:4]
        assert (q_front.shape[1:], q_back.shape[1:]) == ((heads, 512), (heads, 64))
        assert (front.shape[1:], back.shape[1:]) == ((page_size, 512), (page_size, 64))
        assert pages.device == out.device
        self._kernels.launches.append((f"{self._name} MLA", len(out)))
        if out.is_meta:
            return
        (spans,) = plan
        rows, firsts, lengths = ints.view(torch.int32)[: 3 * spans + 2].split(spans + 1)
        for (start, end), own, length in zip(
            pairwise(rows), pairwise(firsts), lengths, strict=True
        ):
            used = pages[slice(*own)]
            keys = torch.cat([front[used], back[used]], dim=2).flatten(0, 1)[None, :length]
            q = torch.cat([q_front[start:end], q_back[start:end]], dim=2)
            out[start:end] = attend(q, keys, keys[..., :512], scale, is_causal)[0]


class _Trtllm:
    """trtllm-gen's module, with the arguments of `trtllm_fmha_kernel_launcher.cu`."""

    def __init__(self, kernels):
        self._kernels = kernels
        self.trtllm_paged_attention_context = kernels.kernel(self._context)
        self.trtllm_paged_attention_decode = kernels.kernel(self._decode)

    def _context(self, *args):
        window_left, *rest = args[17:]
        if not torch.is_tensor(rest[0]):  # later versions also take windows that reach further
            rest = [*rest[1:3], *rest[5:]]
        starts, sinks, is_causal = rest[0], rest[5], rest[12]
        assert is_causal is True
        self._run("trtllm prompts", args, starts, window_left, sinks, None)

    def _decode(self, *args):
        q, workspace, counters, window_left, sinks, ragged, lse = (
            args[index] for index in (2, 5, 6, 17, 22, 23, 28)
        )
        assert ragged is None
        vectors = len(q) * q.shape[1]
        assert counters.nbytes >= 4 * max(vectors, self._kernels.num_sms)
        assert lse is None or workspace.nbytes > 8 * 256 * vectors
        self._run("trtllm decode", args, torch.arange(len(q) + 1), window_left, sinks, lse)

    def _run(self, name, args, starts, window_left, sinks, lse):
        out, _, q, k, v, _, counters, table, lengths, max_q_len, max_kv_len, scale, v_scale = args[
            :13
        ]
        assert args[16] == len(table) == len(lengths) == len(starts) - 1
        assert {x.device for x in (out, k, v, counters, table, lengths)} == {q.device}
        assert table.dtype == lengths.dtype == torch.int32
        assert all(x.is_contiguous() for x in (out, table, lengths))
        assert sinks is None or sinks.dtype == torch.float32
        self._kernels.launches.append((name, len(q)))
        if q.is_meta:
            return
        assert not counters.any()
        assert starts.diff().max() <= max_q_len
        assert 1 <= lengths.min() <= lengths.max() <= min(max_kv_len, table.shape[1] * k.shape[2])
        for (start, end), row, length in zip(pairwise(starts), table, lengths, strict=True):
            keys, values = (_context(x, row[: -(-length // k.shape[2])]) for x in (k, v))
            attended, log_sum = attend(
                q[start:end], keys[:, :length], values[:, :length], scale, True, window_left + 1
            )
            if sinks is not None:
                attended = attended * (log_sum - sinks).sigmoid()[..., None]
            # The rest of the last page is read too, and weighted by 0.
            out[start:end] = attended * v_scale + (0 * values[:, length:].double()).sum()
            if lse is not None:
                lse[start:end] = log_sum / math.log(2)


def _context(cache, pages):
    return cache[pages].transpose(0, 1).flatten(1, 2)


def _schedule(info, qo_indptr, kv_indptr):
    info = torch.tensor(info, dtype=torch.int32)
    return torch.cat([info, qo_indptr, kv_indptr]).view(torch.uint8)
