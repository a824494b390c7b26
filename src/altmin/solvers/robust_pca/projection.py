"""Robust regression of rows on a known basis, each row with its own threshold."""

import numpy as np
from scipy.special import ndtri

from altmin.core.arrays import Array, abs_squared, get_float_info, iter_slices
from altmin.core.outliers import FALSE_DISCOVERY_RATE, compute_cauchy_weights, compute_scale_update
from altmin.core.result import get_working_precision
from altmin.linalg.gram_systems import solve_gram_systems
from altmin.solvers.robust_pca.kernels import compute_outer_products

# The default limit on the IRLS iterations of a row.
DEFAULT_MAX_ITER = 60
# Rows are processed in batches of about this many entries.
BATCH_ENTRIES = 1 << 17
# The Cauchy scale converges to about this multiple of the standard deviation of Gaussian noise.
SCALE_TO_STD_RATIO = 1.2


def compute_robust_scores(
    X: Array, basis: Array, units: Array | None = None, max_iter: int = DEFAULT_MAX_ITER
) -> tuple[Array, Array]:
    """Regress each row of `X` on `basis` by IRLS with Cauchy weights, independently of the others.

    Parameters
    ----------
    X
        The rows, with NaN for missing entries.
    basis
        A matrix with linearly independent columns, and one row for each column of `X`.
    units
        The relative noise level of each column of `X`. By default they are equal.
    max_iter
        The maximum number of IRLS iterations.

    Returns
    -------
    scores
        The coefficients, such that ``scores @ basis.T`` fits the inliers of `X`.
    outlier_mask
        True at each entry that is classified as an outlier.
    """
    units = np.ones(len(basis), get_float_info(X.dtype).dtype) if units is None else units
    V, R = np.linalg.qr(basis / units[:, None])
    outer_products = compute_outer_products(V)
    batches = iter_slices(len(X), max(BATCH_ENTRIES // len(V), 1))
    with np.errstate(over="ignore"):
        scores, outlier_mask = zip(
            *(_regress_rows(X[rows] / units, V, outer_products, max_iter) for rows in batches),
            strict=True,
        )
    return np.vstack(scores) @ np.linalg.inv(R).T, np.vstack(outlier_mask)


def _regress_rows(X: Array, V: Array, outer_products: Array, max_iter: int) -> tuple[Array, Array]:
    """Return the scores and the outlier mask of the rows of `X`, for an orthonormal `V`."""
    rank = V.shape[1]
    observed_mask = ~np.isnan(X)
    observed_counts = observed_mask.sum(1)
    X = np.where(observed_mask, X, 0)
    magnitudes = np.sort(np.abs(X))
    median_magnitude = magnitudes[np.arange(len(X)), (np.count_nonzero(X, 1) + 1) // -2]
    median_magnitude[median_magnitude == 0] = 1
    min_scale = get_working_precision(X.dtype) * median_magnitude
    scores = np.zeros((len(X), rank), V.dtype)
    scale = 3 * median_magnitude
    active = np.arange(len(X))

    def update_scores(rows: Array, residual: Array, weights: Array) -> Array:
        step = solve_gram_systems((weights @ outer_products), (weights * residual) @ V.conj(), 1e-7)
        scores[rows] += step
        return step

    for _ in range(max_iter):
        residual = X[active] - scores[active] @ V.T
        previous_scale = scale[active]
        scaled = residual / previous_scale[:, None]
        weights = compute_cauchy_weights(abs_squared(scaled)) * observed_mask[active]
        scaled -= update_scores(active, residual, weights) @ V.T / previous_scale[:, None]
        scale_ratio = compute_scale_update(
            abs_squared(weights * scaled).sum(1), weights.sum(1), observed_counts[active], rank
        )
        scale[active] = np.maximum(previous_scale * scale_ratio.clip(0.1), min_scale[active])
        active = active[np.abs(np.log(scale[active] / previous_scale)) > 0.03]
        if not len(active):
            break
    # The factor 1 + 2 / sqrt(dof) allows for the sampling error of each row's noise estimate.
    threshold_in_stds = -ndtri(FALSE_DISCOVERY_RATE / 2 / len(V)) * (
        1 + 2 / np.sqrt(np.maximum(observed_counts - rank, 1))
    )
    threshold = (threshold_in_stds * scale / SCALE_TO_STD_RATIO)[:, None]
    for _ in range(2):
        residual = X - scores @ V.T
        outlier_mask = observed_mask & (np.abs(residual) > threshold)
        update_scores(
            np.arange(len(X)), residual, (observed_mask & ~outlier_mask).astype(scale.dtype)
        )
    return scores, outlier_mask
