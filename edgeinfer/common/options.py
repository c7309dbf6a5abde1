"""The single definition of every generation option: its default, its validation and its command-line type."""

import difflib
import json
import math
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from edgeinfer.common.errors import CheckpointError, Error, InputError, InputTypeError, UnsupportedError

_DEFAULT_TOP_K = 50  # transformers' default, which checkpoints therefore omit
_MIN_WORD_SIMILARITY = 0.75

AttentionMask = tuple[tuple[bool, ...], ...]  # one row per prompt


class OptionType(NamedTuple):
    """The values that an option accepts."""

    flag_type: type  # selects the kind of command-line flag
    description: str  # completes the sentence "<option> must be ..."
    normalize: Callable[[Any], Any]  # returns the canonical value, or raises TypeError or ValueError


class _SingleString(str):
    """The `flag_type` of an option that takes one string. The `form` `str` means a repeatable flag."""


def _require_type(value: Any, *types: type) -> Any:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise TypeError
    return value


def _require_range(value: float, minimum: float, maximum: float) -> float:
    if not minimum <= value <= maximum:  # NaN fails too
        raise ValueError
    return value


def _make_integer_type(minimum: int) -> OptionType:
    def normalize(value: Any) -> float:
        return _require_range(int(_require_type(value, Integral)), minimum, math.inf)

    return OptionType(int, f"an integer of {minimum} or more", normalize)


def _make_float_type(
    description: str, minimum: float = -sys.float_info.max, maximum: float = sys.float_info.max
) -> OptionType:
    def normalize(value: Any) -> float:
        return _require_range(float(_require_type(value, Real)), minimum, maximum)

    return OptionType(float, description, normalize)


def _convert_to_lists(value: Any) -> Any:
    """Converts a NumPy array or torch tensor to nested lists. Other values pass unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize_stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else _require_type(value, list, tuple)
    normalized = tuple(_require_type(string, str) for string in strings)
    if "" in normalized:
        raise ValueError
    return normalized


def _normalize_logit_bias(value: Any) -> dict[int, float]:
    normalize_bias = _make_float_type("a bias", -math.inf).normalize
    biases = {}
    for key, bias in _require_type(value, Mapping).items():
        token_id = _NON_NEGATIVE_INTEGER.normalize(int(key) if isinstance(key, str) else key)  # JSON keys are strings
        biases[token_id] = normalize_bias(bias)
    return biases


def _normalize_token_ids(value: Any) -> tuple[int, ...]:
    token_ids = _require_type(_convert_to_lists(value), list, tuple, set, frozenset, range)
    return tuple(map(_NON_NEGATIVE_INTEGER.normalize, token_ids))


def _normalize_attention_mask(value: Any) -> AttentionMask:
    rows = [_convert_to_lists(row) for row in _require_type(_convert_to_lists(value), list, tuple)]
    if not rows or not isinstance(rows[0], list | tuple):
        rows = [rows]
    mask = []
    for row in rows:
        flags = [_require_type(_convert_to_lists(flag), bool, int, float) for flag in _require_type(row, list, tuple)]
        if not set(flags) <= {0, 1}:
            raise ValueError
        mask.append(tuple(map(bool, flags)))
    return tuple(mask)


def _normalize_string(value: Any) -> str:
    _require_type(value, str).encode()  # rejects lone surrogates
    return str(value)


def _normalize_tools(value: Any) -> list[dict[str, Any]]:
    tools = [dict(_require_type(tool, Mapping)) for tool in _require_type(value, list, tuple)]
    json.dumps(tools)  # templates serialize them
    return tools


def _normalize_tool_choice(value: Any) -> str | dict[str, Any]:
    match _require_type(value, str, Mapping):
        case "auto" | "none" | "required":
            return str(value)
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return {"type": "function", "function": {"name": str(name)}}
    raise ValueError


def _normalize_schema(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(json.dumps(dict(_require_type(value, Mapping)), allow_nan=False))
    return schema


def _normalize_template_variables(value: Any) -> dict[str, Any]:
    variables = {_require_type(name, str): item for name, item in _require_type(value, Mapping).items()}
    json.dumps(variables)  # templates serialize them
    if variables.keys() & {"messages", "tools"}:
        raise ValueError
    return variables


_BOOLEAN = OptionType(bool, "True or False", lambda value: _require_type(value, bool))
_POSITIVE_INTEGER = _make_integer_type(1)
_NON_NEGATIVE_INTEGER = _make_integer_type(0)
_FINITE_FLOAT = _make_float_type("a finite number")
_NON_NEGATIVE_FLOAT = _make_float_type("a finite number of 0 or more", 0)
_PROBABILITY = _make_float_type("a number from 0 to 1", 0, 1)
_TOKEN_IDS = OptionType(list, "a list of token ids", _normalize_token_ids)


def _option(default: Any, option_type: OptionType, summary: str) -> Any:
    return field(default_factory=lambda: default, metadata={"kind": option_type, "summary": summary})


@dataclass(frozen=True, slots=True)
class Options:
    """The validated options of one call. `resolve_options` builds them from the caller's keyword arguments."""

    max_new_tokens: int | None = _option(
        None, _POSITIVE_INTEGER, "Maximum tokens to generate. Default: until a stop token or the end of the context."
    )
    min_new_tokens: int | None = _option(
        None, _NON_NEGATIVE_INTEGER, "Suppress stop tokens until this many tokens are generated."
    )
    min_length: int = _option(
        0, _NON_NEGATIVE_INTEGER, "Like min_new_tokens, which overrides it, but counts the prompt too."
    )
    max_time: float | None = _option(None, _NON_NEGATIVE_FLOAT, "End generation this many seconds after the call.")
    temperature: float = _option(1.0, _NON_NEGATIVE_FLOAT, "0 is greedy; above 0 samples.")
    top_k: int = _option(
        0,
        _make_integer_type(-1),
        f"Keep this many of the likeliest tokens; 0 or -1 keeps all. Default: {_DEFAULT_TOP_K}.",
    )
    top_p: float = _option(1.0, _PROBABILITY, "Keep the smallest set of tokens with this cumulative probability.")
    min_p: float = _option(0.0, _PROBABILITY, "Drop tokens below this fraction of the highest probability.")
    repetition_penalty: float = _option(
        1.0,
        _make_float_type("a finite number above 0", math.ulp(0)),
        "Above 1 penalizes the tokens of the prompt and output.",
    )
    presence_penalty: float = _option(0.0, _FINITE_FLOAT, "Subtracted from the logit of each token in the output.")
    frequency_penalty: float = _option(0.0, _FINITE_FLOAT, "Subtracted from a logit per occurrence in the output.")
    logit_bias: Mapping[int, float] = _option(
        {},
        OptionType(dict, "a mapping from token ids to numbers (-inf bans)", _normalize_logit_bias),
        "Added to logits, by token id.",
    )
    suppress_tokens: tuple[int, ...] = _option((), _TOKEN_IDS, "Token ids that are never generated.")
    begin_suppress_tokens: tuple[int, ...] = _option((), _TOKEN_IDS, "Token ids that cannot be the first new token.")
    no_repeat_ngram_size: int = _option(
        0, _NON_NEGATIVE_INTEGER, "Never repeat an n-gram of this many tokens; 0 disables it."
    )
    seed: int | None = _option(None, _make_integer_type(-1), "Makes sampling reproducible; -1 picks a random seed.")
    stop: tuple[str, ...] = _option(
        (),
        OptionType(str, "a non-empty string or a list of them", _normalize_stop_strings),
        "End the output before this text.",
    )
    ignore_eos: bool = _option(False, _BOOLEAN, "Continue past the checkpoint's stop tokens.")
    logprobs: int | None = _option(
        None, _NON_NEGATIVE_INTEGER, "Report log-probabilities, with this many alternatives."
    )
    skip_special_tokens: bool = _option(True, _BOOLEAN, "Omit special tokens from the text. Default: on.")
    chat: bool = _option(True, _BOOLEAN, "Apply the chat template to a string prompt. Default: on.")
    continue_final_message: bool | str = _option(
        False,
        OptionType(bool, "True, False or the name of a message field", lambda value: _require_type(value, bool, str)),
        "Leave the last message open, so that the output continues it.",
    )
    attention_mask: tuple[tuple[bool, ...], ...] | None = _option(
        None,
        OptionType(list, "an array of 0 and 1 with the shape (n,) or (batch, n)", _normalize_attention_mask),
        "For token ids or embeddings: positions with 0 are padding, and are dropped.",
    )
    tools: Sequence[Mapping[str, Any]] = _option(
        (), OptionType(list, "a list of JSON tool descriptions", _normalize_tools), "Functions that the model may call."
    )
    tool_choice: str | Mapping[str, Any] = _option(
        "auto",
        OptionType(_SingleString, '"auto", "none", "required" or a function of tools', _normalize_tool_choice),
        "auto (the default), none, required, or the name of the tool to call.",
    )
    parallel_tool_calls: bool = _option(True, _BOOLEAN, "Allow more than one tool call in a completion. Default: on.")
    schema: Mapping[str, Any] | None = _option(
        None,
        OptionType(dict, "a JSON schema, as a mapping", _normalize_schema),
        "A JSON schema that the output must match.",
    )
    enable_thinking: bool | None = _option(
        None, _BOOLEAN, "Let a reasoning model think before it responds. Default: the chat template's."
    )
    chat_template_kwargs: Mapping[str, Any] = _option(
        {},
        OptionType(
            dict, "a mapping from names, other than messages and tools, to JSON values", _normalize_template_variables
        ),
        "Variables for the chat template.",
    )
    speculate: bool = _option(
        True, _BOOLEAN, "Use speculative decoding, which leaves the output the same. Default: on."
    )
    split_images: bool = _option(True, _BOOLEAN, "Split large images into tiles, if the model does so. Default: on.")
    max_pixels: int | None = _option(None, _POSITIVE_INTEGER, "Scale each image down to about this many pixels.")
    cache_salt: str | None = _option(
        None,
        OptionType(_SingleString, "a string", _normalize_string),
        "Share cached prompts only with calls that have the same salt.",
    )
    cache_prompt: bool = _option(True, _BOOLEAN, "Use the prefix cache for this prompt. Default: on.")


OPTION_TYPES: dict[str, OptionType] = {option.name: option.metadata["kind"] for option in fields(Options)}
# The options of calls that process a prompt without generating.
PROMPT_OPTIONS = (
    *("chat", "tools", "tool_choice", "enable_thinking", "chat_template_kwargs", "continue_final_message"),
    *("attention_mask", "split_images", "max_pixels", "cache_salt", "cache_prompt"),
)
# The options whose defaults come from the checkpoint.
_CHECKPOINT_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("min_new_tokens", "min_length", "suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size"),
)
# Settings of transformers' `generate` that would change the output, each with the value that disables it.
_UNSUPPORTED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "stop_strings", "watermarking_config")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
_UNSUPPORTED_SAMPLING_SETTINGS: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def validate_options(options: Mapping[str, Any], allowed: Collection[str] = OPTION_TYPES.keys()) -> dict[str, Any]:
    """Validates `options` and returns their normalized values, without those that are None."""
    for name in options:
        if name not in allowed:
            hint = suggest_name(name, allowed) or f"it takes {', '.join(allowed)}"
            raise InputTypeError(f"{name!r} is not an option of this call", hint=hint)
    return {name: _normalize_option(name, value) for name, value in options.items() if value is not None}


def resolve_options(
    options: Mapping[str, Any], get_default: Callable[[str, Any], Any], origin: str = "generation_config.json"
) -> Options:
    """Merges `options` over the checkpoint's defaults, which `get_default(key, fallback)` reads from `origin`."""
    values = validate_options(options)
    do_sample = get_default("do_sample", None)
    if do_sample not in (True, False, None):
        raise CheckpointError(f"in {origin}, do_sample is {format_value(do_sample)}", hint="set it to true or false")
    if not do_sample:
        values.setdefault("temperature", 0.0)
    for name in _CHECKPOINT_OPTIONS:
        default = get_default(name, None)
        if name not in values and default is not None:
            try:
                values[name] = _normalize_option(name, default)
            except Error as error:
                raise CheckpointError(f"in {origin}, {error}", hint=f"correct it or pass {name}") from None
    values["top_k"] = max(values.get("top_k", _DEFAULT_TOP_K), 0)
    if values.get("seed") == -1:
        del values["seed"]
    resolved = Options(**values)

    unsupported = _UNSUPPORTED_SETTINGS | (_UNSUPPORTED_SAMPLING_SETTINGS if resolved.temperature else {})
    for name, disabled_value in unsupported.items():
        value = get_default(name, None)
        if value not in (None, [], disabled_value):
            raise UnsupportedError(
                f"{origin} sets {name} to {format_value(value)}, which is not supported",
                hint="remove it from the file to generate without it",
            )
    return resolved


def _normalize_option(name: str, value: Any) -> Any:
    try:
        return OPTION_TYPES[name].normalize(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        error_type = InputTypeError if isinstance(error, TypeError) else InputError
        raise error_type(f"{name} must be {OPTION_TYPES[name].description}, not {format_value(value)}") from None


def suggest_name(name: str, known_names: Collection[str]) -> str | None:
    """Returns a "did you mean" hint if `name` is a misspelling or abbreviation of one of `known_names`.

    Names are compared word by word, since overall similarity favors opposites: `max_length` and `min_length`,
    `unlock_door` and `lock_door`.
    """
    candidates = [known for known in known_names if _is_misspelled_name(name, known)]
    best = difflib.get_close_matches(name, candidates, n=1, cutoff=0)
    return f"did you mean {best[0]}?" if best else None


def _is_misspelled_name(name: str, known_name: str) -> bool:
    if len(name) > 2 * len(known_name):
        return False
    words, known_words = _split_words(name), _split_words(known_name)
    if "".join(words) == "".join(known_words):
        return True
    if len(words) == 2 and len(known_words) == 3:  # an omitted middle word, as in max_tokens
        del known_words[1]
    return len(words) == len(known_words) and all(map(_is_misspelled_word, words, known_words))


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word]


def _is_misspelled_word(word: str, known_word: str) -> bool:
    # Negating prefixes (un-, dis-, re-, ex-) change the first letter, and typing errors rarely do.
    if word[0] != known_word[0]:
        return False
    is_abbreviation = word[:4] == known_word[:4] or (len(word) >= 3 and known_word.startswith(word))
    is_transposition = sorted(word) == sorted(known_word)
    similarity = difflib.SequenceMatcher(None, word, known_word).ratio()
    return is_abbreviation or is_transposition or similarity >= _MIN_WORD_SIMILARITY


def format_value(value: object) -> str:
    """Returns a repr of `value` that is short enough for a one-line message."""
    return " ".join(reprlib.repr(value).splitlines())
