"""Noise whose variance depends on the fitted value, or that is correlated between neighbours."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_banded

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.residuals import (
    measure_heavy_tails,
    measure_mean_trend,
    measure_neighbor_correlation,
    measure_variance_trend,
)

# A residual test only screens for the likelihood-ratio test, so its threshold is low.
MIN_SCREENING_Z_SCORE = 2.0
# A model replaces white noise from this log likelihood ratio, which has a p-value of about 0.002.
MIN_LOG_LIKELIHOOD_RATIO = 5.0
# The candidate lag-1 correlations. The gain (1 + ρ) / (1 − ρ) about doubles from one to the next.
CORRELATIONS = (0.3, 0.55, 0.75, 0.87, 0.93, 0.965)
# The candidate variances are ``floor + |fitted / rms| ** power``: counts, and multiplicative noise.
VARIANCE_POWERS = (1, 2)
VARIANCE_FLOORS = (0.02, 0.2)


class NoiseModel(NamedTuple):
    """Noise equal to `stds` times an AR(1) process of unit variance, up to a common factor."""

    stds: Array
    correlation: float = 0.0

    def whiten(self, values: Array) -> Array:
        """Apply L⁻¹ along the last axis, where ``L @ L.T`` is the covariance."""
        values = values / self.stds
        innovations = values[..., 1:] - self.correlation * values[..., :-1]
        return np.concatenate([values[..., :1], innovations / (1 - self.correlation**2) ** 0.5], -1)

    def compute_noise_gain(self, sensitivity: Array) -> float:
        """Return ``E‖sensitivity @ noise‖²``, which is ``‖sensitivity @ L‖²``."""
        bands = np.ones((2, len(self.stds)))
        bands[0] = -self.correlation
        responses = solve_banded((0, 1), bands, (sensitivity * self.stds).T)
        responses[1:] *= (1 - self.correlation**2) ** 0.5
        return float(abs_squared(responses).sum())


def fit_noise_model(columns: Array, fitted: Array, residual: Array) -> NoiseModel | None:
    """Select a model by restricted maximum likelihood, or return None for white noise.

    `columns` has one row for each regressor of the fit. The restricted likelihood allows for the
    noise that those regressors absorb.
    """
    m = len(residual)
    if m - len(columns) < 4 or not (fitted.any() and residual.any()):
        return None
    ones = np.ones(m)
    models = []
    if measure_neighbor_correlation(residual).z_score > MIN_SCREENING_Z_SCORE:
        models += [NoiseModel(ones, correlation) for correlation in CORRELATIONS]
    levels = np.abs(fitted) / compute_rms(fitted)
    # A few large variances give heavy tails before they give a significant trend.
    effects = measure_variance_trend(residual, levels), measure_heavy_tails(residual)
    if max(effect.z_score for effect in effects) > MIN_SCREENING_Z_SCORE:
        models += [
            NoiseModel(np.sqrt(floor + levels**power))
            for power in VARIANCE_POWERS
            for floor in VARIANCE_FLOORS
        ]
    if not models:
        return None
    scores = [_fit_scale(model, columns, residual)[1] for model in models]
    white_score = _fit_scale(NoiseModel(ones), columns, residual)[1]
    if max(scores) < white_score + MIN_LOG_LIKELIHOOD_RATIO:
        return None
    return models[int(np.argmax(scores))]


def compute_variance_inflation(
    model: NoiseModel, columns: Array, sensitivity: Array, residual: Array
) -> float:
    """Return the squared error under `model`, over that under white noise.

    `sensitivity` maps the noise to the error of a least-squares fit on `columns`.
    """
    sensitivity = sensitivity / np.abs(sensitivity).max()
    white_model = NoiseModel(np.ones(len(residual)))
    squared_error, white_squared_error = (
        _fit_scale(candidate, columns, residual)[0] * candidate.compute_noise_gain(sensitivity)
        for candidate in (model, white_model)
    )
    return squared_error / white_squared_error


def _fit_scale(model: NoiseModel, columns: Array, residual: Array) -> tuple[float, float]:
    """Return the model's variance relative to that of `residual`, and its log likelihood."""
    m = len(residual)
    basis, triangle = np.linalg.qr(model.whiten(columns).T)
    white = model.whiten(residual / compute_rms(residual))
    residual_dof = m - len(columns)
    energy = abs_squared(white - basis @ (basis.conj().T @ white)).sum()
    variance = max(float(energy) / residual_dof, 1e-30)
    log_determinant = (
        2 * np.log(model.stds).sum()
        + (m - 1) * np.log1p(-(model.correlation**2))
        + 2 * np.log(np.abs(triangle.diagonal()) + 1e-300).sum()
    )
    half_dof = 1.0 if np.iscomplexobj(residual) else 0.5
    return variance, -half_dof * float(residual_dof * np.log(variance) + log_determinant)


def diagnose_residual(fitted: Array, residual: Array) -> str | None:
    """Return a clause on the first noise assumption that `residual` contradicts, or None."""
    if np.isrealobj(residual) and (trend := measure_mean_trend(residual, fitted)).exceeds(0.2):
        return (
            f"the fitted value explains {trend.size:.0%} of the residual variance, so check y for "
            "saturation or another non-linearity"
        )
    if (correlation := measure_neighbor_correlation(residual)).exceeds(0.3):
        return (
            f"adjacent residuals have a correlation of {correlation.size:.2f}, so check y for an "
            "offset or a drift that A does not model"
        )
    if measure_variance_trend(residual, np.abs(fitted)).exceeds(0.5):
        return "the noise variance depends on the fitted value, as it does for counts"
    if (tails := measure_heavy_tails(residual)).exceeds(1.0):
        return (
            f"the residuals have {1 + tails.size:.1f} times the Gaussian kurtosis, so some "
            "measurements may have gross errors"
        )
    return None
