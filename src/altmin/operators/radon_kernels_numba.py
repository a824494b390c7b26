"""Compiled ray sums and their adjoint, over one band of image rows. See `radon_kernels`.

A cell is the square between four pixels, stored as the coefficients of 1, x, y and xy, so a sample
is one short vector. A band's cells stay in the cache, and no two bands write to the same array.
"""

from typing import Any

import numpy as np

from altmin.backends import simd
from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array

# The SIMD width: one lane for each coefficient of a cell.
LANES = (0,) * 4


@compile_kernel
def project_band(band: Array, first_row: int, rays: Array) -> Array:
    """Return each ray's sum within `band`, which starts at the image row `first_row`."""
    row_count = len(band) - 1
    size = band.shape[1]
    cells = np.empty((row_count * size, 4), band.dtype)
    ones = np.ones(4, band.dtype)
    for i in range(row_count):
        for j in range(size - 1):
            a, b, c, d = band[i, j], band[i, j + 1], band[i + 1, j], band[i + 1, j + 1]
            k = i * size + j
            cells[k, 0], cells[k, 1], cells[k, 2], cells[k, 3] = a, b - a, c - a, a - b - c + d
    cell_indices = np.empty(size + 32, np.int32)
    monomials = np.empty(4 * size + 128, band.dtype)
    sums = np.empty(len(rays), band.dtype)
    for ray in range(len(rays)):
        count = _trace_ray(rays, ray, first_row, row_count, size, cell_indices, monomials)
        # Two accumulators hide the latency of the addition.
        even = odd = simd.zeros(cells, LANES)
        for k in range(0, count - 1, 2):
            even = simd.add(even, _interpolate(cells, cell_indices, monomials, k))
            odd = simd.add(odd, _interpolate(cells, cell_indices, monomials, k + 1))
        if count % 2:
            even = simd.add(even, _interpolate(cells, cell_indices, monomials, count - 1))
        sums[ray] = simd.dot(simd.add(even, odd), simd.load(ones, 0, LANES))
    return sums


@compile_kernel
def back_project_band(sums: Array, first_row: int, row_count: int, size: int, rays: Array) -> Array:
    """Apply the adjoint of `project_band`, and return a band of ``row_count + 1`` rows."""
    cells = np.zeros((row_count * size, 4), sums.dtype)
    cell_indices = np.empty(size + 32, np.int32)
    monomials = np.empty(4 * size + 128, sums.dtype)
    for ray in range(len(rays)):
        value = sums[ray]
        for k in range(_trace_ray(rays, ray, first_row, row_count, size, cell_indices, monomials)):
            cell_index = cell_indices[np.uint32(k)]
            contribution = simd.scale_vector(value, simd.load(monomials, k, LANES))
            simd.store(
                cells, cell_index, simd.add(simd.load(cells, cell_index, LANES), contribution)
            )
    band = np.zeros((row_count + 1, size), sums.dtype)
    for i in range(row_count):
        for j in range(size - 1):
            k = i * size + j
            constant, x, y, xy = cells[k, 0], cells[k, 1], cells[k, 2], cells[k, 3]
            band[i, j] += constant - x - y + xy
            band[i, j + 1] += x - xy
            band[i + 1, j] += y - xy
            band[i + 1, j + 1] += xy
    return band


@compile_kernel
def _interpolate(cells: Array, cell_indices: Array, monomials: Array, k: int) -> Any:
    return simd.multiply(
        simd.load(cells, cell_indices[np.uint32(k)], LANES), simd.load(monomials, k, LANES)
    )


@compile_kernel
def _trace_ray(
    rays: Array,
    ray: int,
    first_row: int,
    row_count: int,
    size: int,
    cell_indices: Array,
    monomials: Array,
) -> int:
    """Store the cell index and monomials of each sample in the band, and return their count."""
    cos, sin, offset, half_length = rays[ray, 0], rays[ray, 1], rays[ray, 2], rays[ray, 3]
    if cos < 0:
        cos, sin, offset = -cos, -sin, -offset
    centre_y = size // 2 - offset * sin
    steps_per_row = 1 / max(cos, 1e-30)
    # Adjacent bands compute their boundary identically, so each sample belongs to exactly one.
    first_t = np.ceil(max((first_row - centre_y) * steps_per_row, -half_length))
    count = (
        min(np.ceil((first_row + row_count - centre_y) * steps_per_row), np.floor(half_length) + 1)
        - first_t
    )
    if count <= 0:
        return 0
    float_type = monomials.dtype.type
    start_x, start_y = (
        float_type(size // 2 + offset * cos + first_t * sin),
        float_type(centre_y + first_t * cos - first_row),
    )
    dx, dy = float_type(sin), float_type(cos)
    last_row = float_type(row_count - 1)
    # Round up to whole vectors, because a scalar remainder loop would double the time.
    for k in range((int(count) + 31) // 32 * 32):
        t = float_type(np.int32(k))
        x, y = start_x + t * dx, start_y + t * dy
        column, row = np.floor(x), min(max(np.floor(y), float_type(0)), last_row)
        cell_indices[k] = np.int32(row * float_type(size) + column)
        x, y = x - column, y - row
        monomials[4 * k], monomials[4 * k + 1], monomials[4 * k + 2], monomials[4 * k + 3] = (
            1,
            x,
            y,
            x * y,
        )
    return int(count)
