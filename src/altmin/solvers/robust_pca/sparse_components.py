"""The search for a rank-one term of a low-rank matrix that is sparse, and so may be outliers."""

from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.linalg.gram_systems import solve_gram_systems
from altmin.solvers.robust_pca.kernels import compute_outer_products

# The number of starts, and of reweighted steps from each, in the search for a sparse direction.
START_COUNT = 8
STEP_COUNT = 5
# Entries below this fraction of a direction's RMS count as zeros.
ZERO_LEVEL = 0.05
# A vector is sparse below this density, which is under a third of a Gaussian vector's.
MAX_SPARSE_VECTOR_DENSITY = 0.2
# `measure_density` subsamples long factors to about this many rows, and skips higher ranks.
MIN_SAMPLED_ROWS = 200
MAX_SEARCHED_RANK = 60


class SparseDirections(NamedTuple):
    """Unit vectors in a subspace, each a local minimum of the density."""

    coefficients: Array
    """One row of coordinates for each vector."""
    densities: Array
    """The median magnitude of each vector over its RMS: 0.67 for a Gaussian vector."""


def find_sparse_directions(basis: Array) -> SparseDirections:
    """Minimise ``Σ log(ZERO_LEVEL² + |x|²)`` over x of unit RMS in the orthonormal `basis`.

    The starts are the projections of coordinate vectors, at indices of above-median leverage.
    """
    order = np.argsort(-abs_squared(basis).sum(1))
    coefficients = basis[order[: len(order) // 2 + 1 : len(order) // (2 * START_COUNT) + 1]].conj()
    outer_products = compute_outer_products(basis)
    for step in range(STEP_COUNT + 1):
        coefficients /= np.linalg.norm(coefficients, axis=1, keepdims=True).clip(1e-30)
        squares = abs_squared(coefficients @ basis.T) * len(basis)
        if step < STEP_COUNT:
            grams = 1 / (squares + ZERO_LEVEL**2) @ outer_products
            coefficients = solve_gram_systems(grams, coefficients, 0)
    is_nonzero = squares.any(1)
    densities = np.sqrt(np.sort(squares)[:, len(basis) // 2])
    return SparseDirections(coefficients[is_nonzero], densities[is_nonzero])


def drop_sparsest_component(estimate: LowRank) -> LowRank:
    """Subtract the rank-one term of least median magnitude that decreases the rank by one.

    By Wedderburn's formula, ``S - a b' / (b' S⁻¹ a)`` is singular for any vectors a and b.
    """
    U, s, V = estimate.svd()
    s = np.maximum(s, np.finfo(s.dtype).eps * s[0])
    left, right = find_sparse_directions(U), find_sparse_directions(V)
    couplings = left.coefficients / s @ right.coefficients.T
    scores = np.abs(couplings) / np.outer(left.densities + 1e-3, right.densities + 1e-3)
    i, j = np.unravel_index(scores.argmax(), scores.shape)
    term = np.outer(left.coefficients[i], right.coefficients[j]) / (couplings[i, j] or np.inf)
    return LowRank(U @ (np.diag(s) - term), V).truncated(len(s) - 1)


def measure_density(estimate: LowRank) -> float:
    """Return the median magnitude over the RMS of the sparsest rank-one term of `estimate`."""
    if estimate.rank > MAX_SEARCHED_RANK:
        return 1.0
    density = 1.0
    for factor in (estimate.left, estimate.right):
        step = -(-len(factor) // max(MIN_SAMPLED_ROWS, 10 * estimate.rank))
        basis = np.linalg.qr(factor[::step])[0]
        density *= float(find_sparse_directions(basis).densities.min(initial=1))
    return density


def count_sparse_directions(estimate: LowRank) -> int:
    """Return the dimension that the sparse vectors span, in the factor where it is larger."""
    counts = []
    for factor in (estimate.left, estimate.right):
        directions = find_sparse_directions(np.linalg.qr(factor)[0])
        sparse = directions.coefficients[directions.densities < MAX_SPARSE_VECTOR_DENSITY]
        counts.append(int((np.linalg.svd(sparse, compute_uv=False) > 0.5).sum()))
    return max(counts)
