"""Converts gRPC's `GenerateRequest` to `ParsedRequest`s, and each delta to a `GenerateReply`."""

from dataclasses import replace
from typing import Any

import msgspec

from baton_proto.v1 import inference_pb2 as proto
from baton_proto.v1.worker_pb2 import Logprobs
from baton_router.api.body import BASE_MAX_VALUES, JsonBody
from baton_router.api.flat_blocks import flatten_blocks
from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.api.reasoning_controls import parse_reasoning_controls
from baton_router.api.sglang.generate import DEFAULT_MAX_TOKENS
from baton_router.errors import RequestError, check_at_most, invalid_value
from baton_router.input.request import (
    ChatPrompt,
    Message,
    ParsedRequest,
    Prompt,
    SamplingOptions,
    SessionParams,
    new_id,
)
from baton_router.input.tools import ToolDefinition, make_tool_config
from baton_router.input.validation import MAX_CHOICES, check_id
from baton_router.output.blocks import BlockDelta
from baton_router.output.choice_stream import ChoiceDelta

# These bound the JSON that a message carries in strings, since parsing it holds the GIL.
_MAX_KWARGS_CHARS = 64 << 10
_MAX_SCHEMA_CHARS = 1 << 20
_CHAT_ONLY_FIELDS = {
    *("chat_template_kwargs", "add_generation_prompt", "separate_reasoning"),
    *("tools", "tool_choice", "allowed_tools", "parallel_tool_calls"),
    *("reasoning_effort", "thinking_token_budget", "continue_final_message"),
}
_PARAM_NAMES = {name: f"sampling_params.{name}" for name in SamplingOptions.__struct_fields__}


def check_num_items(num_items: int, context_length: int) -> None:
    """Bounds a message's list items, because copying them to Python objects holds the GIL."""
    if num_items > (limit := BASE_MAX_VALUES + 3 * context_length):
        reason = f"The request has over {limit} list items. Send fewer or shorter prompts."
        raise RequestError(413, "request_too_large", reason)


def check_request_size(message: proto.GenerateRequest, context_length: int) -> None:
    check_at_most("batch", len(message.batch), MAX_CHOICES, "prompts")
    params = message.sampling_params
    lists = (message.input_ids, message.messages, message.tools, message.allowed_tools)
    num_items = sum(map(len, (*lists, params.stop, params.stop_token_ids, params.logit_bias)))
    check_num_items(num_items + sum(len(each.input_ids) for each in message.batch), context_length)


def parse_generate_request(
    message: proto.GenerateRequest, num_bytes: int
) -> tuple[str, list[ParsedRequest]]:
    """Returns the call's id, and one request for each prompt."""
    given = {field.name: value for field, value in message.sampling_params.ListFields()}
    for name, container in (("stop", list), ("stop_token_ids", list), ("logit_bias", dict)):
        if name in given:
            given[name] = container(given[name])
    options = SamplingOptions(**given)
    param, prompts = _parse_prompts(message)
    if param == "messages" and options.max_tokens == 0:
        raise invalid_value("sampling_params.max_tokens", "must be at least 1")
    logprob_start = _optional(message, "logprob_start_len", -1)
    if logprob_start != -1 and not message.HasField("top_logprobs"):
        raise invalid_value("logprob_start_len", "requires `top_logprobs` to be set")
    request = ParsedRequest(
        api="grpc",
        prompt=prompts[0],
        options=options,
        body_bytes=num_bytes,
        default_max_tokens=None if param == "messages" else DEFAULT_MAX_TOKENS,
        top_logprobs=_optional(message, "top_logprobs", None),
        logprob_start_len=None if logprob_start == -1 else logprob_start,
        separate_reasoning=_optional(message, "separate_reasoning", True),
        cache_salt=message.cache_salt,
        priority=message.priority,
        param_names=_PARAM_NAMES | {"prompt": param},
        id=check_id("rid", message.rid or new_id()),
        session_params=_parse_session_params(message),
        session_id=message.session_id,
    )
    if param != "batch":
        return request.id, [request]
    batch = [replace(request, prompt=p, id=f"{request.id}_{i}") for i, p in enumerate(prompts)]
    return request.id, batch


def parse_text_prompt(message: proto.GenerateRequest) -> str | ChatPrompt:
    """Returns the prompt of a `Tokenize` call, which must be text or a chat."""
    param, (prompt, *_) = _parse_prompts(message)
    if param == "batch" or isinstance(prompt, list):
        raise RequestError(400, "invalid_value", "Give `text` or `messages` to tokenize.", "text")
    return prompt


def to_generate_reply(delta: ChoiceDelta) -> proto.GenerateReply:
    choice, finish = delta.choice, None
    meta_info = proto.MetaInfo(id=choice.id, **choice.meta_info())
    logprobs = [_to_token_logprobs(entry) if entry else None for entry in delta.logprobs]
    if delta.is_prompt:
        pairs = zip(delta.tokens, logprobs, strict=True)
        items = [proto.PromptLogprob(token=token, logprobs=entry) for token, entry in pairs]
        return proto.GenerateReply(index=choice.index, prompt_logprobs=items, meta_info=meta_info)
    if choice.finish:
        finish = proto.FinishReason(
            type=choice.finish_reason,
            matched_text=choice.matched_stop if isinstance(choice.matched_stop, str) else None,
            matched_token=choice.matched_stop if isinstance(choice.matched_stop, int) else None,
        )
    text, reasoning, calls = flatten_blocks(delta.blocks)
    meta_info.reasoning_tokens = choice.num_reasoning_tokens
    return proto.GenerateReply(
        index=choice.index,
        text=text if isinstance(choice.request.prompt, ChatPrompt) else delta.text,
        reasoning_content=reasoning,
        tool_calls=map(_to_tool_call, calls),
        output_ids=delta.tokens,
        logprobs=filter(None, logprobs),
        finish_reason=finish,
        system_fingerprint=choice.system_fingerprint if finish else None,
        meta_info=meta_info,
    )


def _to_tool_call(piece: BlockDelta) -> proto.ToolCall:
    call = proto.ToolCall(index=piece.block.call_index, arguments=piece.text)
    if piece.is_start:
        call.id, call.name = piece.block.call_id, piece.block.name
    return call


def _to_token_logprobs(entry: Logprobs) -> proto.TokenLogprobs:
    return proto.TokenLogprobs(
        logprob=entry.logprob, top_tokens=entry.top_tokens, top_logprobs=entry.top_logprobs
    )


def _optional(message: Any, name: str, default: Any) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def _parse_session_params(message: proto.GenerateRequest) -> SessionParams | None:
    if not message.HasField("session_params"):
        return None
    params = message.session_params
    return SessionParams(*(getattr(params, name) for name in SessionParams.__struct_fields__))


def _parse_prompts(message: proto.GenerateRequest) -> tuple[str, list[Prompt]]:
    """Returns the name of the field that holds the prompts, and the prompts."""
    given = [field.name for field, _ in message.ListFields()]
    inputs = [name for name in given if name in ("text", "messages", "input_ids", "batch")]
    if len(inputs) != 1:
        reason = "Give exactly one of `text`, `messages`, `input_ids` and `batch`."
        raise RequestError(400, "invalid_value", reason, "text")
    if message.messages:
        return "messages", [_parse_chat(message)]
    for name in given:
        if name in _CHAT_ONLY_FIELDS:
            raise invalid_value(name, "can be used only with `messages`")
    prompts: list[Any] = list(message.batch) or [message]
    if any(each.HasField("text") and each.input_ids for each in prompts):
        raise invalid_value("batch", "must have either `text` or `input_ids` in each prompt")
    return inputs[0], [list(each.input_ids) or each.text for each in prompts]


def _parse_chat(message: proto.GenerateRequest) -> ChatPrompt:
    schema_chars = sum(len(tool.parameters) for tool in message.tools)
    check_at_most("tools", schema_chars, _MAX_SCHEMA_CHARS, "characters of schemas")
    kwargs = message.chat_template_kwargs
    check_at_most("chat_template_kwargs", len(kwargs), _MAX_KWARGS_CHARS, "characters")
    tools = [_parse_tool(tool, f"tools[{index}]") for index, tool in enumerate(message.tools)]
    tool_config = make_tool_config(
        tools,
        message.tool_choice or "auto",
        names=list(message.allowed_tools) or None,
        is_parallel=_optional(message, "parallel_tool_calls", True),
    )
    names = "reasoning_effort", "thinking_token_budget"
    controls = JsonBody({name: _optional(message, name, None) for name in names}, 0, {})
    continues = message.continue_final_message
    if continues and message.add_generation_prompt:
        raise invalid_value(
            "continue_final_message", "requires `add_generation_prompt` to be false"
        )
    return ChatPrompt(
        list(map(_parse_message, message.messages)),
        template_kwargs=_parse_object(kwargs, "chat_template_kwargs") or {},
        add_generation_prompt=_optional(message, "add_generation_prompt", not continues),
        continue_final_message=continues,
        reasoning=parse_reasoning_controls(controls),
        tool_config=tool_config,
        disabled_tools=tools,
    )


def _parse_message(message: proto.ChatMessage) -> Message:
    given = {field.name: value for field, value in message.ListFields()}
    if calls := message.tool_calls:
        given["tool_calls"] = [tool_call_dict(c.id, c.name, c.arguments or "{}") for c in calls]
    return {"role": "", "content": ""} | given


def _parse_tool(tool: proto.Tool, param: str) -> ToolDefinition:
    parameters = _parse_object(tool.parameters, f"{param}.parameters")
    return ToolDefinition(tool.name, tool.description, parameters, tool.strict, param)


def _parse_object(text: str, param: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any]) if text else None
    except (msgspec.DecodeError, RecursionError):
        raise invalid_value(param, "must be a JSON object") from None
