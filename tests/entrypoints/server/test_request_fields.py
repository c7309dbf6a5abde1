"""Request fields that extend OpenAI's API, or that clients of other servers send."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import edgeinfer
from support import tiny, torch_archives
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SHORT_CHAT,
    encode_base64,
    encode_npy,
    make_user_message,
    parse_events,
    run_server_thread,
)

THINKING_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.reasoning_content }}:{{ message.content }};{% endfor %}"
    "{% if enable_thinking is defined %}{{ 'on' if enable_thinking else 'off' }}{% endif %}"
)


@contextmanager
def serve_template(directory, template):
    """Yields a function that sends a chat request and returns its rendered prompt."""
    (tiny.write_checkpoint(directory, tiny.LLAMA) / "chat_template.jinja").write_text(template)
    with edgeinfer.load(directory, threads=1) as model, run_server_thread(model) as client:
        original_submit = model.submit
        prompts = []

        def record_and_submit(prompt, **options):
            template_options = {name: options.get(name) for name in ("enable_thinking", "chat_template_kwargs")}
            prompts.append(bytes(model.tokenize(prompt, **template_options)).decode())
            return original_submit(prompt, **options)

        def render_prompt(**fields):
            response = client.send_request(CHAT_PATH, SHORT_CHAT | fields)
            assert response.status == 200, response.body
            return prompts.pop()

        model.submit = record_and_submit
        yield render_prompt


def test_every_reasoning_effort_sets_thinking_in_a_template_without_levels(tmp_path):
    with serve_template(tmp_path, THINKING_TEMPLATE) as render_prompt:
        assert render_prompt().endswith(";")
        assert render_prompt(reasoning_effort="none").endswith(";off")
        for level in ("minimal", "low", "medium", "high", "xhigh", "max"):
            assert render_prompt(reasoning_effort=level).endswith(";on")
        for fields in ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}):
            assert render_prompt(reasoning_effort="high", **fields).endswith(";off")


def test_reasoning_effort_reaches_a_template_with_levels(tmp_path):
    with serve_template(tmp_path, THINKING_TEMPLATE + "/{{ reasoning_effort }}") as render_prompt:
        assert render_prompt(reasoning_effort="low").endswith(";on/low")


def test_reasoning_key_is_rendered_as_reasoning_content(tmp_path):
    question = make_user_message("Q")
    with serve_template(tmp_path, THINKING_TEMPLATE) as render_prompt:
        for key in ("reasoning", "reasoning_content"):
            messages = [question, {"role": "assistant", "content": "A", key: "R"}, question]
            assert "assistant:R:A;" in render_prompt(messages=messages)
        messages = [question, {"role": "assistant", "content": "A", "reasoning": {"id": "r1"}}, question]
        assert "assistant::A;" in render_prompt(messages=messages)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"min_tokens": 5}, {"min_new_tokens": 5}),
        ({"min_new_tokens": 5}, None),
        ({"suppress_tokens": [257]}, None),
        ({"suppress_tokens": [257], "no_repeat_ngram_size": 2}, None),
    ],
)
def test_token_constraints_match_the_python_api(model, client, fields, options):
    bias = {"257": 100, "97": 50}  # The stop token, or else "a".
    expected = model.generate("Hi", max_new_tokens=8, logit_bias=bias, **(options or fields))
    response = client.create_chat("Hi", max_tokens=8, logit_bias=bias, extra_body=fields)
    assert response.choices[0].message.content == expected.text
    assert response.usage.completion_tokens == len(expected.tokens) > 1


def test_seed_minus_one_is_random_and_top_k_minus_one_keeps_all_tokens(client):
    def sample_text(seed, top_k):
        fields = {"temperature": 2, "seed": seed, "extra_body": {"top_k": top_k, "ignore_eos": True}}
        return client.create_completion("Hi", **fields).choices[0].text

    assert sample_text(-1, -1) != sample_text(-1, -1)
    assert sample_text(1, -1) == sample_text(1, 0) != sample_text(1, 2)


@pytest.mark.parametrize("path", [CHAT_PATH, COMPLETIONS_PATH])
def test_max_time_ends_a_response_that_may_have_no_token(client, path):
    body = SHORT_CHAT | {"logprobs": True} if path == CHAT_PATH else {"prompt": "Hi", "logprobs": 1}
    body |= {"max_time": 0, "max_tokens": 400, "ignore_eos": True}
    response = client.send_request(path, body).body
    assert response["choices"][0]["finish_reason"] == "length"
    assert response["usage"]["completion_tokens"] <= 1
    events = parse_events(client.send_request(path, body | {"stream": True}).body)
    assert events[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_continue_final_message_leaves_the_message_open(model, client, fields):
    messages = [make_user_message("Hi"), {"role": "assistant", "content": "Well,"}]
    expected = model.generate(messages, max_new_tokens=8, continue_final_message=True)
    response = client.create_chat(messages, max_tokens=8, extra_body={"continue_final_message": True, **fields})
    assert response.choices[0].message.content == expected.text
    assert response.usage.prompt_tokens == expected.stats.prompt_tokens < len(model.tokenize(messages))


def test_attention_mask_drops_the_padding_of_each_prompt(model, client):
    embeddings = np.asarray(model.embed([5, 6, 7]))
    padding = np.zeros_like(embeddings[:2])
    left_padded = encode_npy(np.concatenate([padding, embeddings]))
    right_padded = encode_npy(np.concatenate([embeddings, padding]))
    expected = model.generate([5, 6, 7], max_new_tokens=16).text
    for fields, prompt_count in (
        ({"prompt_embeds": left_padded, "attention_mask": [0, 0, 1, 1, 1]}, 1),
        ({"prompt_embeds": [left_padded, right_padded], "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]}, 2),
        ({"prompt": [0, 5, 6, 7], "attention_mask": [[0, 1, 1, 1]]}, 1),
    ):
        response = client.send_request(COMPLETIONS_PATH, fields).body
        assert [choice["text"] for choice in response["choices"]] == [expected] * prompt_count
        assert response["usage"]["prompt_tokens"] == 3 * prompt_count


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("legacy", [False, True])
def test_prompt_embeds_may_be_a_torch_save_file(model, client, dtype, legacy):
    embeddings = np.asarray(model.embed("Hi")).astype(dtype)
    body = {"prompt_embeds": encode_base64(torch_archives.make_archive(embeddings, legacy=legacy))}
    expected = model.generate(embeddings, max_new_tokens=16).text
    assert client.send_request(COMPLETIONS_PATH, body).body["choices"][0]["text"] == expected
