"""A thin, blocking wrapper around NIXL's bindings, which no other module calls."""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from baton.engine.executor import StagingMemory
from baton.transfer.transport import ByteRange, RemoteRank
from baton.transfer.ucx_log import UcxLog

_REGION = struct.Struct("<QiQ")  # the address, GPU index (or -1) and size of staging memory
_ESTIMATED_BYTES = 1 << 20  # the size of the read whose estimated cost tells lanes apart

_UCX_DEFAULTS = {
    # A blocking connect to an address that does not answer would stall the reads from all peers.
    "UCX_TCP_CONN_NB": "y",
    # Linux would otherwise keep a connection that has gone silent for about 15 minutes.
    "UCX_TCP_USER_TIMEOUT": "20s",
}
_GPU_DEFAULTS = {
    # Otherwise, reads between GPUs without NVLink go over TCP.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # The cache is filled by allocation hooks, the only part of UCX that needs CUDA 13's runtime.
    # Beside a torch for CUDA 12 they do not load, and the cache takes GPU memory for host memory.
    "UCX_MEMTYPE_CACHE": "n",
}


class UcxAgent:
    """A NIXL agent with the UCX backend, and with this rank's staging memory registered.

    It must be used only on the thread that created it. A process can have only one, because UCX
    reads its configuration from the environment when it is loaded.

    Without `has_progress_thread`, peers are answered only during calls, such as `progress`.
    """

    def __init__(self, staging: StagingMemory, name: str, *, has_progress_thread: bool) -> None:
        self.log = UcxLog()
        for variable, value in (
            _UCX_DEFAULTS | ({} if staging.gpu is None else _GPU_DEFAULTS)
        ).items():
            os.environ.setdefault(variable, value)
        # The public wrapper cannot set pthrDelay, and without it the progress thread spins.
        import nixl_cu13._bindings as nixl

        config = nixl.nixlAgentConfig()
        config.useProgThread = has_progress_thread
        config.useListenThread = False
        config.pthrDelay = 100_000
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._nixl = nixl
        self._agent = nixl.nixlAgent(name, config)
        try:
            self._backends = [self._agent.createBackend("UCX", {"ucx_error_handling_mode": "peer"})]
        finally:
            self.log.drain()  # only the log says why it failed
        self._staging = staging  # registered memory must outlive the agent
        self._gpu = -1 if staging.gpu is None else staging.gpu
        kind, device = self._memory_segment(self._gpu)
        region = nixl.nixlRegDList(kind, [(staging.address, staging.host.nbytes, device, "")])
        self._agent.registerMem(region, self._backends)
        header = _REGION.pack(staging.address, self._gpu, staging.host.nbytes)
        self.metadata: bytes = header + self._agent.getLocalMD()

    def progress(self) -> None:
        """Handles all that has arrived. NIXL does that whenever it is asked for notifications."""
        self._agent.getNotifs({}, self._backends)

    def connect(self, remote: RemoteRank) -> None:
        self._agent.loadRemoteMD(remote.metadata[_REGION.size :])

    def disconnect(self, remote: RemoteRank) -> None:
        """Drops the endpoint. NIXL keeps even a failed one until it is told to drop it."""
        with suppress(self._nixl.nixlNotFoundError):  # the endpoint could not be created
            self._agent.invalidateRemoteMD(remote.name)

    def post(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> int | None:
        """Starts a read. Returns its handle, or None if it has already finished."""
        return self._advance(self._prepare(remote, ranges), self._agent.postXferReq)

    def post_first(
        self, remote: RemoteRank, ranges: Sequence[ByteRange]
    ) -> tuple[int | None, frozenset[str]]:
        """Starts a connection's first read, and also returns the lanes that UCX may have chosen."""
        cost = self._estimate_cost(remote)
        self.log.drain()
        try:
            handle = self.post(remote, ranges)
        finally:  # UCX prints its choice only once, even if this read fails
            lanes = self.log.possible_lanes(cost)
        return handle, lanes

    def poll(self, handle: int) -> int | None:
        """Returns the handle while the read is in progress, and None once it has finished."""
        return self._advance(handle, self._agent.getXferStatus)

    def _estimate_cost(self, remote: RemoteRank) -> tuple[int, int]:
        """Returns a size in bytes, and the microseconds that UCX expects a read of it to take."""
        _, _, remote_size = _REGION.unpack_from(remote.metadata)
        size = min(_ESTIMATED_BYTES, self._staging.host.nbytes, remote_size)
        handle = self._prepare(remote, [(0, 0, size)])
        try:
            return size, self._agent.estimateXferCost(handle)[0]
        finally:
            self._agent.releaseXferReq(handle)

    def _prepare(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> int:
        sources, targets, sizes = np.asarray(ranges, np.uint64).T
        address, gpu, _ = _REGION.unpack_from(remote.metadata)
        local_list = self._descriptor_list(targets, sizes, self._staging.address, self._gpu)
        remote_list = self._descriptor_list(sources, sizes, address, gpu)
        handle: int = self._agent.createXferReq(
            self._nixl.NIXL_READ, local_list, remote_list, remote.name, "", self._backends
        )
        return handle

    def _descriptor_list(self, offsets: Any, sizes: Any, address: int, gpu: int) -> Any:
        kind, device = self._memory_segment(gpu)
        rows = np.column_stack([offsets + address, sizes, np.full_like(sizes, device)])
        return self._nixl.nixlXferDList(kind, rows)

    def _memory_segment(self, gpu: int) -> tuple[Any, int]:
        return (self._nixl.DRAM_SEG, 0) if gpu < 0 else (self._nixl.VRAM_SEG, gpu)

    def _advance(self, handle: int, call: Any) -> int | None:
        """Posts or polls a read, and releases its handle if it has ended.

        Releasing the handle of a read in progress would not cancel the read.
        """
        status = None
        try:
            status = call(handle)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._agent.releaseXferReq(handle)
        return handle if status == self._nixl.NIXL_IN_PROG else None
