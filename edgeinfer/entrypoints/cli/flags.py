"""Flags that several commands share, and the checks that apply to the flags of every command."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from edgeinfer.common.options import OPTION_TYPES, PROMPT_OPTIONS, Options, format_value, suggest_name

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def check_flags(context: click.Context, arguments: list[str]) -> None:
    """Raises `UsageError` for an unknown flag, or a repeated single-valued flag, of which click would keep the last."""
    try:
        _, _, occurrences = context.command.make_parser(context).parse_args(list(arguments))
    except click.NoSuchOption as error:
        flags = [flag for flag in context.command.get_params(context) if isinstance(flag, click.Option)]
        names = [name for flag in flags for name in (*flag.opts, *flag.secondary_opts)]
        hint = suggest_name(error.option_name, names) or "--help lists the options"
        raise click.UsageError(f"No such option {error.option_name!r}; {hint}") from error
    for flag, count in Counter(occurrences).items():
        if count > 1 and isinstance(flag, click.Option) and not _is_repeatable(flag):
            name = "/".join([*flag.opts, *flag.secondary_opts])
            raise click.UsageError(f"{name} is given {count} times, but takes one value; give it once")


def _is_repeatable(flag: click.Option) -> bool:
    """A switch without a negative form, such as --json, has only one possible value."""
    return flag.multiple or (flag.is_flag and not flag.secondary_opts)


def _group_flags(keyword: str, flags: dict[str, Decorator]) -> Decorator:
    """Returns a decorator that adds `flags` to a command, and passes those that were given as the dict `keyword`."""

    def add_flags(command: Command) -> Command:
        @functools.wraps(command)
        def call_with_group(*args: Any, **values: Any) -> Any:
            group = {name: values.pop(name) for name in flags}
            values[keyword] = {name: value for name, value in group.items() if value not in (None, ())}
            return command(*args, **values)

        decorated: Command = call_with_group
        for add_flag in reversed(flags.values()):
            decorated = add_flag(decorated)
        return decorated

    return add_flags


def _parse_json_flag(value: str) -> Any:
    """Parses `value` as a JSON object or array, or else as the path of a JSON file."""
    is_literal = value.lstrip().startswith(("{", "["))
    try:
        return json.loads(value if is_literal else Path(value).read_bytes())
    except OSError as error:
        raise click.BadParameter(
            f"{format_value(value)} is neither JSON nor a readable file ({error.strerror}); "
            "give a JSON object, a JSON array or a path"
        ) from error
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{format_value(value)} holds invalid JSON ({error}); correct it") from error


def _create_option_flag(name: str, summary: str) -> Decorator:
    """Returns the flag for the field `name` of `Options`."""
    flag = name.replace("_", "-")
    value_type = OPTION_TYPES[name].flag_type
    if value_type is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=summary)
    if value_type in (dict, list):
        return click.option(f"--{flag}", type=_parse_json_flag, metavar="JSON|FILE", help=summary)
    if value_type is str:
        return click.option(f"--{flag}", multiple=True, help=f"{summary} May be repeated.")
    return click.option(f"--{flag}", type=value_type if value_type in (int, float) else str, help=summary)


_LOAD_FLAGS: dict[str, Decorator] = {
    "weights": click.option(
        "--weights",
        metavar="FORMAT",
        help="int8, int4 or float. Default: int8, a packed model's format, or float on a torch device.",
    ),
    "device": click.option(
        "--device",
        metavar="NAME",
        help="auto (the default), cpu, opencl, opencl:N, rknpu, or torch:NAME for any PyTorch device. "
        "`edgeinfer doctor` lists the available devices.",
    ),
    "threads": click.option("--threads", type=int, help="Worker threads. Default: one per fast physical core."),
    "context": click.option("--context", type=int, help="Maximum tokens in the prompt and completion together."),
    "adapter": click.option("--adapter", metavar="SOURCE", help="A LoRA adapter to merge: a directory or hub id."),
    "draft": click.option(
        "--draft", metavar="SOURCE", help="A smaller model with the same tokenizer, for speculative decoding."
    ),
    "prefix_cache": click.option(
        "--prefix-cache", type=int, metavar="MIB", help="KV cache to keep for earlier prompts; 0 disables. Default: 96."
    ),
    "kv_cache": click.option(
        "--kv-cache", metavar="DTYPE", help="auto (the default), int8 or int16. int8 halves the KV cache's memory."
    ),
}

# Passes `loading`, for `edgeinfer.load(source, **loading)`.
load_flags = _group_flags("loading", _LOAD_FLAGS)

# Passes `loading`, for `edgeinfer.pack(source, output_directory, **loading)`.
pack_flags = _group_flags(
    "loading",
    {
        "weights": click.option("--weights", metavar="FORMAT", help="int8 (the default) or int4."),
        "threads": _LOAD_FLAGS["threads"],
        "adapter": _LOAD_FLAGS["adapter"],
    },
)

_OPTION_FLAGS = {field.name: _create_option_flag(field.name, field.metadata["summary"]) for field in fields(Options)}


def create_option_flags(names: Iterable[str]) -> Decorator:
    """Returns a decorator that adds the flags of the `Options` fields in `names`, and passes them as `options`."""
    return _group_flags("options", {name: _OPTION_FLAGS[name] for name in names})


# Pass `options`, for `Model.generate(prompt, **options)` and `Model.embed(prompt, **options)` respectively.
option_flags = create_option_flags(_OPTION_FLAGS)
prompt_flags = create_option_flags(PROMPT_OPTIONS)

model_flag = click.option(
    "--model",
    "source",
    metavar="SOURCE",
    help="A directory, checkpoint file or hub id. Default: $EDGEINFER_MODEL, else SmolLM2-360M-Instruct.",
)
embeds_flag = click.option(
    "--embeds",
    "embeddings_path",
    metavar="FILE",
    help="The whole prompt: a file from `edgeinfer embed`, or a .npy file of floats with the shape "
    "(tokens, hidden_size) or (1, tokens, hidden_size).",
)
image_flag = click.option(
    "--image",
    "images",
    metavar="FILE",
    multiple=True,
    help="An image to insert before the text, or - for standard input. May be repeated.",
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
