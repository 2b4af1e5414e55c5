"""A cluster of hand-started processes, whose links from decode to prefill pass through relays."""

import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress

import psutil

from tests.support.cluster import BATON, START_SECONDS, Cluster, environment, free_port, wait_for

# Prefill listens on 127.0.0.1 and is known by this address, where the relays take the same ports.
RELAY_HOST = "127.0.0.2"


class Relay:
    """Passes TCP on. It can hold back or cut all connections but the first `spared`."""

    def __init__(self, port, spared=0):
        self.flowing = threading.Event()
        self.flowing.set()
        self.holding = threading.Event()  # set once bytes have been held back
        self.flips = 0  # how many of the next long messages get a bit flipped
        self._port, self._spared = port, spared
        self._connections = []
        self._listener = socket.create_server((RELAY_HOST, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        self.holding.clear()
        self.flowing.clear()

    def cut(self):
        for pair in self._connections[self._spared :]:
            _hang_up(*pair)

    def close(self):
        self.flowing.set()
        _hang_up(self._listener)
        for end in [self._listener, *(end for pair in self._connections for end in pair)]:
            end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                spared = len(self._connections) < self._spared
                self._connections.append((near, far))
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=[*ends, spared], daemon=True).start()

    def _pump(self, source, target, spared):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not (spared or self.flowing.is_set()):
                    self.holding.set()
                    self.flowing.wait()
                if self.flips and len(data) > 1000:
                    self.flips -= 1
                    data = data[:-1] + bytes([data[-1] ^ 1])
                target.sendall(data)
        _hang_up(source, target)


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class RelayedCluster(Cluster):
    """`baton router` and two of `baton worker`, over TCP.

    `control` relays decode's gRPC calls to prefill, and `data` the KV.
    """

    def __init__(self, model, *worker_flags, prefill=(), decode=()):
        super().__init__(model)
        self._role_flags = {"prefill": prefill, "decode": decode}
        self._worker_flags = ["--transport", "tcp", *worker_flags]

    def __enter__(self):
        self._log = tempfile.TemporaryFile("a+b")
        with ExitStack() as self._stack:
            ports = {role: (free_port(), free_port()) for role in ("prefill", "decode")}
            workers = {
                role: self._run(
                    "worker", *pair, "--role", role, *self._worker_flags, *self._role_flags[role]
                )
                for role, pair in ports.items()
            }
            wait_for(lambda: self.log().count("is ready on gRPC") == 2, START_SECONDS, self.log)
            sockets = psutil.Process(workers["prefill"].pid).net_connections()
            listening = {each.laddr.port for each in sockets if each.status == "LISTEN"}
            (self.data_port,) = listening - set(ports["prefill"])
            self.control = Relay(ports["prefill"][1], spared=1)  # the router's comes first
            self.data = Relay(self.data_port)
            self._stack.callback(self.control.close)
            self._stack.callback(self.data.close)

            addresses = f"{RELAY_HOST}:{ports['prefill'][1]},127.0.0.1:{ports['decode'][1]}"
            front = (address.rpartition(":")[2] for address in (self.url, self.grpc_address))
            self._run("router", *front, "--discovery", f"static://{addresses}")
            wait_for(lambda: self.log().count(" joined from ") == 2, 60, self.log)
            wait_for(self._is_healthy, 60, self.log)
            self._stack = self._stack.pop_all()
        return self

    def stop(self):
        self._stack.close()

    def _run(self, command, port, grpc_port, *flags):
        flags = ["--model-path", self.model, "--port", port, "--grpc-port", grpc_port, *flags]
        process = subprocess.Popen(
            [*BATON, command, *map(str, flags)],
            env=environment(BATON_CLUSTER_TOKEN=self.token),
            stdout=self._log,
            stderr=self._log,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _is_healthy(self):
        with suppress(OSError):
            self.get("/health")
            return True
