"""Measures how much of a prompt's KV transfer a real `baton serve` overlaps with prefill.

`timings.transfer` is the time that remains after the first token, and `kv_transfer.seconds` is the
time during which any chunk was in flight. That time grows while copies wait for a busy device,
which overstates the overlap. The second figure therefore divides by the time of the same transfer
between idle workers. The third shows how much the copies and any extra steps slow prefill.
"""

from collections.abc import Iterator, Sequence
from random import Random
from statistics import median
from typing import Any

from benchmarks.figures import Figure
from benchmarks.serving import fetch_json, serve

TARGET_PERCENT = 70


def measure(flags: Sequence[str], tokens: int, repeats: int) -> Iterator[Figure]:
    random = Random(0)
    rounds = []
    with serve([*flags, "--disaggregate", "always"]) as server:
        url = server.url
        for _ in range(repeats + 1):
            first, second = (random.choices(range(3, 256), k=tokens) for _ in range(2))
            fetch_json(f"{url}/flush_cache", {})
            alone = _generate(url, first, 1)  # one token needs no decode worker
            idle = _generate(url, first, 2)  # Only the prefill worker has it cached.
            fetch_json(f"{url}/flush_cache", {})
            cold = _generate(url, second, 2)
            moved = [each["kv_transfer"]["tokens"] for each in (idle, cold)]
            if moved != [tokens, tokens] or cold["cached_tokens"] or not idle["cached_tokens"]:
                raise RuntimeError(f"the prompts were not handed over as planned: {idle}, {cold}")
            rounds.append((alone["timings"], idle["timings"], cold["timings"], cold["kv_transfer"]))
    alones, idles, colds, transfers = zip(*rounds[1:], strict=True)  # Round 0 is warm-up.

    left = median(each["transfer"] for each in colds)
    in_flight = median(each["seconds"] for each in transfers)
    whole = median(each["prefill"] + each["transfer"] for each in idles)
    with_copies, without = (median(each["prefill"] for each in runs) for runs in (colds, alones))
    route = "{bytes:,} B over {transport}, lane {lane}".format(**transfers[0])
    name = f"Transfer hidden, {tokens} tokens"
    detail = f"{left * 1e3:.1f} ms left of {in_flight * 1e3:.1f} ms in flight; {route}"
    yield Figure(name, 100 * (1 - left / in_flight), "%", detail, least=TARGET_PERCENT)
    detail = f"which takes {whole * 1e3:.1f} ms"
    yield Figure("  of the transfer between idle workers", 100 * (1 - left / whole), "%", detail)
    detail = f"{with_copies * 1e3:.1f} ms with the transfer, {without * 1e3:.1f} ms without"
    yield Figure("  prefill slowed by", (with_copies - without) * 1e3, " ms", detail)


def _generate(url: str, prompt: list[int], count: int) -> Any:
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": count}
    body = {"input_ids": prompt, "sampling_params": params}
    return fetch_json(f"{url}/generate", body)["meta_info"]
