"""No request, and no slow operation, makes the others wait for long. Waits are counted in steps, never timed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import edgeinfer
from edgeinfer.api import session_file
from edgeinfer.weights.encoder import EncoderWeights
from support import tiny_vision
from support.runs import (
    GREEDY,
    assert_cache_released,
    generate_baseline,
    limit_page_count,
    make_token_ids,
    record_steps,
    run_to_completion,
)

TIMEOUT_SECONDS = 60


def count_steps_to_first_token(model, request):
    step_count = 0
    while not request.chunks:
        assert model.scheduler.step()
        step_count += 1
    return step_count


def submit_choices(model, count, prompt):
    group = object()
    return [model.submit(prompt, group=group, max_new_tokens=70, speculate=False, **GREEDY) for _ in range(count)]


@pytest.mark.parametrize("long_prompt_count", [1, 5])
def test_short_prompt_does_not_wait_for_long_prefills(tiny_llama, long_prompt_count):
    model = edgeinfer.load(tiny_llama, context=8192)
    for seed in range(long_prompt_count):
        model.submit(make_token_ids(seed, 4096))
    model.scheduler.step()
    assert count_steps_to_first_token(model, model.submit(make_token_ids(9, 40))) == 1


def test_long_prompt_is_not_starved_by_short_ones(tiny_llama):
    model = edgeinfer.load(tiny_llama, context=8192)
    long_request = model.submit(make_token_ids(0, 1024))
    for step_index in range(8):  # half of each step's 256 tokens
        for seed in range(3):
            model.submit(make_token_ids([step_index, seed], 100), max_new_tokens=1)
        model.scheduler.step()
    assert long_request.chunks


def test_request_does_not_wait_for_a_group_that_fills_the_batch(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    choices = submit_choices(model, 66, [1, 2, 3])
    for _ in range(3):
        model.scheduler.step()
    assert model.scheduler.running == 64
    prompt = make_token_ids(0, 40)
    request = model.submit(prompt, max_new_tokens=5, **GREEDY)
    assert count_steps_to_first_token(model, request) == 1
    expected = [generate_baseline(tiny_llama, prompt, 5), *[generate_baseline(tiny_llama, [1, 2, 3], 70)] * 66]
    assert run_to_completion(model, request, *choices) == expected


def test_request_preempts_a_group_that_fills_the_memory(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    prompt = make_token_ids(0, 40)
    expected = [generate_baseline(tiny_llama, prompt, 5), *[generate_baseline(tiny_llama, [1, 2, 3], 70)] * 8]
    limit_page_count(model, monkeypatch, 6)
    choices = submit_choices(model, 8, [1, 2, 3])
    for _ in range(3):
        model.scheduler.step()
    request = model.submit(prompt, max_new_tokens=5, **GREEDY)
    assert count_steps_to_first_token(model, request) == 1
    assert run_to_completion(model, request, *choices) == expected
    assert_cache_released(model)


def test_forward_shares_steps_with_generation(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    model.submit([1], speculate=False, **GREEDY)
    model.scheduler.step()
    steps = record_steps(model, monkeypatch)
    model.forward(make_token_ids(0, 500))
    assert steps == [[1, 125]] * 4


def assert_generation_continues_during(model, monkeypatch, owner, function_name, operation):
    """Blocks `operation` inside the named function, and generates meanwhile."""
    is_blocked, may_continue = threading.Event(), threading.Event()
    function = getattr(owner, function_name)

    def block_then_call(*arguments):
        is_blocked.set()
        may_continue.wait()
        return function(*arguments)

    monkeypatch.setattr(owner, function_name, block_then_call)
    with ThreadPoolExecutor(2) as pool:
        blocked_future = pool.submit(operation)
        try:
            assert is_blocked.wait(TIMEOUT_SECONDS)
            result = pool.submit(model.generate, [1, 2], max_new_tokens=3, **GREEDY).result(TIMEOUT_SECONDS)
        finally:
            may_continue.set()
        blocked_future.result()
    assert len(result.tokens) == 3


def test_saving_a_session_does_not_block_generation(tiny_llama, tmp_path, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    session = model.session()
    session.forward(make_token_ids(0, 200))
    assert_generation_continues_during(
        model, monkeypatch, session_file, "get_array_bytes", lambda: session.save(tmp_path / "saved")
    )
    assert len(model.session(tmp_path / "saved")) == 200


def test_loading_the_image_encoder_does_not_block_generation(tmp_path, monkeypatch):
    model = edgeinfer.load(tiny_vision.write_checkpoint(tmp_path, "qwen2-vl"))
    prompt = tiny_vision.make_messages(tiny_vision.IMAGES[2])
    assert_generation_continues_during(model, monkeypatch, EncoderWeights, "load", lambda: model.embed(prompt))
