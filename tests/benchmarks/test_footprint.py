import subprocess
import sys

import pytest

from benchmarks import footprint
from benchmarks.serving import serve, tiny_model


@pytest.mark.full
def test_every_process_of_the_default_cluster_is_measured():
    with tiny_model() as model:
        _, memory, *idle = footprint.figures(model, starts=1, idle_seconds=0.1)
    names = "launcher", "fork server", "weight cache", "router", "prefill-0", "decode-0"
    assert {figure.name for figure in idle} == {f"Idle {name}, of a core" for name in names}
    assert all(name in memory.detail for name in names)


@pytest.mark.full
async def test_the_kv_that_is_left_out_is_that_of_both_workers_prompts():
    with tiny_model() as model, serve(model) as server:
        found = await footprint.use(server)
    token_bytes = 2 * 32 * 2  # K and V of one head, in bfloat16
    least = 2 * footprint.REQUESTS * footprint.PROMPT * token_bytes
    assert least <= found < 1.2 * least


def test_it_takes_no_share_of_torchs_memory(pytestconfig):
    code = "import sys, benchmarks.footprint; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath).returncode == 0
