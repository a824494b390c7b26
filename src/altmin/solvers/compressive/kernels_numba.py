"""The compiled form of `kernels`, which reads each dense A[k] once per pass.

It projects, fits and back-projects while A[k] is in the cache. The two large products are real:
a complex A is viewed as (real, imaginary) pairs, and `pack_basis` gives the basis one row for
each real or imaginary part of the result. The per-signal fits run in double precision on W
transposed, of shape (r, m), so that their loops vectorise.
"""

import numpy as np

from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array
from altmin.solvers.compressive.kernels import JITTER, MAX_PHASE_FIT_ITERATIONS, PHASE_FIT_TOL
from altmin.solvers.compressive.products_numba import (
    Lanes,
    accumulate_back_projection,
    project_basis,
)


def pack_basis(basis: Array, A_dtype: np.dtype, is_complex: bool) -> Array:
    """Return real rows whose products with the rows of A are the parts of ``A @ basis``.

    The row count is padded to a multiple of 4, the tile size.
    """
    rows = basis.T
    if A_dtype.kind == "c":
        rows = np.stack([rows.conj(), 1j * rows.conj()], 1).reshape(-1, len(basis))
    elif is_complex:
        rows = np.stack([rows.real, rows.imag], 1).reshape(-1, len(basis))
    packed_basis = np.zeros((-(-len(rows) // 4) * 4, len(basis)), A_dtype)
    packed_basis[: len(rows)] = rows
    return packed_basis.view(packed_basis.real.dtype)


def unpack_back_projection(total: Array, A_dtype: np.dtype, is_complex: bool, rank: int) -> Array:
    """Convert `total`, a kernel's sum of real rows, to the (n, rank) back-projection."""
    rows = total.view(A_dtype).conj()
    return (rows[::2] + 1j * rows[1::2] if is_complex else rows)[:rank].T


@compile_kernel
def _unpack_projection(P: Array, gains: Array, W: Array) -> None:
    part_count = W.itemsize // 8
    flat = W.view(np.float64)
    for c in range(len(W) * part_count):
        for i in range(W.shape[1]):
            flat[c // part_count, i * part_count + c % part_count] = gains[i] * P[c, i]


@compile_kernel
def _pack_gradient(E: Array, gains: Array, P: Array) -> None:
    part_count = E.itemsize // 8
    flat = E.view(np.float64)
    P[:] = 0
    for c in range(len(E) * part_count):
        for i in range(E.shape[1]):
            P[c, i] = gains[i] * flat[c // part_count, i * part_count + c % part_count]


@compile_kernel
def _abs_squared(x: complex) -> float:
    return x.real * x.real + x.imag * x.imag


@compile_kernel
def _factorize_gram(W: Array, variance: float, real: bool, L: Array, Q: Array) -> None:
    """Write the Cholesky factor of ``W'W + variance I`` to `L`, and ``L⁻¹ W'`` to `Q`."""
    r, m = W.shape
    for c in range(r):
        for i in range(m):
            Q[c, i] = np.conj(W[c, i])
        for d in range(c + 1):
            entry = W.dtype.type(0)
            for i in range(m):
                entry += np.conj(W[c, i]) * W[d, i]
            entry = entry.real if real else entry
            ridge = JITTER * entry.real + variance
            for e in range(d):
                entry -= L[c, e] * np.conj(L[d, e])
            if d < c:
                L[c, d] = entry = entry / L[d, d].real
                for i in range(m):
                    Q[c, i] -= entry * Q[d, i]
            else:
                L[c, c] = np.sqrt(max(entry.real, 0.0) + ridge)
        inverse_pivot = 1 / L[c, c].real
        for i in range(m):
            Q[c, i] *= inverse_pivot


@compile_kernel
def _solve_ridge(L: Array, Q: Array, target: Array, real: bool, b: Array) -> None:
    """Write the ridge solution ``L'⁻¹ Q target`` to `b`, by back substitution."""
    for c in range(len(b) - 1, -1, -1):
        entry = Q.dtype.type(0)
        for i in range(len(target)):
            entry += Q[c, i] * target[i]
        entry = entry.real if real else entry
        for d in range(c + 1, len(b)):
            entry -= np.conj(L[d, c]) * b[d]
        b[c] = entry * (1 / L[c, c].real)


@compile_kernel
def _compute_pseudo_inverse(L: Array, Q: Array) -> float:
    """Overwrite `Q` with ``(W'W + variance I)⁻¹ W'``, and return ``log det(L L')``."""
    log_determinant = 0.0
    for c in range(len(Q) - 1, -1, -1):
        for d in range(c + 1, len(Q)):
            entry = np.conj(L[d, c])
            for i in range(Q.shape[1]):
                Q[c, i] -= entry * Q[d, i]
        inverse_pivot = 1 / L[c, c].real
        for i in range(Q.shape[1]):
            Q[c, i] *= inverse_pivot
        log_determinant -= 2 * np.log(inverse_pivot)
    return log_determinant


@compile_kernel
def _compute_covariance(W: Array, Q: Array, real: bool, covariance: Array) -> None:
    """Write the posterior covariance ``I − Q W``, for the regularised pseudo-inverse `Q`."""
    for c in range(len(W)):
        for d in range(c + 1):
            entry = W.dtype.type(c == d)
            for i in range(W.shape[1]):
                entry -= Q[c, i] * W[d, i]
            covariance[c, d] = entry = entry.real if real else entry
            covariance[d, c] = np.conj(entry)


@compile_kernel
def _predict_measurements(W: Array, b: Array, z: Array) -> float:
    """Write ``W b`` to `z`, and return ``‖b‖²``."""
    squared_norm = 0.0
    for i in range(len(z)):
        z[i] = 0
    for c in range(len(b)):
        coefficient = b[c]
        squared_norm += _abs_squared(coefficient)
        for i in range(len(z)):
            z[i] += coefficient * W[c, i]
    return squared_norm


@compile_kernel
def _fit_magnitudes(
    W: Array, L: Array, Q: Array, y: Array, variance: float, real: bool, b: Array, workspace: Array
) -> tuple[float, float]:
    """Fit `b` to the magnitudes `y` in place, and return the loss and squared residual norm.

    The residual is written to ``workspace[0]``.
    """
    z = workspace[0]
    previous_z = workspace[1]
    target = workspace[2]
    squared_norm = _predict_measurements(W, b, z)
    for _ in range(MAX_PHASE_FIT_ITERATIONS):
        for i in range(len(y)):
            square = y[i].real * y[i].real
            previous_z[i] = z[i]
            target[i] = z[i] * (square / np.sqrt(square * _abs_squared(z[i]) + variance * variance))
        _solve_ridge(L, Q, target, real, b)
        squared_norm = _predict_measurements(W, b, z)
        squared_change = 0.0
        squared_distance = 0.0
        for i in range(len(y)):
            squared_change = squared_change + _abs_squared(z[i] - previous_z[i])
            squared_distance = squared_distance + _abs_squared(z[i] - target[i])
        if squared_change <= PHASE_FIT_TOL * squared_distance:
            break
    squared_residual_norm = smoothing_term = 0.0
    for i in range(len(y)):
        magnitude = y[i].real
        predicted = np.sqrt(_abs_squared(z[i]))
        root = np.sqrt((magnitude * predicted) ** 2 + variance * variance)
        squared_residual_norm = squared_residual_norm + (predicted - magnitude) ** 2
        smoothing_term = smoothing_term + 1 / (root + magnitude * predicted)
        z[i] -= z[i] * (magnitude * magnitude / root)
    return squared_residual_norm + variance * (
        squared_norm - 2 * variance * smoothing_term
    ), squared_residual_norm


@compile_kernel
def fit_signals(
    A: Array,
    packed_basis: Array,
    total: Array,
    lanes: Lanes,
    gains: Array,
    y: Array,
    variance: float,
    starts: Array,
    real: bool,
    out: tuple[Array, Array, Array, Array, Array],
) -> None:
    """Write the fields of `SignalFits` to `out`, and add the gradient to `total`.

    If `starts` is not empty, `y` holds magnitudes.
    """
    coefficients, covariances, residuals, losses, squared_residual_norms = out
    m = A.shape[1]
    r = starts.shape[2]
    P = np.empty((len(packed_basis), m + 3), A.dtype)
    W = np.empty((r, m), y.dtype)
    Q = np.empty((r, m), y.dtype)
    L = np.empty((r, r), y.dtype)
    workspace = np.empty((3, m), y.dtype)
    candidate = np.empty(r, y.dtype)
    for k in range(len(A)):
        b = coefficients[k]
        residual = residuals[k]
        measurements = y[k]
        project_basis(A[k], packed_basis, P, lanes)
        _unpack_projection(P, gains[k], W)
        _factorize_gram(W, variance, real, L, Q)
        if not starts.shape[1]:
            _solve_ridge(L, Q, measurements[:m], real, b)
            squared_norm = _predict_measurements(W, b, workspace[0])
            squared_residual_norm = 0.0
            for i in range(m):
                residual[i] = workspace[0, i] - measurements[i]
                squared_residual_norm += _abs_squared(residual[i])
            losses[k] = squared_residual_norm + variance * squared_norm
            squared_residual_norms[k] = squared_residual_norm
        for start_index in range(starts.shape[1]):
            for c in range(r):
                candidate[c] = starts[k, start_index, c]
            loss, squared_residual_norm = _fit_magnitudes(
                W, L, Q, measurements[:m], variance, real, candidate, workspace
            )
            if start_index == 0 or loss < losses[k]:
                losses[k] = loss
                squared_residual_norms[k] = squared_residual_norm
                for c in range(r):
                    b[c] = candidate[c]
                for i in range(m):
                    residual[i] = workspace[0, i]
        losses[k] += variance * _compute_pseudo_inverse(L, Q)
        _compute_covariance(W, Q, real, covariances[k])
        for c in range(r):
            for i in range(m):
                W[c, i] = residual[i] * np.conj(b[c]) + variance * np.conj(Q[c, i])
        _pack_gradient(W, gains[k], P)
        accumulate_back_projection(A[k], P, total, lanes)


@compile_kernel
def apply_spectral_matrix(
    A: Array,
    packed_basis: Array,
    total: Array,
    lanes: Lanes,
    gains: Array,
    vectors: Array,
    diagonals: Array,
    r: int,
) -> None:
    """Add ``A[k]' (v v' + diag(d)) A[k] U`` to `total`, for each signal's v and d."""
    m = A.shape[1]
    P = np.empty((len(packed_basis), m + 3), A.dtype)
    W = np.empty((r, m), vectors.dtype)
    for k in range(len(A)):
        project_basis(A[k], packed_basis, P, lanes)
        _unpack_projection(P, gains[k], W)
        for c in range(r):
            inner_product = W.dtype.type(0)
            for i in range(m):
                inner_product += np.conj(vectors[k, i]) * W[c, i]
            for i in range(m):
                W[c, i] = inner_product * vectors[k, i] + diagonals[k, i] * W[c, i]
        _pack_gradient(W, gains[k], P)
        accumulate_back_projection(A[k], P, total, lanes)
