"""A request as the scheduler sees it: its tokens, its progress and its lifecycle."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, Self

import numpy as np

from baton.cache.block_table import BlockTable
from baton.cache.draft_kv import DraftKVMap
from baton.cache.manager import Reservation
from baton.cache.pool import Ints
from baton.cache.sessions import SessionKey
from baton.scheduler.plan import DraftMatcher
from baton_common.step_cost import StepCost
from baton_proto.prefix import Hashes, prefix_hashes
from baton_proto.v1.worker_pb2 import Peer, Sampling, Submit


class RequestKind(Enum):
    """What a request is for."""

    GENERATE = auto()  # a router has submitted it, and receives its outputs
    # It only pulls a peer's cached prefix into the local radix tree, for a request that is about to
    # arrive. It queues for pages as any request does, but runs in no step and has no outputs.
    PREFIX_FETCH = auto()


class RequestStatus(Enum):
    """Where a request is in its lifecycle. Only the `Scheduler` changes it."""

    NEW = auto()  # not yet given to the scheduler
    WAITING = auto()  # in the waiting queue, without pages; a preempted request returns here
    PULLING = auto()  # has pages and a `req_index`, and its prompt's KV is coming from a peer
    # It has pages and a `req_index`. A decode request may still be waiting for `StartDecode`, and
    # then joins no step (see `is_runnable`).
    RUNNING = auto()
    HELD = auto()  # has finished its prefill, and keeps its pages for a decode worker to pull
    FINISHED = auto()  # completed, failed or aborted


TRANSITIONS = {
    RequestStatus.NEW: {RequestStatus.WAITING},
    RequestStatus.WAITING: {RequestStatus.PULLING, RequestStatus.RUNNING, RequestStatus.FINISHED},
    RequestStatus.PULLING: {RequestStatus.RUNNING, RequestStatus.WAITING, RequestStatus.FINISHED},
    RequestStatus.RUNNING: {RequestStatus.WAITING, RequestStatus.HELD, RequestStatus.FINISHED},
    RequestStatus.HELD: {RequestStatus.FINISHED},
    RequestStatus.FINISHED: set(),
}


class GrammarMatcher(DraftMatcher, Protocol):
    """Tracks one request's position in its grammar, which depends only on the output tokens."""

    jump_forward: bool  # whether tokens that the grammar forces are appended without sampling

    def close(self) -> None:
        """Drops the work that has not started, because the request has finished."""


class ChunkSizer(Protocol):
    """Ends one prompt's chunks earlier than the step's budget would, when no other prompt waits."""

    def max_tokens(self, cost: StepCost, start: int, end: int) -> int:
        """Returns how many of the remaining positions the next step computes, at least one."""


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """One sequence on a worker. Create it with `from_submit` or `prefix_fetch`.

    Prefill and decode are not separate phases. Each step advances `scheduled_end` toward
    `num_tokens`, and `committed_end` follows when the step is committed.
    """

    kind: RequestKind
    id: str  # the attempt id, which is the key wherever the worker looks a request up
    client_request_id: str  # the client's id of the request; `request_id` in the logs
    call_id: str  # shared by all requests of one API call
    router_id: int | None = None  # the router stream that receives the outputs
    cache_salt: str
    priority: int
    session: SessionKey | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    max_tokens: int = 0
    # A request that was in a failed step runs alone until it has sampled this many more tokens.
    solo_tokens: int = 0
    chunk_sizer: ChunkSizer | None = None

    # Disaggregation. A decode request runs once `pull_source` and `awaits_first_token` are cleared.
    hold_kv: bool = False  # whether it becomes HELD after its last token
    pull_source: Peer | None = None  # the peer with the prompt's KV; None once the pull has ended
    awaits_first_token: bool = False  # whether the router has yet to send `StartDecode`

    # Tokens. The prompt may end with output from an earlier attempt, or forced by the grammar.
    token_buffer: Ints  # the prompt, followed by room for `max_tokens`; only ever appended to
    num_prompt_tokens: int
    output_start: int  # where the client's output starts, for penalties and grammars
    # The positions whose logits are still needed for prompt logprobs.
    prompt_logprob_positions: range = range(0)
    prompt_hashes: Hashes = field(init=False)  # of each prefix of the prompt
    max_kv_len: int = field(init=False)  # the most positions with KV: all but the last output token

    # Progress.
    status: RequestStatus = RequestStatus.NEW
    num_tokens: int = field(init=False)  # the known tokens: the prompt and the output so far
    num_inflight_tokens: int = 0  # the most tokens that the steps in flight may yield
    # The position up to which it will have KV once those steps are done, if they accept all their
    # drafts. This is what vLLM calls `num_computed_tokens`.
    scheduled_end: int = 0
    # The position up to which it has committed KV. Positions that were pulled, or copied from a
    # cached page, count only after the request's next commit.
    committed_end: int = 0
    arrival_index: int = 0  # how many requests reached the scheduler before it
    arrival_time: float = 0  # on the scheduler's own time, which `prefill_policy.py` describes
    turn: int = 0  # how many requests of its call had pages when it was admitted
    was_admitted: bool = False
    num_preemptions: int = 0

    # What it has while it is admitted.
    req_index: int = -1  # its index in the runner's per-request tables, while PULLING or RUNNING
    block_table: BlockTable | None = None
    # It has two uses. It tells the pull which positions are missing. It also stays set until the
    # request's next commit, as a flag for "has not run since its pull, so may lack some KV".
    pull_reservation: Reservation | None = None
    # The draft model's KV as last reported, if the cache's `DraftKVMap` has not been told of it.
    unmarked_draft_kv: range | None = None

    # The prefix cache's bookkeeping.
    num_tokens_in_tree: int = 0  # positions that it has found in the radix tree, or tried to insert
    num_tokens_counted: int | None = None  # positions whose use the eviction policy has counted
    snapshot_positions: list[int] = field(default_factory=list)  # yet to be saved, ascending
    # The length of its cached prefix on arrival: on the device alone, with the host tier too, and
    # with storage as well. [100, 300, 300] means that the host adds 200 tokens, and storage none.
    tier_match_lengths: list[int] = field(default_factory=lambda: [0, 0, 0])

    # What the runner knows, so that a plan carries only the changes.
    is_known_to_runner: bool = False  # whether a plan has had its `NewRequest` since its admission
    unsent_tokens: list[int] = field(default_factory=list)
    sent_table_version: int = -1

    # Structured output.
    matcher: GrammarMatcher | None = None
    mask: Ints | None = None  # the allowed next tokens, or None while the matcher computes them
    mask_backoff_until: int = 0  # no step waits for its masks until it has this many tokens
    num_late_masks: int = 0  # each recent late mask doubles the next backoff
    # If a mask arrives too late, the sampled token is dropped and its position is computed again,
    # which is a *rewind*. A recurrent state cannot be rewound, because the step has advanced it.
    can_rewind: bool = True

    def __post_init__(self) -> None:
        self.num_tokens = self.num_prompt_tokens
        self.prompt_hashes = prefix_hashes(self.prompt_tokens, self.cache_salt)
        self.max_kv_len = self.num_prompt_tokens + max(0, self.max_tokens - 1)

    @classmethod
    def from_submit(cls, id: str, router_id: int, submit: Submit) -> Self:
        """Creates the request that a router has submitted."""
        prompt = np.frombuffer(submit.tokens, "<i4")
        tokens = np.empty(len(prompt) + submit.max_tokens, np.int32)
        tokens[: len(prompt)] = prompt
        sampling = Sampling()  # a copy, which does not keep the router's whole message alive
        sampling.CopyFrom(submit.sampling)
        output_start = len(prompt) - submit.num_prior_output_tokens
        logprobs_start = submit.prompt_logprobs_start or output_start
        return cls(
            kind=RequestKind.GENERATE,
            id=id,
            client_request_id=submit.client_request_id,
            call_id=submit.call_id or id,
            router_id=router_id,
            cache_salt=submit.cache_salt,
            priority=submit.priority,
            session=(router_id, submit.session) if submit.session else None,
            sampling=sampling,
            stop_tokens=frozenset(sampling.stop_tokens),
            max_tokens=submit.max_tokens,
            solo_tokens=submit.solo_tokens,
            hold_kv=submit.hold_kv,
            pull_source=submit.prefill_peer if submit.HasField("prefill_peer") else None,
            awaits_first_token=submit.HasField("prefill_peer"),
            token_buffer=tokens,
            num_prompt_tokens=len(prompt),
            output_start=output_start,
            prompt_logprob_positions=range(logprobs_start - 1, output_start - 1),
        )

    @classmethod
    def prefix_fetch(cls, request: "Request", source: Peer, num_tokens: int) -> Self:
        """Creates a fetch of the first `num_tokens` of `request`'s prompt from `source`."""
        return cls(
            kind=RequestKind.PREFIX_FETCH,
            id=f"{request.id}/prefix",
            client_request_id=request.client_request_id,
            call_id=request.call_id,
            cache_salt=request.cache_salt,
            priority=request.priority,
            pull_source=source,
            token_buffer=request.token_buffer[:num_tokens],
            num_prompt_tokens=num_tokens,
            output_start=num_tokens,
        )

    @property
    def prompt_tokens(self) -> Ints:
        return self.token_buffer[: self.num_prompt_tokens]

    @property
    def output_tokens(self) -> Ints:
        return self.token_buffer[self.output_start : self.num_tokens]

    @property
    def reusable_tokens(self) -> Ints:
        """The prefix that may come from the cache: up to the first position that needs logits."""
        if self.pull_source:
            return self.prompt_tokens
        positions = self.prompt_logprob_positions
        return self.token_buffer[: positions.start if positions else self.num_tokens - 1]

    @property
    def is_prefix_fetch(self) -> bool:
        return self.kind is RequestKind.PREFIX_FETCH

    @property
    def is_runnable(self) -> bool:
        """Whether it waits neither for a pull nor for the router's `StartDecode`."""
        return self.pull_source is None and not self.awaits_first_token

    @property
    def is_streaming(self) -> bool:
        """Whether its client has had a token, or is about to, and waits here for the next."""
        if self.pull_source or self.awaits_first_token:
            return not self.is_prefix_fetch
        return self.num_prompt_tokens <= self.scheduled_end < self.max_kv_len

    @property
    def needs_prefill(self) -> bool:
        """Whether it can run, and has more than one known token to compute."""
        return self.num_tokens - self.scheduled_end > 1 and self.is_runnable

    @property
    def is_worth_waiting_for_mask(self) -> bool:
        """Whether a step may wait for its grammar mask. After a late mask, none does for a time."""
        return self.num_tokens >= self.mask_backoff_until

    @property
    def lacks_mask(self) -> bool:
        """Whether it cannot sample in the step being planned, for lack of a grammar mask."""
        if not self.matcher:
            return False
        if self.num_inflight_tokens:
            return not (self.can_rewind and self.is_worth_waiting_for_mask)
        return self.mask is None

    def set_status(self, status: RequestStatus) -> None:
        assert status in TRANSITIONS[self.status], f"{self.status} cannot become {status}"
        self.status = status

    def split_hit_by_tier(self, num_cached_tokens: int) -> tuple[int, int]:
        """Returns how many tokens of a cache hit came from the host tier, and from storage.

        Tokens that were cached after the request arrived count as the device's.
        """
        device, host, storage = (min(num_cached_tokens, n) for n in self.tier_match_lengths)
        return host - device, storage - host

    def has_prompt(self, tokens: Ints, cache_salt: str) -> bool:
        return cache_salt == self.cache_salt and np.array_equal(tokens, self.prompt_tokens)

    def shares_prefix(self, other: "Request", n: int) -> bool:
        """Returns whether both prompts start with the same `n` tokens, under the same salt."""
        is_in_both = n <= min(self.num_prompt_tokens, other.num_prompt_tokens)
        return is_in_both and self.prompt_hashes[n - 1] == other.prompt_hashes[n - 1]

    def mark_draft_kv(self, flags: DraftKVMap, table: BlockTable) -> None:
        """Brings the flags of its pages up to date. That is too slow to do after every step."""
        if positions := self.unmarked_draft_kv:
            flags.mark_valid(table.page_ranges(positions.stop), positions)
            self.unmarked_draft_kv = None

    def append(self, token: int) -> None:
        self.token_buffer[self.num_tokens] = token
        self.num_tokens += 1
        self.unsent_tokens.append(token)

    def start_decode(self, tokens: Sequence[int]) -> None:
        """Appends the first output token, which the prefill worker sampled."""
        for token in tokens:
            self.append(token)
        self.awaits_first_token = False
