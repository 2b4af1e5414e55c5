"""promtool runs the alerts over made-up series, in which `a+bxn` is a, a + b, … for n minutes."""

import pytest
import yaml

from tests.support.prometheus import ALERTS, alert_rules, needs_promtool, promtool

pytestmark = needs_promtool

CLUSTER = {"namespace": "ml", "job": "baton"}


def series(name, values, **labels):
    pairs = (f'{k}="{v}"' for k, v in (CLUSTER | {"instance": "r1"} | labels).items())
    return {"series": f"baton_{name}{{{','.join(pairs)}}}", "values": values}


def ready(role, values, **labels):
    return series("workers", values, role=role, state="ready", **labels)


def late(latency, histogram, misses):
    counts = series(f"{histogram}_seconds_count", "0+100x40")
    return [counts, series("target_misses_total", misses, latency=latency)]


def results(**values):
    return [series("target_requests_total", each, result=name) for name, each in values.items()]


def errors(status, code, values):
    answers = series("requests_total", "0+600x40")
    return [answers, series("request_errors_total", values, status=status, code=code)]


def lanes(rdma, tcp, **labels):
    name = "kv_lane_bytes_total"
    return [series(name, rdma, kind="rdma", **labels), series(name, tcp, kind="tcp", **labels)]


def recomputed(values):
    both = [series("kv_recomputed_tokens_total", values, instance=at) for at in ("r1", "w1")]
    return [*both, series("router_info", "1+0x40"), series("prompt_tokens_total", "0+60000x40")]


def lost(values):
    return [series("workers_lost_total", values, role="decode", instance=r) for r in ("r1", "r2")]


def fires(alert, summary, **labels):
    return alert, summary, labels


TTFT, ITL = ("ttft", "time_to_first_token"), ("itl", "inter_token_latency")
NO_PREFILL = fires("BatonRoleLost", "No prefill worker is ready.", role="prefill")
NO_DECODE = fires("BatonRoleLost", "No decode worker is ready.", role="decode")

# The series, and all that fires at minute 30.
CASES = {
    "a fifth of first tokens are late": (
        late(*TTFT, "0+20x40"),
        fires("BatonFirstTokenSlow", "20% of first tokens take longer than --ttft-target."),
    ),
    "a twentieth of them are": (late(*TTFT, "0+5x40"),),
    "they were late for two minutes": (late(*TTFT, "0+0x26 100 200+0x12"),),
    "half of the gaps are long": (
        late(*ITL, "0+50x40"),
        fires("BatonTokensSlow", "50% of the gaps between tokens are longer than --itl-target."),
    ),
    "a fifth of requests miss a target or fail": (
        results(met="0+80x40", missed_itl="0+15x40", failed="0+5x40"),
        fires("BatonGoodputLow", "Only 80% of requests meet both latency targets."),
    ),
    "a twentieth of requests do": (results(met="0+95x40", missed_ttft="0+5x40"),),
    "no request comes": (results(met="7+0x40", missed_ttft="9+0x40"),),
    "workers have other targets": (
        [series("workers_with_other_targets", "2+0x40")],
        fires(
            "BatonTargetsDiffer",
            "Workers schedule for other latency targets than their router has.",
        ),
    ),
    "new targets are rolling out": ([series("workers_with_other_targets", "0+0x9 2+0x30")],),
    "the queues stay full": (
        errors(429, "overloaded", "0+120x40"),
        fires("BatonOverloaded", "The queues are full, and 2 requests a second get 429."),
    ),
    "one burst was refused": (errors(429, "overloaded", "0+0x27 500+0x12"),),
    "requests fail": (
        errors(500, "worker_error", "0+60x40"),
        fires("BatonRequestsFailing", "1 requests a second get a 5xx."),
    ),
    "clients send bad requests": (errors(400, "invalid_value", "0+60x40"),),
    "RDMA gives way to TCP": (
        lanes("0+60000x10 600000+0x29", "0+0x10 60000+60000x29"),
        fires("BatonFellFromRdma", "KV moves over TCP, at 1kB/s, in a cluster that has used RDMA."),
    ),
    "it does so while the router is replaced": (
        [*lanes("0+60000x10 stale", "0+0x10 stale"), *lanes("0+0x40", "0+60000x40", instance="r2")],
        fires("BatonFellFromRdma", "KV moves over TCP, at 1kB/s, in a cluster that has used RDMA."),
    ),
    "RDMA has come back": (lanes("0+60000x40", "0+60000x10 600000+0x29"),),
    "only another cluster has RDMA": (
        [*lanes("0+0x40", "0+60000x40"), *lanes("0+60000x40", "0+0x40", namespace="other")],
    ),
    "KV does not arrive": (
        recomputed("0+1200x40"),
        fires(
            "BatonHandoffsFailing",
            "Decode workers recompute 20 tokens a second whose KV did not arrive.",
        ),
    ),
    "too little to matter, unless counted twice": (recomputed("0+400x40"),),
    "a checksum was wrong": (
        [series("kv_checksum_failures_total", "0+0x25 1+0x14", instance="w1")],
        fires("BatonKvDamaged", "KV reached w1 with a wrong checksum.", instance="w1"),
    ),
    "storage is down": (
        [series("storage_faults_total", "0+5x40", kind="errors")],
        fires(
            "BatonStorageFailing",
            "The storage tier is failing, so its prefixes are computed again.",
        ),
    ),
    "a kernel is flaky": (
        [
            series("kernel_trials", "1+0x40", operation="moe", kernel=kernel, outcome=outcome)
            for kernel, outcome in [("torch", "flaky"), ("deep_gemm", "missing")]
        ],
        fires(
            "BatonKernelDropped",
            "The GPU kernel torch did not pass its trial for moe, so a slower one may be in use.",
            operation="moe",
            kernel="torch",
        ),
    ),
    "storage is only slow": ([series("storage_faults_total", "0+5x40", kind="late")],),
    "prefill is gone": (
        [ready("prefill", "2+0x20 0+0x19"), ready("decode", "1+0x40"), ready("unified", "0+0x40")],
        NO_PREFILL,
    ),
    "decode never came": ([ready("prefill", "1+0x40"), ready("decode", "0+0x40")], NO_DECODE),
    "both are gone": (
        [ready("prefill", "1+0x20 0+0x19"), ready("decode", "1+0x20 0+0x19")],
        NO_PREFILL,
        NO_DECODE,
    ),
    "decode is restarting": ([ready("prefill", "1+0x40"), ready("decode", "1+0x29 0 1+0x9")],),
    "only unified workers are wanted": (
        [ready("prefill", "0+0x40"), ready("decode", "0+0x40"), ready("unified", "2+0x40")],
    ),
    "one of two routers is cut off": (
        [
            *(ready(role, "1+0x40") for role in ("prefill", "decode")),
            *(ready(role, "1+0x9 0+0x30", instance="r2") for role in ("prefill", "decode")),
            series("can_serve", "1+0x40"),
            series("can_serve", "1+0x9 0+0x30", instance="r2"),
        ],
        fires("BatonCannotServe", "The router r2 has no usable worker.", instance="r2"),
    ),
    "a worker has another model": (
        [series("workers", "0+0x9 1+0x30", role="decode", state="mismatched")],
        fires(
            "BatonWorkerMismatched",
            "A decode worker has a different model from its router, and is not used.",
            role="decode",
        ),
    ),
    "the last router is gone": (
        [series("router_info", "1+0x20 stale")],
        fires("BatonRoutersLost", "No router can be scraped."),
    ),
    "a router was replaced": (
        [series("router_info", "1+0x20 stale"), series("router_info", "1+0x40", instance="r2")],
    ),
    "three workers died": (
        lost("0+0x9 1+0x4 2+0x4 3+0x20"),
        fires(
            "BatonWorkersDying",
            "Three or more decode workers left without draining in half an hour.",
            role="decode",
        ),
    ),
    "two did, and two routers saw it": (lost("0+0x9 1+0x4 2+0x25"),),
}


def test_every_alert_has_a_case_in_which_it_fires():
    assert {each[0] for _, *firing in CASES.values() for each in firing} == alert_rules().keys()


@pytest.mark.parametrize("case", CASES)
def test_only_the_right_alerts_fire(tmp_path, case):
    inputs, *firing = CASES[case]
    checks = [
        {
            "eval_time": "30m",
            "alertname": name,
            "exp_alerts": [
                {"exp_labels": CLUSTER | rule["labels"] | labels, "exp_annotations": {"summary": s}}
                for alert, s, labels in firing
                if alert == name
            ],
        }
        for name, rule in alert_rules().items()
    ]
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}
    (path := tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]})
    )
    promtool("test", "rules", path)
