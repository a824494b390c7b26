"""The bias that a nonlinear response, such as saturation, causes in a linear fit."""

import numpy as np

from altmin.core.arrays import Array
from altmin.core.residuals import measure_mean_trend

# The fraction of the residual variance that a curved trend must explain. Clipping 1% of Gaussian
# values exceeds it while the noise is under a tenth of the signal.
MIN_TREND_FRACTION = 0.01
# A cubic needs several values per coefficient.
MIN_VALUE_COUNT = 20
# Longer inputs are subsampled: this many values resolve a trend of `MIN_TREND_FRACTION`.
MAX_TESTED_VALUES = 10_000

NONLINEARITY_REMEDY = (
    "the residual is a curved function of the fitted values, as under saturation, so linearise "
    "the measurements or omit the clipped ones"
)


def has_curved_trend(residuals: Array, fitted: Array) -> bool:
    """Return whether the real `residuals` depend on `fitted` other than linearly.

    A linear trend is ignored, because shrinkage causes one.
    """
    stride = 1 + fitted.size // MAX_TESTED_VALUES
    residuals = residuals.reshape(-1)[::stride].astype(float)
    fitted = fitted.reshape(-1)[::stride].astype(float)
    if fitted.size < MIN_VALUE_COUNT or not fitted.var(dtype=float):
        return False
    centered = fitted - fitted.mean()
    detrended = residuals - centered * (centered @ residuals) / (centered @ centered)
    return measure_mean_trend(detrended, fitted).exceeds(MIN_TREND_FRACTION)


def estimate_gain_error(residuals: Array, fitted: Array) -> float:
    """Estimate the relative error of the scale of a fit to a nonlinear response.

    Least squares fits the response's mean slope, whereas the truth has the slope of its linear
    range. That is taken as the largest slope of a cubic between the quartiles of `fitted`.

    Parameters
    ----------
    residuals, fitted
        Real vectors, whose sum is the measurements.
    """
    if fitted.size < MIN_VALUE_COUNT or not fitted.var(dtype=float):
        return 0.0
    std = fitted.std(dtype=float)
    standardized = (fitted - fitted.mean()) / std
    powers = np.vander(standardized, 4)
    cubic = np.linalg.lstsq(powers, residuals / std)[0]
    mean_slope = np.linalg.lstsq(powers[:, 2:], residuals / std)[0][0]
    slopes = np.polyval(np.polyder(cubic), np.quantile(standardized, [0.25, 0.5, 0.75]))
    return max(float(slopes.max() - mean_slope), 0.0)
