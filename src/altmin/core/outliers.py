"""The outlier model, which is estimated from residuals alone.

A robust fit has two stages. Until it converges, `compute_cauchy_weights` down-weights each residual
relative to a scale, and `compute_scale_update` decreases that scale as the residuals decrease.
Afterwards an `OutlierCutoff` gives each measurement weight 0 or 1, so inliers count in full.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import gammainc, gammainccinv

from altmin.core.arrays import Array
from altmin.core.errors import InputError

# The expected fraction of false positives among outliers. In clean data, the probability of any.
FALSE_DISCOVERY_RATE = 0.002
# No residual within this many standard deviations is an outlier.
MIN_OUTLIER_STDS = 3.0
# Makes the scale converge to about 1.2 standard deviations of Gaussian noise. With a larger value
# it could also converge around a large minority of outliers that share one value.
SCALE_MULTIPLIER = 2.1
MAX_SAMPLE_SIZE = 20_000


def check_threshold(threshold: object) -> None:
    """Raise InputError unless `threshold` is None or a finite positive number."""
    if threshold is not None and not (
        isinstance(threshold, Real) and 0 < float(threshold) < np.inf
    ):
        raise InputError(f"threshold must be a positive number or None, not {threshold!r}.")


def compute_cauchy_weights(squares: Any) -> Any:
    """Return ``1 / (1 + z²)`` for squared residuals z² in units of the scale, on the array API."""
    return 1 / (1 + squares)


def compute_scale_update(energy: Any, weight: Any, count: Any, parameter_count: Any) -> Array:
    """Compute the multiplier of the scale for each group of `count` scaled residuals z.

    `weight` is the group's sum of Cauchy weights w, and `energy` its sum of ``|w z|²``.
    `parameter_count` is subtracted from `weight`, since each parameter can zero one residual.
    """
    residual_dof = np.maximum(weight - parameter_count, 0.05 * weight + 1e-30)
    # Where the scale is far too small, the mean weight says by how much.
    weight_deficit = 0.3 * count / np.maximum(weight, 1e-3 * count + 1e-30)
    return np.maximum(
        SCALE_MULTIPLIER * np.sqrt(energy / residual_dof),
        np.where(weight_deficit > 1, weight_deficit, 1e-2),
    )


@dataclass(frozen=True)
class OutlierCutoff:
    """Gaussian noise of standard deviation `noise`, and outliers beyond `threshold`."""

    noise: float
    threshold: float

    @classmethod
    def from_residuals(cls, residuals: Array, count: int | None = None, floor: float = 0.0) -> Self:
        """Estimate both fields from real or complex residuals, of which half may be outliers.

        `residuals` must have a common standard deviation, and may be a sample of `count` in all.
        The threshold controls the false discovery rate (Benjamini and Hochberg, 1995), and is at
        least `floor`, which should exceed the rounding error.
        """
        flat = residuals.reshape(-1)
        count = count or flat.size
        half_dof = 1.0 if np.iscomplexobj(flat) else 0.5
        if flat.size > MAX_SAMPLE_SIZE:
            flat = flat[np.random.default_rng(0).integers(flat.size, size=MAX_SAMPLE_SIZE)]
        magnitudes = np.sort(np.abs(flat).astype(float))
        noise = _estimate_inlier_std(magnitudes, half_dof)
        # The noise level is itself uncertain, which matters far out in the tail.
        inflated_std = noise * (1 + 1 / len(magnitudes) ** 0.5 + 8 / len(magnitudes))
        outlier_fraction = 1.0
        for _ in range(30):
            tail_probability = FALSE_DISCOVERY_RATE * max(outlier_fraction, 1 / count)
            threshold = (
                inflated_std * float(gammainccinv(half_dof, tail_probability) / half_dof) ** 0.5
            )
            outlier_fraction = 1 - int(np.searchsorted(magnitudes, threshold, "right")) / len(
                magnitudes
            )
        return cls(noise, max(threshold, floor))

    def correct_for_fit(self, parameter_count: int, count: int) -> Self:
        """Correct both fields for a fit of `parameter_count` parameters to `count` values.

        A fit absorbs part of the noise of its inliers, and adds its own error to the residuals of
        its outliers.
        """
        dof_fraction = max(1 - parameter_count / count, 0.1)
        return type(self)(self.noise / dof_fraction**0.5, self.threshold / dof_fraction)

    def flag_outliers(self, residuals: Array) -> Array:
        """Return a mask of the `residuals` whose magnitude exceeds `threshold`."""
        return np.abs(residuals) > self.threshold


def _estimate_inlier_std(magnitudes: Array, half_dof: float) -> float:
    """Estimate the standard deviation of the inliers from sorted `magnitudes`.

    This iterates a truncated second moment, corrected for a ``2 * half_dof``-dimensional Gaussian.
    """
    median = float(magnitudes[len(magnitudes) // 2])
    if not median:
        return 0.0
    energy = np.cumsum(np.minimum(magnitudes / median, 1e3) ** 2)
    truncated_variance = gammainc(half_dof + 1, half_dof * MIN_OUTLIER_STDS**2) / gammainc(
        half_dof, half_dof * MIN_OUTLIER_STDS**2
    )
    noise = 1.0
    for _ in range(20):
        inlier_count = int(np.searchsorted(magnitudes, MIN_OUTLIER_STDS * min(noise, 2.0) * median))
        inlier_count = max(inlier_count, len(magnitudes) // 2 + 1)
        noise = float(energy[inlier_count - 1] / inlier_count / truncated_variance) ** 0.5
    return noise * median
