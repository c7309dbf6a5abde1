"""Reads tokenizer.json, or vocab.json with merges.txt, with the tokenizers library and the overrides of transformers.

`add_bos_token` and `add_eos_token` do not override tokenizer.json: only its post-processor adds tokens.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.files import make_damaged_file_error
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.tokenizer.vocabularies.base import ESCAPE_MARKER, make_qwen_split_pattern
from edgeinfer.checkpoint.tokenizer.vocabularies.tokenizer_config import TokenizerConfig, get_token_text
from edgeinfer.common.errors import Error, UnsupportedError

_BYTE_TOKEN_PATTERN = re.compile("<0x([0-9A-Fa-f]{2})>")
_ID_LIMIT = 2**32  # the library's ids are unsigned 32-bit integers

# Byte-level BPE maps each printable Latin-1 byte to itself, and the other bytes to code points from U+0100.
_UNPRINTABLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTES_BY_CHARACTER = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE_BYTES)
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


class HuggingFaceVocabulary:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        self._path = path
        with _convert_library_errors(path):
            self._backend, self.special_tokens = _load_backend(path, config)
        self.named_tokens = config.get_named_tokens()
        adds_bos = path.name == layout.VOCABULARY and config.get_flag("add_bos_token", False)
        self._prefix_ids = self.encode(self.named_tokens.get("bos_token", ""), False) if adds_bos else []

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with _convert_library_errors(self._path):
            ids: list[int] = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        return self._prefix_ids + ids if add_special_tokens else ids

    def get_token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def get_token_bytes(self, token_id: int, is_first: bool, skip_special_tokens: bool) -> bytes:
        token = self._backend.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None
        if token is None:
            return b""
        text = self._decode_ids([token_id], skip_special_tokens)
        if "\ufffd" in text:
            # The library decodes only to text, so the bytes of a partial character come from the token's string.
            byte_match = _BYTE_TOKEN_PATTERN.fullmatch(token)
            if byte_match:
                return bytes.fromhex(byte_match[1])
            if all(character in _BYTES_BY_CHARACTER for character in token):
                return bytes(_BYTES_BY_CHARACTER[character] for character in token)
        if not is_first:
            text = self._decode_ids([token_id] * 2, skip_special_tokens)[len(text) :]
        return text.encode()

    def _decode_ids(self, ids: list[int], skip_special_tokens: bool) -> str:
        with _convert_library_errors(self._path):
            text: str = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        return text


@contextmanager
def _convert_library_errors(path: Path) -> Iterator[None]:
    """Reports `path` as damaged. The library detects some defects only on use, with a bare Exception or a panic."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":  # that class is not importable
            raise make_damaged_file_error(path, error) from error
        raise


class _JsonField(NamedTuple):
    """A value, and its span in the JSON text."""

    value: Any
    start: int
    end: int


class _TokenizerJson:
    """The text of a tokenizer.json. Fields are edited in the text, to avoid Python objects for the vocabulary."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __getitem__(self, key: str) -> Any:
        return self._find_field(key).value

    def __setitem__(self, key: str, value: object) -> None:
        field = self._find_field(key)
        entry = json.dumps(value) if field.start < field.end else f'"{key}": {json.dumps(value)},'
        self.text = "".join((self.text[: field.start], entry, self.text[field.end :]))

    def _find_field(self, key: str) -> _JsonField:
        """An absent field has an empty span at the start of the object."""
        # A token may have the same text as `key`, but its value is a number.
        match = re.search(rf'"{key}"\s*:\s*(?=[\[{{n])', self.text)
        if match:
            value, end = json.JSONDecoder().raw_decode(self.text, match.end())
            return _JsonField(value, match.end(), end)
        start = self.text.index("{") + 1
        return _JsonField(None, start, start)


def _load_backend(path: Path, config: TokenizerConfig) -> tuple[Any, set[str]]:
    """Returns the library's tokenizer, whose class depends on the library's version, and its special tokens."""
    if path.name == layout.VOCABULARY:
        tokenizer_json = _convert_merges(config.files)
        overrides = _get_byte_level_pipeline(path, config)
    else:
        tokenizer_json = _TokenizerJson(config.files.read_text(path.name))
        overrides = _get_class_overrides(tokenizer_json, config)
    normalizer = overrides.pop("normalizer", tokenizer_json["normalizer"])
    unescape = {"type": "Replace", "pattern": {"String": ESCAPE_MARKER}, "content": ""}
    overrides["normalizer"] = {"type": "Sequence", "normalizers": [unescape, normalizer]} if normalizer else unescape

    # Special tokens must be matched before the normalizer removes the escape markers.
    entries = tokenizer_json["added_tokens"] or []
    overrides["added_tokens"] = [entry | {"normalized": False} if entry["special"] else entry for entry in entries]
    special_tokens = {get_token_text(entry) for entry in entries if entry["special"]}
    added_tokens = []
    for text, _, flags in config.list_added_tokens(set(map(get_token_text, entries))):
        if flags.get("special"):
            special_tokens.add(text)
        if text in special_tokens:
            flags = flags | {"normalized": False}
        added_tokens.append(tokenizers.AddedToken(text, **flags))

    for key, value in overrides.items():
        tokenizer_json[key] = value
    backend: Any = tokenizers.Tokenizer.from_str(tokenizer_json.text)
    del tokenizer_json  # memory use peaks in `compile`
    backend.add_tokens(added_tokens)
    if tokenizers.__version__.startswith("0."):
        backend.no_truncation()
        backend.no_padding()
        return backend, special_tokens
    backend.truncation = None
    backend.padding = None
    return backend.compile(), special_tokens


def _convert_merges(files: MetadataFiles) -> _TokenizerJson:
    lines = files.read_text(layout.MERGES).splitlines()
    merges = json.dumps([line for line in lines if line and not line.startswith("#version:")], ensure_ascii=False)
    model = f'{{"type": "BPE", "vocab": {files.read_text(layout.VOCABULARY)}, "merges": {merges}}}'
    return _TokenizerJson(f'{{"version": "1.0", "model": {model}}}')


def _get_byte_level_pipeline(path: Path, config: TokenizerConfig) -> dict[str, Any]:
    """Returns the normalizer, pre-tokenizer and decoder for a vocab.json, which `tokenizer_class` determines."""
    class_name = config.tokenizer_class or ("Qwen2" if config.model_type.startswith("qwen") else "GPT2")
    if class_name.startswith(("GPT2", "CodeGen")):
        return _get_gpt2_pipeline(config) | {"decoder": _BYTE_LEVEL}
    if not class_name.startswith(("Qwen", "MiniCPMV")):
        raise UnsupportedError(
            f"{path} needs the pre-tokenizer of tokenizer_class={class_name!r}, which is not supported",
            hint="add the model's tokenizer.json",
        )
    letter_class = r"\p{L}\p{M}" if config.model_type.startswith("qwen3_5") else r"\p{L}"
    pattern = make_qwen_split_pattern(letter_class)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL | {"use_regex": False}]},
        "decoder": _BYTE_LEVEL,
    }


def _get_class_overrides(tokenizer_json: _TokenizerJson, config: TokenizerConfig) -> dict[str, Any]:
    """Returns the pipeline components with which `tokenizer_class` replaces those in tokenizer.json."""
    match config.tokenizer_class if config.uses_class_pipeline else None:
        case "GPT2Tokenizer":
            return _get_gpt2_pipeline(config)
        case "LlamaTokenizer" if '"ByteLevel"' not in tokenizer_json.text:
            return _get_llama_pipeline(config.llama_prepend_scheme)
    return {}


def _get_gpt2_pipeline(config: TokenizerConfig) -> dict[str, Any]:
    add_prefix_space = config.get_flag("add_prefix_space", False)
    return {"normalizer": None, "pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": add_prefix_space}}


def _get_llama_pipeline(prepend_scheme: str) -> dict[str, Any]:
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(prepend_scheme != "never"), "stop": 0},
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
