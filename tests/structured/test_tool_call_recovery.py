"""Nearly well-formed tool calls are recovered, and everything else stays text."""

import pytest

from edgeinfer.structured.call_parser import CallParser
from edgeinfer.structured.completion_parser import UNKNOWN_TOOL_TEXT
from support.fake_generation import TEMPLATES, THINK_TOKENS, FakeGenerator, make_tokenizer, tool
from support.tool_calls import ARGUMENTS, COMPLETIONS, TOOLS, WEATHER_CALL, get_calls, parse_chunks

CALL_OBJECT = COMPLETIONS["plain"]
TAGGED_CALL = COMPLETIONS["tagged"]


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("tagged", CALL_OBJECT),
        ("tagged", f"[{CALL_OBJECT}]"),
        ("tagged", f"{CALL_OBJECT}\n</tool_call>"),
        ("tagged", f"```json\n{CALL_OBJECT}\n```\n"),
        ("tagged", f"```\n{CALL_OBJECT}"),
        ("tagged", f"```xml\n{TAGGED_CALL}\n```"),
        ("tagged", f"<tool_call>\n```json\n{CALL_OBJECT}\n```\n</tool_call>"),
        ("tagged", f"<tool_call>\n{CALL_OBJECT}\n"),
        ("tagged", f"<tool_call>\n{CALL_OBJECT}\n</tool"),
        ("tagged", f"<tool_call>{COMPLETIONS['bare']}</tool_call>"),
        (
            "tagged",
            '<tool_call>{"arguments": "{\\"city\\": \\"Oslo\\", \\"days\\": 2}", "name": "weather"}</tool_call>',
        ),
        ("tagged", "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo', 'days': 2,},}</tool_call>"),
        ("tagged", f'<tool_call>{{"type": "function", "function": {CALL_OBJECT}}}</tool_call>'),
        ("tagged", '<tool_call>{"name": "weather", "city": "Oslo", "days": 2}</tool_call>'),
        ("bare", CALL_OBJECT),
        ("bare", f"```json\n{CALL_OBJECT}\n```"),
        ("bare", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}'),
        ("plain", TAGGED_CALL),
        ("plain", f"<tool_call>[{CALL_OBJECT}]</tool_call>"),
        ("listed", f"[TOOL_CALLS]{CALL_OBJECT}"),
        ("named", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"),
        ("parameters", TAGGED_CALL),
        ("parameters", COMPLETIONS["parameters"].removeprefix("<tool_call>")),
        ("parameters", COMPLETIONS["parameters"].removesuffix("</tool_call>")),
        ("parameters", COMPLETIONS["parameters"].removesuffix("</function>\n</tool_call>")),
        ("parameters", COMPLETIONS["parameters"].replace("2\n</parameter>", "2")),
        ("python", "[weather(city='Oslo', days=2)]"),
        ("python", '<run>[weather(city = """Oslo""", days=2,)'),
        ("raw_strings", f"<go>do:weather{ARGUMENTS}"),
        ("key_value", "<use>weather\n<k>city</k>\n<v>Oslo</v>\n<k>days</k>\n<v>2</v>\n"),
    ],
)
def test_nearly_well_formed_call_is_recovered(generators, format_name, text):
    result = generators[format_name].generate_scripted(text, tools=TOOLS)
    assert (result.text, get_calls(result)) == ("", [WEATHER_CALL])


@pytest.mark.parametrize("separator", ["; ", ", ", "\n", ""])
@pytest.mark.parametrize("wrapper", ["{}", "<tool_call>{}</tool_call>", "```json\n{}\n```"])
@pytest.mark.parametrize("format_name", ["bare", "tagged"])
def test_consecutive_call_objects_are_separate_calls(generators, format_name, wrapper, separator):
    result = generators[format_name].generate_scripted(
        wrapper.format(CALL_OBJECT + separator + CALL_OBJECT), tools=TOOLS
    )
    assert (result.text, get_calls(result)) == ("", [WEATHER_CALL] * 2)


@pytest.mark.parametrize(
    ("format_name", "text", "expected"),
    [
        ("key_value", "<use>f<k>a</k><v>['x', (1, None), {'k': True}]</v></use>", ["x", [1, None], {"k": True}]),
        (
            "tagged",
            "<tool_call>{'name': 'f', 'arguments': {'a': [False, 'it\\'s\\x21']}}</tool_call>",
            [False, "it's!"],
        ),
        ("tagged", '<tool_call>{"name": "f", "arguments": {"a": "1\n\\d\\ud83d\\ude00"}}</tool_call>', "1\n\\d😀"),
        ("python", "<run>[f(a='it's 5 o'clock')]</run>", "it's 5 o'clock"),
    ],
)
def test_python_literals_are_converted(generators, format_name, text, expected):
    assert get_calls(generators[format_name].generate_scripted(text, tools=[tool("f", a={})])) == [
        ("f", {"a": expected})
    ]


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("tagged", '{"name": "absent", "arguments": {}}'),
        ("tagged", '{"name": "weather"}'),
        ("tagged", '{"name": "weather_station", "arguments": {}}'),
        ("tagged", '{"name": "weather", "description": "A definition", "parameters": {}}'),
        ("tagged", '{"weather": {"city": "Oslo"}}'),
        ("tagged", f"{CALL_OBJECT} is how a call looks."),
        ("tagged", f"For example:\n```json\n{CALL_OBJECT}\n```"),
        ("tagged", "```python\nprint(1)\n```"),
        ("tagged", "[1, 2]; <tool_call> is a tag"),
        ("bare", '{"name": "absent", "parameters": {}}'),
        ("plain", '{"name": "Ada", "age": 3}'),
        ("python", "[print(1)] and weather(city='Oslo')"),
        ("parameters", "<tool_call>\n<function=weather>\n"),
        ("parameters", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
    ],
)
def test_text_that_is_not_a_call_is_unchanged(generators, format_name, text):
    result = generators[format_name].generate_scripted(text, tools=TOOLS)
    assert (result.text, result.tool_calls) == (text, [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "absent", "arguments": {}}',
        '{"name": "ping", "arguments": [1]}',
        '{"name": ["ping"]}',
        '{"name": "ping", "unknown": {"a": 1}}',
        '{"name": "ping", "arguments": {"a": 1e999}}',
        '{"name": "ping", "arguments": {"a": "\\ud800"}}',
        '{"name": "ping", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}",
        '{"name": "ping"',
        '{"name": "ping',
        "[]",
    ],
    ids=lambda body: body[:44],
)
def test_malformed_call_stays_text_and_the_next_call_is_parsed(generators, body):
    malformed = f"<tool_call>{body}</tool_call>"
    result = generators["tagged"].generate_scripted(malformed + TAGGED_CALL, tools=TOOLS)
    assert (result.text, get_calls(result)) == (malformed, [WEATHER_CALL])


def test_call_in_unclosed_reasoning_counts_only_at_the_end(tmp_path):
    generator = FakeGenerator(make_tokenizer(tmp_path, TEMPLATES["tagged"], THINK_TOKENS))
    result = generator.generate_scripted(f"<think>I will.\n{TAGGED_CALL}\n{TAGGED_CALL}\n", tools=TOOLS)
    assert (result.reasoning, result.text, get_calls(result)) == ("I will.", "", [WEATHER_CALL] * 2)
    for ending, reasoning in ((" or not", f"{TAGGED_CALL} or not"), ("</think>", TAGGED_CALL)):
        result = generator.generate_scripted(f"<think>{TAGGED_CALL}{ending}", tools=TOOLS)
        assert (result.reasoning, result.tool_calls) == (reasoning, [])
    text = f"<think>{TAGGED_CALL}"
    assert generator.generate_scripted(text, tools=TOOLS, max_new_tokens=len(generator.ids(text))).tool_calls == []


def test_repeated_malformed_calls_are_rescanned_a_bounded_number_of_times(generators, monkeypatch):
    attempts = []
    read_section = CallParser.read_section

    def record_attempt(parser, on_calls):
        attempts.append(parser)
        return read_section(parser, on_calls)

    monkeypatch.setattr(CallParser, "read_section", record_attempt)
    completion = ("<run>[weather(city='" + "a" * 100) * 200  # Each string runs to the end of the completion.
    assert parse_chunks(generators["python"], [completion]) == ("", completion, [])
    assert len(attempts) < 200


def test_empty_list_means_no_call_with_the_builtin_prompt(generators):
    result = generators["plain"].generate_scripted("<tool_call>[]</tool_call>\nHello", tools=TOOLS)
    assert (result.text, result.tool_calls) == ("Hello", [])


@pytest.mark.parametrize("wrapper", ["{}", "<tool_call>[{}]</tool_call>"])
def test_unknown_tool_ends_the_completion_with_the_builtin_prompt(generators, wrapper):
    unknown_call = wrapper.format('{"name": "lock", "arguments": {"name": "door"}}')
    result = generators["plain"].generate_scripted(unknown_call, tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == (UNKNOWN_TOOL_TEXT, [], "stop")
    assert len(result.tokens) < len(generators["plain"].ids(unknown_call))
    result = generators["plain"].generate_scripted(f"{CALL_OBJECT}\n{unknown_call}", tools=TOOLS)
    assert (result.text, get_calls(result), result.finish_reason) == ("", [WEATHER_CALL], "stop")
