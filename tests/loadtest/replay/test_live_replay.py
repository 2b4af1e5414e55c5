"""Tests reading a trace's arrivals, and playing them against a server."""

import gzip
import json
import random
from itertools import takewhile

import pytest

from baton.cli import bench as command
from baton_common.errors import StartupError
from baton_loadtest.plan import BenchPlan
from baton_loadtest.replay.arrivals import TraceRequest, read_arrivals
from baton_loadtest.replay.workload import scale_trace
from baton_loadtest.workloads import turns_of
from tests.support.peers import serving

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = f"{HEADER}2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:48.0000000,396,109\n"


def line(timestamp, length=512, hashes=(0,), output=4, **more):
    fields = {"timestamp": timestamp, "input_length": length, "output_length": output}
    return json.dumps({**fields, "hash_ids": hashes, **more}) + "\n"


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        f"{HEADER}2024-05-12 00:00:00.500000+00:00,374,44\n2024-05-12 00:00:02+00:00,396,109",
        (AZURE + ",,\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", ";").lower(),
        AZURE.replace(",374", ', "374.0"'),
        gzip.compress(AZURE.encode()),
        line(1500, 396, output=109) + line(0, 374, output=44),
    ],
    ids=["2023", "2024", "spreadsheet", "semicolons", "quoted", "gzip", "mooncake"],
)
def test_each_format_gives_times_and_lengths_however_it_was_saved(save, content):
    found = [(r.seconds, r.prompt_tokens, r.output_tokens) for r in read_arrivals(save(content))]
    assert found == [(0, 374, 44), (1.5, 396, 109)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no request"),
        (HEADER, "holds no request"),
        ("My trace\n" + AZURE, "line 1: .*CSV header that has each of TIMESTAMP"),
        (AZURE.replace("2023-11-16", "11/16/2023"), "line 2: TIMESTAMP is '11/16/2023"),
        (AZURE.replace("396", "1.000"), "line 3: ContextTokens is '1.000'"),
        (AZURE.replace("396", "1,396"), "line 3: 4 values, but the header has 3"),
        (AZURE.replace(",44", ",-1"), "line 2: GeneratedTokens is '-1'"),
        (AZURE.replace(",44", ""), "line 2: 2 values"),
        (line(0) + line(1).replace("timestamp", "time"), "line 2: .*field `timestamp`"),
        (line(0).replace("output_length", "out"), "line 1: .*field `output_length`"),
        (line("inf"), "line 1: .*timestamp"),
        (line(0, 5000), "line 1: 1 hash_ids do not fit"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_named_with_its_cause(save, content, message):
    with pytest.raises(StartupError, match=message):
        read_arrivals(save(content))


def test_equal_timestamps_are_spread_over_one_tick_wherever_the_trace_is_cut(save):
    path = save("".join(map(line, (0, 0, 0, 3000, 6000, 6000, 60_000, 60_000))))
    times = [0, 1, 2, 3, 6, 7.5, 60, 61.5]
    assert [request.seconds for request in read_arrivals(path)] == times
    assert [request.seconds for request in read_arrivals(path, 2)] == times[:2]


def test_a_trace_that_0_1_0_recorded_keeps_its_exact_times(save):
    start = 1_700_000_000_000
    lines = (line(start + ms, 20, [7, 8], block_size=16, priority=0) for ms in (2000, 0, 0))
    assert [request.seconds for request in read_arrivals(save("".join(lines)))] == [0, 0, 2]


@pytest.mark.parametrize("scale", [1, 3, 32])
def test_scaling_keeps_which_prefixes_are_shared(scale):
    first = range(30)
    prompts = first, [*first[:12], *range(50, 68)], [99, *first[1:]]
    requests = [TraceRequest(n, 480, 96, hashes, 16) for n, hashes in enumerate(prompts)]
    workload = scale_trace("t", requests, scale, None).at_speed(4)
    groups = workload(random.Random(0))
    turns = turns_of(groups)
    assert [group.delay for group in groups] == [0, 0.25, 0.5]
    assert {(len(t.words), t.output_tokens) for t in turns} == {(480 // scale, 96 // scale)}
    matches = (map(str.__eq__, turns[0].words, turn.words) for turn in turns[1:])
    common = [sum(takewhile(bool, each)) for each in matches]
    assert common == [turn.shared_tokens for turn in turns[1:]] == [192 // scale, 0]
    assert turns_of(workload(random.Random(1)))[0].words[:4] != turns[0].words[:4]


def test_a_request_beyond_the_context_loses_its_prompt_s_end_before_its_output():
    lengths = (60, 40), (500, 10), (10, 500), (500, 500)
    trace = scale_trace("t", [TraceRequest(0, *each) for each in lengths], 1, 102)
    cut = [(request.prompt_tokens, request.output_tokens) for request in trace.requests]
    assert (cut, trace.summary.cut_requests) == ([(60, 40), (90, 10), (10, 90), (50, 50)], 3)


def test_a_replay_that_cannot_be_run_is_refused():
    with pytest.raises(StartupError, match="raise --scale"):
        scale_trace("t", [TraceRequest(0, 10**9, 1)], 1, None)
    days = scale_trace("t", [TraceRequest(n * 10**6, 1, 1) for n in range(2)], 1, None)
    with pytest.raises(StartupError, match="more than a day"):
        BenchPlan(["replay"], trace=days.summary)
    burst = scale_trace("t", [TraceRequest(0, 1, 1)] * 2, 1, None)
    with pytest.raises(StartupError, match="has no rate"):
        BenchPlan(["replay"], rates=[1], trace=burst.summary)


async def test_all_endpoints_get_the_same_trace_cut_to_the_shortest_context(save, capsys):
    path = save(line(0, 1024, [0, 1], 64) + line(400, 2048, [0, 2, 3, 4], 64) + line(800))
    async with (
        serving(listed={"max_model_len": 8192}) as a,
        serving(listed={"meta": {"n_ctx": 102}}) as b,
    ):
        options = {"trace_file": path, "speed": 4, "scale": 16, "num_requests": 2}
        endpoints = [f"a={a.url}", f"b={b.url}"]
        assert await command.run("", None, None, [], 1, True, endpoints=endpoints, **options)
    ours, theirs = ([prompt.split() for _, prompt in peer.log[1:]] for peer in (a, b))
    assert ours == theirs
    assert ([len(words) for words in ours], ours[0][:32]) == ([64, 96], ours[1][:32])
    captured = capsys.readouterr()
    assert "1 were cut to fit a context of 102" in captured.err
    result = json.loads(captured.out)
    assert result["plan"]["targets"] == {"ttft": 2, "itl": 0.1}
    [run] = result["endpoints"]["a"]["workloads"]["replay"]
    assert (run["output_tokens"], run["miscounted_prompts"]) == (8, 0)
    assert run["seconds"] > 0.09
    assert run["goodput"]
