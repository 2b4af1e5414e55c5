"""A string that has a `format` is valid for parsers that know that format."""

import datetime
import ipaddress
import json
from random import Random

import pytest

from baton_router.input.grammar.answer_check import FinishedAnswer, find_violation
from baton_router.input.grammar.spec import Constraint


def strings(checker, **keywords):
    accepts = checker.language(
        Constraint.from_schema({"type": "string", **keywords}, "json_schema")
    )
    return lambda value: accepts(json.dumps(value))


def parses(parser, value):
    try:
        parser(value)
    except ValueError:
        return False
    return True


def test_dates_are_those_of_the_calendar(checker):
    years = [*range(0, 2500, 100), *range(1, 17), *range(1995, 2030), 9996, 9999]
    dates = [f"{year:04}-02-{day}" for year in years for day in (28, 29)]
    dates += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, *range(28, 33))]
    valid = [each for each in dates if parses(datetime.date.fromisoformat, each)]
    assert list(filter(strings(checker, format="date"), dates)) == valid
    accepts = strings(checker, format="date-time")
    assert [each for each in dates if accepts(f"{each}T12:00:00Z")] == valid


def test_ip_addresses_are_those_that_python_parses(checker):
    random = Random(0)
    for name, parser, separator, most, pieces in [
        ("ipv4", ipaddress.IPv4Address, ".", 5, ["0", "9", "01", "199", "255", "256"]),
        ("ipv6", ipaddress.IPv6Address, ":", 9, [*"01aF" * 2, "", "", "fe80", "12345", "1.2.3.4"]),
    ]:
        lengths = random.choices(range(3, most + 1), k=1500)
        values = [separator.join(random.choices(pieces, k=length)) for length in lengths]
        values += ["::", "::1", "1::", "::ffff:1.2.3.4", "1:2:3:4:5:6:1.2.3.4", "1:2:3:4:5:6:7::"]
        valid = [each for each in values if parses(parser, each)]
        assert len(valid) > 50
        assert list(filter(strings(checker, format=name), values)) == valid


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("time", ["23:59:59Z", "00:00:00.5+05:30"], ["12:34:60Z", "24:00:00Z", "12:00:00"]),
        ("date-time", ["2024-02-29t01:02:03z"], ["2024-01-01T12:34:60Z"]),
        ("duration", ["P1Y2M3DT4H5M6S", "P2W", "PT1S"], ["P", "PT", "P1S", "P1W2D"]),
        (
            "hostname",
            ["a", "a-b.c", "a--b", "ab-c", "abc--d", "a" * 63, "a." * 126 + "a"],
            ["-a", "a-", "a..b", "xn--a", "a" * 64, "a." * 127 + "a"],
        ),
        ("email", ["a.b+c@d.org", "a@[1.2.3.4]"], ["a..b@c.d", "a@", "a@-b", "a@b@c"]),
        ("uuid", ["01234567-89ab-cdef-0123-456789ABCDEF"], ["01234567-89ab-cdef-0123"]),
        ("uri", ["https://a.b/c?d=%20#e", "urn:a:b"], ["/a", "http://a b", "a:%2"]),
    ],
)
def test_a_format_has_its_limits(checker, name, valid, invalid):
    assert list(filter(strings(checker, format=name), valid + invalid)) == valid


def test_a_format_holds_together_with_other_keywords(checker):
    days = ["2023-02-27", "2023-02-28", "2023-02-29"]
    pattern = {"pattern": "^2023-02-2[89]$"}
    for keywords in pattern, {"allOf": [pattern]}, {"enum": days[1:]}:
        assert list(filter(strings(checker, format="date", **keywords), days)) == ["2023-02-28"]


def test_a_format_holds_wherever_it_stands(checker):
    date = {"type": "string", "format": "date"}
    for schema, shape in [
        ({"properties": {"const": date}}, '{"const": "DAY"}'),
        ({"properties": {"format": {"items": date}}}, '{"format": ["DAY"]}'),
        ({"additionalProperties": {"anyOf": [date, {"type": "null"}]}}, '{"a": "DAY"}'),
        ({"prefixItems": [{"$ref": "#/$defs/enum"}], "$defs": {"enum": date}}, '["DAY"]'),
        ({"$ref": "#/components/day", "components": {"day": date}}, '"DAY"'),
    ]:
        accepts = checker.language(Constraint.from_schema(schema, "json_schema"))
        assert accepts(shape.replace("DAY", "2024-02-29")), schema
        assert not accepts(shape.replace("DAY", "2023-02-29")), schema


def test_a_constant_that_looks_like_a_schema_is_left_alone(checker):
    value = {"format": "date"}
    for schema in {"const": value}, {"enum": [value]}:
        assert checker.language(Constraint.from_schema(schema, "json_schema"))(json.dumps(value))


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("uri-reference", "../a?b=%20#c", "a#b#c"),
        ("uri-template", "/a/{b}", "/a/{b"),
        ("iri", "https://ü.example/ü", "ü"),
        ("iri-reference", "/ü", "a b"),
        ("idn-email", "ü@ü.example", "ü"),
        ("idn-hostname", "ü.example", "-a"),
        ("json-pointer", "/a~0/b", "/a~"),
        ("relative-json-pointer", "1/a", "/a"),
        ("regex", "(a)", "(a"),
    ],
)
def test_a_format_without_an_exact_regex_is_checked(checker, name, valid, invalid):
    constraint = Constraint.from_schema({"type": "string", "format": name}, "json_schema")
    assert checker.compile(constraint).checked == (0,)
    text = json.dumps(valid, ensure_ascii=False)
    assert checker.language(constraint)(text)
    assert not find_violation(FinishedAnswer(constraint, text))
    assert "`format`" in find_violation(FinishedAnswer(constraint, json.dumps(invalid)))
