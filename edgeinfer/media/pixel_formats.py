"""Converts PIL images of any mode, and pixel arrays of any dtype, to 8-bit RGB."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.errors import InputError, InputTypeError
from edgeinfer.embeddings import is_float

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNEL_COUNTS = (1, 3, 4)
STRIP_PIXELS = 1 << 16
_MIN_VISIBLE_LEVEL = 16  # out of 255; an image looks blank if all its color or alpha values are below this


class Region(NamedTuple):
    """A rectangle in the form that Pillow's `crop` and `paste` take."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)


def iterate_strips(width: int, height: int) -> Iterator[Region]:
    """Covers an image in row-major order with rectangles of at most `STRIP_PIXELS` pixels."""
    row_count = max(STRIP_PIXELS // width, 1)
    for top in range(0, height, row_count):
        for left in range(0, width, STRIP_PIXELS):
            yield Region(left, top, min(left + STRIP_PIXELS, width), min(top + row_count, height))


def find_image_white_level(image: Image, name: str) -> int | None:
    """Returns the value of white in a 16-bit, 32-bit or float image, or None for an 8-bit one."""
    if image.mode.startswith("I;16"):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    value_range = _measure_range(np.asarray(image.crop(strip)) for strip in iterate_strips(*image.size))
    return _select_white_level(value_range, [1, 255] if image.mode == "F" else [255, 65535], name)


def convert_to_rgb(image: Image, white_level: int | None = None) -> Image:
    """Composites transparency over white. It makes several copies, so large images go through it in strips.

    `white_level` scales the modes with more than 8 bits, which Pillow would clip at 255.
    """
    from PIL import Image

    if white_level is not None:
        values = np.asarray(image)
        gray = _scale_to_uint8(values, white_level)
        transparent_value = image.info.get("transparency")
        if transparent_value is not None:
            gray[values == transparent_value] = 255
        image = Image.fromarray(gray)
    if image.has_transparency_data:
        if image.mode == "La":  # which Pillow converts only to LA
            image = image.convert("LA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_channels_last(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Returns a (height, width, channels) view of one image's pixels."""
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in CHANNEL_COUNTS:
        raise InputError(
            f"{name} has the shape {array.shape}",
            hint="pass one image's pixels, with 1, 3 or 4 channels first or last, "
            "or an encoder's output as (tokens, hidden_size) floats",
        )
    return pixels


def convert_array_to_rgb(pixels: NDArray[Any], name: str) -> Image:
    """Copies a (height, width, channels) array to an RGB image. Its value range is inferred from dtype and values."""
    from PIL import Image

    height, width, channel_count = pixels.shape
    color = pixels[..., 0] if channel_count == 1 else pixels[..., :3]
    white_level = _find_color_white_level(color, name)
    opaque_level = _find_opaque_level(pixels[..., 3], name) if channel_count == 4 else None
    output = Image.new("RGB", (width, height))
    for strip in iterate_strips(width, height):
        part = Image.fromarray(_scale_to_uint8(color[strip.slices], white_level))
        if opaque_level is not None:
            part.putalpha(Image.fromarray(_scale_to_uint8(pixels[strip.slices][..., 3], opaque_level)))
        output.paste(convert_to_rgb(part), strip)
    return output


class _ValueRange(NamedTuple):
    minimum: np.float32
    maximum: np.float32


def _measure_range(parts: Iterable[NDArray[Any]]) -> _ValueRange:
    """Both bounds are NaN if any value is."""
    with np.errstate(over="ignore", invalid="ignore"):
        bounds = np.array([(part.min(), part.max()) for part in parts], np.float32)
    return _ValueRange(bounds.min(), bounds.max())


def _find_color_white_level(color: NDArray[Any], name: str) -> int:
    """Rejects values just above one white level, since they would be almost black relative to the next."""
    if color.dtype == np.uint8:
        return 255
    candidates = _list_white_levels(color, name)
    value_range = _measure_range([color])
    white_level = _select_white_level(value_range, candidates, name)
    if value_range.maximum > candidates[0] and not _is_visible(value_range, white_level):
        raise InputError(
            f"{name} holds values up to {value_range.maximum:g}, which would show black where white is "
            f"{candidates[-1]}",
            hint="scale it to uint8, with 255 for white",
        )
    return white_level


def _find_opaque_level(alpha: NDArray[Any], name: str) -> int:
    """Alpha has its own range, since a plane of ones is often stacked on color values up to 255."""
    candidates = sorted({1, *_list_white_levels(alpha, name)})
    value_range = _measure_range([alpha])
    opaque_level = _select_white_level(value_range, candidates, f"{name}'s alpha channel")
    if not _is_visible(value_range, opaque_level):
        raise InputError(
            f"{name}'s alpha channel is at most {value_range.maximum:g}, which would hide the image",
            hint="pass only the three color channels, or uint8 with 255 for opaque",
        )
    return opaque_level


def _is_visible(value_range: _ValueRange, white_level: int) -> bool:
    return bool(_scale_to_uint8(np.array([value_range.maximum]), white_level)[0] >= _MIN_VISIBLE_LEVEL)


def _list_white_levels(pixels: NDArray[Any], name: str) -> list[int]:
    """Returns the values that may represent white in the dtype of `pixels`, in ascending order."""
    if is_float(pixels):
        return [1, 255]
    if pixels.dtype.kind not in "biu":
        raise InputTypeError(f"{name} has the type {pixels.dtype}", hint="pass pixels as uint8")
    return {"b1": [1], "u1": [255]}.get(pixels.dtype.str[1:], [255, 65535])


def _select_white_level(value_range: _ValueRange, candidates: list[int], name: str) -> int:
    """Returns the first candidate that no value exceeds."""
    minimum, maximum = value_range
    for white_level in candidates:
        if minimum >= 0 and maximum < white_level * 1.001:  # resizing floats can overshoot by a rounding error
            return white_level
    raise InputError(
        f"{name} holds values from {minimum:g} to {maximum:g}, but pixel values range from 0 to "
        f"{' or '.join(map(str, candidates))}",
        hint="pass the image before it is normalized, or an encoder's output as (tokens, hidden_size) floats",
    )


def _scale_to_uint8(pixels: NDArray[Any], white_level: int) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8 and white_level == 255:
        return pixels
    values = pixels.astype(np.float32)
    values *= 255 / white_level
    return np.rint(values, out=values).astype(np.uint8)
