"""Everything in a checkpoint except its tensors: configs, vocabulary and chat templates."""

from __future__ import annotations

import codecs
import glob
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.config import Config, parse_object
from edgeinfer.checkpoint.files import make_damaged_file_error, make_missing_file_error, read_bytes


class MetadataFiles:
    """A virtual directory of files in the Hugging Face layout, such as config.json and tokenizer.json.

    Each entry is a path, which is read on demand, or the contents themselves. A container with its own metadata format
    translates it into in-memory entries, so the tokenizer and `pack` handle all containers alike.
    """

    def __init__(self, directory: Path, entries: Mapping[str, Path | bytes]) -> None:
        self.directory = directory
        self.entries = dict(entries)

    @classmethod
    def from_directory(cls, directory: Path) -> MetadataFiles:
        """Lists the metadata files in `directory`. A dangling symlink is listed, so that reading it raises an error."""
        names = [name for pattern in layout.METADATA_PATTERNS for name in glob.glob(pattern, root_dir=directory)]  # noqa: PTH207
        return cls(directory, {name: directory / name for name in names})

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.entries))

    def get_path(self, name: str) -> Path:
        """Returns the path by which error messages refer to the file."""
        entry = self.entries.get(name)
        return entry if isinstance(entry, Path) else self.directory / name

    def match_names(self, patterns: Collection[str]) -> list[str]:
        return layout.match_names(self.entries, patterns)

    def read_bytes(self, name: str) -> bytes | bytearray:
        entry = self.entries.get(name)
        if entry is None:
            raise make_missing_file_error(self.get_path(name))
        return read_bytes(entry) if isinstance(entry, Path) else entry

    def read_text(self, name: str) -> str:
        """Decodes UTF-8, or the encoding of a byte order mark, which Windows editors add."""
        data = self.read_bytes(name)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return data.decode("utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise make_damaged_file_error(self.get_path(name), error) from error

    def read_config(self, name: str) -> Config:
        """Returns the settings in a JSON file, or an empty `Config` if there is no such file."""
        path = self.get_path(name)
        values = parse_object(self.read_bytes(name), path) if name in self else {}
        return Config(values, str(path))

    def overlay(self, other: MetadataFiles, patterns: Collection[str]) -> MetadataFiles:
        """Returns a copy in which the files that match `patterns` are exactly those of `other`."""
        replaced_names = self.match_names(patterns)
        entries = {name: entry for name, entry in self.entries.items() if name not in replaced_names}
        entries |= {name: other.entries[name] for name in other.match_names(patterns)}
        return MetadataFiles(self.directory, entries)

    def replace_config(self, name: str, config: Config) -> MetadataFiles:
        """Returns a copy in which the file `name` is an in-memory serialization of `config`."""
        return MetadataFiles(self.directory, self.entries | {name: config.to_json().encode()})

    def select_vocabulary_files(self) -> list[str]:
        """Returns the names of the files of the preferred vocabulary format, or an empty list if there is none."""
        formats = layout.find_vocabulary_formats(self.entries)
        # Gemma's tokenizer.json was converted from its tokenizer.model, and takes over 300 MB more to load.
        if [layout.SENTENCEPIECE] in formats and "gemma" in str(self.read_config(layout.CONFIG).get("model_type")):
            settings = self.read_config(layout.TOKENIZER_CONFIG)
            # Without these settings, only tokenizer.json lists the added tokens.
            if "added_tokens_decoder" in settings and "add_bos_token" in settings:
                return [layout.SENTENCEPIECE]
        return formats[0] if formats else []

    def list_used_files(self) -> list[str]:
        """Returns the names of all files except those of unused vocabulary formats."""
        return sorted(self.match_names(layout.SETTINGS_PATTERNS) + self.select_vocabulary_files())
