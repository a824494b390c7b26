"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952).

For a Hermitian positive semi-definite A, minimise ``xᴴ A x / 2 − Re(bᴴ x)``, which solves
``A x = b``. With a preconditioner M ≈ A⁻¹, from x = 0, r = b and p = M r, each iteration is

    α = rᴴ M r / pᴴ A p
    x ← x + α p
    r₊ = r − α A p
    p ← M r₊ + (r₊ᴴ M r₊ / rᴴ M r) p

Arrays of any shape are treated as flat vectors.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from altmin.core.arrays import Array
from altmin.linalg.protocols import LinearMap, apply_identity


def iterate_cg(
    apply: LinearMap, rhs: Array, precondition: LinearMap = apply_identity
) -> Iterator[tuple[Array, float]]:
    """Yield the iterates, for a caller that has its own stopping rule.

    The iteration ends when the residual is at rounding level, or at a direction whose curvature is
    not positive. It yields nothing if `rhs` is zero.

    Parameters
    ----------
    apply
        Multiplies by A.
    rhs
        The right-hand side b.
    precondition
        Multiplies by M, which is Hermitian and positive definite.

    Yields
    ------
    x
        The iterate, in a new array.
    relative_residual
        ``√(rᴴ M r / bᴴ M b)``.
    """
    x = np.zeros_like(rhs)
    residual = rhs
    direction = precondition(residual)
    initial_squared_norm = squared_norm = np.vdot(residual, direction).real
    rounding_level = initial_squared_norm * (10 * np.finfo(rhs.dtype).eps) ** 2
    while squared_norm > rounding_level:
        product = apply(direction)
        curvature = np.vdot(direction, product).real
        if not curvature > 0:
            return
        step_size = squared_norm / curvature
        x = x + step_size * direction
        residual = residual - step_size * product
        preconditioned = precondition(residual)
        previous_squared_norm = squared_norm
        squared_norm = np.vdot(residual, preconditioned).real
        direction = preconditioned + squared_norm / previous_squared_norm * direction
        yield x, float(abs(squared_norm / initial_squared_norm)) ** 0.5


def solve_cg(
    apply: LinearMap,
    rhs: Array,
    *,
    max_iter: int,
    tol: float = 0.0,
    precondition: LinearMap = apply_identity,
) -> Array:
    """Solve ``A x = rhs`` approximately.

    Parameters
    ----------
    apply, rhs, precondition
        As for `iterate_cg`.
    max_iter
        The maximum number of products with A.
    tol
        The relative residual at which to stop.

    Returns
    -------
    x
        The last iterate, whether or not it reached `tol`.
    """
    x = np.zeros_like(rhs)
    for x, relative_residual in islice(iterate_cg(apply, rhs, precondition), max_iter):
        if relative_residual <= tol:
            return x
    return x
