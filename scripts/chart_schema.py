"""Writes the chart's values.schema.json. With --check, fails if it is out of date.

The keys and their types come from values.yaml. Those under `settings` come from the classes
`RouterSettings` and `WorkerSettings`.
"""

import json
from pathlib import Path
from typing import Any

import yaml
from generated import write_or_check
from pydantic import BaseModel

from baton_common.parallel_config import MAX_RANKS
from baton_common.settings import RouterSettings, WorkerSettings

CHART = Path(__file__).resolve().parent.parent / "deploy/helm/baton"

Schema = dict[str, Any]

# These are not allowed under `settings`. Each has a dedicated chart value, or means nothing in a
# Pod.
NOT_SETTINGS = {
    *("model_path", "served_model_name", "host", "port", "grpc_port", "advertise_host", "role"),
    *("cluster_token", "api_key", "discovery", "drain_timeout", "log_format", "device", "tp_size"),
    *("base_gpu_id", "hicache_storage", "ttft_target", "itl_target"),
    *("revision", "admin_api_key"),
    *("speculative_draft_model_path", "speculative_draft_model_revision"),
    *("dp_size", "ep_size", "nnodes", "node_rank", "dist_init_addr"),
}


def closed(properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def settings_of(settings: type[BaseModel]) -> Schema:
    def bare(schema: Schema) -> Schema:
        return {k: v for k, v in schema.items() if k not in ("title", "description", "default")}

    fields = settings.model_json_schema(by_alias=False)["properties"]
    if algorithm := fields.get("speculative_algorithm"):  # The setting takes any case.
        names = algorithm["enum"]
        algorithm["enum"] = sorted({*map(str.lower, names), *map(str.upper, names)})
    return closed(
        {k.replace("_", "-"): bare(v) for k, v in fields.items() if k not in NOT_SETTINGS}
    )


def shared(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def whole(least: int, **more: int) -> Schema:
    return {"type": "integer", "minimum": least, **more}


TEXT = {"type": "string"}
NAME = TEXT | {"minLength": 1}
NAMES = {"type": "array", "items": NAME}
POSITIVE = {"type": "number", "exclusiveMinimum": 0}
SIZE = TEXT | {"pattern": "^[0-9.]+[KMGTP]i?$"}
COUNT_OR_SHARE = {"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+%$"}
TEXTS = {"type": "object", "additionalProperties": TEXT}
AMOUNTS = {
    "type": "object",
    "propertyNames": {"pattern": "^(cpu|memory|ephemeral-storage|hugepages-.+|.+/.+)$"},
    "additionalProperties": {"type": ["string", "number"]},
}
DEFINITIONS = {
    "routerSettings": settings_of(RouterSettings),
    "workerSettings": settings_of(WorkerSettings),
    "resources": closed({"requests": AMOUNTS, "limits": AMOUNTS, "claims": {"type": "array"}}),
}

# These are the schemas that cannot be inferred from a value's default. Each key is a value's full
# path, or only its last part.
RULES: dict[str, Schema] = {
    "router.settings": shared("routerSettings"),
    "settings": shared("workerSettings"),
    "resources": shared("resources"),
    "device": {"enum": ["cuda", "cpu"]},
    "logFormat": {"enum": ["json", "text"]},
    "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
    "accessMode": {"enum": ["ReadWriteMany", "ReadWriteOnce"]},
    "tp": whole(1, maximum=64),
    **dict.fromkeys(["dp", "ep", "nodes"], whole(1, maximum=MAX_RANKS)),
    "runAsUser": {"type": ["integer", "null"], "minimum": 1},
    "intervalSeconds": {"type": "number", "minimum": 0.5},
    **dict.fromkeys(["port", "grpcPort"], whole(1, maximum=65535)),
    **dict.fromkeys(["count", "maxGpus", "minPrefill", "minDecode", "startupSeconds"], whole(1)),
    **dict.fromkeys(["ttft", "interToken", "sizeGiB"], POSITIVE),
    **dict.fromkeys(["size", "shmSize"], SIZE),
    **dict.fromkeys(["maxSurge", "maxUnavailable"], COUNT_OR_SHARE),
    **dict.fromkeys(["labels", "annotations", "podAnnotations", "nodeSelector"], TEXTS),
    **dict.fromkeys(["pullSecrets", "networks"], NAMES),
    "extraApiKeys": {"type": "array", "items": TEXT},
}


def schema_of(default: object, path: tuple[str, ...]) -> Schema:
    if rule := path and (RULES.get(".".join(path)) or RULES.get(path[-1])):
        return rule
    match default:
        case dict() if default:
            return closed({key: schema_of(each, (*path, key)) for key, each in default.items()})
        case dict():
            return {"type": "object"}
        case list():
            return {"type": "array", "items": {"type": "object"}}
        case bool():
            return {"type": "boolean"}
        case int():
            return whole(0)
        case str():
            return NAME if default else TEXT
    raise ValueError(f"{'.'.join(path)} needs a rule")


def render() -> str:
    schema = schema_of(yaml.safe_load((CHART / "values.yaml").read_text()), ())
    # Helm adds `global` to the values when this chart is a subchart.
    schema["properties"]["global"] = {"type": "object"}
    # Helm removes a value that is given as null, and a template would then read it as false.
    schema["properties"]["auth"]["required"] = ["requireApiKey"]
    schema["properties"]["networkPolicy"]["required"] = ["enabled"]
    head = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(head | schema | {"definitions": DEFINITIONS}, indent=1) + "\n"


if __name__ == "__main__":
    write_or_check({CHART / "values.schema.json": render()}, "docs")
