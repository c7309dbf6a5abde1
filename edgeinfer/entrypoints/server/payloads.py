"""Decodes the JSON body of a request and the images and arrays in it. Nothing here opens a file or a connection."""

from __future__ import annotations

import base64
import io
import math
import pickle
import re
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from pydantic_core import from_json

from edgeinfer.checkpoint.pytorch import parse_pytorch_tensor
from edgeinfer.common.errors import Error
from edgeinfer.common.options import format_value
from edgeinfer.embeddings import Embeddings
from edgeinfer.embeddings.storage import NPY_ERRORS
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.settings import MAX_JSON_VALUES, MAX_MEGAPIXELS
from edgeinfer.media.images import RawImage

_DATA_URL_PATTERN = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_NPY_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_TORCH_SIGNATURES = (b"PK", pickle.PROTO)  # The zip format, and the legacy format.
_EMBEDDINGS_HINT = "write one dense array of floats with numpy.save or torch.save"


def parse_json_object(body: bytes | bytearray) -> dict[str, Any]:
    """Parses a UTF-8 body, which may start with a byte order mark."""
    if sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise APIError(413, f"the body has over {MAX_JSON_VALUES} JSON values", hint="send fewer")
    try:
        value = from_json(body.decode("utf-8-sig"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise APIError(400, f"the body is not JSON ({error})", hint="send one object in UTF-8") from None
    if not isinstance(value, dict):
        raise APIError(400, f"the body is {format_value(value)}", hint="send a JSON object")
    return value


def parse_image_url(url: str, param: str) -> RawImage:
    """Returns the image in a base64 data URL. Only its header is decoded here."""
    prefix = _DATA_URL_PATTERN.match(url)
    if prefix is None:
        raise APIError(
            400,
            f"{param} is {format_value(url)}, but this server reads no URL or path",
            hint="send 'data:image/png;base64,...'",
            param=param,
            code="invalid_image_url",
        )
    data = _decode_base64(url[prefix.end() :], param)
    try:
        image = RawImage(data)
    except Error as error:
        raise APIError(400, str(error), param=param, code="invalid_image") from None
    width, height = image.size
    if width * height > MAX_MEGAPIXELS * 10**6:
        reason = f"{param} has {width} x {height} pixels, over the limit of {MAX_MEGAPIXELS} megapixels"
        raise APIError(400, reason, hint="scale it down", param=param, code="image_too_large")
    return image


def parse_embeddings(text: str, param: str) -> Embeddings:
    """Returns the embeddings in a base64 `.npy` or `torch.save` file."""
    data = _decode_base64(text, param)
    array = _parse_torch_file(data, param) if data.startswith(_TORCH_SIGNATURES) else _parse_npy_file(data, param)
    try:
        return Embeddings(array)
    except Error as error:
        raise APIError(400, str(error), param=param) from None


def _parse_torch_file(data: bytes, param: str) -> NDArray[Any]:
    try:
        return parse_pytorch_tensor(data, param)
    except Error as error:
        raise APIError(400, error.reason, hint=_EMBEDDINGS_HINT, param=param) from None


def _parse_npy_file(data: bytes, param: str) -> NDArray[Any]:
    """Returns a view of `data`, so that a header cannot cause an allocation or unpickling."""
    file = io.BytesIO(data)
    try:
        version = npy.read_magic(file)
        if version not in _NPY_HEADER_READERS:
            raise ValueError(f"its version is {version}")
        shape, fortran_order, dtype = _NPY_HEADER_READERS[version](file)
        if dtype.kind != "f":
            raise ValueError(f"its type is {format_value(dtype)}")
        byte_count = len(data) - file.tell()
        if math.prod(shape) * dtype.itemsize != byte_count:
            raise ValueError(f"{byte_count} bytes do not match the shape {format_value(shape)}")
        return np.ndarray(shape, dtype, data, file.tell(), order="F" if fortran_order else "C")
    except NPY_ERRORS as error:
        cause = " ".join(str(error)[:100].split())
        reason = f"{param} is not a .npy file of floats ({cause})"
        raise APIError(400, reason, hint=_EMBEDDINGS_HINT, param=param) from None


def _decode_base64(text: str, param: str) -> bytes:
    unwrapped = text.replace("\n", "").replace("\r", "")  # The `base64` command wraps its lines.
    try:
        return base64.b64decode(unwrapped, validate=True)
    except ValueError as error:
        reason = f"{param} is not base64 ({error})"
        raise APIError(400, reason, hint="encode it with base64.b64encode", param=param) from None
