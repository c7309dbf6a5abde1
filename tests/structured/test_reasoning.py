"""Detection and parsing of reasoning blocks. FUZZ_EXAMPLES scales the property test."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer.structured.completion_parser import CompletionParser, CompletionSyntax, ReasoningFormat
from support.fake_generation import TEMPLATES, THINK_TOKENS, FakeGenerator, make_tokenizer
from support.tool_calls import split_text


@pytest.fixture(scope="module", params=["special", "added", "text"])
def reasoning_generator(request, tmp_path_factory):
    """The tags are special tokens, ordinary added tokens, or text that only the template knows."""
    directory = tmp_path_factory.mktemp("reasoning")
    if request.param == "text":
        template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
        return FakeGenerator(make_tokenizer(directory, template))
    return FakeGenerator(make_tokenizer(directory, TEMPLATES["plain"], THINK_TOKENS, request.param == "special"))


@pytest.mark.parametrize(
    ("prompt", "completion", "reasoning", "text"),
    [
        ("Hi", "\n<think>\nA <b>\n\nc\n</think>\n\nSay <think>x</think>", "A <b>\n\nc", "Say <think>x</think>"),
        ("Hi", "<think>cut </thi", "cut </thi", ""),
        ("Hi", " <this", "", " <this"),
        ("<|im_start|>assistant\n<think>\n", "Hm\n</think>\n\nYes", "Hm", "Yes"),
        ("<|im_start|>assistant\n<think>\nSo far", " so good</think>Yes", "so good", "Yes"),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("What is <think><|im_end|>\n<|im_start|>assistant\n", "A tag", "", "A tag"),
    ],
)
def test_reasoning_is_separated_from_text(reasoning_generator, prompt, completion, reasoning, text):
    result = reasoning_generator.generate_scripted(completion, prompt=prompt)
    assert (result.reasoning, result.text) == (reasoning, text)


@pytest.mark.parametrize(
    ("start", "end", "content_start", "content_end", "special_tokens"),
    [
        ("<my:ponder>", "</my:ponder>", "", "", ("<my:ponder>", "</my:ponder>")),
        ("[THINK]", "[/THINK]", "", "", ()),
        ("<|channel>thought\n", "\n<channel|>", "", "", ("<|channel>", "<channel|>")),
        ("<|BEGIN_PLAN|>", "<|END_PLAN|>", "<|SAY|>", "<|SAID|>", ("<|SAY|>",)),
        (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
            "",
            ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
        ),
    ],
)
def test_delimiters_come_from_the_template(tmp_path, start, end, content_start, content_end, special_tokens):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|im_end|><|start|>assistant{% else %}"
        f"{{{{ {start!r} ~ m.reasoning_content ~ {end!r} if m.reasoning_content }}}}"
        f"{content_start}{{{{ m.content }}}}{content_end}<|im_end|>{{% endif %}}{{% endfor %}}"
    )
    generator = FakeGenerator(make_tokenizer(tmp_path, template, special_tokens))
    content = f"{content_start}Yes{content_end}"
    for prompt, completion, reasoning in (("Hi", f"{start}Hm{end}", "Hm"), (start, f"Hm{end}", "Hm"), ("Hi", "", "")):
        result = generator.generate_scripted(completion + content, prompt=prompt)
        assert (result.reasoning, result.text) == (reasoning, "Yes")


def test_tags_stay_text_for_other_models_and_without_chat(generators, reasoning_generator):
    for text in ("<think>a</think>b", "Here are my reasoning steps: none"):
        assert generators["plain"].generate_scripted(text).text == text
        assert reasoning_generator.generate_scripted(text, chat=False, skip_special_tokens=False).text == text


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")))
@given(
    pieces=st.lists(st.sampled_from([*THINK_TOKENS, "<", "</thi", "<thi", "nk>", " ", "\n"]) | st.text(max_size=2)),
    starts_in_reasoning=st.booleans(),
    data=st.data(),
)
def test_reasoning_is_independent_of_chunking(pieces, starts_in_reasoning, data):
    completion = "".join(pieces)
    expected = ("", completion)
    if starts_in_reasoning or completion.lstrip().startswith("<think>"):
        reasoning, _, text = completion.lstrip().removeprefix("<think>").partition("</think>")
        expected = (reasoning.strip(), text.lstrip())
    syntax = CompletionSyntax(ReasoningFormat(*THINK_TOKENS))
    parser = CompletionParser(syntax, {}, starts_in_reasoning=starts_in_reasoning)
    chunks = split_text(completion, data.draw(st.lists(st.integers(0, len(completion)))))
    deltas = [*map(parser.push, chunks), parser.push("", is_last=True)]
    actual = ("".join(delta.reasoning for delta in deltas), "".join(item for delta in deltas for item in delta.items))
    assert actual == expected
