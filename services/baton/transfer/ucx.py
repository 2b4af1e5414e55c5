"""KV over UCX, through NIXL: one-sided reads from a buffer that is registered once."""

import asyncio
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.transfer.ucx_log import UcxLog
from baton_proto.v1.worker_pb2 import Peer

_ADDRESS = struct.Struct("<Q")
_LONGEST_POLL_SECONDS = 0.05


class UcxTransport:
    """One per process: UCX reads its configuration from the environment when it is loaded."""

    name = "ucx"

    def __init__(self, staging: NDArray[np.uint8], worker_id: str, *, local_only: bool) -> None:
        if local_only:  # or UCX would listen on every interface
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        self._log = UcxLog()
        # The public wrapper cannot set pthrDelay, and without it the progress thread spins.
        import nixl_cu13._bindings as nixl

        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.pthrDelay = 100_000
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._nixl = nixl
        self._agent = nixl.nixlAgent(worker_id, config)
        try:
            self._backends = [self._agent.createBackend("UCX", {"ucx_error_handling_mode": "peer"})]
        finally:
            self._log.drain()  # only the log says why it failed
        self._staging = staging  # registered memory must outlive the agent
        self._base = staging.ctypes.data
        region = nixl.nixlRegDList(nixl.DRAM_SEG, [(self._base, staging.nbytes, 0, "")])
        self._agent.registerMem(region, self._backends)
        self.metadata: bytes = _ADDRESS.pack(self._base) + self._agent.getLocalMD()
        self._lanes: dict[str, str | None] = {}  # by connected peer; None until the first read
        self._thread = ThreadPoolExecutor(1, "ucx")  # a post may block for the whole copy

    async def read(self, peer: Peer, metadata: bytes, source: int, target: int, size: int) -> str:
        run = asyncio.get_running_loop().run_in_executor
        try:
            handle = await run(self._thread, self._post, peer.id, metadata, source, target, size)
            delay = 0.0005
            while handle is not None:
                await asyncio.sleep(delay)
                delay = min(delay * 1.2, _LONGEST_POLL_SECONDS)
                handle = await run(self._thread, self._advance, handle, self._agent.getXferStatus)
        except Exception as error:  # NIXL's errors have no common base
            self._lanes.pop(peer.id, None)  # it has forgotten the peer, if that was the cause
            raise ConnectionError(f"UCX read from {peer.id} failed: {error}") from error
        lane = self._lanes[peer.id] = self._lanes.get(peer.id) or self._log.lane_to(peer.id)
        return lane

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _post(self, peer: str, metadata: bytes, source: int, target: int, size: int) -> int | None:
        nixl = self._nixl
        if peer not in self._lanes:
            self._agent.loadRemoteMD(metadata[_ADDRESS.size :])
            self._lanes[peer] = None
        (remote_base,) = _ADDRESS.unpack_from(metadata)
        here = nixl.nixlXferDList(nixl.DRAM_SEG, [(self._base + target, size, 0)])
        there = nixl.nixlXferDList(nixl.DRAM_SEG, [(remote_base + source, size, 0)])
        handle = self._agent.createXferReq(nixl.NIXL_READ, here, there, peer, "", self._backends)
        return self._advance(handle, self._agent.postXferReq)

    def _advance(self, handle: int, call: Any) -> int | None:
        """Returns the handle while the read goes on. Releasing it earlier would not stop it."""
        status = None
        try:
            status = call(handle)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._agent.releaseXferReq(handle)
        return handle if status == self._nixl.NIXL_IN_PROG else None
