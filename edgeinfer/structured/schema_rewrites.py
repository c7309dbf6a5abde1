"""Rewrites a schema into the subset that llguidance compiles.

`narrow_schema` never allows a value that the original rejects. `relax_schema` may, and serves non-strict tools.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from edgeinfer.structured import keywords
from edgeinfer.structured.references import dereference, iterate_subschemas

MutableSchema = dict[str, Any]

_SUPPORTED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# These describe a value's use or storage, and allow the same JSON as no format.
_ANNOTATION_FORMATS = {"path", "file-path", "directory-path", "password", "binary", "float", "double"}
_INTEGER_FORMAT_BITS = {"int32": 32, "int64": 64}
# Pydantic's formats, each with a supported format that implies it.
_FORMAT_SUBSETS = {"ipvanyaddress": "ipv4", "uri-reference": "uri", "url": "uri"}
_MAX_UNION_DEPTH = 2
_VERSIONED_UUID = re.compile("uuid([1-8])")
_BASE64_PATTERN = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_UUID_PATTERN = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"

# llguidance's own formats allow the year 0, February 29 in any year, and a leap second in any minute.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(1....|0[^2]...|02-[01].|02-2[0-8])|(..{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_TIME = "..:..:[0-5]"
# Its email format has no length limits (RFC 5321 section 4.5.3.1), so a model that repeats itself would never end one.
_EMAIL = r"[^@]{1,64}@[^.]{1,63}(\.[^.]{1,63}){0,7}"
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}",
    "time": f"^{_TIME}",
    "date-time": f"^{_DATE}.{_TIME}",
    "email": f"^{_EMAIL}$",
}

_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_UNSUPPORTED_REGEX_TOKEN = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # look-around, back-references, word boundaries
_CHARACTER = r"\\[^\w]|\\[dsw]|[\w@/ -]"
# The body of a negative look-ahead after ^, and a pattern that implies it. \1 is the content of a character class.
_NEGATIONS = (
    (rf"({_CHARACTER})", r"^([^\1]|$)"),
    (r"\[([^^\]][^\]]*)\]", r"^([^\1]|$)"),
    (rf"\.\*({_CHARACTER})\1", r"^[^\1]*([\1][^\1]+)*[\1]?$"),
    (rf"\.\*({_CHARACTER})", r"^[^\1]*$"),
    (rf"\.\*({_CHARACTER})\$", r"(^|[^\1])$"),
    (r"\^?\[([^^\]][^\]]*)\]\*\$", r"[^\1]"),
    (rf"\^?({_CHARACTER})\*\$", r"[^\1]"),
)

_UNSUPPORTED_KEYWORDS = {
    "not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties",
}  # fmt: skip


def narrow_schema(schema: Mapping[str, Any]) -> MutableSchema:
    """Returns a copy that allows only values that are valid under `schema`, in keywords that llguidance supports."""
    root: MutableSchema = json.loads(json.dumps(schema))
    subschemas = list(iterate_subschemas(root))
    for subschema in subschemas:
        _remove_ineffective_keywords(subschema)
        _rewrite_property_names(subschema, root)
        _rewrite_tagged_union(subschema, root)
        _rewrite_format(subschema)
        _rewrite_look_aheads(subschema)
        for bound in list(keywords.round_large_bounds(subschema)):
            del subschema[bound.keyword]
            full_range = {"minimum": -keywords.MAX_MAGNITUDE, "maximum": keywords.MAX_MAGNITUDE}
            _add_constraint(subschema, full_range | {bound.inclusive_keyword: bound.value})  # One alone may overflow.
    for subschema in subschemas:
        _disable_unsupported_alternatives(subschema)
    return root


def relax_schema(schema: Mapping[str, Any]) -> MutableSchema:
    """Returns a copy of a narrowed schema without the constraints that cannot be enforced."""
    root: MutableSchema = json.loads(json.dumps(schema))
    for subschema in list(iterate_subschemas(root)):
        for keyword in _list_unsupported_keywords(subschema):
            del subschema[keyword]
        if not keywords.can_enforce_min_properties(subschema):
            del subschema["minProperties"]
        if "oneOf" in subschema and "anyOf" not in subschema:
            subschema["anyOf"] = subschema.pop("oneOf")
    return root


def _add_constraint(schema: MutableSchema, constraint: MutableSchema) -> None:
    if isinstance(schema.setdefault("allOf", []), list):  # Any other allOf fails to compile.
        schema["allOf"].append(constraint)


def _list_unsupported_keywords(schema: MutableSchema) -> list[str]:
    unsupported = list(schema.keys() & _UNSUPPORTED_KEYWORDS)
    if "format" in schema and str(schema["format"]) not in _SUPPORTED_FORMATS:
        unsupported.append("format")
    if any(map(_UNSUPPORTED_REGEX_TOKEN.fullmatch, _REGEX_TOKEN.findall(str(schema.get("pattern", ""))))):
        unsupported.append("pattern")
    return unsupported


def _remove_ineffective_keywords(schema: MutableSchema) -> None:
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    for keyword in ("unevaluatedItems", "unevaluatedProperties"):
        if schema.get(keyword) in (True, {}):
            del schema[keyword]


def _disable_unsupported_alternatives(schema: MutableSchema) -> None:
    """Replaces unsupported alternatives of anyOf with `false`, if a supported one other than null remains."""
    alternatives = schema.get("anyOf")
    if not isinstance(alternatives, list):
        return
    supported = [
        False if isinstance(item, dict) and _list_unsupported_keywords(item) else item for item in alternatives
    ]
    if any(item is not False and item != {"type": "null"} for item in supported):
        schema["anyOf"] = supported


def _rewrite_property_names(schema: MutableSchema, root: MutableSchema) -> None:
    """Expresses the key constraint of a map (zod's record, Pydantic's dict) as properties or patternProperties."""
    names = dereference(root, schema.get("propertyNames"))
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    constraints = {key: names[key] for key in names.keys() & keywords.CONSTRAINT_KEYWORDS - {"type"}}
    if not constraints:
        del schema["propertyNames"]
        return
    if schema.get("properties") or schema.get("patternProperties"):
        return
    value_schema = schema.get("additionalProperties", True)
    if constraints.keys() == {"const"}:
        schema["properties"] = {str(constraints["const"]): value_schema}
    elif constraints.keys() == {"enum"} and isinstance(constraints["enum"], list):
        schema["properties"] = {key: value_schema for key in constraints["enum"] if isinstance(key, str)}
    elif "pattern" in constraints and constraints.keys() <= {"pattern", "format"}:
        schema["patternProperties"] = {str(constraints["pattern"]): value_schema}
    elif constraints == {"format": "uuid"}:
        schema["patternProperties"] = {_UUID_PATTERN: value_schema}
    elif constraints.keys() <= {"minLength", "maxLength"}:
        lengths = f"{constraints.get('minLength', 0)},{constraints.get('maxLength', '')}"
        schema["patternProperties"] = {f"^.{{{lengths}}}$": value_schema}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def _rewrite_tagged_union(schema: MutableSchema, root: MutableSchema) -> None:
    """Requires the tag of a discriminated union. Pydantic leaves a tag with a default optional, but needs it."""
    alternatives = schema.get("oneOf")
    if not isinstance(alternatives, list) or "anyOf" in schema:
        return
    tags = [_collect_tag_values(alternative, root) for alternative in alternatives]
    discriminator = schema.get("discriminator")
    declared = [discriminator.get("propertyName")] if isinstance(discriminator, dict) else []
    for name in [*declared, *(tags[0] if tags else ())]:
        if not isinstance(name, str) or not all(name in values for values in tags):
            continue
        value_sets = [values[name] for values in tags]
        if sum(map(len, value_sets)) == len(set().union(*value_sets)):
            del schema["oneOf"]
            schema["anyOf"] = alternatives
            _add_constraint(schema, {"type": "object", "required": [name]})
            return


def _collect_tag_values(schema: Any, root: MutableSchema, depth: int = 0) -> dict[str, set[str]]:
    """Returns the properties that have enumerated values, with those values as JSON. Unions may be nested."""
    schema = dereference(root, schema)
    if not isinstance(schema, dict) or depth > _MAX_UNION_DEPTH:
        return {}
    alternatives = schema.get("oneOf", schema.get("anyOf"))
    if isinstance(alternatives, list) and alternatives:
        tags = [_collect_tag_values(alternative, root, depth + 1) for alternative in alternatives]
        shared_names = [name for name in tags[0] if all(name in values for values in tags)]
        return {name: set().union(*(values[name] for values in tags)) for name in shared_names}
    properties = schema.get("properties")
    tag_values = {}
    for name, reference in properties.items() if isinstance(properties, dict) else ():
        member = dereference(root, reference)
        if isinstance(member, dict):
            values = [member["const"]] if "const" in member else member.get("enum")
            if isinstance(values, list):
                tag_values[name] = {json.dumps(value, sort_keys=True) for value in values}
    return tag_values


def _rewrite_format(schema: MutableSchema) -> None:
    name = schema.get("format")
    if not isinstance(name, str):
        return
    versioned_uuid = _VERSIONED_UUID.fullmatch(name)
    if name in _FORMAT_PATTERNS:
        _add_constraint(schema, {"pattern": _FORMAT_PATTERNS[name]})
    elif versioned_uuid:
        schema["format"] = "uuid"
        _add_constraint(schema, {"pattern": f"^.{{14}}{versioned_uuid[1]}.{{4}}[89ab]"})
    elif name == "base64":
        del schema["format"]
        _add_constraint(schema, {"pattern": _BASE64_PATTERN})
    elif name in _FORMAT_SUBSETS:
        schema["format"] = _FORMAT_SUBSETS[name]
    elif name in _INTEGER_FORMAT_BITS:
        del schema["format"]
        limit = min(2 ** (_INTEGER_FORMAT_BITS[name] - 1), keywords.MAX_MAGNITUDE)
        _add_constraint(schema, {"minimum": -limit, "maximum": limit - 1 if name == "int32" else limit})
    elif name in _ANNOTATION_FORMATS or (name not in _SUPPORTED_FORMATS and "pattern" in schema):
        del schema["format"]  # zod writes the pattern that defines each of its own formats.


def _rewrite_look_aheads(schema: MutableSchema) -> None:
    """Turns the look-aheads that follow a pattern's ^ into separate patterns, which must all match."""
    tokens = _REGEX_TOKEN.findall(str(schema.get("pattern", "")))
    if tokens[:1] != ["^"]:
        return
    patterns = []
    depth = 0
    start = 1  # the first token that no look-ahead has consumed
    for index, token in enumerate(tokens):
        depth += token.startswith("(") - (token == ")")
        if depth == 0 and token == "|":  # The look-aheads apply to one alternative only.
            return
        if depth == 0 and token == ")" and tokens[start] in ("(?=", "(?!"):
            body = "".join(tokens[start + 1 : index])
            pattern = f"^(?:{body})" if tokens[start] == "(?=" else _negate_pattern(body)
            if pattern is None:
                return
            patterns.append(pattern)
            start = index + 1
    if patterns:
        schema["pattern"] = "^" + "".join(tokens[start:])
    for pattern in patterns:
        _add_constraint(schema, {"pattern": pattern})


def _negate_pattern(body: str) -> str | None:
    for expression, replacement in _NEGATIONS:
        match = re.fullmatch(expression, body)
        if match:
            return match.expand(replacement)
    return None
