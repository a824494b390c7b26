"""Block Lanczos with full reorthogonalisation (Golub and Underwood, 1977).

For a Hermitian A, which may be indefinite, build an orthonormal basis ``Q = [Q₁ … Qₖ]`` of the
Krylov space ``span(X, A X, …, Aᵏ⁻¹ X)``:

    Q₁ = orth(X)
    Qⱼ₊₁ = orth((I − Q Qᴴ) A Qⱼ)

An eigenpair (θ, w) of ``Qᴴ A Q`` gives the Ritz pair (θ, Q w). The largest Ritz values increase
towards the largest eigenvalues of A.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array
from altmin.linalg.orthogonalization import orthonormalize, orthonormalize_against
from altmin.linalg.protocols import LinearMap


class KrylovSpace(NamedTuple):
    """An orthonormal `basis` Q, and its `products` ``A Q``."""

    basis: Array
    products: Array

    def compute_ritz_pairs(self) -> tuple[Array, Array]:
        """Return the Ritz values, descending, and their vectors in the coordinates of `basis`."""
        values, coordinates = np.linalg.eigh(self.basis.conj().T @ self.products)
        return values[::-1], coordinates[:, ::-1]


def iterate_lanczos(
    apply: LinearMap, start: Array, max_iter: int, storage_dtype: DTypeLike | None = None
) -> Iterator[KrylovSpace]:
    """Yield the Krylov space after each product, for a caller that has its own stopping rule.

    Parameters
    ----------
    apply
        Multiplies a block of column vectors by A.
    start
        The first block X, of shape (n, width).
    max_iter
        The maximum number of products. The iteration also ends once the basis has n columns.
    storage_dtype
        The type in which the space is stored. By default, that of the blocks and their products.

    Yields
    ------
    KrylovSpace
        The space so far, in new arrays.
    """
    size = len(start)
    basis = products = start[:, :0]
    block = orthonormalize(start)
    for iteration in range(1, max_iter + 1):
        product = apply(block)
        basis = np.hstack([basis, block], dtype=storage_dtype)
        products = np.hstack([products, product], dtype=storage_dtype)
        yield KrylovSpace(basis, products)
        if iteration == max_iter or basis.shape[1] >= size:
            return
        block = orthonormalize_against(basis, product[:, : size - basis.shape[1]])


def compute_top_eigenpairs(
    apply: LinearMap, start: Array, *, max_iter: int, tol: float = 0.0
) -> tuple[Array, Array]:
    """Approximate the algebraically largest eigenvalues of A, and their eigenvectors.

    Parameters
    ----------
    apply, start, max_iter
        As for `iterate_lanczos`.
    tol
        Stop when an iteration changes none of the first `width` values by more than `tol` times
        the largest.

    Returns
    -------
    values
        All Ritz values, descending. Only the first `width` are tested for convergence.
    vectors
        The orthonormal Ritz vectors, in columns.
    """
    width = start.shape[1]
    previous_values = np.array(np.inf)
    for space in iterate_lanczos(apply, start, max_iter):
        values, coordinates = space.compute_ritz_pairs()
        if np.abs(values[:width] - previous_values).max() <= tol * abs(values[0]):
            break
        previous_values = values[:width]
    return values, space.basis @ coordinates
