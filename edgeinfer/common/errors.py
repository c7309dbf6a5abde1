"""The exception types. A message is one line: a reason that names the offending value, then a hint at the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

# A longer message is truncated in the middle, which preserves its hint.
_HEAD_LENGTH, _TAIL_LENGTH = 800, 400


class Error(Exception):
    """Base class of the errors that edgeinfer raises deliberately. The model remains usable after one."""

    def __init__(self, reason: str, *, hint: str = "") -> None:
        super().__init__(f"{reason}; {hint}" if hint else reason)
        self.reason = reason
        self.hint = hint

    def __str__(self) -> str:
        """Escapes control characters, since messages quote names from untrusted files and requests."""
        text = super().__str__()
        if len(text) > _HEAD_LENGTH + _TAIL_LENGTH:
            text = f"{text[:_HEAD_LENGTH]}...{text[-_TAIL_LENGTH:]}"
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class InputError(Error, ValueError):
    """A prompt or option with an unusable value."""


class ContextLengthError(InputError):
    """A prompt that does not fit in the context window."""


class InputTypeError(Error, TypeError):
    """A prompt or option of the wrong type, or an option that does not exist."""


class NotFoundError(Error, FileNotFoundError):
    """A model or file that does not exist."""


class CheckpointError(Error, ValueError):
    """A checkpoint that is damaged, incomplete or unreadable."""


class UnsupportedError(Error, NotImplementedError):
    """An architecture, setting or file format that edgeinfer does not implement."""


class DeviceError(Error, RuntimeError):
    """A device or kernel set that cannot run here."""


class OutOfMemoryError(Error, MemoryError):
    """A model or prompt that needs more memory than the process may use."""


class NumericError(Error, FloatingPointError):
    """A computation that produced NaN or infinity."""


class StorageError(Error, OSError):
    """A file or directory that cannot be written."""


class EmbeddingsWarning(UserWarning):
    """Issued once for a prompt whose embeddings look scaled, transposed or empty."""


@contextmanager
def prefix_errors(origin: object) -> Iterator[None]:
    """Prefixes error messages with the `origin` of the offending value, such as a file or a prompt of a batch."""
    try:
        yield
    except Error as error:
        raise type(error)(f"in {origin}, {error.reason}", hint=error.hint) from error.__cause__
