"""Conversion between the user's system and the normalized system that methods solve."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import (
    Array,
    abs_squared,
    compute_rms,
    draw_gaussian,
    get_float_info,
    get_working_dtype,
)
from altmin.core.errors import InputError
from altmin.operators import DCT, Identity, Mask, Matrix, Operator, Wavelets
from altmin.operators.base import Shape
from altmin.solvers.sparse.dictionary import (
    DenseDictionary,
    Dictionary,
    MatrixFreeDictionary,
    is_tight_frame,
)
from altmin.solvers.sparse.validation import LinearSystem

# An operator is converted to a dense matrix up to this many entries, for a tight frame
# (whose matrix-free solves are cheap) and for any other operator.
MAX_TIGHT_DENSE_ENTRIES = 1 << 20
MAX_DENSE_ENTRIES = 1 << 24
# The number of classes into which `weights` are quantized. Each class has its own prior.
WEIGHT_CLASS_COUNT = 6


class RealImagOperator(Operator):
    """``[A.real; A.imag]``: a complex operator restricted to real signals."""

    def __init__(self, operator: Operator) -> None:
        real_dtype = get_float_info(operator.dtype).dtype
        super().__init__(operator.in_shape, 2 * operator.shape[0], real_dtype)
        self.operator = operator

    def _forward(self, x: Array) -> Array:
        if x.dtype.kind == "c":
            return self._forward(x.real) + 1j * self._forward(x.imag)
        return _stack_real_imag(self.operator.forward(x).reshape(len(x), -1))

    def _adjoint(self, y: Array) -> Array:
        if y.dtype.kind == "c":
            return self._adjoint(y.real) + 1j * self._adjoint(y.imag)
        return self.operator.adjoint(_merge_real_imag(y).reshape(-1, *self.operator.out_shape)).real


class ErrorAugmentedOperator(Operator):
    """``[A, error_scale * I]``, with one extra column for the gross error of each measurement."""

    def __init__(self, operator: Operator, error_scale: float) -> None:
        super().__init__(sum(operator.shape), operator.shape[0], operator.dtype)
        self.operator = operator
        self.error_scale = error_scale

    def _forward(self, x: Array) -> Array:
        signal, errors = np.split(x, [self.operator.shape[1]], axis=1)
        y = self.operator.forward(signal.reshape(-1, *self.operator.in_shape))
        return y.reshape(len(x), -1) + self.error_scale * errors

    def _adjoint(self, y: Array) -> Array:
        signal = self.operator.adjoint(y.reshape(-1, *self.operator.out_shape))
        return np.hstack([signal.reshape(len(y), -1), self.error_scale * y])


def _stack_real_imag(y: Array) -> Array:
    return np.hstack([y.real, y.imag])


def _merge_real_imag(y: Array) -> Array:
    real_part, imag_part = np.split(y, 2, axis=1)
    return real_part + 1j * imag_part


class ReducedSystem(NamedTuple):
    """A system without its unused measurements, and in real arithmetic if the signal is real."""

    A: Operator
    y: Array
    is_used: Array | None
    rows_per_measurement: int
    """2 if complex measurements were split into real and imaginary parts, and otherwise 1."""

    @classmethod
    def from_system(cls, system: LinearSystem, real: bool) -> "ReducedSystem":
        A, y, is_used, _ = system
        if is_used is not None:
            y = y[:, is_used]
            A = (
                Matrix(A.matrix[is_used], A.in_shape)
                if isinstance(A, Matrix)
                else Mask(is_used) @ A
            )
        if real and A.dtype.kind == "c":
            return cls(RealImagOperator(A), _stack_real_imag(y), is_used, 2)
        return cls(A, y.real if real else y, is_used, 1)

    def scale_noise(self, noise: float | None) -> float | None:
        """Convert the noise standard deviation of a measurement to that of a row."""
        return noise and noise / self.rows_per_measurement**0.5

    def restore_layout(self, values: Array, y_shape: Shape) -> Array:
        """Arrange one value per row like the user's y, with zeros for unused measurements."""
        if self.rows_per_measurement == 2:
            values = _merge_real_imag(values)
        if self.is_used is None:
            return values.reshape(y_shape)
        all_values = np.zeros((len(values), len(self.is_used)), values.dtype)
        all_values[:, self.is_used] = values
        return all_values.reshape(y_shape)


@dataclass(frozen=True, eq=False)
class SignalScaling:
    """Converts between a method's x, the coefficients in `basis`, and the user's signal."""

    basis: Operator
    dictionary: Dictionary
    y_norms: Array
    error_scale: float
    """The norm of a gross-error column before normalization."""
    batch_shape: Shape
    is_real: bool
    clips_signal: bool

    def to_coefficients(self, x: Array) -> Array:
        n = self.basis.shape[1]
        inverse_scales = self.dictionary.inverse_scales
        coefficients = x[:, :n] * self.y_norms[:, None].astype(inverse_scales.dtype)
        coefficients *= inverse_scales[:n]
        return self.reshape_coefficients(coefficients)

    def reshape_coefficients(self, values: Array) -> Array:
        """Drop the gross-error columns, and reshape like the user's coefficients."""
        return values[:, : self.basis.shape[1]].reshape(*self.batch_shape, *self.basis.in_shape)

    def synthesize_signal(self, coefficients: Array) -> Array:
        signal = self.basis.forward(coefficients).astype(self.dictionary.dtype, copy=False)
        if self.is_real:
            signal = signal.real
        return np.maximum(signal, 0) if self.clips_signal else signal

    def to_user_units(self, x: Array) -> Array:
        return self.synthesize_signal(self.to_coefficients(x))

    def to_internal_units(self, signal: Array) -> Array:
        coefficients = self.basis.adjoint(signal).reshape(len(self.y_norms), -1)
        x = (
            pad_error_columns(coefficients, self.dictionary, 0)
            * self.dictionary.scales
            / self.y_norms[:, None]
        )
        return x if self.dictionary.dtype.kind == "c" else x.real

    def to_gross_errors(self, x: Array) -> Array:
        n = self.basis.shape[1]
        inverse_scales = self.dictionary.inverse_scales
        y_norms = self.y_norms[:, None].astype(inverse_scales.dtype)
        return x[:, n:] * y_norms * (self.error_scale * inverse_scales[n:])

    def changes_signal(self, perturbations: Array) -> Array:
        """Mask the `perturbations` of x that are not in the null space of a redundant basis."""
        n = self.basis.shape[1]
        coefficients = perturbations[:, :n] / self.dictionary.scales[:n]
        changes = self.basis.forward(coefficients.reshape(-1, *self.basis.in_shape))
        # The same values on other atoms give the size of a typical change.
        shifted = np.roll(coefficients, 1 + n // 3, 1)
        baselines = self.basis.forward(shifted.reshape(-1, *self.basis.in_shape))
        pairs = zip(changes, baselines, strict=True)
        return np.array(
            [compute_rms(change) >= 1e-4 * compute_rms(baseline) for change, baseline in pairs]
        )


def pad_error_columns(values: Array, dictionary: Dictionary, fill_value: float) -> Array:
    """Extend the last axis of `values` to all the columns of `dictionary`."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, dictionary.shape[1] - values.shape[-1])]
    return np.pad(values, padding, constant_values=fill_value)


def normalize_rows(y: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return `y` with unit-norm rows in `dtype`, and the divisors. A zero row has divisor 1."""
    y = y.astype(np.result_type(dtype, float))
    # Dividing by the maximum first prevents overflow and underflow.
    maxima = np.abs(y).max(1)
    maxima[maxima == 0] = 1
    y /= maxima[:, None]
    norms = np.maximum(np.linalg.norm(y, axis=1), 1)
    return (y / norms[:, None]).astype(dtype, copy=False), maxima * norms


def build_dictionary(
    A: Operator, basis: Operator, y: Array, *, robust: bool = False, is_array: bool = False
) -> tuple[Dictionary, float]:
    """Return the dictionary of ``A @ basis``, and the norm of a gross-error column.

    `robust` appends the gross-error columns. `is_array` means that the user passed a dense array.
    """
    # The float64 constants of an operator do not widen float32 data, but a float64 matrix does.
    matrix_dtypes = [A.dtype] if isinstance(A, Matrix) else []
    dtype = get_working_dtype(get_working_dtype(y.dtype), *matrix_dtypes)
    if "c" in (A.dtype.kind, basis.dtype.kind):
        dtype = np.result_type(dtype, np.complex64)
    product = A if isinstance(basis, Identity) else A @ basis
    m, n = product.shape
    entry_count = m * (n + robust * m)
    stays_dense = is_array and entry_count <= max(16 * MAX_DENSE_ENTRIES, 4 * m * A.shape[1])
    if not stays_dense and entry_count > MAX_TIGHT_DENSE_ENTRIES:
        is_tight = is_tight_frame(product, dtype)
        if is_tight or entry_count > MAX_DENSE_ENTRIES:
            probe = draw_gaussian(np.random.default_rng(0), product.out_shape, dtype)
            error_scale = compute_rms(product.adjoint(probe))
            operator = ErrorAugmentedOperator(product, error_scale) if robust else product
            return MatrixFreeDictionary.from_operator(operator, is_tight, dtype), error_scale
    array = (
        product.to_dense()
        if product is A or not is_array
        else _multiply_by_basis(A.to_dense(), basis)
    )
    array = array.astype(dtype, copy=False)
    column_norms = _compute_column_norms(array)
    error_scale = compute_rms(column_norms) or 1.0
    if robust:
        array = np.hstack([array, error_scale * np.eye(m, dtype=dtype)])
        column_norms = np.append(column_norms, np.full(m, error_scale))
    return DenseDictionary(array, column_norms, len(y)), error_scale


def compute_atom_norms(basis: Operator) -> Array | float:
    """Return the column norms of `basis`, estimated with Gaussian probes if it is matrix-free."""
    if isinstance(basis, Matrix):
        return _compute_column_norms(basis.to_dense())
    if basis.shape[0] == basis.shape[1] and (
        isinstance(basis, Identity | Wavelets | DCT) or is_tight_frame(basis, basis.dtype)
    ):
        return 1.0
    probes = draw_gaussian(np.random.default_rng(0), (8, *basis.out_shape), basis.dtype)
    return np.sqrt(abs_squared(basis.adjoint(probes)).mean(0, dtype=float)).reshape(-1)


def is_dense_matrix(A: Operator) -> bool:
    return isinstance(A, Matrix) and not sp.issparse(A.matrix)


def _multiply_by_basis(matrix: Array, basis: Operator) -> Array:
    rows = basis.adjoint(matrix.conj().reshape(-1, *basis.out_shape))
    return rows.reshape(len(matrix), -1).conj()


def _compute_column_norms(array: Array) -> Array:
    components = [array.real, array.imag] if array.dtype.kind == "c" else [array]
    with np.errstate(over="ignore", invalid="ignore"):
        squared_norms = sum(np.einsum("ij,ij->j", values, values) for values in components)
        norms: Array = np.sqrt(squared_norms).astype(float)
    if not 1e-12 < norms.max() < 1e15:
        if (is_invalid := ~np.isfinite(array)).any():
            row = np.argwhere(is_invalid)[0, 0]
            raise InputError(f"A holds NaN or infinity, first in row {row}.")
        # Slower, but safe from overflow and underflow.
        norms = np.hypot.reduce(np.abs(array), axis=0, dtype=float)
    return norms


def compute_group_labels(
    band_labels: Array, known_support: Array | None, weights: Array | None, error_column_count: int
) -> Array:
    """Label the columns by band, known support and weight class. Gross errors get one label."""
    if known_support is None and weights is None and not error_column_count:
        return band_labels
    labels = band_labels
    if known_support is not None:
        labels = 2 * labels + known_support
    if weights is not None:
        edges = np.unique(weights)
        if len(edges) > WEIGHT_CLASS_COUNT:
            edges = np.quantile(weights, 0.5 ** np.arange(WEIGHT_CLASS_COUNT)[::-1])
        labels = WEIGHT_CLASS_COUNT * labels + np.searchsorted(edges, weights)
    return np.unique(np.append(labels, np.full(error_column_count, -1)), return_inverse=True)[1]
