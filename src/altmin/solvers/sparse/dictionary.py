"""The m × n measurement matrix with unit-norm columns, as an array or as an operator.

The first axis of every vector indexes the signals of a batch.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, compute_rms, draw_gaussian, get_float_info, iter_slices
from altmin.core.driver import CallCounter
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.operators import Operator
from altmin.solvers.sparse.spectrum import DenseSpectrum, FlatSpectrum, LanczosSpectrum, Spectrum

# The largest n × n Gram matrix that is cached.
MAX_GRAM_ENTRIES = 1 << 25
# The size of the temporary arrays of one batched solve.
CHUNK_ENTRIES = 1 << 19
# A solve for fewer signals does not use the cached Gram matrix.
MIN_GRAM_SIGNALS = 16
# Below this value of signal_count * m * n, compilation costs more time than the kernel saves.
MIN_COMPILED_WORK = 2e9
# The ridge, in units of eps, that makes dependent columns solvable. Refinement removes its bias.
RIDGE = 16
# The number of Gaussian probes that estimate the column norms of an operator.
NORM_PROBE_COUNT = 24
# The iteration limit of one matrix-free solve.
MAX_CG_ITERATIONS = 200


def cache_with_lock[Value](compute: Callable[[Any], Value]) -> Callable[[Any], Value]:
    """Decorate a `Dictionary` method so that it runs once, even under concurrent calls."""
    name = compute.__name__

    @wraps(compute)
    def get_cached(self: "Dictionary") -> Value:
        if name not in self.cache:
            with self.lock:
                if name not in self.cache:
                    self.cache[name] = compute(self)
        return self.cache[name]

    return get_cached


class Dictionary(ABC):
    """``A / scales``, where `scales` holds the column norms and `is_zero_column` masks zeros."""

    def __init__(
        self, row_count: int, column_norms: Array, is_zero_column: Array, dtype: DTypeLike
    ) -> None:
        self.shape = row_count, len(column_norms)
        self.dtype = np.dtype(dtype)
        self.is_zero_column = is_zero_column
        self.scales = np.where(is_zero_column, column_norms.max() or 1.0, column_norms)
        float_info = get_float_info(self.dtype)
        self.inverse_scales = (~is_zero_column / self.scales).astype(float_info.dtype)
        self.eps = float(float_info.eps)
        self.is_single_precision = self.eps > 1e-10
        self.call_counter = CallCounter()
        self.cache: dict[str, Any] = {}
        self.lock = threading.RLock()

    def forward(self, x: Array) -> Array:
        self.call_counter.add(len(x))
        return self._forward(x * self.inverse_scales)

    def adjoint(self, y: Array) -> Array:
        self.call_counter.add(len(y))
        return self._adjoint(y) * self.inverse_scales

    @abstractmethod
    def _forward(self, x: Array) -> Array: ...

    @abstractmethod
    def _adjoint(self, y: Array) -> Array: ...

    @abstractmethod
    def get_columns(self, indices: Array) -> Array:
        """Return the columns at `indices`, with shape ``(*indices.shape, m)``."""

    @abstractmethod
    def solve_normal_equations(self, support: Array, rhs: Array) -> Array:
        """Return the x that is zero outside the mask `support`, with ``A.H @ A @ x = rhs`` on it.

        For ``rhs = A.H @ residual``, x is the least-squares update.
        """

    @abstractmethod
    def get_spectrum(self) -> Spectrum:
        """Return the spectrum of ``A @ A.H``."""

    @abstractmethod
    def _convert_dtype(self, dtype: DTypeLike) -> "Dictionary": ...

    @cache_with_lock
    def to_single_precision(self) -> "Dictionary":
        """Return this dictionary in single precision, which suffices to identify a support."""
        dtype = np.complex64 if self.dtype.kind == "c" else np.float32
        if self.dtype == dtype:
            return self
        converted = self._convert_dtype(dtype)
        converted.call_counter = self.call_counter
        return converted

    def get_lowest_precision(self) -> "Dictionary":
        """Return the single-precision copy if it is cached, and otherwise this dictionary."""
        return self.cache.get(self.to_single_precision.__name__, self)


class DenseDictionary(Dictionary):
    """A dictionary stored as `array`. `signal_count` determines which products are cached."""

    def __init__(self, array: Array, column_norms: Array, signal_count: int) -> None:
        median_norm = np.median(column_norms[column_norms > 0]) if column_norms.any() else 0
        is_zero_column = column_norms <= 8 * get_float_info(array.dtype).eps * median_norm
        super().__init__(len(array), column_norms, is_zero_column, array.dtype)
        self.array = array
        self.signal_count = signal_count
        m, n = self.shape
        self.can_cache_gram = n * n <= MAX_GRAM_ENTRIES and signal_count * m * m > 12 * n * n

    def _forward(self, x: Array) -> Array:
        return x @ self.array.T

    def _adjoint(self, y: Array) -> Array:
        return (y.conj() @ self.array).conj()

    def _convert_dtype(self, dtype: DTypeLike) -> "DenseDictionary":
        return DenseDictionary(self.to_dense(dtype), 1.0 * ~self.is_zero_column, self.signal_count)

    def to_dense(self, dtype: DTypeLike) -> Array:
        """Return a new array of `dtype` with unit-norm columns."""
        out = np.empty_like(self.array, dtype)
        return np.multiply(self.array, self.inverse_scales, out=out, casting="same_kind")

    @cache_with_lock
    def get_transpose(self) -> Array:
        """Return the unit-norm columns as the rows of a contiguous array."""
        return np.ascontiguousarray(self.to_dense(self.dtype).T)

    @cache_with_lock
    def get_gram(self) -> Array:
        """Return ``A.H @ A``."""
        transpose = self.get_transpose()
        return transpose.conj() @ transpose.T

    @cache_with_lock
    def get_spectrum(self) -> DenseSpectrum:
        return DenseSpectrum(self.to_dense(np.result_type(self.dtype, float)))

    def get_columns(self, indices: Array) -> Array:
        if self.signal_count > 8 and (
            self.is_single_precision or indices.size > self.shape[1] // 4
        ):
            return self.get_transpose()[indices]
        return self.array.T[indices] * self.inverse_scales[indices][..., None]

    def solve_normal_equations(self, support: Array, rhs: Array) -> Array:
        m, n = self.shape
        x = np.zeros(rhs.shape, rhs.dtype)
        use_gram = self.can_cache_gram and len(x) >= MIN_GRAM_SIGNALS
        if use_gram and self.signal_count * m * n >= MIN_COMPILED_WORK:
            from altmin.solvers.sparse.kernels_numba import solve_supports

            solve_supports(self.get_gram(), support, np.array(rhs, order="C"), RIDGE * self.eps, x)
            return x
        # Pad all supports to the largest size, so that one LAPACK call solves a chunk.
        flat_indices = np.flatnonzero(support)
        support_sizes = np.bincount(flat_indices // n, minlength=len(support))
        is_valid = np.arange(support_sizes.max()) < support_sizes[:, None]
        indices = np.zeros(is_valid.shape, np.intp)
        indices[is_valid] = flat_indices % n
        values = np.zeros(is_valid.shape, rhs.dtype)
        values[is_valid] = rhs.take(flat_indices)
        width = max(is_valid.shape[1], 1)
        entries_per_signal = width * (width if use_gram else m)
        for chunk in iter_slices(len(x), max(CHUNK_ENTRIES // entries_per_signal, 1)):
            values[chunk] = self._solve_padded(
                indices[chunk], is_valid[chunk], values[chunk], use_gram
            )
        x.put(flat_indices, values[is_valid])
        return x

    def _solve_padded(self, indices: Array, is_valid: Array, rhs: Array, use_gram: bool) -> Array:
        if use_gram:
            gram = self.get_gram().take(indices[:, :, None] * self.shape[1] + indices[:, None, :])
        else:
            columns = self.get_columns(indices)
            gram = columns.conj() @ columns.mT
        if not is_valid.all():
            gram *= is_valid[:, :, None] & is_valid[:, None, :]
        np.einsum("bii->bi", gram)[...] += RIDGE * self.eps
        return np.linalg.solve(gram, rhs[..., None])[..., 0]


class MatrixFreeDictionary(Dictionary):
    """A dictionary that only applies `operator`.

    If `is_tight`, all columns have one scale, so that the normalized frame is still tight.
    """

    def __init__(
        self,
        operator: Operator,
        column_norms: Array,
        is_zero_column: Array,
        is_tight: bool,
        dtype: DTypeLike,
    ) -> None:
        super().__init__(operator.shape[0], column_norms, is_zero_column, dtype)
        self.operator = operator
        self.is_tight = is_tight

    @classmethod
    def from_operator(
        cls, operator: Operator, is_tight: bool, dtype: np.dtype[Any]
    ) -> "MatrixFreeDictionary":
        """Build a dictionary, estimating ``‖a‖²`` as the mean of ``|a.H @ z|²`` for Gaussian z."""
        rng = np.random.default_rng(0)
        m, n = operator.shape
        squared_norms = np.zeros(n)
        probe_count = 2 if is_tight else NORM_PROBE_COUNT
        for _ in range(probe_count):
            probe = draw_gaussian(rng, operator.out_shape, dtype)
            probe *= m**0.5 / np.linalg.norm(probe)
            squared_norms += (
                np.abs(operator.adjoint(probe), dtype=float).reshape(-1) ** 2 / probe_count
            )
        mean = squared_norms.mean()
        is_zero_column = squared_norms <= (8 * get_float_info(dtype).eps) ** 2 * mean
        # Norms that differ only by their sampling error are set equal.
        if is_tight or squared_norms.std() < 1.3 * (2 / probe_count) ** 0.5 * mean:
            squared_norms[:] = mean
        return cls(operator, np.sqrt(squared_norms), is_zero_column, is_tight, dtype)

    def _forward(self, x: Array) -> Array:
        y = self.operator.forward(x.reshape(len(x), *self.operator.in_shape))
        return y.reshape(len(x), -1).astype(self.dtype, copy=False)

    def _adjoint(self, y: Array) -> Array:
        x = self.operator.adjoint(y.reshape(len(y), *self.operator.out_shape))
        return x.reshape(len(y), -1).astype(self.dtype, copy=False)

    def get_columns(self, indices: Array) -> Array:
        return self.forward((indices[:, None] == np.arange(self.shape[1])).astype(self.dtype))

    def _convert_dtype(self, dtype: DTypeLike) -> "MatrixFreeDictionary":
        return MatrixFreeDictionary(
            self.operator, self.scales, self.is_zero_column, self.is_tight, dtype
        )

    @cache_with_lock
    def get_spectrum(self) -> Spectrum:
        m, n = self.shape
        if self.is_tight:
            return FlatSpectrum(m, n / m)
        return LanczosSpectrum(lambda y: self.forward(self.adjoint(y)), m, self.dtype)

    def solve_normal_equations(self, support: Array, rhs: Array) -> Array:
        def apply_gram(x: Array) -> Array:
            return self.adjoint(self.forward(x)) * support + RIDGE * self.eps * x

        return solve_cg(apply_gram, rhs * support, tol=self.eps**0.4, max_iter=MAX_CG_ITERATIONS)


def is_tight_frame(operator: Operator, dtype: np.dtype[Any]) -> bool:
    """Test on one random vector whether ``A @ A.H`` is a multiple of the identity."""
    probe = draw_gaussian(np.random.default_rng(0), operator.out_shape, dtype)
    backprojection = operator.adjoint(probe)
    if not (scale := compute_rms(backprojection)):
        return False
    image = operator.forward(backprojection / scale)
    return compute_rms(image / compute_rms(image) - probe / compute_rms(probe)) < 1e-4


def compute_squared_norms(x: Array) -> Array:
    """Return the squared ℓ2 norm of each row."""
    return np.vecdot(x, x).real


def compute_norms(x: Array) -> Array:
    """Return the ℓ2 norm of each row."""
    return np.sqrt(compute_squared_norms(x))
