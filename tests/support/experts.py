"""Groups that share their experts, each with other work than the rest in every step."""

from baton.scheduler.plan import Plan
from baton_common.settings import WorkerSettings
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, random_tokens, step
from tests.support.ranks import on_ranks

MIXTURES = [
    *("qwen3_moe", "qwen3_5_moe_text", "granitemoehybrid"),
    *("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"),
    *("mixtral", "glm4_moe", "minimax_m2", "kimi_k2", "kimi_k25", "qwen3_vl_moe_text"),
    *("qwen3_next", "nemotron_h", "gemma4_text"),
    "gpt_oss",
]


def settings_of(model, **settings):
    small = {"max_total_tokens": 2048, "max_running_requests": 4, "staging_size_mb": 1}
    small |= {"device": "cpu", "cpu_threads": 1, "chunked_prefill_size": 64}
    return WorkerSettings(model_path=str(model), role="unified", **small | settings)


def check_uneven_groups(model, length=40, steps=9, judged=None, **settings):
    """Group g begins at step g, with g % 2 + 1 prompts in chunks, and some end early.

    transformers reads the checkpoint `judged`, if that is another.
    Returns the weights' ids, each rank's load, and the rows that all groups computed.
    """

    def work(loaded, group):
        prompts = [random_tokens(length + group + n, 9 * group + n) for n in range(group % 2 + 1)]
        requests = [ManualRequest(loaded, prompt, slot) for slot, prompt in enumerate(prompts)]
        for number in range(steps):
            if group <= number < steps - 2 * (group == 0):
                step(loaded, {each: each.span(length * 2 // 3) for each in requests})
            else:
                loaded.runner.launch(Plan())()
        loaded.runner.launch(Plan())()  # in which no group has rows
        return requests, loaded.weights_id, loaded.runner.expert_load()

    settings, oracle = settings_of(model, **settings), Oracle(judged or model)
    requests, ids, loads = zip(*on_ranks(settings, work), strict=True)
    for request in (request for rank in requests for request in rank):
        assert request.output
        request.assert_matches(oracle)
    computed = [request for group in requests[:: settings.tp_size] for request in group]
    return set(ids), loads, computed
