"""A draft model's KV on real workers.

The model is its own draft model, so one wrong row would get drafts rejected. A lost prefix would
take it several steps to compute again, and those steps would have no drafts.
"""

import shutil

import pytest

from tests.e2e.test_speculation import as_flags
from tests.e2e.test_tiers import tiers
from tests.support.answers import check, metric, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.families import family_checkpoint
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle
from tests.support.speculation import FORCED, perturbed_copy

DOCUMENT = words(900, 0)
SMALL = {"max_total_tokens": 1024, "chunked_prefill_size": 256, "cpu_threads": 1}
PLAIN = {"speculative_algorithm": "none"}
NUM_CHAINS, CHAIN_LENGTH = 6, FORCED["speculative_num_draft_tokens"]
# The prefill worker samples the first token, and then every step accepts a whole chain.
NUM_TOKENS = 1 + NUM_CHAINS * (CHAIN_LENGTH + 1)
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, features, float32


def drafter(model):
    algorithm = {"speculative_algorithm": "STANDALONE"}
    return algorithm | {"speculative_draft_model_path": str(model), **FORCED}


def ask(cluster, prompt):
    """Returns the reply's `meta_info`, and how many drafts were verified and accepted."""
    meta = cluster.generate(prompt, NUM_TOKENS)["meta_info"]
    return meta, (meta["counters"]["spec_draft_tokens"], meta["counters"]["spec_accepted_tokens"])


def sources_without_loss(cluster, prompt):
    """Returns the cached tokens of each tier, having checked that no draft KV was lost."""
    meta, counts = ask(cluster, prompt)
    assert counts == (NUM_CHAINS * CHAIN_LENGTH,) * 2
    return tuple(meta["cached_tokens_details"].values())


@pytest.mark.parametrize(
    ("family", "kv_format"),
    [
        ("llama", "auto"),
        pytest.param("llama", "fp8_e4m3", marks=pytest.mark.full),
        pytest.param("gemma3_text", "auto", marks=pytest.mark.full),
        pytest.param("deepseek_v32", "auto", marks=pytest.mark.full),
        pytest.param("deepseek_v4", "auto", marks=pytest.mark.full),
    ],
)
def test_no_draft_is_lost_after_a_handoff_or_a_hit_in_any_tier(tmp_path, family, kv_format):
    model = family_checkpoint(tmp_path / "model", family)
    settings = tiers(f"file://{tmp_path}/kv", **SMALL, kv_cache_dtype=kv_format) | drafter(model)
    settings["max_total_tokens"] = 1536  # leaves room to copy one of DeepSeek V4's large pages
    with InProcess(model, **settings) as cluster:
        assert sources_without_loss(cluster, DOCUMENT) == (0, 0, 0)
        assert sources_without_loss(cluster, DOCUMENT + words(5, 1)) == (900, 0, 0)
        cluster.generate(words(1532, 2), 2)
        cluster.settle()
        assert sources_without_loss(cluster, DOCUMENT + words(5, 3)) == (0, 900, 0)
    with InProcess(model, **settings | {"page_size": 8}) as cluster:
        sources = sources_without_loss(cluster, DOCUMENT + words(5, 4))
        assert sources in [(0, 0, 896), (0, 0, 900)]  # whole blocks, or up to a snapshot


@pytest.mark.parametrize(
    "pairing",
    [
        "none to drafter",
        pytest.param("drafter to none", marks=pytest.mark.full),
        pytest.param("other to drafter", marks=pytest.mark.full),
        pytest.param("drafter to drafter", marks=pytest.mark.full),
    ],
)
def test_workers_with_any_drafters_are_paired(tmp_path, pairing):
    oracle = Oracle(model := tiny_checkpoint(tmp_path / "model"))
    other = drafter(perturbed_copy(model, tmp_path / "other"))
    choices = {"none": PLAIN, "drafter": drafter(model), "other": other}
    prefill, decode = (choices[name] for name in pairing.split(" to "))
    with InProcess(model, prefill=prefill, decode=decode, **SMALL) as cluster:
        meta = check(oracle, DOCUMENT, cluster.generate(DOCUMENT, NUM_TOKENS))
    assert meta["kv_transfer"]["bytes"] == 900 * TOKEN_BYTES * (1 + (prefill is decode))
    counters = meta["counters"]
    assert counters["spec_accepted_tokens"] == counters["spec_draft_tokens"]
    # Catching up on 900 tokens takes three steps without drafts.
    num_plain_steps = 0 if prefill is decode else NUM_TOKENS - 1 if decode is PLAIN else 3
    num_chain_tokens = counters["spec_accepted_tokens"] + counters["spec_verify_ct"]
    assert NUM_TOKENS - 1 - num_chain_tokens == num_plain_steps


@pytest.mark.full
def test_a_store_without_some_draft_entries_still_hits(tmp_path):
    model, store = tiny_checkpoint(tmp_path / "model"), tmp_path / "kv"
    settings = tiers(f"file://{store}", **SMALL)
    with InProcess(model, **settings, **PLAIN) as cluster:
        cluster.generate(DOCUMENT, 2)
    plain = {file: file.read_bytes() for file in store.glob("v1/??/*")}
    shutil.rmtree(store)
    with InProcess(model, **settings, **drafter(model)) as cluster:
        cluster.generate(DOCUMENT, 2)
    assert {file: file.read_bytes() for file in plain} == plain
    drafts = sorted(set(store.glob("v1/??/*")) - set(plain))
    assert len(drafts) == len(plain) == 900 // 64
    for file in drafts[:4]:
        file.unlink()
    for file in drafts[4:7]:
        file.write_bytes(file.read_bytes()[:-4] + b"\xff" * 4)  # a NaN
    with InProcess(model, **settings, **drafter(model)) as cluster:
        # The prefill worker computes a part of the gaps, and the decode worker the rest.
        assert sources_without_loss(cluster, DOCUMENT) == (0, 0, 896)


@pytest.mark.full
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2)])
def test_draft_kv_is_handed_off_between_tp_sizes(tmp_path, prefill_tp, decode_tp):
    oracle = Oracle(model := tiny_checkpoint(tmp_path / "model"))
    flags = "--prefill-tp", prefill_tp, "--decode-tp", decode_tp, *as_flags(drafter(model))
    with Cluster(model, *flags) as cluster:
        reply = cluster.generate(DOCUMENT, max_new_tokens=NUM_TOKENS)
        assert check(oracle, DOCUMENT, reply)["kv_transfer"]["bytes"] == 2 * 900 * TOKEN_BYTES
        (decode,) = cluster.workers("decode")
        for name in "draft", "accepted":
            assert metric(decode, f"baton_spec_{name}_tokens_total") == NUM_CHAINS * CHAIN_LENGTH
