"""On OpenCL too, cached, batched, speculated and reopened runs match the uncached baseline."""

import pytest

import edgeinfer
from edgeinfer.backends.opencl import device as opencl
from support.runs import (
    CACHE_ARCHITECTURES,
    GREEDY,
    assert_cache_released,
    force_speculation,
    generate_baseline,
    load_baseline_model,
    make_token_ids,
    run_session_actions,
)

try:
    opencl._find_devices(opencl._get_library_path())
except edgeinfer.DeviceError as error:
    pytest.skip(str(error), allow_module_level=True)

SETTINGS = {"device": "opencl", "context": 2048}
HISTORY = [
    ("forward_ids", 65),
    ("generate", 31),
    ("reopen", 1),
    ("partial_stream", 7),
    ("rewind", 31),
    ("evict", 2),
    ("continue", 1),
]


@pytest.mark.parametrize("kind", CACHE_ARCHITECTURES[:3])
def test_a_session_matches_the_baseline(get_checkpoint_directory, tmp_path, monkeypatch, kind):
    force_speculation(monkeypatch)
    with edgeinfer.load(get_checkpoint_directory(kind), prefix_cache=1, **SETTINGS) as model:
        run_session_actions(
            model, load_baseline_model(get_checkpoint_directory(kind), **SETTINGS), HISTORY, tmp_path / "saved"
        )


@pytest.mark.parametrize("kind", CACHE_ARCHITECTURES[:3])
def test_a_batch_with_prefix_caching_and_speculation_matches_the_baseline(get_checkpoint_directory, monkeypatch, kind):
    force_speculation(monkeypatch)
    prompts = [make_token_ids(0, 100), [*make_token_ids(0, 100), 1], [5, 6] * 20, [7]]
    few = {"logit_bias": dict.fromkeys((5, 6), 100)}
    with edgeinfer.load(get_checkpoint_directory(kind), **SETTINGS) as model:
        results = model.generate_batch(prompts, max_new_tokens=16, **GREEDY, **few)
        assert [result.tokens for result in results] == [
            generate_baseline(get_checkpoint_directory(kind), p, 16, SETTINGS.items(), **few) for p in prompts
        ]
        assert results[1].stats.cached_tokens >= 64 and sum(result.stats.guessed_tokens for result in results)
        assert results[0].stats.devices == {"prefill": "opencl", "decode": "opencl"}
        assert_cache_released(model)
