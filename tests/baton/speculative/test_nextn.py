"""An MTP layer's own logits, in every parallel layout and weight format."""

import json
import shutil

import pytest
import torch
from transformers.modeling_layers import MtpModel

from baton.models.config import read_json
from baton.models.quantization import online
from baton.runner.request_states import plan_from_spans
from baton.scheduler.plan import Drafts, Plan
from tests.support.experts import settings_of
from tests.support.families import family_checkpoint
from tests.support.fp8 import rewrite
from tests.support.mtp import (
    MTP_FAMILIES,
    MtpOracle,
    copy_to_blocks,
    mtp_checkpoint,
    recorded_passes,
)
from tests.support.oracle import Oracle
from tests.support.plans import BACKENDS, ManualRequest, random_tokens
from tests.support.quantized_models import PARALLEL
from tests.support.quantizers import awq, fp8_per_tensor, modelopt, quantized_checkpoint
from tests.support.ranks import on_ranks

full = pytest.mark.full
NEXTN = {"speculative_algorithm": "NEXTN", "speculative_num_draft_tokens": 3}
HOT = {"temperature": 4, "seed": 1}  # with this much shared noise, a random layer is often right


def step_with_drafts(loaded, requests, num_drafts):
    """Runs a chunk of each prompt, or a decode step. Returns the counts of its drafts."""
    spans = [request.span(20) for request in requests]
    for request, span in zip(requests, spans, strict=True):
        span.is_first = span.start == 0
        if span.sampling is None:  # the layer also reads the token after a chunk
            span.tokens[span.end] = request.prompt[span.end]
        if request.output and num_drafts:
            tables = request.tables_for(span.start, span.end + num_drafts)
            span.pages, span.num_skipped_pages = zip(*tables, strict=True)
            state_pages = [own[1 : 1 + num_drafts] for own in request.tables]
            span.drafts = Drafts(num_drafts, state_pages=state_pages)
    result = loaded.runner.launch(plan_from_spans(spans))()
    samples, counts = zip(result.tokens, result.logprobs, strict=True), iter(result.draft_counts)
    for request, span in zip(requests, spans, strict=True):
        num_accepted = next(counts)[1] if span.drafts else 0
        request.computed += num_accepted
        for _ in range(num_accepted + (span.sampling is not None)):
            token, logprobs = next(samples)
            request.output.append(token)
            request.logprobs.append(logprobs.logprob)
    return result.draft_counts


def run_uneven_groups(model, **settings):
    """Checks the answers of groups that start at different steps and draft different numbers.

    Returns the first rank's `LoadedModel`, and the requests of all ranks.
    """

    def work(loaded, group):
        prompts = [random_tokens(30 + group + n, 9 * group + n) for n in range(2 - group)]
        requests = [ManualRequest(loaded, p, slot, **HOT) for slot, p in enumerate(prompts)]
        counts = []
        for number, num_drafts in enumerate([3, 3, 3, 0, 1, 3] if group == 0 else [2] * 6):
            if 2 * group <= number:
                counts += step_with_drafts(loaded, requests, num_drafts)
            else:
                loaded.runner.launch(Plan())()
        for _ in range(2):  # the first group is idle while the second drafts
            if group:
                counts += step_with_drafts(loaded, requests, 3)
            else:
                loaded.runner.launch(Plan())()
        return loaded, requests, counts

    results = on_ranks(settings_of(model, **NEXTN | {"max_running_requests": 8} | settings), work)
    assert all(num_drafts > 0 for _, _, counts in results for num_drafts, _ in counts)
    return results[0][0], [request for _, requests, _ in results for request in requests]


def check_logits(model, family, judged=None, **settings):
    """The oracles read the checkpoint `judged`, if that is another."""
    with recorded_passes() as passes:
        loaded, requests = run_uneven_groups(model, **settings)
    MtpOracle(judged or model, family).assert_matches(passes)
    oracle = Oracle(judged or model)
    for request in requests:
        request.assert_matches(oracle, greedy=False)
    return loaded


def drafter_ids(loaded):
    return {group.drafter_id for group in loaded.kv_groups} - {""}


@pytest.mark.parametrize("backend", [pytest.param(BACKENDS[0], marks=full), BACKENDS[1]])
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f == "deepseek_v3" else full) for f in MTP_FAMILIES]
)
def test_the_layer_has_the_logits_of_its_published_description(tmp_path, family, backend):
    check_logits(mtp_checkpoint(tmp_path, family), family, kernel_backend=backend)


@full
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_the_layer_has_the_logits_of_transformers_mtp_model(tmp_path, family):
    target = Oracle(model := mtp_checkpoint(tmp_path, family)).model
    # transformers finds the layer by this list, which has its index in the published models.
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    mtp = MtpModel.from_pretrained(target)
    with recorded_passes() as passes:
        run_uneven_groups(model)
    assert {len(tokens) - start for tokens, start, _ in passes} == {0, 1, 2}
    for tokens, start, logits in passes:
        ids = torch.tensor([tokens])
        states = target.model(ids[:, : start - 1]).last_hidden_state
        for end in range(start, len(tokens) + 1):
            positions = torch.arange(1, end)[None]
            output = mtp.forward_layer(0, states, positions, None, input_ids=ids[:, 1:end])
            states = torch.cat([states, output[:, -1:]], 1)
        torch.testing.assert_close(logits, mtp.shared_head(output[0, -1]), atol=1e-3, rtol=0)


@full
@pytest.mark.parametrize(
    ("family", "layout", "backend"),
    [
        *((family, "tp2", "cpu") for family in ("deepseek_v4", "glm_moe_dsa", "qwen3_5_text")),
        *((family, "dp2-ep2", "cpu") for family in MTP_FAMILIES if family != "qwen3_5_text"),
        ("glm4_moe", "tp2-ep2", "cpu"),
        ("deepseek_v3", "dp2-ep2", "reference"),
    ],
)
def test_several_ranks_have_the_logits_and_the_keys_of_one(tmp_path, family, layout, backend):
    model = mtp_checkpoint(tmp_path, family)
    loaded = check_logits(model, family, kernel_backend=backend, **PARALLEL[layout])
    (alone,) = on_ranks(settings_of(model, **NEXTN), lambda loaded, _: loaded)
    assert (loaded.weights_id, drafter_ids(loaded)) == (alone.weights_id, drafter_ids(alone))


@full
def test_a_last_layer_that_routes_by_token_id_feeds_the_layer(tmp_path):
    model = mtp_checkpoint(tmp_path, "deepseek_v4", mlp_layer_types=["moe", "moe", "hash_moe"])
    check_logits(model, "deepseek_v4", **PARALLEL["dp2-ep2"])


@full
def test_a_multimodal_checkpoint_has_the_layer_beside_its_text_model(tmp_path):
    plain = mtp_checkpoint(tmp_path / "plain", family := "qwen3_5_moe_text")
    model = shutil.copytree(plain, tmp_path / "multimodal")

    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            if "language_model" not in name:
                tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)

    rewrite(model, nest)
    config = {"model_type": "qwen3_5_moe", "text_config": read_json(plain / "config.json")}
    config["architectures"] = ["Qwen3_5MoeForConditionalGeneration"]
    (model / "config.json").write_text(json.dumps(config))
    check_logits(model, family, judged=plain)


@full
@pytest.mark.parametrize(
    ("family", "quantizer", "modules"),
    [
        ("deepseek_v3", awq(16), r".*_proj"),
        # NVIDIA's checkpoints have the layer in floats, without listing it as an exception.
        ("deepseek_v32", modelopt("NVFP4"), r"model\.layers\.[01]\.mlp.*_proj"),
        ("glm4_moe", modelopt("NVFP4"), r".*\.mlp\..*_proj"),
        ("qwen3_next", fp8_per_tensor(), r".*_proj"),
    ],
    ids=["awq", "nvfp4-without-the-layer", "nvfp4", "fp8"],
)
def test_the_files_decide_whether_the_layer_is_quantized(tmp_path, family, quantizer, modules):
    plain = mtp_checkpoint(tmp_path / "plain", family)
    quantized, floats = quantized_checkpoint(plain, tmp_path, quantizer, modules)
    copy_to_blocks(floats, family)
    check_logits(quantized, family, judged=floats, dtype="float32", tp_size=2)


@full
@pytest.mark.parametrize("family", ["deepseek_v4", "glm4_moe", "qwen3_5_text"])
def test_the_layer_is_quantized_at_load_and_so_is_its_kv(tmp_path, family):
    model = mtp_checkpoint(tmp_path, family)
    with recorded_passes() as passes:
        loaded, _ = run_uneven_groups(model, quantization="int8", kv_cache_dtype="fp8_e4m3")
    tokens, start, logits = passes[0]
    assert {group.dtype for group in loaded.kv_groups if group.drafter_id} == {"uint8"}
    expected = MtpOracle(model, family).logits(tokens, start)
    assert torch.cosine_similarity(logits, expected, 0) > 0.9


@full
@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_random_weights_have_a_layer_too(tmp_path, family):
    (mtp_checkpoint(tmp_path, family) / "model.safetensors").unlink()
    with recorded_passes() as passes:
        loaded, _ = run_uneven_groups(tmp_path, load_format="dummy", speculative_algorithm="auto")
    assert loaded.speculative_algorithm == "NEXTN"
    assert all(logits.isfinite().all() for _, _, logits in passes)


@full
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_group_runs_a_standalone_drafter_alone(tmp_path, family):
    model = family_checkpoint(tmp_path / "model", "deepseek_v3")
    draft = family_checkpoint(tmp_path / "draft", family)
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}
    with recorded_passes() as passes:
        _, requests = run_uneven_groups(model, **settings, **PARALLEL["dp2-ep2"])
    oracle, draft_oracle = Oracle(model), Oracle(draft)
    for request in requests:
        request.assert_matches(oracle, greedy=False)
    assert passes
    for tokens, _, logits in passes:
        expected = draft_oracle.logprobs(tokens, [0])[0]
        torch.testing.assert_close(logits.log_softmax(-1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layer", ["model.layers.61", "mtp.layers.0", "mtp.0"])
def test_quantization_at_load_covers_the_layers_blocks_but_not_its_input(layer):
    assert online.encoding_for("int4", f"{layer}.mlp.experts.0.up_proj") == online.ENCODINGS["int4"]
    assert online.encoding_for("int4", f"{layer}.eh_proj") is None
