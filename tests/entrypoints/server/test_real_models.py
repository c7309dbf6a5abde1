"""The official client and `edgeinfer chat` on trained models, which are downloaded. Run with `pytest -m real`."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pydantic
import pytest
from click.testing import CliRunner
from PIL import Image

import edgeinfer
from edgeinfer.entrypoints.cli import main
from support.servers import encode_npy, make_image_part, make_user_message, run_server_thread

pytestmark = pytest.mark.real

TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the capital of France?"
COLOR_QUESTION = "What color is this image?"


@pytest.fixture(scope="module", params=[TEXT_MODEL, VISION_MODEL])
def model_and_client(request):
    with edgeinfer.load(request.param) as model, run_server_thread(model, model_names=[request.param]) as client:
        yield model, client


def test_chat_whole_and_streamed_with_usage_and_logprobs(model_and_client):
    model, client = model_and_client
    expected = model.generate(QUESTION, max_new_tokens=16, temperature=0)
    fields = {"model": client.sdk.models.list().data[0].id, "max_tokens": 16, "temperature": 0}
    response = client.create_chat(QUESTION, logprobs=True, top_logprobs=2, **fields)
    assert "Paris" in expected.text and response.choices[0].message.content == expected.text
    entries = response.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == expected.text
    assert all(entry.top_logprobs[0].token == entry.token for entry in entries)
    *chunks, last = client.create_chat(QUESTION, stream=True, stream_options={"include_usage": True}, **fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert last.usage.total_tokens == response.usage.total_tokens == expected.stats.prompt_tokens + len(expected.tokens)
    assert client.send_request("/health").status == 200
    assert client.get_metric("new_tokens_total") >= 2 * len(expected.tokens)


def test_completions_continue_and_score_text(model_and_client):
    _, client = model_and_client
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    correct, incorrect = client.create_completion(prompts, echo=True, logprobs=1, max_tokens=0).choices
    assert correct.logprobs.token_logprobs[-1] > incorrect.logprobs.token_logprobs[-1]
    chunks = client.create_completion("1, 2, 3, 4,", temperature=0, stop="7", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6, "


def test_embeddings(model_and_client):
    model, client = model_and_client
    response = client.create_completion(
        None, temperature=0, extra_body={"prompt_embeds": encode_npy(np.asarray(model.embed(QUESTION)))}
    )
    assert "Paris" in response.choices[0].text
    part = {"type": "embeddings", "embeddings": encode_npy(np.asarray(model.embed(QUESTION, chat=False), np.float16))}
    assert "Paris" in client.create_chat([part], max_tokens=16, temperature=0).choices[0].message.content


def test_response_format(model_and_client):
    class Capital(pydantic.BaseModel):
        city: Literal["Rome", "Paris", "Berlin"]

    fields = {"model": "default", "messages": [make_user_message(f"{QUESTION} Answer in JSON.")], "temperature": 0}
    response = model_and_client[1].sdk.chat.completions.parse(response_format=Capital, max_tokens=40, **fields)
    assert response.choices[0].message.parsed == Capital(city="Paris")


def test_tool_call_round_trip(model_and_client):
    _, client = model_and_client
    city = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    fields = {"tools": [{"type": "function", "function": tool}], "temperature": 0, "max_tokens": 60}
    messages = [make_user_message("What is the weather in Paris?")]
    with client.sdk.chat.completions.stream(
        model="default", messages=messages, tool_choice="required", parallel_tool_calls=False, **fields
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments)["city"] == "Paris"
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny."}]
    assert client.create_chat(messages, tool_choice="none", **fields).choices[0].message.content


def test_concurrent_requests_match_single_runs(model_and_client):
    model, client = model_and_client
    prompts = [f"Name a {noun}." for noun in ("river", "fruit", "planet", "poet")]
    with ThreadPoolExecutor(4) as pool:
        actual = list(
            pool.map(lambda text: client.create_chat(text, max_tokens=10, temperature=0).choices[0].message, prompts)
        )
    for prompt, message in zip(prompts, actual, strict=True):
        assert message.content == model.generate(prompt, max_new_tokens=10, temperature=0, speculate=False).text


@pytest.mark.parametrize("model_and_client", [VISION_MODEL], indirect=True)
def test_image_is_recognized_and_cached_for_a_second_question(model_and_client):
    _, client = model_and_client
    for color in ("red", "blue"):
        image = make_image_part(Image.new("RGB", (300, 200), color), detail="low")
        response = client.create_chat([image, {"type": "text", "text": COLOR_QUESTION}], max_tokens=12, temperature=0)
        assert color in response.choices[0].message.content.lower()
    second_response = client.create_chat([image, {"type": "text", "text": "Is it dark?"}], max_tokens=1)
    assert second_response.usage.prompt_tokens_details.cached_tokens >= 64


def test_chat_command_keeps_an_image_in_its_saved_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (300, 200), "green").save("photo.jpg")
    command = ["chat", f"--model={VISION_MODEL}", "--no-split-images", "--max-new-tokens=12", "--temperature=0"]
    first = CliRunner().invoke(main, command, input=f"/image photo.jpg\n{COLOR_QUESTION}\n/save\n{COLOR_QUESTION}\n")
    (tmp_path / "photo.jpg").unlink()
    second = CliRunner().invoke(main, [*command, "--resume=chat.json"], input=COLOR_QUESTION)
    first_reply, second_reply = first.stdout.splitlines()
    assert "green" in first_reply.lower() and second.stdout.splitlines() == [second_reply]
