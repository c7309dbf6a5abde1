"""The file format of `edgeinfer chat` conversations. See docs/chat.md."""

from __future__ import annotations

import base64
import itertools
import json
import os
from pathlib import Path
from typing import Any

from edgeinfer.common.errors import InputError, NotFoundError, UnsupportedError
from edgeinfer.common.filesystem import FileFormat, open_atomic
from edgeinfer.common.options import format_value

FORMAT = "edgeinfer-chat"
VERSION = 1

# Bytes that may precede the opening brace: byte order marks, the zero bytes of UTF-16, and whitespace.
_JSON_PREFIX_BYTES = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
_LOAD_HINT = "give a file that /save wrote"

Message = dict[str, Any]


def create_image_part(path: Path) -> dict[str, Any]:
    """Returns a content part that embeds the image as a data URL, so a saved conversation does not need the file."""
    from edgeinfer.media.images import RawImage

    RawImage(path).decode(min_size=(1, 1))  # raises now if the file is missing, too large, damaged or not an image
    extension = path.suffix[1:].lower()
    subtype = extension.replace("jpg", "jpeg") if extension.isalnum() else "*"
    payload = base64.b64encode(path.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/{subtype};base64,{payload}"}}


def find_unused_path() -> Path:
    """Returns the first of chat.json, chat-2.json and so on that does not exist."""
    names = (f"chat-{number}.json" if number > 1 else "chat.json" for number in itertools.count(1))
    return Path(next(itertools.filterfalse(os.path.lexists, names)))


def save_messages(path: Path, messages: list[Message]) -> None:
    """Writes the file atomically. The only non-empty file that it overwrites is another saved conversation."""
    with open_atomic(path, FileFormat("a saved conversation", _is_conversation_file)) as file:
        file.write(json.dumps({"format": FORMAT, "version": VERSION, "messages": messages}, indent=1).encode())


def load_messages(path: Path) -> list[Message]:
    if not path.exists():
        raise NotFoundError(f"{path} does not exist", hint=_LOAD_HINT)
    document = _read_document(path)
    version = document.get("version")
    if version != VERSION:
        raise UnsupportedError(
            f"{path} has format version {format_value(version)}, not {VERSION}",
            hint="upgrade edgeinfer" if isinstance(version, int) else "make it an integer",
        )
    messages = document.get("messages")
    if not isinstance(messages, list):
        raise InputError(f"in {path}, messages is {format_value(messages)}", hint="make it a list")
    for index, message in enumerate(messages):
        if not _is_valid_message(message):
            raise InputError(
                f"in {path}, messages[{index}] is invalid",
                hint="use the roles system, user and assistant, with text or data URL images as content",
            )
    return messages


def _read_document(path: Path) -> dict[str, Any]:
    """Parses the file. Raises `InputError` if it is not a saved conversation."""
    try:
        if not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            # This test avoids reading a large file of another format into memory.
            if not file.peek(64).lstrip(_JSON_PREFIX_BYTES).startswith(b"{"):
                raise ValueError("it does not start with a JSON object")
            document: dict[str, Any] = json.load(file)
        if document.get("format") != FORMAT:
            raise ValueError(f"its format field is not {FORMAT!r}")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a complete saved conversation in UTF-8 or UTF-16 ({error})", hint=_LOAD_HINT
        ) from error
    return document


def _is_conversation_file(path: Path) -> bool:
    try:
        _read_document(path)
    except InputError:
        return False
    return True


def _is_valid_message(message: object) -> bool:
    match message:
        case {"role": "system" | "user" | "assistant", "content": str() | list() as content}:
            return isinstance(content, str) or all(map(_is_valid_part, content))
    return False


def _is_valid_part(part: object) -> bool:
    """Accepts only data URLs for images, so that an untrusted conversation cannot read a local file."""
    match part:
        case {"type": "text", "text": str()}:
            return True
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url.startswith("data:")
    return False
