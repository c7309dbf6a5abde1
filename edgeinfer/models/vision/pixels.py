"""Splits an image into tiles, and a tile into normalized patches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Floats
from edgeinfer.media.images import RawImage
from edgeinfer.media.resize import Pixels, resize, resize_image
from edgeinfer.models.views import Indices


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


_WHOLE = Size(1, 1)


@dataclass(frozen=True)
class TileSpec:
    """Resizes an image to each of `sizes` in order, then splits it into `split` equal tiles, in row-major order."""

    sizes: tuple[Size, ...]
    split: Size = _WHOLE

    @property
    def tile(self) -> Size:
        return Size(self.sizes[-1].width // self.split.width, self.sizes[-1].height // self.split.height)


def tiles(image: RawImage, tile_specs: Sequence[TileSpec], resample: int) -> Iterator[Pixels]:
    """Yields the image's tiles. No intermediate resize is skipped: each rounds to uint8, as in training."""
    largest = max(spec.sizes[0].width for spec in tile_specs), max(spec.sizes[0].height for spec in tile_specs)
    decoded = image.decode(min_size=largest)
    pixels_by_sizes: dict[tuple[Size, ...], Pixels] = {
        (size,): resize_image(decoded, size, resample) for size in {spec.sizes[0] for spec in tile_specs}
    }
    del decoded  # frees the full-size pixels before the encoder runs
    for spec in tile_specs:
        for count, size in enumerate(spec.sizes, 1):
            if spec.sizes[:count] not in pixels_by_sizes:
                pixels_by_sizes[spec.sizes[:count]] = resize(pixels_by_sizes[spec.sizes[: count - 1]], size, resample)
        for band in np.split(pixels_by_sizes[spec.sizes], spec.split.height):
            yield from np.split(band, spec.split.width, axis=1)


def read_resample(settings: Config, default: int) -> int:
    resample = settings.get("resample", default)
    if type(resample) is not int or not 0 <= resample <= 5:
        raise settings.make_invalid_error("resample", "one of Pillow's filters, from 0 to 5")
    return resample


@dataclass(frozen=True)
class Patches:
    """The coordinates of a tile's patches, in the encoder's token order."""

    grid: Size
    y: Indices
    x: Indices

    @staticmethod
    def from_tile(tile: Pixels, patch_size: int, merge: int = 1) -> Patches:
        """Orders patches so that each `merge` x `merge` square is contiguous, which makes merging a reshape."""
        grid = Size(tile.shape[1] // patch_size, tile.shape[0] // patch_size)
        order = np.arange(grid.area).reshape(-1, merge, grid.width // merge, merge).transpose(0, 2, 1, 3)
        return Patches(grid, *np.divmod(order.ravel(), grid.width))

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class Patcher:
    """Extracts and normalizes patches. Each patch is flattened in HWC order."""

    size: int
    factors: Floats
    offsets: Floats

    @staticmethod
    def read(
        settings: Config, size: int, mean: Sequence[float], std: Sequence[float], prefix: str = "image"
    ) -> Patcher:
        settings.require_values(do_resize=True, patch_size=size)
        scale = settings.get_number("rescale_factor", 1 / 255) if settings.get_flag("do_rescale", True) else 1
        means = np.zeros(3)
        stds = np.ones(3)
        if settings.get_flag("do_normalize", True):
            means = _read_channel_values(settings, f"{prefix}_mean", mean, -1e3)
            stds = _read_channel_values(settings, f"{prefix}_std", std, 0)
        factors, offsets = (np.tile(item, size * size).astype(np.float32) for item in (scale / stds, -means / stds))
        return Patcher(size, factors, offsets)

    def __call__(self, tile: Pixels, patches: Patches) -> Floats:
        (across, down) = patches.grid
        size = self.size
        squares = tile[: down * size, : across * size].reshape(down, size, across, 3 * size).transpose(0, 2, 1, 3)
        rows = squares[patches.y, patches.x].reshape(len(patches), -1).astype(np.float32)
        rows *= self.factors
        rows += self.offsets
        return rows


def _read_channel_values(settings: Config, key: str, default: Sequence[float], floor: float) -> NDArray[np.float64]:
    configured = settings.get(key, list(default))
    values = configured if isinstance(configured, list) else [configured] * 3
    if len(values) != 3 or not all(type(value) in (int, float) and floor < value < 1e3 for value in values):
        raise settings.make_invalid_error(key, f"three numbers between {floor:g} and 1000")
    return np.array(values, np.float64)
