"""Conversion of arrays, sparse arrays, and SciPy and PyLops operators to `Operator`."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.validation import convert_array
from altmin.operators.base import FromFunctions, Identity, Operator, Shape, as_shape


class Matrix(Operator):
    """Multiplication by a dense or sparse matrix.

    Parameters
    ----------
    matrix
        An m × n array or sparse array.
    shape
        The shape of the input, which is flattened in C order. By default it is (n,).
    """

    def __init__(self, matrix: Any, shape: int | Shape | None = None) -> None:
        super().__init__(
            validate_input_shape(matrix.shape[1], shape), matrix.shape[0], matrix.dtype
        )
        self.matrix = matrix.astype(self.dtype, copy=False)

    def _forward(self, x: Array) -> Array:
        return _multiply_rows(x.reshape(len(x), self.shape[1]), self.matrix.T)

    def _adjoint(self, y: Array) -> Array:
        # Conjugating the vectors twice avoids a copy of the matrix.
        return _multiply_rows(y.conj(), self.matrix).conj()

    def to_dense(self) -> Array:
        return self.matrix.toarray() if sp.issparse(self.matrix) else np.asarray(self.matrix)


def _multiply_rows(rows: Array, matrix: Any) -> Array:
    if rows.dtype.kind == "c" and matrix.dtype.kind != "c":
        # NumPy would make a complex copy of the matrix.
        products = np.concatenate([rows.real, rows.imag]) @ matrix
        return products[: len(rows)] + 1j * products[len(rows) :]
    return rows @ matrix


def validate_input_shape(size: int, shape: int | Shape | None) -> Shape:
    """Return `shape` as a tuple, after checking it against the `size` of the flattened input."""
    in_shape = as_shape(size if shape is None else shape)
    if math.prod(in_shape) != size or min(in_shape, default=0) < 0:
        raise InputError(
            f"shape={in_shape} has {math.prod(in_shape)} entries, but A acts on {size}."
        )
    return in_shape


def is_linear_operator(A: Any) -> bool:
    """Test whether `A` is a SciPy or PyLops operator."""
    return hasattr(A, "matvec") and hasattr(A, "shape")


def as_operator(A: Any, shape: int | Shape | None = None, *, lazy: bool = False) -> Operator:
    """Convert `A` to an `Operator`. Floating-point arrays are not copied.

    Parameters
    ----------
    A
        An `Operator`, a SciPy sparse array, a SciPy or PyLops operator, or an array whose first
        axis indexes the measurements: ``y[i] = sum(A[i] * x)``.
    shape
        The shape of the input, which is flattened in C order. By default it comes from `A`.
    lazy
        Keep a Dask array unevaluated.

    Returns
    -------
    Operator
        An operator on arrays of `shape`.
    """
    if isinstance(A, Operator):
        if shape is None or as_shape(shape) == A.in_shape:
            return A
        return A @ Identity(validate_input_shape(A.shape[1], shape), A.in_shape)
    if is_linear_operator(A):
        return _wrap_linear_operator(A, shape)
    A = A if sp.issparse(A) else convert_array(A, "A", lazy=lazy)
    if A.ndim < 2 or not all(A.shape):
        raise InputError(f"A needs one row for each measurement, but it has shape {A.shape}.")
    if sp.issparse(A):
        return Matrix(sp.csr_array(A), shape)
    return Matrix(A.reshape(len(A), -1), A.shape[1:] if shape is None else shape)


def _wrap_linear_operator(A: Any, shape: int | Shape | None) -> Operator:
    dtype = np.dtype(A.dtype)

    def apply_product(product: Any, x: Array) -> Array:
        # These operators may drop an imaginary part that their dtype cannot represent.
        if x.dtype.kind == "c" and dtype.kind != "c":
            return apply_product(product, x.real) + 1j * apply_product(product, x.imag)
        try:
            return np.asarray(product(x.astype(np.result_type(x, dtype)).reshape(-1)))
        except NotImplementedError as error:
            raise InputError("The operator has no adjoint: define its rmatvec.") from error

    return FromFunctions(
        lambda x: apply_product(A.matvec, x),
        lambda y: apply_product(A.rmatvec, y),
        validate_input_shape(A.shape[1], getattr(A, "dims", None) if shape is None else shape),
        A.shape[0],
        dtype,
    )
