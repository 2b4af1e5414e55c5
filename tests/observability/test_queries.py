"""Prometheus answers a misspelled name with no data, and no error. So the names are checked."""

import json
import re
from collections import defaultdict

import pytest
import yaml

from baton.worker import metrics
from tests.support.prometheus import (
    DASHBOARDS,
    ROOT,
    alert_rules,
    needs_promtool,
    panel_queries,
    promtool,
    samples,
    scrape,
    value,
)

FROM_THE_SCRAPE = {"namespace", "job", "instance"}


@pytest.fixture(scope="module")
def scraped(watched):
    """The text of the router and of each worker, which are found as Prometheus finds them."""
    (group,) = watched.get("/metrics/targets")
    return watched.get("/metrics"), [scrape(each) for each in group["targets"]]


def faults(query, legend, texts):
    """What the query and its legend name, but no process of `texts` has."""
    known = defaultdict(list)
    for sample in (each for text in texts for each in samples(text)):
        known[sample.name].append(sample.labels)
    found, labels = [], set(FROM_THE_SCRAPE)
    selectors = re.findall(r"(\w+)\{(.*?)\}", query)
    assert len(selectors) == len(re.findall(r"\b(?:baton|process)_", query)) > 0, query
    for name, matchers in selectors:
        if not known[name]:
            found.append(name)
        labels.update(*known[name])
        for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            values = (each.get(label, "") for each in known[name])
            if label not in FROM_THE_SCRAPE and not any(re.fullmatch(pattern, v) for v in values):
                found.append(f"{name}: {label}={pattern}")
    lists = re.findall(r"\b(?:by|without|on|ignoring|group_left) \((.*?)\)", query)
    lists += re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", legend)
    return found + sorted(set(re.findall(r"\w+", " ".join(lists))) - labels)


def test_each_dashboard_names_only_what_its_processes_export(scraped, with_experts):
    router, workers = scraped
    workers = [*workers, *map(scrape, with_experts.get("/metrics/targets")[0]["targets"])]
    sources = {"baton-overview": [router], "baton-workers": workers}
    assert {each.dashboard for each in panel_queries()} == sources.keys()
    for query in panel_queries():
        assert not faults(query.text, query.legend, sources[query.dashboard]), query.panel


def test_each_alert_names_only_what_is_exported(scraped):
    router, workers = scraped
    on_a_gpu = metrics.to_text(metrics.kernel_metrics({("moe", "torch", "flaky"): 1}))
    texts = [router, *workers, on_a_gpu]
    for name, rule in alert_rules().items():
        assert not faults(rule["expr"], rule["annotations"]["summary"], texts), name


def test_a_misspelling_would_be_found(scraped):
    query = 'sum by (rol) (baton_workers{state="redy"}) + baton_worker{job="a"}'
    expected = ["baton_workers: state=redy", "baton_worker", "rol", "stat"]
    assert faults(query, "{{stat}}", scraped[:1]) == expected


def test_every_selector_follows_the_chosen_cluster():
    for query in panel_queries():
        assert query.text.count("{") == query.text.count('{namespace=~"$namespace", job=~"$job"')
    for rule in alert_rules().values():
        assert rule["expr"].count("{") == rule["expr"].count('{namespace=~".*"')


def test_panels_have_ids_and_places_of_their_own():
    for path in DASHBOARDS:
        panels = json.loads(path.read_text())["panels"]
        assert len({panel["id"] for panel in panels}) == len(panels)
        cells = [
            (at["x"] + x, at["y"] + y)
            for at in (panel["gridPos"] for panel in panels)
            for x in range(at["w"])
            for y in range(at["h"])
        ]
        assert len(set(cells)) == len(cells)
        assert max(x for x, _ in cells) == 23


def test_the_manual_has_every_metric_and_alert(scraped):
    router, workers = scraped
    manual = (ROOT / "docs/guide/monitoring.md").read_text()
    names = re.findall(r"^# TYPE baton_(\w+) ", router + workers[0], re.MULTILINE)
    names = [name for name in names if not name.endswith("_created")]
    assert len(names) > 50
    assert not [name for name in (*names, *alert_rules()) if f"`{name}`" not in manual]


def test_no_label_names_a_worker_and_the_router_adds_them_up(watched, scraped):
    router, workers = scraped
    for worker in watched.workers():
        assert worker["id"] not in "".join([router, *workers])
        role = worker["role"]
        assert value(router, "baton_workers", role=role, state="ready") == 1
        assert value(router, "baton_role_kv_tokens", role=role) == worker["kv_tokens"]["total"]
    assert value(router, "baton_kv_lane_bytes_total", kind="unknown") == 0
    pulled = sum(value(each, "baton_kv_pulled_bytes_total") for each in workers)
    assert value(router, "baton_kv_lane_bytes_total") == pulled > 0
    assert sum(value(each, "baton_step_tokens_total") for each in workers) >= 100 + 3


@needs_promtool
def test_prometheus_parses_every_panels_query(tmp_path):
    rules = [{"record": f"q{n}", "expr": q.filled()} for n, q in enumerate(panel_queries())]
    (path := tmp_path / "panels.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]})
    )
    promtool("check", "rules", path)
