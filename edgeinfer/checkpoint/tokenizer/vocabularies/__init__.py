"""The vocabulary file formats. Each is read by its own library."""

from pathlib import Path

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.tokenizer.vocabularies.base import Vocabulary
from edgeinfer.checkpoint.tokenizer.vocabularies.tokenizer_config import TokenizerConfig


def load_vocabulary(path: Path, config: TokenizerConfig) -> Vocabulary:
    """Imports only the library for the format of `path`."""
    if path.name == layout.SENTENCEPIECE:
        from edgeinfer.checkpoint.tokenizer.vocabularies.sentencepiece import SentencePieceVocabulary

        return SentencePieceVocabulary(path, config)
    if path.suffix == ".tiktoken":
        from edgeinfer.checkpoint.tokenizer.vocabularies.tiktoken import TiktokenVocabulary

        return TiktokenVocabulary(path, config)
    from edgeinfer.checkpoint.tokenizer.vocabularies.huggingface import HuggingFaceVocabulary

    return HuggingFaceVocabulary(path, config)
