"""`attention_mask`: a padded prompt behaves exactly like the unpadded one."""

import numpy as np
import pytest

import edgeinfer
from edgeinfer import Embeddings, InputError
from edgeinfer.inputs.padding import remove_padding

IDS = [5, 9, 200, 31]
MASKS = {"left": [0, 0, 1, 1, 1, 1], "right": [1, 1, 1, 1, 0, 0], "holes": [1, 0, 1, 1, 0, 1]}
OPTIONS = {"max_new_tokens": 4, "repetition_penalty": 1.5}


@pytest.fixture(scope="module")
def model(tiny_llama):
    with edgeinfer.load(tiny_llama, weights="float", threads=1) as loaded:
        yield loaded


def pad(values, mask, fill):
    values = np.asarray(values)
    padded = np.full((len(mask), *values.shape[1:]), fill, values.dtype)
    padded[np.flatnonzero(mask)] = values
    return padded


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_padding_is_dropped_before_validation(model, mask):
    rows = model.embed(IDS).rows
    expected = model.forward(IDS).logits
    for prompt in (
        pad(IDS, mask, -100),
        pad(rows, mask, np.nan)[None],
        Embeddings(pad(rows, mask, 0), ids=pad(IDS, mask, 0)),
    ):
        for form in (mask, np.array([mask], bool), np.array(mask, np.float16)):
            np.testing.assert_array_equal(model.forward(prompt, attention_mask=form).logits, expected)


def test_every_call_takes_a_mask(model, tiny_llama):
    mask = MASKS["left"]
    padded = pad(IDS, mask, 0)
    expected = model.generate(IDS, **OPTIONS).tokens
    assert model.tokenize(padded, attention_mask=mask) == IDS
    assert [chunk.tokens[0] for chunk in model.stream(padded, attention_mask=mask, **OPTIONS)] == expected
    assert edgeinfer.run(padded, tiny_llama, weights="float", attention_mask=mask, **OPTIONS).tokens == expected
    with model.session() as session:
        session.forward([0, *IDS[:2]], attention_mask=[0, 1, 1])
        assert session.generate([*IDS[2:], 0], attention_mask=[1, 1, 0], **OPTIONS).tokens == expected


def test_a_batch_takes_one_mask_row_per_prompt(model):
    masks = np.array([[0, 0, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0]])
    expected = [model.generate(prompt, max_new_tokens=4).tokens for prompt in (IDS[2:], IDS, IDS[:1])]
    for batch in (np.array([IDS] * 3), np.stack([model.embed(IDS).rows] * 3)):
        results = model.generate_batch(batch, attention_mask=masks, max_new_tokens=4)
        assert [result.tokens for result in results] == expected
    with pytest.raises(InputError, match="3 rows, but the batch has 2"):
        model.generate_batch([IDS, IDS], attention_mask=masks)


def test_positions_and_extras_follow_the_mask():
    positions = np.arange(4)[:, None].repeat(3, axis=1)
    extras = np.arange(8.0).reshape(4, 1, 2)
    actual = remove_padding(
        Embeddings(np.ones((4, 2)), positions=positions, extras=extras), ((False, False, True, True),)
    )
    np.testing.assert_array_equal(actual.positions, positions[:2])
    np.testing.assert_array_equal(actual.extras, extras[2:])


@pytest.mark.parametrize(
    ("prompt", "mask", "message"),
    [
        (IDS, [1, 1], "2 values, but the prompt has 4"),
        (IDS, [0] * 4, "all zeros"),
        (IDS, [[1] * 4] * 2, "2 rows, but there is one prompt"),
        ("Hi", [1], "the prompt is text"),
    ],
)
def test_a_mask_that_does_not_fit_is_rejected(model, prompt, mask, message):
    with pytest.raises(InputError, match=message):
        model.stream(prompt, attention_mask=mask)
