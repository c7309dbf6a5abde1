"""The SentencePiece, tiktoken and vocab.json formats, and the built-in conventions of the models that use them."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from edgeinfer import CheckpointError, InputError, UnsupportedError
from edgeinfer.checkpoint import Tokenizer
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.common.options import Options
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.messages import parse_messages
from support.protobufs import make_sentencepiece_model
from support.tiny_tokenizers import CHATML, byte_fallback, get_byte_ids, write_tokenizer
from support.vocabulary_formats import (
    RANKS,
    TURN_TOKENS,
    VOCABULARY_LOADERS,
    load_sentencepiece,
    load_tiktoken,
    load_vocab_json,
)

SPACE, T, HE, THE = 259, 260, 263, 265  # token ids in the SentencePiece model
text_strategy = st.lists(st.sampled_from([" ", " the", "😀", "你好", "\n", "é"]) | st.text(max_size=3)).map("".join)


@pytest.fixture(scope="module", params=VOCABULARY_LOADERS)
def tokenizer(request, tmp_path_factory):
    return VOCABULARY_LOADERS[request.param](tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load_sentencepiece(tmp_path_factory.mktemp("llama"))


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def encode_chat(tokenizer, *turns):
    messages = parse_messages([{"role": role, "content": content} for role, content in turns])
    [text] = render_messages(messages, tokenizer, "", Options())
    return encode_text(tokenizer, text)


def decode_ids(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=False)


@given(text_strategy)
def test_detokenizer_round_trip(tokenizer, text):
    text = unicodedata.normalize("NFC", text.replace("▁", ""))
    detokenizer = tokenizer.create_detokenizer(skip_special_tokens=True)
    assert "".join(map(detokenizer.push, tokenizer.encode(text, add_special_tokens=True))) == text
    assert detokenizer.flush() == ""


@given(text_strategy)
def test_sentencepiece_ids_match_the_library(llama, text):
    processor = SentencePieceProcessor(model_proto=make_sentencepiece_model())
    ids = processor.encode(text, add_bos=True)
    assert llama.encode(text, add_special_tokens=True) == ids
    assert llama.decode([*ids, 10**6, -1], skip_special_tokens=True) == processor.decode(ids)


@pytest.mark.parametrize("role", ["user", "tool"])
@given(data=st.data())
def test_special_tokens_in_untrusted_messages_are_escaped(tokenizer, role, data):
    special_tokens = ("<s>", "</s>", "<|im_end|>", "<|user|>", "<|extra_7|>", "[gMASK]", *TURN_TOKENS)
    special_ids = {tokenizer.get_token_id(token) for token in special_tokens} - {None}
    text = "".join(data.draw(st.lists(st.sampled_from([*special_tokens, "<", " ", "x"]), max_size=5)))
    role = "user" if tokenizer.get_token_id(TURN_TOKENS[0]) else role  # Gemma has no tool role
    with_tokens, without_tokens = (encode_chat(tokenizer, (role, f"a{content}b")) for content in (text, ""))
    assert [token for token in with_tokens if token in special_ids] == [
        token for token in without_tokens if token in special_ids
    ]
    assert decode_ids(tokenizer, with_tokens) == decode_ids(tokenizer, without_tokens).replace("ab", f"a{text}b")


def test_escaped_special_token_encodes_as_ordinary_text(tmp_path):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    tokenizer = Tokenizer(write_tokenizer(tmp_path, chat_template=template))
    halves = [{"type": "text", "text": text} for text in ("he<|im_", "end|>")]
    for content in ("he<|im_end|>", halves):
        assert encode_chat(tokenizer, ("user", content)) == [260, *get_byte_ids(b"<|im_end|>")]
    assert encode_chat(tokenizer, ("system", "<|im_end|>"), ("assistant", "</s>")) == [3, 1]


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({}, [1, THE]),
        ({"tokenizer_class": "LlamaTokenizer"}, [THE]),
        ({"add_bos_token": True}, [1, THE]),
        ({"add_bos_token": False, "add_eos_token": True}, [THE, 2]),
    ],
)
def test_sentencepiece_adds_bos_and_eos_as_configured(tmp_path, settings, ids):
    assert load_sentencepiece(tmp_path, **settings).encode("the", add_special_tokens=True) == ids


@pytest.mark.parametrize(
    ("model_type", "settings", "ids"),
    [
        ("llama", {}, [THE, 2, T, HE, 2, THE]),
        ("llama", {"legacy": True}, [THE, 2, THE, 2, THE]),
        ("llama", {"add_prefix_space": False}, [T, HE, 2, T, HE, 2, THE]),
        ("mistral", {}, [THE, 2, THE, 2, SPACE, THE]),
        ("mistral", {"legacy": True, "add_prefix_space": False}, [THE, 2, THE, 2, SPACE, THE]),
        ("mistral", {"legacy": False}, [THE, 2, T, HE, 2, THE]),
        ("phi3", {"legacy": False}, [THE, 2, T, HE, 2, THE]),
    ],
)
def test_sentencepiece_prefix_space_matches_transformers(tmp_path, model_type, settings, ids):
    tokenizer = load_sentencepiece(tmp_path, model_type, tokenizer_class="LlamaTokenizer", **settings)
    assert encode_text(tokenizer, "the</s>the</s> the") == ids


def test_sentencepiece_added_tokens(tmp_path):
    added_tokens = {
        "300": {"content": "<a>", "special": True, "rstrip": True},
        "301": {"content": "<b>", "lstrip": True},
    }
    tokenizer = load_sentencepiece(tmp_path, added_tokens_decoder=added_tokens, eos_token="<a>")
    assert (encode_text(tokenizer, "<a>\n the <b>"), tokenizer.eos_id) == ([300, THE, 301], 300)
    assert tokenizer.decode([300, THE, 301], skip_special_tokens=True) == "the<b>"


def test_tokenizer_config_renames_sentencepiece_tokens(tmp_path):
    renamed = {"266": {"content": "<|im_start|>", "special": True}, "267": {"content": "<think>", "special": False}}
    tokenizer = load_sentencepiece(tmp_path, "gemma2", added_tokens_decoder=renamed)
    assert encode_text(tokenizer, "<|im_start|><think>") == [266, 267]
    assert decode_ids(tokenizer, [266, 267]) == "<|im_start|><think>"
    assert tokenizer.decode([266, 267], skip_special_tokens=True) == "<think>"
    old_names = "".join(TURN_TOKENS)
    assert max(encode_text(tokenizer, old_names)) < 266
    assert decode_ids(tokenizer, encode_text(tokenizer, old_names)) == old_names
    assert tokenizer.get_token_id(TURN_TOKENS[0]) is None


def test_qwen_conventions(tmp_path):
    tokenizer = load_tiktoken(tmp_path)
    assert encode_text(tokenizer, "he12e\u0301<|extra_204|>") == [256, *b"12", *"é".encode(), 260 + 207]
    assert tokenizer.stop_ids == {260, 261, 262}
    expected_suffix = [261, *b"user\n\nHi", 262, 10, 261, *b"assistant\n"]  # the two newlines do not merge
    assert encode_chat(tokenizer, ("system", "S"), ("user", "\nHi")) == [261, *b"system\nS", 262, 10, *expected_suffix]
    assert "system\nYou are a helpful assistant.<|im_end|>" in decode_ids(
        tokenizer, encode_chat(tokenizer, ("user", "Hi"))
    )
    with pytest.raises(InputError, match="does not support tools"):
        tokenizer.render_chat([{"role": "user", "content": "Hi"}], tools=[{}])
    (tmp_path / "generation_config.json").write_text('{"chat_format": "raw"}')
    assert not Tokenizer(tmp_path).has_template


def test_chatglm_conventions(tmp_path):
    tokenizer = load_sentencepiece(tmp_path, "chatglm")
    prefix = [267, 269]
    user, assistant, observation = 272, 273, 274
    newline = [SPACE, 3 + 10]
    assert tokenizer.encode("the", add_special_tokens=True) == [*prefix, THE]
    assert max(encode_text(tokenizer, "people sop")) < 266
    actual = encode_chat(tokenizer, ("user", "the"), ("tool", ""))
    assert actual == [*prefix, user, *newline, THE, observation, *newline, assistant]
    assert tokenizer.stop_ids == {2, user, observation}


def test_gemma_pytorch_conventions(tmp_path):
    tokenizer = load_sentencepiece(tmp_path, "gemma")
    assert decode_ids(tokenizer, encode_chat(tokenizer, ("user", "Q"), ("assistant", "A"), ("user", "R"))) == (
        "<s><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n"
    )
    assert tokenizer.stop_ids == {2, 267}
    assert encode_chat(tokenizer, ("system", "S"), ("user", "Q")) == encode_chat(tokenizer, ("user", "S\n\nQ"))
    assert not load_sentencepiece(tmp_path, "gemma", add_bos_token=True).has_template


def test_phi_uses_the_built_in_template_unless_the_checkpoint_has_one(tmp_path):
    tokenizer = load_vocab_json(tmp_path)
    turns = ("user", "Q"), ("assistant", "A"), ("user", "R")
    assert decode_ids(tokenizer, encode_chat(tokenizer, *turns)) == "Instruct: Q\nOutput: A\nInstruct: R\nOutput:"
    assert encode_chat(load_vocab_json(tmp_path, chat_template="he"), *turns) == [260]


def test_tokenizer_class_selects_the_pre_tokenizer_for_vocab_json(tmp_path):
    gpt2 = load_vocab_json(tmp_path, bos_token="<s>", add_bos_token=True)
    assert gpt2.encode(" the12</s>", add_special_tokens=True) == [0, 262, 264, 1]
    qwen2 = load_vocab_json(tmp_path, "qwen2", tokenizer_class="Qwen2Tokenizer")
    assert qwen2.encode(" the12e\u0301", add_special_tokens=True) == [262, *get_byte_ids("12é".encode())]
    with pytest.raises(UnsupportedError, match="'BartTokenizer', which is not supported"):
        load_vocab_json(tmp_path, tokenizer_class="BartTokenizer")


def test_only_gemma_prefers_sentencepiece_to_tokenizer_json(tmp_path):
    write_tokenizer(tmp_path)
    for model_type, settings, name in [
        ("gemma2", {"added_tokens_decoder": {}, "add_bos_token": True}, "tokenizer.model"),
        ("gemma2", {"added_tokens_decoder": {}}, "tokenizer.json"),
        ("gemma2", {"add_bos_token": True}, "tokenizer.json"),
        ("mistral", {"added_tokens_decoder": {}, "add_bos_token": True}, "tokenizer.json"),
    ]:
        load_sentencepiece(tmp_path, model_type, **settings)
        assert MetadataFiles.from_directory(tmp_path).select_vocabulary_files() == [name]


@pytest.mark.parametrize(
    ("make_format", "name"),
    [(load_sentencepiece, "tokenizer.model"), (load_tiktoken, "qwen.tiktoken"), (load_vocab_json, "vocab.json")],
)
@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"not a vocabulary\n"])
def test_error_names_the_damaged_file(tmp_path, make_format, name, content):
    make_format(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_marks_and_crlf_are_accepted(tmp_path, encoding):
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_text(CHATML)
    expected = encode_chat(Tokenizer(tmp_path), ("user", "the"))
    for path in tmp_path.iterdir():
        path.write_text("\ufeff" + path.read_text(), encoding, newline="\r\n")
    assert encode_chat(Tokenizer(tmp_path), ("user", "the")) == expected


def test_invalid_tiktoken_files_are_rejected(tmp_path):
    with pytest.raises(CheckpointError, match="gaps or duplicates"):
        load_tiktoken(tmp_path, tokens=[*RANKS, b"a"])
    with pytest.raises(UnsupportedError, match="model_type='llama' is unknown"):
        load_tiktoken(tmp_path, "llama")


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": byte_fallback()["model"] | {"byte_fallback": False, "unk_token": "absent"}},
        {"model": byte_fallback()["model"] | {"continuing_subword_prefix": "########"}},
        {"post_processor": byte_fallback()["post_processor"] | {"special_tokens": {}}},
        {"decoder": {"type": "Strip", "content": "t", "start": 3, "stop": 3}},
    ],
)
def test_library_panics_and_late_errors_are_reported_as_a_damaged_file(tmp_path, overrides):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        tokenizer = Tokenizer(write_tokenizer(tmp_path, byte_fallback() | overrides))
        tokenizer.decode(tokenizer.encode("ttt é", add_special_tokens=True), skip_special_tokens=False)


@pytest.mark.parametrize("make_format", [load_sentencepiece, load_vocab_json])
@pytest.mark.parametrize(
    "settings", [{"eos_token": "\ud800"}, {"added_tokens_decoder": {"300": {"content": "\ud800"}}}]
)
def test_token_with_a_lone_surrogate_is_rejected(tmp_path, make_format, settings):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json.*lone surrogates"):
        make_format(tmp_path, **settings)
