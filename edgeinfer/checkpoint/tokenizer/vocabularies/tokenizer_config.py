"""Reads tokenizer_config.json and its older companion files."""

from typing import NamedTuple

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.tokenizer.conventions import get_conventions
from edgeinfer.checkpoint.tokenizer.vocabularies.base import SURROGATE_PATTERN

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Special tokens that the vocabulary lacks get new ids in this order.
_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class AddedToken(NamedTuple):
    """A token that is matched in text before pre-tokenization. It has only the id and flags that the config sets."""

    text: str
    id: int | None
    flags: dict[str, bool]


class TokenizerConfig(Config):
    """tokenizer_config.json. Without `added_tokens_decoder`, the tokens come from the two files that preceded it."""

    def __init__(self, files: MetadataFiles, model_type: str) -> None:
        config = files.read_config(layout.TOKENIZER_CONFIG)
        values = config.as_dict()
        if "added_tokens_decoder" not in config:
            values |= files.read_config("special_tokens_map.json").as_dict()
            added_ids = files.read_config("added_tokens.json").as_dict()
            values["added_tokens_decoder"] = {str(token_id): text for text, token_id in added_ids.items()}
        super().__init__(values, config.origin)
        self.files = files
        self.model_type = model_type
        self.conventions = get_conventions(files, model_type)

    @property
    def tokenizer_class(self) -> str:
        return self.get_string("tokenizer_class", "").removesuffix("Fast")

    @property
    def uses_class_pipeline(self) -> bool:
        """Whether transformers takes only the vocabulary from the file, and the pipeline from `tokenizer_class`."""
        return self.model_type in ("llama", "idefics3")

    @property
    def llama_prepend_scheme(self) -> str:
        """The Metaspace `prepend_scheme` of `LlamaTokenizer`: which segments between added tokens get a space."""
        if not self.get_flag("add_prefix_space", True):
            return "never"
        return "always" if self.get_flag("legacy", False) else "first"

    def get_named_tokens(self) -> dict[str, str]:
        """Returns the text of each special token that has a name, such as "eos_token"."""
        return {name: get_token_text(entry) for name, entry in self._get_named_entries().items()}

    def list_added_tokens(self, existing_tokens: set[str]) -> list[AddedToken]:
        """Returns the tokens to add, ordered by id. Any of `existing_tokens` is included only to set its flags."""
        extra_entries = self.get("extra_special_tokens") or self.get("additional_special_tokens")
        special_entries = list(self._get_named_entries().values())
        if isinstance(extra_entries, list):
            special_entries += extra_entries
        special_texts = set(map(get_token_text, special_entries))

        entries_by_id = self.get_section("added_tokens_decoder").as_dict()
        if not all(key.isdecimal() and len(key) < 10 for key in entries_by_id):
            raise self.make_invalid_error("added_tokens_decoder", "an object whose keys are token ids")
        entries: list[tuple[int | None, object]] = [
            (int(key), entries_by_id[key])
            for key in sorted(entries_by_id, key=int)
            if isinstance(entries_by_id[key], dict) or get_token_text(entries_by_id[key]) not in existing_tokens
        ]
        known_texts = existing_tokens | {get_token_text(entry) for _, entry in entries}
        entries += [(None, entry) for entry in special_entries if get_token_text(entry) not in known_texts]
        return [self._parse_entry(entry, token_id, special_texts) for token_id, entry in entries]

    def _parse_entry(self, entry: object, token_id: int | None, special_texts: set[str]) -> AddedToken:
        fields = Config(entry if isinstance(entry, dict) else {"content": entry}, self.origin)
        flags = {flag: fields.get_flag(flag) for flag in _TOKEN_FLAGS if flag in fields}
        text = fields.get_string("content")
        if text in special_texts:
            flags["special"] = True
        if SURROGATE_PATTERN.search(text):
            raise fields.make_invalid_error("content", "a token without lone surrogates")
        return AddedToken(text, token_id, flags)

    def _get_named_entries(self) -> dict[str, object]:
        entries = dict.fromkeys(_TOKEN_NAMES) | self.as_dict()
        extra_entries = self.get("extra_special_tokens")
        if isinstance(extra_entries, dict):
            entries |= extra_entries
        return {name: entry for name, entry in entries.items() if name.endswith("_token") and get_token_text(entry)}


def get_token_text(entry: object) -> str:
    """Returns the text of an entry that is a string or an object with flags, and "" for any other value."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else ""
