"""Gives the float reference the executor's own weights, and checks them against the checkpoint."""

import numpy as np

from edgeinfer._core import Format, KernelSet
from edgeinfer.api.diagnostics.metrics import compute_relative_errors
from edgeinfer.backends.base import Matrices
from edgeinfer.inputs.embedding_checks import compute_rms
from edgeinfer.ir import reference
from edgeinfer.ir.program import Floats, Weight
from edgeinfer.weights.row_chunks import get_chunk_row_count, get_chunk_starts

# The maximum relative error of a row after smoothing. Quantization causes about 0.01 at int8 and 0.1 at int4.
_ERROR_LIMITS = {Format.int8: 0.05, Format.int8_planes: 0.05, Format.int4: 0.3}


class WeightChecker:
    """Compares each row chunk that it dequantizes with the checkpoint's float values, if those exist."""

    def __init__(self, kernels: KernelSet, matrices: Matrices) -> None:
        self._kernels = kernels
        self._matrices = matrices
        self._typical_rms: dict[Weight, float] = {}
        self.faults: dict[Weight, str] = {}

    def is_quantized(self, weight: Weight) -> bool:
        return self._matrices[weight].format in _ERROR_LIMITS

    def has_unquantized_weight(self, weight: Weight) -> bool:
        """Returns whether `weight` is quantized and the checkpoint has its unquantized values."""
        return weight.tensor is not None and self.is_quantized(weight)

    def get_smoothing_scales(self, weight: Weight) -> Floats:
        return np.array(self._matrices[weight].smoothing_scales, np.float32)

    def read_rows(self, weight: Weight, start: int, stop: int) -> Floats:
        """Returns the rows [start, stop) with the values that the executor uses."""
        if not self.is_quantized(weight):
            stored: Floats = reference.stored_rows(weight, start, stop)
            return stored
        dequantized = self._kernels.dequantize(self._matrices[weight], np.arange(start, stop))
        if self.has_unquantized_weight(weight) and weight not in self.faults:
            self._check_rows(weight, start, dequantized)
        return dequantized

    def check_weight(self, weight: Weight) -> None:
        for start in get_chunk_starts(weight):
            self.read_rows(weight, start, min(start + get_chunk_row_count(weight), weight.n))

    def _check_rows(self, weight: Weight, start: int, dequantized: Floats) -> None:
        factors: Floats = np.reciprocal(self.get_smoothing_scales(weight))
        expected = reference.stored_rows(weight, start, start + len(dequantized)) * factors
        # Centering gives even a zero row, such as vocabulary padding, a rounding error. So errors are relative to at
        # least the typical row.
        typical_rms = max(self._typical_rms.get(weight, 0), compute_rms(expected).mean())
        self._typical_rms[weight] = typical_rms
        errors = compute_relative_errors(dequantized * factors, expected, typical_rms)
        limit = _ERROR_LIMITS[self._matrices[weight].format]
        if errors.max() > limit:
            self.faults[weight] = (
                f"row {start + errors.argmax()} of {weight.name} differs from the checkpoint's by "
                f"{errors.max():.2g}, and quantization explains at most {limit}; empty the cache directory, run a "
                "memory test, and report this if it persists"
            )
