"""The child process that compiles grammars, so that a slow or crashing one cannot harm the router.

Each message on its socket is JSON with a length prefix. The router first sends one
`CompileWorkerConfig` and then `CompileRequest`s, and gets a `CompileResult` for each. An empty
message interrupts the compilation that is running, if there is one. The check of a finished answer
takes the same path as a compilation.

Every compilation runs in a fork of this process. Killing a fork costs nothing, while a new process
would take a second or more to load the tokenizer.
"""

import os
import select
import signal
import socket
import struct
import traceback
from pathlib import Path
from time import thread_time

import msgspec
from llguidance import LLMatcher, LLTokenizer
from msgspec import Struct

from baton_common import grammar
from baton_common.errors import StartupError
from baton_router.input.grammar.answer_check import FinishedAnswer, find_violation
from baton_router.input.grammar.spec import ANY_OBJECT, Constraint, GrammarSpec
from baton_router.input.grammar.translation import translate

LENGTH_PREFIX = struct.Struct("!I")

_MAX_PREFIX_TOKENS = 4096
_MAX_PREFIX_WORK = 128 << 10  # enough for 500 forced tokens; the workers jump over any further ones
_ERROR_CONTEXT = "\n  while processing "  # From here on, llguidance's errors show its internals.


class CompileWorkerConfig(Struct, frozen=True):
    """What the process needs to load its tokenizer and to translate JSON schemas."""

    folder: str
    vocab_size: int
    eos_tokens: tuple[int, ...]
    whitespace: str | None  # `--constrained-json-whitespace-pattern`


class CompileRequest(Struct, frozen=True):
    """One grammar to compile or one answer to check, and its time limit."""

    cpu_seconds: float  # This is not wall time, so a busy machine rejects no grammar.
    spec: GrammarSpec | None = None
    answer: FinishedAnswer | None = None


class CompileResult(Struct, frozen=True):
    """The outcome of compiling a grammar. On success it has what the workers need."""

    source: str = ""  # the grammar in llguidance's format
    forced_prefix: tuple[int, ...] = ()  # the tokens that every output must start with
    compile_seconds: float = 0.0  # the CPU time from the source to its first mask
    checked: tuple[
        int, ...
    ] = ()  # the indices of the constraints whose finished text needs a check
    violation: str = ""  # the rule that a checked answer breaks
    error: str = ""
    param: str = ""  # the request field that caused the error, if that is known
    is_by_character: bool = False  # Each character is its own lexeme, so masks are slower.
    timed_out: bool = False
    was_interrupted: bool = False  # The compilation crashed or was canceled.


def check_whitespace_pattern(pattern: str | None) -> str | None:
    """Validates the pattern at start-up, since a bad one would make every JSON schema fail."""
    spec = GrammarSpec("start: @part0", (Constraint("json_schema", ANY_OBJECT, ""),))
    if pattern and (error := LLMatcher.validate_grammar(translate(spec, pattern).source)):
        raise StartupError(f"--constrained-json-whitespace-pattern must be a valid regex: {error}")
    return pattern


def compile_spec(
    spec: GrammarSpec, tokenizer: LLTokenizer, whitespace: str | None
) -> CompileResult:
    """Translates and compiles a spec in this process, with no time limit."""
    try:
        source, is_by_character, checked = translate(spec, whitespace)
        start = thread_time()
        prefix = _forced_prefix(grammar.compile_grammar(tokenizer, source))
        seconds = thread_time() - start
        return CompileResult(source, prefix, seconds, checked, is_by_character=is_by_character)
    except grammar.GrammarError as cause:
        error = str(cause).partition(_ERROR_CONTEXT)[0].strip()[:500]
    if len(spec.constraints) == 1:
        return CompileResult(error=error, param=spec.constraints[0].param)
    # Compile each constraint by itself, to tell the client which of its tools is at fault.
    single_specs = (GrammarSpec("start: @part0", (each,)) for each in spec.constraints)
    results = (compile_spec(each, tokenizer, whitespace) for each in single_specs)
    return next((result for result in results if result.error), CompileResult(error=error))


def _run(request: CompileRequest, tokenizer: LLTokenizer, whitespace: str | None) -> CompileResult:
    if request.spec:
        return compile_spec(request.spec, tokenizer, whitespace)
    assert request.answer
    try:
        return CompileResult(violation=find_violation(request.answer))
    except grammar.GrammarError as error:
        return CompileResult(error=str(error))


def _forced_prefix(matcher: LLMatcher) -> tuple[int, ...]:
    grammar.check_matcher(matcher)
    tokens = grammar.consume_forced_tokens(matcher, _MAX_PREFIX_TOKENS, _MAX_PREFIX_WORK)
    matcher.compute_bitmask()  # Some grammars compile, and fail only at their first mask.
    grammar.check_matcher(matcher)
    return tuple(tokens)


def main() -> None:
    os.nice(5)  # The router's streams have priority.
    with socket.socket(fileno=0) as router:
        if not (message := _receive(router)):
            return
        config = msgspec.json.decode(message, type=CompileWorkerConfig)
        folder = Path(config.folder)
        try:
            tokenizer = grammar.load_grammar_tokenizer(folder, config.vocab_size, config.eos_tokens)
        except grammar.GrammarError as error:
            _send(router, msgspec.json.encode(CompileResult(error=str(error))))
            return
        # The validator builds its metaschemas on first use, which each fork would otherwise repeat.
        find_violation(FinishedAnswer(Constraint("json_schema", ANY_OBJECT, ""), "{}"))
        _send(router, msgspec.json.encode(CompileResult()))
        while (message := _receive(router)) is not None:
            if message:
                request = msgspec.json.decode(message, type=CompileRequest)
                _send(router, _compile_in_fork(request, tokenizer, config.whitespace, router))


def _compile_in_fork(
    request: CompileRequest, tokenizer: LLTokenizer, whitespace: str | None, router: socket.socket
) -> bytes:
    """Returns the encoded result. Any message from the router meanwhile kills the fork."""
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        try:
            ours.close()
            router.close()
            # The timer's signal ends the fork even inside llguidance, and even without a parent.
            signal.setitimer(signal.ITIMER_PROF, request.cpu_seconds)
            _send(theirs, msgspec.json.encode(_run(request, tokenizer, whitespace)))
        except BrokenPipeError:
            pass  # The router has killed the parent.
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        ready, _, _ = select.select([ours, router], [], [])
        result = _receive(ours) if ours in ready else None
    os.kill(pid, signal.SIGKILL)
    timed_out = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGPROF
    failure = CompileResult(timed_out=timed_out, was_interrupted=not timed_out)
    return result or msgspec.json.encode(failure)


def _send(sock: socket.socket, message: bytes) -> None:
    sock.sendall(LENGTH_PREFIX.pack(len(message)) + message)


def _receive(sock: socket.socket) -> bytes | None:
    """Returns one message, or None if the other end has closed.

    It never reads ahead, because `select` would not see buffered bytes.
    """

    def read_exactly(size: int) -> bytes | None:
        data = b""
        while len(data) < size and (more := sock.recv(size - len(data), socket.MSG_WAITALL)):
            data += more
        return data if len(data) == size else None

    header = read_exactly(LENGTH_PREFIX.size)
    return header and read_exactly(*LENGTH_PREFIX.unpack(header))


if __name__ == "__main__":
    main()
