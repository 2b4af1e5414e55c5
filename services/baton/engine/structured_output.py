"""Computes grammar masks for structured output with llguidance, on threads beside the event loop.

llguidance releases the GIL only while it compiles, computes a mask or runs a batch on an executor.
This module is arranged so that every slow call is one of those:

- A mask is computed before the forced tokens are read, which is then quick.
- A token that may be slow to consume goes through an executor.
- The masks of many requests with one cheap grammar go through an executor as one batch, which
  releases the GIL only once. A batch never mixes grammars, so a slow one delays no other.
"""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from time import monotonic, sleep, thread_time
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from baton.cache.pool import Ints
from baton.engine.grammar_threads import (
    CHEAP_SECONDS,
    GrammarTask,
    GrammarTasks,
    GrammarThread,
    GrammarThreadPool,
)
from baton.scheduler.events import MaskRequest, MaskResult, MasksReady
from baton.scheduler.plan import is_allowed
from baton.scheduler.request import GrammarMatcher, Request
from baton_common.grammar import (
    GrammarError,
    check_matcher,
    compile_grammar,
    consume_forced_tokens,
    load_grammar_tokenizer,
)
from baton_proto.v1.worker_pb2 import Grammar

log = logging.getLogger(__name__)

# The CPU budget of one API call on one worker: an allowance for each token, and a reserve for the
# tokens that take more. A JSON schema uses about a thousandth of it.
BUDGET_SECONDS_PER_TOKEN, BUDGET_RESERVE_SECONDS = 0.05, 5.0
# The reserve for the masks of a call's drafts, whose allowance for each token is `CHEAP_SECONDS`.
# A call whose masks a step has given up on is this much in debt, and so has no drafts for a while.
_DRAFT_RESERVE_SECONDS = 0.1
# No step waits for a grammar whose latest tokens each took more CPU time than this.
_SLOW_SECONDS = 0.01
# The cache of compiled grammars is measured in characters of source. A small grammar counts as
# 16 KiB, so the cache holds at most 256.
_CACHE_SIZE, _MIN_ENTRY_SIZE = 4 << 20, 16 << 10
# A batch is sized to take about this long. The limit on its size bounds the harm of a bad estimate.
_BATCH_SECONDS, _MAX_BATCH_SIZE = 0.005, 256
# If a grammar takes longer than this to compile, any of its tokens may be slow to consume.
_LARGE_GRAMMAR_SECONDS = 0.03
# The work limit of one `consume_forced_tokens`. It allows about 90 tokens, and a longer forced text
# takes several steps.
_JUMP_FORWARD_WORK = 4096
# Replaying a long output holds the GIL, so that work is done in slices with a pause after each.
_SLICE_SECONDS, _PAUSE_SECONDS = 0.001, 0.0001

_Batch = list[tuple[Request, "_Matcher"]]


class LLGuidanceBackend:
    """The `GrammarBackend` for one model's tokenizer."""

    def __init__(
        self, folder: Path, vocab_size: int, eos_tokens: Sequence[int], num_threads: int
    ) -> None:
        self._tokenizer: LLTokenizer | str  # a string is the reason why it could not be loaded
        try:
            self._tokenizer = load_grammar_tokenizer(folder, vocab_size, eos_tokens)
        except GrammarError as error:
            log.warning("requests with a grammar will be refused: %s", error)
            self._tokenizer = str(error)
        self._eos_tokens = eos_tokens
        self._grammars: LRUCache[str, _SharedGrammar] = LRUCache(_CACHE_SIZE, _entry_size)
        self._budgets: WeakValueDictionary[str, _CpuBudget] = WeakValueDictionary()  # by call id
        self._threads = GrammarThreadPool(num_threads)
        # The grammar threads also change `_awaited` and `_results`, using only atomic operations.
        self._awaited: set[_Matcher] = set()
        self._results: deque[tuple[Request, MaskResult]] = deque()
        self._on_ready: Callable[[MasksReady], None] = lambda event: None

    async def create_matcher(
        self, request: Request, grammar: Grammar
    ) -> tuple[GrammarMatcher, Ints]:
        shared = self._get_shared_grammar(grammar)
        budget = self._budgets.setdefault(request.call_id, _CpuBudget())
        matcher = _Matcher(shared, grammar, request, budget, self._threads, self._on_matcher_closed)
        loop = asyncio.get_running_loop()
        first_result: asyncio.Future[MaskResult] = loop.create_future()

        def finish(result: MaskResult) -> None:
            if not first_result.cancelled():
                first_result.set_result(result)

        def task(thread: GrammarThread) -> bool:
            if first_result.cancelled():
                return True
            is_done = shared.advance([matcher], thread)
            if matcher.result:
                _call_on_loop(loop, partial(finish, matcher.result))
            return is_done

        self._threads.submit([(shared.tasks, task, False)])
        result = await first_result
        if result.bits is None:
            raise GrammarError(result.error)
        return matcher, result.bits

    def submit(
        self, mask_requests: Sequence[MaskRequest], on_ready: Callable[[MasksReady], None]
    ) -> None:
        self._on_ready, loop = on_ready, asyncio.get_running_loop()
        groups: dict[tuple[_SharedGrammar, bool], _Batch] = defaultdict(list)
        for each in mask_requests:
            matcher = each.request.matcher
            assert isinstance(matcher, _Matcher)
            if matcher.is_closed:
                continue
            if each.is_awaited:
                self._awaited.add(matcher)
            matcher.set_output(each.output_tokens, each.max_forced_tokens)
            groups[matcher.grammar, each.is_awaited].append((each.request, matcher))
        tasks: list[tuple[GrammarTasks, GrammarTask, bool]] = []
        for (grammar, is_awaited), group in groups.items():
            size = grammar.batch_size
            for start in range(0, len(group), size):
                task = partial(self._run_batch, grammar, group[start : start + size], loop)
                tasks.append((grammar.tasks, task, is_awaited))
        self._threads.submit(tasks)

    def stop_waiting(self) -> None:
        for matcher in list(self._awaited):
            if not matcher.grammar.was_late:
                matcher.grammar.was_late = True
                log.info("a grammar's mask was late, so steps will not wait for it for a while")
        self._awaited.clear()
        self._threads.stop_waiting()
        self._deliver_results()

    def _get_shared_grammar(self, grammar: Grammar) -> "_SharedGrammar":
        if isinstance(tokenizer := self._tokenizer, str):
            raise GrammarError(tokenizer)
        shared = self._grammars.get(grammar.source)
        if shared is None or shared.has_failed:
            shared = _SharedGrammar(tokenizer, grammar, self._eos_tokens)
            self._grammars[shared.source] = shared
        return shared

    def _run_batch(
        self,
        grammar: "_SharedGrammar",
        batch: _Batch,
        loop: asyncio.AbstractEventLoop,
        thread: GrammarThread,
    ) -> bool:
        """Advances a batch of matchers on a grammar thread, and returns whether all are done.

        Results are held until no awaited matcher remains, so that one step gets them all.
        """
        if not grammar.advance([matcher for _, matcher in batch if not matcher.is_closed], thread):
            return False
        for request, matcher in batch:
            # This comes first, because a delivered result may make the matcher awaited again.
            self._awaited.discard(matcher)
            if matcher.result:
                self._results.append((request, matcher.result))
        if not self._awaited:
            _call_on_loop(loop, self._deliver_results)
        return True

    def _on_matcher_closed(self, matcher: "_Matcher") -> None:
        if matcher in self._awaited:
            self._awaited.discard(matcher)
            if not self._awaited:
                asyncio.get_running_loop().call_soon(self._deliver_results)

    def _deliver_results(self) -> None:
        if results := [self._results.popleft() for _ in range(len(self._results))]:
            self._on_ready(MasksReady(results))


class _SharedGrammar:
    """A grammar that all its requests share. The first task to run compiles it."""

    def __init__(self, tokenizer: LLTokenizer, grammar: Grammar, eos_tokens: Sequence[int]) -> None:
        self.source, self.eos_tokens = grammar.source, eos_tokens
        self.tasks = GrammarTasks(grammar.compile_seconds, is_compiled=False)
        self.was_late = False  # a late mask is logged only once for each grammar
        # A failure in one request may leave the shared lexer unusable, so new requests recompile.
        self.has_failed = False
        self._tokenizer = tokenizer
        # The compiled grammar, or a string that says why there is none.
        self._compiled: LLMatcher | str = "the grammar has not been compiled"
        self._consumes_slowly = False

    @property
    def is_cheap(self) -> bool:
        return self.tasks.cost <= CHEAP_SECONDS and not self._consumes_slowly

    @property
    def batch_size(self) -> int:
        cost = max(self.tasks.cost, _BATCH_SECONDS / _MAX_BATCH_SIZE)
        return max(1, round(_BATCH_SECONDS / cost))

    def advance(self, matchers: Sequence["_Matcher"], thread: GrammarThread) -> bool:
        """Does one slice of the matchers' work, and returns whether each has its result."""
        try:
            start = thread.task_start
            if not self.tasks.is_compiled:
                self._compile()
                start = thread.cpu_seconds()
            return self._advance([each for each in matchers if not each.result], thread, start)
        except BaseException as error:  # a Rust panic is not an `Exception`
            log.exception("llguidance failed")
            for matcher in matchers:
                matcher.fail(f"llguidance failed: {error!r}")
            return True

    def new_ll_matcher(self) -> LLMatcher:
        if isinstance(self._compiled, str):
            raise GrammarError(self._compiled)
        return self._compiled.deep_copy()

    def _compile(self) -> None:
        self.tasks.cost, self.tasks.is_compiled = 0, True
        start = thread_time()
        try:
            self._compiled = compile_grammar(self._tokenizer, self.source)
        except GrammarError as error:
            self._compiled = str(error)
        self._consumes_slowly = thread_time() - start > _LARGE_GRAMMAR_SECONDS

    def _advance(self, matchers: list["_Matcher"], thread: GrammarThread, start: float) -> bool:
        """Does the work, and charges the CPU time since `start` to the matchers' budgets."""
        if not (matchers := [matcher for matcher in matchers if matcher.prepare()]):
            return True
        before = [matcher.num_accepted for matcher in matchers]
        if is_done := self._accept_tokens(matchers, thread):
            self._compute_results(matchers, thread)
        else:
            sleep(_PAUSE_SECONDS)
        counts = [max(1, each.num_accepted - n) for each, n in zip(matchers, before, strict=True)]
        seconds_per_token = (thread.cpu_seconds() - start) / sum(counts)
        self.tasks.cost = max(seconds_per_token, self.tasks.cost / 2)
        for matcher, num_tokens in zip(matchers, counts, strict=True):
            matcher.budget.spend(seconds_per_token * num_tokens, num_tokens)
            if matcher.result:
                matcher.result.is_slow = self.tasks.cost > _SLOW_SECONDS
        return is_done

    def _accept_tokens(self, matchers: list["_Matcher"], thread: GrammarThread) -> bool:
        """Feeds in new output tokens for one time slice, and returns whether none are left."""
        deadline = monotonic() + _SLICE_SECONDS
        while True:
            self._consume([pair for each in matchers if (pair := each.next_token())], thread)
            matchers = [each for each in matchers if each.num_accepted < len(each.output)]
            if not matchers:
                return True
            if monotonic() > deadline:
                return False

    def _compute_results(self, matchers: list["_Matcher"], thread: GrammarThread) -> None:
        """Computes a mask for each matcher, and a second one for each that jumps forward."""
        while matchers:
            for matcher, mask in zip(matchers, self._compute_masks(matchers, thread), strict=True):
                matcher.finish_or_jump(mask)
            matchers = [matcher for matcher in matchers if not matcher.result]

    def _compute_masks(self, matchers: list["_Matcher"], thread: GrammarThread) -> Iterable[Ints]:
        num_words = -(-self._tokenizer.vocab_size // 32)
        # `compute_bitmask` returns an extra word if the vocabulary size is a multiple of 32.
        if len(matchers) == 1:
            return [np.frombuffer(matchers[0].ll_matcher.compute_bitmask(), np.int32, num_words)]
        masks = np.empty((len(matchers), num_words), np.int32)
        rows = [(matcher.ll_matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(thread.executor, rows, masks)
        return masks

    def _consume(self, pairs: list[tuple[LLMatcher, int]], thread: GrammarThread) -> None:
        """Gives each llguidance matcher its token. Once that proves slow, it releases the GIL."""
        for index, (ll_matcher, token) in enumerate(pairs):
            if self._consumes_slowly:
                # An executor keeps the GIL for a batch of one, so the batch gets a dummy entry.
                thread.executor.consume_token_par([*pairs[index:], (self._dummy_matcher, 0)])
                return
            start = monotonic()
            ll_matcher.consume_token(token)
            # The CPU clock leaves out waits for the GIL or for a core, but it is slower to read.
            if monotonic() - start > CHEAP_SECONDS:
                self._consumes_slowly = thread.cpu_seconds() - thread.task_start > CHEAP_SECONDS

    @cached_property
    def _dummy_matcher(self) -> LLMatcher:
        """A matcher in the error state, which ignores every token."""
        return LLMatcher(self._tokenizer, "", log_level=0)


class _Matcher:
    """One request's `GrammarMatcher`. Only its grammar's tasks use its llguidance matcher."""

    ll_matcher: LLMatcher  # created by its first task

    def __init__(
        self,
        grammar: _SharedGrammar,
        options: Grammar,
        request: Request,
        budget: "_CpuBudget",
        threads: GrammarThreadPool,
        on_close: Callable[["_Matcher"], None],
    ) -> None:
        self.grammar, self.budget = grammar, budget
        self.jump_forward = options.jump_forward
        self.is_closed = False
        self.num_accepted = 0  # the output tokens that `ll_matcher` has moved past
        self._min_tokens = options.min_tokens
        self._stop_tokens, self._eos_tokens = request.stop_tokens, grammar.eos_tokens
        self._ignored_eos_tokens = grammar.eos_tokens if options.ignore_eos else ()
        self._threads, self._loop = threads, asyncio.get_running_loop()
        self._on_close = on_close
        self._has_ll_matcher = False
        self.set_output(request.output_tokens, max_forced_tokens=0)

    def close(self) -> None:
        self.is_closed = True
        self._on_close(self)

    @property
    def can_mask_drafts(self) -> bool:
        return self.grammar.is_cheap and self.budget.draft_seconds_left > 0

    def mask_drafts(self, drafts: Sequence[int]) -> Future[Sequence[Ints]]:
        assert self.result
        mask = self.result.bits
        assert mask is not None
        future: Future[Sequence[Ints]] = Future()

        def task(thread: GrammarThread) -> bool:
            masks: list[Ints] = []
            if future.set_running_or_notify_cancel():
                # An error ends the masks. If the output gets there, the matcher itself reports it.
                with suppress(BaseException):
                    self._append_draft_masks(masks, mask, drafts, thread)
                self.budget.draft_seconds_left -= thread.cpu_seconds() - thread.task_start
                future.set_result(masks)
            else:  # A step has waited in vain, which delayed all its requests.
                self.budget.draft_seconds_left = -_DRAFT_RESERVE_SECONDS
            return True

        _call_on_loop(self._loop, partial(self._threads.submit, [(self.grammar.tasks, task, True)]))
        return future

    def set_output(self, output: Ints, max_forced_tokens: int) -> None:
        """Sets the output for which to compute the next result. Call it only between tasks."""
        self.output = output
        self.result: MaskResult | None = None
        self._max_forced_tokens = max_forced_tokens if self.jump_forward else 0
        self._forced_tokens: list[int] = []

    def fail(self, error: str) -> None:
        self.grammar.has_failed = True
        self.result = MaskResult(None, error=error)

    def prepare(self) -> bool:
        """Checks the budget and creates `ll_matcher`. On False, `result` has the error."""
        try:
            self.budget.check()
            if not self._has_ll_matcher:
                self.ll_matcher, self._has_ll_matcher = self.grammar.new_ll_matcher(), True
        except GrammarError as error:
            self.fail(str(error))
        return not self.result

    def next_token(self) -> tuple[LLMatcher, int] | None:
        """Moves past one output token, and returns it if `ll_matcher` has to consume it."""
        if self.num_accepted == len(self.output):
            return None
        token = self.output.item(self.num_accepted)
        self.num_accepted += 1
        if self.num_accepted == len(self.output) and token in self._eos_tokens:
            return None  # a matcher that has reached the grammar's end accepts no further token
        return self.ll_matcher, token

    def finish_or_jump(self, mask: Ints) -> None:
        """Makes `mask` the result, unless the matcher jumps forward and so needs a new mask."""
        try:
            has_forced_text = check_matcher(self.ll_matcher)
        except GrammarError as error:
            self.fail(str(error))
            return
        if has_forced_text and not self._forced_tokens:
            stops = self._stop_tokens.union(self._eos_tokens)
            self._forced_tokens = consume_forced_tokens(
                self.ll_matcher, self._max_forced_tokens, _JUMP_FORWARD_WORK, stops
            )
            if self._forced_tokens:
                self.num_accepted += len(self._forced_tokens)
                return
        self.result = MaskResult(
            self._without_early_stops(mask, self.num_accepted), self._forced_tokens
        )

    def _append_draft_masks(
        self, masks: list[Ints], mask: Ints, drafts: Sequence[int], thread: GrammarThread
    ) -> None:
        """Feeds the drafts to a copy of the matcher, since some grammars cannot be rolled back."""
        ll_matcher = self.ll_matcher.deep_copy()
        for num_tokens, token in enumerate(drafts, self.num_accepted + 1):
            is_overdue = thread.cpu_seconds() - thread.task_start > _BATCH_SECONDS
            if is_overdue or token in self._eos_tokens or not is_allowed(mask, token):
                return
            ll_matcher.consume_token(token)
            mask = np.frombuffer(ll_matcher.compute_bitmask(), np.int32, len(mask))
            check_matcher(ll_matcher)
            masks.append(mask := self._without_early_stops(mask, num_tokens))

    def _without_early_stops(self, mask: Ints, num_output_tokens: int) -> Ints:
        """Applies `min_tokens` and `ignore_eos` to a mask, unless that would allow no token."""
        is_early = num_output_tokens < self._min_tokens
        stops = self._stop_tokens if is_early else self._ignored_eos_tokens
        if not (allowed := [token for token in stops if is_allowed(mask, token)]):
            return mask
        narrowed = mask.copy()
        for token in allowed:
            narrowed.view(np.uint32)[token >> 5] &= ~np.uint32(1 << (token & 31))
        return narrowed if narrowed.any() else mask


class _CpuBudget:
    """The CPU time that the grammars of one API call may still use, as a token bucket."""

    def __init__(self) -> None:
        self._seconds_left = BUDGET_RESERVE_SECONDS
        # Drafts have a budget of their own, so that they never make a request fail.
        self.draft_seconds_left = _DRAFT_RESERVE_SECONDS

    def spend(self, seconds: float, num_tokens: int) -> None:
        seconds_left = self._seconds_left + num_tokens * BUDGET_SECONDS_PER_TOKEN - seconds
        self._seconds_left = min(seconds_left, BUDGET_RESERVE_SECONDS)
        draft_seconds = self.draft_seconds_left + num_tokens * CHEAP_SECONDS
        self.draft_seconds_left = min(draft_seconds, _DRAFT_RESERVE_SECONDS)

    def check(self) -> None:
        if self._seconds_left < 0:
            raise GrammarError(
                f"matching it exceeded the limit of {1000 * BUDGET_SECONDS_PER_TOKEN:g} ms of CPU "
                f"time per token, plus {BUDGET_RESERVE_SECONDS:g} s. Make its rules less "
                "ambiguous, and write repetition with * or + instead of recursion."
            )


def _entry_size(grammar: _SharedGrammar) -> int:
    return min(max(len(grammar.source), _MIN_ENTRY_SIZE), _CACHE_SIZE)


def _call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    """Schedules a callback from a grammar thread, unless a stopping worker has closed its loop."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)
