"""Measures what speculative decoding gains on real text, in Baton and in llama.cpp.

An *arm* is one server with one drafter. All arms run at once, and take turns on each prompt, so
that a change in the machine's speed affects them alike.
"""

import asyncio
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import median, stdev
from time import perf_counter

import click

from baton_common.errors import StartupError
from baton_loadtest.client import BenchClient, connect
from benchmarks.figures import Figure, benchmark_command
from benchmarks.llama_cpp import MODEL, peer_server
from benchmarks.serving import SMOL, serve
from benchmarks.speculation_prompts import CODE, EDIT, PROSE

BASELINE = "none"
_NAME = "model"
_ALGORITHMS = BASELINE, "NGRAM", "STANDALONE"
# These were llama.cpp's fastest settings in short trials with SmolLM2-1.7B on two cores of Zen 5.
_PEER_FLAGS = {
    "none": "",
    "ngram": "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 15",
    "draft": "--spec-type draft-simple -md {draft} --spec-draft-n-max 15 --spec-draft-p-min 0.6",
}
_PEER_FLAGS_FOR_PROSE = _PEER_FLAGS | {
    "draft": "--spec-type draft-simple -md {draft} --spec-draft-n-max 3"
}
_CONTEXT, _POOL_TOKENS = 512, 4096
_BATCH_TOKENS = 64  # Nearly every answer is longer, so the batch stays full.
_MAX_LISTED_TURNS = 8
_WARM_UP = "Count from 1 to 30, and then do it again."

# A workload is a list of turns, and the prompts of a turn are sent at once.
WORKLOADS: dict[str, list[Sequence[str]]] = {
    "edit": [[prompt] for prompt in EDIT],
    "prose": [[prompt] for prompt in PROSE],
    "code": [[prompt] for prompt in CODE],
    "batch": [PROSE + CODE] * 4,
}
# The least decode rates, as multiples of the baseline's and of the best arm of llama.cpp.
_TARGETS = {
    ("edit", "NGRAM"): (2.5, 1.2),
    ("prose", "STANDALONE"): (1.8, 1.2),
    ("code", "STANDALONE"): (1.8, 1.2),
    ("prose", "NGRAM"): (0.97, None),
    ("batch", "NGRAM"): (0.97, None),
    ("batch", "STANDALONE"): (0.97, None),
}


@dataclass(frozen=True)
class Answer:
    """One streamed answer. Its tokens and its seconds count from the first token on."""

    text: str
    tokens: int
    seconds: float
    accepted: int  # the tokens that came from drafts


Turn = Sequence[Answer]  # one arm's answers to prompts that were sent at once


async def _chat(client: BenchClient, prompt: str, max_tokens: int, temperature: float) -> Answer:
    body = {
        "model": _NAME,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        # With a salt of its own, a request gets neither KV nor drafts from earlier answers.
        "cache_salt": client.with_new_salt().cache_salt,
        "return_spec_tokens_details": True,
    }
    texts, times, tokens, accepted = [], [], 0, 0
    async for event in client.post("v1/chat/completions", body):
        for choice in event["choices"]:
            if (text := choice["delta"].get("content")) or choice.get("finish_reason"):
                texts.append(text or "")
                times.append(perf_counter())
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        accepted = event.get("timings", {}).get("draft_n_accepted", accepted)  # llama.cpp
        if details := event.get("sglext", {}).get("spec_tokens_details"):
            accepted = details["spec_num_correct_drafts"]
    if tokens < 2:
        raise StartupError(f"The answer to {prompt[:40]!r} is too short to have a decode rate.")
    return Answer("".join(texts), tokens - 1, times[-1] - times[0], accepted)


async def take_turn(
    url: str, prompts: Sequence[str], max_tokens: int, temperature: float = 0
) -> Turn:
    async with connect(url, None) as client:
        return await asyncio.gather(
            *(_chat(client, each, max_tokens, temperature) for each in prompts)
        )


def _answers(turns: Sequence[Turn]) -> list[Answer]:
    return [answer for turn in turns for answer in turn]


def decode_rate(turns: Sequence[Turn]) -> float:
    """Returns the tokens per second of one stream, without the time to its first token."""
    answers = _answers(turns)
    return sum(each.tokens for each in answers) / sum(each.seconds for each in answers)


def _ratio(title: str, own: Sequence[Turn], other: Sequence[Turn], least: float | None) -> Figure:
    pairs = zip(own, other, strict=True)
    ratios = [decode_rate([a]) / decode_rate([b]) for a, b in pairs]
    if (count := len(ratios)) <= _MAX_LISTED_TURNS:
        detail = "by turn: " + " ".join(f"{ratio:.2f}" for ratio in ratios)
    else:
        error = stdev(ratios) / sqrt(count)
        detail = f"{count} turns: median {median(ratios):.3f}, standard error {error:.3f}"
    return Figure(title, decode_rate(own) / decode_rate(other), "x", detail, least)


def figures(workload: str, results: Mapping[str, Sequence[Turn]]) -> Iterator[Figure]:
    """Reports each arm's rate, and compares Baton's drafters with the baseline and llama.cpp."""
    peers = [arm for arm in results if arm not in _ALGORITHMS]
    for arm, turns in results.items():
        answers = _answers(turns)
        tokens = sum(answer.tokens for answer in answers)
        steps = tokens - sum(answer.accepted for answer in answers)
        detail = f"{tokens} tokens, accepted length {tokens / steps:.2f}"
        plain = results.get(f"llama.cpp {BASELINE}" if arm in peers else BASELINE)
        if plain and plain is not turns:
            same = sum(a.text == b.text for a, b in zip(answers, _answers(plain), strict=True))
            detail += f", {same} of {len(answers)} answers as without speculation"
        yield Figure(f"{workload}, {arm}", decode_rate(turns), " tok/s", detail)
    best = max(peers, key=lambda arm: decode_rate(results[arm]), default="")
    for arm in [each for each in _ALGORITHMS[1:] if each in results]:
        targets = _TARGETS.get((workload, arm), (None, None))
        for other, least in zip((BASELINE, best), targets, strict=True):
            if other in results:
                yield _ratio(f"{workload}, {arm} over {other}", results[arm], results[other], least)


def measure(
    urls: Mapping[str, str], turns: Sequence[Sequence[str]], max_tokens: int, temperature: float = 0
) -> dict[str, list[Turn]]:
    """Runs every turn on every arm, and reverses the order of the arms after each turn."""
    results: dict[str, list[Turn]] = {arm: [] for arm in urls}
    for index, prompts in enumerate(turns):
        limit = max_tokens if len(prompts) == 1 else min(max_tokens, _BATCH_TOKENS)
        for arm in reversed(list(urls)) if index % 2 else urls:
            results[arm].append(asyncio.run(take_turn(urls[arm], prompts, limit, temperature)))
    return results


def _baton_flags(model: str, draft_model: str, algorithm: str) -> list[object]:
    flags: list[object] = ["--model-path", model, "--served-model-name", _NAME, "--unified", 1]
    flags += "--dtype", "bfloat16", "--context-length", _CONTEXT, "--max-total-tokens", _POOL_TOKENS
    # Under the default targets, a batch's last prompts would wait until its first answers are done.
    flags += "--itl-target", 10, "--ttft-target", 60, "--speculative-algorithm", algorithm
    return flags + ["--speculative-draft-model-path", draft_model] * (algorithm == "STANDALONE")


def _peer_flags(arm: str, draft_gguf: Path | None, workload: str) -> list[str]:
    flags = (_PEER_FLAGS_FOR_PROSE if workload == "prose" else _PEER_FLAGS).get(arm, arm)
    num_slots = len(WORKLOADS[workload][0])
    if "{draft}" in flags and not draft_gguf:
        raise StartupError(f"--peer {arm} needs --draft-gguf.")
    context = min(num_slots * _CONTEXT, _POOL_TOKENS)
    common = f"-fa on -np {num_slots} -c {context} --cache-ram 0"
    return [each.replace("{draft}", str(draft_gguf)) for each in shlex.split(f"{common} {flags}")]


@benchmark_command
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--model", default=MODEL)
@click.option("--draft-model", default=SMOL)
@click.option(
    "--algorithm",
    "algorithms",
    type=click.Choice(_ALGORITHMS),
    multiple=True,
    default=_ALGORITHMS,
    help="An arm of Baton.",
)
@click.option("--baton-flags", default="", help="More flags for all arms of Baton.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    help=f"An arm of llama.cpp: one of {', '.join(_PEER_FLAGS)}, or flags for llama-server.",
)
@click.option("--bin", "binaries", type=Path, help="Holds llama-server.")
@click.option("--gguf", type=Path, help="The model, converted to BF16.")
@click.option("--draft-gguf", type=Path, help="The draft model, which is {draft} in --peer.")
@click.option("--turns", type=click.IntRange(1, 8), default=4, help="The most in each workload.")
@click.option("--max-tokens", type=click.IntRange(2, 256), default=128)
@click.option("--repeat", type=click.IntRange(1, 100), default=1, help="Runs each turn so often.")
@click.option("--temperature", type=click.FloatRange(0, 2), default=0.0)
def main(
    workloads: Sequence[str],
    model: str,
    draft_model: str,
    algorithms: Sequence[str],
    baton_flags: str,
    peers: Sequence[str],
    binaries: Path | None,
    gguf: Path | None,
    draft_gguf: Path | None,
    turns: int,
    max_tokens: int,
    repeat: int,
    temperature: float,
) -> Iterator[Figure]:
    """Measures decode rates, with the model's own chat template and EOS."""
    if peers and not (binaries and gguf):
        raise StartupError("--peer needs --bin and --gguf.")
    with ExitStack() as servers:
        urls = {}
        for algorithm in algorithms:
            flags = [*_baton_flags(model, draft_model, algorithm), *shlex.split(baton_flags)]
            urls[algorithm] = servers.enter_context(serve(flags)).url
        measure(urls, [[_WARM_UP]], 32)
        for workload in workloads or WORKLOADS:
            prompts = WORKLOADS[workload][:turns] * repeat
            # Some of llama.cpp's drafters remember earlier answers, so each workload restarts it.
            with ExitStack() as peer_servers:
                peer_urls = {}
                for arm in peers:
                    assert binaries
                    assert gguf
                    peer = peer_server(binaries, gguf, _peer_flags(arm, draft_gguf, workload))
                    peer_urls[f"llama.cpp {arm}"] = peer_servers.enter_context(peer)
                measure(peer_urls, [[_WARM_UP]], 4)
                results = measure(urls | peer_urls, prompts, max_tokens, temperature)
                yield from figures(workload, results)


if __name__ == "__main__":
    main()
