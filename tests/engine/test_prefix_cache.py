"""Prefix caching saves computation and changes no result."""

import numpy as np
import pytest

import edgeinfer
from support import tiny
from support.runs import (
    CACHE_ARCHITECTURES,
    GREEDY,
    assert_cache_released,
    generate_baseline,
    limit_page_count,
    make_token_ids,
)


def generate(model, prompt, token_count=6):
    return model.generate(prompt, max_new_tokens=token_count, **GREEDY)


@pytest.mark.parametrize("architecture", CACHE_ARCHITECTURES)
def test_second_prompt_reuses_the_shared_prefix(get_checkpoint_directory, architecture):
    directory = get_checkpoint_directory(architecture)
    model = edgeinfer.load(directory)
    prefix = make_token_ids(0, 300)
    assert generate(model, [*prefix, 1, 2, 3]).stats.cached_tokens == 0
    for suffix, shared_count in (([4, 5], 300), ([1, 2, 3], 302), ([6] * 70, 300)):
        result = generate(model, prefix + suffix)
        assert result.tokens == generate_baseline(directory, prefix + suffix, 6)
        assert result.stats.cached_tokens == (303 - 32 if architecture == "qwen3.5" else shared_count)
    assert_cache_released(model)


@pytest.mark.parametrize("architecture", CACHE_ARCHITECTURES)
def test_next_turn_reuses_the_completion_too(get_checkpoint_directory, architecture):
    model = edgeinfer.load(get_checkpoint_directory(architecture))
    prompt = make_token_ids(1, 90)
    prompt += [*model.generate(prompt, max_new_tokens=50, speculate=False, **GREEDY).tokens, 7, 8]
    result = generate(model, prompt)
    assert result.stats.cached_tokens == 139
    assert result.tokens == generate_baseline(get_checkpoint_directory(architecture), prompt, 6)


def test_recurrent_model_caches_its_state_where_two_prompts_diverged(get_checkpoint_directory):
    model = edgeinfer.load(get_checkpoint_directory("qwen3.5"))
    prompts = [make_token_ids(2, 100) + make_token_ids(seed, 80) for seed in (3, 4, 5)]
    assert [generate(model, prompt).stats.cached_tokens for prompt in prompts] == [0, 0, 100]


def test_one_differing_bit_ends_the_match(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    embeddings = tiny.make_random_array("rows", 150, tiny.HIDDEN_SIZE)
    generate(model, embeddings)
    embeddings[70, 3] = np.nextafter(embeddings[70, 3], np.float32(9))
    result = generate(model, embeddings)
    assert (result.stats.cached_tokens, result.tokens) == (70, generate_baseline(tiny_llama, embeddings, 6))
    assert generate(model, tiny.make_random_array("other", 150, tiny.HIDDEN_SIZE)).stats.cached_tokens == 0


def test_token_ids_and_their_embeddings_share_the_cache(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    prompt = make_token_ids(3, 40)
    generate(model, prompt)
    assert generate(model, np.asarray(model.embed(prompt))).stats.cached_tokens == 39


def test_keys_with_other_rope_frequencies_are_not_reused(get_checkpoint_directory):
    directory = get_checkpoint_directory("phi3-growing")
    model = edgeinfer.load(directory)
    prompt = make_token_ids(4, 100)
    generate(model, prompt[:60], 2)
    result = generate(model, prompt)
    assert (result.stats.cached_tokens, result.tokens) == (0, generate_baseline(directory, prompt, 6))


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "qwen3.5"])
def test_memory_is_bounded_and_the_oldest_prompt_is_evicted(get_checkpoint_directory, architecture):
    model = edgeinfer.load(get_checkpoint_directory(architecture), prefix_cache=1)
    kv_cache = model.engine.kv_cache
    allocated_sizes = []
    for seed in range(60):
        generate(model, make_token_ids(seed, 200), 2)
        allocated_sizes.append(kv_cache.allocated_bytes)
    assert allocated_sizes[-1] == allocated_sizes[-10]
    pools = [group.pool for group in kv_cache.groups]
    assert all(len(pool.cached_blocks) <= 64 * pool.block_count for pool in pools)
    # One request needs four pages of each attention group, and two recurrent states.
    specs = model.engine.decoder.program.cache_groups
    block_counts = [2 if spec.kind.name == "RECURRENT" else 4 for spec in specs]
    request_bytes = sum(count * pool.block_bytes for count, pool in zip(block_counts, pools, strict=True))
    assert kv_cache.allocated_bytes - request_bytes <= 2**20
    assert generate(model, make_token_ids(58, 200)).stats.cached_tokens > 150
    assert generate(model, make_token_ids(0, 200)).stats.cached_tokens == 0


def test_idle_pages_are_evicted_when_memory_is_short(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    expected = generate_baseline(tiny_llama, make_token_ids(1, 300), 6)
    pool = limit_page_count(model, monkeypatch, 5)
    generate(model, make_token_ids(0, 300))
    assert (generate(model, make_token_ids(1, 300)).tokens, pool.block_count) == (expected, 5)


def test_prefix_cache_of_zero_reuses_nothing(tiny_llama):
    model = edgeinfer.load(tiny_llama, prefix_cache=0)
    assert [generate(model, make_token_ids(0, 99)).stats.cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3.5"])
def test_repeated_prompt_does_not_evict_others(get_checkpoint_directory, architecture):
    directory = get_checkpoint_directory(architecture)
    model = edgeinfer.load(directory, prefix_cache=1)
    generate(model, make_token_ids(0, 100))
    completions = [generate(model, make_token_ids(1, 50), 20).tokens for _ in range(50)]
    assert completions == [generate_baseline(directory, make_token_ids(1, 50), 20)] * 50
    assert generate(model, make_token_ids(0, 100)).stats.cached_tokens > 64
