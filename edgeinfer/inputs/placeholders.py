"""Image placeholders: token ranges that are reserved from an image's size, and later filled with its features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.errors import CheckpointError
from edgeinfer.common.options import Options
from edgeinfer.embeddings import NO_ID, Embeddings
from edgeinfer.inputs.messages import Part
from edgeinfer.inputs.prepared import InputEncoder, VisionTiming
from edgeinfer.media.images import EncodedImage, RawImage
from edgeinfer.models.vision.base import Features, ImageLayout, VisionModel


@dataclass(frozen=True, eq=False)
class ImagePlaceholder:
    """The range of prompt tokens that one tile of an image occupies."""

    image: RawImage | EncodedImage
    layout: ImageLayout
    tile_index: int
    token_id: int

    def __len__(self) -> int:
        return self.layout.tokens_per_tile

    @property
    def ids(self) -> NDArray[np.int64]:
        return np.full(len(self), self.token_id, np.int64)

    def select_embeddings(self, features: Features | EncodedImage) -> Embeddings:
        """Returns this tile's view of `features`, which cover the whole image."""
        tile = slice(self.tile_index * len(self), (self.tile_index + 1) * len(self))
        grid = self.layout.grid
        positions = np.indices((1, grid.height, grid.width), np.int32).reshape(3, -1).T if grid else None
        extras = None if features.extras is None else features.extras[tile]
        return Embeddings.wrap_unchecked(features.rows[tile], np.full(len(self), NO_ID, np.int64), positions, extras)


def expand_images(
    parts: Sequence[Part],
    vision_model: VisionModel | None,
    tokenizer: Tokenizer,
    options: Options,
    history_ids: Sequence[int],
) -> list[str | Embeddings | ImagePlaceholder]:
    """Replaces each image with the architecture's marker text and placeholders.

    Adjacent strings are merged, so that they are tokenized together. For architectures that number their images,
    numbering continues after the images in `history_ids`.
    """
    expanded: list[str | Embeddings | ImagePlaceholder] = []
    image_index = 0
    if vision_model and vision_model.image_index_token:
        image_index = history_ids.count(tokenizer.get_token_id(vision_model.image_index_token))

    def append_part(part: str | Embeddings | ImagePlaceholder) -> None:
        if isinstance(part, str) and expanded and isinstance(expanded[-1], str):
            expanded[-1] += part
        else:
            expanded.append(part)

    for part in parts:
        if isinstance(part, str | Embeddings):
            append_part(part)
            continue
        assert vision_model is not None
        token_id = tokenizer.get_token_id(vision_model.image_token)
        if token_id is None:
            raise CheckpointError(
                f"the tokenizer lacks {vision_model.image_token}, which images need",
                hint="use the model's own tokenizer",
            )
        if isinstance(part, RawImage):
            layout = vision_model.plan_raw_image(part, options.split_images, options.max_pixels)
        else:
            layout = vision_model.plan_encoded_image(part)
        prefix, *tile_suffixes = vision_model.get_delimiters(layout, image_index)
        append_part(prefix)
        for tile_index, suffix in enumerate(tile_suffixes):
            expanded += [ImagePlaceholder(part, layout, tile_index, token_id), suffix]
        image_index += 1
    return expanded


def encode_placeholders(
    placeholders: Sequence[ImagePlaceholder], encoder: InputEncoder, options: Options
) -> tuple[dict[ImagePlaceholder, Embeddings], VisionTiming | None]:
    """Returns the embeddings of each placeholder, and the image encoder's total timing if it ran."""
    embeddings = {}
    total_timing = None
    features: Features | EncodedImage
    for placeholder in placeholders:
        if isinstance(placeholder.image, EncodedImage):
            features = placeholder.image
        elif placeholder.tile_index == 0:
            features, timing = encoder.encode_image(placeholder.image, placeholder.layout, options)
            if timing is not None:
                seconds, device = timing
                total_timing = (seconds + (total_timing[0] if total_timing else 0.0), device)
        embeddings[placeholder] = placeholder.select_embeddings(features)
    return embeddings, total_timing
