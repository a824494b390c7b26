"""Validation of columns that describe pairs of ids: comparisons and graph edges."""

from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.ids import encode_ids


def validate_column(column: Any, name: str, length: int | None = None) -> Array:
    """Convert a list, array or series to a 1-D array, of `length` entries if that is given."""
    values = np.asarray(column, object if isinstance(column, list | tuple) else None)
    if values.ndim != 1 or length not in (None, len(values)):
        expected = "one axis" if length is None else f"{length:,} entries, one for each pair"
        raise InputError(f"{name} must have {expected}, but its shape is {values.shape}.")
    return values


def encode_columns(**columns: Array) -> tuple[Array, list[Array]]:
    """Return the sorted ids of all `columns`, and each column as indices into them."""
    encoded = [_encode_column(values, name) for name, values in columns.items()]
    column_ids = [ids for ids, _ in encoded]
    if all(np.array_equal(ids, column_ids[0]) for ids in column_ids[1:]):
        return column_ids[0], [codes for _, codes in encoded]
    is_mixed = len({ids.dtype.kind for ids in column_ids}) > 1
    ids, merged_codes = encode_ids(
        np.concatenate(column_ids, dtype=object if is_mixed else None), "ids"
    )
    code_maps = np.split(merged_codes, np.cumsum([*map(len, column_ids)])[:-1])
    return ids, [code_map[codes] for code_map, (_, codes) in zip(code_maps, encoded, strict=True)]


def _encode_column(values: Array, name: str) -> tuple[Array, Array]:
    if values.dtype == object or values.dtype.kind == "U":
        # Hashing text is several times faster than sorting it.
        values = values.astype(object, copy=False)
    ids, codes = encode_ids(values, name)
    if ids.dtype.kind == "U":
        for code in np.flatnonzero(np.isin(ids, ["None", "nan", "<NA>", "NaT"])):
            for row in np.flatnonzero(codes == code):
                if not isinstance(values[row], str):
                    raise InputError(f"{name} has no id at position {row}, counting from 0.")
    if ids.dtype.kind == "f" and (np.abs(ids) < 2**53).all() and (ids == np.round(ids)).all():
        ids = ids.astype(np.int64)
    return ids, codes


def validate_numeric_column(column: Any, name: str, length: int) -> Array:
    """Convert `column` to `length` finite floats."""
    values = validate_column(column, name, length)
    try:
        if values.dtype.kind not in "biufO":
            raise TypeError
        values = values.astype(float, copy=False)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold real numbers, with no missing values.") from None
    if not (finite := np.isfinite(values)).all():
        row = np.argmin(finite)
        raise InputError(f"{name} is {values[row]} at position {row}, counting from 0.")
    return values


def validate_weights(column: Any, length: int) -> Array:
    """Convert `column` to `length` finite, non-negative floats."""
    weights = validate_numeric_column(column, "weights", length)
    if weights.min(initial=0) < 0:
        row = np.argmax(weights < 0)
        raise InputError(
            f"Weights cannot be negative, but the one at position {row} is {weights[row]:g}."
        )
    return weights
