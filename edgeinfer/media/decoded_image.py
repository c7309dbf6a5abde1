"""An upright RGB view of a decoded image, which converts regions on demand and so needs no full-size copy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from edgeinfer.common.hardware import guard_allocation
from edgeinfer.media.image_memory import MEMORY_HINT, get_image_bytes
from edgeinfer.media.pixel_formats import Region, convert_to_rgb, find_image_white_level, iterate_strips

if TYPE_CHECKING:
    from PIL.Image import Image


class _Transform(NamedTuple):
    """Makes a stored image upright. The flips refer to the stored image's axes."""

    method: str | None  # a member of `PIL.Image.Transpose`
    swaps_axes: bool = False
    flips_x: bool = False
    flips_y: bool = False


_IDENTITY = _Transform(None)
_TRANSFORMS_BY_ORIENTATION = {
    2: _Transform("FLIP_LEFT_RIGHT", flips_x=True),
    3: _Transform("ROTATE_180", flips_x=True, flips_y=True),
    4: _Transform("FLIP_TOP_BOTTOM", flips_y=True),
    5: _Transform("TRANSPOSE", swaps_axes=True),
    6: _Transform("ROTATE_270", swaps_axes=True, flips_y=True),
    7: _Transform("TRANSVERSE", swaps_axes=True, flips_x=True, flips_y=True),
    8: _Transform("ROTATE_90", swaps_axes=True, flips_x=True),
}


def orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Converts between the stored and the upright (width, height) for an EXIF `orientation`."""
    return size[::-1] if _TRANSFORMS_BY_ORIENTATION.get(orientation, _IDENTITY).swaps_axes else size


class DecodedImage:
    """Wraps a loaded PIL image of any mode and EXIF orientation, and never modifies it."""

    def __init__(self, image: Image, name: str, orientation: int = 1) -> None:
        self.name = name  # for error messages
        self.size = orient_size(image.size, orientation)
        self._image = image
        self._transform = _TRANSFORMS_BY_ORIENTATION.get(orientation, _IDENTITY)
        self._white_level = find_image_white_level(image, name)

    def read_region(self, region: Region) -> Image:
        """Returns an RGB copy of `region`, which is in upright coordinates."""
        from PIL import Image

        left, top, right, bottom = region
        if self._transform.swaps_axes:
            left, top, right, bottom = top, left, bottom, right
        if self._transform.flips_x:
            left, right = self._image.width - right, self._image.width - left
        if self._transform.flips_y:
            top, bottom = self._image.height - bottom, self._image.height - top
        part = convert_to_rgb(self._image.crop((left, top, right, bottom)), self._white_level)
        return part.transpose(Image.Transpose[self._transform.method]) if self._transform.method else part

    def copy_rgb(self) -> Image:
        """Returns a full-size upright RGB copy, without metadata."""
        from PIL import Image

        with guard_allocation(f"converting {self.name} to RGB", get_image_bytes("RGB", self.size), MEMORY_HINT):
            output = Image.new("RGB", self.size)
            for strip in iterate_strips(*self.size):
                output.paste(self.read_region(strip), strip)
        return output
