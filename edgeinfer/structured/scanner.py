"""A backtracking scanner over streamed text.

Parsers are generators that yield whenever they need more input. Their result therefore does not depend on how the
text is split into tokens.
"""

import re
from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Parser = Generator[None, None, T]

# Placeholders in a delimiter, from Unicode's private use area.
WILDCARD = "\ue000"  # any identifier, such as a call id, an index or a type name
FUNCTION_NAME = "\ue001"  # a repetition of the function name

TAG = re.compile(r"<[^<>\s\ue000\ue001]+>|\[/?[A-Z_]+\]")
_LEXEME = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_LONG_BACKTRACK_LENGTH = 1024
_NON_WHITESPACE = re.compile(r"\S")
_NON_IDENTIFIER = re.compile(r"[^\w-]")


class ParseError(Exception):
    """The input does not match the syntax being parsed."""


@lru_cache(maxsize=256)
def split_lexemes(delimiter: str) -> tuple[str, ...]:
    """Splits `delimiter` into tags, words and single characters."""
    return tuple(_LEXEME.findall(delimiter))


def get_first_lexeme(delimiter: str) -> str:
    """Returns the first lexeme that is not whitespace, or an empty string."""
    return "".join(split_lexemes(delimiter.strip())[:1])


class Scanner:
    def __init__(self, text: str = "", *, is_closed: bool = False) -> None:
        self.buffer = text
        self.position = 0
        self.is_closed = is_closed  # no more input will arrive
        self.long_backtrack_count = 0
        self.is_truncated = False  # a length limit closed the input, not the model

    def discard_consumed(self) -> None:
        """Drops the text before `position`. No parser may backtrack into it afterward."""
        self.buffer = self.buffer[self.position :]
        self.position = 0

    def peek(self) -> Parser[str]:
        """Returns the next character without consuming it, or an empty string at the end of the input."""
        while self.position == len(self.buffer) and not self.is_closed:
            yield
        return self.buffer[self.position : self.position + 1]

    def read_character(self) -> Parser[str]:
        character = yield from self.peek()
        if not character:
            raise ParseError
        self.position += 1
        return character

    def read_until(self, pattern: re.Pattern[str]) -> Parser[str]:
        """Consumes the text before the next character that matches `pattern`, or before the end of the input."""
        start = self.position
        while True:
            match = pattern.search(self.buffer, self.position)
            self.position = match.start() if match else len(self.buffer)
            if match or self.is_closed:
                return self.buffer[start : self.position]
            yield

    def read_before(self, terminator: str) -> Parser[str]:
        """Consumes the text before the next `terminator`, which must exist."""
        start = search_start = self.position
        while (index := self.buffer.find(terminator, search_start)) < 0:
            if self.is_closed:
                raise ParseError
            search_start = max(start, len(self.buffer) - len(terminator) + 1)
            yield
        self.position = index
        return self.buffer[start:index]

    def skip_whitespace(self) -> Parser[str]:
        return self.read_until(_NON_WHITESPACE)

    def accept(self, text: str) -> Parser[bool]:
        """Consumes `text` if it is next, and returns whether it was."""
        while not self.buffer.startswith(text, self.position):
            available = self.buffer[self.position : self.position + len(text)]
            if self.is_closed or not text.startswith(available):
                return False
            yield
        self.position += len(text)
        return True

    def expect(self, delimiter: str, *, name: str = "", is_closing: bool = False) -> Parser[None]:
        """Consumes `delimiter`, allowing any whitespace before each lexeme. `name` replaces FUNCTION_NAME.

        A closing delimiter may be incomplete or missing if the model ended its output there.
        """
        for lexeme in split_lexemes(delimiter):
            if lexeme.isspace():
                continue
            yield from self.skip_whitespace()
            text = name if lexeme == FUNCTION_NAME else lexeme
            if lexeme == WILDCARD:
                is_matched = bool((yield from self.read_until(_NON_IDENTIFIER)))
            else:
                is_matched = yield from self.accept(text)
            if is_matched:
                continue
            if is_closing and self.is_closed and not self.is_truncated:
                remainder = self.buffer[self.position :]
                if text.startswith(remainder):
                    self.position = len(self.buffer)
                    return
            raise ParseError

    def is_finished(self) -> Parser[bool]:
        """Skips whitespace, and returns whether the model ended its output there."""
        yield from self.skip_whitespace()
        return not (yield from self.peek()) and not self.is_truncated

    def attempt(self, parser: Parser[object]) -> Parser[bool]:
        """Runs `parser` and returns whether it matched. Backtracks if it did not."""
        start = self.position
        try:
            yield from parser
        except ParseError:
            self.long_backtrack_count += self.position - start > _LONG_BACKTRACK_LENGTH
            self.position = start
            return False
        return True

    def look_ahead(self, parser: Parser[object]) -> Parser[bool]:
        """Returns whether `parser` matches, without consuming input."""
        start = self.position
        is_matched = yield from self.attempt(parser)
        self.position = start
        return is_matched


def parse_complete(parser: Parser[T]) -> T:
    """Returns the result of a parser whose scanner is closed, and which therefore never waits for input."""
    try:
        next(parser)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the scanner is not closed")
