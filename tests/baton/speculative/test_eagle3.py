"""EAGLE-3 heads: their own logits against a plain torch version, and what is refused."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from baton.runner.request_states import plan_from_spans
from baton.scheduler.plan import Drafts
from baton.speculative.draft_runner import DraftRunner
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from tests.baton.weight_cache.conftest import daemon  # noqa: F401 (a fixture)
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.eagle3 import VOCAB, TorchHead, Variant, target_states
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.fp8 import rewrite
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.plans import BACKENDS, ManualRequest, load_small, random_tokens
from tests.support.ranks import on_ranks

NUM_DRAFTS = 3
DEFAULT = Variant(layers=(2, 4, 5))  # the default layers of a model that has 8
WHOLE_VOCABULARY = replace(DEFAULT, draft_vocab=VOCAB)
PUBLISHED = {
    "original": ("original", DEFAULT),
    "specforge": ("specforge", Variant(layers=(1, 3, 8), own_embedding=True)),
    "speculators": ("speculators", Variant(layers=(0, 3, 6, 8), norm_before_residual=True)),
    "modelopt": ("modelopt", replace(WHOLE_VOCABULARY, own_lm_head=False, norm_before_fc=True)),
    "eagle 3.1": ("specforge", replace(DEFAULT, fc_norm=True, norm_output=True)),
    "qwen3 layers": ("speculators", replace(DEFAULT, qk_norm=True, window=12)),
    "narrow": ("specforge", replace(DEFAULT, hidden=48, own_embedding=True, attention_bias=True)),
    "three layers": ("modelopt", replace(WHOLE_VOCABULARY, layers=(), num_layers=3)),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def target(model):
    return Oracle(model).model


@pytest.fixture(autouse=True)
def _record_drafts(monkeypatch):
    """Keeps the logits and the token of every draft in its runner's `recorded`."""
    sample = DraftRunner._sample

    def recording(runner, chains, logits):
        for chain, row in zip(chains, logits, strict=True):
            record = vars(runner).setdefault("recorded", {})
            key = chain.span.req_index, chain.start
            record.setdefault(key, ([], chain.tokens))[0].append(row.clone())
        return sample(runner, chains, logits)

    monkeypatch.setattr(DraftRunner, "_sample", recording)


def load(model, head, backend="reference", algorithm="auto", **settings):
    draft = {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(head)}
    return load_small(model, backend, cpu_threads=1, **draft, **settings)


def next_span(request):
    """Returns a prompt's next chunk, or a decode span with drafts."""
    span, known = request.span(20), request.prompt + request.output
    span.tokens = np.array(known + [0] * (NUM_DRAFTS + 1), np.int32)
    span.is_first = span.start == 0
    if request.output:
        span.pages = [pages for pages, _ in request.tables_for(span.start, span.end + NUM_DRAFTS)]
        span.drafts = Drafts(NUM_DRAFTS, state_pages=[table[1:] for table in request.tables])
    return span


def run_steps(loaded, _=None, num_steps=10):
    """Returns each chain of drafts: the tokens before it, its logits, and its tokens.

    The second request is still in its prompt while the first has drafts. At this temperature even a
    random head is often right, because it has the target model's noise.
    """
    requests = [
        ManualRequest(loaded, random_tokens(length, i), i, temperature=5, seed=i)
        for i, length in enumerate((27, 70))
    ]
    counts = []
    loaded.runner._draft_model._runner.recorded = recorded = {}  # without the warm-up's
    for _ in range(num_steps):
        spans = [next_span(request) for request in requests]
        result = loaded.runner.launch(plan_from_spans(spans))()
        tokens, draft_counts = iter(result.tokens), iter(result.draft_counts)
        for request, span in zip(requests, spans, strict=True):
            num_accepted = next(draft_counts)[1] if span.drafts else 0
            counts += [num_accepted] * bool(span.drafts)
            if span.sampling is not None:
                request.output += [next(tokens) for _ in range(1 + num_accepted)]
                request.computed += num_accepted
    assert min(counts) < NUM_DRAFTS
    assert max(counts) > 1
    assert len(recorded) == len(counts)
    return [
        ((requests[i].prompt + requests[i].output)[:start], logits, drafts)
        for (i, start), (logits, drafts) in recorded.items()
    ]


def logit_error(chains, head, target):
    """Returns the largest difference between the chains' logits and those of the torch head."""
    errors, longest = [], {tuple(tokens[:9]): tokens for tokens, _, _ in chains}
    states = {
        key: head.fuse(target_states(target, torch.tensor([tokens]), head.variant.layers))[0]
        for key, tokens in longest.items()
    }
    for tokens, logits, drafts in chains:
        expected = head.chain(target, states[tuple(tokens[:9])], tokens, NUM_DRAFTS, drafts)
        assert torch.equal(torch.stack(logits).isinf(), expected.isinf())
        errors.append((torch.stack(logits) - expected)[:, head.target_ids].abs().max())
    return torch.stack(errors).max().item()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("layout", "variant"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_head_has_the_logits_of_the_torch_version(
    tmp_path, model, target, layout, variant, backend
):
    head = TorchHead(variant)
    loaded = load(model, head.save(tmp_path, layout), backend)
    assert loaded.speculative_algorithm == "EAGLE3"
    assert logit_error(run_steps(loaded), head, target) < TOLERANCE


def check_family(tmp_path, family, layers, **config):
    model = family_checkpoint(tmp_path / "model", family, **config)
    head = TorchHead(Variant(layers=layers))
    loaded = load(
        model, head.save(tmp_path / "head", "speculators" if layers else "modelopt"), "cpu"
    )
    assert logit_error(run_steps(loaded), head, Oracle(model).model) < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("is_final", [False, True], ids=["auxiliary", "final"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_gets_the_hidden_states_of_transformers(tmp_path, family, is_final):
    last = FAMILIES[family].get("num_hidden_layers", 2)
    check_family(tmp_path, family, () if is_final else (0, 1, last))


@pytest.mark.full
def test_a_head_can_read_a_last_layer_that_routes_by_token_id(tmp_path):
    check_family(tmp_path, "deepseek_v4", (0, 1, 3), mlp_layer_types=["hash_moe"] * 3)


@pytest.mark.parametrize("is_head_tied", [False, True])
def test_a_head_shares_a_tied_embedding(tmp_path, is_head_tied):
    model = tiny_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    head = TorchHead(Variant(layers=(1, 2), draft_vocab=VOCAB, own_lm_head=False))
    loaded = load(model, head.save(tmp_path / "head", tie_word_embeddings=is_head_tied))
    assert logit_error(run_steps(loaded), head, Oracle(model).model) < TOLERANCE


def test_a_copy_of_the_targets_embedding_is_not_loaded(tmp_path, model, target):
    def load_and_count(head, name):
        loaded = load(model, head.save(tmp_path / name))
        assert logit_error(run_steps(loaded), head, target) < TOLERANCE
        return loaded.draft_model_share, loaded.kv_groups[-1].drafter_id

    head = TorchHead(replace(DEFAULT, own_embedding=True))
    share, own_id = load_and_count(head, "own")
    head.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
    copied = load_and_count(head, "copy")
    del head.embed_tokens
    head.variant = DEFAULT
    assert copied == load_and_count(head, "none")
    assert own_id != copied[1]
    assert share == copied[0]  # a pass reads only a row of an embedding


@pytest.mark.parametrize("name", ["specforge", "modelopt", "three layers"])
def test_every_rank_has_the_same_logits_under_tensor_parallelism(tmp_path, model, target, name):
    layout, variant = PUBLISHED[name]
    head = TorchHead(replace(variant, draft_vocab=variant.draft_vocab - (name == "specforge")))
    settings = WorkerSettings(
        model_path=str(model),
        speculative_algorithm="EAGLE3",
        speculative_draft_model_path=str(head.save(tmp_path, layout)),
        role="unified",
        device="cpu",
        kernel_backend="reference",
        tp_size=2,
        max_total_tokens=2048,
        max_running_requests=8,
        staging_size_mb=1,
    )
    for chains in on_ranks(settings, run_steps):
        assert logit_error(chains, head, target) < TOLERANCE


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "settings",
    [{"quantization": "int8"}, {"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "turboquant"}],
    ids=["int8", "fp8 kv", "rotated kv"],
)
def test_quantization_applies_to_the_head(tmp_path, model, target, settings, backend):
    """The head reads only the embedding, so that the target's own errors hardly count."""
    head = TorchHead(Variant(layers=(0,)))
    loaded = load(model, head.save(tmp_path, "speculators"), backend, **settings)
    chains = run_steps(loaded)
    other = TorchHead(Variant(layers=(0,), norm_before_residual=True))
    assert TOLERANCE < logit_error(chains, head, target) < logit_error(chains, other, target) / 2


def test_a_head_from_the_weight_cache_has_the_same_logits(tmp_path, model, target, daemon):  # noqa: F811
    head = TorchHead(replace(DEFAULT, fc_norm=True, own_embedding=True))
    folder = head.save(tmp_path)
    for _ in range(2):
        loaded = load(model, folder, "cpu", **daemon.settings)
        assert logit_error(run_steps(loaded), head, target) < TOLERANCE
    assert len(daemon.files()) == 2


@pytest.mark.parametrize(("layout", "variant"), PUBLISHED.values(), ids=PUBLISHED)
def test_random_weights_need_only_the_heads_config(tmp_path, model, layout, variant):
    (TorchHead(variant).save(tmp_path, layout) / "model.safetensors").unlink()
    chains = run_steps(load(model, tmp_path, load_format="dummy", dtype="float32"))
    assert chains[0][1][0].isfinite().sum() == variant.draft_vocab


@pytest.mark.parametrize(
    ("family", "ids", "layers"),
    [
        ("llama", [1, 2], (2, 3)),
        ("llama", [2, 3], (3, 4)),
        ("llama", [4, 1], (1, 4)),
        ("deepseek_v3", [1, 2], (2, 3)),
        ("deepseek_v3", [2, 3], (2, 3)),
    ],
)
def test_the_layers_in_eagle_config_are_numbered_as_in_sglang(tmp_path, family, ids, layers):
    model = family_checkpoint(tmp_path / "model", family, num_hidden_layers=4)
    options = {"eagle_aux_hidden_state_layer_ids": ids}
    head = TorchHead(Variant(layers=layers)).save(tmp_path / "head", eagle_config=options)
    assert load(model, head).runner._draft_model.tap.layers == layers


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "hidden size of 128, and this model's is 64"),
        ({"target_hidden_size": 32}, "hidden size of 32"),
        ({"vocab_size": 32000}, "vocabulary has 32000 tokens"),
        ({"draft_vocab_size": 385}, "draft_vocab_size is larger"),
        ({"draft_vocab_size": 200}, r"d2t has shape \[300\]"),
        ({"draft_vocab_size": "all"}, "draft_vocab_size is 'all'"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, r"\[2, 16, 29\].* has 8"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 2, 5]}, "not distinct"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 5]}, r"fc.weight has shape \[64, 192\]"),
        ({"eagle_aux_hidden_state_layer_ids": "2,4,5"}, "a list of integers"),
        ({"eagle_config": [1]}, "must be objects"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm is not supported"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step is not supported"),
        ({"fc_norm": True, "norm_before_fc": True}, "cannot both be set"),
        ({"fc_norm": True}, "lacks the tensor model.fc_norm.0.weight"),
        ({"kv_lora_rank": 512}, "latent attention"),
        ({"architectures": ["LlamaForCausalLMEagle"]}, "EAGLE-1, EAGLE-2"),
        ({"speculators_model_type": "dflash"}, "dflash head, and not an EAGLE-3 head"),
    ],
    ids=lambda each: "" if isinstance(each, str) else json.dumps(each),
)
def test_a_config_that_cannot_work_is_refused(tmp_path, model, changes, message):
    with pytest.raises(StartupError, match=f"the draft model {tmp_path} cannot .*{message}"):
        load(model, TorchHead(DEFAULT).save(tmp_path, **changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors["d2t"][-1:].add_(VOCAB), "d2t is damaged"),
        (lambda tensors: tensors["d2t"][:1].sub_(VOCAB), "d2t is damaged"),
        (lambda tensors: tensors["d2t"][:2].copy_(torch.tensor([1, 0])), "d2t is damaged"),
        (lambda tensors: tensors.update(d2t=tensors["d2t"].bfloat16()), "d2t is BF16"),
        (lambda tensors: tensors.pop("d2t"), "lacks the tensor model.d2t"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head"),
        (lambda tensors: tensors.update(mask_hidden=torch.ones(1)), "parallel drafting"),
        (lambda tensors: tensors.update({"fc_norm.0.weight": torch.ones(64)}), "not set fc_norm"),
    ],
)
def test_tensors_that_cannot_work_are_refused(tmp_path, model, change, message):
    rewrite(TorchHead(DEFAULT).save(tmp_path), change)
    with pytest.raises(StartupError, match=message):
        load(model, tmp_path)


def test_the_wrong_algorithm_is_refused_with_the_right_one(tmp_path, model):
    with pytest.raises(StartupError, match="--speculative-algorithm EAGLE3"):
        load(model, TorchHead(DEFAULT).save(tmp_path, "original"), algorithm="STANDALONE")
    with pytest.raises(StartupError, match="--speculative-algorithm STANDALONE"):
        load(model, model, algorithm="EAGLE3")
    edit_config(tmp_path, remove=["draft_vocab_size"])  # as the original EAGLE-1 heads have it
    with pytest.raises(StartupError, match="EAGLE-1"):
        load(model, tmp_path, algorithm="EAGLE3")


@pytest.mark.full
def test_a_pickled_head_is_refused_with_a_command_that_converts_it(tmp_path, model, target):
    head = TorchHead(DEFAULT)
    file = head.save(tmp_path, "original") / "model.safetensors"
    torch.save(load_file(file), tmp_path / "pytorch_model.bin")
    file.unlink()
    with pytest.raises(StartupError, match="never unpickles") as refusal:
        load(model, tmp_path)
    command = str(refusal.value).partition("python ")[2].rpartition(", and")[0]
    subprocess.run([sys.executable, *shlex.split(command)], cwd=tmp_path, check=True)
    assert logit_error(run_steps(load(model, tmp_path)), head, target) < TOLERANCE
