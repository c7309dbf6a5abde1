"""Completions constrained by a JSON schema."""

import calendar
import gc
import json
import math
import socket
import sys
import weakref
from collections import Counter

import numpy as np
import pytest

import edgeinfer
from edgeinfer import InputError, UnsupportedError
from edgeinfer.structured import grammar, schemas
from support.fake_generation import SIZE, THINK_TOKENS, FakeGenerator, make_tokenizer
from support.vocabulary_formats import VOCABULARY_LOADERS

pytest.importorskip("llguidance")
validate = pytest.importorskip("jsonschema").validate

COLOR = {"enum": ["red", "grün", "蓝", "<|im_end|>"]}
RECORD = {
    "type": "object",
    "properties": {
        "color": {"$ref": "#/$defs/color"},
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "age": {"type": "integer", "minimum": 7, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
        "flags": {"type": "array", "items": {"type": ["boolean", "null"]}, "maxItems": 3},
    },
    "required": ["color", "name", "age"],
    "additionalProperties": False,
    "$defs": {"color": COLOR},
}


@pytest.fixture
def generator(tmp_path):
    return FakeGenerator(make_tokenizer(tmp_path))


def test_finished_completion_validates_and_truncated_one_reports_length(tiny_llama):
    reasons = Counter()
    with edgeinfer.load(tiny_llama, threads=1) as model:
        for seed in range(100):
            result = model.generate("Hi", schema=RECORD, temperature=1, seed=seed, max_new_tokens=75)
            reasons[result.finish_reason] += 1
            if result.finish_reason == "stop":
                validate(json.loads(result.text), RECORD)
            else:
                assert len(result.tokens) == 75
                with pytest.raises(json.JSONDecodeError):
                    json.loads(result.text)
    assert min(reasons["stop"], reasons["length"]) >= 10


@pytest.mark.parametrize("tokenizer_format", VOCABULARY_LOADERS)
@pytest.mark.parametrize("schema", [RECORD, {"type": "object"}, {"type": "number"}], ids=["record", "object", "number"])
def test_schema_is_enforced_with_every_tokenizer_format(tmp_path, tokenizer_format, schema):
    generator = FakeGenerator(VOCABULARY_LOADERS[tokenizer_format](tmp_path))
    results = [generator.generate_random(seed, schema=schema) for seed in range(6)]
    finished = [result for result in results if result.finish_reason == "stop"]
    assert len(finished) >= 3
    for result in finished:
        validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_eos": True},
        {"skip_special_tokens": False},
        {"temperature": 0},
        {"top_k": 0, "top_p": 0.5, "min_p": 0.1},
        {"repetition_penalty": 5, "frequency_penalty": 1e30, "presence_penalty": -3},
        {"logit_bias": {0: 1e30, SIZE - 1: 1e30, 4 + ord("r"): -1e30, 4 + ord("x"): -math.inf}},
    ],
    ids=str,
)
def test_sampling_options_do_not_violate_the_schema(generator, options):
    for seed in range(5):
        result = generator.generate_random(seed, schema=RECORD, **options)
        assert result.finish_reason == "stop"
        validate(json.loads(result.text), RECORD)


def test_stop_string_truncates_the_completion(generator):
    result = generator.generate_random(0, schema=RECORD, stop="}")
    assert result.finish_reason == "length"
    validate(json.loads(result.text + "}"), RECORD)


def test_completion_ends_without_a_stop_token(tmp_path):
    generator = FakeGenerator(make_tokenizer(tmp_path), stops=False)
    for schema in (RECORD, {"type": "integer"}):
        result = generator.generate_random(1, schema=schema)
        assert result.finish_reason == "stop"
        validate(json.loads(result.text), schema)


def test_request_fails_when_logit_bias_bans_every_allowed_token(generator):
    with pytest.raises(InputError, match="logit_bias"):
        generator.generate_random(0, schema=RECORD, logit_bias={generator.ids("{")[0]: -math.inf})


def test_whitespace_layout_is_fixed(generator):
    spaces = {generator.ids(space)[0]: 100 for space in " \n\t\r"}
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    schema["x-guidance"] = {"whitespace_flexible": True}
    assert generator.generate_random(0, schema=schema, logit_bias=spaces).text == "[1, 1]"


def test_sampling_follows_the_model_distribution_over_allowed_tokens(generator):
    logits = np.full(SIZE, 9, np.float32)
    digits = generator.ids("1 2 3")[::2]
    logits[digits] = np.log([0.5, 0.3, 0.2])
    options = {"schema": {"enum": [1, 2, 3]}, "temperature": 1, "top_k": 2, "logprobs": 0}
    chunks = [generator.start(seed=seed, **options).step(logits.copy()) for seed in range(300)]
    counts = Counter(chunk.text for chunk in chunks)
    assert counts.keys() == {"1", "2"} and abs(counts["1"] - 187.5) < 34  # four standard deviations
    unmasked = logits[chunks[0].tokens[0]] - np.log(np.exp(logits).sum())
    assert chunks[0].logprobs[0].logprob == pytest.approx(unmasked, abs=1e-4)


def test_top_k_pruning_is_disabled_and_forced_tokens_are_sampled(generator):
    assert (generator.start().sampler.required_top_k, generator.start().get_forced_tokens()) == (1, [])
    generation = generator.start(schema=RECORD)
    forced = generation.get_forced_tokens()
    assert forced == generator.ids('{"color": "')
    for token in forced:
        assert generation.sampler.required_top_k == 0
        assert generation.step(np.zeros(SIZE, np.float32)).tokens == [token]
    assert generation.get_forced_tokens() == []


@pytest.mark.parametrize("tag_kind", ["special", "added", "text"])
@pytest.mark.parametrize("is_open_in_prompt", [True, False])
def test_schema_constrains_the_text_after_reasoning(tmp_path, tag_kind, is_open_in_prompt):
    added = () if tag_kind == "text" else THINK_TOKENS
    generator = FakeGenerator(
        make_tokenizer(tmp_path, "{{ messages[0].content }}<think>", added, tag_kind == "special")
    )
    prompt, prefix = ("<think>\n", "") if is_open_in_prompt else ("Hi", "<think>")
    for seed in range(3):
        result = generator.generate_random(seed, prefix + "Not {JSON} é\n</think>\n\n", prompt=prompt, schema=RECORD)
        assert (result.reasoning, result.finish_reason) == ("Not {JSON} é", "stop")
        validate(json.loads(result.text), RECORD)
    max_new_tokens = len(generator.ids(prefix)) + 3
    truncated = generator.generate_scripted(prefix + "Hm", prompt=prompt, schema=RECORD, max_new_tokens=max_new_tokens)
    assert truncated.finish_reason == "length"
    closed = generator.generate_random(0, "<think>", prompt="<think>\n\n</think>\n\n", schema=RECORD)
    assert closed.reasoning == "" and closed.text.startswith('{"color"')


def compile_predicate(generator, schema):
    """Returns a function that tests whether the grammar of `schema` accepts a value."""
    matcher = generator.start(schema={"prefixItems": [schema], "type": "array"})._parser.matcher
    return lambda value: matcher.fork_after(f"[{json.dumps(value)},") is not None


@pytest.mark.parametrize("json_type", ["integer", "number"])
@pytest.mark.parametrize("sign", [1, -1])
def test_large_bounds_are_rounded_inward_within_a_small_margin(generator, json_type, sign):
    for bound in (2**53, 2**53 + 1, 2**53 + 3, 10**17, 1234567890123456789, 2**62, 2**62 + 513, 2**63 - 1):
        margin = bound // 10**8
        bound *= sign
        for key, exclusive, outward in (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1)):
            if abs(bound) > 2**63 - 2 and outward != sign:
                continue
            for rule, outside in (
                ({key: bound}, bound + outward),
                ({exclusive: bound}, bound),
                ({key: bound, exclusive: True}, bound),
            ):
                is_allowed = compile_predicate(generator, {"type": json_type} | rule)
                assert not is_allowed(outside) and is_allowed(bound - outward * margin), rule


@pytest.mark.parametrize(
    ("json_type", "limit"), [("integer", 2**63), ("integer", 10**400), ("number", sys.float_info.max)]
)
def test_bounds_that_span_a_numeric_type_are_accepted(generator, json_type, limit):
    is_allowed = compile_predicate(generator, {"type": json_type, "minimum": -limit, "maximum": limit - 1})
    assert all(map(is_allowed, (0, -7, 1234567890123456789, -1234567890123456789)))


def test_dates_follow_the_calendar(generator):
    is_date, is_date_time, is_time = (
        compile_predicate(generator, {"format": name}) for name in ("date", "date-time", "time")
    )
    days = [(year, 2, 29) for year in (*range(1890, 2110), *range(100, 10**4, 100), 4)]
    days += [(year, month, day) for year in (0, 1, 2023, 2024) for month in range(1, 13) for day in range(1, 32)]
    for year, month, day in days:
        text = f"{year:04}-{month:02}-{day:02}"
        is_valid = year > 0 and day <= calendar.monthrange(year, month)[1]
        assert is_date(text) == is_date_time(f"{text}T23:59:59Z") == is_valid, text
    assert is_time("12:00:59.5+01:00") and not is_time("12:00:60Z") and not is_date_time("2024-01-01T12:00:60Z")
    is_allowed = compile_predicate(generator, {"format": "date", "pattern": "9$", "allOf": [{"pattern": "^2"}]})
    assert list(map(is_allowed, ("2024-02-29", "2023-02-29", "2024-02-28", "1996-02-29"))) == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"enum": [1, 1234567890123456789]}, "1234567890123456789.*a string"),
        ({"properties": {"default": {"const": {"a": [-(2**53) - 1]}}}}, "-9007199254740993.*a string"),
        ({"$ref": "#/parts/a~1b/0", "parts": {"a/b": [{"const": 2**64}]}}, "18446744073709551616"),
        ({"minimum": 2**53 + 1, "maximum": 2**53 + 1}, "maximum 9007199254740993.*widen"),
        ({"minimum": 2**64}, "minimum 18446744073709551616"),
        ({"additionalProperties": {"const": 1}, "minProperties": 2, "maxProperties": 2}, "minProperties 2.*required"),
        ({"items": {"required": ["a", "a"], "minProperties": 3}}, "minProperties 3"),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False, "minProperties": 2}, "minProperties 2"),
        ({"name": "x", "description": "An x", "schema": RECORD}, "'schema'.*inner schema"),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": RECORD}}, "'json_schema'.*inner schema"),
        ({"city": "Paris"}, "'city'.*properties"),
        ({"title": "string", "year": "integer"}, "'year'.*properties"),
        ({"items": {"city": {"type": "string"}}}, "'city'.*properties"),
    ],
)
def test_schema_that_would_be_enforced_incorrectly_is_rejected(generator, schema, message):
    with pytest.raises((InputError, UnsupportedError), match=f"^schema .*{message}"):
        generator.start(schema=schema)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "Any", "default": {"const": 2**60}, "owner": "me"},
        {"x-kind": "string"},
        {"type": "integer", "name": "x", "schema": {"type": "null"}},
        {"enum": [2**53, -(2**53)]},
        {"const": {"format": "date", "minProperties": 5}},
        {"type": "object", "properties": {"schema": {"const": 1}, "city": {"nullable": True}}, "required": ["schema"]},
        {"type": "object", "required": ["a"], "additionalProperties": {"const": 1}, "minProperties": 2},
    ],
    ids=str,
)
def test_valid_schema_that_resembles_a_rejected_one_is_enforced(generator, schema):
    validate(json.loads(generator.generate_random(1, schema=schema, max_new_tokens=2000).text), schema)


def make_nested_schema(depth):
    return {"type": "array", "items": make_nested_schema(depth - 1)} if depth > 1 else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"properties": []}, "properties"),
        (make_nested_schema(schemas.MAX_DEPTH + 1), "64 levels"),
        ({"const": "x" * schemas.MAX_BYTES}, "limit of 131072"),
        ({"const": "x" * 5000}, "4096 consecutive bytes"),
        ({"properties": dict.fromkeys(map(str, range(401)), True)}, "401 properties"),
        ({"$ref": "#"}, "allows no value"),
    ],
)
def test_invalid_schema_is_rejected_before_generation(generator, schema, cause):
    with pytest.raises(InputError, match=f"^schema .*{cause}") as error_info:
        generator.start(schema=schema)
    assert len(str(error_info.value).splitlines()) == 1
    generator.start(schema=make_nested_schema(schemas.MAX_DEPTH))


@pytest.mark.parametrize("depth", [0, 50])
def test_long_reference_chain_compiles_or_is_rejected(generator, depth):
    def make_chain(length):
        definitions = {str(length): {"type": "null"}}
        for index in range(length):
            definitions[str(index)] = {"$ref": f"#/$defs/{index + 1}"}
            for _ in range(depth + 1):
                definitions[str(index)] = {"items": definitions[str(index)]}
        return {"$ref": "#/$defs/0", "$defs": definitions}

    longest = (schemas.MAX_REFERENCE_DEPTH - 1) // (depth + 4)
    generator.start(schema=make_chain(longest))
    with pytest.raises(InputError, match="limit of 1000"):
        generator.start(schema=make_chain(longest + 1))


def test_remote_reference_is_never_fetched(generator):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        with pytest.raises(UnsupportedError, match="never fetched"):
            generator.start(schema={"items": {"$ref": address}})
        generator.start(schema={"$id": address, "$schema": "https://json-schema.org/draft/2020-12/schema"} | RECORD)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_schema_needs_llguidance_but_tool_parsing_does_not(generator, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(UnsupportedError, match="pip install llguidance"):
        generator.start(schema=RECORD)
    assert (
        generator.generate_scripted('{"name": "f", "arguments": {}}', tools=[{"name": "f"}]).tool_calls[0].name == "f"
    )


def test_vocabulary_is_built_lazily_and_freed_with_its_tokenizer(tmp_path):
    generator = FakeGenerator(make_tokenizer(tmp_path))
    generator.generate_scripted("Hi")
    assert generator.tokenizer not in grammar._VOCABULARIES
    generator.start(schema=RECORD)
    vocabulary = weakref.ref(grammar._VOCABULARIES[generator.tokenizer])
    generator.start(schema=COLOR)
    assert grammar._VOCABULARIES[generator.tokenizer] is vocabulary()
    del generator
    gc.collect()
    assert vocabulary() is None
