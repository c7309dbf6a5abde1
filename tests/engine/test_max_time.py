"""`max_time` ends a request in any state. The clock is fake, and advances by one second in each step."""

import time

import pytest

import edgeinfer
from edgeinfer.decoding import output_processor
from support.runs import GREEDY, assert_cache_released, generate_baseline, make_token_ids


@pytest.fixture
def model(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama, context=2048, threads=1)
    execute_batch = model.engine.runner.execute_batch
    step_times = []

    def tick_and_execute(batch, top_k):
        step_times.append(1)
        return execute_batch(batch, top_k)

    for module in (time, output_processor):
        monkeypatch.setattr(module, "monotonic", lambda: sum(step_times))
    monkeypatch.setattr(model.engine.runner, "execute_batch", tick_and_execute)
    return model


def test_decoding_stops_at_the_deadline(model, tiny_llama):
    result = model.generate([1, 2], max_time=4.5, speculate=False, **GREEDY)
    assert (result.tokens, result.finish_reason) == (generate_baseline(tiny_llama, [1, 2], 5), "length")


def test_prefill_stops_at_the_deadline(model):
    result = model.generate(make_token_ids(0, 2000), max_time=1.5)
    assert (result.tokens, result.text, result.finish_reason, result.stats.new_tokens) == ([], "", "length", 0)
    assert time.monotonic() == 2
    assert_cache_released(model)


def test_queued_prompts_of_a_batch_share_its_deadline(model):
    results = model.generate_batch([make_token_ids(seed, 256) for seed in range(3)], max_time=0.5, **GREEDY)
    assert [len(result.tokens) for result in results] == [1, 0, 0]


def test_session_keeps_a_prompt_that_timed_out_and_can_continue(model, tiny_llama):
    session = model.session()
    prompt = make_token_ids(0, 500)
    assert session.generate(prompt, max_time=0.5).tokens == []
    assert len(session) == 500
    assert session.generate(max_new_tokens=3, **GREEDY).tokens == generate_baseline(tiny_llama, prompt, 3)
