"""The size of the pool."""

import pytest
import torch

from baton.engine.memory import free_bytes, pool_tokens
from baton_proto.settings import WorkerSettings

MIB = 2**20


def default_pool(free, device="cpu", context_length=8192, **settings):
    return pool_tokens(
        WorkerSettings(model_path="any", role="decode", staging_size_mb=10, **settings),
        torch.device(device),
        free=free * MIB,
        weight_bytes=100 * MIB,
        token_bytes=MIB // 8,
        context_length=context_length,
    )


def test_workers_divide_the_memory_and_the_pool_takes_whole_pages_of_the_rest():
    assert default_pool(1004, local_workers=2, mem_fraction_static=0.5) == (251 - 110) // 2 * 16


def test_a_cpu_pool_is_modest_but_holds_one_context():
    assert default_pool(10**6) == 65_536
    assert default_pool(10**6, context_length=100_001) == 100_016


def test_a_gpu_pool_takes_all_that_the_weights_leave():
    assert default_pool(50_100, "cuda", mem_fraction_static=1) == 400_000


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
    assert free_bytes(torch.device("cpu"), tmp_path) == 4300
