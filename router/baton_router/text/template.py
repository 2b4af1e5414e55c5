"""Renders a conversation with the checkpoint's chat template, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_proto.checkpoint import read_object
from baton_proto.errors import StartupError
from baton_router.errors import RequestError


class ChatTemplate:
    """Gives a template what those on the Hugging Face hub expect to find."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], for_tools: str = "") -> None:
        """Some checkpoints have a second template, `for_tools`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_refuse, strftime_now=_now, tools=None, documents=None
        )
        try:
            self._template = environment.from_string(source)
            self._for_tools = environment.from_string(for_tools) if for_tools else self._template
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template, line {error.lineno}: {error}") from error
        self.source = source + for_tools
        self._knows_developer = "'developer'" in source or '"developer"' in source

    @classmethod
    def load(cls, folder: Path, instead: str | None = None) -> "ChatTemplate | None":
        """None for a checkpoint that has no template, unless there is one to use `instead`."""
        config = read_object(folder / "tokenizer_config.json")
        source = read_object(folder / "chat_template.json").get("chat_template")
        source = config.get("chat_template") or source
        if (file := folder / "chat_template.jinja").is_file():
            source = file.read_text(encoding="utf-8")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        for_tools = ""
        if isinstance(source, dict):
            for_tools, source = source.get("tool_use", ""), source.get("default")
        if (file := folder / "additional_chat_templates/tool_use.jinja").is_file():
            for_tools = file.read_text(encoding="utf-8")
        if instead:
            source, for_tools = _given(instead), ""
        if not source:
            return None
        special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for table in (read_object(folder / "special_tokens_map.json"), config)
            for name, value in table.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        return cls(source, special_tokens, for_tools)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if not self._knows_developer:  # OpenAI's newer name for the system role
            messages = [
                {**message, "role": "system"} if message["role"] == "developer" else message
                for message in messages
            ]
        try:
            template = self._for_tools if variables.get("tools") else self._template
            return template.render(variables, messages=messages)
        except Exception as error:  # a template is a program, and can fail like one
            reason = f"The model's chat template refused the messages: {str(error)[:500]}"
            raise RequestError(400, "invalid_value", reason, "messages") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _given(setting: str) -> str:
    """A Jinja file, a JSON file with `chat_template`, or the template itself."""
    if "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting).expanduser()
    try:
        source = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template cannot be read: {error}") from error
    found = read_object(path).get("chat_template") if path.suffix == ".json" else source
    if not (isinstance(found, str) and found.strip()):
        raise StartupError(f"--chat-template {path} holds no Jinja template")
    return found
