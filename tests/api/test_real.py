"""The trained SmolLM2-135M, downloaded by name. Run these with `pytest -m real`."""

import numpy as np
import pytest

import edgeinfer

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def float_reference():
    """A conversation that the float model wrote itself, and its log-probabilities."""
    with edgeinfer.load(MODEL, weights="float") as model:
        prompt = "Explain how a lighthouse works."
        ids = model.tokenize(prompt) + model.generate(prompt, temperature=1, top_k=0, seed=0, max_new_tokens=128).tokens
        return ids, log_softmax(model.forward(ids).logits)


# The limits are llama.cpp's Q8_0 and half of its Q4_0 on this model; see docs/performance.md.
@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.0029), ("int4", 0.093)])
def test_quantized_logits_stay_close_to_float(float_reference, weights, limit):
    ids, expected = float_reference
    with edgeinfer.load(MODEL, weights=weights) as model:
        actual = log_softmax(model.forward(ids).logits)
        result = model.generate(QUESTION, max_new_tokens=16)
        assert model.generate(np.asarray(model.embed(QUESTION)), max_new_tokens=16).tokens == result.tokens
    assert (np.exp(expected) * (expected - actual)).sum(axis=-1)[24:].mean() < limit  # after the system prompt
    assert "Paris" in result.text
