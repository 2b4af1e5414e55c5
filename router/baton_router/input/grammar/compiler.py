"""Compiles each new grammar in a child process, under a time limit, and caches the results.

There are two such processes. The *fast* one gives each small grammar `FAST_CPU_SECONDS`, which is
enough for nearly all real grammars. The *slow* one takes the large grammars, and the small ones
that ran out of that time. No grammar can therefore keep the fast process busy for long.
The checks of finished answers share these processes and their queues.
"""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from cachetools import LRUCache

from baton_common.child_process import spawn
from baton_router.errors import RequestError
from baton_router.input.grammar import compile_worker
from baton_router.input.grammar.answer_check import FinishedAnswer
from baton_router.input.grammar.compile_worker import LENGTH_PREFIX, CompileRequest, CompileResult
from baton_router.input.grammar.spec import MAX_GRAMMAR_BYTES, Constraint, GrammarSpec
from baton_router.routing.interface import WorkerLimits

log = logging.getLogger(__name__)

SMALL_GRAMMAR_BYTES = 32 << 10
FAST_CPU_SECONDS = 0.1

_START_TIMEOUT_SECONDS = 60
_HANG_TIMEOUT_FACTOR = 5  # A process that is silent for this many timeouts is replaced.
_CACHE_BYTES = 32 << 20
_MAX_CACHED_GRAMMARS = 512  # Without this, small grammars that never recur would fill the cache.
MAX_WAITING_BYTES = 64 << 20
# A smaller grammar counts as this size, so that at most 4,096 grammars can wait in a queue.
_MIN_GRAMMAR_BYTES = 16 << 10


@dataclass(eq=False)
class PendingGrammar:
    """A grammar to compile or an answer to check. All requests with the same job share one."""

    job: GrammarSpec | FinishedAnswer
    limits: WorkerLimits
    caller: str  # the caller whose request first asked for this grammar
    size: int
    num_waiters: int = 0
    # The result is None if the queue had no room. It is canceled when the last waiter leaves.
    result: asyncio.Future[CompileResult | None] = field(default_factory=asyncio.Future)


@dataclass
class _CallerQueue:
    grammars: dict[PendingGrammar, None] = field(default_factory=dict)  # oldest first
    size: int = 0
    num_taken: int = 0


class CompileQueue:
    """Serves callers round-robin, and rotates among a caller's smallest, newest and oldest grammar.

    Clients that share an API key are one caller. Taking the smallest and the newest grammar keeps
    one client's burst from delaying the others, and taking the oldest prevents starvation.
    """

    def __init__(self) -> None:
        self._queues: dict[str, _CallerQueue] = {}  # by caller, in the order of their next turns

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, pending: PendingGrammar, *, is_protected: bool) -> list[PendingGrammar]:
        """Queues a grammar, and returns the grammars that were evicted to make room for it.

        Each victim is the largest grammar of the caller with the most bytes queued. That may be the
        new grammar itself, unless it `is_protected`.
        """
        queue = self._queues.setdefault(pending.caller, _CallerQueue())
        queue.grammars[pending] = None
        queue.size += max(pending.size, _MIN_GRAMMAR_BYTES)
        evicted = []
        while sum(each.size for each in self._queues.values()) > MAX_WAITING_BYTES:
            largest_queue = max(self._queues.values(), key=lambda each: each.size)
            newest_first = reversed(largest_queue.grammars)
            victim = max(newest_first, key=lambda p: 0 if is_protected and p is pending else p.size)
            self.discard(victim)
            evicted.append(victim)
        return evicted

    def take(self) -> PendingGrammar:
        """Removes and returns the next grammar to compile. The queue must not be empty."""
        caller = next(iter(self._queues))
        queue = self._queues[caller] = self._queues.pop(caller)  # The caller moves to the end.
        if (phase := queue.num_taken % 3) == 0:
            pending = min(queue.grammars, key=lambda each: each.size)
        else:
            pending = next(reversed(queue.grammars) if phase == 1 else iter(queue.grammars))
        queue.num_taken += 1
        self.discard(pending)
        return pending

    def discard(self, pending: PendingGrammar) -> None:
        queue = self._queues.get(pending.caller)
        if queue and pending in queue.grammars:
            del queue.grammars[pending]
            queue.size -= max(pending.size, _MIN_GRAMMAR_BYTES)
            if not queue.grammars:
                del self._queues[pending.caller]


class _CompileRunner:
    """Feeds one `CompileQueue` to one process, a grammar at a time, and restarts the process."""

    def __init__(
        self,
        make_config: Callable[[WorkerLimits], compile_worker.CompileWorkerConfig],
        on_result: Callable[[PendingGrammar, CompileResult], None],
        cpu_seconds: float,
        hang_timeout: float,
    ) -> None:
        self._make_config, self._on_result = make_config, on_result
        self._cpu_seconds, self._hang_timeout = cpu_seconds, hang_timeout
        self._queue = CompileQueue()
        self._process: asyncio.subprocess.Process | None = None
        self._running: PendingGrammar | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, pending: PendingGrammar, *, is_protected: bool) -> None:
        for evicted in self._queue.add(pending, is_protected=is_protected):
            evicted.result.set_result(None)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain_queue())

    def cancel(self, pending: PendingGrammar) -> None:
        self._queue.discard(pending)
        if pending is self._running and self._process and not self._writer.is_closing():
            self._writer.write(LENGTH_PREFIX.pack(0))  # An empty message interrupts the process.

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._kill_process()

    async def _drain_queue(self) -> None:
        while self._queue:
            pending = self._running = self._queue.take()
            try:
                result = await self._compile(pending)
            except Exception as error:  # For example, the process could not be spawned.
                await self._kill_process()
                if not pending.result.done():
                    pending.result.set_exception(error)
            else:
                if not pending.result.done():
                    self._on_result(pending, result)
            finally:
                self._running = None

    async def _compile(self, pending: PendingGrammar) -> CompileResult:
        is_new_process = self._process is None
        try:
            if self._process is None:
                await self._start_process()
                config = self._make_config(pending.limits)
                if error := (await self._call(config, _START_TIMEOUT_SECONDS)).error:
                    await self._kill_process()
                    return CompileResult(error=error, was_interrupted=True)
            if pending.result.done():  # It was canceled while the process started.
                return CompileResult(was_interrupted=True)
            if isinstance(pending.job, GrammarSpec):
                request = CompileRequest(self._cpu_seconds, spec=pending.job)
            else:
                request = CompileRequest(self._cpu_seconds, answer=pending.job)
            return await self._call(request, self._hang_timeout)
        except TimeoutError:
            await self._kill_process()
            return CompileResult(timed_out=True, was_interrupted=True)
        except (asyncio.IncompleteReadError, ConnectionError):
            await self._kill_process()
            if is_new_process:
                return CompileResult(was_interrupted=True)
            # The process may have died before it received this grammar, so retry in a new one.
            return await self._compile(pending)

    async def _start_process(self) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        try:
            module = compile_worker.__name__
            self._process = await spawn(module, link=theirs, quiet=True, start_new_session=True)
        except BaseException:
            self._writer.close()
            raise

    async def _call(self, message: msgspec.Struct, timeout: float) -> CompileResult:
        """Sends a message to the process, and returns its result."""
        encoded = msgspec.json.encode(message)
        self._writer.write(LENGTH_PREFIX.pack(len(encoded)) + encoded)
        async with asyncio.timeout(timeout):
            (size,) = LENGTH_PREFIX.unpack(await self._reader.readexactly(LENGTH_PREFIX.size))
            return msgspec.json.decode(await self._reader.readexactly(size), type=CompileResult)

    async def _kill_process(self) -> None:
        if self._process:
            self._writer.close()
            if self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)  # This kills its fork too.
            await self._process.wait()
            self._process = None


class GrammarCompiler:
    """Checks that grammars compile. Each child process starts when a grammar first needs it."""

    def __init__(self, folder: Path, whitespace: str | None = None, timeout: float = 2) -> None:
        """`whitespace` is the regex for white space in JSON, and `timeout` is in CPU seconds."""

        def config(limits: WorkerLimits) -> compile_worker.CompileWorkerConfig:
            vocab_size, eos_tokens = limits.vocab_size, limits.eos_tokens
            return compile_worker.CompileWorkerConfig(
                str(folder), vocab_size, eos_tokens, whitespace
            )

        self._timeout = timeout
        self._cache: LRUCache[GrammarSpec, CompileResult] = LRUCache(_CACHE_BYTES, _entry_bytes)
        self._pending: dict[GrammarSpec | FinishedAnswer, PendingGrammar] = {}
        hang_timeout, fast_seconds = _HANG_TIMEOUT_FACTOR * timeout, min(FAST_CPU_SECONDS, timeout)
        self._fast = _CompileRunner(config, self._on_fast_result, fast_seconds, hang_timeout)
        self._slow = _CompileRunner(config, self._finish, timeout, hang_timeout)

    async def compile(
        self, spec: GrammarSpec, limits: WorkerLimits, *, caller: str = ""
    ) -> CompileResult:
        """Returns the compiled grammar. Raises a 400 if it is bad, and a 429 if too many wait."""
        result = self._cache.get(spec) or await self._wait_for_result(spec, limits, caller)
        if result.error:
            constraints = spec.constraints  # Only tools give a spec more than one.
            param = result.param or (constraints[0].param if len(constraints) == 1 else "tools")
            message = f"`{param}` cannot be enforced: {result.error}"
            raise RequestError(400, "invalid_grammar", message, param)
        return result

    async def check(
        self, constraint: Constraint, text: str, limits: WorkerLimits, *, caller: str
    ) -> None:
        """Raises `schema_violation` unless the JSON `text` is valid under a schema constraint.

        The status is 400, because clients would repeat the whole generation unasked after a 5xx.
        """
        result = await self._wait_for_result(FinishedAnswer(constraint, text), limits, caller)
        param = constraint.param
        if result.error:
            message = f"The answer cannot be checked against `{param}`: {result.error}"
            raise RequestError(400, "invalid_grammar", message, param)
        if result.violation:
            message = (
                f"The model's answer breaks `{param}`: {result.violation}. "
                "State this rule in the prompt, or try again."
            )
            raise RequestError(400, "schema_violation", message, param)

    async def close(self) -> None:
        for pending in list(self._pending.values()):
            self._cancel(pending)
        await self._fast.close()
        await self._slow.close()

    async def _wait_for_result(
        self, job: GrammarSpec | FinishedAnswer, limits: WorkerLimits, caller: str
    ) -> CompileResult:
        pending = self._pending.get(job)
        if pending is None or pending.result.done():
            pending = self._pending[job] = PendingGrammar(job, limits, caller, job.size)
            is_small = pending.size <= SMALL_GRAMMAR_BYTES
            (self._fast if is_small else self._slow).add(pending, is_protected=is_small)
        pending.num_waiters += 1
        try:
            result = await asyncio.shield(pending.result)
        finally:
            pending.num_waiters -= 1
            if not pending.num_waiters:
                self._cancel(pending)
        if result is None:
            message = "Too many grammars are waiting to be compiled. Try again later."
            raise RequestError(429, "overloaded", message)
        return result

    def _cancel(self, pending: PendingGrammar) -> None:
        """Forgets a grammar that nobody waits for, and stops compiling it if it is unfinished."""
        if self._pending.get(pending.job) is pending:
            del self._pending[pending.job]
        if pending.result.cancel():
            self._fast.cancel(pending)
            self._slow.cancel(pending)

    def _on_fast_result(self, pending: PendingGrammar, result: CompileResult) -> None:
        if result.timed_out and not result.was_interrupted:
            self._slow.add(pending, is_protected=False)
        else:
            self._finish(pending, result)

    def _finish(self, pending: PendingGrammar, result: CompileResult) -> None:
        """Delivers a result. A timeout or a crash is not cached, since it may not recur."""
        job = pending.job
        action = "compile" if isinstance(job, GrammarSpec) else "check"
        if result.timed_out:
            error = f"the grammar takes over {self._timeout:g} s to {action}. Simplify it."
            result = CompileResult(error=error)
        elif result.was_interrupted and not result.error:
            log.warning("a grammar crashed the process that was compiling it")
            result = CompileResult(error=f"the grammar is too complex to {action}. Simplify it.")
        elif (
            isinstance(job, GrammarSpec)
            and not result.was_interrupted
            and _entry_bytes(result) < _CACHE_BYTES
        ):
            self._cache[job] = result
        if result.is_by_character:
            log.warning("a grammar is too large to split into lexemes, so its masks will be slower")
        pending.result.set_result(result)


def _entry_bytes(result: CompileResult) -> int:
    """Estimates the size of a cache entry, including the spec that is its key.

    The spec is taken to be as large as the source. A failed result has no source, so it counts as
    the largest possible spec.
    """
    if not result.source:
        return MAX_GRAMMAR_BYTES
    size = 2 * len(result.source) + 8 * len(result.forced_prefix)
    return max(size, _CACHE_BYTES // _MAX_CACHED_GRAMMARS)
