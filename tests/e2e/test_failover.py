"""Real workers die, freeze and drain in mid-stream, and no client is the worse for it."""

import os
import re
import signal
import time

import pytest

from tests.e2e.test_api import calling
from tests.support.answers import Stream, ask, metric, probes, words
from tests.support.cluster import Cluster, wait_for
from tests.support.faults import PACED, Faults

SAMPLED = {
    "temperature": 1.2,
    "top_p": 0.95,
    "seed": 7,
    "frequency_penalty": 0.4,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.2,
}


@pytest.fixture(scope="module")
def started(tiny_model, tmp_path_factory):
    env = Faults(tmp_path_factory.mktemp("faults")).env
    with Cluster(tiny_model, "--decode", 2, "--drain-timeout", 3, env=env) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    """Every test leaves it to come back to full strength by itself."""
    yield started
    started.wait_ready(3)
    started.wait_clean()
    assert "Traceback" not in started.log()


def worker(cluster, id):
    return next(each for each in cluster.workers() if each["id"] == id)


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGSTOP"])
def test_a_sampled_stream_is_the_same_when_its_decode_worker_is_lost(cluster, tiny_oracle, ending):
    prompt = PACED + words(60, 0)
    calm = Stream(cluster, prompt, 80, SAMPLED)
    assert calm.check(tiny_oracle).migrations == 0

    stream = Stream(cluster, prompt, 80, SAMPLED).reach(20)
    victim = worker(cluster, stream.meta.decode_worker)
    os.kill(victim["pid"], signal.Signals[ending])
    meta = stream.check(tiny_oracle)
    assert stream.tokens == calm.tokens
    assert meta.migrations == 1
    assert meta.decode_worker != victim["id"]
    assert stream.longest_pause < 5
    cluster.wait_ready(3, without=[victim["id"]])
    assert ending == "SIGKILL" or "is frozen, and was killed" in cluster.log()


def test_decode_serves_alone_until_prefill_is_back_on_its_port(cluster, tiny_oracle):
    (before,) = cluster.workers("prefill")
    stream = Stream(cluster, PACED + words(60, 1), 60).reach(10)
    os.kill(before["pid"], signal.SIGKILL)
    alone = ask(cluster, tiny_oracle, words(100, 2))
    assert alone["prefill_worker"] == alone["decode_worker"]
    assert (
        f"{alone['decode_worker']} serves both roles: no compatible prefill worker" in cluster.log()
    )
    assert stream.check(tiny_oracle).migrations == 0

    (after,) = wait_for(lambda: cluster.workers("prefill"), 120, cluster.log)
    assert after["address"] == before["address"]
    for seed in range(3, 7):  # both decode workers knew another worker by this address
        meta = ask(cluster, tiny_oracle, [seed + 100, *words(99, seed)])
        assert (meta["prefill_worker"], meta["kv_transfer"]["tokens"]) == (after["id"], 100)


@pytest.mark.full
def test_a_frozen_prefill_worker_pauses_no_stream_and_holds_no_request(cluster, tiny_oracle):
    (prefill,) = cluster.workers("prefill")
    stream = Stream(cluster, PACED + words(60, 8), 300).reach(10)
    os.kill(prefill["pid"], signal.SIGSTOP)
    began = time.monotonic()
    new = Stream(cluster, words(100, 9), 8)
    new.end()
    assert time.monotonic() - began < 5
    os.kill(prefill["pid"], signal.SIGCONT)
    assert new.check(tiny_oracle).migrations == 1
    assert stream.check(tiny_oracle).migrations == 0
    assert stream.longest_pause < 1


def test_a_draining_decode_worker_finishes_what_it_can_and_the_rest_moves(cluster, tiny_oracle):
    long = Stream(cluster, PACED + words(60, 10), 300, SAMPLED, session_id="both").reach(2)
    short = Stream(cluster, PACED + words(60, 11), 60, session_id="both").reach(2)
    victim = worker(cluster, long.meta.decode_worker)
    os.kill(victim["pid"], signal.SIGTERM)
    wait_for(lambda: worker(cluster, victim["id"])["state"] == "draining", 1)
    assert probes(victim["http_port"]) == (200, 503, 503)
    assert ask(cluster, tiny_oracle, long.prompt)["decode_worker"] != victim["id"]
    meta = short.check(tiny_oracle)
    assert (meta.decode_worker, meta.migrations) == (victim["id"], 0)
    assert long.check(tiny_oracle).migrations == 1
    cluster.post("/close_session", {"session_id": "both"})
    wait_for(lambda: "exited with status 0; restarting it" in cluster.log(), 5, cluster.log)


def test_three_samples_with_a_grammar_outlive_their_decode_worker(cluster):
    def answers(kill_after=None):
        params = SAMPLED | {"n": 3, "regex": r"Once( \d[a-z]{2} and then){16}", "max_tokens": 400}
        said, last = [[], [], []], {}
        with calling(cluster, input_ids=PACED + words(40, 12), sampling_params=params) as replies:
            for reply in replies:
                said[reply.index] += reply.output_ids
                last[reply.index] = reply
                if kill_after and min(map(len, said)) > kill_after:
                    os.kill(worker(cluster, reply.meta_info.decode_worker)["pid"], signal.SIGKILL)
                    kill_after = None
        assert {reply.finish_reason.type for reply in last.values()} == {"stop"}
        metas = [reply.meta_info for reply in last.values()]
        # A draft may pass over forced text before the grammar jumps there.
        assert all(meta.forced_tokens for meta in metas)
        assert min(meta.forced_tokens + meta.spec_num_correct_drafts for meta in metas) > 16
        return said, {reply.meta_info.migrations for reply in last.values()}

    calm, migrations = answers()
    assert (len(set(map(tuple, calm))), migrations) == (3, {0})
    assert answers(kill_after=15) == (calm, {1})


def test_the_router_counts_the_handoff_after_a_failover_as_the_workers_do(cluster):
    def counted():
        lines = re.findall(
            r"^baton_kv_transfer_bytes_total\S* (\S+)$", cluster.get("/metrics"), re.M
        )
        return sum(map(float, lines))

    def pulled(worker):
        return metric(worker, "baton_kv_pulled_bytes_total")

    before, decoders = counted(), {w["id"]: pulled(w) for w in cluster.workers("decode")}
    stream = Stream(cluster, PACED + words(60, 13), 60).reach(10)
    victim = worker(cluster, stream.meta.decode_worker)
    first = pulled(victim) - decoders[victim["id"]]
    os.kill(victim["pid"], signal.SIGKILL)
    stream.end()
    heir = worker(cluster, stream.meta.decode_worker)
    second = pulled(heir) - decoders[heir["id"]]
    assert min(first, second) > 0
    assert counted() - before == first + second
    cluster.wait_ready(3, without=[victim["id"]])


@pytest.mark.full
def test_a_terminated_router_finishes_a_long_stream_unless_it_is_signalled_again(
    tiny_model, tmp_path
):
    with Cluster(tiny_model, "--unified", 1, env=Faults(tmp_path).env) as cluster:
        finishing, endless = (
            Stream(cluster, PACED + words(9, n), n).reach(2) for n in (1000, 4000)
        )
        began = time.monotonic()
        cluster.process.terminate()
        finishing.end()
        assert time.monotonic() - began > 12, "the stream must outlast a worker's drain of 10 s"
        assert endless.is_open
        cluster.process.terminate()
        assert cluster.process.wait(10) == 0
