"""The chart, installed by real Helm on a real API server, with every Pod's command running."""

import asyncio
import os
import random
import re
import threading
from base64 import b64decode
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import requests
import yaml

from baton_common import discovery
from baton_common.discovery import kubernetes
from tests.support.answers import check, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import START_SECONDS, wait_for
from tests.support.control_plane import PROGRAMS, ControlPlane
from tests.support.families import FAMILIES
from tests.support.helm import CHART, EVERYTHING, EXAMPLES, SMALL_POOLS, HelmError, helm
from tests.support.hosts import GATEWAY, closed_network, require, require_namespaces
from tests.support.kubelet import Kubelet
from tests.support.oracle import Oracle
from tests.support.stand_in_hub import stand_in_hub

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

NAMESPACE = "team"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
SMALL = {
    "model": {"path": "/var/cache/baton/first"},
    "modelCache": {"enabled": True, "existingClaim": "models"},
    "redis": {"enabled": True, "sizeGiB": 0.05},
    "workers": {"minReadySeconds": 0, "settings": {"cpu-threads": 1, "transport": "ucx"}},
}

_seeds = count()


@dataclass(frozen=True)
class Answer:
    router: str
    prompt: list[int]
    reply: dict

    @property
    def workers(self):
        return {self.reply["meta_info"][f"{role}_worker"] for role in ("prefill", "decode")}


class Release:
    def __init__(self, plane, kubelet):
        self.plane, self.kubelet, self.values = plane, kubelet, {}
        self.oracles = {}

    def helm(self, *arguments, values=None):
        return helm(*arguments, "--namespace", NAMESPACE, values=values, env=self.plane.env)

    def upgrade(self, **changes):
        """Over the CPU trial's values, and those of earlier upgrades."""
        self.values = merged(self.values, changes)
        trial = "--values", CHART / "examples/cpu.yaml"
        self.helm("upgrade", "--install", "baton", CHART, *trial, values=self.values)
        self.settle()

    def settle(self):
        """Until each workload has just its newest Pods, and each router knows those workers."""

        def is_settled():
            assert not self.kubelet.faults()
            for each in workloads(self.plane, NAMESPACE):
                status, wanted = each["status"], each["spec"]["replicas"]
                labels = each["spec"]["selector"]["matchLabels"]
                alike = self.kubelet.running(labels["app.kubernetes.io/component"])
                pods = [pod for pod in alike if labels.items() <= pod.labels.items()]
                counts = [status.get(f"{kind}Replicas", 0) for kind in ("updated", "available")]
                is_seen = status.get("observedGeneration") == each["metadata"]["generation"]
                if not (
                    is_seen and {*counts, len(pods), sum(p.is_ready for p in pods)} == {wanted}
                ):
                    return False
            workers = {
                p.address for p in self.kubelet.running("prefill", "decode") if not p.machine
            }
            return set(self.routers()) == {
                p.address for p in self.kubelet.running("router")
            } and all(
                {each["host"] for each in self.workers(router)} == workers
                for router in self.routers()
            )

        wait_for(lambda: self.kubelet.stopped.wait(0.5) or is_settled(), 2 * START_SECONDS)

    def secret(self):
        data = self.plane.get(f"{self.kubelet.api}/secrets/baton")["data"]
        return {key: b64decode(value).decode() for key, value in data.items()}

    def routers(self):
        return [address for name, address in self.kubelet.endpoints if name == "baton"]

    def request(self, address, path, body=None, key=None):
        with requests.Session() as http:
            http.trust_env = False
            headers = {"Authorization": f"Bearer {key or self.key}"}
            method, url = "POST" if body else "GET", f"http://{address}:30000{path}"
            return http.request(method, url, json=body, headers=headers, timeout=START_SECONDS)

    @property
    def key(self):
        if not hasattr(self, "_key"):
            self._key = self.secret()["api-key"]
        return self._key

    def workers(self, router=None):
        return self.request(router or self.routers()[0], "/workers").json()["workers"]

    def ask(self, length=8):
        """Of any ready router, as the Service would choose, and with no second try."""
        router, prompt = random.choice(self.routers()), words(100, next(_seeds))
        params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": length}
        body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
        body["force_handoff"] = True
        reply = self.request(router, "/generate", body)
        assert reply.ok, reply.text
        assert len(reply.json()["output_ids"]) == length
        return Answer(router, prompt, reply.json())

    @property
    def oracle(self):
        return self.oracles[Path(self.values["model"]["path"]).name]

    def check(self, answer, oracle=None):
        return check(oracle or self.oracle, answer.prompt, answer.reply)

    @contextmanager
    def load(self, clients=4, length=400):
        """Yields the growing list of answers. Any request that fails, fails the test."""
        answers, errors, is_over = [], [], threading.Event()

        def client():
            try:
                while not (is_over.is_set() or errors):
                    answers.append(self.ask(length))
            except Exception as error:
                errors.append(error)

        def wait_for_more():
            least = len(answers) + 2 * clients
            wait_for(lambda: errors or len(answers) >= least, START_SECONDS)

        threads = [threading.Thread(target=client) for _ in range(clients)]
        for thread in threads:
            thread.start()
        try:
            wait_for_more()
            yield answers
            wait_for_more()
        finally:
            is_over.set()
            for thread in threads:
                thread.join()
        assert not errors
        print(f"{len(answers)} answers of {length} tokens")


def workloads(plane, namespace):
    paths = (f"/apis/apps/v1/namespaces/{namespace}/{k}" for k in ("deployments", "statefulsets"))
    return [each for path in paths for each in plane.get(path)["items"]]


def merged(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    require(*PROGRAMS)
    require_namespaces()
    with closed_network(), ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture(scope="module")
def release(plane, tmp_path_factory):
    """The tests share it, and each leaves it settled. The Pods' logs end up in its folder."""
    require("redis-server")
    cache = tmp_path_factory.mktemp("cache")
    kernels = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kernels.mkdir(exist_ok=True)
    (cache / ".cache").symlink_to(kernels)
    plane.add_namespace(NAMESPACE, "restricted")
    with Kubelet(plane, NAMESPACE, tmp_path_factory.mktemp("pods"), {"models": cache}) as kubelet:
        release = Release(plane, kubelet)
        for seed, name in enumerate(["first", "second"]):
            release.oracles[name] = Oracle(tiny_checkpoint(cache / name, seed=seed))
        experts = tiny_checkpoint(cache / "experts", "qwen3_moe", **FAMILIES["qwen3_moe"])
        release.oracles["experts"] = Oracle(experts)
        release.upgrade(**SMALL)
        yield release


def test_a_new_release_answers_through_discovery(release):
    meta = release.check(release.ask())
    roles = [meta[f"{role}_worker"].partition("-")[0] for role in ("prefill", "decode")]
    assert roles == ["prefill", "decode"]
    assert (meta["kv_transfer"]["transport"], meta["kv_transfer"]["tokens"]) == ("ucx", 100)
    assert release.request(release.routers()[0], "/workers", key="wrong").status_code == 401


def test_workers_write_to_the_charts_redis(release):
    def written():
        release.ask()
        metrics = release.request(release.kubelet.running("prefill")[0].address, "/metrics").text
        return float(re.search(r"^baton_storage_written_bytes_total (\S+)", metrics, re.M)[1])

    assert wait_for(written, 60) > 0


def test_helm_test_passes_only_with_both_roles(release):
    assert "Succeeded" in release.helm("test", "baton")
    release.upgrade(prefill={"replicas": 0})
    with pytest.raises(HelmError):
        release.helm("test", "baton")
    assert "answered alone" in release.kubelet.running("test")[-1].host.log()
    release.upgrade(prefill={"replicas": 1})


def test_a_router_may_read_endpoint_slices_and_a_worker_has_no_token(release):
    plane, kubelet = release.plane, release.kubelet
    token = plane.token_of(NAMESPACE, "baton-router")
    elsewhere = kubelet.slices.replace(NAMESPACE, "default")
    paths = kubelet.slices, elsewhere, f"{kubelet.api}/pods", f"{kubelet.api}/secrets/baton"
    statuses = [plane.request("GET", path, token=token).status_code for path in paths]
    assert statuses == [200, 403, 403, 403]
    assert not any("projected" in each for each in kubelet.running("decode")[0].spec["volumes"])


def test_several_keys_are_accepted_and_the_planner_and_the_test_send_the_first(release):
    def statuses(*keys):
        return [release.request(release.routers()[0], "/workers", key=k).status_code for k in keys]

    planner = {"enabled": True, "adviseOnly": True, "intervalSeconds": 1}
    release.upgrade(auth={"extraApiKeys": ["b", "$(c)"], "adminApiKey": "admin"}, planner=planner)
    assert statuses(release.key, "b", "$(c)", "admin", "wrong") == [200, 200, 200, 200, 401]

    entries = release.secret() | {"api-key": f"{release.key}\nd\n"}
    own = {"metadata": {"name": "own"}, "stringData": entries}
    release.plane.call("POST", f"{release.kubelet.api}/secrets", own)
    release.upgrade(auth={"extraApiKeys": [], "adminApiKey": "", "existingSecret": "own"})
    assert statuses(release.key, "d", "b", "admin") == [200, 200, 401, 401]
    assert "Succeeded" in release.helm("test", "baton")
    [planner] = release.kubelet.running("planner")
    wait_for(lambda: "the planner advises" in planner.log(), 60, planner.log)

    release.plane.call("PATCH", f"{release.kubelet.api}/secrets/own", {"data": {"api-key": ""}})
    release.plane.call("DELETE", release.kubelet.running("router")[0].path)
    [refused] = wait_for(lambda: [p for p in release.kubelet.pods.values() if p.fault], 300)
    assert "BATON_API_KEY" in refused.fault
    refused.fault = None
    release.plane.call("PATCH", f"{release.kubelet.api}/secrets/own", own)
    release.plane.call("DELETE", refused.path, {"gracePeriodSeconds": 0})
    release.upgrade(auth={"existingSecret": ""}, planner={"enabled": False, "adviseOnly": False})


def test_scaling_and_deleting_pods_loses_no_request(release):
    def delete(pod, **options):
        release.plane.call("DELETE", pod.path, options)
        wait_for(lambda: not pod.is_alive(), START_SECONDS)
        release.settle()

    def busiest_decoder():
        decoders = [each for each in release.workers() if each["role"] == "decode"]
        host = max(decoders, key=lambda each: each["running"])["host"]
        return next(pod for pod in release.kubelet.running("decode") if pod.address == host)

    with release.load() as answers:
        release.upgrade(decode={"replicas": 2}, router={"replicas": 2})
        delete(release.kubelet.running("prefill")[0])
        delete(release.kubelet.running("router")[0])
        delete(busiest_decoder(), gracePeriodSeconds=0)
        release.upgrade(decode={"replicas": 1}, router={"replicas": 1})
    metas = list(map(release.check, answers))
    assert any(meta["migrations"] for meta in metas)
    assert len({answer.router for answer in answers}) >= 2


def test_an_upgrade_to_another_format_never_pairs_old_with_new_and_keeps_the_secrets(release):
    secret, old = release.secret(), {each["id"] for each in release.workers()}
    with release.load() as answers:
        release.upgrade(
            workers={"settings": {"transport": "tcp"}},  # it is part of the fingerprint
            router={"settings": {"router-policy": "round_robin"}},
        )
    metas = list(map(release.check, answers))
    assert all(answer.workers <= old or not answer.workers & old for answer in answers)
    transports = [meta["kv_transfer"]["transport"] for meta in (metas[0], metas[-1])]
    assert transports == ["ucx", "tcp"]
    assert release.secret() == secret


def test_in_an_upgrade_to_another_model_old_routers_keep_to_old_workers(release):
    old_routers, old_oracle = release.routers(), release.oracle
    with release.load() as answers:
        release.upgrade(model={"path": "/var/cache/baton/second"}, workers={"minReadySeconds": 20})
    assert {answer.router in old_routers for answer in answers} == {True, False}
    for answer in answers:
        release.check(answer, old_oracle if answer.router in old_routers else None)
    release.upgrade(workers={"minReadySeconds": 0})


def test_a_branch_is_resolved_once_and_another_revision_rolls_the_cluster(release):
    cache, before = release.kubelet.claims["models"], release.values["model"]["path"]
    commits = {"1" * 40: cache / "first", "2" * 40: cache / "second"}
    with stand_in_hub("owner/model", commits, GATEWAY) as (url, branches):
        branches["main"] = "1" * 40
        hub = {"env": [{"name": "HF_ENDPOINT", "value": url}]}
        # Each Pod downloads for itself, so no cache can hide a branch that has moved.
        hub["env"].append({"name": "HF_HOME", "value": "/run/hub"})
        release.upgrade(model={"path": "owner/model"}, router=hub, workers=hub)
        release.check(release.ask(), release.oracles["first"])

        branches["main"] = branches["next"] = "2" * 40
        release.upgrade()
        restarted = release.kubelet.running("router", "decode")
        for pod in restarted:
            release.plane.call("DELETE", pod.path)
        wait_for(lambda: not any(pod.is_alive() for pod in restarted), START_SECONDS)
        release.settle()
        assert release.check(release.ask(), release.oracles["first"])["kv_transfer"]["tokens"]

        release.upgrade(model={"revision": "next"})
        assert release.check(release.ask(), release.oracles["second"])["kv_transfer"]["tokens"]
        release.helm("rollback", "baton")
        release.settle()
        release.check(release.ask(), release.oracles["first"])
    unset = {"env": []}
    release.upgrade(model={"path": before, "revision": ""}, router=unset, workers=unset)


def test_routers_serve_through_an_outage_of_the_api_and_then_follow_it_again(release):
    [router] = release.kubelet.running("router")
    with release.load() as answers:
        release.plane.kill("kube-apiserver")
        try:
            wait_for(lambda: "the known workers stay in use" in router.host.log(), 60)
            least = len(answers) + 8
            wait_for(lambda: len(answers) >= least, START_SECONDS)
        finally:
            release.plane.start_api()
    for answer in answers:
        release.check(answer)
    release.upgrade(decode={"replicas": 2})
    assert len(release.workers(router.address)) == 3
    release.upgrade(decode={"replicas": 1})


def test_the_planner_grows_a_pool_under_load_and_shrinks_it_after(release):
    def decoders():
        assert not release.kubelet.faults()
        return release.plane.get(f"{DEPLOYMENTS}/baton-decode")["spec"]["replicas"]

    planner = {"enabled": True, "maxGpus": 3, "intervalSeconds": 1}
    # Eight clients are too many for such a worker, however fast the machine.
    release.upgrade(planner=planner, decode={"settings": {"max-running-requests": 2}})
    assert decoders() == 1
    with release.load(clients=8) as answers:
        wait_for(lambda: decoders() == 2, START_SECONDS)
        release.upgrade()  # which must neither undo that nor conflict with it
        assert decoders() == 2
    assert len({release.check(answer)["decode_worker"] for answer in answers}) == 2
    wait_for(lambda: decoders() == 1, START_SECONDS)
    release.settle()
    release.upgrade(planner={"enabled": False})


def test_a_workers_pods_serve_restart_and_roll_as_one(release):
    def pod(machine, worker):
        name = f"baton-decode-{machine}of2-{worker}"
        return next(each for each in release.kubelet.running("decode") if each.name == name)

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return release.plane.request("POST", f"{pod.path}/eviction", eviction).status_code

    def decoders():
        return {each["host"]: each for each in release.workers() if each["role"] == "decode"}

    layout = {"dp": 2, "ep": 2, "nodes": 2}
    release.upgrade(
        model={"path": "/var/cache/baton/experts"},
        decode=layout | {"replicas": 2},
        planner={"enabled": True, "adviseOnly": True, "maxGpus": 5, "intervalSeconds": 1},
    )
    assert set(decoders()) == {pod(0, 0).address, pod(0, 1).address}
    assert all(each.items() >= layout.items() for each in decoders().values())
    assert release.check(release.ask())["kv_transfer"]["tokens"] == 100
    [planner] = release.kubelet.running("planner")
    wait_for(lambda: "the planner advises" in planner.log(), 60, planner.log)

    with release.load(clients=1, length=30) as answers:
        drained, bereft = pod(0, 0), pod(1, 1)
        assert (evict(pod(1, 0)), evict(bereft)) == (201, 429)
        wait_for(lambda: drained.ended, 60, drained.log)
        assert not bereft.ended
        release.plane.call("DELETE", pod(0, 1).path, {"gracePeriodSeconds": 0})
        wait_for(lambda: bereft.ended, 60, bereft.log)
        assert (drained.ended[0].status, bereft.ended[0].status) == (0, 1)
        release.settle()
        assert (pod(0, 0), pod(1, 1)) == (drained, bereft)

        old, steady = release.kubelet.running("decode"), len(answers) + 1
        release.upgrade(decode={"settings": {"max-running-requests": 3}})
        assert not any(each.is_alive() for each in old)
    metas = list(map(release.check, answers))
    # With both workers gone at once, prefill would have answered alone.
    assert all(meta["decode_worker"].startswith("decode") for meta in metas[steady:])
    planning = {"enabled": False, "adviseOnly": False}
    release.upgrade(planner=planning, decode=dict.fromkeys([*layout, "replicas"], 1))


async def test_a_watch_from_a_version_that_has_expired_starts_again(plane, monkeypatch, caplog):
    plane.add_namespace("expiry", "restricted")
    slices = "/apis/discovery.k8s.io/v1/namespaces/expiry/endpointslices"

    def add(number):
        body = {
            "metadata": {"name": f"s{number}", "labels": {"kubernetes.io/service-name": "workers"}},
            "addressType": "IPv4",
            "ports": [{"name": "grpc", "port": 7}],
            "endpoints": [{"addresses": [f"192.0.2.{number}"]}],
        }
        plane.call("POST", slices, body)

    listings, list_slices = [], kubernetes.KubernetesRegistry._list

    def list_then_expire(*arguments):
        listings.append(list_slices(*arguments))
        if len(listings) == 1:
            add(201)
            add(202)
            plane.compact()
        return listings[-1]

    monkeypatch.setattr(kubernetes.KubernetesRegistry, "_list", list_then_expire)
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    async with (
        asyncio.timeout(30),
        aclosing(discovery.watch("kubernetes://expiry/workers")) as seen,
    ):
        while len(await anext(seen)) < 2:
            pass
        add(203)
        assert len(await anext(seen)) == 3
    assert len(listings) == 2
    assert "cannot watch" not in caplog.text


@pytest.fixture(scope="module")
def operator(plane):
    """The Prometheus Operator's kinds, without their schemas."""
    group = "monitoring.coreos.com"
    for kind in "PodMonitor", "PrometheusRule":
        plural = f"{kind.lower()}s"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [version | {"schema": {"openAPIV3Schema": anything}}]
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
        wait_for(lambda plural=plural: plane.request("GET", f"/apis/{group}/v1/{plural}").ok, 60)


VARIANTS = {
    "defaults": {},
    "everything": EVERYTHING,
    "disks": SMALL_POOLS | {"nvme": {"enabled": True, "storageClass": "local"}},
    "folders": SMALL_POOLS
    | {each: {"enabled": True, "hostPath": "/mnt/x"} for each in ("nvme", "modelCache")},
    **{path.stem: yaml.safe_load(path.read_text()) for path in EXAMPLES},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_api_server_admits_every_object_and_pod(plane, operator, name, tmp_path):
    is_privileged = name in ("everything", "folders", "rdma", "multi-node")
    plane.add_namespace(name, "privileged" if is_privileged else "restricted")
    with Kubelet(plane, name, tmp_path, {}, only=["setup"]):
        helm("install", "baton", CHART, "--namespace", name, values=VARIANTS[name], env=plane.env)
    wanted = sum(each["spec"]["replicas"] for each in workloads(plane, name))
    assert wanted >= 3
    wait_for(lambda: len(plane.get(f"/api/v1/namespaces/{name}/pods")["items"]) == wanted, 60)


def test_rdma_is_refused_where_pod_security_would_admit_no_worker(plane):
    plane.add_namespace("guarded", "baseline")
    values = {"rdma": {"enabled": True}}
    with pytest.raises(HelmError, match=r"enforces baseline.*IPC_LOCK"):
        helm("install", "baton", CHART, "--namespace", "guarded", values=values, env=plane.env)
