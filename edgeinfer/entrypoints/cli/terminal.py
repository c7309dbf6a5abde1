"""Writes generated text and diagnostics to stdout and stderr."""

import sys

import click

# A terminal executes control characters, so generated text could hide lines, set the title or write the clipboard.
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_CONTROL_ESCAPES[ord("\r")] = ""


def write_text(text: str, *, to_stderr: bool = False) -> None:
    """Writes `text` unchanged to a file or pipe. On a terminal, escapes control characters and dims stderr."""
    stream = sys.stderr if to_stderr else sys.stdout
    if stream is not None and stream.isatty():
        text = text.translate(_CONTROL_ESCAPES)
        if to_stderr:
            text = click.style(text, dim=True)
    click.echo(text, nl=False, err=to_stderr, color=True)


def write_diagnostic(message: str) -> None:
    """Writes an error, warning or notice to stderr as one line."""
    click.echo(f"edgeinfer: {' '.join(message.splitlines())}", err=True)
