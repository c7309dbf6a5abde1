"""`load`, `run`, `embed` and `Model`, on the real engine."""

import gc
import shutil
import subprocess
import sys
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from safetensors.numpy import save_file

import edgeinfer
from edgeinfer import Error, InputError, InputTypeError, Model
from edgeinfer.api import shortcuts
from edgeinfer.api.loading import load_model
from support import tiny

IDS = [72, 105, 33, 10, 200, 7, 99]
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "max_new_tokens": 12, "ignore_eos": True}
SAMPLED: dict[str, Any] = GREEDY | {
    "temperature": 1.5,
    "top_k": 40,
    "top_p": 0.95,
    "repetition_penalty": 1.3,
    "seed": 5,
}


@pytest.fixture(scope="module", params=["float", "int8"])
def model(tiny_qwen2: Path, request: pytest.FixtureRequest) -> Iterator[Model]:
    with edgeinfer.load(tiny_qwen2, weights=request.param) as loaded:
        yield loaded


@pytest.fixture
def loads(monkeypatch: pytest.MonkeyPatch) -> list[weakref.ref[Model]]:
    """The models that `run` and `embed` have loaded."""
    models = []

    def load(*args: Any, **settings: Any) -> Model:
        model = load_model(*args, **settings)
        models.append(weakref.ref(model))
        return model

    monkeypatch.setattr(shortcuts, "load_model", load)
    monkeypatch.setattr(shortcuts, "_cached_models", {})
    return models


def test_importing_is_light() -> None:
    code = "import sys, edgeinfer.entrypoints.cli\n"
    code += "print({'numpy', 'tokenizers', 'jinja2', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_resolves() -> None:
    assert [getattr(edgeinfer, name).__name__ for name in edgeinfer.__all__] == edgeinfer.__all__
    assert not hasattr(edgeinfer, "Engine")


def test_ids_and_their_embeddings_give_the_same_output(model: Model) -> None:
    from_ids, from_rows = model.forward(IDS), model.forward(np.asarray(model.embed(IDS)))
    assert (from_ids.logits.shape, from_ids.hidden.shape) == ((7, 320), (7, 96))
    np.testing.assert_array_equal(from_ids.logits, from_rows.logits)
    np.testing.assert_array_equal(from_ids.hidden, from_rows.hidden)


def test_generation_follows_forward(model: Model) -> None:
    result = model.generate(IDS, **GREEDY, logprobs=0)
    logits = model.forward(IDS + result.tokens[:-1]).logits[len(IDS) - 1 :].astype(np.float64)
    assert result.tokens == logits.argmax(axis=1).tolist()
    expected = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
    np.testing.assert_allclose([entry.logprob for entry in result.logprobs or ()], expected, atol=1e-3)


@pytest.mark.parametrize("options", [GREEDY, SAMPLED])
def test_approximate_logits_change_no_token(model: Model, options: dict[str, Any]) -> None:
    assert model.generate(IDS, **options).tokens == model.generate(IDS, **options, logprobs=0).tokens


def test_embeddings_keep_their_ids_for_the_penalty_and_a_bare_array_has_none(model: Model) -> None:
    prompt, options = list(range(300)), GREEDY | {"repetition_penalty": 100, "max_new_tokens": 4}
    embeddings, expected = model.embed(prompt), model.generate(prompt, **options).tokens
    assert model.generate(embeddings, **options).tokens == expected
    assert model.generate(np.asarray(embeddings), **options).tokens != expected


def test_interleaved_streams_equal_separate_runs(model: Model) -> None:
    prompts = ("Hi", "Ho")
    steps = list(zip(*(model.stream(prompt, **SAMPLED) for prompt in prompts), strict=True))
    for prompt, chunks in zip(prompts, zip(*steps, strict=True), strict=True):
        result = model.generate(prompt, **SAMPLED)
        assert [token for chunk in chunks for token in chunk.tokens] == result.tokens
        assert "".join(chunk.text for chunk in chunks) == result.text


def test_threads_share_a_model(model: Model) -> None:
    def generate_tokens(length: int) -> list[int]:
        return model.generate(IDS * length, **SAMPLED).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_tokens, range(1, 9))) == [generate_tokens(length) for length in range(1, 9)]


def test_errors_and_closed_streams_leave_no_trace(model: Model) -> None:
    expected = model.generate(IDS, **GREEDY).tokens
    stream = model.stream(IDS[::-1], **GREEDY)
    next(stream)
    stream.close()
    with pytest.raises(InputError):
        model.stream(IDS, logit_bias={320: 1})
    assert model.generate(IDS, **GREEDY).tokens == expected


def test_a_stream_keeps_the_embeddings_that_it_was_given(model: Model) -> None:
    rows = np.array(model.embed(IDS))
    stream = model.stream(rows, **GREEDY)
    rows[:] = np.nan
    assert [chunk.tokens[0] for chunk in stream] == model.generate(IDS, **GREEDY).tokens


def test_a_closed_model_rejects_calls(tiny_llama: Path) -> None:
    with edgeinfer.load(tiny_llama) as model:
        stream = model.stream(IDS, **GREEDY)
        next(stream)
    model.close()
    for call in (model.stream, model.forward, model.tokenize, model.embed):
        with pytest.raises(Error, match="closed"):
            call(IDS)
    with pytest.raises(Error, match="closed"):
        next(stream)


def test_a_dropped_model_is_freed_at_once(tmp_path: Path) -> None:
    tiny.write_checkpoint(tmp_path, tiny.LLAMA)
    gc.disable()
    try:
        for _ in ("quantized", "cached"):
            model = edgeinfer.load(tmp_path)
            model.generate("Hi", max_new_tokens=2)
            weights = weakref.ref(model.engine.runner.weights)
            del model
            assert weights() is None
    finally:
        gc.enable()


def test_load_rejects_invalid_settings(tiny_llama: Path) -> None:
    with pytest.raises(InputTypeError, match=r"did you mean threads\?"):
        edgeinfer.load(tiny_llama, thread=1)
    with pytest.raises(edgeinfer.NotFoundError, match="pass the adapter's directory"):
        edgeinfer.load(tiny_llama, adapter="lora")


def test_run_keeps_its_last_model_only(
    tiny_llama: Path, loads: list[weakref.ref[Model]], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("EDGEINFER_MODEL", str(tiny_llama))
    expected = edgeinfer.run("Hi", **SAMPLED).tokens
    assert edgeinfer.run(edgeinfer.embed("Hi"), tiny_llama, weights="int8", **SAMPLED).tokens == expected
    assert len(loads) == 1
    edgeinfer.run("Hi", weights="float", **SAMPLED)
    assert [(model := ref()) and model.engine.precision for ref in loads] == [None, "float"]


def test_run_follows_a_relative_path(
    tiny_llama: Path, tiny_qwen2: Path, tmp_path: Path, loads: list[object], monkeypatch: pytest.MonkeyPatch
) -> None:
    for index, source in enumerate((tiny_llama, tiny_qwen2)):
        monkeypatch.chdir(shutil.copytree(source, tmp_path / str(index) / "model").parent)
        edgeinfer.embed(IDS, "model")
    assert len(loads) == 2


def test_run_follows_files_that_change(tmp_path: Path, loads: list[object]) -> None:
    directory, adapter = tiny.write_checkpoint(tmp_path / "model", tiny.LLAMA), tmp_path / "adapter"
    first = edgeinfer.run(IDS, directory, max_new_tokens=4).tokens[0]
    (directory / "generation_config.json").write_text(f'{{"eos_token_id": {first}}}')
    assert edgeinfer.run(IDS, directory, max_new_tokens=4).tokens == [first]

    rows = np.asarray(edgeinfer.embed(IDS, directory))
    doubled = {name: 2 * tensor.astype(np.float32) for name, tensor in tiny.make_tensors(tiny.LLAMA).items()}
    save_file(doubled, directory / "model.safetensors")
    np.testing.assert_array_equal(edgeinfer.embed(IDS, directory), 2 * rows)

    adapter.mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    for value, dtype in ((1, np.float16), (2, np.float32)):
        table = np.full((tiny.VOCAB_SIZE, tiny.HIDDEN_SIZE), value, dtype)
        save_file({"model.embed_tokens.weight": table}, adapter / "adapter_model.safetensors")
        assert (np.asarray(edgeinfer.embed(IDS, directory, adapter=adapter)) == value).all()
    assert len(loads) == 5


def test_run_on_a_model(model: Model) -> None:
    assert edgeinfer.run("Hi", model, **SAMPLED).tokens == model.generate("Hi", **SAMPLED).tokens
    with pytest.raises(InputTypeError, match="threads cannot change"):
        edgeinfer.run("Hi", model, threads=1)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Hi", {"top_p": 2}),
        (np.zeros((2, 3, 96)), {}),
        (np.ones((3, 97)), {}),
        ([320], {}),
        ("Hi", {"context": 5}),
        (IDS, {"context": len(IDS)}),
        (IDS, {"logit_bias": {320: 1}}),
    ],
)
def test_run_validates_before_it_loads(
    tiny_llama: Path, monkeypatch: pytest.MonkeyPatch, prompt: Any, options: Any
) -> None:
    monkeypatch.setattr("edgeinfer.api.shortcuts._cached_models", {})
    monkeypatch.setattr("edgeinfer.engine.Engine.load", lambda _: pytest.fail("the weights were loaded"))
    with pytest.raises(InputError):
        edgeinfer.run(prompt, tiny_llama, **options)


@pytest.mark.parametrize("call", ["run", "verify"])
def test_transposed_embeddings_are_reported_before_the_load(
    tiny_llama: Path, loads: list[object], monkeypatch: pytest.MonkeyPatch, call: str
) -> None:
    monkeypatch.setattr("edgeinfer.engine.Engine.load", lambda _: pytest.fail("the weights were loaded"))
    with pytest.raises(InputError, match="transposed"):
        getattr(edgeinfer, call)(np.ones((tiny.HIDDEN_SIZE, 3)), tiny_llama)
