"""Describes tools, calls and results in ordinary messages, for chat templates that cannot render them.

Small models follow example turns better than instructions, and are sensitive to their wording and order. Measure any
change here with benchmarks/tool_calls.py.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.options import Options
from edgeinfer.inputs.messages import Message, Part, get_function, join_content
from edgeinfer.inputs.rewrites import Rewrite, add_result_names, count_leading_system_messages, dump_json
from edgeinfer.inputs.tool_examples import COMMON_NOUNS, make_example_arguments
from edgeinfer.structured import schemas
from edgeinfer.structured.chat_format import get_chat_format

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, answer with only a JSON object that has its name and arguments.
If none is needed, answer in plain words."""
_RESULT_PREFIX = "Result of {name}: "
_RESULTS_SUFFIX = "Now tell me what this result says, in plain words."
_MAX_COMMAND_EXAMPLES = 8  # bounds the length of the prompt


class _Example(NamedTuple):
    request: str
    completion: str


_GREETING = _Example("Good morning!", "Good morning! How can I help?")
# A small model does not decline a command that no tool fits: it misuses a listed tool. After this example it names a
# function that is not listed instead, which the output parser recognizes and reports as text.
_UNLISTED_CALL = _Example("Wash the car", '{"name": "wash", "arguments": {"item": "car"}}')
_QUESTION = _Example("Who painted the Mona Lisa?", "Leonardo da Vinci painted it.")


def add_tool_prompt(messages: list[Message], options: Options, tokenizer: Tokenizer) -> tuple[list[Message], Options]:
    """Returns the messages and options for the template. The options keep their tools only if it lists them itself."""
    offered = schemas.get_offered_tools(options)
    if offered and get_chat_format(tokenizer).lists_tools:
        return messages, options
    if offered:
        functions = [function for function in map(schemas.get_function, options.tools) if function["name"] in offered]
        messages = _add_instructions(_convert_tool_history(messages, tagged=False), functions)
    return messages, replace(options, tools=()) if options.tools else options


def get_history_fallbacks(tokenizer: Tokenizer, messages: list[Message]) -> list[Rewrite]:
    """Returns the rewrites for a template that omits or rejects the calls or results in `messages`, mildest first."""
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return []
    if not get_chat_format(tokenizer).lists_tools:  # the model was not trained on the tool role either
        return [partial(_convert_tool_history, tagged=False)]
    return [partial(_convert_calls, tagged=True), partial(_convert_tool_history, tagged=True)]


def _add_instructions(messages: list[Message], functions: list[Mapping[str, Any]]) -> list[Message]:
    instructions: list[Part] = [_INSTRUCTIONS.format(functions="\n".join(map(dump_json, functions)))]
    system_count = count_leading_system_messages(messages)
    system_messages = messages[:system_count] or [{"role": "system", "content": []}]
    last = system_messages.pop()
    system_messages.append({**last, "content": join_content([last["content"], instructions], "\n\n")})

    # The most recent examples have the most influence, so the calls to the listed functions come last.
    examples = [_GREETING, _UNLISTED_CALL, _QUESTION]
    examples += map(_make_description_example, functions)
    examples += map(_make_command_example, functions[:_MAX_COMMAND_EXAMPLES])
    turns: list[Message] = []
    for request, completion in examples:
        turns += [{"role": "user", "content": [request]}, {"role": "assistant", "content": [completion]}]
    return [*system_messages, *turns, *messages[system_count:]]


def _make_description_example(function: Mapping[str, Any]) -> _Example:
    """Words the request like "Turn on a device (name Aurora)". The model learns to take values from the request."""
    arguments = make_example_arguments(function.get("parameters") or {})
    description = str(function.get("description") or "").strip().partition("\n")[0]
    request = description or _convert_to_words(function["name"])
    if arguments:
        values = (f"{key} {_format_value(value)}" for key, value in arguments.items())
        request += f" ({', '.join(values)})"
    return _Example(request, _format_call(function["name"], arguments))


def _make_command_example(function: Mapping[str, Any]) -> _Example:
    """Words the request like "Turn on the paper lantern"."""
    arguments = make_example_arguments(function.get("parameters") or {}, alternate=True)
    values = (f"the {value}" if value in COMMON_NOUNS else _format_value(value) for value in arguments.values())
    request = " ".join([_convert_to_words(function["name"]), *values])
    return _Example(request, _format_call(function["name"], arguments))


def _convert_to_words(function_name: str) -> str:
    return function_name.replace("_", " ").capitalize()


def _format_value(value: object) -> str:
    return dump_json(value) if isinstance(value, dict | list) else str(value)


def _convert_tool_history(messages: list[Message], *, tagged: bool) -> list[Message]:
    """Converts calls to assistant text, and each run of results to one user message."""
    converted: list[Message] = []
    messages = _convert_calls(messages, tagged=tagged)
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            lines = [[_format_result_prefix(result), *result["content"]] for result in run]
            converted.append({"role": "user", "content": join_content([*lines, ["\n" + _RESULTS_SUFFIX]], "\n")})
        else:
            converted += run
    return converted


def _convert_calls(messages: list[Message], *, tagged: bool) -> list[Message]:
    """Appends each message's calls to its text, in <tool_call> tags if `tagged`."""
    converted: list[Message] = []
    for message in add_result_names(messages):
        if "tool_calls" in message:
            message = dict(message)
            functions = map(get_function, message.pop("tool_calls"))
            calls = [_format_call(function.get("name"), function["arguments"]) for function in functions]
            lines = [[f"<tool_call>{call}</tool_call>" if tagged else call] for call in calls]
            message["content"] = join_content([message["content"], *lines], "\n")
        converted.append(message)
    return converted


def _format_result_prefix(result: Message) -> str:
    return _RESULT_PREFIX.format(name=result.get("name") or "the call")


def _format_call(name: object, arguments: object) -> str:
    return dump_json({"name": name, "arguments": arguments})
