"""Generation without a model: a tokenizer, a chat template for each tool call format, and synthetic logits."""

import json
from types import SimpleNamespace

import numpy as np

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.options import resolve_options
from edgeinfer.common.results import Stats
from edgeinfer.decoding.output_processor import OutputProcessor, collect_result
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.messages import parse_messages
from support.tiny_tokenizers import CHATML, make_byte_level_json, write_tokenizer

SIZE = 520  # the vocabulary size: padded, and not a multiple of the grammar mask's 32 bits

# For each format: the text before a turn's calls, the template of the call `f`, and the text after the calls.
_CALLS = {
    "tagged": ("", '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>', ""),
    "parameters": (
        "",
        "<tool_call>\n<function={{ f.name }}>\n{% for key in f.arguments %}<parameter={{ key }}>\n"
        "{{ f.arguments[key] }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "",
    ),
    "bare": ("", '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', ""),
    "listed": ("[TOOL_CALLS] [", "{{ f | tojson }}", "]"),
    "named": ("", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}", ""),
}
TEMPLATES = {
    form: "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    f"{{% if m.tool_calls %}}{before}{{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}{{% endfor %}}"
    f"{after}{{% endif %}}<|im_end|>\n{{% endfor %}}<|im_start|>assistant\n{{{{ opening }}}}"
    for form, (before, call, after) in _CALLS.items()
} | {"plain": CHATML}
CALL_TOKENS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")
THINK_TOKENS = ("<think>", "</think>")


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}", "parameters": parameters}}


def make_tokenizer(directory, template=CHATML, added=(), special=True):
    description = make_byte_level_json()
    flags, first = description["added_tokens"][0] | {"special": special}, len(description["model"]["vocab"])
    description["added_tokens"] += [flags | {"id": first + index, "content": text} for index, text in enumerate(added)]
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return Tokenizer(write_tokenizer(directory, description, chat_template=template, eos_token="<|im_end|>"))


class FakeGenerator:
    """Drives an `OutputProcessor`. With `stops=False`, the EOS token `end` is not a stop token."""

    def __init__(self, tokenizer, stops=True):
        self.tokenizer = tokenizer
        self.end = tokenizer.eos_id or min(tokenizer.stop_ids)
        stop_token_ids = frozenset({self.end, *tokenizer.stop_ids} if stops else tokenizer.stop_ids)
        self._info = SimpleNamespace(
            tokenizer=tokenizer, stop_token_ids=stop_token_ids, context_length=10**6, vocab_size=SIZE
        )

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, messages, **options):
        [text] = render_messages(parse_messages(messages), self.tokenizer, "\n", resolve_options(options, {}.get))
        return self.tokenizer.decode(self.ids(text), skip_special_tokens=False)

    def start(self, prompt="<|im_start|>assistant\n", **options):
        ids = np.array(self.ids(prompt), np.int64)
        return OutputProcessor(ids, resolve_options(options, {}.get), self._info)

    def stream(self, logits, **options):
        processor = self.start(**options)
        for row in logits:
            chunk = processor.step(row)
            yield chunk
            if chunk.finish_reason:
                chunk.stats = Stats()
                return

    def script(self, text):
        """Yields logits that favor each token of `text` in order, and then the stop token."""
        for token in [*self.ids(text), self.end]:
            yield np.where(np.arange(SIZE) == token, 30, 0).astype(np.float32)

    def generate_scripted(self, text, **options):
        return collect_result(self.stream(self.script(text), **options))

    def generate_random(self, seed, begin="", **options):
        """Generates `begin` and then random tokens, biased toward closing delimiters and the stop token."""
        random = np.random.default_rng(seed)
        bias = np.zeros(SIZE, np.float32)
        bias[[self.end, *(self.ids(text)[-1] for text in '"]},')]] = 3

        def generate_logits():
            yield from list(self.script(begin))[:-1]
            while True:
                yield random.standard_normal(SIZE, np.float32) + bias

        return collect_result(
            self.stream(generate_logits(), **{"max_new_tokens": 400, "temperature": 1, "seed": seed} | options)
        )
