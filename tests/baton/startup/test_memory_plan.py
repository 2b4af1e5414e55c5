"""How a worker sizes its KV pools from the memory that is free."""

import os
from contextlib import ExitStack

import pytest
import torch

from baton.cache.host.pool import create_shared_file
from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.cluster import process_settings
from baton.kernels.interface import BatchLimits
from baton.runner.request_states import RequestStates
from baton.runner.warmup import largest_plan
from baton.startup import free_memory
from baton.startup.load import create_host_pool, free_device_bytes
from baton.startup.memory_plan import MemoryPlan, PoolSizes
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings, WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cuda import ON_GPU, Traffic, load_cuda, pretend_to_pin, skip_launches

MIB = 2**20


def default_pool(free, device="cpu", context_length=8192, **settings):
    """Returns the tokens that fit in `free` MiB beside 100 MiB of weights, at 8 tokens a MiB."""
    return MemoryPlan(
        settings=WorkerSettings(model_path="any", role="decode", staging_size_mb=10, **settings),
        device=torch.device(device),
        kv_groups=[KVCacheGroup("full", FullAttentionSpec(), 1, 1, 2**14, "float32", 16)],
        free_bytes=free * MIB,
        weight_bytes=100 * MIB,
        context_length=context_length,
    ).max_total_tokens()


def test_workers_divide_the_memory_and_the_pool_takes_whole_pages_of_the_rest():
    assert default_pool(1004, local_workers=2, mem_fraction_static=0.5) == (251 - 110) // 2 * 16


def test_what_another_rank_has_taken_of_the_host_tier_is_not_needed_twice(monkeypatch):
    groups, file = (
        [KVCacheGroup("full", FullAttentionSpec(), 1, 1, 64, "float32", 16)],
        create_shared_file(),
    )
    tiers = {"enable_hierarchical_cache": True, "host_pool_fd": file}
    settings = WorkerSettings(model_path="any", role="decode", **tiers)
    pools = PoolSizes(128, 128, (8,), device_bytes=0)
    first = create_host_pool(settings, groups, pools)
    monkeypatch.setattr(free_memory, "available_host_bytes", lambda: 0)
    with pytest.raises(StartupError, match="the host tier needs"):
        create_host_pool(settings, groups, pools)
    first.memory[:] = 1
    assert create_host_pool(settings, groups, pools).memory.all()
    os.close(file)


def test_a_cpu_pool_has_a_small_default_but_holds_one_context():
    assert default_pool(10**6) == 65_536
    assert default_pool(10**6, context_length=100_001) == 100_016


def test_a_gpu_pool_takes_all_that_the_weights_and_staging_leave():
    assert default_pool(50_110, "cuda", mem_fraction_static=1) == 400_000


def test_the_largest_plan_reaches_the_limits_within_one_page():
    groups = [KVCacheGroup("full", FullAttentionSpec(), 1, 1, 2, "float32", 16)]
    limits = BatchLimits(max_num_tokens=103, max_num_spans=3, context_length=99)
    spans = RequestStates().update(largest_plan(limits, groups))
    assert [(span.req_index, span.start, span.end) for span in spans] == [
        (0, 0, 35),
        (1, 0, 34),
        (2, 0, 34),
    ]
    assert all(span.sampling and span.pages[0].tolist() == [0, 0, 0] for span in spans)
    assert largest_plan(BatchLimits(103, 1, 20), groups).spans[0].end == 20


@pytest.fixture
def gpu_pool(monkeypatch, tmp_path):
    """Loads a model on `meta`, as if on a GPU of 1000 MiB, and gives its pool's size in MiB."""
    pytest.importorskip("triton")
    folder = tiny_checkpoint(tmp_path)
    pinned, launches = pretend_to_pin(monkeypatch), skip_launches(monkeypatch)
    for module in ("baton.startup.load", "baton.kernels.select"):
        monkeypatch.setattr(f"{module}.select_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(
        "baton.startup.staging._exportable_memory",
        lambda size, device: torch.empty(size, dtype=torch.uint8, device=device),
    )
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 7 * MIB)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: launches.clear())

    def size(*, free, peak, **settings):
        def reserved(device):
            assert "_sample" in launches, "no step was profiled"
            return (7 + peak - 4) * MIB  # torch does not count the 4 MiB of staging

        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * MIB, 1000 * MIB))
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", reserved)
        with Traffic(pinned, uploads_may_wait=True):
            loaded = load_cuda(folder, max_total_tokens=None, mem_fraction_static=0.5, **settings)
        return loaded.pool_tokens * loaded.kv_groups[0].token_bytes / MIB

    return size


def test_a_gpu_pool_leaves_room_for_the_peak_of_the_largest_step(gpu_pool):
    assert gpu_pool(free=800, peak=100) == 300
    with pytest.raises(StartupError, match=r"does not fit: .* the largest step"):
        gpu_pool(free=800, peak=400)


def test_workers_on_one_gpu_get_the_same_whoever_starts_first(gpu_pool):
    assert [gpu_pool(free=free, peak=100, local_workers=2) for free in (990, 600)] == [150, 150]


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="there is no GPU")
def test_a_real_gpu_gives_a_worker_its_fraction(tmp_path):
    torch.cuda.empty_cache()
    (free, _), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    loaded = load_cuda(tiny_checkpoint(tmp_path), max_total_tokens=None, mem_fraction_static=0.2)
    assert loaded.pool_tokens * loaded.kv_groups[0].token_bytes > 0.15 * free
    assert torch.cuda.memory_reserved() - held < 0.21 * free


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/worker\n",
            "sys/fs/cgroup/pod/worker/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/outside/the/mount\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_cgroup_limits_free_memory_and_its_cached_files_count_as_free(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_memory.available_host_bytes(tmp_path) == 4300


def test_a_restarted_worker_gets_the_share_that_it_had_at_first(monkeypatch):
    monkeypatch.setattr(free_memory, "available_host_bytes", lambda: 16_000 * MIB)
    with ExitStack() as held:
        settings = process_settings.local_process_settings(
            ServeSettings(model_path="any", device="cpu"), held
        )["decode-0"]
    monkeypatch.setattr(
        free_memory, "available_host_bytes", lambda: 9_000 * MIB
    )  # the other has loaded
    assert free_device_bytes(settings, torch.device("cpu")) == 16_000 * MIB
