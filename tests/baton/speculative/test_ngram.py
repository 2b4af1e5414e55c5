"""What the n-gram drafter proposes, how sure it is, and what it keeps."""

import tracemalloc
from random import Random

import numpy as np
import pytest

from baton.scheduler.request import Request
from baton.speculative import ngram_index, ngram_proposer
from baton.speculative.ngram_index import MAX_INDEXED_TOKENS, NgramIndex
from baton.speculative.ngram_proposer import NgramProposer
from baton_common.cache_namespace import namespace_for
from baton_proto.v1.worker_pb2 import Submit
from tests.support.simulation import settings

TEXT = list(range(100, 200))


@pytest.fixture
def proposer():
    return NgramProposer(settings())


def new_request(prompt, salt="", max_tokens=5000):
    tokens = np.array(prompt, "<i4").tobytes()
    return Request.from_submit("", 0, Submit(tokens=tokens, max_tokens=max_tokens, cache_salt=salt))


def drafts_after(proposer, request, output=(), count=3):
    """Appends tokens, with a proposal before each, and returns the drafts after the last."""
    for token in output:
        proposer.propose(request, count)
        request.append(token)
    proposal = proposer.propose(request, count)
    return proposal and proposal.tokens


def finish(proposer, output, salt="", prompt=(1, 2)):
    request = new_request(prompt, salt, len(output))
    request.start_decode(output)
    proposer.on_finished(request)


@pytest.mark.parametrize(
    ("prompt", "drafts"),
    [
        ([1], None),
        ([1, 2, 3], None),
        ([0, 0], [0, 0, 0]),
        ([1, 2, 1], [2, 1, 2]),  # A repeat continues into its own drafts.
        ([*TEXT, 150], [151, 152, 153]),
        ([1, 7, 8, 9, 2, 1, 3, 4, 5, 1], [3, 4, 5]),  # the latest of equal matches
        ([2, 1, 7, 8, 9, 1, 3, 4, 2, 1], [7, 8, 9]),  # the longer one
        ([4, 3, 2, 1, 7, 8, 9, 2, 1, 5, 4, 3, 2, 1], [7, 8, 9]),
    ],
)
def test_the_drafts_follow_the_best_match(proposer, prompt, drafts):
    request = new_request(prompt)
    assert drafts_after(proposer, request) == drafts_after(proposer, request) == drafts


@pytest.mark.parametrize(
    ("edit", "drafts"),
    [([7], [121, 122, 123]), ([7, 8, 9, 120], [121, 122, 123]), ([130], [131, 132, 133])],
    ids=["substitution", "insertion", "deletion"],
)
def test_a_copy_resumes_after_an_edit_although_later_text_matches_too(proposer, edit, drafts):
    request = new_request([*TEXT, 120, 1, 130, 2])
    assert drafts_after(proposer, request, [*TEXT[:20], *edit]) == drafts


def test_a_copy_stays_with_its_source_through_a_passage_that_occurs_twice(proposer):
    request = new_request([*TEXT, *TEXT[10:50], 1, 2, 3])
    assert drafts_after(proposer, request, TEXT[:50]) == [150, 151, 152]


def test_a_long_match_gets_a_long_likely_chain_at_once(proposer):
    assert proposer.propose(new_request(TEXT + TEXT[:20]), 16).chances[-1] > 0.15
    assert proposer.propose(new_request(TEXT + TEXT[:1]), 16).chances[3] < 0.05


def test_a_token_that_the_grammar_forbids_is_not_proposed(proposer):
    request = new_request([30, 31, 32, 33, 30])
    request.mask = np.array([2**31 - 1, -1], np.int32)
    assert drafts_after(proposer, request) is None
    request.mask = np.array([-(2**31), 0], np.int32)
    assert drafts_after(proposer, request) == [31, 32, 33]


@pytest.mark.parametrize("repeat_chance", [0, 0.5, 0.95])
def test_the_chances_come_to_predict_the_acceptance_without_any_verification(
    proposer, repeat_chance
):
    random = Random(0)
    text = random.choices(range(500), k=6000)
    for n in range(100, len(text)):
        text[n] = text[n - 100] if random.random() < repeat_chance else text[n]
    request, expected, accepted = new_request(text[:200], max_tokens=6000), 0, 0
    for n in range(200, len(text) - 8):
        if (proposal := proposer.propose(request, 8)) and n > 2000:
            expected += sum(proposal.chances)
            accepted += sum(np.cumprod(np.equal(proposal.tokens, text[n : n + 8])))
        request.append(text[n])
    assert expected == pytest.approx(accepted, rel=0.15, abs=0.02 * 4000)


@pytest.mark.parametrize("seed", range(5))
def test_proposals_are_sound_whichever_steps_are_skipped(proposer, monkeypatch, seed):
    monkeypatch.setattr(ngram_proposer, "MAX_INDEXED_TOKENS", 300)
    random = Random(seed)
    for _ in range(4):
        request = new_request(random.choices(range(9), k=random.choice([1, 40, 400])))
        for _ in range(100):
            limit = random.choice([1, 5, 64])
            if proposal := proposer.propose(request, limit):
                assert 0 < len(proposal.tokens) == len(proposal.chances) <= limit
                assert set(proposal.tokens) <= set(range(9))
                assert sorted([1, *proposal.chances, 0], reverse=True) == [1, *proposal.chances, 0]
                request.start_decode(proposal.tokens[: random.randrange(20)])
            request.start_decode(random.choices(range(9), k=random.choice([0, 1, 1, 1, 1, 140])))
        proposer.on_finished(request)


def test_an_earlier_answer_is_proposed_up_to_its_end_and_its_prompt_is_not(proposer):
    finish(proposer, [5, 6, 7], prompt=TEXT)
    finish(proposer, [8, 9])
    assert drafts_after(proposer, new_request(TEXT), count=9) == [5, 6, 7]
    assert drafts_after(proposer, new_request([7])) is None
    assert drafts_after(proposer, new_request(TEXT[:50])) is None


def test_answers_stay_within_their_salt_even_if_all_hashes_collide(proposer, monkeypatch):
    monkeypatch.setattr(ngram_index, "_slots", lambda a, b, c, d, mask: (d * 0,) * 3)
    finish(proposer, [5, 6], "a")
    finish(proposer, [8, 9], "b")
    for salt in ("", "b", "aa"):
        for token in (1, 2, 5, 6):
            assert drafts_after(proposer, new_request([token], salt)) is None


def test_a_flush_forgets_one_namespace_even_in_a_running_request(proposer):
    salts = ["salt", namespace_for("key") + "salt"]
    requests = [new_request(TEXT[:9], salt) for salt in salts]
    for salt, request in zip(salts, requests, strict=True):
        finish(proposer, TEXT, salt)
        assert drafts_after(proposer, request) == [109, 110, 111]
    proposer.flush(namespace_for("key"))
    assert [drafts_after(proposer, each, [109]) for each in requests] == [[110, 111, 112], None]
    proposer.flush(None)
    assert drafts_after(proposer, requests[0], [110]) is None
    assert proposer.answers.num_bytes == 0


def test_without_the_radix_cache_no_answer_is_kept():
    proposer = NgramProposer(settings(disable_radix_cache=True))
    finish(proposer, TEXT)
    assert drafts_after(proposer, new_request(TEXT[:9])) is None
    assert drafts_after(proposer, new_request(TEXT * 2)) == TEXT[:3]


@pytest.mark.parametrize(("limit", "value"), [("MAX_ANSWER_BYTES", 2**17), ("MAX_SALTS", 10)])
def test_many_salts_take_bounded_memory_and_the_idle_ones_go(proposer, monkeypatch, limit, value):
    monkeypatch.setattr(ngram_index, limit, value)
    tracemalloc.start()
    for salt in range(200):
        finish(proposer, TEXT, str(salt))
    num_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert num_bytes < 2**18
    assert drafts_after(proposer, new_request(TEXT[:9], "199")) == [109, 110, 111]
    assert drafts_after(proposer, new_request(TEXT[:9], "0")) is None


def test_requests_beyond_the_overall_limit_search_only_their_latest_tokens(monkeypatch):
    monkeypatch.setattr(ngram_proposer, "MAX_REQUEST_TOKENS", 3000)
    proposer = NgramProposer(settings())
    first, second, third = (new_request([*range(2990), 0], max_tokens=9) for _ in range(3))
    assert drafts_after(proposer, first) == [1, 2, 3]
    assert drafts_after(proposer, second) is None
    assert drafts_after(proposer, second, [2900]) == [2901, 2902, 2903]
    for request in (first, second):
        proposer.on_finished(request)
    assert drafts_after(proposer, third) == [1, 2, 3]


def test_a_long_sequence_is_indexed_over_several_searches_from_its_end():
    index, early, late = NgramIndex(), NgramIndex(), NgramIndex()
    tokens = np.random.default_rng(0).integers(1000, size=MAX_INDEXED_TOKENS, dtype=np.int32)
    index.extend(tokens)
    early.extend(tokens[1000:1008])
    late.extend(tokens[-1000:-992])
    assert index.find(late.tokens)[1] == 8
    lengths = [index.find(early.tokens)[1] for _ in range(32)]
    assert lengths[0] < 4
    assert lengths[-1] == 8


def test_a_full_index_keeps_its_latest_tokens_in_bounded_memory():
    index, text = NgramIndex(), NgramIndex()
    for start in range(0, 400_000, 50_000):
        index.extend(np.arange(start, start + 50_000, dtype=np.int32))
        assert index.num_bytes < 2.51 * 2**20
    text.extend(np.array([399_000], np.int32))
    position, length = index.find(text.tokens)
    assert (index.tokens[position], length) == (399_001, 1)
