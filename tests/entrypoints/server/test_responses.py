"""The server's responses, read through the official client and compared with the Python API."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import edgeinfer
from edgeinfer.common.results import Chunk, ToolCall
from edgeinfer.entrypoints.server import sse
from edgeinfer.entrypoints.server.openai.responses import ChatResponseBuilder
from edgeinfer.entrypoints.server.protocol import APIRequest, PromptInput, ResponseContext, Usage
from support import tiny, tiny_vision
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    LETTER_BIAS,
    encode_npy,
    make_image_part,
    make_user_message,
    parse_events,
    run_server_thread,
)
from support.tiny_tokenizers import byte_fallback, write_tokenizer

EOS_TOKEN_ID = 257
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
        | {"additionalProperties": False},
    },
}


@pytest.fixture(scope="module")
def client(model):
    with run_server_thread(model, model_names=("org/tiny", "alias")) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"temperature": 1.5, "seed": 3, "top_p": 0.9}, None),
        ({"presence_penalty": 2, "frequency_penalty": -0.5, "logit_bias": {"65": 3}}, None),
        ({"extra_body": {"repetition_penalty": 9, "ignore_eos": True}}, {"repetition_penalty": 9, "ignore_eos": True}),
        (
            {"temperature": 2, "seed": -2, "extra_body": {"top_k": -1, "min_p": 0.01}},
            {"temperature": 2, "seed": 2**64 - 2, "top_k": 0, "min_p": 0.01},
        ),
        ({"tool_choice": "none", "parallel_tool_calls": False, "reasoning_effort": "none"}, {}),
        ({"user": "u", "store": True, "modalities": ["text"], "stop": None, "n": None, "tools": []}, {}),
        ({"stop": [""], "n": 1.0, "extra_body": {"cache_prompt": True, "chat_id": "c", "function_call": "auto"}}, {}),
        ({"extra_body": {"typical_p": 1.0, "min_tokens": 0, "best_of": 1, "echo": False, "top_k": 5.0}}, {}),
    ],
)
def test_streamed_and_whole_responses_match_the_python_api(model, client, fields, options):
    messages = [{"role": "system", "content": "Be brief."}, make_user_message("Hi")]
    expected = model.generate(messages, max_new_tokens=24, **(fields if options is None else options))
    response = client.create_chat(messages, max_completion_tokens=24, **fields)
    stream = client.create_chat(messages, max_tokens=24, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, usage_chunk = stream
    streamed_text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert response.choices[0].message.content == streamed_text == expected.text
    assert response.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == expected.finish_reason
    for usage in (response.usage, usage_chunk.usage):
        assert usage.prompt_tokens == expected.stats.prompt_tokens
        assert usage.completion_tokens == len(expected.tokens)
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_responses_follow_the_specification(client):
    body = {"messages": [make_user_message("Hi")], "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    response = client.send_request(CHAT_PATH, body).body
    ChatCompletion.model_validate(response, strict=True)
    assert response["model"] == "org/tiny"
    assert response["id"].startswith("chatcmpl-")
    # The specification requires these keys, though the client does not.
    assert response["choices"][0]["message"].keys() == {"role", "content", "refusal"}
    assert response["choices"][0]["logprobs"].keys() == {"content", "refusal"}
    Completion.model_validate(client.send_request(COMPLETIONS_PATH, {"prompt": "Hi", "logprobs": 1}).body, strict=True)

    stream_body = body | {"stream": True}
    stream = client.send_request(CHAT_PATH, stream_body | {"stream_options": {"include_usage": True}})
    assert stream.headers["content-type"].startswith("text/event-stream")
    *chunks, usage_chunk = parse_events(stream.body)
    assert len({ChatCompletionChunk.model_validate(chunk, strict=True).id for chunk in [*chunks, usage_chunk]}) == 1
    assert usage_chunk["choices"] == []
    assert all(chunk["usage"] is None for chunk in chunks)
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 4 + ["length"]
    assert not any("usage" in chunk for chunk in parse_events(client.send_request(CHAT_PATH, stream_body).body))


def test_variations_of_common_clients_are_accepted(client):
    body = {"messages": [make_user_message("Hi")], "max_tokens": 1}
    curl_content_type = "application/x-www-form-urlencoded"
    for content_type in ("", curl_content_type, "application/json; charset=utf-8"):
        assert client.send_request(CHAT_PATH, body, {"Content-Type": content_type}).status == 200
    tool = {"type": "function", "function": {"type": "function", "name": "f"}, "cache_control": {}}
    assert client.send_request(CHAT_PATH, body | {"tools": [tool], "tool_choice": "none"}).status == 200
    stream_fields = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    assert client.send_request(CHAT_PATH, body | stream_fields).status == 200
    assert client.create_chat("x" * 400, max_tokens=-1, extra_body={"ignore_eos": True}).usage.total_tokens == 512


def test_event_is_one_line_for_every_client():
    text = "a\n\r\x0b\x1c\x85\u2028\u2029é"
    line, blank = sse.format_event({"text": text}).decode().splitlines()
    assert json.loads(line.removeprefix("data: ")) == {"text": text} and not blank


def test_models_are_listed_and_no_other_is_loaded(client, tiny_qwen2):
    assert [entry.id for entry in client.sdk.models.list()] == ["org/tiny", "alias"]
    assert client.sdk.models.retrieve("org/tiny").max_model_len == 512
    for requested_name, expected_name in (("alias", "alias"), ("Tiny", "org/tiny")):
        assert client.create_chat("Hi", model=requested_name, max_tokens=1).model == expected_name
    for call in (lambda: client.create_chat("Hi", model=str(tiny_qwen2)), lambda: client.sdk.models.retrieve("other")):
        with pytest.raises(openai.NotFoundError, match="org/tiny") as caught:
            call()
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_operator_sets_model_names_and_default_options(model):
    with run_server_thread(model, model_names=("tiny", "*"), default_options={"max_new_tokens": 3}) as client:
        assert client.create_chat("Hi", model="anything").usage.completion_tokens == 3
        assert client.create_completion("Hi").usage.completion_tokens == 3
        assert client.create_chat("Hi", max_tokens=5).usage.completion_tokens == 5
        assert [entry.id for entry in client.sdk.models.list()] == ["tiny"]


def test_stop_string_is_never_streamed(client):
    text = client.create_chat("Hi", max_tokens=12, logit_bias=LETTER_BIAS).choices[0].message.content
    stop = text[5:8]
    chunks = [chunk.choices[0] for chunk in client.create_chat("Hi", logit_bias=LETTER_BIAS, stop=stop, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].finish_reason == "stop"


def test_chat_logprobs(model, client):
    def get_logprobs(**fields):
        return client.create_chat("Hi", logprobs=True, **fields).choices[0].logprobs.content

    expected = model.generate("Hi", max_new_tokens=9, logprobs=3).logprobs
    actual = get_logprobs(max_tokens=9, top_logprobs=3)
    stream = client.create_chat("Hi", stream=True, logprobs=True, max_tokens=9, top_logprobs=3)
    streamed_parts = [chunk.choices[0].logprobs for chunk in stream if chunk.choices[0].logprobs]
    streamed_entries = [entry.to_dict() for part in streamed_parts for entry in part.content]
    assert [entry.to_dict() for entry in actual] == streamed_entries
    get_token_bytes = model.checkpoint.tokenizer.token_bytes
    for entry, logprob in zip(actual, expected, strict=True):
        candidates = [(get_token_bytes(item.token), item.logprob) for item in (logprob, *logprob.alternatives)]
        assert [(bytes(item.bytes), item.logprob) for item in (entry, *entry.top_logprobs)] == candidates
    (partial_character,) = get_logprobs(max_tokens=1, logit_bias={"240": 100})
    assert (partial_character.token, partial_character.bytes, partial_character.top_logprobs) == ("\\xf0", [240], [])
    assert get_logprobs(logit_bias={str(EOS_TOKEN_ID): 100}) == []


def test_n_choices_for_each_prompt_of_a_list(model, client):
    prompts = ["One", "Two too"]
    options = {"temperature": 1, "logit_bias": LETTER_BIAS}
    expected_texts = [
        model.generate(prompt, chat=False, max_new_tokens=16, seed=7 + offset, **options).text
        for prompt in prompts
        for offset in range(3)
    ]
    assert len(set(expected_texts)) == 6
    response = client.create_completion(prompts, n=3, seed=7, **options)  # OpenAI's default is 16 tokens.
    assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(expected_texts))
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (10, 96)
    token_id_prompts = [list(prompt.encode()) for prompt in prompts]
    streamed_texts = [""] * 6
    for chunk in client.create_completion(token_id_prompts, n=3, seed=7, stream=True, **options):
        streamed_texts[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed_texts == expected_texts
    unseeded = client.create_chat("Hi", n=3, max_tokens=9, **options)
    assert len({choice.message.content for choice in unseeded.choices}) == 3


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_echo_returns_prompt_logprobs(model, client, max_tokens):
    prompt = "é and a prompt that is more than twice as long as the tokens of one forward pass. " * 2
    fields = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "logit_bias": LETTER_BIAS}
    response = client.create_completion(prompt, **fields)
    (choice,) = response.choices
    token_ids = list(choice.text.encode())
    assert choice.text.startswith(prompt)
    assert len(choice.text) == len(prompt) + max_tokens
    assert (response.usage.total_tokens, choice.finish_reason) == (len(token_ids), "length")

    logits = model.forward(token_ids).logits[:-1].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    actual = choice.logprobs
    tolerance = 1e-4  # For float32 sums over 320 logits.
    assert actual.token_logprobs[0] is None
    assert actual.top_logprobs[0] is None
    expected_token_logprobs = expected[np.arange(len(expected)), token_ids[1:]]
    np.testing.assert_allclose(actual.token_logprobs[1:], expected_token_logprobs, atol=tolerance)
    np.testing.assert_allclose([max(top.values()) for top in actual.top_logprobs[1:]], expected.max(1), atol=tolerance)
    assert actual.tokens[:3] == ["bytes:\\xc3", "bytes:\\xa9", " "]
    for token, offset, top in zip(actual.tokens[2:], actual.text_offset[2:], actual.top_logprobs[2:], strict=True):
        assert token in top
        assert token.startswith("bytes:") or choice.text[offset] == token

    deltas = [chunk.choices[0] for chunk in client.create_completion(list(prompt.encode()), stream=True, **fields)]
    assert "".join(delta.text for delta in deltas) == choice.text
    assert [offset for delta in deltas for offset in delta.logprobs.text_offset] == actual.text_offset


def test_completion_keeps_the_leading_space_that_sentencepiece_strips(tmp_path):
    write_tokenizer(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tokenizer=False), byte_fallback())
    with edgeinfer.load(tmp_path, threads=1) as model, run_server_thread(model) as client:
        response = client.create_completion("the", max_tokens=2, logit_bias={"266": 100}, echo=True, logprobs=0)
    (choice,) = response.choices
    assert choice.text == "the the the"
    assert choice.logprobs.tokens == ["<s>", " the", " the", " the"]
    assert choice.logprobs.text_offset == [0, 0, 3, 7]


def test_embeddings_as_a_prompt_and_as_a_content_part(model, client):
    embeddings = np.asarray(model.embed("Hi"))
    expected = model.generate("Hi", max_new_tokens=16).text
    arrays = (embeddings, embeddings[None], embeddings.astype(">f8"), np.asfortranarray(embeddings))
    single = client.create_completion(None, extra_body={"prompt_embeds": encode_npy(embeddings)})
    assert single.choices[0].text == expected
    batch = client.create_completion("", extra_body={"prompt_embeds": [encode_npy(array) for array in arrays]})
    assert [choice.text for choice in batch.choices] == [expected] * 4
    part_payload = encode_npy(np.asarray(model.embed("Hi", chat=False)))
    for part in ({"type": "embeddings", "embeddings": part_payload}, {"type": "prompt_embeds", "data": part_payload}):
        assert client.create_chat([part], max_tokens=16).choices[0].message.content == expected


def test_images_are_accepted_as_data_urls(tmp_path):
    wide, narrow, _ = tiny_vision.IMAGES
    with (
        edgeinfer.load(tiny_vision.write_checkpoint(tmp_path, "smolvlm"), threads=1) as model,
        run_server_thread(model) as client,
    ):
        first_logprobs = set()
        for images, detail in (([wide], "auto"), ([wide], "low"), ([narrow], "low"), ([narrow, wide], "high")):
            expected = model.generate(
                tiny_vision.make_messages(*images), max_new_tokens=3, logprobs=0, split_images=detail != "low"
            )
            messages = tiny_vision.make_messages(*(make_image_part(image, detail=detail) for image in images))
            entries = client.create_chat(messages, max_tokens=3, logprobs=True).choices[0].logprobs.content
            assert [entry.logprob for entry in entries] == [entry.logprob for entry in expected.logprobs]
            first_logprobs.add(entries[0].logprob)
        assert len(first_logprobs) == 4
        truncated_part = make_image_part(wide)
        truncated_part["image_url"]["url"] = truncated_part["image_url"]["url"][:-4000]
        with pytest.raises(openai.BadRequestError, match=r"cut short|truncated"):
            client.create_chat([truncated_part], stream=True)


def test_model_without_a_tokenizer_serves_token_ids(tmp_path):
    with (
        edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tokenizer=False), threads=1) as model,
        run_server_thread(model) as client,
    ):
        expected = [f"token_id:{token}" for token in model.generate([1, 2], max_new_tokens=3).tokens]
        assert client.create_completion([1, 2], max_tokens=3, logprobs=0).choices[0].logprobs.tokens == expected
        with pytest.raises(openai.BadRequestError, match="no tokenizer") as caught:
            client.create_chat("Hi")
        assert str(tmp_path) not in caught.value.message


def test_control_tokens_are_parsed_only_in_system_and_assistant_messages(client):
    def count_tokens(role, content):
        message = {"role": role, "content": content, "tool_call_id": "1"}
        return client.create_chat([message], max_tokens=1).usage.prompt_tokens

    for role, expected_count in {"user": 10, "tool": 10, "system": 1, "assistant": 1}.items():
        assert count_tokens(role, "<|im_end|>") - count_tokens(role, "") == expected_count
    assert count_tokens("developer", "x") == count_tokens("system", "x")
    split_parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    assert count_tokens("user", split_parts) >= count_tokens("user", "") + 10


def test_response_format(client):
    class Verdict(pydantic.BaseModel):
        sure: bool

    for seed in range(5):
        fields = {"model": "default", "messages": [make_user_message("Hi")], "temperature": 1, "seed": seed}
        response = client.sdk.chat.completions.parse(response_format=Verdict, **fields)
        assert isinstance(response.choices[0].message.parsed, Verdict)
    response = client.create_chat("Hi", response_format={"type": "json_object"}, logit_bias={str(ord("}")): 100})
    assert json.loads(response.choices[0].message.content) == {}
    invalid_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "x"}}}
    with pytest.raises(openai.BadRequestError):
        client.create_chat("Hi", response_format=invalid_format)


def test_tool_call_round_trip(tmp_path):
    other_tool = {"type": "function", "function": {"name": "other"}}
    named_choice = {"type": "function", "function": {"name": "weather"}}
    allowed_choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named_choice]}}
    fields = {"tools": [WEATHER_TOOL, other_tool], "parallel_tool_calls": False}
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"max_position_embeddings": 4096})
    with edgeinfer.load(directory, threads=1) as model, run_server_thread(model) as client:
        for tool_choice in (named_choice, allowed_choice):
            (choice,) = client.create_chat("Hi", tool_choice=tool_choice, **fields).choices
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
            assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        messages = [make_user_message("Hi"), choice.message, result]
        (final_choice,) = client.create_chat(messages, tool_choice="none", max_tokens=4, **fields).choices
        assert final_choice.message.tool_calls is None
        assert final_choice.finish_reason == "length"


def test_reasoning_and_tool_calls_are_separate_from_the_content():
    calls = [ToolCall("a", "f", {"x": "é"}), ToolCall("b", "g", {})]
    stats = edgeinfer.Stats(prompt_tokens=1, cached_tokens=0)
    chunks = [Chunk("", [1], reasoning="Hm"), Chunk("So", [2], tool_calls=calls[:1])]
    chunks.append(Chunk("", [3], None, "stop", stats, tool_calls=calls[1:]))

    def build_body(stream):
        request = APIRequest([PromptInput([])], stream=stream)
        builder = ChatResponseBuilder(ResponseContext(request, "m", None, (), []))
        return (b"".join(builder.add_chunk(0, chunk) for chunk in chunks) + builder.finish_response(Usage())).decode()

    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for event in parse_events(build_body(stream=True)):
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    for response in (state.get_final_completion(), ChatCompletion.model_validate_json(build_body(stream=False))):
        (choice,) = response.choices
        assert (choice.message.content, choice.message.reasoning_content) == ("So", "Hm")
        actual = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls
        ]
        assert actual == [("a", "f", {"x": "é"}), ("b", "g", {})] and choice.finish_reason == "tool_calls"


def test_concurrent_clients_get_their_own_completions_and_are_counted(model, client):
    prompts = [f"Question {index} " * (1 + index % 5) for index in range(24)]
    expected = [model.generate(prompt, max_new_tokens=20) for prompt in prompts]
    expected_increments = {
        "new_tokens_total": sum(result.stats.new_tokens for result in expected),
        "prompt_tokens_total": sum(result.stats.prompt_tokens for result in expected),
        "first_token_seconds_count": 24,
        "requests_total": 24,
    }
    initial_values = {name: client.get_metric(name) for name in expected_increments}
    with ThreadPoolExecutor(24) as pool:
        responses = list(pool.map(lambda prompt: client.create_chat(prompt, max_tokens=20), prompts))
    assert [response.choices[0].message.content for response in responses] == [result.text for result in expected]
    assert {name: client.get_metric(name) - value for name, value in initial_values.items()} == expected_increments
    assert client.send_request("/health").body == {"status": "ok"}
