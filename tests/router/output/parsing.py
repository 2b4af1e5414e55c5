"""Runs the `OutputParser` on pieces of text, and checks the order of what it emits."""

from typing import NamedTuple

from baton_router.input.tools import ToolDefinition, make_tool_config
from baton_router.output.blocks import BlockKind
from baton_router.output.output_format import OutputFormat, OutputLayout
from baton_router.output.output_parser import OutputParser
from baton_router.output.reasoning import HARMONY, THINK, ReasoningState
from baton_router.output.tool_call_formats import HARMONY as HARMONY_CALLS
from baton_router.output.tool_call_formats import HERMES, TOOL_CALL_FORMATS

FORMATS = {
    f"{name}-{index}": fmt
    for name, versions in TOOL_CALL_FORMATS.items()
    for index, fmt in enumerate(dict.fromkeys(versions))
}


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list  # each is a name and its arguments


def tool_config(parameters=None, names="fg", mode="auto", *, strict=False, is_parallel=True):
    tools = [ToolDefinition(name, None, parameters, strict, f"tools.{name}") for name in names]
    return make_tool_config(tools, mode, None, is_parallel)


def layout_of(fmt=None, state=ReasoningState.OFF, tools=None):
    if fmt is HARMONY_CALLS:  # A new turn of gpt-oss always begins with a header.
        state = ReasoningState.MAY_START if state is ReasoningState.OFF else state
    output_format = OutputFormat(fmt or HERMES, "", HARMONY if fmt is HARMONY_CALLS else THINK)
    return OutputLayout(output_format, state, fmt and (tools or tool_config()))


def parse_blocks(pieces, layout, *, is_cut_off=False, stop_string="", **options):
    """Returns each block with its whole text."""
    parser, texts, current = OutputParser(layout, **options), {}, None
    for at, piece in enumerate(pieces, 1):
        ending = {"is_cut_off": is_cut_off, "stop_string": stop_string} if at == len(pieces) else {}
        for delta in parser.push(piece, is_last=bool(ending), **ending):
            assert current is (None if delta.is_start else delta.block)
            assert delta.block.index == len(texts) - (not delta.is_start)
            texts[delta.block] = texts.get(delta.block, "") + delta.text
            current = None if delta.is_end else delta.block
    assert current is None
    return texts


def parse(pieces, layout, **options):
    blocks = parse_blocks(pieces, layout, **options).items()
    return Parsed(
        "".join(text for block, text in blocks if block.kind is BlockKind.REASONING),
        "".join(text for block, text in blocks if block.kind is BlockKind.TEXT),
        [(block.name, text) for block, text in blocks if block.kind is BlockKind.TOOL_CALL],
    )
