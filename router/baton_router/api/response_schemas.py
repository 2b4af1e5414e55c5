"""The types of the JSON responses, which exist only for the OpenAPI document.

The handlers build their responses as plain dicts. `tests/e2e/test_openapi.py` checks that the two
agree.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType


class ErrorDetail(Struct):
    """What went wrong. `param` is the request field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(Struct):
    """The body of every error response."""

    error: ErrorDetail


class UsageInfo(Struct):
    """Token counts. A prompt counts once, however many samples it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    # Only a chat has these two.
    completion_tokens_details: dict[Literal["reasoning_tokens"], int] | UnsetType = UNSET
    reasoning_tokens: int | UnsetType = UNSET


class _ChoiceBase(Struct, kw_only=True):
    index: int
    logprobs: dict[str, list[Any]] | None
    finish_reason: Literal["stop", "length", "tool_calls", "abort"]
    matched_stop: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class MessageToolCall(Struct):
    """A tool call that the model made. Its `arguments` are a JSON string."""

    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(Struct):
    """The model's message in a chat completion."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    reasoning: str = ""  # It replaces `reasoning_content` if the request has `include_reasoning`.
    tool_calls: list[MessageToolCall] = []


class ChatChoice(_ChoiceBase):
    """One sample of a chat completion."""

    message: AssistantMessage
    response_token_ids: list[int] | UnsetType = UNSET


class CompletionChoice(_ChoiceBase):
    """One sample of one prompt in a completion."""

    text: str


class _ResponseBase(Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: UsageInfo
    sglext: dict[str, Any] | UnsetType = UNSET


class ChatCompletionResponse(_ResponseBase):
    """The response of `/v1/chat/completions`, when it is not streamed."""

    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET


class CompletionResponse(_ResponseBase):
    """The response of `/v1/completions`, when it is not streamed."""

    choices: list[CompletionChoice]


class GenerateResponse(Struct):
    """One sample of one prompt from `/generate`."""

    text: str
    output_ids: list[int]
    meta_info: dict[str, Any]


class TokenizeResponse(Struct):
    """The token ids and their number, or a list of each for a list of prompts."""

    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int


class DetokenizeResponse(Struct):
    """The decoded text, or a list of texts for a list of token lists."""

    text: str | list[str]


class AbortResponse(Struct):
    """The number of requests that were aborted."""

    aborted: int


class ModelCard(Struct):
    """The served model. Its two lengths are null while no worker can serve."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int | None


class ModelList(Struct):
    """The list of served models, which always has one entry."""

    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool
    first_id: str
    last_id: str


class WorkerList(Struct):
    """The workers that the router is connected to."""

    workers: list[dict[str, Any]]


class StatusResponse(Struct):
    """The response of a call that succeeded and has no other result."""

    status: Literal["ok"]
