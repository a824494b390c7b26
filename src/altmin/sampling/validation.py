"""Validation of partially observed matrices: each input type becomes a canonical CSR array."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.devices import DeviceArray
from altmin.core.arrays import Array, get_working_dtype
from altmin.core.columns import ENTRIES
from altmin.core.errors import InputError
from altmin.core.extras import import_optional
from altmin.core.frames import collect_frame, is_frame, select_columns
from altmin.core.ids import encode_ids
from altmin.core.validation import parse_numbers

# Input limits. The kernels index entries with 32-bit integers.
MAX_AXIS_LENGTH = 200_000_000
MAX_ENTRIES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class CoordinateEntries:
    """Entries in coordinate format, with the sorted id of each position if the input had ids."""

    rows: Array
    cols: Array
    values: Array
    shape: tuple[int, int]
    row_ids: Array | None = None
    col_ids: Array | None = None

    def format_position(self, entry: int) -> str:
        return _format_position(self.rows[entry], self.cols[entry], self.row_ids, self.col_ids)


def validate_entries(
    observed: Any, columns: Sequence[Any] | None = None, *, allow_empty: bool = False
) -> tuple[sp.csr_array, Array | None, Array | None]:
    """Return a sorted CSR array, which may share memory with `observed`, and its ids or None."""
    ids: tuple[Array | None, Array | None]
    if columns is None and _is_canonical_csr(observed):
        check_shape(observed.shape, observed.nnz)
        matrix = sp.csr_array(observed)
        ids = None, None
        matrix.data = matrix.data.astype(get_working_dtype(matrix.dtype), copy=False)
    else:
        coordinates = as_coordinate_entries(observed, columns)
        matrix = build_csr(coordinates)
        ids = coordinates.row_ids, coordinates.col_ids
    if not allow_empty:
        check_not_empty(matrix.shape, matrix.nnz)
    return matrix, *ids


def as_dask_collection(observed: Any) -> Any:
    """Return `observed` if it is a Dask collection, a Dask frame for a Parquet path, or None."""
    if not isinstance(observed, str | os.PathLike):
        return observed if hasattr(observed, "__dask_graph__") else None
    frames = import_optional("dask.dataframe", "distributed", "A path to Parquet files")
    try:
        return frames.read_parquet(observed, index=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {observed} as Parquet files: {error}") from None


def as_coordinate_entries(observed: Any, columns: Sequence[Any] | None) -> CoordinateEntries:
    """Convert a frame, or a dense, sparse or device array, without validating its values."""
    is_array = isinstance(observed, np.ndarray) or sp.issparse(observed)
    if not is_array and is_frame(observed):
        return _convert_frame(observed, columns)
    if columns is not None:
        raise InputError("columns= names the columns of a data frame, and the input is not one.")
    if sp.issparse(observed):
        check_shape(observed.shape, observed.nnz)
        coo = observed.tocoo()
        return CoordinateEntries(coo.row, coo.col, coo.data, coo.shape)
    if isinstance(observed, DeviceArray):
        check_shape(observed.shape, observed.size)
        return CoordinateEntries(
            *observed.find_entries(lambda values: values == values), observed.shape
        )
    return observed if isinstance(observed, CoordinateEntries) else _convert_array(observed)


def check_not_empty(shape: tuple[int, ...], count: int) -> None:
    if not count:
        raise InputError(f"The table is empty: no entry is observed (its shape is {shape}).")


def _is_canonical_csr(observed: Any) -> bool:
    is_csr = sp.issparse(observed) and observed.format == "csr"
    return (
        is_csr and np.isfinite(observed.data).all() and sp.csr_array(observed).has_canonical_format
    )


def _format_position(
    row: int, col: int, row_ids: Array | None = None, col_ids: Array | None = None
) -> str:
    labels = [
        index if ids is None else ids[index] for index, ids in ((row, row_ids), (col, col_ids))
    ]
    row_text, col_text = (repr(str(label)) if isinstance(label, str) else label for label in labels)
    return f"row {row_text}, column {col_text}"


def check_shape(shape: tuple[int, ...], count: int) -> None:
    if len(shape) != 2:
        raise InputError(f"Expected a matrix, with two axes, but the input has shape {shape}.")
    if not min(shape):
        raise InputError(f"The table is empty: its shape is {shape}.")
    if max(shape) > MAX_AXIS_LENGTH or count > MAX_ENTRIES:
        raise InputError(
            f"A matrix of shape {shape} with {count:,} entries is past the limit of "
            f"{MAX_AXIS_LENGTH:,} rows or columns and {MAX_ENTRIES:,} entries. "
            "If the positions are ids, pass a data frame."
        )


def build_csr(observed: CoordinateEntries) -> sp.csr_array:
    """Return the entries that are not NaN. Raise InputError for infinities and duplicate pairs."""
    rows, cols = observed.rows, observed.cols
    values = observed.values.astype(get_working_dtype(observed.values.dtype), copy=False)
    if not np.isfinite(values).all():
        if len(infinite := np.flatnonzero(np.isinf(values))):
            raise InputError(
                f"The value at {observed.format_position(infinite[0])} is infinite "
                f"({len(infinite):,} in all). Use NaN for a missing entry."
            )
        rows, cols, values = (array[~np.isnan(values)] for array in (rows, cols, values))
    check_shape(observed.shape, len(values))
    positions = rows.astype(np.int32, copy=False), cols.astype(np.int32, copy=False)
    matrix = sp.csr_array((values, positions), shape=observed.shape)
    if matrix.nnz < len(values):
        keys = np.sort(rows.astype(np.int64) * observed.shape[1] + cols)
        row, col = divmod(keys[np.argmax(keys[1:] == keys[:-1])], observed.shape[1])
        position = _format_position(row, col, observed.row_ids, observed.col_ids)
        raise InputError(
            f"Duplicate pair: {position} has more than one value "
            f"({len(values) - matrix.nnz:,} duplicates in all). Keep one, or average them."
        )
    return matrix


def _convert_array(observed: Any) -> CoordinateEntries:
    try:
        table = np.asarray(np.ma.getdata(observed))
    except ValueError as error:
        raise InputError(
            "The rows of the table differ in length; use NaN for missing values."
        ) from error
    check_shape(table.shape, table.size)
    is_observed = ~np.ma.getmaskarray(observed) if np.ma.isMaskedArray(observed) else True
    if table.dtype.kind in "fc":
        is_observed = is_observed & ~np.isnan(table)
    rows, cols = np.nonzero(np.broadcast_to(is_observed, table.shape))
    entries = CoordinateEntries(rows, cols, table[rows, cols], table.shape)
    return CoordinateEntries(rows, cols, _parse_values(entries), table.shape)


def _convert_frame(observed: Any, columns: Sequence[Any] | None) -> CoordinateEntries:
    frame = collect_frame(observed)
    names = select_columns(frame, columns, ENTRIES)
    *keys, values = (frame.get_column(name) for name in names)
    for key in keys:
        if key.null_count():
            raise InputError(
                f"Column {key.name!r} has no id in line {key.is_null().arg_true()[0]} of the "
                "frame, counting from 0. For a wide table, pass its values as an array."
            )
    (row_ids, rows), (col_ids, cols) = (encode_ids(key.to_numpy(), key.name) for key in keys)
    if values.dtype.is_temporal():
        raise InputError(f"Column {values.name!r} has type {values.dtype}. Values must be numbers.")
    data = values.to_numpy()
    shape = len(row_ids), len(col_ids)
    if data.dtype == object:
        data = np.where(values.is_null().to_numpy(), np.nan, data)
    entries = CoordinateEntries(rows, cols, data, shape, row_ids, col_ids)
    return CoordinateEntries(rows, cols, _parse_values(entries), shape, row_ids, col_ids)


def _parse_values(entries: CoordinateEntries) -> Array:
    """Return the values as numbers, with NaN for None."""
    return parse_numbers(entries.values, entries.format_position, allow_complex=True)
