"""Conversion between the user's units and the solver's, in which the sinogram has unit RMS."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.imaging._ct.validation import ScanSetup


@dataclass(frozen=True, eq=False)
class CTScaling:
    """The scale of one slice, and the crop from the solved image to the returned one."""

    setup: ScanSetup
    sinogram_scale: float
    dtype: np.dtype[Any]

    @classmethod
    def from_sinogram(cls, sinogram: Array, setup: ScanSetup) -> "CTScaling":
        return cls(setup, compute_rms(sinogram) or 1.0, sinogram.dtype)

    @property
    def image_scale(self) -> float:
        return self.sinogram_scale / self.setup.pixel

    def to_user_units(self, image: Array) -> Array:
        return np.multiply(image[self.setup.window], self.image_scale, dtype=self.dtype)

    def to_internal_units(self, image: Array) -> Array:
        padded = np.zeros((self.setup.geometry.size,) * 2, np.float32)
        padded[self.setup.window] = image / self.image_scale
        return padded
