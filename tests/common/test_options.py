"""Option validation, checkpoint defaults and name suggestions."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer import CheckpointError, Error, InputError, InputTypeError, UnsupportedError, run
from edgeinfer.common.options import (
    OPTION_TYPES,
    PROMPT_OPTIONS,
    Options,
    resolve_options,
    suggest_name,
    validate_options,
)
from support import tiny

CHECKPOINT_DEFAULTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


@pytest.mark.parametrize(
    ("config", "options", "temperature"),
    [
        ({}, {}, 0),
        ({"temperature": 0.7}, {}, 0),
        ({"temperature": 0.7, "do_sample": False}, {"top_k": 5}, 0),
        ({"do_sample": True}, {}, 1),
        ({"temperature": 0.7, "do_sample": True}, {"temperature": None}, 0.7),
        ({"temperature": 0.7, "do_sample": True}, {"temperature": 0}, 0),
        ({"do_sample": False}, {"temperature": 0.2}, 0.2),
    ],
)
def test_default_temperature_follows_do_sample(
    config: dict[str, Any], options: dict[str, Any], temperature: float
) -> None:
    assert resolve_options(options, config.get).temperature == temperature


def test_call_options_override_checkpoint_defaults_individually() -> None:
    actual = resolve_options({"top_k": 0, "seed": 3}, {**CHECKPOINT_DEFAULTS, "do_sample": True}.get)
    assert actual == Options(temperature=0.7, top_k=0, top_p=0.8, repetition_penalty=1.05, seed=3)


def test_top_k_defaults_to_that_of_transformers() -> None:
    assert resolve_options({"temperature": 1}, {}.get).top_k == resolve_options({}, {"do_sample": True}.get).top_k == 50
    assert resolve_options({}, {"do_sample": True, "top_k": 0}.get).top_k == 0


def test_unsupported_checkpoint_settings_raise_unless_disabled() -> None:
    disabled_settings = {"num_beams": 1, "no_repeat_ngram_size": 0, "suppress_tokens": [], "typical_p": 0.5}
    assert resolve_options({}, disabled_settings.get) == resolve_options({}, {}.get)
    with pytest.raises(UnsupportedError, match=r"typical_p to 0\.5"):
        resolve_options({"temperature": 1}, disabled_settings.get)
    forced = dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), 0)
    for name, value in {"num_beams": 4, "bad_words_ids": [[0]], "watermarking_config": {}, **forced}.items():
        with pytest.raises(UnsupportedError, match=name):
            resolve_options({}, {name: value}.get)
    with pytest.raises(CheckpointError, match="do_sample is 'false'"):
        resolve_options({}, {"do_sample": "false"}.get)


def test_an_invalid_default_names_the_file_and_can_be_overridden() -> None:
    with pytest.raises(CheckpointError, match=r"generation_config\.json, top_p .* not 7"):
        resolve_options({}, {"top_p": 7}.get)
    assert resolve_options({"top_p": 0.5}, {"top_p": 7}.get).top_p == 0.5


@pytest.mark.parametrize("setting", [{"top_p": 7}, {"do_sample": "no"}, {"num_beams": 4}])
def test_an_invalid_default_from_config_json_names_that_file(setting: dict[str, Any], tmp_path: Path) -> None:
    (tiny.write_checkpoint(tmp_path, tiny.LLAMA | setting) / "generation_config.json").unlink(missing_ok=True)
    with pytest.raises(Error, match=re.escape(str(tmp_path / "config.json"))):
        run([1], tmp_path)


def test_values_are_normalized() -> None:
    actual = validate_options(
        {"top_k": np.int8(3), "top_p": np.float32(0.5), "stop": "ab", "logit_bias": {"7": 1, 8: -math.inf}}
    )
    assert actual == {"top_k": 3, "top_p": 0.5, "stop": ("ab",), "logit_bias": {7: 1, 8: -math.inf}}
    assert (type(actual["top_k"]), type(actual["top_p"])) == (int, float)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_new_tokens", 0, InputError),
        ("max_new_tokens", 2.0, InputTypeError),
        ("max_new_tokens", True, InputTypeError),
        ("temperature", -0.1, InputError),
        ("temperature", math.nan, InputError),
        ("temperature", math.inf, InputError),
        ("temperature", "0.5", InputTypeError),
        ("top_k", -2, InputError),
        ("top_p", 1.1, InputError),
        ("min_p", -0.1, InputError),
        ("repetition_penalty", 0, InputError),
        ("presence_penalty", -math.inf, InputError),
        ("logit_bias", {-1: 1}, InputError),
        ("logit_bias", {"the": 1}, InputError),
        ("logit_bias", {1: math.inf}, InputError),
        ("logit_bias", [1], InputTypeError),
        ("stop", ["a", ""], InputError),
        ("stop", [2], InputTypeError),
        ("logprobs", True, InputTypeError),
        ("speculate", "no", InputTypeError),
        ("tools", ["f"], InputTypeError),
        ("seed", -2, InputError),
        ("max_time", -1, InputError),
        ("suppress_tokens", [-1], InputError),
        ("suppress_tokens", 3, InputTypeError),
        ("attention_mask", [0, 2], InputError),
        ("attention_mask", [[[1]]], InputTypeError),
        ("cache_salt", 7, InputTypeError),
    ],
)
def test_errors_name_the_option_and_value(name: str, value: object, error: type[Error]) -> None:
    with pytest.raises(error, match=f"^{name} must be") as error_info:
        validate_options({name: value})
    assert str(error_info.value).endswith(repr(value))


def test_an_unknown_option_gets_a_suggestion() -> None:
    with pytest.raises(InputTypeError, match=r"'max_tokens' .* max_new_tokens\?"):
        validate_options({"max_tokens": None})
    with pytest.raises(InputTypeError, match="it takes chat, tools"):
        validate_options({"seed": 1}, PROMPT_OPTIONS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            ("temprature", "temperature"),
            ("temp", "temperature"),
            ("topK", "top_k"),
            ("max-new-token", "max_new_tokens"),
        ),
        *(("min_tokens", "min_new_tokens"), ("repeat_penalty", "repetition_penalty"), ("sede", "seed")),
        *(("max_length", None), ("min_pixels", None), ("disable_thinking", None), ("add_special_tokens", None)),
        *(("length_penalty", None), ("top_n", None), ("eos", None), ("no_cache_prompt", None), ("", None)),
        *(("/set", None), ("unlock_door", None), ("turn_off", None), ("delete", None), ("decrease_heat", None)),
    ],
)
def test_suggestions_are_spelling_fixes_and_never_opposites(name: str, expected: str | None) -> None:
    known_names = [*OPTION_TYPES, "/reset", "lock_door", "turn_on", "delete_all", "increase_heat"]
    assert suggest_name(name, known_names) == (expected and f"did you mean {expected}?")


def test_minus_one_disables_top_k_and_seed() -> None:
    assert (
        resolve_options({"top_k": -1, "seed": -1}, {}.get)
        == resolve_options({}, {"top_k": -1}.get)
        == resolve_options({"top_k": 0}, {}.get)
    )


def test_suppression_settings_come_from_the_checkpoint_unless_given() -> None:
    config = {"suppress_tokens": [3], "begin_suppress_tokens": [4], "min_length": 5, "no_repeat_ngram_size": 2}
    options = resolve_options({}, config.get)
    assert (options.suppress_tokens, options.begin_suppress_tokens) == ((3,), (4,))
    assert (options.min_length, options.no_repeat_ngram_size) == (5, 2)
    assert resolve_options({"suppress_tokens": []}, config.get).suppress_tokens == ()


scalars = st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([10**400, np.eye(2), object()])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(list(OPTION_TYPES)),
    scalars | st.lists(scalars) | st.dictionaries(st.integers() | st.text(), scalars),
)
def test_any_value_is_normalized_or_rejected_in_one_line(name: str, value: object) -> None:
    try:
        normalized = validate_options({name: value})
    except Error as error:
        assert str(error).startswith(name) and len(str(error).splitlines()) == 1
    else:
        assert validate_options(normalized) == normalized
