"""Penalties follow each request's whole history, however its steps are planned and verified."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer
from transformers import RepetitionPenaltyLogitsProcessor

from tests.e2e.test_speculation import as_flags, assert_some_were_rejected, drafter_settings
from tests.support.answers import Stream, words
from tests.support.cluster import Cluster
from tests.support.families import family_checkpoint
from tests.support.oracle import TOLERANCE, Oracle

pytestmark = pytest.mark.full

REPETITION, FREQUENCY, PRESENCE, BIAS = 1.01, 0.2, 0.4, 50
NUM_LETTERS, FORCED_TEXT = 7, " and the lazy dog, "
REGEX = f"([abc]{{{NUM_LETTERS}}}{FORCED_TEXT})+"


class Client:
    """Favors three letters, among which one token that is counted wrongly changes the order."""

    def __init__(self, cluster, oracle):
        self._cluster, self._oracle = cluster, oracle
        self._tokenizer = Tokenizer.from_file(f"{cluster.model}/tokenizer.json")
        self._letters = list(map(self._tokenizer.token_to_id, "abc"))
        self.params = {
            "temperature": 0,
            "repetition_penalty": REPETITION,
            "frequency_penalty": FREQUENCY,
            "presence_penalty": PRESENCE,
            "logit_bias": dict.fromkeys(self._letters, BIAS),
        }

    def ask(self, seed, *, history=(), session=None, **params):
        """Checks each reply to a prompt that has one of the letters, and returns the replies."""
        prompt = [*words(40 + seed, seed), self._letters[seed % 3]]
        params = self.params | {"max_new_tokens": 150} | params
        body = {"input_ids": prompt, "sampling_params": params, "session_params": session}
        replies = self._cluster.post("/generate", body)
        for reply in (replies := replies if "n" in params else [replies]):
            self._check([*history, *prompt], reply["output_ids"], has_regex="regex" in params)
            reply["history"] = [*history, *prompt, *reply["output_ids"]]
        return replies

    @torch.no_grad()
    def _check(self, prompt, output, *, has_regex):
        assert len(output) > NUM_LETTERS + len(FORCED_TEXT)
        tokens = torch.tensor([prompt + output])
        rows = self._oracle.model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1]
        rows[:, self._letters] += BIAS
        for index, (token, row) in enumerate(zip(output, rows, strict=True)):
            offset = len(self._tokenizer.decode(output[:index]))
            if has_regex and offset % (NUM_LETTERS + len(FORCED_TEXT)) >= NUM_LETTERS:
                continue
            before = tokens[:, : len(prompt) + index]
            row = RepetitionPenaltyLogitsProcessor(REPETITION)(before, row[None])[0]
            counts = before[0, len(prompt) :].bincount(minlength=len(row))
            row -= FREQUENCY * counts + PRESENCE * (counts > 0)
            assert row[self._letters].max() - row[token] <= TOLERANCE, f"output {index}"


@pytest.mark.parametrize(
    ("family", "drafter", "flags"),
    [
        ("llama", "none", ()),
        ("llama", "STANDALONE", ("--decode-tp", 2)),
        ("qwen3_5_text", "EAGLE3", ("--unified", 1)),
        ("qwen3_moe", "NGRAM", ("--decode-dp", 2, "--decode-ep", 2)),
    ],
)
def test_each_token_is_the_best_after_transformers_penalties(tmp_path, family, drafter, flags):
    oracle = Oracle(model := family_checkpoint(tmp_path / "model", family))
    flags += (*as_flags(drafter_settings(drafter, tmp_path / "draft", model, family)),)
    with Cluster(model, *flags, "--max-total-tokens", 640, "--max-running-requests", 4) as cluster:
        client = Client(cluster, oracle)
        Stream(cluster, words(30, 0), 600, client.params).reach(1).hang_up()

        kinds = [{"max_new_tokens": 300}, {"regex": REGEX}, {"n": 2}] * 3
        with ThreadPoolExecutor(len(kinds)) as pool:
            jobs = [pool.submit(client.ask, seed, **kind) for seed, kind in enumerate(kinds)]
        metas = [reply["meta_info"] for job in jobs for reply in job.result()]
        assert sum(meta["num_retractions"] for meta in metas) > 0
        assert sum(meta["forced_tokens"] for meta in metas) > 0

        session = {"id": cluster.post("/open_session", {"capacity_of_str_len": 1000})}
        (first,) = client.ask(1, session=session)
        session["rid"] = first["meta_info"]["id"]
        client.ask(2, history=first["history"], session=session)
        if drafter != "none":
            assert_some_were_rejected(next(w for w in cluster.workers() if w["role"] != "prefill"))
