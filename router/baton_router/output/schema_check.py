"""`SchemaCheck`, which holds a finished answer or call to the rules that its grammar could not."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from baton_router.input.grammar.spec import Constraint, GrammarSpec
from baton_router.output.blocks import BlockDelta, BlockKind
from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningFormat, ReasoningState

Validator = Callable[[Constraint, str], Awaitable[None]]  # It raises if the JSON is not valid.


@dataclass(frozen=True)
class CheckedSchemas:
    """The schemas of one request that its grammar does not enforce in full."""

    content: Constraint | None
    tools: Mapping[str, Constraint]  # by the tool's name
    check: Validator


def find_checked_schemas(
    spec: GrammarSpec, indices: Sequence[int], layout: OutputLayout, check: Validator
) -> CheckedSchemas | None:
    """Assigns the constraints at `indices` to the content and the tools, if there are any."""
    checked = {spec.constraints[index].param: spec.constraints[index] for index in indices}
    checked.pop("tools", None)  # It stands for the arguments of all tools that are not strict.
    by_param = {each.param: each for each in spec.constraints}
    tools = layout.tools.allowed if layout.tools else ()
    params = {tool.name: f"{tool.param}.parameters" for tool in tools}
    # A bare call could be written as the content, which no tool's schema constrains.
    has_content = bool(by_param.keys() - {"tools", *params.values()})
    candidates = by_param if has_content and layout.format.tool_calls.is_bare else checked
    by_tool = {name: candidates[param] for name, param in params.items() if param in candidates}
    content = next((checked[param] for param in checked.keys() - params.values()), None)
    return CheckedSchemas(content, by_tool, check) if content or by_tool else None


class SchemaCheck:
    """Collects one output's JSON, and checks it before the client learns that it is complete."""

    def __init__(
        self,
        schemas: CheckedSchemas,
        inline_reasoning: ReasoningFormat | None,
        state: ReasoningState,
    ) -> None:
        """`inline_reasoning` is given if the output's text may begin with its reasoning."""
        self._schemas, self._reasoning, self._state = schemas, inline_reasoning, state
        self._text: list[str] = []
        self._arguments: list[str] = []
        self._has_calls = False

    async def push(self, text: str, blocks: Sequence[BlockDelta]) -> None:
        """Adds a completion's text or a chat's blocks, and checks each call that they complete."""
        self._text.append(text)
        for piece in blocks:
            block = piece.block
            if block.kind is BlockKind.TEXT and self._schemas.content:
                self._text.append(piece.text)
            self._has_calls |= block.kind is BlockKind.TOOL_CALL
            if schema := self._schemas.tools.get(block.name):
                self._arguments.append(piece.text)
                if piece.is_end:
                    arguments, self._arguments = "".join(self._arguments), []
                    if not block.is_cut_off:
                        await self._schemas.check(schema, arguments)

    async def finish(self, stop_text: str) -> None:
        """Checks the content of an output that the model ended. It may end with `stop_text`."""
        if self._has_calls or not self._schemas.content:
            return
        text, fmt = "".join(self._text).removesuffix(stop_text), self._reasoning
        if fmt and (self._state is ReasoningState.STARTED or text.lstrip().startswith(fmt.start)):
            text = text.partition(fmt.end)[2]
        await self._schemas.check(self._schemas.content, text)
