"""Has each new grammar tried in another process, within a time limit, and keeps the verdicts."""

import asyncio
import logging
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
from cachetools import LRUCache

from baton_proto import children
from baton_router.errors import RequestError
from baton_router.fleet.job import Limits
from baton_router.grammar.recipe import MAX_GRAMMAR_BYTES, Recipe
from baton_router.grammar.trial import Setup, Verdict

log = logging.getLogger(__name__)

_PROCESSES = 2  # so that one slow grammar delays no other
_MAX_WAITING = 256
_START_SECONDS = 60
_LONGEST_LINE = 64 << 20
_CACHE_BYTES = 32 << 20
_MOST_VERDICTS = 512  # or small grammars that never recur would fill all those bytes


class _Trials:
    """One process of `trial.py`."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def spawn(cls) -> "_Trials":
        ours, theirs = socket.socketpair()
        module = "baton_router.grammar.trial"
        process = await children.spawn(module, link=theirs, quiet=True, start_new_session=True)
        return cls(process, *await asyncio.open_unix_connection(sock=ours, limit=_LONGEST_LINE))

    async def ask(self, message: Setup | Recipe, seconds: float) -> Verdict:
        self._writer.write(msgspec.json.encode(message) + b"\n")
        async with asyncio.timeout(seconds):
            return msgspec.json.decode(await self._reader.readuntil(), type=Verdict)

    async def end(self) -> None:
        self._writer.close()
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()


class Compiler:
    """Its processes start with the first grammar."""

    def __init__(self, folder: Path, whitespace: str | None = None, timeout: float = 2) -> None:
        self._folder, self._whitespace, self._timeout = folder, whitespace, timeout
        self._verdicts: LRUCache[Recipe, Verdict] = LRUCache(_CACHE_BYTES, _bytes_with_recipe)
        self._pending: dict[Recipe, asyncio.Task[Verdict]] = {}
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[_Trials] = []

    async def compile(self, recipe: Recipe, limits: Limits) -> Verdict:
        """Raises the 400 for a grammar that cannot be enforced."""
        verdict = self._verdicts.get(recipe) or await asyncio.shield(self._trial(recipe, limits))
        if verdict.problem:
            param = verdict.param or (recipe.parts[0].param if len(recipe.parts) == 1 else "tools")
            message = f"`{param}` cannot be enforced: {verdict.problem}"
            raise RequestError(400, "invalid_grammar", message, param)
        return verdict

    async def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        await asyncio.gather(*self._pending.values(), return_exceptions=True)
        while self._idle:
            await self._idle.pop().end()

    def _trial(self, recipe: Recipe, limits: Limits) -> asyncio.Task[Verdict]:
        if recipe not in self._pending:
            if len(self._pending) >= _MAX_WAITING:
                raise RequestError(429, "overloaded", "Too many grammars wait to be compiled.")
            task = self._pending[recipe] = asyncio.create_task(self._try(recipe, limits))
            task.add_done_callback(lambda _: self._pending.pop(recipe))
        return self._pending[recipe]

    async def _try(self, recipe: Recipe, limits: Limits) -> Verdict:
        while (verdict := await self._try_once(recipe, limits)) is None:
            pass
        return verdict

    async def _try_once(self, recipe: Recipe, limits: Limits) -> Verdict | None:
        """A timeout or a crash may have had another cause, so it is not remembered.

        None if the process may have been dead already.
        """
        async with self._turns:
            is_new, is_sound = not self._idle, False
            trials = await _Trials.spawn() if is_new else self._idle.pop()
            try:
                setup = Setup(
                    str(self._folder), limits.vocab_size, limits.eos_tokens, self._whitespace
                )
                if is_new and (verdict := await trials.ask(setup, _START_SECONDS)).problem:
                    return verdict
                verdict, is_sound = await trials.ask(recipe, self._timeout), True
            except TimeoutError:
                return Verdict(problem=f"it takes over {self._timeout:g} s to compile")
            except (asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
                if not is_new:
                    return None
                log.warning("a grammar ended the process that compiled it")
                return Verdict(problem="it is too complex to compile")
            finally:
                if is_sound:
                    self._idle.append(trials)
                else:
                    await trials.end()
        if _bytes_with_recipe(verdict) < _CACHE_BYTES:
            self._verdicts[recipe] = verdict
        return verdict


def _bytes_with_recipe(verdict: Verdict) -> int:
    """Roughly. A refused recipe leaves no source to go by, and counts as the largest."""
    if not verdict.source:
        return MAX_GRAMMAR_BYTES
    return max(2 * len(verdict.source) + 8 * len(verdict.opening), _CACHE_BYTES // _MOST_VERDICTS)
