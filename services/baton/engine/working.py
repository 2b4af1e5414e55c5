"""Estimates what a GPU worker measures at start-up: its largest step, graphs and workspaces."""

from baton.cache.groups import FLOAT_BYTES
from baton.engine.footprint import Footprint
from baton.models.config import ModelConfig
from baton_proto.layout import Layout

_WORKSPACES = 2**30  # of attention and the indexer, with the decode graphs
_STREAMS = 8  # tensors of the hidden size that exist at once, with a recurrent layer's
_ATTENTION_COPIES = 4  # of the queries' size: projected, rotated, attended and gated
_DISPATCH_COPIES = 4  # of all groups' rows: sent, arrived, unpacked and returned
_LOGIT_COPIES = 4  # a rank's part, those of all, the graphs' and the sampler's


def estimate(config: ModelConfig, layout: Layout, footprint: Footprint) -> int:
    """It adds a layer's blocks: torch's allocator may not reuse one's memory in the next."""
    limits, hidden, written = footprint.limits, config.hidden_size, dict(config)
    widest = max((state.width for state in config.pooled_states() if state.is_kv), default=0)
    attention = _ATTENTION_COPIES * config.num_attention_heads * widest // layout.tp
    mlp = 3 * max(config.mlp_widths(), default=0) // layout.tp
    inner: int = written.get("moe_intermediate_size", config.intermediate_size)
    experts: int = written.get("num_experts_per_tok", 0) * (hidden + inner)
    if layout.steps_together:  # there is room for every group's rows, wherever they are routed
        experts = layout.dp * (experts + _DISPATCH_COPIES * hidden)
    row = (_STREAMS * hidden + attention + mlp + experts) * FLOAT_BYTES[footprint.dtype]
    logits = _LOGIT_COPIES * limits.spans * config.vocab_size * FLOAT_BYTES["float32"]
    mirror = 0
    if offload := footprint.offload:
        cold = footprint.groups[offload.group].on_one_of(layout.tp)
        mirror = offload.mirror_tokens * cold.token_bytes // cold.layers
    return _WORKSPACES + limits.rows * row + logits + mirror
