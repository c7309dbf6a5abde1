"""Models that share a runtime's threads, devices and memory budget."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import edgeinfer
from edgeinfer.api.loading import load_model
from edgeinfer.engine import Runtime
from edgeinfer.engine.memory_budget import MemoryBudget
from support import tiny
from support.runs import GREEDY, generate_baseline, make_token_ids


def generate(model):
    return model.generate([1, 2], max_new_tokens=30, **GREEDY).tokens


def test_models_take_turns_on_shared_threads_and_close_independently(tiny_llama, tiny_qwen2):
    runtime = Runtime()
    directories = [tiny_llama, tiny_qwen2]
    models = [load_model(directory, {}, runtime=runtime) for directory in directories]
    expected = [generate_baseline(directory, [1, 2], 30) for directory in directories]
    assert models[0].engine.device is models[1].engine.device
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, models * 4)) == expected * 4
    models[0].close()
    assert generate(models[1]) == expected[1]


def test_budget_counts_weights_cache_and_embeddings(tiny_llama):
    model = edgeinfer.load(tiny_llama)
    budget = model.engine.runtime.memory
    weight_bytes = model.engine.runner.weights.nbytes
    embeddings = tiny.make_random_array("rows", 100, tiny.HIDDEN_SIZE)
    with model.session() as session:
        session.forward(embeddings)
        session.forward(make_token_ids(0, 100))
        cache_bytes = model.engine.kv_cache.allocated_bytes
        assert budget.used_bytes == weight_bytes + cache_bytes + embeddings.nbytes
        session.rewind(50)
        assert budget.used_bytes == weight_bytes + cache_bytes + embeddings.nbytes // 2
    assert budget.used_bytes == weight_bytes + cache_bytes
    model.close()
    assert budget.used_bytes == 0


def test_limit_applies_to_all_models_together(tiny_llama):
    weight_bytes = edgeinfer.load(tiny_llama).engine.runner.weights.nbytes
    runtime = Runtime(memory_limit_bytes=weight_bytes * 3 // 2)
    model = load_model(tiny_llama, {}, runtime=runtime)
    with pytest.raises(edgeinfer.OutOfMemoryError, match="the model needs"):
        load_model(tiny_llama, {}, runtime=runtime)
    with pytest.raises(edgeinfer.OutOfMemoryError, match="KV cache"):
        model.generate(make_token_ids(0, 500))
    del model
    gc.collect()  # the tracebacks
    assert generate(load_model(tiny_llama, {}, runtime=runtime)) == generate_baseline(tiny_llama, [1, 2], 30)


def test_small_allocations_use_credit_until_one_fails():
    free_sizes = [1 + 3 * 16, 0, 0]
    account = MemoryBudget().open_account(lambda: free_sizes.pop(0))
    for byte_count in (1, 2):
        with account.allocate(byte_count, "a block", "free some"):
            pass
    for byte_count in (2, 1):
        with pytest.raises(edgeinfer.OutOfMemoryError), account.allocate(byte_count, "a block", "free some"):
            pass
    assert (account.used_bytes, free_sizes) == (3, [])


@pytest.mark.parametrize("is_reopened", [False, True])
def test_text_tokens_do_not_keep_a_float_embedding_each(tmp_path, is_reopened):
    hidden_size, token_count = 1024, 400
    config = tiny.LLAMA | {"hidden_size": hidden_size, "head_dim": 8, "num_hidden_layers": 1}
    model = edgeinfer.load(tiny.write_checkpoint(tmp_path / "model", config), threads=1)

    def create_session():
        session = model.session()
        session.generate(make_token_ids(0, token_count - 10), max_new_tokens=10, **GREEDY)
        return session

    create_session().save(tmp_path / "saved")
    tracemalloc.start()
    try:
        session = model.session(tmp_path / "saved") if is_reopened else create_session()
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(session) == token_count
    assert retained_bytes < token_count * 4 * hidden_size / 8
