"""Sliding-window layers free their pages as the window passes, and prefixes can still be resumed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeinfer
from support import tiny
from support.runs import (
    EXAMPLES,
    GREEDY,
    assert_cache_released,
    generate_baseline,
    load_baseline_model,
    make_token_ids,
)

LONG_CONTEXT = {"max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tiny.write_checkpoint(
        tmp_path_factory.mktemp("window"), tiny.GEMMA3 | LONG_CONTEXT | {"sliding_window": 100}
    )


def generate(model, prompt, token_count=4):
    return model.generate(prompt, max_new_tokens=token_count, **GREEDY)


def test_gemma3_layout_needs_under_a_third_of_a_full_cache_at_8000_tokens(tmp_path):
    # The layer pattern and the window of Gemma 3 1B, with narrow layers.
    layout = {"num_hidden_layers": 26, "sliding_window_pattern": 6, "sliding_window": 512}
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.GEMMA3 | LONG_CONTEXT | layout | narrow))
    generate(model, make_token_ids(0, 7990), 10)
    kv_cache = model.engine.kv_cache
    full_cache_bytes = 8000 // 64 * sum(group.pool.block_bytes for group in kv_cache.groups)
    assert kv_cache.allocated_bytes < full_cache_bytes / 3


def test_long_completion_keeps_a_constant_number_of_window_pages(tmp_path):
    config = tiny.CONFIGS["mistral"] | LONG_CONTEXT
    model = edgeinfer.load(tiny.write_checkpoint(tmp_path, config), threads=1)
    generate(model, [1], 600)
    [group] = model.engine.kv_cache.groups
    assert group.pool.block_count <= 3  # the prompt's page, which stays cached, and two for the window


def test_new_question_about_a_long_document_resumes_after_a_long_completion(directory):
    model = edgeinfer.load(directory, threads=1)
    document = make_token_ids(0, 1000)
    generate(model, document + make_token_ids(1, 200), 300)
    prompt = document + make_token_ids(2, 30)
    result = generate(model, prompt)
    assert (result.stats.cached_tokens, result.tokens) == (1000, generate_baseline(directory, prompt, 4))


def test_window_is_cached_where_two_prompts_diverged(directory):
    model = edgeinfer.load(directory, threads=1)
    prompts = [make_token_ids(0, 300) + make_token_ids(seed, 700) for seed in (1, 2, 3)]
    results = [generate(model, prompt) for prompt in prompts]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 300]
    assert results[2].tokens == generate_baseline(directory, prompts[2], 4)


@pytest.mark.parametrize("prefix_cache", [0, 1])
@settings(max_examples=EXAMPLES // 2)
@given(st.lists(st.integers(1, 700), min_size=2, max_size=5))
def test_any_rewind_gives_the_logits_of_a_fresh_run(directory, prefix_cache, lengths):
    token_ids = make_token_ids(0, 700)
    expected = load_baseline_model(directory).forward(token_ids).logits
    with edgeinfer.load(directory, threads=1, prefix_cache=prefix_cache) as model:
        with model.session() as session:
            for length in lengths:
                start = min(len(session), length - 1)
                session.rewind(start)
                np.testing.assert_array_equal(session.forward(token_ids[start:length]).logits, expected[start:length])
        assert_cache_released(model)


@pytest.mark.parametrize("length", [163, 164, 640, 700])
def test_saved_session_resumes_without_recomputing(directory, tmp_path, length):
    token_ids = make_token_ids(0, length)
    with edgeinfer.load(directory, threads=1).session() as session:
        session.forward(token_ids)
        session.save(tmp_path / "saved")
    result = edgeinfer.load(directory, threads=1).session(tmp_path / "saved").generate(max_new_tokens=4, **GREEDY)
    assert (result.stats.cached_tokens, result.tokens) == (length - 1, generate_baseline(directory, token_ids, 4))
