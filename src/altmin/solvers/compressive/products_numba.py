"""The two large products with one real A[k], in tiles of four rows by four basis vectors.

Each product prefetches half of A[k + 1], which follows A[k] in memory, so that arithmetic
overlaps with memory latency. ``len(lanes)`` is the number of entries in a cache line.
"""

from typing import Any

import numpy as np

from altmin.backends.compilation import compile_kernel
from altmin.backends.simd import add, dot, load, prefetch, scale_vector, store, zeros
from altmin.backends.simd import multiply as product
from altmin.core.arrays import Array

type Lanes = tuple[int, ...]
type Quad = tuple[Any, Any, Any, Any]


@compile_kernel
def project_basis(A: Array, packed_basis: Array, P: Array, lanes: Lanes) -> None:
    """Write ``packed_basis @ A.T`` to `P`, which has three padding columns for the last tile."""
    m, n = A.shape
    width = len(lanes)
    ones = np.ones(width, A.dtype)
    P[:] = 0
    for i in range(0, m, 4):
        prefetch_offset = (A.size + i * n // 2) // width
        for c in range(0, len(packed_basis), 4):
            _project_tile(A, packed_basis, P, i, c, 0, n // width, prefetch_offset, ones, lanes)
            if n % width:
                _project_tile(A, packed_basis, P, i, c, n - n % width, n, 0, ones, (0,))


@compile_kernel
def accumulate_back_projection(A: Array, P: Array, total: Array, lanes: Lanes) -> None:
    """Add ``P @ A`` to `total`. The padding columns of `P` must be zero."""
    m, n = A.shape
    width = len(lanes)
    for i in range(0, m, 4):
        prefetch_offset = (3 * A.size + i * n) // (2 * width)
        for c in range(0, len(total), 4):
            _back_project_tile(A, P, total, i, c, 0, n // width, prefetch_offset, lanes)
            _back_project_tile(A, P, total, i, c, n - n % width, n, 0, (0,))


@compile_kernel
def _project_tile(
    A: Array,
    U: Array,
    P: Array,
    i: int,
    c: int,
    start: int,
    stop: int,
    prefetch_offset: int,
    ones: Array,
    lanes: Lanes,
) -> None:
    zero = zeros(A, lanes)
    p = q = r = s = (zero, zero, zero, zero)
    for j in range(start, stop):
        a = _load_rows(A, i, j, prefetch_offset, lanes)
        p = _accumulate_products(p, a, load(U[c], j, lanes))
        q = _accumulate_products(q, a, load(U[c + 1], j, lanes))
        r = _accumulate_products(r, a, load(U[c + 2], j, lanes))
        s = _accumulate_products(s, a, load(U[c + 3], j, lanes))
    one = load(ones, 0, lanes)
    for row in range(4):
        P[c, i + row] += dot(p[row], one)
        P[c + 1, i + row] += dot(q[row], one)
        P[c + 2, i + row] += dot(r[row], one)
        P[c + 3, i + row] += dot(s[row], one)


@compile_kernel
def _back_project_tile(
    A: Array,
    P: Array,
    total: Array,
    i: int,
    c: int,
    start: int,
    stop: int,
    prefetch_offset: int,
    lanes: Lanes,
) -> None:
    p = _load_scalars(P, c, i)
    q = _load_scalars(P, c + 1, i)
    r = _load_scalars(P, c + 2, i)
    s = _load_scalars(P, c + 3, i)
    for j in range(start, stop):
        a = _load_rows(A, i, j, prefetch_offset, lanes)
        store(total[c], j, _accumulate_scaled_rows(load(total[c], j, lanes), p, a))
        store(total[c + 1], j, _accumulate_scaled_rows(load(total[c + 1], j, lanes), q, a))
        store(total[c + 2], j, _accumulate_scaled_rows(load(total[c + 2], j, lanes), r, a))
        store(total[c + 3], j, _accumulate_scaled_rows(load(total[c + 3], j, lanes), s, a))


@compile_kernel
def _load_rows(A: Array, i: int, j: int, prefetch_offset: int, lanes: Lanes) -> Quad:
    """Load SIMD vector `j` of rows `i` to ``i + 3``, clamping row indices to the last row."""
    prefetch(A, prefetch_offset + 2 * j, lanes)
    prefetch(A, prefetch_offset + 2 * j + 1, lanes)
    last_row = len(A) - 1
    return (
        load(A[i], j, lanes),
        load(A[min(i + 1, last_row)], j, lanes),
        load(A[min(i + 2, last_row)], j, lanes),
        load(A[min(i + 3, last_row)], j, lanes),
    )


@compile_kernel
def _load_scalars(P: Array, c: int, i: int) -> Quad:
    return P[c, i], P[c, i + 1], P[c, i + 2], P[c, i + 3]


@compile_kernel
def _accumulate_products(sums: Quad, a: Quad, u: Any) -> Quad:
    return (
        add(sums[0], product(a[0], u)),
        add(sums[1], product(a[1], u)),
        add(sums[2], product(a[2], u)),
        add(sums[3], product(a[3], u)),
    )


@compile_kernel
def _accumulate_scaled_rows(total: Any, weights: Quad, a: Quad) -> Any:
    total = add(add(total, scale_vector(weights[0], a[0])), scale_vector(weights[1], a[1]))
    return add(add(total, scale_vector(weights[2], a[2])), scale_vector(weights[3], a[3]))
