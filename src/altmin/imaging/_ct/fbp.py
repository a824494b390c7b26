"""Filtered back-projection (Kak and Slaney, 1988, chapter 3)."""

from collections.abc import Iterator

import numpy as np
import scipy.fft

from altmin.core.arrays import Array, iter_slices
from altmin.core.driver import State
from altmin.imaging._ct.problem import CTProblem, Geometry

# The number of image rows that one task back-projects.
ROWS_PER_TASK = 128


def fbp(problem: CTProblem) -> Iterator[State[Array, None]]:
    """Filtered back-projection with the ramp filter. Fan beams are first rebinned to parallel."""
    image = compute_fbp(problem)
    yield State(image, problem.forward(image) - problem.values)


def compute_fbp(problem: CTProblem) -> Array:
    """Return the filtered back-projection of `problem.values`."""
    values = problem.values
    geometry = problem.geometry
    if geometry.source_distance is not None:
        values, geometry = _rebin_to_parallel(values, geometry)
    lags = np.minimum(np.arange(problem.fft_length), np.arange(problem.fft_length, 0, -1))
    # The band-limited ramp: h(0) = 1/4, h(n) = −1/(πn)² for odd n, and 0 for other n.
    kernel = np.where(lags == 0, 0.25, -(lags % 2) / (np.pi * np.maximum(lags, 1)) ** 2)
    ramp = scipy.fft.rfft(kernel).real[:, None]
    projections = np.ascontiguousarray(
        (problem.apply_filter(values, ramp) * geometry.compute_view_weights()).T
    )
    coordinates = np.arange(geometry.size) - geometry.size // 2

    def back_project_rows(rows: slice) -> Array:
        total = np.zeros((len(coordinates[rows]), len(coordinates)))
        for projection, angle in zip(projections, np.radians(geometry.angles), strict=True):
            offsets = coordinates * np.cos(angle) - coordinates[rows, None] * np.sin(angle)
            total += np.interp(offsets, geometry.cells, projection, 0, 0)
        return total

    image = np.concatenate(
        problem.pool.map(back_project_rows, list(iter_slices(len(coordinates), ROWS_PER_TASK)))
    )
    return (image * problem.projector.disc).astype(np.float32)


def _rebin_to_parallel(values: Array, fan: Geometry) -> tuple[Array, Geometry]:
    """Interpolate each parallel ray from the nearest fan rays in both directions along it."""
    view_count = len(fan.angles)
    offsets = fan.offsets
    parallel = Geometry(fan.size, np.arange(view_count) * 180 / view_count, fan.cells)
    ray_offsets = np.concatenate([fan.cells, -fan.cells])
    resampled = np.array([np.interp(ray_offsets, offsets, view, 0, 0) for view in values.T])
    tilts = np.degrees(np.interp(ray_offsets, offsets, fan.tilts))
    rows = []
    for cell in range(len(offsets)):
        pair = [cell, cell + len(offsets)]
        directions = fan.angles[:, None] + tilts[pair] + [0, 180]
        rows.append(
            np.interp(parallel.angles, directions.ravel(), resampled[:, pair].ravel(), period=360)
        )
    return np.array(rows), parallel
