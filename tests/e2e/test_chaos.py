"""`make chaos`: streams through real processes that are killed, frozen, cut off and drained."""

import os
import re
import secrets
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import cycle
from random import Random
from threading import Timer

import pytest
import torch

from tests.support.answers import Stream, metric, words
from tests.support.cluster import wait_for
from tests.support.faults import PACED, Faults
from tests.support.relay import RelayedServe

WORKERS, ROUNDS, STREAMS_PER_ROUND = 4, 25, 20
SAMPLED = {"temperature": 1, "top_k": 50, "frequency_penalty": 0.3, "repetition_penalty": 1.1}


class Chaos:
    """It always spares two workers, so no request may even be refused."""

    def __init__(self, cluster, random):
        self.struck = Counter()
        self._cluster, self._random = cluster, random
        self._down = set()  # the workers that the router may still believe in
        self._timers = []
        faults = [self.kill, self.drain, self.freeze, self.freeze_for_good]
        faults += [self.cut_router, self.stall_router, self.cut_peers, self.stall_peers]
        self._faults = cycle(random.sample(faults, len(faults)))

    def sound_workers(self):
        down = set(self._down)
        found = [
            w for w in self._cluster.workers() if w["state"] == "ready" and w["id"] not in down
        ]
        return sorted(found, key=lambda each: each["role"])

    def wait_for_sound(self, count):
        def enough():
            return len(workers := self.sound_workers()) >= count and workers

        return wait_for(enough, 120, self._cluster.workers)

    def strike(self):
        fault, workers = next(self._faults), self.wait_for_sound(3)
        self.struck[fault.__name__] += 1
        fault(self._random.choice(workers))

    def settle(self):
        for timer in self._timers:
            timer.join()

    def kill(self, worker):
        self._signal(worker, signal.SIGKILL)

    def drain(self, worker):
        self._signal(worker, signal.SIGTERM)

    def freeze_for_good(self, worker):
        self._signal(worker, signal.SIGSTOP)

    def freeze(self, worker):
        self._signal(worker, signal.SIGSTOP)
        self._mend(worker, lambda: os.kill(worker["pid"], signal.SIGCONT))

    def cut_router(self, worker):
        for relay in self._cluster.relays(worker):
            relay.routers.cut()

    def stall_router(self, worker):
        self._down.add(worker["id"])
        for relay in self._cluster.relays(worker):
            relay.routers.stall()
            self._mend(worker, relay.routers.flowing.set)

    def cut_peers(self, _):
        """Only once transfers are caught in them."""
        for link in self._stall_peers():
            self._later(self._random.uniform(0.3, 1), link.cut, link.flowing.set)

    def stall_peers(self, _):
        for link in self._stall_peers():
            self._later(self._random.uniform(0.5, 4), link.flowing.set)

    def _stall_peers(self):
        links = [r.peers for worker in self.sound_workers() for r in self._cluster.relays(worker)]
        for link in links:
            link.stall()
        return links

    def _signal(self, worker, number):
        self._down.add(worker["id"])
        os.kill(worker["pid"], number)

    def _mend(self, worker, action):
        """Before or after the router has given up on it."""
        self._later(self._random.uniform(1, 4), action, lambda: self._down.discard(worker["id"]))

    def _later(self, seconds, *actions):
        def act():
            for action in actions:
                with suppress(ProcessLookupError):
                    action()

        self._timers.append(Timer(seconds, act))
        self._timers[-1].start()


def new_stream(cluster, random, earlier):
    """On one of a few documents, or the next turn of an earlier stream."""
    prompt = PACED + words(random.randint(0, 600), random.randrange(6))
    if earlier and random.random() < 0.3:
        turn = random.choice(earlier)
        prompt = (turn.prompt + turn.tokens)[:1500]
    prompt += words(random.randint(1, 200), random.random())
    sampling = SAMPLED | {"seed": random.getrandbits(32)} if random.random() < 0.5 else None
    return Stream(cluster, prompt, random.randint(1, 160), sampling)


@pytest.mark.full
# Only TCP's KV passes through the relays.
@pytest.mark.parametrize(("transport", "disaggregate"), [("ucx", "auto"), ("tcp", "always")])
def test_no_stream_is_lost_or_changed(
    tiny_model, tiny_oracle, tmp_path, request, transport, disaggregate
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    seed = int(os.environ.get("CHAOS_SEED") or secrets.randbelow(10**6))
    print(f"\nchaos over {transport}, under {disaggregate}, with SEED={seed}")
    flags = "--prefill", 2, "--decode", 2, "--transport", transport, "--max-total-tokens", 16384
    flags += "--drain-timeout", 1, "--transfer-timeout", 2, "--disaggregate", disaggregate
    if disaggregate == "auto":
        flags += "--chunked-prefill-size", 64  # so that prompts queue, and some are taken over
    random, streams = Random(seed), []
    with RelayedServe(tiny_model, *flags, env=Faults(tmp_path).env) as cluster:
        chaos = Chaos(cluster, Random(seed))
        for _ in range(ROUNDS):
            chaos.wait_for_sound(3)
            moment = random.randrange(STREAMS_PER_ROUND // 4, STREAMS_PER_ROUND - 2)
            for index in range(STREAMS_PER_ROUND):
                streams.append(new_stream(cluster, random, streams))
                time.sleep(random.expovariate(1 / 0.05))
                if index == moment:
                    chaos.strike()
            wait_for(lambda: sum(each.is_open for each in streams) < 40, 120, cluster.workers)
        chaos.settle()

        torch.set_num_threads(1)  # on a busy machine, more would mostly wait for each other
        metas = [stream.check(tiny_oracle) for stream in streams]
        moved = [meta.migrations for meta in metas if meta.migrations]
        recomputed = sum(meta.kv_transfer.recomputed_tokens > 0 for meta in metas)
        takeovers = re.search(r"^baton_takeovers_total (\d+)", cluster.get("/metrics"), re.M)[1]
        print(
            f"{len(metas)} matched, of {sum(meta.completion_tokens for meta in metas)} tokens; "
            f"{len(moved)} moved, {sum(moved)} times; {recomputed} lost KV on its way; "
            f"{takeovers} taken over; "
            f"{cluster.log().count('restarting it')} restarts; {dict(chaos.struck)}"
        )
        assert len(moved) >= 25
        assert recomputed
        assert bool(int(takeovers)) == (disaggregate == "auto")
        chaos.wait_for_sound(WORKERS)
        cluster.wait_clean()
        for worker in cluster.workers():
            wait_for(lambda w=worker: metric(w, "baton_staging_slots_in_use") == 0, 5, cluster.log)
        assert "Traceback" not in cluster.log()
        # No worker went down of its own accord, or by a mistake of the launcher.
        ended = sum(chaos.struck[name] for name in ("kill", "drain", "freeze_for_good"))
        assert cluster.log().count("restarting it") == ended
