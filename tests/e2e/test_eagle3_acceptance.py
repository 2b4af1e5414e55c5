"""A trained EAGLE-3 head has exactly the acceptance in Baton that its torch version has offline."""

from functools import partial
from itertools import takewhile
from operator import eq

import pytest
import torch

from tests.support.answers import words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.eagle3 import Variant, target_states, train_head
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle

pytestmark = pytest.mark.full

PROMPT_LENGTH, OUTPUT_LENGTH, NUM_DRAFTS = 50, 40, 3
PROMPTS = [words(PROMPT_LENGTH, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def target(model):
    return Oracle(model).model


@pytest.fixture(scope="module")
def sequences(target):
    tokens = torch.tensor(PROMPTS)
    with torch.no_grad():
        for _ in range(OUTPUT_LENGTH):
            logits = target(tokens, logits_to_keep=1, use_cache=False).logits
            tokens = torch.cat([tokens, logits.argmax(-1)], 1)
    return tokens


@pytest.fixture(scope="module")
def head(target, sequences):
    variant = Variant(layers=(1, 2, 3), draft_vocab=160)
    return train_head(target, variant, sequences, PROMPT_LENGTH, steps=40)


def until_stop(sequence):
    """Cuts a sequence after its last new output token, which can then be its stop token.

    Near `max_new_tokens`, the length of a chain would depend on the scheduler's overlap.
    """
    output = sequence[PROMPT_LENGTH:].tolist()
    return sequence[: PROMPT_LENGTH + max(map(output.index, output)) + 1].tolist()


def offline_counts(head, target, tokens, num_undrafted, *, sees_prompt=True):
    """Returns the accepted and the drafted tokens, if the first `num_undrafted` have no drafts."""
    states = target_states(target, torch.tensor([tokens]), head.variant.layers)
    fused = head.fuse(states)[0].detach()
    fused[: PROMPT_LENGTH - 1] *= sees_prompt
    end, num_accepted, num_drafted = PROMPT_LENGTH + num_undrafted, 0, 0
    while end < len(tokens):
        chain = head.chain(target, fused, tokens[:end], NUM_DRAFTS).argmax(-1).tolist()
        drafts = list(takewhile(lambda token: token != tokens[-1], chain))
        count = len(list(takewhile(bool, map(eq, drafts, tokens[end:]))))
        num_accepted, num_drafted = num_accepted + count, num_drafted + len(drafts)
        end += count + 1
    return num_accepted, num_drafted


@pytest.mark.parametrize("roles", [("unified",), ("prefill", "decode")], ids=" and ".join)
def test_acceptance_equals_the_offline_figure(tmp_path, model, target, sequences, head, roles):
    # After a handoff, the decode worker needs one step to get a hidden state of the target model.
    is_handed_off = "decode" in roles
    answers = list(map(until_stop, sequences))
    offline = partial(offline_counts, head, target, num_undrafted=1 + is_handed_off)
    expected = list(map(offline, answers))
    accepted, drafted = map(sum, zip(*expected, strict=True))
    assert drafted / 2 < accepted < drafted
    # The figure would show it if the head's KV of the prompt were lost.
    assert expected != [offline(each, sees_prompt=False) for each in answers]
    settings = {
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": str(head.save(tmp_path)),
        "speculative_num_draft_tokens": NUM_DRAFTS,
        "disable_adaptive_speculation": True,
        "chunked_prefill_size": 32,
        "max_total_tokens": 2048,
        "cpu_threads": 1,
    }
    with InProcess(model, roles=roles, **settings) as cluster:
        for is_cached in False, True:
            for prompt, tokens, counts in zip(PROMPTS, answers, expected, strict=True):
                reply = cluster.generate(prompt, 2 * OUTPUT_LENGTH, stop_tokens=tokens[-1:])
                meta, counters = reply["meta_info"], reply["meta_info"]["counters"]
                assert prompt + reply["output_ids"] == tokens
                assert (meta["cached_tokens"] >= PROMPT_LENGTH - 2) == is_cached
                assert bool(meta["kv_transfer"]) == is_handed_off
                assert (counters["spec_accepted_tokens"], counters["spec_draft_tokens"]) == counts
