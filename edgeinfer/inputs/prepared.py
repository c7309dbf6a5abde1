"""The result of prompt preparation, and the callbacks through which it reaches the model's weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.options import Options
from edgeinfer.embeddings import Embeddings, Span, concatenate_embeddings
from edgeinfer.media.images import RawImage
from edgeinfer.models.vision.base import Features, ImageLayout

Segment = NDArray[np.int64] | Embeddings
VisionTiming = tuple[float, str]  # the image encoder's seconds and its device


class InputEncoder(Protocol):
    """The operations of prompt preparation that need tensors. The engine implements them."""

    def embed(self, ids: NDArray[np.int64], /) -> NDArray[np.float32]:
        """Returns the input embeddings of the token ids."""

    def require_image_encoder(self) -> None:
        """Raises if the checkpoint has no usable image encoder. Loads no weights."""

    def encode_image(
        self, image: RawImage, layout: ImageLayout, options: Options, /
    ) -> tuple[Features, VisionTiming | None]:
        """Returns the features of all tiles, and the encoder's timing, which is None after a cache hit."""


@dataclass(eq=False)
class PreparedPrompt:
    """A validated prompt. Text stays token ids; only user embeddings and image features hold float rows.

    No segment is empty. The `positions` of a segment are relative to the end of the previous segment.
    """

    segments: list[Segment]
    vision: VisionTiming | None = None  # None if the image encoder did not run
    ids: NDArray[np.int64] = field(init=False)  # one per token, and NO_ID for an embedding that has no token id

    def __post_init__(self) -> None:
        id_arrays = [segment.ids if isinstance(segment, Embeddings) else segment for segment in self.segments]
        self.ids = np.concatenate(id_arrays) if id_arrays else np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.ids)

    def drop_prefix(self, token_count: int) -> PreparedPrompt:
        """Returns the prompt without its first `token_count` tokens, which must be text."""
        segments: list[Segment] = []
        for segment in self.segments:
            if token_count < len(segment):
                if isinstance(segment, Embeddings):
                    segments.append(Span(0, segment).slice_tokens(token_count, len(segment)).rows)
                else:
                    segments.append(segment[token_count:])
            token_count = max(token_count - len(segment), 0)
        return PreparedPrompt(segments, self.vision)


def materialize_prompt(prompt: PreparedPrompt, encoder: InputEncoder) -> Embeddings:
    """Returns an embedding for every token of `prompt`. The result shares no memory with the encoder cache."""
    parts = [
        segment if isinstance(segment, Embeddings) else Embeddings.wrap_unchecked(encoder.embed(segment), segment)
        for segment in prompt.segments
    ]
    is_text = len(parts) == 1 and not isinstance(prompt.segments[0], Embeddings)
    embeddings = parts[0] if is_text else concatenate_embeddings(parts)
    embeddings.vision = prompt.vision
    return embeddings
