"""Generates the chart's Grafana dashboards; with --check, fails if they are stale.

The overview reads only routers, and the other dashboard only workers.
"""

from pathlib import Path

from generated import write_or_check
from grafana import Panel, render

FOLDER = Path(__file__).resolve().parent.parent / "deploy" / "helm" / "baton" / "dashboards"
PROCESS = "namespace, job, instance"


def series(name: str, *matchers: str) -> str:
    matchers = 'namespace=~"$namespace"', 'job=~"$job"', *matchers
    return f"{name if name.startswith('process_') else 'baton_' + name}{{{', '.join(matchers)}}}"


def rate(name: str, *matchers: str) -> str:
    return f"rate({series(name, *matchers)}[$__rate_interval])"


def total(values: str, by: str = "") -> str:
    return f"sum by ({by}) ({values})" if by else f"sum({values})"


def percentile(n: int, name: str, by: str = "") -> str:
    buckets = total(rate(f"{name}_seconds_bucket"), f"le, {by}" if by else "le")
    return f"histogram_quantile({n / 100}, {buckets})"


def percentiles(name: str, target: str = "") -> dict[str, str]:
    lines = {f"p{n}": percentile(n, name) for n in (50, 90, 99)}
    aim = series("target_seconds", f'latency="{target}"')
    return lines | ({"target": f"max({aim})"} if target else {})


def once(values: str, by: str) -> str:
    """Counts each series once, for metrics that every router of a cluster reports alike."""
    return total(f"max by (namespace, job, {by}) ({values})", by)


def of_routers(values: str) -> str:
    """Keeps only the routers' series, for metrics that workers also export."""
    return f"{values} and on ({PROCESS}) {series('router_info')}"


def of_workers(values: str) -> str:
    """Adds each worker's role. `topk` keeps the join unique while an address is being reused."""
    roles = f"topk by ({PROCESS}) (1, {series('worker_info')})"
    return f"({values}) * on ({PROCESS}) group_left (role) {roles}"


def each_worker(values: str, suffix: str = "") -> dict[str, str]:
    return {f"{{{{role}}}} {{{{instance}}}} {suffix}".strip(): of_workers(values)}


def all_workers(values: str, by: str = "") -> str:
    return total(of_workers(values), by)


def met(target: str) -> str:
    """Returns a query for the share of tokens that met a target, from exact counts."""
    hits, misses = (
        total(rate(f"target_{name}_total", f'latency="{target}"')) for name in ("met", "misses")
    )
    return f"{hits} / ({hits} + {misses})"


def step_cost(per: str) -> str:
    return series("step_cost_seconds", f'per="{per}"')


def role_pool(role: str) -> Panel:
    pools = series("role_kv_tokens", f'role=~"{role}|unified"')
    return Panel(
        f"KV pools for {role}",
        "The sum over this role's and unified workers. Cached tokens are evicted when needed.",
        "short",
        {"{{state}}": total(once(pools, "role, state"), "state")},
        "stacked",
    )


def role_queue(role: str) -> Panel:
    requests = series("role_requests", f'role=~"{role}|unified"')
    return Panel(
        f"Requests in {role}",
        "A queued request waits for pages or for its turn. Unified workers count on both sides.",
        "short",
        {"{{role}} {{state}}": once(requests, "role, state")},
    )


TTFT, ITL = "time_to_first_token", "inter_token_latency"
PROMPTS, CACHED = total(rate("prompt_tokens_total")), total(rate("cached_tokens_total"))
ANSWERS, TOKENS = total(rate("requests_total")), total(rate("generation_tokens_total"))
TIERS = total(rate("cache_hit_tokens_total"), "tier")
RESULTS = rate("target_requests_total")
GOODPUT = total(rate("target_requests_total", 'result="met"'))
READY = once(series("workers", 'state="ready"'), "role")
PART_SECONDS, PART_COUNT = (
    total(rate(f"first_token_part_seconds_{each}"), "part") for each in ("sum", "count")
)
LANE_BYTES, LANE_SECONDS = (
    total(rate(f"kv_lane_{each}_total"), "kind") for each in ("bytes", "seconds")
)
HITS, MISSES = rate("hisparse_hits_total"), rate("hisparse_misses_total")

OVERVIEW = {
    "Now": [
        [
            Panel(
                "Ready workers", "Ready workers, by role.", "short", {"{{role}}": READY}, "number"
            ),
            Panel(
                "Requests finished",
                "Responses that end per second, with any outcome.",
                "reqps",
                {"answers": ANSWERS},
                "number",
            ),
            Panel(
                "Tokens a second",
                "Output tokens per second.",
                "short",
                {"tokens": TOKENS},
                "number",
            ),
            Panel(
                "Met both targets",
                "The share of requests whose first token and mean gap were within the targets.",
                "percentunit",
                {"requests": f"{GOODPUT} / {total(RESULTS)}"},
                "number",
            ),
            Panel(
                "Goodput",
                "Requests per second that met both targets.",
                "reqps",
                {"goodput": GOODPUT},
                "number",
            ),
            Panel(
                "TTFT", "The 90th percentile of TTFT.", "s", {"p90": percentile(90, TTFT)}, "number"
            ),
            Panel(
                "ITL", "The 90th percentile of ITL.", "s", {"p90": percentile(90, ITL)}, "number"
            ),
            Panel(
                "Cache hits",
                "The share of prompt tokens that were not computed.",
                "percentunit",
                {"hits": f"{CACHED} / {PROMPTS}"},
                "number",
            ),
        ]
    ],
    "Targets": [
        [
            Panel(
                "Targets met",
                "Exact shares. A request meets the gap target if its mean gap does. The alerts "
                "fire below 90%.",
                "percentunit",
                {
                    "first tokens": met("ttft"),
                    "gaps": met("itl"),
                    "requests, both targets": f"{GOODPUT} / {total(RESULTS)}",
                },
            ),
            Panel(
                "Requests by the targets they met",
                "met is the goodput. An aborted request is judged by how long its client waited.",
                "reqps",
                {"{{result}}": total(RESULTS, "result")},
                "stacked",
            ),
            Panel(
                "Prompt tokens computed, a second",
                "By the role of their worker. With --disaggregate auto, decode workers take "
                "prompts when that beats the prefill queue.",
                "short",
                {"{{role}}": total(rate("computed_prompt_tokens_total"), "role")},
                "stacked",
            ),
            Panel(
                "Takeovers, a minute",
                "Prompts that were queued for prefill until a decode worker took them. A steady "
                "rate means that the prefill workers are behind.",
                "short",
                {"prompts": f"60 * {total(rate('takeovers_total'))}"},
            ),
        ]
    ],
    "Latency": [
        [
            Panel(
                "Time to first token",
                "From a request's arrival at the router. The target is --ttft-target.",
                "s",
                percentiles(TTFT, "ttft"),
            ),
            Panel(
                "Parts of TTFT, mean",
                "The parts add up to the TTFT. router: templates, tokenizing and grammars. queued: "
                "until prefill has pages. The KV transfer comes after the first token.",
                "s",
                {"{{part}}": f"{PART_SECONDS} / {PART_COUNT}"},
                "stacked",
            ),
            Panel(
                "Parts of TTFT, p99",
                "Which part makes the slowest requests slow.",
                "s",
                {"{{part}}": percentile(99, "first_token_part", "part")},
            ),
        ],
        [
            Panel(
                "Inter-token latency",
                "Tokens that arrive together share their gap. The target is --itl-target.",
                "s",
                percentiles(ITL, "itl"),
            ),
            Panel(
                "End-to-end latency",
                "From arrival to the last token.",
                "s",
                percentiles("e2e_request_latency"),
            ),
        ],
    ],
    "KV transfer": [
        [
            Panel(
                "Transfer time",
                "Gathering, reading and scattering one request's KV.",
                "s",
                percentiles("kv_transfer"),
            ),
            Panel(
                "Wait for the handoff",
                "From the first token until decode had the KV, with any wait for its pages. "
                "The client sees it before the second token.",
                "s",
                percentiles("handoff_wait"),
            ),
        ],
        [
            Panel(
                "Bytes by lane",
                "Each lane as UCX names it.",
                "Bps",
                {
                    "{{transport}}: {{lane}}": total(
                        rate("kv_transfer_bytes_total"), "transport, lane"
                    )
                },
                "stacked",
            ),
            Panel(
                "Speed by kind of lane",
                "Bytes divided by the time spent moving them. Short prompts lower it.",
                "Bps",
                {"{{kind}}": f"{LANE_BYTES} / ({LANE_SECONDS} > 0)"},
            ),
            Panel(
                "Tokens handed off, a second",
                "Decode recomputes the tokens whose KV did not arrive.",
                "short",
                {
                    "moved": total(rate("kv_transfer_tokens_total")),
                    "recomputed": total(of_routers(rate("kv_recomputed_tokens_total"))),
                },
            ),
        ],
    ],
    "Cache": [
        [
            Panel(
                "Hits by tier",
                "The share of prompt tokens that each cache tier held when the request arrived.",
                "percentunit",
                {"{{tier}}": f"{TIERS} / scalar({PROMPTS})"},
                "stacked",
            ),
            role_pool("prefill"),
            role_pool("decode"),
        ]
    ],
    "Load": [
        [
            role_queue("prefill"),
            role_queue("decode"),
            Panel(
                "Tokens a second",
                "A prompt is counted when its request ends.",
                "short",
                {
                    "in prompts": PROMPTS,
                    "of those, computed": f"{PROMPTS} - {CACHED}",
                    "in answers": TOKENS,
                },
            ),
        ],
        [
            Panel(
                "Requests by finish reason",
                "abort means that the client disconnected, or asked to abort the request.",
                "reqps",
                {"{{outcome}}": total(rate("requests_total"), "outcome")},
                "stacked",
            ),
            Panel(
                "Requests in progress",
                "The responses that each router is generating.",
                "short",
                {"{{instance}}": series("active_requests")},
                "stacked",
            ),
            Panel(
                "Routers' CPU",
                "A router's event loop has one core. Add a router before it is used up.",
                "percentunit",
                {"{{instance}}": of_routers(rate("process_cpu_seconds_total"))},
            ),
        ],
    ],
    "Failures": [
        [
            Panel(
                "Workers",
                "The workers that the routers are connected to. Loading workers are not shown.",
                "short",
                {"{{role}} {{state}}": f"{once(series('workers'), 'role, state')} > 0"},
                "stacked",
            ),
            Panel(
                "Failovers, a minute",
                "A worker is lost if it leaves undrained. A request is counted when it moves.",
                "short",
                {
                    "requests moved": f"60 * {total(rate('migrations_total'))}",
                    "{{role}} workers lost": f"60 * {once(rate('workers_lost_total'), 'role')}",
                },
            ),
            Panel(
                "Errors",
                "Errors that were sent to clients, over HTTP or gRPC.",
                "reqps",
                {"{{status}} {{code}}": total(rate("request_errors_total"), "status, code")},
            ),
        ]
    ],
}

POOL = f"sum without (state) ({series('kv_tokens')})"
BUFFERS = f"sum without (state) ({series('hisparse_buffers')})"
IN_USE = 'state="in_use"'
ACCEPTED = rate("spec_accepted_tokens_total")
ROUTED = rate("expert_tokens_total")


def skew(among: str) -> str:
    """Returns a query for each worker's largest load divided by its mean, by rank or by expert."""
    loads = total(ROUTED, f"{PROCESS}, {among}")
    return f"max by ({PROCESS}) ({loads}) / (avg by ({PROCESS}) ({loads}) > 0)"


WORKERS = {
    "Scheduling": [
        [
            Panel(
                "Workers by state",
                "The workers that Prometheus scrapes, even if no router is connected to them.",
                "short",
                {"{{role}} {{state}}": all_workers(series("worker_state"), "role, state") + " > 0"},
                "stacked",
            ),
            Panel(
                "Running",
                "Requests that have pages. On prefill, this includes those held for a handoff.",
                "short",
                each_worker(series("running_requests")),
            ),
            Panel(
                "Queued",
                "Requests that wait for pages, or for their turn.",
                "short",
                each_worker(series("queued_requests")),
            ),
        ],
        [
            Panel(
                "Busy",
                "The share of the time in which a step was running.",
                "percentunit",
                each_worker(rate("step_seconds_total")),
            ),
            Panel(
                "Time of a step",
                "The mean step time. On decode, inter-token latency cannot be lower than this.",
                "s",
                each_worker(f"{rate('step_seconds_total')} / {rate('steps_total')}"),
            ),
            Panel(
                "Tokens in a step",
                "The mean number of tokens in a step. On decode, this is the batch size.",
                "short",
                each_worker(f"{rate('step_tokens_total')} / {rate('steps_total')}"),
            ),
        ],
    ],
    "Fitted step costs": [
        [
            Panel(
                "Cost of an empty step",
                "Reading the weights. A worker cannot meet an --itl-target below this.",
                "s",
                each_worker(step_cost("step")),
            ),
            Panel(
                "Cost of a token",
                "What each token adds to a step, apart from attention. It sets the chunks' size.",
                "s",
                each_worker(step_cost("token")),
            ),
            Panel(
                "Cost of 1,000 tokens of context",
                "What a decoding request's context adds to each step.",
                "s",
                each_worker(
                    f"1000 * ({step_cost('context_token')} "
                    f"+ ignoring (per) {step_cost('attention_pair')})"
                ),
            ),
        ]
    ],
    "Pools": [
        [
            Panel(
                "KV pool in use",
                "The share that running requests and sessions hold. The rest is cached or free.",
                "percentunit",
                each_worker(f"{series('kv_tokens', IN_USE)} / ignoring (state) {POOL}"),
            ),
            Panel(
                "Preemptions, a minute",
                "Requests that gave their pages back because the pool was full.",
                "short",
                each_worker(f"60 * {rate('preemptions_total')}"),
            ),
            Panel(
                "Host memory",
                "Rank 0's resident memory, including shared weights and the host tier.",
                "bytes",
                each_worker(series("process_resident_memory_bytes")),
            ),
        ]
    ],
    "Staging and transfers": [
        [
            Panel(
                "Staging buffers in use",
                "The share of staging buffers in use when scraped. A full ring delays handoffs.",
                "percentunit",
                each_worker(f"{series('staging_slots_in_use')} / {series('staging_slots')}"),
            ),
            Panel(
                "Staging buffers quarantined",
                "Staging buffers that an abandoned remote read may still be using.",
                "short",
                each_worker(series("staging_slots_quarantined")),
            ),
            Panel(
                "KV pulled",
                "Handoffs, and prefixes fetched from peers.",
                "Bps",
                each_worker(rate("kv_pulled_bytes_total")),
            ),
            Panel(
                "Transfer faults, a minute",
                "KV that is damaged or does not arrive is recomputed.",
                "short",
                {
                    "tokens recomputed": f"60 * {all_workers(rate('kv_recomputed_tokens_total'))}",
                    "wrong checksums": f"60 * {all_workers(rate('kv_checksum_failures_total'))}",
                },
            ),
        ]
    ],
    "Tiers (--enable-hierarchical-cache)": [
        [
            Panel(
                "Host tier filled",
                "The share of the host tier that holds KV. It is normal for it to be full.",
                "percentunit",
                each_worker(f"{series('host_cached_tokens')} / {series('host_tokens')}"),
            ),
            Panel(
                "Tokens between tiers, a second",
                "Tokens copied between cache tiers, summed over all workers.",
                "short",
                {
                    "device to host": total(rate("host_stored_tokens_total")),
                    "host to device": total(rate("host_loaded_tokens_total")),
                    "storage to host": total(rate("storage_read_tokens_total")),
                },
            ),
            Panel(
                "Written to storage",
                "Bytes written to the storage tier, which --hicache-storage enables.",
                "Bps",
                each_worker(rate("storage_written_bytes_total")),
            ),
            Panel(
                "Storage faults, a minute",
                "Failed storage operations. Each was treated as a cache miss.",
                "short",
                {"{{kind}}": f"60 * {total(rate('storage_faults_total'), 'kind')}"},
            ),
        ]
    ],
    "Speculative decoding (--speculative-algorithm)": [
        [
            Panel(
                "Accepted length",
                "The output tokens that a request gets from one decode step. It is 1 without "
                "drafts, as in a large batch.",
                "short",
                each_worker(f"1 + {ACCEPTED} / ({rate('spec_decode_spans_total')} > 0)"),
            ),
            Panel(
                "Acceptance rate",
                "The share of the verified drafts that were accepted.",
                "percentunit",
                each_worker(f"{ACCEPTED} / ({rate('spec_draft_tokens_total')} > 0)"),
            ),
            Panel(
                "Time in the draft model",
                "The share of the time in which a draft model samples drafts. N-grams have none.",
                "percentunit",
                each_worker(rate("spec_draft_model_seconds_total")),
            ),
        ]
    ],
    "HiSparse (--enable-hisparse)": [
        [
            Panel(
                "Hot buffer hits",
                "The share of wanted rows that were on the device. A larger "
                "device_buffer_size raises it.",
                "percentunit",
                each_worker(f"{HITS} / ({HITS} + {MISSES} > 0)"),
            ),
            Panel(
                "Swapped in",
                "Bytes copied from the host pool for rows that a hot buffer lacked.",
                "Bps",
                each_worker(rate("hisparse_swapped_bytes_total")),
            ),
            Panel(
                "Hot buffers in use",
                "Each running request needs a hot buffer, so their number limits the batch size.",
                "percentunit",
                each_worker(f"{series('hisparse_buffers', IN_USE)} / ignoring (state) {BUFFERS}"),
            ),
        ]
    ],
    "Experts (--decode-ep, --prefill-ep)": [
        [
            Panel(
                "Routed tokens a second",
                "Tokens routed to each rank's experts, summed over all layers.",
                "short",
                each_worker(total(ROUTED, f"{PROCESS}, rank"), "rank {{rank}}"),
            ),
            Panel(
                "Skew among ranks",
                "The busiest rank's load divided by the mean. Every step waits for that rank.",
                "short",
                each_worker(skew("rank")),
            ),
            Panel(
                "Skew among experts",
                "The busiest expert's load divided by the mean, summed over layers by expert id.",
                "short",
                each_worker(skew("expert")),
            ),
        ]
    ],
}


def generate() -> dict[Path, str]:
    return {
        FOLDER / f"{uid}.json": render(uid, title, marker, rows)
        for uid, title, marker, rows in (
            ("baton-overview", "Baton / Overview", "baton_router_info", OVERVIEW),
            ("baton-workers", "Baton / Workers", "baton_worker_info", WORKERS),
        )
    }


if __name__ == "__main__":
    write_or_check(generate(), "dashboards")
