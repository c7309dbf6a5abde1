"""The two kinds of image input: pixels (`RawImage`) and the output of an external encoder (`EncodedImage`)."""

from __future__ import annotations

import hashlib
import io
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.concurrency import cached_property
from edgeinfer.common.errors import InputError, InputTypeError
from edgeinfer.common.options import format_value
from edgeinfer.embeddings import Embeddings, is_float, to_array
from edgeinfer.media.decoded_image import DecodedImage
from edgeinfer.media.image_decoding import copy_pil_image, copy_pixel_array, decode_file, read_header
from edgeinfer.media.image_files import ImageFile, read_image_file
from edgeinfer.media.pixel_formats import CHANNEL_COUNTS, iterate_strips

if TYPE_CHECKING:
    from PIL.Image import Image


class RawImage:
    """An immutable snapshot of an image given as a path, file URL, data URL, bytes, PIL image or pixel array.

    The constructor reads a file and validates its header. Only `decode` and `rgb` decode it.
    """

    name: str  # for error messages
    size: tuple[int, int]  # (width, height) after applying the EXIF orientation
    _content: ImageFile | Image  # the encoded file, or a private copy of the upright RGB pixels
    _orientation: int

    def __init__(self, source: object) -> None:
        if isinstance(source, RawImage):
            vars(self).update(vars(source))
        elif isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | io.BytesIO):
            self._content = read_image_file(source)
            self.name = self._content.name
            self.size, self._orientation = read_header(self._content)
        elif _is_pil_image(source):
            self.name = "the PIL image"
            self._content = copy_pil_image(source, self.name)
            self.size = self._content.size
        elif _is_array(source):
            self.name = "the array"
            self._content = copy_pixel_array(to_array(source), self.name)
            self.size = self._content.size
        else:
            raise InputTypeError(
                f"{format_value(source)} is not an image", hint="pass a path, bytes, a PIL image or an array"
            )

    @cached_property
    def digest(self) -> bytes:
        """A content hash, for use as a cache key."""
        if isinstance(self._content, ImageFile):
            return b"file" + hashlib.sha256(self._content.data).digest()
        hasher = hashlib.sha256()
        for strip in iterate_strips(*self.size):
            hasher.update(self._content.crop(strip).tobytes())
        return repr(self.size).encode() + hasher.digest()

    def decode(self, min_size: tuple[int, int] | None = None) -> DecodedImage:
        """Raises `OutOfMemoryError` before decoding if the peak that the header implies is not available.

        A very large JPEG is decoded at 1/2, 1/4 or 1/8 scale if the result is at least `min_size` (width, height).
        """
        if isinstance(self._content, ImageFile):
            return decode_file(self._content, self._orientation, min_size)
        return DecodedImage(self._content, self.name)

    def rgb(self, min_size: tuple[int, int] | None = None) -> Image:
        """Returns the result of `decode` as a new upright RGB image. It takes more memory than `decode` alone."""
        return self.decode(min_size).copy_rgb()

    def __repr__(self) -> str:
        return f"RawImage({self.name!r}, size={self.size})"


class EncodedImage:
    """The embeddings of one image from the user's own encoder, after its projector.

    Attributes:
        rows: The embeddings, (tokens, hidden_size).
        grid: Their layout, as (height, width) in tokens.
        extras: DeepStack features, (tokens, layers, hidden_size), which are added after the decoder's first layers.
        tiles: For a split image, the number of tiles as (down, across), excluding the overview tile.
    """

    rows: NDArray[np.float32]
    grid: tuple[int, int] | None
    extras: NDArray[np.float32] | None
    tiles: tuple[int, int] | None

    def __init__(self, rows: object, grid: object = None, extras: object = None, tiles: object = None) -> None:
        array = to_array(rows)
        if array.ndim == 3:  # (tiles, tokens, hidden_size) or (height, width, hidden_size)
            array = array.reshape(array.shape[0] * array.shape[1], array.shape[2])
        validated = Embeddings(array, extras=extras)
        self.rows = validated.rows
        self.extras = validated.extras
        self.grid = None if grid is None else _parse_grid(grid, len(self.rows))
        self.tiles = None if tiles is None else _parse_integer_pair("tiles", tiles, "(down, across)")

    def __repr__(self) -> str:
        return f"EncodedImage(shape={self.rows.shape}, grid={self.grid})"


def parse_image_part(part: Mapping[Any, Any]) -> RawImage | EncodedImage:
    """Returns the image in a message's "image" or "image_url" content part."""
    keys = [key for key in ("image", "image_url", "url", "path", "base64") if part.get(key) is not None]
    if len(keys) != 1:
        raise InputError(
            f"the part has {' and '.join(keys) or 'no image'}",
            hint="pass {'type': 'image', 'image': a path, bytes, a PIL image or an array}",
        )
    source = part[keys[0]]
    if isinstance(source, Mapping):
        source = source.get("url", source)
    if keys == ["base64"] and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    encoder_fields = {key: part[key] for key in ("grid", "extras", "tiles") if part.get(key) is not None}
    if _is_array(source):
        array = to_array(source)
        if is_float(array) and (encoder_fields or _has_embeddings_shape(array)):
            return EncodedImage(array, **encoder_fields)
    if encoder_fields:
        raise InputError(
            f"{next(iter(encoder_fields))} applies to an encoder's float embeddings, not {format_value(source)}",
            hint="omit it",
        )
    return source if isinstance(source, RawImage | EncodedImage) else RawImage(source)


def _is_pil_image(source: object) -> TypeGuard[Image]:
    """Avoids importing Pillow: no PIL image exists unless it has been imported."""
    return "PIL.Image" in sys.modules and isinstance(source, sys.modules["PIL.Image"].Image)


def _is_array(source: object) -> bool:
    return isinstance(source, list | tuple) or hasattr(source, "__array__")


def _has_embeddings_shape(array: NDArray[Any]) -> bool:
    """A float array holds pixels only if it has a channel axis. (n, d) and (1, n, d) are embeddings."""
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] not in CHANNEL_COUNTS and len(array) not in (3, 4))


def _parse_integer_pair(name: str, value: object, description: str) -> tuple[int, int]:
    pair = to_array(value)
    if pair.shape != (2,) or pair.dtype.kind not in "iu" or pair.min() < 1:
        raise InputError(f"{name} is {format_value(value)}", hint=f"pass {description}, as two positive integers")
    return int(pair[0]), int(pair[1])


def _parse_grid(grid: object, token_count: int) -> tuple[int, int]:
    height, width = _parse_integer_pair("grid", grid, "(height, width) in tokens")
    if height * width != token_count:
        raise InputError(
            f"a grid of {height} x {width} has {height * width} tokens, but the image has {token_count} embeddings",
            hint="count the grid in tokens, after any merging of patches",
        )
    return height, width
