"""The normalised measurement operator, and its properties that are cached for a whole batch."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from array_api_compat import array_namespace

from altmin.backends.devices import Device, DeviceArray, cast_array, get_dtype, to_host
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, compute_rms, draw_gaussian, iter_slices
from altmin.core.driver import CallCounter
from altmin.operators.base import Diagonal, Mask, Operator
from altmin.operators.fourier import CodedDiffraction
from altmin.operators.matrices import Matrix
from altmin.operators.supported import SupportedFourier
from altmin.solvers.phase.magnitudes import MagnitudeData, to_single_precision
from altmin.solvers.phase.preconditioning import (
    DenseBlock,
    DeviceDiffractionBlock,
    DiffractionBlock,
    PreconditionedOperator,
)

# The largest number of entries of an operator that is converted to a dense matrix.
MAX_DENSE_ENTRIES = 1 << 23
# The largest ``min(shape)`` of a matrix that is whitened by an SVD.
MAX_SVD_DIMENSION = 4096
# Sets the size of a dense row block, which is about twice this.
BLOCK_BYTES = 1 << 22
# The smallest number of values in a block of diffraction patterns.
MIN_BLOCK_ENTRIES = 1 << 15


class MeasurementOperator:
    """The operator ``A = unscaled / scale`` on flattened signals, one per row.

    The entries of A have unit mean square. `dtype` is that of the signals, and `batch_size` is
    their number. An operator with a `parent` shares its `scale` and `call_counter`.
    """

    def __init__(
        self,
        unscaled: Operator,
        dtype: np.dtype[Any],
        executor: ThreadExecutor,
        batch_size: int = 1,
        parent: "MeasurementOperator | None" = None,
        device: Device | None = None,
    ) -> None:
        self.unscaled = unscaled
        self.dtype = dtype
        self.executor = executor
        self.batch_size = batch_size
        self.device = device
        self.shape = unscaled.shape
        self.has_real_input = dtype.kind != "c"
        self.has_complex_output = not self.has_real_input or unscaled.dtype.kind == "c"
        self.has_conjugate_ambiguity = not self.has_real_input and unscaled.dtype.kind != "c"
        """Whether a signal and its conjugate have the same magnitudes."""
        self.matrix = unscaled.matrix if isinstance(unscaled, Matrix) else None
        self.call_counter: CallCounter = parent.call_counter if parent else CallCounter()
        self._column_norms = self._compute_column_norms()
        self.scale: float = (
            parent.scale if parent else compute_rms(self._column_norms) / self.shape[0] ** 0.5
        )

    def forward(self, x: Array) -> Array:
        self.call_counter.add()
        x = x.astype(np.result_type(x, self.dtype), copy=False) / self.scale
        return self.unscaled.forward(x.reshape(-1, *self.unscaled.in_shape)).reshape(len(x), -1)

    def adjoint(self, z: Array) -> Array:
        self.call_counter.add()
        x = self.unscaled.adjoint(z.reshape(-1, *self.unscaled.out_shape)).reshape(len(z), -1)
        return (x.real if self.has_real_input else x) / self.scale

    def count_parameters(self, entry_count: Any) -> Any:
        """Return the real degrees of freedom of `entry_count` entries, less the global phase."""
        return entry_count if self.has_real_input else np.maximum(2 * entry_count - 1, 0)

    def restrict_support(self, support: Array) -> "MeasurementOperator":
        """Return the operator on the entries where `support` is true."""
        if isinstance(self.unscaled, SupportedFourier):
            return self._derive_operator(self.unscaled.restrict_support(support))
        if self.matrix is None:
            return self._derive_operator(self.unscaled @ Mask(support).H)
        return self._derive_operator(Matrix(self.matrix[:, np.flatnonzero(support)]))

    @cached_property
    def row_balancing(self) -> "tuple[MeasurementOperator, Array] | None":
        """The row-weighted operator and its weights, or None if the row norms are similar."""
        if self.matrix is None:
            return None
        norms = _compute_norms(self.matrix, 1)
        median = np.median(norms[norms > 0])
        if norms.max() < 2 * median and np.mean(norms < median / 2) < 0.1:
            return None
        # The weights are capped at 10, because they amplify the noise too.
        weights = median / np.maximum(norms, median / 10)
        weights *= compute_rms(norms) / compute_rms(norms * weights)
        return self._derive_operator(Matrix(self.matrix * weights[:, None])), weights

    @cached_property
    def equilibrated(self) -> PreconditionedOperator:
        """The operator with unit-norm columns, which needs no factorisation."""
        inverse_norms = 1 / np.where(self._column_norms > 0, self._column_norms, np.inf)
        blocks: list[Operator]
        if self.matrix is not None:
            blocks = self._split_rows(_scale_columns(self.matrix, inverse_norms))
        elif isinstance(self.unscaled, CodedDiffraction):
            masks = self.unscaled.masks
            masks = _scale_columns(masks, inverse_norms.reshape(masks.shape[1:]))
            size = -(-MIN_BLOCK_ENTRIES // (self.shape[1] * self.batch_size))
            if self.device:
                blocks = [DeviceDiffractionBlock(masks, self.device)]
            else:
                blocks = [DiffractionBlock(masks[rows]) for rows in iter_slices(len(masks), size)]
        elif isinstance(self.unscaled, SupportedFourier):
            blocks = [self.unscaled]
            if self.device:
                mask = self.unscaled.mask
                blocks = [DeviceDiffractionBlock(mask[None], self.device) @ Mask(mask).H]
        else:
            blocks = [self.unscaled @ Diagonal(to_single_precision(inverse_norms))]
        scales = to_single_precision(self._column_norms / self.scale)
        return PreconditionedOperator(
            blocks, scales, self.has_real_input, self.executor, self.call_counter
        )

    @property
    def can_materialize(self) -> bool:
        """Whether A is dense, or has at most `MAX_DENSE_ENTRIES` entries."""
        is_dense = isinstance(self.matrix, np.ndarray | DeviceArray)
        return is_dense or math.prod(self.shape) <= MAX_DENSE_ENTRIES

    @cached_property
    def whitened(self) -> PreconditionedOperator:
        """The operator with orthonormal columns, or `equilibrated` if the SVD is too large."""
        B = self.equilibrated
        if B.is_orthonormal or not self.can_materialize or min(self.shape) > MAX_SVD_DIMENSION:
            return B
        device_array = self.matrix if isinstance(self.matrix, DeviceArray) else None
        A = device_array.array if device_array else self.unscaled.to_dense()
        m = self.shape[0]
        xp = array_namespace(A)
        is_stacked = B.real_dimension_ratio == 2
        A = cast_array(A, np.result_type(get_dtype(A), float)) / self.scale
        stacked = xp.concat([xp.real(A), xp.imag(A)]) if is_stacked else A
        U, s, V = _compute_thin_svd(stacked, float(np.finfo(self.dtype).eps))
        U = to_single_precision(U[:m, :] + 1j * U[m:, :] if is_stacked else U)
        blocks = self._split_rows(device_array.wrap_array(U) if device_array else U)
        s, V = to_host((to_single_precision(s), to_single_precision(V)))
        return PreconditionedOperator(
            blocks, s, self.has_real_input, self.executor, self.call_counter, V
        )

    @property
    def preconditioned(self) -> PreconditionedOperator:
        """`whitened` if it is already cached, otherwise `equilibrated`."""
        return vars(self).get("whitened") or self.equilibrated

    def compute_column_energies(self, weights: Array) -> Array:
        """Return ``weights @ |A|²``. Requires `can_materialize`."""
        if isinstance(self.matrix, DeviceArray):
            return self.matrix.compute_squared_norms(0, weights) / self.scale**2
        A = self.unscaled.to_dense()
        slices = iter_slices(len(A), max((1 << 16) // A.shape[1], 1))
        return np.sum([weights[rows] @ abs_squared(A[rows] / self.scale) for rows in slices], 0)

    @cached_property
    def has_twin_ambiguity(self) -> bool:
        """Whether a signal and its twin (reversed and conjugated) have the same magnitudes."""
        B = self.equilibrated
        x = draw_gaussian(np.random.default_rng(0), (1, self.shape[1]), B.dtype)
        y, twin_y = (abs(B.forward(B.to_search_coordinates(v))) for v in (x, x[:, ::-1].conj()))
        return x.size > 1 and bool(np.linalg.norm(y - twin_y) < 1e-4 * np.linalg.norm(y))

    @cached_property
    def constant_magnitudes(self) -> Array:
        """One row: the magnitudes of a signal of ones, in single precision."""
        B = self.equilibrated
        return np.abs(B.forward(B.to_search_coordinates(np.ones((1, self.shape[1]), B.dtype))))

    @cached_property
    def is_local(self) -> bool:
        """Whether the columns of A have a large fraction of zeros."""
        if isinstance(self.unscaled, CodedDiffraction):
            return bool(np.mean(self.unscaled.masks == 0) > 0.6)
        impulse = np.arange(self.shape[1]) == self._column_norms.argmax()
        column = np.abs(self.equilibrated.forward(to_single_precision(impulse[None])))
        return bool(np.mean(column <= 1e-6 * column.max()) > 1 / 3)

    @cached_property
    def row_labels(self) -> Array:
        """A label for each row of A: equal for proportional rows, and −1 for zero rows."""
        if self.shape[1] == 1:
            return np.arange(self.shape[0])
        signals = draw_gaussian(np.random.default_rng(0), (2, self.shape[1]), self.dtype)
        signals = signals.astype(np.result_type(signals, float))
        first, second = (np.abs(self.forward(x[None])[0]) for x in signals)
        is_nonzero = second > 1e-13 * second.max()
        ratios = np.where(is_nonzero, first, -1) / np.where(is_nonzero, first + second, 1)
        order = np.argsort(ratios)
        # The tolerance covers rounding error, and keeps collisions of unrelated rows rare.
        tol = min(300 * np.finfo(self.dtype).eps + 1e-11, 0.002 / len(ratios))
        labels = np.empty(len(ratios), int)
        labels[order] = np.cumsum(np.diff(ratios[order], prepend=-1) > tol) - 1
        return labels

    def count_distinct_measurements(self, data: MagnitudeData) -> Array:
        """Count each signal's valid measurements, excluding zero and duplicate rows of A."""
        labels = self.row_labels
        if data.valid_mask is None:
            return np.full(len(data), labels.max() + 1)
        return np.array(
            [np.count_nonzero(np.bincount(labels[mask] + 1)[1:]) for mask in data.valid_mask]
        )

    def _derive_operator(self, unscaled: Operator) -> "MeasurementOperator":
        return MeasurementOperator(
            unscaled, self.dtype, self.executor, self.batch_size, self, self.device
        )

    def _compute_column_norms(self) -> Array:
        A = self.unscaled
        if self.matrix is not None:
            return _compute_norms(self.matrix, 0)
        if isinstance(A, CodedDiffraction):
            return _compute_norms(A.masks.reshape(-1, self.shape[1]), 0)
        if isinstance(A, SupportedFourier):
            return np.ones(self.shape[1])
        # Rademacher probes give diag(AᴴA) if AᴴA is diagonal, and otherwise estimate its mean.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, self.shape[1]))
        products = A.adjoint(A.forward(signs.reshape(2, *A.in_shape))).reshape(2, -1)
        first, second = diagonals = products.real * signs
        if np.abs(first - second).max() <= 1e-5 * first.max():
            return np.sqrt(first * (first > 1e-12 * first.max()))
        return np.full(len(first), abs(diagonals.mean()) ** 0.5)

    def _split_rows(self, matrix: Any) -> list[Operator]:
        if sp.issparse(matrix) or isinstance(matrix, DeviceArray):
            return [Matrix(matrix)]
        count = min(2 * (matrix.nbytes // (4 * BLOCK_BYTES)), 64) if self.batch_size == 1 else 1
        block_size = -(-len(matrix) // max(count, 1))
        return [DenseBlock(matrix[rows]) for rows in iter_slices(len(matrix), block_size)]


def _compute_norms(matrix: Any, axis: int) -> Array:
    """Return the Euclidean norms along `axis` of a dense, sparse or device matrix."""
    if sp.issparse(matrix):
        return np.sqrt(abs(matrix).astype(float).power(2).sum(axis))
    if isinstance(matrix, DeviceArray):
        return np.sqrt(matrix.compute_squared_norms(axis))
    subscripts = "ij,ij->i" if axis else "ij,ij->j"
    components = (matrix.real, matrix.imag) if matrix.dtype.kind == "c" else (matrix,)
    return np.sqrt(sum(np.einsum(subscripts, M, M, dtype=float) for M in components))


def _scale_columns(matrix: Any, factors: Array) -> Any:
    """Return ``matrix * factors`` in single precision, with no dense double-precision copy."""
    dtype = np.complex64 if matrix.dtype.kind == "c" else np.float32
    if sp.issparse(matrix):
        return sp.csr_array(matrix * factors).astype(dtype)
    if isinstance(matrix, DeviceArray):
        return (matrix * factors).astype(dtype)
    return np.multiply(matrix, factors, out=np.empty(matrix.shape, dtype))


def _compute_thin_svd(A: Any, eps: float) -> tuple[Any, Any, Any]:
    """Return U, s and V of ``A = U diag(s) Vᴴ``, truncated to the numerical rank (array API)."""
    xp = array_namespace(A)
    adjoint = xp.conj(A).mT if xp.isdtype(A.dtype, "complex floating") else A.mT
    if A.shape[0] < A.shape[1]:
        V, s, U = _compute_thin_svd(adjoint, eps)
        return U, s, V
    eigenvalues, V = xp.linalg.eigh(adjoint @ A)
    if eigenvalues[0] > 1e-9 * eigenvalues[-1]:
        return A @ (V / xp.sqrt(eigenvalues)), xp.sqrt(eigenvalues), V
    U, s, Vh = xp.linalg.svd(A, full_matrices=False)
    rank = int(xp.count_nonzero(s > 30 * eps * s[0]))
    return U[:, :rank], s[:rank], xp.conj(Vh[:rank, :]).mT
