"""Renders parsed messages with the chat template, keeping their images and embeddings in position."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.checkpoint.tokenizer.template import REASONING_KEYS
from edgeinfer.checkpoint.tokenizer.vocabularies.base import escape_token
from edgeinfer.common.errors import InputError, UnsupportedError
from edgeinfer.common.options import Options, format_value, suggest_name
from edgeinfer.inputs import tool_prompt
from edgeinfer.inputs.messages import (
    SYSTEM_ROLES,
    Message,
    Part,
    PartList,
    has_content,
    replace_content,
)
from edgeinfer.inputs.normalization import normalize_messages
from edgeinfer.inputs.rewrites import get_reasoning
from edgeinfer.inputs.template_probe import TemplateProbe, get_template_probe
from edgeinfer.media.images import EncodedImage, RawImage

# Messages of these roles come from the application or the model, and may contain special tokens on purpose.
_TRUSTED_ROLES = (*SYSTEM_ROLES, "assistant")


def render_messages(
    messages: list[Message], tokenizer: Tokenizer, separator: str, options: Options, placeholder: str | None = None
) -> list[Part]:
    """Returns the prompt as alternating text and image or embeddings parts.

    `separator` joins the parts of a message for a template that takes only strings. `placeholder` is the text that the
    template writes for an image, or None if the model takes no images.
    """
    if placeholder is None and any(_is_image(part) for message in messages for part in message["content"]):
        raise UnsupportedError(
            "the prompt has an image, but this model takes only text and embeddings",
            hint="use a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct",
        )
    end_marker = secrets.token_hex(16)
    if options.continue_final_message:
        messages = [*messages[:-1], _mark_end(messages[-1], options.continue_final_message, end_marker)]
    messages, options = tool_prompt.add_tool_prompt(messages, options, tokenizer)

    variables = _get_template_variables(options, tokenizer)
    probe = get_template_probe(tokenizer, with_tools=bool(options.tools))
    tool_fallbacks = tool_prompt.get_history_fallbacks(tokenizer, messages)
    messages = normalize_messages(messages, probe, variables, tool_fallbacks)

    formatter = _ContentFormatter(tokenizer, probe, separator)
    conversation = [replace_content(message, formatter.format_content(message)) for message in messages]
    if formatter.has_template_images and placeholder:
        conversation, variables = _escape_placeholder([conversation, variables], placeholder)
    text = tokenizer.render_chat(conversation, **variables)
    if options.continue_final_message:
        text = _truncate_at_end(text, end_marker)
    if formatter.has_template_images and placeholder:
        text = formatter.replace_placeholders(text, placeholder)
    return formatter.split_text(text)


class _ContentFormatter:
    """Converts content to the string or list that the template takes, and finds the non-text parts in its output.

    The template sees a marker for each non-text part. Markers are random, so no user's text can contain one.
    """

    def __init__(self, tokenizer: Tokenizer, probe: TemplateProbe, separator: str) -> None:
        self._tokenizer = tokenizer
        self._probe = probe
        self._separator = separator
        self._delimiter = secrets.token_hex(16)
        self._marked_parts: list[Part] = []
        self._template_images: list[Part] = []  # those for which the template must write the placeholder

    @property
    def has_template_images(self) -> bool:
        return bool(self._template_images)

    def format_content(self, message: Message) -> str | list[dict[str, str]]:
        role = message["role"]
        content = message["content"]
        images = list(filter(_is_image, content))
        if images or isinstance(content, PartList):
            if self._probe.accepts_parts(role, len(content) - len(images)):
                self._template_images += images
                return [self._format_part(part, role, index + 1 < len(content)) for index, part in enumerate(content)]
            if images and self._probe.accepts_parts("user"):
                raise InputError(
                    f"the chat template cannot render the images of a message with the role {format_value(role)}",
                    hint="put the images in user messages",
                )
        return self._escape_text(self._separator.join(map(self._convert_to_text, content)), role)

    def replace_placeholders(self, text: str, placeholder: str) -> str:
        """Replaces each `placeholder` that the template wrote with the marker of its image."""
        first_segment, *segments = text.split(placeholder)
        if len(segments) != len(self._template_images):
            raise InputError(
                f"the chat template wrote {placeholder} {len(segments)} times for {len(self._template_images)} images",
                hint="put the images in user messages",
            )
        markers = map(self._convert_to_text, self._template_images)
        return first_segment + "".join(marker + segment for marker, segment in zip(markers, segments, strict=True))

    def split_text(self, text: str) -> list[Part]:
        """Splits the rendered text at the markers, and puts each part in place of its marker."""
        if not self._marked_parts:
            return [text]
        segments = re.split(rf"{self._delimiter}(\d+){self._delimiter}", text)
        if sorted(map(int, segments[1::2])) != list(range(len(self._marked_parts))):
            raise InputError(
                "the chat template dropped or repeated an image or embeddings part",
                hint="put it in the last user message",
            )
        return [self._marked_parts[int(segment)] if index % 2 else segment for index, segment in enumerate(segments)]

    def _format_part(self, part: Part, role: str, continued: bool) -> dict[str, str]:
        if _is_image(part):
            return {"type": "image"}
        return {"type": "text", "text": self._escape_text(self._convert_to_text(part), role, continued)}

    def _convert_to_text(self, part: Part) -> str:
        if isinstance(part, str):
            return part
        self._marked_parts.append(part)
        return f"{self._delimiter}{len(self._marked_parts) - 1}{self._delimiter}"

    def _escape_text(self, text: str, role: str, continued: bool = False) -> str:
        return text if role in _TRUSTED_ROLES else self._tokenizer.escape_special_tokens(text, continued=continued)


def _is_image(part: Part) -> bool:
    return isinstance(part, RawImage | EncodedImage)


def _mark_end(message: Message, field: bool | str, end_marker: str) -> Message:
    """Appends `end_marker` to the text that continue_final_message=`field` continues.

    A space follows the marker, and shows whether the template strips trailing whitespace.
    """
    suffix = f"{end_marker} "
    content = message["content"]
    if field in REASONING_KEYS or (field is True and not content and get_reasoning(message)):
        if has_content(content):
            raise InputError(
                f"continue_final_message is {field!r}, but the final message already has content after its reasoning",
                hint="remove the content, or pass continue_final_message=True",
            )
        other_fields = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return {**other_fields, "reasoning_content": get_reasoning(message) + suffix}
    if "tool_calls" in message:
        raise InputError(
            "continue_final_message is set, but the final message ends in tool_calls",
            hint="end the conversation with a message of text",
        )
    if content and isinstance(content[-1], str):
        return {**message, "content": type(content)([*content[:-1], content[-1] + suffix])}
    return {**message, "content": type(content)([*content, suffix])}


def _truncate_at_end(text: str, end_marker: str) -> str:
    prompt, marker, rest = text.rpartition(end_marker)
    if not marker:
        raise InputError(
            "continue_final_message is set, but the chat template does not render the text to continue",
            hint="put that text in the final message's content, or pass the prompt as a string with chat=False",
        )
    prompt = prompt.replace(f"{end_marker} ", "").replace(end_marker, "")  # a template may print the text twice
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _escape_placeholder(value: Any, placeholder: str) -> Any:
    """Escapes `placeholder` in every string of `value`, whatever its role, so that only the template can write one."""
    if isinstance(value, str):
        return escape_token(value, placeholder)
    if isinstance(value, Mapping):
        return {
            _escape_placeholder(key, placeholder): _escape_placeholder(item, placeholder) for key, item in value.items()
        }
    return [_escape_placeholder(item, placeholder) for item in value] if isinstance(value, list | tuple) else value


def _get_template_variables(options: Options, tokenizer: Tokenizer) -> dict[str, Any]:
    # Clients send enable_thinking to every model, so a template without reasoning may ignore it.
    for name in options.chat_template_kwargs.keys() - {"enable_thinking"}:
        if name not in tokenizer.template_variables:
            hint = suggest_name(name, tokenizer.template_variables) or "leave it out of chat_template_kwargs"
            raise InputError(f"the chat template has no variable {format_value(name)}", hint=hint)
    variables = {"tools": options.tools or None, **options.chat_template_kwargs}
    if options.enable_thinking is not None:
        variables["enable_thinking"] = options.enable_thinking
    if options.continue_final_message:
        variables["add_generation_prompt"] = False
    return variables
