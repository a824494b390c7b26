"""Calibration of the LED positions: the pose of the whole array, and then each LED's shift."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.fft

from altmin.core.arrays import Array, abs_squared
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.imaging._ptychography.problem import PtychographyProblem

# The width of the filter that detects the edge of a disc, in frequency bins.
EDGE_WIDTH = 1.5
# An LED is an outlier if it is more than this many bins from the fitted pose.
MAX_POSE_RESIDUAL = 2.0
# A disc is searched within this fraction of its radius from its nominal centre.
SEARCH_RADIUS_FRACTION = 0.25
# An LED moves by one bin if that decreases its loss by this fraction, up to MAX_MOVES times.
MIN_MOVE_GAIN = 0.02
MAX_MOVES = 4
# Alignment has converged when at most this fraction of the LEDs moves.
MAX_MOVED_FRACTION = 0.03
# LEDs within this many bins of the aperture's edge are classified by their intensity.
EDGE_MARGIN = 3
# The relative intensities below which an LED is dark-field, and above which it is bright-field.
MAX_DARK_FIELD_INTENSITY = 0.15
MIN_BRIGHT_FIELD_INTENSITY = 0.4
NEIGHBOR_OFFSETS = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])


def score_disc_centers(intensities: Array, radii: Array) -> Array:
    """Score each frequency of each bright-field image as the centre of a disc with `radii`.

    The spectrum contains two copies of the pupil, centred on plus and minus the LED's shift
    (Eckert, Phillips and Waller, 2018). The scores are in standard deviations, in FFT order.
    """
    height, width = intensities.shape[1:]
    taper = (np.hanning(height)[:, None] * np.hanning(width)).astype(np.float32)
    centered = intensities - intensities.mean((1, 2), keepdims=True)
    power = abs_squared(scipy.fft.fft2(centered * taper))
    log_power = np.log(power + 1e-6 * power.mean((1, 2), keepdims=True) + 1e-30)
    ky, kx = (np.fft.fftfreq(length, 1 / length) for length in (height, width))
    distance = (np.hypot(ky[:, None] / radii[0], kx / radii[1]) - 1) * radii.min() / EDGE_WIDTH
    edge_filter = -distance * np.exp(-(distance**2) / 2)
    kernel = scipy.fft.rfft2((edge_filter - edge_filter.mean()).astype(np.float32))
    filtered = scipy.fft.rfft2(log_power - log_power.mean(0)) * kernel
    scores = scipy.fft.irfft2(filtered, (height, width))
    return scores / (scores.std((1, 2), keepdims=True) + 1e-30)


def find_disc_centers(scores: Array, shifts: Array, radii: Array) -> tuple[Array, Array]:
    """Return the highest-scoring centre near each of `shifts`, and its score."""
    search_radius = max(round(SEARCH_RADIUS_FRACTION * radii.min()), 2)
    offsets = np.argwhere(np.ones((2 * search_radius + 1,) * 2)) - search_radius
    candidates = np.rint(shifts).astype(int)[:, None] + offsets
    images = np.arange(len(scores))
    values = scores[images[:, None], *np.moveaxis(candidates % scores.shape[1:], -1, 0)]
    return candidates[images, values.argmax(1)], values.max(1)


def fit_array_pose(nominal: Array, detected: Array) -> tuple[complex, complex]:
    """Fit ``detected = factor * nominal + offset`` to positions x + iy, rejecting outliers.

    Each parameter is reset to the identity unless it is 3.5 standard errors away from it.
    """
    design = np.stack([nominal, np.ones_like(nominal)], 1)
    is_inlier = np.ones(len(nominal), bool)
    while is_inlier.sum() >= max(5, 0.5 * len(nominal)):
        inverse = np.linalg.pinv(design[is_inlier])
        coefficients = inverse @ (detected - nominal)[is_inlier]
        residuals = np.abs(detected - nominal - design @ coefficients) * is_inlier
        if residuals.max() <= MAX_POSE_RESIDUAL:
            std = max(float(np.linalg.norm(residuals)) / (is_inlier.sum() - 2) ** 0.5, 0.5)
            coefficients *= np.abs(coefficients) > 3.5 * std * np.linalg.norm(inverse, axis=1)
            return 1 + coefficients[0], coefficients[1]
        is_inlier[residuals.argmax()] = False
    return 1, 0


class Calibration(NamedTuple):
    """A correction to the nominal optics."""

    defocus: float = 0
    """In radians at the pupil's rim."""
    factor: complex = 1
    """The LEDs' sines, as x + iy, become ``factor * sines + offset``."""
    offset: complex = 0

    def compose(self, other: "Calibration") -> "Calibration":
        return Calibration(
            self.defocus + other.defocus, self.factor * other.factor, self.offset + other.offset
        )

    def invert(self) -> "Calibration":
        return Calibration(-self.defocus, 1 / self.factor, -self.offset)


@dataclass(frozen=True, eq=False)
class LedArray:
    """The nominal geometry of the LEDs, with the evidence that the images give about it."""

    sines: Array
    """The nominal direction sines of each LED, as x + iy."""
    bins_per_sine: Array
    """Along y and x."""
    na: float
    intensities: Array
    """The mean image intensity of each LED, relative to the bright field."""
    pose_estimate: tuple[complex, complex]
    """The factor and the offset that the bright-field spectra indicate."""

    def compute_shifts(self, factor: complex, offset: complex) -> Array:
        """Return integer shifts, on the side of the aperture's edge that `intensities` indicates.

        Crossing that edge changes an image discontinuously, so a local fit cannot correct it.
        """
        sines = self.sines * factor + offset
        shifts = np.stack([sines.imag, sines.real], 1) * self.bins_per_sine
        radii = self.na * self.bins_per_sine
        rounded = np.rint(shifts)
        is_near_edge = np.abs(np.hypot(*(shifts / radii).T) - 1) * radii.min() < EDGE_MARGIN
        is_dark = self.intensities < MAX_DARK_FIELD_INTENSITY
        is_bright = self.intensities > MIN_BRIGHT_FIELD_INTENSITY
        for distance in np.arange(0.25, EDGE_MARGIN + 1, 0.25):
            is_inside = np.hypot(*(rounded / radii).T) <= 1
            sign = is_near_edge * ((is_inside & is_dark).astype(int) - (~is_inside & is_bright))
            moved = np.rint(shifts * (1 + sign * distance / radii.min())[:, None])
            rounded = np.where(sign[:, None], moved, rounded)
        return rounded.astype(int)


def refine_led_shifts(
    problem: PtychographyProblem, model: PtychographyModel, images: Array
) -> tuple[PtychographyModel, bool]:
    """Move each LED greedily by single bins. Also return whether more passes are needed."""
    led_count = len(model.gains)
    max_shift = np.subtract(model.basis.shape[1:], model.pupil.shape) // 2

    def compute_led_losses(shifts: Array) -> Array:
        shifted = replace(model, shifts=shifts)
        vars(shifted)["spectra"] = model.spectra  # Reuse the cached property.
        return np.bincount(problem.leds[images], problem.compute_losses(shifted, images), led_count)

    shifts = model.shifts
    best_losses = compute_led_losses(shifts)
    for _ in range(MAX_MOVES):
        candidates = shifts + NEIGHBOR_OFFSETS[:, None]
        is_in_bounds = (np.abs(candidates) <= max_shift).all(-1, keepdims=True)
        candidates = np.where(is_in_bounds, candidates, shifts)
        losses = np.array([compute_led_losses(candidate) for candidate in candidates])
        is_moving = losses.min(0) < (1 - MIN_MOVE_GAIN) * best_losses
        best_shifts = candidates[losses.argmin(0), np.arange(led_count)]
        shifts = np.where(is_moving[:, None], best_shifts, shifts)
        best_losses = losses.min(0) * is_moving
        images = images[is_moving[problem.leds[images]]]
        if not len(images):
            break
    moved_fraction = (shifts != model.shifts).any(1).mean()
    return replace(model, shifts=shifts), bool(moved_fraction > MAX_MOVED_FRACTION)
