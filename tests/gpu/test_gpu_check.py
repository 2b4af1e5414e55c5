"""Rehearses `scripts/gpu_check.py` as a GPU host would run it."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import import_module, metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from baton.startup.capacity import WorkerEstimate
from benchmarks import kernel_trials
from benchmarks.ranks import worker_settings
from tests.support.cluster import wait_for

pytest.importorskip("triton")

SCRIPTS = Path(__file__).parents[2] / "scripts"
QUICK = ("heads",)


def with_dependencies(name):
    """Yields a package and all that it needs, as far as they are installed."""
    for found in list(metadata.distributions(name=name))[:1]:
        yield name
        for each in map(Requirement, found.requires or ()):
            if not each.marker or each.marker.evaluate({"extra": ""}):
                yield from with_dependencies(each.name)


def bare_python(folder, part):
    """An interpreter with only the packages of an offline GPU host, and the part's wheels."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    names = {
        each for name in script("gpu_wheels").HOST_PACKAGES for each in with_dependencies(name)
    }
    for bundle in script("gpu_check").PARTS[part].bundles:
        names |= {Requirement(each).name for each in bundle.requirements}
    found = (each for name in names for each in metadata.distributions(name=name))
    for entry in {file.parts[0] for each in found for file in each.files} - {"..", "tests"}:
        (site / entry).symlink_to(Path(sysconfig.get_path("purelib"), entry))
    (site / "tests").mkdir()  # some wheels install theirs
    (site / "tests/__init__.py").touch()
    return folder / "bin/python"


def gpu_check(python, out, *arguments):
    variables = os.environ | {"OUT": str(out), "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    command = [python, SCRIPTS / "gpu_check.py", *arguments]
    return subprocess.run(command, env=variables, cwd=out, capture_output=True, text=True)


def script(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        return import_module(name)


@pytest.mark.parametrize(
    "part",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
        for name in script("gpu_check").PARTS
    ],
)
def test_the_rehearsal_passes_from_an_uninstalled_tree(tmp_path, part):
    done = gpu_check(bare_python(tmp_path / "env", part), tmp_path, "--rehearse", part)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "figures are meaningless" in done.stdout
    saved = json.loads((tmp_path / "gpu-check.json").read_text())
    assert saved["rehearsal"]
    outcomes = saved["parts"][part]
    assert "passed" in {each["status"] for each in outcomes}
    rows = [figure["row"] for each in outcomes for figure in each["figures"]]
    assert bool(rows) == bool(part == "main" or script("gpu_check").PARTS[part].benchmarks)
    report = (tmp_path / "gpu-check.md").read_text()
    assert all(row in done.stdout and row in report for row in rows)
    assert all(each in report for each in ("REHEARSAL", f"    {part} ", "Device and kernels"))
    assert f"{SCRIPTS.parent}/" not in report


@pytest.mark.parametrize("model", kernel_trials.MODELS)
def test_each_model_whose_kernels_are_tried_is_in_a_part_and_fits_a_small_gpu(model):
    commands = [each for part in script("gpu_check").PARTS.values() for each in part.benchmarks]
    assert f"benchmarks.kernel_trials {model}" in commands
    settings = worker_settings(dtype="bfloat16", max_total_tokens=16_384, context_length=2048)
    estimate = WorkerEstimate.from_config(settings, kernel_trials.MODELS[model])
    assert estimate.capacity_on(24 * 2**30).pools.tokens == 16_384


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = gpu_check(sys.executable, tmp_path)
    assert done.returncode == 1
    assert "There is no GPU" in done.stderr


def test_every_name_stands_apart_in_the_list_and_in_the_summary(capsys):
    module = script("gpu_check")
    parts, passed = module.PARTS, [module.CheckResult("all", "passed")]
    module.describe(parts, None)
    summary = module.summary(dict.fromkeys(parts, passed), dict.fromkeys(parts, 1))
    for text in capsys.readouterr().out.partition("\n\n")[0], summary:
        assert [line.split()[0] for line in text.splitlines()] == list(parts)


def test_a_part_without_its_packages_fails_unless_it_is_optional():
    module = script("gpu_check")
    for name, status in (("ucx", "skipped"), ("flashinfer", "failed")):
        first = next(module.run_part(module.PARTS[name], None, ["nixl_cu13", "flashinfer"]))
        assert first.status == status
        assert "is not installed" in first.reason


FAULTY = """
import os, subprocess, sys, time, pytest
def test_crashes(): os.abort()
def test_hangs():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
    open("child", "w").write(str(child.pid))
    time.sleep(99)
@pytest.mark.parametrize("case", range(4))
def test_cases(case):
    if case == 0: pytest.skip("no second GPU")
    assert case != 1, "wrong answer"
"""


def test_a_crash_a_hang_and_a_failure_hide_nothing(tmp_path, monkeypatch):
    module = script("gpu_runner")
    monkeypatch.setattr(module, "ROOT", tmp_path)
    (tmp_path / "check.py").write_text(FAULTY)
    variables = script("gpu_check").child_environment([], rehearse=True)
    found = {}
    with (tmp_path / "log").open("wb") as log:
        runner = module.CheckRunner(variables, log, rehearse=True)
        for outcome in runner.tests(["check.py"]):
            found[outcome.name.removeprefix("check.py::")] = outcome
            if "test_cases" in found:
                child = wait_for(lambda: [f.read_text() for f in tmp_path.glob("child")], 30)
                runner.deadline = 0
        runner.deadline = float("inf")
        assert [each.status for each in runner.tests(["check.py", "-k", "absent"])] == ["failed"]
    assert (found["test_cases"].status, found["test_cases"].cases) == ("passed", 2)
    for name, status, reason in [
        ("test_crashes", "failed", "exit status -6"),
        ("test_hangs", "failed", "ran out of time"),
        ("test_cases[0]", "skipped", "no second GPU"),
        ("test_cases[1]", "failed", "wrong answer"),
    ]:
        assert found[name].status == status
        assert reason in found[name].reason
    wait_for(lambda: has_ended(int(child[0])), 5)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
