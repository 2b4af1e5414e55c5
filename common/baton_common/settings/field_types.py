"""Validated types for the settings' fields, including those whose value is a JSON object."""

import difflib
import ipaddress
import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from baton_common.parallel_config import MAX_RANKS


def is_address(text: str) -> bool:
    """Whether `text` is `host:port`, where the host is a name or an IP address."""
    found = re.fullmatch(
        r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:]+\]):(\d{1,5})", text, re.ASCII
    )
    return found is not None and 0 < int(found[1]) < 65536


def is_loopback(host: str) -> bool:
    """Whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_header_value(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value()
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("must be printable ASCII, not empty, with no space at either end")
    return secret


def _split_lines(given: object) -> object:
    """Splits a string, or each string in a list, into one entry per line."""
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        return given
    if not all(text.strip() for text in texts):
        raise ValueError("must not be blank")
    return [line for text in texts for line in text.splitlines() if line]


def _parse_origins(given: object) -> object:
    """Splits origins like `_split_lines`, and also accepts a JSON list, as vLLM's flag does."""
    entries = _split_lines(given)
    if isinstance(entries, list) and len(entries) == 1 and entries[0].startswith("["):
        return json.loads(entries[0])
    return entries


def _normalize_origin(text: str) -> str:
    """Returns the origin as a browser writes it in the `Origin` header."""
    found = re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*,\s]+/?", text.lower())
    if not found:
        raise ValueError("must be *, or a scheme and a host such as https://chat.example.com")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", found[0].rstrip("/"))


def _split_names(given: object) -> object:
    """Splits names like `_split_lines`, and also at commas and spaces."""
    entries = _split_lines(given)
    return " ".join(entries).replace(",", " ").split() if isinstance(entries, list) else entries


def _check_kernel_name(name: str) -> str:
    library, dot, kernel = name.partition(".")
    if library not in KERNEL_LIBRARIES:
        raise ValueError(f"must be LIBRARY or LIBRARY.KERNEL, with {', '.join(KERNEL_LIBRARIES)}")
    if dot and kernel not in KERNEL_LIBRARIES[library]:
        known = [library, *(f"{library}.{each}" for each in KERNEL_LIBRARIES[library])]
        raise ValueError(f"must be one of {', '.join(known)}")
    return name


def _parse_suffix(given: object) -> object:
    """Parses vLLM's sizes, where `32k` is 32,000 and `32K` is 32,768."""
    found = isinstance(given, str) and re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmMgG])", given)
    if not found:
        return given
    base = 1000 if found[2].islower() else 1024
    return int(Decimal(found[1]) * base ** ("kmg".index(found[2].lower()) + 1))


Role = Literal["prefill", "decode", "unified"]
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1)]
TokenCount = Annotated[Count, BeforeValidator(_parse_suffix)]
Size = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Secret = Annotated[SecretStr, AfterValidator(_check_header_value)]
Secrets = Annotated[tuple[Secret, ...], BeforeValidator(_split_lines)]
Origins = Annotated[
    tuple[Annotated[str, AfterValidator(_normalize_origin)], ...], BeforeValidator(_parse_origins)
]
KernelNames = Annotated[
    tuple[Annotated[str, AfterValidator(_check_kernel_name)], ...], BeforeValidator(_split_names)
]
DrainSeconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Host = Annotated[str, Field(min_length=1, description="The address to listen on.")]
AdvertiseHost = Annotated[
    str | None,
    Field(description="The name or address at which others reach a worker. Default: `--host`."),
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    Field(description="The lowest level of messages that are logged."),
]
LogFormat = Annotated[
    Literal["text", "json"],
    Field(description="The log format. `json` writes one object per line, with the request id."),
]


EvictionPolicyName = Literal["lru", "lfu", "slru", "priority"]

# The keys of `--radix-eviction-policy-config` that each policy takes.
EVICTION_KEYS: dict[str, tuple[str, ...]] = {
    "lru": (),
    "lfu": ("half_life",),
    "slru": ("protected_threshold", "half_life"),
    "priority": (),
}
# `swap_in_block_size` is accepted for compatibility with SGLang, and is ignored.
HISPARSE_KEYS = (
    "top_k",
    "device_buffer_size",
    "host_to_device_ratio",
    "dense_layers",
    "swap_in_block_size",
)
# The libraries of GPU kernels, each with the kernels that `--exclude-kernels` can name singly.
KERNEL_LIBRARIES: dict[str, tuple[str, ...]] = {
    "triton": ("fp8",),
    "torch": ("fp8", "fp4", "int4", "grouped_fp8"),
    "nccl": ("broadcast", "routed"),
    "flashinfer": (
        *("fa2", "fa3", "trtllm", "cutlass", "fp8", "grouped_fp8"),
        *("cutlass_fp8", "cutlass_nvfp4", "cutlass_mxfp4", "cutlass_mxfp4_a16"),
    ),
    "flash_mla": (),
    "deep_gemm": (),
    "deep_ep": (),
}
# With these values of `--quantization`, SGLang and vLLM name the format that a checkpoint has.
CHECKPOINT_FORMATS = (
    "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "w8a8_int8",
    "w8a8_fp8", "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "petit_nvfp4",
    "mxfp4", "gpt_oss_mxfp4", "deepseek_v4_fp8", "unquant",
)  # fmt: skip
# Baton gives a chat template these variables itself, so no template kwargs may have them.
RESERVED_TEMPLATE_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key} is given twice")
        found[key] = value
    return found


def _parse_object(given: object, example: str) -> dict[str, Any]:
    """Parses a JSON string, or takes a mapping."""
    if isinstance(given, str):
        try:
            given = json.loads(given, object_pairs_hook=_reject_duplicate_keys)
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from None
        except RecursionError:
            raise ValueError("is nested too deeply") from None
    if not isinstance(given, dict):
        raise ValueError(f"must be a JSON object, such as {example}")
    return given


def _json_object(given: object, known: list[str], example: str) -> dict[str, Any]:
    """Parses a JSON string or a mapping, checks its keys, and drops those whose value is null."""
    given = _parse_object(given, example)
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {' or '.join(known)}"
            raise ValueError(f"unknown key {key}. {hint}")
    return {key: value for key, value in given.items() if value is not None}


def _require_integer(key: str, value: object, minimum: int = 1) -> None:
    if type(value) is not int or value < minimum:
        raise ValueError(f"{key} must be a whole number, {minimum} or more")


def parse_eviction_config(given: object) -> dict[str, int]:
    """Parses `--radix-eviction-policy-config`. It accepts the keys of every policy."""
    known = sorted({key for keys in EVICTION_KEYS.values() for key in keys})
    config = _json_object(given, known, '{"half_life": 1000}')
    for key, value in config.items():
        _require_integer(key, value)
    return config


def parse_hisparse_config(given: object) -> dict[str, float]:
    """Parses `--hisparse-config`."""
    config = _json_object(given, list(HISPARSE_KEYS), '{"device_buffer_size": 4096}')
    for key, value in config.items():
        if key != "host_to_device_ratio":
            _require_integer(key, value, minimum=int(key != "dense_layers"))
        elif type(value) not in (int, float) or not 1 <= value < 2**60:
            raise ValueError(f"{key} must be a number, 1 or more")
    if (size := config.get("device_buffer_size")) and size < config.get("top_k", 0):
        raise ValueError(
            f"device_buffer_size is {size}, but a step reads top_k = {config['top_k']}"
        )
    return config


def parse_template_kwargs(given: object) -> dict[str, Any]:
    """Parses `--default-chat-template-kwargs`."""
    kwargs = _parse_object(given, '{"enable_thinking": false}')
    for name in RESERVED_TEMPLATE_VARIABLES:
        if name in kwargs:
            raise ValueError(f"cannot set {name}, which comes from each request")
    return kwargs


def _parse_overrides(given: object) -> dict[str, Any]:
    """Parses `--json-model-override-args`."""
    return _parse_object(given, '{"max_position_embeddings": 131072}')


def _parse_quantization(given: object) -> object:
    """Turns the name of a checkpoint's own format into None, which loads it as it is declared."""
    return None if given in CHECKPOINT_FORMATS else given


def _parse_algorithm(given: object) -> object:
    """Accepts the name of a speculative algorithm in any case."""
    if not isinstance(given, str):
        return given
    return given.lower() if given.lower() in ("auto", "none") else given.upper()


SpeculativeAlgorithm = Annotated[
    Literal["auto", "none", "NGRAM", "STANDALONE", "NEXTN", "EAGLE3"],
    BeforeValidator(_parse_algorithm),
]
Quantization = Annotated[
    Literal["fp8", "int8", "int4"] | None, BeforeValidator(_parse_quantization)
]
ConfigOverrides = Annotated[dict[str, Any], BeforeValidator(_parse_overrides)]
TemplateKwargs = Annotated[dict[str, Any], BeforeValidator(parse_template_kwargs)]
EvictionOptions = Annotated[dict[str, int], BeforeValidator(parse_eviction_config)]
HiSparseOptions = Annotated[dict[str, int | float], BeforeValidator(parse_hisparse_config)]
