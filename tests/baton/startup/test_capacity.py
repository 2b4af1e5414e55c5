"""Capacity estimates for GPUs that are not present, and suggestions when a model does not fit."""

from dataclasses import replace

import pytest
import torch

from baton.models.families import find_family
from baton.models.loading.tensors import RandomTensorSource
from baton.models.shard import Shard
from baton.runner.token_counts import TokenCounts
from baton.startup.capacity import DRIVER_BYTES, WorkerEstimate, find_suggestions
from baton.startup.load import check_fits, free_device_bytes
from baton.startup.memory_plan import profile_model
from baton_common.errors import StartupError
from baton_common.parallel_config import ParallelConfig
from baton_common.settings import WorkerSettings
from benchmarks.shapes import LLAMA_8B
from tests.support.published import DEEPSEEK_V32, QWEN_35

GIB = 2**30
# The published widths, with few layers so that profiling is quick.
DEEPSEEK = DEEPSEEK_V32 | {"num_hidden_layers": 5, "quantization_config": None}
QWEN = QWEN_35["text_config"] | {"num_hidden_layers": 4, "layer_types": None}
DEP4 = {"dp_size": 4, "ep_size": 4}


def worker(**settings):
    """Returns the settings of a worker without a draft model."""
    return WorkerSettings(model="any", role="decode", speculative_algorithm="NGRAM", **settings)


def estimate_for(raw_config, **settings):
    return WorkerEstimate.from_config(worker(**settings), raw_config, working_bytes=2 * GIB)


def test_the_pool_is_what_weights_staging_and_a_step_leave_of_the_fraction():
    weights = 2 * 8_030_261_248 + 16_384 * 128 * 4
    room = int((80 * GIB - DRIVER_BYTES) * 0.5) - weights - GIB - 2 * GIB
    found = estimate_for(LLAMA_8B, mem_fraction_static=0.5)
    assert found.profiles[0].weight_bytes == pytest.approx(weights, abs=2**20)
    assert found.capacity_on(80 * GIB).pools.tokens == pytest.approx(
        room / (32 * 8 * 2 * 128 * 2), abs=24
    )


@pytest.mark.parametrize(
    ("raw_config", "settings"),
    [
        (QWEN, {"tp_size": 4, "kv_cache_dtype": "fp8_e4m3"}),
        (DEEPSEEK_V32 | {"num_hidden_layers": 5}, {"tp_size": 4}),
        (QWEN, DEP4 | {"state_memory_ratio": 0.2}),
        (DEEPSEEK, DEP4 | {"enable_hisparse": True, "host_memory": 300 * GIB}),
    ],
)
def test_a_worker_on_such_a_gpu_takes_the_same_pools(monkeypatch, raw_config, settings):
    found, gpu = estimate_for(raw_config, **settings), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 * GIB - DRIVER_BYTES, 80 * GIB))
    real, fitting = worker(**settings), []
    for rank in range(4):
        model = (
            find_family(raw_config),
            found.config,
            RandomTensorSource(),
            Shard.for_rank(real.parallel_config, rank),
        )
        measured = profile_model(real, gpu, *model, free_bytes=free_device_bytes(real, gpu))
        plan = replace(check_fits(measured, shared=False), working_bytes=2 * GIB)
        fitting.append(plan.max_total_tokens())
        assert measured.weight_bytes == found.profiles[rank].weight_bytes
    pools = plan.pool_sizes(min(fitting))
    assert found.capacity_on(80 * GIB).pools == pools


def test_fp8_kv_shrinks_the_latent_and_not_the_indexers_keys():
    plain, fp8 = (
        estimate_for(DEEPSEEK, kv_cache_dtype=kind, **DEP4) for kind in ("auto", "fp8_e4m3")
    )
    gain = fp8.capacity_on(80 * GIB).pools.tokens / plain.capacity_on(80 * GIB).pools.tokens
    assert gain == pytest.approx((576 + 128) * 2 / (576 + 128 * 2), rel=0.03)


def test_recurrent_states_take_their_ratio_of_the_pools():
    found = estimate_for(QWEN, state_memory_ratio=3, **DEP4)
    capacity = found.capacity_on(80 * GIB)
    assert capacity.pools.tokens * 2 * 2 * 256 * 2 == pytest.approx(
        capacity.pools.device_bytes / 4, 0.01
    )


def test_hisparse_is_bounded_by_the_host_memory_that_a_machines_ranks_share():
    capacity = estimate_for(
        DEEPSEEK, enable_hisparse=True, host_memory=40 * GIB, **DEP4
    ).capacity_on(80 * GIB)
    assert capacity.host_bytes == 4 * capacity.pools.tokens * 5 * 576 * 2
    assert capacity.host_bytes == pytest.approx(0.85 * 40 * GIB, rel=0.001)


def test_the_host_tier_is_counted_for_each_group_and_refused_if_it_is_too_large():
    tier = {"enable_hierarchical_cache": True, "max_total_tokens": 8192, "dp_size": 2, "tp_size": 2}
    assert estimate_for(LLAMA_8B, **tier).capacity_on(80 * GIB).host_bytes == 2 * 2 * GIB
    with pytest.raises(StartupError, match=r"the host tier needs 2\.00 GiB, but 1\.50 GiB"):
        estimate_for(LLAMA_8B, host_memory=3 * GIB, **tier).capacity_on(80 * GIB)


def test_drafts_take_little_from_a_worker_that_runs_few_requests_to_save_memory():
    def tokens(algorithm):
        settings = worker(max_running_requests=16)
        settings = settings.model_copy(update={"speculative_algorithm": algorithm})
        return WorkerEstimate.from_config(settings, LLAMA_8B).capacity_on(26 * GIB).pools.tokens

    assert 0.95 * tokens("none") < tokens("auto") < tokens("none")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_mtp_pass_reads_the_lm_head_as_it_is_held(quantization):
    settings = WorkerSettings(model="any", role="decode", quantization=quantization)
    small_layers = {"num_experts_per_tok": 1, "vocab_size": 2**22}
    (profile,) = WorkerEstimate.from_config(settings, QWEN | small_layers).profiles
    assert 0.9 < profile.draft.model_share < 1


def test_the_estimate_has_the_samplers_token_counts(monkeypatch):
    def estimate():
        return WorkerEstimate.from_config(worker(max_running_requests=300), QWEN).working_bytes

    with_counts = estimate()
    monkeypatch.setattr("baton.startup.capacity._COUNT_BYTES", 0)
    counts = TokenCounts(300, QWEN["vocab_size"], torch.device("meta"))
    assert with_counts - estimate() == counts.table.nbytes


def test_the_estimate_has_the_prefill_graphs_and_the_collectives_buffers(monkeypatch):
    def estimate(**settings):
        return WorkerEstimate.from_config(worker(**settings), QWEN, first_only=True).working_bytes

    eager, half = (
        estimate(disable_prefill_cuda_graph=True),
        estimate(cuda_graph_max_bs_prefill=1024),
    )
    assert estimate() - half == half - eager > 0
    assert estimate(**DEP4, nnodes=2, dist_init_addr="192.0.2.1:5000") > estimate(**DEP4)
    with_buffers = estimate(tp_size=4)
    monkeypatch.setattr("baton.startup.capacity._ALL_REDUCE_ROWS", 0)
    assert with_buffers - estimate(tp_size=4) == 8 * 4 * 256 * QWEN["hidden_size"]


def test_the_estimate_of_a_step_grows_with_its_rows_and_with_the_groups_that_send_theirs():
    def estimate(**settings):
        return WorkerEstimate.from_config(worker(**settings), QWEN, first_only=True).working_bytes

    few = {"chunked_prefill_size": 2048}
    assert estimate(dp_size=4, **few) < estimate(**DEP4, **few)
    assert estimate(**DEP4, **few) < estimate(chunked_prefill_size=8192, **DEP4)


@pytest.mark.parametrize(
    ("raw_config", "settings", "gib", "layout"),
    [
        (LLAMA_8B, {}, 13, ParallelConfig(tp_size=4)),
        (LLAMA_8B, {"dp_size": 2}, 16, ParallelConfig(tp_size=2, dp_size=2)),
        (DEEPSEEK, {"dp_size": 4}, 40, ParallelConfig(dp_size=4, ep_size=4)),
        (DEEPSEEK, DEP4, 24, ParallelConfig(dp_size=8, ep_size=8)),
    ],
)
def test_every_suggestion_holds_a_context_and_a_smaller_gpu_would_not(
    raw_config, settings, gib, layout
):
    found = estimate_for(raw_config, **settings)
    with pytest.raises(StartupError, match="does not fit"):
        found.capacity_on(gib * GIB)
    *others, larger = find_suggestions(found, raw_config, gib * GIB, 2 * GIB)
    assert others[-1].settings.parallel_config == layout
    context = raw_config["max_position_embeddings"]
    for suggestion in (*others, larger):
        again = WorkerEstimate.from_config(suggestion.settings, raw_config, working_bytes=2 * GIB)
        assert again.capacity_on(suggestion.gpu_bytes).pools.tokens == suggestion.tokens >= context
    assert found.capacity_on(larger.gpu_bytes - GIB).pools.tokens < context
