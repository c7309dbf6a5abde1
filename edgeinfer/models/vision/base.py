"""The interface of a vision model: image tiling, the text around image tokens, and the encoder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import InputError
from edgeinfer.ir.program import Floats, Program, Weight
from edgeinfer.media.images import EncodedImage, RawImage
from edgeinfer.media.resize import Pixels
from edgeinfer.models.builder import Builder
from edgeinfer.models.vision.pixels import Size, TileSpec, tiles

MAX_PATCHES = 1 << 16  # per encoder step
MAX_SIDE = 1 << 16  # JPEG's limit. Resize tables grow with the side, to gigabytes for a narrow image in a small file.


@dataclass(frozen=True)
class ImageLayout:
    """The tiles and token counts of one image. They depend only on its size, so `tokenize` decodes no pixels."""

    tile_specs: tuple[TileSpec, ...]  # empty for user-supplied embeddings
    tokens_per_tile: int
    split: Size | None = None  # the tile grid, excluding the overview tile
    grid: Size | None = None  # the token grid, for architectures with M-RoPE


@dataclass(frozen=True)
class Features:
    rows: Floats
    extras: Floats | None = None  # as in `Embeddings`

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + (0 if self.extras is None else self.extras.nbytes)


class Run(Protocol):
    def __call__(
        self, program: Program, inputs: Mapping[str, Floats], output_count: int | None = None
    ) -> Mapping[str, Floats]:
        """Runs `program` once. Returns its outputs by name, for the last `output_count` tokens (default: all)."""


@dataclass(frozen=True)
class Encoder:
    """`encode` runs one tile through `programs`, using the caller's `Run`: a device, calibration or a diagnostic."""

    programs: list[Program]
    encode: Callable[[Pixels, Run], Features]

    @property
    def weights(self) -> list[Weight]:
        return [weight for program in self.programs for weight in program.weights]


class VisionModel(ABC):
    """Created from config.json and the image processor's settings. Only `build_encoder` accesses tensors."""

    placeholder: str  # the text that the chat template emits for an image
    image_token: str  # the placeholder token for each image embedding
    image_index_token: str | None = None  # precedes each image's index, if a conversation's images are numbered
    prefixes: tuple[str, ...]  # of the encoder's tensors
    patch_size: int
    resample: int  # a Pillow filter id

    @abstractmethod
    def __init__(self, config: Config, settings: Config) -> None: ...

    @abstractmethod
    def plan_layout(self, size: Size, split: bool, max_pixels: int | None) -> ImageLayout: ...

    @abstractmethod
    def plan_encoded_image(self, image: EncodedImage) -> ImageLayout: ...

    @abstractmethod
    def get_delimiters(self, layout: ImageLayout, index: int) -> list[str]:
        """Returns the text before each tile's embeddings and after the last, for the prompt's image `index`."""

    @abstractmethod
    def build_encoder(self, b: Builder) -> Encoder: ...

    def plan_raw_image(self, image: RawImage, split: bool, max_pixels: int | None) -> ImageLayout:
        try:
            if max(image.size) > MAX_SIDE:
                raise InputError(f"a side may have at most {MAX_SIDE}", hint="crop it, or scale it down")
            layout = self.plan_layout(Size(*image.size), split, max_pixels)
            patches = max(spec.tile.area for spec in layout.tile_specs) // self.patch_size**2
            if patches > MAX_PATCHES:
                raise InputError(
                    f"that makes {patches} patches, past the limit of {MAX_PATCHES}", hint="lower max_pixels"
                )
        except InputError as error:
            raise InputError(f"{image.name} is {image.size[0]} x {image.size[1]} pixels: {error}") from None
        return layout

    def make_single_tile(self, image: RawImage, max_pixels: int) -> Pixels:
        (tile,) = tiles(image, self.plan_raw_image(image, False, max_pixels).tile_specs, self.resample)
        return tile


def plan_tiled_embeddings(image: EncodedImage, tokens_per_tile: int) -> ImageLayout:
    """Returns the layout of user-supplied embeddings, for architectures with a fixed token count per tile."""
    split = image.tiles and Size(*image.tiles[::-1])
    slots = tokens_per_tile * (split.area + 1 if split else 1)
    if len(image.rows) != slots:
        kind = f"of {split.height} x {split.width} tiles and an overview" if split else "of one tile"
        raise InputError(
            f"the image has {len(image.rows)} rows, but this model has {slots} slots for an image {kind}",
            hint=f"pass {tokens_per_tile} rows a tile, and for a split image its 'tiles': (down, across)",
        )
    return ImageLayout((), tokens_per_tile, split)
