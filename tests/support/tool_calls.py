"""Tool definitions, small chat templates for each tool-call format, and completions in those formats."""

import json

from edgeinfer.structured import tool_formats
from edgeinfer.structured.chat_format import get_chat_format
from edgeinfer.structured.completion_parser import CompletionParser, CompletionSyntax, ReasoningFormat
from support.fake_generation import CALL_TOKENS, TEMPLATES, THINK_TOKENS, FakeGenerator, make_tokenizer, tool

WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 9})
PAINT = tool(
    "paint",
    ["color", "where"],
    color={"type": "string", "enum": ["red", "12"]},
    where={"$ref": "#/$defs/point"},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
)
PAINT["function"]["parameters"]["$defs"] = {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}
TOOLS = [WEATHER, PAINT, {"type": "function", "function": {"name": "ping"}}]
PARAMETERS = {entry["function"]["name"]: entry["function"].get("parameters", {}) for entry in TOOLS}
WEATHER_CALL = ("weather", {"city": "Oslo", "days": 2})
ARGUMENTS = json.dumps(WEATHER_CALL[1])

_MACROS = (
    "{% macro raw(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ raw(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ raw(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro text(v) %}{{ v if v is string else v | tojson }}{% endmacro %}"
)


def make_template(call, section_start="", separator="", section_end=""):
    """Returns a template that renders each call with `call`, in which `f` is the function."""
    return (
        _MACROS + "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{section_start}{{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}"
        f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}{section_end}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


_FOR_ARGUMENTS = "{% for k, v in f.arguments | items %}"
# From `python` on, the delimiters are invented, so they can only be derived from the template.
FORMAT_TEMPLATES = TEMPLATES | {
    "listed": make_template("{{ f | tojson }}", "[TOOL_CALLS] [", ", ", "]"),
    "python": make_template(
        "{{ f.name }}(" + _FOR_ARGUMENTS + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})",
        "<run>[",
        ", ",
        "]</run>",
    ),
    "raw_strings": make_template("<go>do:{{ f.name }}{{ raw(f.arguments) }}</go>"),
    "key_value": make_template(
        f"<use>{{{{ f.name }}}}{_FOR_ARGUMENTS}<k>{{{{ k }}}}</k><v>{{{{ text(v) }}}}</v>{{% endfor %}}</use>"
    ),
    "typed_attributes": make_template(
        f'<op id="{{{{ loop.index }}}}" name="{{{{ f.name }}}}">{_FOR_ARGUMENTS}<arg name="{{{{ k }}}}" '
        """kind="{{ 'text' if v is string else 'json' }}">{{ text(v) }}</arg>{% endfor %}</op>""",
        "<ops>\n",
        "\n",
        "</ops>",
    ),
    "name_as_key": make_template('{"{{ f.name }}": {{ f.arguments | tojson }}}', "<acts>[", ", ", "]</acts>"),
    "custom_keys": make_template('<act>{"verb": "{{ f.name }}", "with": {{ f.arguments | tojson }}}</act>'),
}
COMPLETIONS = {
    "tagged": f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "parameters": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "bare": f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    "listed": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}]',
    "named": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    "plain": f'{{"name": "weather", "arguments": {ARGUMENTS}}}',
    "python": "<run>[weather(city='Oslo', days=2)]</run>",
    "raw_strings": "<go>do:weather{city:<q>Oslo<q>,days:2}</go>",
    "key_value": "<use>weather<k>city</k><v>Oslo</v><k>days</k><v>2</v></use>",
    "typed_attributes": '<ops>\n<op id="1" name="weather"><arg name="city" kind="text">Oslo</arg>'
    '<arg name="days" kind="json">2</arg></op></ops>',
    "name_as_key": f'<acts>[{{"weather": {ARGUMENTS}}}]</acts>',
    "custom_keys": f'<act>{{"verb": "weather", "with": {ARGUMENTS}}}</act>',
}
_SPECIAL_TOKENS = {
    "python": ("<run>", "</run>"),
    "raw_strings": ("<go>", "</go>", "<q>"),
    "key_value": ("<use>", "</use>", "<k>", "</k>", "<v>", "</v>"),
}


def create_generators(directory):
    """Returns a FakeGenerator for each format, by name."""
    generators = {}
    for name, template in FORMAT_TEMPLATES.items():
        (directory / name).mkdir()
        tokenizer = make_tokenizer(directory / name, template, _SPECIAL_TOKENS.get(name, CALL_TOKENS))
        generators[name] = FakeGenerator(tokenizer)
    return generators


def get_calls(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def parse_chunks(generator, chunks, starts_in_reasoning=False):
    """Returns the reasoning, the text and the calls of a completion that arrives in `chunks`."""
    chat_format = get_chat_format(generator.tokenizer)
    syntax = CompletionSyntax(
        reasoning=ReasoningFormat(*THINK_TOKENS),
        call_formats=chat_format.parsed_call_formats,
        fallback_formats=tool_formats.list_fallback_formats(chat_format.call_formats[0]),
    )
    parser = CompletionParser(syntax, PARAMETERS, starts_in_reasoning=starts_in_reasoning)
    deltas = [*map(parser.push, chunks), parser.push("", is_last=True)]
    items = [item for delta in deltas for item in delta.items]
    reasoning = "".join(delta.reasoning for delta in deltas)
    text = "".join(item for item in items if isinstance(item, str))
    return reasoning, text, [(item.name, item.arguments) for item in items if not isinstance(item, str)]


def split_text(text, offsets):
    offsets = sorted(offsets)
    return [text[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
