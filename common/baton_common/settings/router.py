"""The router's settings."""

from typing import Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from baton_common.settings.field_types import (
    Count,
    DrainSeconds,
    Origins,
    Seconds,
    Secret,
    Secrets,
    TemplateKwargs,
)
from baton_common.settings.process import ProcessSettings

ToolCallParser = Literal[
    "auto", "hermes", "qwen", "qwen25", "llama3", "llama3_json", "llama4_json", "qwen3_coder",
    "qwen3_xml", "glm", "glm45", "glm47", "deepseekv3", "deepseek_v3", "deepseekv31",
    "deepseek_v31", "deepseekv32", "deepseek_v32", "deepseekv4", "deepseek_v4", "deepseekv41",
    "deepseek_v41", "minimax-m2", "minimax_m2", "kimi_k2", "mistral", "gemma4", "gpt-oss", "openai",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "none", "qwen3", "qwen3-thinking", "deepseek-r1", "deepseek_r1", "deepseek-v3",
    "deepseek_v3", "deepseek-v4", "deepseek_v4", "deepseek-v41", "deepseek_v41", "glm45", "glm47",
    "kimi_k2", "minimax", "minimax_m2", "minimax-append-think", "minimax_m2_append_think",
    "mistral", "gemma4", "gpt-oss", "openai_gptoss", "nemotron_3", "nemotron_v3",
]  # fmt: skip


class FrontendSettings(ProcessSettings):
    """The settings of the API and of routing, which `baton serve` and `baton router` both take."""

    served_model_name: str | None = Field(None, min_length=1)
    """The model name in the API. Default: `--model-path`."""
    drain_timeout: DrainSeconds = 600
    """Seconds that a router's accepted requests get to finish after SIGTERM. If it is given to
    `baton serve`, it also applies to the workers."""
    api_key: Secrets = ()
    """An API key that clients must send. Repeat the flag for several keys. Each key has its own
    cache, sessions and requests. The first key uses the same cache as a server without keys."""
    admin_api_key: Secret | None = None
    """The key that may abort requests, flush caches and close sessions of any key. Default: the
    `--api-key` if there is exactly one. With no keys everyone is an admin, and with several nobody
    is."""
    allowed_origins: Origins = ()
    """An origin whose web pages may call the API, such as `https://chat.example.com`, or `*` for
    all. Repeat the flag for several. Default: none."""
    sampling_defaults: Literal["model", "openai"] = "model"
    """The defaults for sampling parameters that a request omits. `model` takes them from the
    checkpoint's `generation_config.json`."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja file, or the name of one of the model's templates, to use in place of its default
    chat template."""
    default_chat_template_kwargs: TemplateKwargs | None = None
    """Variables for the chat template, such as `{"enable_thinking": false}`. A request's own
    `chat_template_kwargs` and reasoning fields override them."""
    tool_call_parser: ToolCallParser = "auto"
    """The model's tool-call format, by vLLM's or SGLang's name. `auto` detects it from the chat
    template."""
    reasoning_parser: ReasoningParser = "auto"
    """The model's reasoning format, by vLLM's or SGLang's name. `auto` detects it from the chat
    template."""
    disable_jump_forward: bool = False
    """Run a decode step for every token, even one that a grammar forces."""
    constrained_json_whitespace_pattern: str | None = Field(None, min_length=1)
    """A regex for the whitespace in constrained JSON, such as `[ \\n]{1,8}`. Default: one space
    after each comma and colon."""
    grammar_timeout: Seconds = 2
    """Seconds of CPU time that a grammar may take to compile."""
    router_policy: Literal["cache_aware", "round_robin", "least_loaded"] = "cache_aware"
    """How the router chooses workers for a request."""
    disaggregate: Literal["always", "auto"] = "auto"
    """`always` computes every prompt on a prefill worker. `auto` also uses spare time: a decode
    worker computes a prompt that is short or would queue."""
    disable_peer_pulls: bool = False
    """Recompute a prefix instead of fetching its KV from another worker."""
    worker_timeout: Seconds = Field(3, ge=1)
    """Seconds without a heartbeat after which a worker's requests fail over."""
    failover_timeout: Seconds = 60
    """Seconds that a request waits for another worker after losing its own."""
    max_indexed_prefixes: Count = 2**20
    """The maximum number of indexed prefixes per worker, at about 100 bytes each."""
    record_trace: str | None = Field(None, min_length=1)
    """A file to which the router appends a trace for `baton bench --trace` or `--replay`. It has
    keyed hashes of each prompt's prefixes, and no text."""
    session_timeout: Seconds = 600
    """Idle seconds after which a session closes, unless it sets its own timeout."""
    max_session_timeout: Seconds = 86400
    """The longest timeout that a session may set, in seconds."""
    max_sessions: Count = 4096
    """The maximum number of open sessions per API key. Opening more gets a 429."""
    max_session_tokens: Count = 2**26
    """The maximum tokens in each API key's session histories, at 4 bytes each."""

    @model_validator(mode="after")
    def _check_session_timeouts(self) -> Self:
        if self.session_timeout > self.max_session_timeout:
            raise ValueError(
                f"--session-timeout {self.session_timeout:g} is more than "
                f"--max-session-timeout {self.max_session_timeout:g}"
            )
        return self


class RouterSettings(FrontendSettings):
    """The settings of `baton router`. `SkipJsonSchema` fields are internal, and have no flag."""

    discovery: str = Field(repr=False)  # it may hold a password
    """Where to find workers. Give their gRPC addresses as `static://host:port,...` or in
    `file:///path`, their Redis registry as `redis://[user:password@]host:port/db` (`rediss://` for
    TLS), or their Service as `kubernetes://NAMESPACE/SERVICE`."""
    # the addresses of the workers that `baton serve` started
    own_workers: SkipJsonSchema[tuple[str, ...]] = ()
    # `/health` fails until this many workers have joined.
    expected_workers: SkipJsonSchema[int] = 0
