"""Reads tool calls in any `ToolCallFormat`, and streams their arguments as JSON."""

import json
import re
from collections.abc import Mapping

from baton_router.input.tools import ToolDefinition
from baton_router.output.argument_syntax import RawStringSyntax, TaggedSyntax
from baton_router.output.blocks import BlockKind, BlockWriter
from baton_router.output.literals import convert_literal, quoted
from baton_router.output.scanner import Parse, Sink, StreamScanner
from baton_router.output.tool_call_formats import ToolCallFormat
from baton_router.output.value_casting import NOT_STRING, STRING, ValueCaster, ValueTypes

_NAME_END = re.compile(r"[^\w.:/-]", re.ASCII)
_MARKUP_PIECE = re.compile(r"<[^<>]*>|[^<\s]+")
_ARGUMENT_KEYS = "arguments", "parameters"


class CallParser:
    """Parses the tool calls of one output. Its steps share a scanner with the `OutputParser`."""

    def __init__(
        self,
        fmt: ToolCallFormat,
        tools: Mapping[str, ToolDefinition],
        scanner: StreamScanner,
        blocks: BlockWriter,
    ) -> None:
        """`tools` has the tools that may be called, by name."""
        self.format, self._tools, self._scanner, self._blocks = fmt, tools, scanner, blocks
        self.stop_string = ""  # the one that has ended the output, if any has

    def parse_calls(self, trigger: str) -> Parse[str]:
        """Parses the calls that follow a trigger, for as long as they need no new one.

        Returns the text that it consumed and that turned out not to be a call. If the output ends
        before a call has its name, that markup is dropped.
        """
        fmt, scanner = self.format, self._scanner
        markup = fmt.after(trigger) if trigger else fmt.start
        while True:
            scanner.captured = captured = [trigger]
            is_call = yield from (self._json_call if fmt.is_json else self._marked_call)(markup)
            scanner.captured = None
            if not is_call:
                text, is_last = "".join(captured), (yield from scanner.is_exhausted())
                return "" if is_last and self._began_call(trigger, text) else text
            markup, trigger = fmt.start, ""
            yield from scanner.accept_markup(fmt.separator)
            is_closed = yield from scanner.accept_markup(fmt.closing)
            yield from scanner.skip_space()
            may_go_on = fmt.is_bare or not is_closed
            if not (may_go_on and (yield from scanner.peek()) == fmt.start[0]):
                return ""

    def start_call(self, name: str | None) -> bool:
        """Starts the block of a call, unless the name is unknown. Returns whether it did."""
        if name is None or name not in self._tools:
            return False
        self._blocks.start_call(name)
        self._scanner.captured, self._scanner.has_calls = None, True
        return True

    def json_arguments(self) -> Parse[bool]:
        """Parses arguments that are JSON, and returns whether they were complete.

        An object or an array is streamed, and any other value is written whole.
        """
        yield from self._scanner.skip_space()
        if (yield from self._scanner.peek()) in ("{", "["):
            return (yield from self._scanner.json_value(self._write))
        pieces: list[str] = []
        if is_complete := (yield from self._scanner.json_value(pieces.append)):
            self._write(_normalize_arguments("".join(pieces)) or "{}")
        return is_complete

    def _began_call(self, trigger: str, text: str) -> bool:
        """Whether the last `text` of an output is a call's markup, rather than content."""
        if trigger == self.format.trigger:
            return text.rstrip() == trigger or bool(re.match(self.format.call_start, text))
        return self._scanner.is_cut_off or self._scanner.has_calls or not self.format.is_bare

    def _is_interrupted(self) -> bool:
        """Whether the output's end leaves it open if the current call has more arguments."""
        stop = self.stop_string
        is_stopped_early = stop.isspace() or not self.format.end.startswith(stop.strip())
        return self._scanner.is_cut_off or is_stopped_early

    def _marked_call(self, markup: str) -> Parse[bool]:
        """Parses a call whose name stands between markers. Returns whether it was one."""
        fmt, scanner = self.format, self._scanner
        if not (yield from scanner.accept_markup(markup)):
            return False
        yield from scanner.skip_space()
        name = (yield from scanner.word(_NAME_END)) or ""
        name = name.removeprefix(fmt.name_prefix)
        if fmt.id and (yield from scanner.accept(fmt.id.before)):
            yield from scanner.word(_NAME_END)
        elif fmt.id:  # Kimi's id has only characters that a name may have.
            name = re.sub(f"{re.escape(fmt.id.before)}{fmt.id.regex}$", "", name)
        if fmt.empty_end and (yield from scanner.accept(fmt.empty_end)):
            if is_call := self.start_call(name):
                self._write("{}")
                self._blocks.end()
            return is_call
        # Mistral's models may leave out the marker before the arguments.
        has_header = (yield from scanner.accept_markup(fmt.middle)) or scanner.text[:1] == "{"
        if not (has_header and self.start_call(name)):
            return False
        yield from scanner.skip_space()
        if isinstance(fmt.syntax, TaggedSyntax) and (yield from scanner.peek()) != "{":
            is_complete = yield from self._tagged_arguments(fmt.syntax, self._tools[name])
        elif isinstance(fmt.syntax, RawStringSyntax) and (yield from scanner.peek()) == "{":
            is_complete = yield from convert_literal(scanner, self._write, fmt.syntax.quote)
        else:
            is_complete = yield from self.json_arguments()
        yield from self._end_call(is_complete)
        return True

    def _end_call(self, is_complete: bool) -> Parse[None]:
        """Ends the call's block, and skips those pieces of its closing markup that are there."""
        self._blocks.end(is_cut_off=not is_complete)
        for piece in _MARKUP_PIECE.findall(self.format.end):
            yield from self._scanner.accept_markup(piece)

    def _tagged_arguments(self, syntax: TaggedSyntax, tool: ToolDefinition) -> Parse[bool]:
        """Parses XML-like arguments, and returns whether they were complete."""
        scanner, before = self._scanner, "{"
        has_more: bool | None = yield from scanner.accept_markup(syntax.key_start)
        key_end, *other_markup = syntax.key_end.replace("><", "> <").split()
        while has_more:
            pieces: list[str] = []
            if not (yield from scanner.until([key_end], pieces.append)):
                return False
            key = "".join(pieces).strip()
            if (yield from scanner.accept_markup("".join(other_markup))):
                is_typed = syntax.json_key_end
                types = STRING if is_typed else ValueTypes.of_argument(tool.parameters, key)
            else:
                yield from scanner.until([">"], lambda _: None)
                types = NOT_STRING
            self._write(f"{before}{quoted(key)}: ")
            before = ", "
            if (has_more := (yield from self._tagged_value(syntax, types))) is None:
                return False
        if (yield from scanner.is_exhausted()) and self._is_interrupted():
            return False
        self._write("{}" if before == "{" else "}")
        return True

    def _tagged_value(self, syntax: TaggedSyntax, types: ValueTypes) -> Parse[bool | None]:
        """Parses one value. Returns whether another argument follows, or None if it has no end."""
        scanner = self._scanner
        yield from scanner.accept(syntax.padding)
        if "string" not in types.types:
            yield from scanner.skip_space()
            if types.has_container((yield from scanner.peek())):
                yield from convert_literal(scanner, self._write)
                # Further text makes the JSON invalid, which is safer than to lose a part of it.
                return (yield from self._until_value_end(syntax, self._write_without_space))
        caster = ValueCaster(types, self._write)
        if (has_more := (yield from self._until_value_end(syntax, caster.push))) is not None:
            caster.finish()
        return has_more

    def _until_value_end(self, syntax: TaggedSyntax, sink: Sink) -> Parse[bool | None]:
        """Sends the rest of a value to `sink`, and returns what `_tagged_value` does.

        Nothing in a value is escaped, so it may contain its own closing tag. That tag ends the
        value only where the next argument, the call's end or the output's end follows it.
        """
        scanner, call_end = self._scanner, self.format.end
        ends = syntax.value_end, call_end
        markers = list(dict.fromkeys([*(syntax.padding + each for each in ends), *ends]))
        while marker := (yield from scanner.until(markers, sink)):
            space = yield from scanner.skip_space()
            if marker.endswith(syntax.value_end):
                if (yield from scanner.accept(syntax.key_start)):
                    return True
                for closing_tag in call_end.split():
                    if (yield from scanner.accept(closing_tag)):
                        scanner.text = closing_tag + scanner.text  # `_end_call` consumes it.
                        return False
            # A model may leave out either closing tag of its last value.
            if (yield from scanner.is_exhausted()):
                return None if self._is_interrupted() else False
            sink(marker + space[: len(space.removesuffix(syntax.padding))])
            if syntax.padding and space.endswith(syntax.padding):
                scanner.text = syntax.padding + scanner.text  # It may begin the real end.
        return None

    def _json_call(self, markup: str) -> Parse[bool]:
        """Parses a call that is one JSON object, with a `name` and `arguments` in any order."""
        scanner, has_name = self._scanner, False
        is_complete: bool | None = None  # None until the arguments have been read
        buffered: list[str] = []  # arguments that came before the name
        has_more = yield from scanner.accept_markup(markup[: markup.index("{") + 1])
        while has_more and (key := (yield from self._key())) is not None:
            if key == "name" and not has_name:
                if not (has_name := self.start_call((yield from self._string()))):
                    return False
                self._write(_normalize_arguments("".join(buffered)))
            elif key in _ARGUMENT_KEYS and is_complete is None:
                step = self.json_arguments() if has_name else scanner.json_value(buffered.append)
                is_complete = yield from step
            elif has_name or key in ("type", "id") or not self.format.is_bare:
                yield from scanner.json_value(lambda _: None)
            else:
                return False  # It is content, which should not have to wait for the object's end.
            has_more = yield from scanner.accept_markup(",")
        if has_name:
            if is_complete is None and (yield from scanner.peek()) == "}":
                self._write("{}")
                is_complete = True
            yield from self._end_call(bool(is_complete))
        return has_name

    def _key(self) -> Parse[str | None]:
        key = yield from self._string()
        if key is None or not (yield from self._scanner.accept_markup(":")):
            return None
        yield from self._scanner.skip_space()
        return key

    def _string(self) -> Parse[str | None]:
        pieces: list[str] = []
        yield from self._scanner.skip_space()
        if (yield from self._scanner.peek()) != '"':
            return None
        yield from self._scanner.json_value(pieces.append)
        return _decode_string("".join(pieces))

    def _write(self, arguments: str) -> None:
        self._blocks.write(BlockKind.TOOL_CALL, arguments)

    def _write_without_space(self, text: str) -> None:
        self._write("".join(text.split()))


def _decode_string(literal: str) -> str | None:
    """Returns the value of a JSON string, or None if it is not valid."""
    try:
        text: str = json.loads(literal, strict=False)
        text.encode()  # An unpaired surrogate could not be written to the response.
    except ValueError:
        return None
    return text


def _normalize_arguments(arguments: str) -> str:
    """Handles models that put their arguments' JSON inside a string, or write null for none."""
    if arguments.startswith('"') and (text := _decode_string(arguments)) is not None:
        return text or "{}"
    return "{}" if arguments == "null" else arguments
