"""A worker's settings."""

from typing import Literal, Self

from pydantic import AliasChoices, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from baton_common.parallel_config import ParallelConfig
from baton_common.settings.field_types import (
    EVICTION_KEYS,
    AdvertiseHost,
    Count,
    EvictionOptions,
    EvictionPolicyName,
    HiSparseOptions,
    KernelNames,
    Quantization,
    Role,
    Seconds,
    Size,
    SpeculativeAlgorithm,
    TokenCount,
    is_address,
)
from baton_common.settings.process import ProcessSettings, SettingsModel

# A worker with a low `--max-running-requests` gets further logits rows for its drafts: so many for
# each request, within these bounds. On a GPU, each takes megabytes from the KV pool.
_ROWS_PER_REQUEST, _MIN_ROWS, _MAX_ROWS = 4, 64, 256


class ParallelSettings(SettingsModel):
    """The parallel sizes of a worker."""

    tp_size: int = Field(
        1, ge=1, le=64, validation_alias=AliasChoices("tp_size", "tensor_parallel_size", "tp")
    )
    """The tensor-parallel size of each worker, or of each of its DP groups. Each rank is a
    process."""
    dp_size: Size = Field(1, validation_alias=AliasChoices("dp_size", "dp"))
    """The number of attention-DP groups per worker, which then has DP x TP ranks. Each group has
    its own requests and cache, and per-worker limits apply to each."""
    ep_size: Size = Field(1, validation_alias=AliasChoices("ep_size", "expert_parallel_size", "ep"))
    """The expert-parallel size: either DP x TP, or 1 for every DP group to have all experts."""
    nnodes: Size = 1
    """The number of nodes per worker. Its ranks are divided equally."""

    @property
    def parallel_config(self) -> ParallelConfig:
        return ParallelConfig(self.tp_size, self.dp_size, self.ep_size, self.nnodes)


class EngineSettings(ParallelSettings, ProcessSettings):
    """The settings of compute, caching and transfer, for `baton serve` and `baton worker`."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The data type of weights and KV. `auto` uses the checkpoint's."""
    quantization: Quantization = None
    """Quantize a 16-bit checkpoint's weights while they load. A quantized checkpoint needs no flag,
    and the name of its format, such as `awq` or `modelopt_fp4`, changes nothing."""
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "turboquant"] = "auto"
    """A quantized, lossy format for the KV cache. `auto` keeps it in `--dtype`."""
    indexer_cache_dtype: Literal["auto", "fp8", "fp4"] = "auto"
    """A quantized format for the keys and queries of a sparse-attention indexer. DeepSeek runs V3.2
    with `fp8` and V4 with `fp4`. `auto` keeps them in `--dtype`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device. `auto` uses a GPU if there is one, and fails if it is unusable."""
    kernel_backend: Literal["auto", "cpu", "cuda", "reference"] = "auto"
    """The kernels to use: `cpu` is Numba, `cuda` is FlashInfer and Triton, and `reference` is plain
    torch."""
    attention_backend: Literal["auto", "flashinfer", "triton"] = "auto"
    """The library for attention on a GPU. `auto` takes the fastest kernel that passes its trial at
    start-up."""
    exclude_kernels: KernelNames = ()
    """GPU kernels that are neither tried nor used, such as `flashinfer.fa3`, or whole libraries,
    such as `flashinfer`. `baton doctor` lists the names. An operation that is left with no kernel
    keeps its last one, with a warning."""
    disable_activation_quantization: bool = False
    """On a GPU, multiply FP8 and FP4 weights with 16-bit activations. That is a little more
    precise, and slower for prompts."""
    disable_decode_cuda_graph: bool = False
    """Do not use CUDA graphs, either for decode steps or for steps with prompts."""
    disable_prefill_cuda_graph: bool = False
    """Do not use CUDA graphs for steps with prompts."""
    cuda_graph_max_bs_prefill: TokenCount = 2048
    """The most tokens in a step with prompts that runs in CUDA graphs. A longer step computes for
    longer than its kernels take to launch."""
    base_gpu_id: int = Field(0, ge=0)
    """The first GPU to use."""
    weight_cache_mode: Literal["auto", "off", "daemon", "client"] = "auto"
    """Share loaded weights between workers through a daemon. With `daemon`, `baton serve` starts
    one, and `client` connects to a running `baton weight-cache`. `auto` is `daemon` for `baton
    serve` on a CPU, and otherwise `off`."""
    weight_cache_socket: str | None = Field(None, min_length=1)
    """Where `baton weight-cache` listens: a path, or `@name` for an abstract socket. Default:
    `@baton-weights-UID`."""
    context_length: TokenCount | None = None
    """The maximum number of prompt and output tokens. Default: the model's."""
    max_total_tokens: TokenCount | None = None
    """The size of each worker's KV pool, in tokens. Default: from free memory."""
    mem_fraction_static: float = Field(0.85, gt=0, le=1)
    """The fraction of free memory to use for weights and KV."""
    state_memory_ratio: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        validation_alias=AliasChoices("state_memory_ratio", "mamba_full_memory_ratio"),
    )
    """The ratio of memory for sliding-window and recurrent states to memory for full-attention KV.
    Default: 1, limited to at least 8 states and at most 4 per running request."""
    session_pool_share: float = Field(0.5, ge=0, le=1)
    """The fraction of each KV pool that sessions may hold between turns."""
    max_running_requests: Count = 256
    """The maximum batch size of each worker."""
    max_queued_requests: Count = 256
    """The maximum number of queued requests per worker. More get a 429."""
    chunked_prefill_size: TokenCount | None = None
    """The maximum number of prompt tokens in one step. The latency targets may allow fewer.
    Default: 512 on a CPU and 8192 on a GPU, divided by the DP size under expert parallelism."""
    page_size: Count = Field(16, le=1024)
    """The number of tokens in one KV page."""
    schedule_policy: Literal["deadline", "lpm", "fcfs"] = "deadline"
    """The order of prompts. `deadline` meets `--ttft-target` for as many as possible, and lets a
    short one pass a long one. `lpm` (longest prefix match) and `fcfs` (first come, first served)
    compute one prompt after another."""
    enable_priority_scheduling: bool = False
    """Admit requests with a higher `priority` first, preempting lower ones."""
    watchdog_timeout: Seconds = 60
    """Seconds that one step may take before the worker counts as stuck."""
    disable_radix_cache: bool = False
    """Turn off prefix caching."""
    radix_eviction_policy: EvictionPolicyName = "lru"
    """The policy that chooses which cached prefix to evict."""
    radix_eviction_policy_config: EvictionOptions | None = None
    """Eviction options, as JSON. `protected_threshold` is the number of hits that protects a prefix
    under `slru` (default 2). `half_life` is the number of requests after which `lfu` and `slru`
    halve their counts (default never)."""
    enable_hierarchical_cache: bool = False
    """Also cache prefixes in host memory, and in `--hicache-storage` if it is set."""
    hicache_ratio: float = Field(2, ge=1, allow_inf_nan=False)
    """The size of the host cache, as a multiple of the device's KV pool."""
    hicache_write_policy: Literal["write_through", "write_through_selective", "write_back"] = (
        "write_through"
    )
    """When a prefix is copied to the lower tiers: as soon as it is computed, when it is first
    reused, or when the device evicts it."""
    hicache_storage: str | None = Field(None, repr=False, min_length=1)
    """The storage tier below host memory: `file:///folder` or `redis://host:port/db`."""
    hicache_storage_size_gb: float = Field(16, gt=0, allow_inf_nan=False)
    """The maximum size of the storage tier, in GiB."""
    hicache_patience: Seconds = 0.1
    """Seconds by which loading a prefix from storage may exceed recomputing it."""
    prefill_delay: float = Field(0.05, ge=0, le=5)
    """The maximum seconds that a busy worker delays a request, to batch it with others that need
    the same offloaded prefix."""
    enable_hisparse: bool = False
    """Keep KV in host memory, and decode from a small hot buffer. This is exact for models with a
    sparse-attention indexer, and lossy for others."""
    hisparse_config: HiSparseOptions | None = None
    """HiSparse's options, as JSON. `top_k` is the number of KV rows that a step reads (default: the
    indexer's, or 4096). `device_buffer_size` is the number of rows in each request's hot buffer
    (default: twice `top_k`). `host_to_device_ratio` is the host pool's size as a multiple of
    `--max-total-tokens` (default 8). `dense_layers` is the number of layers that stay on the device
    in a model without an indexer (default 2)."""
    speculative_algorithm: SpeculativeAlgorithm = "auto"
    """The drafter for speculative decoding, which never changes an answer. `NGRAM` finds drafts in
    earlier text, `STANDALONE` runs a smaller model, `NEXTN` uses the checkpoint's own MTP layer,
    and `EAGLE3` a published head. `auto` uses the draft model if one is given, else `NEXTN` if the
    checkpoint has it and it leaves enough KV, and else `NGRAM`."""
    speculative_draft_model_path: str | None = Field(None, min_length=1)
    """The draft model or head: a folder, or a repository on the hub."""
    # This is `--speculative-draft-model-path` as the user gave it, before it became a folder.
    given_draft_model_path: SkipJsonSchema[str | None] = None
    speculative_draft_model_revision: str | None = Field(None, min_length=1)
    """The draft model's branch, tag or commit on the hub. Default: `main`."""
    speculative_draft_model_quantization: Quantization = None
    """Like `--quantization`, for the draft model. It changes no answer, and on a CPU, `int8`
    makes each draft about twice as fast."""
    speculative_num_draft_tokens: Count = Field(16, le=64)
    """The most draft tokens that one request has in a step. A worker uses fewer, or none, when that
    is faster."""
    disable_adaptive_speculation: bool = False
    """Verify all the drafts that are allowed, even where that is slower."""
    transport: Literal["auto", "ucx", "rdma", "tcp"] = "auto"
    """The KV transfer transport. `auto` uses UCX if NIXL is installed, but Baton's own TCP for any
    peer that UCX can reach only over TCP. `ucx` and `tcp` use only that transport. `rdma` is UCX
    restricted to its RDMA and CUDA lanes, or to those of `UCX_TLS` if that is set."""
    staging_size_mb: float | None = Field(None, gt=0, allow_inf_nan=False)
    """The size of each rank's staging ring for KV transfers, in MiB. Default: 64 on a CPU and 1024
    on a GPU, or room for 12 recurrent states if that is more."""
    transfer_timeout: Seconds = 5
    """Seconds that the transfer of one KV chunk may take before it is recomputed. Up to four
    chunks of a request share the link."""
    handoff_lease: Seconds = 30
    """Seconds that a prefill worker holds a prompt's KV for the decode worker to pull, counted from
    when the prompt is computed and the decode worker has admitted the request."""
    cpu_threads: Count | None = None
    """The maximum number of CPU kernel threads. Default: the usable cores."""

    @property
    def uses_weight_cache(self) -> bool:
        """Whether the weights come from a daemon. `baton serve` resolves `auto` for its workers."""
        return self.weight_cache_mode in ("daemon", "client")

    @property
    def draft_model_name(self) -> str | None:
        """The draft model's name on the hub, or its folder, as the user gave it."""
        return self.given_draft_model_path or self.speculative_draft_model_path

    @property
    def names_a_drafter(self) -> bool:
        """Whether the user chose the drafter. One that `auto` finds never stops a start."""
        return self.speculative_algorithm != "auto" or bool(self.speculative_draft_model_path)

    @property
    def max_logits_rows(self) -> int:
        """The most rows of logits in one step. Drafts use those that the requests leave."""
        running = self.max_running_requests
        if self.speculative_algorithm == "none":
            return running
        allowed = min(max(_MIN_ROWS, _ROWS_PER_REQUEST * running), _MAX_ROWS)
        return max(running, min(allowed, running * (1 + self.speculative_num_draft_tokens)))

    def max_prefill_tokens(self, *, on_gpu: bool) -> int:
        """Returns the prefill token budget of one step: `--chunked-prefill-size` or its default."""
        # Under EP, one rank may receive the tokens of all DP groups.
        num_groups = self.dp_size if self.parallel_config.needs_dp_sync else 1
        return self.chunked_prefill_size or max(512, 8192 // num_groups * on_gpu)

    def staging_bytes(self, *, on_gpu: bool, row_bytes: int = 0) -> int:
        """Returns the size of each rank's staging ring for KV transfers.

        `row_bytes` is the size of one position in all KV groups, which cannot be sent in parts.
        """
        if self.staging_size_mb:
            return int(self.staging_size_mb * 2**20)
        return max((1024 if on_gpu else 64) * 2**20, 12 * row_bytes)

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.device == "cuda" and self.kernel_backend == "cpu":
            raise ValueError("--kernel-backend cpu cannot run on --device cuda")
        if self.hicache_storage and not self.enable_hierarchical_cache:
            raise ValueError("--hicache-storage needs --enable-hierarchical-cache")
        if self.enable_hierarchical_cache and self.disable_radix_cache:
            raise ValueError("--enable-hierarchical-cache cannot work with --disable-radix-cache")
        if self.hisparse_config and not self.enable_hisparse:
            raise ValueError("--hisparse-config needs --enable-hisparse")
        if self.max_total_tokens is not None and self.max_total_tokens < self.page_size:
            raise ValueError(
                f"--max-total-tokens {self.max_total_tokens} is less than one page "
                f"(--page-size {self.page_size})"
            )
        return self

    @model_validator(mode="after")
    def _check_speculation(self) -> Self:
        algorithm, path = self.speculative_algorithm, self.speculative_draft_model_path
        if algorithm in ("STANDALONE", "EAGLE3") and not path:
            raise ValueError(
                f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path"
            )
        if algorithm in ("none", "NGRAM") and path:
            raise ValueError(
                f"--speculative-algorithm {algorithm} would not use "
                "--speculative-draft-model-path: remove one of them"
            )
        if self.speculative_draft_model_revision and not path:
            raise ValueError(
                "--speculative-draft-model-revision needs --speculative-draft-model-path"
            )
        return self

    @model_validator(mode="after")
    def _check_eviction(self) -> Self:
        policy = self.radix_eviction_policy
        if policy == "priority" and not self.enable_priority_scheduling:
            raise ValueError("--radix-eviction-policy priority needs --enable-priority-scheduling")
        for key in self.radix_eviction_policy_config or ():
            if key not in EVICTION_KEYS[policy]:
                policies = " or ".join(name for name, keys in EVICTION_KEYS.items() if key in keys)
                raise ValueError(
                    f"{key} in --radix-eviction-policy-config needs --radix-eviction-policy "
                    f"{policies}, not {policy}"
                )
        return self


class WorkerSettings(EngineSettings):
    """The settings of `baton worker`. `SkipJsonSchema` fields are internal, and have no flag."""

    role: Role
    """Whether this worker does prefill, decode or both."""
    discovery: str | None = Field(None, repr=False)
    """The Redis registry in which to register: `redis://host:port/db`."""
    advertise_host: AdvertiseHost = None
    node_rank: int = Field(0, ge=0)
    """This node's index, below `--nnodes`. Routers connect to node 0."""
    dist_init_addr: str | None = None
    """The `host:port` on node 0 at which the worker's other nodes join."""
    local_workers: SkipJsonSchema[int] = 1  # the number of ranks that share this worker's device
    # The node's free memory in bytes, measured before any of its workers started.
    host_memory: SkipJsonSchema[int | None] = None
    # The file through which a DP group's ranks share the host tier's memory.
    host_pool_fd: SkipJsonSchema[int | None] = None
    # The number of local workers, or DP groups, that map the same copy of the cached weights.
    weight_sharers: SkipJsonSchema[int] = 1
    # A shared file in which each local rank says whether it is busy, and whether it has prompts.
    # CPU workers use it to divide the cores.
    busy_flags_fd: SkipJsonSchema[int | None] = None
    busy_flags_index: SkipJsonSchema[int] = 0  # the offset of this worker's first rank in that file

    @property
    def rendezvous_address(self) -> tuple[str, int]:
        """The host and port of `--dist-init-addr`."""
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        return host.strip("[]"), int(port)

    @model_validator(mode="after")
    def _check_parallel_sizes(self) -> Self:
        self.parallel_config.check("the worker", has_host_tier=self.enable_hierarchical_cache)
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.nnodes > 1 and not is_address(self.dist_init_addr or ""):
            raise ValueError(f"--nnodes {self.nnodes} needs --dist-init-addr, as host:port")
        return self
