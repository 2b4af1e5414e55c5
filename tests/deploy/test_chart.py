"""What the chart renders and what it refuses. test_kubernetes.py installs it."""

import json
import re
import shutil
import tomllib
from contextlib import nullcontext

import pytest
import yaml

from baton.cli.options import env_var_name, options_of, unknown_variable_warnings
from baton.cli.resolver import resolve_settings
from baton_common import discovery
from baton_common.parallel_config import ParallelConfig
from baton_common.settings import RouterSettings, WorkerSettings
from baton_common.settings.planner import PlannerSettings, parse_platform
from baton_router.api.app import OPEN_PATHS, ROUTES
from baton_router.api.openapi import openapi_document
from tests.support.helm import CHART, EVERYTHING, EXAMPLES, SMALL_POOLS, HelmError, helm, render

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")

COMMANDS = {"router": RouterSettings, "worker": WorkerSettings, "planner": PlannerSettings}


@pytest.fixture(scope="module")
def defaults():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.fixture(scope="module")
def spanning():
    """Prefill is one group on three machines, and decode four groups on two."""
    layouts = {"prefill": {"tp": 6, "nodes": 3}, "decode": {"tp": 2, "dp": 4, "ep": 8, "nodes": 2}}
    planner = {"enabled": True, "maxGpus": 14}
    return render(EVERYTHING | layouts | {"redis": {}, "planner": planner})


def workloads(objects):
    """By their names without the release's, such as `router` and `decode-1of2`."""
    kinds = "Deployment", "StatefulSet"
    return {name.removeprefix("baton-"): v for (kind, name), v in objects.items() if kind in kinds}


def pod(objects, part):
    return workloads(objects)[part]["spec"]["template"]


def labelled(objects, selector):
    parts = workloads(objects)
    return {part for part in parts if selects(selector, pod(objects, part)["metadata"]["labels"])}


def container(objects, part):
    return pod(objects, part)["spec"]["containers"][0]


def variables_of(objects, part):
    return {each["name"]: each for each in container(objects, part)["env"]}


def settings(objects, part):
    """As the Pod's command reads them. A variable that it would ignore is a failure."""
    command, env = map(container(objects, part).get, ("command", "env"))
    name, *flags = command[command.index("baton") + 1 :]
    variables = {each["name"]: each.get("value", "given").replace("$$", "$") for each in env}
    assert len(variables) == len(env)
    variables = {key: value.replace("$(WORKER_INDEX)", "7") for key, value in variables.items()}
    known = [env_var_name(option.name) for option in options_of(COMMANDS[name])]
    assert not list(unknown_variable_warnings(variables, known))
    given = {"role": flags[1]} if flags else {}
    return resolve_settings(COMMANDS[name], given, variables, None)


def selects(selector, labels):
    among = all(
        (labels.get(each["key"]) in each["values"])
        == {"In": True, "NotIn": False}[each["operator"]]
        for each in selector.get("matchExpressions", ())
    )
    return among and selector.get("matchLabels", {}).items() <= labels.items()


def workers_service(objects):
    return settings(objects, "router").discovery.rpartition("/")[2]


def test_the_latency_targets_reach_every_process():
    objects = render(EVERYTHING | {"targets": {"ttft": 0.75, "interToken": 0.03}})
    for part in "router", "prefill", "decode", "planner":
        read = settings(objects, part)
        assert (read.ttft_target, read.itl_target) == (0.75, 0.03)


def test_helm_finds_nothing_to_warn_of():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EVERYTHING)


def test_the_defaults_need_no_crd_and_name_the_images_of_this_release(defaults, pytestconfig):
    groups = {each["apiVersion"].rpartition("/")[0] for each in defaults.values()}
    assert groups == {
        "",
        "apps",
        "batch",
        "policy",
        "networking.k8s.io",
        "rbac.authorization.k8s.io",
    }
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    for part, image in ("router", "router"), ("decode", "worker-cuda"):
        assert container(defaults, part)["image"] == f"baton-{image}:{project['version']}"
        assert (pytestconfig.rootpath / f"docker/{image}.Dockerfile").exists()


@pytest.mark.parametrize("example", [None, *EXAMPLES], ids=lambda path: path and path.stem)
def test_each_example_gives_valid_settings_matching_gpus_and_time_to_drain(example):
    values = yaml.safe_load(example.read_text()) if example else {}
    objects, to_start = render(values), values.get("workers", {}).get("startupSeconds", 1800)
    discovery.watch(settings(objects, "router").discovery)
    for part in workloads(objects):
        spec, own, read = (
            pod(objects, part)["spec"],
            container(objects, part),
            settings(objects, part),
        )
        pause = int(own["lifecycle"]["preStop"]["exec"]["command"][1]) if part == "router" else 0
        assert spec["terminationGracePeriodSeconds"] > pause + read.drain_timeout
        assert read.drain_timeout >= 600
        assert spec["enableServiceLinks"] is False
        probe = own["startupProbe"]
        assert probe["failureThreshold"] * probe["periodSeconds"] == to_start
        ports = {"http": read.port, "grpc": read.grpc_port}
        if part != "router":
            gpus = own["resources"]["limits"].get("nvidia.com/gpu", 0)
            assert gpus == (read.parallel_config.ranks_per_node if read.device == "cuda" else 0)
            assert read.role == part.partition("-")[0]
            if read.node_rank:
                del ports["grpc"]
            elif read.nnodes > 1:
                ports["meeting"] = read.rendezvous_address[1]
        assert {port["name"]: port["containerPort"] for port in own["ports"]} == ports


def test_the_example_for_one_node_takes_its_eight_gpus_and_upgrades_without_a_ninth():
    objects = render(None, "--values", CHART / "examples/8-gpus.yaml")
    pools = {role: objects["Deployment", f"baton-{role}"]["spec"] for role in ("prefill", "decode")}
    assert sum(pool["replicas"] * settings(objects, r).tp_size for r, pool in pools.items()) == 8
    assert [pool["strategy"]["rollingUpdate"]["maxSurge"] for pool in pools.values()] == [0, 0]


def test_the_example_for_experts_has_tp4_prefill_and_dep4_decode():
    objects = render(None, "--values", CHART / "examples/tp4-dep4.yaml")
    layouts = [settings(objects, role).parallel_config for role in ("prefill", "decode")]
    assert layouts == [ParallelConfig(tp_size=4), ParallelConfig(dp_size=4, ep_size=4)]


def test_values_kept_from_a_release_without_layouts_render_as_the_defaults(defaults):
    missing = dict.fromkeys(["dp", "ep", "nodes"])
    assert workloads(render({"prefill": missing, "decode": missing})) == workloads(defaults)


def test_pods_of_one_index_differ_only_in_their_rank_and_dial_the_first_of_them(spanning):
    for role, layout in (
        ("prefill", ParallelConfig(6, nnodes=3)),
        ("decode", ParallelConfig(2, 4, 8, 2)),
    ):
        parts = [f"{role}-{machine}of{layout.nnodes}" for machine in range(layout.nnodes)]
        first = settings(spanning, parts[0])
        assert first.parallel_config == layout
        for machine, part in enumerate(parts):
            spec = workloads(spanning)[part]["spec"]
            assert settings(spanning, part) == first.model_copy(update={"node_rank": machine})
            assert labelled(spanning, spec["selector"]) == {part}
            assert spec["podManagementPolicy"] == "Parallel"
            limits = container(spanning, part)["resources"]["limits"]
            assert limits["nvidia.com/gpu"] == layout.ranks_per_node

        name = workloads(spanning)[parts[0]]["spec"]["serviceName"]
        service = spanning["Service", name]["spec"]
        assert first.rendezvous_address[0] == f"baton-{parts[0]}-7.{name}"
        assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
        assert labelled(spanning, {"matchLabels": service["selector"]}) == {parts[0]}


def test_only_machine_0_is_discovered_and_scraped_but_a_budget_has_every_machine(spanning):
    firsts = {"prefill-0of3", "decode-0of2"}
    discovered = spanning["Service", workers_service(spanning)]["spec"]["selector"]
    assert labelled(spanning, {"matchLabels": discovered}) == firsts
    scraped = labelled(spanning, spanning["PodMonitor", "baton"]["spec"]["selector"])
    assert scraped == firsts | {"router", "planner"}
    budget = spanning["PodDisruptionBudget", "baton-decode"]["spec"]["selector"]
    assert labelled(spanning, budget) == {"decode-0of2", "decode-1of2"}

    objects = render({"decode": {"dp": 2, "nodes": 2}})
    marked = [
        part
        for part in workloads(objects)
        if "prometheus.io/scrape" in pod(objects, part)["metadata"]["annotations"]
    ]
    assert sorted(marked) == ["decode-0of2", "prefill", "router"]


def test_the_planner_counts_every_rank_and_may_scale_every_machines_set(spanning):
    read = settings(spanning, "planner")
    assert (read.prefill_gpus, read.decode_gpus) == (6, 8)
    _, prefill, decode = parse_platform(read.platform)
    assert prefill == "baton-prefill-0of3+baton-prefill-1of3+baton-prefill-2of3"
    assert decode == "baton-decode-0of2+baton-decode-1of2"
    rule = spanning["Role", "baton-planner"]["rules"][0]
    assert rule["resources"] == ["statefulsets/scale"]
    assert rule["resourceNames"] == f"{prefill}+{decode}".split("+")
    assert not any("replicas" in spanning["StatefulSet", n]["spec"] for n in rule["resourceNames"])


@pytest.mark.parametrize(
    ("tp", "dp", "ep", "nodes", "has_host_tier", "named"),
    [
        (64, 17, 1, 1, False, "the maximum is 1024"),
        (2, 4, 4, 1, False, "decode.ep must be that number or 1, not 4"),
        (1, 4, 4, 3, False, "3 nodes of decode.nodes cannot share"),
        (2, 3, 1, 2, False, "a DP group would span several"),
        (4, 1, 4, 2, True, "needs a DP group's ranks on one node"),
        (4, 1, 4, 2, False, None),
        (2, 2, 4, 2, True, None),
    ],
)
def test_the_chart_refuses_the_layouts_that_a_worker_would(tp, dp, ep, nodes, has_host_tier, named):
    def refusal(error, text=None):
        return pytest.raises(error, match=text) if named else nullcontext()

    with refusal(ValueError):
        ParallelConfig(tp, dp, ep, nodes).check("it", has_host_tier=has_host_tier)
    pool = {"tp": tp, "dp": dp, "ep": ep, "nodes": nodes}
    own = {"settings": {"enable-hierarchical-cache": has_host_tier}}
    others = {"settings": {"enable-hierarchical-cache": not has_host_tier, "max-total-tokens": 512}}
    with refusal(HelmError, named):
        render({"decode": pool | own, "workers": others})


def test_several_machines_are_refused_where_a_pod_is_not_told_its_index():
    render({"decode": {"dp": 2}}, "--kube-version", "1.27.3")
    with pytest.raises(HelmError, match=r"decode\.nodes needs Kubernetes 1\.28"):
        render({"decode": {"dp": 2, "nodes": 2}}, "--kube-version", "1.27.3")


@pytest.mark.parametrize(
    ("assignment", "routers_have_it"),
    [
        ("modelCache.accessMode=ReadWriteOnce", False),
        ("modelCache.accessMode=ReadWriteMany", True),
        ("model.path=/var/cache/baton/mine", True),
    ],
)
def test_routers_leave_a_one_node_volume_to_the_workers(assignment, routers_have_it):
    objects = render(None, "--values", CHART / "examples/8-gpus.yaml", "--set", assignment)
    claim = {"name": "cache", "persistentVolumeClaim": {"claimName": "baton-models"}}
    own = claim if routers_have_it else {"name": "cache", "emptyDir": {}}
    assert own in pod(objects, "router")["spec"]["volumes"]
    assert claim in pod(objects, "decode")["spec"]["volumes"]


def test_settings_arrive_as_written_and_a_pools_own_go_first():
    common = {"max-total-tokens": 4_000_000, "disable-radix-cache": True, "page-size": 32}
    own = {"disable-radix-cache": False, "enable-hisparse": True}
    pattern = "$(HOME)|[ \\n]$"
    objects = render(
        {
            "workers": {"settings": common},
            "decode": {"settings": own | {"page-size": 8, "hisparse-config": {"top_k": 64}}},
            "router": {"settings": {"constrained-json-whitespace-pattern": pattern}},
        }
    )
    prefill, decode = settings(objects, "prefill"), settings(objects, "decode")
    assert (prefill.max_total_tokens, decode.max_total_tokens) == (4_000_000, 4_000_000)
    assert (prefill.disable_radix_cache, decode.disable_radix_cache) == (True, False)
    assert (prefill.page_size, decode.page_size, decode.hisparse_config) == (32, 8, {"top_k": 64})
    assert settings(objects, "router").constrained_json_whitespace_pattern == pattern


def test_each_model_revision_and_cohort_has_workers_of_its_own(defaults):
    changes = {"model": {"path": "other/model"}}, {"model": {"revision": "v2"}}, {"cohort": "next"}
    others = list(map(render, changes))
    for objects in defaults, *others:
        selector = {"matchLabels": objects["Service", workers_service(objects)]["spec"]["selector"]}
        for each in defaults, *others:
            chosen = [
                part
                for part in ("router", "prefill", "decode")
                if selects(selector, pod(each, part)["metadata"]["labels"])
            ]
            assert chosen == (["prefill", "decode"] if each is objects else [])
    retuned = render({"decode": {"tp": 3}, "image": {"tag": "rebuilt"}})
    assert workers_service(retuned) == workers_service(defaults)


def test_the_cohort_of_the_previous_release_keeps_its_service():
    assert workers_service(render({"cohort": "0.1.0"})) == "baton-workers-c869c19a3"


def test_every_pod_reads_a_branchs_commit_from_where_the_routers_store_it(spanning):
    [resolver] = pod(spanning, "router")["spec"]["initContainers"]
    *_, name, key = resolver["args"]
    for part in workloads(spanning).keys() - {"planner"}:
        source = variables_of(spanning, part)["BATON_REVISION"]["valueFrom"]
        assert source == {"configMapKeyRef": {"name": name, "key": key}}
    assert "data" not in spanning["ConfigMap", name]
    assert variables_of(spanning, "router")["HF_TOKEN"] in resolver["env"]


@pytest.mark.parametrize("model", [{"revision": "a1" * 20}, {"path": "/var/cache/baton/mine"}])
def test_a_commit_or_a_folder_needs_no_resolving(model):
    objects = render({"model": model})
    assert "initContainers" not in pod(objects, "router")["spec"]
    assert {settings(objects, part).revision for part in workloads(objects)} == {
        model.get("revision")
    }


def test_a_draft_model_is_pinned_like_the_model_and_reaches_only_pools_that_use_it(defaults):
    without = {"settings": {"speculative-algorithm": "ngram"}}
    objects = render({"model": {"draftPath": "org/small"}, "prefill": without})
    _, resolver = pod(objects, "router")["spec"]["initContainers"]
    model, *_, name, key = resolver["args"]
    decode = variables_of(objects, "decode")
    assert model == decode["BATON_SPECULATIVE_DRAFT_MODEL_PATH"]["value"] == "org/small"
    source = decode["BATON_SPECULATIVE_DRAFT_MODEL_REVISION"]["valueFrom"]
    assert source == {"configMapKeyRef": {"name": name, "key": key}}
    assert source != decode["BATON_REVISION"]["valueFrom"]
    assert not any("DRAFT" in variable for variable in variables_of(objects, "prefill"))
    assert workers_service(objects) == workers_service(defaults)

    pinned = render({"model": {"draftPath": "org/small", "draftRevision": "b2" * 20}})
    assert len(pod(pinned, "router")["spec"]["initContainers"]) == 1
    assert settings(pinned, "prefill").speculative_draft_model_revision == "b2" * 20


def test_a_host_tier_is_limited_to_the_memory_that_its_pod_has_reserved(defaults):
    objects = render(
        SMALL_POOLS
        | {"nvme": {"enabled": True}, "decode": {"resources": {"limits": {"memory": "99Gi"}}}}
    )
    limits = [container(objects, role)["resources"]["limits"] for role in ("prefill", "decode")]
    assert [each["memory"] for each in limits] == ["16Gi", "99Gi"]
    assert "memory" not in container(defaults, "prefill")["resources"]["limits"]


def test_a_host_tier_beside_a_gpu_is_refused_with_the_default_memory():
    roomy = {"resources": {"requests": {"memory": "160Gi"}}}
    with pytest.raises(HelmError, match=r"set prefill\.resources\.requests\.memory"):
        render({"nvme": {"enabled": True}, "decode": roomy})
    assert render({"nvme": {"enabled": True}, "decode": roomy, "prefill": roomy})


def test_the_longest_release_names_stay_apart_and_fit_a_service():
    values = EVERYTHING | {"prefill": {"dp": 12, "nodes": 12}}
    values["planner"] = {"enabled": True, "maxGpus": 13}
    first, second = (render(values, release="a" * 52 + last) for last in "bc")
    assert max(len(name) for kind, name in first if kind == "StatefulSet") <= 52
    assert not first.keys() & second.keys()
    assert max(len(name) for kind, name in first if kind in ("Service", "Job")) <= 63


def test_rdma_brings_its_device_its_capability_and_no_slower_lane(everything):
    own = container(everything, "decode")
    devices = {"nvidia.com/gpu": 1, "rdma/rdma_shared_device_a": 1}
    assert own["resources"]["limits"] == devices | {"memory": "16Gi"}
    assert own["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert (own["command"][0], settings(everything, "decode").transport) == (
        "with-ipc-lock",
        "rdma",
    )
    annotations = pod(everything, "decode")["metadata"]["annotations"]
    assert annotations["k8s.v1.cni.cncf.io/networks"] == "roce"


def test_the_nvme_tier_lies_on_a_volume_that_holds_it():
    objects = render(SMALL_POOLS | {"nvme": {"enabled": True, "sizeGiB": 25}})
    read = settings(objects, "prefill")
    [mount] = [
        each["name"]
        for each in container(objects, "prefill")["volumeMounts"]
        if read.hicache_storage.startswith(f"file://{each['mountPath']}/")
    ]
    [volume] = [
        each for each in pod(objects, "prefill")["spec"]["volumes"] if each["name"] == mount
    ]
    size = volume["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]["requests"]["storage"]
    assert (read.hicache_storage_size_gb, size) == (25, "28Gi")


def test_the_planner_owns_the_replicas_unless_it_only_advises():
    for advises, verbs in (False, {"get", "list", "patch"}), (True, {"get", "list"}):
        objects = render({"planner": {"enabled": True, "adviseOnly": advises}, "decode": {"tp": 4}})
        read = settings(objects, "planner")
        assert (read.advise_only, read.prefill_gpus, read.decode_gpus) == (advises, 1, 4)
        assert read.platform == "kubernetes://team/baton-prefill,baton-decode"
        assert ("replicas" in objects["Deployment", "baton-decode"]["spec"]) == advises
        rules = objects["Role", "baton-planner"]["rules"]
        assert {verb for rule in rules for verb in rule["verbs"]} == verbs


def test_rendering_twice_gives_the_same_objects(defaults, everything):
    assert render() == defaults
    assert render(EVERYTHING) == everything


@pytest.mark.parametrize(
    "auth", [{"apiKey": "hunter2"}, {"extraApiKeys": ["hunter2"]}, {"adminApiKey": "hunter2"}]
)
def test_secrets_are_in_secrets_only_and_a_new_key_restarts_the_routers(defaults, auth):
    objects = render({"auth": auth})
    assert "hunter" not in json.dumps(list(objects.values()))
    assert list(objects["Secret", "baton-given"]["data"].values()) == ["aHVudGVyMg=="]
    assert pod(objects, "router")["metadata"] != pod(defaults, "router")["metadata"]
    assert pod(objects, "decode") == pod(defaults, "decode")


def test_a_secret_of_ones_own_needs_no_hook_and_must_have_the_key():
    objects = render({"auth": {"existingSecret": "mine"}})
    assert not {"Secret", "Job"} & {kind for kind, _ in objects}
    sources = [each.get("valueFrom", {}) for each in container(objects, "router")["env"]]
    assert [each["secretKeyRef"] for each in sources if "secretKeyRef" in each] == [
        {"name": "mine", "key": "hub-token", "optional": True},
        {"name": "mine", "key": "cluster-token"},
        {"name": "mine", "key": "api-key"},
        {"name": "mine", "key": "admin-api-key", "optional": True},
    ]


def test_without_a_key_no_pod_has_a_variable_for_one():
    objects = render({"auth": {"requireApiKey": False}, "planner": {"enabled": True}})
    assert "API_KEY" not in json.dumps([*workloads(objects).values()])


@pytest.mark.parametrize(
    "auth",
    [
        {"apiKey": " "},
        {"apiKey": "hunter2\n"},
        {"adminApiKey": "\n"},
        {"clusterToken": " hunter2"},
        {"extraApiKeys": ["hunter2", ""]},
        {"requireApiKey": None},
    ],
)
def test_a_blank_or_malformed_secret_is_refused_by_name_and_not_shown(auth):
    with pytest.raises(HelmError, match=next(iter(auth))) as refusal:
        render({"auth": auth})
    assert "hunter" not in str(refusal.value)


def test_a_repeatable_flag_gets_a_line_for_each_value():
    origins = ["https://a.example", "https://b.example"]
    objects = render({"router": {"settings": {"allowed-origins": origins}}})
    assert list(settings(objects, "router").allowed_origins) == origins


@pytest.mark.parametrize(
    ("target", "port", "admitted"),
    [
        ("router", 30000, {"client", "scraper", "planner", "test"}),
        ("prefill", 30000, {"scraper", "prefill", "decode"}),
        ("decode", 30001, {"router", "prefill", "decode"}),
        ("prefill", 41234, {"prefill", "decode"}),
        ("redis", 6379, {"prefill", "decode"}),
        ("planner", 30002, {"scraper"}),
    ],
)
def test_the_network_policies_admit_just_those_who_call(everything, target, port, admitted):
    assert callers(everything, target, port) == admitted


def test_machines_reach_each_other_and_routers_reach_the_free_ports_only_of_groups(spanning):
    workers = {part for part in workloads(spanning) if "of" in part}
    assert len(workers) == 5
    for part in workers:
        routers = {"router"} if part.startswith("decode") else set()
        assert callers(spanning, part, 41234) == workers | routers


def callers(objects, target, port):
    pods = {part: pod(objects, part)["metadata"]["labels"] for part in workloads(objects)}
    pods |= {"test": objects["Pod", "baton-test"]["metadata"]["labels"]}
    [hook] = [each["spec"]["template"] for (kind, _), each in objects.items() if kind == "Job"]
    pods |= {"setup": hook["metadata"]["labels"]}
    pods |= {"client": {"app": "gateway"}, "stranger": {}, "scraper": {}}

    def is_peer(name, peer):
        if "namespaceSelector" in peer:
            return name == "scraper"
        return selects(peer["podSelector"], pods[name])

    rules = [
        rule
        for (kind, _), policy in objects.items()
        if kind == "NetworkPolicy" and selects(policy["spec"]["podSelector"], pods[target])
        for rule in policy["spec"]["ingress"]
        if "ports" not in rule or {"port": port} in rule["ports"]
    ]
    peers = [peer for rule in rules for peer in rule["from"]]
    return {name for name in pods if any(is_peer(name, peer) for peer in peers)}


def test_the_ingress_does_not_buffer_streams(everything):
    annotations = everything["Ingress", "baton"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"


def test_the_ingress_publishes_the_api_and_nothing_without_a_key_but_two_probes(everything):
    [rule] = everything["Ingress", "baton"]["spec"]["rules"]

    def is_published(path):
        return any(
            path == each["path"] if each["pathType"] == "Exact" else path.startswith(each["path"])
            for each in rule["http"]["paths"]
        )

    routes = set(openapi_document(ROUTES, "any")["paths"])
    private = {
        "/",
        "/live",
        "/health_generate",
        "/metrics",
        "/metrics/targets",
        "/status",
        "/status/",
        "/status.json",
    }
    assert set(filter(is_published, routes)) == routes - private
    assert set(filter(is_published, OPEN_PATHS)) == {"/health", "/ready"}


def test_monitoring_has_every_part_every_dashboard_and_this_releases_alerts(everything):
    monitor = everything["PodMonitor", "baton"]["spec"]
    for part in "router", "prefill", "decode", "planner":
        assert selects(monitor["selector"], pod(everything, part)["metadata"]["labels"])
    assert monitor["podMetricsEndpoints"][0]["relabelings"][0]["replacement"] == "baton"

    maps = [
        each for (kind, _), each in everything.items() if kind == "ConfigMap" and "data" in each
    ]
    assert all(each["metadata"]["labels"]["grafana_dashboard"] == "1" for each in maps)
    loaded = {name: text for each in maps for name, text in each["data"].items()}
    assert loaded
    assert loaded == {path.name: path.read_text() for path in CHART.glob("dashboards/*.json")}

    rules = json.dumps(everything["PrometheusRule", "baton"]["spec"], sort_keys=True)
    shipped = json.dumps(yaml.safe_load((CHART / "alerts.yaml").read_text()), sort_keys=True)
    assert rules != shipped
    assert rules.replace(r"namespace=\"team\", job=\"baton\"", r"namespace=~\".*\"") == shipped


@pytest.mark.parametrize(
    ("assignments", "named"),
    [
        ("modle.path=x", "modle"),
        ("decode.replica=2", "replica"),
        ("monitoring.alerts.enable=true", "enable"),
        ("prefill.resources.limit.memory=1Gi", "limit"),
        ("prefill.resources.limits.memroy=1Gi", "memroy"),
        ("workers.settings.max-total-token=1", "max-total-token"),
        ("decode.settings.kv-cache-dtype=fp9", "kv-cache-dtype"),
        ("router.settings.page-size=8", "page-size"),
        ("workers.settings.tp-size=2", "tp-size"),
        ("decode.tp=0", "tp"),
        ("device=gpu", "device"),
        ("nvme.enabled=true,redis.enabled=true", "one storage tier"),
        ("ingress.enabled=true", "needs ingress.host"),
        ("auth.existingSecret=mine,auth.apiKey=x", "put them in that Secret"),
        ("auth.requireApiKey=false,auth.apiKey=x", "would be ignored"),
        ("auth.existingSecret=mine,auth.adminApiKey=x", "put them in that Secret"),
        ("auth.requireApiKey=false,auth.extraApiKeys={x}", "would be ignored"),
        ("model.path=/models/mine,model.revision=v2", "model.path is a folder"),
        ("model.draftRevision=v2", "needs a model.draftPath on the hub"),
        ("model.draftPath=a/b,workers.settings.speculative-algorithm=none", "would be ignored"),
        ("decode.settings.speculative-algorithm=eagle3", "decode workers needs model.draftPath"),
        ("redis.enabled=true,decode.resources.requests.memory=null", "the host tier needs"),
        ("modelCache.existingClaim=mine", "need modelCache.enabled"),
        ("decode.resources.limits.nvidia\\.com/gpu=2", "GPUs from decode.tp"),
        ("planner.enabled=true,decode.tp=8", "take 9 GPUs"),
        ("planner.enabled=true,decode.tp=2,decode.dp=4", "take 9 GPUs"),
        ("decode.nodes=0", "nodes"),
        ("decode.settings.dp-size=2", "dp-size"),
        ("prefill.tp=2,prefill.nodes=2,redis.enabled=true", "prefill.tp spans 2 nodes"),
        (
            "decode.dp=2,decode.nodes=2,modelCache.enabled=true,modelCache.accessMode=ReadWriteOnce",
            "only one node can mount",
        ),
    ],
)
def test_a_misspelled_key_or_a_contradiction_is_refused_by_name(assignments, named):
    with pytest.raises(HelmError, match=re.escape(named)):
        render(None, "--set", assignments)
