"""The unknowns of Fourier ptychography: the sample, the pupil, and the LEDs' gains and shifts.

The image of frame t under LED l has the amplitude::

    gains[l] |F⁻¹(pupil · spectra[t][windows[l]])|

Spectra are centred, and their coordinates are in frequency bins.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from altmin.core.arrays import Array


def resize_centered(array: Array, shape: tuple[int, ...]) -> Array:
    """Crop or zero-pad the last two axes of `array` to `shape`, about their centres."""
    resized = np.zeros((*array.shape[:-2], *shape), array.dtype)
    height, width = common_shape = np.minimum(array.shape[-2:], shape)

    def crop_center(values: Array) -> Array:
        top, left = np.array(values.shape[-2:]) // 2 - common_shape // 2
        return values[..., top : top + height, left : left + width]

    crop_center(resized)[...] = crop_center(array)
    return resized


@dataclass(frozen=True, eq=False)
class PtychographyModel:
    """The sample and the microscope. Frame t has the spectrum ``weights[t] @ basis``."""

    basis: Array
    """(rank, y, x), with odd height and width."""
    weights: Array
    """(frames, rank)."""
    pupil: Array
    """With odd height and width."""
    gains: Array
    """The amplitude of each LED."""
    shifts: Array
    """(LEDs, 2): the integer (y, x) offset of each window from the centre of the spectrum."""

    @cached_property
    def spectra(self) -> Array:
        if self.weights.size == 1:
            return self.basis * self.weights
        return np.tensordot(self.weights, self.basis, 1)

    @cached_property
    def corners(self) -> Array:
        """The index of the top left corner of each LED's window."""
        return self.shifts + np.subtract(self.basis.shape[1:], self.pupil.shape) // 2

    @cached_property
    def windows(self) -> list[tuple[slice, slice]]:
        height, width = self.pupil.shape
        return [(slice(y, y + height), slice(x, x + width)) for y, x in self.corners.tolist()]

    @property
    def central_gains(self) -> Array:
        """The gains that define the sample's scale: the nine innermost, without outliers."""
        gains = self.gains[np.hypot(*(self.shifts / self.pupil.shape).T).argsort()[:9]]
        deviations = np.abs(gains - np.median(gains))
        return gains[deviations <= max(np.median(gains) / 3, np.median(deviations))]

    def resize_spectrum(self, leds: Array, margin: int = 0) -> "PtychographyModel":
        """Resize the spectrum to contain the windows of `leds`, plus `margin` bins."""
        shape = 2 * (np.abs(self.shifts[leds]).max(0) + margin) + self.pupil.shape
        return replace(self, basis=resize_centered(self.basis, tuple(shape)))

    def pad_spectrum(self, leds: Array) -> "PtychographyModel":
        """Zero-pad the spectrum along each axis that does not contain the windows of `leds`."""
        min_shape = 2 * np.abs(self.shifts[leds]).max(0) + self.pupil.shape
        if (min_shape <= self.basis.shape[1:]).all():
            return self
        shape = np.maximum(min_shape, self.basis.shape[1:])
        return replace(self, basis=resize_centered(self.basis, tuple(shape)))
