"""Parses the bodies of `/v1/chat/completions` and `/v1/completions` into a `ParsedCall`."""

from dataclasses import replace
from functools import partial
from typing import Any

from baton_router.api.body import JsonBody
from baton_router.api.openai.chat_messages import parse_chat_prompt
from baton_router.api.openai.other_fields import CHAT_NEUTRAL, COMPLETION_NEUTRAL, UnusedFields
from baton_router.api.openai.responses import (
    ChatFormatter,
    CompletionFormatter,
    ResponseOptions,
    StreamOptions,
)
from baton_router.api.openai.structured_outputs import parse_constraints
from baton_router.api.responses import ParsedCall
from baton_router.api.sglang.sessions import parse_session_params
from baton_router.errors import invalid_value, unsupported_parameter
from baton_router.input.request import ParsedRequest, Prompt, SamplingOptions, new_id
from baton_router.input.validation import check_id, split_prompts
from baton_router.pipeline import RequestPipeline

# The field that has a response's reasoning, by the value of vLLM's `include_reasoning`. SGLang's
# name is the default. Only one is sent, since a client that reads both would show the text twice.
_REASONING_FIELDS = {None: "reasoning_content", True: "reasoning", False: None}


class _CommonBody(SamplingOptions, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    best_of: int | None = None
    cache_salt: str = ""
    priority: int = 0
    rid: str = ""
    request_id: str = ""  # vLLM's name for `rid`
    session_params: dict[str, Any] | None = None
    session_id: str = ""
    no_stop_trim: bool = False  # SGLang's name for `include_stop_str_in_output`
    return_cached_tokens_details: bool = False
    return_spec_tokens_details: bool = False
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionBody(_CommonBody, kw_only=True):
    """A completion request. Its `prompt` is text or token ids, or a list of either."""

    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatBody(_CommonBody, kw_only=True):
    """The options of a chat completion request, apart from its prompt and its constraint."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    separate_reasoning: bool = True
    include_reasoning: bool | None = None


def parse_completion(pipeline: RequestPipeline, body: JsonBody) -> ParsedCall:
    constraints = parse_constraints(body)
    body.extract(UnusedFields)
    fields = body.parse(CompletionBody, COMPLETION_NEUTRAL)
    prompts = split_prompts(fields.prompt, "prompt")
    pipeline.check_model(fields.model)
    first = replace(
        _parse_common(body, fields, prompts[0], api="completions", id_prefix="cmpl-"),
        default_max_tokens=16,
        top_logprobs=fields.logprobs,
        add_special_tokens=fields.add_special_tokens,
        param_names={"top_logprobs": "logprobs"},
        constraints=constraints,
        echo=fields.echo,
        logprob_start_len=0 if fields.echo and fields.logprobs is not None else None,
    )
    requests = [first, *(replace(first, prompt=prompt) for prompt in prompts[1:])]
    make_formatter = partial(CompletionFormatter, pipeline, _parse_response_options(body, fields))
    return ParsedCall(first.id, requests, fields.stream, make_formatter)


def parse_chat(pipeline: RequestPipeline, body: JsonBody) -> ParsedCall:
    chat, constraints = parse_chat_prompt(body), parse_constraints(body)
    body.extract(UnusedFields)
    fields = body.parse(ChatBody, CHAT_NEUTRAL)
    limit_param = "max_tokens"
    if fields.max_completion_tokens is not None:
        limit_param, fields.max_tokens = "max_completion_tokens", fields.max_completion_tokens
    if fields.max_tokens is not None and fields.max_tokens < 1:
        raise invalid_value(limit_param, "must be at least 1")
    if fields.top_logprobs and not fields.logprobs:
        raise invalid_value("top_logprobs", "requires `logprobs` to be true")
    pipeline.check_model(fields.model)
    request = replace(
        _parse_common(body, fields, chat, api="chat", id_prefix="chatcmpl-"),
        top_logprobs=fields.top_logprobs if fields.logprobs else None,
        param_names={"prompt": "messages", "max_tokens": limit_param},
        constraints=constraints,
        separate_reasoning=fields.separate_reasoning or fields.include_reasoning is False,
    )
    reasoning_field = _REASONING_FIELDS[fields.include_reasoning]
    options = _parse_response_options(body, fields, reasoning_field)
    make_formatter = partial(ChatFormatter, pipeline, options)
    return ParsedCall(request.id, [request], fields.stream, make_formatter)


def _parse_common(
    body: JsonBody, fields: _CommonBody, prompt: Prompt, *, api: str, id_prefix: str
) -> ParsedRequest:
    if fields.best_of not in (None, 1, fields.n):
        raise unsupported_parameter("best_of", "`best_of` is not supported. Use `n` instead.")
    fields.include_stop_str_in_output |= fields.no_stop_trim
    return ParsedRequest(
        api=api,
        prompt=prompt,
        options=fields,
        body_bytes=body.num_bytes,
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        id=check_id(
            "rid" if fields.rid else "request_id",
            fields.rid or fields.request_id or new_id(id_prefix),
        ),
        session_params=parse_session_params(body, fields.session_params),
        session_id=fields.session_id,
    )


def _parse_response_options(
    body: JsonBody, fields: _CommonBody, reasoning_field: str | None = None
) -> ResponseOptions:
    if fields.stream_options and not fields.stream:
        raise invalid_value("stream_options", "requires `stream` to be true")
    neutral = {"include_internal_content": (False,)}
    stream = body.parse_field(StreamOptions, fields.stream_options or {}, "stream_options", neutral)
    return ResponseOptions(
        stream=stream,
        cached_tokens_details=fields.return_cached_tokens_details,
        spec_tokens_details=fields.return_spec_tokens_details,
        token_ids=fields.return_token_ids,
        prompt_token_ids=fields.return_token_ids or fields.return_prompt_token_ids,
        label_by_id=fields.return_tokens_as_token_ids,
        reasoning_field=reasoning_field,
    )
