"""Decoding is checked against the available memory beforehand, and makes no full-size copy."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile, features

from edgeinfer import OutOfMemoryError
from edgeinfer.common import hardware
from edgeinfer.media.image_memory import estimate_open_bytes
from edgeinfer.media.images import RawImage
from edgeinfer.media.resize import BICUBIC, resize_image

SIDE = 1600
ROTATED = Image.Exif()
ROTATED[0x0112] = 6
# By file name: the mode, the encoder's settings, and the bytes per pixel that decoding and resizing may take at most.
CASES = {
    "rgba.png": ("RGBA", {"compress_level": 1}, 4),
    "rotated.png": ("RGB", {"compress_level": 1, "exif": ROTATED}, 4),
    "palette.png": ("P", {"compress_level": 1, "transparency": 0}, 1),
    "16bit.png": ("I;16", {"compress_level": 1}, 2),
    "baseline.jpg": ("RGB", {}, 4),
    "progressive.jpg": ("CMYK", {"progressive": True}, 12),
    "palette.gif": ("P", {"transparency": 0, "disposal": 2}, 2),
    "rgb.bmp": ("RGB", {}, 7),
    "rgb.ppm": ("RGB", {}, 7),
    "one_strip.tiff": ("RGBA", {"compression": "tiff_deflate", "strip_size": 2**30}, 8),
    "float.tiff": ("F", {"compression": "tiff_deflate", "exif": ROTATED}, 8),
    "lossless.webp": ("RGBA", {"lossless": True, "method": 0, "quality": 0}, 17),
}
if features.check("avif"):
    CASES["rgb.avif"] = ("RGB", {"speed": 10}, 20)

# Prints the estimate and the growth of peak RSS after decoding and after resizing. Each file gets a forked process.
MEASURE_PEAKS = """
import json, os, pathlib, sys
from PIL import Image
from edgeinfer.common.hardware import get_peak_rss_bytes
from edgeinfer.media import image_memory, images, resize

Image.init()
resize._BAND_PIXELS = 1
for path in pathlib.Path(sys.argv[1]).iterdir():
    if os.fork():
        os.wait()
        continue
    data = path.read_bytes()
    estimate = image_memory.estimate_decode_bytes(header := Image.open(path), header.size, len(data))
    del header
    baseline = get_peak_rss_bytes()
    image = images.RawImage(data).decode()
    decode_peak = get_peak_rss_bytes() - baseline
    resize.resize_image(image, (32, 32), resize.BICUBIC)
    print(json.dumps([path.name, estimate, decode_peak, get_peak_rss_bytes() - baseline]), flush=True)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for name, (mode, settings, _) in CASES.items():
        Image.new(mode, (SIDE, SIDE), 1).save(directory / name, **settings)
    return directory


def limit_memory(monkeypatch, available_bytes):
    monkeypatch.setattr(hardware, "get_available_memory", lambda: available_bytes)


def encode_image(image, image_format, **settings):
    file = io.BytesIO()
    image.save(file, image_format, **settings)
    return file.getvalue()


@pytest.mark.skipif("san.so" in Path("/proc/self/maps").read_text(), reason="a sanitizer inflates RSS")
def test_peak_memory_is_within_the_estimate_and_holds_no_extra_copy(image_directory):
    output = subprocess.check_output([sys.executable, "-c", MEASURE_PEAKS, image_directory], text=True)
    measurements = [json.loads(line) for line in output.splitlines()]
    assert len(measurements) == len(CASES)
    overhead_bytes = 7 << 20  # library code that is paged in, and one band; less than one 3-byte copy of the image
    for name, estimate, decode_peak, total_peak in measurements:
        assert decode_peak <= estimate + overhead_bytes // 2, name
        assert total_peak <= CASES[name][2] * SIDE**2 + overhead_bytes, name


@pytest.mark.parametrize("name", CASES)
def test_decoding_is_rejected_before_it_starts(name, image_directory, monkeypatch):
    image = RawImage(image_directory / name)
    limit_memory(monkeypatch, SIDE**2)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(OutOfMemoryError, match=rf"{name}.* needs \d+ MiB.*scale the image down"):
        image.decode()
    with Image.open(image_directory / name) as unloaded, pytest.raises(OutOfMemoryError):
        RawImage(unloaded)


def test_copies_of_loaded_pixels_are_checked(image_directory, monkeypatch):
    loaded = Image.new("L", (SIDE, SIDE))
    decoded = RawImage(loaded).decode()
    limit_memory(monkeypatch, SIDE**2)
    for source in (loaded, np.asarray(loaded), image_directory / "rgb.bmp"):
        with pytest.raises(OutOfMemoryError):
            RawImage(source)
    with pytest.raises(OutOfMemoryError, match="resizing"):
        resize_image(decoded, (SIDE // 2, SIDE // 2), BICUBIC)


def test_png_with_trailing_exif_is_not_decoded_by_the_constructor(monkeypatch):
    data = encode_image(Image.new("RGB", (4, 2)), "PNG", exif=ROTATED)
    begin = data.index(b"eXIf") - 4
    end = data.index(b"IDAT") - 4
    reordered = data[:begin] + data[end:-12] + data[begin:end] + data[-12:]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert RawImage(reordered).size == (2, 4)


@pytest.mark.parametrize(
    ("image_format", "settings", "bytes_per_pixel"),
    [("GIF", {}, 1), ("WEBP", {}, 8), ("WEBP", {"lossless": True}, 8), ("WEBP", {"exif": ROTATED}, 8)],
)
def test_canvas_is_checked_before_opening(image_format, settings, bytes_per_pixel, monkeypatch):
    data = encode_image(Image.new("RGB", (300, 517)), image_format, **settings)
    assert estimate_open_bytes(data) == 300 * 517 * bytes_per_pixel
    limit_memory(monkeypatch, 1000)
    with pytest.raises(OutOfMemoryError, match="opening"):
        RawImage(data)


@pytest.mark.parametrize("method", ["ImageFile.ImageFile.load", "Image.Image.getexif"])
def test_signal_handler_timeout_is_not_reported_as_a_damaged_image(method, image_directory, monkeypatch):
    def raise_timeout(image):
        raise TimeoutError

    monkeypatch.setattr(f"PIL.{method}", raise_timeout)
    with pytest.raises(TimeoutError):
        RawImage(image_directory / "baseline.jpg").decode()
