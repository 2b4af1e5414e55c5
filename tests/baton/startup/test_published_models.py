"""Every rank of three large FP8 models, built by the real loader and packed as for a GPU."""

from dataclasses import fields, is_dataclass

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.models.families import find_family
from baton.models.loading import hashing
from baton.models.loading.eos import read_eos_token_ids
from baton.models.loading.loader import WeightLoader
from baton.models.shard import Shard
from baton.startup.capacity import WorkerEstimate
from baton_common.parallel_config import ParallelConfig
from baton_common.settings import WorkerSettings
from tests.support.meta import MetaTensors
from tests.support.published import PUBLISHED, config_folder

META = torch.device("meta")
# As their makers state them. Qwen's includes 0.45 billion for images, which Baton does not load.
BILLIONS = {"qwen3.5": 397, "deepseek-v3.2": 671, "glm-5": 744}


def estimate_for(name, layout):
    fields = layout.as_settings() | {"speculative_algorithm": "NGRAM"}  # without the MTP layer
    settings = WorkerSettings(model_path=name, role="decode", **fields)
    return WorkerEstimate.from_config(settings, PUBLISHED[name])


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from tensors_in(getattr(value, field.name))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def first_expert_for_all(pack):
    """Reading each of a rank's thousands of experts takes many seconds, even with no values."""

    def pack_experts(count, experts):
        one = pack(1, [next(experts)])
        return [each.new_empty(count, *each.shape[1:]) for each in tensors_in(one)]

    return pack_experts


@pytest.fixture
def backend(monkeypatch):
    pytest.importorskip("triton")
    from baton.kernels.cuda.backend import CudaBackend

    monkeypatch.setattr(hashing, "hash_tensor_part", lambda *_: 0)  # there are no values to hash
    return CudaBackend(META, torch.bfloat16, attention="triton")


def check_rank(name, estimate, rank, backend):
    """Returns how many parameters it read."""
    config, shard, read = (
        estimate.config,
        Shard.for_rank(estimate.settings.parallel_config, rank),
        [],
    )
    loader = WeightLoader(MetaTensors(), config, shard, backend, config.context_length, read.append)
    model = find_family(PUBLISHED[name]).build(config, loader)
    kept = {id(each): each for each in tensors_in(model)}.values()
    assert {each.device for each in kept} == {META}
    # The dry run counts norms and other small tensors in 16 bits, and they are kept in 32.
    assert 0 <= sum(each.nbytes for each in kept) - estimate.profiles[rank].weight_bytes < 2**23
    return sum(read)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("qwen3.5", ParallelConfig(tp_size=4), marks=pytest.mark.full),
        ("qwen3.5", ParallelConfig(dp_size=4, ep_size=4)),
        *(
            pytest.param(name, layout, marks=pytest.mark.full)
            for name in ("deepseek-v3.2", "glm-5")
            for layout in (ParallelConfig(tp_size=8), ParallelConfig(dp_size=8, ep_size=8))
        ),
    ],
    ids=str,
)
def test_each_rank_holds_the_bytes_that_were_estimated(backend, name, layout):
    estimate, backend.pack_experts = (
        estimate_for(name, layout),
        first_expert_for_all(backend.pack_experts),
    )
    for rank in range(layout.world_size):
        check_rank(name, estimate, rank, backend)


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_estimate_holds_for_a_rank_that_reads_all_its_experts(backend, name):
    estimate = estimate_for(name, ParallelConfig(dp_size=8, ep_size=8))
    assert check_rank(name, estimate, 7, backend) == estimate.profiles[7].num_parameters


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_the_parameters_that_transformers_and_its_maker_count(
    tmp_path, name
):
    config = AutoConfig.from_pretrained(config_folder(tmp_path, PUBLISHED[name]))
    with META:
        theirs = AutoModelForCausalLM.from_config(config.get_text_config()).state_dict()
    estimate = estimate_for(name, ParallelConfig())
    (whole,) = estimate.profiles
    assert whole.num_parameters == sum(each.numel() for each in theirs.values())
    assert whole.num_parameters / 1e9 == pytest.approx(BILLIONS[name], abs=1)
    assert whole.weight_bytes / whole.num_parameters == pytest.approx(1, abs=0.01)
    assert read_eos_token_ids(tmp_path, {}, estimate.config.vocab_size)
