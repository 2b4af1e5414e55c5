"""`EAGLE3`: drafts with a published EAGLE-3 head, which reads several of the target model's layers.

`fc` fuses those layers' states into one. The head's first layer attends over that state and the
next token's embedding side by side, and any further layers are Llama's. Its LM head usually covers
only the most frequent tokens, of which the i-th has the id `i + d2t[i]`.

The original code, SpecForge, ModelOpt and speculators write the same tensors, but other configs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, cast

import torch
from pydantic import PositiveInt, StrictInt
from torch import Tensor

from baton.kernels.interface import KVPool, Ops
from baton.kernels.params import NormParams
from baton.models.config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Json,
    ModelConfig,
    normalize_rope,
    parse_config,
    read_model_config,
)
from baton.models.families import llama
from baton.models.layers.attention import SelfAttention, build_attention
from baton.models.layers.decoder import DecoderModel
from baton.models.layers.mlp import build_mlp
from baton.models.layers.norms import load_block_norm, scale_norm
from baton.models.loading.tensors import FLOAT_DTYPES, SafetensorsSource, TensorSource
from baton.models.loading.weights import Weights
from baton.runner.draft_model import DraftContext
from baton.speculative.acceptance import AcceptanceProposer
from baton.speculative.drafters import DraftModelSpec, TargetCheckpoint, check_vocab_size
from baton.speculative.head import Combine, DraftHead, HeadDraftModel
from baton_common.checkpoint import locate_checkpoint, locate_draft_checkpoint, revision_of
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_EMBEDDING, _LM_HEAD = "model.embed_tokens", "lm_head"
_INPUT_NORMS = "input_layernorm", "hidden_norm"  # of the embedding, and of the state
_COMPARED_ROWS = 256  # of two embeddings, to tell whether one is a copy of the other

create_proposer = AcceptanceProposer


class Eagle3Config(ModelConfig):
    """The config of an EAGLE-3 head, whichever tool wrote it."""

    supported_layer_types: ClassVar = (FULL_ATTENTION, SLIDING_ATTENTION)
    tensor_renames: ClassVar = (
        (r"^(model\.)?(?!lm_head\.)", "model."),
        (r"^model\.midlayer\.", "model.layers.0."),
        (r"^model\.aux_norm_low\.", "model.fc_norm.0."),
        (r"^model\.aux_norm_mid\.", "model.fc_norm.1."),
        (r"^model\.aux_norm_high\.", "model.fc_norm.2."),
    )
    checkpoint_renames: ClassVar = ((r"^model\.", ""),)
    fixed_keys: ClassVar = {
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 1,
        "logit_scale": 1,
    }

    draft_vocab_size: PositiveInt
    target_hidden_size: PositiveInt
    # As in `HiddenStateTap`. Without auxiliary states, the head takes the input of the LM head.
    target_layers: tuple[StrictInt, ...]
    use_aux_hidden_state: bool = True
    fc_norm: bool = False  # normalizes each auxiliary state
    norm_before_fc: bool = False  # normalizes them all together
    bias: bool = False  # of `fc`
    norm_before_residual: bool = False  # the first layer's residual is the normalized state
    norm_output: bool = False  # the state for the next draft is taken after the final norm
    # These three follow from the tensors. A head that lacks a matrix uses the target model's.
    qk_norm: bool = False
    has_embedding: bool = False
    has_lm_head: bool = False

    kv_key_fields: ClassVar = (
        *ModelConfig.kv_key_fields,
        *("draft_vocab_size", "target_hidden_size", "target_layers", "use_aux_hidden_state"),
        *("fc_norm", "norm_before_fc", "bias", "norm_before_residual", "norm_output"),
        *("qk_norm", "has_embedding", "has_lm_head"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        return {
            "rope_parameters": normalize_rope(config, partial=True),
            "draft_vocab_size": config.get("draft_vocab_size", config["vocab_size"]),
            "target_hidden_size": config.get("target_hidden_size", config["hidden_size"]),
            "fc_norm": config.get("fc_norm") or config.get("use_aux_norm", False),
        }


def is_head(raw: Json) -> bool:
    """Whether a config.json is that of any kind of draft head, and not of a language model."""
    keys = {"draft_vocab_size", "eagle_config", "speculators_model_type"}
    return "eagle" in str(raw.get("architectures")).lower() or not keys.isdisjoint(raw)


def find_model(settings: WorkerSettings, target: TargetCheckpoint) -> DraftModelSpec[DraftHead]:
    path = settings.speculative_draft_model_path
    assert path
    folder = locate_draft_checkpoint(settings)
    config = _parse_config(read_model_config(folder), target.config, settings)
    _check_target(config, target.config)
    if target.tensors.has_files:
        tensors = _open_tensors(locate_checkpoint(path, weights=True, revision=revision_of(folder)))
        config = _with_stored_modules(config, tensors, target)
        target_ids = _read_target_ids(config, tensors, target.config.vocab_size)
    else:
        is_narrow = config.hidden_size != config.target_hidden_size
        has_lm_head = is_narrow or config.draft_vocab_size != config.vocab_size
        config = config.model_copy(update={"has_embedding": is_narrow, "has_lm_head": has_lm_head})
        target_ids = None

    def create(head: DraftHead, context: DraftContext) -> HeadDraftModel:
        on_device = None if target_ids is None else target_ids.to(context.backend.device)
        return HeadDraftModel(replace(head, target_ids=on_device), context)

    return DraftModelSpec(
        folder=folder,
        model_path=path,
        config=config,
        build=partial(_build, config),
        create=create,
        shares_lm_head=not config.has_lm_head,
    )


def _parse_config(raw: Json, target: ModelConfig, settings: WorkerSettings) -> Eagle3Config:
    _check_kind(raw)
    layer, options = (raw.get(key) or {} for key in ("transformer_layer_config", "eagle_config"))
    if not (isinstance(layer, dict) and isinstance(options, dict)):
        raise StartupError("config.json: transformer_layer_config and eagle_config must be objects")
    flat = raw | layer | options
    if flat.get("kv_lora_rank"):
        raise StartupError("heads with latent attention are not supported. Choose one with GQA")
    defaults = llama.DEFAULTS | {"schema": Eagle3Config, "model_type": "llama"}
    defaults |= {"num_hidden_layers": 1, "norm_before_residual": bool(layer)}
    flat["target_layers"] = _target_layers(raw, flat, target)
    length = settings.context_length or target.context_length
    config = parse_config(flat, defaults, settings.kv_cache_dtype, context_length=length)
    quantization = "" if config.quant_config else target.online_quantization
    return cast(Eagle3Config, config.model_copy(update={"online_quantization": quantization}))


def _check_kind(raw: Json) -> None:
    """Refuses language models, and heads of other kinds."""
    kind = raw.get("speculators_model_type") or raw.get("architectures")
    # The original heads call themselves `LlamaForCausalLM`.
    is_original = kind in (None, ["LlamaForCausalLM"]) and "draft_vocab_size" in raw
    if is_original or "eagle3" in str(kind).lower():
        return
    if is_head(raw) or raw.get("num_hidden_layers") == 1:
        raise StartupError(
            f"it is a {kind} head, and not an EAGLE-3 head. EAGLE-1, EAGLE-2 and other kinds of "
            "heads are not supported"
        )
    raise StartupError(
        "it is not an EAGLE-3 head. For a language model, use --speculative-algorithm STANDALONE"
    )


def _target_layers(raw: Json, flat: Json, target: ModelConfig) -> list[int]:
    """Returns the layers whose inputs the head takes, in the order in which `fc` has them."""
    count = target.num_hidden_layers
    if flat.get("use_aux_hidden_state") is False:
        return [count]
    ids = raw.get(_LAYER_IDS) or flat.get(_LAYER_IDS)
    if not ids:
        layers = [2, count // 2, count - 3]
    elif not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        raise StartupError(f"config.json: {_LAYER_IDS} must be a list of integers")
    else:
        # At the top level, the ids name layers' inputs, as in vLLM. In `eagle_config` they name
        # outputs, with the two exceptions that SGLang makes for published heads.
        has_latents = hasattr(target, "kv_lora_rank")
        are_inputs = raw.get(_LAYER_IDS) or max(ids) == count or (has_latents and ids[0] != 1)
        layers = [each if are_inputs else each + 1 for each in ids]
    if len(set(layers)) < len(layers) or not all(0 <= each <= count for each in layers):
        raise StartupError(
            f"it reads the layers {ids or layers}, which are not distinct layers of a model that "
            f"has {count}. Choose a head for this model, or set {_LAYER_IDS} in its config.json"
        )
    return sorted(layers)


def _check_target(config: Eagle3Config, target: ModelConfig) -> None:
    width = config.target_hidden_size if config.use_aux_hidden_state else config.hidden_size
    if width != target.hidden_size:
        raise StartupError(
            f"it is for a model with a hidden size of {width}, and this model's is "
            f"{target.hidden_size}. Choose a head that was trained for this model"
        )
    check_vocab_size(config, target)
    if config.fc_norm and config.norm_before_fc:
        raise StartupError("config.json: fc_norm and norm_before_fc cannot both be set")
    if config.draft_vocab_size > config.vocab_size:
        raise StartupError("config.json: draft_vocab_size is larger than vocab_size")


def _open_tensors(folder: Path) -> TensorSource:
    if not any(folder.glob("*.safetensors*")):
        raise StartupError(
            "it has no model.safetensors, and Baton never unpickles a pytorch_model.bin. If you "
            'trust that file, download the head to a folder, run there: python -c "import torch, '
            "safetensors.torch as s; s.save_file(torch.load('pytorch_model.bin', 'cpu', "
            "weights_only=True), 'model.safetensors')\", and pass that folder"
        )
    return SafetensorsSource(folder, Eagle3Config.tensor_renames)


def _with_stored_modules(
    config: Eagle3Config, tensors: TensorSource, target: TargetCheckpoint
) -> Eagle3Config:
    """Sets the fields that say which optional modules the head has."""
    if tensors.header("model.mask_hidden"):
        raise StartupError("it is a head for parallel drafting (P-EAGLE), which is not supported")
    for key, module in ("fc_norm", "model.fc_norm.0"), ("norm_before_fc", "model.input_norm"):
        if tensors.stored_name(module) and not getattr(config, key):
            raise StartupError(f"it has the weights of {key}, but config.json does not set {key}")
    is_narrow = config.hidden_size != target.config.hidden_size
    has_own = tensors.stored_name(_EMBEDDING) and not _copies_embedding(tensors, target.tensors)
    is_reduced = config.draft_vocab_size != config.vocab_size
    needs_lm_head = is_reduced or (is_narrow and not config.tie_word_embeddings)
    found = {
        "qk_norm": bool(tensors.stored_name("model.layers.0.self_attn.q_norm")),
        "has_embedding": bool(has_own or is_narrow),
        "has_lm_head": bool(tensors.stored_name(_LM_HEAD) or needs_lm_head),
    }
    return config.model_copy(update=found)


def _copies_embedding(tensors: TensorSource, target: TensorSource) -> bool:
    """Whether the head's embedding is the target model's, which then need not be held twice."""
    name = f"{_EMBEDDING}.weight"
    own, other = tensors.header(name), target.header(name)
    if not (own and other and own.shape == other.shape and len(own.shape) == 2):
        return False
    if own.dtype not in FLOAT_DTYPES or other.dtype not in FLOAT_DTYPES:
        return False
    num_rows, width = own.shape
    part = range(0, num_rows, max(1, num_rows // _COMPARED_ROWS)), range(width)
    rows = tensors.read(name, own.shape, part)
    return torch.equal(rows, target.read(name, own.shape, part).to(rows.dtype))


def _read_target_ids(config: Eagle3Config, tensors: TensorSource, vocab_size: int) -> Tensor | None:
    """Returns the token of each of the head's logits, or None if the i-th is for token i."""
    name, size = "model.d2t", config.draft_vocab_size
    if size == config.vocab_size and not tensors.header(name):
        return None
    tensors.check(name, (size,), ["I64", "I32"])
    offsets = tensors.read(name, (size,), (range(size),))
    if size == config.vocab_size and not offsets.any():
        return None
    ids = torch.arange(size) + offsets
    if ids.min() < 0 or ids.max() >= vocab_size or len(set(ids.tolist())) < size:
        raise StartupError(
            f"its tensor d2t is damaged: i + d2t[i] must be distinct tokens below {vocab_size}"
        )
    return ids


@dataclass(frozen=True)
class _FirstAttention:
    """The first layer's attention, whose input is an embedding and a state side by side."""

    embedding_norm: NormParams
    state_norm: NormParams
    attention: SelfAttention
    norm_before_residual: bool

    def __call__(
        self, ops: Ops, embedded: Tensor, state: Tensor, pools: Sequence[KVPool], *, is_last: bool
    ) -> Tensor:
        normalized = ops.rms_norm(state, self.state_norm)
        x = ops.concat([ops.rms_norm(embedded, self.embedding_norm), normalized])
        residual = normalized if self.norm_before_residual else state
        return self.attention.forward(ops, x, residual, pools, is_last=is_last)


def _build(config: Eagle3Config, weights: Weights, target: DecoderModel) -> DraftHead:
    shard, hidden, num_layers = weights.shard, config.hidden_size, config.num_hidden_layers
    bias = config.attention_bias
    attention = partial(
        build_attention, config, weights, qkv_bias=bias, out_bias=bias, qk_norm=config.qk_norm
    )
    first = _FirstAttention(
        load_block_norm(config, weights, 0, _INPUT_NORMS[0]),
        load_block_norm(config, weights, 0, _INPUT_NORMS[1]),
        attention(0, input_norms=_INPUT_NORMS),
        config.norm_before_residual,
    )
    mixers = [attention(layer) for layer in range(1, num_layers)]
    mlps = [build_mlp(config, weights, layer, bias=config.mlp_bias) for layer in range(num_layers)]
    norm = weights.norm("model.norm", hidden)

    embedding, vocab = target.embedding, target.vocab_range
    if config.has_embedding:
        vocab = shard.split(config.vocab_size)
        embedding = weights.linear({_EMBEDDING: vocab}, hidden)
    if config.has_lm_head:
        columns = shard.split(config.draft_vocab_size)
        lm_head = weights.linear({_LM_HEAD: columns}, hidden)
    elif config.tie_word_embeddings:
        lm_head, columns = embedding, vocab
    else:
        lm_head, columns = target.lm_head, target.vocab_range

    def forward(ops: Ops, pools: Sequence[KVPool], state: Tensor) -> tuple[Tensor, Tensor]:
        embedded = shard.embed(ops, embedding, vocab)
        x = mlps[0](ops, first(ops, embedded, state, pools, is_last=not mixers))
        for mixer, mlp in zip(mixers, mlps[1:], strict=True):
            x = mlp(ops, mixer(ops, x, pools, is_last=mixer is mixers[-1]))
        output = ops.rms_norm(x, norm) if config.norm_output else x
        return output, shard.logits(ops, x, lm_head, norm, columns)

    return DraftHead(
        target_layers=config.target_layers,
        combine=_load_fc(config, weights, target)
        if config.use_aux_hidden_state
        else partial(_final_state, target),
        state_size=hidden,
        forward=forward,
        vocab_size=vocab.full_size,
        num_lookup_parameters=config.has_embedding * len(vocab.local) * hidden,
    )


def _load_fc(config: Eagle3Config, weights: Weights, target: DecoderModel) -> Combine:
    """Loads the projection that fuses the target model's states. Every rank has all of it."""
    count, width = len(config.target_layers), config.target_hidden_size
    fc = weights.linear({"model.fc": config.hidden_size}, count * width, bias=config.bias)
    joint_norm = weights.norm("model.input_norm", count * width) if config.norm_before_fc else None
    norms = [weights.norm(f"model.fc_norm.{i}", width) for i in range(count * config.fc_norm)]

    def combine(ops: Ops, streams: Sequence[Tensor]) -> Tensor:
        states = [_hidden_state(ops, each, target.config) for each in streams]
        if norms:
            states = [ops.rms_norm(*each) for each in zip(states, norms, strict=True)]
        return ops.linear(ops.concat(states), fc, norm=joint_norm)

    return combine


def _hidden_state(ops: Ops, residual: Tensor, target: ModelConfig) -> Tensor:
    """Converts the target's residual stream to the hidden state on which heads are trained.

    That undoes `residual_scale`, and takes the mean of hyper-connections' streams, as vLLM does.
    """
    num_streams = target.num_residual_streams
    if (factor := target.residual_scale / num_streams) == 1:
        return residual
    state, *others = ops.split(residual, [target.hidden_size] * num_streams)
    state = ops.scale(state, factor)
    for stream in others:
        state = ops.scale(stream, factor, residual=state)
    return state


def _final_state(target: DecoderModel, ops: Ops, streams: Sequence[Tensor]) -> Tensor:
    x = target.before_final_norm(ops, streams[0]) if target.before_final_norm else streams[0]
    return ops.rms_norm(x, scale_norm(target.norm, 1 / target.logit_scale))
