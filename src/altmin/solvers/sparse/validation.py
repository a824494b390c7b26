"""Validation of the arguments of `sparse_recovery` and `correct_errors`."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, draw_gaussian, get_float_info
from altmin.core.errors import InputError
from altmin.core.validation import convert_array, validate_measurements, validate_signals
from altmin.operators import Matrix, Operator
from altmin.operators.base import Shape
from altmin.operators.checks import validate_operator


class LinearSystem(NamedTuple):
    """The validated `A` and `y`, where `y` has shape (signals, m)."""

    A: Operator
    y: Array
    is_used: Array | None
    """A mask of the measurements that are neither missing nor duplicates, or None for all."""
    batch_shape: Shape

    @property
    def estimate_shape(self) -> Shape:
        return *self.batch_shape, *self.A.in_shape


def validate_system(A: Any, y: Any, shape: Shape | None) -> LinearSystem:
    operator = validate_operator(A, shape)
    values, is_missing = validate_measurements(y)
    m = operator.shape[0]
    if values.shape in (operator.out_shape, (m,)) or (values.shape == (m, 1) and m > 1):
        batch_shape: Shape = ()
    elif values.shape[1:] in (operator.out_shape, (m,)) and len(values):
        batch_shape = values.shape[:1]
    else:
        is_transposed = values.ndim == 2 and len(values) == m and values.size
        hint = " The first axis must index the signals: pass y.T." if is_transposed else ""
        raise InputError(f"A produces {m:,} measurements, but y has shape {values.shape}.{hint}")
    is_missing = is_missing.reshape(-1, m)
    if (is_missing != is_missing[0]).any():
        raise InputError(
            "The signals in y have different missing measurements, but a batch shares one matrix. "
            "Recover each signal separately."
        )
    is_used = ~is_missing[0] if is_missing.any() else None
    return LinearSystem(operator, values.reshape(-1, m), is_used, batch_shape)


def validate_estimate(value: object, name: str, system: LinearSystem) -> Array | None:
    """Return `start` or `truth` in the shape of the estimate, or None if `value` is None."""
    if value is None:
        return None
    signals = validate_signals(value, name, system.batch_shape, system.A.in_shape)
    return signals.reshape(system.estimate_shape)


def drop_duplicate_measurements(system: LinearSystem) -> LinearSystem:
    """Exclude measurements that repeat both a row of A and its value, which add no evidence."""
    A = system.A
    if not isinstance(A, Matrix):
        return system
    rtol = 100 * get_float_info(A.dtype).eps
    sorted_values = np.sort(system.y[0].real.astype(float))
    if not (np.diff(sorted_values) <= rtol * np.abs(sorted_values[1:])).any():
        return system
    # Two random projections identify each row.
    projections = A.forward(draw_gaussian(np.random.default_rng(0), (2, *A.in_shape), A.dtype))
    keys = np.vstack([projections.reshape(2, -1), system.y])
    order = np.argsort(keys[0].real, kind="stable")
    keys = keys[:, order]
    duplicate_indices = order[1:][(np.abs(np.diff(keys)) <= rtol * np.abs(keys[:, 1:])).all(0)]
    if not len(duplicate_indices):
        return system
    is_used = np.ones(len(order), bool) if system.is_used is None else system.is_used.copy()
    is_used[duplicate_indices] = False
    return system._replace(is_used=is_used)


def validate_support(known_support: Any, shape: Shape) -> Array | None:
    """Convert a mask or flat indices to a flat mask. None stays None."""
    if known_support is None:
        return None
    size = math.prod(shape)
    if isinstance(known_support, set):
        known_support = sorted(known_support)
    values = convert_array(known_support, "known_support")
    if values.dtype == bool:
        if values.size != size:
            raise InputError(
                f"As a mask, known_support needs one entry for each of the {size:,} coefficients, "
                f"but it has shape {values.shape}."
            )
        return values.reshape(-1)
    if values.dtype.kind == "c" or (values != np.round(values)).any():
        raise InputError("known_support must contain integer indices, or be a boolean mask.")
    if values.size == size > 2 and np.isin(values, (0, 1)).all():
        return values.reshape(-1) == 1
    if len(shape) > 1 and values.squeeze().ndim > 1:
        raise InputError("known_support must contain flat indices: see numpy.ravel_multi_index.")
    if (is_out_of_range := (values < 0) | (values >= size)).any():
        raise InputError(
            f"known_support contains the index {values[is_out_of_range][0]:.0f}, which is out of "
            f"range: the {size:,} coefficients have indices 0 to {size - 1}."
        )
    mask = np.zeros(size, bool)
    mask[values.astype(np.intp)] = True
    return mask


def validate_weights(weights: Any, shape: Shape) -> Array | None:
    """Convert `weights` to a flat float array. None stays None."""
    if weights is None:
        return None
    values = convert_array(weights, "weights")
    if values.size != math.prod(shape):
        raise InputError(
            f"weights needs one entry for each of the {math.prod(shape):,} coefficients, but it "
            f"has shape {values.shape}."
        )
    if values.dtype.kind == "c" or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError("weights must be real, finite and non-negative.")
    return values.reshape(-1).astype(float)


def check_sparsity(sparsity: int | None, measurement_count: int, coefficient_count: int) -> None:
    if sparsity is not None and sparsity > min(coefficient_count, measurement_count):
        raise InputError(
            f"sparsity={sparsity} is more than the {measurement_count:,} measurements or the "
            f"{coefficient_count:,} coefficients. Pass sparsity=None to estimate it from the data."
        )


def check_noise(noise: object) -> None:
    if noise is not None and not (isinstance(noise, Real) and 0 <= float(noise) < math.inf):
        raise InputError(f"noise must be a finite, non-negative standard deviation, not {noise!r}.")
