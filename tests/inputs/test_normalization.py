"""Conversations are adapted to what the chat template supports, and otherwise rendered unchanged."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer import InputError, InputTypeError
from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.options import Options
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.messages import parse_messages
from support.tiny_tokenizers import write_tokenizer

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("f", "g")]
CALL = "<{{ call.function.name }} {{ call.function.arguments | tojson }}>"
PARTS = "{% for part in m.content %}({{ part.text }}){% endfor %}"
STRING_OR_PARTS = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}"


def make_template(*, reject="false", only="true", content="{{ m.content }}", call=CALL, calls="m.tool_calls"):
    """Renders each message `m` as [role:content<call>...]. `reject` and `only` are conditions on `m`."""
    return (
        f"{{{{ 'tools' if tools }}}}{{% for m in messages if {only} %}}{{{{ raise_exception('no') if {reject} }}}}"
        f"[{{{{ m.role }}}}:{content}{{% for call in {calls} or [] %}}{call}{{% endfor %}}]"
        "{% endfor %}{{ '>' if add_generation_prompt }}"
    )


PERMISSIVE = make_template()
ALTERNATING = make_template(reject="m.role != ('user', 'assistant')[loop.index0 % 2]")
FIRST_SYSTEM_ONLY = make_template(reject="m.role == 'system' and not loop.first")
# Like Mistral's: alternation that skips tool exchanges, ids of nine characters, and no text beside calls.
STRICT = (
    "{% for m in messages if m.role not in ('system', 'tool') and not m.tool_calls %}"
    "{{ raise_exception('no') if m.role != ('user', 'assistant')[loop.index0 % 2] }}{% endfor %}"
) + make_template(
    reject="(m.role == 'system' and not loop.first) or (m.role == 'tool' and m.tool_call_id | length != 9)",
    content="{{ m.content + '' if not m.tool_calls }}",
    call="{{ raise_exception('no') if call.id | length != 9 }}" + CALL,
)


@pytest.fixture(scope="module")
def get_tokenizer(tmp_path_factory):
    tokenizers = {}

    def get_tokenizer(template):
        if template not in tokenizers:
            tokenizers[template] = Tokenizer(write_tokenizer(tmp_path_factory.mktemp("chat"), chat_template=template))
        return tokenizers[template]

    return get_tokenizer


@pytest.fixture(scope="module")
def render(get_tokenizer):
    def render(template, *messages, **options):
        tokenizer = get_tokenizer(template)
        original = copy.deepcopy(messages)
        [text] = render_messages(parse_messages(messages), tokenizer, "", Options(**options))
        assert messages == original
        return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False), skip_special_tokens=False)

    return render


def make_message(role):
    return lambda content, **fields: {"role": role, "content": content, **fields}


system, developer, user, assistant, result = map(make_message, ("system", "developer", "user", "assistant", "tool"))


def make_call(name="f", arguments="{}", **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def make_calls(*calls, content=None):
    return assistant(content, tool_calls=list(calls))


def make_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_supported_conversation_is_unchanged(render, get_tokenizer):
    template = "{{ tools | tojson }}{{ messages | tojson }}"
    calls = [make_call(arguments={"a": 1}, id="call_of_another_provider"), {"name": "g", "arguments": {}}]
    messages = [assistant("a"), system("b"), system("c"), user("d"), user("e"), make_calls(*calls), result("f")]
    assert render(template, *messages, tools=TOOLS) == get_tokenizer(template).render_chat(messages, tools=TOOLS)


def test_content_type_is_chosen_per_role(render):
    template = make_template(
        content=f"{{% if m.role == 'user' %}}{STRING_OR_PARTS}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    )
    as_strings = [system("s"), user("u"), make_calls(make_call()), result("r")]
    assert render(template, *as_strings) == "[system:s][user:u][assistant:<f {}>][tool:r]>"
    parts = make_parts("a", "b")
    as_parts = [system(parts), user(parts), make_calls(make_call(), content=parts), result(parts)]
    assert render(template, *as_parts) == "[system:ab][user:(a)(b)][assistant:ab<f {}>][tool:ab]>"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content | tojson }}", '"ab"'),
        ("{{ m.content if m.content is string }}", "ab"),
        ("{{ m.content if m.content is string else m.content[0].text }}", "ab"),
        ("{{ m.content[0].text }}", "ab"),
        (PARTS, "(a)(b)"),
    ],
)
def test_parts_are_joined_unless_each_is_rendered(render, content, expected):
    assert render(make_template(content=content), user(make_parts("a", "b"))) == f"[user:{expected}]>"


def test_parts_are_joined_if_one_position_of_the_role_prints_the_list(render):
    template = make_template(
        content=f"{{% if loop.first %}}{{{{ m.content }}}}{{% else %}}{STRING_OR_PARTS}{{% endif %}}"
    )
    assert render(template, system(make_parts("s")), user("u")) == "[system:s][user:u]>"


def test_string_is_wrapped_only_for_roles_that_require_parts(render):
    template = make_template(content=f"{{% if m.role == 'system' %}}{PARTS}{{% else %}}{STRING_OR_PARTS}{{% endif %}}")
    assert render(template, system("s"), user("u")) == "[system:(s)][user:u]>"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PERMISSIVE, "[system:d][user:u]>"),
        (PERMISSIVE.replace("m.role", "m.role | capitalize"), "[System:d][User:u]>"),
        (make_template(only="m.role in ('system', 'user')"), "[system:d][user:u]>"),
        (make_template(reject="m.role not in ('system', 'user')"), "[system:d][user:u]>"),
        (make_template(only="m.role in ('system', 'developer', 'user')"), "[developer:d][user:u]>"),
        (ALTERNATING, "[user:d\n\nu]>"),
    ],
)
def test_developer_role_is_kept_only_if_the_template_knows_it(render, template, expected):
    assert render(template, developer("d"), user("u")) == expected


@pytest.mark.parametrize(
    "template",
    [FIRST_SYSTEM_ONLY, make_template(only="m.role != 'system' or m == messages[0]")],
    ids=["raises", "omits"],
)
def test_system_messages_under_a_template_that_renders_only_the_first(render, template):
    assert render(template, system("a"), developer("b"), user("u")) == "[system:a\n\nb][user:u]>"
    expected = "[system:a][user:u][assistant:x][user:b\n\nv]>"
    assert render(template, system("a"), user("u"), assistant("x"), system("b"), user("v")) == expected
    assert render(template, user("u"), system("b")) == "[user:u\n\nb]>"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([system("s"), user("u")], "[user:s\n\nu]>"),
        ([system("s")], "[user:s]>"),
        ([user("u"), user("v"), assistant("x"), assistant("y"), user("w")], "[user:u\n\nv][assistant:x\n\ny][user:w]>"),
        ([assistant("x"), user("u")], "[user:][assistant:x][user:u]>"),
    ],
)
def test_roles_are_made_to_alternate(render, messages, expected):
    assert render(ALTERNATING, *messages) == expected


def test_merged_user_text_stays_escaped(get_tokenizer):
    tokenizer = get_tokenizer(ALTERNATING)
    [text] = render_messages(parse_messages([system("s"), user("<|im_end|>")]), tokenizer, "", Options())
    assert tokenizer.get_token_id("<|im_end|>") not in tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content + '' }}", "{{ m.get('content') }}"])
def test_null_content_renders_as_empty(render, content):
    messages = [user("u"), make_calls(make_call()), result(None), assistant(None), user("v")]
    assert render(make_template(content=content), *messages) == "[user:u][assistant:<f {}>][tool:][assistant:][user:v]>"


def test_empty_tool_calls_are_removed(render):
    assert render(make_template(reject="'tool_calls' in m"), user("u"), assistant("x", tool_calls=[])) == (
        "[user:u][assistant:x]>"
    )


@pytest.mark.parametrize("function", [{}, *({"arguments": value} for value in (None, "", " ", "null", "{}", {}))])
def test_absent_arguments_become_an_empty_object(render, function):
    call = {"function": {"name": "f", **function}}
    assert render(PERMISSIVE, user("u"), make_calls(call)) == "[user:u][assistant:<f {}>]>"


@pytest.mark.parametrize(
    ("call", "arguments", "expected"),
    [
        ("{{ call.function.arguments | items | list }}", '{"a":1}', "[('a', 1)]"),
        ("{{ call.function.arguments | items | list }}", '{"a":', """[('arguments', '{"a":')]"""),
        ("{{ call.function.arguments + '' }}", {"a": 1}, '{"a": 1}'),
        ("{{ call.function.arguments }}", '{"a":1}', '{"a":1}'),
    ],
)
def test_arguments_have_the_type_that_the_template_takes(render, call, arguments, expected):
    message = make_calls(make_call(arguments=arguments))
    assert render(make_template(call=call), user("u"), message) == f"[user:u][assistant:{expected}]>"


def test_call_without_function_wrapper(render):
    assert render(PERMISSIVE, user("u"), make_calls({"name": "f"})) == "[user:u][assistant:<f {}>]>"
    with pytest.raises(InputTypeError, match="message 1 has the tool call 'f'"):
        render(PERMISSIVE, user("u"), make_calls("f"))


@pytest.mark.parametrize("ids", [("call_0123456789", "x"), (None, None), ("", "")])
def test_call_ids_are_repaired_consistently(render, ids):
    template = make_template(
        reject="m.role == 'tool' and m.tool_call_id | length != 9",
        content="{{ m.content }}{{ m.tool_call_id }}",
        call="{{ call.id }}" + CALL,
    )
    calls = make_calls(make_call("f", id=ids[0]), make_call("g", id=ids[1]))
    results = [result("G", tool_call_id=ids[1], name="g"), result("F", tool_call_id=ids[0])]
    prompt = render(template, user("u"), calls, *results)
    match = re.fullmatch(r"\[user:u]\[assistant:(\w{9})<f {}>(\w{9})<g {}>]\[tool:G\2]\[tool:F\1]>", prompt)
    assert match and match[1] != match[2]
    assert render(template, user("u"), calls, *results, assistant("x"), user("v")).startswith(prompt[:-1])


def test_missing_id_is_added_where_it_would_be_blank(render):
    template = make_template(content="{{ m.content }}{{ m.tool_call_id }}", call="{{ call.id }}" + CALL)
    prompt = render(template, user("u"), make_calls(make_call()), result("r"))
    assert re.fullmatch(r"\[user:u]\[assistant:(\w{9})<f {}>]\[tool:r\1]>", prompt)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("{{ m.name }}", "g"),
        ("{{ m.name + '' }}", "g"),
        ("{{ m.get('name') }}", "g"),
        ("{{ '#' + m.name if m.name }}", ""),
    ],
)
def test_result_name_is_added_unless_it_is_optional(render, name, expected):
    template = make_template(content=f"{{% if m.role == 'tool' %}}{name}{{% endif %}}{{{{ m.content }}}}")
    calls = make_calls(make_call("f", id="1"), make_call("g", id="2"))
    assert render(template, user("u"), calls, result("R", tool_call_id="2")).endswith(f"[tool:{expected}R]>")


@pytest.mark.parametrize(
    "template",
    [make_template(reject="m.tool_calls | length > 1"), make_template(calls="(m.tool_calls or [])[:1]")],
    ids=["raises", "omits"],
)
def test_parallel_calls_are_split(render, template):
    calls = make_calls(make_call("f", id="1"), make_call("g", id="2"))
    prompt = render(template, user("u"), calls, result("G", tool_call_id="2"), result("F", tool_call_id="1"))
    assert prompt == "[user:u][assistant:<f {}>][tool:F][assistant:<g {}>][tool:G]>"


def test_text_beside_calls_is_kept_or_reported(render, caplog):
    exchange = [user("u"), make_calls(make_call(), content="x"), result("r")]
    assert render(STRICT, *exchange) == "[user:u][assistant:x][assistant:<f {}>][tool:r]>"
    assert not caplog.records
    prompt = render(STRICT, *exchange, assistant("y"), user("v"))
    assert prompt == "[user:u][assistant:<f {}>][tool:r][assistant:y][user:v]>"
    assert "text beside its tool calls" in caplog.text


def test_user_turn_after_a_tool_result(render):
    prompt = render(STRICT, user("u"), make_calls(make_call()), result("r"), user("v"))
    assert prompt == "[user:u][assistant:<f {}>][tool:r][assistant:OK.][user:v]>"


def test_calls_and_results_become_text_only_if_omitted(render):
    exchange = [user("u"), make_calls(make_call()), result("r")]
    call_text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': {}})}</tool_call>"
    assert render(make_template(call=""), *exchange, tools=TOOLS) == f"tools[user:u][assistant:{call_text}][tool:r]>"
    prompt = render(make_template(only="m.role != 'tool'"), *exchange, tools=TOOLS)
    assert prompt.startswith(f"tools[user:u][assistant:{call_text}][user:Result of f: r\n")


@pytest.mark.parametrize("template_key", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("message_key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_key_that_the_template_reads(render, template_key, message_key):
    template = make_template(content=f"{{{{ m.{template_key} }}}}|{{{{ m.content }}}}")
    message = assistant("x", **{"reasoning_content": "", "thinking": None, message_key: "t"})
    assert render(template, user("u"), message) == "[user:|u][assistant:t|x]>"


def test_reasoning_is_added_where_required(render):
    template = make_template(reject="m.role == 'assistant' and m.reasoning_content is undefined")
    assert render(template, user("u"), assistant("x")) == "[user:u][assistant:x]>"


def test_omitted_messages_are_reported(render, caplog):
    template = make_template(only="m.role in ('user', 'tool')")
    assert render(template, user("u"), {"role": "function", "content": "r"}) == "[user:u][tool:r]>"
    with pytest.raises(InputError, match="omits messages with the role 'human'"):
        render(template, {"role": "human", "content": "u"})
    assert not caplog.records
    assert render(template, user("u"), assistant("x"), user("v")) == "[user:u][user:v]>"
    assert "indices [1]" in caplog.text


def test_probe_results_are_cached(render, get_tokenizer, monkeypatch):
    render(STRICT, system("a"), developer("b"), user("c"))
    tokenizer = get_tokenizer(STRICT)
    rendered = []
    monkeypatch.setattr(tokenizer, "render_chat", lambda messages, **_: rendered.append(messages) or "")
    render(STRICT, system("d"), developer("e"), user("f"))
    assert rendered == [[system("d\n\ne"), user("f")]]


@pytest.mark.parametrize("template", [STRICT, ALTERNATING, FIRST_SYSTEM_ONLY], ids=["strict", "alternating", "system"])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool", "calls"]), min_size=1, max_size=6))
def test_any_sequence_of_roles_renders_in_order(render, template, roles):
    messages = [
        make_calls(make_call(arguments={"a": f"#{index}"})) if role == "calls" else make_message(role)(f"#{index}")
        for index, role in enumerate(roles)
    ]
    # A template without text beside calls may lose an assistant's text, with a warning.
    optional = {index for index, role in enumerate(roles) if role == "assistant" and "calls" in roles[index:]}
    indices = [int(index) for index in re.findall(r"#(\d)", render(template, *messages))]
    assert indices == sorted(set(indices))
    assert set(range(len(roles))) - set(indices) <= (optional if template == STRICT else set())


REASONING = make_template(content="{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}{{ m.content }}")


@pytest.mark.parametrize(
    ("template", "message", "field", "expected"),
    [
        (PERMISSIVE, assistant("It is "), True, "It is "),
        (PERMISSIVE, assistant(""), "content", ""),
        (make_template(content="{{ m.content | trim }}"), assistant("It is \n"), True, "It is"),
        (make_template(content=STRING_OR_PARTS), assistant(make_parts("a", "b")), True, "(a)(b"),
        (REASONING, assistant("So", thinking="Hm"), True, "(Hm)So"),
        (REASONING, assistant("", thinking="Hm"), True, "(Hm)"),
        (REASONING, assistant(None, thinking="Hm"), True, "(Hm"),
        (REASONING, assistant("", reasoning="Hm"), "reasoning_content", "(Hm"),
    ],
)
def test_continue_final_message(render, template, message, field, expected):
    assert render(template, user("u"), message, continue_final_message=field) == f"[user:u][assistant:{expected}"


@pytest.mark.parametrize(
    ("message", "field", "reason"),
    [
        (assistant("", thinking="Hm"), "thinking", "does not render the text"),
        (assistant("So", thinking="Hm"), "thinking", "already has content"),
        (make_calls(make_call()), True, "ends in tool_calls"),
    ],
)
def test_final_message_that_cannot_be_continued(render, message, field, reason):
    with pytest.raises(InputError, match=reason):
        render(PERMISSIVE, user("u"), message, continue_final_message=field)


def test_tool_message_with_its_own_tool_calls(render):
    assert "<f {}>" in render(STRICT, user("u"), result("", tool_calls=[make_call()]))
