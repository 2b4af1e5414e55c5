"""Stand-ins for DeepGEMM's and FlashInfer's paged MQA logits, which score an indexer's keys."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch

from baton.kernels.cuda.trials.trial import why_not_importable

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def paged_logits(codes, scale_words, pages, weights, lengths, block_table, out):
    """Fills `out` as the libraries document it. `pages` is `[num_pages, page_bytes]`."""
    code_bytes = codes.shape[-1]
    page_rows = pages.shape[1] // (code_bytes + 4)
    out.fill_(torch.nan)
    for token, length in enumerate(lengths.tolist()):
        assert 1 <= length <= out.shape[1]
        used = pages[block_table[token, : -(-length // 256) * 256 // page_rows].long()]
        key_codes = used[:, : page_rows * code_bytes].reshape(-1, code_bytes)[:length]
        key_scales = used[:, page_rows * code_bytes :].reshape(-1, 4)[:length]
        if scale_words is None:
            q, keys = (x.view(torch.float8_e4m3fn).float() for x in (codes[token], key_codes))
            keys = keys * key_scales.view(torch.float32)
        else:
            q = _from_fp4(codes[token], scale_words[token, :, None].view(torch.uint8))
            keys = _from_fp4(key_codes, key_scales)
        out[token, :length] = weights[token] @ (q @ keys.T).relu()
    return out


def _from_fp4(pairs, exponents):
    pairs = pairs.view(torch.uint8).long()
    values = _E2M1[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)]
    return values * 2.0 ** (exponents.float() - 127).repeat_interleave(32, dim=1)


class DeepGemmLogits:
    """Stands in for the `deep_gemm` package, and checks what its C++ asserts on sm_90 and 120."""

    def __init__(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "deep_gemm", self)
        why_not_importable.cache_clear()

    def get_num_sms(self):
        return 132

    def get_paged_mqa_logits_metadata(self, context_lens, block_kv, num_sms, indices=None):
        assert (context_lens.dim(), context_lens.dtype) == (2, torch.int32)
        assert context_lens.is_contiguous()
        assert (block_kv, num_sms, indices) == (64, 132, None)
        return SimpleNamespace(lengths=context_lens.clone())

    def fp8_fp4_paged_mqa_logits(
        self, q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len
    ):
        codes, words = q
        count, next_n, heads, code_bytes = codes.shape
        assert codes.dtype == (torch.float8_e4m3fn if words is None else torch.int8)
        assert words is None or (words.shape, words.dtype) == ((count, 1, heads), torch.int32)
        assert (next_n, kv_cache.shape[1:]) == (1, (64, 1, code_bytes + 4))
        assert (weights.shape, weights.dtype) == ((count, heads), torch.float32)
        assert (len(block_table), block_table.dtype) == (count, torch.int32)
        assert all(x.is_contiguous() for x in (codes, kv_cache, weights, block_table))
        assert torch.equal(schedule_meta.lengths, context_lens)
        out, words = torch.empty(count, max_context_len), words if words is None else words[:, 0]
        pages = kv_cache.flatten(1)
        return paged_logits(
            codes[:, 0], words, pages, weights, context_lens[:, 0], block_table, out
        )


def stand_in_for_flashinfer_logits(monkeypatch):
    """Replaces the compiled kernels beneath FlashInfer's wrappers, and its queries of the GPU."""
    import flashinfer.utils
    from flashinfer.attn_scores import attn_scores as module

    def fp4(pages, q, words, weights, out, block_table, lengths, schedule, num_pages, count):
        assert (num_pages, count, out.dtype) == (len(pages), len(out), torch.float32)
        words = None if words is None else words.T
        paged_logits(q.permute(2, 0, 1), words, pages, weights.T, lengths, block_table, out)

    def fp8(pages, q, *rest):
        fp4(pages, q, None, *rest)

    def validate(*arguments, check=module._validate_paged_inputs):
        with patch.object(torch.Tensor, "is_cuda", True):
            check(*arguments)

    results = {
        "_cached_compile_fp8_kernel": fp8,
        "_cached_compile_fp4_kernel": fp4,
        "_cached_num_sms": 148,
        "_cached_max_smem_per_block": 227 * 1024,
        "_on_device": nullcontext(),
        "_fp8_epilogue_policy": (1, None),
        "_fp4_max_atom_for_device": 3,
        **dict.fromkeys(["get_device_index", "_arch_for_launch", "_to_cutlass"]),
        **dict.fromkeys(["_require_cute_dsl", "compute_paged_mqa_logits_schedule"]),
    }
    for name, result in results.items():  # not every version has all of these
        monkeypatch.setattr(module, name, lambda *_, it=result, **__: it, raising=False)
    monkeypatch.setattr(module, "_CUTE_DSL_AVAILABLE", True)
    monkeypatch.setattr(module, "_validate_paged_inputs", validate)
    monkeypatch.setattr(flashinfer.utils, "get_compute_capability", lambda device: (10, 0))
