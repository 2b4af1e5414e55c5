"""What Baton does with each flag of SGLang and vLLM that is not one of its own settings.

A key lists flags, or values of a flag, with spaces between them, and `*` stands for any text. The
first key that matches decides. A flag that is in no table is refused as unknown.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from baton_common.settings.field_types import CHECKPOINT_FORMATS

T = TypeVar("T")


@dataclass(frozen=True)
class Equivalent:
    """The flag gives one of Baton's settings its own value, or else `value`."""

    setting: str
    value: str | None = None


@dataclass(frozen=True)
class Ignored:
    """The flag changes no answer and Baton does not need it, so it is accepted and logged."""

    reason: str


@dataclass(frozen=True)
class Unsupported:
    """The flag would change answers or promises a missing feature, so it stops start-up."""

    advice: str


Rule = Equivalent | Ignored | Unsupported

_KERNELS = Ignored("Baton chooses its own kernels.")
_SCHEDULER = Ignored("Baton's scheduler and caches need no such tuning.")
_LOADING = Ignored("Baton has one way to load a checkpoint, and runs no code from it.")
_DEFAULT = Ignored("Baton does this by default.")
_DRAFTING = Ignored("Baton's drafters need no such tuning.")
_EXACT_DRAFTS = Unsupported("Baton accepts only drafts that leave the answer the same. Remove it.")
_NO_SPLIT = Unsupported(
    "Baton has no pipeline or context parallelism. Remove it, and give the GPUs to --tp-size."
)
_ONLY_GENERATES = Unsupported("Baton only generates text. Remove it.")
_NO_POOL_SIZE = Unsupported("Give the KV pool's size in tokens, with --max-total-tokens.")
_SAMPLING = Unsupported(
    "Send sampling parameters with each request, or put them in the model's generation_config.json."
)
_NODES = Unsupported(
    "To span nodes, give `baton serve` --ray-address, or run `baton router` and, on each node, "
    "`baton worker --nnodes N --node-rank I --dist-init-addr HOST:PORT`."
)

SHORT_FLAGS = {
    "-tp": "tensor-parallel-size",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-pp": "pipeline-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-n": "nnodes",
    "-r": "node-rank",
    "-q": "quantization",
    "-asc": "api-server-count",
    "-ac": "attention-config",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
    **dict.fromkeys(("-O", "-O0", "-O1", "-O2", "-O3"), "optimization-level"),
}

# These flags take no value, so a word after one of them is the model.
SWITCHES = (
    "enable-* disable-* no-* enforce-* skip-* trust-remote* async-scheduling language-model-only "
    "log-requests constrained-json-disable-any-whitespace speculative-adaptive speculative-use-* "
    "speculative-skip-*"
)

FLAGS: dict[str, Rule | dict[str, Rule]] = {
    # Flags that have an equivalent. Both engines also accept the abbreviations that are here.
    "max-model-len context-len": Equivalent("context-length"),
    "gpu-memory-util* mem-frac mem-fraction": Equivalent("mem-fraction-static"),
    "max-num-seqs max-running-request": Equivalent("max-running-requests"),
    "max-num-queued-reqs": Equivalent("max-queued-requests"),
    "max-num-batched-tokens chunked-prefill": Equivalent("chunked-prefill-size"),
    "block-size": Equivalent("page-size"),
    # Two keys of vLLM's `--attention-config` are split off as flags `--attention-config-KEY`.
    "enable-*fp4-indexer attention-config-use-fp4-indexer-cache": {
        "true": Equivalent("indexer-cache-dtype", "fp4"),
        "false": _DEFAULT,
    },
    "indexer-kv-cache-dtype attention-config-indexer-kv-dtype": Equivalent("indexer-cache-dtype"),
    "enable-prefix-caching": {
        "true": Equivalent("disable-radix-cache", "false"),
        "false": Equivalent("disable-radix-cache", "true"),
    },
    "disaggregation-decode-enable-radix-cache": {
        "true": Equivalent("disable-radix-cache", "false"),
        "false": _SCHEDULER,
    },
    "enable-hicache": Equivalent("enable-hierarchical-cache"),
    "enforce-eager disable-cuda-graph": Equivalent("disable-decode-cuda-graph"),
    "tensor-parallel": Equivalent("tp-size"),
    "data-parallel-size data-parallel": Equivalent("dp-size"),
    "attention-data-parallel-size": Equivalent("attn-dp-size"),
    "enable-ep-moe enable-deepep-moe": Equivalent("enable-expert-parallel"),
    "moe-a2a-backend": {"none": _DEFAULT, "*": Equivalent("enable-expert-parallel", "true")},
    "disaggregation-mode": {"null": _DEFAULT, "*": Equivalent("role")},
    "rope-scaling": Equivalent("json-model-override-args.rope_scaling"),
    "rope-theta": Equivalent("json-model-override-args.rope_theta"),
    "hf-chat-template-name": Equivalent("chat-template"),
    "generation-config": {
        "auto": Equivalent("sampling-defaults", "model"),
        "vllm": Equivalent("sampling-defaults", "openai"),
        "*": _SAMPLING,
    },
    "scheduling-policy": {
        "fcfs": Equivalent("schedule-policy", "fcfs"),
        "*": Unsupported("Use --enable-priority-scheduling, where a higher `priority` goes first."),
    },
    # vLLM's `--speculative-config` is split into a flag `--speculative-config-KEY` for each key.
    # The first two patterns only say that the whole flag takes one value, and is for workers.
    "speculative-config speculative-config.* speculative-config-method speculative-algo": (
        Equivalent("speculative-algorithm")
    ),
    "speculative-config-model speculative-model speculative-draft-model speculative-draft": (
        Equivalent("speculative-draft-model-path")
    ),
    "speculative-config-revision": Equivalent("speculative-draft-model-revision"),
    "*num-speculative-tokens": Equivalent("speculative-num-draft-tokens"),
    # Flags that are accepted with some values.
    "speculative-eagle-topk": {"1": _DEFAULT, "*": Ignored("Baton drafts chains, and no trees.")},
    "speculative-accept-threshold-*": {"1 1.0": _DEFAULT, "*": _EXACT_DRAFTS},
    "speculative-config-rejection-sample-method": {"synthetic": _EXACT_DRAFTS, "*": _DRAFTING},
    "speculative-config-synthetic-*": _EXACT_DRAFTS,
    "pipeline-parallel-size pp-size pp *-context-parallel-size dcp-size attn-cp-size": {
        "1": _DEFAULT,
        "*": _NO_SPLIT,
    },
    "task runner convert": {"auto generate none": _DEFAULT, "*": _ONLY_GENERATES},
    "distributed-executor-backend data-parallel-backend": {"mp uni": _DEFAULT, "*": _NODES},
    "node-rank": {"0": _DEFAULT, "*": _NODES},
    "dp-size dp nnodes": {"1": _DEFAULT},  # for a router
    "disaggregate": {"always auto": Ignored("Routers decide this for workers.")},
    "enable-metrics": {
        "true": _DEFAULT,
        "false": Unsupported("Every process serves `/metrics`. Remove it."),
    },
    "enable-auto-tool-choice": {
        "true": _DEFAULT,
        "false": Unsupported("A request's `tool_choice` may always be `auto`. Remove it."),
    },
    # Flags that have no equivalent. They are accepted when they are switched off.
    "speculative-*parallel-drafting decoupled-spec-* uno-*": Unsupported(
        "Baton drafts one token at a time, in the worker. Remove it: the answers stay the same."
    ),
    "enable-lora* lora-* max-lora* max-*-loras": Unsupported(
        "Baton serves no LoRA adapters. Merge the adapter into the checkpoint."
    ),
    "is-embedding pooler-config enable-multimodal enable-return-*": _ONLY_GENERATES,
    "enable-prefill-cp enable-*-context-parallel cp-strategy *-cp-mode": _NO_SPLIT,
    "enable-eplb eplb-* ep-num-redundant-experts num-redundant-experts": Unsupported(
        "Baton does not rebalance experts. Remove it: the answers stay the same."
    ),
    "dist-init-addr nccl-init-addr master-addr master-port headless data-parallel-*": _NODES,
    "kv-transfer-config disaggregation-*": Unsupported(
        "Remove it. `baton serve --prefill N --decode M` starts both roles, the router pairs "
        "them, and --transport chooses how KV travels."
    ),
    "num-gpu-blocks-override kv-cache-memory*": _NO_POOL_SIZE,
    "kv-offloading-* hicache-size enable-lmcache": Unsupported(
        "Use --enable-hierarchical-cache, and size it with --hicache-ratio."
    ),
    "hicache-storage-backend*": Unsupported(
        "Give --hicache-storage a URL: file:///folder or redis://host:port/db."
    ),
    "cpu-offload-gb offload-* kt-*": Unsupported(
        "Baton keeps all weights on the device. Use more GPUs, or --quantization."
    ),
    "torchao-config modelopt-quant quantize-and-serve": Unsupported(
        "Use --quantization fp8, int8 or int4."
    ),
    "calculate-kv-scales quantization-param-path": Unsupported(
        "Baton reads KV scales from the checkpoint. Remove it."
    ),
    "override-generation-config preferred-sampling-params": _SAMPLING,
    "tokenizer tokenizer-path tokenizer-revision hf-config-path skip-tokenizer-init": Unsupported(
        "Baton uses the tokenizer and the config in the model's own folder. Remove it, or put "
        "those files there."
    ),
    "download-dir": Unsupported("Set the variable HF_HUB_CACHE to that folder."),
    "hf-token": Unsupported("Set the variable HF_TOKEN."),
    "ssl-* enable-ssl-refresh root-path fastapi-root-path middleware uds": Unsupported(
        "Baton serves plain HTTP on a port. Remove it, and put a proxy in front."
    ),
    "logits-processor* enable-custom-logit-processor tool-server": Unsupported(
        "Baton runs no plug-ins and no tools. Remove it, and do that work in the client."
    ),
    "enable-deterministic-inference enable-fp32-lm-head": Unsupported(
        "Remove it. A request's `seed` repeats its output except at near ties, which --dtype "
        "float32 makes rarer."
    ),
    "allow-auto-truncate": Unsupported("Baton refuses a prompt that is too long. Remove it."),
    "enable-sleep-mode enable-memory-saver": Unsupported(
        "A worker keeps its memory until it stops. Remove it."
    ),
    "otlp-* enable-trace kv-events-config": Unsupported(
        "Baton exports only `/metrics` and logs. Remove it."
    ),
    # Flags that change no answer.
    "speculative-*adaptive* speculative-*-by-batch-size speculative-*-per-batch-size": Ignored(
        "Baton chooses the number of drafts in each step."
    ),
    "speculative-ngram-* *prompt-lookup-m?? speculative-config-suffix-decoding-* "
    "speculative-*backend speculative-config-quantization speculative-*tensor-parallel-size "
    "speculative-*max-model-len speculative-*token-tree speculative-*load-* speculative-token-map "
    "speculative-attention-mode speculative-draft-kv-cache-dtype speculative-draft-window-size "
    "speculative-dflash-* speculative-dspark-* speculative-skip-* speculative-use-* "
    "speculative-config-use-* speculative-config-disable-* speculative-config-enforce-eager "
    "speculative-config-code-revision speculative-config-draft-sample-method "
    "enable-multi-layer-eagle": _DRAFTING,
    "enable-chunked-prefill enable-mixed-chunk async-scheduling enable-cache-report "
    "enable-prompt-tokens-details enable-request-id-headers enable-streaming-session "
    "enable-session-radix-cache constrained-json-disable-any-whitespace": _DEFAULT,
    "trust-remote* tokenizer-mode config-format model-impl model-loader-extra-config "
    "safetensors-load-strategy weight-loader-* enable-ep-weight-filter ignore-patterns "
    "use-tqdm-on-load skip-server-warmup warmups pre-warm-nccl": _LOADING,
    "*-attention-backend *-gemm-backend moe-backend moe-runner-backend dsa-*-backend nsa-*-backend "
    "linear-*backend mamba-backend gdn-prefill-backend sampling-backend all2all-backend "
    "attention-config kernel-config additional-config compilation-config optimization-level "
    "performance-mode *cuda-graph* *cudagraph* *torch-compile* max-seq-len-to-capture "
    "*flashinfer* *-fusion enable-fused-* triton-attention-* disable-cascade-attn deepep-* "
    "disable-custom-all-reduce disable-nccl-for-dp-synchronization enable-nccl-nvls "
    "enable-*symm-mem enable-p2p-check enable-dp-lm-head moe-dense-tp-size enable-dbo dbo-* "
    "enable-*-batch-overlap tbo-* dsv4-*-backend *-fusion-in-* *layernorm-sp* enable-mscclpp "
    "enable-attn-tp-input-scattered disable-attn-tp-gather enable-dp-attention-local-* "
    "ep-dispatch-algorithm enable-linear-replayssm* enable-dsa-fused-indexer": _KERNELS,
    "mamba-ssm-dtype mamba-*cache-dtype": Ignored(
        "Baton does not lower the precision of recurrent states."
    ),
    "swap-space max-prefill-tokens prefill-max-requests long-prefill-token-threshold "
    "max-*partial-prefills schedule-conservativeness scheduler-recv-interval "
    "num-continuous-decode-steps num-scheduler-steps disable-overlap-schedule stream-interval "
    "load-balance-method disable-chunked-prefix-cache prefix-caching-hash-algo "
    "disable-hybrid-* swa-full-tokens-ratio max-mamba-cache-size mamba-*-strategy "
    "mamba-cache-mode mamba-track-interval hicache-io-backend hicache-mem-layout "
    "hicache-storage-prefetch-policy api-server-count *tokenizer-worker-num sleep-on-idle "
    "dist-timeout nccl-port *prefill-delayer* prefill-decode-interval* enable-dynamic-chunking "
    "num-reserved-decode-tokens mamba-max-states-per-path hybrid-cache-checkpoints-level "
    "*tokenizer-batch-* enable-dynamic-batch-tokenizer numa-node gc-*": _SCHEDULER,
    "grammar-backend guided-decoding-backend structured-outputs-config": Ignored(
        "Grammars are enforced with llguidance."
    ),
    "enable-reasoning chat-template-content-format *-parser-plugin": Ignored(
        "Baton has its own parsers, and finds the formats in the chat template."
    ),
    "language-model-only disable-multimodal limit-mm-* mm-* *-mm-* allowed-local-media-path* "
    "media-io-kwargs video-pruning-rate image-processor-backend": Ignored(
        "Baton serves text only."
    ),
    "seed random-seed": Ignored("Only a request's own `seed` makes its output repeatable."),
    "*log-requests* disable-log-stats uvicorn-* disable-uvicorn-* log-level-http max-log-len "
    "decode-log-interval show-time-cost collect-tokens-histogram enable-metrics-*": Ignored(
        "--log-level and --log-format decide what is logged."
    ),
}

# The engines' values for Baton's own settings. A string is Baton's name for the same value.
VALUES: dict[str, dict[str, str | Ignored]] = {
    "dtype": {"half fp16": "float16", "bf16": "bfloat16", "float fp32": "float32"},
    "kv-cache-dtype": {"fp8 fp8_ds_mla": "fp8_e4m3", "bf16 bfloat16 float16": "auto"},
    "indexer-cache-dtype": {"fp8_e4m3": "fp8", "mxfp4 fp4_e2m1": "fp4", "bf16 bfloat16": "auto"},
    "quantization": {
        " ".join(CHECKPOINT_FORMATS): Ignored("The weights load as the checkpoint declares them.")
    },
    "load-format": {"*safetensors hf mistral runai_streamer instanttensor": _LOADING},
    "attention-backend": {
        "triton_attn": "triton",
        "fa3 fa4 flash* trtllm* cutlass* *_mla* dsa nsa dsv4 aiter rocm_* torch_* intel_* "
        "flex_attention xformers": _KERNELS,
    },
    "context-length": {"auto -1": _DEFAULT},
    "chunked-prefill-size": {"-1": _SCHEDULER},
    "schedule-policy": {"dfs-weight lof random": _SCHEDULER},
    "speculative-algorithm": {
        "ngram_gpu suffix": "NGRAM",
        "draft_model": "STANDALONE",
        "mtp *_mtp": "NEXTN",
    },
    "reasoning-parser": {"nano_v3 super_v3": "nemotron_v3"},
    "log-level": {"warn": "warning", "critical": "error"},
}


def matches(word: str, key: str) -> bool:
    """Whether `word` is one of the flags or values that a key of these tables lists."""
    return any(fnmatchcase(word, pattern) for pattern in key.split())


def look_up(word: str, table: dict[str, T]) -> T | None:
    """Returns the entry of the first key that matches `word`."""
    return next((entry for key, entry in table.items() if matches(word, key)), None)
