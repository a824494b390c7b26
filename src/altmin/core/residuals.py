"""Tests of the noise model on the residuals of a fit.

An error estimate that assumes independent Gaussian noise of one variance is too low when that
assumption fails. Each function here measures one kind of failure in O(n log n) time or less, and
returns an `Effect`: its size, and how many standard errors it is from the null hypothesis. Solvers
use them to name a cause, to correct an error estimate, and to decide whether to run a refit.
"""

import math
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared

# The null distributions are only approximately normal, and each solve runs several tests.
MIN_Z_SCORE = 5.0
TREND_BIN_COUNT = 8


class Effect(NamedTuple):
    """A departure from the noise model. `size` is defined by the function that returns it."""

    size: float
    z_score: float

    def exceeds(self, min_size: float) -> bool:
        """Return whether the effect is statistically significant, and at least `min_size`."""
        return self.z_score >= MIN_Z_SCORE and self.size >= min_size


NO_EFFECT = Effect(0.0, 0.0)


def measure_heavy_tails(residuals: Array) -> Effect:
    """Measure the kurtosis of real or complex `residuals`.

    The size is the ratio to the Gaussian kurtosis, minus 1: it is 1 for Laplace noise.
    """
    squares = _normalize_squares(residuals)
    if not squares.size:
        return NO_EFFECT
    # The Gaussian kurtosis, and n times the variance of its sample estimate.
    kurtosis, variance = (2.0, 4.0) if np.iscomplexobj(residuals) else (3.0, 24.0)
    excess = float(np.mean(squares**2)) - kurtosis
    return Effect(excess / kurtosis, excess * math.sqrt(squares.size / variance))


def measure_neighbor_correlation(residuals: Array, axis: int = -1) -> Effect:
    """Measure the correlation of adjacent `residuals` along `axis`. NaN marks a missing value.

    The size is the lag-1 correlation ρ. For AR(1) noise, the variance of a smooth component
    exceeds that for independent noise by the factor (1 + ρ) / (1 − ρ).
    """
    values = np.moveaxis(_normalize_peak(residuals), axis, -1)
    products = (values[..., 1:] * values[..., :-1].conj()).real
    products = products[~np.isnan(products)]
    # The products' own energy gives a standard error that allows for unequal variances.
    standard_error = float(np.linalg.norm(products))
    if not standard_error:
        return NO_EFFECT
    correlation = products.mean() / np.nanmean(abs_squared(values))
    return Effect(float(correlation), float(products.sum()) / standard_error)


def measure_variance_heterogeneity(residuals: Array, groups: Array) -> Effect:
    """Measure how the variance of `residuals` differs among `groups`, such as rows or columns.

    `groups` has the non-negative group index of each residual. The size is the coefficient of
    variation of the groups' variances, less the part that sampling explains.
    """
    squares = _normalize_squares(residuals)
    fraction, z_score = _analyze_variance(squares, groups.reshape(-1))
    if not fraction:
        return NO_EFFECT
    return Effect(math.sqrt(fraction * np.var(squares)), z_score)


def measure_variance_trend(residuals: Array, fitted: Array) -> Effect:
    """Measure how the variance of `residuals` depends on the real `fitted` values, as for counts.

    The size is that of `measure_variance_heterogeneity`, over quantile bins of `fitted`.
    """
    return measure_variance_heterogeneity(residuals, _assign_quantile_bins(fitted))


def measure_mean_trend(residuals: Array, fitted: Array) -> Effect:
    """Measure how the mean of real `residuals` depends on `fitted`, as under saturation.

    The size is the fraction of the residuals' variance that quantile bins of `fitted` explain.
    """
    values = _normalize_peak(residuals).reshape(-1)
    return Effect(*_analyze_variance(values, _assign_quantile_bins(fitted)))


def _normalize_peak(residuals: Array) -> Array:
    """Divide by the largest magnitude, so that fourth powers neither overflow nor underflow."""
    peak = np.fmax.reduce(np.abs(residuals), axis=None, initial=0.0)
    return residuals / (peak or 1.0)


def _normalize_squares(residuals: Array) -> Array:
    """Return the squared magnitudes over their mean, flattened, or no values if all are zero."""
    squares = abs_squared(_normalize_peak(residuals)).reshape(-1).astype(float)
    return squares / squares.mean() if squares.any() else squares[:0]


def _assign_quantile_bins(fitted: Array) -> Array:
    values = fitted.reshape(-1)
    edges = np.quantile(values, np.arange(1, TREND_BIN_COUNT) / TREND_BIN_COUNT)
    return np.searchsorted(edges, values)


def _analyze_variance(values: Array, groups: Array) -> tuple[float, float]:
    """Return the unbiased fraction of the variance that `groups` explain, and its z-score."""
    if not values.size:
        return 0.0, 0.0
    deviations = values - values.mean()
    total = float(deviations @ deviations)
    counts = np.bincount(groups)
    between_dof = np.count_nonzero(counts) - 1
    within_dof = values.size - 1 - between_dof
    if not (total and between_dof and within_dof):
        return 0.0, 0.0
    between = float(np.sum(np.bincount(groups, deviations) ** 2 / np.maximum(counts, 1)))
    within_variance = max(total - between, 1e-12 * total) / within_dof
    fraction = max(between - between_dof * within_variance, 0.0) / total
    # Paulson's normal approximation to the cube root of an F statistic.
    root = (between / between_dof / within_variance) ** (1 / 3)
    between_term = 2 / (9 * between_dof)
    within_term = 2 / (9 * within_dof)
    numerator = (1 - within_term) * root - (1 - between_term)
    return fraction, numerator / math.sqrt(between_term + within_term * root**2)
