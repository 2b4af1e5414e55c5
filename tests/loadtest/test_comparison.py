"""Tests the comparison of several endpoints, its ratios and its reports."""

import asyncio
import base64
import json
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from baton.cli import bench as command
from baton.cli.main import baton
from baton_common.errors import StartupError
from baton_loadtest.client import RequestResult, connect
from baton_loadtest.comparison import Comparison, TableCell, compute_ratios, ratio_tables
from baton_loadtest.metrics import Spread
from baton_loadtest.plan import BenchPlan
from baton_loadtest.report import BenchReport
from baton_loadtest.runner import summarize
from tests.support.peers import CACHED, llama_cpp, older_llama_cpp, serving, vllm


async def bench(endpoints, repeat=1, as_json=True, **options):
    texts = [f"{name}={url}" for name, url in endpoints.items()]
    return await command.run(
        "", "not for peers", None, ["single"], repeat, as_json, endpoints=texts, **options
    )


@pytest.mark.parametrize(
    ("form", "chunks", "cached"),
    [
        (llama_cpp, 7, CACHED),
        (older_llama_cpp, 7, CACHED),
        (vllm, 8, None),
        (partial(vllm, text=""), 8, None),  # special tokens
        (partial(vllm, at_once=3, details=True), 3, CACHED),
        (partial(vllm, at_once=3, running_usage=True), 3, None),
    ],
)
async def test_tokens_are_counted_in_each_peer_s_format(form, chunks, cached):
    async with serving(format=form) as peer, connect(peer.url, None) as client:
        answer = await client.complete("model", " a b c", 8)
    assert (answer.error, answer.prompt_tokens, answer.output_tokens) == (None, 3, 8)
    assert (len(answer.token_times), answer.cached_tokens) == (chunks, cached)


async def test_endpoints_take_turns_on_the_same_prompts_which_are_new_in_each_repeat(capsys):
    log = []
    async with serving(log=log, format=llama_cpp, model="a.gguf") as a, serving(log=log) as b:
        assert await bench({"a": a.url, "b": b.url}, repeat=3)
    runs = [log[start : start + 4] for start in range(2, len(log), 4)]  # after the warm-ups
    assert [{peer.url for peer, _ in run} for run in runs] == [{p.url} for p in (a, b, b, a, a, b)]
    prompts = [[prompt for _, prompt in run] for run in runs]
    assert prompts[0::2] == prompts[1::2]
    assert len({prompt[:40] for run in prompts for prompt in run}) == 3 * 4

    result = json.loads(capsys.readouterr().out)
    ours, theirs = (result["endpoints"][name]["workloads"]["single"] for name in "ab")
    assert [run["output_tokens"] for run in ours + theirs] == [512] * 6
    ratio = result["ratios"][0]
    assert (ratio["figure"], ratio["endpoint"], ratio["peer"]) == ("throughput", "a", "b")
    expected = [y["seconds"] / x["seconds"] for x, y in zip(ours, theirs, strict=True)]
    assert ratio["by_repeat"] == pytest.approx(expected)


async def test_an_endpoint_gets_only_its_own_key_and_model(monkeypatch, capsys):
    monkeypatch.setenv("ITS_KEY", "secret")
    async with serving() as a, serving() as b:
        assert await bench({"a": f"{a.url},key=ITS_KEY", "b": b.url})
        assert (a.keys, b.keys) == ({"Bearer secret"}, {None})
        assert "secret" not in capsys.readouterr().out
        with pytest.raises(StartupError, match="HTTP 503"):
            await bench({"a": f"{a.url},model=other"})


async def test_one_server_under_two_names_is_refused():
    async with serving() as peer:
        with pytest.raises(StartupError, match="a and b are the same server"):
            await bench({"a": peer.url, "b": f"{peer.url}/v1"})


def runs_of(*seconds, ttft=1.0, failed=0):
    answers = [RequestResult("", [ttft], output_tokens=60), *[RequestResult(error="lost")] * failed]
    return [summarize(answers, each, 0) for each in seconds]


def compared(peers, **runs):
    reports = {name: BenchReport("", "", "", True, {"w": each}) for name, each in runs.items()}
    return Comparison(BenchPlan([]), reports, list(compute_ratios(reports, peers)))


def test_a_ratio_pairs_the_runs_of_a_repeat_and_is_above_one_for_the_better():
    result = compared(["b"], a=runs_of(1, 2, 4, ttft=0.5), b=runs_of(3, 3, 8, ttft=2))
    found = {ratio.figure: ratio for ratio in result.ratios}
    assert found.keys() == {"throughput", "ttft_p50", "ttft_p99"}
    assert found["throughput"].by_repeat == [3, 1.5, 2]
    assert found["throughput"].spread == Spread(median=2, min=1.5, max=3)
    assert found["ttft_p99"].spread == Spread(4, 4, 4)


def test_the_best_peer_is_chosen_for_each_metric():
    peers = {"x": runs_of(2, ttft=4), "y": runs_of(4, ttft=0.5)}
    sheets = list(ratio_tables(compared(["x", "y"], a=runs_of(1), b=runs_of(2), **peers)))
    assert [sheet.title for sheet in sheets] == [
        f"{name} against {peer}" for name in "ab" for peer in ("the best peer", "x", "y")
    ]
    assert sheets[0].rows[0][1:3] == [
        TableCell("2.00x", ["x"], "ahead"),
        TableCell("0.50x", ["y"], "behind"),
    ]


def test_a_ratio_shows_the_failures_and_the_repeats_that_it_lacks():
    dead = summarize([RequestResult(error="lost")] * 3, 1, 0)
    broken = [*runs_of(4, failed=1), dead]
    result = compared(["x", "y"], a=runs_of(1, 1), x=runs_of(2, 2), y=broken)
    best, sound, failing = (sheet.rows[0][1] for sheet in ratio_tables(result))
    assert failing == TableCell("4.00x*", ["4 failed", "1 of 2 repeats"], "doubtful")
    assert sound == TableCell("2.00x", [], "ahead")
    assert best == replace(failing, text="2.00x*", details=["x", "4 failed"])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


async def test_a_sweep_s_reports_show_failures_and_keep_names_as_text(tmp_path, capsys):
    name, files = "<script>[/b] $x^$ 한", {"html": tmp_path / "r", "output_file": tmp_path / "j"}
    merging = partial(vllm, at_once=4)
    async with (
        serving(format=llama_cpp, model="<u>m</u>") as a,
        serving(format=merging, refuses=lambda number: number == 2) as b,
    ):
        sweep = {"rates": [40, 20], "duration": 0.1, "ttft_target": 600}
        assert not await bench({name: a.url, "b": b.url}, as_json=False, **sweep, **files)
    page = Page(files["html"])
    for text in page.text, capsys.readouterr().out:
        assert f"{name} against b" in text
        assert "<u>m</u>" in text
        assert "b: 1 failed: HTTP 503: <b>busy</b>" in text
        assert "b: One run had 4.0 tokens a chunk" in text
    assert "Left out for b: only a Baton router" in page.text
    assert "No hit rate for b" in page.text
    assert page.text.index("Throughput, tok/s") < page.text.index("b: One run had")
    assert not page.tags & {"script", "link", "u", "b"}
    assert len(page.sources) == 9
    for source in page.sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert "arrivals a second" in ElementTree.fromstring(svg).itertext()

    runs = json.loads(files["output_file"].read_text())["endpoints"]["b"]["workloads"]
    found = {label: (run["requests"], run["goodput"]["share"]) for label, [run] in runs.items()}
    assert found == {"single@20": (2, 0.5), "single@40": (4, 1)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--endpoint URL", "is not NAME=URL"),
        ("--endpoint a=URL,modle=m", "is not NAME=URL"),
        ("--endpoint a=URL --endpoint a=URL", "given twice"),
        ("--endpoint a=URL,key=NO_SUCH_VARIABLE", "must name a variable"),
        ("--endpoint a=URL --peer b", "--peer b is not"),
        ("--endpoint a=URL --peer a", "leaves none"),
        ("--endpoint a=URL --url URL", "--url cannot be used with --endpoint"),
        ("--url URL --seed 1", "--seed needs --rate"),
        ("--url URL --html no/such/r.html", "there is no folder"),
        ("--url URL --html r --output-file r", "both name"),
        ("--url URL --speed 2", "--speed needs --replay"),
        ("--url URL --block-size 2", "--block-size needs --trace or --replay"),
        ("--url URL --precision 0.5", "--precision needs --find-goodput"),
        ("--url URL --find-goodput --precision 10", "--precision must be from 0.01 to 1"),
        ("--url URL --find-goodput --rate 1", "--rate cannot be used with --find-goodput"),
        ("--url URL --replay t --rate 1 --speed 2", "--speed cannot be used with --rate"),
        ("--url URL --replay t --rate 1 --seed 2", "--seed does not apply to --replay"),
        ("--url URL --replay t --speed 0", "--speed must be"),
        ("--url URL --replay t --scale nan", "--scale must be"),
        ("--url URL --replay t", "cannot read t: No such file"),
        ("--trace t --replay t", "--replay cannot be used with --trace"),
        ("--trace t --flush-cache", "--flush-cache cannot be used with --trace"),
        ("--trace t --rate 1", "--rate cannot be used with --trace"),
    ],
)
async def test_a_bad_flag_is_refused_before_any_request(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with serving() as peer:
        arguments = ["bench", *flags.replace("URL", peer.url).split()]
        result = await asyncio.to_thread(CliRunner().invoke, baton, arguments)
    assert message in f"{result.output}{result.exception}"
    assert not peer.requests
