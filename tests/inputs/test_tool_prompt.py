"""The built-in tool prompt, for chat templates that do not list tools."""

import json
import re

import pytest

import edgeinfer
from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.options import Options
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.messages import parse_messages
from edgeinfer.inputs.tool_examples import make_example_arguments
from edgeinfer.structured.completion_parser import UNKNOWN_TOOL_TEXT
from support.tiny_tokenizers import CHATML, write_tokenizer

PARAMETERS = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TURN_ON = {
    "type": "function",
    "function": {"name": "turn_on", "description": "Turn on a device", "parameters": PARAMETERS},
}
REQUEST = {"role": "user", "content": "Turn on the fan"}


@pytest.fixture(scope="module")
def render_turns(tmp_path_factory):
    tokenizer = Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), chat_template=CHATML))

    def render_turns(messages, tools):
        [text] = render_messages(parse_messages(messages), tokenizer, "", Options(tools=tools))
        return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.DOTALL)

    return render_turns


def test_example_calls_take_different_values_from_their_requests(render_turns):
    turns = [text for _, text in render_turns([REQUEST], [TURN_ON])]
    assert turns[-5:] == [
        "Turn on a device (name Aurora)",
        '{"name": "turn_on", "arguments": {"name": "Aurora"}}',
        "Turn on the paper lantern",
        '{"name": "turn_on", "arguments": {"name": "paper lantern"}}',
        "Turn on the fan",
    ]
    assert not any(re.search(r"<\w+>", text) for text in turns)


def test_every_tool_has_an_example_call(render_turns):
    names = [f"tool_{index}" for index in range(12)]
    turns = render_turns([REQUEST], [{"name": name} for name in names])
    called_names = {json.loads(text)["name"] for role, text in turns if role == "assistant" and text.startswith("{")}
    assert called_names >= set(names)


def test_instructions_follow_all_leading_system_messages(render_turns):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be kind."}, REQUEST]
    first, second, third = render_turns(messages, [TURN_ON])[:3]
    assert (first, second[0], third[0]) == (("system", "Be brief."), "system", "user")
    assert second[1].startswith("Be kind.\n\nYou can call") and json.dumps(TURN_ON["function"]) in second[1]


def test_example_arguments_satisfy_the_schema():
    properties = {
        "enum": {"enum": ["up", "down"]},
        "bounded": {"type": "integer", "minimum": 1, "maximum": 3},
        "number": {"type": "number", "minimum": 100},
        "nullable": {"anyOf": [{"type": "null"}, {"type": ["null", "boolean"]}]},
        "nested": {"type": "array", "items": {"$ref": "#/$defs/event"}},
    }
    event = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    schema = {"properties": {**properties, "optional": {}}, "required": list(properties), "$defs": {"event": event}}
    expected = {"enum": "up", "bounded": 3, "number": 100, "nullable": True, "nested": [{"day": "2021-03-14"}]}
    assert make_example_arguments(schema) == expected
    expected |= {"enum": "down", "nullable": False, "nested": [{"day": "2019-11-02"}]}
    assert make_example_arguments(schema, alternate=True) == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {f"child_{index}": {"$ref": "#"} for index in range(30)}},
        {"properties": {"a": {"$ref": "#/absent/key"}, "b": 7, "c": {"type": [], "enum": 3}}, "required": "a"},
        {"properties": [1], "type": "array"},
    ],
)
def test_recursive_or_malformed_schema_gives_a_small_example(schema):
    arguments = make_example_arguments(schema)
    assert isinstance(arguments, dict) and len(json.dumps(arguments)) < 5000


@pytest.mark.real
def test_default_model_calls_only_a_tool_that_fits():
    with edgeinfer.load("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
        for device in ("fan", "lamp", "heater", "radio", "oven", "printer"):
            result = model.generate(f"Turn on the {device}", tools=[TURN_ON], max_new_tokens=40)
            assert [(call.name, call.arguments) for call in result.tool_calls] == [("turn_on", {"name": device})]
        result = model.generate("Lock the door", tools=[TURN_ON], max_new_tokens=40)
        assert (result.text, result.tool_calls) == (UNKNOWN_TOOL_TEXT, [])
        result = model.generate("Who wrote Hamlet?", tools=[TURN_ON], max_new_tokens=16)
        assert "Shakespeare" in result.text and not result.tool_calls
