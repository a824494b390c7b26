"""Portable kernels for the Bayesian regression of each row of a sampled matrix.

They use the array API, so they run on the host or on a device, and are the test oracles of
`kernels_numba`. They take a batch of rows that are padded to one length: `B` has shape
(rows, length, rank), and the values `y` and weights `w` have shape (rows, length), with zero weight
on the padding. The unknown x of a row satisfies ``y ≈ B @ x`` and has a Gaussian prior.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from altmin.backends.devices import Device, cast_array, take_indices
from altmin.core.arrays import Array

# The relative increase of the diagonal that keeps the matrix of an underdetermined row invertible.
JITTER = 1e-13
# The floor of 1 - leverage. Below it, rounding would dominate the leave-one-out error.
MIN_LEVERAGE_COMPLEMENT = 1e-6


def solve_regression(
    B: Any, y: Any, w: Any, prior_mean: Any, precision: Any, start: Any
) -> tuple[Any, ...]:
    """Return each row's posterior mean and covariance, and three leave-one-out arrays.

    For each entry, those are the row's mean without the entry, the error of that mean's prediction,
    and the variance of the prediction. Solving for the correction to `start` is one step of
    iterative refinement, so the mean is more accurate than the inverse.
    """
    xp = array_namespace(B)
    adjoint = (xp.conj(B) * w[..., None]).mT
    identity = xp.eye(B.shape[-1], dtype=w.dtype, device=w.device)
    covariance = xp.linalg.inv((adjoint @ B + precision) * (1 + JITTER * identity))
    rhs = _matvec(adjoint, y - _matvec(B, start)) - (start - prior_mean) @ precision.mT
    mean = start + _matvec(covariance, rhs)
    # Remove each entry by a Sherman-Morrison downdate. Its leverage is w * variance.
    gains = xp.conj(B) @ covariance.mT
    variances = xp.abs(xp.vecdot(xp.conj(B), gains))
    complement = xp.maximum(1 - w * variances, MIN_LEVERAGE_COMPLEMENT)
    errors = (y - _matvec(B, mean)) / complement
    messages = mean[:, None, :] - gains * (w * errors)[..., None]
    return mean, covariance, messages, errors, variances / complement


def solve_rows_cg(
    B: Any, diagonal: Any, y: Any, w: Any, prior_mean: Any, precision: Any, start: Any, steps: int
) -> tuple[Any, ...]:
    """Run `steps` of Jacobi-preconditioned CG on each row's real normal equations.

    The system matrix is ``B.T @ diag(w) @ B + diag(diagonal) + precision``, where `diagonal` is the
    weighted sum of the variances of `B`. Return for each row the mean, the variances, the weighted
    squared residual, and the term that the variances of both factors add to its expectation.
    """
    xp = array_namespace(B)
    adjoint = (B * w[..., None]).mT
    hessian_diagonal = xp.sum(adjoint * B.mT, axis=2) + diagonal
    variance = 1 / (hessian_diagonal + xp.linalg.diagonal(precision))
    mean = start
    rhs = _matvec(adjoint, y - _matvec(B, mean)) - diagonal * mean - (mean - prior_mean) @ precision
    direction = variance * rhs
    rho = xp.vecdot(direction, rhs)
    for _ in range(steps):
        product = (
            _matvec(adjoint, _matvec(B, direction)) + diagonal * direction + direction @ precision
        )
        step_size = (rho / xp.maximum(xp.vecdot(direction, product), 1e-30))[:, None]
        mean = mean + step_size * direction
        rhs = rhs - step_size * product
        previous_rho = xp.maximum(rho, 1e-30)
        rho = xp.vecdot(variance * rhs, rhs)
        direction = variance * rhs + (rho / previous_rho)[:, None] * direction
    squared_residual = xp.vecdot(w, (y - _matvec(B, mean)) ** 2)
    variance_term = xp.vecdot(diagonal, mean**2) + xp.vecdot(hessian_diagonal, variance)
    return mean, variance, squared_residual, variance_term


class PaddedBatch(NamedTuple):
    """Rows that are padded to one length."""

    rows: Array
    entry_indices: Array
    mask: Array
    """False at the padding."""
    device_arrays: tuple[Any, Any, Any]
    """The padded column indices, values and `mask`, stored where the kernels run."""


class PaddedRows:
    """Runs the portable kernels on the batches of a `SparseRows`, on `device` or on the host."""

    def __init__(
        self,
        batches: Sequence[tuple[Array, Array, Array]],
        cols: Array,
        values: Array,
        device: Device | None,
    ) -> None:
        self._put: Callable[..., Any] = device.put if device else _keep_on_host
        self._run: Callable[..., Any] = device.run if device else _run_on_host
        self._entry_count = len(cols)
        self._batches = [
            PaddedBatch(rows, indices, mask, self._put((cols[indices], values[indices], mask)))
            for rows, indices, mask in batches
        ]

    def predict(self, left: Array, right: Array) -> Array:
        """See `SparseRows.predict`."""
        out = np.empty(self._entry_count, np.result_type(left, right))
        left = left.astype(out.dtype)
        B = self._put(right.astype(out.dtype))
        for rows, indices, mask, (cols, _, _) in self._batches:
            out[indices[mask]] = self._run(_predict_batch, B, cols, left[rows])[mask]
        return out

    def matmul(self, values: Array | None, right: Array, row_count: int) -> Array:
        """See `SparseRows.matmul`."""
        B = self._put(right)
        out = np.empty((row_count, right.shape[1]), right.dtype)
        for rows, indices, mask, (cols, _, device_mask) in self._batches:
            padded = device_mask if values is None else values[indices] * mask
            out[rows] = self._run(_multiply_batch, B, cols, cast_array(padded, out.dtype))
        return out

    def solve_regression(
        self,
        B: Array,
        weights: Array,
        prior_mean: Array,
        precision: Array,
        start: Array,
        sources: Array | None,
        out: Sequence[Array],
    ) -> None:
        """See `SparseRows.solve_regression`."""
        B = self._put(B)
        output_count = 2 if sources is None else len(out)

        def solve_batch(cols: Any, y: Any, *arguments: Any) -> tuple[Any, ...]:
            y = cast_array(y, start.dtype)
            return solve_regression(take_indices(B, cols), y, *arguments)[:output_count]

        for rows, indices, mask, (cols, y, _) in self._batches:
            batch_sources = cols if sources is None else sources[indices]
            arguments = weights[indices] * mask, prior_mean[rows], precision, start[rows]
            results = self._run(solve_batch, batch_sources, y, *arguments)
            out[0][rows], out[1][rows] = results[:2]
            for output, result in zip(out[2:], results[2:], strict=False):
                output[indices[mask]] = result[mask]

    def solve_cg(
        self,
        B: Array,
        weights: tuple[Array, Array],
        precision: Array,
        compute_row_inputs: Callable[[Array], list[Array]],
        steps: int,
        out: Sequence[Array],
    ) -> None:
        """See `SparseRows.solve_cg`. No per-entry array is transferred to or from the device.

        `compute_row_inputs` returns the variance sums, prior means and starts of the given rows.
        """
        dtype = B.dtype
        B, col_weights = self._put((B, weights[1]))

        def solve_batch(device_arrays: Any, row_weights: Any, sums: Any, *arguments: Any) -> Any:
            cols, y, mask = device_arrays
            w = cast_array(mask, dtype) * row_weights
            if col_weights.shape[0]:
                w = w * take_indices(col_weights, cols)
            prior_mean, precision, start = arguments
            return solve_rows_cg(
                take_indices(B, cols), sums * row_weights, y, w, prior_mean, precision, start, steps
            )

        for rows, _, _, device_arrays in self._batches:
            variance_sums, prior_mean, start = compute_row_inputs(rows)
            arguments = weights[0][rows, None], variance_sums, prior_mean, precision, start
            results = self._run(solve_batch, device_arrays, *arguments)
            for output, result in zip(out, results, strict=True):
                output[rows] = result


def _matvec(matrices: Any, vectors: Any) -> Any:
    return (matrices @ vectors[..., None])[..., 0]


def _predict_batch(B: Any, cols: Any, left: Any) -> Any:
    return _matvec(take_indices(B, cols), left)


def _multiply_batch(B: Any, cols: Any, values: Any) -> Any:
    return (values[:, None, :] @ take_indices(B, cols))[:, 0, :]


def _keep_on_host(value: Any) -> Any:
    return value


def _run_on_host(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
