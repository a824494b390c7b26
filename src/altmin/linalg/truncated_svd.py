"""The truncated SVD by subspace iteration (Halko, Martinsson and Tropp, 2011).

Minimise ``‖A − U diag(s) Vᵀ‖`` over matrices of a given rank. As in `LowRank`, V is transposed
and not conjugated. Each iteration is

    Q = orth(A conj(V))
    V diag(s) Wᵀ = svd(Aᵀ conj(Q))

and ``U = Q W``. Each iteration reduces the error of vector i by about ``(s[width] / s[i])²``,
where `width` is the number of columns in V.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.linalg.orthogonalization import orthonormalize
from altmin.linalg.protocols import LinearMap, MatrixLike

# Columns beyond the requested rank, which widen the spectral gap. Halko et al. suggest 5 or 10.
OVERSAMPLING = 5
MAX_ITERATIONS = 100


class SubspaceIterate(NamedTuple):
    """The approximation ``Q W diag(s) Vᵀ``."""

    left_basis: Array
    left_coordinates: Array
    singular_values: Array
    right_vectors: Array

    def compute_svd(self, rank: int | None = None) -> tuple[Array, Array, Array]:
        """Return the first `rank` columns of U, s and V, and by default all of them."""
        left_vectors = self.left_basis @ self.left_coordinates[:, :rank]
        return left_vectors, self.singular_values[:rank], self.right_vectors[:, :rank]


def step_subspace(apply: LinearMap, apply_transpose: LinearMap, start: Array) -> SubspaceIterate:
    """Run one iteration.

    Parameters
    ----------
    apply
        Multiplies a block of column vectors by A.
    apply_transpose
        Multiplies a block by Aᵀ, which is not conjugated.
    start
        The current V, whose columns need not be orthonormal.

    Returns
    -------
    SubspaceIterate
        The SVD of A projected onto the span of ``A conj(V)``.
    """
    left_basis = orthonormalize(apply(start.conj()))
    right_vectors, singular_values, rotation = np.linalg.svd(
        apply_transpose(left_basis.conj()), full_matrices=False
    )
    return SubspaceIterate(left_basis, rotation.T, singular_values, right_vectors)


def sum_products(terms: Sequence[MatrixLike], block: Array) -> Array:
    """Return ``sum(terms) @ block``, without forming the sum of the terms."""
    return np.asarray(sum(term @ block for term in terms))


def compute_truncated_svd(
    matrix: MatrixLike,
    rank: int,
    rng: np.random.Generator,
    *,
    plus: LowRank | None = None,
    guess: Array | None = None,
    tol: float = 1e-4,
) -> tuple[Array, Array, Array]:
    """Approximate the largest singular values of ``matrix + plus``, and their vectors.

    Parameters
    ----------
    matrix
        A dense, sparse or implicit matrix.
    rank
        The number of singular values.
    rng
        Draws the starting columns that `guess` does not supply.
    plus
        A low-rank term. The sum is never formed.
    guess
        Approximate right singular vectors, in columns.
    tol
        Stop when an iteration changes no value by more than `tol` times the smallest.

    Returns
    -------
    U, s, V
        Orthonormal U and V and descending s, with ``matrix + plus ≈ (U * s) @ V.T``.
    """
    terms: list[MatrixLike] = [matrix] if plus is None else [matrix, plus]
    apply = partial(sum_products, terms)
    apply_transpose = partial(sum_products, [term.T for term in terms])
    width = min(rank + OVERSAMPLING, *matrix.shape)
    right_vectors = draw_gaussian(rng, (matrix.shape[1], width), matrix.dtype)
    if guess is not None:
        right_vectors[:, : guess.shape[1]] = guess[:, :width]
    previous_values = np.zeros(min(rank, width))
    for _ in range(MAX_ITERATIONS):
        iterate = step_subspace(apply, apply_transpose, right_vectors)
        values = iterate.singular_values[:rank]
        rounding_level = 100 * np.finfo(values.dtype).eps * values[0]
        if np.abs(values - previous_values).max() <= tol * values[-1] + rounding_level:
            break
        previous_values = values
        right_vectors = iterate.right_vectors
    return iterate.compute_svd(rank)
