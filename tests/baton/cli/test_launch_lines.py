"""Launch lines like those of SGLang's cookbook and vLLM's recipes, under Baton's name."""

import json
import shlex

import pytest

from baton.cli import compat_flags
from baton.cli.resolver import SettingsResolver
from baton.cluster.process_settings import with_default_workers
from baton_common.errors import StartupError
from baton_common.settings import RouterSettings, ServeSettings, WorkerSettings
from tests.support.cluster import run_baton

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
TOOLS = "--enable-auto-tool-choice --tool-call-parser"
DEP8 = {"dp_size": 8, "ep_size": 8}
FP8_KV = {"kv_cache_dtype": "fp8_e4m3"}
STEPS = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"


def drafter(algorithm, num_tokens=16, path=None, revision=None):
    names = "algorithm", "num_draft_tokens", "draft_model_path", "draft_model_revision"
    values = algorithm, num_tokens, path, revision
    return {f"speculative_{name}": value for name, value in zip(names, values, strict=True)}


def speculative_config(**keys):
    return f"m --speculative-config '{json.dumps(keys)}'"


# Each line has the settings in which it differs from `baton serve m`.
WORKING = {
    # vLLM
    "m --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3": {
        "tp_size": 8, "context_length": 262144, "reasoning_parser": "qwen3"},
    "m -dp 8 --enable-expert-parallel --language-model-only --enable-prefix-caching": DEP8,
    "m -dp 8 -ep --mm-encoder-tp-mode data --mm-processor-cache-type shm": DEP8,
    "m -tp 2 --data-parallel-size 4 --enable_expert_parallel --enable-ep-weight-filter": {
        "tp_size": 2, "dp_size": 4, "ep_size": 8},
    "m -tp=4 --no-enable-expert-parallel --no-enable-lora": {"tp_size": 4},
    f"m {TOOLS} minimax_m2 --reasoning-parser minimax_m2_append_think "
    """--compilation-config '{"cudagraph_mode": "PIECEWISE"}'""": {
        "tool_call_parser": "minimax_m2", "reasoning_parser": "minimax_m2_append_think"},
    "m --trust-remote-code --async-scheduling --kv-cache-dtype fp8 -tp 1": FP8_KV,
    "m --mamba-ssm-cache-dtype float32 --reasoning-parser-plugin p.py --reasoning-parser nano_v3": {
        "reasoning_parser": "nemotron_v3"},
    f"m --tokenizer_mode mistral --config_format mistral --load_format mistral {TOOLS} mistral": {
        "tool_call_parser": "mistral"},
    "m --kv-cache-dtype fp8 --block-size 256 --no-enable-flashinfer-autotune --tokenizer-mode "
    "deepseek_v4 --moe-backend deep_gemm_mega_moe --attention_config.use_fp4_indexer_cache=True":
        FP8_KV | {"page_size": 256, "indexer_cache_dtype": "fp4"},
    "m --enable-deepseek-v4-fp4-indexer": {"indexer_cache_dtype": "fp4"},
    """m -ac '{"backend": "FLASHMLA", "indexer_kv_dtype": "mxfp4"}'""": {
        "indexer_cache_dtype": "fp4"},
    """m --attention-config '{"use_fp4_indexer_cache": false}' --indexer-kv-cache-dtype fp8""": {
        "indexer_cache_dtype": "fp8"},
    "m --block-size=1 --attention-backend TRITON_MLA --decode-context-parallel-size 1 -O3": {
        "page_size": 1},
    "m --gpu-memory-utilization 0.92 --max-num-seqs 8 --max-model-len 130k": {
        "mem_fraction_static": 0.92, "max_running_requests": 8, "context_length": 130_000},
    "m --max-model-len 32K --max-num-batched-tokens 25.6k --enable-chunked-prefill": {
        "context_length": 32768, "chunked_prefill_size": 25_600},
    "m --max-model-len auto --swap-space 16 --cpu-offload-gb 0 --seed 1024 -pp 1": {},
    "m --max-model-len -1 --disable-log-requests --uvicorn-log-level warning": {},
    "m --no-enable-prefix-caching --compilation_config.pass_config.enable_noop true "
    "--compilation_config.custom_ops+=+quant_fp8,+rms_norm --cuda_graph_sizes 1 2 4": {
        "disable_radix_cache": True},
    "--model m --dtype half --enforce-eager -q awq_marlin --distributed-executor-backend mp": {
        "dtype": "float16", "disable_decode_cuda_graph": True},
    "m --quantization fp8 --generation-config vllm --attention-backend FLASHINFER": {
        "quantization": "fp8", "sampling_defaults": "openai", "attention_backend": "flashinfer"},
    """m --limit-mm-per-prompt '{"image": 0}' --limit-mm-per-prompt.video 0 --host 0.0.0.0""": {
        "host": "0.0.0.0"},
    f"m {TOOLS} glm47 --chat-template-content-format=string --served-model-name glm": {
        "tool_call_parser": "glm47", "served_model_name": "glm"},
    f"m {TOOLS} llama3_json --api-key first second --api-key -third": {
        "tool_call_parser": "llama3_json", "api_key": ("first", "second", "-third")},
    f"m --rope-scaling '{json.dumps(YARN)}' --rope-theta 1e6": {
        "json_model_override_args": {"rope_scaling": YARN, "rope_theta": 1e6}},
    "m --hf-overrides.rope_scaling.rope_type yarn --hf_overrides.rope_scaling.factor=4": {
        "json_model_override_args": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}},
    "m --default-chat-template-kwargs.enable_thinking=False": {
        "default_chat_template_kwargs": {"enable_thinking": False}},
    "--trust-remote-code m --port 8000": {"port": 8000},
    "--max-model-len 4096 m": {"context_length": 4096},
    speculative_config(method="qwen3_next_mtp", num_speculative_tokens=2): drafter("NEXTN", 2),
    speculative_config(method="ngram", num_speculative_tokens=5, prompt_lookup_max=4, model=None):
        drafter("NGRAM", 5),
    speculative_config(model="[ngram]", prompt_lookup_min=2): drafter("NGRAM"),
    speculative_config(method="suffix", suffix_decoding_max_spec_factor=2.0): drafter("NGRAM"),
    speculative_config(method="eagle3", model="d", revision="v2", draft_tensor_parallel_size=1):
        drafter("EAGLE3", 16, "d", "v2"),
    speculative_config(method="draft_model", model="d", parallel_drafting=False):
        drafter("STANDALONE", 16, "d"),
    "--speculative_config.method mtp m -sc.num_speculative_tokens=1": drafter("NEXTN", 1),
    "m --speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 4":
        drafter("NGRAM", 5),
    # SGLang
    f"--model m --speculative-algo EAGLE {STEPS} --speculative-adaptive": drafter("NEXTN", 3),
    f"--model m --speculative-algorithm NEXTN {STEPS} --speculative-draft-model-path m "
    "--speculative-attention-mode decode --speculative-moe-runner-backend triton":
        drafter("NEXTN", 3),
    "--model m --speculative-algorithm EAGLE --speculative-draft-model lmsys/DeepSeek-R1-NextN":
        drafter("NEXTN", 16, "lmsys/DeepSeek-R1-NextN"),
    "--model m --speculative-algorithm eagle3 --speculative-draft-model-path d "
    "--speculative-num-steps 5 --speculative-eagle-topk 8 --speculative-num-draft-tokens 128 "
    "--speculative-draft-model-revision v2 --speculative-accept-threshold-acc 1.0":
        drafter("EAGLE3", 5, "d", "v2"),
    "--model m --speculative-algorithm NGRAM --speculative-num-draft-tokens 12 "
    "--speculative-ngram-max-bfs-breadth 10": drafter("NGRAM", 12),
    "--model m --tp 8 --dp 8 --enable-dp-attention": DEP8,
    "--model-path m --tp 8 --attn-dp-size 4 --ep 8 --enable-dp-lm-head --moe-dense-tp-size 1": {
        "tp_size": 2, "dp_size": 4, "ep_size": 8},
    "--model m --tp 8 --attn-dp-size 8 --max-running-requests 512 --chunked-prefill-size 16384":
        DEP8 | {"max_running_requests": 64, "chunked_prefill_size": 2048},
    "--model m --tp 8 --moe-a2a-backend deepep --deepep-mode auto --enable-two-batch-overlap": {
        "tp_size": 8, "ep_size": 8},
    "--model-path m --dp 2 --tp 2 --enable-p2p-check": {"tp_size": 2, "dp_size": 2},
    "--model-path m --tp-size 4 --ep-size 4 --quantization modelopt_fp4 --attention-backend "
    "trtllm_mla --moe-runner-backend flashinfer_trtllm --enable-flashinfer-allreduce-fusion "
    "--enable-symm-mem --scheduler-recv-interval 10 --stream-interval 10": {
        "tp_size": 4, "ep_size": 4},
    "--model-path m --nsa-prefill-backend flashmla_auto --dsa-decode-backend trtllm --dist-timeout "
    "10000 --kv-cache-dtype fp8_e4m3 --cuda-graph-max-bs 32 --tool-call-parser auto": FP8_KV,
    "--model-path m --kv-cache-dtype bf16 --disable-cuda-graph --disable-overlap-schedule "
    "--disable-custom-all-reduce --random-seed 42 --chunked-prefill-size -1 --mem-frac 0.7": {
        "disable_decode_cuda_graph": True, "mem_fraction_static": 0.7},
    "--model-path m --mamba-radix-cache-strategy extra_buffer --max-mamba-cache-size 40 "
    "--linear-attn-backend triton --model-impl sglang --grammar-backend xgrammar": {},
    "--model-path m --enable-hicache --hicache-ratio 3 --hicache-io-backend kernel": {
        "enable_hierarchical_cache": True, "hicache_ratio": 3},
    f"--model-path m --json-model-override-args '{json.dumps({'rope_scaling': YARN})}'": {
        "json_model_override_args": {"rope_scaling": YARN}},
    # Baton's own sizes
    "m --tp 2 --attn-dp-size 2 --ep 4": {"tp_size": 2, "dp_size": 2, "ep_size": 4},
    "m --attn-dp-size 4": {"dp_size": 4},
    "m --prefill-tp 2 --decode-dp 4 --enable-expert-parallel": {
        "prefill_tp": 2, "decode_dp": 4, "prefill_ep": 2, "decode_ep": 4},
}  # fmt: skip

# Each line has what its one message must say.
REFUSED = {
    f"m --speculative-algorithm EAGLE --speculative-draft-model-path d {STEPS}": [
        "--speculative-algorithm EAGLE: Baton has no EAGLE-1 or EAGLE-2 heads. Use EAGLE3"],
    "m --speculative-algorithm DFLASH --speculative-dflash-block-size 16": [
        "--speculative-algorithm DFLASH: Baton has no such drafter"],
    "m --speculative-accept-threshold-single 0.5 --speculative-num-steps 0": [
        "-single: Baton accepts only drafts that", "--speculative-num-steps '0'"],
    "m --speculative-algorithm none --speculative-draft-model-path d": ["remove one of them"],
    "m --speculative-draft-model-revision v2": ["needs --speculative-draft-model-path"],
    "m --speculative-config {method:ngram}": ["--speculative-config takes a JSON object"],
    speculative_config(method="ngram", depth=3, model=["a"], rejection_sample_method="synthetic"): [
        "3 problems", "--speculative-config.depth is not", "--speculative-config.model takes a"],
    speculative_config(method="mtp") + " --speculative-algorithm NGRAM": [
        "--speculative-algorithm contradicts --speculative-config.method"],
    """m --speculative_config.method medusa -pp 2 --enable-lora --lora-modules a=b c=d""": [
        "3 problems", "--speculative_config.method medusa:", "-pp: Baton has no pipeline",
        "--enable-lora, --lora-modules: Baton serves no LoRA"],
    "m --kv-cache-dtype turboquant_k8v4 --download-dir /x --max-num-seqs 0 --frobnicate 3": [
        "4 problems", "HF_HUB_CACHE", "--frobnicate is not a setting", "'turboquant'",
        "--max-num-seqs '0'"],
    "--model m --tp 16 --nnodes 2 --node-rank 1 --dist-init-addr a:1": [
        "--node-rank, --dist-init-addr: To span nodes"],
    "--model m --disaggregation-mode prefill --disaggregation-transfer-backend nixl": [
        "Give --role to `baton worker`", "--disaggregation-transfer-backend: Remove it"],
    "m --task embed --ssl-keyfile k --override-generation-config {}": [
        "--task: Baton only generates", "--ssl-keyfile:", "--override-generation-config:"],
    "m --tp 8 --ep 2 --enable-eplb": ["--enable-eplb:", "EP size must be that number or 1"],
    "m --served-model-name a b --port": ["name takes a single value", "--port needs a value"],
    "m --max-model-len 8 --context-length 9": ["--context-length contradicts --max-model-len"],
    "m --enable-prefix-caching --disable-radix-cache": ["contradicts --enable-prefix-caching"],
    "m --rope-theta 1 --hf-overrides.rope_theta 2": ["contradicts --rope-theta"],
    "m --scheduling-policy priority -q gguf": ["a higher `priority` goes first", "-q 'gguf'"],
    "m --max-model-len 32kb --port.x 1": ["--max-model-len '32kb'", "--port.x takes a single"],
}  # fmt: skip


def resolve(line, settings=ServeSettings, environ=(), config=None):
    resolver = SettingsResolver(settings)
    resolver.merge(resolver.read_command_line(shlex.split(line)), dict(environ), config)
    return resolver.validate(settings), resolver.notes


def refusal(line, **options):
    with pytest.raises(StartupError) as raised:
        resolve(line, **options)
    return str(raised.value)


@pytest.mark.parametrize("line", WORKING)
def test_a_line_means_what_it_means_to_its_engine(line):
    assert dict(resolve(line)[0]) == dict(ServeSettings(model="m", **WORKING[line]))


@pytest.mark.parametrize("line", REFUSED)
def test_one_message_lists_everything_that_has_no_equivalent(line):
    message = refusal(line)
    assert [part for part in REFUSED[line] if part not in message] == [], message
    assert "Did you mean" not in message


def test_one_line_of_the_log_names_every_ignored_flag():
    _, (note,) = resolve("m --trust-remote-code --swap-space 4 --max-num-seqs 2 -q awq")
    assert all(flag in note for flag in ("--trust-remote-code", "--swap-space", "-q awq"))
    assert "--max-num-seqs" not in note


def test_the_command_logs_ignored_flags_and_reads_the_model_argument(tmp_path):
    result = run_baton("serve", tmp_path, "--port=0", "--trust_remote_code", "-tp", 1)
    assert "these settings change nothing: --trust_remote_code" in result.stderr
    assert f"Error: {tmp_path} has no config.json" in result.stderr


def test_a_config_file_and_variables_take_the_same_names(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text(
        "model: m\nkv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\n"
        "compilation-config: {pass_config: {eliminate_noops: true}}\nmax_num_batched_tokens: 8K\n"
        "enable-lora: false\nmax-model-len: 1k\nspeculative-config:\n"
        "hf-overrides:\n  text_config:\n    rope_parameters: {mrope_section: [1, 2], factor: 4.0}\n"
    )
    found, _ = resolve("--context-length 2k", environ={"BATON_MAX_NUM_SEQS": "3"}, config=config)
    rope = {"mrope_section": [1, 2], "factor": 4}
    expected = FP8_KV | {"disable_radix_cache": True, "chunked_prefill_size": 8192}
    expected |= {"context_length": 2000, "max_running_requests": 3}
    expected |= {"hf_overrides": {"text_config": {"rope_parameters": rope}}}
    assert dict(found) == dict(ServeSettings(model="m", **expected))


def test_the_speculative_config_may_be_in_a_file_or_a_variable_and_a_flag_overrides_it(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("speculative_config:\n  method: mtp\n  num-speculative-tokens: 2\n")
    environ = {"BATON_SPECULATIVE_CONFIG": '{"method": "mtp", "num_speculative_tokens": 2}'}
    for origin in ({"config": config}, {"environ": environ}):
        found, _ = resolve("m --speculative-num-draft-tokens 4", **origin)
        assert dict(found) == dict(ServeSettings(model="m", **drafter("NEXTN", 4)))
    assert resolve("m --discovery static://a:1", RouterSettings, environ)[0].model_path == "m"


def test_the_problems_of_a_file_join_those_of_the_flags(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("lora-modules: [{name: a}]\napi-key: [{a: b}]")
    message = refusal("m -pp 2", config=config)
    assert all(part in message for part in ("line 1: lora-modules:", "takes a list", "-pp:"))


def test_a_mapping_that_contains_itself_is_refused(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("hf-overrides: &a {b: *a}")
    assert "through an alias" in refusal("m", config=config)


def test_a_flag_of_another_command_names_that_command_and_its_variable_is_left_alone():
    router = {"settings": RouterSettings, "environ": {"BATON_MAX_NUM_SEQS": "3"}}
    assert resolve("m --discovery static://a:1", **router)[0].model_path == "m"
    message = refusal("m --discovery static://a:1 --max-num-seqs 3", **router)
    assert "Give --max-running-requests to `baton serve` or `baton worker`" in message
    assert resolve("m --disaggregation-mode decode", WorkerSettings)[0].role == "decode"


@pytest.mark.parametrize(
    "flag",
    ["--enable-radix-cache", "--prefill-pp", "--max-prefill", "--max-num-tokens", "--mode-x"],
)
def test_a_flag_that_only_resembles_a_setting_gets_no_hint(flag):
    assert "Did you mean" not in refusal(f"m {flag}")


@pytest.mark.parametrize("line", ["m --hf-token hunter2", "m --cluster-token a hunter2"])
def test_a_refusal_does_not_show_what_may_be_a_secret(line):
    assert "hunter2" not in refusal(line)


def test_every_equivalent_in_the_table_is_a_setting():
    for key, entry in compat_flags.FLAGS.items():
        for rule in entry.values() if isinstance(entry, dict) else [entry]:
            if isinstance(rule, compat_flags.Equivalent):
                command = WorkerSettings if rule.setting == "role" else ServeSettings
                assert SettingsResolver(command).read_command_line([f"--{rule.setting}=1"]), key


@pytest.mark.parametrize(
    ("line", "gpus", "counts"),
    [
        ("m --tp 8", 8, [0, 0, 1]),
        ("m -dp 4 --prefill-delay 0", 6, [0, 0, 1]),
        ("m --tp 4 --base-gpu-id 4", 8, [0, 0, 1]),
        ("m --tp 4", 8, [1, 1, 0]),
        ("m --tp 8", 0, [1, 1, 0]),
        ("m", 1, [1, 1, 0]),
        ("m --tp 8 --decode 1", 8, [1, 1, 0]),
        ("m --tp 8 --prefill-tp 4", 8, [1, 1, 0]),
    ],
)
def test_a_worker_that_needs_most_of_the_gpus_does_both_roles(line, gpus, counts):
    assert list(with_default_workers(resolve(line)[0], gpus).worker_counts.values()) == counts
