"""Measurement weights and truncation for spectral initialisation."""

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, abs_squared


def compute_spectral_weights(y: Array, counts: ArrayLike | None = None) -> Array:
    """Compute bounded weights for magnitudes `y`, one signal a row (Mondelli and Montanari, 2019).

    The leading eigenvectors of ``A' diag(weights) A`` correlate with the signal. `counts` is the
    number of measurements in each row, where zeros pad the rest.
    """
    counts = np.maximum(y.shape[-1] if counts is None else counts, 1)
    mean_square = ((y * y).sum(-1) / counts)[..., None]
    relative_intensity = y * y / np.where(mean_square > 0, mean_square, np.inf)
    return (relative_intensity - 1) / (relative_intensity + 0.5) * (mean_square > 0)


def truncate_measurements(y: Array, mean_square: ArrayLike) -> Array:
    """Zero the entries of `y` above three times the root mean square (Chen and Candès, 2015)."""
    return y * (abs_squared(y) <= 9 * np.asarray(mean_square))
