"""Tests of the measurement model on the residuals of a block of signals."""

from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.core.residuals import (
    NO_EFFECT,
    Effect,
    measure_mean_trend,
    measure_neighbor_correlation,
)
from altmin.solvers.phase.magnitudes import TINY, MagnitudeData

# The sample size of each test, which bounds its cost and resolves the sizes below.
MAX_SAMPLE_COUNT = 1 << 14
# The smallest fraction of the residual variance in a trend, and the smallest correlation, that
# count as a model error. The absolute value of a noisy real measurement causes weaker trends.
MIN_TREND_FRACTION = 0.05
MIN_CORRELATION = 0.2
# A refit under another model confirms or rejects that model, so this z-score suffices to run it.
MIN_REFIT_Z_SCORE = 3.0
# The relative bias of the signal, divided by the RMS of the trend that remains in the residuals.
# For Rayleigh magnitudes it is 1.9 under an offset, and 1.4 under a cubic saturation.
BIAS_PER_TREND = 1.7


class ResidualEffects(NamedTuple):
    """Departures of the residuals from independent noise, pooled over a block."""

    trend: Effect = NO_EFFECT
    """The dependence of their mean on the predicted magnitude."""
    correlation: Effect = NO_EFFECT
    """Their correlation between adjacent measurements."""

    @property
    def has_trend(self) -> bool:
        return self.trend.exceeds(MIN_TREND_FRACTION)

    @property
    def has_correlation(self) -> bool:
        return self.correlation.exceeds(MIN_CORRELATION)

    @property
    def is_significant(self) -> bool:
        return self.has_trend or self.has_correlation

    @property
    def justifies_refit(self) -> bool:
        return self.has_correlation or (
            self.trend.z_score >= MIN_REFIT_Z_SCORE and self.trend.size >= MIN_TREND_FRACTION
        )


def measure_residual_effects(data: MagnitudeData, z: Array, residual: Array) -> ResidualEffects:
    """Test `residual`, which `data.linearize` returned for the predictions `z`."""
    stride = -(-z.size // MAX_SAMPLE_COUNT) | 1
    is_valid = data.apply_mask(np.ones(z.shape, bool)).astype(bool)
    sample = np.flatnonzero(is_valid)[::stride]
    if not sample.size:
        return ResidualEffects()
    normalized = residual / np.maximum(data.compute_row_rms(residual), TINY)[:, None]
    trend = measure_mean_trend(normalized.ravel()[sample], np.abs(z.ravel()[sample]))
    return ResidualEffects(trend, measure_row_correlation(data, normalized))


def measure_row_correlation(data: MagnitudeData, values: Array) -> Effect:
    """Measure the correlation of `values` between adjacent valid measurements."""
    # A central range, because the edges of a frame may have no signal.
    margin = max(values.shape[1] - 4 * MAX_SAMPLE_COUNT, 0) // 2
    columns = slice(margin, values.shape[1] - margin)
    values = values[:, columns]
    if data.valid_mask is not None:
        values = np.where(data.valid_mask[:, columns], values, np.nan)
    return measure_neighbor_correlation(values)


def measure_blur(data: MagnitudeData, z: Array, residual: Array) -> Effect:
    """Measure the correlation of each measurement's excess with its neighbours' predictions.

    A blur mixes each intensity with its neighbours, whose mean resembles an offset.
    """
    modulus = np.abs(z)
    neighbors = np.roll(modulus, 1, 1) + np.roll(modulus, -1, 1)
    neighbors = data.apply_mask(neighbors - neighbors.mean(1, keepdims=True))
    products = -residual * neighbors
    total = float(products.sum())
    norm = float(np.linalg.norm(residual) * np.linalg.norm(neighbors))
    return Effect(total / (norm + TINY), total / (float(np.linalg.norm(products)) + TINY))
