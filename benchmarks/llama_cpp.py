"""Compares the loss and speed of `--quantization int8` and `int4` with those of llama.cpp."""

import argparse
import asyncio
import inspect
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from tempfile import TemporaryDirectory

import click
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from baton.kernels.cpu.cores import usable_cores
from baton.kernels.interface import BatchLimits
from baton.models.config import read_json
from baton.models.loading.tensors import SafetensorsSource
from baton_common import logs
from baton_common.checkpoint import locate_checkpoint
from baton_common.errors import StartupError
from baton_loadtest.client import connect
from baton_loadtest.runner import RunResult, run_workload
from baton_loadtest.workloads import WORKLOADS, random_words
from benchmarks.figures import Figure, benchmark_command
from benchmarks.quantized import KVModel
from benchmarks.ranks import worker_settings
from benchmarks.serving import fetch, serve

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PEER_TYPES = {"int8": "q8_0", "int4": "q4_0"}
_TARGETS = {"single": 1.0, "unique": 1.2}  # of the throughput, as a multiple of the peer's
_NAME = "model"
_CONTEXT, _NUM_CONTEXTS = 512, 4
_SCORED = slice(_CONTEXT // 2, _CONTEXT - 1)  # the positions that llama-perplexity saves
_LOGIT_RANGE = 16  # llama-perplexity raises logits to this far below the largest


def _text() -> str:
    """Returns about two contexts of prose from Python's manual, followed by Python code."""
    prose = " ".join(" ".join(topics[topic] for topic in ("objects", "execmodel")).split())
    return f"{prose[:4800]}\n\n{inspect.getsource(argparse.HelpFormatter)}"


def read_saved_logits(path: Path) -> tuple[Tensor, Tensor]:
    """Returns the tokens, `[contexts, length]`, and the logprobs that llama-perplexity saved."""
    with path.open("rb") as file:
        length, vocab_size, num_contexts = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, num_contexts * length).reshape(num_contexts, length)
        fields = [("step", "f4"), ("least", "f4"), ("codes", "u2", vocab_size + vocab_size % 2)]
        rows = np.fromfile(file, np.dtype(fields))
    logprobs = rows["codes"][:, :vocab_size] * rows["step"][:, None] + rows["least"][:, None]
    return torch.from_numpy(tokens).long(), torch.from_numpy(logprobs)


def peer_logits(binaries: Path, gguf: Path) -> tuple[Tensor, Tensor]:
    """Returns the contexts as llama.cpp tokenizes them, and its logits at the scored positions."""
    with TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(_text())
        sizes = "-c", _CONTEXT, "-b", _CONTEXT, "--chunks", _NUM_CONTEXTS, "-t", usable_cores()
        flags = "-m", gguf, "-f", text, "--save-all-logits", saved, "-fa", "on", *sizes
        command = [str(binaries / "llama-perplexity"), *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise StartupError(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
        return read_saved_logits(saved)


def reference_logits(folder: Path, contexts: Tensor) -> Tensor:
    """Runs the checkpoint's 16-bit weights in transformers, with float32 arithmetic."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return torch.cat([model(tokens[None]).logits[0, _SCORED] for tokens in contexts])


def baton_logits(folder: Path, quantization: str, contexts: Tensor) -> Tensor:
    written, limits = read_json(folder / "config.json"), BatchLimits(*[_CONTEXT] * 3)
    settings, tensors = worker_settings(device="cpu"), SafetensorsSource(folder)
    model = KVModel(settings, written, tensors, "auto", limits, 1, quantization=quantization)
    model.compile()
    return torch.cat([model.extend(each.tolist(), _CONTEXT)[_SCORED].clone() for each in contexts])


def divergences(reference: Tensor, logits: Tensor) -> Tensor:
    """Returns each position's KL divergence. Both sides get the floor that llama.cpp's have."""
    exact, found = (
        each.maximum(each.amax(-1, keepdim=True) - _LOGIT_RANGE).double().log_softmax(-1)
        for each in (reference, logits)
    )
    return (exact.exp() * (exact - found)).sum(-1)


def quality(folder: Path, binaries: Path, ggufs: dict[str, Path]) -> Iterator[Figure]:
    peers = {name: peer_logits(binaries, gguf) for name, gguf in ggufs.items()}
    contexts, _ = next(iter(peers.values()))
    reference = reference_logits(folder, contexts)

    def figure(name: str, logits: Tensor, most: float | None = None) -> Figure:
        mnats = 1e3 * divergences(reference, logits)
        same = (reference.argmax(-1) == logits.argmax(-1)).float().mean()
        error = mnats.std() / len(mnats) ** 0.5
        detail = f"± {error:.2f} over {len(mnats)} tokens; the same top token for {same:.1%}"
        return Figure(f"{name} KL from 16 bits", float(mnats.mean()), " mnat", detail, most=most)

    for name, (_, logits) in peers.items():
        yield (peer := figure(PEER_TYPES[name], logits))
        yield figure(name, baton_logits(folder, name, contexts), most=peer.value)


@contextmanager
def peer_server(binaries: Path, gguf: Path, flags: Sequence[str]) -> Iterator[str]:
    """Runs llama-server on the loopback interface, and yields its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", usable_cores()
    command = [str(binaries / "llama-server"), *map(str, common), "--log-disable", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    fetch(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            else:
                raise StartupError(f"llama-server ended with status {process.returncode}.")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def _run(url: str, workload: str, max_requests: int | None) -> RunResult:
    groups = WORKLOADS[workload](Random(workload))
    groups = [replace(each, conversations=each.conversations[:max_requests]) for each in groups]
    async with connect(url, None) as client:
        await client.complete(_NAME, "".join(random_words(Random(-1), 8)), 4)
        result = await run_workload(client, _NAME, groups, lambda: None)
    if result.errors:
        raise StartupError(f"A request failed: {result.errors[0]}")
    return result


def _describe(run: RunResult) -> str:
    assert run.ttft_ms
    assert run.inter_token_ms
    times = f"TTFT {run.ttft_ms.p50:.0f} ms, gap {run.inter_token_ms.p50:.0f} ms"
    return f"{run.output_tokens_per_second:.2f} tok/s ({times})"


def speed(
    folder: Path,
    binaries: Path,
    ggufs: dict[str, Path],
    peer_flags: Sequence[str],
    max_requests: int | None,
) -> Iterator[Figure]:
    """Gives a unified worker and the peer the same requests, one server at a time."""
    common = "--model-path", folder, "--served-model-name", _NAME, "--dtype", "bfloat16"
    for name, gguf in ggufs.items():
        with (
            serve([*common, "--unified", 1, "--quantization", name]) as baton,
            peer_server(binaries, gguf, peer_flags) as peer_url,
        ):
            for workload, least in _TARGETS.items():
                own = asyncio.run(_run(baton.url, workload, max_requests))
                peer = asyncio.run(_run(peer_url, workload, max_requests))
                ratio = own.output_tokens_per_second / peer.output_tokens_per_second
                title = f"{name} against {PEER_TYPES[name]} on {workload}"
                yield Figure(title, ratio, "x", f"{_describe(own)}, {_describe(peer)}", least)


@benchmark_command
@click.argument("sections", nargs=-1, type=click.Choice(["quality", "speed"]))
@click.option("--bin", "binaries", type=Path, required=True, help="Holds llama.cpp's programs.")
@click.option("--gguf", type=Path, required=True, help="Holds q8_0.gguf and q4_0.gguf.")
@click.option("--model", default=MODEL, help="The checkpoint from which those were converted.")
@click.option("--quantization", type=click.Choice(list(PEER_TYPES)), multiple=True)
@click.option("--peer-flags", default="-fa on -np 16 -c 8192", help="For llama-server.")
@click.option("--max-requests", type=click.IntRange(min=1), help="Shortens each workload.")
def main(
    sections: Sequence[str],
    binaries: Path,
    gguf: Path,
    model: str,
    quantization: Sequence[str],
    peer_flags: str,
    max_requests: int | None,
) -> Iterator[Figure]:
    """Measures the KL divergence from the 16-bit model, and the speed in `single` and `unique`."""
    logs.configure("benchmark", "warning")
    folder = locate_checkpoint(model, weights=True)
    ggufs = {name: gguf / f"{PEER_TYPES[name]}.gguf" for name in quantization or PEER_TYPES}
    figures = {
        "quality": quality(folder, binaries, ggufs),
        "speed": speed(folder, binaries, ggufs, peer_flags.split(), max_requests),
    }
    for section in sections or figures:
        yield from figures[section]


if __name__ == "__main__":
    main()
