"""A TCP relay on loopback that gives connections the delay and the speed of a network link.

It moves bytes through pipes with Linux's `splice`, which does not copy them, so that it takes
little CPU time from the processes that are being measured.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

# A connection has at most this many pieces on the link in each direction, like a TCP window.
_WINDOW_PIECES, _PIECE_BYTES = 8, 1 << 20

_Pipe = tuple[int, int]
_Piece = tuple[_Pipe, int, float]  # where its bytes wait, their number, and when they arrive


class DelayedLink:
    """Delays all bytes by `delay` each way. The connections through it share its speed."""

    def __init__(self, delay: float, bytes_per_second: float) -> None:
        self._delay, self._bytes_per_second = delay, bytes_per_second
        self._lock = threading.Lock()
        self._busy_until = [0.0, 0.0]  # for each direction

    def relay(self, port: int) -> int:
        """Returns a new port that leads to `port` over the link, until the process exits."""
        listener = socket.create_server(("127.0.0.1", 0))

        def accept() -> None:
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for direction, (source, target) in enumerate([(near, far), (far, near)]):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _start_thread(self._carry, source, target, direction)

        _start_thread(accept)
        return int(listener.getsockname()[1])

    def _carry(self, source: socket.socket, target: socket.socket, direction: int) -> None:
        free, in_flight = SimpleQueue[_Pipe](), SimpleQueue[_Piece]()
        for _ in range(_WINDOW_PIECES):
            pipe = os.pipe()
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
            free.put(pipe)
        _start_thread(_deliver, in_flight, free, target)
        size = 1
        while size:  # an empty piece passes the end of the stream on
            pipe, size = free.get(), 0
            with suppress(ConnectionError):
                size = os.splice(source.fileno(), pipe[1], _PIECE_BYTES)
            with self._lock:
                start = max(time.monotonic(), self._busy_until[direction])
                end = self._busy_until[direction] = start + size / self._bytes_per_second
            in_flight.put((pipe, size, end + self._delay))


def _deliver(
    in_flight: SimpleQueue[_Piece], free: SimpleQueue[_Pipe], target: socket.socket
) -> None:
    with suppress(OSError):
        while True:
            pipe, size, arrival = in_flight.get()
            time.sleep(max(0, arrival - time.monotonic()))
            if not size:
                return target.shutdown(socket.SHUT_WR)
            while size:
                size -= os.splice(pipe[0], target.fileno(), size)
            free.put(pipe)


def _start_thread(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()
