"""A real `baton serve`, on free ports, for end-to-end tests."""

import itertools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress

import psutil

BATON = (sys.executable, "-m", "baton")
START_SECONDS = 300  # the first start compiles the kernels

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**variables):
    """Returns this process's environment without Baton's variables, plus `variables`."""
    ours = "BATON_", "GRPC_ENABLE_FORK_SUPPORT"
    return {k: v for k, v in os.environ.items() if not k.startswith(ours)} | variables


def run_baton(*arguments, env=None, timeout=120):
    """Runs a `baton` command to its end."""
    command = [*BATON, *map(str, arguments)]
    variables = environment(**env or {})
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=timeout)


def wait_for(condition, seconds, describe=lambda: ""):
    """Returns the first true value of `condition()`, or fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {seconds} s: {describe()}"
        time.sleep(0.05)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Cluster:
    """A `baton serve` process. It is healthy inside a `with` block, and stopped after it.

    It hands off every prompt, so that tests cover the transfer, unless `--disaggregate` is given.
    """

    def __init__(self, model, *flags, env=None, command=BATON, cwd=None):
        flags = [str(flag) for flag in flags]
        given = dict(itertools.pairwise(flags))
        self._env = environment(BATON_CLUSTER_TOKEN=secrets.token_hex(16))
        self._env |= {"BATON_DISAGGREGATE": "always"} | (env or {})
        self._cwd = cwd
        self.api_key = given.get("--api-key", self._env.get("BATON_API_KEY"))
        self.token = given.get("--cluster-token", self._env["BATON_CLUSTER_TOKEN"])
        self.model = given.get("--served-model-name", str(model))
        port = given.get("--port") or free_port()
        while (grpc_port := given.get("--grpc-port") or free_port()) == port:
            pass
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        ports = ["--port", str(port), "--grpc-port", str(grpc_port)]
        self._command = [*command, "serve", "--model-path", str(model), *ports, *flags]

    def __enter__(self):
        self.start()
        try:
            wait_for(self._is_ready, START_SECONDS, self.log)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(self.log())

    def start(self):
        """Starts the launcher, without waiting for it."""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - readable after the cluster ends
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
            cwd=self._cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()

    def log(self):
        """Returns everything that the cluster's processes have printed."""
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def get(self, path):
        """Returns the response's JSON, or else its text. An error status raises HTTPError."""
        return self._request(path, None)

    def post(self, path, body):
        return self._request(path, json.dumps(body).encode())

    def workers(self, role=None):
        return [each for each in self.get("/workers")["workers"] if role in (None, each["role"])]

    def children(self):
        """Returns the launcher's children by name, which is the last word of a command line."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if "baton.cluster.child" in (words := child.cmdline()):
                    found[words[-1]] = child
        return found

    def wait_ready(self, count, without=()):
        """Waits until `count` workers are ready, not counting those whose ids are in `without`."""

        def ready():
            with suppress(OSError):
                found = [w for w in self.workers() if w["state"] == "ready"]
                return sum(worker["id"] not in without for worker in found) >= count

        wait_for(ready, START_SECONDS, self.log)

    def generate(self, input_ids, **sampling_params):
        """Calls `/generate`: by default greedy, with logprobs, and ignoring EOS."""
        body = {
            "input_ids": list(input_ids),
            "sampling_params": {"temperature": 0, "ignore_eos": True, **sampling_params},
            "return_logprob": True,
        }
        return self.post("/generate", body)

    def wait_clean(self):
        """Fails unless, within 5 s, nothing is running or queued and no page is in use."""

        def is_clean():
            workers = self.workers()
            return workers and not any(
                each["running"] or each["queued"] or each["kv_tokens"]["in_use"] for each in workers
            )

        wait_for(is_clean, 5, self.workers)

    def _is_ready(self):
        assert self.process.poll() is None, f"baton serve ended:\n{self.log()}"
        return "Baton is ready" in self.log()  # printed once /health answers 200

    def _request(self, path, data):
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            with _direct.open(request, timeout=120) as response:
                text = response.read().decode()
                is_json = response.headers.get_content_type() == "application/json"
                return json.loads(text) if is_json else text
        except urllib.error.HTTPError as error:
            error.add_note(error.fp.peek().decode(errors="replace"))
            raise


class Service(Cluster):
    """A lone `baton router` or `baton worker` process, which is ready inside a `with` block."""

    def __init__(self, command, model, *flags, env):
        super().__init__(model, *flags, env=env)
        self._command[len(BATON)] = command

    def _is_ready(self):
        assert self.process.poll() is None, self.log()
        with suppress(OSError):
            return self.get("/ready") is not None
