"""`baton bench` on a real cluster, beside a peer."""

import asyncio
import json

import pytest

from tests.support.cluster import Cluster, run_baton
from tests.support.peers import llama_cpp, serving


async def test_a_comparison_follows_baton_s_insides_and_not_the_peer_s(tiny, tmp_path):
    page = tmp_path / "report.html"
    async with serving(format=llama_cpp) as peer:
        result = await asyncio.to_thread(
            run_baton,
            *("bench", "--endpoint", f"baton={tiny.url}", "--endpoint", f"peer={peer.url}"),
            *("--workload", "chat", "--rate", 2, "--duration", 1, "--json", "--html", page),
            "--flush-cache",
        )
    assert result.returncode == 0, result.stderr
    reports = json.loads(result.stdout)["endpoints"]
    [ours], [theirs] = (reports[name]["workloads"]["chat@2"] for name in ("baton", "peer"))
    assert ours["output_tokens"] == theirs["output_tokens"] == 2 * 4 * 32
    assert (reports["baton"]["cache_flushed"], reports["peer"]["cache_flushed"]) == (True, False)
    assert theirs["timeline"] is None

    timeline = ours["timeline"]
    assert ours["hit_rate"] > 0.5
    assert timeline[-1]["hit_rate"] == pytest.approx(ours["hit_rate"])
    assert any(point["transfer_ms"] for point in timeline)
    assert timeline[-1]["queued"].keys() == timeline[-1]["pool_in_use"].keys()
    assert timeline[-1]["queued"].keys() == {"prefill", "decode"}
    html = page.read_text()
    for title in "Hit rate so far", "Pool in use", "Transfer time", "Queues":
        assert html.count(f'alt="A plot of {title}"') == 1
    assert "Left out for peer" in html
    assert html.index("KV transfer, ms") < html.index("<img")


@pytest.mark.full
def test_a_recorded_trace_replays_with_its_lengths_and_its_cache_hits(tiny, tiny_model, tmp_path):
    trace = tmp_path / "trace.jsonl"
    with Cluster(tiny_model, "--record-trace", str(trace)) as recorded:
        for end in 200, 300:
            recorded.generate([*range(100, 164), *range(end, end + 32)], max_new_tokens=1)
    flags = "bench", "--url", tiny.url, "--replay", trace, "--scale", 2, "--json"
    result = run_baton(*flags, "--rate", 0.5, "--repeat", 2)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["plan"]["trace"]["prompt_tokens"] == 96
    assert report["plan"]["trace"]["context_length"]
    for run in report["workloads"]["replay@0.5"]:
        assert (run["requests"], run["output_tokens"]) == (2, 2)
        assert 0.25 < run["hit_rate"] < 0.42  # The second prompt shares 32 of the 96 words.


def test_a_benchmark_leaves_the_cache_of_other_callers_and_is_cold_on_each_endpoint(tiny):
    """The two endpoints are one cluster, as two routers before the same workers would be."""
    prompt = range(100, 164)
    tiny.generate(prompt, max_new_tokens=1)
    again = tiny.url.replace("127.0.0.1", "localhost")
    result = run_baton(
        *("bench", "--endpoint", f"first={tiny.url}", "--endpoint", f"second={again}"),
        *("--rate", 2, "--duration", 0.5, "--repeat", 2, "--json"),
    )
    assert result.returncode == 0, result.stderr
    for report in json.loads(result.stdout)["endpoints"].values():
        assert [run["hit_rate"] for run in report["workloads"]["unique@2"]] == [0, 0]
    assert tiny.generate(prompt, max_new_tokens=1)["meta_info"]["cached_tokens"] == 63
