"""The formats in which models write tool calls.

One `ToolCallFormat` drives the parser (`call_parser.py`), the grammar (`input/output_grammar.py`),
and the text of calls that a chat template cannot render. To support another format, declare it here
and add it to `TOOL_CALL_FORMATS` and to the settings.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from baton_router.output.argument_syntax import ArgumentSyntax, RawStringSyntax, TaggedSyntax


class WrittenId(NamedTuple):
    """An id that the model writes into a call. The client gets an id of Baton's own instead."""

    before: str
    regex: str
    after: str = ""
    example: str = ""  # A format string for the call's index. It is empty if the id is optional.


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The markup around the names and arguments of a model's tool calls.

    One call is `start name_prefix NAME middle ARGUMENTS end`. The calls of one output are joined by
    `separator`, and stand between `opening` and `closing`. The parser ignores white space in all of
    these, and the grammar requires it as it is declared.
    """

    signature: str  # a regex that finds this format in a chat template's source
    start: str
    middle: str
    end: str
    trigger: str  # the marker with which the calls begin
    separator: str = ""
    opening: str = ""
    closing: str = ""
    syntax: ArgumentSyntax | None = None  # None if the arguments are JSON
    name_prefix: str = ""
    id: WrittenId | None = None  # It follows the name, or the arguments in a call that `is_json`.
    is_json: bool = False  # Each call is one JSON object, with any key order and white space.
    is_bare: bool = False  # The trigger is optional when the output starts with a call.
    stop_token: str = ""  # This token ends the model's turn after its calls.
    # These two are variations that models write where no grammar holds them to the format.
    late_trigger: str = ""  # where a call begins if the markup before it is missing or invalid
    empty_end: str = ""  # It replaces `middle` and `end` in a call without arguments.

    def render(self, calls: Sequence[tuple[str, str]]) -> str:
        """Writes calls as the model would. Each is a name and its arguments as JSON."""
        texts = []
        for index, (name, arguments) in enumerate(calls):
            if self.id and self.id.example:
                name += self.id.before + self.id.example.format(index)
            header = self.start + self.name_prefix + name + self.middle
            texts.append(header + self._render_arguments(arguments) + self.end)
        return self.opening + self.separator.join(texts) + self.closing

    def after(self, trigger: str) -> str:
        """Returns the markup between a trigger and the first call's name."""
        return (self.opening + self.start).split(trigger, 1)[-1]

    @cached_property
    def call_start(self) -> str:
        """A regex for a trigger and enough text to tell a call from a mention of the trigger."""
        rest = self.after(self.trigger).strip()
        following = rf"\s{{0,8}}{re.escape(rest[0])}" if rest else r"\w"
        return f"{re.escape(self.trigger)}(?a:{following})"  # The classes are ASCII, as names are.

    @cached_property
    def markup(self) -> str:
        """A text that has every marker of the format."""
        sample = self.render([("a", '{"a": "a", "b": 1}')])
        return " ".join([self.trigger, sample, self.stop_token])

    def _render_arguments(self, text: str) -> str:
        try:
            if self.syntax and isinstance(arguments := json.loads(text), dict):
                (rendered := self.syntax.render(arguments)).encode()  # It rejects lone surrogates.
                return rendered
        except (ValueError, RecursionError):
            pass  # Arguments that were cut off, for example, stay as they are.
        return text


_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _deepseek(words: str) -> str:
    """Returns one of DeepSeek V3's markers, which use look-alikes of `|` and `_`."""
    return f"<{_BAR}tool {words}{_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


def _dsml(section: str, space: str = "") -> ToolCallFormat:
    """Returns a version of DeepSeek's markup language, whose calls stand in the tag `section`."""
    tag = f"{_BAR}DSML{_BAR}{space}"
    return ToolCallFormat(
        signature=rf"(?s)^(?=.*DSML).*[{_BAR}'\"}}]{space}{section}(>|(?<={_BAR}{space}{section}))",
        trigger=f"<{tag}{section}>",
        opening=f"<{tag}{section}>\n",
        start=f'<{tag}invoke name="',
        middle='">\n',
        end=f"</{tag}invoke>",
        separator="\n",
        closing=f"\n</{tag}{section}>",
        syntax=TaggedSyntax(
            key_start=f'<{tag}parameter name="',
            key_end='" string="true">',
            json_key_end='" string="false">',
            value_end=f"</{tag}parameter>",
            empty="\n",
        ),
        late_trigger=f"<{tag}invoke",
        empty_end='"/>',
    )


HERMES = ToolCallFormat(
    signature="<tool_call>",
    trigger="<tool_call>",
    start='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    end="}\n</tool_call>",
    separator="\n",
    is_json=True,
)
LLAMA3 = ToolCallFormat(
    signature=r'(?s)^(?=.*<\|start_header_id\|>).*"parameters"',
    trigger="<|python_tag|>",
    start='{"name": "',
    middle='", "parameters": ',
    end="}",
    separator="; ",
    is_json=True,
    is_bare=True,
)
QWEN3_CODER = ToolCallFormat(  # Qwen3.5 and later, and Nemotron, use it too.
    signature="(?s)^(?=.*<tool_call>).*<function=",
    trigger="<tool_call>",
    start="<tool_call>\n<function=",
    middle=">\n",
    end="</function>\n</tool_call>",
    separator="\n",
    syntax=TaggedSyntax("<parameter=", ">", "</parameter>", padding="\n"),
    late_trigger="<function=",
)
GLM47 = ToolCallFormat(
    signature="<arg_key>",
    trigger="<tool_call>",
    start="<tool_call>",
    middle="",
    end="</tool_call>",
    syntax=TaggedSyntax("<arg_key>", "</arg_key><arg_value>", "</arg_value>", after_value=""),
)
GLM45 = replace(
    GLM47,
    signature=r"</arg_key>(\r?\n|\\n)",
    middle="\n",
    separator="\n",
    syntax=TaggedSyntax("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
)
DEEPSEEK_V31 = ToolCallFormat(
    signature=_deepseek("calls begin"),
    trigger=_deepseek("calls begin"),
    opening=_deepseek("calls begin"),
    start=_deepseek("call begin"),
    middle=_deepseek("sep"),
    end=_deepseek("call end"),
    closing=_deepseek("calls end"),
    late_trigger=_deepseek("call begin"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    signature=f"(?s)^(?=.*{_deepseek('calls begin')}).*```json",
    start=f"{_deepseek('call begin')}function{_deepseek('sep')}",
    middle="\n```json\n",
    end=f"\n```{_deepseek('call end')}",
    separator="\n",
)
DEEPSEEK_V32 = _dsml("function_calls")
DEEPSEEK_V4 = _dsml("tool_calls")
DEEPSEEK_V41 = _dsml("calls", space=" ")
MINIMAX_M2 = ToolCallFormat(
    signature="<minimax:tool_call>",
    trigger="<minimax:tool_call>",
    opening="<minimax:tool_call>\n",
    start='<invoke name="',
    middle='">\n',
    end="</invoke>",
    separator="\n",
    closing="\n</minimax:tool_call>",
    syntax=TaggedSyntax('<parameter name="', '">', "</parameter>"),
    late_trigger="<invoke name=",
)
KIMI_K2 = ToolCallFormat(
    signature=r"<\|tool_calls_section_begin\|>",
    trigger="<|tool_calls_section_begin|>",
    opening="<|tool_calls_section_begin|>",
    start="<|tool_call_begin|>",
    name_prefix="functions.",
    id=WrittenId(":", "[0-9]{1,6}", example="{}"),
    middle="<|tool_call_argument_begin|>",
    end="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
    late_trigger="<|tool_call_begin|>",
)
MISTRAL = ToolCallFormat(
    signature=r"\[ARGS\]",
    trigger="[TOOL_CALLS]",
    start="[TOOL_CALLS]",
    middle="[ARGS]",
    end="",
)
MISTRAL_V11 = replace(
    MISTRAL,
    signature=r"\[CALL_ID\]",
    id=WrittenId("[CALL_ID]", "[a-zA-Z0-9]{9}", example="{:09}"),
)
MISTRAL_NEMO = ToolCallFormat(
    signature=r"\[TOOL_CALLS\]",
    trigger="[TOOL_CALLS]",
    opening="[TOOL_CALLS][",
    start='{"name": "',
    middle='", "arguments": ',
    id=WrittenId(', "id": "', "[a-zA-Z0-9]{9}", '"'),
    end="}",
    separator=", ",
    closing="]",
    is_json=True,
)
MISTRAL_V3 = replace(MISTRAL_NEMO, signature=r"\[TOOL_CALLS\] \[", opening="[TOOL_CALLS] [")
GEMMA4 = ToolCallFormat(
    signature=r"<\|tool_call>",
    trigger="<|tool_call>",
    start="<|tool_call>call:",
    middle="",
    end="<tool_call|>",
    syntax=RawStringSyntax('<|"|>'),
    stop_token="<|tool_response>",
)
# A call is one message of gpt-oss. `harmony.py` has the other headers that such a message may have.
HARMONY = ToolCallFormat(
    signature=r"<\|channel\|>",
    trigger="<|channel|>commentary to=",
    start="<|channel|>commentary to=",
    name_prefix="functions.",
    middle=" <|constrain|>json<|message|>",
    end="",
    separator="<|call|><|start|>assistant",
    stop_token="<|call|>",
)

# The formats by the names that `/model_info` shows. Each name has the versions of one family, and
# the last version is the default. The first signature that is found in a template decides.
TOOL_CALL_FORMATS = {
    "qwen3_coder": (QWEN3_CODER,),
    "glm45": (GLM45,),
    "glm47": (GLM47,),
    "deepseekv32": (DEEPSEEK_V32,),
    "deepseekv4": (DEEPSEEK_V4,),
    "deepseekv41": (DEEPSEEK_V41,),
    "deepseekv3": (DEEPSEEK_V3,),
    "deepseekv31": (DEEPSEEK_V31,),
    "minimax-m2": (MINIMAX_M2,),
    "kimi_k2": (KIMI_K2,),
    "mistral": (MISTRAL_V11, MISTRAL, MISTRAL_V3, MISTRAL_NEMO, MISTRAL),
    "gemma4": (GEMMA4,),
    "gpt-oss": (HARMONY,),
    "qwen": (HERMES,),
    "llama3": (LLAMA3,),
}
# The other values of `--tool-call-parser`, which are SGLang's and vLLM's.
PARSER_ALIASES = {
    "hermes": "qwen",
    "qwen25": "qwen",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "qwen3_xml": "qwen3_coder",
    "glm": "glm45",
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "deepseek_v41": "deepseekv41",
    "minimax_m2": "minimax-m2",
    "openai": "gpt-oss",
}


def find_format(template: str, parser: str = "auto") -> tuple[str, ToolCallFormat] | None:
    """Returns the name and the format of a model's tool calls, or None if they are unknown.

    `template` is the chat template's source, and `parser` is the value of `--tool-call-parser`.
    """
    chosen = PARSER_ALIASES.get(parser, parser)
    for name, versions in TOOL_CALL_FORMATS.items():
        for version in versions if chosen in (name, "auto") else ():
            if re.search(version.signature, template):
                return name, version
    return None if chosen == "auto" else (chosen, TOOL_CALL_FORMATS[chosen][-1])
