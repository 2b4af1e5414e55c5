"""The `Proposer` of `NGRAM`, which drafts by copying from earlier text.

Each request follows one *match*: a place in its own tokens, or in an earlier answer, that is
preceded by the request's latest tokens. What comes after that place is the draft. Every new token
shows whether the match was right, so the chances are learned even while nothing is verified.
"""

from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul

from baton.scheduler.plan import is_allowed
from baton.scheduler.proposer import Proposal
from baton.scheduler.request import Request
from baton.speculative.ngram_index import (
    MAX_INDEXED_TOKENS,
    MAX_MATCH,
    SEPARATOR,
    AnswerIndexes,
    NgramIndex,
    Tokens,
    match_length,
)
from baton_common.cache_namespace import in_namespace
from baton_common.settings import WorkerSettings

# The requests' indexes have room for this many tokens together. Any further one has little room.
MAX_REQUEST_TOKENS, MIN_INDEXED_TOKENS = 2**22, 2**11

# Where a match was found: in the request's own tokens, in an earlier answer, or just behind the
# place where the request stopped copying.
_OWN, _ANSWER, _RESUMED = _ORIGINS = range(3)
_TRUSTED_LENGTH = 4  # A match of this length is followed without a search for a better one.
_MIN_COPY = 4  # When a match of this length ends, the request is expected to resume it.
_MAX_INSERTED, _MAX_DELETED = 32, 32  # the tokens of an edit after which a match is resumed
_RESUME_BONUS = 1  # A resumed match is preferred to one that is up to this much longer.

# A request's *record* is the share of its recent tokens that its matches predicted.
_RECORD_DECAY, _FIRST_RECORD, _RECORD_LEVELS = 0.95, 0.3, (0.2, 0.45, 0.7)
# Matches share a rate if they have the same origin, level of record, and class of length.
_CLASS_STARTS = (0, 1, 2, 3, 4, 6, 9, 16, 32, 64)
_MAX_LENGTH = _CLASS_STARTS[-1]
_CLASSES = [bisect(_CLASS_STARTS, length) - 1 for length in range(2 * _MAX_LENGTH + 1)]
_PRIOR_TRIALS, _MAX_TRIALS = 16, 400  # the weights of a rate's first guess, and of all its past


class _Rates:
    """How often one kind of match has predicted the next token, by the match's length."""

    __slots__ = ("_rates", "_trials")

    def __init__(self, origin: int, level: int) -> None:
        # The first guesses were fitted to a small chat model's edits, code and prose.
        extra = 0.15 * level + (0.3 if origin == _RESUMED else -0.5)
        classes = pairwise([*_CLASS_STARTS, 2 * _MAX_LENGTH])
        lengths = [max(0, (start + end - 1) / 2 + extra) for start, end in classes]
        self._rates = [length / (length + 2) for length in lengths]
        self._trials = [_PRIOR_TRIALS] * len(_CLASS_STARTS)

    def chances(self, length: int, count: int) -> list[float]:
        """Returns the chances of `count` drafts. Each accepted one makes the match longer."""
        rates = map(self._rates.__getitem__, _CLASSES[length : length + count])
        return list(accumulate(rates, mul))

    def add(self, length: int, is_right: bool) -> None:
        index = _CLASSES[length]
        if (trials := self._trials[index]) < _MAX_TRIALS:
            self._trials[index] += 1
        self._rates[index] += (is_right - self._rates[index]) / trials


@dataclass(slots=True)
class _Match:
    """A place whose preceding `length` tokens equal the request's latest ones."""

    tokens: Tokens
    position: int
    length: int  # up to `_MAX_LENGTH`
    rates: _Rates


@dataclass(slots=True)
class _State:
    """What the proposer knows of one request."""

    index: NgramIndex
    capacity: int  # its share of `MAX_REQUEST_TOKENS`
    num_tokens: int = 0  # that the index has been given
    record: float = _FIRST_RECORD
    match: _Match | None = None
    last_copy: _Match | None = None  # a long match, left at the token that it got wrong
    last_copy_end: int = 0  # the request's position of that token


class NgramProposer:
    """Proposes what followed the best earlier occurrence of each request's latest tokens."""

    model_share = 0.0

    def __init__(self, settings: WorkerSettings) -> None:
        self.answers = AnswerIndexes()
        self._keeps_answers = not settings.disable_radix_cache
        self._states: dict[Request, _State] = {}
        self._free_tokens = MAX_REQUEST_TOKENS
        levels = range(len(_RECORD_LEVELS) + 1)
        self._rates = [[_Rates(origin, level) for origin in _ORIGINS] for level in levels]

    def propose(self, request: Request, max_tokens: int) -> Proposal | None:
        state = self._states.get(request) or self._start(request)
        if state.num_tokens < request.num_tokens:
            self._advance(state, request)
        if not (match := state.match):
            return None
        drafts = match.tokens[match.position : match.position + max_tokens].tolist()
        if match.tokens is state.index.tokens:
            if len(drafts) < max_tokens:  # The match runs into its own drafts, and so repeats.
                drafts = (drafts * max_tokens)[:max_tokens]
        elif SEPARATOR in drafts:
            del drafts[drafts.index(SEPARATOR) :]
        if not drafts or (request.mask is not None and not is_allowed(request.mask, drafts[0])):
            return None
        return Proposal(match.rates.chances(match.length, len(drafts)), drafts)

    def on_verified(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        """Does nothing, because the request's tokens tell the same, and more."""

    def on_finished(self, request: Request) -> None:
        if state := self._states.pop(request, None):
            self._free_tokens += state.capacity
        if self._keeps_answers and request.num_tokens > request.num_prompt_tokens + 1:
            # The end of the prompt lets a later request match the answer from its first token.
            start = max(0, request.output_start - MAX_MATCH)
            self.answers.add(request.cache_salt, request.token_buffer[start : request.num_tokens])

    def flush(self, namespace: str | None) -> None:
        self.answers.flush(namespace)
        for request, state in self._states.items():
            if in_namespace(request.cache_salt, namespace):
                state.match = state.last_copy = None

    def _start(self, request: Request) -> _State:
        room = min(MAX_INDEXED_TOKENS, max(self._free_tokens, MIN_INDEXED_TOKENS))
        capacity = min(len(request.token_buffer), room)
        self._free_tokens -= capacity
        state = self._states[request] = _State(NgramIndex(capacity), capacity)
        return state

    def _advance(self, state: _State, request: Request) -> None:
        """Takes in the request's new tokens, and chooses the match to follow after them."""
        new_tokens = request.token_buffer[state.num_tokens : request.num_tokens]
        text = state.index.tokens
        state.index.extend(new_tokens)
        # The match is dropped if the index has moved, or if following it would take long.
        if state.index.tokens is not text or len(new_tokens) > 2 * _MAX_LENGTH:
            state.match = state.last_copy = None
        elif state.match:
            self._follow(state, state.match, text[-len(new_tokens) :])
        else:
            state.record *= _RECORD_DECAY
        state.num_tokens = request.num_tokens
        if not state.match or state.match.length < _TRUSTED_LENGTH:
            self._search(state, request.cache_salt)

    def _follow(self, state: _State, match: _Match, new_tokens: Tokens) -> None:
        """Moves the match over the tokens that it predicted, and ends it at any other."""
        for offset, token in enumerate(new_tokens):
            is_right = match.tokens[match.position] == token
            match.rates.add(match.length, is_right)
            state.record = _RECORD_DECAY * state.record + (1 - _RECORD_DECAY) * is_right
            if not is_right:
                state.match = None
                if match.length >= _MIN_COPY:
                    state.last_copy, state.last_copy_end = match, state.num_tokens + offset
                return
            match.position += 1
            match.length += match.length < _MAX_LENGTH

    def _search(self, state: _State, salt: str) -> None:
        """Replaces the request's match if there is a better one."""
        tokens = text = state.index.tokens
        origin, (position, length) = _OWN, state.index.find(text)
        if answers := self.answers.by_salt.get(salt):
            found = answers.find(text)
            if found[1] > length:
                origin, tokens, (position, length) = _ANSWER, answers.tokens, found
        num_inserted = state.num_tokens - state.last_copy_end
        if (copy := state.last_copy) and num_inserted <= _MAX_INSERTED:
            found = _resume(copy, num_inserted, text)
            if found[0] and found[1] + _RESUME_BONUS >= length:
                origin, tokens, (position, length) = _RESUMED, copy.tokens, found
        if position and not (state.match and state.match.length >= length):
            rates = self._rates[bisect(_RECORD_LEVELS, state.record)][origin]
            state.match = _Match(tokens, position, length, rates)


def _resume(copy: _Match, num_inserted: int, text: Tokens) -> tuple[int, int]:
    """Returns the position and the length of a match that resumes a copy, or zeros."""
    tokens, start = copy.tokens, copy.position
    nearby = tokens[start : min(start + _MAX_DELETED, len(tokens) - 1)]
    if text[-1] in nearby:
        position = start + nearby.index(text[-1]) + 1
        return position, match_length(tokens, position, text)
    # One token has probably taken the place of another.
    return (start + 1, 0) if num_inserted == 1 and nearby else (0, 0)
