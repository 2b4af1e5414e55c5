"""Checks that what a recycled page holds cannot reach a kernel that reads whole pages."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.page_tails import clean_page_tails
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.sampling import sample
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.runner.request_states import plan_from_spans
from tests.support.cuda import DEVICE, ON_GPU, idle_spans, random_executor


@pytest.mark.gpu
def test_only_what_is_not_finite_after_a_contexts_end_is_zeroed():
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38], dtype=torch.bfloat16)
    memory = values.repeat(2, 5, 2, 3, 16, 16).to(DEVICE)
    expected = memory.clone()
    expected[:, 4, :, :, 3:].nan_to_num_(0, 0, 0)
    expected[:, 1, :, :, 15:].nan_to_num_(0, 0, 0)
    lengths, table = np.array([19, 16, 15], np.int32), np.array([[2, 4], [3, 0], [1, 0]], np.int32)
    clean_page_tails(memory, AttentionMetadata(np.arange(4, dtype=np.int32), lengths, table, 16))
    torch.testing.assert_close(memory, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_request_on_a_page_of_nan_is_not_affected_by_it(flashinfer):
    selector = None if ON_GPU else KernelSelector(DEVICE, gpu=Gpu("B200", 100, 4))
    backend = CudaBackend(DEVICE, torch.bfloat16, graphs=False, selector=selector)
    runner = random_executor(backend, sample, head_dim=64)
    (pool,) = runner._pools
    pool.memory.fill_(torch.nan)
    runner.launch(plan_from_spans(idle_spans(runner, 1, 0, 3)))()
    assert ON_GPU or flashinfer.launches[0][0] == "trtllm decode"
    assert pool.memory[-1, 0, :, :, :3].isfinite().all()  # they depend on the first layer's result
