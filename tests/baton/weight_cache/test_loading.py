"""Models that are loaded through the weight cache."""

import logging
import os
import resource
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save

import baton
from baton.cluster import process_settings
from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.cpu.isa import supported_isas
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.interface import ExpertWeights
from baton.kernels.reference import ReferenceBackend
from baton.models.config import parse_config, read_json
from baton.models.families import find_family
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import SafetensorsSource
from baton.models.shard import Shard
from baton.startup import free_memory, load
from baton.weight_cache import manifest, memfd
from baton.weight_cache.key import code_digest, weights_key
from baton.weight_cache.protocol import WeightCacheError
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings, WorkerSettings
from tests.baton.speculative.test_nextn import run_uneven_groups
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.fp8 import fp8_checkpoint, random_fp8
from tests.support.mtp import mtp_checkpoint, recorded_passes
from tests.support.plans import BACKENDS, ManualRequest, generate, load_small, random_tokens
from tests.support.quantized import LAYOUTS, random_quantized
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


@pytest.fixture(autouse=True)
def _info(caplog):
    caplog.set_level(logging.INFO, "baton")


def behavior(loaded):
    request = generate(loaded, ManualRequest(loaded, random_tokens(70)), 3)
    return loaded.weights_id, request.output, request.logprobs


def forbid_reading(monkeypatch):
    monkeypatch.setattr(SafetensorsSource, "read", lambda *_: pytest.fail("a tensor was read"))


def config_of(folder):
    raw_config = read_json(folder / "config.json")
    return parse_config(raw_config, find_family(raw_config).DEFAULTS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_cached_weights_give_exactly_the_outputs_of_private_ones(
    daemon, family, backend, monkeypatch
):
    private = behavior(load_small(family, backend, cpu_threads=1))
    assert behavior(load_small(family, backend, cpu_threads=1, **daemon.settings)) == private
    forbid_reading(monkeypatch)
    assert behavior(load_small(family, backend, cpu_threads=1, **daemon.settings)) == private


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cached_mix_of_fp8_and_plain_weights_gives_the_same_outputs(
    daemon, tmp_path, backend, monkeypatch
):
    folder = fp8_checkpoint(tmp_path, "qwen3_5_moe_text")
    private = behavior(load_small(folder, backend, cpu_threads=1))
    assert behavior(load_small(folder, backend, cpu_threads=1, **daemon.settings)) == private
    forbid_reading(monkeypatch)
    assert behavior(load_small(folder, backend, cpu_threads=1, **daemon.settings)) == private


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_quantization_gets_its_own_weights(daemon, folder, backend, monkeypatch):
    def load_each(**more):
        modes = None, "int8", "int4"
        return [load_small(folder, backend, cpu_threads=1, quantization=m, **more) for m in modes]

    private = list(map(behavior, load_each()))
    for _ in range(2):
        cached = load_each(**daemon.settings)
        assert list(map(behavior, cached)) == private
        forbid_reading(monkeypatch)


def test_each_format_of_kv_gets_its_own_scales(daemon, folder, monkeypatch):
    formats = "turboquant", "fp8_e4m3"
    private = [behavior(load_small(folder, kv_cache_dtype=kv)) for kv in formats]
    for _ in range(2):
        cached = [load_small(folder, kv_cache_dtype=kv, **daemon.settings) for kv in formats]
        assert list(map(behavior, cached)) == private
        forbid_reading(monkeypatch)


def test_each_rank_gets_its_own_shard_and_the_weights_id_is_unchanged(daemon, family, monkeypatch):
    def behaviors(**more):
        small = {"max_total_tokens": 2048, "max_running_requests": 8, "staging_size_mb": 1}
        where = {"role": "unified", "device": "cpu", "kernel_backend": "reference", "tp_size": 2}
        settings = WorkerSettings(model_path=str(family), cpu_threads=1, **small, **where, **more)
        return on_ranks(settings, lambda loaded, _: behavior(loaded))

    private = behaviors()
    assert private[0][0] == load_small(family).weights_id
    assert behaviors(**daemon.settings) == private
    forbid_reading(monkeypatch)
    assert behaviors(**daemon.settings) == private
    assert len(daemon.files()) == 2


@pytest.mark.parametrize(
    "backend",
    [
        ReferenceBackend(CPU, torch.bfloat16),
        CpuBackend(torch.bfloat16),
        CudaBackend(CPU, torch.half),
    ],
    ids=["reference", "cpu", "cuda"],
)
def test_the_packed_types_of_every_backend_survive_a_round_trip(backend):
    generator = torch.Generator().manual_seed(0)
    matrix, bias = (torch.randn(shape, generator=generator) for shape in ((24, 24), (24,)))
    fp8, _ = random_fp8(24, 24, height=8, offset=120)
    quantized = [random_quantized(layout, 24, 160, offset=6)[0] for layout in LAYOUTS.values()]
    packed = [
        *map(backend.pack, quantized),
        backend.pack(fp8, bias),
        backend.pack_experts(2, [ExpertWeights(fp8, fp8, fp8)] * 2),
        backend.pack(matrix, bias),
        backend.pack_gated(matrix, matrix.T),
        backend.pack_heads(matrix.view(2, 12, 24)),
        backend.pack_experts(2, [ExpertWeights(matrix, matrix, matrix)] * 2),
        (matrix.T, matrix[1:, ::2], torch.empty(0, 3), torch.tensor(3), 1.0, 1, True, None),
    ]
    found = manifest.replay(build, FakeLoader(), backend, *recorded(packed, backend))
    assert unpacked(found) == unpacked(packed)


@dataclass
class FakeLoader:
    value: object = None
    shard = rope = None
    partial_hash = kv_scales_hash = 0

    def linear(self, name):
        return self.value


def build(weights):
    return weights.linear("w")


def recorded(value, backend):
    memory = bytearray()

    def store(data):
        memory.extend(bytes(-len(memory) % 64) + data)
        return len(memory) - len(data)

    data = manifest.record(build, FakeLoader(value), backend, store)
    return data, torch.frombuffer(memory, dtype=torch.uint8)


def unpacked(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.stride(), value.tolist()
    if isinstance(value, list | tuple):
        return type(value), [unpacked(item) for item in value]
    return type(value), unpacked([*vars(value).values()]) if hasattr(value, "__dict__") else value


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("ops.ReferenceLinearWeight", "backend.ReferenceBackend", "not a packed type"),
        ('"float32"', '"load"', "not a dtype"),
        ("[4,4]", "[400,4]", "damaged"),
        ('"bias"', '"other"', "damaged"),
        ('"_Record"', '"_Code"', "damaged"),
        ("linear w", "linear v", "asks for linear w"),
    ],
)
def test_a_manifest_that_is_not_as_expected_is_refused(old, new, reason):
    backend = ReferenceBackend(CPU, torch.float32)
    data, memory = recorded(backend.pack(torch.ones(4, 4)), backend)
    text = msgspec.json.encode(msgspec.msgpack.decode(data)).decode().replace(old, new)
    with pytest.raises(WeightCacheError, match=reason):
        manifest.replay(
            build, FakeLoader(), backend, msgspec.msgpack.encode(msgspec.json.decode(text)), memory
        )


def test_a_file_that_is_rewritten_with_its_size_and_time_is_a_miss(daemon, folder):
    first = load_small(folder, **daemon.settings).weights_id
    file = folder / "model.safetensors"
    before = file.stat()
    changed = save({name: 2 * t for name, t in load_file(file).items()}, {"format": "pt"})
    file.write_bytes(changed)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert (
        first != load_small(folder, **daemon.settings).weights_id == load_small(folder).weights_id
    )


def test_a_file_that_changes_during_the_load_is_not_cached(daemon, folder, monkeypatch, caplog):
    norm = WeightLoader.norm
    touch = (folder / "model.safetensors").touch
    monkeypatch.setattr(WeightLoader, "norm", lambda *arguments: touch() or norm(*arguments))
    load_small(folder, **daemon.settings)
    assert "the checkpoint changed" in caplog.text
    assert not daemon.files()


def test_the_key_tells_layouts_apart_but_not_thread_counts(tmp_path):
    folder = tiny_checkpoint(tmp_path, max_shard_size="100KB")
    config, one, usual = config_of(folder), Shard(0, 1), CpuBackend(torch.float32, threads=1)
    backends = [CpuBackend(torch.float32, isa=isa) for isa in supported_isas()]
    backends += [CpuBackend(torch.bfloat16), ReferenceBackend(CPU, torch.float32)]
    keys = [weights_key(folder, config, one, backend) for backend in backends]
    assert keys[0] == weights_key(folder, config, one, usual)
    keys += [weights_key(folder, config, Shard(rank, 2), usual) for rank in (0, 1)]
    keys.append(weights_key(None, config, one, usual))
    max(folder.glob("model-*.safetensors")).touch()
    keys.append(weights_key(folder, config, one, usual))
    assert len(set(keys)) == len(keys)


def test_the_key_changes_with_the_packing_code(tmp_path):
    shutil.copytree(Path(baton.__file__).parent / "kernels", tmp_path / "kernels")
    before = code_digest(tmp_path)
    with (tmp_path / "kernels/cpu/backend.py").open("a") as source:
        source.write("\n")
    assert code_digest(tmp_path) != before


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("missing", "there is no daemon"), ("small", "limit"), ("no memory", "File too large")],
)
def test_an_unusable_cache_causes_a_private_load_and_a_warning(
    daemon, folder, caplog, trouble, reason
):
    private = behavior(load_small(folder))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if trouble == "missing":
        daemon.stop()
    elif trouble == "small":
        daemon.start(limit=1000)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**21 - 1, limits[1]))
    try:
        loaded = load_small(folder, **daemon.settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert behavior(loaded) == private
    [line] = [line for line in caplog.messages if "without the weight cache" in line]
    assert reason in line


@pytest.fixture
def heavy(tmp_path):
    """Returns a checkpoint whose weights dominate its memory use, and their size in bytes."""
    folder = tiny_checkpoint(tmp_path, intermediate_size=4096, max_position_embeddings=64)
    return folder, (folder / "model.safetensors").stat().st_size


LIGHT = {"max_total_tokens": 64, "staging_size_mb": 0.01, "mem_fraction_static": 1}


def test_workers_that_share_weights_divide_their_cost(daemon, heavy, monkeypatch):
    folder, size = heavy
    monkeypatch.setattr(free_memory, "available_host_bytes", lambda: size * 3 // 2)
    flags = {"device": "cpu", "kernel_backend": "reference"}
    flags |= daemon.settings | {"weight_cache_mode": "daemon"}
    with ExitStack() as held:
        _, *workers = process_settings.local_process_settings(
            ServeSettings(model_path=str(folder), **flags, **LIGHT), held
        ).values()
    assert [load.load_model(worker).pool_tokens for worker in workers] == [64, 64]
    daemon.stop()
    with pytest.raises(StartupError, match="does not fit"):
        load.load_model(workers[0])


def test_weights_that_are_in_memory_already_are_not_charged_again(daemon, heavy, monkeypatch):
    folder, size = heavy
    load_small(folder, **daemon.settings, **LIGHT)
    monkeypatch.setattr(free_memory, "available_host_bytes", lambda: size // 2)
    assert load_small(folder, **daemon.settings, **LIGHT).pool_tokens == 64
    with pytest.raises(StartupError, match="does not fit"):  # bf16 weights are not cached
        load_small(folder, dtype="bfloat16", **daemon.settings, **LIGHT)


@pytest.mark.parametrize(
    ("gpus", "huge_pages", "mode", "sharers"),
    [(0, True, "daemon", [2, 2, 1]), (0, False, "off", [2, 2, 1]), (4, True, "off", [1, 1, 1])],
)
def test_serve_caches_where_it_costs_no_speed(monkeypatch, gpus, huge_pages, mode, sharers):
    monkeypatch.setattr(process_settings, "count_gpus", lambda _: gpus)
    monkeypatch.setattr(memfd, "supports_huge_pages", lambda: huge_pages)
    with ExitStack() as held:
        settings = ServeSettings(model_path="m", prefill=2, decode_tp=2)
        _, *workers = process_settings.local_process_settings(settings, held).values()
    assert {worker.weight_cache_mode for worker in workers} == {mode}
    assert [worker.weight_sharers for worker in workers] == sharers


@pytest.mark.parametrize(("ep", "sharers"), [(1, 3), (3, 1)])
def test_groups_share_one_copy_unless_they_divide_the_experts(ep, sharers):
    with ExitStack() as held:
        settings = ServeSettings(model_path="m", device="cpu", decode_dp=3, decode_ep=ep)
        assert (
            process_settings.local_process_settings(settings, held)["decode-0"].weight_sharers
            == sharers
        )


@pytest.mark.full
def test_an_mtp_layer_is_an_entry_of_its_own(tmp_path, daemon, monkeypatch):
    model = mtp_checkpoint(tmp_path, "glm4_moe")
    settings = {"speculative_algorithm": "NEXTN", "kv_cache_dtype": "turboquant"}

    def draft_logits(**cache):
        with recorded_passes() as passes:
            loaded, _ = run_uneven_groups(model, **settings, **cache)
        return loaded.kv_groups, torch.stack([logits for _, _, logits in passes]).tolist()

    private = draft_logits()
    assert draft_logits(**daemon.settings) == private
    assert len(daemon.files()) == 2
    forbid_reading(monkeypatch)
    assert draft_logits(**daemon.settings) == private
