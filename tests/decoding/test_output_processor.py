"""Stop conditions, streamed text and `max_time`, with scripted logits and no engine."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.typing import NDArray

from edgeinfer import CheckpointError, Chunk, Result, Stats
from edgeinfer.checkpoint import open_checkpoint
from edgeinfer.common.options import resolve_options
from edgeinfer.decoding import output_processor
from edgeinfer.decoding.output_processor import OutputProcessor, collect_result
from edgeinfer.decoding.stopping import StopStringMatcher
from edgeinfer.models import build_decoder
from edgeinfer.models.info import ModelInfo

IM_START, IM_END, END_OF_TEXT = 256, 257, 258  # the lower ids are bytes
CONTEXT_LENGTH = 16

ForcedTokens = list[str | int]


class Harness:
    """An editable checkpoint, and output processors for it whose logits follow a script."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._decoder = build_decoder(open_checkpoint(directory))

    def update_config(self, file_name: str, **values: object) -> None:
        path = self.directory / file_name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))

    def create_processor(
        self, prompt_length: int = 1, start_time: float | None = None, **options: Any
    ) -> OutputProcessor:
        checkpoint = open_checkpoint(self.directory)
        decoder = replace(self._decoder, config=checkpoint.config)
        info = ModelInfo.from_checkpoint(checkpoint, decoder, CONTEXT_LENGTH, lambda: None)
        return OutputProcessor(np.ones(prompt_length, np.int64), resolve_options(options, {}.get), info, start_time)

    def stream(self, script: ForcedTokens, **options: Any) -> Iterator[Chunk]:
        processor = self.create_processor(**options)
        for item in script:
            for token_id in [item] if isinstance(item, int) else item.encode():
                chunk = processor.step(make_logits(token_id))
                if chunk.finish_reason:
                    chunk.stats = Stats()
                    yield chunk
                    return
                yield chunk

    def generate(self, script: ForcedTokens, **options: Any) -> Result:
        return collect_result(self.stream(script, **options))


def make_logits(token_id: int) -> NDArray[np.float32]:
    logits = np.zeros(320, np.float32)
    logits[token_id] = 10
    return logits


@pytest.fixture
def harness(tiny_llama: Path, tmp_path: Path) -> Harness:
    directory = shutil.copytree(tiny_llama, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": IM_END}))
    return Harness(directory)


def test_every_listed_eos_id_stops_and_is_not_in_the_text(harness: Harness) -> None:
    harness.update_config("generation_config.json", eos_token_id=[1, ord("j")])
    result = harness.generate(["\njk"])
    assert (str(result), result.tokens, result.finish_reason) == ("\n", list(b"\nj"), "stop")


@pytest.mark.parametrize(
    ("generation_config_eos", "config_eos", "stop_ids"),
    [(8, 7, [8, IM_END]), (None, [7], [7, IM_END]), ([], None, [IM_END])],
)
def test_stop_ids_are_the_tokenizers_eos_and_those_of_the_first_config(
    harness: Harness, generation_config_eos: object, config_eos: object, stop_ids: list[int]
) -> None:
    harness.update_config("generation_config.json", eos_token_id=generation_config_eos)
    harness.update_config("config.json", eos_token_id=config_eos)
    other_ids = [token_id for token_id in (7, 8, IM_END) if token_id not in stop_ids]
    for stop_id in stop_ids:
        assert harness.generate([*other_ids, stop_id, 9]).tokens == [*other_ids, stop_id]


def test_architecture_specific_stop_tokens_apply(harness: Harness) -> None:
    assert harness.generate([END_OF_TEXT, IM_END]).tokens == [END_OF_TEXT, IM_END]
    harness.update_config("config.json", model_type="minicpmv")
    assert harness.generate([END_OF_TEXT, IM_END]).tokens == [END_OF_TEXT]


def test_eos_token_id_must_be_an_integer(harness: Harness) -> None:
    harness.update_config("generation_config.json", eos_token_id="</s>")
    with pytest.raises(CheckpointError, match=r"eos_token_id .* '</s>'"):
        harness.create_processor()


def test_special_tokens_are_skipped_by_default(harness: Harness) -> None:
    script: ForcedTokens = ["a", IM_START, IM_END, "b"]
    options = {"max_new_tokens": 4, "ignore_eos": True}
    assert harness.generate(script, **options).text == "ab"
    assert harness.generate(script, **options, skip_special_tokens=False).text == "a<|im_start|><|im_end|>b"


def test_a_multibyte_character_is_streamed_complete_or_replaced(harness: Harness) -> None:
    assert [chunk.text for chunk in harness.stream(["😀", IM_END])] == ["", "", "", "😀", ""]
    assert [chunk.text for chunk in harness.stream(["😀"], max_new_tokens=2)] == ["", "\ufffd"]
    assert harness.generate([*"😀".encode()[:2], IM_END]).text == "\ufffd"


def test_no_prefix_of_a_stop_string_is_streamed(harness: Harness) -> None:
    chunks = list(harness.stream(["aEEND!"], stop=["END", "!"]))
    assert [chunk.text for chunk in chunks] == ["a", "", "E", "", ""]
    assert [chunk.finish_reason for chunk in chunks] == [None, None, None, None, "stop"]


@pytest.mark.parametrize(
    ("limit", "stop", "text", "reason"),
    [(3, "END", "aEN", "length"), (9, "END", "aEN", "stop"), (3, "EN", "a", "stop")],
)
def test_buffered_text_is_flushed_at_the_end(harness: Harness, limit: int, stop: str, text: str, reason: str) -> None:
    result = harness.generate(["aEN", IM_END], stop=stop, max_new_tokens=limit)
    assert (result.text, result.finish_reason) == (text, reason)


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3).map(tuple))
def test_stop_strings_do_not_depend_on_how_text_is_split(pieces: list[str], stop_strings: tuple[str, ...]) -> None:
    text = "".join(pieces)
    stopped_text = next((text[:end] for end in range(len(text) + 1) if text[:end].endswith(stop_strings)), None)
    expected = text if stopped_text is None else min(map(stopped_text.removesuffix, stop_strings), key=len)
    matcher = StopStringMatcher(stop_strings)
    emitted = "".join(matcher.push_text(piece) for piece in pieces if not matcher.matched)
    assert (emitted + matcher.buffered_text, matcher.matched) == (expected, stopped_text is not None)
    assert not matcher.buffered_text or any(string.startswith(matcher.buffered_text) for string in stop_strings)


def test_the_context_length_limits_the_output(harness: Harness) -> None:
    assert harness.generate(["x" * 20], prompt_length=15, max_new_tokens=9).text == "x"
    result = harness.generate(["x" * 20], prompt_length=3)
    assert (result.text, result.finish_reason) == ("x" * 13, "length")


def test_logprobs_are_collected_for_every_token(harness: Harness) -> None:
    assert harness.generate([7, IM_END]).logprobs is None
    logprobs = harness.generate([7, IM_END], logprobs=1).logprobs or ()
    expected: object = pytest.approx(-np.log1p(319 * np.exp(-10)), abs=1e-5)
    assert [(entry.token, entry.logprob) for entry in logprobs] == [(7, expected), (IM_END, expected)]


def test_decoding_ends_at_the_deadline(harness: Harness, monkeypatch: pytest.MonkeyPatch) -> None:
    assert harness.create_processor().deadline is None
    processor = harness.create_processor(start_time=100, max_time=2, stop="abc")
    assert processor.deadline == 102
    monkeypatch.setattr(output_processor, "monotonic", iter([101.9, 102]).__next__)
    chunks = [processor.step(make_logits(token_id)) for token_id in b"ab"]
    assert [(chunk.text, chunk.finish_reason) for chunk in chunks] == [("", None), ("ab", "length")]


@pytest.mark.parametrize(("token_ids", "text"), [(b"", ""), (b"a\xf0", "a\ufffd")])
def test_finish_early_flushes_text_without_a_token(harness: Harness, token_ids: bytes, text: str) -> None:
    processor = harness.create_processor(stop="abc", logprobs=0)
    chunks = [processor.step(make_logits(token_id)) for token_id in token_ids]
    last = processor.finish_early()
    assert (last.text, last.tokens, last.finish_reason) == (text, [], "length")
    last.stats = Stats()
    logprobs = collect_result([*chunks, last]).logprobs
    assert logprobs is not None and len(logprobs) == len(token_ids)
