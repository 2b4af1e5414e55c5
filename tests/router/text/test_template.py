import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from baton_proto.errors import StartupError
from baton_router.errors import RequestError
from baton_router.text.template import ChatTemplate

MESSAGES = [
    {"role": "system", "content": "<b> & 한글 {{ 1 + 1 }}"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=True) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "{{ m.content }}\n  {% break %}\n{% endfor %}\n",
        "{% for m in messages %}{% generation %}{{ loop.index }}{{ m.role }}{% endgeneration %}"
        "{% endfor %}",
        "{{ bos_token }}{{ strftime_now('%Y') }}{{ tools is none }}{{ think }}{{ absent }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}"
        "{% endfor %}{{ ns.n }}{{ messages[0].content }}",
    ],
)
def test_templates_render_as_in_transformers(source):
    (expected,), _ = render_jinja_template(
        [MESSAGES], chat_template=source, bos_token="<s>", think=False
    )
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES, {"think": False}) == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_is_a_400_with_its_reason(source, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        ChatTemplate(source, {}).render(MESSAGES, {})
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_developer_becomes_system_unless_the_template_knows_it():
    messages, role = [{"role": "developer", "content": ""}], "{{ messages[0].role }}"
    assert ChatTemplate(role, {}).render(messages, {}) == "system"
    assert ChatTemplate(role + "{# 'developer' #}", {}).render(messages, {}) == "developer"


def test_the_template_is_found_in_each_place_that_checkpoints_keep_it(tmp_path):
    def rendered():
        return ChatTemplate.load(tmp_path).render(MESSAGES, {})

    assert ChatTemplate.load(tmp_path) is None
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    (tmp_path / "chat_template.json").write_text('{"chat_template": "old{{ eos_token }}"}')
    assert rendered() == "old</s>"
    named = [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "{{ bos_token }}named{{ pad_token }}"},
    ]
    config = {"chat_template": named, "bos_token": "<s>", "pad_token": None, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert rendered() == "<s>named"
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}file")
    assert rendered() == "<s>file"


def test_a_template_that_does_not_parse_stops_start_up():
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate("\n{% for %}", {})
