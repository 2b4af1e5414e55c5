"""Tests the shapes of the standard workloads."""

import random
from collections import Counter

import pytest
from tokenizers import Tokenizer

from baton_common.checkpoint import locate_checkpoint
from baton_loadtest.words import WORDS
from baton_loadtest.workloads import WORKLOADS, random_words


def shape(group):
    turns = Counter(
        tuple((len(turn.words), turn.output_tokens) for turn in conversation)
        for conversation in group.conversations
    )
    [(lengths, count)] = turns.items()
    return count, group.concurrency, group.delay, lengths


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("single", [(4, 1, 0, ((128, 128),))]),
        ("unique", [(32, 16, 0, ((256, 64),))]),
        ("shared", [(64, 16, 0, ((1056, 32),))]),
        ("chat", [(16, 16, 0, ((320, 32), (64, 32), (64, 32), (64, 32)))]),
        ("mixed", [(4, 4, 0, ((32, 256),)), (3, 1, 1, ((2048, 1),))]),
        ("long", [(2, 2, 0, ((6000, 32),))]),
        ("behind", [(1, 1, 0, ((8000, 1),)), (1, 1, 0.25, ((20, 8),))]),
    ],
)
def test_each_workload_has_its_published_shape(name, groups):
    assert [shape(group) for group in WORKLOADS[name](random.Random(0))] == groups


@pytest.mark.parametrize(
    ("name", "length", "sharers"),
    [("unique", 4, [1] * 32), ("shared", 1024, [16] * 4), ("chat", 256, [16])],
)
def test_prompts_share_their_prefix_and_no_more(name, length, sharers):
    [group] = WORKLOADS[name](random.Random(0))
    prompts = [conversation[0].words for conversation in group.conversations]
    assert list(Counter(prompt[:length] for prompt in prompts).values()) == sharers
    assert len({prompt[: length + 4] for prompt in prompts}) == len(prompts)
    shared = sum(conversation[0].shared_tokens for conversation in group.conversations)
    assert shared == length * (len(prompts) - len(sharers))


def test_every_word_is_one_token_of_the_default_model():
    folder = locate_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = (*WORDS, *random_words(random.Random(0), 2048))
    assert len(tokenizer.encode("".join(prompt)).ids) == len(prompt)
