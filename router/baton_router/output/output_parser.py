"""The reasoning and tool-call parser, which splits a chat's streamed text into ordered blocks."""

import re
from functools import partial

from baton_router.output import harmony
from baton_router.output.blocks import BlockDelta, BlockKind, BlockWriter
from baton_router.output.call_parser import CallParser
from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningFormat, ReasoningState
from baton_router.output.scanner import Parse, StreamScanner


class OutputParser:
    """Parses one choice's text incrementally, for every chat API, streamed or not.

    A malformed call, or one that names an unknown tool, is returned as text. White space around
    calls and around the reasoning is dropped, and so are the newlines after the reasoning. Markup
    that the output's end cuts off is dropped too.
    """

    def __init__(self, layout: OutputLayout, *, separate_reasoning: bool = True) -> None:
        """Without `separate_reasoning`, the reasoning and its markers are text."""
        self.blocks, self._scanner = BlockWriter(), StreamScanner()
        self._layout, self._separate_reasoning = layout, separate_reasoning
        self._calls: CallParser | None = None
        if layout.tools:
            tools = {tool.name: tool for tool in layout.tools.allowed}
            self._calls = CallParser(layout.format.tool_calls, tools, self._scanner, self.blocks)
        # White space that is dropped if a call or the reasoning's end follows it, and the number of
        # calls when it was found.
        self._held_space, self._num_calls_before_space = "", 0
        self._is_plain = not layout.markup  # whether all further text is content as it stands
        self._parser = self._parse_output()

    def push(
        self, text: str, *, is_last: bool, is_cut_off: bool = False, stop_string: str = ""
    ) -> list[BlockDelta]:
        """Adds the next piece of text, and returns all that can be parsed with certainty.

        `is_cut_off` says that the last piece ends at a limit, and not where the model ended it.
        `stop_string` is the one at which it ends, if there is one.
        """
        if stop_string and self._calls:
            self._calls.stop_string = stop_string
        if self._is_plain:
            self.blocks.write(BlockKind.TEXT, text)
        else:
            scanner = self._scanner
            scanner.text += text
            scanner.has_ended, scanner.is_cut_off = is_last, is_cut_off
            next(self._parser, None)
        if is_last:
            self.blocks.end()
        return self.blocks.take()

    def _parse_output(self) -> Parse[None]:
        reasoning, scanner = self._layout.reasoning, self._scanner
        trigger = (yield from self._parse_reasoning(reasoning)) if reasoning else ""
        if self._layout.is_harmony:
            yield from self._parse_messages(has_header=reasoning is not None)
        elif self._calls:
            # If a call has ended the reasoning, the model may still write the closing marker.
            stray_markers = [reasoning.end] if reasoning and trigger else []
            yield from self._parse_text_and_calls(self._calls, trigger, stray_markers)
        else:
            self._is_plain = True
            self.blocks.write(BlockKind.TEXT, self._held_space + scanner.text)

    def _parse_reasoning(self, fmt: ReasoningFormat) -> Parse[str]:
        """Parses any reasoning at the output's start. Returns the trigger if a call ends it."""
        scanner, is_separate = self._scanner, self._separate_reasoning
        self._held_space = yield from scanner.skip_space()
        start = fmt.start if (yield from scanner.accept(fmt.start)) else ""
        if not (start or self._layout.state is ReasoningState.STARTED):
            return ""
        if is_separate:
            self._held_space = ""
            yield from scanner.skip_space()
        else:
            self._write_text(start)
        write = self._write_reasoning if is_separate else self._write_text
        calls = self._layout.format.tool_calls
        markers = [fmt.end, calls.trigger] if self._layout.calls_end_reasoning else [fmt.end]
        while (marker := (yield from scanner.until(markers, write))) == calls.trigger:
            following = yield from scanner.skip_space()
            if (yield from scanner.accept(fmt.end)):  # Its `<` would pass for a call's next tag.
                write(marker + following)
                marker = fmt.end
                break
            char = yield from scanner.peek()
            if not char or re.fullmatch(calls.call_start, marker + following + char):
                self._held_space = ""
                return marker
            write(marker + following)
        if not is_separate:
            write(marker or "")
            return ""
        self._held_space = ""
        self.blocks.end()
        # Only newlines are skipped, since a grammar may require content to start with a space.
        while (yield from scanner.accept("\n")):
            pass
        return ""

    def _parse_text_and_calls(
        self, calls: CallParser, trigger: str, stray_markers: list[str]
    ) -> Parse[None]:
        """Parses the rest of the output. `trigger` is one that has just been consumed, or ""."""
        scanner, fmt = self._scanner, calls.format
        stray_markers = [*stray_markers, *filter(None, [fmt.stop_token])]
        markers = [fmt.trigger, *stray_markers]
        if fmt.late_trigger and self._layout.calls_end_reasoning:  # No grammar guards this one.
            markers.append(fmt.late_trigger)
        if trigger:
            self._write_text((yield from calls.parse_calls(trigger)))
        elif fmt.is_bare:
            self._held_space += yield from scanner.skip_space()
            if (yield from scanner.peek()) == "{":
                self._write_text((yield from calls.parse_calls("")))
        if self._layout.has_constraint and not self.blocks.num_tool_calls:
            # The grammar allows calls only in place of the content, which may have any marker.
            self._write_text((yield from scanner.skip_space()))
            if (yield from scanner.accept(fmt.trigger)):
                self._write_text((yield from calls.parse_calls(fmt.trigger)))
            markers = markers if self.blocks.num_tool_calls else []
        while marker := (yield from scanner.until(markers, self._write_text)):
            if marker in stray_markers:
                yield from scanner.skip_space()
            else:
                self._write_text((yield from calls.parse_calls(marker)))
        if not (self.blocks.num_tool_calls or scanner.is_cut_off):
            self.blocks.write(BlockKind.TEXT, self._held_space)

    def _parse_messages(self, *, has_header: bool) -> Parse[None]:
        """Parses harmony's messages. Without `has_header`, the prompt has the first one's."""
        scanner, calls = self._scanner, self._calls
        while True:
            header = (yield from self._parse_header()) if has_header else harmony.parse_header("")
            has_header = True
            if header.recipient and calls and calls.start_call(header.recipient):
                self.blocks.end(is_cut_off=not (yield from calls.json_arguments()))
                end = yield from scanner.until(harmony.BODY_ENDS, lambda _: None)
            else:
                is_reasoning = header.is_analysis and self._separate_reasoning
                kind = BlockKind.REASONING if is_reasoning else BlockKind.TEXT
                end = yield from scanner.until(harmony.BODY_ENDS, partial(self.blocks.write, kind))
                self.blocks.end()
            if not end:
                return

    def _parse_header(self) -> Parse[harmony.MessageHeader]:
        """Parses a message's header. Text that begins with none is taken as a final message."""
        pieces: list[str] = []
        space = self._held_space + (yield from self._scanner.skip_space())
        self._held_space = ""
        for start in harmony.HEADER_STARTS:
            if (yield from self._scanner.accept(start)):
                pieces.append(start)
                if not (yield from self._scanner.until([harmony.MESSAGE], pieces.append)):
                    pieces.clear()
                break
        else:
            self._scanner.text = self._scanner.text and space + self._scanner.text
        return harmony.parse_header("".join(pieces))

    def _write_reasoning(self, text: str) -> None:
        self.blocks.write(BlockKind.REASONING, self._hold_trailing_space(text))

    def _write_text(self, text: str) -> None:
        self.blocks.write(BlockKind.TEXT, self._hold_trailing_space(text))

    def _hold_trailing_space(self, text: str) -> str:
        """Returns the held white space followed by `text`, and holds back any at the end."""
        if self._num_calls_before_space != self.blocks.num_tool_calls:
            self._held_space, self._num_calls_before_space = "", self.blocks.num_tool_calls
        if not (stripped := text.rstrip()):
            self._held_space += text
            return ""
        ready, self._held_space = self._held_space + stripped, text[len(stripped) :]
        return ready
