"""Loading and rendering chat templates, without message normalization."""

import json
from datetime import datetime

import numpy as np
import pytest

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.errors import CheckpointError, InputError
from support.tiny_tokenizers import CHATML, write_tokenizer

MESSAGES = [{"role": "user", "content": "Hi"}]
PARTS_ONLY = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"


@pytest.fixture
def make_tokenizer(tmp_path):
    return lambda template: Tokenizer(write_tokenizer(tmp_path, chat_template=template))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ("{{ bos_token }}{{ eos_token }}{{ pad_token }}", "<s></s>"),
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{{ {'z': '<é>', 'a': 1} | tojson }}", '{"z": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "aHib"),
        ("{{ tools is none and documents is none }}", "True"),
    ],
)
def test_jinja_environment_matches_transformers(make_tokenizer, template, expected):
    assert make_tokenizer(template).render_chat(MESSAGES) == expected


def test_strftime_now_returns_the_current_year(make_tokenizer):
    before = datetime.now().year
    assert before <= int(make_tokenizer("{{ strftime_now('%Y') }}").render_chat(MESSAGES)) <= datetime.now().year


def test_variables_and_tools_reach_the_template(make_tokenizer):
    tokenizer = make_tokenizer("{{ tools[0].name }} {{ enable_thinking }} {{ bos_token }}")
    assert tokenizer.render_chat(MESSAGES, tools=[{"name": "f"}], enable_thinking=False, bos_token="B") == "f False B"


def test_null_fields_are_undefined(make_tokenizer):
    assert (
        make_tokenizer("{{ 'tool_calls' in messages[0] }}").render_chat([MESSAGES[0] | {"tool_calls": None}]) == "False"
    )


def test_template_file_precedence(tmp_path, make_tokenizer):
    assert make_tokenizer("settings").render_chat(MESSAGES) == "settings"
    (tmp_path / "chat_template.jinja").write_text("jinja", encoding="utf-8-sig")
    assert make_tokenizer("settings").render_chat(MESSAGES) == "jinja"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert make_tokenizer("settings").render_chat(MESSAGES, tools=[]) == "tools"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert make_tokenizer("settings").render_chat(MESSAGES) == "json"


def test_tool_use_template_is_selected_with_tools(make_tokenizer):
    tokenizer = make_tokenizer([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}])
    assert (tokenizer.render_chat(MESSAGES), tokenizer.render_chat(MESSAGES, tools=[{}])) == ("plain", "tools")


def test_render_without_a_template_raises(make_tokenizer):
    tokenizer = make_tokenizer(None)
    assert not tokenizer.has_template
    with pytest.raises(InputError, match="no default chat template"):
        tokenizer.render_chat(MESSAGES)


def test_string_is_wrapped_if_the_template_requires_parts(make_tokenizer):
    assert make_tokenizer(PARTS_ONLY).render_chat(MESSAGES) == "Hi"


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        ("{{ raise_exception('Roles must\\nalternate') }}", InputError, "Roles must alternate"),
        ("{{ 1 / 0 }}", InputError, "division by zero"),
        ("{{ messages.pop() }}", InputError, "unsafe"),
        ("{{ bos_token.__class__.__name__ }}", InputError, "unsafe"),
        ("{% if %}", CheckpointError, "is invalid"),
        (7, CheckpointError, "chat_template is 7"),
    ],
)
def test_template_errors_name_the_file_and_cause(make_tokenizer, template, error, cause):
    with pytest.raises(error, match=rf"tokenizer_config\.json.*{cause}"):
        make_tokenizer(template).render_chat(MESSAGES)


def test_sandbox_blocks_methods_of_objects_in_messages(tmp_path, make_tokenizer):
    tokenizer = make_tokenizer("{{ messages[0].image.tofile(target) }}")
    with pytest.raises(InputError):
        tokenizer.render_chat([MESSAGES[0] | {"image": np.zeros(1)}], target=str(tmp_path / "written"))
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    "source",
    [
        "{{ namespace(__html__=raise_exception) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
        "{{ dict.update(messages[0], content='changed') }}",
    ],
)
def test_sandbox_blocks_dunder_attributes_and_unbound_methods(make_tokenizer, source):
    with pytest.raises(InputError):
        make_tokenizer(source).render_chat(MESSAGES)
    summing_template = "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ dict(a=n.a) | tojson }}"
    assert make_tokenizer(summing_template).render_chat(MESSAGES) == '{"a": 3}'


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_keys_are_aliased(make_tokenizer, field):
    tokenizer = make_tokenizer("{{ messages[0].reasoning_content }} {{ messages[0].thinking }}")
    assert tokenizer.render_chat([MESSAGES[0] | {field: "Hm"}]) == "Hm Hm"


def test_numpy_scalars_keep_their_values(make_tokenizer):
    tokenizer = make_tokenizer("{{ 'yes' if messages[0].flag else 'no' }} {{ messages[0].n + 1 }}")
    assert tokenizer.render_chat([MESSAGES[0] | {"flag": np.False_, "n": np.int32(2)}]) == "no 3"
