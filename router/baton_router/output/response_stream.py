"""Merges the deltas of all choices of one API call into one stream."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Self

from baton_router.errors import RequestError
from baton_router.input.tokenized_request import TokenizedRequest
from baton_router.memory_budget import BASE_REQUEST_BYTES, current_claim, timeout_error
from baton_router.output.choice_stream import ChoiceDelta, ChoiceStream

MAX_REPEATED_ITEMS = 8 << 20  # prompt tokens and logprobs, echoed by samples after the first
# A response yields to the event loop after this much work. A delta and a token count as one unit
# each, and logprobs count extra.
_WORK_PER_YIELD = 128
_CHECK_INTERVAL_SECONDS = 0.25

# The approximate memory that these objects take in the router.
_CHOICE_BYTES = 8 << 10
_TOKEN_BYTES = 48  # one unread token in a list
_LOGPROB_BYTES, _TOP_LOGPROB_BYTES = 320, 12
_BIAS_BYTES, _STOP_TOKEN_BYTES = 96, 8  # one entry in a protobuf message
_PROMPT_TOKEN_BYTES = 24  # one prompt token's text and ids


class ResponseStream:
    """An async iterator over the `ChoiceDelta`s of one API call.

    Use it in a `with`. Leaving that block stops the workers, whatever the cause.

    A large batch runs at most `max_running` choices at a time, which leaves room in the workers'
    queues for other calls. The samples of one prompt always start together.

    Whatever is buffered for the client counts against the request's `MemoryClaim`. A client that
    reads nothing for `ClientLimits.write_seconds` loses the response.
    """

    def __init__(
        self,
        id: str,
        prompts: Sequence[TokenizedRequest],
        start_choices: Callable[[TokenizedRequest, bool], list[ChoiceStream]],
        max_running: int,
        on_end: Callable[["ResponseStream"], None],
    ) -> None:
        """`start_choices` gets a prompt and `never_reject`, true for every prompt but the first."""
        _check_echo_size(prompts)
        self.id = id
        self.system_fingerprint = prompts[0].system_fingerprint
        self.choices: list[ChoiceStream] = []  # the choices that have started, by index
        self.num_choices = sum(tokenized.parsed.options.n for tokenized in prompts)
        self.prompts, self._unstarted = prompts, deque(prompts)
        self._start_choices, self._max_running, self._on_end = start_choices, max_running, on_end
        # With several choices, each has a task that puts it into `_ready` when it has a delta.
        self._running: dict[ChoiceStream, asyncio.Task[None] | None] = {}
        self._ready: asyncio.Queue[ChoiceStream] = asyncio.Queue()
        self._aborted_ids: set[str] = set()  # applied to prompts that start after the abort
        self._work_since_yield = 0
        # The claim is the call's share of the router's memory budget. The prompts are tokenized by
        # now, so compute a new size for it. `grow` takes the new size minus the current one.
        self._claim = claim = current_claim.get()
        freed = sum([tokenized.drop_token_list() for tokenized in prompts])
        # The first prompt is not charged, because the workers' queues already bound the prompts
        # that they hold. Otherwise the router's memory budget, and not the workers' KV cache, would
        # limit how many long prompts can run.
        exempt = _PROMPT_TOKEN_BYTES * len(prompts[0].gen_request.tokens)
        input_bytes = claim.size + _prompt_bytes(prompts, max_running) - freed - exempt
        claim.grow(
            self.num_choices * _CHOICE_BYTES + max(BASE_REQUEST_BYTES, input_bytes) - claim.size
        )
        claim.has_started = True
        self._buffered_bytes = 0  # the part of the claim that is for unread tokens
        self._writing_since: float | None = None  # set while a delta is being sent to the client
        self._start_more()

    def __enter__(self) -> Self:
        self._schedule_client_check()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._check_timer.cancel()
        self._claim.end_client_wait()
        self._claim.grow(-self._buffered_bytes)
        failed = error and issubclass(error, Exception) and not issubclass(error, ConnectionError)
        for choice, watcher in self._running.items():
            choice.close(has_failed=bool(failed))
            if watcher:
                watcher.cancel()
        for tokenized in self.prompts:
            if tokenized.turn:
                tokenized.turn.end()
        self._on_end(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChoiceDelta:
        self._writing_since = None
        self._claim.end_client_wait()
        if self.has_ended:
            raise StopAsyncIteration
        if self._work_since_yield >= _WORK_PER_YIELD:  # `Queue.get` yields only when it is empty.
            self._work_since_yield = 0
            await self._claim.budget.yield_to_event_loop()
        if self.num_choices == 1:
            self._work_since_yield, choice = 0, self.choices[0]
            await choice.wait()
        else:
            if self._ready.empty():
                self._work_since_yield = 0
            choice = await self._ready.get()
        delta = choice.take()
        if choice.schema_check:
            await choice.check_schemas(delta)
        self._work_since_yield += 1 + len(delta.tokens)
        if delta.logprobs:
            work_per_logprob = 1 + (choice.request.top_logprobs or 0) // 4
            self._work_since_yield += len(delta.logprobs) * work_per_logprob
        if choice.finish:
            del self._running[choice]
            choice.close()
            self._free_buffers_if_prompt_done(choice)
            self._start_more()
        elif self.num_choices > 1:
            self._watch(choice)
        self._writing_since = monotonic()
        return delta

    def charge_memory(self, num_bytes: int) -> None:
        """Adds bytes that a formatter buffers to the claim. A negative number frees them."""
        self._claim.grow(num_bytes)

    def record_client_read(self) -> None:
        """Restarts the write timeout, because the client has read a part of the latest delta."""
        self._writing_since = monotonic()

    @property
    def has_ended(self) -> bool:
        return not self._running

    def abort(self, id: str) -> bool:
        """Aborts the response, prompt or sample that has this id. Returns whether there is one."""
        matches = [each for each in self._running if id in (self.id, each.request.id, each.id)]
        for choice in matches:
            choice.generation.close()
        if is_unstarted := any(id in (self.id, each.parsed.id) for each in self._unstarted):
            self._aborted_ids.add(id)
        return bool(matches) or is_unstarted

    def _free_buffers_if_prompt_done(self, choice: ChoiceStream) -> None:
        """Frees a prompt's samples together, since all of them read the first one's logprobs."""
        first = choice.first_choice_index
        samples = self.choices[first : first + choice.request.options.n]
        if not any(map(self._running.__contains__, samples)):
            for sample in samples:
                sample.generation.free_buffers()

    def _schedule_client_check(self) -> None:
        loop = asyncio.get_running_loop()
        self._check_timer = loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_client)

    def _check_client(self) -> None:
        """Charges unread tokens to the claim, and evicts a client that has stopped reading.

        It also records stalls. It runs on a timer, so that it adds nothing to each token's cost.
        """
        self._schedule_client_check()
        for choice in self._running:
            choice.record_wait()
        claim, timeout = self._claim, self._claim.budget.limits.write_seconds
        if self._writing_since is not None:
            claim.begin_client_wait(self._writing_since)
            if monotonic() - self._writing_since > timeout:
                message = f"The response was not read for {timeout:g} s. Read it as it arrives."
                claim.evict(timeout_error(message))
        buffered = sum(map(_buffered_bytes, self._running))
        try:
            claim.grow(buffered - self._buffered_bytes)
        except RequestError as error:
            claim.evict(error)
        self._buffered_bytes = buffered

    def _start_more(self) -> None:
        while self._unstarted:
            num_samples = self._unstarted[0].parsed.options.n
            if self._running and len(self._running) + num_samples > self._max_running:
                return
            tokenized = self._unstarted.popleft()
            for choice in self._start_choices(tokenized, bool(self.choices)):
                self.choices.append(choice)
                self._running[choice] = None
                if self.id in self._aborted_ids or tokenized.parsed.id in self._aborted_ids:
                    choice.generation.close()
                if self.num_choices > 1:
                    self._watch(choice)

    def _watch(self, choice: ChoiceStream) -> None:
        async def watch() -> None:
            await choice.wait()
            self._ready.put_nowait(choice)

        self._running[choice] = asyncio.create_task(watch())


def _check_echo_size(prompts: Sequence[TokenizedRequest]) -> None:
    """Bounds the prompt tokens and logprobs that a response repeats for its later samples.

    The repeats cost the workers nothing, so no other limit would bound the response's size.
    """
    total = 0
    for tokenized in prompts:
        request, num_tokens = tokenized.parsed, len(tokenized.gen_request.tokens)
        num_items = num_tokens if request.echo else 0
        if (start := request.logprob_start_len) is not None:
            num_items = (num_tokens - start) * (1 + (request.top_logprobs or 0))
        total += num_items * (request.options.n - 1)
    if total > MAX_REPEATED_ITEMS:
        message = (
            f"The samples would repeat {total} prompt tokens and logprobs, and the limit is "
            f"{MAX_REPEATED_ITEMS}. Lower `n`, or ask for fewer prompt logprobs."
        )
        raise RequestError(400, "invalid_value", message, prompts[0].parsed.param_name("n"))


def _prompt_bytes(prompts: Sequence[TokenizedRequest], max_running: int) -> int:
    """Estimates the memory that tokenizing has added, with `max_running` choices running."""
    total, choice_sizes = 0, []
    for tokenized in prompts:
        options = tokenized.parsed.options
        size = tokenized.gen_request.tokens.nbytes + _STOP_TOKEN_BYTES * len(options.stop_token_ids)
        total += size
        if tokenized.echo is not None and tokenized.echo is not tokenized.parsed.prompt:
            total += sys.getsizeof(tokenized.echo)
        # A running choice has its bias and grammar twice: in its request and in its `Submit`.
        grammar_size = len(tokenized.compiled_grammar.source) if tokenized.compiled_grammar else 0
        copied_size = _BIAS_BYTES * len(options.logit_bias) + grammar_size
        choice_sizes += [size + 2 * copied_size] * options.n
    num_running = max(max_running, prompts[0].parsed.options.n)
    return total + sum(sorted(choice_sizes)[-num_running:])


def _buffered_bytes(choice: ChoiceStream) -> int:
    token_bytes = _TOKEN_BYTES
    if (top_logprobs := choice.request.top_logprobs) is not None:
        token_bytes += _LOGPROB_BYTES + top_logprobs * _TOP_LOGPROB_BYTES
    return choice.num_buffered_tokens * token_bytes
