"""The output processor as the engine drives it, on a tiny model."""

import json
import shutil

import numpy as np
import pytest

import edgeinfer
from edgeinfer import InputError, NumericError
from support import tiny

NAN_TOKEN = 300


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][NAN_TOKEN] = np.nan
    directory = tiny.write_checkpoint(tmp_path_factory.mktemp("model"), tiny.LLAMA, tensors)
    with edgeinfer.load(directory, weights="float", threads=1, context=16, prefix_cache=0) as loaded:
        yield loaded


def test_each_step_gets_the_previous_token_and_the_samplers_top_k(model, monkeypatch):
    steps = []
    run_step = model.engine.runner.execute_batch

    def record_step(batch, top_k):
        sequence = batch[0].sequence
        steps.append((sequence.history.token_ids[sequence.computed_token_count :], top_k))
        return run_step(batch, top_k)

    monkeypatch.setattr(model.engine.runner, "execute_batch", record_step)
    first, second, _ = model.generate([1, 2], repetition_penalty=9, max_new_tokens=3, speculate=False).tokens
    assert steps == [([1, 2], 3), ([first], 4), ([second], 5)]


@pytest.mark.parametrize("length", [16, 17])
def test_a_prompt_that_fills_the_context_is_rejected(model, length):
    with pytest.raises(InputError, match=rf"{length} tokens.* 16; shorten"):
        model.stream([1] * length)


def test_the_kv_cache_is_freed_however_a_stream_ends(model):
    stream = model.stream([1], ignore_eos=True)
    next(stream)
    assert model.engine.kv_cache.groups[0].pool.used_block_count == 1
    stream.close()
    assert not model.scheduler.step()
    assert model.engine.kv_cache.used_bytes == 0

    stream = model.stream([1], max_new_tokens=1)
    assert next(stream).finish_reason == "length"
    assert model.engine.kv_cache.used_bytes == 0

    with pytest.raises(NumericError):
        model.generate([1], logit_bias={NAN_TOKEN: 1000})
    assert model.engine.kv_cache.used_bytes == 0


def test_stats_hold_counts_timings_and_devices(model):
    stats = model.generate([1, 2, 3], max_new_tokens=2).stats
    assert (stats.prompt_tokens, stats["cached_tokens"], stats.new_tokens, stats.vision_s) == (3, 0, 2, 0)
    assert min(stats.prefill_s, stats.decode_s, stats.sample_s, stats.peak_rss_bytes) > 0
    assert json.loads(json.dumps(stats))["devices"] == {"prefill": "cpu", "decode": "cpu"}
    assert not hasattr(stats, "speed")
    assert model.generate([1], max_new_tokens=1).stats.devices == {"prefill": "cpu"}


def test_an_expired_max_time_ends_generation(model):
    result = model.generate([1], max_time=0)
    assert result.finish_reason == "length" and len(result.tokens) <= 1


def test_a_model_without_a_tokenizer_generates_ids_only(tiny_llama, tmp_path):
    directory = shutil.copytree(tiny_llama, tmp_path / "model")
    (directory / "tokenizer.json").unlink()
    with edgeinfer.load(directory, weights="float", threads=1) as model:
        for prompt in ([1], model.embed([1, 2]).rows):
            result = model.generate(prompt, logit_bias={70: 1000}, max_new_tokens=2)
            assert (result.text, result.tokens) == ("", [70, 70])
        with pytest.raises(InputError, match="no tokenizer"):
            model.stream("Hi")
        with pytest.raises(InputError, match="stop strings need a tokenizer"):
            model.stream([1], stop="x")
