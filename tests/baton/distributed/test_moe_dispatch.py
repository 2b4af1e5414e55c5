"""Expert parallelism on the CPU's backends, against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.distributed.moe_dispatch import EPGroup
from baton_common.errors import StartupError
from tests.baton.speculative.test_nextn import check_logits
from tests.support.experts import MIXTURES, check_uneven_groups, settings_of
from tests.support.families import family_checkpoint
from tests.support.mtp import mtp_checkpoint
from tests.support.plans import BACKENDS, load_small
from tests.support.ranks import on_ranks

LAYOUTS = {"dp4": (4, 1), "dp2-tp2": (2, 2), "tp2": (1, 2)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=() if turn % 3 == index else pytest.mark.full)
        for turn, family in enumerate(MIXTURES)
        for index, layout in enumerate(LAYOUTS)
    ],
)
def test_groups_with_unequal_work_or_none_match(tmp_path, monkeypatch, family, layout, backend):
    monkeypatch.setattr("baton.distributed.moe_dispatch.MIN_ROUTED_TOKENS", 8)  # both exchanges run
    model, (dp, tp) = family_checkpoint(tmp_path, family), LAYOUTS[layout]
    sizes = {"dp_size": dp, "tp_size": tp, "ep_size": dp * tp}
    ids, loads, _ = check_uneven_groups(model, kernel_backend=backend, **sizes)
    assert ids == {load_small(model).weights_id}
    held = [expert for load in loads for expert in load]
    assert held == list(range(len(held)))


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_draft_passes_follow_the_routes_too(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(EPGroup, "is_sparse", lambda group, top_k: True)
    monkeypatch.setattr("baton.distributed.moe_dispatch.MIN_ROUTED_TOKENS", 0)
    model = mtp_checkpoint(tmp_path, "deepseek_v3")
    check_logits(model, "deepseek_v3", kernel_backend=backend, dp_size=2, ep_size=2)


def test_groups_that_each_have_all_experts_match(tmp_path):
    model = family_checkpoint(tmp_path, "qwen3_moe")
    ids, loads, _ = check_uneven_groups(model, dp_size=2, tp_size=2)
    assert ids == {load_small(model).weights_id}
    assert not any(loads)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_token_is_dropped_when_all_choose_one_rank_and_the_load_shows_it(tmp_path, backend):
    model = family_checkpoint(tmp_path, "deepseek_v3")  # only its last layer has experts
    tensors = load_file(path := model / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith("e_score_correction_bias"))
    save_file(tensors | {name: torch.tensor([0.0] * 6 + [9, 9])}, path, {"format": "pt"})
    _, loads, requests = check_uneven_groups(model, kernel_backend=backend, dp_size=4, ep_size=4)
    rows = sum(len(request.output) for request in requests)
    assert loads == ({0: 0, 1: 0}, {2: 0, 3: 0}, {4: 0, 5: 0}, {6: rows, 7: rows})


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("qwen3_moe", "an EP size of 3 cannot divide this model's 4 experts; .*: 1, 2, 4$"),
        ("qwen3", "an EP size of 3 needs experts"),
    ],
)
def test_experts_that_cannot_be_divided_are_refused(tmp_path, family, message):
    settings = settings_of(family_checkpoint(tmp_path, family), dp_size=3, ep_size=3)
    with pytest.raises(StartupError, match=message):
        on_ranks(settings, lambda loaded, group: None)
