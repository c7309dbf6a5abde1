"""User-supplied paths, the cache directory, and atomic writes of files and directories."""

import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edgeinfer.common.errors import InputError, InputTypeError, StorageError
from edgeinfer.common.options import format_value

_STAGING_PREFIX = ".edgeinfer-partial-"
_HUB_BLOB_PATTERNS = ("models--*/blobs/*", "datasets--*/blobs/*", "spaces--*/blobs/*")


class FileFormat(NamedTuple):
    """The format of an output file. `open_atomic` overwrites only files of the format that it writes."""

    description: str  # for error messages, such as "a saved session"
    matches: Callable[[Path], bool]  # tests the content of a regular, non-empty file


def get_cache_directory() -> Path:
    """Returns the cache directory, or /dev/null, which disables caching, if the user has no home directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "edgeinfer"
    name = os.path.expanduser(os.environ.get("EDGEINFER_CACHE") or default)  # noqa: PTH111 (never raises)
    return Path(os.devnull if name.startswith("~") else name)


def parse_path(path: object, kind: str = "file") -> Path:
    """Validates a user-supplied path and expands `~`. `kind` describes the expected target in error messages."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(
            f"the {kind} is given as {type(path).__name__}", hint="pass its path as a string or a Path"
        )
    name = os.fsdecode(path)
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:  # a lone surrogate
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise InputError(f"{format_value(name)} names no {kind}, since it is not a valid path", hint="pass its path")
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


@contextmanager
def suppress_os_errors() -> Iterator[None]:
    """Like `suppress(OSError)`, but only for failed system calls: a signal handler's `TimeoutError` has no errno."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


def reraise_os_error(error: Exception) -> None:
    """Raises the `OSError` that caused `error`, if any: a failed read says nothing about a file's format."""
    if isinstance(error.__cause__, OSError):
        raise error.__cause__ from None


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Creates a hidden directory in `parent` for the caller to fill and then rename.

    If it is not renamed, it is removed on exit, together with any parent directories that were created for it. If the
    process is killed, the next call of `sweep` removes it.
    """
    directory = parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    created_parents = [path for path in directory.parents if not os.path.lexists(path)]
    try:
        directory.mkdir(parents=True)
        with _lock_directory(directory):
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        for path in created_parents:
            with suppress_os_errors():  # fails if the directory is not empty
                path.rmdir()


def remove_stale_staging_directories(parent: Path) -> None:
    """Removes the staging directories of killed processes. A live writer locks its directory before it writes."""
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress_os_errors():
            if any(directory.iterdir()):
                with _lock_directory(directory):
                    shutil.rmtree(directory)


@contextmanager
def open_atomic(path: Path, file_format: FileFormat) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces `path` once it is complete and synced to disk.

    The file has mode 0600 from its creation, since every format that is written this way holds a prompt. A symbolic
    link is followed. Raises `StorageError` if the write fails or `check_overwrite` rejects `path`.
    """
    target = Path(os.path.realpath(path))
    check_overwrite(path, file_format)
    with _translate_write_errors(path), create_staging_directory(target.parent) as directory:
        remove_stale_staging_directories(target.parent)
        temporary_path = directory / "partial"
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_overwrite(target, file_format)  # another process may have created it during a long write
        temporary_path.replace(target)


def check_overwrite(path: Path, file_format: FileFormat) -> None:
    """Raises `StorageError` unless `path` is absent, is an empty file (as from mktemp), or has `file_format`."""
    hint = "choose another path"
    target = Path(os.path.realpath(path))
    # A blob is named by the hash of its content and is shared between revisions, so no write to it is correct.
    if any(map(target.match, _HUB_BLOB_PATTERNS)):
        raise StorageError(f"{path} cannot be written (it is a file of the Hugging Face cache)", hint=hint)
    with _translate_write_errors(path):
        try:
            status = target.stat()
        except FileNotFoundError:
            return
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path} cannot be written (it is not a regular file)", hint=hint)
        if status.st_size and not file_format.matches(target):
            raise StorageError(
                f"{path} exists and is not {file_format.description}", hint=f"{hint}, or delete the file first"
            )


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not from a system call
            raise
        raise StorageError(
            f"{path} cannot be written ({error.strerror})", hint="fix that, or choose another path"
        ) from error


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
