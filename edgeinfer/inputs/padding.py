"""Applies `attention_mask`: positions with 0 are removed before the prompt is validated."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.errors import InputError, InputTypeError
from edgeinfer.common.options import AttentionMask, Options, format_value
from edgeinfer.embeddings import Embeddings


def split_batch(prompts: object, options: Options) -> list[tuple[Any, Options]]:
    """Pairs each prompt of a batch with its options, which hold that prompt's row of `attention_mask`.

    A mask with a single row applies to every prompt.
    """
    if isinstance(prompts, str | Mapping | Embeddings) or not isinstance(prompts, Iterable):
        raise InputTypeError(f"{format_value(prompts)} is not a batch", hint="pass a list of prompts")
    batch = list(prompts)
    mask = options.attention_mask
    if mask is None or len(mask) == 1:
        return [(prompt, options) for prompt in batch]
    if len(mask) != len(batch):
        raise InputError(
            f"attention_mask has {len(mask)} rows, but the batch has {len(batch)} prompts",
            hint="pass one row per prompt",
        )
    return [(prompt, replace(options, attention_mask=(row,))) for prompt, row in zip(batch, mask, strict=True)]


def find_unmasked_indices(mask: AttentionMask, token_count: int) -> NDArray[np.intp]:
    """Returns the indices at which `mask` is 1, for a single prompt of `token_count` tokens."""
    if len(mask) != 1:
        raise InputError(
            f"attention_mask has {len(mask)} rows, but there is one prompt",
            hint="pass the shape (n,) or (1, n), or use generate_batch",
        )
    if len(mask[0]) != token_count:
        raise InputError(
            f"attention_mask has {len(mask[0])} values, but the prompt has {token_count} tokens",
            hint="pass one value per token of this call's prompt",
        )
    indices = np.flatnonzero(mask[0])
    if not len(indices):
        raise InputError("attention_mask is all zeros, so the prompt is empty", hint="use 1 for tokens, 0 for padding")
    return indices


def remove_padding(embeddings: Embeddings, mask: AttentionMask) -> Embeddings:
    """Returns the unmasked embeddings. Explicit positions are shifted so that the smallest is 0."""
    indices = find_unmasked_indices(mask, len(embeddings))
    positions = None
    if embeddings.positions is not None:
        positions = embeddings.positions[indices]
        positions -= positions.min()
    extras = None if embeddings.extras is None else embeddings.extras[indices]
    return Embeddings.wrap_unchecked(embeddings.rows[indices], embeddings.ids[indices], positions, extras)
