"""Numba form of `kernels.sweep_rows` for real data and gradient steps: fused loops around BLAS."""

import numpy as np

from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array
from altmin.solvers.robust_pca.kernels import DAMPING, MAX_SCALED_RESIDUAL


@compile_kernel
def sweep_rows(
    X: Array, observed_mask: Array, row_scale: Array, col_inverse: Array, U: Array, Vt: Array,
    basis: Array, probe: Array, energy_weights: Array, cutoff: float, height: int,
    left_and_probe: Array, step: Array, weight_sum: Array, energy: Array,
    column_rhs: Array, column_sums: Array,
) -> None:  # fmt: skip
    """Sweep `X` in tiles of `height` rows, and write to the arguments from `left_and_probe` on.

    `Vt`, `basis` and `probe` are transposed. `observed_mask` is empty if no entry is missing.
    The two rows of `column_sums` accumulate each column's weight sum and energy.
    """
    row_count, rank = U.shape
    column_count = X.shape[1]
    single = np.float32
    one = np.float32(1)
    squared_cutoff = np.float32(cutoff * cutoff)
    fitted = np.zeros((height, column_count), X.dtype)
    residuals, weights = (
        np.empty((height, column_count), single),
        np.empty((height, column_count), single),
    )
    corrections = np.zeros((height, column_count), single)
    single_left = np.empty((height, len(column_rhs)), single)
    tile_rhs = np.empty_like(column_rhs)
    for start in range(0, row_count, height):
        tile_rows = min(height, row_count - start)
        rows = slice(start, start + tile_rows)
        residual = residuals[:tile_rows]
        np.dot(U[rows], Vt, fitted[:tile_rows])
        for t in range(tile_rows):
            i = start + t
            total = single(0)
            x, fitted_row, p, w = X[i], fitted[t], residual[t], weights[t]
            inverse = one / row_scale[i]
            for j in range(column_count):
                p[j] = max(
                    min(x[j] * col_inverse[j] * inverse - fitted_row[j], MAX_SCALED_RESIDUAL),
                    -MAX_SCALED_RESIDUAL,
                )
            for j in range(column_count):
                square = p[j] * p[j]
                w[j] = single(square < squared_cutoff) if cutoff else one / (one + square)
            if len(observed_mask):
                observed = observed_mask[i]
                for j in range(column_count):
                    w[j] *= single(observed[j])
            for j in range(column_count):
                p[j] *= w[j]
                total += w[j]
            weight_sum[i] = total
        np.dot(residual, basis.T, step[rows])
        for i in range(start, start + tile_rows):
            mean_weight = weight_sum[i] / column_count
            for k in range(rank):
                step[i, k] /= mean_weight + (1 - mean_weight) * rank / column_count + DAMPING
                left_and_probe[i, k] = single_left[i - start, k] = U[i, k] + step[i, k]
        np.dot(step[rows], basis, corrections[:tile_rows])
        for t in range(tile_rows):
            energy[start + t, 0], energy[start + t, 1] = _update_row_residual(
                residual[t],
                weights[t],
                corrections[t],
                energy_weights,
                column_sums[0],
                column_sums[1],
            )
        images = np.dot(residual, probe.T)
        for t in range(tile_rows):
            for k in range(len(probe)):
                left_and_probe[start + t, rank + k] = single_left[t, rank + k] = images[t, k]
        np.dot(single_left[:tile_rows].T, residual, tile_rhs)
        for k in range(len(column_rhs)):
            for j in range(column_count):
                column_rhs[k, j] += tile_rhs[k, j]


@compile_kernel
def _update_row_residual(
    p: Array, w: Array, correction: Array, energy_weights: Array, weight_sum: Array, energy: Array
) -> tuple[np.float32, np.float32]:
    """Subtract ``w * correction`` from `p`, add to the column sums, and return the row energies."""
    row_energy = weighted_energy = np.float32(0)
    for j in range(len(p)):
        p[j] -= w[j] * correction[j]
        square = p[j] * p[j]
        row_energy += square
        weighted_energy += square * energy_weights[j]
        weight_sum[j] += w[j]
        energy[j] += square
    return row_energy, weighted_energy
