"""Answers from the host and from storage, on real workers, against transformers."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.answers import ask, check, metric, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster, wait_for
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle
from tests.support.redis import RedisServer, needs_redis

DOCUMENT = words(330, 0)
ONE_OF_EACH_KIND = "llama", "gemma3_text", "qwen3_5_text", "deepseek_v32", "deepseek_v4"
KEPT = Path(__file__).parent / "stores"


def tiers(url, **changes):
    """A tiny model computes faster than anything loads, so it must be very patient."""
    sizes = {"max_total_tokens": 512, "hicache_ratio": 4, "hicache_patience": 30}
    return {"enable_hierarchical_cache": True, "hicache_storage": url, **sizes, **changes}


def flags(url, **changes):
    given = tiers(url, **changes).items()
    return [f"--{key.replace('_', '-')}{f'={value}' * (value is not True)}" for key, value in given]


def sources(cluster, oracle, prompt):
    return tuple(ask(cluster, oracle, prompt)["cached_tokens_details"].values())


def first_turn(cluster, oracle):
    """Returns the prompt of the second."""
    reply = cluster.generate(DOCUMENT, max_new_tokens=12)
    assert check(oracle, DOCUMENT, reply)["cached_tokens"] == 0
    return DOCUMENT + reply["output_ids"] + words(20, 1)


def push_off(cluster):
    cluster.generate(words(508, 2), max_new_tokens=2)


def storage_faults(cluster):
    names = [f'baton_storage_faults_total{{kind="{kind}"}}' for kind in ("damaged", "errors")]
    return sum(metric(worker, name) for worker in cluster.workers() for name in names)


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f in ONE_OF_EACH_KIND else pytest.mark.full) for f in FAMILIES],
)
def test_a_family_matches_from_the_host_and_after_a_restart(tmp_path, family):
    oracle = Oracle(model := family_checkpoint(tmp_path / "model", family))
    settings = tiers(f"file://{tmp_path}/kv", cpu_threads=1)
    with InProcess(model, **settings) as cluster:
        turn = first_turn(cluster, oracle)
        push_off(cluster)
        cluster.settle()
        assert sources(cluster, oracle, turn) == (11, 330, 0)  # the answer comes from decode
    settings |= {"kernel_backend": "reference", "page_size": 8, "max_total_tokens": 1024}
    with InProcess(model, **settings) as cluster:
        # Whole blocks, or else up to the checkpoint at the second prompt's end.
        assert sources(cluster, oracle, turn + words(70, 3)) in [(0, 0, 320), (0, 0, len(turn))]


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        ("qwen3_5_text", "write_through"),
        pytest.param("deepseek_v4", "write_through", marks=pytest.mark.full),
        pytest.param("gemma3_text", "write_through", marks=pytest.mark.full),
        pytest.param("llama", "write_back", marks=pytest.mark.full),
    ],
)
def test_what_one_tp_size_stored_another_reads(tmp_path, family, policy):
    oracle = Oracle(model := family_checkpoint(tmp_path / "model", family))
    common = "--unified", 1, *flags(f"file://{tmp_path}/kv", hicache_write_policy=policy)
    with Cluster(model, *common, "--tp-size", 2) as cluster:
        turn = first_turn(cluster, oracle)
        push_off(cluster)
        assert sources(cluster, oracle, turn) == (0, 341, 0)
        assert cluster.workers()[0]["host_kv_tokens"]["cached"] > 512
    with Cluster(model, *common, "--page-size", 32) as cluster:
        assert sources(cluster, oracle, turn)[-1] >= 320
        cluster.wait_clean()


@needs_redis
def test_redis_carries_a_prefix_between_workers_and_may_stop(tiny_model, tiny_oracle, tmp_path):
    apart = "--unified", 2, "--router-policy", "round_robin", "--disable-peer-pulls"
    with RedisServer(tmp_path) as redis, Cluster(tiny_model, *apart, *flags(redis.url)) as cluster:
        first = ask(cluster, tiny_oracle, DOCUMENT)
        wait_for(lambda: redis.call("ZCARD", "baton:default:kv1:ages") == 5, 10)
        second = ask(cluster, tiny_oracle, DOCUMENT)
        assert first["prefill_worker"] != second["prefill_worker"]
        assert second["cached_tokens_details"] == {"device": 0, "host": 0, "storage": 320}

        redis.stop()
        cluster.post("/flush_cache", {})
        assert sources(cluster, tiny_oracle, DOCUMENT) == (0, 0, 0)
        assert storage_faults(cluster) > 0
        redis.start()

        def is_back():
            cluster.post("/flush_cache", {})
            return sources(cluster, tiny_oracle, DOCUMENT) == (0, 0, 320)

        wait_for(is_back, 20)
        assert "s3cret" not in cluster.log() + str(cluster.get("/server_info"))


def test_damage_to_the_store_only_costs_hits(tiny_model, tiny_oracle, tmp_path):
    def entries():
        return [p for p in tmp_path.glob("v1/??/*") if re.fullmatch(r"\w{64}", p.name)]

    def read_again():
        cluster.post("/flush_cache", {})
        return sources(cluster, tiny_oracle, DOCUMENT)[-1]

    def wait_until_mended():
        """A write that is still due would undo the next damage. Writes keep their order."""
        wait_for(lambda: read_again() == 320, 20)
        count = len(entries())
        cluster.generate(words(70, 10 + count), max_new_tokens=1)
        wait_for(lambda: len(entries()) > count, 20)

    with Cluster(tiny_model, "--unified", 1, *flags(f"file://{tmp_path}")) as cluster:
        wait_for(lambda: read_again() == 320, 20)
        _, other, middle, _, _ = sorted(entries(), key=lambda path: path.stat().st_mtime_ns)
        for damage in (
            lambda data: data[:-9],
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
            lambda data: b"",
            lambda data: other.read_bytes(),
        ):
            wait_until_mended()
            before = storage_faults(cluster)
            middle.write_bytes(damage(middle.read_bytes()))
            assert read_again() < 320
            assert storage_faults(cluster) == before + 1

        wait_until_mended()
        middle.unlink()
        assert read_again() < 320
        wait_until_mended()
        (usage := tmp_path / "v1/usage").unlink()
        usage.symlink_to("/dev/full")
        assert sources(cluster, tiny_oracle, words(200, 5)) == (0, 0, 0)
        wait_for(lambda: "No space left on device" in cluster.log(), 10)
        assert storage_faults(cluster) > before + 1
        assert read_again() == 320
        cluster.wait_clean()
        assert "Traceback" not in cluster.log()


def test_other_weights_or_another_type_find_nothing(tmp_path):
    def stored(**changes):
        with InProcess(model, **tiers(f"file://{tmp_path}/kv"), **changes) as cluster:
            return cluster.generate(DOCUMENT, 2)["meta_info"]["cached_tokens"]

    model = tiny_checkpoint(tmp_path / "model")
    assert [stored(), stored(), stored(dtype="bfloat16")] == [0, 320, 0]
    tensors = load_file(model / "model.safetensors")
    norm = tensors["model.layers.0.input_layernorm.weight"]
    norm[3] = torch.nextafter(norm[3], torch.tensor(9.0))
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert stored() == 0


@pytest.mark.parametrize(("family", "tokens"), [("llama", 128), ("qwen3_5_text", 138)])
def test_a_store_of_the_first_version_still_opens(tmp_path, family, tokens):
    """Never write these again: users have stores like them."""
    shutil.copytree(KEPT / family, tmp_path, dirs_exist_ok=True)
    prompt = [3 + 7 * index % 251 for index in range(150)]
    with InProcess(tmp_path / "model", **tiers(f"file://{tmp_path}")) as cluster:
        assert sources(cluster, Oracle(tmp_path / "model"), prompt) == (0, 0, tokens)
