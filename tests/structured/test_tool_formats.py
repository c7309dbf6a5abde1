"""Detection and parsing of tool-call formats. FUZZ_EXAMPLES scales the property test."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_generation import CALL_TOKENS, TEMPLATES, THINK_TOKENS, FakeGenerator, make_tokenizer, tool
from support.tool_calls import (
    ARGUMENTS,
    COMPLETIONS,
    TOOLS,
    WEATHER_CALL,
    get_calls,
    make_template,
    parse_chunks,
    split_text,
)

CALL_OBJECT = COMPLETIONS["plain"]


@pytest.mark.parametrize("format_name", COMPLETIONS)
def test_calls_are_parsed_only_when_tools_are_offered(generators, format_name):
    generator = generators[format_name]
    text = COMPLETIONS[format_name]
    result = generator.generate_scripted(f"\n{text}\n{text}\n", tools=TOOLS)
    assert (result.text, get_calls(result), result.finish_reason) == ("", [WEATHER_CALL] * 2, "stop")
    assert len({call.id for call in result.tool_calls}) == 2
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call.id) for call in result.tool_calls)
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        result = generator.generate_scripted(text, skip_special_tokens=False, **options)
        assert (result.text, result.tool_calls) == (text, [])


@pytest.mark.parametrize("format_name", COMPLETIONS)
def test_completion_ends_with_first_call_without_parallel_tool_calls(generators, format_name):
    generator = generators[format_name]
    token_ids = generator.ids(COMPLETIONS[format_name])
    result = generator.generate_scripted(COMPLETIONS[format_name] * 2, tools=TOOLS, parallel_tool_calls=False)
    assert (result.text, get_calls(result), result.finish_reason) == ("", [WEATHER_CALL], "stop")
    assert result.tokens == token_ids[: len(result.tokens)]


@pytest.mark.parametrize("format_name", sorted(set(COMPLETIONS) - {"plain"}))
def test_parallel_calls_with_nested_values_and_delimiters_round_trip(generators, format_name):
    generator = generators[format_name]
    delimiters = ' "a\\" </tool_call> </parameter> </v> </arg> <q> </go> )]</run> é\n{x}'
    calls = [
        ("save", {"text": delimiters, "digits": "12", "tree": {"a": [1, -2.5, None, {"b": "c, d"}], "e": True}}),
        ("save_all", {}),
    ]
    tools = [
        tool("save", text={"type": "string"}, digits={"type": "string"}, tree={"type": "object"}),
        tool("save_all"),
    ]
    tool_calls = [{"id": "abcdef123", "function": {"name": name, "arguments": value}} for name, value in calls]
    rendered = generator.tokenizer.render_chat([{"role": "assistant", "content": "", "tool_calls": tool_calls}])
    completion = rendered.partition("assistant\n")[2].partition("<|im_end|>")[0]
    result = generator.generate_scripted(completion, tools=tools)
    assert (result.text, get_calls(result)) == ("", calls)


@pytest.mark.parametrize(
    ("prompt_text", "added_tokens", "completion"),
    [
        ("Reply with <|tool_call|> and a list.", (), f"<|tool_call|>[{CALL_OBJECT}]"),
        ("", ("<|tool_call|>", "<|/tool_call|>"), f"<|tool_call|>[{CALL_OBJECT}]<|/tool_call|>"),
        (
            "",
            ("<|tool_call_start|>", "<|tool_call_end|>"),
            '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>',
        ),
        (
            "",
            ("<|tool_calls_section_begin|>",),
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
            f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        ),
        ("Write <parameter=KEY>.", (), COMPLETIONS["parameters"]),
        ("", (), COMPLETIONS["tagged"]),
    ],
)
def test_format_of_template_without_calls_comes_from_prompt_or_vocabulary(
    tmp_path, prompt_text, added_tokens, completion
):
    template = prompt_text + "{{ tools | tojson if tools }}" + TEMPLATES["plain"]
    result = FakeGenerator(make_tokenizer(tmp_path, template, added_tokens)).generate_scripted(completion, tools=TOOLS)
    assert (result.text, get_calls(result)) == ("", [WEATHER_CALL])


def test_format_is_derived_from_one_call_if_two_do_not_parse(tmp_path):
    generator = FakeGenerator(make_tokenizer(tmp_path, make_template("{{ f | tojson }}", "<all>[", "", "]</all>")))
    result = generator.generate_scripted(f"<all>[{CALL_OBJECT}, {CALL_OBJECT}]</all>", tools=TOOLS)
    assert (result.text, get_calls(result)) == ("", [WEATHER_CALL] * 2)


def test_cdata_is_unwrapped_only_if_the_template_writes_it(tmp_path, generators):
    value = "{{ '<![CDATA[' ~ v ~ ']]>' if '<' in v | string else v }}"
    call = "<use>{{ f.name }}{% for k, v in f.arguments | items %}<k>{{ k }}</k><v>" + value + "</v>{% endfor %}</use>"
    generator = FakeGenerator(make_tokenizer(tmp_path, make_template(call)))
    result = generator.generate_scripted("<use>weather<k>city</k><v><![CDATA[a</v></use>]]></v></use>", tools=TOOLS)
    assert get_calls(result) == [("weather", {"city": "a</v></use>"})]
    result = generators["key_value"].generate_scripted("<use>weather<k>city</k><v><![CDATA[a]]></v></use>", tools=TOOLS)
    assert get_calls(result) == [("weather", {"city": "<![CDATA[a]]>"})]


@pytest.mark.parametrize("format_name", ["tagged", "parameters", "bare", "listed", "named", "raw_strings", "key_value"])
def test_truncated_call_stays_text(generators, format_name):
    generator = generators[format_name]
    token_ids = generator.ids(COMPLETIONS[format_name])
    for length in range(1, len(token_ids)):
        result = generator.generate_scripted(COMPLETIONS[format_name], tools=TOOLS, max_new_tokens=length)
        text = generator.tokenizer.decode(token_ids[:length], skip_special_tokens=False)
        assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "length")


def test_tag_values_are_typed_by_the_schema(generators):
    text = (
        "<tool_call><function=paint><parameter=color>\n12\n</parameter><parameter=where>\n[true]\n</parameter>"
        "<parameter=code>\n34\n</parameter><parameter=note>\nNone\n</parameter>"
        "<parameter=more>\n two\nlines\n\n</parameter><parameter=title>\n'Go'\n</parameter></function></tool_call>"
    )
    expected = {"color": "12", "where": [True], "code": "34", "note": None, "more": " two\nlines\n", "title": "'Go'"}
    assert get_calls(generators["parameters"].generate_scripted(text, tools=TOOLS)) == [("paint", expected)]


def test_only_possible_markup_is_buffered(generators):
    generator = generators["tagged"]
    chunks = list(generator.stream(generator.script("a <b " + COMPLETIONS["tagged"]), tools=TOOLS))
    assert [chunk.text for chunk in chunks[:6]] == ["a", " ", "", "<b", " ", ""]
    assert [get_calls(chunk) for chunk in chunks if chunk.tool_calls] == [[WEATHER_CALL]] == [get_calls(chunks[-2])]
    for generator in (generators["bare"], generators["tagged"]):
        chunks = list(generator.stream(generator.script('{"name": "Ada"}'), tools=TOOLS))
        assert [chunk.text for chunk in chunks if chunk.text] == ['{"name": "A', *'da"}']


def test_stop_strings_ignore_reasoning_and_calls(tmp_path):
    generator = FakeGenerator(make_tokenizer(tmp_path, TEMPLATES["tagged"], THINK_TOKENS))
    call = COMPLETIONS["tagged"]
    result = generator.generate_scripted(f"<think>Oslo?</think>So{call}in Oslo{call}", tools=TOOLS, stop=["Oslo", "\n"])
    assert (result.reasoning, result.text, result.finish_reason) == ("Oslo?", "Soin ", "stop")
    assert get_calls(result) == [WEATHER_CALL]


@pytest.mark.parametrize("format_name", COMPLETIONS)
@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "30")))
@given(data=st.data())
def test_result_is_independent_of_chunking_and_loses_no_text(generators, format_name, data):
    call = COMPLETIONS[format_name]
    offset = st.integers(0, len(call))
    damaged = st.builds(lambda start, text, end: call[:start] + text + call[end:], offset, st.text(max_size=1), offset)
    noise = st.sampled_from([*CALL_TOKENS, "```", *"<[{}]\"'\\ \n;"]) | st.text(max_size=3)
    completion = "".join(data.draw(st.lists(st.just(call) | damaged | noise, max_size=8)))
    chunks = split_text(completion, data.draw(st.lists(st.integers(0, len(completion)))))

    reasoning, text, calls = parse_chunks(generators[format_name], [completion])
    assert parse_chunks(generators[format_name], chunks) == (reasoning, text, calls)
    remaining = iter(completion)
    assert all(character in remaining for character in text)  # The text is a subsequence of the completion.
    assert calls or text == completion
    if completion.startswith(call):
        assert calls[0] == WEATHER_CALL
    if completion == call:
        assert text == ""
