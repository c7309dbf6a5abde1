"""Converts every kind of prompt to a `PreparedPrompt`.

There are three stages, so that bad input fails early: `parse_prompt` needs no model, `validate_prompt` needs no
weights, and `prepare_prompt` runs the image encoder.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.errors import ContextLengthError, InputError, InputTypeError
from edgeinfer.common.options import AttentionMask, Options, format_value
from edgeinfer.embeddings import NO_ID, Embeddings, Span, is_float, to_array
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.embedding_checks import warn_about_embeddings
from edgeinfer.inputs.messages import Message, parse_messages
from edgeinfer.inputs.padding import find_unmasked_indices, remove_padding
from edgeinfer.inputs.placeholders import ImagePlaceholder, encode_placeholders, expand_images
from edgeinfer.inputs.prepared import InputEncoder, PreparedPrompt, Segment
from edgeinfer.media.images import EncodedImage, RawImage
from edgeinfer.models.info import ModelInfo

Prompt = str | Sequence[Mapping[str, Any]] | ArrayLike | Embeddings
TokenIds = NDArray[np.integer[Any]]
PromptPart = TokenIds | Embeddings | ImagePlaceholder

_TEMPLATE_OPTIONS = ("tools", "enable_thinking", "chat_template_kwargs", "continue_final_message")


def has_messages(prompt: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def parse_prompt(
    prompt: object, attention_mask: AttentionMask | None = None
) -> str | list[Message] | TokenIds | Embeddings:
    """Classifies `prompt`, removes its padding, and runs the checks that need no model."""
    if attention_mask is not None and (isinstance(prompt, str) or has_messages(prompt)):
        raise InputError(
            "attention_mask applies to token ids or embeddings, but the prompt is text or messages",
            hint="omit attention_mask",
        )
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Embeddings):
        # Validated again, since the caller may have modified the arrays.
        return Embeddings(prompt if attention_mask is None else remove_padding(prompt, attention_mask))
    if has_messages(prompt):
        return parse_messages(prompt)
    return _parse_array(prompt, attention_mask)


def tokenize_prompt(prompt: object, options: Options, info: ModelInfo) -> list[int]:
    """Returns the prompt's token ids, with the placeholder token at each image position."""
    parts = _split_prompt(prompt, options, info)
    if any(isinstance(part, Embeddings) for part in parts):
        raise InputError("the prompt holds embeddings, which cannot be tokenized", hint="use embed() instead")
    id_arrays = (part.ids if isinstance(part, ImagePlaceholder) else np.asarray(part) for part in parts)
    return [token_id for ids in id_arrays for token_id in ids.tolist()]


def validate_prompt(
    prompt: object, options: Options, info: ModelInfo, encoder: InputEncoder, history_ids: Sequence[int] = ()
) -> list[PromptPart]:
    """Returns the prompt's non-empty parts, or raises if the model cannot take them. Loads no weights."""
    parts = _split_prompt(prompt, options, info, history_ids)
    token_count = sum(map(len, parts))
    if not token_count:
        raise InputError("the prompt is empty, as its text gives no tokens", hint="pass at least one token")
    has_raw_images = any(isinstance(part, ImagePlaceholder) and isinstance(part.image, RawImage) for part in parts)
    if token_count > info.context_length:
        hint = "shorten it, lower max_pixels," if has_raw_images else "shorten it"
        raise ContextLengthError(
            f"the prompt has {token_count} tokens but the context holds {info.context_length}",
            hint=f"{hint} or load the model with a larger context",
        )
    _validate_position_range(parts, info)
    if has_raw_images:
        encoder.require_image_encoder()
    return [part for part in parts if len(part)]


def prepare_prompt(
    prompt: object, options: Options, info: ModelInfo, encoder: InputEncoder, history_ids: Sequence[int] = ()
) -> PreparedPrompt:
    """Validates the prompt, warns about suspicious embeddings, and encodes its images.

    `history_ids` are the tokens that a session already holds.
    """
    parts = validate_prompt(prompt, options, info, encoder, history_ids)
    warn_about_embeddings(_get_user_embeddings(parts), info, encoder, is_whole_prompt=not has_messages(prompt))
    return encode_parts(parts, options, info, encoder)


def encode_parts(parts: list[PromptPart], options: Options, info: ModelInfo, encoder: InputEncoder) -> PreparedPrompt:
    """Replaces the image placeholders among validated `parts` with image features."""
    placeholders = [part for part in parts if isinstance(part, ImagePlaceholder)]
    encoded_images = [part.image for part in placeholders if isinstance(part.image, EncodedImage)]
    if info.extras_count and any(image.extras is None for image in encoded_images):
        logging.getLogger("edgeinfer").warning(
            "an image's rows come without 'extras', the DeepStack features that this model was trained with; "
            "output quality will be lower"
        )
    image_embeddings, vision_timing = encode_placeholders(placeholders, encoder, options)
    segments: list[Segment] = []
    for part in parts:
        if isinstance(part, ImagePlaceholder):
            segments.append(image_embeddings[part])
        else:
            segments.append(part if isinstance(part, Embeddings) else part.astype(np.int64))
    return PreparedPrompt(segments, vision_timing)


def _get_user_embeddings(parts: list[PromptPart]) -> Iterator[Embeddings]:
    """Yields the embeddings that the caller computed, including the features of pre-encoded images."""
    for part in parts:
        if isinstance(part, Embeddings):
            yield part
        elif isinstance(part, ImagePlaceholder) and isinstance(part.image, EncodedImage) and part.tile_index == 0:
            yield Embeddings.wrap_unchecked(part.image.rows, np.full(len(part.image.rows), NO_ID, np.int64))


def _parse_array(prompt: object, attention_mask: AttentionMask | None) -> TokenIds | Embeddings:
    array = to_array(prompt)
    if hasattr(prompt, "getbands") or (array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] in (3, 4)):
        raise InputTypeError(
            "the prompt is an image",
            hint="pass it as a part of a message: [{'role': 'user', 'content': "
            "[{'type': 'image', 'image': image}, {'type': 'text', 'text': question}]}]",
        )
    if not array.size:
        raise InputError(f"the prompt is empty, with the shape {array.shape}", hint="pass at least one token")
    if array.ndim and is_float(array):
        if attention_mask is not None and array.ndim >= 2 and array.shape[:-2] in ((), (1,)):
            array = array[..., find_unmasked_indices(attention_mask, array.shape[-2]), :]
        return Embeddings(array)
    if not array.ndim or array.dtype.kind not in "iu":
        raise InputTypeError(
            f"{format_value(prompt)} is not a prompt",
            hint="pass a string, a list of messages, integer ids or float embeddings",
        )
    if array.shape[:-1] not in ((), (1,)):
        raise InputError(f"token ids have the shape {array.shape}", hint="pass one sequence, as (n,) or (1, n)")
    ids = array.ravel()
    return ids if attention_mask is None else ids[find_unmasked_indices(attention_mask, len(ids))]


def _split_prompt(
    prompt: object, options: Options, info: ModelInfo, history_ids: Sequence[int] = ()
) -> list[PromptPart]:
    parsed = parse_prompt(prompt, options.attention_mask)
    if isinstance(parsed, str | list):
        parts = _encode_text(parsed, options, info, history_ids)
    else:
        _reject_template_options(options)
        parts = [parsed]
    for part in parts:
        _validate_part(part, info)
    return parts


def _encode_text(
    prompt: str | list[Message], options: Options, info: ModelInfo, history_ids: Sequence[int]
) -> list[PromptPart]:
    tokenizer = info.tokenizer
    if tokenizer is None:
        raise InputError(f"{info.directory} has no tokenizer to read text", hint="add one, or pass ids or embeddings")
    if options.chat and tokenizer.has_template:
        messages = [{"role": "user", "content": [prompt]}] if isinstance(prompt, str) else prompt
        content = (part for message in messages for part in message.get("content") or ())
        has_images = any(isinstance(part, RawImage | EncodedImage) for part in content)
        vision_model = info.vision_model if has_images else None
        placeholder = vision_model.placeholder if vision_model else None
        rendered = render_messages(messages, tokenizer, info.part_separator, options, placeholder)
        parts = expand_images(rendered, vision_model, tokenizer, options, history_ids)
        # The template writes the special tokens itself.
        return [
            _tokenize_text(part, tokenizer, add_special_tokens=False) if isinstance(part, str) else part
            for part in parts
        ]
    if not isinstance(prompt, str):
        cause = "the checkpoint has none" if options.chat else "chat=False turns it off"
        raise InputError(f"messages need a chat template, and {cause}", hint="pass the prompt as a string")
    _reject_template_options(options)
    return [_tokenize_text(prompt, tokenizer, add_special_tokens=True)]


def _tokenize_text(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> NDArray[np.int64]:
    return np.array(tokenizer.encode(text, add_special_tokens=add_special_tokens), np.int64)


def _reject_template_options(options: Options) -> None:
    for name in _TEMPLATE_OPTIONS:
        if getattr(options, name):
            raise InputError(f"{name} is for the chat template, which this prompt does not use", hint=f"omit {name}")


def _validate_part(part: PromptPart, info: ModelInfo) -> None:
    if isinstance(part, ImagePlaceholder):
        if isinstance(part.image, RawImage):
            return
        part = Embeddings.wrap_unchecked(part.image.rows, part.ids, None, part.image.extras)
    if isinstance(part, Embeddings):
        _validate_embeddings(part, info)
        _validate_token_ids(part.ids, NO_ID, info)
    else:
        _validate_token_ids(part, 0, info)


def _validate_token_ids(ids: TokenIds, minimum: int, info: ModelInfo) -> None:
    out_of_range = (ids < minimum) | (ids >= info.vocab_size)
    if out_of_range.any():
        position = out_of_range.argmax()
        raise InputError(
            f"token id {ids[position]} at position {position} is outside the vocabulary of {info.vocab_size}",
            hint="use ids from this model's tokenizer",
        )


def _validate_embeddings(embeddings: Embeddings, info: ModelInfo) -> None:
    if embeddings.extras is not None and embeddings.extras.shape[1] != info.extras_count:
        raise InputError(
            f"the embeddings have extras for {embeddings.extras.shape[1]} layers, "
            f"and this model takes {info.extras_count}",
            hint="compute them with this model's encoder",
        )
    if embeddings.positions is not None and not info.has_mrope:
        raise InputError(
            "the embeddings have positions on three axes, which this model does not use",
            hint="compute them with this model, or pass their rows alone",
        )
    if embeddings.shape[1] == info.hidden_size:
        return
    if len(embeddings) == info.hidden_size:
        raise InputError(
            f"embeddings of shape {embeddings.shape} look transposed, given the model's width of {info.hidden_size}",
            hint="pass (tokens, hidden_size)",
        )
    raise InputError(
        f"embeddings of shape {embeddings.shape} do not have the model's width of {info.hidden_size}",
        hint="pass this model's inputs_embeds, after any projector",
    )


def _validate_position_range(parts: list[PromptPart], info: ModelInfo) -> None:
    """Explicit positions may have gaps, as in a video, so they can exceed the limit although the token count fits."""
    end = sum(Span(0, part).end if isinstance(part, Embeddings) else len(part) for part in parts)
    if end > info.position_limit:
        raise InputError(
            f"the embeddings' positions take the prompt to {end - 1}, "
            f"and this model's end at {info.position_limit - 1}",
            hint="make positions relative to the first token, which has position 0",
        )
