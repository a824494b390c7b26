"""Validation of an operator, and the adjoint test."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Seed, draw_gaussian
from altmin.core.errors import InputError
from altmin.operators.base import Operator, Shape
from altmin.operators.matrices import Matrix, as_operator


def validate_operator(
    A: object,
    shape: Shape | None,
    *,
    trusted_types: tuple[type[Operator], ...] = (),
    lazy: bool = False,
) -> Operator:
    """Convert a solver's argument `A` to an operator, and check that it can be used.

    Parameters
    ----------
    A, shape, lazy
        As for `as_operator`.
    trusted_types
        The operators, apart from `Matrix`, that skip the adjoint test.

    Returns
    -------
    Operator
        The operator. A dense matrix is not scanned for NaN, which would cost an extra pass.
    """
    operator = as_operator(A, shape, lazy=lazy)
    if not all(operator.shape):
        raise InputError(f"A must have rows and columns, but its shape is {operator.shape}.")
    if isinstance(operator, Matrix):
        if sp.issparse(operator.matrix) and not np.isfinite(operator.matrix.data).all():
            raise InputError("A holds NaN or infinity.")
    elif not isinstance(operator, trusted_types):
        adjoint_test(operator)
    return operator


def adjoint_test(A: Any, *, tol: float | None = None, rng: Seed = 0) -> float:
    """Check that ``<A x, y> = <x, A.H y>`` for random x and y.

    Parameters
    ----------
    A
        Anything that `as_operator` accepts.
    tol
        The largest acceptable relative difference, by default ``eps ** 0.4`` for the dtype of `A`.
    rng
        A seed or a random generator.

    Returns
    -------
    float
        The relative difference of the two inner products.

    Raises
    ------
    InputError
        If the difference exceeds `tol`.
    """
    operator = as_operator(A)
    rng = np.random.default_rng(rng)
    x = draw_gaussian(rng, operator.in_shape, operator.dtype)
    y = draw_gaussian(rng, operator.out_shape, operator.dtype)
    image = operator.forward(x)
    backprojection = operator.adjoint(y)
    x, y, image, backprojection = (
        array.astype(complex).reshape(-1) for array in (x, y, image, backprojection)
    )
    # With unit-variance vectors, each inner product is about as large as the other factor's norm.
    scale = float(max(np.linalg.norm(image), np.linalg.norm(backprojection)))
    if not np.isfinite(image).all() or not np.isfinite(backprojection).all():
        raise InputError("The operator returns NaN or infinity for a finite input.")
    relative_difference = float(abs(np.vdot(y, image) - np.vdot(backprojection, x))) / (
        scale or 1.0
    )
    if relative_difference > (float(np.finfo(operator.dtype).eps) ** 0.4 if tol is None else tol):
        raise InputError(
            f"The operator's adjoint is wrong: <A x, y> and <x, A.H y> differ by "
            f"{relative_difference:.2g} of their size. Check its scale, and that it conjugates."
        )
    return relative_difference
