"""The sampler against a sort-based float64 reference."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.typing import NDArray

from edgeinfer import InputError
from edgeinfer._sampling import Workspace, search_cumulative
from edgeinfer.common.options import Options
from edgeinfer.decoding.sampling import Sampler

seeded_settings = settings(derandomize=True, deadline=None, max_examples=200)
vocab_sizes = st.sampled_from([4, 31, 32, 33, 127, 128, 129, 1000, 4096, 20_001])
seeds = st.integers(0, 2**32)
sampling_options = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.sampled_from([0, 0.1, 0.7, 3]),
        "top_k": st.sampled_from([1, 2, 7, 50, 999]),
        "top_p": st.sampled_from([0, 0.3, 0.9, 0.999]),
        "min_p": st.sampled_from([0.001, 0.2, 1]),
        "repetition_penalty": st.sampled_from([0.5, 1.3]),
        "presence_penalty": st.sampled_from([-1, 2]),
        "frequency_penalty": st.sampled_from([-0.5, 0.5]),
        "logit_bias": st.dictionaries(st.integers(0, 2), st.sampled_from([-math.inf, -2, 0, 3])),
    },
).map(lambda values: Options(**cast(Any, values)))


def to_float32(values: Any) -> NDArray[np.float32]:
    return np.array(values, np.float32)


def compute_probabilities(sampler: Sampler, logits: NDArray[np.float32]) -> NDArray[np.float64]:
    ids, weights, total = sampler.compute_distribution(logits.copy())
    dense = np.zeros(len(logits))
    dense[slice(None) if ids is None else ids] = weights.astype(np.float64) / total
    return dense


def compute_reference(
    logits: NDArray[np.float32], options: Options, prompt: Sequence[int], output: Sequence[int]
) -> Any:
    scores = logits.astype(np.float64)
    for token, bias in options.logit_bias.items():
        scores[token] += bias
    for token in {*prompt, *output}:
        scores[token] *= options.repetition_penalty ** (1 if scores[token] < 0 else -1)
    for token, count in Counter(output).items():
        scores[token] -= options.presence_penalty + count * options.frequency_penalty
    order = np.argsort(-scores, kind="stable")[: (options.top_k or None) if options.temperature else 1]
    weights = np.exp((scores[order] - scores.max()) / (options.temperature or 1))
    weights[1:][np.cumsum(weights)[:-1] >= options.top_p * weights.sum()] = 0
    weights[weights < options.min_p] = 0
    dense = np.zeros(len(scores))
    dense[order] = weights / weights.sum()
    return dense


def make_sampler_with_history(
    size: int, seed: int, logit_std: float, options: Options
) -> tuple[Sampler, Any, list[int], list[int]]:
    """Returns a sampler, logits, a prompt and an output. The last two hold top tokens, so that penalties matter."""
    random = np.random.default_rng(seed)
    logits = to_float32(random.standard_normal(size) * logit_std)
    prompt, output = random.choice(np.argsort(-logits)[:8], (2, 4)).tolist()
    sampler = Sampler(options, size, prompt)
    for token in output:
        sampler.accept_token(token)
    return sampler, logits, prompt, output


@seeded_settings
@given(vocab_sizes, seeds, st.sampled_from([0.1, 2, 30]), sampling_options)
def test_probabilities_match_the_reference(size: int, seed: int, logit_std: float, options: Options) -> None:
    sampler, logits, prompt, output = make_sampler_with_history(size, seed, logit_std, options)
    actual = compute_probabilities(sampler, logits)
    expected = compute_reference(logits, options, prompt, output)
    # Rounding may move the boundary of a nucleus of thousands of tokens by one token.
    boundary_tolerance = 2 * expected[expected > 0].min() if np.count_nonzero(expected) > 1000 else 0
    assert np.abs(actual - expected).sum() < 1e-4 + boundary_tolerance


@seeded_settings
@given(vocab_sizes, seeds, sampling_options)
def test_logits_outside_top_do_not_affect_sampling(size: int, seed: int, options: Options) -> None:
    sampler, logits, _, _ = make_sampler_with_history(size, seed, 2, options)
    order = np.argsort(-logits)
    pruned_ids = order[sampler.required_top_k or size :]
    inexact_logits = logits.copy()
    inexact_logits[pruned_ids] = logits[pruned_ids[::-1]]
    exact = sampler.compute_distribution(logits)
    draws = [exact.select_token(uniform) for uniform in np.arange(0, 1, 0.05)]
    approximate = sampler.compute_distribution(inexact_logits)
    assert [approximate.select_token(uniform) for uniform in np.arange(0, 1, 0.05)] == draws


@pytest.mark.parametrize(
    ("options", "top"),
    [
        ({"temperature": 0}, 1),
        ({"temperature": 0, "top_k": 9}, 1),
        ({"top_k": 9, "top_p": 0.5}, 9),
        ({"top_k": 9, "repetition_penalty": 1.1}, 12),
        ({"top_k": 9, "presence_penalty": 1}, 11),
        ({"top_k": 9, "frequency_penalty": 1, "logit_bias": {3: -1, 50: -1, 51: 0}}, 12),
        ({"top_k": 98, "repetition_penalty": 1.1}, 0),
        ({"top_p": 0.5}, 0),
        ({"top_k": 9, "logprobs": 0}, 0),
        ({"top_k": 9, "repetition_penalty": 0.9}, 0),
        ({"top_k": 9, "presence_penalty": -1}, 0),
        ({"top_k": 9, "frequency_penalty": -1, "presence_penalty": 5}, 0),
        ({"top_k": 9, "logit_bias": {3: 1}}, 0),
    ],
)
def test_top_is_the_minimum_number_of_exact_logits(options: dict[str, Any], top: int) -> None:
    sampler = Sampler(Options(**options), 100, [1, 2, 2])
    for token in (2, 3, 3):
        sampler.accept_token(token)
    assert sampler.required_top_k == top


@seeded_settings
@given(vocab_sizes, seeds, st.floats(0, 1), st.sampled_from([1, 3, 10**6]))
def test_select_top_k_equals_a_stable_sort(size: int, seed: int, fraction: float, levels: int) -> None:
    random = np.random.default_rng(seed)
    logits = to_float32(random.integers(levels, size=size)) * to_float32(
        random.choice([-1, 1], size)
    )  # includes +0 and -0
    k = max(1, int(fraction**4 * size))
    ids, values = np.empty(k, np.int32), np.empty(k, np.float32)
    Workspace(size).select_top_k(logits, ids, values)
    assert ids.tolist() == np.argsort(-logits, kind="stable")[:k].tolist()
    assert values.tolist() == logits[ids].tolist()


def test_weights_are_accurate_exponentials() -> None:
    exponents = to_float32(np.linspace(-20, 0, 100_001))
    weights = exponents.copy()
    total = Workspace(len(weights)).compute_weights(weights, 1, 1, 0)
    np.testing.assert_allclose(weights, np.exp(exponents.astype(np.float64)), rtol=2e-6)
    assert total == pytest.approx(weights.sum(dtype=np.float64), rel=1e-6)


def test_top_p_keeps_the_boundary_token_and_its_ties() -> None:
    logits = np.log(to_float32([0.1, 0.4, 0.2, 0.1, 0.2]))
    for top_p, kept in [(0, [1]), (0.39, [1]), (0.41, [1, 2, 4]), (0.79, [1, 2, 4]), (0.81, [0, 1, 2, 3, 4])]:
        assert compute_probabilities(Sampler(Options(top_p=top_p), 5), logits).nonzero()[0].tolist() == kept


def test_search_cumulative_never_returns_a_zero_weight() -> None:
    weights = np.zeros(700, np.float32)
    weights[[130, 131, 400]] = 1
    assert [search_cumulative(weights, mass) for mass in (0, 0.99, 1, 2, 3, 4)] == [130, 130, 131, 400, 400, 400]


@pytest.mark.parametrize("top_k", [0, 3])
def test_sample_frequencies_match_the_probabilities(top_k: int) -> None:
    logits = np.full(300, -40, np.float32)
    tokens = [299, 0, 128]
    probabilities = [0.6, 0.3, 0.1]
    logits[tokens] = np.log(probabilities)
    sampler = Sampler(Options(top_k=top_k, seed=1), 300)
    counts = Counter(sampler.sample(logits.copy())[0] for _ in range(10_000))
    assert [counts[token] / 10_000 for token in tokens] == pytest.approx(probabilities, abs=0.015)


def test_sampling_is_reproducible_only_with_a_seed() -> None:
    def sample_tokens(seed: int | None) -> list[int]:
        sampler = Sampler(Options(seed=seed), 1000)
        return [sampler.sample(np.zeros(1000, np.float32))[0] for _ in range(8)]

    assert sample_tokens(0) == sample_tokens(0) != sample_tokens(1)
    assert sample_tokens(None) != sample_tokens(None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 5e-324}, [0, 0, 1]),
        ({"temperature": 1e308, "logit_bias": {1: -math.inf}}, [0.5, 0, 0.5]),
        ({"logit_bias": {0: 1e308}, "top_p": 0.5}, [1, 0, 0]),
        ({"repetition_penalty": 5e-324}, [0, 1, 0]),
        ({"logit_bias": {0: -1e308, 1: -math.inf, 2: -math.inf}, "top_k": 2}, [1, 0, 0]),
    ],
)
def test_extreme_options_give_the_limiting_distribution(options: dict[str, Any], expected: list[float]) -> None:
    assert compute_probabilities(Sampler(Options(**options), 3, [1]), to_float32([-1, 2, 3])).tolist() == expected


@pytest.mark.parametrize("alternatives", [0, 2])
def test_logprobs_ignore_sampling_options(alternatives: int) -> None:
    options = Options(temperature=0.1, logit_bias={0: 100}, logprobs=alternatives)
    token, logprob = Sampler(options, 3).sample(np.log(to_float32([0.2, 0.3, 0.5])) + 7)
    assert logprob is not None
    assert token == logprob.token == 0
    assert math.exp(logprob.logprob) == pytest.approx(0.2, rel=1e-5)
    assert [alternative.token for alternative in logprob.alternatives] == [2, 1][:alternatives]
    probabilities = [math.exp(alternative.logprob) for alternative in logprob.alternatives]
    assert probabilities == pytest.approx([0.5, 0.3][:alternatives], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {2: 1}}, "id 2, outside"),
        ({"logit_bias": {0: -math.inf, 1: -math.inf}}, "bans all 2"),
        ({"logprobs": 3}, "at most 2"),
    ],
)
def test_options_are_validated_against_the_vocabulary(options: dict[str, Any], message: str) -> None:
    with pytest.raises(InputError, match=message):
        Sampler(Options(**options), 2)
