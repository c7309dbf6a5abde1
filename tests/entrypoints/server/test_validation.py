"""Invalid requests get a 4xx that names the field, and never a 5xx."""

import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from edgeinfer.entrypoints.server import payloads
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.openai.requests import ChatRequest, CompletionRequest
from support import tiny, torch_archives
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SHORT_CHAT,
    assert_error,
    encode_base64,
    encode_npy,
    make_image_part,
    make_user_message,
)

PIXEL_PART = make_image_part(np.zeros((1, 1), np.uint8))
EMBEDDINGS = tiny.make_random_array("rows", 3, tiny.HIDDEN_SIZE)


def make_chat_body(*content):
    return {"messages": [make_user_message(list(content))]}


def encode_npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return encode_base64(file.getvalue())


def encode_torch_file(value):
    return encode_base64(torch_archives.make_archive(value))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [make_user_message("Hi") | {"role": "user<|im_end|>"}]}, "messages[0].role"),
        ({"messages": [make_user_message("Hi") | {"name": "<|im_end|>"}]}, "messages[0].name"),
        ({"messages": [make_user_message("Hi") | {"tool_call_id": "[INST]"}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        (make_chat_body({"type": "input_audio"}), "messages[0].content[0].type"),
        (make_chat_body({"type": "text"}), "messages[0].content[0].text"),
        (make_chat_body(PIXEL_PART, PIXEL_PART, PIXEL_PART), "messages"),
        (make_chat_body(PIXEL_PART, make_image_part(np.zeros((1, 1), np.uint8), detail="low")), "image_url.detail"),
        (
            make_chat_body({"type": "image_url", "image_url": "data:image/png;base64,?"}),
            "messages[0].content[0].image_url.url",
        ),
        (
            make_chat_body({"type": "image_url", "image_url": "data:;base64,AAAA"}),
            "messages[0].content[0].image_url.url",
        ),
        (make_chat_body(make_image_part(Image.new("1", (9000, 8000)))), "messages[0].content[0].image_url.url"),
        (make_chat_body(PIXEL_PART), None),  # The model has no image encoder.
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 5}, "n"),
        ({"stop": ["x" * 2000]}, "stop[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"320": 1}}, None),
        ({"logit_bias": {"a": 1}}, None),
        ({"temprature": 1}, "temprature"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"best_of": 2}, "best_of"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"tools": [{"type": "function", "function": {"name": "f", "schema": {}}}]}, "tools[0].function.schema"),
        ({"adapter": "other"}, "adapter"),
        ({"audio": {"voice": "ash"}}, "audio"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "very"}, "reasoning_effort"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        ({"max_time": -1}, "max_time"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"suppress_tokens": ["a"]}, "suppress_tokens[0]"),
        ({"cache_salt": 1}, "cache_salt"),
        ({"top_k": -2}, "top_k"),
        ({"verbosity": "low"}, "verbosity"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": "f", "description": "x" * 2**18}}]}, "tools"),
        ({"tool_choice": 3}, "tool_choice"),
        ({"tool_choice": "required"}, None),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "x" * 2**18}}}},
            None,
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_chat_field_is_named_in_a_400(client, fields, param):
    error = assert_error(client.send_request(CHAT_PATH, SHORT_CHAT | {"stream": True} | fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "prompt is missing"),
        ({"prompt": 3}, "prompt is 3"),
        ({"prompt": ["a", 1]}, "list of either"),
        ({"prompt": [1.0, 2.0]}, "list of either"),
        ({"prompt": [320]}, "outside the vocabulary"),
        ({"prompt": [10**30]}, "not a prompt"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        ({"prompt": "a", "best_of": 2}, "best_of is not supported"),
        ({"prompt": "a", "max_tokens": 0}, "nothing to do"),
        ({"prompt": "a" * 513, "max_tokens": 0, "echo": True, "logprobs": 0}, "513 tokens"),
        ({"prompt": "a", "prompt_embeds": encode_npy(EMBEDDINGS)}, "prompt_embeds"),
        ({"prompt_embeds": "rows.npy"}, "not base64"),
        ({"prompt_embeds": encode_npy(EMBEDDINGS[:, 1:])}, "width of 96"),
        ({"prompt_embeds": encode_npy(EMBEDDINGS * np.nan)}, "row 0"),
        ({"prompt_embeds": encode_npy(EMBEDDINGS.astype(int))}, "int64"),
        ({"prompt_embeds": encode_npy(EMBEDDINGS.astype(object), allow_pickle=True)}, "type is dtype('O')"),
        ({"prompt_embeds": encode_npy(EMBEDDINGS)[:-8]}, "do not match the shape"),
        ({"prompt_embeds": encode_npy_header(shape=(2**40, 96))}, "do not match the shape"),
        ({"prompt_embeds": encode_npy_header(shape=(2**40, 0))}, "empty"),
        ({"prompt_embeds": encode_npy_header(shape=(-1, 0))}, "not a .npy file"),
        ({"prompt_embeds": encode_torch_file({"rows": EMBEDDINGS})}, "torch.save"),
        ({"prompt_embeds": encode_torch_file(np.ones((3, tiny.HIDDEN_SIZE), np.int64))}, "int64"),
        ({"prompt_embeds": encode_torch_file(torch_archives.Call("builtins.print", "x"))}, "builtins.print"),
        ({"prompt_embeds": encode_npy(EMBEDDINGS), "attention_mask": [1, 1]}, "attention_mask"),
        ({"prompt_embeds": [encode_npy(EMBEDDINGS)] * 2, "attention_mask": [1, 1, 1]}, "each of the 2 prompts"),
        ({"prompt": "a", "continue_final_message": True}, "/v1/chat/completions"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_completion_request_gets_a_400(client, fields, message):
    assert message in assert_error(client.send_request(COMPLETIONS_PATH, fields))["message"]


@settings(max_examples=300)
@given(
    st.integers(0, 127), st.integers(0, 4), st.binary(max_size=4) | st.text("(),:'-09[{OV", max_size=4).map(str.encode)
)
def test_damaged_npy_header_is_parsed_or_rejected(start, length, patch):
    data = base64.b64decode(encode_npy(EMBEDDINGS))
    try:
        embeddings = payloads.parse_embeddings(encode_base64(data[:start] + patch + data[start + length :]), "x")
    except APIError as error:
        assert error.status == 400
    else:
        assert embeddings.rows.size == EMBEDDINGS.size


_FIELD_WORDS = st.sampled_from(
    ["type", "text", "function", "name", "role", "user", "content", "image_url", "url", "auto"]
)
_JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | _FIELD_WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_FIELD_WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.data())
def test_no_field_value_causes_a_server_error(client, data):
    routes = [(CHAT_PATH, ChatRequest, SHORT_CHAT), (COMPLETIONS_PATH, CompletionRequest, {"prompt": "Hi"})]
    path, request_type, body = data.draw(st.sampled_from(routes))
    field_name = data.draw(st.sampled_from(sorted(request_type.model_fields)))
    response = client.send_request(path, body | {field_name: data.draw(_JSON_VALUES)})
    if response.status != 200:
        assert_error(response, 404 if field_name == "model" and response.status == 404 else 400)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"n": NaN}', b"[" * 10**5], ids=len
)
def test_body_that_is_not_a_json_object_is_rejected(client, body):
    assert_error(client.send_request(COMPLETIONS_PATH, body))


def test_body_may_have_a_utf8_byte_order_mark_but_no_other_encoding(client):
    body = json.dumps(SHORT_CHAT | {"temperature": 0})
    plain, marked = (client.send_request(CHAT_PATH, body.encode(encoding)) for encoding in ("utf-8", "utf-8-sig"))
    assert marked.status == 200 and marked.body["choices"] == plain.body["choices"]
    assert (
        "'utf-8' codec can't decode" in assert_error(client.send_request(CHAT_PATH, body.encode("utf-16")))["message"]
    )


def test_unknown_route_and_method_use_the_error_format(client):
    assert assert_error(client.send_request("/v1/embeddings", {}), 404)["code"] == "unknown_url"
    response = client.send_request(CHAT_PATH)
    assert_error(response, 405)
    assert response.headers["allow"] == "POST"


def test_prompt_over_the_context_length_has_its_error_code(client):
    for length in (512, 513, 10**6):
        assert (
            assert_error(client.send_request(COMPLETIONS_PATH, {"prompt": "x" * length}))["code"]
            == "context_length_exceeded"
        )
    completion = client.create_completion("x" * 511, extra_body={"ignore_eos": True})
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (1, "length")
