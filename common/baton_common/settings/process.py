"""The base class of the router's and the workers' settings."""

import json
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SecretStr, model_validator
from pydantic.json_schema import SkipJsonSchema

from baton_common.settings.field_types import (
    ConfigOverrides,
    DrainSeconds,
    Host,
    LogFormat,
    LogLevel,
    Port,
    Seconds,
    Secret,
)

DEFAULT_PORT = 30000


class SettingsModel(BaseModel):
    """The base of all settings. A field's docstring is its `--help` text and reference entry."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), use_attribute_docstrings=True
    )


class ProcessSettings(SettingsModel):
    """The settings that every router and worker has."""

    model_path: str = Field(validation_alias=AliasChoices("model_path", "model"), min_length=1)
    """The model's name on the Hugging Face hub, or its local folder."""
    # This is `--model-path` as the user gave it, before the launcher resolved it to a folder.
    given_model_path: SkipJsonSchema[str | None] = None
    revision: str | None = Field(None, min_length=1)
    """The model's branch, tag or commit on the hub. Default: `main`. Use a commit if routers and
    workers start separately, because a branch may move in between."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` uses random weights instead of downloading them. Set it on the router and on its
    workers alike."""
    json_model_override_args: ConfigOverrides | None = Field(
        None, validation_alias=AliasChoices("json_model_override_args", "hf_overrides")
    )
    """Values that replace those of the model's `config.json`, as JSON. Set it on the router and on
    its workers alike."""
    host: Host = "127.0.0.1"
    port: Port = DEFAULT_PORT
    """The HTTP port."""
    grpc_port: Port | None = None
    """The gRPC port. Default: 30001 if `--port` is 30000, otherwise a free port."""
    cluster_token: Secret | None = None
    """The secret that authenticates internal connections. `baton serve` generates one. `baton
    router` and `baton worker` require it, preferably as an environment variable."""
    drain_timeout: DrainSeconds = 10
    """Seconds that a worker's requests get to finish after SIGTERM. Any that remain then move to
    another worker."""
    ttft_target: Seconds = 2
    """The target time to first token, in seconds. Workers order prompts and size steps by it, and
    routers, alerts and the planner use it too. Set it on the router and on its workers alike."""
    itl_target: Seconds = 0.1
    """The target gap between two tokens of a stream, in seconds. Workers size prompt chunks to keep
    it, and routers, alerts and the planner use it too. Set it on the router and on its workers
    alike."""
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"

    def to_json(self) -> str:
        """Serializes the settings for a child process, including the secrets."""
        return json.dumps(dict(self), default=SecretStr.get_secret_value)

    @property
    def model_name(self) -> str:
        """The model's name on the hub, or its folder, as the user gave it."""
        return self.given_model_path or self.model_path

    @property
    def grpc_listen_port(self) -> int:
        """The gRPC port to bind, where 0 asks for a free one."""
        if self.grpc_port is not None:
            return self.grpc_port
        return DEFAULT_PORT + 1 if self.port == DEFAULT_PORT else 0

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if self.port and self.port == self.grpc_port:
            raise ValueError(f"--port and --grpc-port are both {self.port}; they must differ")
        return self
