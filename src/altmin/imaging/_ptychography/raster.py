"""The raster ambiguity of LEDs on a regular grid.

A factor on the pupil that is periodic with the LEDs' pitch, and its inverse on the spectrum, leave
every image unchanged. A physical pupil is smooth, which identifies that factor.
"""

from dataclasses import replace

import numpy as np
from numpy.polynomial.polynomial import polyvander2d

from altmin.core.arrays import Array
from altmin.imaging._ptychography.model import PtychographyModel

# Pupil values below this fraction of the median amplitude are on the rim, or outside it.
MIN_AMPLITUDE = 0.6
# With fewer pupil values for each value of the periodic factor, it would absorb apodisation.
MIN_PERIOD_COUNT = 4
# The factor is removed if it explains this fraction of the variance that is not smooth.
MIN_EXPLAINED_FRACTION = 0.5
# The standard deviation of a Gaussian, divided by its median absolute value.
STD_PER_MEDIAN = 1.48


def remove_raster_pattern(model: PtychographyModel, leds: Array) -> PtychographyModel:
    """Return the equivalent model whose pupil amplitude has no pattern at the pitch of `leds`."""
    corners = model.corners[leds]
    periods = np.maximum(np.gcd.reduce(corners - corners[0]), 1)
    points, deviations = _compute_deviations(model.pupil)
    if not 1 < periods.prod() <= len(points) / MIN_PERIOD_COUNT:
        return model
    classes = np.ravel_multi_index(tuple((points + corners[0]).T), tuple(periods), "wrap")
    counts = np.maximum(np.bincount(classes, minlength=periods.prod()), 1)
    means = np.bincount(classes, deviations, len(counts)) / counts
    if not counts @ means**2 > MIN_EXPLAINED_FRACTION * (deviations @ deviations):
        return model
    rows, columns = (np.arange(n) % p for n, p in zip(model.basis.shape[1:], periods, strict=True))
    factors = np.exp(means, dtype=np.float32).reshape(periods)[rows[:, None], columns]
    pupil = model.pupil / factors[model.windows[leds[0]]]
    return replace(model, basis=model.basis * factors, pupil=pupil)


def measure_pupil_roughness(pupil: Array) -> float:
    """Return the robust relative RMS of the part of the pupil's amplitude that is not smooth."""
    deviations = _compute_deviations(pupil)[1]
    return STD_PER_MEDIAN * float(np.median(np.abs(deviations))) if deviations.size else 0.0


def _compute_deviations(pupil: Array) -> tuple[Array, Array]:
    """Return the indices of the passband, and its log amplitudes less a biquadratic fit."""
    amplitudes = np.abs(pupil).astype(float)
    is_passband = amplitudes > MIN_AMPLITUDE * np.median(amplitudes[amplitudes > 0])
    points = np.argwhere(is_passband)
    y, x = (2 * points / pupil.shape - 1).T
    design = polyvander2d(y, x, [2, 2])
    values = np.log(amplitudes[is_passband])
    return points, values - design @ np.linalg.lstsq(design, values)[0]
