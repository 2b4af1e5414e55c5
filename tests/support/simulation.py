"""Helpers for tests that run on simulated time, where waiting is free and the order is seeded."""

import functools
from random import Random

import numpy as np

from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.routing.interface import GenerationRequest
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import VOCAB_SIZE


def simulated(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        run_simulated(test(*args, **kwargs))

    return run


def new_cluster(policy="cache_aware", config=None, **faults):
    """Returns a cluster that hands off every prompt, unless `config` sets `disaggregate`."""
    config = {"router_policy": policy, "disaggregate": "always"} | (config or {})
    return SimCluster(Random(0), FaultRates(**faults), **config)


def settings(role="unified", **changes):
    """Returns settings with no drafter, so that a step yields one token unless a test asks."""
    defaults = {"staging_size_mb": 0.1, "speculative_algorithm": "none"}
    return WorkerSettings(model_path="simulated", role=role, **defaults | changes)


def random_tokens(count, seed):
    """Returns seeded random tokens. Seeds below `VOCAB_SIZE` give different first tokens."""
    return [seed % VOCAB_SIZE, *Random(seed).choices(range(VOCAB_SIZE), k=count - 1)]


def make_request(tokens, max_tokens=4, salt=""):
    return GenerationRequest(np.array(tokens, np.int32), Sampling(), max_tokens, salt)
