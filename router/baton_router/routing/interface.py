"""The data that the API layer passes to routing, and the results that it gets back."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton_proto.v1.worker_pb2 import (
    FINISH_NONE,
    Finish,
    Grammar,
    Logprobs,
    Sampling,
    TransferStats,
)
from baton_router.routing.draft_history import DraftHistory


@dataclass(frozen=True)
class WorkerLimits:
    """The limits that a request must meet to run on any of the connected workers."""

    context_length: int  # for prompt plus output: the model's, or a KV pool's size if smaller
    vocab_size: int
    eos_tokens: tuple[int, ...]


class ForcedTokens(NamedTuple):
    """Tokens that replace all of a batch of output tokens but its first `num_kept`."""

    num_kept: int
    tokens: Sequence[int]


class OutputForcer(Protocol):
    """Watches an arriving output, and may force tokens into it, as a thinking budget does."""

    def push(self, tokens: list[int]) -> ForcedTokens | None:
        """Takes the next tokens. If it forces others, the workers continue from those."""


@dataclass(frozen=True)
class GenerationRequest:
    """A tokenized request for one output sequence, already checked against `WorkerLimits`.

    A *call* is one API request from a client. It has one generation for each prompt and sample.
    """

    tokens: NDArray[np.int32]  # the prompt
    sampling: Sampling
    max_tokens: int  # 0 computes and caches the prompt, and samples nothing
    cache_salt: str = ""
    session: str = ""  # A session's requests go to the same workers, which keep its latest KV.
    priority: int = 0  # Higher runs first, on workers with priority scheduling.
    prompt_logprobs_start: int = 0  # If not 0, prompt logprobs are returned from this position on.
    grammar: Grammar | None = None
    # The tokens that the grammar forces at the start of the output: fewer than `max_tokens`.
    forced_prefix: tuple[int, ...] = ()
    forcer: OutputForcer | None = None  # It has state, so each sample needs its own.
    force_handoff: bool = False  # places it as `--disaggregate always` would
    client_request_id: str = ""  # the id that the client knows, which every process logs
    call_id: str = ""  # shared by all generations of the call
    call_size: int = 1  # the number of generations in the call
    namespace: str = ""  # of the caller's API key; `cache_salt` and `session` begin with it


@dataclass(slots=True)
class GenerationOutput:
    """The output of a generation since it was last read."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if requested
    finish: Finish = FINISH_NONE  # FINISH_STOP or FINISH_LENGTH in the last output


class GenerationTimings(NamedTuple):
    """The seconds that a generation has spent in each stage. They add up to its total time."""

    queued: float
    prefill: float
    transfer: float  # from the first token until the decode worker had the prompt's KV
    decode: float


@dataclass
class GenerationStats:
    """Where a generation ran and what happened to it, for `meta_info` and the metrics."""

    prefill_worker: str
    # The worker that was chosen to decode, even if the output ended before it ran a step. It equals
    # `prefill_worker` if one worker does both. It is None if none was chosen, because a worker with
    # the prefill role got a request for at most one token.
    decode_worker: str | None
    cached_tokens: int = 0
    host_tokens: int = 0  # the part of `cached_tokens` that came from host memory
    storage_tokens: int = 0  # the part that came from storage
    transfer: TransferStats | None = None  # of the first handoff
    # Every handoff, with the seconds from the prefill worker's token until decode had the KV.
    handoffs: list[tuple[TransferStats, float]] = field(default_factory=list)
    num_preemptions: int = 0
    num_failovers: int = 0  # how often it failed over to other workers
    was_taken_over: bool = False  # whether a decode worker took it from a prefill queue
    forced_positions: list[int] = field(default_factory=list)  # of jump-forward output tokens
    counters: Counter[str] = field(default_factory=Counter)  # the sum of `RequestOutput.stats`
    drafts: DraftHistory | None = None  # set once a worker with a drafter has decoded for it
    prefill_dp_rank: int | None = None  # None unless the worker has several DP groups
    decode_dp_rank: int | None = None
    prefill_role: str = ""  # the role of the worker that gave the first token

    @property
    def cached_by_tier(self) -> dict[str, int]:
        """`cached_tokens`, divided by the cache tier that held them."""
        device = self.cached_tokens - self.host_tokens - self.storage_tokens
        return {"device": device, "host": self.host_tokens, "storage": self.storage_tokens}

    def num_forced_before(self, position: int) -> int:
        """Returns how many output tokens before `position` the grammar forced."""
        return bisect_left(self.forced_positions, position)

    def speculation_details(self, length: int) -> dict[str, Any]:
        """Returns SGLang's `spec_*` fields for the output's first `length` tokens, if they apply.

        Every decode step verifies drafts in SGLang. `spec_verify_ct` therefore counts all decode
        steps, so that the accepted length is not flattered by leaving out those without drafts.
        """
        if not self.drafts:
            return {}
        proposed, accepted = self.drafts.totals(length)
        num_sampled = length - self.num_forced_before(length)
        if (num_steps := num_sampled - accepted - 1) <= 0:  # The prompt's step gave the first one.
            return {}
        return {
            "spec_accept_length": num_sampled / num_steps,
            "spec_accept_rate": accepted / max(1, proposed),
            "spec_verify_ct": num_steps,
            "spec_num_proposed_drafts": proposed,
            "spec_num_correct_drafts": accepted,
        }
