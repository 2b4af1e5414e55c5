"""Prepares each test process, adds the `--shard` option, and marks most families' cases `full`."""

import argparse
import os
import re
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # more would spin for a core that another test has

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # as `baton` does, for routers in this process

# FlashInfer must not use the network. Its CuTe DSL attention, which Baton does not call, ignores
# the first variable, so the second takes away the address.
os.environ |= {"FLASHINFER_NO_DOWNLOAD": "1", "FLASHINFER_CUBINS_REPOSITORY": os.devnull}

# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Together, these families have every kind of layer and of cached state.
_QUICK_FAMILIES = {
    *("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "granitemoehybrid", "qwen3_5_text"),
    *("qwen3_5_moe_text", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"),
}


def _shard(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} must be i/n with 1 <= i <= n, such as 2/8")
    return slice(int(match[1]) - 1, None, int(match[2]))


def pytest_addoption(parser):
    parser.addoption("--shard", type=_shard, metavar="i/n", help="run the i-th of n parts")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_family: runs in `make test` whatever its `family`")


def pytest_itemcollected(item):
    """In a module that uses a list of families, marks the cases of all but the quick ones."""
    family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
    is_other = isinstance(family, str) and family not in _QUICK_FAMILIES
    lists = (getattr(item.module, name, ()) for name in ("FAMILIES", "MIXTURES"))
    is_listed = is_other and any(family in each for each in lists)
    if is_listed and not item.get_closest_marker("every_family"):
        item.add_marker(pytest.mark.full)


@pytest.hookimpl(trylast=True)  # after -m and -k have made their selection
def pytest_collection_modifyitems(config, items):
    """Deals the tests out to the shards in turn, which spreads each slow file over all of them."""
    if shard := config.getoption("--shard"):
        items[:] = items[shard]


@pytest.fixture(autouse=True, scope="module")
def _restore_environment():
    """Removes the variables that an in-process worker sets, such as UCX's devices."""
    before = set(os.environ)
    yield
    for name in set(os.environ) - before - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]
