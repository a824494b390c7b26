"""`patch_kernels.shrink_patches` for complex64. Each SIMD lane holds one temporal component."""

import numpy as np

from altmin.backends import simd
from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array
from altmin.denoisers.patch_kernels import (
    COMPONENT_COUNT,
    NEIGHBOUR_WEIGHT,
    PATCH_SIDE,
    POWER_STEPS,
    RIDGE,
    TINY,
)

LANES = (0,) * COMPONENT_COUNT
AREA = PATCH_SIDE * PATCH_SIDE
# `_multiply_matrices` accumulates this many output rows at once, to hide instruction latency.
UNROLL_COUNT = 4
uint = np.uintp


@compile_kernel
def shrink_patches(
    first: int, last: int, series: Array, rows: Array, cols: Array, top: int, left: int,
    initial_basis: Array, dct_matrix: Array, coefficient_cutoff: float, component_cutoff: float,
    out: Array,
) -> None:  # fmt: skip
    """Shrink the patch rows from `first` to `last`, exclusive, into `out`.

    `initial_basis` has shape (frames padded to a multiple of `UNROLL_COUNT`, `COMPONENT_COUNT`).
    """
    frame_count, height, width = series.shape
    padded_count = len(initial_basis)
    active_count = min(frame_count, COMPONENT_COUNT)
    patch = np.zeros((padded_count, AREA), np.complex64)
    basis = np.empty_like(initial_basis)
    product = np.empty_like(initial_basis)
    spectra, scratch = np.empty((2, AREA, COMPONENT_COUNT), np.complex64)
    energy = np.empty((AREA + 1, COMPONENT_COUNT), np.float32)
    for patch_top in range(first * PATCH_SIDE, last * PATCH_SIDE, PATCH_SIDE):
        for patch_left in range(0, len(cols), PATCH_SIDE):
            _gather_patch(series, rows, cols, patch_top, patch_left, patch)
            ridge = np.float32(RIDGE * _sum_squares(patch) + TINY**0.5)
            for t in range(padded_count):
                simd.store(basis, t, simd.load(initial_basis, t, LANES))
            for _ in range(POWER_STEPS):
                _multiply_matrices(patch.T, basis[:frame_count], True, spectra)
                _multiply_matrices(patch[:, :], spectra, True, product)
                for t in range(frame_count):
                    ridge_term = simd.scale_vector(ridge, simd.load(basis, t, LANES))
                    simd.store(basis, t, simd.add(simd.load(product, t, LANES), ridge_term))
                _orthonormalize_columns(basis[:frame_count], active_count)
            # Reorthogonalise: one pass leaves the largest component's rounding error in the others.
            _orthonormalize_columns(basis[:frame_count], active_count)
            _multiply_matrices(patch.T, basis[:frame_count], True, spectra)
            _apply_dct(dct_matrix, False, spectra, scratch)
            _shrink_spectra(spectra, energy, coefficient_cutoff, component_cutoff)
            _apply_dct(dct_matrix, True, spectra, scratch)
            begin, end = max(left - patch_left, 0), min(width + left - patch_left, PATCH_SIDE)
            for i in range(max(top - patch_top, 0), min(height + top - patch_top, PATCH_SIDE)):
                for k in range(COMPONENT_COUNT):
                    for j in range(PATCH_SIDE):
                        scratch[k, j] = spectra[i * PATCH_SIDE + j, k]
                _multiply_matrices(basis[:, :], scratch[:COMPONENT_COUNT], False, product)
                _scatter_row(product, out, patch_top + i - top, patch_left - left, begin, end)


@compile_kernel
def _gather_patch(
    series: Array, rows: Array, cols: Array, patch_top: int, patch_left: int, patch: Array
) -> None:
    """Copy one patch. Unsigned indices skip the wraparound test; slices cost reference counts."""
    is_contiguous = cols[patch_left + PATCH_SIDE - 1] - cols[patch_left] == PATCH_SIDE - 1
    for i in range(PATCH_SIDE):
        row, col = uint(rows[patch_top + i]), uint(cols[patch_left])
        for t in range(len(series)):
            for j in range(PATCH_SIDE):
                source_col = col + uint(j) if is_contiguous else uint(cols[patch_left + j])
                patch[t, i * PATCH_SIDE + j] = series[t, row, source_col]


@compile_kernel
def _scatter_row(values: Array, out: Array, row: int, col: int, begin: int, end: int) -> None:
    for t in range(len(out)):
        for j in range(PATCH_SIDE):
            if begin <= j < end:
                out[t, uint(row), uint(col + j)] = values[t, j]


@compile_kernel
def _sum_squares(patch: Array) -> float:
    total = np.float32(0)
    for value in patch.reshape(-1).view(np.float32):
        total += value * value
    return float(total)


@compile_kernel
def _multiply_matrices(weights: Array, rows: Array, conjugate: bool, out: Array) -> None:
    """Write ``weights @ rows`` to `out`, with `rows` conjugated if `conjugate` is true."""
    for i in range(0, len(out), UNROLL_COUNT):
        a = b = c = d = e = f = g = h = simd.zeros(rows, LANES)
        for j in range(len(rows)):
            row = simd.load(rows, j, LANES)
            p, q, r, s = weights[i, j], weights[i + 1, j], weights[i + 2, j], weights[i + 3, j]
            a = simd.add(a, simd.scale_vector(p.real, row))
            b = simd.add(b, simd.scale_vector(p.imag, row))
            c = simd.add(c, simd.scale_vector(q.real, row))
            d = simd.add(d, simd.scale_vector(q.imag, row))
            e = simd.add(e, simd.scale_vector(r.real, row))
            f = simd.add(f, simd.scale_vector(r.imag, row))
            g = simd.add(g, simd.scale_vector(s.real, row))
            h = simd.add(h, simd.scale_vector(s.imag, row))
        for k, (real, imaginary) in enumerate(((a, b), (c, d), (e, f), (g, h))):
            if conjugate:
                real, imaginary = simd.conj(real), simd.conj(imaginary)
            simd.store(out, i + k, simd.add(real, simd.scale_vector(np.complex64(1j), imaginary)))


@compile_kernel
def _orthonormalize_columns(basis: Array, active_count: int) -> None:
    """Modified Gram-Schmidt on the first `active_count` columns."""
    for k in range(active_count):
        squared_norm = np.float32(TINY * 1e-10)
        overlap = simd.zeros(basis, LANES)
        for t in range(len(basis)):
            entry = basis[t, k]
            squared_norm += entry.real * entry.real + entry.imag * entry.imag
            overlap = simd.add(
                overlap, simd.scale_vector(entry.conjugate(), simd.load(basis, t, LANES))
            )
        for earlier in range(k + 1):
            overlap = simd.zero_lane(overlap, earlier)
        overlap = simd.scale_vector(np.float32(1) / squared_norm, overlap)
        scale = np.float32(1) / np.sqrt(squared_norm)
        for t in range(len(basis)):
            entry = basis[t, k]
            simd.store(
                basis,
                t,
                simd.subtract(simd.load(basis, t, LANES), simd.scale_vector(entry, overlap)),
            )
            basis[t, k] = complex(entry.real * scale, entry.imag * scale)


@compile_kernel
def _apply_dct(dct_matrix: Array, inverse: bool, spectra: Array, scratch: Array) -> None:
    """The two-dimensional DCT in place, as two passes that each transpose the patch."""
    for source, target in ((spectra, scratch), (scratch, spectra)):
        for i in range(PATCH_SIDE):
            for k in range(PATCH_SIDE):
                total = simd.zeros(source, LANES)
                for j in range(PATCH_SIDE):
                    weight = dct_matrix[j, k] if inverse else dct_matrix[k, j]
                    total = simd.add(
                        total,
                        simd.scale_vector(weight, simd.load(source, i * PATCH_SIDE + j, LANES)),
                    )
                simd.store(target, k * PATCH_SIDE + i, total)


@compile_kernel
def _shrink_spectra(
    spectra: Array, energy: Array, coefficient_cutoff: float, component_cutoff: float
) -> None:
    """Apply the garrote in place. `energy` is scratch, with a last row for the component gains."""
    one = np.float32(1)
    tiny = np.float32(TINY)
    component_energy = simd.zeros(energy, LANES)
    for p in range(AREA):
        for k in range(COMPONENT_COUNT):
            energy[p, k] = spectra[p, k].real ** 2 + spectra[p, k].imag ** 2
        component_energy = simd.add(component_energy, simd.load(energy, p, LANES))
    simd.store(energy, AREA, component_energy)
    for k in range(COMPONENT_COUNT):
        energy[AREA, k] = one - component_cutoff / max(energy[AREA, k], component_cutoff + tiny)
    for p in range(AREA):
        above, below = p - PATCH_SIDE * (p >= PATCH_SIDE), p + PATCH_SIDE * (p < AREA - PATCH_SIDE)
        left, right = p - (p % PATCH_SIDE > 0), p + (p % PATCH_SIDE < PATCH_SIDE - 1)
        for k in range(COMPONENT_COUNT):
            neighbour_sum = energy[above, k] + energy[below, k] + energy[left, k] + energy[right, k]
            local_energy = (
                np.float32(1 - NEIGHBOUR_WEIGHT) * energy[p, k]
                + np.float32(NEIGHBOUR_WEIGHT / 4) * neighbour_sum
            )
            gain = energy[AREA, k] * (
                one - coefficient_cutoff / max(local_energy, coefficient_cutoff + tiny)
            )
            spectra[p, k] = complex(spectra[p, k].real * gain, spectra[p, k].imag * gain)
