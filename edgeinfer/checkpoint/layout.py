"""The names of the metadata files in a Hugging Face checkpoint. They apply to directories and hub listings alike."""

import fnmatch
from collections.abc import Collection

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARY = "vocab.json"
MERGES = "merges.txt"
SENTENCEPIECE = "tokenizer.model"
TEMPLATE_CONFIG = "chat_template.json"
DEFAULT_TEMPLATE = "chat_template.jinja"
ADAPTER_CONFIG = "adapter_config.json"

# The file patterns of each vocabulary format, in order of preference.
_VOCABULARY_FORMATS = ((TOKENIZER,), (VOCABULARY, MERGES), (SENTENCEPIECE,), ("*.tiktoken",))

VOCABULARY_PATTERNS = tuple(pattern for patterns in _VOCABULARY_FORMATS for pattern in patterns)
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
TEMPLATE_PATTERNS = (DEFAULT_TEMPLATE, TEMPLATE_CONFIG, "additional_chat_templates/*.jinja")
# Everything that a model needs besides its weights and its vocabulary.
SETTINGS_PATTERNS = (
    CONFIG,
    GENERATION_CONFIG,
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    *TOKENIZER_SETTINGS,
    *TEMPLATE_PATTERNS,
)
METADATA_PATTERNS = SETTINGS_PATTERNS + VOCABULARY_PATTERNS


def match_names(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """Returns the relative paths that match, ordered by pattern. As in a shell, `*` does not match a slash."""
    return [
        name
        for pattern in patterns
        for name in sorted(fnmatch.filter(names, pattern))
        if name.count("/") == pattern.count("/")
    ]


def find_vocabulary_formats(names: Collection[str]) -> list[list[str]]:
    """Returns the file names of each complete vocabulary format among `names`, the preferred format first."""
    matches = [(match_names(names, patterns), len(patterns)) for patterns in _VOCABULARY_FORMATS]
    return [files for files, required_count in matches if len(files) >= required_count]


def select_metadata_downloads(names: Collection[str]) -> list[str]:
    """Returns the files of a hub listing that `MetadataFiles.list_used_files` could select."""
    formats = find_vocabulary_formats(names)
    return sorted({*match_names(names, [*SETTINGS_PATTERNS, SENTENCEPIECE]), *(formats[0] if formats else ())})
