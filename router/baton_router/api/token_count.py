"""Counts the tokens of a chat's prompt, even of one that is too long to run."""

from functools import partial

from baton_router.input.request import ChatPrompt, ParsedRequest
from baton_router.pipeline import RequestPipeline

_PIECE_CHARS = 512 << 10  # Pieces of this size bound the memory that tokenizing takes.


async def count_prompt_tokens(pipeline: RequestPipeline, request: ParsedRequest) -> int:
    """Returns the count. Far beyond the context length, it may be off by a few tokens."""
    assert isinstance(request.prompt, ChatPrompt)
    context_length = pipeline.worker_pool.limits().context_length
    count = partial(_count, pipeline, request.prompt, context_length)
    return await pipeline.text_pool.run(request.body_bytes, count)


def _count(pipeline: RequestPipeline, chat: ChatPrompt, context_length: int) -> int:
    text, encode = pipeline.input_processor.render_chat(chat), pipeline.tokenizer.encode
    starts = range(0, len(text), _PIECE_CHARS)
    count = sum(len(encode(text[start : start + _PIECE_CHARS], False)) for start in starts)
    if len(starts) > 1 and count < 1.5 * context_length:  # A cut may have split a token.
        return len(encode(text, False))
    return count
