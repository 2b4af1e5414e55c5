"""Translates a `GrammarSpec` into the source that llguidance compiles.

Only the router translates. The workers receive the finished source.
"""

import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from baton_common.grammar import GrammarError
from baton_router.input.grammar import ast
from baton_router.input.grammar.argument_grammar import arguments_lark
from baton_router.input.grammar.lexemes import to_lark
from baton_router.input.grammar.schema_rewriting import rewrite_schema
from baton_router.input.grammar.spec import (
    ANY_TEXT,
    FIXED_WHITESPACE,
    Constraint,
    GrammarBuilder,
    GrammarSpec,
    MarkerTokens,
)
from baton_router.input.grammar.syntax import is_gbnf, is_lark, parse_gbnf, parse_lark

# The source is limited because each of a request's `n` choices sends a copy to the workers.
MAX_SOURCE_CHARS = 2 << 20

# This matches a rule of one lexeme together with the next line, which defines its terminal.
_LEXEME_RULE = re.compile(r"^(lexeme\d+)(?:\[lazy\])?: .*\n.*", re.MULTILINE)
_STRING_OR_REGEX = re.compile(r'"(?:[^"\\]|\\.)*"|(/(?:[^/\\]|\\.)+/)')  # captures only regexes
_UNUSED_BYTE = 1 << 0xFE  # a byte set with one byte that starts neither text nor a token
_ARGUMENTS_FIRST_BYTES = sum(1 << byte for byte in b"{<\n")


class TranslatedGrammar(NamedTuple):
    """A grammar in llguidance's JSON format."""

    source: str
    # Whether the search for lexemes gave up, so that each character is a lexeme of its own. The
    # grammar is then still exact, but its masks are slower.
    is_by_character: bool
    checked: tuple[int, ...]  # the indices of the schemas that the grammar does not hold in full


def translate(spec: GrammarSpec, whitespace: str | None) -> TranslatedGrammar:
    """Returns llguidance's source for a spec.

    Each JSON schema becomes a subgrammar. A regex or EBNF grammar is merged into the wrapper.
    """
    wrapper, is_by_character = spec.wrapper, False
    subgrammars: list[dict[str, Any]] = []
    checked = []
    try:
        for index, constraint in enumerate(spec.constraints):
            name = f"part{index}"
            if constraint.kind == "json_schema":
                schema, needs_check = rewrite_schema(constraint.source)
                if constraint.syntax:
                    builder = GrammarBuilder(MarkerTokens(dict(constraint.markers)))
                    lark = arguments_lark(schema, constraint.syntax, builder)
                    subgrammars.append({"name": name, "lark_grammar": lark})
                else:
                    schema = _with_options(schema, whitespace)
                    subgrammars.append({"name": name, "json_schema": schema})
                if needs_check or constraint.syntax:  # An untyped value could be cast otherwise.
                    checked.append(index)
                continue
            try:
                wrapper, is_by_character = _merge_into_wrapper(spec, index)
            except ast.UnsupportedSyntaxError:
                # llguidance either knows the syntax, or reports the error itself.
                subgrammars.append({"name": name, "lark_grammar": _verbatim_lark(constraint)})
        grammars = [{"lark_grammar": wrapper}, *subgrammars]
        source = json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise GrammarError("the grammar is nested too deeply. Split it into more rules.") from None
    if len(source) > MAX_SOURCE_CHARS:
        raise GrammarError(f"the grammar expands beyond {MAX_SOURCE_CHARS} characters. Shorten it.")
    return TranslatedGrammar(source, is_by_character, tuple(checked))


def _with_options(schema: dict[str, Any], whitespace: str | None) -> dict[str, Any]:
    # White space is fixed by default. If it is free, no key can be jumped over, and a small model
    # may never stop writing white space.
    options = {"whitespace_pattern": whitespace} if whitespace else FIXED_WHITESPACE
    return schema | {"x-guidance": options}


def _merge_into_wrapper(spec: GrammarSpec, index: int) -> tuple[str, bool]:
    """Makes one Lark grammar of the wrapper and the spec's only constraint that is not a schema.

    Their lexemes have to be chosen together, because the lexer runs both wherever the output may be
    either a tool call or content. Returns the Lark, and `is_by_character`.
    """
    rules = _parse_constraint(spec.constraints[index])
    # Prefix the constraint's rule names, so that they cannot collide with the wrapper's.
    for node in {node for body in rules.values() for node in ast.walk(body)}:
        if isinstance(node, ast.Ref):
            node.name = f"@{node.name}"
    rules = {f"@{name}": body for name, body in rules.items()}

    # Every other constraint is the schema of a call's arguments.
    names = (f"@part{each}" for each in range(len(spec.constraints)))
    bindings: dict[str, ast.Expr] = {
        name: ast.Opaque(name, _ARGUMENTS_FIRST_BYTES, is_schema=True) for name in names
    }
    bindings[f"@part{index}"] = ast.Ref(f"@{ast.START}")
    # The reasoning's free text relies on the greedy lexer, so it stays opaque and is never split.
    # The newlines after the reasoning stay opaque too, unless a tool call may follow them. Without
    # calls, the content can safely absorb them.
    lexeme_rules = list(_LEXEME_RULE.finditer(spec.wrapper))
    plain = _LEXEME_RULE.sub("", spec.wrapper)
    regexes = [ANY_TEXT] if len(spec.constraints) > 1 else _STRING_OR_REGEX.findall(plain)
    for opaque in [rule[1] for rule in lexeme_rules] + regexes:
        bindings[opaque] = ast.Opaque(opaque, _UNUSED_BYTE)
    lark, is_by_character = to_lark(rules | parse_lark(plain, bindings))
    return "\n".join([lark, *(rule[0] for rule in lexeme_rules)]), is_by_character


def _parse_constraint(constraint: Constraint) -> ast.Rules:
    """Parses a regex, or an `ebnf` field, which clients fill with either GBNF or Lark."""
    if constraint.kind == "regex":
        return {ast.START: ast.Regex(_lark_regex(constraint.source))}
    source = constraint.source.removeprefix("\N{BYTE ORDER MARK}")
    return parse_lark(source) if is_lark(source) and not is_gbnf(source) else parse_gbnf(source)


def _verbatim_lark(constraint: Constraint) -> str:
    """Returns the constraint as Lark, unchanged except for any `!` or `?` before `start`."""
    if constraint.kind == "regex":
        return f"start: /{_lark_regex(constraint.source)}/"
    source = constraint.source.removeprefix("\N{BYTE ORDER MARK}")
    return re.sub(r"(?m)^([ \t]*)[!?]+(?=start\s*:)", r"\1", source)


def _lark_regex(source: str) -> str:
    # The flags make `\d` and `\w` match only ASCII. Otherwise `\d` is a digit of any script.
    return regex_to_lark(source, "dw") or "(?:)"
