"""Chooses the transport, and says why."""

import ipaddress
import logging
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from baton.transfer.tcp import TcpTransport
from baton.transfer.transport import Transport
from baton.transfer.ucx import UcxTransport
from baton_proto.errors import StartupError
from baton_proto.settings import EngineSettings

log = logging.getLogger(__name__)

_NO_NIXL = "NIXL, through which Baton reaches UCX, is not installed (nixl-cu13, Linux only)"


def choose(settings: EngineSettings) -> str:
    """The transport's name. It is quick, so a wrong choice is refused before weights load."""
    if settings.transport == "tcp":
        return "tcp"
    if find_spec("nixl_cu13"):
        return "ucx"
    if settings.transport == "ucx":
        raise StartupError(f"--transport ucx cannot be used: {_NO_NIXL}")
    return "tcp"


def open_transport(
    settings: EngineSettings, staging: NDArray[np.uint8], worker_id: str, token: str
) -> Transport:
    if choose(settings) == "ucx":
        try:
            return UcxTransport(staging, worker_id, local_only=_is_loopback(settings.host))
        except Exception as error:  # a missing library, or any of NIXL's errors
            if settings.transport == "ucx":
                raise StartupError(f"UCX did not start: {error}") from error
            log.warning("KV will travel over TCP, which is slower: UCX did not start: %s", error)
    elif settings.transport == "auto":
        log.warning("KV will travel over TCP, which is slower: %s", _NO_NIXL)
    return TcpTransport(staging, settings.host, token, settings.transfer_timeout)


def describe(settings: EngineSettings) -> dict[str, str]:
    """For `baton doctor`."""
    if choose(settings) == "ucx":
        return {"transport": "ucx", "why": "NIXL is installed; each answer names UCX's lane"}
    reason = "--transport tcp" if settings.transport == "tcp" else _NO_NIXL
    return {"transport": "tcp", "why": reason}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
