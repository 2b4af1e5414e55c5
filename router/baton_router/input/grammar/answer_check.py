"""Checks a finished answer against its JSON schema, for the rules that no grammar can hold.

A costly schema can make the validator slow, so this runs only in the compile process. The
router imports this module too, so the validator's library is imported only when it is used.
"""

import json
import sys
from typing import TYPE_CHECKING

from msgspec import Struct

from baton_common.grammar import GrammarError
from baton_router.input.grammar.schema_drafts import Keywords, read_schema
from baton_router.input.grammar.spec import Constraint

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator

_MAX_QUOTED_CHARS = 200


class FinishedAnswer(Struct, frozen=True):
    """A finished answer, or the arguments of a finished call, with the schema that it must meet."""

    constraint: Constraint
    text: str

    @property
    def size(self) -> int:
        return len(self.constraint.source) + len(self.text)


def make_validator(schema: Keywords) -> "Draft202012Validator":
    """Returns the validator for a result of `read_schema`. It never fetches a document."""
    from jsonschema_rs import Draft202012Validator

    try:
        return Draft202012Validator(schema, validate_formats=True, offline=True, mask="the value")
    except ValueError as error:
        raise GrammarError(str(error).partition("\n")[0]) from None


def find_violation(answer: FinishedAnswer) -> str:
    """Describes the first rule that the answer breaks, or returns "" if it is valid."""
    from jsonschema_rs import ValidationError

    try:
        validator = make_validator(read_schema(answer.constraint.source))
    except RecursionError:
        raise GrammarError("the schema is nested too deeply. Flatten it with `$ref`.") from None
    try:
        validator.validate(json.loads(answer.text, parse_float=_finite_float))
    except ValidationError as error:
        place = "".join(f"/{each}" for each in error.instance_path)[:_MAX_QUOTED_CHARS]
        where = f"`{place}`" if place else "the top level"
        return f"`{error.kind.name}` fails at {where} ({error.message[:_MAX_QUOTED_CHARS]})"
    except (ValueError, RecursionError) as error:
        return f"it cannot be read as JSON ({error})"
    return ""


def _finite_float(text: str) -> float:
    """The validator would take the infinity that `1e999` becomes for null."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))
