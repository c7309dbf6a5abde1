"""The four kinds of prompt, as token ids and as embeddings."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.typing import NDArray

import edgeinfer
from edgeinfer import Embeddings, Error, InputError, InputTypeError, Model, UnsupportedError
from edgeinfer.common.options import Options
from edgeinfer.inputs.prompt import prepare_prompt

ROWS: NDArray[Any] = (np.arange(3 * 96, dtype=np.float32).reshape(3, 96) % 17 - 8) / 8  # exact in every float type
# ROWS and its slices are synthetic, so they may trigger the warning that test_embedding_checks.py covers.
pytestmark = pytest.mark.filterwarnings("ignore::edgeinfer.EmbeddingsWarning")
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tiny_llama: Path) -> Iterator[Model]:
    with edgeinfer.load(tiny_llama, weights="float") as loaded:
        yield loaded


@pytest.fixture
def directory(tiny_llama: Path, tmp_path: Path) -> Path:
    return shutil.copytree(tiny_llama, tmp_path / "model")


def load_with_template(directory: Path, template: str | None) -> Model:
    (directory / "chat_template.jinja").unlink(missing_ok=True)
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return edgeinfer.load(directory, weights="float")


def make_user_turn(*parts: object) -> list[dict[str, Any]]:
    typed_parts = [("text" if isinstance(part, str) else "embeddings", part) for part in parts]
    return [{"role": "user", "content": [{"type": kind, kind: part} for kind, part in typed_parts]}]


def render_text(model: Model, prompt: Any, **options: Any) -> str:
    assert model.checkpoint.tokenizer is not None
    return model.checkpoint.tokenizer.decode(model.tokenize(prompt, **options), skip_special_tokens=False)


def make_rows_with_value(value: float) -> NDArray[np.float64]:
    rows = ROWS.astype(np.float64)
    rows[2, 5] = value
    return rows


class FakeTensor:
    """Imitates a torch tensor, whose `numpy` fails while it requires a gradient or is bfloat16."""

    def __init__(self, *numpy_blockers: str) -> None:
        self.numpy_blockers = set(numpy_blockers)

    def detach(self) -> "FakeTensor":
        return FakeTensor(*self.numpy_blockers - {"gradient"})

    def float(self) -> "FakeTensor":
        return FakeTensor(*self.numpy_blockers - {"bfloat16"})

    def cpu(self) -> "FakeTensor":
        return self

    def is_floating_point(self) -> bool:
        return True

    def numpy(self) -> NDArray[np.float32]:
        if self.numpy_blockers:
            raise TypeError(self.numpy_blockers)
        return ROWS


def test_a_string_is_one_user_turn(model: Model) -> None:
    assert render_text(model, "Hi") == render_text(model, [{"role": "user", "content": "Hi"}]) == CHATML.format("Hi")
    assert render_text(model, make_user_turn("H", "i")) == CHATML.format("Hi")
    assert render_text(model, "Hi", chat=False) == "Hi"


def test_bos_is_added_to_plain_text_only(directory: Path) -> None:
    settings = json.loads((directory / "tokenizer.json").read_text())
    bos = {"SpecialToken": {"id": "bos", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    settings["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"bos": {"id": "bos", "ids": [256], "tokens": ["<|im_start|>"]}},
    }
    (directory / "tokenizer.json").write_text(json.dumps(settings))
    model = load_with_template(directory, "<|im_start|>[{{ messages[0].content }}]")
    assert render_text(model, "Hi") == "<|im_start|>[Hi]"
    assert render_text(model, "Hi", chat=False) == "<|im_start|>Hi"
    assert model.tokenize([5]) == [5]


def test_a_string_is_plain_text_without_a_template(directory: Path) -> None:
    model = load_with_template(directory, None)
    assert render_text(model, "Hi") == "Hi"
    with pytest.raises(InputError, match="the checkpoint has none"):
        model.tokenize(make_user_turn("Hi"))


def test_content_parts_are_joined_unless_the_template_iterates_them(directory: Path) -> None:
    model = load_with_template(directory, "{% for part in messages[0].content %}({{ part.text }}){% endfor %}")
    assert (render_text(model, make_user_turn("a", "b")), render_text(model, "ab")) == ("(a)(b)", "(ab)")
    model = load_with_template(directory, "{{ messages[0].content }}")
    model.engine.info = replace(model.engine.info, part_separator="\n")
    assert render_text(model, make_user_turn("a", "b")) == "a\nb"


def test_tools_and_their_calls_reach_the_template(directory: Path) -> None:
    model = load_with_template(directory, "{{ tools[0].name }} {{ messages[1].tool_calls[0].function.arguments.city }}")
    for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
        call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": arguments}}]}
        assert render_text(model, [*make_user_turn("Hi"), call], tools=[{"name": "weather"}]) == "weather Oslo"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.text(max_size=8) | st.sampled_from(["<image>", "{0}", "0", 1, 2, 3]), max_size=5))
def test_embeddings_parts_are_spliced_in_order(model: Model, items: list[str | int]) -> None:
    parts = [item if isinstance(item, str) else ROWS[:item] for item in items]
    before, after = CHATML.split("{}")
    segments = [model.embed(part, chat=False) for part in (before, *parts, after) if len(part)]
    actual = model.embed(make_user_turn(*parts))
    np.testing.assert_array_equal(actual, np.concatenate(segments))
    np.testing.assert_array_equal(actual.ids, np.concatenate([span.ids for span in segments]))


def test_a_prepared_prompt_keeps_text_as_token_ids(model: Model) -> None:
    prepared = prepare_prompt(make_user_turn("a", ROWS), Options(), model.engine.info, model.engine)
    assert [type(segment) for segment in prepared.segments] == [np.ndarray, Embeddings, np.ndarray]
    assert prepared.ids.tolist() == model.embed(make_user_turn("a", ROWS)).ids.tolist()
    for token_count in range(len(prepared)):
        assert prepared.drop_prefix(token_count).ids.tolist() == prepared.ids[token_count:].tolist()


def test_a_template_may_reorder_embeddings_but_not_drop_them(directory: Path) -> None:
    model = load_with_template(directory, "{{ messages[-1].content }}{{ messages[0].content }}")
    np.testing.assert_array_equal(model.embed(make_user_turn(ROWS[1:]) + make_user_turn(ROWS[:1])), ROWS)
    with pytest.raises(InputError, match="dropped or repeated"):
        model.embed(make_user_turn("a") + make_user_turn(ROWS) + make_user_turn("b"))


@pytest.mark.parametrize("ids", [[5, 0, 255], (5, 0, 255), [[5, 0, 255]], np.array([5, 0, 255], np.uint8)])
def test_ids_pass_unchanged(model: Model, ids: Any) -> None:
    assert model.tokenize(ids) == model.embed(ids).ids.tolist() == [5, 0, 255]


@pytest.mark.parametrize(
    "form",
    [
        ROWS[None],
        ROWS.tolist(),
        *(ROWS.astype(dtype) for dtype in (np.float16, np.float64, ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)),
        np.asfortranarray(ROWS),
        ROWS.repeat(2, axis=1)[:, ::2],
        FakeTensor("gradient", "bfloat16"),
        Embeddings(ROWS),
    ],
)
def test_every_array_type_gives_the_same_embeddings(model: Model, form: Any) -> None:
    embeddings = model.embed(form)
    np.testing.assert_array_equal(np.asarray(embeddings), ROWS, strict=True)
    assert embeddings.rows.flags.c_contiguous and embeddings.ids.tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        (np.zeros((3, 97)), InputError, r"\(3, 97\) .* width of 96"),
        (make_user_turn(np.zeros((3, 97))), InputError, r"\(3, 97\) .* width of 96"),
        (np.zeros((2, 3, 96)), InputError, r"shape \(2, 3, 96\)"),
        (np.zeros(96), InputError, r"shape \(96,\)"),
        (np.zeros((0, 96)), InputError, r"empty.*\(0, 96\)"),
        (make_user_turn(np.zeros((0, 96))), InputError, r"\(0, 96\) are empty"),
        (make_user_turn([[1] * 96]), InputTypeError, "type int64"),
        (make_rows_with_value(np.nan), InputError, "nan at row 2, column 5"),
        (make_rows_with_value(-np.inf), InputError, "-inf at row 2"),
        (make_rows_with_value(1e300), InputError, r"1e\+300 at row 2"),
        (np.zeros((513, 96)), InputError, "513 tokens .* 512"),
        ([], InputError, "empty"),
        ([1, 320], InputError, "id 320 at position 1 .* 320"),
        ([-1], InputError, "id -1 at position 0"),
        (np.array([2**64 - 1], np.uint64), InputError, "id 18446744073709551615"),
        ([[1, 2], [3, 4]], InputError, r"shape \(2, 2\)"),
        ([[1, 2], [3]], InputError, "not a regular array"),
        *((value, InputTypeError, "not a prompt") for value in (None, 7, b"Hi", ["Hi"], [True], {"role": "user"})),
        ([{"content": "Hi"}], InputTypeError, "message 0 .* 'role'"),
        ([*make_user_turn("Hi"), {"role": "user"}], InputTypeError, "content of message 1 is None"),
        ([{"role": "user", "content": [{"type": "audio"}]}], InputError, "part 0 of message 0 .*audio"),
        ([{"role": "user", "content": [{"type": "image", "image": [[0]]}]}], UnsupportedError, "only text"),
    ],
)
def test_an_invalid_prompt_raises_before_the_first_chunk(
    model: Model, prompt: Any, error: type[Error], message: str
) -> None:
    with pytest.raises(error, match=message):
        model.stream(prompt)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"chat": False}, "no tokens"),
        (make_user_turn("Hi"), {"chat": False}, "chat=False"),
        ("Hi", {"chat": False, "tools": [{}]}, "tools"),
        ([1], {"tools": [{}]}, "tools"),
    ],
)
def test_options_that_conflict_with_the_prompt_are_rejected(
    model: Model, prompt: Any, options: dict[str, Any], message: str
) -> None:
    with pytest.raises(InputError, match=message):
        model.stream(prompt, **options)


@pytest.mark.parametrize("prompt", [ROWS, make_user_turn("a", ROWS)])
def test_embeddings_cannot_be_tokenized(model: Model, prompt: Any) -> None:
    with pytest.raises(InputError, match="cannot be tokenized"):
        model.tokenize(prompt)


def test_modified_embeddings_are_validated_again(model: Model) -> None:
    embeddings = model.embed([1, 2])
    np.asarray(embeddings)[1, 0] = np.nan
    with pytest.raises(InputError, match="nan at row 1"):
        model.stream(embeddings)


def test_variables_reach_the_template(directory: Path) -> None:
    model = load_with_template(directory, "{{ enable_thinking | default('unset') }} {{ date_string }}")
    assert render_text(model, "Hi") == "unset "
    assert render_text(model, "Hi", enable_thinking=False, chat_template_kwargs={"date_string": "May"}) == "False May"
    assert render_text(model, "Hi", chat_template_kwargs={"enable_thinking": True}) == "True "
    with pytest.raises(InputError, match="no variable 'date_str'; did you mean date_string"):
        model.tokenize("Hi", chat_template_kwargs={"date_str": "May"})
    with pytest.raises(InputTypeError, match="did you mean enable_thinking"):
        model.tokenize("Hi", enable_thinkng=False)
    with pytest.raises(InputError, match="other than messages and tools"):
        model.tokenize("Hi", chat_template_kwargs={"messages": []})
    with pytest.raises(InputError, match="chat_template_kwargs is for the chat template"):
        model.tokenize("Hi", chat=False, chat_template_kwargs={"date_string": "May"})


def test_a_non_reasoning_model_ignores_enable_thinking(model: Model) -> None:
    assert render_text(model, "Hi", enable_thinking=False) == CHATML.format("Hi")
