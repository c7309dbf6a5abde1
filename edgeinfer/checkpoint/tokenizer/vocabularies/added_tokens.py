"""Matches special and added tokens, for the libraries whose vocabulary files define only ordinary tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from edgeinfer.checkpoint.tokenizer.vocabularies.base import ESCAPE_MARKER
from edgeinfer.checkpoint.tokenizer.vocabularies.tokenizer_config import TokenizerConfig


class AddedTokenVocabulary(ABC):
    """Extends the `base_size` tokens of a vocabulary file, of which `base_special_tokens` are special.

    `add_special_tokens` surrounds a text with `prefix_tokens` and `suffix_tokens`.
    """

    def __init__(
        self,
        config: TokenizerConfig,
        base_size: int,
        base_special_tokens: Sequence[str] = (),
        prefix_tokens: Sequence[str] = (),
        suffix_tokens: Sequence[str] = (),
    ) -> None:
        conventions = config.conventions
        added_tokens = config.list_added_tokens(set())
        self._base_size = base_size
        # An id below `base_size` is a token that a fine-tune renamed in its config, leaving the file unchanged.
        self._added_ids = {
            text: token_id
            for text, token_id, _ in added_tokens
            if token_id is not None and (token_id >= base_size or (text and self._get_base_id(text) != token_id))
        }
        self._added_ids |= {text: base_size + index for index, text in enumerate(conventions.appended_tokens)}
        self._added_texts = {token_id: text for text, token_id in self._added_ids.items()}
        self._flags = {token.text: token.flags for token in added_tokens}
        self._prefix_ids = self._find_ids(conventions.prefix_tokens or prefix_tokens)
        self._suffix_ids = self._find_ids(suffix_tokens)

        special_tokens = [token.text for token in added_tokens if token.flags.get("special")]
        special_tokens += [*base_special_tokens, *conventions.appended_tokens, *conventions.special_tokens]
        self._special_ids = frozenset(self._find_ids(special_tokens))

        matched_tokens = {*special_tokens, *self._added_ids} - {"", *conventions.unmatched_tokens}
        ids_by_text = {text: self._find_ids([text]) for text in sorted(matched_tokens)}
        self._ids_by_match = {text: ids for text, ids in ids_by_text.items() if ids}
        if conventions.prefix_tokens:
            self._ids_by_match["".join(conventions.prefix_tokens)] = self._prefix_ids
        self.special_tokens = [text for text, ids in self._ids_by_match.items() if ids[0] in self._special_ids]
        longest_first = sorted(self._ids_by_match, key=len, reverse=True)
        self._split_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        # Matched tokens alternate with segments of ordinary text. "" stands for the start and the end.
        pieces = ["", *self._split_pattern.split(text), ""]
        for previous_token, segment, next_token in zip(pieces[:-1:2], pieces[1::2], pieces[2::2], strict=True):
            segment = segment.replace(ESCAPE_MARKER, "")
            if self._flags.get(previous_token, {}).get("rstrip"):
                segment = segment.lstrip()
            if self._flags.get(next_token, {}).get("lstrip"):
                segment = segment.rstrip()
            if segment:
                ids += self._encode_segment(segment, is_first=not previous_token)
            if next_token:
                ids += self._ids_by_match[next_token]
        return [*self._prefix_ids, *ids, *self._suffix_ids] if add_special_tokens else ids

    def get_token_id(self, token: str) -> int | None:
        if token in self._added_ids:
            return self._added_ids[token]
        token_id = self._get_base_id(token)
        return None if token_id in self._added_texts else token_id

    def get_token_bytes(self, token_id: int, is_first: bool, skip_special_tokens: bool) -> bytes:
        if skip_special_tokens and token_id in self._special_ids:
            return b""
        if 0 <= token_id < self._base_size and token_id not in self._added_texts:
            return self._get_base_bytes(token_id, is_first)
        return self._added_texts.get(token_id, "").encode()

    def _find_ids(self, tokens: Sequence[str]) -> list[int]:
        """Returns the ids of those `tokens` that exist."""
        return [token_id for token_id in map(self.get_token_id, tokens) if token_id is not None]

    @abstractmethod
    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        """Returns only ordinary ids. `text` starts the input if `is_first`, and otherwise follows an added token."""

    @abstractmethod
    def _get_base_id(self, token: str) -> int | None: ...

    @abstractmethod
    def _get_base_bytes(self, token_id: int, is_first: bool) -> bytes: ...
