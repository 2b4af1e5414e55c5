"""A real Prometheus scrapes two routers and their workers, under load."""

import json
import math
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Event

import pytest

from tests.support.answers import Stream, words
from tests.support.cluster import BATON, environment, free_port, wait_for
from tests.support.prometheus import DASHBOARDS, Prometheus, needs_prometheus, panel_queries

pytestmark = [pytest.mark.full, needs_prometheus]

# These have data, but it may be all zeros: nothing here is broken, or held for long.
MAY_BE_ZERO = {
    ("Tokens handed off, a second", "recomputed"),
    ("Transfer faults, a minute", "tokens recomputed"),
    ("Transfer faults, a minute", "wrong checksums"),
    ("Storage faults, a minute", "{{kind}}"),
    ("Staging buffers in use", "{{role}} {{instance}}"),
    ("Staging buffers quarantined", "{{role}} {{instance}}"),
    ("Preemptions, a minute", "{{role}} {{instance}}"),
    ("Takeovers, a minute", "prompts"),
    # The targets here are too strict to meet.
    ("Met both targets", "requests"),
    ("Goodput", "goodput"),
    *(("Targets met", each) for each in ("first tokens", "gaps", "requests, both targets")),
}


@contextmanager
def second_router(cluster, model):
    port, workers = free_port(), ",".join(each["address"] for each in cluster.workers())
    command = [*BATON, "router", "--model-path", model, "--discovery", f"static://{workers}"]
    variables = environment(BATON_CLUSTER_TOKEN=cluster.token, BATON_PORT=str(port))
    with subprocess.Popen(command, env=variables) as process:
        try:
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def jobs(cluster, other_router):
    """The same processes as a plain scrape, and with the labels that the operator gives."""
    routers = [f"127.0.0.1:{cluster.port}", other_router]
    workers = {"url": f"{cluster.url}/metrics/targets", "refresh_interval": "1s"}
    workers["authorization"] = {"type": "Bearer", "credentials": "k-secret"}
    plain = {"static_configs": [{"targets": routers}], "http_sd_configs": [workers]}
    namespace = {"target_label": "namespace", "replacement": "ml"}
    return [
        {"job_name": "baton", **plain},
        {"job_name": "ml/baton", **plain, "relabel_configs": [namespace]},
    ]


@contextmanager
def load(cluster):
    """Documents that outgrow the device and then the host, and that come back after each."""
    done = Event()

    def client(seed):
        turn = 0
        while not done.is_set():
            turn += 1
            for back in (0, 0, 2, 6):
                document = words(300, 1000 * seed + max(0, turn - back))
                cluster.generate(document + words(9, turn), max_new_tokens=40)
            with pytest.raises(OSError, match="400"):
                cluster.generate(document, top_p=2)

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, seed) for seed in range(6)]
        try:
            yield
        finally:
            done.set()
        for each in clients:
            each.result()


def fail_over(cluster):
    stream = Stream(cluster, words(50, 0), 1900, api_key="k-secret").reach(3)
    victim = next(w for w in cluster.workers() if w["id"] == stream.meta.decode_worker)
    os.kill(victim["pid"], signal.SIGKILL)
    stream.end()
    cluster.wait_ready(3, without=[victim["id"]])


def empty_panels(prometheus, start, *, of_experts=False, **variables):
    empty = []
    for query in (each for each in panel_queries() if ("expert" in each.text) == of_experts):
        found = prometheus.between(query.filled(interval="5s", **variables), start, time.time())
        values = [each for _, values in found for each in values if math.isfinite(each)]
        if not (any(values) or (values and (query.panel, query.legend) in MAY_BE_ZERO)):
            empty.append((query.panel, query.legend))
        legends = [re.sub(r"\{\{(\w+)\}\}", r"{\1}", query.legend).format(**m) for m, _ in found]
        assert len(set(legends)) == len(legends), query
    return empty


def panel(prometheus, title):
    query = next(each for each in panel_queries() if each.panel == title)
    return prometheus.now(query.filled(namespace="ml"))


def test_every_panel_has_data_and_two_routers_count_each_worker_once(featured, tmp_path):
    targets = "--ttft-target", 0.001, "--itl-target", 0.0001
    with ExitStack() as stack:
        flags = "--decode", 2, "--max-running-requests", 2, *targets
        cluster = stack.enter_context(featured(*flags))
        model = cluster.get("/model_info")["model_path"]
        router = stack.enter_context(second_router(cluster, model))
        prometheus = stack.enter_context(Prometheus(tmp_path, jobs(cluster, router)))
        wait_for(lambda: prometheus.now("sum(up)") == {"": 10}, 60, lambda: prometheus.now("up"))

        start = time.time()
        fail_over(cluster)
        with load(cluster):
            hit = 'baton_cache_hit_tokens_total{job="baton"} > 0'
            wait_for(lambda: len(prometheus.now(hit)) == 3, 120, lambda: prometheus.now(hit))
            empty = partial(empty_panels, prometheus, start, job="baton")
            wait_for(lambda: not empty(), 60, empty)
        assert not empty_panels(prometheus, start, namespace="ml", job="ml/baton")

        # A scrape that times out hides its series until the next.
        ready = partial(panel, prometheus, "Ready workers")
        pools = partial(panel, prometheus, "KV pools for decode")
        wait_for(lambda: ready() == {"prefill": 1, "decode": 2, "unified": 0}, 20, ready)
        wait_for(lambda: sum(pools().values()) == 2 * 2048, 20, pools)
        lost = partial(prometheus.now, 'baton_workers_lost_total{role="decode",namespace="ml"}')
        wait_for(lambda: list(lost().values()) == [1, 1], 20, lost)

        rules = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
        pending = {rule["name"] for rule in rules if rule["alerts"]}
        assert pending >= {"BatonFirstTokenSlow", "BatonTokensSlow", "BatonGoodputLow"}
        assert not pending & {"BatonRoleLost", "BatonFellFromRdma", "BatonKvDamaged"}

        for path in DASHBOARDS:
            for variable in json.loads(path.read_text())["templating"]["list"][1:]:
                selector, label = re.fullmatch(
                    r"label_values\((.*), (\w+)\)", variable["query"]
                ).groups()
                match = {"match[]": selector.replace("$namespace", "ml")}
                choices = prometheus.api(f"label/{label}/values", **match)
                assert choices == [{"namespace": "ml", "job": "ml/baton"}[label]]


def test_the_experts_panels_have_data_and_a_skew_within_its_bounds(with_experts, tmp_path):
    job = {"job_name": "baton", "static_configs": with_experts.get("/metrics/targets")}
    with Prometheus(tmp_path, [job]) as prometheus:
        start = time.time()

        def empty():
            with_experts.generate(words(50, 1), max_new_tokens=20)
            return empty_panels(prometheus, start, of_experts=True, job="baton")

        wait_for(lambda: not empty(), 60, empty)
        query = next(each for each in panel_queries() if each.panel == "Skew among ranks")
        found = prometheus.between(query.filled(interval="5s", job="baton"), start, time.time())
        ((labels, skews),) = found
        assert labels["role"] == "decode"
        assert 1 <= min(skews) <= max(skews) <= 2
