"""A `pattern` allows the strings in which Python's `re` finds it."""

import json
import re
from itertools import product

import pytest

from baton_router.input.grammar.spec import Constraint

STRINGS = ["".join(each) for length in range(4) for each in product("ab1.-[{", repeat=length)]


def allowed_strings(checker, pattern):
    """Returns the strings that the masks allow, and whether the schema asks for a check."""
    schema = {"type": ["string", "null"], "pattern": pattern}
    constraint = Constraint.from_schema(schema, "json_schema")
    accepts = checker.language(constraint)
    allowed = {each for each in STRINGS if accepts(json.dumps(each))}
    return allowed, bool(checker.compile(constraint).checked)


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "^$", "a+?b", "^a|b$", "(^a|b)1", "^(a$|b)", "^(a|b$)$", "/^a$/", r"\Aa\Z"),
        *(r"^[\[a]{2}$", "^[a-b-1]+$", r"^[^\d.]\W$", "a{", "^(?P<name>a)b", "(?i)^A$"),
        *("^(?!-)[0-9.-]+$", r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "^(?!ab|1$).+", "^(?!a+$)"),
        *(r"^(?=.*\d)(?=.*a).{2,}$", r"^(?!.*\.)"),
    ],
)
def test_a_pattern_is_enforced_exactly(checker, pattern):
    valid = {each for each in STRINGS if re.search(pattern, each)}
    assert allowed_strings(checker, pattern) == (valid, False)


@pytest.mark.parametrize(
    "pattern", [r"^(.)\1$", r"a\b", "(?<!a)b", r"^(?!.*\.\.)[a.]+$", "^(a$)?b?$", "^a(?=b)|1"]
)
def test_what_no_regex_of_llguidance_can_say_is_left_to_the_check(checker, pattern):
    allowed, is_checked = allowed_strings(checker, pattern)
    assert is_checked
    assert {each for each in STRINGS if re.search(pattern, each)} <= allowed < set(STRINGS)
