"""Error metrics for comparing an array with its reference."""

import numpy as np


def compute_relative_error(actual, expected):
    """Returns the norm of the difference relative to that of `expected`, over the whole array."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_max_row_error(actual, expected):
    """Returns the largest relative error of any row."""
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
