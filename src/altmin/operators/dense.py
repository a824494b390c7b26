"""Stacks of dense matrices, stored in memory, streamed from disk or regenerated from a seed."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike

from altmin.backends.devices import DeviceArray, to_host, wrap_device_array
from altmin.core.arrays import Array, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.validation import check_count, convert_array
from altmin.operators.base import Operator, Shape
from altmin.operators.matrices import as_operator, is_linear_operator, validate_input_shape
from altmin.operators.stacks import (
    ComposedStack,
    OperatorStack,
    SampleStack,
    Stack,
    check_same_size,
)

# A chunk of this many entries stays in a core's cache between two products.
CHUNK_ENTRIES = 1 << 17


class MatrixStack(Stack):
    """A stack that provides its matrices explicitly, in chunks. A subclass defines `matrices`."""

    @abstractmethod
    def matrices(self, part: slice) -> Array:
        """Return the matrices in `part`, zero-padded to (signals, `width`, `signal_size`)."""

    def pieces(self, part: slice) -> Iterator[slice]:
        """Yield slices that cover `part`, each small enough to load at once."""
        start, stop, _ = part.indices(len(self))
        chunk_size = max(CHUNK_ENTRIES // (max(self.width(part), 1) * self.signal_size), 1)
        return (slice(k, min(k + chunk_size, stop)) for k in range(start, stop, chunk_size))

    def project(self, basis: Array, part: slice) -> Array:
        start, stop, _ = part.indices(len(self))
        shape = stop - start, self.width(part), basis.shape[1]
        W = np.zeros(shape, np.result_type(basis, self.dtype))
        for chunk in self.pieces(part):
            A = self.matrices(chunk)
            rows = W[chunk.start - start : chunk.stop - start, : A.shape[1]]
            rows[...] = (A.reshape(-1, self.signal_size) @ basis).reshape(rows.shape)
        return W

    def back_project(self, weights: Array, part: slice) -> Array:
        start = part.indices(len(self))[0]
        rank = weights.shape[2]
        total = np.zeros((rank, self.signal_size), np.result_type(weights, self.dtype))
        for chunk in self.pieces(part):
            A = self.matrices(chunk)
            rows = weights[chunk.start - start : chunk.stop - start, : A.shape[1]]
            flat = A.reshape(-1, self.signal_size)
            total += rows.reshape(len(flat), rank).T.conj() @ flat
        return total.T.conj()


class DenseStack(MatrixStack):
    """A stack stored as one array. It is never copied, so it may be memory-mapped.

    Parameters
    ----------
    array
        The matrices, with shape (q, m, *signal).
    shape
        The shape of one signal, by default ``array.shape[2:]``.
    """

    def __init__(self, array: ArrayLike, shape: int | Shape | None = None) -> None:
        self.array = A = convert_array(array, "A", lazy=True)
        if A.ndim < 3:
            raise InputError(f"Expected A of shape (signals, measurements, n), not {A.shape}.")
        signal_shape = (
            A.shape[2:] if shape is None else validate_input_shape(math.prod(A.shape[2:]), shape)
        )
        super().__init__(signal_shape, np.full(len(A), A.shape[1]), A.dtype)

    def matrices(self, part: slice) -> Array:
        A = np.asarray(self.array[part])
        return A.reshape(*A.shape[:2], self.signal_size)


class DeviceStack(DenseStack):
    """A dense stack on an accelerator. The `*_on_device` methods return device arrays."""

    def __init__(self, array: DeviceArray, shape: int | Shape | None = None) -> None:
        super().__init__(array, shape)
        self.device = array.device
        self.rows = array.reshape(-1, self.signal_size)

    def project(self, basis: Array, part: slice) -> Array:
        return to_host(self.project_on_device(basis, part))

    def back_project(self, weights: Array, part: slice) -> Array:
        return to_host(self.back_project_on_device(self.device.put(weights), part))

    def project_on_device(self, basis: Array, part: slice) -> Any:
        shape = len(range(len(self))[part]), self.out_shape[1], basis.shape[1]
        return self.device.xp.reshape(self.get_rows(part).matmul_on_device(basis), shape)

    def back_project_on_device(self, weights: Any, part: slice) -> Any:
        xp = self.device.xp
        rows = self.get_rows(part)
        # Conjugating the weights twice avoids a copy of the matrices.
        return xp.conj(
            rows.T.matmul_on_device(xp.conj(xp.reshape(weights, (len(rows), weights.shape[2]))))
        )

    def get_rows(self, part: slice) -> DeviceArray:
        """Return the matrices in `part`, stacked vertically."""
        start, stop, _ = part.indices(len(self))
        return self.rows[start * self.out_shape[1] : stop * self.out_shape[1]]


class RaggedStack(MatrixStack):
    """A stack of matrices with different numbers of rows.

    Parameters
    ----------
    arrays
        One array of shape (measurements, *signal) for each signal.
    shape
        The shape of one signal, by default ``arrays[0].shape[1:]``.
    """

    def __init__(self, arrays: Sequence[ArrayLike], shape: int | Shape | None = None) -> None:
        self.arrays = [convert_array(A, f"A[{k}]") for k, A in enumerate(arrays)]
        for k, A in enumerate(self.arrays):
            if A.ndim < 2:
                raise InputError(f"Expected A[{k}] of shape (measurements, n), not {A.shape}.")
        sizes = [math.prod(A.shape[1:]) for A in self.arrays]
        check_same_size(sizes)
        signal_shape = (
            self.arrays[0].shape[1:] if shape is None else validate_input_shape(sizes[0], shape)
        )
        dtype = np.result_type(*{A.dtype for A in self.arrays})
        super().__init__(signal_shape, [len(A) for A in self.arrays], dtype)

    def matrices(self, part: slice) -> Array:
        arrays = self.arrays[part]
        padded = np.empty((len(arrays), self.width(part), self.signal_size), self.dtype)
        for rows, A in zip(padded, arrays, strict=True):
            rows[: len(A)] = A.reshape(len(A), self.signal_size)
            rows[len(A) :] = 0
        return padded


class GaussianStack(MatrixStack):
    """Standard normal matrices, regenerated from `seed` at each use.

    Parameters
    ----------
    shape
        (q, m, n), for q matrices of size m × n.
    seed
        A non-negative integer.
    dtype
        The real or complex dtype of the entries.
    """

    def __init__(self, shape: Shape, *, seed: int = 0, dtype: DTypeLike = float) -> None:
        if len(shape) < 3:
            raise InputError(f"Expected a shape (signals, measurements, n), not {shape}.")
        for length in shape:
            check_count("Each dimension of shape", length)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a non-negative integer, not {seed!r}.")
        super().__init__(shape[2:], np.full(shape[0], shape[1]), dtype)
        self.seed = seed

    def matrices(self, part: slice) -> Array:
        indices = range(len(self))[part]
        shape = self.out_shape[1], self.signal_size
        A = np.empty((len(indices), *shape), self.dtype)
        for rows, k in zip(A, indices, strict=True):
            rows[...] = draw_gaussian(np.random.default_rng([self.seed, k]), shape, self.dtype)
        return A


def as_stack(A: Any, count: int = 1, shape: int | Shape | None = None) -> Stack:
    """Convert `A` to a `Stack`, without a copy.

    Parameters
    ----------
    A
        A `Stack`, an array of shape (q, m, *signal), a list of matrices or operators, or one matrix
        or operator.
    count
        The number of signals that share `A`, if it is one matrix or operator.
    shape
        The shape of one signal. By default it comes from `A`.

    Returns
    -------
    Stack
        One operator for each signal.
    """
    if isinstance(A, Stack):
        return A
    A = wrap_device_array(A)
    if isinstance(A, list | tuple):
        if any(map(_is_operator, A)):
            return OperatorStack(A, shape)
        if not A or np.ndim(A[0]) > 1:
            return RaggedStack(A, shape)
    if not _is_operator(A) and (A := convert_array(A, "A", lazy=True)).ndim != 2:
        return (DeviceStack if isinstance(A, DeviceArray) else DenseStack)(A, shape)
    shared_operator = as_operator(A, shape)
    return ComposedStack(
        SampleStack(np.ones((count, *shared_operator.out_shape), bool)), shared_operator
    )


def _is_operator(A: Any) -> bool:
    return isinstance(A, Operator) or sp.issparse(A) or is_linear_operator(A)
