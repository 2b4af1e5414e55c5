"""Stands in for FlashInfer's compiled gated delta rule, beneath its installed Python wrapper."""

import sys
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from unittest.mock import MagicMock, patch

import torch

_MODULE = "flashinfer.gdn_prefill"


def _import_wrapper(monkeypatch):
    """Imports the wrapper for one test. Without the CuTe DSL, it has no kernels."""
    import flashinfer.gdn_kernels

    if find_spec("cutlass"):
        return import_module(_MODULE)
    with patch.dict(sys.modules, {"cutlass": MagicMock(), "cutlass.cute": MagicMock()}):
        wrapper = import_module(_MODULE)
    del flashinfer.gdn_prefill
    monkeypatch.setitem(sys.modules, _MODULE, wrapper)
    return wrapper


class GdnKernels:
    """Computes in torch from exactly the arguments that the kernels would get on such a GPU.

    `calls` has the kernel's name and the number of tokens of each call.
    """

    def __init__(self, monkeypatch, capability, num_sms):
        self.calls, wrapper = [], _import_wrapper(monkeypatch)
        replacements = {
            "get_compute_capability": lambda device: divmod(capability, 10),
            "get_device_name": lambda device: "a GPU",
            "get_device_sm_count": lambda device: num_sms,
            "chunk_gated_delta_rule_sm90": self._plain,
            "chunk_gated_delta_rule_sm100": self._sm100,
            "chunk_gated_delta_rule_sm120": self._plain,
            **{f"cp_delta_rule_dsl_sm{chip}": self._context_parallel for chip in (90, 100, 120)},
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(wrapper, name, replacement)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    def _plain(self, out, final, q, k, v, initial, decay, beta, cu_seqlens, scale, *_, **options):
        self._run("plain", q, k, v, decay, beta, out, cu_seqlens, initial, final, scale, options)

    def _sm100(self, *arguments, **options):
        self._run("plain", *arguments, options)

    def _context_parallel(self, out, final, q, k, v, decay, beta, cu_seqlens, scale, **options):
        initial = options["initial_state"]
        assert options["max_seqlen"] >= cu_seqlens.diff().max()
        self._run("cp", q, k, v, decay, beta, out, cu_seqlens, initial, final, scale, options)

    def _run(self, name, q, k, v, decay, beta, out, cu_seqlens, initial, final, scale, options):
        self.calls.append((name, len(q)))
        heads = v.shape[1]
        for each in q, k, v, decay, beta, out, cu_seqlens, initial, final:
            assert each.is_contiguous()
            assert each.data_ptr() % 16 == 0
        assert options.get("state_indices") is None
        assert q.dtype == k.dtype == v.dtype == out.dtype != torch.float32
        assert decay.dtype == beta.dtype == initial.dtype == final.dtype == torch.float32
        assert q.shape == k.shape
        assert (out.shape, decay.shape, beta.shape) == (v.shape, v.shape[:2], v.shape[:2])
        assert initial.shape == final.shape == (len(cu_seqlens) - 1, heads, 128, 128)
        q, k = (each.float().repeat_interleave(heads // each.shape[1], 1) for each in (q, k))
        for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            state = initial[index]  # [heads, values, keys]
            for row in range(start, end):
                state, key = state * decay[row, :, None, None], k[row, :, :, None]
                error = v[row, :, :, None] - state @ key
                state = state + beta[row, :, None, None] * error * key.mT
                out[row] = scale * (state @ q[row, :, :, None])[..., 0]
            final[index] = state
