"""Writes a small tokenizer in each supported vocabulary format, and loads it."""

import base64
import json

from edgeinfer.checkpoint import Tokenizer
from support.protobufs import make_sentencepiece_model
from support.tiny_tokenizers import CHATML, byte_fallback, make_byte_level_json, write_tokenizer

TURN_TOKENS = ("<start_of_turn>", "<end_of_turn>")
RANKS = [*(bytes([byte]) for byte in range(256)), b"he", b"\n\n", b"\xf0\x9f", b"12"]


def _load_tokenizer(directory, model_type, **settings):
    (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    if settings:
        (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(directory)


def load_sentencepiece(directory, model_type="mistral", **settings):
    is_gemma = model_type.startswith("gemma")
    model = make_sentencepiece_model(TURN_TOKENS if is_gemma else (), leading_space=not is_gemma)
    (directory / "tokenizer.model").write_bytes(model)
    return _load_tokenizer(directory, model_type, **settings)


def load_tiktoken(directory, model_type="qwen", tokens=RANKS):
    lines = (b"%s %d\r\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (directory / "qwen.tiktoken").write_bytes(b"".join(lines))
    return _load_tokenizer(directory, model_type)


def load_vocab_json(directory, model_type="phi", **settings):
    model = make_byte_level_json()["model"]
    (directory / "vocab.json").write_text(json.dumps(model["vocab"] | {"12": 264}), encoding="utf-8-sig")
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), "1 2", ""]
    (directory / "merges.txt").write_bytes("\r\n".join(lines).encode())
    return _load_tokenizer(directory, model_type, **{"eos_token": "</s>"} | settings)


def load_with_normalized_special_tokens(directory):
    tokenizer_json = make_byte_level_json()
    tokenizer_json["added_tokens"] = [token | {"normalized": True} for token in tokenizer_json["added_tokens"]]
    return Tokenizer(write_tokenizer(directory, tokenizer_json, chat_template=CHATML))


VOCABULARY_LOADERS = {
    "json": lambda directory: Tokenizer(write_tokenizer(directory, byte_fallback(), chat_template=CHATML)),
    "normalized": load_with_normalized_special_tokens,
    "merges": load_vocab_json,
    "qwen": load_tiktoken,
    "chatglm": lambda directory: load_sentencepiece(directory, "chatglm"),
    "gemma": lambda directory: load_sentencepiece(directory, "gemma"),
}
