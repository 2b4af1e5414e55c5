"""The cache key of a rank's packed weights: a hash of everything that they depend on.

The checkpoint enters the key through its files' metadata, so computing the key reads no tensor.
"""

import hashlib
from pathlib import Path

import torch

from baton.kernels.interface import KernelBackend
from baton.models.config import ModelConfig, read_json
from baton.models.kv_key import kv_key_json
from baton.models.shard import Shard
from baton_common.config_overrides import Overrides


def code_digest(package: Path) -> str:
    """Hashes torch's version and the source files in `package` that load or pack weights."""
    digest = hashlib.sha256(torch.__version__.encode())
    for part in ("kernels", "models", "speculative", "weight_cache"):
        for source in sorted((package / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


# Computed on import, because an upgrade in place changes the files but not the running code.
_CODE_DIGEST = code_digest(Path(__file__).parent.parent)


def weights_key(
    folder: Path | None,
    config: ModelConfig,
    shard: Shard,
    backend: KernelBackend,
    overrides: Overrides = None,
    *,
    is_draft: bool = False,
) -> str:
    """Returns the key for one shard of the checkpoint in `folder`, or of random weights if None."""
    kernels = backend.weight_layout, backend.dtype, gpu_uuid(backend)
    files = _file_versions(folder) if folder else None
    parts = (_CODE_DIGEST, files, overrides or None, kv_key_json(config), shard, kernels, is_draft)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def gpu_uuid(backend: KernelBackend) -> str | None:
    """Returns the UUID of the backend's GPU, or None if it runs on the CPU."""
    if backend.device.type == "cpu":
        return None
    return str(torch.cuda.get_device_properties(backend.device).uuid)


def _file_versions(folder: Path) -> list[tuple[object, ...]]:
    """Identifies the contents of the checkpoint's files by their metadata.

    Every write changes a file's ctime, even if its size and mtime are restored afterwards.
    """
    index = folder / "model.safetensors.index.json"
    names = {"config.json", "hf_quant_config.json", "model.safetensors", index.name}
    if index.is_file() and not (folder / "model.safetensors").is_file():
        names.update(map(str, read_json(index)["weight_map"].values()))
    stats = {name: (folder / name).stat() for name in sorted(names) if (folder / name).is_file()}
    return [
        (name, file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
        for name, file in stats.items()
    ]
