"""The native resize equals Pillow's byte for byte."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from edgeinfer import _core
from edgeinfer.media.decoded_image import DecodedImage
from edgeinfer.media.resize import BICUBIC, LANCZOS, plan_passes, resize, resize_image

SIZES = st.tuples(st.integers(1, 150), st.integers(1, 150))
BILINEAR = 2


def make_random_pixels(width, height, channel_count=3):
    """Many values are 0 or 255, so that the filter overshoots both ends of the range."""
    return np.random.default_rng(0).integers(-200, 456, (height, width, channel_count)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("resample", [LANCZOS, BICUBIC, BILINEAR])
@given(input_size=SIZES, output_size=SIZES)
@example(input_size=(1021, 67), output_size=(2048, 33))
@example(input_size=(3, 2000), output_size=(14, 700))
@example(input_size=(4000, 5), output_size=(3, 64))
def test_resize_equals_pillow(resample, input_size, output_size):
    pixels = make_random_pixels(*input_size)
    expected = Image.fromarray(pixels)
    if tuple(map(int, Image.__version__.split(".")[:2])) < (13, 1):  # these versions order the passes differently
        for axis, length in plan_passes(input_size, output_size):
            expected = expected.resize((length, expected.height) if axis else (expected.width, length), resample)
    np.testing.assert_array_equal(resize(pixels, output_size, resample), expected.resize(output_size, resample))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resample", Image.Resampling)
def test_banded_resize_equals_resizing_a_full_copy(orientation, resample, monkeypatch):
    monkeypatch.setattr("edgeinfer.media.resize._BAND_PIXELS", 100)
    stored = Image.fromarray(make_random_pixels(90, 75, channel_count=4))
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB"))
    image = DecodedImage(stored, "the image", orientation)
    for size in ((31, 40), (80, 9), (140, 160), image.size):  # both pass orders, upscaling, and no pass
        np.testing.assert_array_equal(resize_image(image, size, resample), resize(pixels, size, resample))


@pytest.mark.parametrize("start", [-1, 3, 2**31 - 1])
def test_taps_outside_the_image_are_rejected(start):
    with pytest.raises(ValueError, match="outside"):
        _core.filter_pixels(make_random_pixels(4, 9), 1, np.array([start], np.int32), np.ones((1, 2), np.int32))
