"""Block checksums of weight files, which `OpenFile` uses to verify reads after a file's timestamps have changed.

Computing them reads the whole file, which a load from the load cache otherwise avoids. So those of a large file are
cached too. Any failure of that cache only costs time.
"""

import hashlib
import os
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress

from edgeinfer.checkpoint.files import CHECKSUM_BLOCK_BYTES, OpenFile
from edgeinfer.common.filesystem import get_cache_directory
from edgeinfer.common.progress import create_progress_bar

_MIN_CACHED_FILE_BYTES = 16 << 20
_READ_BYTES = 32 * CHECKSUM_BLOCK_BYTES
_DIGEST_BYTES = 32


def load_or_compute_checksums(file: OpenFile) -> Sequence[int]:
    if file.size < _MIN_CACHED_FILE_BYTES:
        return _compute_checksums(file)
    # The entry is named after the path alone, so a new version of the file replaces it.
    cache_path = get_cache_directory() / "checksums" / hashlib.sha256(os.fsencode(file.path.resolve())).hexdigest()
    with suppress(OSError):
        entry = cache_path.read_bytes()
        data = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] == _compute_entry_digest(file, data):
            return array("I", data)
    checksums = _compute_checksums(file)
    with suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(_compute_entry_digest(file, checksums.tobytes()) + checksums.tobytes())
    return checksums


def _compute_checksums(file: OpenFile) -> "array[int]":
    checksums = array("I")
    buffer = memoryview(bytearray(_READ_BYTES))
    with create_progress_bar(desc="Reading", total=file.size, unit="B", unit_scale=True) as progress_bar:
        for offset in range(0, file.size, _READ_BYTES):
            chunk = buffer[: file.size - offset]
            file.read_into(chunk, offset)
            for start in range(0, len(chunk), CHECKSUM_BLOCK_BYTES):
                checksums.append(zlib.crc32(chunk[start : start + CHECKSUM_BLOCK_BYTES]))
            progress_bar.update(len(chunk))
    return checksums


def _compute_entry_digest(file: OpenFile, data: bytes) -> bytes:
    """Returns a digest that invalidates an entry that is incomplete or belongs to another version of the file."""
    return hashlib.sha256(ascii((file.identity, CHECKSUM_BLOCK_BYTES)).encode() + data).digest()
