"""Tool-call syntax as data: delimiters around one of four argument encodings.

The tool calls of an assistant message have this structure:

    section_start CALL (separator CALL)* section_end
    CALL = call_start NAME [call_id] name_end ARGUMENTS call_end

Most formats are derived from the chat template (format_detection.py). This module lists the others.
"""

import re
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from edgeinfer.structured.scanner import TAG, WILDCARD, get_first_lexeme, split_lexemes

# A `call_start` that opens a JSON object, whose first key or a later string value is the function name.
_OBJECT_START = re.compile(r"""\{\s*["'].*""", re.DOTALL)


@dataclass(frozen=True)
class JsonArguments:
    """{"city": "Oslo", "days": 3}"""

    is_compact: bool = False  # no space after commas and colons


@dataclass(frozen=True)
class PythonArguments:
    """(city="Oslo", days=3)"""


@dataclass(frozen=True)
class RawStringArguments:
    """{city:<|"|>Oslo<|"|>,days:3}, as in Gemma 4. Keys are unquoted, and strings are not escaped."""

    quote: str
    sorts_keys: bool = False


@dataclass(frozen=True)
class TagArguments:
    """key_start KEY key_end VALUE value_end for each argument. Strings are unquoted, and other values are JSON."""

    key_start: str
    key_end: str
    value_end: str
    separator: str = ""
    uses_cdata: bool = False  # strings that contain markup are wrapped in <![CDATA[...]]>


ArgumentEncoding = JsonArguments | PythonArguments | RawStringArguments | TagArguments


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    section_start: str = ""
    call_start: str = ""
    call_id: str = ""  # a delimiter after the name, which is optional in the model's output
    name_end: str = ""
    arguments: ArgumentEncoding = JsonArguments()
    call_end: str = ""
    separator: str = ""
    section_end: str = ""
    turn_end: str = ""  # skipped if it follows the calls; usually a stop token
    supports_parallel_calls: bool = True
    allows_empty_section: bool = False  # a section without calls means that the model calls no tool

    @property
    def call_prefix(self) -> str:
        """The text before the first function name."""
        return (self.section_start + self.call_start).lstrip()

    @cached_property
    def is_call_object(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return isinstance(self.arguments, JsonArguments) and _OBJECT_START.search(self.call_start) is not None

    @cached_property
    def name_key(self) -> str | None:
        """The key of the function name in a call object."""
        return _find_last_key(self.call_start)

    @cached_property
    def arguments_key(self) -> str | None:
        """The key of the arguments in a call object."""
        return _find_last_key(self.name_end)

    @cached_property
    def without_json_syntax(self) -> "ToolCallFormat":
        """The format without the JSON syntax of its call objects, which are parsed as values in any key order."""
        if not self.is_call_object:
            return self
        return replace(
            self,
            section_start=self.section_start.rstrip().removesuffix("["),
            call_start=_OBJECT_START.sub("", self.call_start).rstrip().removesuffix("["),
            call_end=self.call_end.rpartition("}")[2].lstrip().removeprefix("]"),
            separator=self.separator.strip(", \n"),
            section_end=self.section_end.lstrip().removeprefix("]"),
        )

    @cached_property
    def is_untagged(self) -> bool:
        """Whether no markup precedes a call. Such calls are recognized only before any text."""
        return not self.without_json_syntax.call_prefix.strip("[ \n")

    def list_delimiters(self) -> list[str]:
        values = [*astuple(self), *astuple(self.arguments)]
        return [value for value in values if isinstance(value, str)]

    def list_triggers(self, names: list[str], *, includes_name: bool) -> list[str]:
        """Returns the prefixes that show that the model has started a call to one of `names`.

        A prefix ends with the name if `includes_name`, or if the format has no opening markup.
        """
        first_lexeme = get_first_lexeme(self.call_prefix)
        if not includes_name and TAG.fullmatch(first_lexeme):
            return [first_lexeme]
        if not includes_name and self.call_prefix.startswith("<"):
            return [self.call_prefix.partition(WILDCARD)[0]]
        return [self.call_prefix + name + self.name_end[:1] for name in names]


def _find_last_key(delimiter: str) -> str | None:
    keys = re.findall(r"(\w+)[\"']\s*:", delimiter)
    return keys[-1] if keys else None


def _make_call_object_format(before: str = "", after: str = "", separator: str = "\n") -> ToolCallFormat:
    return ToolCallFormat(
        call_start=before + '{"name": "', name_end='", "arguments": ', call_end="}" + after, separator=separator
    )


HERMES_START_TAG = "<tool_call>"
HERMES = _make_call_object_format(f"{HERMES_START_TAG}\n", "\n</tool_call>")
UNTAGGED_JSON = _make_call_object_format()
_JSON_LIST = replace(UNTAGGED_JSON, section_start="[", separator=", ", section_end="]")
_SMOLLM2 = replace(_JSON_LIST, section_start="<tool_call>[", section_end="]</tool_call>", allows_empty_section=True)
_PYTHON_LIST = ToolCallFormat(section_start="[", arguments=PythonArguments(), separator=", ", section_end="]")
_LFM2 = replace(_PYTHON_LIST, section_start="<|tool_call_start|>[", section_end="]<|tool_call_end|>")
_GRANITE_3 = replace(_JSON_LIST, section_start="<|tool_call|>[")
_PHI_4_MINI = replace(_GRANITE_3, section_end="]<|/tool_call|>")
_LLAMA_3_PYTHON_TAG = _make_call_object_format("<|python_tag|>")
_KIMI_K2 = ToolCallFormat(
    section_start="<|tool_calls_section_begin|>",
    call_start="<|tool_call_begin|>functions.",
    name_end=f":{WILDCARD}<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    section_end="<|tool_calls_section_end|>",
)
_QWEN3_CODER = ToolCallFormat(
    call_start="<tool_call>\n<function=",
    name_end=">",
    arguments=TagArguments("\n<parameter=", ">\n", "\n</parameter>"),
    call_end="\n</function>\n</tool_call>",
    separator="\n",
)
# gpt-oss writes the recipient after the channel, while its template writes it before.
_HARMONY = ToolCallFormat(
    call_start="<|channel|>commentary to=functions.",
    call_id=" <|constrain|>",
    name_end="json<|message|>",
    turn_end="<|call|>",
    supports_parallel_calls=False,
)

# For templates that ignore tools, whose models get the built-in tool prompt.
BUILTIN_FORMATS = (UNTAGGED_JSON, _SMOLLM2, HERMES)

# For templates that list tools but render no calls. The key is text in the prompt, or a token in the vocabulary.
FORMATS_BY_MARKER = {
    "<|/tool_call|>": _PHI_4_MINI,
    "<|tool_call|>": _GRANITE_3,
    "<|tool_call_start|>": _LFM2,
    "<|tool_calls_section_begin|>": _KIMI_K2,
    "<parameter=": _QWEN3_CODER,
    "<tool_call>": HERMES,
    "tool_declare<|im_middle|>": _KIMI_K2,
    "List of tools: ": _LFM2,
}


def list_alternate_formats(native: ToolCallFormat) -> list[ToolCallFormat]:
    """Returns the other tagged formats that a model trained on `native` is known to write."""
    alternates = [HERMES]
    if native.is_untagged:
        alternates.append(_LLAMA_3_PYTHON_TAG)
    if "<|channel|>commentary" in native.name_end:
        alternates.append(_HARMONY)
    return alternates


def list_fallback_formats(native: ToolCallFormat) -> list[ToolCallFormat]:
    """Returns formats for calls whose opening tag is missing. They are accepted only at a completion's end."""
    closing_lexemes = split_lexemes((native.call_end + native.section_end).rstrip())
    closing_tag = closing_lexemes[-1] if closing_lexemes and TAG.fullmatch(closing_lexemes[-1]) else ""
    fallbacks = [replace(UNTAGGED_JSON, turn_end=closing_tag)]
    if isinstance(native.arguments, PythonArguments):
        fallbacks.append(replace(_PYTHON_LIST, turn_end=closing_tag))
    inner_call_prefix = native.call_prefix.removeprefix(get_first_lexeme(native.call_prefix)).lstrip()
    if inner_call_prefix.startswith("<") and not native.section_start:
        call_end = native.call_end.rstrip().removesuffix(closing_tag)
        fallbacks.append(replace(native, call_start=inner_call_prefix, call_end=call_end, turn_end=closing_tag))
    return fallbacks
