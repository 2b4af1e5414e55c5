"""Measures the peak memory and the time that loading a checkpoint's weights takes on a CPU."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

import click
import torch

from baton.kernels.select import select_backend
from baton.models.config import read_model_config
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import SafetensorsSource, safetensors_files
from baton.models.quantization.online import ENCODINGS
from baton.models.shard import Shard
from baton.startup.memory_plan import profile_model, resolve_model
from baton_common.checkpoint import locate_checkpoint
from baton_common.settings import WorkerSettings
from benchmarks.figures import Figure, benchmark_command

_MIB = 2**20


def _resident_mib(field: str) -> float:
    """Returns "VmRSS" or its peak, "VmHWM". Both count the mapped pages of a checkpoint's files."""
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


@benchmark_command
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--quantization", type=click.Choice(list(ENCODINGS)))
def main(model: str, quantization: str | None) -> Iterator[Figure]:
    """Loads the weights once, in bfloat16, and compares the growth of memory with their size."""
    given = {"model_path": model, "quantization": quantization, "dtype": "bfloat16"}
    settings = WorkerSettings.model_validate(given | {"role": "unified", "device": "cpu"})
    folder = locate_checkpoint(model, weights=True)
    family, config = resolve_model(settings, read_model_config(folder))
    tensors, backend = (
        SafetensorsSource(folder, config.tensor_renames),
        select_backend(settings, torch.bfloat16),
    )
    profile = profile_model(settings, backend.device, family, config, tensors, Shard())
    loader = WeightLoader(tensors, config, Shard(), backend, 1, lambda count: None)

    before, started, cpu_started = _resident_mib("VmRSS"), time.monotonic(), time.process_time()
    loaded = family.build(config, loader)
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    kept, peak = (_resident_mib(field) - before for field in ("VmRSS", "VmHWM"))

    packed = profile.packed_bytes / _MIB
    shard = max(file.stat().st_size for file in safetensors_files(folder)) / _MIB
    yield Figure("Packed weights", packed, " MiB", f"{len(loaded.layers)} layers, as planned")
    yield Figure("Memory after loading", kept, " MiB", f"{kept / packed:.2f}x")
    detail = f"{peak / packed:.2f}x; the largest shard has {shard:,.0f} MiB"
    yield Figure("Peak memory", peak, " MiB", detail, most=round(1.3 * packed + shard))
    yield Figure("Time", seconds, " s", f"{cpu_seconds:.1f} s of CPU time")


if __name__ == "__main__":
    main()
