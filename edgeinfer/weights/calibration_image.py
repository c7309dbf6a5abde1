"""A deterministic synthetic image for measuring the activation magnitudes of an image encoder."""

import numpy as np

from edgeinfer.media.images import RawImage
from edgeinfer.media.resize import Pixels

SIDE = 448


def make_calibration_image() -> RawImage:
    """Returns overlapping shaded shapes of all sizes, which have a photograph's statistics, and text-like marks."""
    random = np.random.RandomState(0)  # unlike a Generator, it is stable across NumPy releases
    canvas = np.full((SIDE, SIDE, 3), 128, np.float32)
    for radius in 250 * np.arange(1, 400) ** -0.7:
        top, left = np.maximum(random.uniform(0, SIDE, 2) - radius, 0).astype(int)
        area = canvas[top : top + int(2 * radius), left : left + int(2 * radius)]
        y, x = (each / radius - 1 for each in np.ogrid[: area.shape[0], : area.shape[1]])
        shade = random.uniform(20, 235) + random.normal(0, 25) * y + random.normal(0, 25) * x
        shade += random.normal(0, random.exponential(5), shade.shape)
        inside = x**2 + (y + random.normal(0, 0.5) * x) ** 2 * random.uniform(1, 4) < 1
        area[inside] = shade[inside, None] + random.normal(0, 30, 3)
    page = canvas[SIDE * 5 // 8 :, SIDE // 4 :]
    page[:] = 250
    for top in range(8, page.shape[0] - 24, 22):
        for left in range(8, page.shape[1] - 24, 10):
            for y, x, upright in random.randint(0, (3, 2, 2), (random.randint(5), 3)):
                page[top + 4 * y :, left + 5 * x :][: 8 if upright else 2, : 2 if upright else 6] = 20
    softened = (2 * canvas + np.roll(canvas, 1, 0) + np.roll(canvas, 1, 1)) / 4
    pixels: Pixels = softened.clip(0, 255).astype(np.uint8)
    return RawImage(pixels)
