"""Estimates the peak memory of decoding an image from its header, so that it can be checked in advance."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

MEMORY_HINT = "scale the image down"
ORIENTATION_TAG = 0x0112

_ROW_POINTER_BYTES = 8
_FIXED_BYTES = 4 << 20  # the decoder's tables and the read buffer
_SCANLINE_BYTES_PER_PIXEL = 32  # PNG keeps two 16-bit RGBA rows, and libtiff and Pillow another each
# What a decoder needs per pixel in addition to Pillow's image, by format or by the name of Pillow's codec.
_DECODER_BYTES_PER_PIXEL = {
    "WEBP": 13,  # two RGBA canvases, the frame as `bytes` or as lossless ARGB, and an alpha plane
    "AVIF": 16,  # 16-bit YUVA planes, the RGBA frame and its copy as `bytes`
    "GIF": 1,  # the area that the frame's disposal restores
    "bmp_rle": 3,  # the codecs written in Python grow a bytearray and then copy it
    "ppm": 9,
    "ppm_plain": 9,
}
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_SAMPLES_PER_PIXEL = 277
_TIFF_ROWS_PER_STRIP = 278
_TIFF_TILE_WIDTH = 322
_TIFF_TILE_LENGTH = 323


def estimate_decode_bytes(image: Image, stored_size: tuple[int, int], file_bytes: int) -> int:
    """Returns the peak for decoding the opened `image`. Several of Pillow's plugins copy the file's `file_bytes`.

    `stored_size` is the size in the file, which exceeds `image.size` if a JPEG is decoded at a reduced scale.
    """
    decoder_bytes = _estimate_decoder_bytes(image, stored_size)
    return get_image_bytes(image.mode, image.size) + decoder_bytes + file_bytes + _FIXED_BYTES


def estimate_open_bytes(data: bytes) -> int:
    """Returns what opening the file may allocate before its header is available: the canvases of GIF and WebP."""

    def read_integer(offset: int, length: int) -> int:
        return int.from_bytes(data[offset : offset + length], "little")

    if data.startswith((b"GIF87a", b"GIF89a")):
        return read_integer(6, 2) * read_integer(8, 2)
    match data[8:16]:
        case b"WEBPVP8X":
            width, height = read_integer(24, 3) + 1, read_integer(27, 3) + 1
        case b"WEBPVP8L":
            width, height = (read_integer(21, 4) & 0x3FFF) + 1, (read_integer(21, 4) >> 14 & 0x3FFF) + 1
        case b"WEBPVP8 ":
            width, height = read_integer(26, 2) & 0x3FFF, read_integer(28, 2) & 0x3FFF
        case _:
            return 0
    return 2 * 4 * width * height


def get_image_bytes(mode: str, size: tuple[int, int]) -> int:
    """Returns the size of a Pillow image. It stores every mode with several channels in 4 bytes per pixel."""
    width, height = size
    bytes_per_pixel = 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4
    return (width * bytes_per_pixel + _ROW_POINTER_BYTES) * height


def _estimate_decoder_bytes(image: Any, stored_size: tuple[int, int]) -> int:
    """`image` is an instance of one of Pillow's plugin classes, whose attributes depend on the format."""
    width, height = stored_size
    codec_name = image.tile[0][0] if image.tile else None
    bytes_per_pixel = _DECODER_BYTES_PER_PIXEL.get(image.format) or _DECODER_BYTES_PER_PIXEL.get(codec_name or "", 0)
    total_bytes = (bytes_per_pixel * height + _SCANLINE_BYTES_PER_PIXEL) * width
    if codec_name == "jpeg" and image.info.get("progressive"):
        # libjpeg keeps every 16-bit DCT coefficient until the last scan, even at a reduced scale.
        block_counts = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
        total_bytes += 2 * width * height * sum(block_counts) // max(*block_counts, 1)
    elif image.format == "PNG" and image.is_animated:
        total_bytes += get_image_bytes(image.mode, image.size)  # the copy for the next frame's disposal
    elif image.format == "TIFF":
        total_bytes += _estimate_tiff_decoder_bytes(image)
    return total_bytes


def _estimate_tiff_decoder_bytes(image: Any) -> int:
    """libtiff decodes a whole strip or tile at a time, and Pillow then applies the orientation to a copy."""
    tags = image.tag_v2
    if _TIFF_TILE_WIDTH in tags:
        block_pixels = int(tags[_TIFF_TILE_WIDTH]) * int(tags.get(_TIFF_TILE_LENGTH, 1))
    else:
        rows_per_strip = int(tags.get(_TIFF_ROWS_PER_STRIP, max(image.size)))
        block_pixels = min(rows_per_strip * max(image.size), image.width * image.height)
    bits_per_pixel = max(tags.get(_TIFF_BITS_PER_SAMPLE, (1,))) * int(tags.get(_TIFF_SAMPLES_PER_PIXEL, 1))
    block_bytes = block_pixels * max(int(bits_per_pixel) // 8, 4)  # YCbCr is decoded as RGBA
    copy_bytes = get_image_bytes(image.mode, image.size) if tags.get(ORIENTATION_TAG, 1) != 1 else 0
    return block_bytes + copy_bytes
