"""`OutputFormat`: how one model writes its reasoning and its tool calls."""

from dataclasses import dataclass
from typing import Self

from baton_router.errors import unsupported_parameter
from baton_router.input.grammar.spec import Constraint, GrammarBuilder, GrammarSpec
from baton_router.input.tools import ToolConfig
from baton_router.output import tool_call_formats as formats
from baton_router.output.reasoning import THINK_END, THINK_START, ReasoningState

_ALWAYS_REASONING_PARSERS = "deepseek-r1", "qwen3-thinking"  # These models omit `<think>`.


@dataclass(frozen=True)
class OutputFormat:
    """A model's formats for tool calls and for reasoning."""

    tool_calls: formats.ToolCallFormat
    tool_call_parser: str | None  # the format's name, or None if the model's own is unknown
    has_reasoning: bool
    always_reasons: bool

    @classmethod
    def detect(cls, template: str, tool_parser: str, reasoning: str, *, has_tools: bool) -> Self:
        """Chooses the formats from a chat template's source, unless the two flags name them.

        `has_tools` is whether the template renders tool definitions.
        """
        has_reasoning = THINK_END in template or THINK_START in template
        if reasoning != "auto":
            has_reasoning = reasoning != "none"
        known = formats.TOOL_CALL_FORMATS.get(tool_parser) or formats.detect_format(template)
        fmt = known or formats.HERMES
        names = (name for name, each in formats.TOOL_CALL_FORMATS.items() if each is fmt)
        name = None if not known and has_tools else next(names)
        return cls(fmt, name, has_reasoning, reasoning in _ALWAYS_REASONING_PARSERS)

    def tool_call_format(self, tools: ToolConfig) -> formats.ToolCallFormat:
        """Returns the format in which the model will write its tool calls.

        When a call is required, a grammar forces the model into a known format. Otherwise the
        model uses the format that it was trained on, which Baton has to be able to parse.
        """
        if self.tool_call_parser is None and not tools.is_required:
            message = (
                "This model's tool-call format is not supported. Set `tool_choice` to `required`, "
                "or start the server with a --tool-call-parser."
            )
            raise unsupported_parameter("tools", message)
        return self.tool_calls

    def reasoning_state(self, prompt_tail: str, is_chat: bool) -> ReasoningState:
        """Returns a reasoning model's state after a prompt that ends with `prompt_tail`."""
        prompt_tail = prompt_tail.rstrip()
        if prompt_tail.endswith(THINK_END):
            return ReasoningState.OFF
        if prompt_tail.endswith(THINK_START):
            return ReasoningState.STARTED
        if not is_chat:
            return ReasoningState.OFF
        return ReasoningState.STARTED if self.always_reasons else ReasoningState.MAY_START

    def grammar_spec(
        self,
        builder: GrammarBuilder,
        reasoning: ReasoningState,
        tools: ToolConfig | None,
        content: Constraint | None,
    ) -> GrammarSpec | None:
        """Returns the grammar of the whole output, or None if nothing in it is constrained.

        The grammar allows free reasoning first, and then tool calls or the constrained `content`.
        """
        if not (content or (tools and tools.is_enforced)):
            return None
        body = builder.reference(content) if content and not (tools and tools.is_required) else ""
        if tools:
            body = tools.grammar(builder, self.tool_calls, body or None)
        if reasoning is ReasoningState.OFF:
            return builder.build(body)
        start = builder.literal(THINK_START)
        if reasoning is ReasoningState.STARTED:
            # The model may repeat `<think>`. Free text covers that, unless it is an added token.
            start = f"{start}?" if start.startswith("<[") else ""
        block = f"({start} {builder.text_until(THINK_END)} /\\n{{1,2}}/?)"
        return builder.build(f"{block}{'?' * (reasoning is ReasoningState.MAY_START)} {body}")
