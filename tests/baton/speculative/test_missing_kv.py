"""A draft model reads no row that its request's prefix lacks, which here holds NaN."""

import numpy as np
import pytest
import torch

from baton.runner.request_states import plan_from_spans
from baton.scheduler.plan import Drafts
from baton.speculative import draft_runner
from baton.speculative.draft_runner import DraftRunner
from tests.support.checkpoints import tiny_checkpoint
from tests.support.eagle3 import TorchHead, Variant
from tests.support.plans import BACKENDS, ManualRequest, load_small, random_tokens, step

HIT, GAPS = 60, [range(5), range(21, 37), range(55, 60)]
FORMATS = "auto", pytest.param("fp8_e4m3", marks=pytest.mark.full)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


def draft_rows(loaded, request):
    """Returns the bytes of the draft model's cached rows, with the rows in dimension 3."""
    group = loaded.kv_groups[-1]
    shape = group.num_heads, group.num_layers, len(group.parts), HIT, group.width
    rows = torch.empty(shape, dtype=getattr(torch, group.dtype))
    loaded.runner._pools[-1].gather(request.tables[-1], range(HIT), rows)
    return rows


def resume_with_gaps(model, draft, backend, kv_format):
    """Returns the prefix's rows before and after, the reported KV, and the next draft counts."""
    settings = {"speculative_draft_model_path": str(draft), "kv_cache_dtype": kv_format}
    loaded = load_small(model, backend, cpu_threads=1, speculative_algorithm="auto", **settings)
    request = ManualRequest(loaded, random_tokens(HIT + 4))
    span = request.span(HIT)
    span.tokens, span.is_first = np.array(request.prompt, np.int32), True
    step(loaded, {request: span})
    before = draft_rows(loaded, request)
    for gap in GAPS:
        garbage = before[:, :, :, gap].contiguous()
        garbage.view(torch.uint8).fill_(255)
        loaded.runner._pools[-1].scatter(request.tables[-1], gap, garbage)

    span = request.span()
    span.is_first, span.missing_draft_kv = True, GAPS
    (reported,) = step(loaded, {request: span}).draft_kv
    span = request.span()
    span.drafts = Drafts(3)
    (counts,) = loaded.runner.launch(plan_from_spans([span]))().draft_counts
    return before, draft_rows(loaded, request), reported, counts


@pytest.fixture(autouse=True)
def _assert_no_nan_logits(monkeypatch):
    sample = DraftRunner._sample

    def checking(runner, chains, logits):
        assert not logits.isnan().any()
        return sample(runner, chains, logits)

    monkeypatch.setattr(DraftRunner, "_sample", checking)


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_head_zeroes_exactly_the_missing_rows(
    tmp_path, monkeypatch, tiny_model, backend, kv_format
):
    monkeypatch.setattr(draft_runner, "_MAX_ZERO_BYTES", 1000)
    head = TorchHead(Variant()).save(tmp_path)
    before, after, reported, counts = resume_with_gaps(tiny_model, head, backend, kv_format)
    for gap in GAPS:
        before[:, :, :, gap] = 0
    assert torch.equal(after, before)
    assert (reported, counts[0]) == (range(HIT, HIT + 4), 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_standalone_model_computes_the_missing_rows(tiny_model, backend):
    before, after, reported, counts = resume_with_gaps(tiny_model, tiny_model, backend, "auto")
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)
    assert (reported, counts) == (range(HIT + 4), (3, 3))
