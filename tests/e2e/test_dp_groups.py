"""Workers of several attention-DP groups that share their experts, on real processes."""

import json
import re
import signal
import time
import urllib.error

import psutil
import pytest

from tests.support.answers import Stream, ask, ask_together, check, metric, scrape, words
from tests.support.cluster import Cluster, is_alive, wait_for
from tests.support.families import family_checkpoint
from tests.support.faults import COSTLY, PACED, RAISES_ON_RANK, Faults
from tests.support.oracle import Oracle

full = pytest.mark.full
DEP4 = "--prefill-tp", 4, "--decode-dp", 4, "--decode-ep", 4
SMALL = "--max-total-tokens", 4096, "--chunked-prefill-size", 96
HISPARSE = "--enable-hisparse", "--hisparse-config", json.dumps({"device_buffer_size": 40})
LENGTH = 200


def expert_load(worker):
    pattern = r'^baton_expert_tokens_total\{expert="(\d+)",rank="(\d+)"\} (\S+)$'
    found = re.findall(pattern, scrape(worker), re.MULTILINE)
    return {(int(rank), int(expert)): float(count) for expert, rank, count in found}


def ranks_of(worker):
    first = psutil.Process(worker["pid"])
    return [first, *first.children(recursive=True)]


def check_groups(cluster, oracle, role="decode"):
    """Checks one request, then more requests than there are groups, and then their next turns."""
    (worker,) = cluster.workers(role)
    alone = ask(cluster, oracle, words(LENGTH, 0), 12)
    assert alone["decode_worker"] == worker["id"]

    prompts = [words(LENGTH // 2 + seed, seed) for seed in range(1, 2 * worker["dp"] + 2)]
    streams = [Stream(cluster, prompt, 60) for prompt in prompts]
    metas = [stream.check(oracle) for stream in streams]
    assert {meta.decode_group for meta in metas} == set(range(worker["dp"]))

    for stream in streams[:4]:
        known = stream.prompt + stream.tokens
        turn = ask(cluster, oracle, known + words(9, 0))
        assert turn["decode_group"] == stream.meta.decode_group
        assert turn["cached_tokens"] == len(known) - 1
        assert role != "decode" or turn["kv_transfer"]["tokens"] == 1 + 9
    cluster.wait_clean()
    assert metric(worker, "baton_kv_recomputed_tokens_total") == 0
    return alone


@full
@pytest.mark.parametrize(
    ("family", "shape", "flags"),
    [
        ("qwen3_moe", {}, ()),
        ("qwen3_5_moe_text", {"linear_num_key_heads": 4}, ()),
        ("deepseek_v32", {}, ()),
        ("deepseek_v32", {}, HISPARSE),
    ],
    ids=["qwen3_moe", "qwen3_5_moe_text", "deepseek_v32", "deepseek_v32-hisparse"],
)
def test_tp4_prefill_to_dep4_decode_matches(tmp_path, family, shape, flags):
    oracle = Oracle(model := family_checkpoint(tmp_path, family, **shape))
    with Cluster(model, *DEP4, *SMALL, *flags) as cluster:
        layouts = {each["role"]: (each["tp"], each["dp"], each["ep"]) for each in cluster.workers()}
        assert layouts == {"prefill": (4, 1, 1), "decode": (1, 4, 4)}
        alone = check_groups(cluster, oracle)
        assert (alone["kv_transfer"]["tokens"], alone["kv_transfer"]["transport"]) == (
            LENGTH,
            "ucx",
        )
        if family == "deepseek_v32":  # one copy of two layers' latents and keys, in float32
            assert alone["kv_transfer"]["bytes"] == LENGTH * 2 * (48 + 32) * 4
        assert bool(flags) == (alone.get("hisparse", {}).get("misses", 0) > 0)
        assert {rank for rank, _ in expert_load(cluster.workers("decode")[0])} == {0, 1, 2, 3}


@full
def test_groups_of_two_ranks_match_with_a_host_tier_and_a_grammar(tmp_path):
    oracle = Oracle(model := family_checkpoint(tmp_path, "qwen3_5_moe_text"))
    layout = "--prefill-tp", 2, "--prefill-ep", 2, "--decode-tp", 2, "--decode-dp", 2
    with Cluster(
        model, *layout, "--decode-ep", 4, *SMALL, "--enable-hierarchical-cache"
    ) as cluster:
        check_groups(cluster, oracle)
        busy = Stream(cluster, words(9, 50), 300).reach(2)
        bound = cluster.generate([5, 6], temperature=1, regex=r"\d{9} and then \d{9}")
        assert len(bound["text"]) == 28
        check(oracle, [5, 6], bound, greedy=False)
        busy.check(oracle)


@full
def test_groups_that_share_nothing_match_and_outlive_a_failed_step(
    tmp_path, tiny_model, tiny_oracle
):
    env = Faults(tmp_path, alike=True).env
    with Cluster(tiny_model, "--unified", 1, "--dp", 2, *SMALL, env=env) as cluster:
        with pytest.raises(urllib.error.HTTPError, match="500"):
            cluster.generate(RAISES_ON_RANK[0] + words(30, 0), max_new_tokens=8)
        check_groups(cluster, tiny_oracle, "unified")
        assert "restarting it" not in cluster.log()


@pytest.fixture(scope="module")
def moe_model(tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp("moe_model"), "qwen3_moe")


@pytest.fixture(scope="module")
def oracle(moe_model):
    return Oracle(moe_model)


@pytest.fixture(scope="module")
def two_groups(moe_model, tmp_path_factory):
    env = Faults(tmp_path_factory.mktemp("faults")).env
    flags = "--unified", 1, "--dp", 2, "--ep", 2, "--max-total-tokens", 4096
    with Cluster(moe_model, *flags, env=env) as cluster:
        yield cluster


def test_every_row_is_counted_and_the_groups_are_shown_as_one_worker(two_groups, oracle):
    ask_together(two_groups, oracle, [words(30, 60), words(31, 61)], 1)
    (worker,) = two_groups.workers()
    load = expert_load(worker)
    assert load.keys() == {(0, 0), (0, 1), (1, 2), (1, 3)}
    assert sum(load.values()) == 2 * ((30 + 31) + 2)  # the last layer has only each last row
    assert [group["kv_tokens"]["total"] for group in worker["groups"]] == [4096, 4096]
    assert worker["kv_tokens"]["total"] == 8192
    assert metric(worker, "baton_step_tokens_total") == 30 + 31
    assert 'baton_workers{role="unified",state="ready"} 1.0' in two_groups.get("/metrics")


def test_groups_match_and_use_no_cpu_while_idle(two_groups, oracle):
    check_groups(two_groups, oracle, "unified")
    ranks = ranks_of(two_groups.workers()[0])
    time.sleep(0.5)
    before = [sum(each.cpu_times()[:2]) for each in ranks]
    time.sleep(2)
    used = [sum(each.cpu_times()[:2]) - then for each, then in zip(ranks, before, strict=True)]
    assert len(used) == 2
    assert max(used) < 0.2


@pytest.mark.parametrize(
    ("victim", "ending", "reason"),
    [
        (1, signal.SIGKILL, "rank 1 has ended"),
        pytest.param(1, signal.SIGSTOP, "rank 1 has been silent", marks=full),
        pytest.param(0, signal.SIGKILL, "was ended by signal 9", marks=full),
    ],
)
def test_the_loss_of_any_group_ends_the_worker_but_no_stream(
    two_groups, oracle, victim, ending, reason
):
    two_groups.wait_ready(1)
    streams = [Stream(two_groups, PACED + words(30, n), 200).reach(5) for n in range(2)]
    assert {stream.meta.decode_group for stream in streams} == {0, 1}
    ranks = ranks_of(two_groups.workers()[0])
    ranks[victim].send_signal(ending)
    wait_for(lambda: not any(map(is_alive, ranks)), 6, two_groups.log)
    assert [stream.check(oracle).migrations for stream in streams] == [1, 1]
    assert reason in two_groups.log()


@full
def test_a_request_that_raises_in_one_group_fails_no_request_of_another(two_groups, oracle):
    two_groups.wait_ready(1)
    bystander = Stream(two_groups, PACED + words(30, 5), 400).reach(5)
    with pytest.raises(urllib.error.HTTPError) as error:
        two_groups.generate(RAISES_ON_RANK[0] + words(30, 0), max_new_tokens=8)
    assert error.value.code == 500
    assert "a poisonous prompt" in error.value.__notes__[0]
    assert bystander.check(oracle).migrations == 2


@full
def test_a_drain_ends_when_the_last_group_has_no_requests(two_groups, oracle):
    two_groups.wait_ready(1)
    short = Stream(two_groups, PACED + words(30, 6), 60).reach(2)
    long = Stream(two_groups, PACED + words(30, 7), 150).reach(2)
    assert short.meta.decode_group != long.meta.decode_group
    ranks = ranks_of(two_groups.workers()[0])
    ranks[0].terminate()
    assert [stream.check(oracle).migrations for stream in (short, long)] == [0, 0]
    wait_for(lambda: not any(map(is_alive, ranks)), 5, two_groups.log)


@full
def test_a_group_takes_small_chunks_only_while_another_has_a_stream(moe_model, oracle, tmp_path):
    faults = Faults(tmp_path)
    flags = "--unified", 1, "--dp", 2, "--ep", 2, "--max-total-tokens", 4096, "--ttft-target", 60
    with Cluster(moe_model, *flags, "--chunked-prefill-size", 400, env=faults.env) as cluster:

        def compute_prompt(seed):
            faults.costly_chunks.unlink(missing_ok=True)
            meta = ask(cluster, oracle, COSTLY + words(900, seed), 1)
            return meta["decode_group"], max(map(int, faults.costly_chunks.read_text().split()))

        assert compute_prompt(0)[1] == 400
        stream = Stream(cluster, PACED + words(5, 0), 2000).reach(20)
        chunks = dict(map(compute_prompt, (1, 2)))
        assert stream.is_open
        assert chunks[1 - stream.meta.decode_group] < 200  # 50 tokens fill the gap target.
        stream.hang_up()
        cluster.wait_clean()
        assert compute_prompt(3)[1] == 400
