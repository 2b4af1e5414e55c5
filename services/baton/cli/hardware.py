"""The flags that describe the hardware for which `baton doctor` sizes a model."""

from typing import Annotated

from pydantic import BaseModel, Field

Gib = Annotated[float, Field(gt=0, le=2**20, allow_inf_nan=False)]

# The flags of `baton serve` that affect memory, which `baton doctor --help` lists. The command
# accepts all the other flags too, so that a launch line can be pasted as it is.
SIZING_FLAGS = (
    *("model_path", "quantization", "json_model_override_args"),
    *("context_length", "kv_cache_dtype", "indexer_cache_dtype", "page_size", "staging_size_mb"),
    *("tp_size", "dp_size", "ep_size", "nnodes", "unified"),
    *("prefill_tp", "prefill_ep", "prefill_nnodes"),
    *("decode_tp", "decode_dp", "decode_ep", "decode_nnodes"),
    *("max_total_tokens", "mem_fraction_static", "state_memory_ratio"),
    *("max_running_requests", "chunked_prefill_size"),
    *("speculative_algorithm", "speculative_draft_model_path"),
    *("enable_hisparse", "hisparse_config", "enable_hierarchical_cache", "hicache_ratio"),
)


class TargetHardware(BaseModel):
    """The GPUs and nodes to size a model for. They need not be present."""

    gpu_memory_gb: Gib | None = Field(
        None,
        description="Size `--model` for GPUs with this many GiB, such as 80 for an H100 or 141 for "
        "an H200. This needs no GPU and no weights.",
    )
    host_memory_gb: Gib | None = Field(
        None, description="The free host memory of each node, in GiB. Default: unlimited."
    )
    working_memory_gb: Gib | None = Field(
        None,
        description="The GPU memory for steps, graphs and workspaces, in GiB, as a worker logs it "
        "at startup. Default: an estimate.",
    )
