"""Validation of the features and outputs of a regression."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, get_working_dtype
from altmin.core.errors import InputError
from altmin.core.validation import convert_table

# The size limit of the dense samples-by-outputs and features-by-outputs arrays.
MAX_ENTRIES = 500_000_000


def validate_regression_data(X: Any, Y: Any) -> tuple[Any, Array]:
    """Return `X` as an array or a CSR array, and `Y` as a floating array with NaN where missing."""
    X = _convert_unless_sparse("X", X)
    Y = convert_outputs(Y)
    Y = Y.reshape(-1, 1) if Y.ndim == 1 else Y
    for name, table, axis in (("X", X, "features"), ("Y", Y, "outputs")):
        if table.ndim != 2 or not min(table.shape):
            raise InputError(f"{name} must be samples by {axis}, but has shape {table.shape}.")
    if X.shape[0] != Y.shape[0]:
        hint = " Is one of them transposed?" if set(X.shape) & set(Y.shape) else ""
        raise InputError(
            f"X has shape {X.shape} and Y has shape {Y.shape}, but each needs one row for each "
            f"sample.{hint}"
        )
    if max(X.shape) * Y.shape[1] > MAX_ENTRIES:
        raise InputError(
            f"{Y.shape[1]:,} outputs by {max(X.shape):,} samples or features exceeds the limit of "
            f"{MAX_ENTRIES:,} entries: fit the outputs in groups."
        )
    X = sp.csr_array(X) if sp.issparse(X) else X
    Y = Y.toarray() if sp.issparse(Y) else Y
    if not np.isfinite(X.data if sp.issparse(X) else X).all():
        stored = sp.coo_array(X)
        invalid_index = np.isfinite(stored.data).argmin()
        raise InputError(
            f"X has {stored.data[invalid_index]} at row {stored.row[invalid_index]}, "
            f"column {stored.col[invalid_index]}. "
            "Only Y may have missing values: impute those of X first, as LowRankImputer does."
        )
    if np.isinf(Y).any():
        row, col = np.argwhere(np.isinf(Y))[0]
        raise InputError(f"Y is infinite at row {row}, column {col}. Use NaN for a missing value.")
    if np.isnan(Y).all():
        raise InputError("Y is empty: every entry is NaN.")
    return X, Y.astype(get_working_dtype(Y.dtype), copy=False)


def convert_outputs(Y: Any) -> Any:
    """Return `Y` as a numeric array with NaN for missing values. A sparse `Y` stays sparse."""
    if Y is None:
        raise InputError("Fitting requires y to be passed, but the target y is None.")
    return _convert_unless_sparse("Y", Y)


def _convert_unless_sparse(name: str, table: Any) -> Any:
    return table if sp.issparse(table) else convert_table(table, name)
