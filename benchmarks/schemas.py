"""Measures how many real JSON schemas are accepted, and whether their finished answers are valid.

Each answer is a seeded random walk through the real token masks. The `jsonschema` package, which
the router does not use, judges it against the schema as the client wrote it.
"""

import json
import re
from collections import Counter
from pathlib import Path
from random import Random
from time import thread_time
from typing import Any

import click
import numpy as np
from huggingface_hub import hf_hub_download
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from baton_common import grammar
from baton_router.errors import RequestError
from baton_router.input.grammar.answer_check import FinishedAnswer, find_violation
from baton_router.input.grammar.compile_worker import compile_spec
from baton_router.input.grammar.spec import Constraint, GrammarSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE, EOS = 49152, 2
MAX_TOKENS = 1500
BEFORE_KEY = re.compile(r'(\{"?|,( "?)?)$')
COMPILE_SECONDS = 2  # the default of `--grammar-timeout`


def property_names(node: Any) -> set[str]:
    if not isinstance(node, dict | list):
        return set()
    own = node.get("properties") if isinstance(node, dict) else None
    children = node.values() if isinstance(node, dict) else node
    return set(own if isinstance(own, dict) else ()).union(*map(property_names, children))


def walk(matcher: LLMatcher, tokenizer: LLTokenizer, names: list[str], seed: int) -> str | None:
    """Returns a random answer that the masks allow, or None if it is too long to finish.

    A token is uniform among the allowed ones. But a quarter of the steps, and more as the answer
    grows, take a quote, a comma or a closing bracket. Most keys are taken from `names`.
    """
    random, tokens, planned = Random(seed), list[int](), list[int]()
    closing = [tokenizer.tokenize_str(mark)[0] for mark in '"}]']
    (comma,) = tokenizer.tokenize_str(",")
    while len(tokens) < MAX_TOKENS:
        mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        grammar.check_matcher(matcher)
        opening = BEFORE_KEY.search(tokenizer.decode_str(tokens[-2:]))
        if opening and not planned and random.random() < 0.9:
            rest = ('{"' if opening[0][0] == "{" else ', "').removeprefix(opening[0])
            tried = random.sample(names, min(len(names), 200))
            keys = (tokenizer.tokenize_str(f"{rest}{json.dumps(name)[1:]}:") for name in tried)
            planned = next((key for key in keys if matcher.validate_tokens(key) == len(key)), [])
        marks = [each for each in [*closing, EOS] if mask[each]]
        if mask[comma] and (not marks or len(tokens) < 150):
            marks += [comma] * (1 if mask[closing[0]] else 3)
        if planned and mask[planned[0]]:
            token = planned.pop(0)
        elif marks and random.random() < 0.25 + len(tokens) / 600:
            token, planned = random.choice(marks), []
        else:
            allowed = np.flatnonzero(mask)
            token, planned = int(allowed[random.randrange(len(allowed))]), []
        if token == EOS:
            return tokenizer.decode_str(tokens)
        matcher.consume_token(token)
        tokens.append(token)
    return None


def judge(schema: Any, constraint: Constraint, text: str, *, is_checked: bool) -> tuple[str, str]:
    """Returns what becomes of a finished answer, and the reason if it is not simply valid."""
    validator = validator_for(schema, Draft202012Validator)
    formats = Draft202012Validator.FORMAT_CHECKER
    errors = validator(schema, registry=Registry(), format_checker=formats).iter_errors
    try:
        error = next(errors(json.loads(text)), None)
    except re.error as cause:
        return "answers that `jsonschema` cannot judge", str(cause)
    if is_checked and (violation := find_violation(FinishedAnswer(constraint, text))):
        return "answers reported" if error else "answers reported though valid", violation
    if error:
        return "answers invalid and not reported", f"{error.json_path}: {error.message}"
    return "answers valid", ""


def measure(schema: Any, tokenizer: LLTokenizer, num_walks: int) -> list[tuple[str, str]]:
    """Returns the outcome of the schema and of each of its walks, each with any reason."""
    try:
        constraint = Constraint.from_schema(schema, "schema")
    except RequestError as error:
        return [("schemas refused", error.message)]
    start = thread_time()
    result = compile_spec(GrammarSpec("start: @part0", (constraint,)), tokenizer, None)
    if result.error or thread_time() - start > COMPILE_SECONDS:
        return [("schemas refused", result.error or "it compiles too slowly")]
    outcomes = [("schemas accepted with a check" if result.checked else "schemas accepted", "")]
    matcher = grammar.compile_grammar(tokenizer, result.source)
    names = sorted(property_names(schema))
    for seed in range(num_walks):
        try:
            text = walk(matcher.deep_copy(), tokenizer, names, seed)
        except grammar.GrammarError as error:
            outcomes.append(("walks failed", str(error)))
            continue
        if text is None:
            outcomes.append(("walks unfinished", ""))
        else:
            outcomes.append(judge(schema, constraint, text, is_checked=bool(result.checked)))
    return outcomes


@click.command(help=__doc__)
@click.argument("jsonl", type=click.File())
@click.option("--walks", default=10, show_default=True, help="Answers for each schema.")
def main(jsonl: Any, walks: int) -> None:
    """Each line of the file is an object with a `schema`, and the `path` that names it."""
    folder = Path(hf_hub_download(MODEL, "tokenizer.json")).parent
    tokenizer = grammar.load_grammar_tokenizer(folder, VOCAB_SIZE, [EOS])
    totals: Counter[str] = Counter()
    for row in map(json.loads, jsonl):
        outcomes = measure(row["schema"], tokenizer, walks)
        counts = Counter(outcome for outcome, _ in outcomes)
        totals += counts
        for outcome, reason in dict(outcomes).items():
            if reason:
                click.echo(f"{row['path']}: {counts[outcome]} {outcome}: {reason[:200]!r}")
    for outcome, count in sorted(totals.items()):
        click.echo(f"{count:6} {outcome}")


if __name__ == "__main__":
    main()
