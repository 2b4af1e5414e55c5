"""The standard workloads, as scripts of requests that say nothing of how they are sent."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from baton_loadtest.words import WORDS


@dataclass(frozen=True)
class Turn:
    words: tuple[str, ...]  # one token each
    output_tokens: int


# Each turn's prompt is the turns before it, with their answers, and then its own words.
Conversation = tuple[Turn, ...]


@dataclass(frozen=True)
class Group:
    """Conversations taken in order by `at_once` clients, from `delay` seconds into the run."""

    conversations: list[Conversation]
    at_once: int
    delay: float = 0.0
    is_planned: bool = False  # its first request's latency counts from `delay`, however late sent


Workload = Callable[[random.Random], list[Group]]


def words(rng: random.Random, count: int) -> tuple[str, ...]:
    return tuple(rng.choices(WORDS, k=count))


def unrelated(rng: random.Random, count: int, prompt: int, output: int) -> list[Conversation]:
    return [(Turn(words(rng, prompt), output),) for _ in range(count)]


def single(rng: random.Random) -> list[Group]:
    """4 requests, one at a time, of 128 → 128 tokens."""
    return [Group(unrelated(rng, 4, 128, 128), at_once=1)]


def unique(rng: random.Random) -> list[Group]:
    """32 requests, 16 at once, of 256 → 64 tokens."""
    return [Group(unrelated(rng, 32, 256, 64), at_once=16)]


def shared(rng: random.Random) -> list[Group]:
    """64 requests, 16 at once: one of 4 prefixes of 1024 tokens, plus 32 → 32."""
    prefixes = [words(rng, 1024) for _ in range(4)]
    return [Group([(Turn(prefixes[n % 4] + words(rng, 32), 32),) for n in range(64)], at_once=16)]


def chat(rng: random.Random) -> list[Group]:
    """16 chats at once, of 4 turns: a common 256 tokens, the history, plus 64 → 32."""
    common = words(rng, 256)
    chats = [
        tuple(Turn(opening + words(rng, 64), 32) for opening in (common, (), (), ()))
        for _ in range(16)
    ]
    return [Group(chats, at_once=16)]


def mixed(rng: random.Random) -> list[Group]:
    """4 streams of 32 → 256 tokens; after 1 s, 3 prompts of 2048 → 1 in turn."""
    return [
        Group(unrelated(rng, 4, 32, 256), at_once=4),
        Group(unrelated(rng, 3, 2048, 1), at_once=1, delay=1.0),
    ]


def long(rng: random.Random) -> list[Group]:
    """2 requests at once, of 6000 → 32 tokens. It runs only if it is named."""
    return [Group(unrelated(rng, 2, 6000, 32), at_once=2)]


WORKLOADS: Mapping[str, Workload] = {
    workload.__name__: workload for workload in (single, unique, shared, chat, mixed, long)
}
STANDARD = [name for name in WORKLOADS if name != "long"]
