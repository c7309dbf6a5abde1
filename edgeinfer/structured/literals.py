"""Parses values written as JSON, as Python literals, or with a model-specific string delimiter.

Every result is serializable as JSON: infinities, lone surrogates and excessive nesting are parse errors.
"""

import math
import re
from typing import Any

from edgeinfer.structured.scanner import ParseError, Parser, Scanner, parse_complete
from edgeinfer.structured.schemas import MAX_DEPTH

_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"""', "'''", '"', "'")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(?P<fraction>(\.[0-9]+)?([eE][-+]?[0-9]+)?)")
_SCALAR_END = re.compile(r"[^\w.+-]")
_KEY_END = re.compile(r"""[:=,(){}\[\]<>"'\n]""")
_QUOTE_OR_BACKSLASH = re.compile(r"""["'\\]""")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED_CHARACTERS = dict(zip("bfnrt/\\\"'", "\b\f\n\r\t/\\\"'", strict=True))


class LiteralParser:
    """`raw_quote` is an additional string delimiter, inside which nothing is escaped.

    With `allows_inner_quotes`, a quote ends a string only if punctuation follows, because templates that write Python
    calls do not escape their strings.
    """

    def __init__(self, scanner: Scanner, *, raw_quote: str = "", allows_inner_quotes: bool = False) -> None:
        self._scanner = scanner
        self._raw_quote = raw_quote
        self._allows_inner_quotes = allows_inner_quotes

    def read_value(self, depth: int = 0) -> Parser[Any]:
        scanner = self._scanner
        yield from scanner.skip_whitespace()
        string = yield from self._read_string()
        if string is not None:
            return string
        bracket = yield from scanner.peek()
        if bracket not in _CLOSING_BRACKETS:
            return _convert_scalar((yield from scanner.read_until(_SCALAR_END)))
        if depth >= MAX_DEPTH:
            raise ParseError
        if bracket == "{":
            return (yield from self.read_members("{", ":", depth))
        yield from scanner.expect(bracket)
        items: list[Any] = []
        while (yield from self._has_next_item(bracket, is_first=not items)):
            items.append((yield from self.read_value(depth + 1)))
        return items

    def read_members(self, bracket: str, key_separator: str, depth: int = 0) -> Parser[dict[str, Any]]:
        """Reads `{key: value, ...}` or `(key=value, ...)`. Keys may be unquoted."""
        yield from self._scanner.expect(bracket)
        members: dict[str, Any] = {}
        while (yield from self._has_next_item(bracket, is_first=not members)):
            key = yield from self._read_string()
            if key is None:
                key = (yield from self._scanner.read_until(_KEY_END)).strip()
                if not key:
                    raise ParseError
            yield from self._scanner.expect(key_separator)
            members[key] = yield from self.read_value(depth + 1)
        return members

    def _has_next_item(self, bracket: str, is_first: bool) -> Parser[bool]:
        """Consumes a separator or the closing bracket. A trailing comma is allowed."""
        scanner = self._scanner
        has_separator = is_first or (yield from scanner.attempt(scanner.expect(",")))
        yield from scanner.skip_whitespace()
        if (yield from scanner.accept(_CLOSING_BRACKETS[bracket])):
            return False
        if not has_separator:
            raise ParseError
        return True

    def _read_string(self) -> Parser[str | None]:
        """Returns None if no string starts here."""
        scanner = self._scanner
        if self._raw_quote and (yield from scanner.accept(self._raw_quote)):
            return (yield from self._read_raw_string())
        for quote in _QUOTES:
            if (yield from scanner.accept(quote)):
                return (yield from self._read_escaped_string(quote))
        return None

    def _read_raw_string(self) -> Parser[str]:
        scanner = self._scanner
        start = scanner.position
        while True:
            yield from scanner.read_before(self._raw_quote)
            end = scanner.position
            yield from scanner.accept(self._raw_quote)
            if (yield from scanner.look_ahead(self._expect_punctuation())):
                return scanner.buffer[start:end]

    def _read_escaped_string(self, quote: str) -> Parser[str]:
        scanner = self._scanner
        start = scanner.position
        while True:
            yield from scanner.read_until(_QUOTE_OR_BACKSLASH)
            end = scanner.position
            if (yield from scanner.accept(quote)):
                if not self._allows_inner_quotes or (yield from scanner.look_ahead(self._expect_punctuation())):
                    return _decode_escapes(scanner.buffer[start:end])
            elif (yield from scanner.read_character()) == "\\":
                yield from scanner.read_character()

    def _expect_punctuation(self) -> Parser[None]:
        yield from self._scanner.skip_whitespace()
        if (yield from self._scanner.read_character()) not in ",:)]}":
            raise ParseError


def parse_literal(text: str) -> Any:
    """Returns the value that all of `text` encodes, or raises ParseError."""
    scanner = Scanner(text.strip(), is_closed=True)
    value = parse_complete(LiteralParser(scanner).read_value(depth=1))
    if scanner.position < len(scanner.buffer):
        raise ParseError
    return value


def _convert_scalar(text: str) -> bool | int | float | None:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    match = _NUMBER.fullmatch(text)
    if match is None:
        raise ParseError
    try:
        number = float(text) if match["fraction"] else int(text)
    except ValueError:  # more digits than sys.get_int_max_str_digits()
        raise ParseError from None
    if abs(number) == math.inf:
        raise ParseError
    return number


def _decode_escapes(text: str) -> str:
    """Decodes the escapes of JSON and Python. An unknown escape keeps its backslash."""

    def decode_escape(match: re.Match[str]) -> str:
        escape = match[1]
        return chr(int(escape[1:], 16)) if len(escape) > 1 else _ESCAPED_CHARACTERS.get(escape, match[0])

    try:  # The UTF-16 round trip joins surrogate pairs.
        return _ESCAPE.sub(decode_escape, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise ParseError from None
