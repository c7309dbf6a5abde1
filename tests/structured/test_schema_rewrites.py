"""Schemas as zod and Pydantic write them."""

import base64
import itertools
import json
import re

import pytest

from edgeinfer import InputError
from edgeinfer.structured.schema_rewrites import narrow_schema

BOOLEAN = {"type": "boolean"}
EMAIL_PATTERN = r"^(?!\.)(?!.*\.\.)[a-z.]{1,6}@[a-z]{1,3}\.[a-z]{2}$"


def make_map(property_names):
    return {"type": "object", "propertyNames": property_names, "additionalProperties": BOOLEAN, "minProperties": 1}


def make_variant(kind, **properties):
    tag = {"type": "string", "const": kind, "default": kind}
    return {"type": "object", "properties": {"kind": tag, **properties}, "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        make_map({"type": "string"}),
        make_map({"type": "string", "enum": ["a", "b"]}),
        make_map({"type": "string", "pattern": "^x[0-9]$"}),
        make_map({"minLength": 2, "maxLength": 3}),
        make_map({"$ref": "#/$defs/key"}) | {"$defs": {"key": {"enum": ["a"], "title": "Key", "type": "string"}}},
        {"type": "string", "format": "email", "pattern": EMAIL_PATTERN},
        {"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]{4}$"},
        {"type": "string", "format": "path", "maxLength": 4},
        {"type": "string", "pattern": r"^(?=.*[0-9])(?=.*[A-C])[0-9A-C]{3}$"},
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d?\.?\d?$"},
        {"anyOf": [{"type": "integer"}, {"type": "string", "pattern": r"^\d(?=[\d.]{1,5}$)"}]},
        {"anyOf": [{"not": {}}, BOOLEAN]},
        {"type": "array", "items": BOOLEAN, "uniqueItems": False},
        {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        {"type": "integer", "format": "int32"},
    ],
    ids=str,
)
def test_output_is_valid_under_the_original_schema(generators, validate, schema):
    for seed in range(3):
        result = generators["plain"].generate_random(seed, schema=schema)
        assert result.finish_reason == "stop"
        validate(json.loads(result.text), schema)


def test_base64_format_decodes(generators, validate):
    result = generators["plain"].generate_random(0, schema={"type": "string", "format": "base64", "minLength": 5})
    assert base64.b64decode(json.loads(result.text), validate=True)


def test_versioned_uuid_has_its_version_and_variant(generators, validate):
    result = generators["plain"].generate_random(0, schema={"type": "string", "format": "uuid4"})
    assert re.fullmatch(r'"\w{8}-\w{4}-4\w{3}-[89ab]\w{3}-\w{12}"', result.text)


@pytest.mark.parametrize("discriminator", [{}, {"discriminator": {"propertyName": "kind"}}])
def test_discriminated_union_always_writes_its_tag(generators, validate, discriminator):
    definitions = {kind: make_variant(kind, flag=BOOLEAN) for kind in "abc"}
    nested = {"oneOf": [{"$ref": "#/$defs/b"}, {"$ref": "#/$defs/c"}], **discriminator}
    schema = {"oneOf": [{"$ref": "#/$defs/a"}, nested], "$defs": definitions, **discriminator}
    values = [json.loads(generators["plain"].generate_random(seed, schema=schema).text) for seed in range(12)]
    assert {value["kind"] for value in values} == set("abc")
    for value in values:
        validate(value, schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [make_variant("a"), make_variant("a", flag=BOOLEAN)]},
        {"type": "string", "pattern": "^(?!a)b|c"},
        make_map({"format": "email"}),
    ],
    ids=str,
)
def test_schema_without_a_sound_rewrite_is_rejected(generators, validate, schema):
    with pytest.raises(InputError, match="cannot be enforced"):
        generators["plain"].start(schema=schema)


@pytest.mark.parametrize(
    "look_ahead",
    [r"(?!\.)", "(?![a-])", "(?!-)", r"(?!.*\.\.)", "(?!.*-)", "(?!.*-$)", "(?!^[-.]*$)", "(?!-*$)", "(?=.*a)(?!a)"],
)
def test_rewritten_look_ahead_matches_the_same_strings(look_ahead):
    pattern = f"^{look_ahead}[a.-]*$"
    narrowed = narrow_schema({"pattern": pattern})
    patterns = [narrowed["pattern"], *(constraint["pattern"] for constraint in narrowed["allOf"])]
    assert not any("(?!" in item or "(?=" in item for item in patterns)
    for length in range(5):
        for text in map("".join, itertools.product("a.-", repeat=length)):
            assert all(re.search(item, text) for item in patterns) == bool(re.search(pattern, text)), text


def test_email_ends_within_its_length_limits_when_the_model_repeats_a_letter(generators):
    generator = generators["plain"]
    schema = {"type": "string", "format": "email", "pattern": r"^(?!-)[a-z-]+@[a-z]+\.[a-z]+$"}
    [letter_id] = generator.tokenizer.encode("q", add_special_tokens=False)
    result = generator.generate_random(0, schema=schema, logit_bias={letter_id: 100})
    assert json.loads(result.text) == f"{'q' * 64}@{'q' * 63}.{'q' * 63}"
