"""Error metrics between rows of activations or logits, computed in float64 so that they cannot overflow."""

import numpy as np
from numpy.typing import NDArray

from edgeinfer.inputs.embedding_checks import compute_rms
from edgeinfer.ir.program import Floats

Doubles = NDArray[np.float64]

_NON_FINITE_ERROR = 1e9  # replaces NaN and infinity, which JSON cannot represent


def compute_relative_errors(actual: Floats, expected: Floats, min_rms: float = 0) -> Doubles:
    """Returns each row's RMS error over the RMS of its expected row, or over `min_rms` if that is larger.

    The result is always finite.
    """
    with np.errstate(all="ignore"):
        errors = compute_rms(actual - expected)
        relative_errors = errors / np.where(errors == 0, 1, np.maximum(compute_rms(expected), min_rms))
    return np.nan_to_num(relative_errors, nan=_NON_FINITE_ERROR, posinf=_NON_FINITE_ERROR)


def center_logits(logits: Floats) -> Floats:
    """Subtracts each row's mean, which softmax ignores and which can be large enough to hide an error."""
    centered: Floats = logits - logits.mean(axis=1, keepdims=True)
    return centered


def compute_kl_divergences(actual: Floats, expected: Floats) -> Doubles:
    """Returns KL(expected || actual) for each row of logits."""
    actual_logprobs = _compute_log_softmax(actual)
    expected_logprobs = _compute_log_softmax(expected)
    terms = np.exp(expected_logprobs) * (expected_logprobs - actual_logprobs)
    divergences: Doubles = np.maximum(terms.sum(axis=1), 0)
    return divergences


def _compute_log_softmax(logits: Floats) -> Doubles:
    shifted = logits - logits.max(axis=1, keepdims=True).astype(np.float64)
    logprobs: Doubles = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs
