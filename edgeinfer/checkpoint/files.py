"""File access for checkpoints. Every failure is translated into an error that names the file."""

import os
import stat
import textwrap
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePath

from edgeinfer.common.errors import CheckpointError, NotFoundError

CHECKSUM_BLOCK_BYTES = 32 << 10  # small, because verifying one embedding row reads a whole block
_LFS_POINTER_PREFIX = b"version https://git-lfs"


def format_cause(cause: object) -> str:
    """Returns another library's message, shortened to one line for quoting in an error."""
    return textwrap.shorten(str(cause), 300, placeholder=" ...") or type(cause).__name__


def make_damaged_file_error(path: Path, cause: object, hint: str = "download it again") -> CheckpointError:
    """Returns the error for a file with invalid contents."""
    return CheckpointError(f"{path} is damaged ({format_cause(cause)})", hint=hint)


def make_missing_file_error(path: Path) -> NotFoundError:
    return NotFoundError(f"{path} is missing", hint="download or copy the whole checkpoint")


def is_contained_path(name: str) -> bool:
    """Returns whether a relative path that a file refers to stays inside that file's directory.

    Symlinks are not resolved, since every file in the hub cache is a symlink out of its directory.
    """
    return name.isprintable() and not PurePath(name).is_absolute() and ".." not in PurePath(name).parts


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Translates an `OSError` into an error that names `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise make_missing_file_error(path) from error
    except OSError as error:
        raise _make_read_error(path, error) from error


def _make_read_error(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read ({error.strerror})", hint="check its permissions and its disk")


class OpenFile:
    """A thread-safe open file, whose reads return the contents that it had when opened or raise `CheckpointError`.

    Renaming or deleting the file has no effect. It is never memory-mapped: mapped pages count as resident memory, and
    accessing one after a truncation kills the process.

    Without `block_checksums`, any change of size or mtime is an error. With them, reads after a change of mtime or
    ctime are verified, so `touch` is harmless and a rewrite is detected even if it restores the mtime.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.block_checksums: Sequence[int] | None = None  # the CRC-32 of each CHECKSUM_BLOCK_BYTES
        with translate_read_errors(path):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            self._finalizer = weakref.finalize(self, os.close, self._descriptor)
            self._finalizer.atexit = False  # an exit handler or a daemon thread may still read the file
            status = os.fstat(self._descriptor)
            self.identity = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self.size = status.st_size
        self._opened_status = status
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file", hint="replace it with the checkpoint's file")
        if self.read(0, min(self.size, len(_LFS_POINTER_PREFIX))) == _LFS_POINTER_PREFIX:
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file itself", hint="run `git lfs pull` in its directory"
            )

    def get_descriptor(self) -> int:
        if self._descriptor < 0:
            raise CheckpointError(f"{self.path} has been closed", hint="load the model again")
        return self._descriptor

    def read(self, offset: int, byte_count: int) -> bytearray:
        data = bytearray(byte_count)
        self.read_into(memoryview(data), offset)
        return data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills a byte buffer from `offset`. The caller has checked the range against `size`."""
        self.read_runs(buffer, range(offset, offset + 1))

    def read_runs(self, buffer: memoryview, offsets: range) -> None:
        """Fills a byte buffer with one run of equal length from each offset."""
        try:
            is_complete = all(self._read_run(run, offset) for run, offset in _split_runs(buffer, offsets))
            # Checking after the read also detects a concurrent write or close.
            if self._needs_verification():
                for run, offset in _split_runs(buffer, offsets):
                    self._read_verified_run(run, offset)
            elif not is_complete:
                raise make_damaged_file_error(self.path, f"it ends at byte {self.size}")
        except OSError as error:
            self.get_descriptor()  # raises a more specific error if the file was closed
            raise _make_read_error(self.path, error) from error

    def close(self) -> None:
        self._descriptor = -1
        self._finalizer()

    def _needs_verification(self) -> bool:
        """Returns whether the contents may have changed. Raises an error if `block_checksums` cannot decide that."""
        opened = self._opened_status
        status = os.fstat(self.get_descriptor())
        has_same_mtime = status.st_mtime_ns == opened.st_mtime_ns
        if status.st_size != self.size or (self.block_checksums is None and not has_same_mtime):
            raise self._make_changed_error()
        return self.block_checksums is not None and not (has_same_mtime and status.st_ctime_ns == opened.st_ctime_ns)

    def _read_run(self, run: memoryview, offset: int) -> bool:
        """Returns False if the file ends before `run` is full."""
        while run:
            byte_count = os.preadv(self._descriptor, [run], offset)  # at most 2 GiB per call
            if not byte_count:
                return False
            run = run[byte_count:]
            offset += byte_count
        return True

    def _read_verified_run(self, run: memoryview, offset: int) -> None:
        """Copies from the same buffer that was verified, so that no concurrent write can go undetected."""
        assert self.block_checksums is not None
        if offset + len(run) > self.size:
            raise make_damaged_file_error(self.path, f"it ends at byte {self.size}")
        while run:
            block_index, start = divmod(offset, CHECKSUM_BLOCK_BYTES)
            block = os.pread(self._descriptor, CHECKSUM_BLOCK_BYTES, offset - start)
            if zlib.crc32(block) != self.block_checksums[block_index] or len(block) <= start:
                raise self._make_changed_error()
            data = block[start : start + len(run)]
            run[: len(data)] = data
            run = run[len(data) :]
            offset += len(data)

    def _make_changed_error(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has changed since it was opened", hint="load the model again")


def _split_runs(buffer: memoryview, offsets: range) -> Iterator[tuple[memoryview, int]]:
    run_bytes = len(buffer) // len(offsets)
    for index, offset in enumerate(offsets):
        yield buffer[index * run_bytes : (index + 1) * run_bytes], offset


def read_bytes(path: Path) -> bytearray:
    with closing(OpenFile(path)) as file:
        return file.read(0, file.size)
