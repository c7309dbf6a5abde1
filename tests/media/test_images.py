"""Every type of image source decodes to upright RGB pixels or raises a specific error."""

import base64
import io
import os
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.typing import NDArray
from PIL import Image, ImageFile, features

from edgeinfer import Error, InputError, InputTypeError, NotFoundError, UnsupportedError
from edgeinfer.media import image_decoding, pixel_formats
from edgeinfer.media.images import EncodedImage, RawImage, parse_image_part

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

# Blocks of 16 pixels, which JPEG preserves almost exactly.
RGB = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(16, 0).repeat(16, 1)
GRAY = RGB[..., 0]
EMBEDDINGS = np.random.default_rng(1).standard_normal((6, 8), np.float32)
FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", *(["AVIF"] if features.check("avif") else [])]
# The pixels that a camera stores for RGB, by EXIF orientation.
STORED_PIXELS = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


@pytest.fixture(autouse=True, scope="module")
def _use_small_strips() -> Iterator[None]:
    """Splits the small test images into several strips."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixel_formats, "STRIP_PIXELS", 500)
        yield


def encode_image(pixels: Any, image_format: str = "PNG", **settings: Any) -> bytes:
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.ascontiguousarray(pixels))
    lossless_settings = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(image_format, {})
    file = io.BytesIO()
    image.save(file, image_format, **lossless_settings, **settings)
    return file.getvalue()


def make_exif(orientation: int) -> Image.Exif:
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def make_png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def encode_with_declared_size(image_format: str, width: int, height: int) -> bytes:
    """Returns a small file whose header declares a different size."""
    data = encode_image(RGB, image_format)
    if image_format == "PNG":
        return data[:8] + make_png_chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]
    if image_format == "GIF":
        return data[:6] + struct.pack("<HH", width, height) + data[10:]
    start = data.index(b"\xff\xc0") + 5
    return data[:start] + struct.pack(">HH", height, width) + data[start + 4 :]


def assert_decodes_to(source: object, expected: NDArray[Any], tolerance: int = 0) -> None:
    raw_image = source if isinstance(source, RawImage) else parse_image_part({"image": source})
    assert isinstance(raw_image, RawImage)
    image = raw_image.rgb()
    assert (image.mode, image.size, raw_image.size) == ("RGB", expected.shape[1::-1], expected.shape[1::-1])
    assert np.abs(np.asarray(image, int) - np.atleast_3d(expected)).max() <= tolerance


def test_all_source_types_decode_to_equal_pixels(tmp_path: Path) -> None:
    data = encode_image(RGB)
    path = tmp_path / "a café #1.jpg"  # the format is detected from the content, not the suffix
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    wrapped = base64.encodebytes(data).decode().replace("=", "")
    urls = [path.as_uri(), f"data:image/png;base64,{text}", f"DATA:image/png;BASE64,{wrapped}"]
    files = [path, str(path), data, bytearray(data), io.BytesIO(data), Image.open(path), RawImage(path), *urls]
    arrays = [RGB, RGB[None], RGB.transpose(2, 0, 1), RGB.tolist(), RGB.astype(np.uint16) * 257, RGB.astype(float)]
    for source in (*files, *arrays, RGB / 255, (RGB / 255).transpose(2, 0, 1).astype(np.float16)):
        assert_decodes_to(source, RGB)
    for part in ({"url": urls[1]}, {"path": path}, {"base64": text}, {"image_url": {"url": urls[1], "detail": "low"}}):
        assert_decodes_to(parse_image_part(part), RGB)


@pytest.mark.parametrize("orientation", STORED_PIXELS)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(image_format: str, orientation: int) -> None:
    data = encode_image(STORED_PIXELS[orientation], image_format, exif=make_exif(orientation))
    tolerance = 2 if image_format == "JPEG" else 0  # the rounding of the YCbCr round trip
    for source in (data, Image.open(io.BytesIO(data)), RawImage(data).rgb()):
        assert_decodes_to(source, RGB, tolerance)


def test_trailing_png_exif_is_applied_and_damaged_exif_is_ignored() -> None:
    data = encode_image(STORED_PIXELS[6])
    assert_decodes_to(data[:-12] + make_png_chunk(b"eXIf", make_exif(6).tobytes()[6:]) + data[-12:], RGB)
    for tags in (b"Exif\0\0nonsense", make_exif(6).tobytes()[:18], make_exif(77)):
        assert_decodes_to(encode_image(RGB, "JPEG", exif=tags), RGB, 2)


def test_grayscale_palette_and_cmyk_convert_to_rgb() -> None:
    assert_decodes_to(encode_image(GRAY), GRAY)
    assert_decodes_to(GRAY, GRAY)
    assert_decodes_to(encode_image(GRAY > 127), (GRAY > 127) * 255)
    assert_decodes_to(GRAY > 127, (GRAY > 127) * 255)
    for image_format in ("PNG", "GIF", "BMP"):
        assert_decodes_to(encode_image(Image.fromarray(RGB).quantize(), image_format), RGB)
    for image_format in ("JPEG", "TIFF"):
        assert_decodes_to(encode_image(Image.fromarray(RGB).convert("CMYK"), image_format), RGB, 2)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_16_bit_values_are_scaled_not_clipped(image_format: str) -> None:
    data = encode_image(GRAY.astype(np.uint16) * 257, image_format)
    assert_decodes_to(data, GRAY)
    assert_decodes_to(Image.open(io.BytesIO(data)), GRAY)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("gain", [1, 16])
def test_dark_16_bit_file_is_not_brightened(image_format: str, gain: int) -> None:
    wide_values = GRAY.astype(np.uint16) * gain
    assert_decodes_to(encode_image(wide_values, image_format), np.rint(wide_values / 257))


@pytest.mark.parametrize("kind", ["u1", "u2", ">u2", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_color_and_alpha_ranges_are_inferred_independently(kind: str) -> None:
    is_float = np.dtype(kind).kind == "f"
    mask = GRAY > 127
    white_levels = (
        [1, 255] if is_float else [white_level for white_level in (255, 65535) if white_level <= np.iinfo(kind).max]
    )
    for white_level in white_levels:
        color = RGB * (white_level / 255)
        assert_decodes_to(color.astype(kind), RGB)
        for opaque in {1, *white_levels}:
            assert_decodes_to(np.dstack([color, np.full(GRAY.shape, opaque)]).astype(kind), RGB)
            assert_decodes_to(np.dstack([color, mask * opaque]).astype(kind), np.where(mask[..., None], RGB, 255))


@pytest.mark.parametrize(
    "pixels",
    [
        RGB.astype(np.uint16) * 4,
        RGB.astype(np.uint16) * 16,
        RGB.astype(np.int32) + 50,
        RGB / 200,
        np.dstack([RGB, np.zeros_like(GRAY)]),
        np.dstack([RGB, np.full(GRAY.shape, 1.1)]),
    ],
)
def test_array_with_an_ambiguous_range_is_rejected(pixels: NDArray[Any]) -> None:
    with pytest.raises(InputError, match=r"\d, which would (show black|hide the image).*; .*uint8"):
        RawImage(pixels)


def test_dark_array_within_its_range_is_accepted() -> None:
    for dark in (RGB // 64, RGB // 128):
        for pixels in (dark, dark.astype(np.int64), dark / 255):
            assert_decodes_to(pixels, dark)
    for kind in (np.uint8, np.uint16, float):
        assert_decodes_to(np.zeros(RGB.shape, kind), RGB * 0)


def test_big_endian_and_float_grayscale_tiff() -> None:
    assert_decodes_to(encode_image((GRAY.astype(np.uint16) * 256 + 128).astype(">u2"), "TIFF"), GRAY, 1)
    assert_decodes_to(encode_image(GRAY.astype(np.float32) / 255, "TIFF"), GRAY)


def test_transparency_is_composited_over_white() -> None:
    is_transparent = GRAY[0, 0] == GRAY
    alpha = np.where(is_transparent, 0, 255).astype(np.uint8)
    color = np.where(is_transparent[..., None], 255, RGB)
    gray = np.where(is_transparent, 255, GRAY)
    palette = Image.fromarray(RGB).quantize()
    assert_decodes_to(np.dstack([RGB, alpha]), color)
    assert_decodes_to(encode_image(np.dstack([RGB, alpha])), color)
    assert_decodes_to(encode_image(np.dstack([GRAY, alpha])), gray)
    assert_decodes_to(encode_image(RGB, transparency=tuple(RGB[0, 0].tolist())), color)
    assert_decodes_to(encode_image(GRAY.astype(np.uint16) * 257, transparency=int(GRAY[0, 0]) * 257), gray)
    for image_format in ("PNG", "GIF"):
        assert_decodes_to(encode_image(palette, image_format, transparency=palette.getpixel((0, 0))), color)
    assert_decodes_to(np.dstack([RGB, np.full_like(GRAY, 51)]), np.rint(RGB * 0.2 + 204), 1)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pillow_mode_converts_to_rgb(mode: str) -> None:
    assert RawImage(Image.new(mode, (3, 2))).rgb().mode == "RGB"


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_animation_decodes_to_its_first_frame(image_format: str) -> None:
    assert_decodes_to(encode_image(RGB, image_format, save_all=True, append_images=[Image.fromarray(255 - RGB)]), RGB)


@pytest.mark.parametrize("shape", [(1, 1, 3), (10, 10000, 3), (3, 5, 3)])
def test_tiny_and_elongated_images(shape: tuple[int, ...]) -> None:
    pixels = np.random.default_rng(2).integers(0, 256, shape, np.uint8)
    assert_decodes_to(pixels, pixels)
    assert_decodes_to(encode_image(pixels), pixels)


def test_image_is_a_snapshot_with_a_content_digest(tmp_path: Path) -> None:
    path = tmp_path / "a.bmp"
    pixels = RGB.copy()
    image = Image.fromarray(RGB)
    path.write_bytes(encode_image(RGB, "BMP"))
    snapshots = [RawImage(source) for source in (path, pixels, image)]
    status = path.stat()
    assert [RawImage(source).digest for source in (path, pixels, image)] == [
        raw_image.digest for raw_image in snapshots
    ]
    pixels[5, 5, 0] ^= 1
    image.putpixel((5, 5), tuple(pixels[5, 5].tolist()))
    path.write_bytes(encode_image(pixels, "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for raw_image, source in zip(snapshots, (path, pixels, image), strict=True):
        assert_decodes_to(raw_image, RGB)
        assert raw_image.digest != RawImage(source).digest
    assert RawImage(RGB).digest != RawImage(RGB.reshape(48, 32, 3)).digest


def test_only_a_very_large_jpeg_is_decoded_at_reduced_scale(monkeypatch: pytest.MonkeyPatch) -> None:
    raw_image = RawImage(encode_image(STORED_PIXELS[6], "JPEG", exif=make_exif(6)))
    assert raw_image.rgb(min_size=(12, 8)).size == (48, 32)
    monkeypatch.setattr(image_decoding, "_MAX_FULL_SCALE_PIXELS", 1000)
    assert [raw_image.rgb(size).size for size in ((12, 8), (13, 8), None)] == [(12, 8), (24, 16), (48, 32)]
    assert np.abs(np.asarray(raw_image.rgb((12, 8)), int) - RGB[::4, ::4]).max() <= 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_pixel_limit_admits_phone_photos_and_is_checked_without_decoding(
    image_format: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    original_limit = Image.MAX_IMAGE_PIXELS
    for size in ((12000, 9000), (16320, 12240)):
        assert RawImage(encode_with_declared_size(image_format, *size)).size == size
    with pytest.raises(InputError, match="20000 x 12501 pixels, past the limit of 250 megapixels"):
        RawImage(encode_with_declared_size(image_format, 20000, 12501))
    with pytest.raises(InputError, match="more pixels than Pillow's limit"):
        RawImage(encode_with_declared_size("GIF", 65535, 65535))
    assert original_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("image_format", FORMATS)
def test_truncated_file_is_rejected(image_format: str) -> None:
    data = encode_image(np.random.default_rng(3).integers(0, 256, (40, 40, 3), np.uint8), image_format)
    assert RawImage(data).rgb().size == (40, 40)
    for length in (0, 3, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InputError, match="damaged"):
            RawImage(data[:length]).rgb()


@settings(max_examples=300)
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 200), st.integers(0, 255), min_size=1, max_size=3))
def test_corrupted_file_decodes_or_raises_a_one_line_error(image_format: str, changes: dict[int, int]) -> None:
    data = bytearray(encode_image(RGB, image_format))
    for offset, value in changes.items():
        data[offset % len(data)] = value
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_decoding, "MAX_PIXELS", 10**6)
        try:
            raw_image = RawImage(data)
            image = raw_image.rgb()
        except Error as error:
            assert "\n" not in str(error) and "; " in str(error)
        else:
            assert (image.mode, image.size) == ("RGB", raw_image.size)


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        ({"image": "absent.png"}, NotFoundError, "absent.png does not exist"),
        ({"image": "."}, InputError, "not a regular file"),
        ({"image": "a\0b"}, InputError, "cannot be read"),
        ({"image": "QUJD" * 2000}, InputError, "cannot be read .* data URL"),
        ({"image": __file__}, InputError, "test_images.py is not an image"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"}, InputError, "not an image .* JPEG, PNG"),
        ({"image": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"}, UnsupportedError, "HEIC .* export it as JPEG"),
        ({"image_url": {"url": "https://example.invalid/a.png"}}, UnsupportedError, "fetches no images; download"),
        ({"url": "data:image/png;base64,A"}, InputError, "not valid base64"),
        ({}, InputError, "no image"),
        ({"url": "a", "path": "b"}, InputError, "url and path"),
        ({"image": 7}, InputTypeError, "7 is not an image"),
        ({"image": np.zeros((0, 5, 3), np.uint8)}, InputError, "empty"),
        ({"image": np.stack([RGB, RGB])}, InputError, r"shape \(2, 32, 48, 3\)"),
        ({"image": np.broadcast_to(np.uint8(0), (20000, 20000))}, InputError, "past the limit"),
        ({"image": RGB.astype(complex)}, InputTypeError, "complex128"),
        ({"image": RGB.transpose(2, 0, 1) / 128 - 1}, InputError, "before it is normalized"),
        ({"image": RGB * np.nan}, InputError, "nan"),
        ({"image": RGB, "grid": (1, 1)}, InputError, "grid applies to an encoder's float embeddings"),
        ({"image": EMBEDDINGS, "grid": (2, 4)}, InputError, "8 tokens, but the image has 6 embeddings"),
        *(
            ({"image": EMBEDDINGS, "grid": grid}, InputError, "two positive")
            for grid in (6, (-2, -3), (1, 2, 3), (2.0, 3))
        ),
        ({"image": EMBEDDINGS, "tiles": (0, 2)}, InputError, r"tiles is \(0, 2\)"),
        ({"image": EMBEDDINGS * np.nan}, InputError, "nan at row 0"),
        ({"image": EMBEDDINGS, "extras": EMBEDDINGS}, InputError, r"\(6, layers, 8\)"),
    ],
)
def test_error_message_names_the_cause(part: dict[str, Any], error: type[Error], message: str) -> None:
    with pytest.raises(error, match=message):
        parse_image_part(part)


@pytest.mark.parametrize(
    "rows", [EMBEDDINGS, EMBEDDINGS[None], EMBEDDINGS.reshape(2, 3, 8), EMBEDDINGS.tolist(), EncodedImage(EMBEDDINGS)]
)
def test_floats_without_a_channel_axis_are_embeddings(rows: Any) -> None:
    encoded = parse_image_part({"image": rows})
    assert isinstance(encoded, EncodedImage) and encoded.grid is None
    np.testing.assert_array_equal(encoded.rows, EMBEDDINGS, strict=True)


def test_grid_field_marks_floats_as_embeddings() -> None:
    encoded = parse_image_part(
        {"image": EMBEDDINGS.reshape(3, 2, 8), "grid": np.array([3, 2]), "extras": EMBEDDINGS[:, None]}
    )
    assert isinstance(encoded, EncodedImage) and encoded.grid == (3, 2)
    np.testing.assert_array_equal(encoded.extras, encoded.rows[:, None], strict=True)


def test_tiles_field_marks_floats_as_embeddings() -> None:
    encoded = parse_image_part({"image": EMBEDDINGS.reshape(3, 2, 8), "tiles": [1, 2]})
    assert isinstance(encoded, EncodedImage) and (encoded.tiles, encoded.rows.shape) == ((1, 2), (6, 8))


def test_importing_the_model_does_not_import_pillow() -> None:
    subprocess.run(
        [sys.executable, "-c", "import sys, edgeinfer.api.model; assert 'PIL' not in sys.modules"], check=True
    )
