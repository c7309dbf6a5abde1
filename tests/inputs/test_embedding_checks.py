"""`EmbeddingsWarning`: one per faulty prompt, and none for valid image features or soft prompts."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import edgeinfer
from edgeinfer import Embeddings, EmbeddingsWarning
from edgeinfer.inputs import embedding_checks
from support import tiny

IDS = tiny.make_prompt_ids(40)
HIDDEN_SIZE = tiny.LLAMA["hidden_size"]


@pytest.fixture(scope="module", params=["llama", "gemma"])
def model(request, tmp_path_factory):
    config = {"llama": tiny.LLAMA, "gemma": tiny.GEMMA}[request.param]
    with edgeinfer.load(
        tiny.write_checkpoint(tmp_path_factory.mktemp("model"), config), weights="float", threads=1
    ) as loaded:
        yield loaded


@contextmanager
def record_warnings():
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("default", EmbeddingsWarning)  # Python's own default: once per location
        yield records


def make_random_rows(seed, row_count):
    return np.random.default_rng(seed).standard_normal((row_count, HIDDEN_SIZE), np.float32)


def make_image_rows(row_count):
    """Like real image features: large, with a mean that all tokens share and an outlier channel."""
    rows = 40 * (make_random_rows(1, row_count) + make_random_rows(2, 1))
    rows[:, 7] += 1000
    return rows


def make_message(*parts):
    content = [{"type": "embeddings", "embeddings": part} for part in parts]
    return [{"role": "user", "content": [{"type": "text", "text": "Hi"}, *content]}]


def insert_image(rows):
    return np.concatenate([rows[:3], make_image_rows(200), rows[-5:]])


VALID_PROMPTS = {
    "text": lambda rows: rows,
    "float16": lambda rows: rows.astype(np.float16),
    "one token": lambda rows: rows[:1],
    "text and image": insert_image,
    "image alone": lambda rows: make_image_rows(64),
    "square image": lambda rows: make_image_rows(HIDDEN_SIZE),
    "image part": lambda rows: make_message(make_image_rows(64)),
    "small soft prompt": lambda rows: np.concatenate([0.02 * make_random_rows(3, 8), rows]),
    "small soft prompt part": lambda rows: make_message(0.02 * make_random_rows(3, 4)),
    "tuned soft prompt part": lambda rows: make_message(3 * rows[:4] + make_random_rows(3, 4)),
}
FAULTY_PROMPTS = {
    "scaled up": (lambda rows: rows * 8, "times 8; they were scaled twice"),
    "unscaled": (lambda rows: rows / HIDDEN_SIZE**0.5, "times 0.102; they were scaled down"),
    "scaled with image": (lambda rows: insert_image(rows) * 2, "times 2"),
    "scaled part": (lambda rows: make_message(rows, rows[:2] * 8, rows * 0), "times 8"),
    "tiny": (lambda rows: make_random_rows(4, 9) / 1000, "look scaled down"),
    "huge": (lambda rows: make_random_rows(4, 9) * 1e30, "overflow"),
    "reshaped": (lambda rows: rows.T.reshape(rows.shape), "transposed"),
    "reshaped and transposed": (lambda rows: rows.reshape(rows.shape[::-1]).T, "transposed"),
    "square": (lambda rows: np.resize(rows, (HIDDEN_SIZE, HIDDEN_SIZE)).T, "transposed"),
    "reshaped image": (lambda rows: make_image_rows(64).T.reshape(64, -1), "transposed"),
    "zeros": (lambda rows: rows * 0, "all zeros"),
    "unfilled": (lambda rows: np.concatenate([rows, rows[:5] * 0]), "5 of 45 embedding rows, starting at row 40"),
    "constant": (lambda rows: np.ones_like(rows), "every row is the same"),
}


@pytest.mark.parametrize("name", VALID_PROMPTS)
def test_valid_embeddings_do_not_warn(model, name):
    with record_warnings() as records:
        model.embed(VALID_PROMPTS[name](model.embed(IDS).rows))
    assert not records


@pytest.mark.parametrize("name", FAULTY_PROMPTS)
def test_faulty_embeddings_warn_once_with_the_cause(model, name):
    make_prompt, cause = FAULTY_PROMPTS[name]
    with record_warnings() as records:
        model.embed(make_prompt(model.embed(IDS).rows))
    assert [record.category for record in records] == [EmbeddingsWarning]
    assert cause in str(records[0].message)


def test_every_call_warns_at_the_callers_line_each_time(model, tmp_path):
    rows = model.embed(IDS[:4]).rows * 8
    session = model.session()
    calls = [
        lambda: model.generate(rows, max_new_tokens=1),
        lambda: model.stream(rows).close(),
        lambda: model.forward(rows),
        lambda: model.generate_batch([IDS, rows], max_new_tokens=1),
        lambda: session.forward(rows),
        lambda: session.generate(make_message(rows), max_new_tokens=1),
        lambda: edgeinfer.run(rows, model, max_new_tokens=1),
        lambda: edgeinfer.embed(rows, model),
    ]
    for call in calls:
        with record_warnings() as records:
            for _ in range(2):
                call()
        assert [(record.filename, record.lineno) for record in records] == [
            (__file__, call.__code__.co_firstlineno)
        ] * 2
    with record_warnings() as records:
        session.save(tmp_path / "session")
        model.session(tmp_path / "session").close()
        assert edgeinfer.verify(rows, model).remarks
    assert not records


def test_token_ids_identify_tokens_outside_the_sample(tiny_llama, monkeypatch):
    for name in ("_SAMPLED_FIRST_TOKENS", "_SAMPLED_LAST_TOKENS", "_SAMPLED_OTHER_TOKENS"):
        monkeypatch.setattr(embedding_checks, name, 2)
    with edgeinfer.load(tiny_llama, weights="float", threads=1) as model, record_warnings() as records:
        rows = model.embed([50, 51]).rows * 8
        model.embed(rows)
        assert not records
        model.embed(Embeddings(rows, ids=[50, 51]))
        assert len(records) == 1
