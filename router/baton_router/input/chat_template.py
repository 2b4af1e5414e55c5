"""Renders a conversation with the checkpoint's chat template, in Jinja's sandbox."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from time import thread_time
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from baton_common.checkpoint import read_json_object
from baton_common.config_overrides import Overrides, read_overridden_config
from baton_common.errors import StartupError
from baton_common.tokenizer import read_tokenizer
from baton_router.errors import RequestError
from baton_router.input.request import Message

Content = str | Sequence[Mapping[str, str]]
# Renders messages with the given tools, and returns "" if the template rejects them.
RenderFn = Callable[[Sequence[Message], list[dict[str, Any]] | None], str]

# DeepSeek publishes these models with a Python encoder in place of a template. Each `model_type`
# has the files in `templates/` that make up Baton's own template for it.
BUILT_IN_TEMPLATES = {
    "deepseek_v32": ("deepseek_v32.jinja",),
    "deepseek_v4": ("deepseek_v4.jinja", "deepseek_v4_messages.jinja"),
    "deepseek_ref": ("deepseek_v4.jinja", "deepseek_v4_messages.jinja"),
    "deepseek_v41": ("deepseek_v41.jinja", "deepseek_v4_messages.jinja"),
}

# Some templates scan the conversation for each message. Without a limit on the CPU time, one long
# conversation could occupy a tokenizer thread for hours.
MAX_RENDER_SECONDS = 10.0
_PIECES_PER_CHECK = 128  # of a template's output, between two readings of the clock

_FIRST, _SECOND = "probe_7d1a", "probe_7d1b"  # words that no template contains
_PARAMETERS = {"type": "object", "properties": {}}
_FUNCTION = {"name": "f", "description": "d", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}


def join_text_parts(content: Content) -> str:
    """Returns the content as one string, with a newline between text parts."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def text_parts(*texts: str) -> list[dict[str, str]]:
    """Returns content in the list form of OpenAI's API."""
    return [{"type": "text", "text": text} for text in texts]


def as_content(texts: Iterable[str]) -> str | list[dict[str, str]]:
    """Returns one text as a string, and several as text parts. Empty texts are left out."""
    kept = list(filter(None, texts))
    return text_parts(*kept) if len(kept) > 1 else "".join(kept)


class ContentFormat:
    """The roles for which one chat template accepts list content, and for which it requires it.

    vLLM and SGLang decide once for a template, by looking for a loop over the content in its
    source. Many templates loop over a user's content, but for other roles they print a list as
    Python would, or keep only its first part. So this class renders probe conversations, and
    decides for each role.
    """

    def __init__(self, render: RenderFn) -> None:
        self._roles_accepting_lists: set[str] = set()
        self._roles_requiring_lists: set[str] = set()
        # The user is probed first, because the probes for other roles contain a user message.
        for role in ("user", "assistant", "system", "developer", "tool"):
            strings_shown = [_FIRST in text for text in self._probe(render, role, _FIRST)]
            parts = text_parts(_FIRST, _SECOND)
            with_lists = list(self._probe(render, role, parts))
            lists_shown = [_shows_parts(text) for text in with_lists]
            # A list must be rendered in every position in which a string is.
            pairs = zip(lists_shown, strings_shown, strict=True)
            if any(lists_shown) and all(as_list or not as_string for as_list, as_string in pairs):
                self._roles_accepting_lists.add(role)
            if not any(strings_shown) and any(_FIRST in text for text in with_lists):
                self._roles_requiring_lists.add(role)

    def adapt(self, message: Message) -> Message:
        """Returns the message with its content in a form that the template renders."""
        role, content = message["role"], message["content"]
        if content is not None and role not in self._roles_accepting_lists:
            content = join_text_parts(content)
        if isinstance(content, str) and role in self._roles_requiring_lists:
            content = text_parts(content)
        return message if content is message["content"] else {**message, "content": content}

    def _probe(self, render: RenderFn, role: str, content: Content) -> Iterator[str]:
        """Renders `content` in each position that a message of this role commonly has."""
        user = self.adapt({"role": "user", "content": "a"})
        assistant = self.adapt({"role": "assistant", "content": "a"})
        probe: Message = {"role": role, "content": content}
        if role == "user":
            conversations = [[probe], [user, assistant, probe]]
        elif role == "assistant":
            conversations = [[user, probe, user], [user, {**probe, "tool_calls": [_CALL]}]]
        elif role == "tool":
            result = {**probe, "tool_call_id": _CALL["id"]}
            conversations = [[user, {**assistant, "tool_calls": [_CALL]}, result]]
        else:
            conversations = [[probe, user], [user, assistant, probe, user]]
        for messages in conversations:
            yield render(messages, None)
            yield render(messages, _TOOLS)


def _shows_parts(text: str) -> bool:
    """Whether both parts were rendered as text, and not as a printed list with its keys."""
    between, found, _ = text.partition(_FIRST)[2].partition(_SECOND)
    return bool(found) and "type" not in between


class ChatTemplate:
    """A Jinja chat template, rendered as by transformers' `apply_chat_template`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], for_tools: str = "") -> None:
        """`for_tools` is a second template, which some checkpoints have for requests with tools."""
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters.update(tojson=_to_json, in_order_of=_in_order_of)
        environment.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            tools=None,
            documents=None,
            add_generation_prompt=False,
        )
        try:
            self._template = environment.from_string(source)
            self._for_tools = environment.from_string(for_tools) if for_tools else self._template
        except jinja2.TemplateSyntaxError as error:
            message = f"the chat template has a syntax error in line {error.lineno} ({error})"
            raise StartupError(f"{message}. Give a corrected one with --chat-template") from error
        for template in self._template, self._for_tools:
            template.globals = dict(template.globals)  # Each render copies this, a slow `ChainMap`.
        self.source = source + for_tools
        self.has_developer_role = "'developer'" in source or '"developer"' in source
        self.content_format = ContentFormat(self._try_render)

    @classmethod
    def load(
        cls, folder: Path, override: str | None = None, config_overrides: Overrides = None
    ) -> "ChatTemplate | None":
        """Loads the checkpoint's template, or else Baton's own for the model, or returns None.

        `override` is the value of `--chat-template`: the name of another of the checkpoint's
        templates, a Jinja file, a JSON file with a `chat_template` key, or the template itself.
        """
        tokenizer = read_tokenizer(folder)
        templates = tokenizer.chat_templates if tokenizer else {}
        special_tokens = tokenizer.special_tokens if tokenizer else {}
        if override:
            return cls(templates.get(override) or _read_override(override), special_tokens)
        if templates.get("default"):
            return cls(templates["default"], special_tokens, templates.get("tool_use", ""))
        model_type = str(read_overridden_config(folder, config_overrides).get("model_type"))
        if model_type in BUILT_IN_TEMPLATES:
            return cls(built_in_source(model_type), special_tokens)
        return None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the prompt text. Raises a 400 if the template rejects the messages."""
        try:
            return self._render([self._adapt(message) for message in messages], variables)
        except TimeoutError:
            reason = (
                f"The model's chat template needs over {MAX_RENDER_SECONDS:g} s for the "
                f"{len(messages)} messages. Shorten the conversation."
            )
            raise RequestError(413, "request_too_large", reason, "messages") from None
        except Exception as error:  # A template is a program, and can raise any exception.
            reason = f"The model's chat template rejected the messages: {str(error)[:500]}"
            raise RequestError(400, "invalid_value", reason, "messages") from error

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self.has_developer_role:
            message = {**message, "role": "system"}  # `developer` is OpenAI's newer name for it.
        if "reasoning_content" in message:  # transformers passes this under both names.
            message = {"thinking": message["reasoning_content"], **message}
        return self.content_format.adapt(message)

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        template = self._template if variables.get("tools") is None else self._for_tools
        pieces, texts = template.generate(variables, messages=messages), []
        deadline = thread_time() + MAX_RENDER_SECONDS
        while batch := list(islice(pieces, _PIECES_PER_CHECK)):
            texts += batch
            if len(batch) == _PIECES_PER_CHECK and thread_time() > deadline:
                raise TimeoutError
        return "".join(texts)

    def _try_render(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None) -> str:
        try:
            return self._render(messages, {"tools": tools})
        except Exception:  # The failure tells the probe that the template rejects this form.
            return ""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which here remembers its verdicts, since they take most of a render's time.

    For the `_COMMON_TYPES`, a verdict depends only on the type and the attribute's name.
    """

    _COMMON_TYPES = frozenset({dict, list, str, Namespace, LoopContext})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe_attributes: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) in self._safe_attributes:
            return True
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and type(obj) in self._COMMON_TYPES:
            self._safe_attributes.add(key)
        return is_safe


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's base class declares it as a plain set.

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Unlike Jinja's own, it escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _in_order_of(results: Sequence[Message], calls: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A filter for the built-in templates, which sorts tool results into their calls' order."""
    positions = {call.get("id"): position for position, call in enumerate(calls)}
    return sorted(results, key=lambda result: positions.get(result.get("tool_call_id"), len(calls)))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def built_in_source(model_type: str) -> str:
    """Returns the source of one of the `BUILT_IN_TEMPLATES`."""
    paths = (
        Path(__file__).with_name("templates") / name for name in BUILT_IN_TEMPLATES[model_type]
    )
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def _read_override(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template cannot be read: {error}") from error
    is_json = path.suffix.lower() == ".json"
    source = read_json_object(path).get("chat_template") if is_json else text
    if not (isinstance(source, str) and source.strip()):
        raise StartupError(
            f"--chat-template {path} holds no Jinja template. Give a Jinja file, or a JSON file "
            "with a `chat_template` string"
        )
    return source
