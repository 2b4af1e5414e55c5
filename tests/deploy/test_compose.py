"""What compose.yaml gives its containers. test_images.py runs them."""

import subprocess
import sys

import pytest
import yaml

from baton.cli.resolver import resolve_settings
from baton_common.settings import RouterSettings, WorkerSettings
from tests.support.cluster import environment
from tests.support.stand_in_hub import stand_in_hub


@pytest.fixture(scope="module")
def services(pytestconfig):
    return yaml.safe_load((pytestconfig.rootpath / "compose.yaml").read_text())["services"]


def test_each_container_may_take_its_whole_drain_to_stop(services):
    kinds = {"router": RouterSettings, "prefill": WorkerSettings, "decode": WorkerSettings}
    for name, settings in kinds.items():
        seconds = int(services[name]["stop_grace_period"].removesuffix("s"))
        assert seconds > settings.model_fields["drain_timeout"].default


def test_a_key_that_is_not_set_is_not_passed_on_as_a_blank_one(services):
    variables = services["router"]["environment"]
    assert (variables["BATON_API_KEY"], variables["BATON_ADMIN_API_KEY"]) == (None, None)


def test_the_latency_targets_are_passed_on_to_the_router_and_to_each_worker(services):
    passed_on = {"BATON_TTFT_TARGET": None, "BATON_ITL_TARGET": None}
    for name in "router", "prefill", "decode":
        assert passed_on.items() <= services[name]["environment"].items()


def test_a_branch_is_resolved_again_only_when_another_is_asked_for(services, tmp_path):
    config, folder = tmp_path / "revision.yaml", tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    first, second = "1" * 40, "2" * 40

    def revision_after_start(model, revision):
        _, *program = services["revision"]["entrypoint"]
        command = [sys.executable, *program, model, revision, "--config-file", config]
        env = environment(HF_ENDPOINT=url, HF_HOME=str(tmp_path / "hub"))
        subprocess.run(command, env=env, check=True)
        flags = {"model_path": model, "role": "decode"}
        return resolve_settings(WorkerSettings, flags, {}, config).revision

    with stand_in_hub("owner/model", {first: folder, second: folder}) as (url, branches):
        branches["main"] = first
        assert revision_after_start("owner/model", "") == first
        branches["main"] = branches["next"] = second
        assert revision_after_start("owner/model", "") == first
        assert revision_after_start("owner/model", "next") == second
        assert revision_after_start(str(folder), "") is None
