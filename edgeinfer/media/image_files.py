"""Reads the bytes of an image file from a path, a file URL, a data URL or a buffer."""

import base64
import io
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from edgeinfer.common.errors import InputError, NotFoundError, UnsupportedError
from edgeinfer.common.hardware import guard_allocation
from edgeinfer.common.options import format_value

MAX_FILE_BYTES = 2**30
_MAX_NAME_LENGTH = 300


class ImageFile(NamedTuple):
    name: str  # for error messages
    data: bytes


def read_image_file(source: str | os.PathLike[Any] | bytes | bytearray | memoryview | io.BytesIO) -> ImageFile:
    if isinstance(source, bytes | bytearray | memoryview | io.BytesIO):
        return ImageFile("the image data", source.getvalue() if isinstance(source, io.BytesIO) else bytes(source))
    if isinstance(source, str):
        scheme = source[:6].lower()
        if scheme.startswith("data:"):
            return ImageFile("the data URL", _decode_data_url(source))
        if scheme.startswith(("http:", "https:")):
            raise UnsupportedError(
                f"{format_value(source)} is a web address, and edgeinfer fetches no images",
                hint="download it, then pass its path, its bytes or a data URL",
            )
        if source.startswith(("file:///", "file://localhost/")):
            source = unquote(urlsplit(source).path)
    path = os.fsdecode(source)
    name = path if path.isprintable() and 0 < len(path) < _MAX_NAME_LENGTH else format_value(path)
    return ImageFile(name, _read_regular_file(Path(path), name))


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(data + b"==")  # accepts both alphabets, and skips line breaks
    except ValueError as error:
        raise InputError(
            f"the data URL {format_value(url)} is not valid base64",
            hint="pass 'data:image/png;base64,' followed by the encoded file",
        ) from error
    return data


def _read_regular_file(path: Path, name: str) -> bytes:
    try:
        path = path.expanduser()
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
            with guard_allocation(f"reading {name}", status.st_size, "use a smaller file"):
                return path.read_bytes()
    except FileNotFoundError as error:
        raise NotFoundError(f"{name} does not exist", hint="give the path of an image file") from error
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(
            f"{name} cannot be read ({cause})", hint="pass an image file's path, bytes or data URL"
        ) from error
    raise InputError(
        f"{name} is not a regular file of at most {MAX_FILE_BYTES >> 30} GiB", hint="give the path of an image file"
    )
