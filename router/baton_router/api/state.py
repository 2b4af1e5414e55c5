"""The objects that the HTTP and gRPC handlers share, and the server's description of itself."""

from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from baton_common.checkpoint import revision_of
from baton_common.config_overrides import read_overridden_config
from baton_common.settings import RouterSettings
from baton_router.api.auth import ApiKeys
from baton_router.health import RouterHealth
from baton_router.memory_budget import MemoryBudget
from baton_router.pipeline import RequestPipeline

# `/server_info` shows only these, so that a new setting with a secret is not published by accident.
_PUBLIC_SETTINGS = {"host", "port", "router_policy", "disaggregate", "log_level"}


class ApiState:
    """Everything that a handler needs, over either protocol."""

    def __init__(
        self, settings: RouterSettings, path: Path, pipeline: RequestPipeline, health: RouterHealth
    ) -> None:
        """`path` is the checkpoint's folder."""
        self.settings, self.pipeline, self.health = settings, pipeline, health
        self.keys, self.budget = ApiKeys.from_settings(settings), MemoryBudget()
        self.grpc_port = 0  # set once the port is bound
        self._config = read_overridden_config(path, settings.json_model_override_args)
        self._revision = revision_of(path)
        self._names = {"model_path": settings.model_name, "served_model_name": pipeline.model_name}

    @property
    def context_length(self) -> int | None:
        """The workers' context length, or None while no worker can serve."""
        pool = self.pipeline.worker_pool
        return pool.limits().context_length if pool.can_serve() else None

    def model_info(self) -> dict[str, Any]:
        """Returns the response of `/model_info`."""
        inputs = self.pipeline.input_processor
        return self._names | {
            "tokenizer_path": self.settings.model_name,
            "revision": self._revision,
            "is_generation": True,
            "sampling_defaults": asdict(inputs.sampling_defaults),
            "has_chat_template": inputs.template_adapter.template is not None,
            "tool_call_parser": inputs.template_adapter.output_format.tool_call_parser,
            "separates_reasoning": inputs.template_adapter.output_format.has_reasoning,
            "model_type": self._config.get("model_type"),
            "architectures": self._config.get("architectures"),
            "context_length": self.context_length,
            "system_fingerprint": self.pipeline.worker_pool.model.system_fingerprint or None,
        }

    def server_info(self) -> dict[str, Any]:
        """Returns the response of `/server_info`."""
        fixed = self.settings.model_dump(include=_PUBLIC_SETTINGS) | self._names
        return fixed | {
            "grpc_port": self.grpc_port,
            "version": version(),
            "context_length": self.context_length,
            "workers": self.pipeline.worker_pool.describe(),
        }


@cache
def version() -> str | None:
    """Returns the installed version of Baton, if it is installed."""
    try:
        return metadata.version("baton-serve")
    except metadata.PackageNotFoundError:  # The router runs from a source tree.
        return None
