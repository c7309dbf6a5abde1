"""Constrains a tool call that the model starts on its own, under tool_choice="auto"."""

import json

from edgeinfer.structured import schemas
from edgeinfer.structured.call_grammar import CallGrammar
from edgeinfer.structured.call_parser import FunctionCall
from edgeinfer.structured.grammar import GrammarMatcher, GrammarVocabulary
from edgeinfer.structured.lark import GrammarBuilder, format_choice
from edgeinfer.structured.schemas import Tools
from edgeinfer.structured.tool_formats import ToolCallFormat

_MAX_TRIGGER_LENGTH = 1024


class LazyCallGrammar:
    """A grammar that takes effect once the model has written the start of a call. `tools` are prepared schemas.

    Unless `constrains_name`, it takes effect only after the name of an offered tool.
    """

    def __init__(
        self,
        vocabulary: GrammarVocabulary,
        call_formats: tuple[ToolCallFormat, ...],
        tools: Tools,
        strict_names: set[str],
        *,
        constrains_name: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._tools = tools
        self._strict_names = strict_names
        self._triggers = tuple(
            trigger
            for call_format in call_formats
            for trigger in call_format.list_triggers(list(tools), includes_name=not constrains_name)
        )
        builder = GrammarBuilder()
        sections = []
        for call_format in call_formats:
            # Without a section, the grammar covers one call and is triggered again by the next.
            has_end = call_format.section_end or vocabulary.valid_stop_ids
            is_parallel = bool(call_format.section_start and has_end)
            grammar = CallGrammar(builder, call_format, vocabulary.stop_texts)
            sections.append(grammar.add_section(tools, is_parallel=is_parallel))
        self._matcher = GrammarMatcher(vocabulary, builder.build(format_choice(sections)), "tools")
        self._triggered_section = 0
        self._constrained_section = 0

    def trigger(self, section_index: int, pending_text: str) -> GrammarMatcher | None:
        """Returns a matcher positioned after `pending_text` if that starts a call, at most once for each section."""
        if section_index == self._triggered_section or not pending_text.startswith(self._triggers):
            return None
        self._triggered_section = section_index
        matcher = self._matcher.fork_after(pending_text) if len(pending_text) <= _MAX_TRIGGER_LENGTH else None
        if matcher:
            self._constrained_section = section_index
        return matcher

    def validate_call(self, call: FunctionCall, section_index: int) -> bool:
        """Checks a call to a strict tool that bypassed the grammar, such as one without its opening tag."""
        if call.name not in self._strict_names or section_index == self._constrained_section > 0:
            return True
        parameters = self._tools[call.name]
        arguments = call.arguments
        in_schema_order = {key: arguments[key] for key in schemas.get_properties(parameters) if key in arguments}
        builder = GrammarBuilder()
        # The two trailing characters make the matcher end the object, and then remain active.
        start = f'{builder.add_json(schemas.close_parameters(parameters))} ";" ";"'
        matcher = GrammarMatcher(self._vocabulary, builder.build(start), "tools")
        return matcher.fork_after(json.dumps(in_schema_order | arguments, ensure_ascii=False) + ";") is not None
