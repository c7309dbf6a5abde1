"""A SIMD resize whose output equals Pillow's byte for byte. Pillow's own would dominate a small model's latency."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer import _core
from edgeinfer.common.hardware import guard_allocation
from edgeinfer.media.decoded_image import DecodedImage
from edgeinfer.media.image_memory import MEMORY_HINT
from edgeinfer.media.pixel_formats import Region

Pixels = NDArray[np.uint8]  # (height, width, 3)
_Float64Array = NDArray[np.float64]

# Values of `PIL.Image.Resampling`.
LANCZOS = 1
BICUBIC = 3

_FIXED_POINT_ONE = 1 << 22
_BAND_PIXELS = 1 << 18
_BAND_ALIGNMENT = 32  # the native kernel filters this many lines at a time
_BAND_BYTES_PER_PIXEL = 32  # the copies of a band during its conversion to RGB
_TAP_BYTES_PER_PIXEL = 400  # per pixel of the longest side: up to 7 taps, in several float64 temporaries


class ResizePass(NamedTuple):
    axis: int  # 0 is vertical, 1 is horizontal
    output_length: int


class _Filter(NamedTuple):
    evaluate: Callable[[_Float64Array], _Float64Array]
    support: int  # the radius beyond which it is zero


def _evaluate_bicubic(x: _Float64Array) -> _Float64Array:
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0))


def _evaluate_lanczos(x: _Float64Array) -> _Float64Array:
    return np.where(np.abs(x) < 3, np.sinc(x) * np.sinc(x / 3), 0)


_FILTERS = {LANCZOS: _Filter(_evaluate_lanczos, 3), BICUBIC: _Filter(_evaluate_bicubic, 2)}


def resize(pixels: Pixels, size: tuple[int, int], resample: int) -> Pixels:
    """Resizes to `size` (width, height). Filters other than `LANCZOS` and `BICUBIC` run in Pillow."""
    for axis, output_length in plan_passes((pixels.shape[1], pixels.shape[0]), size):
        pixels = _run_pass(pixels, axis, output_length, resample)
    return pixels


def resize_image(image: DecodedImage, size: tuple[int, int], resample: int) -> Pixels:
    """Like `resize`, but the first pass reads `image` in bands, so that no full-size RGB copy exists."""
    width, height = image.size
    axis, output_length = (plan_passes(image.size, size) or [ResizePass(1, width)])[0]
    line_length, line_count = (width, height) if axis else (height, width)
    band_lines = min(max(_BAND_PIXELS // line_length // _BAND_ALIGNMENT, 1) * _BAND_ALIGNMENT, line_count)
    peak_bytes = (
        3 * (line_count * output_length + size[0] * size[1])
        + _BAND_BYTES_PER_PIXEL * band_lines * line_length
        + _TAP_BYTES_PER_PIXEL * max(*image.size, *size)
    )
    with guard_allocation(f"resizing {image.name} to {size[0]} x {size[1]} pixels", peak_bytes, MEMORY_HINT):
        intermediate = np.empty((height, output_length, 3) if axis else (output_length, width, 3), np.uint8)
        for begin in range(0, line_count, band_lines):
            end = min(begin + band_lines, line_count)
            if axis:
                band = np.asarray(image.read_region(Region(0, begin, width, end)))
                intermediate[begin:end] = _run_pass(band, axis, output_length, resample)
            else:
                band = np.asarray(image.read_region(Region(begin, 0, end, height)))
                intermediate[:, begin:end] = _run_pass(band, axis, output_length, resample)
        return resize(intermediate, size, resample)


def plan_passes(input_size: tuple[int, int], output_size: tuple[int, int]) -> list[ResizePass]:
    """Returns the passes in order. Each rounds to 8 bits, so the order affects the result.

    It is the order of Pillow 13, whichever version is installed. Earlier versions nearly always start horizontally.
    """
    width_reduction = input_size[0] - output_size[0]
    height_reduction = input_size[1] - output_size[1]
    axes = (0, 1) if height_reduction > max(2 * width_reduction, 0) else (1, 0)
    return [ResizePass(axis, output_size[1 - axis]) for axis in axes if input_size[1 - axis] != output_size[1 - axis]]


def _run_pass(pixels: Pixels, axis: int, output_length: int, resample: int) -> Pixels:
    if pixels.shape[axis] == output_length:
        return pixels
    if resample in _FILTERS:
        return _core.filter_pixels(pixels, axis, *_compute_taps(pixels.shape[axis], output_length, resample))
    from PIL import Image

    size = (output_length, pixels.shape[0]) if axis else (pixels.shape[1], output_length)
    return np.asarray(Image.fromarray(pixels).resize(size, resample))


@lru_cache(8)
def _compute_taps(input_length: int, output_length: int, resample: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns the first input index of each output pixel, and its (output_length, tap_count) fixed-point weights."""
    evaluate, support = _FILTERS[resample]
    scale = input_length / output_length
    filter_scale = max(scale, 1)  # downscaling widens the filter
    centers = (np.arange(output_length)[:, None] + 0.5) * scale
    window_begin = (centers - support * filter_scale + 0.5).astype(np.int32).clip(0, input_length)
    window_end = (centers + support * filter_scale + 0.5).astype(np.int32).clip(0, input_length)
    tap_count = int((window_end - window_begin).max())
    starts = np.minimum(window_begin, input_length - tap_count)
    indices = starts + np.arange(tap_count)
    is_in_window = (window_begin <= indices) & (indices < window_end)
    weights = np.where(is_in_window, evaluate((indices - centers + 0.5) * (1 / filter_scale)), 0)
    weights /= weights.cumsum(axis=1)[:, -1:]  # a sequential sum, as in Pillow
    return starts.ravel(), (weights * _FIXED_POINT_ONE + np.copysign(0.5, weights)).astype(np.int32)
