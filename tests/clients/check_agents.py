"""SDKs and agent frameworks run the tool loop of `agent_programs.py`, on a warm cache."""

import json
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from baton_common.checkpoint import locate_checkpoint
from tests.clients import agent_programs
from tests.support.cluster import Cluster

PYTHON = Path(__file__).resolve().parents[2] / ".venv-agents/bin/python"
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # The smaller ones do not call tools.
TEMPLATE = Path(__file__).with_name("smollm2_tools.jinja")
QUESTIONS = "What is the weather in Oslo?", "What is the weather in Lima?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The model is made greedy by its own defaults, since the clients send no temperature."""
    folder = tmp_path_factory.mktemp("greedy")
    for file in locate_checkpoint(MODEL, weights=True).iterdir():
        if file.name == "generation_config.json":
            greedy = json.loads(file.read_text()) | {"temperature": 0}
            (folder / file.name).write_text(json.dumps(greedy))
        else:
            (folder / file.name).symlink_to(file)
    flags = "--served-model-name", "smollm2", "--api-key", "key-of-the-agents"
    limits = "--context-length", 512, "--max-total-tokens", 2048  # The context ends a runaway loop.
    with Cluster(folder, "--chat-template", TEMPLATE, *flags, *limits) as cluster:
        yield cluster


def run_program(server, name, mode, folder):
    """Runs a program with no variables but the address, the key and the switches of tracing."""
    variables = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": server.api_key,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": server.api_key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "HOME": str(folder),  # Without it, the clients would find the user's own settings.
    }
    (decode,) = server.workers("decode")
    metrics = f"http://127.0.0.1:{decode['http_port']}/metrics"
    command = PYTHON, agent_programs.__file__, name, mode, server.model, metrics, *QUESTIONS
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("name", agent_programs.PROGRAMS)
def test_a_tool_loop_runs_and_finds_its_earlier_turns_cached(server, served, name, mode, tmp_path):
    server.post("/flush_cache", {})  # Another program's turns would be the same tokens.
    report = run_program(server, name, mode, tmp_path)
    print(report)

    assert report["cities"] == ["Oslo", "Lima"]
    oslo, lima = report["answers"]
    assert "-7" in oslo
    assert "19" in lima

    prompts, cached = zip(*report["usages"], strict=True)
    pulled = [after - before for before, after in pairwise(report["pulled"])]
    assert len(prompts) == len(pulled) == 4
    assert (cached[0], pulled[0]) == (0, prompts[0])
    for turn in 1, 2, 3:
        assert cached[turn] >= 0.9 * prompts[turn - 1]
        assert prompts[turn] - pulled[turn] >= 0.9 * prompts[turn - 1]

    totals = served()
    assert (totals["requests"], totals["request_errors"]) == (4, 0)
    assert (totals["prompt_tokens"], totals["cached_tokens"]) == (sum(prompts), sum(cached))
    assert totals["kv_recomputed_tokens"] == 0
