"""Batched requests give the results of single runs, and one request's failure does not reach another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgeinfer
from edgeinfer.engine import scheduler
from support import tiny, tiny_vision
from support.runs import (
    CACHE_ARCHITECTURES,
    GREEDY,
    assert_cache_released,
    force_speculation,
    generate_baseline,
    limit_page_count,
    make_token_ids,
    record_steps,
    run_to_completion,
)


@pytest.mark.parametrize("architecture", CACHE_ARCHITECTURES)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 3, "top_k": 0}])
def test_batch_results_equal_single_results(get_checkpoint_directory, monkeypatch, architecture, options):
    force_speculation(monkeypatch)
    directory = get_checkpoint_directory(architecture)
    model = edgeinfer.load(directory)
    long_prompt = make_token_ids(1, 300)
    embeddings = tiny.make_random_array("rows", 65, tiny.HIDDEN_SIZE)
    prompts = [make_token_ids(0, 1), long_prompt, embeddings, "Hi", long_prompt, long_prompt[:64], [5, 5] * 30]
    results = model.generate_batch(prompts, max_new_tokens=20, **GREEDY | options)
    expected = [generate_baseline(directory, prompt, 20, **options) for prompt in prompts]
    assert [result.tokens for result in results] == expected
    assert_cache_released(model)


def test_batch_computes_a_shared_prefix_once_and_decodes_together(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    steps = record_steps(model, monkeypatch)
    prompts = [[*make_token_ids(0, 100), index] for index in range(8)]
    results = model.generate_batch(prompts, max_new_tokens=5, speculate=False, **GREEDY)
    assert [result.stats.cached_tokens for result in results] == [0] + [100] * 7
    assert steps == [[101], *[[1] * 8] * 4, [1] * 7]


def test_long_prompt_is_prefilled_in_chunks_beside_decoding(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    decoding = model.submit([1], max_new_tokens=9, speculate=False, **GREEDY)
    model.scheduler.step()
    steps = record_steps(model, monkeypatch)
    prefilling = model.submit(make_token_ids(0, 500), max_new_tokens=1)
    assert (model.scheduler.running, model.scheduler.waiting) == (1, 1)
    run_to_completion(model, decoding, prefilling)
    assert steps[:5] == [[1, 125]] * 4 + [[1]]


def test_more_prompts_than_the_maximum_batch_size(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    prompts = [make_token_ids(seed, 3) for seed in range(scheduler.MAX_BATCH_SIZE + 30)]
    steps = record_steps(model, monkeypatch)
    results = model.generate_batch(prompts, max_new_tokens=3, **GREEDY)
    assert [result.tokens for result in results] == [generate_baseline(tiny_llama, prompt, 3) for prompt in prompts]
    assert max(map(len, steps)) == scheduler.MAX_BATCH_SIZE


def test_invalid_batch_is_rejected_before_any_work(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    assert model.generate_batch([]) == []
    with pytest.raises(edgeinfer.InputTypeError, match="list of prompts"):
        model.generate_batch("Hi")
    with pytest.raises(edgeinfer.InputError, match="in prompt 1, token id 9999"):
        model.generate_batch([[1], [9999]])
    assert_cache_released(model)


def test_numeric_error_fails_only_its_own_request(tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][300] = np.nan
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors)
    settings = {"weights": "float"}
    model = edgeinfer.load(directory, **settings)
    failing, healthy = (model.submit(prompt, max_new_tokens=4, **GREEDY) for prompt in ([1, 300, 2], [1, 2]))
    assert run_to_completion(model, healthy) == [generate_baseline(directory, [1, 2], 4, settings)]
    with pytest.raises(edgeinfer.NumericError):
        failing.take()
    result = model.generate([1, 3], max_new_tokens=4, **GREEDY)
    assert result.tokens == generate_baseline(directory, [1, 3], 4, settings)


def test_cancelled_prefill_stops_at_the_next_step(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    steps = record_steps(model, monkeypatch)
    cancelled = model.submit(make_token_ids(0, 500))
    model.scheduler.step()
    remaining = model.submit(make_token_ids(1, 300), max_new_tokens=1, **GREEDY)
    cancelled.cancel()
    assert run_to_completion(model, remaining) == [generate_baseline(tiny_llama, make_token_ids(1, 300), 1)]
    assert sum(map(sum, steps)) == 250 + 300
    assert_cache_released(model)


def test_prompts_wait_for_memory(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    prompts = [make_token_ids(seed, 100) for seed in range(4)]
    expected = [generate_baseline(tiny_llama, prompt, 5) for prompt in prompts]
    pool = limit_page_count(model, monkeypatch, 3)
    assert [result.tokens for result in model.generate_batch(prompts, max_new_tokens=5, **GREEDY)] == expected
    assert pool.block_count == 2


@pytest.mark.parametrize("speculate", [False, True])
def test_completions_that_outgrow_memory_are_preempted_and_resumed(tiny_llama, monkeypatch, speculate):
    force_speculation(monkeypatch)
    model = edgeinfer.load(tiny_llama, threads=1)
    prompts = [make_token_ids(seed, 50) for seed in range(5)]
    expected = [generate_baseline(tiny_llama, prompt, 100) for prompt in prompts]
    limit_page_count(model, monkeypatch, 4)
    paused_stream = model.stream(prompts[0], max_new_tokens=100, **GREEDY)
    first_chunk = next(paused_stream)
    results = model.generate_batch(prompts[1:], max_new_tokens=100, speculate=speculate, **GREEDY)
    streamed_tokens = first_chunk.tokens + [chunk.tokens[0] for chunk in paused_stream]
    assert [streamed_tokens, *(result.tokens for result in results)] == expected
    assert [result.stats.cached_tokens for result in results] == [0] * 4
    with pytest.raises(edgeinfer.OutOfMemoryError):
        model.generate(make_token_ids(0, 250), max_new_tokens=100, **GREEDY)
    assert_cache_released(model)


def test_recurrent_batch_computes_a_long_shared_prefix_at_most_twice(get_checkpoint_directory):
    model = edgeinfer.load(get_checkpoint_directory("qwen3.5"), threads=1, context=2048)
    prompts = [make_token_ids(0, 600) + make_token_ids(seed, 50) for seed in range(1, 7)]
    results = model.generate_batch(prompts, max_new_tokens=1)
    assert [result.stats.cached_tokens for result in results][2:] == [600] * 4


def test_long_batch_creates_its_requests_on_demand(tiny_llama, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_BATCH_SIZE", 3)
    model = edgeinfer.load(tiny_llama, threads=1)
    create_request = model.engine.create_request
    unfinished_counts = []

    def count_and_create(*arguments, **keywords):
        unfinished_counts.append(model.scheduler.running + model.scheduler.waiting)
        return create_request(*arguments, **keywords)

    monkeypatch.setattr(model.engine, "create_request", count_and_create)
    steps = record_steps(model, monkeypatch)
    prompts = [make_token_ids(seed, 3) for seed in range(21)]
    results = model.generate_batch(prompts, max_new_tokens=2, speculate=False, **GREEDY)
    assert [result.tokens for result in results] == [generate_baseline(tiny_llama, prompt, 2) for prompt in prompts]
    assert max(unfinished_counts) == 5
    assert sum(len(step) < 3 for step in steps) <= 2  # the batch stays full until the end


def test_session_closed_by_the_garbage_collector_during_a_step(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama, threads=1)
    session = model.session()
    stream = session.stream(make_token_ids(0, 70), speculate=False, **GREEDY)
    next(stream)
    execute_batch = model.engine.runner.execute_batch

    def close_and_execute(batch, top_k):
        session.close()
        return execute_batch(batch, top_k)

    monkeypatch.setattr(model.engine.runner, "execute_batch", close_and_execute)
    assert model.generate([1], max_new_tokens=5, **GREEDY).tokens == generate_baseline(tiny_llama, [1], 5)
    assert_cache_released(model)


def test_threads_share_steps(get_checkpoint_directory):
    directory = get_checkpoint_directory("qwen3.5")
    model = edgeinfer.load(directory)
    barrier = threading.Barrier(6)

    def generate(seed):
        barrier.wait()
        with model.session() as session:
            model.forward(make_token_ids(seed, 70))
            stream = (session if seed % 2 else model).stream(make_token_ids(seed, 80), max_new_tokens=40, **GREEDY)
            return [chunk.tokens[0] for chunk in stream]

    with ThreadPoolExecutor(6) as pool:
        completions = list(pool.map(generate, range(6)))
    assert completions == [generate_baseline(directory, make_token_ids(seed, 80), 40) for seed in range(6)]
    assert_cache_released(model)


def test_unread_stream_is_paused(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    stream = model.stream([1], max_new_tokens=60, speculate=False, **GREEDY)
    first_chunk = next(stream)
    model.generate([2], max_new_tokens=30, **GREEDY)
    assert not model.scheduler.step()
    assert first_chunk.tokens + [chunk.tokens[0] for chunk in stream] == generate_baseline(tiny_llama, [1], 60)


def test_closing_a_model_ends_its_streams(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    stream = model.stream([1], speculate=False, **GREEDY)
    next(stream)
    model.close()
    with pytest.raises(edgeinfer.Error, match="closed"):
        next(stream)


def test_images_are_encoded_between_the_steps_of_another_thread(tmp_path):
    directory = tiny_vision.write_checkpoint(tmp_path, "qwen2-vl")
    model = edgeinfer.load(directory, context=2048)
    reference_model = edgeinfer.load(directory)
    images = [np.random.default_rng(seed).integers(0, 256, (90, 70, 3), np.uint8) for seed in range(30)]
    prompts = [tiny_vision.make_messages(image) for image in images]
    expected = reference_model.generate([1, 2], max_new_tokens=30, **GREEDY).tokens
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: [model.embed(prompt).rows for prompt in prompts])
        is_done = False
        while not is_done:
            is_done = future.done()
            assert model.generate([1, 2], max_new_tokens=30, **GREEDY).tokens == expected
    for embeddings, prompt in zip(future.result(), prompts, strict=True):
        np.testing.assert_array_equal(embeddings, reference_model.embed(prompt).rows)
