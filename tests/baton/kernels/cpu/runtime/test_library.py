"""Compiling the kernels' units, and caching their object files."""

import ast
import functools
import logging
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.kernels.cpu import units
from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.cpu.isa import AVX2, ISAS, NEON, SSE2, CompileTarget, supported_isas
from baton.kernels.cpu.runtime import library
from baton.kernels.cpu.units import CORE

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
UNITS = [unit for unit in units.UNITS if unit not in (CORE, "sampler")]


def foreign_targets():
    for isa in ISAS.values():
        for dtype in ("bfloat16", "float32", "float16"):
            if isa not in supported_isas() and (isa, dtype) != (SSE2, "float16"):
                marks = () if dtype == "bfloat16" else pytest.mark.full
                yield pytest.param(CompileTarget(isa, dtype), id=f"{isa.name}-{dtype}", marks=marks)


def object_file(target, unit):
    path = library.cache_path(target, unit)
    return library.read_or_build(path, lambda: library.compile_unit(target, unit))


@pytest.mark.parametrize("target", list(foreign_targets()))
def test_the_core_compiles_for_targets_that_this_processor_cannot_run(target):
    code = object_file(target, CORE)
    assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[target.isa.machine]
    assert b"baton_run_stage" in code


@pytest.mark.full
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("target", list(foreign_targets()))
def test_the_other_units_compile_for_targets_that_this_processor_cannot_run(target, unit):
    code = object_file(target, unit)
    assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[target.isa.machine]


def test_describing_a_backend_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    description = CpuBackend(torch.bfloat16, threads=2).description
    assert description == f"cpu ({supported_isas()[0].name}, 2 threads)"
    assert not list(tmp_path.iterdir())


def test_the_cache_key_follows_the_target_and_every_kernel_source(tmp_path):
    root = shutil.copytree(units.KERNELS_ROOT, tmp_path / "kernels")
    target = CompileTarget(AVX2, "bfloat16")
    targets = target, CompileTarget(AVX2, "float32"), CompileTarget(NEON, "bfloat16")
    paths = [library.cache_path(each, CORE, root) for each in targets]
    assert paths[0] == library.cache_path(target, CORE)
    for source in [
        root / "constants.py",
        root / "cpu/abi.py",
        root / "cpu/isa.py",
        *root.glob("cpu/compiler/*.py"),
        *root.glob("cpu/ops/common/*.py"),
        root / "cpu/ops/attention/kernel.py",
        root / "cpu/runtime/threads/kernel.py",
    ]:
        source.write_text(source.read_text() + "\n")
        paths.append(library.cache_path(target, CORE, root))
    assert len(set(paths)) == len(paths)


@pytest.mark.parametrize("unit", units.UNITS)
def test_a_unit_imports_no_kernel_source_that_its_cache_key_lacks(unit):
    sources = set(units.source_files(units.KERNELS_ROOT, unit))
    for source in sources:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("baton.kernels"):
                module = units.KERNELS_ROOT.joinpath(*node.module.split(".")[2:])
                paths = [module, *(module / alias.name for alias in node.names)]
                imported = {path.with_suffix(".py") for path in paths}
                assert {path for path in imported if path.exists()} <= sources, source


@pytest.mark.parametrize("unit", UNITS)
def test_a_change_to_one_unit_leaves_the_others_compiled(tmp_path, unit):
    root = shutil.copytree(units.KERNELS_ROOT, tmp_path / "kernels")

    def paths():
        target = CompileTarget(AVX2, "bfloat16")
        return {name: library.cache_path(target, name, root) for name in units.UNITS}

    for source in (root / "cpu/ops" / unit / name for name in ("args.py", "kernel.py")):
        before = paths()
        source.write_text(source.read_text() + "\n")
        assert [name for name, path in paths().items() if path != before[name]] == [unit]


def test_workers_that_start_together_compile_once(tmp_path):
    builders = []

    def make():
        builders.append(threading.get_ident())
        time.sleep(0.2)
        return b"code"

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: library.read_or_build(tmp_path / "k", make), range(4)))
    assert (results, len(builders)) == ([b"code"] * 4, 1)


def test_threads_that_load_a_unit_together_get_the_same_engine(monkeypatch):
    @functools.cache
    def slow_link(code):
        time.sleep(0.05)
        return object()

    monkeypatch.setattr(library, "read_or_build", lambda path, build: b"code")
    monkeypatch.setattr(library, "_link", slow_link)
    with ThreadPoolExecutor(4) as pool:
        engines = set(pool.map(library.load_unit, [CompileTarget(AVX2, "float32")] * 4, [CORE] * 4))
    assert len(engines) == 1


def test_a_damaged_file_is_compiled_again(tmp_path):
    path = tmp_path / "k"
    library.read_or_build(path, lambda: b"first")
    path.write_bytes(path.read_bytes()[:-1])
    assert library.read_or_build(path, lambda: b"second") == b"second"
    assert library.read_or_build(path, lambda: b"third") == b"second"


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING):
        assert library.read_or_build(tmp_path / "file" / "k", lambda: b"code") == b"code"
    assert "Cannot cache" in caplog.text
