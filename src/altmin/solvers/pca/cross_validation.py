"""A holdout test of whether a learned noise model has absorbed signal.

Texture in some rows raises their residuals, as uneven noise does. Independent noise, however, has
no direction that recurs in other rows, beyond what the variances of the columns predict.
"""

from typing import Any

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.core.residuals import NO_EFFECT, Effect
from altmin.solvers.pca.equalization import EqualizedFit
from altmin.solvers.pca.noise_model import MIN_DIMENSION, extract_submatrix, select_sample_indices

# Independent noise has a holdout ratio near 1; 8 × 8 patches of a photograph have 1.5 to 2.5.
MIN_VARIANCE_RATIO = 1.35
# The excess of k rows has a z-score of at most √k, so four noisy rows cannot pass the test.
MIN_HOLDOUT_Z_SCORE = 2.0
# Least squares fits columns whose noise levels differ by more than this, whatever else it fits.
MAX_SCALE_RATIO = 2.5
# The test reads this many runs of indices on each axis, which bounds the size of its SVDs.
HOLDOUT_RUN_COUNT = 32


def has_omitted_signal(X: Any, fit: EqualizedFit, least_squares_rank: int) -> bool:
    """Return whether the components that `fit` omits from `least_squares_rank` are signal."""
    omitted_count = least_squares_rank - fit.centred.rank
    model = fit.noise_model
    # Correlated and repeated noise recur in held-out rows too, and have their own tests.
    if omitted_count <= 0 or any(model.correlations) or any(model.repeat_counts):
        return False
    rows, cols = (select_sample_indices(size, HOLDOUT_RUN_COUNT) for size in X.shape)
    fitted = LowRank(fit.centred.left[rows], fit.centred.right[cols]).to_dense()
    residuals = extract_submatrix(X, rows, cols) - fit.mean[cols] - fitted
    scales = model.column_scales[cols]
    # The fit couples the residuals along the shorter axis, so the longer one is split.
    if X.shape[0] < X.shape[1]:
        residuals, scales = residuals.T, model.row_scales[rows] * model.column_scales.max()
    if scales.max() > MAX_SCALE_RATIO * scales.min():
        return False
    effect = _measure_holdout_variance(residuals / scales, fit.centred.rank, omitted_count)
    return effect.size > MIN_VARIANCE_RATIO and effect.z_score > MIN_HOLDOUT_Z_SCORE


def _measure_holdout_variance(residuals: Array, rank: int, direction_count: int) -> Effect:
    """Measure the held-out variance along the leading directions, over that along the others.

    Each half of the rows gives `direction_count` directions for the other half. Both variances are
    relative to those of independent columns. `rank` directions were already removed by the fit.
    """
    halves = np.array_split(residuals, 2)
    projections = []
    expected_energy = 0.0
    for holdout, training in (halves, halves[::-1]):
        directions = np.linalg.svd(training, full_matrices=False)[2][:direction_count]
        projections.append(abs_squared(holdout @ directions.conj().T).sum(1))
        expected_energy += float(abs_squared(directions).sum(0) @ abs_squared(holdout).sum(0))
    energies = np.concatenate(projections)
    total_energies = abs_squared(residuals).sum(1)
    remainders = total_energies - energies
    other_count = residuals.shape[1] - direction_count
    if other_count - rank < MIN_DIMENSION or not expected_energy or remainders.sum() <= 0:
        return NO_EFFECT
    # Under independent noise, the scaled energies and the remainders have equal expectations.
    energies *= (total_energies.sum() / expected_energy - 1) * (1 - rank / other_count)
    excess = energies - remainders
    z_score = excess.sum() / (np.linalg.norm(excess) or 1)
    return Effect(float(energies.sum() / remainders.sum()), float(z_score))
