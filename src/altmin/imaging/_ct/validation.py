"""Validation of a sinogram and its geometry, and estimation of the rotation axis."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.core.errors import InputError
from altmin.core.validation import check_choice, check_count, validate_array
from altmin.imaging._ct.problem import Geometry
from altmin.imaging.validation import validate_positive

# The smallest number of detector cells.
MIN_DETECTORS = 8
# The largest number of detector cells, and the largest `size`.
MAX_SIDE = 8192
# For truncated projections, the image is solved on a disc of this multiple of the detector's width.
TRUNCATION_PADDING = 1.5


@dataclass(frozen=True, eq=False)
class ScanSetup:
    """The geometry and the output size that all slices of a scan share."""

    geometry: Geometry
    pixel: float
    """The width of a pixel, in the user's unit of length."""
    size: int
    """The side of the returned image."""
    is_truncated: bool

    @property
    def window(self) -> tuple[slice, slice]:
        """The returned part of the solved image."""
        first = self.geometry.size // 2 - self.size // 2
        return slice(first, first + self.size), slice(first, first + self.size)


def validate_scan(sinogram: Any, angles: Any) -> tuple[Array, Array]:
    """Return `sinogram` as ([slices,] detectors, views), and `angles` as a vector of degrees."""
    values = validate_array(sinogram, "sinogram", real=True)
    degrees = validate_array(angles, "angles", real=True).squeeze()
    if values.ndim not in (2, 3) or degrees.ndim > 1:
        raise InputError(
            "sinogram must be (detectors, views) or (slices, detectors, views), and angles "
            f"(views,), not {values.shape} and {degrees.shape}."
        )
    if values.shape[-1] != degrees.size:
        hint = " Move the axis of views to the end." * (degrees.size in values.shape)
        raise InputError(
            f"There are {degrees.size:,} angles, but the sinogram of shape {values.shape} has "
            f"{values.shape[-1]:,} views on its last axis.{hint}"
        )
    if not MIN_DETECTORS <= values.shape[-2] <= MAX_SIDE:
        raise InputError(
            f"A view must have {MIN_DETECTORS} to {MAX_SIDE:,} detector cells, "
            f"not {values.shape[-2]:,}."
        )
    if not (span := float(np.ptp(degrees))):
        raise InputError("The views all have one angle; tomography needs several.")
    if span <= 2 * math.pi + 1e-3:
        raise InputError(
            f"The angles span only {span:.3g}, so they seem to be radians. Give degrees: "
            "numpy.degrees(angles)."
        )
    profile = values.mean(-1, float).reshape(-1, values.shape[-2]).mean(0)
    if values.min() >= 0 and profile[[0, -1]].min() > 1.05 * profile.mean():
        raise InputError(
            "The sinogram is brightest at its edges, so it seems to hold transmitted intensities. "
            "Give line integrals: -log(intensity / flat field)."
        )
    return values, degrees.astype(float)


def validate_setup(
    values: Array,
    angles: Array,
    size: int | None,
    centre: float | None,
    spacing: float,
    source_distance: float | None,
    detector_distance: float,
    detector: str,
) -> ScanSetup:
    """Validate the geometry keywords of `ct`, and estimate `centre` if it is None."""
    check_count("size", size)
    check_choice("detector", detector, ("flat", "arc"))
    sinogram = values.reshape(-1, *values.shape[-2:]).mean(0, float)
    detector_count = len(sinogram)
    pixel = validate_positive("spacing", spacing)
    source = None
    if (size := size or detector_count) > MAX_SIDE:
        raise InputError(f"size must be at most {MAX_SIDE:,}, not {size:,}.")
    if centre is not None and not (isinstance(centre, Real) and 0 <= centre <= detector_count - 1):
        raise InputError(
            f"centre must be a position on the detector, from 0 to {detector_count - 1}."
        )
    is_truncated = _detect_truncation(sinogram)
    solved_size = max(
        size, round(TRUNCATION_PADDING * detector_count) if is_truncated else detector_count
    )
    if source_distance is not None:
        behind = detector_distance and validate_positive("detector_distance", detector_distance)
        pixel /= 1 + behind / validate_positive("source_distance", source_distance)
        if (source := source_distance / pixel) <= max(solved_size / 2, detector_count / 3):
            raise InputError(
                f"The source, at {source_distance:g}, is within the image, whose radius is "
                f"{solved_size / 2 * pixel:g}. Give the distances and the spacing in one unit."
            )
    elif detector_distance or detector == "arc":
        raise InputError("A fan beam needs source_distance, from the source to the axis.")
    geometry = Geometry(
        solved_size, angles, np.arange(detector_count, dtype=float), source, detector == "arc"
    )
    if centre is None:
        centre = detector_count // 2 if is_truncated else _estimate_centre(sinogram, geometry)
    return ScanSetup(replace(geometry, cells=geometry.cells - centre), pixel, size, is_truncated)


def detect_nonnegative(values: Array) -> bool:
    """Return whether noise explains the negative entries of a sinogram of unit RMS."""
    return bool(np.quantile(values, 0.01) >= -max(4 * estimate_noise_level(values), 0.05))


def estimate_noise_level(sinogram: Array) -> float:
    """Bound the standard deviation of white noise, whose third differences have variance 20 σ²."""
    return compute_rms(np.diff(sinogram, 3, axis=0)) / 20**0.5


def _detect_truncation(sinogram: Array) -> bool:
    """Return whether the outermost rays are too large for an object within the inscribed disc."""
    edges = np.quantile(sinogram[[0, -1]], 0.75, axis=1) - 2 * estimate_noise_level(sinogram)
    chords = np.sqrt(np.array([2, 8]) / len(sinogram))
    return bool((edges > (0.05 + chords) * np.abs(sinogram).max()).any())


def _estimate_centre(sinogram: Array, geometry: Geometry) -> float:
    """Fit ``c + a cos θ + b sin θ`` to the views' centroids, and return the cell of the axis.

    That is the middle cell unless the offset c exceeds four standard errors.
    """
    middle = len(sinogram) // 2
    mass = sinogram.sum(0).mean()
    radians = np.radians(geometry.angles)
    is_fan = geometry.source_distance is not None
    is_short_fan = is_fan and geometry.compute_angular_gaps(360)[1].max() > 45
    if is_short_fan or len(radians) < 8 or mass <= 0.3 * np.abs(sinogram).sum(0).mean():
        return middle
    centroids = (geometry.cells - middle) @ sinogram / mass
    design = np.stack([np.ones_like(radians), np.cos(radians), np.sin(radians)], 1)
    pseudoinverse = np.linalg.pinv(design)
    coefficients = pseudoinverse @ centroids
    residual_std = np.linalg.norm(centroids - design @ coefficients) / (len(radians) - 3) ** 0.5
    min_shift = max(4 * residual_std * np.linalg.norm(pseudoinverse[0]), 0.05)
    return middle + float(coefficients[0]) * bool(min_shift < abs(coefficients[0]) < middle)
