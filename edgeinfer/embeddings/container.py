"""The `Embeddings` container, and conversion and validation of user-supplied arrays."""

import os
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgeinfer.common.errors import InputError, InputTypeError, prefix_errors
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import format_value

NO_ID = -1
_INTEGER_LIMIT = 2**24  # the maximum context length, and larger than any vocabulary


class Embeddings:
    """Input embeddings: a validated float32 copy of a (tokens, hidden_size) or (1, tokens, hidden_size) array.

    Attributes:
        rows: The embeddings, (tokens, hidden_size). `np.asarray` returns them.
        ids: The token id of each embedding, or -1 if it has none. With them, the repetition penalty treats
            `Model.embed(prompt)` like `prompt`.
        positions: For architectures with multimodal RoPE, the three position ids of each token, relative to the
            first token's.
        extras: For architectures with DeepStack features, (tokens, layers, hidden_size) values that are added to the
            hidden states after the first layers.
        vision: If images were encoded for this object, the encoding time in seconds and the device name.
    """

    __slots__ = ("extras", "ids", "positions", "rows", "vision")
    rows: NDArray[np.float32]
    ids: NDArray[np.int64]
    positions: NDArray[np.int32] | None
    extras: NDArray[np.float32] | None
    vision: tuple[float, str] | None

    def __init__(self, values: object, *, ids: object = None, positions: object = None, extras: object = None) -> None:
        self.rows = _validate_rows(to_array(values))
        if isinstance(values, Embeddings):
            ids = values.ids if ids is None else ids
            positions = values.positions if positions is None else positions
            extras = values.extras if extras is None else extras
        token_count = len(self.rows)
        if ids is None:
            self.ids = np.full(token_count, NO_ID, np.int64)
        else:
            self.ids = _validate_integers("ids", ids, (token_count,), minimum=NO_ID)
        if positions is None:
            self.positions = None
        else:
            self.positions = _validate_integers("positions", positions, (token_count, 3), minimum=0).astype(np.int32)
        self.extras = None if extras is None else _validate_extras(to_array(extras), self.rows.shape)
        self.vision = None

    @classmethod
    def wrap_unchecked(
        cls,
        rows: NDArray[np.float32],
        ids: NDArray[np.int64],
        positions: NDArray[np.int32] | None = None,
        extras: NDArray[np.float32] | None = None,
    ) -> "Embeddings":
        """Wraps arrays that are known to be valid, without copying or validating them."""
        embeddings = cls.__new__(cls)
        embeddings.rows = rows
        embeddings.ids = ids
        embeddings.positions = positions
        embeddings.extras = extras
        embeddings.vision = None
        return embeddings

    @classmethod
    @signal_safe
    def load(cls, path: str | os.PathLike[str]) -> "Embeddings":
        """Reads a file that `save` or `numpy.save` wrote."""
        from edgeinfer.embeddings import storage

        arrays = dict(storage.read_arrays(path))
        with prefix_errors(path):
            return cls(arrays.pop("rows"), **arrays)

    @signal_safe
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all arrays to a safetensors file, or only `rows` if `path` ends in .npy. The file has mode 0600.

        Raises `StorageError` if `path` is a non-empty file of another format, and `InputError` if a .npy file would
        lose `positions` or `extras`.
        """
        from edgeinfer.embeddings import storage

        validated = Embeddings(self)  # the caller may have modified the arrays
        arrays = {name: getattr(validated, name) for name in storage.TENSORS}
        storage.write_arrays(path, {name: array for name, array in arrays.items() if array is not None})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __len__(self) -> int:
        return len(self.rows)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.rows, dtype, copy=copy)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Pickle protocols 0 and 1 need this method for a class with `__slots__`."""
        return None, {name: getattr(self, name) for name in self.__slots__}

    def __repr__(self) -> str:
        optional = "".join(f", with {name}" for name in ("positions", "extras") if getattr(self, name) is not None)
        return f"Embeddings(rows={len(self)}, width={self.shape[1]}{optional})"


def to_array(values: Any) -> NDArray[Any]:
    """Converts a list, array or torch tensor to a NumPy array, without a copy where possible."""
    try:
        if hasattr(values, "detach"):  # NumPy accepts neither a tensor that requires gradients nor torch.bfloat16
            values = values.detach().cpu()
            values = (values.float() if values.is_floating_point() else values).numpy()
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{format_value(values)} is not a regular array of numbers", hint="pass rows of equal length"
        ) from error


def is_float(array: NDArray[Any]) -> bool:
    # The bfloat16 and float8 types of ml_dtypes have kind "V", like raw bytes, but they can be cast.
    return array.dtype.kind == "f" or (array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32))


def _validate_rows(array: NDArray[Any]) -> NDArray[np.float32]:
    if not is_float(array):
        raise InputTypeError(f"embeddings have the type {array.dtype}", hint="pass an array of floats")
    if array.ndim < 2 or array.shape[:-2] not in ((), (1,)):
        raise InputError(f"embeddings have the shape {array.shape}", hint="pass (rows, width) or (1, rows, width)")
    if not array.size:
        raise InputError(f"embeddings of shape {array.shape} are empty", hint="pass at least one row")
    return _copy_finite_floats("embeddings", array.reshape(array.shape[-2:]))


def _copy_finite_floats(name: str, matrix: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):
        converted = np.array(matrix, np.float32, order="C")
    is_finite = np.isfinite(converted)
    if not is_finite.all():
        row, column = np.unravel_index(is_finite.argmin(), is_finite.shape)
        raise InputError(
            f"{name} hold {matrix[row, column]} at row {row}, column {column}, which is not a finite float32",
            hint="check the encoder that produced them for overflow",
        )
    return converted


def _validate_integers(name: str, values: object, shape: tuple[int, ...], minimum: int) -> NDArray[np.int64]:
    array = to_array(values)
    if array.dtype.kind not in "iu" or array.shape not in (shape, (1, *shape)):
        raise InputError(f"{name} are {array.dtype} of shape {array.shape}", hint=f"pass integers of shape {shape}")
    if not minimum <= int(array.min()) <= int(array.max()) < _INTEGER_LIMIT:
        raise InputError(
            f"{name} run from {array.min()} to {array.max()}",
            hint=f"pass values from {minimum} to {_INTEGER_LIMIT - 1}",
        )
    return np.array(array.reshape(shape), np.int64, order="C")


def _validate_extras(array: NDArray[Any], rows_shape: tuple[int, ...]) -> NDArray[np.float32]:
    token_count, hidden_size = rows_shape
    if array.ndim != 3 or array.shape[::2] != rows_shape or not array.size or not is_float(array):
        raise InputError(
            f"extras are {array.dtype} of shape {array.shape}",
            hint=f"pass ({token_count}, layers, {hidden_size}) floats",
        )
    return _copy_finite_floats("extras", array.reshape(token_count, -1)).reshape(array.shape)
