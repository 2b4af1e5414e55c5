"""GPU memory that other processes open through CUDA IPC: the daemon's weights, and KV staging.

This module calls the CUDA driver directly. Sharing tensors through torch would make the daemon
import torch, which also keeps reference counts in a /dev/shm file that outlives a killed process.
"""

import ctypes
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from baton.weight_cache.protocol import WeightCacheError

DRIVER = "libcuda.so.1"
_LAZY_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class DeviceAllocation:
    """GPU memory in the daemon that holds a copy of `data`. Ranks open it through `handle`."""

    def __init__(self, gpu: str, data: memoryview) -> None:
        self._ordinal, self._pointer = _find_ordinal(gpu), c_uint64()
        source, size, handle = ctypes.c_char.from_buffer(data), c_size_t(len(data)), _IpcHandle()
        with _gpu_context(self._ordinal):
            _call("cuMemAlloc_v2", byref(self._pointer), size)
            try:
                _call("cuMemcpyHtoD_v2", self._pointer, byref(source), size)
                _call("cuCtxSynchronize")  # a copy from pageable memory may return early
                _call("cuIpcGetMemHandle", byref(handle), self._pointer)
            except WeightCacheError:
                _call("cuMemFree_v2", self._pointer)
                raise
        self.handle = bytes(handle)

    def free(self) -> None:
        _free(self._ordinal, self._pointer)


class IpcMapping:
    """A rank's mapping of a `DeviceAllocation`, in a form that `torch.as_tensor` accepts."""

    def __init__(self, gpu: str, handle: bytes, size: int) -> None:
        pointer = c_uint64()
        with _gpu_context(_find_ordinal(gpu)):
            opaque = _IpcHandle.from_buffer_copy(handle)
            _call("cuIpcOpenMemHandle_v2", byref(pointer), opaque, _LAZY_PEER_ACCESS)
        self.__cuda_array_interface__ = _array_interface(pointer, size)


class ExportableMemory:
    """GPU memory that CUDA IPC can export, in a form that `torch.as_tensor` accepts.

    Memory from torch's allocator cannot be exported if the user has set `expandable_segments`.
    """

    def __init__(self, ordinal: int, size: int) -> None:
        pointer = c_uint64()
        with _gpu_context(ordinal):
            _call("cuMemAlloc_v2", byref(pointer), c_size_t(size))
        weakref.finalize(self, _free, ordinal, pointer).atexit = False
        self.__cuda_array_interface__ = _array_interface(pointer, size)


def _array_interface(pointer: c_uint64, size: int) -> dict[str, object]:
    # torch refuses an array that says it is read-only.
    return {"version": 2, "shape": (size,), "typestr": "|u1", "data": (pointer.value, False)}


def _free(ordinal: int, pointer: c_uint64) -> None:
    with _gpu_context(ordinal):
        _call("cuMemFree_v2", pointer)


def _find_ordinal(gpu: str) -> int:
    """Returns the ordinal of the GPU with this UUID, which may differ between processes."""
    _call("cuInit", 0)
    count, device, name = c_int(), c_int(), ctypes.create_string_buffer(16)
    _call("cuDeviceGetCount", byref(count))
    for ordinal in range(count.value):
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDeviceGetUuid_v2", name, device)
        if str(uuid.UUID(bytes=name.raw)) == gpu:
            return ordinal
    raise WeightCacheError(f"the GPU {gpu} is not visible")


@contextmanager
def _gpu_context(ordinal: int) -> Iterator[None]:
    """Makes the GPU's primary context, which torch also uses, current. It is never released."""
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))


def _call(name: str, *arguments: Any) -> None:
    try:
        status = getattr(ctypes.CDLL(DRIVER), name)(*arguments)
    except (OSError, AttributeError) as error:
        raise WeightCacheError(f"the CUDA driver cannot be used: {error}") from error
    if status:
        raise WeightCacheError(f"{name} failed with CUDA error {status}")
