"""Coil compression, and estimation of the coil maps from the centre of k-space."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from altmin.core.arrays import Array
from altmin.imaging._mri.problem import Samples
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.operators.fourier import Fourier
from altmin.operators.kspace import TrajectorySamples

# The range of the number of coils after compression.
MIN_VIRTUAL_COILS = 8
MAX_VIRTUAL_COILS = 16
# The fraction of the energy that compression may discard, within that range.
MAX_DISCARDED_ENERGY = 1e-3
# The sides of the calibration region and of ESPIRiT's sliding window, in grid steps.
CALIBRATION_SIDE = 24
KERNEL_SIDE = 6
# ESPIRiT needs this many fully sampled windows.
MIN_WINDOWS = 36
# Calibration components below this fraction of the largest one's energy are treated as noise.
MIN_RELATIVE_ENERGY = 1e-3
# The maps are smooth, so they are computed on a grid of at most this side and then interpolated.
COARSE_GRID_SIDE = 48


def compute_coil_compression(values: Array) -> Array | None:
    """Return the leading principal axes, (coils, virtual coils), or None if there are few coils."""
    if len(values) <= MIN_VIRTUAL_COILS:
        return None
    energies, eigenvectors = np.linalg.eigh(values @ values.conj().T)
    required_count = int((np.cumsum(energies) > MAX_DISCARDED_ENERGY * energies.sum()).sum())
    return eigenvectors[:, ::-1][:, : np.clip(required_count, MIN_VIRTUAL_COILS, MAX_VIRTUAL_COILS)]


def estimate_maps(samples: Samples, real: bool) -> Array:
    """Estimate maps (coils, y, x) of unit norm at each pixel, by ESPIRiT (Uecker et al., 2014).

    Without a fully sampled centre, they are the normalised low-resolution coil images. If `real` is
    true, they absorb the smooth phase of the image.
    """
    image_shape = samples.shape[1:]
    calibration, is_sampled = _extract_calibration(samples.merge_frames())
    offsets = [np.arange(side) - side // 2 for side in is_sampled.shape]
    tapers = [np.cos(np.pi * offset / (len(offset) + 1)) ** 2 for offset in offsets]
    pixels = [(np.arange(side) - side // 2) / side for side in image_shape]
    low_resolution = _evaluate_inverse_dft(calibration * np.outer(*tapers), offsets, pixels)
    maps = low_resolution
    if min(is_sampled.shape) >= KERNEL_SIDE:
        is_complete = sliding_window_view(is_sampled, (KERNEL_SIDE, KERNEL_SIDE)).all((2, 3))
        if is_complete.sum() >= MIN_WINDOWS:
            windows = sliding_window_view(calibration, (KERNEL_SIDE, KERNEL_SIDE), (1, 2))[
                :, is_complete
            ]
            maps = _compute_espirit_maps(windows, pixels)
    maps = maps / np.maximum(np.linalg.norm(maps, axis=0), 1e-30)
    if real:
        maps = maps * np.exp(1j * np.angle((maps.conj() * low_resolution).sum(0)))
    return maps.astype(np.complex64)


def _extract_calibration(samples: Samples) -> tuple[Array, Array]:
    """Return each coil's central k-space, gridded and averaged over frames, and its mask."""
    _, height, width = samples.shape
    rows, cols = (
        np.arange(min(CALIBRATION_SIDE, s)) - min(CALIBRATION_SIDE, s) // 2 for s in (height, width)
    )
    if samples.is_cartesian:
        counts = samples.counts[0][np.ix_(rows, cols)]
        sums = np.array(
            [samples.accumulate_on_grid(values)[0][np.ix_(rows, cols)] for values in samples.values]
        )
        return sums / np.maximum(counts, 1), counts > 0
    side = CALIBRATION_SIDE + 8
    central_samples = samples.select(np.abs(samples.points).max(1) < side / 2 - 1)
    operator = TrajectorySamples((1, side, side), central_samples.points)
    weights = operator.compute_density_compensation()
    rhs = operator.adjoint(weights * central_samples.values)
    images = solve_cg(lambda x: operator.adjoint(weights * operator.forward(x)), rhs, max_iter=10)
    grid = Fourier((side, side)).forward(images[:, 0])
    max_radius = np.hypot(*samples.points.T).max()
    is_sampled = np.hypot(rows[:, None], cols) < max_radius
    return grid[:, rows[:, None] + side // 2, cols + side // 2], is_sampled


def _compute_espirit_maps(windows: Array, pixels: list[Array]) -> Array:
    """Return, at each pixel, the top eigenvector of the projector onto the span of `windows`."""
    coil_count = len(windows)
    columns = np.moveaxis(windows, 1, -1).reshape(coil_count * KERNEL_SIDE**2, -1)
    basis, singular_values, _ = np.linalg.svd(columns.astype(np.complex64), full_matrices=False)
    basis = basis[:, singular_values**2 >= MIN_RELATIVE_ENERGY * singular_values[0] ** 2]
    projector = (basis @ basis.conj().T).reshape((coil_count, KERNEL_SIDE, KERNEL_SIDE) * 2)
    lags = np.zeros(
        (coil_count, coil_count, 2 * KERNEL_SIDE - 1, 2 * KERNEL_SIDE - 1), np.complex64
    )
    for i, j in np.ndindex(KERNEL_SIDE, KERNEL_SIDE):
        lags[..., i : i + KERNEL_SIDE, j : j + KERNEL_SIDE] += projector[:, i, j, :, ::-1, ::-1]
    coarse = [
        np.linspace(axis_grid[0], axis_grid[-1], min(COARSE_GRID_SIDE, len(axis_grid)))
        for axis_grid in pixels
    ]
    pixel_matrices = _evaluate_inverse_dft(
        lags, [np.arange(1 - KERNEL_SIDE, KERNEL_SIDE)] * 2, coarse
    )
    maps = np.linalg.eigh(pixel_matrices.transpose(2, 3, 0, 1))[1][..., -1]
    # An eigenvector's phase is arbitrary, so align each with the principal virtual coil.
    flat = columns.reshape(coil_count, -1)
    reference = np.linalg.eigh(flat @ flat.conj().T)[1][:, -1]
    reference *= np.sign(reference[np.abs(reference).argmax()]).conj()
    maps *= np.exp(-1j * np.angle(maps @ reference.conj()))[..., None]
    row_matrix, column_matrix = (
        np.maximum(1 - np.abs(fine[:, None] - axis_grid) / (axis_grid[1] - axis_grid[0]), 0).astype(
            np.complex64
        )
        for fine, axis_grid in zip(pixels, coarse, strict=True)
    )
    return row_matrix @ np.ascontiguousarray(maps.transpose(2, 0, 1)) @ column_matrix.T


def _evaluate_inverse_dft(
    spectra: Array, frequencies: list[Array], coordinates: list[Array]
) -> Array:
    """Evaluate the inverse DFT of `spectra` at `coordinates`, in fractions of the field of view."""
    row_matrix, column_matrix = (
        np.exp(2j * np.pi * np.outer(*pair)).astype(np.complex64)
        for pair in zip(coordinates, frequencies, strict=True)
    )
    return row_matrix @ spectra.astype(np.complex64) @ column_matrix.T
