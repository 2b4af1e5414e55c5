"""Runs the GPU tests and benchmarks, offline and from a tree that need not be installed."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gpu_wheels
from gpu_runner import ROOT, CheckResult, CheckRunner
from gpu_wheels import BASE, FLASHINFER, NIXL, TRANSFORMERS, WheelBundle

PART_SECONDS = 460  # With start-up and the summary, a part then takes under 8 minutes.
DOCTOR_SECONDS = 60
REPORT = "gpu-check.md"
PACKAGES = ".", "proto", "common", "router", "services", "loadtest", "simulator"
MEANINGLESS = "REHEARSAL on the CPU at tiny sizes: its figures are meaningless"
_CUDA = "tests/baton/kernels/cuda"


@dataclass(frozen=True)
class CheckPart:
    """One part of the GPU check: its tests, its benchmarks and the wheels that they need."""

    about: str
    tests: str = ""  # pytest's arguments
    benchmarks: Sequence[str] = ()  # Each is a module with its arguments.
    extra: WheelBundle | None = None
    # The transformers to compare outputs with. None uses the version that is installed on the host.
    oracle: WheelBundle | None = None
    is_optional: bool = False  # If true, a missing `extra` skips the part instead of failing it.
    rehearsed: str = ""  # These arguments select a sample of the tests for `--rehearse`.
    num_rehearsed_benchmarks: int | None = None  # By default, `--rehearse` runs all.
    by_case: bool = False  # If true, each parametrized case gets its own process.

    @property
    def bundles(self) -> list[WheelBundle]:
        return [each for each in (BASE, self.extra, self.oracle) if each]


def _trials(about: str, models: str) -> CheckPart:
    commands = [f"benchmarks.kernel_trials {model}" for model in models.split()]
    return CheckPart(about, benchmarks=commands, extra=FLASHINFER, num_rehearsed_benchmarks=1)


def _cuda_tests(about: str, subjects: str, rehearsed: str, *, by_case: bool = False) -> CheckPart:
    files = " ".join(f"{_CUDA}/test_{subject}.py" for subject in subjects.split())
    return CheckPart(
        about,
        tests=f"{files} -m gpu",
        rehearsed=f"-k {rehearsed}",
        extra=FLASHINFER,
        oracle=TRANSFORMERS,
        by_case=by_case,
    )


# Each test function has its own process and builds its own kernels, so all would not fit one part.
_KERNEL_PARTS = {
    "kernels-attention": _cuda_tests(
        "the kernels of paged attention and of quantized KV",
        "attention attention_trials kv_quantization",
        "rows_move_as_bytes",
    ),
    "kernels-latent": _cuda_tests(
        "the kernels of MLA, sparse attention, indexers and HiSparse",
        "mla unabsorbed_mla latent_attention latent_trial indexer indexer_models hisparse",
        "a_pool_of_quantized_keys_passes_its_trial",
    ),
    "kernels-matmul": _cuda_tests(
        "the kernels of dense layers and of experts",
        "linear quantized_matmul moe moe_libraries moe_trials moe_dispatch",
        "padding_goes_to_no_expert",
    ),
    "graphs": _cuda_tests(
        "steps with prompts in CUDA graphs, for each kind of layer",
        "prefill_graphs",
        "'own_pages and llama'",
        by_case=True,
    ),
    "trials-families": _cuda_tests(
        "every family's start with its kernel trials",
        "model_trials",
        "only_kernel_is_wrong",
        by_case=True,
    ),
    "collectives": _cuda_tests(
        "every candidate for the all-reduce and the token exchange, if there are 2 to 8 GPUs",
        "comm_processes",
        "all_reduce",
    ),
}
_IN_OTHER_PARTS = [
    f"{_CUDA}/test_families.py",
    f"{_CUDA}/test_speculation.py",
    *(word for part in _KERNEL_PARTS.values() for word in part.tests.split() if ".py" in word),
]

# The parts are in the order of their worth, so that a run that is cut short has the most to show.
PARTS = {
    "main": CheckPart(
        "an 8B model through router, prefill and decode in bfloat16, with the headline figures",
        tests="tests/gpu/check_main_job.py",
        oracle=TRANSFORMERS,
    ),
    "speed": CheckPart(
        "Llama-3.1-8B's shape against the GPU's limits",
        benchmarks=["benchmarks.gpu copies", "benchmarks.gpu decode", "benchmarks.gpu prefill"],
        extra=FLASHINFER,
    ),
    "speed-steps": CheckPart(
        "a skewed batch, short and long prompts, and prefill with FP8 weights",
        benchmarks=["benchmarks.gpu_steps batches", "benchmarks.gpu_steps fp8"],
        extra=FLASHINFER,
    ),
    "trials-dense": _trials(
        "every candidate for attention and for each format of dense weights",
        "llama llama-fp8 llama-fp8-tensor llama-awq llama-nvfp4",
    ),
    "trials-layers": _trials(
        "every candidate for recurrent layers, MLA and sparse attention",
        "qwen3.5 granite deepseek-v4 deepseek-v32 deepseek-v3",
    ),
    "trials-experts": _trials(
        "every candidate for each format of experts",
        "qwen3-moe-fp8 gpt-oss qwen3-moe-awq qwen3-moe-nvfp4",
    ),
    "kernels": CheckPart(
        "against the reference, every CUDA kernel that has no part of its own below",
        tests=f"{_CUDA} -m gpu " + " ".join(f"--ignore {each}" for each in _IN_OTHER_PARTS),
        rehearsed="-k test_kernels.py",
        extra=FLASHINFER,
        oracle=TRANSFORMERS,
    ),
    **_KERNEL_PARTS,
    "cluster": CheckPart(
        "router, prefill and decode on one GPU against transformers, with Triton attention",
        tests="tests/gpu/check_cluster.py -k triton",
    ),
    "flashinfer": CheckPart(
        "the same with FlashInfer",
        tests="tests/gpu/check_cluster.py -k flashinfer",
        extra=FLASHINFER,
    ),
    "layers": CheckPart(
        "each family's steps over pools full of NaN, and FlashInfer on a window and a latent",
        tests=f"{_CUDA}/test_families.py",
        rehearsed="-k over_a_latent",
        extra=FLASHINFER,
        oracle=TRANSFORMERS,
        by_case=True,
    ),
    "families": CheckPart(
        "each family through router, prefill and decode, in float32 and bfloat16",
        tests="tests/gpu/check_families.py",
        oracle=TRANSFORMERS,
        by_case=True,
    ),
    "tiers": CheckPart(
        "prefixes back from pinned host memory and from storage, against transformers",
        tests="tests/gpu/check_cluster.py -k tiers",
        rehearsed="-k write_through",
    ),
    "hisparse": CheckPart(
        "hot buffers through router, prefill and decode, against transformers",
        tests="tests/gpu/check_cluster.py -k hisparse",
        rehearsed="-k glm_moe_dsa",
        oracle=TRANSFORMERS,
        by_case=True,
    ),
    "speculation": CheckPart(
        "answers with forced drafts, in graphs, eagerly and through a cluster",
        tests=f"{_CUDA}/test_speculation.py tests/gpu/check_speculation.py",
        rehearsed="-k 'cascade or through_a_cluster'",
        extra=FLASHINFER,
        oracle=TRANSFORMERS,
        by_case=True,
    ),
    "heads": CheckPart(
        "the head mappings, with all ranks' pools on one GPU", tests="tests/gpu/check_heads.py"
    ),
    "nccl": CheckPart(
        "tensor and expert parallelism, if there are enough GPUs",
        tests="tests/gpu/check_cluster.py -k nccl",
    ),
    "speed-triton": CheckPart(
        "its decode and prefill with Triton attention",
        benchmarks=[
            "benchmarks.gpu decode --attention-backend triton",
            "benchmarks.gpu prefill --attention-backend triton",
        ],
    ),
    "speed-speculation": CheckPart(
        "its steps with drafts against plain steps, and a draft model's pass",
        benchmarks=["benchmarks.gpu_speculation verify", "benchmarks.gpu_speculation draft"],
        extra=FLASHINFER,
    ),
    "speed-kernels": CheckPart(
        "one layer of each other kind against the GPU's limits",
        benchmarks=["benchmarks.kernels", "benchmarks.latent"],
    ),
    "speed-sampling": CheckPart(
        "the sampler with common options, against torch", benchmarks=["benchmarks.sampling"]
    ),
    "speed-experts": CheckPart(
        "quantized experts with each kernel that the GPU supports",
        benchmarks=["benchmarks.experts"],
        extra=FLASHINFER,
    ),
    "speed-fp8": CheckPart(
        "dense and grouped matmuls with FP8 weights, against the GPU's limits and bfloat16",
        benchmarks=["benchmarks.fp8"],
    ),
    "speed-weights": CheckPart(
        "the same with INT8, INT4, AWQ, NVFP4 and MXFP4 weights, beside FP8",
        benchmarks=["benchmarks.quantized_weights"],
    ),
    "speed-quantised": CheckPart(
        "decode over each format of quantized KV, against bfloat16",
        benchmarks=["benchmarks.quantized speed"],
    ),
    "speed-hisparse": CheckPart(
        "V3.2's decode at 32K tokens with HiSparse, against the same device bytes without",
        benchmarks=["benchmarks.hisparse"],
    ),
    "context": CheckPart(
        "decode on layers of V4-Flash from 4K to 900K tokens, with each format of indexer keys",
        benchmarks=["benchmarks.context compressed"],
    ),
    "handoff": CheckPart(
        "how much of a handoff over TCP hides behind prefill, and the pipeline on a delayed link",
        benchmarks=[
            # The prompt is below the default chunk size, so only a cut lets its transfer overlap.
            "benchmarks.transfer --only hidden --model random-8b --tokens 8000 --repeats 3 -- "
            "--attention-backend triton --transport tcp "
            "--max-total-tokens 16384 --transfer-timeout 60",
            "benchmarks.transfer --only pipelined --buffer-mb 128 --gigabits 10 --gigabits 25 "
            "--repeats 3",
        ],
    ),
    "ucx": CheckPart(
        "handoffs over UCX from GPU memory, and the transfer benchmark",
        tests="tests/gpu/check_cluster.py -k ucx",
        benchmarks=[
            # This transfer is too short to be worth an extra step, so the prompt would not be cut.
            "benchmarks.transfer --only hidden --model random -- --attention-backend triton "
            "--transport ucx --chunked-prefill-size 512 --max-total-tokens 16384 "
            "--transfer-timeout 60",
            "benchmarks.transfer --only staged --repeats 3",
        ],
        extra=NIXL,
        is_optional=True,
    ),
}

_NAME_WIDTH = max(map(len, PARTS)) + 2
_PROBE = """
import importlib.metadata, importlib.util, json, platform, sys, torch
names = "torch triton flashinfer-python flashinfer-jit-cache sgl-flash-mla sgl-deep-gemm".split()
names += "sgl-deep-ep nixl-cu13 transformers grpcio protobuf numpy".split()
found = (each for name in names for each in list(importlib.metadata.distributions(name=name))[:1])
print(json.dumps({
    "gpus": [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
    "versions": {"python": platform.python_version()} | {each.name: each.version for each in found},
    "missing": [name for name in sys.argv[1:] if not importlib.util.find_spec(name)],
}))
"""


def child_environment(sites: Sequence[Path], rehearse: bool) -> dict[str, str]:
    """Returns the environment in which every child finds this tree and the wheels first."""
    own = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("BATON_", "PYTEST_", "TRITON_INTERPRET"))
    }
    paths = [*(ROOT / package for package in PACKAGES), *sites, own.get("PYTHONPATH")]
    own |= {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "OMP_NUM_THREADS": "1" if rehearse else "4",  # several processes run at once
    }
    return own | ({"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if rehearse else {})


def probe(environment: Mapping[str, str], modules: Sequence[str]) -> Any:
    command = [sys.executable, "-c", _PROBE, *modules]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{sys.executable} cannot use torch:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def run_part(part: CheckPart, runner: CheckRunner, missing: Sequence[str]) -> Iterator[CheckResult]:
    if part.extra and (lacking := [name for name in part.extra.modules if name in missing]):
        reason = f"{lacking[0]} is not installed, nor in a folder {part.extra.name} of --wheels"
        yield CheckResult("its packages", "skipped" if part.is_optional else "failed", reason)
        if part.is_optional:
            return
    if part.tests:
        selection = f"{part.tests} {part.rehearsed}" if runner.rehearse else part.tests
        yield from runner.tests(shlex.split(selection), by_case=part.by_case)
    for command in part.benchmarks[: part.num_rehearsed_benchmarks if runner.rehearse else None]:
        yield runner.benchmark(*command.split())


def verdict(outcomes: Sequence[CheckResult]) -> str:
    statuses = {each.status for each in outcomes}
    return next((status for status in ("failed", "passed") if status in statuses), "skipped")


def summary(results: Mapping[str, Sequence[CheckResult]], seconds: Mapping[str, float]) -> str:
    """Formats the results, with the verdicts last so that a truncated log keeps them."""
    faults: list[str] = []
    figures: list[str] = []
    verdicts = []
    for part, outcomes in results.items():
        for each in outcomes:
            if each.status != "passed":
                reason = each.reason if len(each.reason) < 600 else each.reason[:600] + " ..."
                faults += (
                    f"{each.status.upper()} {part}: {each.name}",
                    textwrap.indent(reason, "  "),
                )
        if rows := [figure["row"] for each in outcomes for figure in each.figures]:
            figures += f"[{part}]", *rows
        counts = [f"{sum(each.cases or 1 for each in outcomes if each.status == 'passed')} passed"]
        counts += [
            f"{count} {status}"
            for status in ("failed", "skipped")
            if (count := sum(each.status == status for each in outcomes))
        ]
        took = f"{seconds[part]:4.0f} s"
        verdicts.append(
            f"{part:<{_NAME_WIDTH}}{verdict(outcomes).upper():<9}{took}  {', '.join(counts)}"
        )
    return "\n\n".join("\n".join(lines) for lines in (faults, figures, verdicts) if lines)


def write_report(title: str, results: str, doctor: str, path: Path) -> None:
    """Writes a report in Markdown. Paths in it are relative to the tree or to the home folder."""
    sections = {"GPUs and versions": title, "Results": results, "`baton doctor`": doctor}
    text = "# Baton's GPU check\n"
    for heading, body in sections.items():
        text += f"\n## {heading}\n\n{textwrap.indent(body.strip(), '    ')}\n" if body else ""
    for folder, name in (ROOT, "."), (Path.home(), "~"):
        text = text.replace(f"{folder}/", f"{name}/")
    path.write_text(text)


def check(
    parts: Mapping[str, CheckPart], wheels: Path | None, rehearse: bool, limit: float
) -> bool:
    bundles = dict.fromkeys(bundle for part in parts.values() for bundle in part.bundles)
    environment = child_environment(gpu_wheels.unpack(bundles, wheels) if wheels else [], rehearse)
    needed = ["triton", "transformers", "pytest", *BASE.modules]
    host = probe(environment, [*needed, *(name for each in bundles for name in each.modules)])
    if not (host["gpus"] or rehearse):
        sys.exit("There is no GPU, so nothing was checked. --rehearse runs the parts on the CPU.")
    if lacking := [name for name in needed if name in host["missing"]]:
        sys.exit(f"Every part needs {', '.join(lacking)}. Install them, or see --wheels.")
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    title = f"{MEANINGLESS if rehearse else ', '.join(host['gpus'])}\n{versions}"
    print(title, flush=True)

    folder = Path(os.environ.get("OUT") or ROOT / "build")
    folder.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[CheckResult]] = {}
    seconds: dict[str, float] = {}

    def record(part: str, outcome: CheckResult) -> None:
        print(f"{part}: {outcome.status} in {outcome.seconds:.0f} s: {outcome.name}", flush=True)
        results[part].append(outcome)
        saved = {name: [asdict(each) for each in found] for name, found in results.items()}
        content = {"rehearsal": rehearse, "host": host, "parts": saved}
        (folder / "gpu-check.json").write_text(json.dumps(content, indent=1))

    with (folder / "gpu-check.log").open("wb", buffering=0) as log:
        runner = CheckRunner(environment, log, rehearse)
        for number in (signal.SIGINT, signal.SIGTERM):  # so that there is still a summary
            signal.signal(number, lambda *_: runner.interrupt())
        for name, part in parts.items():
            began, results[name] = time.monotonic(), []
            runner.deadline = began + limit
            for outcome in run_part(part, runner, host["missing"]):
                record(name, outcome)
            seconds[name] = time.monotonic() - began
            write_report(title, summary(results, seconds), "", folder / REPORT)
        runner.deadline = time.monotonic() + DOCTOR_SECONDS
        doctor = runner.output_of("-m", "baton", "doctor")
    write_report(title, text := summary(results, seconds), doctor, folder / REPORT)
    print(f"\n{text}\n\n{title}\nAll output: {folder / 'gpu-check.log'}")
    print(f"A report to attach to an issue: {folder / REPORT}")
    return all(verdict(outcomes) != "failed" for outcomes in results.values())


def describe(parts: Mapping[str, CheckPart], download_to: Path | None) -> bool:
    """Lists the parts and their wheels, and downloads those if `download_to` is given.

    Returns False if any part's downloaded wheels exceed `gpu_wheels.LIMIT`.
    """
    bundles = dict.fromkeys(bundle for part in parts.values() for bundle in part.bundles)
    sizes = {each: gpu_wheels.download(each, download_to) if download_to else 0 for each in bundles}
    fits = True
    for name, part in parts.items():
        size = sum(sizes[bundle] for bundle in part.bundles)
        needs = " + ".join(bundle.name for bundle in part.bundles)
        if download_to:
            needs += f", {size / 2**20:.1f} MiB{' TOO LARGE' * (size > gpu_wheels.LIMIT)}"
        fits &= size <= gpu_wheels.LIMIT
        print(f"{name:<{_NAME_WIDTH}}{part.about} ({needs})")
    print("", *(f"{each.name}: {' '.join(each.requirements)}" for each in bundles), sep="\n")
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    option("--rehearse", action="store_true", help="run on the CPU, at tiny sizes")
    option("--list", action="store_true", help="only list the parts and their wheels")
    option("--download", type=Path, metavar="FOLDER", help="only fetch the wheels, for Python 3.12")
    option("--wheels", type=Path, metavar="FOLDER", help="use the wheels that --download fetched")
    option("--limit", type=float, default=PART_SECONDS, metavar="SECONDS", help="for each part")
    given = parser.parse_args()
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; there are {', '.join(PARTS)}")
    if given.wheels and not any(given.wheels.glob("*/*.whl")):
        parser.error(f"{given.wheels} has no folders of wheels; --download makes them")
    parts = {name: PARTS[name] for name in given.parts or PARTS}
    if given.list or given.download:
        sys.exit(not describe(parts, given.download))
    sys.exit(not check(parts, given.wheels, given.rehearse, given.limit))


if __name__ == "__main__":
    main()
