"""Formats a `ResponseStream` as OpenAI's chat completion or completion, streamed or whole."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from baton_proto.v1.worker_pb2 import Logprobs
from baton_router.api.flat_blocks import flatten_blocks
from baton_router.api.json_chunks import LazyArray
from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.api.responses import (
    ResponseFormatter,
    clamp_logprobs,
    sse_event,
    sse_event_chunks,
    token_logprobs,
)
from baton_router.api.token_buffer import ItemBuilder, TokenBuffer
from baton_router.errors import RequestError
from baton_router.input.request import ChatPrompt
from baton_router.output.blocks import Block, BlockDelta
from baton_router.output.choice_stream import ChoiceDelta, ChoiceStream
from baton_router.output.response_stream import MAX_REPEATED_ITEMS, ResponseStream
from baton_router.pipeline import RequestPipeline

_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHUNK_END = b"]}\n\n"  # what follows the choice in a streamed chunk
_IDS_PER_BATCH = 4096  # prompt token ids that are turned into JSON at once


class StreamOptions(Struct):
    """Whether a stream reports its usage in a final chunk, and whether in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # accepted and not used: chunks are never padded


@dataclass(frozen=True)
class ResponseOptions:
    """The optional fields that a request wants in its response, besides the choices."""

    stream: StreamOptions
    cached_tokens_details: bool
    spec_tokens_details: bool
    token_ids: bool
    prompt_token_ids: bool
    label_by_id: bool  # whether logprobs name a token as `token_id:5`, and not by its text
    reasoning_field: str | None  # the field that has a chat's reasoning, or None to leave it out


@dataclass
class _ChoiceState:
    """What a formatter remembers about one choice."""

    has_sent_role: bool = False
    has_sent_prompt_ids: bool = False
    text_offset: int = 0  # of the next token, for a completion's logprobs
    # Only a response that is not streamed buffers its output in these.
    echo: str = ""  # All samples of a prompt share this one string.
    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    arguments: dict[Block, bytearray] = field(default_factory=dict)  # of each tool call


class _OpenAIFormatter(ResponseFormatter):
    """The parts of a response that both routes share: the id, the model, the usage and buffering.

    A subclass supplies each choice's `logprobs`, and its `delta`, `message` or `text`.
    """

    chunk_object: str  # the `object` field of a streamed chunk
    response_object: str  # the `object` field of a whole response
    is_chat = False

    def __init__(
        self, pipeline: RequestPipeline, options: ResponseOptions, stream: ResponseStream
    ) -> None:
        self._tokenizer, self._options, self._stream = pipeline.tokenizer, options, stream
        self._request = stream.choices[0].request
        self._header = {"id": stream.id, "created": int(time.time()), "model": pipeline.model_name}
        self._header["system_fingerprint"] = stream.system_fingerprint
        # Most chunks differ only in their choice, so what surrounds it is encoded once.
        usage = {"usage": None} if options.stream.include_usage else {}
        empty_chunk = sse_event(
            {**self._header, "object": self.chunk_object, **usage, "choices": []}
        )
        self._chunk_start = empty_chunk.removesuffix(_CHUNK_END)
        extras = options.stream.continuous_usage_stats, options.token_ids, options.prompt_token_ids
        self._has_plain_chunks = not any(extras)
        self._states: defaultdict[ChoiceStream, _ChoiceState] = defaultdict(_ChoiceState)
        self._tokens = TokenBuffer()
        self._label = "token_id:{}".format if options.label_by_id else self._tokenizer.logprob_label
        self._prompt_tokens = {p.first_choice_index: p.gen_request.tokens for p in stream.prompts}
        if options.prompt_token_ids:
            _check_repeated_prompt_ids(stream)

    @abstractmethod
    def _delta_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Returns the route's own fields of a choice in a streamed chunk."""

    @abstractmethod
    def _full_fields(self, choice: ChoiceStream) -> dict[str, Any]:
        """Returns the route's own fields of a choice in a whole response."""

    @abstractmethod
    def _buffer_text(self, delta: ChoiceDelta) -> int:
        """Keeps a delta's text for the whole response, and returns the number of bytes added."""

    def stream_events(self, delta: ChoiceDelta) -> bytes | Iterator[bytes]:
        options, choice = self._options, delta.choice
        item = _choice_dict(choice, self._delta_fields(delta))
        if self._has_plain_chunks and not choice.finish:
            return self._chunk_start + encode(item) + _CHUNK_END
        chunk = {**self._header, "object": self.chunk_object, "choices": [item]}
        usage_event = b""
        if options.stream.continuous_usage_stats:
            chunk["usage"] = self._usage([choice], [choice])
        elif options.stream.include_usage:
            chunk["usage"] = None
        if self._stream.has_ended:
            # SGLang's client expects `sglext` beside `choices[0]`, so the last choice chunk has it.
            chunk |= self._sglext()
            if options.stream.include_usage:
                usage_event = sse_event(chunk | {"choices": [], "usage": self._total_usage()})
        if options.token_ids:
            item["token_ids"] = [] if delta.is_prompt else delta.tokens
        if options.prompt_token_ids and not self._states[choice].has_sent_prompt_ids:
            self._states[choice].has_sent_prompt_ids = True
            (chunk if self.is_chat else item)["prompt_token_ids"] = self._prompt_ids(choice)
            return chain(sse_event_chunks(chunk), [usage_event])
        return sse_event(chunk) + usage_event

    def accumulate(self, delta: ChoiceDelta) -> None:
        num_bytes = self._buffer_text(delta)
        if delta.logprobs or self._options.token_ids:
            num_bytes += self._tokens.add(delta)
        self._stream.charge_memory(num_bytes)

    def full_response(self) -> object:
        choices = LazyArray([self._full_choice(choice)] for choice in self._stream.choices)
        body = {"object": self.response_object, "choices": choices, "usage": self._total_usage()}
        if self._options.prompt_token_ids and self.is_chat:  # vLLM's clients read them here.
            body["prompt_token_ids"] = self._prompt_ids(self._stream.choices[0])
        return self._header | body | self._sglext()

    def _full_choice(self, choice: ChoiceStream) -> dict[str, Any]:
        item = _choice_dict(choice, self._full_fields(choice))
        if self._options.prompt_token_ids:
            item["prompt_token_ids"] = self._prompt_ids(choice)
        if self._options.token_ids:
            item["token_ids"] = self._tokens.output_ids(choice)
            if self.is_chat:  # This is SGLang's name, and the other is vLLM's.
                item["response_token_ids"] = self._tokens.output_ids(choice)
        return item

    def _prompt_ids(self, choice: ChoiceStream) -> LazyArray:
        tokens = self._prompt_tokens[choice.first_choice_index]
        starts = range(0, len(tokens), _IDS_PER_BATCH)
        return LazyArray(tokens[start : start + _IDS_PER_BATCH].tolist() for start in starts)

    def _sglext(self) -> dict[str, Any]:
        """Returns SGLang's extension field. Its cached tokens are those of the first choice."""
        choices, fields = self._stream.choices, {}
        if self._options.cached_tokens_details:
            fields["cached_tokens_details"] = choices[0].meta_info()["cached_tokens_details"]
        if self._options.spec_tokens_details:
            details = list(filter(None, (choice.speculation_details() for choice in choices)))
            if details:
                fields["spec_tokens_details"] = details if len(choices) > 1 else details[0]
        return {"sglext": fields} if fields else {}

    def _total_usage(self) -> dict[str, Any]:
        choices = self._stream.choices
        return self._usage([choice for choice in choices if not choice.sample_index], choices)

    def _usage(
        self, prompts: Sequence[ChoiceStream], outputs: Sequence[ChoiceStream]
    ) -> dict[str, Any]:
        """Sums the prompt tokens of the choices in `prompts` and the output tokens of `outputs`."""
        num_prompt_tokens = sum([choice.num_prompt_tokens for choice in prompts])
        num_cached_tokens = sum([choice.generation.stats.cached_tokens for choice in prompts])
        num_output_tokens = sum([choice.num_output_tokens for choice in outputs])
        usage = {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }
        if not self.is_chat:
            return usage
        # OpenAI has this count in the details, and SGLang also beside the other counts.
        details = {"reasoning_tokens": sum([choice.num_reasoning_tokens for choice in outputs])}
        return {**usage, "completion_tokens_details": details, **details}


class ChatFormatter(_OpenAIFormatter):
    """The `ResponseFormatter` of `/v1/chat/completions`."""

    chunk_object, response_object = "chat.completion.chunk", "chat.completion"
    is_chat = True

    def _delta_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        state = self._states[delta.choice]
        text, reasoning, calls = flatten_blocks(delta.blocks)
        message: dict[str, Any] = {"content": text or self._empty_content()}
        if not state.has_sent_role:
            state.has_sent_role = True
            message = {"role": "assistant", **message}
        if reasoning and self._options.reasoning_field:
            message[self._options.reasoning_field] = reasoning
        if calls:
            message["tool_calls"] = list(map(_tool_call_delta, calls))
        logprobs = None
        if self._request.top_logprobs is not None:
            logprobs = {"content": self._build_items(delta.tokens, delta.logprobs), "refusal": []}
        return {"delta": message, "logprobs": logprobs}

    def _full_fields(self, choice: ChoiceStream) -> dict[str, Any]:
        state, logprobs = self._states[choice], None
        text = state.text.decode()
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if state.reasoning and self._options.reasoning_field:
            message[self._options.reasoning_field] = state.reasoning.decode()
        if state.arguments:
            calls = [
                tool_call_dict(b.call_id, b.name, a.decode()) for b, a in state.arguments.items()
            ]
            message |= {"content": text or None, "tool_calls": calls}
        if self._request.top_logprobs is not None:
            logprobs = {"content": self._tokens.array(choice, self._build_items), "refusal": []}
        return {"message": message, "logprobs": logprobs}

    def _buffer_text(self, delta: ChoiceDelta) -> int:
        state = self._states[delta.choice]
        text, reasoning, calls = flatten_blocks(delta.blocks)
        state.text += (data := text.encode())
        num_bytes = len(data)
        if reasoning:
            state.reasoning += (data := reasoning.encode())
            num_bytes += len(data)
        for piece in calls:
            state.arguments.setdefault(piece.block, bytearray()).extend(data := piece.text.encode())
            num_bytes += len(data)
        return num_bytes

    def _empty_content(self) -> str | None:
        prompt = self._request.prompt
        return None if isinstance(prompt, ChatPrompt) and prompt.tool_config else ""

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
        return {"token": self._label(token), "logprob": logprob, "bytes": data}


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

    def _buffer_text(self, delta: ChoiceDelta) -> int:
        state = self._states[delta.choice]
        if delta.is_prompt:
            state.echo = state.echo or delta.text
            return 0
        data = delta.text.encode()
        state.text += data
        return len(data)

    def _logprob_builders(self, choice: ChoiceStream) -> dict[str, ItemBuilder]:
        """Returns the builder of each array in a choice's `logprobs` object."""
        return {
            "tokens": lambda tokens, _: list(map(self._label, tokens)),
            "token_logprobs": lambda _, entries: token_logprobs(entries),
            "top_logprobs": lambda tokens, entries: list(map(self._top_logprobs, tokens, entries)),
            "text_offset": lambda tokens, _: [self._next_offset(choice, token) for token in tokens],
        }

    def _top_logprobs(self, token: int, entry: Logprobs | None) -> dict[str, float] | None:
        """Lists the most likely tokens, and also `token` itself if it is not among them."""
        if entry is None:
            return None
        labels = map(self._label, [*entry.top_tokens, token])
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


def _tool_call_delta(piece: BlockDelta) -> dict[str, Any]:
    block = piece.block
    if piece.is_start:
        return {"index": block.call_index, **tool_call_dict(block.call_id, block.name, piece.text)}
    return {"index": block.call_index, "function": {"arguments": piece.text}}


def _check_repeated_prompt_ids(stream: ResponseStream) -> None:
    """Bounds the prompt ids that a response repeats, since they cost the workers nothing."""
    total = sum(len(p.gen_request.tokens) * (p.parsed.options.n - 1) for p in stream.prompts)
    if total > MAX_REPEATED_ITEMS:
        message = (
            f"The samples would repeat {total} prompt token ids, and the limit is "
            f"{MAX_REPEATED_ITEMS}. Lower `n`, or do not ask for token ids."
        )
        raise RequestError(400, "invalid_value", message, "n")
