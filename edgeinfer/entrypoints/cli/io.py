"""Reads prompts from arguments and standard input, and prints result objects."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import sys
import termios
import warnings
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from typing import TYPE_CHECKING, Any

import click

import edgeinfer
from edgeinfer.common.errors import InputError
from edgeinfer.entrypoints.cli import terminal

if TYPE_CHECKING:
    from edgeinfer.inputs.prompt import Prompt


def print_result(result: Any, as_json: bool) -> None:
    """Prints the dataclass `result` as text or as one JSON object."""
    click.echo(json.dumps(dataclasses.asdict(result)) if as_json else str(result))


def read_optional_prompt(text: str | None, embeddings_path: str | None, images: Sequence[str] = ()) -> Prompt | None:
    """Builds the prompt from PROMPT, --embeds and --image. Returns None if none of them was given."""
    if embeddings_path is not None and (text is not None or images):
        raise click.UsageError(
            f"--embeds is the whole prompt; give it or {'--image' if images else 'PROMPT'}, not both"
        )
    stdin_argument_count = [text, *images].count("-")
    if stdin_argument_count > 1:
        raise click.UsageError(
            f"- is given {stdin_argument_count} times, but standard input can be read only once; give - once"
        )
    if not stdin_argument_count and _has_unread_stdin():
        terminal.write_diagnostic("standard input was not read; to use it, pipe in the whole prompt and give -")
    if text == "-":
        text = decode_stdin_text(_read_stdin("the prompt"))
    if embeddings_path is not None:
        return edgeinfer.Embeddings.load(embeddings_path)
    if not images:
        return text
    from edgeinfer.media.images import RawImage

    # Pillow's warnings about image size or metadata are not actionable.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    content: list[dict[str, Any]] = [
        {"type": "image", "image": RawImage(_read_stdin("the image") if image == "-" else image)} for image in images
    ]
    if text:
        content.append({"type": "text", "text": text})
    return [{"role": "user", "content": content}]


def read_prompt(text: str | None, embeddings_path: str | None, images: Sequence[str]) -> Prompt:
    """Like `read_optional_prompt`, but PROMPT defaults to standard input, and an empty prompt is a usage error."""
    if text is None and embeddings_path is None and "-" not in images:
        text = "-"
    prompt = read_optional_prompt(text, embeddings_path, images)
    if prompt is None or prompt == "":
        raise click.UsageError("the prompt is empty; give PROMPT, or text on standard input")
    return prompt


def decode_stdin_text(data: bytes) -> str:
    """Decodes UTF-8, and removes a byte order mark and the final line ending."""
    try:
        return TextIOWrapper(BytesIO(data), "utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"standard input is not UTF-8 (it has the byte {error.object[error.start]:#x})",
            hint="convert it to that encoding, as `iconv -f UTF-16 -t UTF-8` does for UTF-16",
        ) from error


def is_stdin_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _has_unread_stdin() -> bool:
    """Tests a pipe or file for unread bytes. It neither blocks nor consumes them: a calling script may need them."""
    with suppress(OSError, ValueError):
        if sys.stdin is not None and not sys.stdin.isatty():
            return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def _read_stdin(description: str) -> bytes:
    if is_stdin_terminal():
        terminal.write_diagnostic(f"reading {description} from standard input; end it with Ctrl-D on an empty line")
    return b"" if sys.stdin is None else sys.stdin.buffer.read()
