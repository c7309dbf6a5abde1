"""Normalization and continue_final_message, for messages that are appended to a session."""

import shutil

import pytest

import edgeinfer

# Rejects the system role and consecutive turns of one role, and renders reasoning.
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no') if m.role != ('user', 'assistant')[loop.index0 % 2] }}"
    "<|im_start|>{{ m.role }}\n{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
QUESTION = {"role": "user", "content": "Why?"}
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    directory = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("session") / "model")
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    with edgeinfer.load(directory, weights="float", threads=1) as model:
        yield model


@pytest.mark.parametrize(
    ("messages", "continued"),
    [
        ([{"role": "system", "content": "Be brief."}, QUESTION, QUESTION], False),
        ([QUESTION, {"role": "assistant", "content": "Because"}], True),
        ([QUESTION, {"role": "assistant", "content": "", "reasoning": "Let me"}], "reasoning"),
    ],
)
def test_session_matches_the_whole_conversation(model, messages, continued):
    options = {"continue_final_message": continued, "max_new_tokens": 4, "ignore_eos": True}
    expected = model.generate([*HISTORY, *messages], **options)
    with model.session() as session:
        session.forward(HISTORY, continue_final_message=True)
        actual = session.generate(messages, **options)
        assert len(session) == len(model.tokenize([*HISTORY, *messages], continue_final_message=continued)) + 4
    assert (actual.tokens, actual.text, actual.reasoning) == (expected.tokens, expected.text, expected.reasoning)


@pytest.mark.parametrize(
    ("fields", "reasoning", "text"), [({"content": None}, "aa", ""), ({"content": "Because"}, "", "aa")]
)
def test_continued_output_is_reasoning_only_inside_an_open_block(model, fields, reasoning, text):
    messages = [QUESTION, {"role": "assistant", "reasoning_content": "Let me", **fields}]
    result = model.generate(messages, continue_final_message=True, max_new_tokens=2, logit_bias={ord("a"): 1000})
    assert (result.reasoning, result.text) == (reasoning, text)
