"""Projections onto the matrices of bounded rank, optionally positive semi-definite.

Minimise ``‖A − X‖`` over ``rank(X) ≤ r``. By the Eckart-Young theorem, X is the truncated SVD of
A. If X must also be positive semi-definite, it is ``Σ max(λᵢ, 0) uᵢ uᵢᴴ`` over the r largest
eigenvalues of ``(A + Aᴴ) / 2``.
"""

from functools import partial

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.linalg.lanczos import compute_top_eigenpairs
from altmin.linalg.orthogonalization import orthonormalize
from altmin.linalg.protocols import MatrixLike
from altmin.linalg.truncated_svd import compute_truncated_svd, sum_products

LANCZOS_OVERSAMPLING = 2
MAX_LANCZOS_ITERATIONS = 30


def compute_top_components(
    matrix: MatrixLike,
    rank: int,
    rng: np.random.Generator,
    *,
    psd: bool,
    plus: LowRank | None = None,
    guess: Array | None = None,
    tol: float = 1e-4,
) -> tuple[Array, Array, Array]:
    """Compute the SVD of the projection of ``matrix + plus``, by an iterative method.

    Parameters
    ----------
    matrix, rank, rng, plus, guess, tol
        As for `compute_truncated_svd`. With `psd`, `tol` is relative to the largest eigenvalue.
    psd
        Whether the projection must be positive semi-definite. The sum must then be Hermitian.

    Returns
    -------
    U, s, V
        The projection is ``(U * s) @ V.T``. With `psd`, a negative eigenvalue gives a zero in s.
    """
    if not psd:
        return compute_truncated_svd(matrix, rank, rng, plus=plus, guess=guess, tol=tol)
    size = matrix.shape[0]
    width = min(rank + LANCZOS_OVERSAMPLING, size)
    start = draw_gaussian(rng, (size, width), matrix.dtype)
    if guess is not None:
        start[:, : guess.shape[1]] = guess[:, :width].conj()
    terms: list[MatrixLike] = [matrix] if plus is None else [matrix, plus]
    values, vectors = compute_top_eigenpairs(
        partial(sum_products, terms), start, max_iter=MAX_LANCZOS_ITERATIONS, tol=tol
    )
    return vectors[:, :rank], np.maximum(values[:rank], 0), vectors[:, :rank].conj()


def project_onto_psd(matrix: LowRank, rank: int) -> LowRank:
    """Project a factored matrix onto the positive semi-definite matrices, by a direct method.

    Parameters
    ----------
    matrix
        A square matrix, which need not be Hermitian.
    rank
        The maximum rank of the projection.

    Returns
    -------
    LowRank
        The projection, as ``F @ F.conj().T``.
    """
    basis = orthonormalize(np.hstack([matrix.left, matrix.right.conj()]))
    core = basis.conj().T @ (matrix @ basis)
    values, coordinates = np.linalg.eigh((core + core.conj().T) / 2)
    factor = basis @ (coordinates * np.sqrt(np.maximum(values, 0)))[:, : -rank - 1 : -1]
    return LowRank(factor, factor.conj())
