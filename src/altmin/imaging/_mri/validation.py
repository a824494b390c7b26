"""Validation of k-space, masks, trajectories and coil maps."""

import math
from typing import Any

import numpy as np

from altmin.backends.devices import wrap_device_array
from altmin.core.arrays import Array, get_working_dtype
from altmin.core.errors import InputError
from altmin.core.validation import convert_array
from altmin.imaging._mri.problem import Samples
from altmin.operators.base import validate_mask

# The smallest height and width of an image.
MIN_SIDE = 8
# The largest number of pixels, over all frames, that a trajectory may imply.
MAX_VALUE_COUNT = 2**30


def validate_samples(kspace: Any, mask: Any, trajectory: Any, shape: Any, dynamic: bool) -> Samples:
    """Return the measured samples. A value that is NaN, or zero in every coil, is missing."""
    if np.ma.isMaskedArray(kspace):
        kspace = kspace.filled(0)
    kspace = convert_array(wrap_device_array(kspace), "kspace")
    if kspace.dtype.kind != "c" or trajectory is not None:
        kspace = np.asarray(kspace)
    if kspace.dtype.kind != "c" and kspace.shape[-1:] == (2,):
        raise InputError(
            "kspace seems to hold real and imaginary parts on its last axis. Pass "
            "kspace[..., 0] + 1j * kspace[..., 1]."
        )
    if kspace.dtype.kind != "c" and kspace.any() and not (kspace < 0).any():
        raise InputError(
            "kspace is real and never negative, so it seems to be an image or magnitudes. "
            "Pass the complex measurements."
        )
    if trajectory is None:
        if shape is not None and tuple(np.atleast_1d(shape)) != kspace.shape[-2:]:
            raise InputError(
                f"shape={shape} is for a trajectory: this grid is {kspace.shape[-2:]}."
            )
        samples = _extract_grid_samples(kspace, mask, dynamic)
    elif mask is not None:
        raise InputError("Pass `mask` or `trajectory`, not both. NaN marks a missing sample.")
    else:
        samples = _extract_trajectory_samples(
            kspace, convert_array(trajectory, "trajectory"), shape, dynamic
        )
    if np.isinf(samples.values).any():
        raise InputError("kspace holds an infinite value. Use NaN for a missing sample.")
    is_measured: Any = samples.values.any(0) & ~np.isnan(samples.values).any(0)
    if not is_measured.any():
        raise InputError("kspace holds no measurements: every value is zero, NaN or masked out.")
    samples = samples if is_measured.all() else samples.select(is_measured)
    _check_centred(samples)
    return samples


def _extract_grid_samples(kspace: Array, mask: Any, dynamic: bool) -> Samples:
    frame_axis = "frames, " if dynamic else ""
    if kspace.ndim - dynamic not in (2, 3):
        remedy = "For one image, use mri." if dynamic else "For a series, use dynamic_mri."
        raise InputError(
            f"kspace must be ({frame_axis}y, x) or ({frame_axis}coils, y, x), "
            f"not {kspace.shape}. {remedy}"
        )
    if min(kspace.shape[-2:]) < MIN_SIDE or not kspace.size:
        raise InputError(
            f"kspace has shape {kspace.shape}, but its last two axes must be y and x, with "
            f"{MIN_SIDE} points or more. Move frames and coils to the front."
        )
    if kspace.ndim > 2 and kspace.shape[-1] < min(kspace.shape[:2]):
        _check_axes(np.asarray(kspace))
    coil_grids = kspace.reshape(len(kspace) if dynamic else 1, -1, *kspace.shape[-2:])
    shape = len(coil_grids), kspace.shape[-2], kspace.shape[-1]
    is_nonzero: Any = coil_grids.any(1)
    if not dynamic and 1.5 * np.count_nonzero(coil_grids[0], (1, 2)).max() < is_nonzero.sum():
        raise InputError(
            "The planes of kspace have different sampling masks, so they are frames and not "
            "coils. Use dynamic_mri."
        )
    if mask is not None:
        user_mask = _broadcast_mask(validate_mask(mask), kspace.shape, shape)
        _check_mask_agreement(user_mask, is_nonzero)
        is_nonzero = is_nonzero & user_mask
    frames, rows, cols = np.nonzero(is_nonzero)
    points = np.stack([rows - shape[1] // 2, cols - shape[2] // 2], 1)
    return Samples(shape, frames, points, _convert_to_complex(coil_grids[frames, :, rows, cols].T))


def _check_axes(kspace: Array) -> None:
    """Raise for MATLAB's axis order, in which energy peaks along the first axis, not the last."""
    power = np.nan_to_num(np.abs(kspace) / np.nanmax(np.abs(kspace), initial=1e-30)) ** 2
    first_profile, last_profile = (
        np.moveaxis(power, a, 0).reshape(power.shape[a], -1).mean(1) for a in (0, -1)
    )
    if first_profile.max() * last_profile.mean() > 2 * last_profile.max() * first_profile.mean():
        raise InputError(
            f"kspace has shape {kspace.shape}, and y and x seem to be its first two axes. Move "
            "frames and coils to the front, as np.moveaxis(kspace, (0, 1), (-2, -1)) does."
        )


def _broadcast_mask(
    mask: Array, kspace_shape: tuple[int, ...], shape: tuple[int, int, int]
) -> Array:
    """Broadcast `mask` to `shape`, which is (frames, y, x)."""
    reshaped: Any = mask[:, None] if mask.shape == (shape[1],) != (shape[2],) else mask
    if mask.ndim == len(kspace_shape) > 2 and kspace_shape != shape:
        # The mask has a coil axis, but all coils share one sampling pattern.
        reshaped = mask.all(-3) if mask.shape[-3] in (1, kspace_shape[-3]) else mask
    try:
        return np.broadcast_to(reshaped, shape)
    except ValueError:
        expected = f"{shape} or {shape[1:]}" if shape[0] > 1 else f"{shape[1:]}"
        hint = " Its axes seem to be in another order." * (
            sorted(mask.shape) in (sorted(shape), sorted(shape[1:]))
        )
        raise InputError(
            f"The mask has shape {mask.shape}, but kspace of shape {kspace_shape} needs "
            f"{expected}.{hint}"
        ) from None


def _check_mask_agreement(mask: Array, is_nonzero: Array) -> None:
    """Raise if `mask` is not centred, or selects mostly zeros of k-space."""
    unshifted = np.fft.fftshift(mask, (1, 2))
    centre: Any = (..., *(slice(side // 2 - 2, side // 2 + 2) for side in mask.shape[1:]))
    if mask[centre].mean() < 0.5 * mask.mean() and unshifted[centre].mean() > 2 * mask.mean():
        raise InputError(
            "The mask is not centred: it is densest in the corners. Apply "
            "np.fft.fftshift(..., axes=(-2, -1)) to it, and to kspace if that is not centred."
        )
    if (is_nonzero & ~mask).any() and 2 * (is_nonzero & mask).sum() < min(
        mask.sum(), is_nonzero.sum()
    ):
        raise InputError(
            "The mask does not match kspace, which is mostly zero where the mask is true. Is one "
            "of them shifted, transposed or inverted? With mask=None, zeros count as missing."
        )


def _extract_trajectory_samples(
    kspace: Array, trajectory: Array, shape: Any, dynamic: bool
) -> Samples:
    if trajectory.ndim < 2 or trajectory.shape[-1] != 2 or trajectory.dtype.kind == "c":
        raise InputError(
            f"The trajectory must be real, with (ky, kx) on its last axis, not {trajectory.dtype} "
            f"of shape {trajectory.shape}."
        )
    kspace_shape = kspace.shape
    point_shape = trajectory.shape[:-1]
    frame_count = len(kspace) if dynamic and kspace_shape else 1
    has_points_per_frame = (
        dynamic
        and len(point_shape) > 1
        and point_shape in (kspace_shape, kspace_shape[:1] + kspace_shape[2:])
    )
    has_shared_points = kspace_shape[-len(point_shape) :] == point_shape and len(
        kspace_shape
    ) - len(point_shape) - dynamic in (0, 1)
    if not (has_points_per_frame or has_shared_points) or not kspace.size:
        frame_axis = "frames, " if dynamic else ""
        raise InputError(
            f"kspace of shape {kspace_shape} does not fit a trajectory of shape "
            f"{trajectory.shape}: they "
            f"must be ({frame_axis}[coils,] …) and ({frame_axis}…, 2), with the same … in both."
        )
    points: Array = trajectory.reshape(frame_count if has_points_per_frame else 1, -1, 2).astype(
        float
    )
    samples_per_frame = points.shape[1]
    points = np.broadcast_to(points, (frame_count, samples_per_frame, 2)).reshape(-1, 2)
    values = (
        kspace.reshape(frame_count, -1, samples_per_frame)
        .swapaxes(0, 1)
        .reshape(-1, frame_count * samples_per_frame)
    )
    image_shape = _validate_image_shape(points, shape)
    if frame_count * math.prod(image_shape) > MAX_VALUE_COUNT:
        raise InputError(
            f"{frame_count} images of {image_shape} exceed the limit of {MAX_VALUE_COUNT:,} values."
        )
    return Samples(
        (frame_count, *image_shape),
        np.repeat(np.arange(frame_count), samples_per_frame),
        points,
        _convert_to_complex(values),
    )


def _validate_image_shape(points: Array, shape: Any) -> tuple[int, int]:
    """Return `shape`, or if it is None the smallest even shape that contains `points`."""
    if not np.isfinite(points).all():
        raise InputError("The trajectory holds NaN or an infinite value.")
    extent = np.abs(points).max(0)
    if extent.max() < 3.2:
        raise InputError(
            f"The trajectory reaches only {extent.max():.3g}, so it seems to be in radians or in "
            "cycles per pixel. It must be in grid steps, from −N/2 to N/2 for an image of side N."
        )
    if shape is None:
        # With few spokes, none may lie along an axis, so use the radius for both sides.
        radius = np.hypot(*points.T).max()
        extent = np.full(2, radius) if extent.min() > 0.95 * radius else extent
        shape = [max(2 * math.ceil(axis_extent - 1e-3), MIN_SIDE) for axis_extent in extent]
    image_shape = np.asarray(shape)
    if (
        image_shape.shape != (2,)
        or image_shape.dtype.kind not in "iu"
        or image_shape.min() < MIN_SIDE
    ):
        raise InputError(f"shape must be (y, x), each {MIN_SIDE} or more, not {shape!r}.")
    if (extent > image_shape / 2 + 1).any():
        raise InputError(
            f"The trajectory reaches {extent[0]:.4g} and {extent[1]:.4g} grid steps, past half of "
            f"shape={tuple(image_shape.tolist())}."
        )
    return int(image_shape[0]), int(image_shape[1])


def _convert_to_complex(values: Array) -> Array:
    return np.ascontiguousarray(
        values, np.result_type(get_working_dtype(values.dtype), np.complex64)
    )


def _check_centred(samples: Samples) -> None:
    """Raise if the magnitude peaks at the edge of k-space, not at low frequencies."""
    magnitudes = np.abs(samples.values).max(0)
    frequencies = np.abs(samples.points) / samples.shape[1:]
    peak = magnitudes.argmax()
    central_peak = magnitudes[frequencies.max(1) < 0.25].max(initial=0)
    if frequencies[peak].max() > 0.4 and magnitudes[peak] > 3 * central_peak:
        axes = tuple(int(axis) - 2 for axis in np.flatnonzero(frequencies[peak] > 0.4))
        remedy = "Check that the trajectory is in the order of the samples."
        if samples.is_cartesian:
            remedy = f"Apply np.fft.fftshift(..., axes={axes}) to it and to the mask."
        raise InputError(f"kspace is not centred: its energy peaks at the edge. {remedy}")


def validate_maps(sensitivities: Any, samples: Samples) -> Array:
    """Return `sensitivities` as a complex array of shape (coils, y, x)."""
    maps = convert_array(sensitivities, "sensitivities")
    expected = (len(samples.values), *samples.shape[1:])
    if maps.shape not in (expected, (1, *expected), expected[expected[0] == 1 :]):
        raise InputError(
            f"The sensitivities have shape {maps.shape}, but this scan needs (coils, y, x) = "
            f"{expected}."
        )
    if not np.isfinite(maps).all() or not maps.any():
        raise InputError("The sensitivities must be finite, and not all zero.")
    return _convert_to_complex(maps.reshape(expected))
