"""Orthonormal bases and orthogonal projections."""

import numpy as np

from altmin.core.arrays import Array, draw_gaussian

# A unit column that a projection shortens below this length is numerically in the basis' span.
MIN_PROJECTED_LENGTH = 1e-2


def orthonormalize(columns: Array) -> Array:
    """Return the Q factor of the reduced QR decomposition of `columns`."""
    return np.linalg.qr(columns)[0]


def project_out(basis: Array, block: Array) -> Array:
    """Return ``(I − Q Qᴴ) @ block``, where Q is the orthonormal `basis`."""
    return block - basis @ (basis.conj().T @ block)


def orthonormalize_against(basis: Array, block: Array) -> Array:
    """Return orthonormal columns that span the part of `block` orthogonal to `basis`.

    The second Gram-Schmidt pass restores orthogonality when `block` lies in the span of `basis`,
    so that the first pass leaves only rounding errors. If those errors lie in the span too, as
    they do when it is a set of coordinates, random directions replace the affected columns.
    """
    block = orthonormalize(project_out(basis, block))
    block, triangle = np.linalg.qr(project_out(basis, block))
    is_dependent = np.abs(triangle.diagonal()) < MIN_PROJECTED_LENGTH
    if is_dependent.any():
        shape = (len(block), int(is_dependent.sum()))
        # The seed depends on the basis size, so that successive calls draw different directions.
        rng = np.random.default_rng(basis.shape[1])
        block[:, is_dependent] = draw_gaussian(rng, shape, block.dtype)
        for _ in range(2):
            block = orthonormalize(project_out(basis, block))
    return block
