"""Reads Qwen 1's qwen.tiktoken, in which each line has a token's bytes in Base64 and its rank."""

import unicodedata
from binascii import a2b_base64
from io import BytesIO
from pathlib import Path

from tiktoken import Encoding

from edgeinfer.checkpoint.files import make_damaged_file_error
from edgeinfer.checkpoint.tokenizer.vocabularies.added_tokens import AddedTokenVocabulary
from edgeinfer.checkpoint.tokenizer.vocabularies.base import make_qwen_split_pattern
from edgeinfer.checkpoint.tokenizer.vocabularies.tokenizer_config import TokenizerConfig
from edgeinfer.common.errors import UnsupportedError


class TiktokenVocabulary(AddedTokenVocabulary):
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        if config.model_type != "qwen":
            raise UnsupportedError(
                f"{path} has no pre-tokenizer pattern, and that of model_type={config.model_type!r} is unknown",
                hint="add the model's tokenizer.json",
            )
        # The library's loader caches the file in the temporary directory, and would not notice a change to it.
        lines = filter(None, map(bytes.split, BytesIO(config.files.read_bytes(path.name))))
        try:
            self._ranks = {a2b_base64(token): int(rank) for token, rank in lines}
        except ValueError as error:
            raise make_damaged_file_error(path, error) from error
        # The library panics in either case.
        if any(rank != index for index, rank in enumerate(sorted(self._ranks.values()))):
            raise make_damaged_file_error(path, "its ranks have gaps or duplicates")
        if any(bytes([byte]) not in self._ranks for byte in range(256)):
            raise make_damaged_file_error(path, "some bytes have no token")
        pattern = make_qwen_split_pattern()
        self._encoding = Encoding(path.name, pat_str=pattern, mergeable_ranks=self._ranks, special_tokens={})
        self.named_tokens = config.get_named_tokens()
        super().__init__(config, len(self._ranks))

    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        return self._encoding.encode_ordinary(unicodedata.normalize("NFC", text))

    def _get_base_id(self, token: str) -> int | None:
        return self._ranks.get(token.encode())

    def _get_base_bytes(self, token_id: int, is_first: bool) -> bytes:
        return self._encoding.decode_single_token_bytes(token_id)
