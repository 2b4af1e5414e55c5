"""Learns which lane UCX chose. No API says so, but UCX can print its choice for each operation."""

import asyncio
import ctypes
import logging
import os
import re

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 2
_OPERATION = re.compile(r"(?<= by )ucp_[a-z]+")  # in a table's title
# The last column of a table's last row, which is for the largest messages:
#   | 0..inf | zero-copy | cma/memory |
_LAST_ROW = re.compile(r"\|\s*\d+\w*\.\.inf\s*\|[^|]*\|([^|]*)\|")
_TABLE_LINE = re.compile(r"\]\s+[|+]")


class UcxLog:
    """Takes over UCX's log, so it must exist before UCX is loaded. Other lines go to Baton's."""

    def __init__(self) -> None:
        self._lane = "unknown"
        self._in_read_table = False
        self._partial = b""
        self._file = os.memfd_create("ucx-log")  # a full pipe would block UCX
        self._libc = ctypes.CDLL(None)
        os.environ["UCX_LOG_FILE"] = f"/proc/self/fd/{self._file}"
        os.environ["UCX_PROTO_INFO"] = "y"
        self._keep_draining()

    def lane_to(self, peer: str) -> str:
        """Call it after the first read from `peer`. UCX prints only a choice that is new."""
        self.drain()
        log.info("reading KV from %s over UCX lane %s", peer, self._lane)
        return self._lane

    def drain(self) -> None:
        self._libc.fflush(None)  # UCX writes through a C buffer
        while data := os.read(self._file, 1 << 16):
            *lines, self._partial = (self._partial + data).split(b"\n")
            for line in lines:
                self._read(line.decode(errors="replace"))

    def _keep_draining(self) -> None:
        self.drain()
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._keep_draining)

    def _read(self, line: str) -> None:
        if not _TABLE_LINE.search(line):
            if line.strip():
                log.warning("UCX: %s", line)
        elif operation := _OPERATION.search(line):
            self._in_read_table = operation[0] == "ucp_get"
        elif self._in_read_table and (row := _LAST_ROW.search(line)):
            self._lane = row[1].strip()
