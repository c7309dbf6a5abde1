"""The interface that every vocabulary format implements, and the escaping of special tokens."""

import re
import secrets
import string
from collections.abc import Collection
from typing import Protocol

SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # no tokenizer library can encode these code points


def make_marker() -> str:
    """Returns an unguessable string. It has only letters, so a template's JSON encoding and trimming preserve it."""
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(28))


# Encoding removes this marker after it has matched special tokens, so a token with the marker inside is ordinary text.
ESCAPE_MARKER = make_marker()


def escape_token(text: str, token: str) -> str:
    """Inserts `ESCAPE_MARKER` into each occurrence of `token` in `text`."""
    return text.replace(token, token[0] + ESCAPE_MARKER + token[1:])


def make_qwen_split_pattern(letter_class: str = r"\p{L}") -> str:
    """Returns Qwen's pre-tokenizer regular expression, in which `letter_class` matches a letter."""
    contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    return (
        rf"{contractions}|[^\r\n\p{{L}}\p{{N}}]?[{letter_class}]+|\p{{N}}| ?[^\s{letter_class}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class Vocabulary(Protocol):
    """Implementations are thread-safe."""

    named_tokens: dict[str, str]  # the text of each special token that has a name, such as "eos_token"

    @property
    def special_tokens(self) -> Collection[str]:
        """The strings that `encode` converts to special tokens."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def get_token_id(self, token: str) -> int | None: ...

    def get_token_bytes(self, token_id: int, is_first: bool, skip_special_tokens: bool) -> bytes:
        """Returns the UTF-8 bytes that a token adds to a text, as its first if `is_first`. An unknown id adds none."""
