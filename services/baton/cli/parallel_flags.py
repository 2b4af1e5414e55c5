"""Converts the flags with which SGLang and vLLM describe a layout into Baton's parallel sizes."""

from collections.abc import Iterator
from dataclasses import replace

from baton.cli.arguments import Argument
from baton.cli.options import SettingOption

PARALLEL_OPTIONS = (
    SettingOption(
        "enable_expert_parallel", "Sets `--ep-size` to the number of ranks.", kind="boolean"
    ),
    SettingOption(
        "attn_dp_size",
        "Divides the `--tp-size` ranks into this many DP groups, which share the experts, "
        "`--max-running-requests` and `--chunked-prefill-size`.",
        kind="integer",
    ),
    SettingOption(
        "enable_dp_attention", "Gives `--dp-size` the meaning of `--attn-dp-size`.", kind="boolean"
    ),
)


def convert_parallel_flags(given: dict[str, Argument]) -> Iterator[str]:
    """Replaces the `PARALLEL_OPTIONS` in `given` by Baton's sizes, and yields notes for the log.

    A size that is not a number is left for the settings to refuse.
    """

    def size(name: str, default: int = 1) -> int:
        text = given[name].text if name in given else ""
        return int(text) if text.isdecimal() and len(text) < 10 and int(text) else default

    def assign(name: str, value: int, cause: Argument) -> None:
        given[name] = Argument(name, str(value), cause.source)

    def pop_switch(name: str) -> Argument | None:
        switch = given.pop(name, None)
        return switch if switch and switch.boolean else None

    experts, attention = pop_switch("enable_expert_parallel"), pop_switch("enable_dp_attention")
    if groups := given.pop("attn_dp_size", None):
        given["dp_size"] = replace(groups, name="dp_size")
    tp_size, dp_size = size("tp_size"), size("dp_size")
    # SGLang's TP size counts the ranks of all groups. Sizes that it would refuse are Baton's own.
    is_total = tp_size % dp_size == 0 and size("ep_size") <= tp_size
    if (cause := groups or attention) and dp_size > 1 and is_total:
        assign("tp_size", tp_size // dp_size, cause)
        for name in given.keys() & {"max_running_requests", "chunked_prefill_size"}:
            if total := size(name, 0):
                assign(name, max(1, total // dp_size), given[name])
        experts = experts or cause  # SGLang never gives each group its own copy of the experts.
        yield f"{cause.source} divides {tp_size} ranks into {dp_size} DP groups, as in SGLang"
    if experts and "ep_size" not in given:
        assign("ep_size", size("tp_size") * dp_size, experts)
        for role in ("prefill", "decode"):
            if given.keys() & {f"{role}_tp", f"{role}_dp"} and f"{role}_ep" not in given:
                ranks = size(f"{role}_tp", size("tp_size")) * size(f"{role}_dp", dp_size)
                assign(f"{role}_ep", ranks, experts)
