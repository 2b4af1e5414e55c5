"""Runs the families that have an indexer on the CUDA backend, with quantized keys and graphs."""

import numpy as np
import pytest

pytest.importorskip("triton")

from baton.startup.load import load_model
from baton_common.settings import WorkerSettings
from tests.support.cuda import load_cuda
from tests.support.families import family_checkpoint
from tests.support.plans import ManualRequest, random_tokens, step

pytestmark = [pytest.mark.gpu, pytest.mark.full]


@pytest.mark.parametrize(("family", "name"), [("deepseek_v4", "fp4"), ("glm_moe_dsa", "fp8")])
def test_quantized_keys_give_the_answer_of_the_reference(tmp_path, graphs, family, name):
    folder, answers = family_checkpoint(tmp_path, family), []
    settings = {"max_running_requests": 2, "indexer_cache_dtype": name}
    reference = {"device": "cpu", "kernel_backend": "reference", "max_total_tokens": 1024}
    for loaded in (
        load_cuda(folder, disable_prefill_cuda_graph=False, chunked_prefill_size=30, **settings),
        load_model(WorkerSettings(model=str(folder), role="unified", **reference, **settings)),
    ):
        request = ManualRequest(loaded, random_tokens(46, seed=0), 0)
        while len(request.output) < 3:
            step(loaded, {request: request.span(30, pending=bool(request.output))})
        answers.append(request)
    assert answers[0].output == answers[1].output
    np.testing.assert_allclose(answers[0].logprobs, answers[1].logprobs, rtol=0, atol=1e-3)
