"""Every setting, declared once: the flags, the variables and the reference page come from here."""

import difflib
import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from baton_proto.layout import Layout, LayoutSettings, Size
from baton_proto.planning import PlanningSettings
from baton_proto.values import Count, Host, LogFormat, LogLevel, Port, Seconds, Secret

Role = Literal["prefill", "decode", "unified"]
EvictionPolicy = Literal["lru", "lfu", "slru", "priority"]

DEFAULT_PORT = 30000

# The keys of `--radix-eviction-policy-config` that each policy takes.
EVICTION_KEYS: dict[str, tuple[str, ...]] = {
    "lru": (),
    "lfu": ("half_life",),
    "slru": ("protected_threshold", "half_life"),
    "priority": (),
}
# The last is SGLang's, and changes nothing.
HISPARSE_KEYS = (
    "top_k",
    "device_buffer_size",
    "host_to_device_ratio",
    "dense_layers",
    "swap_in_block_size",
)


def _is_address(text: str) -> bool:
    found = re.fullmatch(
        r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:]+\]):(\d{1,5})", text, re.ASCII
    )
    return found is not None and 0 < int(found[1]) < 65536


def _each_key_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key} is given twice")
        found[key] = value
    return found


def _json_object(given: object, known: list[str], example: str) -> dict[str, Any]:
    """From JSON or a mapping. A null sets nothing."""
    if isinstance(given, str):
        try:
            given = json.loads(given, object_pairs_hook=_each_key_once)
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError(f"must be a JSON object, such as {example}")
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {' or '.join(known)}"
            raise ValueError(f"unknown key {key}. {hint}")
    return {key: value for key, value in given.items() if value is not None}


def _require_whole(key: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{key} must be a whole number, {least} or more")


def parse_eviction_config(given: object) -> dict[str, int]:
    """Whichever policy it is for."""
    known = sorted({key for keys in EVICTION_KEYS.values() for key in keys})
    config = _json_object(given, known, '{"half_life": 1000}')
    for key, value in config.items():
        _require_whole(key, value)
    return config


def parse_hisparse_config(given: object) -> dict[str, float]:
    config = _json_object(given, list(HISPARSE_KEYS), '{"device_buffer_size": 4096}')
    for key, value in config.items():
        if key != "host_to_device_ratio":
            _require_whole(key, value, least=int(key != "dense_layers"))
        elif type(value) not in (int, float) or not 1 <= value < 2**60:
            raise ValueError(f"{key} must be a number, 1 or more")
    if (size := config.get("device_buffer_size")) and size < config.get("top_k", 0):
        raise ValueError(
            f"device_buffer_size is {size}, but a step reads top_k = {config['top_k']}"
        )
    return config


EvictionConfig = Annotated[dict[str, int], BeforeValidator(parse_eviction_config)]
HisparseConfig = Annotated[dict[str, int | float], BeforeValidator(parse_hisparse_config)]
AdvertiseHost = Annotated[
    str | None,
    Field(description="The name or address at which others reach a worker. Default: `--host`."),
]


class ProcessSettings(BaseModel):
    """What every process needs."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    model_path: str = Field(
        validation_alias=AliasChoices("model_path", "model"),
        min_length=1,
        description="The model's name on the Hugging Face hub, or its folder.",
    )
    host: Host = "127.0.0.1"
    port: Port = Field(DEFAULT_PORT, description="The HTTP port.")
    grpc_port: Port | None = Field(
        None, description="The gRPC port: 30001 when `--port` is 30000, otherwise a free one."
    )
    cluster_token: Secret | None = Field(
        None,
        description="The secret that internal ports require. `baton serve` generates one; "
        "`baton router` and `baton worker` need it, best as a variable.",
    )
    drain_timeout: float = Field(
        10,
        ge=0,
        allow_inf_nan=False,
        description="Seconds that accepted requests get to finish after SIGTERM. A worker's then "
        "move to another.",
    )
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"

    def to_json(self) -> str:
        """With the secrets, for a child process."""
        return json.dumps(dict(self), default=SecretStr.get_secret_value)

    @property
    def grpc_listen_port(self) -> int:
        """The gRPC port to bind, where 0 asks for a free one."""
        if self.grpc_port is not None:
            return self.grpc_port
        return DEFAULT_PORT + 1 if self.port == DEFAULT_PORT else 0

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.port and self.port == self.grpc_port:
            raise ValueError(f"--port and --grpc-port are both {self.port}; they must differ")
        return self


class EngineSettings(LayoutSettings, ProcessSettings):
    """How each worker computes, caches and transfers."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="The type of weights and KV. `auto` follows the checkpoint."
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "turboquant"] = Field(
        "auto", description="Quantises K, V and latents, with some loss. `auto` keeps `--dtype`."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` takes a GPU if there is one."
    )
    kernel_backend: Literal["auto", "cpu", "cuda", "reference"] = Field(
        "auto",
        description="`cpu` is Numba, `cuda` FlashInfer and Triton, and `reference` plain torch.",
    )
    attention_backend: Literal["auto", "flashinfer", "triton"] = Field(
        "auto", description="On a GPU. `auto` takes FlashInfer where it is installed and fits."
    )
    disable_decode_cuda_graph: bool = Field(False, description="Launch decode kernels one by one.")
    base_gpu_id: int = Field(0, ge=0, description="The first GPU to use.")
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="`dummy` makes random weights and downloads none."
    )
    weight_cache_mode: Literal["auto", "off", "daemon", "client"] = Field(
        "auto",
        description="Share packed weights through a daemon: `daemon` has `baton serve` start one, "
        "and `client` uses `baton weight-cache`. `auto` is `daemon` for `baton serve` on a CPU, "
        "and otherwise `off`.",
    )
    weight_cache_socket: str | None = Field(
        None,
        min_length=1,
        description="Where `baton weight-cache` listens: a path, or `@name` for an abstract "
        "socket. Default: `@baton-weights-UID`.",
    )
    context_length: Count | None = Field(
        None, description="The most tokens in a prompt and its answer. Default: the model's."
    )
    max_total_tokens: Count | None = Field(
        None, description="The tokens in each worker's KV pool. Default: from free memory."
    )
    mem_fraction_static: float = Field(
        0.85, gt=0, le=1, description="The share of free memory that weights and KV may take."
    )
    state_memory_ratio: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        validation_alias=AliasChoices("state_memory_ratio", "mamba_full_memory_ratio"),
        description="The memory for windows and recurrent states, over that for the KV that is "
        "kept of every token. Default: 1, but from 8 states to 4 for each running request.",
    )
    session_pool_share: float = Field(
        0.5, ge=0, le=1, description="The share of each pool that sessions may hold between turns."
    )
    max_running_requests: Count = Field(256, description="The largest batch, per worker.")
    max_queued_requests: Count = Field(
        256, description="How many requests may wait for a worker. More get 429."
    )
    chunked_prefill_size: Count | None = Field(
        None,
        description="The most prompt tokens in one step: 512 on a CPU, and 8192 on a GPU, which "
        "groups that share their experts divide.",
    )
    page_size: Count = Field(16, le=1024, description="The tokens in one page of KV.")
    schedule_policy: Literal["lpm", "fcfs"] = Field(
        "lpm", description="Admit the longest cached prefix first, or in order of arrival."
    )
    enable_priority_scheduling: bool = Field(
        False, description="Admit requests of higher `priority` first, and preempt lower for them."
    )
    watchdog_timeout: Seconds = Field(
        60, description="Seconds that one step may take before the worker counts as stuck."
    )
    disable_radix_cache: bool = Field(False, description="Reuse no KV between requests.")
    radix_eviction_policy: EvictionPolicy = Field(
        "lru", description="Which cached prefix makes room first."
    )
    radix_eviction_policy_config: EvictionConfig | None = Field(
        None,
        description="`protected_threshold`: the hits that protect a prefix under `slru`, 2 by "
        "default. `half_life`: the requests after which `lfu` and `slru` halve their counts, by "
        "default never.",
    )
    enable_hierarchical_cache: bool = Field(
        False, description="Keep prefixes in host memory too, and in `--hicache-storage`."
    )
    hicache_ratio: float = Field(
        2, ge=1, allow_inf_nan=False, description="The host tier's size, over that of the device's."
    )
    hicache_write_policy: Literal["write_through", "write_through_selective", "write_back"] = Field(
        "write_through",
        description="When a prefix goes to the lower tiers: once computed, once used again, or "
        "when the device evicts it.",
    )
    hicache_storage: str | None = Field(
        None,
        repr=False,
        min_length=1,
        description="The third tier: `file:///folder`, or `redis://host:port/db`.",
    )
    hicache_storage_size_gb: float = Field(
        16, gt=0, allow_inf_nan=False, description="The most that the storage tier holds, in GiB."
    )
    hicache_patience: Seconds = Field(
        0.1, description="Seconds by which loading a prefix may be slower than computing it."
    )
    prefill_delay: float = Field(
        0.05,
        ge=0,
        le=5,
        description="The most seconds that a busy worker holds a request back, for others that "
        "need the same offloaded prefix.",
    )
    enable_hisparse: bool = Field(
        False,
        description="Keep KV in host memory, and decode from a small hot buffer. Exact for models "
        "with an indexer, and lossy for others.",
    )
    hisparse_config: HisparseConfig | None = Field(
        None,
        description="`top_k`: the rows that a step reads, the indexer's or 4096. "
        "`device_buffer_size`: each request's hot rows, twice that. `host_to_device_ratio`: the "
        "host pool over `--max-total-tokens`, 8. `dense_layers`: those that stay whole on the "
        "device in a model with no indexer, 2.",
    )
    transport: Literal["auto", "ucx", "rdma", "tcp"] = Field(
        "auto",
        description="How KV travels. `auto` takes UCX where NIXL is installed; `rdma` is UCX "
        "that refuses slower lanes.",
    )
    staging_size_mb: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Each rank's staging ring, in MiB: 64 on a CPU and 1024 on a GPU, or 12 "
        "recurrent states if that is more.",
    )
    transfer_timeout: Seconds = Field(
        5, description="Seconds that one chunk of KV may take before it is recomputed instead."
    )
    handoff_lease: Seconds = Field(
        30, description="Seconds that prefill keeps a prompt's pages once decode has room for them."
    )
    cpu_threads: Count | None = Field(
        None, description="The most threads for CPU kernels. Default: the usable cores."
    )

    def chunk_tokens(self, *, on_gpu: bool) -> int:
        sharers = self.dp_size if self.layout.steps_together else 1  # a rank gets all their rows
        return self.chunked_prefill_size or max(512, 8192 // sharers * on_gpu)

    def staging_bytes(self, *, on_gpu: bool, row_bytes: int = 0) -> int:
        """`row_bytes` are of one position in every group. They cannot travel in parts."""
        if self.staging_size_mb:
            return int(self.staging_size_mb * 2**20)
        return max((1024 if on_gpu else 64) * 2**20, 12 * row_bytes)

    @model_validator(mode="after")
    def _engine_is_possible(self) -> Self:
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
    def _eviction_is_possible(self) -> Self:
        policy = self.radix_eviction_policy
        if policy == "priority" and not self.enable_priority_scheduling:
            raise ValueError("--radix-eviction-policy priority needs --enable-priority-scheduling")
        for key in self.radix_eviction_policy_config or ():
            if key not in EVICTION_KEYS[policy]:
                takers = " or ".join(name for name, keys in EVICTION_KEYS.items() if key in keys)
                raise ValueError(
                    f"{key} in --radix-eviction-policy-config needs --radix-eviction-policy "
                    f"{takers}, not {policy}"
                )
        return self


class FrontSettings(ProcessSettings):
    """How the router meets clients and chooses workers."""

    served_model_name: str | None = Field(
        None, min_length=1, description="The name that clients ask for. Default: `--model-path`."
    )
    api_key: Secret | None = Field(
        None, description="If set, clients must send it as a bearer token."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file to use in place of the model's chat template."
    )
    tool_call_parser: Literal[
        "auto", "qwen", "qwen25", "hermes", "llama3", "deepseekv3", "deepseekv31"
    ] = Field("auto", description="How the model writes tool calls. `auto` follows its template.")
    reasoning_parser: Literal[
        "auto", "none", "qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "glm45"
    ] = Field("auto", description="How the model marks reasoning. `auto` follows its template.")
    disable_jump_forward: bool = Field(
        False, description="Take a decode step for each token, even where a grammar forces it."
    )
    constrained_json_whitespace_pattern: str | None = Field(
        None,
        min_length=1,
        description="A regex for the space between the parts of JSON, such as `[ \\n]{1,8}`. "
        "Default: one space after each comma and colon.",
    )
    given_model_path: SkipJsonSchema[str | None] = None  # before the launcher made a folder of it
    grammar_timeout: Seconds = Field(2, description="Seconds that a grammar may take to compile.")
    router_policy: Literal["cache_aware", "round_robin", "least_loaded"] = Field(
        "cache_aware", description="How workers are chosen."
    )
    disaggregate: Literal["always", "auto"] = Field(
        "always",
        description="`auto` prefills a short or mostly cached prompt on its decode worker.",
    )
    disable_peer_pulls: bool = Field(
        False, description="Never fetch a prefix from another worker in place of computing it."
    )
    worker_timeout: Seconds = Field(
        3, ge=1, description="Seconds of silence after which a worker's requests move elsewhere."
    )
    failover_timeout: Seconds = Field(
        60, description="Seconds that a request waits for a worker, once its own is lost."
    )
    max_indexed_prefixes: Count = Field(
        2**20, description="The most prefixes remembered of one worker, each about 100 bytes."
    )
    record_trace: str | None = Field(
        None,
        min_length=1,
        description="A file to which the router appends keyed hashes of each prompt's prefixes, "
        "and no text, for `baton bench --trace`.",
    )
    ttft_target: Seconds = Field(
        2, description="Seconds within which first tokens should come. The alerts compare with it."
    )
    itl_target: Seconds = Field(0.1, description="The same for the gap between two tokens.")
    session_timeout: Seconds = Field(
        600, description="Seconds without a turn that end a session, unless it names its own."
    )
    max_session_timeout: Seconds = Field(
        86400, description="The longest timeout that a session may ask for."
    )
    max_sessions: Count = Field(4096, description="How many sessions may be open. More get 429.")
    max_session_tokens: Count = Field(
        2**26, description="The most tokens in all sessions' histories, at 4 bytes each."
    )

    @model_validator(mode="after")
    def _sessions_may_last_their_default(self) -> Self:
        if self.session_timeout > self.max_session_timeout:
            raise ValueError(
                f"--session-timeout {self.session_timeout:g} is more than "
                f"--max-session-timeout {self.max_session_timeout:g}"
            )
        return self


class WorkerSettings(EngineSettings):
    """`baton worker`. Fields outside the schema are the launcher's, and have no flag."""

    role: Role = Field(description="The part of each request that this worker does.")
    discovery: str | None = Field(
        None, repr=False, description="Where to register: `redis://host:port/db`."
    )
    advertise_host: AdvertiseHost = None
    node_rank: int = Field(
        0, ge=0, description="Which of the `--nnodes` machines this is. Routers dial machine 0."
    )
    dist_init_addr: str | None = Field(
        None, description="The `host:port` at which machine 0 waits for the others."
    )
    local_workers: SkipJsonSchema[int] = 1  # how many ranks divide the memory of its device
    host_memory: SkipJsonSchema[int | None] = None  # that was available before any of them started
    host_pool_fd: SkipJsonSchema[int | None] = None  # the host tier's memory, which ranks share
    weight_sharers: SkipJsonSchema[int] = 1  # local workers whose cached weights are the same
    core_board_fd: SkipJsonSchema[int | None] = None  # one byte per local rank: 1 while busy
    core_board_seat: SkipJsonSchema[int] = 0  # of its first rank on this machine

    @property
    def meeting_point(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        return host.strip("[]"), int(port)

    @model_validator(mode="after")
    def _layout_is_possible(self) -> Self:
        self.layout.check("the worker", has_host_tier=self.enable_hierarchical_cache)
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.nnodes > 1 and not _is_address(self.dist_init_addr or ""):
            raise ValueError(f"--nnodes {self.nnodes} needs --dist-init-addr, as host:port")
        return self


class RouterSettings(FrontSettings):
    """`baton router`. Fields outside the schema are the launcher's, and have no flag."""

    discovery: str = Field(
        repr=False,  # it may hold a password
        description="The workers' gRPC addresses, `static://host:port,...` or in `file:///path`; "
        "where they register, `redis://[user:password@]host:port/db` (`rediss://` for TLS); or "
        "their Service, `kubernetes://NAMESPACE/SERVICE`.",
    )
    own_workers: SkipJsonSchema[tuple[str, ...]] = ()  # dialled whatever discovery says
    expected_workers: SkipJsonSchema[int] = 0  # /health waits until it has seen this many


class ServeSettings(EngineSettings, FrontSettings, PlanningSettings):
    """`baton serve`. The planner's targets are the router's."""

    prefill: int | None = Field(
        None, ge=0, description="Prefill workers: 1, or 0 when `--unified` is given alone."
    )
    decode: int | None = Field(
        None, ge=0, description="Decode workers: 1, or 0 when `--unified` is given alone."
    )
    unified: int = Field(0, ge=0, description="Workers that both prefill and decode.")
    prefill_tp: int | None = Field(
        None, ge=1, le=64, description="The TP size of prefill workers. Default: `--tp-size`."
    )
    decode_tp: int | None = Field(
        None, ge=1, le=64, description="The TP size of decode workers. Default: `--tp-size`."
    )
    decode_dp: Size | None = Field(
        None, description="The attention-DP groups of each decode worker. Default: `--dp-size`."
    )
    prefill_ep: Size | None = Field(
        None, description="The EP size of prefill workers. Default: `--ep-size`."
    )
    decode_ep: Size | None = Field(
        None, description="The EP size of decode workers. Default: `--ep-size`."
    )
    prefill_nnodes: Size | None = Field(
        None, description="The machines of each prefill worker, on Ray. Default: `--nnodes`."
    )
    decode_nnodes: Size | None = Field(
        None, description="The machines of each decode worker, on Ray. Default: `--nnodes`."
    )
    disable_fork_server: bool = Field(
        False, description="Start each worker afresh, not from a process that has done its imports."
    )
    discovery: str | None = Field(
        None,
        repr=False,
        description="Where the router finds further workers. With `redis://`, these workers "
        "register there for further routers, and listen on `--host`.",
    )
    advertise_host: AdvertiseHost = None
    ray_address: str | None = Field(
        None,
        description="Place the workers on the Ray cluster of which this machine is a node: its "
        "head's `host:port`, or `auto`.",
    )

    def layout_of(self, role: Role) -> Layout:
        def own(size: str) -> int | None:
            return getattr(self, f"{role}_{size}", None)

        return Layout(
            own("tp") or self.tp_size,
            own("dp") or self.dp_size,
            own("ep") or self.ep_size,
            own("nnodes") or self.nnodes,
        )

    @property
    def worker_counts(self) -> dict[Role, int]:
        """How many workers of each role to start."""
        default = 0 if self.unified and not (self.prefill or self.decode) else 1
        return {
            "prefill": default if self.prefill is None else self.prefill,
            "decode": default if self.decode is None else self.decode,
            "unified": self.unified,
        }

    @model_validator(mode="after")
    def _workers_can_serve(self) -> Self:
        counts = self.worker_counts
        if bool(counts["prefill"]) != bool(counts["decode"]) or not any(counts.values()):
            raise ValueError(
                f"--prefill {counts['prefill']} with --decode {counts['decode']} cannot serve: "
                "start at least one of each, or give --unified N alone"
            )
        if (self.prefill_tp or self.decode_tp) and not counts["prefill"]:
            raise ValueError(
                "--prefill-tp and --decode-tp do not apply to unified workers: use --tp-size"
            )
        return self

    @model_validator(mode="after")
    def _layouts_are_possible(self) -> Self:
        counts = self.worker_counts
        for name in ("decode_dp", "prefill_ep", "decode_ep", "prefill_nnodes", "decode_nnodes"):
            if getattr(self, name) and not counts["prefill"]:
                size = name.partition("_")[2]
                raise ValueError(
                    f"--{name.replace('_', '-')} does not apply to unified workers: "
                    f"use --{size}{'-size' * (size != 'nnodes')}"
                )
        for role in filter(counts.get, counts):
            layout = self.layout_of(role)
            layout.check(f"a {role} worker", has_host_tier=self.enable_hierarchical_cache)
        return self

    @model_validator(mode="after")
    def _ray_is_possible(self) -> Self:
        if self.ray_address is None:
            return self
        if self.ray_address != "auto" and not _is_address(self.ray_address):
            raise ValueError("--ray-address must be the head's host:port, or auto, and not ray://")
        for is_given, flag, why in (
            (self.base_gpu_id, "--base-gpu-id", "Ray chooses the GPUs"),
            (self.advertise_host, "--advertise-host", "each worker has its node's address"),
            (self.weight_cache_mode == "daemon", "--weight-cache-mode daemon", "use client"),
            (not (self.discovery or "redis").startswith("redis"), "this --discovery", "use Redis"),
        ):
            if is_given:
                raise ValueError(f"{flag} cannot work with --ray-address: {why}")
        return self

    @model_validator(mode="after")
    def _planner_is_possible(self) -> Self:
        if not self.max_gpus:
            for name, field in PlanningSettings.model_fields.items():
                if name not in FrontSettings.model_fields and getattr(self, name) != field.default:
                    raise ValueError(f"--{name.replace('_', '-')} needs --max-gpus")
            return self
        if not self.ray_address:
            raise ValueError("--max-gpus needs --ray-address. Without Ray, run `baton planner`")
        if self.unified:
            raise ValueError("--max-gpus sizes prefill and decode, and cannot work with --unified")
        self.check_budget(self.layout_of("prefill").ranks, self.layout_of("decode").ranks)
        first = sum(n * self.layout_of(role).ranks for role, n in self.worker_counts.items())
        if first > self.max_gpus:
            raise ValueError(
                f"--prefill and --decode take {first} GPUs, more than --max-gpus {self.max_gpus}"
            )
        return self
