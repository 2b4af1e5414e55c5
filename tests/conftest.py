"""What every test's process needs before it imports or starts anything."""

import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # more would spin for a core that another test has

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # as `baton` does, for routers in this process

# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _own_variables():
    """A worker in this process sets some, such as UCX's devices, that others must not inherit."""
    before = set(os.environ)
    yield
    for name in set(os.environ) - before - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]
