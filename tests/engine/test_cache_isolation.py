"""Under a `cache_salt`, neither cached token counts nor the work done reveal another request's tokens one by one."""

import pytest

import edgeinfer
from support import tiny_vision
from support.runs import GREEDY, force_speculation, generate_baseline, make_token_ids, record_steps, run_to_completion

ARCHITECTURES = ["qwen2", "gemma3", "qwen3.5"]
KNOWN_PREFIX = make_token_ids(0, 100)
SECRET = [51, 49, 52, 49, 53, 57]


def generate(model, prompt, token_count=1, cache_salt="server", **options):
    return model.generate(prompt, max_new_tokens=token_count, cache_salt=cache_salt, **GREEDY | options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("matching_count", range(len(SECRET)))
@pytest.mark.parametrize("is_concurrent", [False, True])
def test_partly_matching_prompt_is_computed_like_any_other(
    get_checkpoint_directory, monkeypatch, architecture, matching_count, is_concurrent
):
    def observe(probe):
        model = edgeinfer.load(get_checkpoint_directory(architecture), threads=1)
        options = {"max_new_tokens": 1, "cache_salt": "server"}
        generate(model, KNOWN_PREFIX)  # a whole cached prompt must not unlock exact matching after its end
        victim = model.submit(KNOWN_PREFIX + SECRET, **options)
        if not is_concurrent:
            run_to_completion(model, victim)
        steps = record_steps(model, monkeypatch)
        return model.generate(KNOWN_PREFIX + probe, **options).stats.cached_tokens, steps

    probe = SECRET[:matching_count] + [0] * (len(SECRET) - matching_count)
    assert observe(probe) == observe([0] * len(SECRET))


def test_completion_cannot_be_confirmed_token_by_token(tiny_llama):
    model = edgeinfer.load(tiny_llama, threads=1)
    completion = generate(model, KNOWN_PREFIX, 10, temperature=1, seed=1).tokens
    probes = [KNOWN_PREFIX + completion[:count] + [0, 0] for count in (1, 4, 7)]
    assert [generate(model, probe).stats.cached_tokens for probe in probes] == [100] * 3


def test_cancelled_prefill_is_cached_in_whole_pages_only(tiny_llama):
    model = edgeinfer.load(tiny_llama, threads=1)
    prompt = make_token_ids(1, 500)
    request = model.submit(prompt, cache_salt="server")
    model.scheduler.step()  # computes 250 tokens
    request.cancel()
    assert generate(model, prompt[:260]).stats.cached_tokens == 192


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_continued_conversation_reuses_the_prompt_and_the_completion(get_checkpoint_directory, architecture):
    model = edgeinfer.load(get_checkpoint_directory(architecture), threads=1)
    prompt = list(KNOWN_PREFIX)
    expected_count = 0
    for turn in range(3):
        result = generate(model, prompt, 20, speculate=False)
        assert result.tokens == generate_baseline(get_checkpoint_directory(architecture), prompt, 20)
        assert result.stats.cached_tokens == expected_count
        expected_count = len(prompt) + 19
        prompt += result.tokens + make_token_ids(turn, 9)


@pytest.mark.parametrize(("architecture", "cached_count"), [("qwen2", 299), ("gemma3", 299), ("qwen3.5", 256)])
def test_choices_of_one_prompt_compute_it_once(get_checkpoint_directory, architecture, cached_count):
    model = edgeinfer.load(get_checkpoint_directory(architecture), threads=1)
    prompt = make_token_ids(1, 300)
    results = model.generate_batch([prompt] * 4, max_new_tokens=3, cache_salt="server", **GREEDY)
    assert [result.stats.cached_tokens for result in results] == [0, *[cached_count] * 3]
    assert [result.tokens for result in results] == [
        generate_baseline(get_checkpoint_directory(architecture), prompt, 3)
    ] * 4


def test_salts_partition_the_cache(tiny_llama):
    model = edgeinfer.load(tiny_llama, threads=1)
    results = [generate(model, KNOWN_PREFIX, cache_salt=salt) for salt in ("a", "b", None, "None", "a")]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 0, 0, 99]


def test_cache_prompt_false_neither_reads_nor_writes(tiny_llama):
    model = edgeinfer.load(tiny_llama, threads=1)
    results = [generate(model, KNOWN_PREFIX, cache_prompt=flag) for flag in (False, True, False, True)]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 0, 99]


@pytest.mark.parametrize("options", [{"cache_salt": "a"}, {"cache_prompt": False}])
def test_session_stays_restricted_in_later_calls(tiny_llama, options):
    model = edgeinfer.load(tiny_llama, threads=1)
    session = model.session()
    session.forward(KNOWN_PREFIX, **options)
    session.generate(SECRET, max_new_tokens=2)
    assert generate(model, KNOWN_PREFIX + SECRET, cache_salt=None).stats.cached_tokens == 0


def test_draft_model_cache_is_partitioned_too(tiny_llama, monkeypatch):
    force_speculation(monkeypatch)
    model = edgeinfer.load(tiny_llama, threads=1, draft=tiny_llama)
    generate(model, KNOWN_PREFIX, 8, cache_salt="a")
    draft_steps = record_steps(edgeinfer.Model(model.engine.draft), monkeypatch)
    generate(model, KNOWN_PREFIX, 8, cache_salt="b")
    assert draft_steps[0][0] > len(KNOWN_PREFIX)


def test_encoder_cache_is_partitioned_too(tmp_path):
    model = edgeinfer.load(tiny_vision.write_checkpoint(tmp_path, "qwen2-vl"), threads=1)
    prompt = tiny_vision.make_messages(tiny_vision.IMAGES[2])
    calls = [{"cache_prompt": False}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}]
    calls.append({"cache_prompt": False})
    was_encoded = [model.embed(prompt, **options).vision is not None for options in calls]
    assert was_encoded == [True, True, True, False, True, True]
