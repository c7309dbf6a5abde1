"""Converts token ids to text one token at a time."""

import codecs
from collections.abc import Callable


class IncrementalDetokenizer:
    """Emits only complete UTF-8 characters, at a constant cost per token. At most three bytes are buffered.

    `get_token_bytes(token_id, is_first)` returns a token's bytes. `is_first` is needed because SentencePiece
    vocabularies drop the leading space of a text's first token.
    """

    def __init__(self, get_token_bytes: Callable[[int, bool], bytes]) -> None:
        self._get_token_bytes = get_token_bytes
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._has_output = False

    def push(self, token_id: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        data = self._get_token_bytes(token_id, False)
        if data and not self._has_output:
            self._has_output = True
            data = self._get_token_bytes(token_id, True)
        return self._utf8_decoder.decode(data)

    def flush(self) -> str:
        """Ends the text. Returns one U+FFFD if it ends in an incomplete character, else an empty string."""
        return self._utf8_decoder.decode(b"", final=True)
