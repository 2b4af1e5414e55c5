"""`/tokenize` and `/detokenize`, which show what a prompt becomes."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from baton_router.api.body import Body
from baton_router.api.openai_requests import read_messages
from baton_router.checks import check_tokens
from baton_router.errors import invalid
from baton_router.fleet.job import Limits
from baton_router.pipeline import Pipeline
from baton_router.request import Chat

# The cost of a reply, and a function that computes it within the workers' limits.
Work = tuple[int, Callable[[Limits], dict[str, Any]]]

_MAX_BYTES = 1 << 20  # the ids of more would keep the GIL for too long


class _TokenizeBody(Struct, kw_only=True):
    model: str | None = None
    prompt: str | list[str] | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class _DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[Any]
    skip_special_tokens: bool = True


def read_tokenize(pipeline: Pipeline, body: Body) -> Work:
    fields = body.typed(_TokenizeBody, {"tools": ([],)})
    pipeline.check_model(fields.model)
    prompt, encode = fields.prompt, pipeline.vocabulary.encode
    if (prompt is None) == (fields.messages is None):
        raise invalid("prompt", "or `messages` is required, and not both")
    if body.size > _MAX_BYTES:
        raise invalid("messages" if prompt is None else "prompt", f"is over {_MAX_BYTES} bytes")
    messages = read_messages(body, fields.messages or [])

    def work(limits: Limits) -> dict[str, Any]:
        model = {"max_model_len": limits.context_length}
        if isinstance(prompt, list):
            batch = [encode(text, fields.add_special_tokens) for text in prompt]
            return {"tokens": batch, "count": list(map(len, batch))} | model
        if prompt is None:
            chat = Chat(messages, fields.chat_template_kwargs, fields.add_generation_prompt)
            tokens = encode(pipeline.render(chat), False)
        else:
            tokens = encode(prompt, fields.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens)} | model

    return body.size, work


def read_detokenize(pipeline: Pipeline, body: Body) -> Work:
    fields = body.typed(_DetokenizeBody, {})
    pipeline.check_model(fields.model)
    batched = bool(fields.tokens) and isinstance(fields.tokens[0], list)
    batch = fields.tokens if batched else [fields.tokens]

    def work(limits: Limits) -> dict[str, Any]:
        for tokens in batch:
            if not isinstance(tokens, list) or not set(map(type, tokens)) <= {int}:
                raise invalid("tokens", "must be a list of token ids, or a list of such lists")
            check_tokens("tokens", tokens, limits.vocab_size)
        texts = [pipeline.vocabulary.decode(ids, fields.skip_special_tokens) for ids in batch]
        return {"text": texts if batched else texts[0]}

    return body.size, work
