"""What `baton doctor` says about a model's chat formats, and how it gets the template's kwargs."""

import pytest

from baton.cli.resolver import resolve_settings
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings
from tests.baton.cli.test_sizing import DEEPSEEK_V32, LLAMA_8B, TP4_DEP4, config_folder, doctor


def test_doctor_warns_of_a_model_that_cannot_chat(tmp_path):
    status, output = doctor("--model", config_folder(tmp_path, LLAMA_8B), "--device cpu")
    assert status == 0
    assert "has no chat template, so it cannot chat" in output


def test_sizing_names_the_formats_of_a_model_with_a_built_in_template(tmp_path):
    folder = config_folder(tmp_path, DEEPSEEK_V32 | {"num_hidden_layers": 4})
    _, output = doctor(f"--model {folder} {TP4_DEP4} --gpu-memory-gb 141")
    assert "  tool calls: " in output
    assert "reasoning: parsed; a request can turn it on or off" in output
    assert "cannot chat" not in output


def test_default_kwargs_come_from_a_flag_a_variable_or_a_file(tmp_path):
    def resolve(flag=None, environ=(), config=None):
        flags = {"model_path": "m", "default_chat_template_kwargs": flag}
        settings = resolve_settings(ServeSettings, flags, dict(environ), config)
        return settings.default_chat_template_kwargs

    text, expected = (
        '{"thinking": false, "persona": "true"}',
        {"thinking": False, "persona": "true"},
    )
    config = tmp_path / "baton.yaml"
    config.write_text("default-chat-template-kwargs:\n  thinking: false\n  persona: 'true'\n")
    assert resolve(text) == resolve(config=config) == expected
    assert resolve(environ={"BATON_DEFAULT_CHAT_TEMPLATE_KWARGS": text}) == expected
    for bad, reason in ("[]", "must be a JSON object"), ('{"tools": []}', "cannot set tools"):
        with pytest.raises(StartupError, match=reason):
            resolve(bad)
