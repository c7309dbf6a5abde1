"""Reads SentencePiece's tokenizer.model."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.tokenizer.vocabularies.added_tokens import AddedTokenVocabulary
from edgeinfer.checkpoint.tokenizer.vocabularies.tokenizer_config import TokenizerConfig
from edgeinfer.common.errors import CheckpointError

# No piece contains this character. Prepended to a text, it absorbs the library's prefix space and is then removed.
_SENTINEL = "\U0010ffff"


class SentencePieceVocabulary(AddedTokenVocabulary):
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        processor = SentencePieceProcessor()
        data = bytes(config.files.read_bytes(path.name))
        try:
            processor.load_from_serialized_proto(data)
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged or is not a SentencePiece model",
                hint="download it again, or add the model's tokenizer.json",
            ) from error
        self._processor = processor
        self._sentinel_token_count = len(processor.encode(_SENTINEL))
        self._prepend_scheme = _get_prepend_scheme(config)

        named_ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "unk_token": processor.unk_id()}
        self.named_tokens = {
            name: processor.id_to_piece(token_id) for name, token_id in named_ids.items() if token_id >= 0
        }
        self.named_tokens |= config.get_named_tokens()
        special_tokens = [
            processor.id_to_piece(token_id)
            for token_id in range(len(processor))
            if processor.is_control(token_id) or processor.is_unknown(token_id)
        ]
        # Publishers that ship no tokenizer_config.json add BOS in their own code. transformers adds it only on request.
        adds_bos = config.get_flag("add_bos_token", layout.TOKENIZER_CONFIG not in config.files)
        prefix_tokens = [self.named_tokens.get("bos_token", "")] if adds_bos else []
        suffix_tokens = [self.named_tokens.get("eos_token", "")] if config.get_flag("add_eos_token", False) else []
        super().__init__(config, len(processor), special_tokens, prefix_tokens, suffix_tokens)

    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        prepends_space = self._prepend_scheme == "always" or (self._prepend_scheme == "first" and is_first)
        if self._prepend_scheme is None or (prepends_space and not text.startswith((" ", "▁"))):
            ids = self._processor.encode(text)
        else:
            ids = self._encode_without_prefix_space(text)
        return [ordinary_id for token_id in ids for ordinary_id in self._convert_to_ordinary_ids(token_id)]

    def _encode_without_prefix_space(self, text: str) -> list[int]:
        ids: list[int] = self._processor.encode(_SENTINEL + text)
        return ids[self._sentinel_token_count :]

    def _convert_to_ordinary_ids(self, token_id: int) -> list[int]:
        """Encodes a special or renamed piece by character.

        The library matches user-defined pieces, such as Gemma's turn delimiters, in any text.
        """
        is_ordinary = token_id not in self._special_ids and token_id not in self._added_texts
        if is_ordinary or self._processor.is_unknown(token_id):
            return [token_id]
        piece = self._processor.id_to_piece(token_id)
        return [character_id for character in piece for character_id in self._encode_without_prefix_space(character)]

    def _get_base_id(self, token: str) -> int | None:
        token_id: int = self._processor.piece_to_id(token)
        return token_id if self._processor.id_to_piece(token_id) == token else None

    def _get_base_bytes(self, token_id: int, is_first: bool) -> bytes:
        piece: str = self._processor.id_to_piece(token_id)
        if self._processor.is_byte(token_id):
            return bytes.fromhex(piece[3:5])  # <0xAB>
        if is_first and piece.startswith("▁") and self._prepend_scheme != "never":
            piece = self._processor.decode([token_id])
        return piece.replace("▁", " ").encode()


def _get_prepend_scheme(config: TokenizerConfig) -> str | None:
    """Returns which segments get a prefix space in transformers, or None where the library's own rule applies."""
    if config.tokenizer_class != "LlamaTokenizer":
        return None
    if config.uses_class_pipeline:
        return config.llama_prepend_scheme
    return None if config.get_flag("legacy", True) else "first"
