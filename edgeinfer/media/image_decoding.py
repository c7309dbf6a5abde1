"""Decodes image files, PIL images and pixel arrays, after checking their size and the available memory."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from edgeinfer.checkpoint.files import format_cause
from edgeinfer.common.concurrency import FairRLock
from edgeinfer.common.errors import Error, InputError, OutOfMemoryError, UnsupportedError
from edgeinfer.common.hardware import guard_allocation
from edgeinfer.media import image_memory
from edgeinfer.media.decoded_image import DecodedImage, orient_size
from edgeinfer.media.image_files import ImageFile
from edgeinfer.media.image_memory import MEMORY_HINT
from edgeinfer.media.pixel_formats import Region, convert_array_to_rgb, to_channels_last

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 250_000_000
# A JPEG up to this size is decoded at full scale, as in transformers. Phones save 12 to 24 megapixels by default.
_MAX_FULL_SCALE_PIXELS = 32_000_000

# Pillow decodes these in process. For some other formats, such as EPS, it would run an external program.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "TIFF", "AVIF")
_FORMATS_THAT_ALLOCATE_ON_OPEN = ("GIF", "WEBP")
_pillow_limit_lock = FairRLock()


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # (width, height) after applying the orientation
    orientation: int  # EXIF


def read_header(file: ImageFile) -> ImageHeader:
    """Validates the format and the size of `file` without decoding its pixels."""
    with _translate_decode_errors(file.name):
        image = _open_image(file)
        _check_size(image.size, file.name)
        # Some editors write the EXIF chunk after the pixel data, where Pillow finds it only by decoding the image.
        if image.format == "PNG" and "exif" not in image.info:
            image.info["exif"] = _read_png_exif(file.data)
    orientation = _read_orientation(image)
    return ImageHeader(orient_size(image.size, orientation), orientation)


def decode_file(file: ImageFile, orientation: int, min_size: tuple[int, int] | None) -> DecodedImage:
    """A very large JPEG is decoded at 1/2, 1/4 or 1/8 scale if the result is at least `min_size` (width, height)."""
    with _translate_decode_errors(file.name):
        image = _open_image(file)
        stored_size = image.size
        if min_size is not None and image.width * image.height > _MAX_FULL_SCALE_PIXELS:
            image.draft(None, orient_size(min_size, orientation))
        peak_bytes = image_memory.estimate_decode_bytes(image, stored_size, len(file.data))
        with _guard_decoding(file.name, stored_size, peak_bytes):
            image.load()
        decoded = DecodedImage(image, file.name, orientation)
        decoded.read_region(Region(0, 0, 1, 1))  # a damaged palette or transparency chunk raises here, not later
        return decoded


def copy_pil_image(source: Image, name: str) -> Image:
    """Returns an upright RGB image that shares no memory with `source`."""
    _check_size(source.size, name)
    with _translate_decode_errors(name):
        # `Image.open` is lazy. The plugins of WebP and AVIF have no `tile` that shows whether they have decoded.
        may_decode = getattr(source, "tile", None) or source.format in ("WEBP", "AVIF")
        peak_bytes = image_memory.estimate_decode_bytes(source, source.size, 0) if may_decode else 0
        with _guard_decoding(name, source.size, peak_bytes):
            source.load()
        return DecodedImage(source, name, _read_orientation(source)).copy_rgb()


def copy_pixel_array(array: NDArray[Any], name: str) -> Image:
    """Returns an RGB image that shares no memory with `array`."""
    pixels = to_channels_last(array, name)
    size = pixels.shape[1], pixels.shape[0]
    _check_size(size, name)
    with _guard_decoding(name, size, image_memory.get_image_bytes("RGB", size)):
        return convert_array_to_rgb(pixels, name)


def _guard_decoding(name: str, size: tuple[int, int], peak_bytes: int) -> AbstractContextManager[None]:
    return guard_allocation(f"decoding {name} ({size[0]} x {size[1]} pixels)", peak_bytes, MEMORY_HINT)


@contextmanager
def _translate_decode_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (Error, TimeoutError):  # decoding from memory cannot time out, so a signal handler raised that
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"decoding {name} needs more memory than is available", hint=MEMORY_HINT) from error
    except Exception as error:  # Pillow's parsers raise arbitrary exception types for a damaged file
        raise InputError(
            f"{name} is truncated or damaged ({format_cause(error)})", hint="copy or export it again"
        ) from error


def _open_image(file: ImageFile) -> Image:
    """Parses only the header."""
    open_bytes = image_memory.estimate_open_bytes(file.data)
    if not open_bytes:
        return _identify_image(file)
    # Pillow rejects a larger canvas before it allocates, and that error is more useful than a lack of memory.
    with guard_allocation(f"opening {file.name}", open_bytes if open_bytes <= 8 * MAX_PIXELS else 0, MEMORY_HINT):
        return _identify_image(file)


def _identify_image(file: ImageFile) -> Image:
    from PIL import Image, UnidentifiedImageError

    # Importing all plugins takes longer than decoding a small file, and `preinit` covers the common formats.
    for register_plugins in (Image.preinit, Image.init):
        register_plugins()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        try:
            return Image.open(io.BytesIO(file.data), formats=formats)
        except UnidentifiedImageError:
            continue
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            return _open_without_pillow_limit(file, formats)
    if file.data[4:8] == b"ftyp" and file.data[8:12] in (b"heic", b"heix", b"mif1"):
        raise UnsupportedError(
            f"{file.name} is a HEIC image, which edgeinfer does not decode", hint="export it as JPEG"
        )
    raise InputError(
        f"{file.name} is not an image of a known format, or its header is damaged (it starts with {file.data[:8]!r})",
        hint=f"pass one of {', '.join(formats)}",
    )


def _open_without_pillow_limit(file: ImageFile, formats: list[str]) -> Image:
    """Pillow's pixel limit is below the size of some phone photos. It is global, so it is lifted for one header."""
    from PIL import Image, UnidentifiedImageError

    header_only_formats = [name for name in formats if name not in _FORMATS_THAT_ALLOCATE_ON_OPEN]
    with _pillow_limit_lock:
        original_limit = Image.MAX_IMAGE_PIXELS
        try:
            Image.MAX_IMAGE_PIXELS = None
            return Image.open(io.BytesIO(file.data), formats=header_only_formats)
        except UnidentifiedImageError as error:
            raise InputError(
                f"{file.name} has more pixels than Pillow's limit for its format", hint="scale it down"
            ) from error
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _check_size(size: tuple[int, int], name: str) -> None:
    width, height = size
    if not width * height:
        raise InputError(f"{name} is empty, at {width} x {height} pixels", hint="pass at least one pixel")
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{name} has {width} x {height} pixels, past the limit of {MAX_PIXELS // 10**6} megapixels",
            hint="scale it down",
        )


def _read_png_exif(data: bytes) -> bytes | None:
    """Returns the first eXIf chunk in the form that `Image.info["exif"]` holds."""
    offset = 8  # after the signature
    while offset + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"eXIf":
            return b"Exif\0\0" + data[offset + 8 : offset + 8 + length]
        if chunk_type == b"IEND":
            break
        offset += 12 + length  # the length, type and CRC fields have 4 bytes each
    return None


def _read_orientation(image: Image) -> int:
    """Returns the EXIF orientation that remains to be applied after decoding."""
    from PIL import Image

    if image.format != "TIFF":  # for which Pillow applies it during decoding
        # Image viewers ignore damaged EXIF data too. The PNG plugin's override of `getexif` would decode the pixels.
        with suppress(InputError), _translate_decode_errors("the EXIF data"):
            return int(Image.Image.getexif(image).get(image_memory.ORIENTATION_TAG, 1))
    return 1
