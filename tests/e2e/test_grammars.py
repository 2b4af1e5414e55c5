"""Grammars on real workers: with and without jump-forward, across handoffs and preemption."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.support.answers import check, metric, words
from tests.support.cluster import Cluster, wait_for
from tests.support.schemas import LACKING, random_schema

RECORD = {
    "type": "object",
    "properties": {
        "the capital of France": {"type": "string", "maxLength": 6},
        "count with me": {"type": "array", "items": {"enum": ["one", "two"]}, "maxItems": 3},
        "enough": {"type": "boolean"},
    },
    "required": ["the capital of France", "count with me", "enough"],
    "additionalProperties": False,
}
GRAMMARS = {
    "json_schema": RECORD,
    "regex": r"The answer is \d{3}, and then (한글|😀) were both tired\.",
    "ebnf": 'root ::= "Once upon " ("a time" | "one") [0-9]{2} " there was a story"',
}


@pytest.fixture(scope="module")
def stepwise(tiny_model):
    """One worker without jump-forward, whose pool is so small that it has to preempt."""
    flags = "--unified", 1, "--disable-jump-forward", "--max-total-tokens", 320
    with Cluster(tiny_model, *flags) as cluster:
        yield cluster


def ask(cluster, prompt, **params):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 200, **params}}
    return cluster.post("/generate", body)


def outcome(response):
    return response["output_ids"], response["text"], response["meta_info"]["finish_reason"]


@pytest.mark.parametrize("limit", [1, 2, 20, 64, 200])
@pytest.mark.parametrize("kind", GRAMMARS)
def test_jump_forward_and_the_handoff_do_not_change_the_output(tiny, stepwise, kind, limit):
    for seed, temperature in enumerate([0, 1.5]):
        params = {"sampling_seed": seed, "temperature": temperature, "max_new_tokens": limit}
        params |= {kind: GRAMMARS[kind], "frequency_penalty": 0.5}
        jumped, stepped = (ask(each, words(30, seed), **params) for each in (tiny, stepwise))
        assert outcome(jumped) == outcome(stepped)
        assert stepped["meta_info"]["forced_tokens"] == 0
        assert (jumped["meta_info"]["forced_tokens"] > 0) == (limit > 1)
    if limit == 200:
        assert jumped["meta_info"]["finish_reason"]["type"] == "stop"
        judges = {
            "json_schema": lambda text: not jsonschema.validate(json.loads(text), RECORD),
            "regex": re.compile(GRAMMARS["regex"]).fullmatch,
            "ebnf": re.compile(r"Once upon (a time|one)\d\d there was a story").fullmatch,
        }
        assert judges[kind](jumped["text"])


def test_forced_tokens_take_no_steps_and_enter_the_cache(tiny, tiny_oracle):
    prompt, (decode,) = words(30, 7), tiny.workers("decode")
    before = metric(decode, "baton_steps_total")
    response = ask(
        tiny, prompt, regex=r"\d\d and the quick brown fox would jump over the lazy dog \d"
    )
    meta = response["meta_info"]
    assert meta["forced_tokens"] > 10
    assert metric(decode, "baton_steps_total") - before <= 5
    again = prompt + response["output_ids"]
    assert check(tiny_oracle, again, tiny.generate(again))["cached_tokens"] == len(again) - 1


def test_forced_text_is_tokenized_as_the_tokenizer_would(smol):
    text = 'The internationalisation of {"snake_case_key": "naïve café"}, in 2024!'
    response = ask(smol, [504], regex=re.escape(text))
    assert response["output_ids"][:-1] == AutoTokenizer.from_pretrained(smol.model).encode(text)
    assert response["meta_info"]["forced_tokens"] >= len(response["output_ids"]) - 2


def test_forced_text_may_spell_a_special_token(tiny, stepwise):
    for cluster in (tiny, stepwise):
        text = ask(cluster, [5], regex=r"<\|im_start\|>\d<\|im_end\|>!")["text"]
        assert re.fullmatch(r"<\|im_start\|>\d<\|im_end\|>!", text)


def test_logprobs_under_a_grammar_are_those_of_the_model(tiny, tiny_oracle):
    prompt = words(20, 3)
    response = tiny.generate(prompt, json_schema=RECORD, max_new_tokens=200)
    logprobs = [entry[0] for entry in response["meta_info"]["output_token_logprobs"]]
    tiny_oracle.assert_matches(prompt, response["output_ids"], logprobs, greedy=False)
    jsonschema.validate(json.loads(response["text"]), RECORD)


def test_a_grammar_holds_through_preemption(tiny, stepwise):
    params = {"regex": "([a-z]{3} and then ){45}", "sampling_seed": 1, "max_new_tokens": 300}
    body = {"input_ids": [words(8, seed) for seed in range(12)], "sampling_params": params}
    crowded, calm = (cluster.post("/generate", body) for cluster in (stepwise, tiny))
    assert sum(response["meta_info"]["num_retractions"] for response in crowded) > 0
    assert list(map(outcome, crowded)) == list(map(outcome, calm))


def test_min_tokens_and_stops_apply_within_a_grammar(tiny):
    eager = {"regex": "[0-9]+", "logit_bias": {2: 100}}
    assert len(ask(tiny, [5], **eager)["text"]) == 1
    assert len(ask(tiny, [5], **eager, min_new_tokens=5)["text"]) == 5
    assert len(ask(tiny, [5], **eager, ignore_eos=True, max_new_tokens=9)["text"]) == 9
    assert len(ask(tiny, [5], regex="[0-9]", min_new_tokens=5)["text"]) == 1
    cut = ask(tiny, [5], regex=r"\d one two three \d", stop=" two")
    assert cut["text"][1:] == " one"
    assert cut["meta_info"]["forced_tokens"] < cut["meta_info"]["completion_tokens"]


def test_a_serving_router_can_always_start_another_compiler(stepwise):
    for count in range(1, 9):
        assert ask(stepwise, [5], regex=f"a{{{count}}}")["text"] == "a" * count
        for compiler in stepwise.children()["router"].children():
            compiler.kill()
            wait_for(lambda process=compiler: not process.is_running(), 10)


def check_violation(error, schema):
    assert (error["code"], error["param"]) == ("schema_violation", "sampling_params.json_schema")
    assert any(f'"{w}":' in json.dumps(schema) and w in error["message"] for w in LACKING), error
    return "violation"


def test_two_hundred_schemas_are_enforced_or_checked_afterwards(tiny, tiny_model):
    # A random model would seldom close a string, a number or an object by itself.
    vocabulary = AutoTokenizer.from_pretrained(tiny_model).vocab
    bias = {vocabulary[mark]: 3 for mark in '",}]'}

    def attempt(seed):
        schema = random_schema(seed)
        try:
            params = {"sampling_seed": seed, "logit_bias": bias, "max_new_tokens": 600}
            response = ask(tiny, words(5, seed), json_schema=schema, **params)
        except HTTPError as error:
            return check_violation(json.load(error)["error"], schema)
        if (finish := response["meta_info"]["finish_reason"]["type"]) == "stop":
            formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
            jsonschema.validate(json.loads(response["text"]), schema, format_checker=formats)
        return finish

    with ThreadPoolExecutor(16) as pool:
        ends = list(pool.map(attempt, range(200)))
    print({end: ends.count(end) for end in set(ends)})
    assert ends.count("stop") >= 170
    assert ends.count("violation") < 4
    tiny.wait_clean()
