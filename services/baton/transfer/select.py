"""Chooses and opens a rank's KV transport according to `--transport`.

Under `auto` the choice is made for each peer. UCX is faster over RDMA, CUDA IPC and shared memory.
Over TCP it emulates a read with small messages, which is several times slower than Baton's own TCP.
"""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import msgspec
from cachetools import LRUCache, TTLCache

from baton.engine.executor import StagingMemory
from baton.transfer import rdma
from baton.transfer.tcp import TcpTransport
from baton.transfer.transport import ByteRange, RemoteRank, Transport
from baton.transfer.ucx import UcxTransport
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings
from baton_common.settings.field_types import is_loopback

log = logging.getLogger(__name__)

UCX_RETRY_SECONDS = 60  # how long a peer stays on TCP after UCX has failed to read from it
_MAX_PEERS = 16_384  # the choice is remembered for this many ranks, and made again for others
_TCP_LANE = re.compile(r"\btcp/")
_NO_NIXL = "NIXL, through which Baton reaches UCX, is not installed (nixl-cu13, Linux only)"


def choose_transport(settings: EngineSettings) -> str:
    """Returns "ucx" or "tcp", or raises if the requested transport cannot be used.

    It opens nothing, so a worker can call it to fail early, before it loads its weights.
    """
    if settings.transport == "tcp":
        return "tcp"
    problem = None if find_spec("nixl_cu13") else _NO_NIXL
    if settings.transport == "rdma":
        problem = problem or _rdma_problem(settings)
    if problem and settings.transport != "auto":
        raise StartupError(f"--transport {settings.transport} cannot be used: {problem}")
    return "tcp" if problem else "ucx"


def open_transport(
    settings: EngineSettings,
    staging: StagingMemory,
    name: str,
    token: str,
    select_device: Callable[[], None] = lambda: None,
) -> Transport:
    """Opens the transport for one rank's staging memory. `name` must be unique in the cluster.

    For memory on a GPU, `select_device` must make that GPU current on the thread that calls it.
    """
    open_tcp = partial(TcpTransport, staging, settings.host, token, settings.transfer_timeout)
    if choose_transport(settings) == "ucx":
        if settings.transport == "rdma":
            # Without other lanes, UCX fails instead of falling back to TCP. GPU memory also needs
            # the CUDA lanes, which are faster than RDMA between the GPUs of one node.
            lanes = os.environ.get("UCX_TLS") or ("ib" if staging.gpu is None else "ib,cuda")
            os.environ["UCX_TLS"] = lanes
            log.info("--transport rdma uses the lanes UCX_TLS=%s", lanes)
        elif is_loopback(settings.host):  # otherwise UCX would listen on every interface
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        try:
            ucx = UcxTransport(staging, name, settings.transfer_timeout, select_device)
        except Exception as error:  # a missing library, or any of NIXL's errors
            if settings.transport != "auto":
                raise StartupError(
                    f"--transport {settings.transport} cannot be used: UCX did not start "
                    f"({error}); the log has its reasons"
                ) from error
            log.warning("KV will travel over TCP, which is slower: UCX did not start: %s", error)
        else:
            return PerPeerTransport(ucx, open_tcp() if settings.transport == "auto" else None)
    elif settings.transport == "auto":
        log.warning("KV will travel over TCP, which is slower: %s", _NO_NIXL)
    return open_tcp()


def describe_transport(settings: EngineSettings) -> dict[str, str]:
    """Says which transport a worker would use and why, for `baton doctor`."""
    name = choose_transport(settings)
    if name == "ucx":
        why = "NIXL is installed; each response names UCX's lane"
        if settings.transport == "auto":
            why += ". A peer that UCX reaches only over TCP is read over Baton's own TCP"
    else:
        why = "--transport tcp" if settings.transport == "tcp" else _NO_NIXL
    return {"transport": name, "why": why, "rdma": _rdma_problem(settings) or "a port is active"}


def _rdma_problem(settings: EngineSettings) -> str | None:
    return rdma.unavailable_reason(settings.staging_bytes(on_gpu=False))  # GPU memory is not locked


class PerPeerTransport:
    """A `Transport` that prefers UCX, and takes TCP for a peer where UCX is emulated or failing.

    TCP is an option only if both sides have it, which is the case under `--transport auto`.
    """

    name = "ucx"

    def __init__(self, ucx: UcxTransport, tcp: TcpTransport | None) -> None:
        self._ucx, self._tcp = ucx, tcp
        self.metadata = msgspec.msgpack.encode((ucx.metadata, tcp.metadata if tcp else b""))
        self._emulated: LRUCache[str, bool] = LRUCache(_MAX_PEERS)
        self._failing: TTLCache[str, bool] = TTLCache(_MAX_PEERS, UCX_RETRY_SECONDS)

    async def read(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> str:
        parts = msgspec.msgpack.decode(remote.metadata, type=tuple[bytes, bytes])
        ucx_remote, tcp_remote = (replace(remote, metadata=metadata) for metadata in parts)
        if not (self._tcp and tcp_remote.metadata):
            return await self._ucx.read(ucx_remote, ranges)
        try:
            if remote.name not in self._failing and not await self._is_emulated(ucx_remote, ranges):
                return await self._ucx.read(ucx_remote, ranges)
        except ConnectionError as error:
            lane = await self._tcp.read(tcp_remote, ranges)  # this fails too if the peer is gone
            if remote.name not in self._failing:
                self._failing[remote.name] = True
                message = "%s; KV from it will travel over TCP, which may be slower, for %g s"
                log.warning(message, error, UCX_RETRY_SECONDS)
            return lane
        return await self._tcp.read(tcp_remote, ranges)

    def close(self) -> None:
        self._ucx.close()
        if self._tcp:
            self._tcp.close()

    async def _is_emulated(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> bool:
        """Returns whether UCX's lane to the peer is TCP. A one-byte read reveals a new peer's."""
        if self._emulated.get(remote.name):
            return True
        if self._ucx.possible_lanes(remote) is None:
            source, target, _ = ranges[0]
            await self._ucx.read(remote, [(source, target, 1)])
        lanes = self._ucx.possible_lanes(remote)
        if not lanes or not all(map(_TCP_LANE.search, lanes)):
            return False
        if remote.name not in self._emulated:
            self._emulated[remote.name] = True
            log.info(
                "reading KV from %s over Baton's TCP transport, which is faster than UCX on %s",
                remote.name,
                " or ".join(sorted(lanes)),
            )
        return True
