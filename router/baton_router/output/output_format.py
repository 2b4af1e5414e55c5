"""How a model writes its reasoning and its tool calls, and what that means for one request."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from baton_router.errors import unsupported_parameter
from baton_router.input.tools import ToolConfig
from baton_router.output import harmony, reasoning, tool_call_formats
from baton_router.output.reasoning import ReasoningFormat, ReasoningState, ReasoningTracker
from baton_router.output.tool_call_formats import ToolCallFormat


@dataclass(frozen=True)
class OutputFormat:
    """A model's formats for tool calls and for reasoning."""

    tool_calls: ToolCallFormat
    tool_call_parser: str | None  # the format's name, or None if the model's own is unknown
    reasoning: ReasoningFormat | None

    @classmethod
    def detect(
        cls, template: str, tool_parser: str, reasoning_parser: str, *, has_tools: bool
    ) -> Self:
        """Chooses the formats from a chat template's source, unless the two flags name them.

        `has_tools` is whether the template renders tool definitions. If it does not, the prompt
        asks the model for the Hermes format.
        """
        reasoning_format = reasoning.find_reasoning_format(template, reasoning_parser)
        default = None if has_tools else "qwen", tool_call_formats.HERMES
        name, calls = tool_call_formats.find_format(template, tool_parser) or default
        if calls is tool_call_formats.HARMONY or reasoning_format is reasoning.HARMONY:
            return cls(tool_call_formats.HARMONY, "gpt-oss", reasoning.HARMONY)  # It is one format.
        return cls(calls, name, reasoning_format)

    @property
    def has_reasoning(self) -> bool:
        return self.reasoning is not None

    def check_tools(self, tools: ToolConfig) -> None:
        """Raises a 400 if the model would write calls that Baton cannot parse.

        When a call is required, a grammar forces the model into a known format.
        """
        if self.tool_call_parser is None and not tools.is_required:
            message = (
                "This model's tool-call format is not supported. Set `tool_choice` to `required`, "
                "or start the server with a --tool-call-parser."
            )
            raise unsupported_parameter("tools", message)


@dataclass(frozen=True)
class OutputLayout:
    """What one request's output may have besides content: reasoning first, and then tool calls."""

    format: OutputFormat
    state: ReasoningState = ReasoningState.OFF  # at the end of the prompt
    tools: ToolConfig | None = None  # None if the model may not call tools
    has_constraint: bool = False  # whether a grammar constrains the content

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """The format of the reasoning, or None if this output can have none."""
        return None if self.state is ReasoningState.OFF else self.format.reasoning

    @property
    def is_harmony(self) -> bool:
        return self.format.reasoning is reasoning.HARMONY

    @property
    def calls_end_reasoning(self) -> bool:
        """Whether a call ends reasoning that is still open.

        A grammar makes the model close its reasoning first, and does not constrain what is in it.
        """
        if not self.tools or self.is_harmony:
            return False
        return not (self.tools.is_enforced or self.has_constraint)

    @cached_property
    def markup(self) -> str:
        """A text that has every marker that the parser looks for."""
        if self.is_harmony:
            return harmony.MARKUP if self.reasoning or self.tools else ""
        tags = f"{self.reasoning.start} {self.reasoning.end} " if self.reasoning else ""
        return tags + self.format.tool_calls.markup if self.tools else tags

    @property
    def stop_marker(self) -> str:
        """The token that ends the model's turn after its calls, if the format has one."""
        return self.format.tool_calls.stop_token if self.tools else ""

    @property
    def reasoning_closing(self) -> str:
        """The text that ends the reasoning when its budget is spent."""
        if self.is_harmony:  # Without the next header, gpt-oss could begin to reason again.
            return harmony.END + harmony.START + ("" if self.tools else harmony.FINAL_HEADER)
        return self.reasoning.end if self.reasoning else ""

    def make_tracker(self, token_bytes: Mapping[int, bytes]) -> ReasoningTracker:
        """Returns a tracker for one output's reasoning. The output must be able to have some."""
        assert self.reasoning
        call_start = self.format.tool_calls.call_start if self.calls_end_reasoning else ""
        return ReasoningTracker(self.reasoning, self.state, token_bytes, call_start)
