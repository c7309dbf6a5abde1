"""Encoding and decoding with tokenizer.json."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer.checkpoint import IncrementalDetokenizer, Tokenizer
from edgeinfer.common.errors import CheckpointError, InputError
from support.tiny_tokenizers import SPECIAL_TOKENS, byte_fallback, get_byte_ids, make_byte_level_json, write_tokenizer

deterministic = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", params=[make_byte_level_json, byte_fallback])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param()))


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("make_format", "ids"),
    [(make_byte_level_json, [260, 262, 3, *get_byte_ids(b"!")]), (byte_fallback, [260, 264, 266, 3, 260, 37])],
)
def test_encodes_merges_and_special_tokens(tmp_path, make_format, ids):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, make_format()))
    assert encode_text(tokenizer, "he the<|im_end|>!") == ids
    assert tokenizer.encode("he the<|im_end|>!", add_special_tokens=True) == [0, *ids]
    assert (tokenizer.eos_id, tokenizer.get_token_id("<|im_end|>"), tokenizer.get_token_id("absent")) == (1, 3, None)


@deterministic
@given(st.lists(st.sampled_from([" ", " the", "😀", "\ufffd", "é"]) | st.text(max_size=3)).map("".join))
def test_encode_decode_round_trip(tokenizer, text):
    text = text.replace("▁", "")
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=True), skip_special_tokens=True) == text


@deterministic
@given(st.binary(), st.data())
def test_detokenizer_matches_python_utf8_decoding(tokenizer, data, strategy_data):
    ids = get_byte_ids(b"x" + data)
    ids.insert(
        strategy_data.draw(st.integers(0, len(ids))), strategy_data.draw(st.sampled_from([0, 3, 10**6, 2**40, -1]))
    )
    detokenizer = tokenizer.create_detokenizer(skip_special_tokens=True)
    streamed = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
    assert streamed == (b"x" + data).decode(errors="replace")
    assert streamed == tokenizer.decode(np.array(ids), skip_special_tokens=True)


def test_detokenizer_buffers_incomplete_characters(tokenizer):
    detokenizer = tokenizer.create_detokenizer(skip_special_tokens=False)
    assert [detokenizer.push(token) for token in get_byte_ids("😀".encode())] == ["", "", "", "😀"]
    assert [detokenizer.push(token) for token in get_byte_ids(b"\xf0\x9f")] == ["", ""]
    assert detokenizer.flush() == "\ufffd"


def test_decode_keeps_special_tokens_unless_skipped(tokenizer):
    assert tokenizer.decode([2, *get_byte_ids(b"a"), 1], skip_special_tokens=False) == "<|im_start|>a</s>"


def test_decode_strips_only_the_first_prefix_space(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, byte_fallback()))
    assert tokenizer.decode([0, 266, 1, 266], skip_special_tokens=True) == "the the"
    assert tokenizer.decode([260, 266], skip_special_tokens=True) == " the"
    assert tokenizer.decode([0, 266], skip_special_tokens=False) == "<s> the"


@pytest.mark.parametrize("token", [0, *get_byte_ids(b"\x80\xf0")])
def test_detokenizer_cost_is_constant_per_token(tokenizer, token):
    calls = []

    def get_token_bytes(token_id, is_first):
        calls.append(token_id)
        return tokenizer.token_bytes(token_id, is_first, skip_special_tokens=True)

    detokenizer = IncrementalDetokenizer(get_token_bytes)
    text = "".join(detokenizer.push(token) for _ in range(1000))
    assert 1000 <= len(calls) <= 1001
    assert len(text) >= (999 if token else 0)  # at most one byte is still buffered


def test_lone_surrogate_is_rejected(tokenizer):
    with pytest.raises(InputError, match=r"\\udc80.*position 2"):
        encode_text(tokenizer, "ab\udc80")


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    tokenizer_json = make_byte_level_json() | {
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>"},
    }
    assert encode_text(Tokenizer(write_tokenizer(tmp_path, tokenizer_json)), "abcd") == get_byte_ids(b"abcd")


def test_config_does_not_override_the_post_processor(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, add_bos_token=False, add_eos_token=True))
    assert tokenizer.encode("he", add_special_tokens=True) == [0, 260]


def test_added_tokens_from_tokenizer_config(tmp_path):
    added_tokens = {"265": {"content": "<b>", "lstrip": True}, "264": {"content": "<a>", "special": True}}
    write_tokenizer(tmp_path, added_tokens_decoder=added_tokens, additional_special_tokens=["<d>"], eos_token="<c>")
    tokenizer = Tokenizer(tmp_path)
    assert encode_text(tokenizer, "<a>  <b><c><d>") == [264, 265, 266, 267]
    assert tokenizer.decode([264, 265, 266, 267], skip_special_tokens=True) == "<b>"
    assert tokenizer.eos_id == 266


def test_added_tokens_from_legacy_files(tmp_path):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<b>": 265, "<a>": 264, SPECIAL_TOKENS[2]: 2}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<b>"}}))
    tokenizer = Tokenizer(write_tokenizer(tmp_path))
    assert (encode_text(tokenizer, "<a><b>"), tokenizer.eos_id) == ([264, 265], 265)
    assert tokenizer.decode([2, 264, 265], skip_special_tokens=True) == "<a>"


@pytest.mark.parametrize(
    ("model_type", "options", "ids"),
    [
        ("llama", {}, [266, 1, 261, 264]),
        ("llama", {"legacy": True}, [266, 1, 266]),
        ("llama", {"add_prefix_space": False}, [261, 264, 1, 261, 264]),
        ("phi3", {}, [266, 1, 266]),
    ],
)
def test_llama_tokenizer_class_sets_the_prepend_scheme(tmp_path, model_type, options, ids):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    write_tokenizer(tmp_path, byte_fallback(), tokenizer_class="LlamaTokenizerFast", **options)
    assert encode_text(Tokenizer(tmp_path), "the</s>the") == ids


@pytest.mark.parametrize(("name", "ids"), [("GPT2Tokenizer", [260]), ("LlamaTokenizer", get_byte_ids(b"he"))])
def test_only_gpt2_class_overrides_a_byte_level_pre_tokenizer(tmp_path, name, ids):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tokenizer_json = make_byte_level_json()
    split = {"type": "Split", "pattern": {"String": "h"}, "behavior": "Isolated", "invert": False}
    tokenizer_json["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, tokenizer_json["pre_tokenizer"]]}
    assert encode_text(Tokenizer(write_tokenizer(tmp_path, tokenizer_json, tokenizer_class=name)), "he") == ids


def test_byte_order_mark_is_accepted(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(make_byte_level_json()), encoding="utf-8-sig")
    assert encode_text(Tokenizer(tmp_path), "he") == [260]


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"added_tokens": [{', b'{"model": {"type": "Other"}}'])
def test_error_names_the_damaged_file(tmp_path, content):
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        Tokenizer(tmp_path)
