"""Numba forms of `kernels`, for the rows `first` to `last` of a CSR matrix.

Factors are padded with zeros to the width ``len(lanes)``. The last array arguments are the outputs.
"""

from typing import Any

import numpy as np

from altmin.backends import simd as v
from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array
from altmin.sampling.kernels import JITTER, MIN_LEVERAGE_COMPLEMENT

# The look-ahead, in entries, that hides the memory latency of factors larger than the cache.
PREFETCH_DISTANCE = 64


@compile_kernel
def predict(
    first: int, last: int, lanes: Any, indptr: Array, indices: Array,
    left: Array, right: Array, out: Array,
) -> None:  # fmt: skip
    """Write ``left[i] @ right[j]`` to `out` for the entries (i, j) of rows `first` to `last`."""
    end = len(indices) - 1
    for i in range(first, last):
        x = v.load(left, i, lanes)
        for e in range(indptr[i], indptr[i + 1]):
            v.prefetch(right, indices[min(e + PREFETCH_DISTANCE, end)], lanes)
            out[e] = v.dot(x, v.load(right, indices[e], lanes))


@compile_kernel
def matmul(
    first: int, last: int, lanes: Any, indptr: Array, indices: Array,
    values: Array, right: Array, out: Array,
) -> None:  # fmt: skip
    """Multiply the sparse matrix by `right`. An empty `values` means ones."""
    end = len(indices) - 1
    for i in range(first, last):
        total = v.zeros(right, lanes)
        for e in range(indptr[i], indptr[i + 1]):
            v.prefetch(right, indices[min(e + PREFETCH_DISTANCE, end)], lanes)
            b = v.load(right, indices[e], lanes)
            total = v.add(total, v.scale_vector(values[e], b) if len(values) else b)
        v.store(out, i, total)


@compile_kernel
def solve_regression(
    first: int, last: int, lanes: Any, indptr: Array, sources: Array,
    B: Array, y: Array, w: Array, prior_mean: Array, precision: Array, start: Array, work: Array,
    mean: Array, covariance: Array, messages: Array, errors: Array, variances: Array,
) -> None:  # fmt: skip
    """Regress entry e on ``B[sources[e]]``. `work` is scratch space with rank + 1 rows."""
    rank = len(precision)
    end = len(sources) - 1
    for i in range(first, last):
        x = v.load(start, i, lanes)
        rhs = v.zeros(B, lanes)
        for k in range(rank):
            row = v.load(precision, k, lanes)
            v.store(work, k, row)
            rhs = v.add(rhs, v.scale_vector(prior_mean[i, k] - start[i, k], v.conj(row)))
        # Accumulating two entries at a time halves the loads and stores of `work`.
        for e in range(indptr[i], indptr[i + 1], 2):
            f = min(e + 1, indptr[i + 1] - 1)
            v.prefetch(B, sources[min(e + PREFETCH_DISTANCE, end)], lanes)
            v.prefetch(B, sources[min(f + PREFETCH_DISTANCE, end)], lanes)
            p, q = np.uint32(sources[e]), np.uint32(sources[f])
            a, b = v.load(B, p, lanes), v.load(B, q, lanes)
            wa, wb = v.scale_vector(w[e], a), v.scale_vector(w[f] * (f - e), b)
            rhs = v.add(rhs, v.scale_vector(y[e] - v.dot(a, x), v.conj(wa)))
            rhs = v.add(rhs, v.scale_vector(y[f] - v.dot(b, x), v.conj(wb)))
            for k in range(rank):
                update = v.add(
                    v.scale_vector(B[p, k].conjugate(), wa), v.scale_vector(B[q, k].conjugate(), wb)
                )
                v.store(work, k, v.add(v.load(work, k, lanes), update))
        for k in range(rank):
            work[k, k] *= 1 + JITTER
        # Gauss-Jordan inversion in place, which needs no pivoting on a positive definite matrix.
        for k in range(rank):
            pivot = 1 / work[k, k].real
            work[k, k] = 1
            row = v.scale_vector(pivot, v.load(work, k, lanes))
            for l in range(rank):
                cleared = v.zero_lane(v.load(work, l, lanes), k)
                v.store(work, l, v.subtract(cleared, v.scale_vector(work[l, k], row)))
            v.store(work, k, row)
        v.store(work, rank, rhs)
        for k in range(rank):
            x = v.add(x, v.scale_vector(work[rank, k], v.conj(v.load(work, k, lanes))))
            for l in range(rank):
                covariance[i, k, l] = work[k, l]
        v.store(mean, i, x)
        if not len(messages):
            continue
        for e in range(indptr[i], indptr[i + 1]):
            p = np.uint32(sources[e])
            gain = v.zeros(B, lanes)
            for k in range(rank):
                gain = v.add(gain, v.scale_vector(B[p, k], v.load(work, k, lanes)))
            a = v.load(B, p, lanes)
            gain = v.conj(gain)
            variance = abs(v.dot(a, gain).real)
            inflation = 1 / max(1 - w[e] * variance, MIN_LEVERAGE_COMPLEMENT)
            error = (y[e] - v.dot(a, x)) * inflation
            errors[e] = error
            variances[e] = variance * inflation
            v.store(messages, e, v.subtract(x, v.scale_vector(w[e] * error, gain)))


@compile_kernel
def solve_rows_cg(
    lanes: Any, indptr: Array, indices: Array,
    B: Array, variance_sums: Array, y: Array, row_weights: Array, col_weights: Array,
    prior_mean: Array, precision: Array, start: Array, steps: int, work: Array,
    mean: Array, variance: Array, squared_residuals: Array, variance_terms: Array,
) -> None:  # fmt: skip
    """Take CG steps on each row's ridge regression on `B`, as in `kernels.solve_rows_cg`.

    This covers the first ``len(start)`` rows. `work` is scratch space with three rows.
    An entry's weight is the product of its row's and its column's; empty `col_weights` mean ones.
    """
    width = len(lanes)
    end = len(indices) - 1
    has_col_weights = len(col_weights) > 0
    tiny = np.float32(1e-30)
    zero, one = y.dtype.type(0), y.dtype.type(1)
    for k in range(width):
        work[1, k] = 1
        work[2, k] = precision[k, k]
    for i in range(len(start)):
        x = v.load(start, i, lanes)
        row_weight = row_weights[i]
        squared_residual = zero
        data_rhs = hessian_diagonal = v.zeros(B, lanes)
        for e in range(np.uint32(indptr[i]), np.uint32(indptr[i + 1])):
            j = np.uint32(indices[e])
            v.prefetch(B, indices[min(int(e) + PREFETCH_DISTANCE, end)], lanes)
            b = v.load(B, j, lanes)
            w = col_weights[j] if has_col_weights else one
            error = y[e] - v.dot(b, x)
            wb = v.scale_vector(w, b)
            data_rhs = v.add(data_rhs, v.scale_vector(error, wb))
            squared_residual += w * error * error
            hessian_diagonal = v.add(hessian_diagonal, v.multiply(wb, b))
        data_rhs = v.scale_vector(row_weight, data_rhs)
        squared_residual *= row_weight
        variance_sum = v.scale_vector(row_weight, v.load(variance_sums, i, lanes))
        hessian_diagonal = v.add(v.scale_vector(row_weight, hessian_diagonal), variance_sum)
        inverse_diagonal = v.divide(
            v.load(work, 1, lanes), v.add(hessian_diagonal, v.load(work, 2, lanes))
        )
        rhs = v.subtract(data_rhs, v.multiply(variance_sum, x))
        for k in range(width):
            rhs = v.add(
                rhs, v.scale_vector(prior_mean[i, k] - start[i, k], v.load(precision, k, lanes))
            )
        direction = v.multiply(inverse_diagonal, rhs)
        rho = v.dot(direction, rhs)
        for _ in range(steps):
            v.store(work, 0, direction)
            data_product = v.zeros(B, lanes)
            for e in range(np.uint32(indptr[i]), np.uint32(indptr[i + 1])):
                j = np.uint32(indices[e])
                b = v.load(B, j, lanes)
                w = col_weights[j] if has_col_weights else one
                data_product = v.add(data_product, v.scale_vector(w * v.dot(b, direction), b))
            data_product = v.scale_vector(row_weight, data_product)
            product = v.add(data_product, v.multiply(variance_sum, direction))
            for k in range(width):
                product = v.add(product, v.scale_vector(work[0, k], v.load(precision, k, lanes)))
            step_size = rho / max(v.dot(direction, product), tiny)
            # The squared residual is quadratic in the step size, so no further pass is needed.
            next_data_rhs = v.subtract(data_rhs, v.scale_vector(step_size, data_product))
            squared_residual -= step_size * v.dot(direction, v.add(data_rhs, next_data_rhs))
            x = v.add(x, v.scale_vector(step_size, direction))
            rhs = v.subtract(rhs, v.scale_vector(step_size, product))
            data_rhs = next_data_rhs
            preconditioned = v.multiply(inverse_diagonal, rhs)
            previous_rho = max(rho, tiny)
            rho = v.dot(preconditioned, rhs)
            direction = v.add(preconditioned, v.scale_vector(rho / previous_rho, direction))
        v.store(mean, i, x)
        v.store(variance, i, inverse_diagonal)
        squared_residuals[i] = max(squared_residual, zero)
        variance_terms[i] = v.dot(variance_sum, v.multiply(x, x)) + v.dot(
            hessian_diagonal, inverse_diagonal
        )
