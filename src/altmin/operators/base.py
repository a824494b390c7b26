"""The base class of linear operators, with composition, adjoints and elementary operators."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from altmin.core.arrays import Array, get_working_dtype
from altmin.core.errors import InputError

type Shape = tuple[int, ...]


def as_shape(shape: int | Iterable[int]) -> Shape:
    return tuple(int(length) for length in np.atleast_1d(np.asarray(shape)))


class Operator(ABC):
    """A linear map from arrays of `in_shape` to arrays of `out_shape`.

    `forward` and `adjoint` accept any leading batch axes. ``A @ B`` composes, ``A @ x`` applies,
    ``c * A`` scales and ``A.H`` is the adjoint. A subclass defines `_forward` and `_adjoint`, which
    receive exactly one batch axis.

    Parameters
    ----------
    in_shape, out_shape
        The shapes of one input and one output.
    dtype
        The narrowest dtype that represents the operator's entries. An operator that stores no
        numbers is single precision, and preserves the precision of its input.
    """

    # Makes NumPy defer to `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, in_shape: int | Shape, out_shape: int | Shape, dtype: DTypeLike) -> None:
        self.in_shape = as_shape(in_shape)
        self.out_shape = as_shape(out_shape)
        self.dtype = get_working_dtype(dtype)

    @abstractmethod
    def _forward(self, x: Array) -> Array: ...

    @abstractmethod
    def _adjoint(self, y: Array) -> Array: ...

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix that acts on flattened arrays."""
        return math.prod(self.out_shape), math.prod(self.in_shape)

    @property
    def H(self) -> "Operator":
        return Adjoint(self)

    def forward(self, x: ArrayLike) -> Array:
        return _apply_batched(self._forward, x, self.in_shape, self.out_shape)

    def adjoint(self, y: ArrayLike) -> Array:
        return _apply_batched(self._adjoint, y, self.out_shape, self.in_shape)

    def to_dense(self) -> Array:
        """Return the matrix in double precision, at a cost of ``min(shape)`` products."""
        rows, columns = self.shape
        if rows < columns:
            return self.adjoint(np.eye(rows).reshape(-1, *self.out_shape)).reshape(rows, -1).conj()
        return self.forward(np.eye(columns).reshape(-1, *self.in_shape)).reshape(columns, -1).T

    def __matmul__(self, other: Any) -> Any:
        return Composed(self, other) if isinstance(other, Operator) else self.forward(other)

    def __mul__(self, scalar: complex) -> "Operator":
        if not np.isscalar(scalar):
            return NotImplemented
        return self @ Diagonal(np.asarray(scalar).item(), self._get_signal_shape())

    __rmul__ = __mul__

    def _get_signal_shape(self) -> Shape:
        """Return the output shape that an inner operator of a composition must have."""
        return self.in_shape

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.in_shape} → {self.out_shape}, {self.dtype}>"


def _apply_batched(
    apply: Callable[[Array], Array], values: ArrayLike, in_shape: Shape, out_shape: Shape
) -> Array:
    array = np.asarray(values)
    batch_shape = array.shape[: max(array.ndim - len(in_shape), 0)]
    if array.shape[len(batch_shape) :] != in_shape:
        raise InputError(
            f"The operator takes arrays of shape {in_shape}, after any batch axes, "
            f"not {array.shape}."
        )
    array = array.astype(get_working_dtype(array.dtype), copy=False)
    return apply(array.reshape(math.prod(batch_shape), *in_shape)).reshape(*batch_shape, *out_shape)


class Adjoint(Operator):
    """``operator.H``."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.out_shape, operator.in_shape, operator.dtype)
        self.operator = operator

    def _forward(self, x: Array) -> Array:
        return self.operator.adjoint(x)

    def _adjoint(self, y: Array) -> Array:
        return self.operator.forward(y)


class Composed(Operator):
    """``outer @ inner``. The intermediate array is reshaped in C order if necessary."""

    def __init__(self, outer: Operator, inner: Operator) -> None:
        check_composable(outer.in_shape, inner)
        super().__init__(inner.in_shape, outer.out_shape, np.result_type(outer.dtype, inner.dtype))
        self.outer = outer
        self.inner = inner

    def _forward(self, x: Array) -> Array:
        return self.outer.forward(self.inner.forward(x).reshape(len(x), *self.outer.in_shape))

    def _adjoint(self, y: Array) -> Array:
        return self.inner.adjoint(self.outer.adjoint(y).reshape(len(y), *self.inner.out_shape))


def check_composable(expected_shape: Shape, inner: Operator) -> None:
    if math.prod(expected_shape) != inner.shape[0]:
        raise InputError(
            f"The operators do not compose: the right operand produces arrays of shape "
            f"{inner.out_shape}, and the left operand takes {expected_shape}."
        )


class Identity(Operator):
    """The identity, with an optional reshape.

    Parameters
    ----------
    shape
        The input shape.
    out_shape
        The output shape, by default `shape`.
    """

    def __init__(self, shape: int | Shape, out_shape: int | Shape | None = None) -> None:
        super().__init__(shape, shape if out_shape is None else out_shape, np.float32)

    def _forward(self, x: Array) -> Array:
        return x

    def _adjoint(self, y: Array) -> Array:
        return y


class Diagonal(Operator):
    """Elementwise multiplication by `weights`.

    Parameters
    ----------
    weights
        A scalar or an array. Axes that precede `shape` give one product for each index.
    shape
        The input shape, by default that of `weights`.
    """

    def __init__(self, weights: Any, shape: int | Shape | None = None) -> None:
        # A Python scalar is not converted, so that it does not widen the dtype of the input.
        self.weights = weights if type(weights) in (int, float, complex) else np.asarray(weights)
        in_shape = np.shape(weights) if shape is None else as_shape(shape)
        try:
            out_shape = np.broadcast_shapes(np.shape(weights), in_shape)
        except ValueError:
            out_shape = ()
        if not in_shape or out_shape[-len(in_shape) :] != in_shape:
            raise InputError(
                f"weights has shape {np.shape(weights)}, which does not broadcast to {in_shape}."
            )
        super().__init__(in_shape, out_shape, np.result_type(self.weights, np.float32))
        self._leading_axis_count = len(out_shape) - len(in_shape)

    def _forward(self, x: Array) -> Array:
        return x.reshape(len(x), *[1] * self._leading_axis_count, *self.in_shape) * self.weights

    def _adjoint(self, y: Array) -> Array:
        products = y * self.weights.conjugate()
        return (
            products.sum(tuple(range(1, 1 + self._leading_axis_count)))
            if self._leading_axis_count
            else products
        )


class Mask(Operator):
    """Selects the entries where `mask` is true, as a vector in C order.

    Parameters
    ----------
    mask
        A boolean array with the shape of the input.
    """

    def __init__(self, mask: ArrayLike) -> None:
        self.mask = validate_mask(mask)
        self.positions = np.flatnonzero(self.mask)
        super().__init__(self.mask.shape, len(self.positions), np.float32)

    def _forward(self, x: Array) -> Array:
        return x.reshape(len(x), self.mask.size).take(self.positions, axis=1)

    def _adjoint(self, y: Array) -> Array:
        x = np.zeros((len(y), self.mask.size), y.dtype)
        x[:, self.positions] = y
        return x


def validate_mask(values: ArrayLike) -> Array:
    mask = np.asarray(values)
    if not mask.ndim or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise InputError("A mask is an array of True and False (or 1 and 0), not of positions.")
    return mask.astype(bool, copy=False)


class FromFunctions(Operator):
    """An operator defined by a function and its adjoint.

    Parameters
    ----------
    forward, adjoint
        Functions of one array, without batch axes.
    in_shape, out_shape, dtype
        As for `Operator`.
    """

    def __init__(
        self,
        forward: Callable[[Array], Array],
        adjoint: Callable[[Array], Array],
        in_shape: int | Shape,
        out_shape: int | Shape,
        dtype: DTypeLike = float,
    ) -> None:
        super().__init__(in_shape, out_shape, dtype)
        self._forward_function = forward
        self._adjoint_function = adjoint

    def _forward(self, x: Array) -> Array:
        return np.array([self._forward_function(array) for array in x])

    def _adjoint(self, y: Array) -> Array:
        return np.array([self._adjoint_function(array) for array in y])
