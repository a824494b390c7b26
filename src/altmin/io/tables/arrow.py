"""Arrow columns as table cells, and the replacement of single values in them."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from altmin.core.arrays import Array
from altmin.core.ids import encode_ids
from altmin.io.formatting import format_number
from altmin.io.tables.cells import Cells, mask_missing_values
from altmin.io.tables.database import open_database

MAX_EXACT_INTEGER = 2**53


def is_number_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is numeric, or is the type of a column that has only nulls."""
    return (
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_null(data_type)
    )


def is_time_type(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_timestamp(data_type)
        or pa.types.is_date(data_type)
        or pa.types.is_time(data_type)
    )


def format_values(column: pa.Array | pa.ChunkedArray) -> list[str]:
    """Return each value as text, with an empty string for null."""
    if is_number_type(column.type):
        return ["" if value is None else str(value) for value in column.to_pylist()]
    if is_time_type(column.type):
        # Python's datetime has neither nanoseconds nor the range of an Arrow timestamp.
        with open_database() as database:
            database.register("times", pa.table({"value": column}))
            rows = database.execute("SELECT value::VARCHAR FROM times").fetchall()
        return [text or "" for (text,) in rows]
    return [_format_value(value) for value in column.to_pylist()]


def _format_value(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


class ArrowCells(Cells):
    """Arrow columns, keyed by their index in the table."""

    def __init__(self, columns: Mapping[int, pa.ChunkedArray], missing: Sequence[str]) -> None:
        self.columns = columns
        self.missing = missing

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def encode_labels(self, column: int) -> tuple[list[str], Array]:
        values = self.columns[column]
        if pa.types.is_integer(values.type) and not values.null_count:
            ids, codes = encode_ids(values.to_numpy(), column)
            return list(map(str, ids.tolist())), codes
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        try:
            unique_values = pc.unique(values)
            return format_values(unique_values), pc.index_in(values, unique_values).to_numpy()
        except pa.ArrowNotImplementedError:
            # Arrow has no hash kernel for nested and extension types.
            texts, codes = np.unique(np.array(format_values(values), object), return_inverse=True)
            return texts.tolist(), codes

    def cast_to_float(
        self, columns: Sequence[int], decimal_mark: str, missing_markers: frozenset[str]
    ) -> Array:
        matrix = np.full((len(self), len(columns)), np.inf, order="F")
        for index, column in enumerate(columns):
            values = self.columns[column]
            if not is_number_type(values.type):
                continue
            if not pa.types.is_floating(values.type):
                values = values.cast(pa.float64(), safe=False)
            # A code such as -99.9 must be compared in the precision in which it is stored.
            numbers = np.array(values.to_numpy())
            mask_missing_values(numbers, self.missing)
            matrix[:, index] = numbers
        return matrix


def replace_values(column: pa.ChunkedArray, rows: Array, values: Array) -> pa.ChunkedArray:
    """Return `column` with `values` at the indices `rows`, and all other values equal.

    The type becomes float64 if it cannot represent `values` and float64 represents the column.
    """
    replacements = _convert_values(column, values)
    if replacements.type != column.type:
        column = column.cast(replacements.type, safe=False)
    indices = np.arange(len(column))
    indices[rows] = len(column) + np.arange(len(rows))
    return pa.chunked_array([*column.chunks, replacements]).take(indices)


def _convert_values(column: pa.ChunkedArray, values: Array) -> pa.Array:
    """Return `values` in the type of `column`, or else as float64."""
    data_type = column.type
    if pa.types.is_floating(data_type):
        return pa.array(values.astype(f"f{data_type.byte_width}"))
    if not is_number_type(data_type):
        return pa.array([format_number(value, ".") for value in values.tolist()]).cast(data_type)
    try:
        if pa.types.is_decimal(data_type):
            decimals = [Decimal(f"{value:.{data_type.scale}f}") for value in values.tolist()]
            return pa.array(decimals, data_type)
        if pa.types.is_integer(data_type):
            limits = pc.min_max(column).as_py().values()
            if any(abs(limit or 0) > MAX_EXACT_INTEGER for limit in limits):
                values = values.round()
            return pa.array(values).cast(data_type)
    except pa.ArrowInvalid:
        pass  # A value is fractional or outside the range of `data_type`.
    return pa.array(values)
