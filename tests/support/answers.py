"""Asking a real cluster, and judging its answers."""

import re
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from random import Random

import aiohttp
import grpc

from baton_proto.v1.inference_pb2 import GenerateRequest
from baton_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import START_SECONDS, wait_for

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def words(count, seed, vocabulary=384):
    return Random(seed).choices(range(3, vocabulary), k=count)


def check(oracle, prompt, reply, *, greedy=True):
    """Returns the `meta_info` of a `/generate` reply that matches transformers."""
    meta = reply["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    oracle.assert_matches(prompt, reply["output_ids"], logprobs, greedy=greedy)
    return meta


def ask(cluster, oracle, prompt, max_new_tokens=8):
    reply = cluster.generate(prompt, max_new_tokens=max_new_tokens)
    assert len(reply["output_ids"]) == max_new_tokens
    return check(oracle, prompt, reply)


def ask_together(cluster, oracle, prompts, max_new_tokens, at_once=None):
    with ThreadPoolExecutor(at_once or len(prompts)) as pool:
        replies = list(
            pool.map(lambda p: cluster.generate(p, max_new_tokens=max_new_tokens), prompts)
        )
    assert {len(reply["output_ids"]) for reply in replies} == {max_new_tokens}
    return [check(oracle, *pair) for pair in zip(prompts, replies, strict=True)]


async def generate(cluster, prompt, max_new_tokens):
    """Like `Cluster.generate`, but cancelling it hangs up."""
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": max_new_tokens}
    body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
    async with aiohttp.request("POST", f"{cluster.url}/generate", json=body) as reply:
        return await reply.json()


class Stream:
    """An answer that arrives over gRPC while the test does something else."""

    def __init__(self, cluster, prompt, length, sampling=None, api_key=None, **fields):
        self.prompt, self.tokens, self.meta = prompt, [], None
        self._length, self.logprobs, self._times, self._error = length, [], [], None
        self._sampling = {"temperature": 0, "ignore_eos": True, "max_tokens": length}
        self._sampling |= sampling or {}
        self._channel = grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)])
        request = GenerateRequest(
            input_ids=prompt, sampling_params=self._sampling, top_logprobs=0, **fields
        )
        metadata = [("authorization", f"Bearer {api_key}")] if api_key else None
        self._call = InferenceStub(self._channel).Generate(request, START_SECONDS, metadata)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_open(self):
        return self._reader.is_alive()

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self._times))

    def reach(self, count):
        wait_for(lambda: len(self.tokens) >= count or not self.is_open, 60)
        assert self.is_open, self._error or "it has already ended"
        return self

    def hang_up(self):
        self._call.cancel()

    def end(self):
        """Waits for the end, and raises the call's error if it had one."""
        self._reader.join()
        if self._error:
            raise self._error
        assert len(self.tokens) == self._length

    def check(self, oracle):
        """Returns the last `meta_info` of an answer that matches transformers."""
        self.end()
        greedy = not self._sampling["temperature"]
        oracle.assert_matches(self.prompt, self.tokens, self.logprobs, greedy=greedy)
        return self.meta

    def _read(self):
        with self._channel:
            try:
                for reply in self._call:
                    self.meta = reply.meta_info
                    self._times.append(time.monotonic())
                    self.logprobs += [entry.logprob for entry in reply.logprobs]
                    self.tokens += reply.output_ids
            except grpc.RpcError as error:
                self._error = error


def probes(port, host="127.0.0.1"):
    """The statuses of `/live`, `/ready` and `/health`, with None for no answer."""

    def status(path):
        try:
            with _direct.open(f"http://{host}:{port}/{path}", timeout=10) as reply:
                return reply.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    return tuple(map(status, ("live", "ready", "health")))


def scrape(worker):
    """The `/metrics` of an entry of `/workers`."""
    with _direct.open(f"http://127.0.0.1:{worker['http_port']}/metrics") as reply:
        return reply.read().decode()


def metric(worker, name):
    """One unlabelled value of those."""
    return float(re.search(rf"^{name} (\S+)$", scrape(worker), re.MULTILINE)[1])
