"""The noise model of intensities: a variance proportional to ``|z|² + c``.

It is Poisson for c = 0, and tends to a constant variance for large c.
"""

from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.solvers.phase.magnitudes import TINY, MagnitudeData
from altmin.solvers.phase.problem import PhaseProblem

# The grid of c, relative to the mean intensity.
VARIANCE_OFFSETS = np.logspace(-4, 2, 13)


def estimate_variance_offset(problem: PhaseProblem, z: Array) -> Array:
    """Return the maximum-likelihood c for each row of the predictions `z`, as a column.

    It is at least a quarter of a photon, which keeps the loss finite where a prediction is zero.
    """
    data = problem.data
    assert data.intensities is not None
    min_offset = data.compute_residual_rms(z) ** 2 + TINY
    if not problem.estimates_noise_model:
        return min_offset[:, None]
    mean = abs_squared(z).astype(float)
    squared_residuals = data.apply_mask((mean - data.intensities) ** 2)
    losses = compute_variance_losses(data, mean, squared_residuals)
    return np.maximum(VARIANCE_OFFSETS[losses.argmin(0)], min_offset)[:, None]


def compute_variance_losses(data: MagnitudeData, mean: Array, squared_residuals: Array) -> Array:
    """Return twice the Gaussian negative log-likelihood, for each of `VARIANCE_OFFSETS` and row.

    The variance is proportional to ``mean + c``, with the constant of proportionality profiled out.
    """
    return np.array(
        [
            data.valid_counts * np.log((squared_residuals / (mean + c)).sum(1) + TINY**2)
            + data.apply_mask(np.log(mean + c)).sum(1)
            for c in VARIANCE_OFFSETS
        ]
    )


def apply_noise_model(problem: PhaseProblem, z: Array) -> MagnitudeData:
    """Return the data with the noise model that the predictions `z` indicate for intensities."""
    if problem.data.intensities is None:
        return problem.data
    return replace(problem.data, variance_offset=estimate_variance_offset(problem, z))
