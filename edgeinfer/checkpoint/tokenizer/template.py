"""Reads a checkpoint's chat templates, and renders them in a sandbox with the Jinja extensions of transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
import numpy as np

from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.files import format_cause
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.common.concurrency import cached_property
from edgeinfer.common.errors import CheckpointError, InputError

_PROBE_TEXT = "templateprobe"
_USER = {"role": "user", "content": "Question"}
# By role, the messages before and after the one that is probed.
_PROBE_CONTEXTS: dict[str, tuple[list[dict[str, str]], list[dict[str, str]]]] = {
    "user": ([], []),
    "system": ([], [_USER]),
    "developer": ([], [_USER]),
    "assistant": ([_USER], [_USER]),
    "tool": ([_USER, {"role": "assistant", "content": "Reply"}], []),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # in order of precedence


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it per instance)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line_number = next(parser.stream).lineno
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number
        )


class _Namespace(jinja2.utils.Namespace):
    """Rejects names such as `__html__`, since Python and Jinja look those up without the sandbox's checks."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.TemplateError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dump_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _convert_to_json_value(value: object) -> object:
    """Replaces a value that JSON cannot encode. The sandbox would let a template call an array's `tofile`."""
    if isinstance(value, np.bool | np.integer | np.floating):
        return value.item()
    return dict(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"


_ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _dump_json
_ENVIRONMENT.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda format: datetime.now().strftime(format),
    # Functions instead of classes, since a class's unbound methods could mutate objects that the sandbox protects.
    dict=lambda *pairs, **values: dict(*pairs, **values),
    namespace=lambda *pairs, **values: _Namespace(*pairs, **values),
)


class _CompiledTemplate(NamedTuple):
    syntax_tree: jinja2.nodes.Template
    template: jinja2.Template


class ChatTemplate:
    """One template, compiled on first use. `constants` are variables that are always set, such as `bos_token`."""

    def __init__(self, source: str, origin: str, constants: Mapping[str, str]) -> None:
        self._source = source
        self._origin = origin
        self._constants = constants
        self._requires_parts_by_role: dict[str, bool] = {}

    @cached_property
    def variables(self) -> set[str]:
        """Every name in the template. Assigned names count too, since templates assign defaults to their inputs."""
        return {node.name for node in self._compiled.syntax_tree.find_all(jinja2.nodes.Name)}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        return self._run_template([self._prepare_message(message) for message in messages], variables)

    def _prepare_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Drops null fields and aliases the reasoning, as transformers does. Wraps strings if parts are required."""
        fields = {key: value for key, value in message.items() if value is not None}
        reasoning = next((fields[key] for key in REASONING_KEYS if key in fields), None)
        if reasoning is not None:
            fields = {"thinking": reasoning, **fields, "reasoning_content": reasoning}
        if isinstance(fields.get("content"), str) and self._requires_parts(fields.get("role")):
            fields["content"] = [{"type": "text", "text": fields["content"]}]
        return fields

    def _requires_parts(self, role: object) -> bool:
        """Whether a message of `role` is rendered only as a list of parts. Some vision templates omit a string."""
        probed_role = role if isinstance(role, str) and role in _PROBE_CONTEXTS else "user"
        if probed_role not in self._requires_parts_by_role:
            parts = [{"type": "text", "text": _PROBE_TEXT}]
            required = not self._renders_probe(probed_role, _PROBE_TEXT) and self._renders_probe(probed_role, parts)
            self._requires_parts_by_role[probed_role] = required
        return self._requires_parts_by_role[probed_role]

    def _renders_probe(self, role: str, content: object) -> bool:
        before, after = ([self._prepare_message(message) for message in messages] for messages in _PROBE_CONTEXTS[role])
        try:
            return _PROBE_TEXT in self._run_template([*before, {"role": role, "content": content}, *after], {})
        except InputError:
            return False

    def _run_template(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        template = self._compiled.template
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._constants}
        try:
            context_json = json.dumps({**defaults, **variables, "messages": messages}, default=_convert_to_json_value)
            # On an error, `Template.render` creates a reference cycle with the callers' frames, and so the model.
            return "".join(template.root_render_func(template.new_context(json.loads(context_json))))
        except Exception as error:  # a template's expressions can raise any Python exception
            raise InputError(
                f"the chat template in {self._origin} rejected these messages ({format_cause(error)})",
                hint="change them, or pass plain text with chat=False",
            ) from error

    @cached_property
    def _compiled(self) -> _CompiledTemplate:
        try:
            syntax_tree = _ENVIRONMENT.parse(self._source)
            return _CompiledTemplate(syntax_tree, _ENVIRONMENT.from_string(syntax_tree))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise CheckpointError(
                f"the chat template in {self._origin} is invalid ({format_cause(error)})",
                hint="correct it, or pass plain text with chat=False",
            ) from error


def read_templates(
    files: MetadataFiles, tokenizer_config: Config, constants: Mapping[str, str]
) -> dict[str, ChatTemplate]:
    """Returns a checkpoint's templates by name, from the first source that has any.

    The order is that of transformers' processors; its tokenizers differ only in ignoring chat_template.json.
    """
    templates = _read_config_templates(files.read_config("chat_template.json"), constants)
    if templates:
        return templates
    file_names = {Path(name).stem: name for name in files.match_names(["additional_chat_templates/*.jinja"])}
    if "chat_template.jinja" in files:
        file_names["default"] = "chat_template.jinja"
    templates = {
        name: ChatTemplate(files.read_text(file_name), str(files.get_path(file_name)), constants)
        for name, file_name in file_names.items()
    }
    return templates or _read_config_templates(tokenizer_config, constants)


def _read_config_templates(config: Config, constants: Mapping[str, str]) -> dict[str, ChatTemplate]:
    match config.get("chat_template") or {}:
        case str(source):
            sources = Config({"default": source}, config.origin)
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            sources = Config({str(entry.get("name")): entry.get("template") for entry in entries}, config.origin)
        case dict(sources_by_name):
            sources = Config(sources_by_name, config.origin)
        case _:
            raise config.make_invalid_error("chat_template", "a template or a list of named templates")
    return {name: ChatTemplate(sources.get_string(name), config.origin, constants) for name in sources.as_dict()}
