"""The fields of OpenAI's, vLLM's and SGLang's requests that Baton knows and does not implement.

A field that changes no answer is accepted with any value of its type. A field that would change the
answer, or that asks for data that Baton does not return, is accepted only with a neutral value.
"""

from typing import Any

from baton_router.api.body import NeutralValues
from baton_router.api.sglang import other_fields as sglang


class UnusedFields(sglang.UnusedSglangFields, kw_only=True):
    """Fields that are accepted and discarded, because they change no answer."""

    # OpenAI's
    user: str = ""
    metadata: dict[str, Any] | None = None
    safety_identifier: str = ""
    store: bool = False
    service_tier: str = ""
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] | None = None
    # vLLM's and SGLang's. Most of them only modify a feature that is refused.
    stream_interval: int = 1
    stream_reasoning: bool = True
    length_penalty: float = 1.0
    truncation_side: str = ""
    routed_experts_prompt_start: int = 0
    media_io_kwargs: dict[str, Any] | None = None
    mm_payload: str = ""
    return_mm_kwargs: bool = False


# Null is always accepted, so `()` means that only null is.
_NEUTRAL: NeutralValues = {
    **sglang.NEUTRAL,
    **sglang.SAMPLING_NEUTRAL,
    **dict.fromkeys(("use_beam_search", "watermarking"), (False,)),
    **dict.fromkeys(("return_token_offsets", "return_weight_versions"), (False,)),
    **dict.fromkeys(("bad_words", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs"), ({},)),
    **dict.fromkeys(("guided_whitespace_pattern", "prompt_logprobs", "repetition_detection"), ()),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens"), ()),
}
COMPLETION_NEUTRAL: NeutralValues = {
    **_NEUTRAL,
    "suffix": ("",),
    "prompt_embeds": (),
    "tools": ([],),
    "thinking_token_budget": (-1,),
}
CHAT_NEUTRAL: NeutralValues = {
    **_NEUTRAL,
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("echo", "add_special_tokens"), (False,)),
    **dict.fromkeys(("return_prompt_text", "return_meta_info"), (False,)),
    **dict.fromkeys(("return_input_ids_in_sglext", "return_output_ids_in_sglext"), (False,)),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    **dict.fromkeys(("chat_template", "input_ids", "task", "doc_split_options"), ()),
}
