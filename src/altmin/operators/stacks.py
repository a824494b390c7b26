"""One operator for each signal."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.validation import convert_array
from altmin.operators.base import Operator, Shape, as_shape, check_composable, validate_mask
from altmin.operators.fourier import CodedDiffraction, Fourier
from altmin.operators.matrices import as_operator


class Stack(Operator):
    """``y[k] = A[k] @ x[k]``: from (q, *signal_shape) to (q, m).

    ``stack @ operator`` applies one operator to every signal first. A subclass defines `project`
    and `back_project`.

    Parameters
    ----------
    signal_shape
        The shape of one signal.
    counts
        The number of measurements of each signal. Zeros pad each row of y to the largest count.
    dtype
        As for `Operator`.
    """

    def __init__(self, signal_shape: int | Shape, counts: ArrayLike, dtype: DTypeLike) -> None:
        self.signal_shape = as_shape(signal_shape)
        self.signal_size = math.prod(self.signal_shape)
        self.counts = np.asarray(counts)
        q = len(self.counts)
        if not q or not self.signal_size or not self.counts.any():
            raise InputError("A is empty: it has no signal, no entry or no measurement.")
        super().__init__((q, *self.signal_shape), (q, self.counts.max()), dtype)

    def __len__(self) -> int:
        return len(self.counts)

    def width(self, part: slice) -> int:
        """Return the largest measurement count of the signals in `part`."""
        return int(self.counts[part].max())

    @abstractmethod
    def project(self, basis: Array, part: slice) -> Array:
        """Return ``A[k] @ basis`` in `part`: (signals, `width`, r) from (`signal_size`, r)."""

    @abstractmethod
    def back_project(self, weights: Array, part: slice) -> Array:
        """Apply the adjoint of `project`: the sum of ``A[k].H @ weights[k]`` over `part`."""

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Operator) and other.out_shape != self.in_shape:
            return ComposedStack(self, other)
        return super().__matmul__(other)

    def _get_signal_shape(self) -> Shape:
        return self.signal_shape

    def _forward(self, x: Array) -> Array:
        y = np.zeros((len(x), *self.out_shape), np.result_type(x, self.dtype))
        for k, count in enumerate(self.counts):
            signals = x[:, k].reshape(len(x), self.signal_size)
            y[:, k, :count] = self.project(signals.T, slice(k, k + 1))[0].T
        return y

    def _adjoint(self, y: Array) -> Array:
        x = np.empty((len(y), len(self), self.signal_size), np.result_type(y, self.dtype))
        for k, count in enumerate(self.counts):
            x[:, k] = self.back_project(y[:, k, :count].T[None], slice(k, k + 1)).T
        return x


class ComposedStack(Stack):
    """``A[k] @ shared``. Solvers apply `shared` to their few basis vectors, not to each signal."""

    def __init__(self, stack: Stack, shared: Operator) -> None:
        check_composable(stack.signal_shape, shared)
        super().__init__(shared.in_shape, stack.counts, np.result_type(stack.dtype, shared.dtype))
        self.stack: Stack = stack
        self.shared: Operator = shared
        if isinstance(stack, ComposedStack):
            self.stack, self.shared = stack.stack, stack.shared @ shared

    def apply_shared(self, basis: Array) -> Array:
        """Apply `shared` to each column of `basis`."""
        columns = self.shared.forward(basis.T.reshape(-1, *self.shared.in_shape))
        return columns.reshape(-1, self.stack.signal_size).T

    def apply_shared_adjoint(self, columns: Array) -> Array:
        """Apply the adjoint of `apply_shared`."""
        basis = self.shared.adjoint(columns.T.reshape(-1, *self.shared.out_shape))
        return basis.reshape(-1, self.signal_size).T

    def project(self, basis: Array, part: slice) -> Array:
        return self.stack.project(self.apply_shared(basis), part)

    def back_project(self, weights: Array, part: slice) -> Array:
        return self.apply_shared_adjoint(self.stack.back_project(weights, part))


class SampleStack(Stack):
    """The entries of signal k where `masks[k]` is true, in C order.

    Parameters
    ----------
    masks
        A boolean array of shape (signals, *signal).
    """

    def __init__(self, masks: ArrayLike) -> None:
        self.masks = masks = validate_mask(masks)
        if masks.ndim < 2:
            raise InputError(f"Expected masks of shape (signals, *signal), not {masks.shape}.")
        flat_masks = masks.reshape(len(masks), -1)
        super().__init__(masks.shape[1:], flat_masks.sum(1), np.float32)
        # Padded entries have the index `signal_size`, one past the last entry.
        self.positions = np.full(self.out_shape, self.signal_size)
        self.positions[np.arange(self.out_shape[1]) < self.counts[:, None]] = np.nonzero(
            flat_masks
        )[1]

    def project(self, basis: Array, part: slice) -> Array:
        positions = self.positions[part, : self.width(part)]
        rows = basis.take(positions, axis=0, mode="clip")
        rows[positions == self.signal_size] = 0
        return rows

    def back_project(self, weights: Array, part: slice) -> Array:
        positions = self.positions[part, : weights.shape[1]].reshape(-1)
        ones = np.ones(len(positions), np.float32)
        indptr = np.arange(len(positions) + 1)
        scatter = sp.csc_array((ones, positions, indptr), (self.signal_size + 1, len(positions)))
        return (scatter @ weights.reshape(len(positions), weights.shape[2]))[:-1]


class MaskedFourierStack(ComposedStack):
    """The Fourier coefficients of signal k where `masks[k]` is true, in C order.

    Parameters
    ----------
    masks
        A boolean array of shape (signals, *signal).
    centred
        Use ``fftshift(fftn(ifftshift(x)))``, the layout of k-space.
    """

    def __init__(self, masks: ArrayLike, *, centred: bool = True) -> None:
        samples = SampleStack(masks)
        super().__init__(samples, Fourier(samples.signal_shape, centred=centred))


class OperatorStack(Stack):
    """A stack of arbitrary operators. Each output is flattened in C order.

    Parameters
    ----------
    operators
        For each signal, anything that `as_operator` accepts.
    shape
        The shape of one signal. By default it comes from the first operator.
    """

    def __init__(self, operators: Sequence[Any], shape: int | Shape | None = None) -> None:
        self.operators = [as_operator(operator, shape) for operator in operators]
        check_same_size([operator.shape[1] for operator in self.operators])
        dtype = np.result_type(*{operator.dtype for operator in self.operators})
        counts = [operator.shape[0] for operator in self.operators]
        super().__init__(self.operators[0].in_shape, counts, dtype)

    def project(self, basis: Array, part: slice) -> Array:
        operators = self.operators[part]
        rank = basis.shape[1]
        W = np.zeros((len(operators), self.width(part), rank), np.result_type(basis, self.dtype))
        columns = np.ascontiguousarray(basis.T)
        for rows, A in zip(W, operators, strict=True):
            rows[: A.shape[0]] = (
                A.forward(columns.reshape(rank, *A.in_shape)).reshape(rank, A.shape[0]).T
            )
        return W

    def back_project(self, weights: Array, part: slice) -> Array:
        rank = weights.shape[2]
        total = np.zeros((rank, self.signal_size), np.result_type(weights, self.dtype))
        for rows, A in zip(weights, self.operators[part], strict=True):
            total += A.adjoint(rows[: A.shape[0]].T.reshape(rank, *A.out_shape)).reshape(
                total.shape
            )
        return total.T


class CodedDiffractionStack(OperatorStack):
    """Coded diffraction with different masks for each signal.

    Parameters
    ----------
    masks
        An array of shape (signals, masks per signal, *signal).
    """

    def __init__(self, masks: ArrayLike) -> None:
        super().__init__(
            [CodedDiffraction(signal_masks) for signal_masks in convert_array(masks, "masks")]
        )


def check_same_size(sizes: Sequence[int]) -> None:
    if not sizes:
        raise InputError("A is empty: it needs one matrix or operator for each signal.")
    for k, size in enumerate(sizes):
        if size != sizes[0]:
            raise InputError(
                f"A[{k}] acts on signals of {size} entries, but A[0] on {sizes[0]}. "
                "Each A[k] needs one row for each measurement and one column for each entry."
            )
