"""Small tokenizers in the two common formats, written as JSON so that they do not depend on the library's version."""

import json
from pathlib import Path
from typing import Any

SPECIAL_TOKENS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")  # Ids 0 to 3. Byte b has id 4 + b, and merges follow.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def get_byte_ids(data: bytes) -> list[int]:
    return [len(SPECIAL_TOKENS) + byte for byte in data]


def make_byte_level_json() -> dict[str, Any]:
    """As in GPT-2, Llama 3 and Qwen. Ids 260 to 263 are "he", " t", " the" and the first half of an emoji."""
    unused_characters = map(chr, range(0x100, 0x200))
    alphabet = [chr(b) if chr(b).isprintable() and b != 0x20 else next(unused_characters) for b in range(256)]
    merges = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), (alphabet[0xF0], alphabet[0x9F])]
    byte_level_step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return _make_tokenizer_json(alphabet, merges, byte_fallback=False) | {
        "pre_tokenizer": byte_level_step,
        "decoder": byte_level_step,
    }


def byte_fallback() -> dict[str, Any]:
    """As in Llama 2. Ids 260 to 266 are "▁", "t", "h", "e", "he", "▁t" and "▁the"."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁the"]
    normalizers = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _make_tokenizer_json(alphabet, [("h", "e"), ("▁", "t"), ("▁t", "he")], byte_fallback=True) | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def write_tokenizer(directory: Path, tokenizer_json: dict[str, Any] | None = None, **settings: Any) -> Path:
    """Writes tokenizer.json, byte-level by default, and a tokenizer_config.json with `settings`."""
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer_json or make_byte_level_json()))
    (directory / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **settings}))
    return directory


def _make_tokenizer_json(alphabet: list[str], merges: list[tuple[str, str]], byte_fallback: bool) -> dict[str, Any]:
    tokens = [*SPECIAL_TOKENS, *alphabet, *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    post_processor_template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": post_processor_template,
            "pair": [*post_processor_template, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "byte_fallback": byte_fallback,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
        },
    }
