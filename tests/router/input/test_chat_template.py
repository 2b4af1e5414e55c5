"""Chat templates are loaded and rendered as transformers loads and renders them."""

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from baton_common.errors import StartupError
from baton_router.errors import RequestError
from baton_router.input.chat_template import ChatTemplate
from tests.router.small_tokenizers import byte_level, save_tokenizer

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


NAMED = [
    {"name": "tool_use", "template": "named for tools"},
    {"name": "default", "template": "{{ bos_token }}named{{ pad_token }}{{ turn_token }}"},
    {"name": "rag", "template": "named for documents"},
]


@pytest.mark.parametrize(
    "files",
    [
        {"special_tokens_map.json": '{"bos_token": {"content": "</s>"}}'},
        {"chat_template.jinja": "{{ bos_token }}file"},
        {
            "additional_chat_templates/default.jinja": "default file",
            "additional_chat_templates/tool_use.jinja": "file for tools",
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_folder_has_the_templates_and_special_tokens_that_transformers_finds(tmp_path, files):
    settings = {"bos_token": "<s>", "pad_token": None, "extra_special_tokens": {"turn_token": "é"}}
    save_tokenizer(tmp_path, byte_level(), chat_template=NAMED, **settings)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    template, reference = ChatTemplate.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
        expected = reference.apply_chat_template(MESSAGES, tools=tools, tokenize=False)
        assert template.render(MESSAGES, {"tools": tools}) == expected


def test_a_processors_template_is_used_if_the_tokenizer_has_none(tmp_path):
    save_tokenizer(tmp_path, byte_level(), eos_token="</s>")
    assert ChatTemplate.load(tmp_path) is None
    (tmp_path / "chat_template.json").write_text('{"chat_template": "old{{ eos_token }}"}')
    assert ChatTemplate.load(tmp_path).render(MESSAGES, {}) == "old</s>"


def test_the_flag_takes_a_templates_name_or_a_file_as_windows_saves_it(tmp_path):
    save_tokenizer(tmp_path, byte_level(), chat_template=NAMED, bos_token="<s>")
    assert ChatTemplate.load(tmp_path, "rag").render(MESSAGES, {}) == "named for documents"
    (path := tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbf{{ bos_token }}a\r\nb\r\n")
    assert ChatTemplate.load(tmp_path, str(path)).render(MESSAGES, {}) == "<s>a\nb"
    path = tmp_path / "OWN.JSON"
    path.write_bytes(b'\xef\xbb\xbf{"chat_template": "{{ bos_token }}"}')
    assert ChatTemplate.load(tmp_path, str(path)).render(MESSAGES, {}) == "<s>"


def test_a_template_that_does_not_parse_stops_start_up():
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate("\n{% for %}", {})


def test_a_render_that_takes_too_long_is_stopped(monkeypatch):
    template = ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {})
    messages = [{"role": "user", "content": "a"}] * 1000
    assert template.render(messages, {}) == "a" * 1000
    monkeypatch.setattr("baton_router.input.chat_template.MAX_RENDER_SECONDS", -1)
    with pytest.raises(RequestError, match="1000 messages") as caught:
        template.render(messages, {})
    assert caught.value.status == 413


def test_an_attribute_that_is_safe_on_one_type_is_still_refused_on_another():
    template = ChatTemplate("{{ namespace(pop=1).pop }}{{ messages.pop() }}", {})
    for _ in range(2):
        with pytest.raises(RequestError, match="unsafe"):
            template.render([{"role": "user", "content": "a"}], {})
