"""The Gauss-Newton equations of a completion, with the left factor eliminated.

For ``Σ w[e] |y[e] - U[i] @ V[j]|²`` plus quadratic priors, let B hold the rows of V that row i
observes, W their weights, and C the inverse of ``Bᴴ W B`` plus that row's prior precision. The
Schur complement for a change of V is::

    H[j, a, k, b] = Σ conj(U[i, a]) M[j, k] U[i, b],    M = W - W B C Bᴴ W

plus the prior precision of V on the diagonal blocks. V should be the shorter factor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.sampling.compressed_rows import SparseRows
from altmin.sampling.entries import SampledMatrix

# Up to this cost, about 50 ms, H is formed and factorised. Beyond it, CG solves the equations.
MAX_DENSE_COST = 5e7
# CG needs about as many steps as a band has rows, and an inexact step only slows convergence.
MAX_CG_STEPS = 300
CG_TOLERANCE = 1e-4


def estimate_dense_cost(entries: SampledMatrix, rank: int) -> float:
    """Return the approximate nanoseconds to form and factorise H for the shorter factor."""
    long_axis = entries.by_axis[entries.shape[0] < entries.shape[1]]
    pair_count = float(np.square(long_axis.counts, dtype=float).sum())
    size = min(entries.shape) * rank
    return pair_count * (10 + rank**2 / 2) + size**2 * (10 + size / 60)


def compute_grams(rows: SparseRows, weights: Array, other_mean: Array) -> Array:
    """Return each row's precision from its entries alone, for a fixed other factor."""
    size, rank = other_mean.shape
    outer_products = (other_mean.conj()[:, :, None] * other_mean[:, None]).reshape(size, -1)
    return (rows.build_csr(weights) @ outer_products).reshape(-1, rank, rank)


def multiply_blocks(blocks: Array, rows: Array) -> Array:
    """Return ``blocks[i] @ rows[i]`` for each i."""
    return np.einsum("nkl,nl->nk", blocks, rows)


@dataclass(frozen=True, eq=False)
class ReducedSystem:
    """The equations at the factors `left` and `right`. Per-entry arrays are in row-major order."""

    entries: SampledMatrix
    weights: Array
    left: Array
    right: Array
    bases: Array
    """A row for each entry. Those of one matrix row form Q, with ``Q Qᴴ = W B C Bᴴ W``."""

    def apply_right_adjoint(self, values: Array) -> Array:
        """Return the gradient in V of the per-entry `values`."""
        by_column = values.take(self.entries.transpose_indices[1])
        return self.entries.cols.matmul(by_column, self.left.conj())

    def factorize(self, right_precision: Array) -> Callable[[Array], Array]:
        """Return a function that solves the equations, with `right_precision` added to each block.

        Raises
        ------
        LinAlgError
            If rounding makes the dense matrix indefinite.
        """
        size, rank = self.right.shape
        precision = np.broadcast_to(right_precision, (size, rank, rank))
        if estimate_dense_cost(self.entries, rank) > MAX_DENSE_COST:
            return partial(
                solve_cg,
                lambda step: self._apply_hessian(step) + multiply_blocks(precision, step),
                max_iter=MAX_CG_STEPS,
                tol=CG_TOLERANCE,
                precondition=partial(multiply_blocks, np.linalg.inv(self._grams + precision)),
            )
        hessian = -self._coupling
        diagonal = np.arange(size)
        hessian[diagonal, :, diagonal] += self._grams + precision
        cholesky = scipy.linalg.cho_factor(
            hessian.reshape(size * rank, -1), lower=True, overwrite_a=True, check_finite=False
        )
        return lambda rhs: scipy.linalg.cho_solve(
            cholesky, rhs.ravel(), check_finite=False
        ).reshape(rhs.shape)

    def _apply_hessian(self, step: Array) -> Array:
        change = self.entries.rows.predict(self.left, step)
        coordinates = (self._row_bases.T @ change.conj()).conj()
        return self.apply_right_adjoint(self.weights * change - self._row_bases @ coordinates)

    @cached_property
    def _row_bases(self) -> sp.csr_array:
        """The block-diagonal matrix of each row's Q."""
        count, rank = self.bases.shape
        columns = self.entries.rows.entry_rows[:, None] * rank + np.arange(rank)
        parts = self.bases.ravel(), columns.ravel(), np.arange(count + 1) * rank
        return sp.csr_array(parts, (count, self.left.size))

    @cached_property
    def _outer_products(self) -> Array:
        return (self.left.conj()[:, :, None] * self.left[:, None]).reshape(len(self.left), -1)

    @cached_property
    def _grams(self) -> Array:
        """The diagonal blocks of H for a fixed U."""
        size, rank = self.right.shape
        sums = self.entries.rows.build_csr(self.weights).T @ self._outer_products
        return sums.reshape(size, rank, rank)

    @cached_property
    def _coupling(self) -> Array:
        """The term of H that contains ``W B C Bᴴ W``, summed over the pairs within each row."""
        size, rank = self.right.shape
        rows = self.entries.rows
        first, second, positions, indptr = self.entries.entry_pairs
        values = np.einsum("pk,pk->p", self.bases.take(first, 0), self.bases.conj().take(second, 0))
        pairs = sp.csc_array((values, positions, indptr), (size * size, len(rows)))
        # `pairs` has only j <= k. M is Hermitian, which gives the other blocks.
        upper = (pairs @ self._outer_products).reshape(size, size, rank, rank).transpose(0, 2, 1, 3)
        diagonal = np.arange(size)
        upper[diagonal, :, diagonal] /= 2
        return np.add(upper, upper.transpose(2, 3, 0, 1).conj(), order="C")
