"""The standard workloads. Each is a function that generates groups of conversations.

A workload's docstring is shown to users as its description.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from random import Random

from baton_loadtest.words import WORDS

MAX_ARRIVALS = 100_000  # per run, because all prompts and outputs are held in memory


@dataclass(frozen=True)
class Turn:
    """One request of a conversation: its new words, and the length of its output."""

    words: tuple[str, ...]  # one token each
    output_tokens: int
    shared_tokens: int = 0  # how many of the first words an earlier request has sent

    @property
    def new_tokens(self) -> int:
        """The prompt tokens that a server must compute even with a perfect cache."""
        return max(1, len(self.words) - self.shared_tokens)


# Each turn's prompt is the earlier turns with their outputs, followed by its own words.
Conversation = tuple[Turn, ...]


@dataclass(frozen=True)
class ClientGroup:
    """Conversations that `concurrency` clients work through, from `delay` seconds into a run."""

    conversations: list[Conversation]
    concurrency: int
    delay: float = 0.0
    # If set, the first request's latency counts from `delay`, even if it is sent late.
    is_open_loop: bool = False
    # If set, the requests only load the server, and are left out of the latencies and the goodput.
    is_background: bool = False


Workload = Callable[[Random], list[ClientGroup]]


def turns_of(groups: Iterable[ClientGroup]) -> list[Turn]:
    """Returns all requests of the groups."""
    return [turn for group in groups for turns in group.conversations for turn in turns]


def random_words(rng: Random, count: int) -> tuple[str, ...]:
    """Returns `count` random words, which are one token each."""
    return tuple(rng.choices(WORDS, k=count))


def unrelated_requests(rng: Random, count: int, prompt: int, output: int) -> list[Conversation]:
    """Returns `count` single-turn conversations with the given prompt and output lengths."""
    return [(Turn(random_words(rng, prompt), output),) for _ in range(count)]


def single(rng: Random) -> list[ClientGroup]:
    """4 requests, one at a time, of 128 → 128 tokens."""
    return [ClientGroup(unrelated_requests(rng, 4, 128, 128), concurrency=1)]


def unique(rng: Random) -> list[ClientGroup]:
    """32 requests, 16 at once, of 256 → 64 tokens."""
    return [ClientGroup(unrelated_requests(rng, 32, 256, 64), concurrency=16)]


def shared(rng: Random) -> list[ClientGroup]:
    """64 requests, 16 at once: one of 4 prefixes of 1024 tokens, plus 32 → 32."""
    prefixes = [random_words(rng, 1024) for _ in range(4)]
    prompts = [prefixes[n % 4] + random_words(rng, 32) for n in range(64)]
    turns = [Turn(prompt, 32, shared_tokens=1024 * (n >= 4)) for n, prompt in enumerate(prompts)]
    return [ClientGroup([(turn,) for turn in turns], concurrency=16)]


def chat(rng: Random) -> list[ClientGroup]:
    """16 chats at once, of 4 turns: a common 256 tokens, the history, plus 64 → 32."""
    common = random_words(rng, 256)
    openings = common, (), (), ()
    chats = [
        tuple(Turn(start + random_words(rng, 64), 32, len(start) * (n > 0)) for start in openings)
        for n in range(16)
    ]
    return [ClientGroup(chats, concurrency=16)]


def mixed(rng: Random) -> list[ClientGroup]:
    """4 streams of 32 → 256 tokens; after 1 s, 3 prompts of 2048 → 1 in turn."""
    return [
        ClientGroup(unrelated_requests(rng, 4, 32, 256), concurrency=4),
        ClientGroup(unrelated_requests(rng, 3, 2048, 1), concurrency=1, delay=1.0),
    ]


def long(rng: Random) -> list[ClientGroup]:
    """2 requests at once, of 6000 → 32 tokens. It runs only if it is named."""
    return [ClientGroup(unrelated_requests(rng, 2, 6000, 32), concurrency=2)]


def behind(rng: Random) -> list[ClientGroup]:
    """A prompt of 20 → 8 tokens, 0.25 s behind an untimed one of 8000. It runs only if named."""
    return [
        ClientGroup(unrelated_requests(rng, 1, 8000, 1), concurrency=1, is_background=True),
        ClientGroup(unrelated_requests(rng, 1, 20, 8), concurrency=1, delay=0.25),
    ]


WORKLOADS: Mapping[str, Workload] = {
    workload.__name__: workload for workload in (single, unique, shared, chat, mixed, long, behind)
}
STANDARD = [name for name in WORKLOADS if name not in ("long", "behind")]
