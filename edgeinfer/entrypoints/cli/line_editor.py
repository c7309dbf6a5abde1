"""The interactive line editor of `edgeinfer chat`, with history and tab completion."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output


def read_edited_lines(takes_path: Mapping[str, bool], keep_history: bool) -> Iterator[str]:
    """Yields lines until Ctrl-D. `takes_path` maps each command to whether its argument is completed as a path."""
    key_bindings = KeyBindings()
    key_bindings.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    path_completer = PathCompleter(expanduser=True)
    session = PromptSession[str](
        "> ",
        history=_open_history() if keep_history else None,
        completer=NestedCompleter({name: path_completer if takes_path[name] else None for name in takes_path}),
        complete_while_typing=False,
        key_bindings=key_bindings,
        output=create_output(always_prefer_tty=True),  # stdout may be redirected to a file
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _open_history() -> FileHistory | None:
    """Creates the history file with mode 0600. Returns None if the home directory is read-only or missing."""
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "edgeinfer", "history")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        if path.is_file():  # it may be a link to /dev/null
            path.chmod(0o600)
    except (OSError, RuntimeError):
        return None
    return FileHistory(path)
