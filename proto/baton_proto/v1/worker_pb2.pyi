from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_NONE: _ClassVar[Finish]
    FINISH_STOP: _ClassVar[Finish]
    FINISH_LENGTH: _ClassVar[Finish]
    FINISH_ERROR: _ClassVar[Finish]
    FINISH_INTERRUPTED: _ClassVar[Finish]
    FINISH_BAD_GRAMMAR: _ClassVar[Finish]
FINISH_NONE: Finish
FINISH_STOP: Finish
FINISH_LENGTH: Finish
FINISH_ERROR: Finish
FINISH_INTERRUPTED: Finish
FINISH_BAD_GRAMMAR: Finish

class CommandBatch(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("attempt_id", "submit", "start_decode", "release", "flush", "start_hold_timer", "close_session", "resync")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    START_DECODE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    START_HOLD_TIMER_FIELD_NUMBER: _ClassVar[int]
    CLOSE_SESSION_FIELD_NUMBER: _ClassVar[int]
    RESYNC_FIELD_NUMBER: _ClassVar[int]
    attempt_id: str
    submit: Submit
    start_decode: StartDecode
    release: Release
    flush: Flush
    start_hold_timer: StartHoldTimer
    close_session: CloseSession
    resync: Resync
    def __init__(self, attempt_id: _Optional[str] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., start_decode: _Optional[_Union[StartDecode, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., flush: _Optional[_Union[Flush, _Mapping]] = ..., start_hold_timer: _Optional[_Union[StartHoldTimer, _Mapping]] = ..., close_session: _Optional[_Union[CloseSession, _Mapping]] = ..., resync: _Optional[_Union[Resync, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("tokens", "cache_salt", "sampling", "max_tokens", "hold_kv", "prefill_peer", "session", "prefix_source", "num_prior_output_tokens", "priority", "solo_tokens", "grammar", "prompt_logprobs_start", "client_request_id", "call_id")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOLD_KV_FIELD_NUMBER: _ClassVar[int]
    PREFILL_PEER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PREFIX_SOURCE_FIELD_NUMBER: _ClassVar[int]
    NUM_PRIOR_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SOLO_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_START_FIELD_NUMBER: _ClassVar[int]
    CLIENT_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    cache_salt: str
    sampling: Sampling
    max_tokens: int
    hold_kv: bool
    prefill_peer: Peer
    session: str
    prefix_source: Peer
    num_prior_output_tokens: int
    priority: int
    solo_tokens: int
    grammar: Grammar
    prompt_logprobs_start: int
    client_request_id: str
    call_id: str
    def __init__(self, tokens: _Optional[bytes] = ..., cache_salt: _Optional[str] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., hold_kv: _Optional[bool] = ..., prefill_peer: _Optional[_Union[Peer, _Mapping]] = ..., session: _Optional[str] = ..., prefix_source: _Optional[_Union[Peer, _Mapping]] = ..., num_prior_output_tokens: _Optional[int] = ..., priority: _Optional[int] = ..., solo_tokens: _Optional[int] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., prompt_logprobs_start: _Optional[int] = ..., client_request_id: _Optional[str] = ..., call_id: _Optional[str] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("source", "jump_forward", "min_tokens", "ignore_eos", "compile_seconds")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    JUMP_FORWARD_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    COMPILE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    source: str
    jump_forward: bool
    min_tokens: int
    ignore_eos: bool
    compile_seconds: float
    def __init__(self, source: _Optional[str] = ..., jump_forward: _Optional[bool] = ..., min_tokens: _Optional[int] = ..., ignore_eos: _Optional[bool] = ..., compile_seconds: _Optional[float] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("id", "address")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class StartDecode(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StartHoldTimer(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CloseSession(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class Resync(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Flush(_message.Message):
    __slots__ = ("namespace",)
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    def __init__(self, namespace: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "seed", "sample_index", "stop_tokens", "min_tokens", "top_logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_INDEX_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    sample_index: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    top_logprobs: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., sample_index: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., top_logprobs: _Optional[int] = ...) -> None: ...

class WorkerReport(_message.Message):
    __slots__ = ("info", "outputs", "stored", "evicted", "load", "sequence", "is_full_index", "costs", "others", "draining", "progress")
    INFO_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    IS_FULL_INDEX_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    info: WorkerInfo
    outputs: _containers.RepeatedCompositeFieldContainer[RequestOutput]
    stored: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    load: WorkerLoad
    sequence: int
    is_full_index: bool
    costs: MeasuredCosts
    others: OtherRoutersLoad
    draining: bool
    progress: RequestProgress
    def __init__(self, info: _Optional[_Union[WorkerInfo, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[RequestOutput, _Mapping]]] = ..., stored: _Optional[_Iterable[int]] = ..., evicted: _Optional[_Iterable[int]] = ..., load: _Optional[_Union[WorkerLoad, _Mapping]] = ..., sequence: _Optional[int] = ..., is_full_index: _Optional[bool] = ..., costs: _Optional[_Union[MeasuredCosts, _Mapping]] = ..., others: _Optional[_Union[OtherRoutersLoad, _Mapping]] = ..., draining: _Optional[bool] = ..., progress: _Optional[_Union[RequestProgress, _Mapping]] = ...) -> None: ...

class RequestProgress(_message.Message):
    __slots__ = ("computed_tokens", "num_output_tokens")
    class ComputedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    computed_tokens: _containers.ScalarMap[str, int]
    num_output_tokens: int
    def __init__(self, computed_tokens: _Optional[_Mapping[str, int]] = ..., num_output_tokens: _Optional[int] = ...) -> None: ...

class MeasuredCosts(_message.Message):
    __slots__ = ("per_step", "per_span", "per_token", "per_context_token", "per_attention_pair", "safety_factor", "per_transfer", "per_byte", "per_host_token", "per_storage_token", "work", "drafts")
    PER_STEP_FIELD_NUMBER: _ClassVar[int]
    PER_SPAN_FIELD_NUMBER: _ClassVar[int]
    PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_CONTEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_ATTENTION_PAIR_FIELD_NUMBER: _ClassVar[int]
    SAFETY_FACTOR_FIELD_NUMBER: _ClassVar[int]
    PER_TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PER_BYTE_FIELD_NUMBER: _ClassVar[int]
    PER_HOST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_STORAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    per_step: float
    per_span: float
    per_token: float
    per_context_token: float
    per_attention_pair: float
    safety_factor: float
    per_transfer: float
    per_byte: float
    per_host_token: float
    per_storage_token: float
    work: WorkTotals
    drafts: RecentDrafts
    def __init__(self, per_step: _Optional[float] = ..., per_span: _Optional[float] = ..., per_token: _Optional[float] = ..., per_context_token: _Optional[float] = ..., per_attention_pair: _Optional[float] = ..., safety_factor: _Optional[float] = ..., per_transfer: _Optional[float] = ..., per_byte: _Optional[float] = ..., per_host_token: _Optional[float] = ..., per_storage_token: _Optional[float] = ..., work: _Optional[_Union[WorkTotals, _Mapping]] = ..., drafts: _Optional[_Union[RecentDrafts, _Mapping]] = ...) -> None: ...

class RecentDrafts(_message.Message):
    __slots__ = ("accept_length", "even_accept_length", "drafts_per_span", "draft_model_seconds")
    ACCEPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    EVEN_ACCEPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_PER_SPAN_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MODEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    accept_length: float
    even_accept_length: float
    drafts_per_span: float
    draft_model_seconds: float
    def __init__(self, accept_length: _Optional[float] = ..., even_accept_length: _Optional[float] = ..., drafts_per_span: _Optional[float] = ..., draft_model_seconds: _Optional[float] = ...) -> None: ...

class WorkTotals(_message.Message):
    __slots__ = ("seconds", "requests", "prompt_tokens", "prompt_tokens_squared", "steps", "busy", "spans", "tokens", "decode_tokens", "decode_context_tokens", "chunk_attention_pairs", "draft_tokens", "accepted_tokens", "evenly_accepted_tokens", "draft_model_seconds")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_SQUARED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_ATTENTION_PAIRS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVENLY_ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MODEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    requests: int
    prompt_tokens: int
    prompt_tokens_squared: float
    steps: int
    busy: float
    spans: int
    tokens: int
    decode_tokens: int
    decode_context_tokens: int
    chunk_attention_pairs: float
    draft_tokens: int
    accepted_tokens: int
    evenly_accepted_tokens: int
    draft_model_seconds: float
    def __init__(self, seconds: _Optional[float] = ..., requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., prompt_tokens_squared: _Optional[float] = ..., steps: _Optional[int] = ..., busy: _Optional[float] = ..., spans: _Optional[int] = ..., tokens: _Optional[int] = ..., decode_tokens: _Optional[int] = ..., decode_context_tokens: _Optional[int] = ..., chunk_attention_pairs: _Optional[float] = ..., draft_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., evenly_accepted_tokens: _Optional[int] = ..., draft_model_seconds: _Optional[float] = ...) -> None: ...

class OtherRoutersLoad(_message.Message):
    __slots__ = ("num_requests", "num_waiting_calls", "prompts", "num_prompt_tokens", "num_decoding", "num_decoding_prompt_tokens")
    NUM_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    NUM_WAITING_CALLS_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    NUM_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_DECODING_FIELD_NUMBER: _ClassVar[int]
    NUM_DECODING_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    num_requests: int
    num_waiting_calls: int
    prompts: _containers.RepeatedCompositeFieldContainer[PromptSpan]
    num_prompt_tokens: int
    num_decoding: int
    num_decoding_prompt_tokens: int
    def __init__(self, num_requests: _Optional[int] = ..., num_waiting_calls: _Optional[int] = ..., prompts: _Optional[_Iterable[_Union[PromptSpan, _Mapping]]] = ..., num_prompt_tokens: _Optional[int] = ..., num_decoding: _Optional[int] = ..., num_decoding_prompt_tokens: _Optional[int] = ...) -> None: ...

class PromptSpan(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("id", "role", "host", "pid", "tp_size", "http_port", "fingerprint", "context_length", "vocab_size", "eos_tokens", "pool_tokens", "max_queued_requests", "backend", "transport", "dtype", "step_bytes", "kv_bytes_per_token", "state_bytes", "host_pool_tokens", "has_storage", "request_resources", "max_running_requests", "worker_id", "dp_rank", "dp_size", "ep_size", "num_nodes", "other_groups", "model", "ttft_target", "itl_target", "max_prefill_tokens", "orders_by_deadline", "speculative_algorithm", "draft_model")
    class RequestResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    TP_SIZE_FIELD_NUMBER: _ClassVar[int]
    HTTP_PORT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    POOL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    STEP_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_POOL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HAS_STORAGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_RESOURCES_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    DP_SIZE_FIELD_NUMBER: _ClassVar[int]
    EP_SIZE_FIELD_NUMBER: _ClassVar[int]
    NUM_NODES_FIELD_NUMBER: _ClassVar[int]
    OTHER_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TTFT_TARGET_FIELD_NUMBER: _ClassVar[int]
    ITL_TARGET_FIELD_NUMBER: _ClassVar[int]
    MAX_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ORDERS_BY_DEADLINE_FIELD_NUMBER: _ClassVar[int]
    SPECULATIVE_ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MODEL_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    host: str
    pid: int
    tp_size: int
    http_port: int
    fingerprint: str
    context_length: int
    vocab_size: int
    eos_tokens: _containers.RepeatedScalarFieldContainer[int]
    pool_tokens: int
    max_queued_requests: int
    backend: str
    transport: str
    dtype: str
    step_bytes: int
    kv_bytes_per_token: int
    state_bytes: int
    host_pool_tokens: int
    has_storage: bool
    request_resources: _containers.ScalarMap[str, int]
    max_running_requests: int
    worker_id: str
    dp_rank: int
    dp_size: int
    ep_size: int
    num_nodes: int
    other_groups: _containers.RepeatedCompositeFieldContainer[Peer]
    model: ModelIdentity
    ttft_target: float
    itl_target: float
    max_prefill_tokens: int
    orders_by_deadline: bool
    speculative_algorithm: str
    draft_model: str
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., tp_size: _Optional[int] = ..., http_port: _Optional[int] = ..., fingerprint: _Optional[str] = ..., context_length: _Optional[int] = ..., vocab_size: _Optional[int] = ..., eos_tokens: _Optional[_Iterable[int]] = ..., pool_tokens: _Optional[int] = ..., max_queued_requests: _Optional[int] = ..., backend: _Optional[str] = ..., transport: _Optional[str] = ..., dtype: _Optional[str] = ..., step_bytes: _Optional[int] = ..., kv_bytes_per_token: _Optional[int] = ..., state_bytes: _Optional[int] = ..., host_pool_tokens: _Optional[int] = ..., has_storage: _Optional[bool] = ..., request_resources: _Optional[_Mapping[str, int]] = ..., max_running_requests: _Optional[int] = ..., worker_id: _Optional[str] = ..., dp_rank: _Optional[int] = ..., dp_size: _Optional[int] = ..., ep_size: _Optional[int] = ..., num_nodes: _Optional[int] = ..., other_groups: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., model: _Optional[_Union[ModelIdentity, _Mapping]] = ..., ttft_target: _Optional[float] = ..., itl_target: _Optional[float] = ..., max_prefill_tokens: _Optional[int] = ..., orders_by_deadline: _Optional[bool] = ..., speculative_algorithm: _Optional[str] = ..., draft_model: _Optional[str] = ...) -> None: ...

class ModelIdentity(_message.Message):
    __slots__ = ("name", "config", "tokenizer", "revision", "weight_files", "weights")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FILES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: str
    tokenizer: str
    revision: str
    weight_files: str
    weights: str
    def __init__(self, name: _Optional[str] = ..., config: _Optional[str] = ..., tokenizer: _Optional[str] = ..., revision: _Optional[str] = ..., weight_files: _Optional[str] = ..., weights: _Optional[str] = ...) -> None: ...

class WorkerLoad(_message.Message):
    __slots__ = ("admitted", "queued", "free_tokens", "evictable_tokens", "in_use_tokens", "sessions", "host_cached_tokens", "running")
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    FREE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVICTABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IN_USE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    admitted: int
    queued: int
    free_tokens: int
    evictable_tokens: int
    in_use_tokens: int
    sessions: int
    host_cached_tokens: int
    running: int
    def __init__(self, admitted: _Optional[int] = ..., queued: _Optional[int] = ..., free_tokens: _Optional[int] = ..., evictable_tokens: _Optional[int] = ..., in_use_tokens: _Optional[int] = ..., sessions: _Optional[int] = ..., host_cached_tokens: _Optional[int] = ..., running: _Optional[int] = ...) -> None: ...

class RequestOutput(_message.Message):
    __slots__ = ("attempt_id", "cached_tokens", "transfer", "tokens", "logprobs", "finish", "error", "preemptions", "prompt_logprobs", "is_forced", "host_hit_tokens", "storage_hit_tokens", "stats")
    class StatsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    IS_FORCED_FIELD_NUMBER: _ClassVar[int]
    HOST_HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    attempt_id: str
    cached_tokens: int
    transfer: TransferStats
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    finish: Finish
    error: str
    preemptions: int
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    is_forced: bool
    host_hit_tokens: int
    storage_hit_tokens: int
    stats: _containers.ScalarMap[str, int]
    def __init__(self, attempt_id: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., transfer: _Optional[_Union[TransferStats, _Mapping]] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., finish: _Optional[_Union[Finish, str]] = ..., error: _Optional[str] = ..., preemptions: _Optional[int] = ..., prompt_logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., is_forced: _Optional[bool] = ..., host_hit_tokens: _Optional[int] = ..., storage_hit_tokens: _Optional[int] = ..., stats: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("logprob", "top_tokens", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class TransferStats(_message.Message):
    __slots__ = ("tokens", "bytes", "seconds", "transport", "lane", "recomputed_tokens")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    bytes: int
    seconds: float
    transport: str
    lane: str
    recomputed_tokens: int
    def __init__(self, tokens: _Optional[int] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ..., transport: _Optional[str] = ..., lane: _Optional[str] = ..., recomputed_tokens: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("open", "read_done", "query_length")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    READ_DONE_FIELD_NUMBER: _ClassVar[int]
    QUERY_LENGTH_FIELD_NUMBER: _ClassVar[int]
    open: PullHeader
    read_done: int
    query_length: PullHeader
    def __init__(self, open: _Optional[_Union[PullHeader, _Mapping]] = ..., read_done: _Optional[int] = ..., query_length: _Optional[_Union[PullHeader, _Mapping]] = ...) -> None: ...

class PullHeader(_message.Message):
    __slots__ = ("attempt_id", "reader_id", "fingerprint", "tokens", "cache_salt", "source_id", "tp_size", "starts", "buffer_bytes", "timeout_seconds", "max_chunks_in_flight", "drafter_fingerprint", "draft_start")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    READER_ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_ID_FIELD_NUMBER: _ClassVar[int]
    TP_SIZE_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    BUFFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_CHUNKS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_START_FIELD_NUMBER: _ClassVar[int]
    attempt_id: str
    reader_id: str
    fingerprint: str
    tokens: bytes
    cache_salt: str
    source_id: str
    tp_size: int
    starts: _containers.RepeatedScalarFieldContainer[int]
    buffer_bytes: int
    timeout_seconds: float
    max_chunks_in_flight: int
    drafter_fingerprint: str
    draft_start: int
    def __init__(self, attempt_id: _Optional[str] = ..., reader_id: _Optional[str] = ..., fingerprint: _Optional[str] = ..., tokens: _Optional[bytes] = ..., cache_salt: _Optional[str] = ..., source_id: _Optional[str] = ..., tp_size: _Optional[int] = ..., starts: _Optional[_Iterable[int]] = ..., buffer_bytes: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., max_chunks_in_flight: _Optional[int] = ..., drafter_fingerprint: _Optional[str] = ..., draft_start: _Optional[int] = ...) -> None: ...

class PullResponse(_message.Message):
    __slots__ = ("offer", "confirmed", "length", "computing")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    COMPUTING_FIELD_NUMBER: _ClassVar[int]
    offer: ChunkOffer
    confirmed: int
    length: int
    computing: bool
    def __init__(self, offer: _Optional[_Union[ChunkOffer, _Mapping]] = ..., confirmed: _Optional[int] = ..., length: _Optional[int] = ..., computing: _Optional[bool] = ...) -> None: ...

class ChunkOffer(_message.Message):
    __slots__ = ("end", "offset", "id", "gather_seconds", "sources", "has_draft_kv")
    END_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    GATHER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    HAS_DRAFT_KV_FIELD_NUMBER: _ClassVar[int]
    end: int
    offset: int
    id: int
    gather_seconds: float
    sources: _containers.RepeatedCompositeFieldContainer[SourceRank]
    has_draft_kv: bool
    def __init__(self, end: _Optional[int] = ..., offset: _Optional[int] = ..., id: _Optional[int] = ..., gather_seconds: _Optional[float] = ..., sources: _Optional[_Iterable[_Union[SourceRank, _Mapping]]] = ..., has_draft_kv: _Optional[bool] = ...) -> None: ...

class SourceRank(_message.Message):
    __slots__ = ("transport_metadata", "checksums", "host")
    TRANSPORT_METADATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    transport_metadata: bytes
    checksums: _containers.RepeatedCompositeFieldContainer[HeadChecksums]
    host: str
    def __init__(self, transport_metadata: _Optional[bytes] = ..., checksums: _Optional[_Iterable[_Union[HeadChecksums, _Mapping]]] = ..., host: _Optional[str] = ...) -> None: ...

class HeadChecksums(_message.Message):
    __slots__ = ("heads",)
    HEADS_FIELD_NUMBER: _ClassVar[int]
    heads: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, heads: _Optional[_Iterable[int]] = ...) -> None: ...
