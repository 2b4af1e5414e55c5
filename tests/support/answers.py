"""Asking a real cluster, and judging its answers."""

import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from random import Random

import aiohttp


def words(count, seed, vocabulary=384):
    return Random(seed).choices(range(3, vocabulary), k=count)


def check(oracle, prompt, reply, *, greedy=True):
    """Returns the `meta_info` of a `/generate` reply that matches transformers."""
    meta = reply["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    oracle.assert_matches(prompt, reply["output_ids"], logprobs, greedy=greedy)
    return meta


def ask(cluster, oracle, prompt, max_new_tokens=8):
    reply = cluster.generate(prompt, max_new_tokens=max_new_tokens)
    assert len(reply["output_ids"]) == max_new_tokens
    return check(oracle, prompt, reply)


def ask_together(cluster, oracle, prompts, max_new_tokens, at_once=None):
    with ThreadPoolExecutor(at_once or len(prompts)) as pool:
        replies = list(
            pool.map(lambda p: cluster.generate(p, max_new_tokens=max_new_tokens), prompts)
        )
    assert {len(reply["output_ids"]) for reply in replies} == {max_new_tokens}
    return [check(oracle, *pair) for pair in zip(prompts, replies, strict=True)]


async def generate(cluster, prompt, max_new_tokens):
    """Like `Cluster.generate`, but cancelling it hangs up."""
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": max_new_tokens}
    body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
    async with aiohttp.request("POST", f"{cluster.url}/generate", json=body) as reply:
        return await reply.json()


def metric(worker, name):
    """One unlabelled value from the `/metrics` of an entry of `/workers`."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{worker['http_port']}/metrics") as reply:
        return float(re.search(rf"^{name} (\S+)$", reply.read().decode(), re.MULTILINE)[1])
