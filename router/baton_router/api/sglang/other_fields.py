"""SGLang's request fields that Baton knows and does not implement.

SGLang takes most of them on its OpenAI routes too. The tables give the values that are accepted
for each field that would change the response. Null is always accepted.
"""

from typing import Any

from msgspec import Struct

from baton_router.api.body import NeutralValues


class UnusedSglangFields(Struct, kw_only=True):
    """SGLang's fields that are accepted and discarded, because they change no answer."""

    # Hints for routing, logs and metrics
    routed_dp_rank: int | None = None
    disagg_prefill_dp_rank: int | None = None
    routing_key: str = ""
    conversation_id: str = ""
    kv_hints: Any = None
    custom_labels: dict[str, Any] | None = None
    log_metrics: bool = True
    no_logs: bool = False
    # These only modify a feature that is refused.
    routed_experts_start_len: int = 0
    sampling_logprobs_mode: Any = None
    return_flat_raw_top_logprobs_b64: bool = False
    return_flat_raw_sampling_mask_b64: bool = False
    images_config: dict[str, Any] | None = None
    video_config: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    min_dynamic_patch: int | None = None
    max_dynamic_patch: int | None = None
    use_audio_in_video: bool = False


NEUTRAL: NeutralValues = {
    "lora_path": ("",),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts"), (False,)),
    **dict.fromkeys(("return_sampling_mask", "return_flat_raw_sampling_mask"), (False,)),
    "return_flat_raw_output_top_logprobs": (False,),
    **dict.fromkeys(("custom_logit_processor", "extra_key", "watermark"), ()),
    **dict.fromkeys(("bootstrap_host", "bootstrap_port", "bootstrap_room"), ()),
}
GENERATE_NEUTRAL: NeutralValues = {
    **NEUTRAL,
    **dict.fromkeys(("token_ids_logprob", "token_ids_logprob_rows"), ([],)),
    **dict.fromkeys(("return_prompt_token_ids", "return_flat_raw_top_logprobs"), (False,)),
    **dict.fromkeys(("return_bytes", "return_entropy", "return_indexer_topk"), (False,)),
    **dict.fromkeys(("require_reasoning", "background"), (False,)),
    **dict.fromkeys(("input_embeds", "image_data", "audio_data", "video_data"), ()),
    **dict.fromkeys(("max_thinking_tokens", "lora_id", "positional_embed_overrides"), ()),
    **dict.fromkeys(("bidir_prefix_len", "decision_layout"), ()),
    **dict.fromkeys(("multi_item_delimiter_indices", "token_indices_to_pool"), ()),
}
SAMPLING_NEUTRAL: NeutralValues = {
    "stop_regex": ([],),
    "spaces_between_special_tokens": (True,),
    "beam_width": (1,),
    **dict.fromkeys(("structural_tag", "custom_params", "watermark"), ()),
}
