"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from edgeinfer.structured.scanner import WILDCARD
from edgeinfer.structured.schemas import Schema

_IDENTIFIER = "/[a-zA-Z0-9_-]{1,40}/"


class GrammarBuilder:
    """Collects rules. Each `add_` method returns an expression to use in other rules."""

    def __init__(self) -> None:
        self._rule_names: dict[tuple[str, bool], str] = {}

    def add_rule(self, body: str, *, is_lazy: bool = False) -> str:
        return self._rule_names.setdefault((body, is_lazy), f"rule_{len(self._rule_names)}")

    def add_delimiter(self, text: str) -> str:
        """Each character is a lexeme, because the lexer is greedy and delimiters are often prefixes of each other."""
        lexemes = [_IDENTIFIER if character == WILDCARD else format_literal(character) for character in text]
        return self.add_rule(" ".join(lexemes)) if lexemes else ""

    def add_text_through(self, terminator: str) -> str:
        """Matches any text up to and including the first `terminator`."""
        return self.add_rule(f"/(?s:.*)/ {format_literal(terminator)}", is_lazy=True)

    def add_json(self, schema: Schema, *, is_compact: bool = False) -> str:
        """A fixed layout prevents runaway whitespace, and makes the text between two values forced."""
        space = "" if is_compact else " "
        layout = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
        return self.add_rule(f"%json {json.dumps({**schema, 'x-guidance': layout})}")

    def build(self, start: str) -> str:
        rules = [f"{name}{'[lazy]' if is_lazy else ''}: {body}" for (body, is_lazy), name in self._rule_names.items()]
        return "\n".join([f"start: {start}", *rules])


def format_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def format_choice(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def format_optional(expression: str) -> str:
    return f"({expression})?" if expression.strip() else ""
