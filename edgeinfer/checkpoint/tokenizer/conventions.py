"""Special tokens, chat templates and stop tokens that some publishers define only in their Python code."""

from dataclasses import dataclass, replace

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.metadata import MetadataFiles


@dataclass(frozen=True)
class Conventions:
    template: str | None = None  # used if the checkpoint has none; tokens never merge across `segment_boundary`
    stop_tokens: tuple[str, ...] = ()  # each is a text, or a name such as "eos_token"
    # The remaining fields apply to SentencePiece and tiktoken files.
    appended_tokens: tuple[str, ...] = ()  # special tokens whose ids follow those in the file
    special_tokens: tuple[str, ...] = ()  # special, although the file defines them as ordinary
    unmatched_tokens: tuple[str, ...] = ()  # special, but never matched in text, where "eop" would split "people"
    prefix_tokens: tuple[str, ...] = ()  # prepended to plain text instead of BOS


_REJECT_TOOLS = "{% if tools %}{{ raise_exception('this format does not support tools') }}{% endif %}"

_QWEN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_QWEN = Conventions(
    template=_REJECT_TOOLS
    + r"""
        {%- set default = [{"role": "system", "content": "You are a helpful assistant."}] %}
        {%- for turn in (messages if messages[0].role == "system" else default + messages) %}
            {{- "<|im_start|>" ~ turn.role ~ "\n" ~ segment_boundary ~ turn.content ~ "<|im_end|>\n" }}
        {%- endfor %}
        {{- "<|im_start|>assistant\n" if add_generation_prompt }}""",
    stop_tokens=_QWEN_TOKENS,
    appended_tokens=(*_QWEN_TOKENS, *(f"<|extra_{index}|>" for index in range(205))),
)

_PHI = Conventions(
    template=_REJECT_TOOLS
    + r"""
        {%- for turn in messages %}
            {{- {"user": "Instruct: ", "assistant": "Output: "}.get(turn.role, "") ~ turn.content ~ "\n" }}
        {%- endfor %}
        {{- "Output:" if add_generation_prompt }}""",
    stop_tokens=("<|endoftext|>",),
)

_CHATGLM = Conventions(
    template=_REJECT_TOOLS
    + r"""
        {{- "[gMASK]sop" }}
        {%- for turn in messages %}
            {%- set role = "observation" if turn.role == "tool" else turn.role %}
            {%- if role not in ("system", "user", "assistant", "observation") %}
                {{- raise_exception("this format does not support the role " ~ role) }}
            {%- endif %}
            {{- "<|" ~ role ~ "|>" ~ turn.metadata ~ "\n" ~ segment_boundary ~ turn.content }}
            {{- "\n" ~ turn.tools | tojson(indent=4) if turn.tools }}
        {%- endfor %}
        {{- "<|assistant|>" if add_generation_prompt }}""",
    stop_tokens=("eos_token", "<|user|>", "<|observation|>"),
    appended_tokens=(
        *("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"),
        *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    ),
    unmatched_tokens=("sop", "eop"),
    prefix_tokens=("[gMASK]", "sop"),
)

_GEMMA = Conventions(
    template=_REJECT_TOOLS
    + r"""
        {{- bos_token }}
        {%- for turn in messages %}
            {%- if turn.role not in ("user", "assistant") %}
                {{- raise_exception("this format does not support the role " ~ turn.role) }}
            {%- endif %}
            {{- "<start_of_turn>" ~ ("user" if turn.role == "user" else "model") ~ "\n" }}
            {{- turn.content ~ "<end_of_turn>\n" }}
        {%- endfor %}
        {{- "<start_of_turn>model\n" if add_generation_prompt }}""",
    stop_tokens=("eos_token", "<end_of_turn>"),
    special_tokens=("<start_of_turn>", "<end_of_turn>"),
)

_CONVENTIONS_BY_MODEL_TYPE = {
    "qwen": _QWEN,
    **dict.fromkeys(("phi", "phi-msft", "mixformer-sequential"), _PHI),
    "chatglm": _CHATGLM,
    "gemma": _GEMMA,
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), replace(_GEMMA, template=None)),
    "minicpmv": Conventions(stop_tokens=("<|im_end|>", "<|endoftext|>")),
}


def get_conventions(files: MetadataFiles, model_type: str) -> Conventions:
    conventions = _CONVENTIONS_BY_MODEL_TYPE.get(model_type, Conventions())
    return replace(conventions, template=None) if _is_base_model(files, model_type) else conventions


def _is_base_model(files: MetadataFiles, model_type: str) -> bool:
    """Whether the files show that the model is not instruction-tuned."""
    if model_type == "qwen":
        return bool(files.read_config(layout.GENERATION_CONFIG).get("chat_format") == "raw")
    # An instruction-tuned Gemma in the Hugging Face format has its own template.
    return model_type == "gemma" and layout.TOKENIZER_CONFIG in files
