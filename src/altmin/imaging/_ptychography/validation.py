"""Validation of the arguments, including the consistency of the images with the optics."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from altmin.core.arrays import Array, compute_rms
from altmin.core.errors import InputError
from altmin.core.validation import check_count, validate_array, validate_image_start
from altmin.imaging._ptychography.alignment import (
    LedArray,
    find_disc_centers,
    fit_array_pose,
    score_disc_centers,
)
from altmin.imaging._ptychography.optics import Optics
from altmin.io.formatting import format_names

# The smallest radius of the pupil, in frequency bins.
MIN_PUPIL_RADIUS = 3
# The smallest fraction of a window that neighbouring LEDs must share.
MIN_OVERLAP = 0.2
# LEDs within BRIGHT_FIELD_RADIUS times the aperture must be bright-field, and those beyond
# DARK_FIELD_RADIUS times it must be dark-field.
BRIGHT_FIELD_RADIUS = 0.85
DARK_FIELD_RADIUS = 1.15
# The variance of an amplitude over its squared mean: 0.27 for speckle, less for a bright field.
MIN_SPECKLE_CONTRAST = 0.2
# The largest number of images in which discs are detected, and the score that confirms a disc.
MAX_DISC_COUNT = 40
MIN_DISC_SCORE = 3
# The largest number of entries in an estimate.
MAX_ESTIMATE_SIZE = 1 << 29
# The mistakes in the axes of `leds_mm` that are detected.
AXIS_TRANSFORMS = {
    "x and y swapped": [[0, 1], [1, 0]],
    "x or y reversed": [[1, 0], [0, -1]],
    "a rotation by 90°": [[0, 1], [-1, 0]],
}


@dataclass(frozen=True, eq=False, kw_only=True)
class PtychographyInputs:
    """The validated arguments of `fourier_ptychography`."""

    optics: Optics
    amplitudes: Array
    """(images, y, x), in single precision, divided by `scale` to have unit mean square."""
    scale: float
    squared: bool
    """Whether the images were given as intensities."""
    frames: Array
    """The frame index of each image."""
    leds: Array
    """The LED index of each image."""
    led_array: LedArray | None
    """None if the LED positions are not fitted."""
    overlap: float
    pupil: Array
    shape: tuple[int, ...]
    """The shape of the estimate."""
    dtype: np.dtype
    start: Array | None


def validate_inputs(
    images: Any,
    optics: Optics | str | Path,
    *,
    leds: Any,
    rank: int | None,
    upsampling: int | None,
    squared: bool,
    pupil: Any,
    align: bool,
    start: Any,
) -> PtychographyInputs:
    """Validate the arguments of `fourier_ptychography` that describe the problem."""
    optics = _validate_optics(optics)
    stack, led_indices = _validate_images(images, leds, optics, squared)
    frame_count, shot_count = led_indices.shape
    image_shape = stack.shape[2:]
    check_count("rank", rank)
    check_count("upsampling", upsampling)
    if rank and rank > frame_count:
        raise InputError(f"rank={rank} exceeds the number of frames, {frame_count}.")
    leds = led_indices.ravel()
    scale = compute_rms(stack)
    amplitudes = np.divide(stack, scale, out=stack).astype(np.float32, copy=False)
    amplitudes = amplitudes.reshape(-1, *image_shape)
    overlap = _validate_overlap(optics.sines[leds], optics.na)
    intensities = _validate_led_intensities(amplitudes, leds, np.hypot(*optics.sines.T) / optics.na)
    led_array = None
    if align:
        pose = _estimate_array_pose(amplitudes, leds, optics)
        sines = optics.sines @ [1, 1j]
        led_array = LedArray(sines, optics.steps(image_shape), optics.na, intensities, pose)
    if pupil is None:
        pupil = optics.pupil(image_shape)
    else:
        pupil = validate_array(pupil, "pupil", image_shape)
    if not pupil.any():
        raise InputError("pupil is all zeros.")
    shape = tuple((upsampling or optics.upsampling) * length for length in image_shape)
    if np.ndim(images) == 4:
        shape = (frame_count, *shape)
    if np.prod(shape, dtype=float) > MAX_ESTIMATE_SIZE:
        raise InputError(
            f"The estimate would have shape {shape}. Split the images into tiles of about 256 "
            "pixels, within which the illumination is a plane wave."
        )
    return PtychographyInputs(
        optics=optics,
        amplitudes=amplitudes,
        scale=scale,
        squared=squared,
        frames=np.repeat(np.arange(frame_count), shot_count),
        leds=leds,
        led_array=led_array,
        overlap=overlap,
        pupil=pupil,
        shape=shape,
        dtype=np.result_type(stack, np.complex64),
        start=validate_image_start(start, shape),
    )


def _validate_optics(optics: Any) -> Optics:
    optics = Optics.from_toml(optics) if isinstance(optics, str | Path) else optics
    if not isinstance(optics, Optics):
        raise InputError("optics must be an altmin.imaging.Optics, or the path of a TOML file.")
    pixel_size = optics.pixel_um / optics.magnification
    max_pixel_size = optics.wavelength_nm / 2e3 / optics.na
    if pixel_size > max_pixel_size:
        raise InputError(
            f"The images are undersampled: a pixel is {pixel_size:.3g} µm at the sample, and this "
            f"aperture needs {max_pixel_size:.3g} µm or less. Check pixel_um and magnification."
        )
    return optics


def _validate_images(images: Any, leds: Any, optics: Optics, squared: bool) -> tuple[Array, Array]:
    """Return the amplitudes (frames, shots, y, x), and the LED of each shot."""
    values = validate_array(images, "images", real=True)
    led_count = len(optics.leds_mm)
    if values.ndim not in (3, 4):
        raise InputError(f"images must be ([frames,] LEDs, y, x), not of shape {values.shape}.")
    if leds is None and values.shape[-3] != led_count:
        hint = "Move the LED axis before y and x" if led_count in values.shape else "Pass `leds`"
        raise InputError(
            f"The optics have {led_count} LEDs, but images of shape {values.shape} have "
            f"{values.shape[-3]}. {hint}."
        )
    led_indices = validate_array(np.arange(led_count) if leds is None else leds, "leds", real=True)
    if led_indices.shape not in (values.shape[:-2], values.shape[-3:-2]):
        raise InputError(f"leds must be of shape {values.shape[:-2]}, not {led_indices.shape}.")
    if (led_indices % 1).any() or led_indices.min() < 0 or led_indices.max() >= led_count:
        raise InputError(f"leds must be integers from 0 to {led_count - 1}.")
    if not values.mean(dtype=float) > 0:
        raise InputError("The mean of images must be positive.")
    if (radius := optics.na * optics.steps(values.shape[-2:]).min()) < MIN_PUPIL_RADIUS:
        raise InputError(
            f"The pupil's radius is only {radius:.2g} frequency bins. Use larger "
            "images, or check pixel_um and magnification."
        )
    amplitudes = np.maximum(values, 0).reshape(-1, *values.shape[-3:])
    led_indices = np.broadcast_to(led_indices.astype(int), amplitudes.shape[:2])
    return np.sqrt(amplitudes, out=amplitudes) if squared else amplitudes, led_indices


def _validate_overlap(sines: Array, na: float) -> float:
    """Return the fraction of its window that a typical LED shares with its nearest neighbour."""
    positions = np.unique(sines, axis=0)
    # On a planar array, the central LEDs are furthest apart in angle.
    distances = KDTree(positions).query(positions[np.hypot(*positions.T).argsort()], [2])[0]
    separation = min(float(max(np.median(distances), np.median(distances[:9]))) / (2 * na), 1.0)
    overlap = 2 / np.pi * (np.arccos(separation) - separation * (1 - separation**2) ** 0.5)
    if overlap < MIN_OVERLAP:
        raise InputError(
            f"Neighbouring LEDs' spectra overlap by {overlap:.0%}, and phase retrieval needs "
            "about 35%. Move the LEDs further from the sample, or check na, leds_mm and height_mm."
        )
    return float(overlap)


def _validate_led_intensities(amplitudes: Array, leds: Array, radii: Array) -> Array:
    """Return each LED's intensity relative to the bright field, or NaN if it is uninformative.

    `radii` is each LED's sine divided by the aperture. The other arguments are per image.
    """
    if radii[leds].min() > 1:
        raise InputError(
            "No LED lies within the aperture, so no image is bright-field. Check na, leds_mm and "
            "height_mm."
        )
    energies = np.einsum("ijk,ijk->i", amplitudes, amplitudes)
    counts = np.bincount(leds, minlength=len(radii))
    intensities = np.bincount(leds, energies, len(radii)) / np.maximum(counts, 1)
    brightest = amplitudes[energies.argmax()]
    if (
        brightest.var() > MIN_SPECKLE_CONTRAST * brightest.mean() ** 2
        and np.median(energies) > 0.1 * energies.max()
    ):
        # A diffuser leaves no unscattered light to classify the LEDs by.
        return np.full(len(radii), np.nan)
    is_inside = (radii <= 1) & (counts > 0)
    intensities /= np.median(np.sort(intensities)[-is_inside.sum() :][-5:])
    is_too_dark = (radii < BRIGHT_FIELD_RADIUS) & is_inside & (intensities < 0.1)
    is_too_bright = (radii > DARK_FIELD_RADIUS) & (intensities > 0.5)
    if (is_too_dark | is_too_bright).sum() > max(1, 0.1 * is_inside.sum()):
        masks = is_inside, intensities > 0.3
        led_lists = (format_names(list(map(str, np.flatnonzero(mask)))) for mask in masks)
        raise InputError(
            "The images do not match the LED geometry: the bright-field LEDs should be {}, from "
            "0, but are {}. Check the LEDs' order, offset, pitch and height, and na; and divide "
            "each image by its exposure time.".format(*led_lists)
        )
    return np.where(counts, intensities, np.nan)


def _estimate_array_pose(amplitudes: Array, leds: Array, optics: Optics) -> tuple[complex, complex]:
    """Estimate the rotation and the offset of the LED array from the bright-field spectra."""
    sines = optics.sines
    bins_per_sine = optics.steps(amplitudes.shape[1:])
    unique_leds, first_images = np.unique(leds, return_index=True)
    bright_field = np.flatnonzero(np.hypot(*sines[unique_leds].T) < 0.95 * optics.na)
    if len(bright_field) < 5:
        return 1, 0
    bright_field = bright_field[:: -(-len(bright_field) // MAX_DISC_COUNT)]
    nominal = sines[unique_leds[bright_field], ::-1]
    radii = optics.na * bins_per_sine
    scores = score_disc_centers(amplitudes[first_images[bright_field]] ** 2, radii)
    detected, nominal_scores = find_disc_centers(scores, nominal * bins_per_sine, radii)
    for description, transform in AXIS_TRANSFORMS.items():
        transformed_scores = find_disc_centers(scores, nominal @ transform * bins_per_sine, radii)[
            1
        ]
        if (
            np.median(transformed_scores - nominal_scores) > 1
            and np.median(transformed_scores) > MIN_DISC_SCORE
        ):
            raise InputError(
                f"The bright-field images' spectra show the LEDs with {description}. Change the "
                "order or the signs of leds_mm; x runs along an image's rows, and y down them."
            )
    scale = compute_rms(bins_per_sine)
    factor, offset = fit_array_pose(
        nominal @ [1j, 1] * scale, detected / bins_per_sine @ [1j, 1] * scale
    )
    # The detected centres are biased outwards, so the scale of `factor` is discarded.
    return factor / abs(factor), offset / scale
