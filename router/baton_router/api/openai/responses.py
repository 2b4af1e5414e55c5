"""Formats a `ResponseStream` as OpenAI's chat completion or completion, streamed or whole."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from baton_proto.v1.worker_pb2 import Logprobs
from baton_router.api.json_chunks import LazyArray
from baton_router.api.responses import ResponseFormatter, clamp_logprobs, sse_event, token_logprobs
from baton_router.api.token_buffer import ItemBuilder, TokenBuffer
from baton_router.input.request import ChatPrompt
from baton_router.output.choice_stream import ChoiceDelta, ChoiceStream
from baton_router.output.output_parser import ToolCallDelta
from baton_router.output.response_stream import ResponseStream
from baton_router.pipeline import RequestPipeline

_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class StreamOptions(Struct):
    """Whether a stream reports its usage in a final chunk, and whether in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


@dataclass(frozen=True)
class ResponseOptions:
    """The optional fields that a request wants in its response, besides the choices."""

    stream: StreamOptions
    cached_tokens_details: bool


@dataclass
class _ChoiceState:
    """What a formatter remembers about one choice."""

    has_sent_role: bool = False
    text_offset: int = 0  # of the next token, for a completion's logprobs
    # Only a response that is not streamed buffers its output in these.
    echo: str = ""  # All samples of a prompt share this one string.
    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class _OpenAIFormatter(ResponseFormatter):
    """The parts of a response that both routes share: the id, the model, the usage and buffering.

    A subclass supplies each choice's `logprobs`, and its `delta`, `message` or `text`.
    """

    chunk_object: str  # the `object` field of a streamed chunk
    response_object: str  # the `object` field of a whole response

    def __init__(
        self, pipeline: RequestPipeline, options: ResponseOptions, stream: ResponseStream
    ) -> None:
        self._tokenizer, self._options, self._stream = pipeline.tokenizer, options, stream
        self._request = stream.choices[0].request
        self._header = {"id": stream.id, "created": int(time.time()), "model": pipeline.model_name}
        self._header["system_fingerprint"] = stream.system_fingerprint
        self._states: defaultdict[ChoiceStream, _ChoiceState] = defaultdict(_ChoiceState)
        self._tokens = TokenBuffer()

    @abstractmethod
    def _delta_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Returns the route's own fields of a choice in a streamed chunk."""

    @abstractmethod
    def _full_fields(self, choice: ChoiceStream) -> dict[str, Any]:
        """Returns the route's own fields of a choice in a whole response."""

    def stream_events(self, delta: ChoiceDelta) -> bytes:
        choices = [_choice_dict(delta.choice, self._delta_fields(delta))]
        chunk = {**self._header, "object": self.chunk_object, "choices": choices}
        # `sglext` goes on the last choice chunk, as SGLang's client expects `choices[0]` beside it.
        if self._stream.has_ended:
            chunk |= self._sglext()
        if self._options.stream.continuous_usage_stats:
            chunk["usage"] = _usage([delta.choice], [delta.choice])
        if not self._options.stream.include_usage:
            return sse_event(chunk)
        chunk.setdefault("usage", None)
        if not self._stream.has_ended:
            return sse_event(chunk)
        return sse_event(chunk) + sse_event(chunk | {"choices": [], "usage": self._total_usage()})

    def accumulate(self, delta: ChoiceDelta) -> None:
        state, num_bytes = self._states[delta.choice], 0
        if delta.is_prompt:
            state.echo = state.echo or delta.text
        else:
            text, reasoning = delta.text.encode(), delta.reasoning.encode()
            state.text += text
            state.reasoning += reasoning
            num_bytes = len(text) + len(reasoning)
        for tool_call in delta.tool_calls:
            num_bytes += len(tool_call.arguments)
            if tool_call.name:
                state.tool_calls.append(tool_call)
            else:
                state.tool_calls[tool_call.index].arguments += tool_call.arguments
        if delta.logprobs:
            num_bytes += self._tokens.add(delta)
        self._stream.charge_memory(num_bytes)

    def full_response(self) -> object:
        choices = LazyArray([_choice_dict(c, self._full_fields(c))] for c in self._stream.choices)
        body = {"object": self.response_object, "choices": choices, "usage": self._total_usage()}
        return self._header | body | self._sglext()

    def _sglext(self) -> dict[str, Any]:
        """Returns SGLang's extension field, which describes only the first choice."""
        if not self._options.cached_tokens_details:
            return {}
        details = self._stream.choices[0].meta_info()["cached_tokens_details"]
        return {"sglext": {"cached_tokens_details": details}}

    def _total_usage(self) -> dict[str, Any]:
        choices = self._stream.choices
        return _usage([choice for choice in choices if not choice.sample_index], choices)


class ChatFormatter(_OpenAIFormatter):
    """The `ResponseFormatter` of `/v1/chat/completions`."""

    chunk_object, response_object = "chat.completion.chunk", "chat.completion"

    def _delta_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        state, prompt = self._states[delta.choice], self._request.prompt
        has_tools = isinstance(prompt, ChatPrompt) and prompt.tool_config is not None
        message: dict[str, Any] = {"content": delta.text or (None if has_tools else "")}
        if not state.has_sent_role:
            state.has_sent_role = True
            message = {"role": "assistant", **message}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [{"index": c.index, **_tool_dict(c)} for c in delta.tool_calls]
        logprobs = None
        if self._request.top_logprobs is not None:
            logprobs = {"content": self._build_items(delta.tokens, delta.logprobs), "refusal": []}
        return {"delta": message, "logprobs": logprobs}

    def _full_fields(self, choice: ChoiceStream) -> dict[str, Any]:
        state, logprobs = self._states[choice], None
        text, calls = state.text.decode(), state.tool_calls
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := state.reasoning.decode():
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"content": text or None, "tool_calls": list(map(_tool_dict, calls))}
        if self._request.top_logprobs is not None:
            logprobs = {"content": self._tokens.array(choice, self._build_items), "refusal": []}
        return {"message": message, "logprobs": logprobs}

    def _build_items(self, tokens: Sequence[int], entries: Sequence[Logprobs | None]) -> list[Any]:
        items = []
        for token, entry in zip(tokens, entries, strict=True):
            assert entry is not None  # A chat has no prompt logprobs.
            logprob, *top_logprobs = clamp_logprobs([entry.logprob, *entry.top_logprobs])
            top = list(map(self._token_item, entry.top_tokens, top_logprobs))
            items.append(self._token_item(token, logprob) | {"top_logprobs": top})
        return items

    def _token_item(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._tokenizer.token_bytes[token])
        return {"token": self._tokenizer.logprob_label(token), "logprob": logprob, "bytes": data}


class CompletionFormatter(_OpenAIFormatter):
    """The `ResponseFormatter` of `/v1/completions`."""

    chunk_object = response_object = "text_completion"

    def _delta_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        logprobs = None
        if self._request.top_logprobs is not None:
            builders = self._logprob_builders(delta.choice).items()
            logprobs = {name: build(delta.tokens, delta.logprobs) for name, build in builders}
        return {"text": delta.text, "logprobs": logprobs}

    def _full_fields(self, choice: ChoiceStream) -> dict[str, Any]:
        state, logprobs = self._states[choice], None
        if self._request.top_logprobs is not None:
            builders = self._logprob_builders(choice).items()
            logprobs = {name: self._tokens.array(choice, build) for name, build in builders}
        return {"text": state.echo + state.text.decode(), "logprobs": logprobs}

    def _logprob_builders(self, choice: ChoiceStream) -> dict[str, ItemBuilder]:
        """Returns the builder of each array in a choice's `logprobs` object."""
        return {
            "tokens": lambda tokens, _: list(map(self._tokenizer.logprob_label, tokens)),
            "token_logprobs": lambda _, entries: token_logprobs(entries),
            "top_logprobs": lambda tokens, entries: list(map(self._top_logprobs, tokens, entries)),
            "text_offset": lambda tokens, _: [self._next_offset(choice, token) for token in tokens],
        }

    def _top_logprobs(self, token: int, entry: Logprobs | None) -> dict[str, float] | None:
        """Lists the most likely tokens, and also `token` itself if it is not among them."""
        if entry is None:
            return None
        labels = map(self._tokenizer.logprob_label, [*entry.top_tokens, token])
        return dict(zip(labels, clamp_logprobs([*entry.top_logprobs, entry.logprob]), strict=True))

    def _next_offset(self, choice: ChoiceStream, token: int) -> int:
        """Returns the character offset of the choice's next token, and moves past that token.

        A character that spans several tokens is counted with the token that has its first byte.
        """
        offset, tokenizer = self._states[choice].text_offset, self._tokenizer
        if not (self._request.options.skip_special_tokens and token in tokenizer.special_ids):
            data = tokenizer.token_bytes[token]
            self._states[choice].text_offset += len(data.translate(None, _UTF8_CONTINUATION_BYTES))
        return offset


def _choice_dict(choice: ChoiceStream, fields: dict[str, Any]) -> dict[str, Any]:
    result = {"index": choice.index, **fields, "finish_reason": None}
    if choice.finish:
        result |= {"finish_reason": choice.finish_reason, "matched_stop": choice.matched_stop}
    return result


def _tool_dict(tool_call: ToolCallDelta) -> dict[str, Any]:
    if tool_call.name is None:
        return {"function": {"arguments": tool_call.arguments}}
    function = {"name": tool_call.name, "arguments": tool_call.arguments}
    return {"id": tool_call.id, "type": "function", "function": function}


def _usage(prompts: Sequence[ChoiceStream], outputs: Sequence[ChoiceStream]) -> dict[str, Any]:
    """Sums the prompt tokens of the choices in `prompts`, and the output tokens of `outputs`."""
    num_prompt_tokens = sum([choice.num_prompt_tokens for choice in prompts])
    num_cached_tokens = sum([choice.generation.stats.cached_tokens for choice in prompts])
    num_output_tokens = sum([choice.num_output_tokens for choice in outputs])
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_output_tokens,
        "total_tokens": num_prompt_tokens + num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
    }
