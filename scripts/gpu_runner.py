"""Runs tests and benchmarks in processes of their own, so that no failure hides another.

After one bad memory access, every later CUDA call of a process fails.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
Status = Literal["passed", "failed", "skipped"]

# The host's plugins are unknown, and those that pyproject.toml configures may be missing.
_PYTEST = "-m", "pytest", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning"


@dataclass(frozen=True)
class CheckResult:
    """The result of one test function or benchmark."""

    name: str
    status: Status
    reason: str = ""
    seconds: float = 0
    cases: int = 0  # the number of test cases that passed
    figures: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class CheckRunner:
    """Runs each test and benchmark in its own process, within a deadline."""

    environment: dict[str, str]
    log: BinaryIO  # gets all that each process printed
    rehearse: bool
    deadline: float = math.inf  # on the monotonic clock
    _is_interrupted: bool = False

    def interrupt(self) -> None:
        """Stops the running processes, and makes all later checks fail."""
        self._is_interrupted = True

    def tests(self, selection: Sequence[str], *, by_case: bool = False) -> Iterator[CheckResult]:
        """Runs the test functions or cases in parallel, since they mostly wait for compilers."""
        status, output, _ = self._python(*_PYTEST, "--collect-only", "-q", *selection)
        name = r"^\S+\.py::.+" if by_case else r"^\S+\.py::\w+"
        functions = dict.fromkeys(re.findall(name, output, re.MULTILINE))
        if status != 0 or not functions:
            yield CheckResult(f"collecting {selection[0]}", "failed", _why(status, output))
        cores = os.cpu_count() or 1
        with ThreadPoolExecutor(min(8, max(2, cores // 2))) as pool:
            for done in as_completed([pool.submit(self._test, each) for each in functions]):
                yield from done.result()

    def benchmark(self, module: str, *arguments: str) -> CheckResult:
        with tempfile.NamedTemporaryFile("r") as file:
            options = ["--json", file.name, *(["--rehearse"] if self.rehearse else [])]
            status, output, seconds = self._python("-m", module, *options, *arguments)
            figures = [json.loads(line) for line in file]
        name = " ".join([module, *arguments])
        if status == 0 and figures:
            return CheckResult(name, "passed", seconds=seconds, figures=figures)
        return CheckResult(name, "failed", _why(status, output), seconds, figures=figures)

    def output_of(self, *arguments: str) -> str:
        """Runs Python, and returns what it printed."""
        return self._python(*arguments)[1]

    def _test(self, function: str) -> list[CheckResult]:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            options = ["-q", "--tb=short", f"--junit-xml={report}", f"--basetemp={folder}/files"]
            options += "-o", "junit_family=xunit1"  # this format has each case's properties
            status, output, seconds = self._python(*_PYTEST, *options, function)
            cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        outcomes, passed = [], 0
        for case in cases:
            name = f"{function.partition('::')[0]}::{case.get('name')}"
            if faults := [*case.iter("failure"), *case.iter("error")]:
                outcomes.append(CheckResult(name, "failed", _error_of(faults[0]), seconds))
            elif (skip := case.find("skipped")) is not None:
                outcomes.append(CheckResult(name, "skipped", skip.get("message", ""), seconds))
            else:
                passed += 1
        if status != 0 and not any(each.status == "failed" for each in outcomes):
            outcomes.append(CheckResult(function, "failed", _why(status, output), seconds))
        elif passed:
            outcomes.append(CheckResult(function, "passed", seconds=seconds, cases=passed))
        # A test reports a figure as a property, which is kept even if the test then fails.
        found = (each for case in cases for each in case.iterfind(".//property[@name='figure']"))
        if figures := [json.loads(each.attrib["value"]) for each in found]:
            outcomes[-1] = replace(outcomes[-1], figures=figures)
        return outcomes

    def _has_time(self) -> bool:
        return not self._is_interrupted and time.monotonic() < self.deadline

    def _python(self, *arguments: str) -> tuple[int | None, str, float]:
        """Runs Python, and returns its status (None past the deadline), output and seconds."""
        began = time.monotonic()
        if not self._has_time():
            return None, "before it began", 0
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", *arguments],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            try:
                while (status := process.poll()) is None and self._has_time():
                    time.sleep(0.05)
                if status is None:  # pytest then says where it was, and prints a cluster's log
                    process.send_signal(signal.SIGINT)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(5)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            file.seek(0)
            output = file.read()
        self.log.write(f"$ python {' '.join(arguments)}\n{output}\n".encode())
        return status, output, time.monotonic() - began


def _error_of(fault: ElementTree.Element) -> str:
    """Returns the first line of a test's error and its last ones, where a cluster's log ends."""
    lines = re.findall(r"^E +(.*)", fault.text or "", re.MULTILINE) or [fault.get("message", "")]
    return "\n".join([lines[0], *lines[1:][-5:]])


def _why(status: int | None, output: str) -> str:
    ending = "\n".join(output.strip().splitlines()[-8:])
    return ("ran out of time" if status is None else f"exit status {status}") + f"\n{ending}"
