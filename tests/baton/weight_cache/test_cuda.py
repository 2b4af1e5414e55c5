"""The weight cache's and staging's GPU memory, on a fake driver built against CUDA's header."""

import ctypes
import os
import shutil
import socket
import subprocess
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from baton.startup import staging
from baton.weight_cache import client, cuda
from baton.weight_cache.protocol import DaemonConnection, GetWeights, WeightCacheError
from baton_common.errors import StartupError
from tests.support.cluster import wait_for
from tests.support.cuda import pretend_to_pin
from tests.support.daemons import daemon_thread

GPU = str(uuid.UUID(bytes=b"\2" * 16))  # the second of two
DRIVER = """
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
static __thread size_t context;
int allocations;
#define ON_GPU if (context != 2) return CUDA_ERROR_INVALID_CONTEXT
CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDeviceGetCount(int *count) { *count = 2; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetUuid(CUuuid *id, CUdevice device) { memset(id, device + 1, 16); return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { *c = (void *)(d + 1L); return 0; }
CUresult cuCtxPushCurrent(CUcontext c) { context = (size_t)c; return 0; }
CUresult cuCtxPopCurrent(CUcontext *c) { context = 0; return 0; }
CUresult cuCtxSynchronize(void) { ON_GPU; return 0; }
CUresult cuMemAlloc(CUdeviceptr *p, size_t size) {
    ON_GPU;
    if (size > 4 << 20) return CUDA_ERROR_OUT_OF_MEMORY;
    allocations++; *p = (CUdeviceptr)malloc(size); return 0;
}
CUresult cuMemFree(CUdeviceptr p) { ON_GPU; allocations--; free((void *)p); return 0; }
CUresult cuMemcpyHtoD(CUdeviceptr p, const void *from, size_t size) {
    ON_GPU; memcpy((void *)p, from, size); return 0;
}
CUresult cuIpcGetMemHandle(CUipcMemHandle *h, CUdeviceptr p) {
    ON_GPU; memcpy(h->reserved + 56, &p, 8); return 0;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *p, CUipcMemHandle h, unsigned flags) {
    ON_GPU; memcpy(p, h.reserved + 56, 8); return flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not (shutil.which("cc") and (triton := find_spec("triton"))):
        pytest.skip("needs a C compiler, and the cuda.h that comes with Triton")
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-o", path, "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.fixture
def driver(library, monkeypatch):
    def as_tensor(array, device):
        interface = array.__cuda_array_interface__
        memory = (ctypes.c_char * interface["shape"][0]).from_address(interface["data"][0])
        memory.owner = array  # torch's tensor keeps it alive too
        return torch.frombuffer(memory, dtype=torch.uint8)

    monkeypatch.setattr(cuda, "DRIVER", library)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)


@pytest.fixture
def obtain(driver, monkeypatch):
    def obtain(key, data, gpu=GPU):
        request = GetWeights(key, key, len(data), gpu)
        return client.get_or_load(
            name, request, lambda store: b"%d" % store(memoryview(data)), None
        )

    obtain.connections = []
    monkeypatch.setattr(client, "_exit_with_daemon", obtain.connections.append)
    with daemon_thread() as name:
        yield obtain


def test_ranks_share_one_allocation_which_is_freed_when_it_is_replaced(obtain, library):
    first, second = obtain("a", b"weights"), obtain("a", b"not read")
    assert (first.packed_here, second.packed_here) == (True, False)
    assert first.memory.data_ptr() == second.memory.data_ptr()
    assert second.memory[:7].numpy().tobytes() == b"weights"

    allocations = ctypes.c_int.in_dll(ctypes.CDLL(library), "allocations")

    def only_the_newest_is_left():
        while obtain.connections:
            obtain.connections.pop().close()
        obtain(str(uuid.uuid4()), b"other")
        return allocations.value == 1

    wait_for(only_the_newest_is_left, 10)


def test_a_full_or_unknown_gpu_is_a_refusal(obtain):
    with pytest.raises(WeightCacheError, match="cuMemAlloc_v2 failed with CUDA error 2"):
        obtain("a", bytes(5 << 20))
    with pytest.raises(WeightCacheError, match="is not visible"):
        obtain("a", b"weights", gpu=str(uuid.uuid4()))


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("may_use_tcp", [True, False])
def test_staging_comes_from_the_driver_and_is_pinned_only_for_tcp(
    library, monkeypatch, may_use_tcp
):
    monkeypatch.setattr(staging, "DeviceStream", lambda device, for_copies: None)
    pinned, device = pretend_to_pin(monkeypatch), torch.device("cuda", 1)
    allocations = ctypes.c_int.in_dll(ctypes.CDLL(library), "allocations")
    before = allocations.value
    memory, view = staging.allocate_staging(4096, device, may_use_tcp=may_use_tcp)
    assert (view.address, view.gpu, view.host.nbytes) == (memory.data_ptr(), 1, len(memory))
    assert (allocations.value, len(pinned)) == (before + 1, may_use_tcp)
    del memory, view
    assert allocations.value == before
    with pytest.raises(StartupError, match=r"5 MiB for KV .*CUDA error 2. Lower --staging-size-mb"):
        staging.allocate_staging(5 << 20, device)


def test_a_rank_on_a_gpu_exits_when_the_daemon_ends(monkeypatch):
    statuses = []
    monkeypatch.setattr(os, "_exit", statuses.append)
    ours, daemons = socket.socketpair()
    daemons.close()
    with ours:
        client._exit_with_daemon(DaemonConnection(ours))
    assert statuses == [1]
