"""Encodes text to token ids, decodes them, and renders chat templates."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.tokenizer.detokenizer import IncrementalDetokenizer
from edgeinfer.checkpoint.tokenizer.template import ChatTemplate, read_templates
from edgeinfer.checkpoint.tokenizer.vocabularies import load_vocabulary
from edgeinfer.checkpoint.tokenizer.vocabularies.base import ESCAPE_MARKER, SURROGATE_PATTERN, escape_token, make_marker
from edgeinfer.checkpoint.tokenizer.vocabularies.tokenizer_config import TokenizerConfig
from edgeinfer.common.errors import InputError
from edgeinfer.common.hardware import release_freed_memory

# The built-in templates write this where the publisher's code encodes two texts separately.
_SEGMENT_BOUNDARY = make_marker()


class Tokenizer:
    """A checkpoint's vocabulary and chat templates. It is thread-safe.

    Decoding concatenates each token's bytes, whether streamed or not. The libraries' own decoding agrees on valid text,
    but may replace a whole run of byte tokens because of one invalid byte, which streaming could not reproduce.
    """

    def __init__(self, directory: str | os.PathLike[str] | MetadataFiles, config: Config | None = None) -> None:
        files = directory if isinstance(directory, MetadataFiles) else MetadataFiles.from_directory(Path(directory))
        config = config or files.read_config(layout.CONFIG)
        tokenizer_config = TokenizerConfig(files, config.get_string("model_type", ""))
        self._directory = files.directory
        vocabulary_name = (files.select_vocabulary_files() or [layout.TOKENIZER])[0]
        self._vocabulary = load_vocabulary(files.get_path(vocabulary_name), tokenizer_config)
        release_freed_memory()  # parsing frees more memory than the vocabulary retains

        named_tokens = self._vocabulary.named_tokens
        conventions = tokenizer_config.conventions
        self._templates = read_templates(files, tokenizer_config, named_tokens)
        if not self._templates and conventions.template:
            origin = f"edgeinfer's format for {tokenizer_config.model_type}"
            constants = named_tokens | {"segment_boundary": _SEGMENT_BOUNDARY}
            self._templates = {"default": ChatTemplate(conventions.template, origin, constants)}

        self.eos_id = self.get_token_id(named_tokens["eos_token"]) if "eos_token" in named_tokens else None
        # The ids at which the publisher's code stops, in addition to those in the config files.
        stop_ids = (self.get_token_id(named_tokens.get(token, token)) for token in conventions.stop_tokens)
        self.stop_ids = frozenset(token_id for token_id in stop_ids if token_id is not None)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        surrogate = SURROGATE_PATTERN.search(text)
        if surrogate:
            raise InputError(
                f"the text has a lone surrogate, {surrogate[0]!a}, at position {surrogate.start()}",
                hint="decode it from its real encoding, or remove that character",
            )
        segments = text.split(_SEGMENT_BOUNDARY)
        return [token_id for segment in segments for token_id in self._vocabulary.encode(segment, add_special_tokens)]

    def escape_special_tokens(self, text: str, *, continued: bool = False) -> str:
        """Returns `text` with markers that make `encode` treat its special tokens as ordinary text.

        With `continued`, more untrusted text follows, and must not complete a special token that `text` begins.
        """
        for token in self._vocabulary.special_tokens:
            if len(token) > 1:
                text = escape_token(text, token)
        return text + ESCAPE_MARKER if continued and text[-1:].strip() else text

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool) -> str:
        """Returns the text of `ids`. Ids outside the vocabulary, such as the output layer's padding, are ignored."""
        detokenizer = self.create_detokenizer(skip_special_tokens=skip_special_tokens)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def create_detokenizer(self, *, skip_special_tokens: bool) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(partial(self.token_bytes, skip_special_tokens=skip_special_tokens))

    def get_token_id(self, token: str) -> int | None:
        return None if SURROGATE_PATTERN.search(token) else self._vocabulary.get_token_id(token)

    def token_bytes(self, token_id: int, is_first: bool = False, *, skip_special_tokens: bool = False) -> bytes:
        """Returns the UTF-8 bytes that a token adds to a text, as its first token if `is_first`."""
        return self._vocabulary.get_token_bytes(int(token_id), is_first, skip_special_tokens)

    @property
    def has_template(self) -> bool:
        return bool(self._templates)

    @property
    def template_variables(self) -> set[str]:
        """The names of the variables that the chat templates use."""
        return {name for template in self._templates.values() for name in template.variables}

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], /, *, tools: Sequence[Any] | None = None, **variables: Any
    ) -> str:
        """Returns the prompt for the next assistant turn, special tokens included. Messages are not normalized."""
        return self._select_template(with_tools=tools is not None).render(messages, {"tools": tools, **variables})

    def _select_template(self, with_tools: bool) -> ChatTemplate:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InputError(f"{self._directory} has no default chat template", hint="pass plain text with chat=False")
        return self._templates[name]
