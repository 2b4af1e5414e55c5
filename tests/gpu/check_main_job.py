"""The first part of `scripts/gpu_check.py`: serves an 8B model, checks it, and measures it."""

import gc
import json
import time
from importlib.util import find_spec

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.models.config import parse_config
from baton.models.families import find_family
from benchmarks import device_timing, gpu, gpu_serving, shapes
from benchmarks.figures import Figure
from tests.gpu.check_cluster import ask, reuse
from tests.gpu.judge import Judge
from tests.support.answers import words
from tests.support.cluster import Cluster
from tests.support.cuda import DEVICE, ON_GPU

# Two workers each hold the weights, and then the oracle holds them in two dtypes.
BYTES_FOR_8B = 70 * 2**30


def write_checkpoint(shape, folder):
    """Has transformers make the weights on the GPU, which is much faster than on the host."""
    torch.manual_seed(0)
    with DEVICE:
        config = AutoConfig.for_model(**shape)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return shapes.write(shape, folder)


def test_a_router_and_two_workers_match_transformers_in_bfloat16(tmp_path, record_property):
    def report(figure):
        print(figure)
        record_property("figure", json.dumps(figure.as_json()))

    began, sizes = time.monotonic(), gpu.REAL if ON_GPU else gpu.REHEARSAL
    is_small = ON_GPU and torch.cuda.mem_get_info()[0] < BYTES_FOR_8B
    shape = shapes.LLAMA_1B if is_small else sizes.shape
    if not ON_GPU:  # the prompts have tokens below 384
        shape = shape | {"vocab_size": 384, "num_hidden_layers": 1}
    model = write_checkpoint(shape, tmp_path)
    limits = gpu_serving.GpuLimits(
        device_timing.copy_bandwidth(DEVICE, sizes.copy_bytes, sizes.calls),
        device_timing.matmul_rate(DEVICE, sizes.matrix, sizes.calls),
    )
    gc.collect()
    torch.cuda.empty_cache()

    batch = max(sizes.batches)
    flags = [
        *("--device", DEVICE.type, "--kernel-backend", "cuda", "--transport", "tcp"),
        *("--speculative-algorithm", "none", "--max-running-requests", batch),
        *("--max-total-tokens", batch * (sizes.context + 4 * sizes.steps) + 1024),
        *("--transfer-timeout", 60, *(() if ON_GPU else ("--staging-size-mb", 1))),
        # Building FlashInfer's kernels would take minutes. The later parts do that.
        *(() if find_spec("flashinfer_jit_cache") else ("--exclude-kernels", "flashinfer")),
    ]
    starting = time.monotonic()
    with Cluster(model, *flags) as cluster:
        detail = f"Llama's shape with {shape['num_hidden_layers']} layers, trials and graphs"
        report(Figure("Time until the cluster is ready", time.monotonic() - starting, " s", detail))
        # The first prompt is too long for a graph, and the second continues from its cached KV.
        prompt, count = words(3001 if ON_GPU else 21, 0), 24 if ON_GPU else 3
        answers = [ask(cluster, prompt, count), ask(cluster, prompt + words(9, 1), count)]
        config = parse_config(shape, find_family(shape).DEFAULTS)
        for figure in gpu_serving.measure(cluster.url, config, sizes, limits):
            report(figure)
        cluster.wait_clean()
        backends = [each["backend"] for each in cluster.workers()]
    assert not Judge(model, "bfloat16", DEVICE).fault(answers)
    assert reuse(answers[0]) == (0, len(prompt))
    assert reuse(answers[1])[0] == len(prompt)
    assert all(("graphs" in each and "no graphs" not in each) == ON_GPU for each in backends)
    report(Figure("Time of this part", time.monotonic() - began, " s", most=240))
