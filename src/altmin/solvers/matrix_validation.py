"""Validation of a full matrix, in which NaN is missing and a sparse array's zeros are values."""

from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from altmin.backends.devices import DeviceArray, to_host, wrap_device_array
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, get_working_dtype, is_dask_array
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.validation import convert_array, convert_table, validate_low_rank_start

# The size limit for converting a sparse array to a dense one.
MAX_DENSE_ENTRIES = 2_000_000_000
# The `description` and `remedy` arguments of `reject_entries`.
INFINITE_VALUE_MESSAGE = ("is infinite", "Use NaN for a missing entry.")
ALL_MISSING_MESSAGE = "Every entry of X is missing."


def validate_matrix(
    X: Any, *, allow_all_missing: bool = False, lazy: bool = False
) -> tuple[Any, bool]:
    """Return `X` as a floating-point array or CSR array, and whether entries may be missing.

    The array may share memory with `X`. With `lazy`, a Dask array stays lazy and unchecked, so it
    may have missing entries; a device array stays on its device, and is not checked for infinities.
    """
    X = wrap_device_array(X) if lazy else to_host(X)
    if (lazy := lazy and is_dask_array(X)) or isinstance(X, DeviceArray):
        matrix = convert_array(X, "X", lazy=True)
    else:
        matrix = X if sp.issparse(X) else convert_table(X, "X")
    if matrix.ndim != 2 or not all(matrix.shape):
        raise InputError(f"X must be a matrix with rows and columns, not of shape {matrix.shape}.")
    if sp.issparse(matrix):
        matrix = sp.csr_array(matrix)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    matrix = matrix.astype(get_working_dtype(matrix.dtype), copy=False)
    if isinstance(matrix, DeviceArray):
        return matrix, bool(matrix.xp.any(matrix.xp.isnan(matrix.array)))
    if lazy:
        return cast(Any, matrix).map_blocks(np.ma.filled, np.nan), True
    values: Any = matrix.data if sp.issparse(matrix) else matrix
    # 0 @ values is finite only if every entry is, and is faster than an elementwise test.
    with np.errstate(all="ignore"):
        if np.isfinite(np.zeros(len(values), values.dtype) @ values).all():
            return matrix, False
    reject_entries(matrix, np.isinf(values), *INFINITE_VALUE_MESSAGE)
    if not allow_all_missing and np.isnan(values).all() and values.size == np.prod(matrix.shape):
        raise InputError(ALL_MISSING_MESSAGE)
    return densify_matrix(matrix), True


def reject_entries(matrix: Any, invalid_mask: Array, description: str, remedy: str) -> None:
    """Raise InputError for the first entry in `invalid_mask`, which indexes the stored values."""
    if not invalid_mask.any():
        return
    first_index = int(invalid_mask.argmax())
    if sp.issparse(matrix):
        row, col = (
            np.searchsorted(matrix.indptr, first_index, "right") - 1,
            matrix.indices[first_index],
        )
    else:
        row, col = divmod(first_index, matrix.shape[1])
    count = np.count_nonzero(invalid_mask)
    raise InputError(
        f"The value at row {row}, column {col} {description} ({count:,} in all). {remedy}"
    )


def densify_matrix(matrix: Any) -> Array:
    if not sp.issparse(matrix):
        return matrix
    if matrix.shape[0] * matrix.shape[1] > MAX_DENSE_ENTRIES:
        raise InputError(
            f"A sparse {matrix.shape[0]:,} × {matrix.shape[1]:,} matrix would have to be made "
            f"dense, which exceeds the limit of {MAX_DENSE_ENTRIES:,} entries. If its absent "
            "entries are missing values and not zeros, use matrix_completion."
        )
    return matrix.toarray()


def validate_start(start: Any, matrix: Any) -> LowRank | None:
    """Return `start`, a `LowRank` or an earlier result, as a `LowRank` of `matrix.dtype`."""
    estimate = validate_low_rank_start(start, matrix.shape, matrix.dtype)
    return None if estimate is None else estimate.astype(matrix.dtype)


def find_undetermined_rows_and_columns(
    observed_mask: Array, estimate: LowRank, pool: ThreadExecutor, rng: np.random.Generator
) -> list[Array]:
    """Return masks of the rows and columns of `estimate` undetermined by `observed_mask`."""
    from altmin.sampling.entries import SampledMatrix, find_undetermined

    rows, cols = np.any(observed_mask, axis=1), np.any(observed_mask, axis=0)
    undetermined = [~rows, ~cols]
    if estimate.rank:
        # Test the submatrix of the rows and columns that have an observed entry.
        dtype = np.result_type(estimate.dtype, float)
        pattern = sp.csr_array(observed_mask[np.ix_(rows, cols)]).astype(dtype)
        submatrix = LowRank(estimate.left[rows], estimate.right[cols])
        entries = SampledMatrix.from_csr(pattern, pool, rng)
        undetermined[0][rows], undetermined[1][cols] = find_undetermined(entries, submatrix)
    return undetermined
