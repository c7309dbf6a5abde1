"""The positions of images and embeddings in the rendered prompt."""

import json
import shutil
from collections.abc import Callable
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from edgeinfer import Embeddings, InputError, NotFoundError, ToolCall, UnsupportedError
from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.options import Options
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.messages import Part, parse_messages
from edgeinfer.media.images import EncodedImage, RawImage

PLACEHOLDER = "<|im_start|>"  # a special token of the tiny tokenizer
PARTS_TEMPLATE = (
    "{{ tools[0].function.name if tools }}{% for m in messages if m.role != 'tool' %}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for p in m.content %}{{ '[<|im_start|>]' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"
)
STRING_TEMPLATE = "{% for m in messages if m.role != 'tool' %}:{{ m.content }}{% endfor %}"
Render = Callable[..., list[Any]]


@pytest.fixture
def render(tiny_llama: Path, tmp_path: Path) -> Render:
    """Returns text with each special token as #, an image as its width, and embeddings as their type."""
    directory = shutil.copytree(tiny_llama, tmp_path / "model")
    (directory / "chat_template.jinja").unlink(missing_ok=True)

    def render(template: str, messages: list[Any], placeholder: str | None = PLACEHOLDER, **options: Any) -> list[Any]:
        (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        tokenizer = Tokenizer(directory)

        def describe_part(part: Part) -> object:
            if isinstance(part, str):
                ids = tokenizer.encode(part, add_special_tokens=False)
                return "".join(tokenizer.decode([token_id], skip_special_tokens=True) or "#" for token_id in ids)
            return part.size[0] if isinstance(part, RawImage) else type(part)

        parts = render_messages(parse_messages(messages), tokenizer, "\n", Options(**options), placeholder)
        return [describe_part(part) for part in parts]

    return render


def make_message(*parts: Any, role: str = "user") -> dict[str, Any]:
    """A string becomes a text part, and an integer an image of that width."""

    def make_part(value: Any) -> Any:
        if isinstance(value, int):
            return {"type": "image", "image": np.zeros((1, value), np.uint8)}
        return {"type": "text", "text": value} if isinstance(value, str) else value

    return {"role": role, "content": [make_part(value) for value in parts]}


def test_images_replace_the_placeholders_of_a_parts_template(render: Render) -> None:
    messages = [make_message(5, "a", 6), make_message("b", 7)]
    assert render(PARTS_TEMPLATE, messages) == [":[", 5, "]a[", 6, "]: b[", 7, "]"]


def test_images_are_joined_with_the_text_for_a_string_template(render: Render) -> None:
    assert render(STRING_TEMPLATE, [make_message(5, "a", 6)], "(<image>./</image>)") == [":", 5, "\na\n", 6, ""]


def test_images_and_embeddings_in_one_message(render: Render) -> None:
    embeddings = np.ones((2, 96))
    message = make_message({"type": "embeddings", "embeddings": embeddings}, 5, {"type": "image", "image": embeddings})
    assert render(PARTS_TEMPLATE, [message]) == [": ", Embeddings, "[", 5, "][", EncodedImage, "]"]
    assert render(STRING_TEMPLATE, [message]) == [":", Embeddings, "\n", 5, "\n", EncodedImage, ""]


def test_images_keep_their_order_when_messages_are_rewritten(render: Render) -> None:
    parts = render(PARTS_TEMPLATE, [make_message(5), make_message(6, role="tool")])
    assert [part for part in parts if isinstance(part, int)] == [5, 6]


@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_placeholder_in_message_text_is_escaped(render: Render, role: str) -> None:
    messages = [make_message(PLACEHOLDER, role=role), make_message(5)]
    actual = render(PARTS_TEMPLATE, messages, tools=[{"function": {"name": PLACEHOLDER}}])
    assert actual == [f"{PLACEHOLDER}: {PLACEHOLDER}:[", 5, "]"]
    assert render(STRING_TEMPLATE, [make_message("(x)", role=role), make_message(5)], "(x)") == [":(x):", 5, ""]


def test_special_token_split_across_user_parts_is_escaped(render: Render) -> None:
    message = make_message("<|im_", "start|><|im_end|>", 5)
    assert render(PARTS_TEMPLATE, [message]) == [": <|im_start|><|im_end|>[", 5, "]"]
    assert render(PARTS_TEMPLATE, [make_message("<|im_end|>", role="system"), make_message(5)]) == [": #:[", 5, "]"]


def test_images_that_cannot_be_rendered_raise(render: Render) -> None:
    with pytest.raises(UnsupportedError, match="takes only text"):
        render(PARTS_TEMPLATE, [make_message(5)], None)
    first_message_only = PARTS_TEMPLATE.replace("in messages", "in messages[:1]")
    with pytest.raises(InputError, match="1 times for 2 images"):
        render(first_message_only, [make_message(5), make_message("a", role="assistant"), make_message(6)])
    system_string_only = "{{ messages[0].content if messages[0].role == 'system' }}" + PARTS_TEMPLATE.replace(
        "'tool'", "'system'"
    )
    with pytest.raises(InputError, match="images of a message with the role 'system'"):
        render(system_string_only, [make_message(5, role="system"), make_message("a")])
    with pytest.raises(InputError, match="dropped or repeated an image"):
        render("{{ messages[0].content * 2 }}", [make_message(5)])
    with pytest.raises(NotFoundError, match=r"part 1 of message 0, absent\.png"):
        render(PARTS_TEMPLATE, [make_message("a", {"type": "image_url", "image_url": {"url": "absent.png"}})])


def test_messages_and_calls_may_be_dataclasses_or_pydantic_models(render: Render) -> None:
    template = "{% for call in messages[1].tool_calls %}{{ call.id }} {{ call.function | tojson }}{% endfor %}"
    call = {"id": "c1", "function": {"arguments": '{"a": 1}', "name": "f"}}
    as_dict = {"role": "assistant", "content": None, "tool_calls": [call]}
    as_dataclass = make_dataclass("Message", ["role", "tool_calls"])("assistant", (ToolCall("c1", "f", {"a": 1}),))
    for message in (as_dict, SimpleNamespace(model_dump=lambda: as_dict), as_dataclass):
        assert render(template, [make_message("Hi"), message]) == ['c1 {"name": "f", "arguments": {"a": 1}}']
