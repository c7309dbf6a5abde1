"""`edgeinfer chat`: a multi-turn conversation in the terminal."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

import edgeinfer
from edgeinfer.common.errors import ContextLengthError, Error, InputError
from edgeinfer.common.options import OPTION_TYPES, PROMPT_OPTIONS, suggest_name, validate_options
from edgeinfer.entrypoints.cli import conversation, terminal
from edgeinfer.entrypoints.cli.conversation import Message
from edgeinfer.entrypoints.cli.flags import create_option_flags, load_flags, model_flag
from edgeinfer.entrypoints.cli.io import decode_stdin_text, is_stdin_terminal


class _SlashCommand(NamedTuple):
    argument: str  # "FILE", "[FILE]" if it is optional, or ""
    summary: str
    discards_messages: bool = False  # such a command is never suggested for a typo


_COMMANDS = {
    "/image": _SlashCommand("FILE", "Attach an image to the next message."),
    "/undo": _SlashCommand("", "Remove the last message and its response.", discards_messages=True),
    "/reset": _SlashCommand("", "Remove all messages but the system message.", discards_messages=True),
    "/save": _SlashCommand("[FILE]", "Save the conversation with its images. Default: the last file, or a new one."),
    "/load": _SlashCommand("FILE", "Replace the conversation with a saved one.", discards_messages=True),
    "/help": _SlashCommand("", "Show this. Alt-Enter inserts a newline, Ctrl-C stops generation, // escapes a /."),
    "/exit": _SlashCommand("", "Exit, as Ctrl-D does.", discards_messages=True),
}
_INAPPLICABLE_OPTIONS = ("attention_mask", "chat", "continue_final_message", "logprobs")
_OPTION_NAMES = [name for name in OPTION_TYPES if name not in _INAPPLICABLE_OPTIONS and "tool" not in name]


@click.command()
@model_flag
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--resume", metavar="FILE", type=Path, help="Continue a conversation that /save wrote.")
@click.option("--history/--no-history", default=True, help="Keep the input history between runs. Default: on.")
@load_flags
@create_option_flags(_OPTION_NAMES)
def chat(
    source: str | None,
    system: str | None,
    resume: Path | None,
    history: bool,
    loading: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Chat with a model. /help lists the commands.

    With piped input, each line is a message or a command.
    """
    from edgeinfer.api.loading import create_validator, load_model

    validate_options(options)
    messages = _load_initial_messages(resume, system)
    is_interactive = is_stdin_terminal()
    failed = False
    validate = create_validator([{"role": "user", "content": "Hi"}], options, generates=True)
    with load_model(source, loading, validate) as model:
        session = _ChatSession(model, options, messages, resume, system)
        for line in _read_typed_lines(history) if is_interactive else _read_piped_lines():
            if line.strip() in ("/exit", "/quit"):
                break
            try:
                session.handle_line(line)
            except KeyboardInterrupt:
                _print_status("Stopped.")
            except BrokenPipeError:
                raise
            except (Error, OSError) as error:
                terminal.write_diagnostic(str(error))
                failed = True
    sys.exit(int(failed and not is_interactive))


class _ChatSession:
    """The state of one conversation. Each turn sends all messages, and the prefix cache skips the earlier ones."""

    def __init__(
        self,
        model: edgeinfer.Model,
        options: dict[str, Any],
        messages: list[Message],
        save_path: Path | None,
        system_prompt: str | None,
    ) -> None:
        self._model = model
        self._options = options
        self._messages = messages
        self._save_path = save_path
        self._system_prompt = system_prompt
        self._pending_images: list[dict[str, Any]] = []

    def handle_line(self, line: str) -> None:
        """Runs a slash command or sends a message. A leading // is an escaped slash."""
        name, _, argument = line.strip().partition(" ")
        if name.startswith("//"):
            self._send_message(line.replace("/", "", 1))
        elif name.startswith("/"):
            _validate_command(name, argument)
            self._run_command(name, argument.strip())
        elif name:
            self._send_message(line)

    def _run_command(self, name: str, argument: str) -> None:
        match name:
            case "/image":
                self._attach_image(_parse_path_argument(argument))
            case "/undo":
                self._undo_turn()
            case "/reset":
                self._messages = [message for message in self._messages if message["role"] == "system"]
                self._pending_images = []
                self._save_path = None
                _print_status("Cleared the conversation.")
            case "/save":
                path = _parse_path_argument(argument) if argument else self._save_path
                path = path or conversation.find_unused_path()
                conversation.save_messages(path, self._messages)
                self._save_path = path
                _print_status(f"Saved {len(self._messages)} messages. To continue: --resume {shlex.quote(str(path))}")
            case "/load":
                path = _parse_path_argument(argument)
                self._messages = _load_initial_messages(path, self._system_prompt)
                self._pending_images = []
                self._save_path = path
                _print_status(f"Loaded {len(self._messages)} messages.")
            case "/help":
                for command_name, command in _COMMANDS.items():
                    _print_status(f"{command_name} {command.argument}".ljust(14) + command.summary)

    def _attach_image(self, path: Path) -> None:
        part = conversation.create_image_part(path)
        prompt_options = {name: value for name, value in self._options.items() if name in PROMPT_OPTIONS}
        self._model.tokenize([{"role": "user", "content": [part]}], **prompt_options)  # raises for a text-only model
        self._pending_images.append(part)
        _print_status(f"Attached {path.name} to the next message.")

    def _undo_turn(self) -> None:
        user_indices = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        if self._pending_images:
            _print_status(f"Removed {len(self._pending_images)} unsent images.")
            self._pending_images = []
        elif user_indices:
            del self._messages[user_indices[-1] :]
            _print_status("Removed the last message.")
        else:
            _print_status("There is nothing to undo.")

    def _send_message(self, text: str) -> None:
        from edgeinfer.common.progress import show_progress

        content = [*self._pending_images, {"type": "text", "text": text}] if self._pending_images else text
        user_message = {"role": "user", "content": content}
        text_chunks = []
        finish_reason = None
        reasoning_line_open = False
        try:
            with (
                show_progress(),
                closing(self._model.stream([*self._messages, user_message], **self._options)) as stream,
            ):
                for chunk in stream:
                    text_chunks.append(chunk.text)
                    finish_reason = chunk.finish_reason
                    if chunk.reasoning:
                        terminal.write_text(chunk.reasoning, to_stderr=True)
                        reasoning_line_open = True
                    if reasoning_line_open and chunk.text:
                        click.echo(err=True)
                        reasoning_line_open = False
                    terminal.write_text(chunk.text)
        except ContextLengthError as error:
            if self._messages:
                raise InputError(f"{error}, or remove messages with /undo or /reset") from error
            raise
        finally:
            if text_chunks:  # text that was printed stays in the conversation, even after Ctrl-C
                self._messages += [user_message, {"role": "assistant", "content": "".join(text_chunks)}]
                self._pending_images = []
                click.echo()
        if finish_reason == "length":
            _print_status("The response was truncated by --max-new-tokens, --max-time or the context length.")


def _load_initial_messages(path: Path | None, system_prompt: str | None) -> list[Message]:
    """Returns the messages saved at `path`, if given. A `system_prompt` replaces their system messages."""
    messages = conversation.load_messages(path) if path else []
    if system_prompt is None:
        return messages
    other_messages = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system_prompt}, *other_messages]


def _validate_command(name: str, argument: str) -> None:
    if name not in _COMMANDS:
        safe_names = [known for known, command in _COMMANDS.items() if not command.discards_messages]
        raise InputError(f"{name} is not a command", hint=suggest_name(name, safe_names) or "/help lists them")
    expected = _COMMANDS[name].argument
    if argument and not expected:
        raise InputError(f"{name} takes no argument", hint=f"type {name}")
    if not argument and expected == "FILE":
        raise InputError(f"{name} takes FILE", hint=f"type {name} FILE")


def _parse_path_argument(argument: str) -> Path:
    """Accepts a literal path, or a shell-quoted one, as a terminal inserts for a dragged file."""
    if not os.path.lexists(argument):
        with suppress(ValueError):  # unbalanced quotes, or more than one word
            (argument,) = shlex.split(argument)
    return Path(os.path.expanduser(argument))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _print_status(text: str) -> None:
    terminal.write_text(f"{text}\n", to_stderr=True)


def _read_piped_lines() -> Iterator[str]:
    """A line that is not UTF-8 ends the chat, since the remaining lines of another encoding would be split wrongly."""
    return map(decode_stdin_text, sys.stdin.buffer if sys.stdin else ())


def _read_typed_lines(keep_history: bool) -> Iterator[str]:
    from edgeinfer.entrypoints.cli.line_editor import read_edited_lines

    _print_status("/help lists the commands, Ctrl-C stops generation and Ctrl-D exits.")
    return read_edited_lines({name: bool(command.argument) for name, command in _COMMANDS.items()}, keep_history)
