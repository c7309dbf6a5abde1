"""Server-sent event framing."""

from pydantic_core import to_json

MEDIA_TYPE = "text/event-stream; charset=utf-8"

# Some clients split a stream at these characters as well as at line feeds.
_LINE_BREAK_ESCAPES = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def format_event(data: object) -> bytes:
    """Returns one event whose data is a single line of JSON."""
    line = to_json(data)
    for line_break, escape in _LINE_BREAK_ESCAPES.items():
        line = line.replace(line_break, escape)
    return b"data: %b\n\n" % line
