"""Builds the grammar of a whole output: free reasoning, and then tool calls or constrained content.

The markup in it comes from the same `ToolCallFormat` and `ReasoningFormat` that the parser reads.
"""

import re

from baton_router.input.grammar.spec import (
    ANY_OBJECT,
    ANY_TEXT,
    Constraint,
    GrammarBuilder,
    GrammarSpec,
)
from baton_router.input.tools import ToolConfig, ToolDefinition
from baton_router.output import harmony
from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningState
from baton_router.output.tool_call_formats import ToolCallFormat

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')


def output_grammar(
    builder: GrammarBuilder, layout: OutputLayout, content: Constraint | None
) -> GrammarSpec | None:
    """Returns the grammar of one request's output, or None if nothing in it is constrained."""
    tools, reasoning = layout.tools, layout.reasoning
    if not (content or (tools and tools.is_enforced)):
        return None
    body = builder.reference(content) if content and not (tools and tools.is_required) else ""
    if layout.is_harmony:
        return builder.build(_harmony(builder, layout, body))
    if tools:
        body = _CallRules(builder, layout.format.tool_calls, tools).output(body)
    if not reasoning:
        return builder.build(body)
    start = builder.literal(reasoning.start)
    if layout.state is ReasoningState.STARTED:
        # The model may repeat the start. Free text covers that, unless it has an added token.
        start = f"({start})?" if start.startswith("<[") else ""
    else:
        start = f'"\\n"? {start}'  # GLM-4.5 begins its turn with a newline.
    block = f"({start} {builder.text_until(reasoning.end)} /\\n{{1,2}}/?)"
    return builder.build(f"{block}{'?' * (layout.state is ReasoningState.MAY_START)} {body}")


class _CallRules:
    """Writes the Lark expressions for one request's tool calls."""

    def __init__(self, builder: GrammarBuilder, fmt: ToolCallFormat, tools: ToolConfig) -> None:
        self._builder, self._format, self._tools = builder, fmt, tools

    def output(self, content: str) -> str:
        """Matches an output that has, or may have, calls.

        `content` is the expression for an output without calls. If it is empty, any text may be.
        """
        builder, fmt, tools = self._builder, self._format, self._tools
        if fmt.is_bare:
            return self._bare_output(content)
        call = builder.rule(" | ".join(map(self._call, tools.allowed)))
        more = f"({builder.literal(fmt.separator + fmt.start)} {call})*" * tools.is_parallel
        rest = builder.rule(f"{call} {more} {builder.literal(fmt.closing)}")
        calls = f"{builder.literal(fmt.opening + fmt.start)} {rest}"
        if tools.is_required:
            return calls
        if content:
            return f"({calls} | {content})"
        # Free text ends with the trigger, so the first call continues from there.
        after_trigger = builder.literal(fmt.after(fmt.trigger))
        return f"({builder.text_until(fmt.trigger)} {after_trigger} {rest} | {ANY_TEXT})"

    def arguments(self, tool: ToolDefinition) -> str:
        """Matches a call's arguments: those of the tool's schema, or else any."""
        any_object = Constraint("json_schema", ANY_OBJECT, "tools")
        return self._builder.reference(
            self._tools.schema_of(tool) or any_object, self._format.syntax
        )

    def _bare_output(self, content: str) -> str:
        """Matches the output in a format whose calls are plain JSON objects, as in Llama 3.

        llguidance takes the longest lexeme and never backtracks. So a call must be split into the
        same lexemes as any other JSON, or `content` could not start with an object of its own.
        """
        builder, fmt, tools = self._builder, self._format, self._tools

        def lexemes(text: str) -> str:
            return " ".join(map(builder.literal, _JSON_LEXEME.findall(text)))

        heads = (lexemes(fmt.start + tool.name + fmt.middle) for tool in tools.allowed)
        bodies = (f"{self.arguments(tool)} {lexemes(fmt.end)}" for tool in tools.allowed)
        call = builder.rule(" | ".join(map("{} {}".format, heads, bodies)))
        more = f" ({builder.literal(fmt.separator)} {call})*" * tools.is_parallel
        calls = builder.rule(call + more)
        is_token = (trigger := builder.literal(fmt.trigger)).startswith("<[")
        triggered_calls = f"{trigger}? {calls}" if is_token else calls
        if tools.is_required:
            return triggered_calls
        if content:
            return f"({triggered_calls} | {content})"
        text = r"/\s*([^{\s](?s:.*))?/"  # any text that does not start with a brace
        return f"({calls} | {builder.text_until(fmt.trigger, text)} {calls} | {text})"

    def _call(self, tool: ToolDefinition) -> str:
        """Matches one call from its name on."""
        fmt, literal = self._format, self._builder.literal
        name, arguments = fmt.name_prefix + tool.name, self.arguments(tool)
        if not fmt.id:
            return f"{literal(name + fmt.middle)} {arguments} {literal(fmt.end)}"
        id = f"/{fmt.id.regex}/ {literal(fmt.id.after)}"
        if fmt.is_json:
            end = f"({literal(fmt.id.before)} {id})? {literal(fmt.end)}"
            return f"{literal(name + fmt.middle)} {arguments} {end}"
        header = f"{literal(name + fmt.id.before)} {id} {literal(fmt.middle)}"
        return f"{header} {arguments} {literal(fmt.end)}"


def _harmony(builder: GrammarBuilder, layout: OutputLayout, content: str) -> str:
    """Matches gpt-oss's messages: its analysis, and then a final message or one call."""
    literal, tools = builder.literal, layout.tools
    if not layout.reasoning:  # The prompt ends inside a final message.
        return content or builder.text_until(harmony.END) + "?"
    # The parser ends a message at any of these markers, even if the model spells one out.
    markers = "|".join(re.escape(each) for each in harmony.BODY_ENDS)
    text = f"{ANY_TEXT} & ~/(?s:.*)({markers})(?s:.*)/"
    rest_of_message = builder.terminal(text, then=harmony.END + harmony.START)
    options = []
    if not (tools and tools.is_required):
        typed = harmony.FINAL_HEADER.replace(harmony.MESSAGE, " <|constrain|>json<|message|>")
        header = f"({literal(harmony.FINAL_HEADER)} | {literal(typed)})"
        options.append(f"{header} {content or builder.terminal(text)}")
    if tools:
        rules = _CallRules(builder, layout.format.tool_calls, tools)
        headers = (" | ".join(map(literal, harmony.call_headers(t.name))) for t in tools.allowed)
        calls = " | ".join(map("({}) {}".format, headers, map(rules.arguments, tools.allowed)))
        preamble = f"({literal(harmony.COMMENTARY_HEADER)} {rest_of_message})?"
        options.append(f"{preamble * (not (tools.is_required or content))} {builder.rule(calls)}")
    analysis = f"({literal(harmony.ANALYSIS_HEADER)} {rest_of_message})?"
    is_open = layout.state is ReasoningState.STARTED
    return f"{rest_of_message if is_open else analysis} ({' | '.join(options)})"
