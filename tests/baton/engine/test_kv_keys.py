"""The keys of stored KV are those of release 0.1.0, or every user's store would be orphaned.

released_kv_keys.json was written by that release. Change an entry only together with the arithmetic
of its case, and then say so in the changelog.
"""

import json
from hashlib import shake_128
from pathlib import Path

import numpy as np
import pytest
import torch

from baton.cache.storage.format import EntryCodec, KeyChain
from baton.runner import warmup
from baton.startup.load import load_model
from baton_common.settings import WorkerSettings
from tests.support.checkpoints import edit_config
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.fp8 import rewrite
from tests.support.fp8_converter import convert

RELEASED = json.loads(Path(__file__).with_name("released_kv_keys.json").read_text())
_LONG_ROPE = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 512}
SETTINGS = {
    "plain": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "hisparse": {"enable_hisparse": True},
    **{
        name: {"kv_cache_dtype": name}
        for name in ("fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "turboquant")
    },
}
ROPES = {
    "linear": _LONG_ROPE,
    "yarn": _LONG_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.707},
    "llama3": _LONG_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def fill_from_names(tensors):
    """Replaces random weights with ones that no library's version can change."""
    for name, tensor in tensors.items():
        raw = bytearray(shake_128(name.encode()).digest(tensor.numel()))
        values = torch.frombuffer(raw, dtype=torch.uint8).view(tensor.shape)
        values = (values + 1.0) / 512 if tensor.is_floating_point() else values % 4
        tensors[name] = values.to(tensor.dtype)


def stored_key(folder, case):
    """Returns the key of a checkpoint at token 70, which depends on the key of the first block."""
    family, variant = case.split()
    model = family_checkpoint(folder / "model", family)
    if variant in ROPES:
        edit_config(model, rope_parameters=ROPES[variant] | {"rope_type": variant})
    if variant.startswith("fp8-weights"):
        convert(model, folder / "fp8", by_row=variant.endswith("channel"))
        model = folder / "fp8"
    rewrite(model, fill_from_names)
    settings = WorkerSettings(
        role="unified",
        model_path=str(model),
        device="cpu",
        kernel_backend="cpu" if variant == "hisparse" else "reference",
        max_total_tokens=16384,
        max_running_requests=2,
        staging_size_mb=1,
        enable_hierarchical_cache=True,
        **SETTINGS.get(variant, {}),
    )
    loaded = load_model(settings)
    chain = KeyChain(EntryCodec(loaded.weights_id, loaded.host_pool), np.arange(70), "salt")
    return chain.snapshot_key(70).hex()


def is_quick(case):
    return case.endswith(" plain") or case.startswith("llama ") or case == "deepseek_v32 hisparse"


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if is_quick(c) else [pytest.mark.full]) for c in RELEASED]
)
def test_the_key_of_stored_kv_is_the_released_one(tmp_path, monkeypatch, case):
    monkeypatch.setattr(warmup, "warm_up", lambda *args, **options: None)  # the key needs no step
    assert stored_key(tmp_path, case) == RELEASED[case]


def test_every_family_has_a_pinned_key():
    assert {f"{family} plain" for family in FAMILIES} <= RELEASED.keys()
