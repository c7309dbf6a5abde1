"""Draft tokens save steps, and change neither a greedy completion nor the distribution of a sampled one."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgeinfer
from edgeinfer.engine.speculation import CostModel, NgramProposer
from support import tiny
from support.runs import (
    CACHE_ARCHITECTURES,
    GREEDY,
    assert_cache_released,
    force_speculation,
    generate_baseline,
    load_baseline_model,
    make_token_ids,
)


def allow_first_tokens(count):
    """Returns options that ban all other tokens. Among so few, n-gram drafts are often right and often wrong."""
    return {"logit_bias": dict.fromkeys(range(count, tiny.VOCAB_SIZE), -np.inf)}


@pytest.mark.parametrize("architecture", CACHE_ARCHITECTURES)
@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 5}, {"repetition_penalty": 1.3, "logprobs": 2}])
def test_speculation_changes_no_token(get_checkpoint_directory, monkeypatch, architecture, options):
    force_speculation(monkeypatch)
    model = edgeinfer.load(get_checkpoint_directory(architecture))
    prompt = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2] * 4 + [0]
    options = GREEDY | allow_first_tokens(3) | options | {"max_new_tokens": 120}
    actual = model.generate(prompt, **options)
    expected = load_baseline_model(get_checkpoint_directory(architecture)).generate(prompt, speculate=False, **options)
    assert (actual.tokens, actual.text, actual.logprobs) == (expected.tokens, expected.text, expected.logprobs)
    assert 0 < actual.stats.accepted_tokens < actual.stats.guessed_tokens
    assert expected.stats.guessed_tokens == 0
    assert_cache_released(model)


def test_completion_can_end_among_accepted_draft_tokens(tiny_llama, monkeypatch):
    force_speculation(monkeypatch)
    model = edgeinfer.load(tiny_llama, context=30)
    only_letter_a = {"logit_bias": {97: 1000}}
    assert model.generate([97] * 5, stop="aaaa", **only_letter_a).tokens == [97] * 4
    assert model.generate([97] * 5, max_new_tokens=9, **only_letter_a).tokens == [97] * 9
    assert model.generate([97] * 5, **only_letter_a).tokens == [97] * 25


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_sampled_completions_keep_their_distribution(tiny_llama, monkeypatch, has_draft_model):
    force_speculation(monkeypatch)
    model = edgeinfer.load(tiny_llama, threads=1, draft=tiny_llama if has_draft_model else None)
    prompt = [0, 1, 1, 0, 0, 1, 0]
    model.generate(prompt, max_new_tokens=3, speculate=False)  # measures a step for the cost model
    options = allow_first_tokens(2) | {"temperature": 2, "max_new_tokens": 4}
    results = [model.generate(prompt, seed=seed, **options) for seed in range(500)]
    assert sum(result.stats.guessed_tokens for result in results) > 500
    counts = collections.Counter(tuple(result.tokens) for result in results)
    chi_square = 0
    for completion in np.ndindex(2, 2, 2, 2):
        weights = np.exp(load_baseline_model(tiny_llama).forward([*prompt, *completion]).logits[-5:-1, :2] / 2)
        expected_count = len(results) * (weights[range(4), completion] / weights.sum(axis=1)).prod()
        chi_square += (counts[completion] - expected_count) ** 2 / expected_count
    assert chi_square < 37.7  # the 99.9th percentile, at 15 degrees of freedom


@pytest.mark.parametrize(
    ("target", "draft"), [("qwen2", "qwen2"), ("gemma3", "gemma3"), ("qwen3.5", "qwen3.5"), ("llama", "qwen3.5")]
)
def test_draft_model_proposes_tokens(get_checkpoint_directory, monkeypatch, target, draft):
    force_speculation(monkeypatch)
    model = edgeinfer.load(get_checkpoint_directory(target), draft=get_checkpoint_directory(draft))
    for prompt in (make_token_ids(0, 70), make_token_ids(0, 90), tiny.make_random_array("rows", 9, tiny.HIDDEN_SIZE)):
        result = model.generate(prompt, max_new_tokens=40, **GREEDY)
        assert result.tokens == generate_baseline(get_checkpoint_directory(target), prompt, 40)
        assert result.stats.guessed_tokens > 20
        if target == draft and isinstance(prompt, list):
            assert result.stats.accepted_tokens == result.stats.guessed_tokens
    assert_cache_released(model)


def test_numeric_error_in_the_draft_model_does_not_fail_the_request(tiny_llama, tmp_path, monkeypatch):
    force_speculation(monkeypatch)
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][300] = np.nan
    model = edgeinfer.load(
        tiny_llama, weights="float", threads=1, draft=tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors)
    )
    result = model.generate([1, 300, 2], max_new_tokens=9, **GREEDY)
    assert result.tokens == generate_baseline(tiny_llama, [1, 300, 2], 9, {"weights": "float"})
    assert_cache_released(model)


def test_draft_model_needs_the_same_tokenizer(tiny_llama, tmp_path):
    draft_directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA)
    path = draft_directory / "tokenizer.json"
    path.write_text(path.read_text().replace('"q": 113', '"q": 114').replace('"r": 114', '"r": 113'))
    with pytest.raises(edgeinfer.InputError, match="different tokenizer"):
        edgeinfer.load(tiny_llama, draft=draft_directory)


def plan_draft_length(proposer):
    return CostModel(is_recurrent=False).plan_draft(proposer.estimate_acceptance_rates(15), batch_size=1).token_count


def test_draft_length_grows_with_hits_and_falls_to_zero_after_misses():
    prompt = make_token_ids(0, 200)
    proposer = NgramProposer(prompt)
    for token_id in prompt[:40]:
        proposer.accept_token(token_id)
    assert plan_draft_length(proposer) >= 10
    assert proposer.propose_tokens(10) == prompt[40:50]
    for unique_id in range(1000, 1030):
        for token_id in (1, 2, unique_id):
            proposer.accept_token(token_id)
    proposer.accept_token(1)
    proposer.accept_token(2)
    assert proposer.estimate_acceptance_rates(1)
    assert plan_draft_length(proposer) == 0


def test_no_draft_tokens_when_verification_is_expensive():
    cost_model = CostModel(is_recurrent=False)
    acceptance_rates = [0.6] * 15
    assert cost_model.plan_draft(acceptance_rates, batch_size=1).token_count >= 3
    assert cost_model.plan_draft(acceptance_rates, batch_size=32).token_count == 0
    for _ in range(30):
        cost_model.record_step(draft_token_count=0, seconds=1.0)
        cost_model.record_step(draft_token_count=3, seconds=4.0)
    assert cost_model.plan_draft(acceptance_rates, batch_size=1).token_count == 0


@given(st.lists(st.integers(-1, 2), max_size=20), st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_ngram_draft_continues_an_earlier_occurrence_of_the_last_bigram(prompt, completion):
    proposer = NgramProposer(prompt)
    history = list(prompt)
    for token_id in completion:
        proposer.accept_token(token_id)
        history.append(token_id)
        successors = [history[i + 2] for i in range(len(history) - 2) if history[i : i + 2] == history[-2:]]
        assert bool(proposer.estimate_acceptance_rates(4)) == bool(successors)
        if successors and (draft_ids := proposer.propose_tokens(4)):
            assert draft_ids[0] in successors
            assert min(draft_ids) >= 0
