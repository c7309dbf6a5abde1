"""Token bans, against a brute-force reference and in generation."""

import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgeinfer
from edgeinfer.common.options import Options
from edgeinfer.decoding.sampling import Sampler
from edgeinfer.decoding.suppression import TokenSuppressor
from support.runs import force_speculation

EOS = 257
PROMPT = [5, 6, 7, 5, 6, 8, 5]


@pytest.fixture(scope="module")
def model(tiny_llama):
    with edgeinfer.load(tiny_llama, weights="int8", threads=1) as loaded:
        yield loaded


def find_ngram_bans(ids, size):
    ngrams = [ids[start : start + size] for start in range(len(ids) - size + 1)]
    return {ngram[-1] for ngram in ngrams if ngram[:-1] == ids[len(ids) - size + 1 :] and -1 not in ngram}


@given(st.lists(st.integers(-1, 2), max_size=12), st.lists(st.integers(0, 2), max_size=8), st.integers(1, 4))
def test_ngram_bans_match_the_reference(prompt_ids, output_ids, size):
    suppressor = TokenSuppressor(Options(no_repeat_ngram_size=size), 3, prompt_ids, ())
    for count, token_id in enumerate(output_ids):
        expected = find_ngram_bans(prompt_ids + output_ids[:count], size)
        assert set(suppressor.get_banned_tokens()) == expected
        assert len(expected) <= suppressor.max_banned_count
        suppressor.accept_token(token_id)


@pytest.mark.parametrize(
    ("options", "token_count"),
    [
        ({}, 1),
        ({"min_new_tokens": 3}, 4),
        ({"min_length": len(PROMPT) + 2}, 3),
        ({"min_length": 99, "min_new_tokens": 0}, 1),
        ({"begin_suppress_tokens": [EOS, 10**6]}, 2),
    ],
)
def test_stop_token_is_delayed(model, options, token_count):
    result = model.generate(PROMPT, logit_bias={EOS: 100}, max_new_tokens=9, **options)
    assert (len(result.tokens), result.tokens[-1], result.finish_reason) == (token_count, EOS, "stop")


def test_suppress_tokens_from_generation_config_equal_a_logit_ban(model, tiny_llama, tmp_path):
    banned_ids = model.generate(PROMPT, max_new_tokens=3).tokens
    expected = model.generate(PROMPT, max_new_tokens=6, logit_bias=dict.fromkeys(banned_ids, -math.inf)).tokens
    directory = shutil.copytree(tiny_llama, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*banned_ids, 10**6]}))
    with edgeinfer.load(directory, weights="int8", threads=1) as configured:
        assert configured.generate(PROMPT, max_new_tokens=6, logit_bias={banned_ids[0]: 100}).tokens == expected


@pytest.mark.parametrize("size", [1, 2])
def test_bans_hold_under_speculation_and_top_k_pruning(model, monkeypatch, size):
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "no_repeat_ngram_size": size, "suppress_tokens": [9]}
    expected = model.generate(PROMPT, speculate=False, logprobs=0, **options).tokens  # logprobs disables pruning
    force_speculation(monkeypatch)
    assert model.generate(PROMPT, **options).tokens == expected
    for count, token_id in enumerate(expected):
        assert token_id not in find_ngram_bans(PROMPT + expected[:count], size)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"suppress_tokens": (0, 1, 2)}, 3),
        ({"begin_suppress_tokens": (0, 1, 2)}, 3),
        ({"min_new_tokens": 1}, 2),
        ({"no_repeat_ngram_size": 2}, 4),
    ],
)
def test_top_covers_the_banned_tokens(options, expected):
    sampler = Sampler(Options(temperature=0, **options), 50, [9, 0, 9, 1, 9, 2, 9, 3, 9], stop_token_ids=[0, 1])
    logits = -np.arange(50, dtype=np.float32)
    assert 0 < sampler.required_top_k < 10
    logits[sampler.required_top_k :] = -1000 + np.arange(50 - sampler.required_top_k)  # inexact, and in reverse order
    assert sampler.sample(logits)[0] == expected


def test_bans_are_lifted_when_they_would_leave_no_token():
    sampler = Sampler(Options(temperature=0, no_repeat_ngram_size=1, suppress_tokens=(2,)), 3)
    assert [sampler.sample(np.array([1, 2, 3], np.float32))[0] for _ in range(3)] == [1, 0, 1]


def test_a_grammar_overrides_bans(model):
    schema = {"const": "aaaaaa"}
    result = model.generate("Hi", schema=schema, no_repeat_ngram_size=2, min_new_tokens=50, max_new_tokens=60)
    assert (json.loads(result.text), result.finish_reason) == ("aaaaaa", "stop")
