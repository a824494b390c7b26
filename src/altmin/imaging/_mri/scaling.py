"""Conversion to the solver's units: samples of unit RMS, compressed coils and normalised maps."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from altmin.backends.devices import to_host
from altmin.core.arrays import Array, compute_rms, get_float_info
from altmin.imaging._mri.coils import compute_coil_compression, estimate_maps
from altmin.imaging._mri.problem import Samples
from altmin.imaging._mri.validation import validate_maps

# The user's maps are divided by their per-pixel norm, floored at this fraction of its maximum.
MIN_MAP_NORM = 0.05


@dataclass(frozen=True, eq=False)
class MRIScaling:
    """The scaled samples and maps, with the factors that convert images to the user's units."""

    samples: Samples
    maps: Array | None
    scale: float
    """The root mean square of the user's samples."""
    pixel_scale: Array
    """User units per internal unit, as a scalar or per pixel. It is zero where all maps are."""
    sensitivities: Array | None
    """The maps of the original, uncompressed coils."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def median_pixel_scale(self) -> float:
        return float(np.median(self.pixel_scale[self.pixel_scale > 0]))

    def to_user_units(self, images: Array) -> Array:
        return np.multiply(to_host(images), self.pixel_scale, dtype=self.dtype).reshape(self.shape)

    def to_internal_units(self, images: Array) -> Array:
        images = images / np.where(self.pixel_scale, self.pixel_scale, np.inf)
        return images.astype(np.complex64).reshape(self.samples.shape)


def scale_samples(samples: Samples, sensitivities: Any, real: bool, dynamic: bool) -> MRIScaling:
    """Normalise `samples`, compress the coils, and normalise or estimate the coil maps."""
    scale = compute_rms(samples.values)
    dtype = samples.values.dtype
    values = samples.values / scale
    pixel_scale = np.asarray(scale)
    maps = user_maps = None if sensitivities is None else validate_maps(sensitivities, samples)
    if (compression := compute_coil_compression(values)) is not None:
        values = compression.conj().T @ values
        maps = None if maps is None else np.tensordot(compression.conj().T, maps, 1)
    samples = replace(samples, values=values)
    if maps is not None:
        map_rms = compute_rms(maps)
        map_norms = np.linalg.norm(maps / map_rms, axis=0)
        divisor = map_rms * np.maximum(map_norms, MIN_MAP_NORM * map_norms.max())
        maps = maps / divisor
        pixel_scale = scale / divisor * (map_norms > 0)
    elif len(values) > 1:
        maps = estimate_maps(samples, real)
        user_maps = maps if compression is None else np.tensordot(compression, maps, 1)
    shape = samples.shape if dynamic else samples.shape[1:]
    return MRIScaling(
        samples,
        maps,
        scale,
        pixel_scale,
        user_maps,
        shape,
        get_float_info(dtype).dtype if real else dtype,
    )
