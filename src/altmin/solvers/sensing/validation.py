"""Validation of the operator `A` and the measurements `y` of matrix sensing."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, get_working_dtype, is_dask_array, iter_slices
from altmin.core.errors import InputError
from altmin.core.validation import validate_measurements
from altmin.operators import Operator, RankOne
from altmin.operators.checks import validate_operator


def validate_sensing_operator(
    A: Any, shape: tuple[int, int] | None, psd: bool, executor: ThreadExecutor
) -> Operator:
    """Return `A` as an operator on matrices."""
    if isinstance(A, list | tuple) and A and all(map(sp.issparse, A)):
        if len({matrix.shape for matrix in A}) > 1:
            raise InputError("The matrices in A differ in shape.")
        A, shape = sp.vstack([matrix.reshape(1, -1) for matrix in A]), shape or A[0].shape
    elif sp.issparse(A) and A.ndim == 3:
        A, shape = A.reshape(A.shape[0], -1), shape or A.shape[1:]
    operator = validate_operator(A, shape, trusted_types=(RankOne,), lazy=True)
    in_shape = operator.in_shape
    if len(in_shape) == 1 and shape is None:
        raise InputError(
            f"A acts on a flattened matrix of {in_shape[0]:,} entries: pass shape=(rows, columns)."
        )
    if len(in_shape) != 2:
        raise InputError(f"A must measure a matrix, but it acts on arrays of shape {in_shape}.")
    if psd and in_shape[0] != in_shape[1]:
        raise InputError(f"psd=True requires a square matrix, not {in_shape[0]} × {in_shape[1]}.")
    if psd and isinstance(operator, RankOne) and _is_quadratic(operator, executor):
        return RankOne(operator.vectors[0])
    return operator


def _is_quadratic(A: RankOne, executor: ThreadExecutor) -> bool:
    """Return whether the right vectors of `A` are the conjugates of the left vectors."""
    if len(A.vectors) == 1:
        return True
    left, right = A.vectors
    chunks = iter_slices(
        len(left), len(left) if is_dask_array(left) or is_dask_array(right) else 256
    )
    return all(
        executor.compute_array((left[chunk].conj() == right[chunk]).all()) for chunk in chunks
    )


def validate_sensing_measurements(y: Any, A: Operator) -> tuple[Array, Array | None]:
    """Return `y` as a vector with 0 for missing values, and the observed mask or None if full."""
    values, missing_mask = validate_measurements(y)
    if values.squeeze().shape not in (tuple(k for k in A.out_shape if k != 1), (A.shape[0],)):
        raise InputError(f"A makes {A.shape[0]:,} measurements, but y has shape {values.shape}.")
    missing_mask = missing_mask.reshape(-1)
    values = np.where(missing_mask, 0, values.astype(get_working_dtype(values.dtype)).reshape(-1))
    return values, ~missing_mask if missing_mask.any() else None
