"""tool_choice, strict tools and the validation of tool definitions."""

import json

import pytest

from edgeinfer import InputError, UnsupportedError
from support.fake_generation import FakeGenerator, make_tokenizer, tool
from support.tool_calls import COMPLETIONS, PAINT, PARAMETERS, TOOLS, WEATHER, WEATHER_CALL, get_calls, make_template


def make_strict(definition):
    return {"function": definition["function"] | {"strict": True}}


@pytest.mark.parametrize("format_name", COMPLETIONS)
def test_required_and_named_calls_are_enforced(generators, format_name, validate):
    generator = generators[format_name]
    called_names = set()
    for seed in range(6):
        result = generator.generate_random(seed, tools=TOOLS[1:], tool_choice="required", max_new_tokens=1500)
        assert result.tool_calls and (result.finish_reason, result.text) == ("stop", "")
        for name, arguments in get_calls(result):
            validate(arguments, PARAMETERS[name])
            called_names.add(name)
    assert called_names == {"paint", "ping"}
    for choice in ("paint", {"type": "function", "function": {"name": "paint"}}):
        assert [call.name for call in generator.generate_random(0, tools=TOOLS, tool_choice=choice).tool_calls] == [
            "paint"
        ]
    # The grammar accepts a call exactly as the model was trained to write it.
    result = generator.generate_scripted(COMPLETIONS[format_name], tools=TOOLS, tool_choice="required")
    assert get_calls(result) == [WEATHER_CALL]
    assert result.tokens[:-1] == generator.ids(COMPLETIONS[format_name])


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("python", """<run>[f(tags=['a', "b"], option={"on": true}, flag=True)]</run>"""),
        ("raw_strings", "<go>do:f{flag:true,option:{on:true},tags:[<q>a<q>,<q>b<q>]}</go>"),
    ],
)
def test_grammar_accepts_nested_values_in_the_native_syntax(generators, format_name, text, validate):
    option = {"type": "object", "properties": {"on": {"type": "boolean"}}}
    tags = {"type": "array", "items": {"type": "string"}}
    tools = [tool("f", tags=tags, option={"anyOf": [option, {"type": "null"}]}, flag={"type": "boolean"})]
    result = generators[format_name].generate_scripted(text, tools=tools, tool_choice="f")
    assert get_calls(result) == [("f", {"tags": ["a", "b"], "option": {"on": True}, "flag": True})]
    assert result.tokens == generators[format_name].ids(text)


def test_grammar_ends_before_a_closing_tag_that_is_a_stop_token(tmp_path, validate):
    template = make_template("<go>{{ f.name }}:{{ f.arguments | tojson }}<halt>")
    tokenizer = make_tokenizer(tmp_path, template, ["<halt>"])
    tokenizer.stop_ids = frozenset({tokenizer.get_token_id("<halt>")})
    result = FakeGenerator(tokenizer).generate_random(0, tools=TOOLS, tool_choice="ping")
    assert get_calls(result) == [("ping", {})]
    assert tokenizer.decode(result.tokens, skip_special_tokens=False) == "<go>ping:{}"


@pytest.mark.parametrize("format_name", COMPLETIONS)
def test_schema_with_tools_allows_a_call_or_a_value(generators, format_name, validate):
    generator = generators[format_name]
    options = {"tools": TOOLS, "schema": {"type": "object", "properties": {"name": {"type": "string"}}}}
    assert get_calls(generator.generate_scripted(COMPLETIONS[format_name], **options)) == [WEATHER_CALL]
    text = json.dumps({"name": "<tool_call><function=ping></function></tool_call>"})
    assert generator.generate_scripted(text, **options).text == text


@pytest.mark.parametrize(
    ("format_name", "prefix"),
    [
        ("plain", '{"name": "paint"'),
        ("plain", '<tool_call>[{"name": "paint"'),
        ("tagged", "Well <tool_call>"),
        ("python", "Well <run>"),
        ("raw_strings", "<go>"),
        ("key_value", "<use>"),
        ("typed_attributes", "<ops>"),
    ],
)
def test_started_call_is_constrained_for_strict_tools_and_the_builtin_prompt(generators, format_name, prefix, validate):
    generator = generators[format_name]
    tools = [PAINT if format_name == "plain" else make_strict(PAINT)]
    assert generator.start(tools=tools).sampler.required_top_k == 0
    assert generators["tagged"].start(tools=TOOLS).sampler.required_top_k == 1
    for seed in range(3):
        validate(generator.generate_random(seed, prefix, tools=tools).tool_calls[0].arguments, PARAMETERS["paint"])
    assert generator.generate_scripted("No call.", tools=tools).text == "No call."


def test_recovered_call_to_a_strict_tool_must_match_its_schema(generators, validate):
    tools = [make_strict(WEATHER)]
    valid = '{"name": "weather", "arguments": {"days": 2, "city": "Oslo"}}'
    assert get_calls(generators["tagged"].generate_scripted(valid, tools=tools)) == [WEATHER_CALL]
    invalid = valid.replace("2", "20")
    result = generators["tagged"].generate_scripted(invalid, tools=tools)
    assert (result.text, result.tool_calls) == (invalid, [])


@pytest.mark.parametrize("format_name", ["tagged", "parameters", "raw_strings"])
@pytest.mark.parametrize(
    "constraint",
    [
        {"pattern": "^a(?!b)"},
        {"pattern": r"(a)\1"},
        {"format": "hex-color"},
        {"not": {"const": "a"}},
        {"oneOf": [{"maxLength": 3}, {"minLength": 2}]},
    ],
    ids=str,
)
def test_unenforceable_constraint_is_dropped_unless_the_tool_is_strict(generators, format_name, constraint, validate):
    definition = tool("f", ["count", "text"], count={"enum": [7]}, text={"type": "string", "maxLength": 5} | constraint)
    [call] = generators[format_name].generate_random(0, tools=[definition], tool_choice="f").tool_calls
    assert call.arguments["count"] == 7 and len(call.arguments["text"]) <= 5
    with pytest.raises(InputError, match="tool 'f' cannot be enforced"):
        generators[format_name].start(tools=[PAINT, make_strict(definition)], tool_choice="required")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "wether"}, "did you mean weather"),
        ({"tools": [{"function": {}}]}, "a name"),
        ({"tools": [{"name": "f", "input_schema": PARAMETERS["paint"]}]}, "'f' has 'input_schema'.*'parameters'"),
        ({"tools": [{"function": {"name": "f"}, "parameters": PARAMETERS["paint"]}]}, "beside the name"),
        ({"tools": [{"name": "f", "parameters": {"city": "string"}, "strict": True}]}, "'f' has 'city'.*properties"),
        ({"tools": [PAINT, PAINT]}, "two functions"),
    ],
)
def test_invalid_tools_are_rejected(generators, options, message, validate):
    with pytest.raises(InputError, match=message):
        generators["tagged"].start(**options)


@pytest.mark.parametrize("format_name", ["tagged", "parameters", "named", "plain", "python", "raw_strings"])
def test_large_numbers_in_calls_are_exact_or_rejected(generators, format_name, validate):
    generator = generators[format_name]
    definition = tool("f", ["id"], id={"$ref": "#/$defs/id"})
    parameters = definition["function"]["parameters"]
    parameters["$defs"] = {"id": {"type": "integer", "minimum": 2**62 + 1, "maximum": 2**63 - 1}}
    for seed in range(3):
        validate(
            generator.generate_random(seed, tools=[definition], tool_choice="f").tool_calls[0].arguments, parameters
        )
    with pytest.raises(UnsupportedError, match=f"tool 'f' .*{2**53 + 1}"):
        generator.start(tools=[make_strict(tool("f", id={"const": 2**53 + 1}))])
