"""Wide tables: each row is a matrix row, with optional id and text columns."""

import re
from dataclasses import dataclass

import numpy as np

from altmin.core.arrays import Array
from altmin.core.columns import TIME_PATTERN, match_name
from altmin.core.errors import InputError
from altmin.io.formatting import format_names, has_fraction, is_word
from altmin.io.tables.cells import (
    Cells,
    check_ids,
    check_values,
    read_labels,
    read_numbers,
    sort_ids,
)
from altmin.io.tables.header import is_id_name
from altmin.io.tables.long import sample_column
from altmin.io.tables.table import Table
from altmin.io.tables.text import TextTable
from altmin.sampling.validation import CoordinateEntries

_ZERO_PADDED = re.compile(r"0\d+")


@dataclass(frozen=True)
class WideTable:
    """`values[:, k]` is the table's column `columns[k]`, with NaN for missing values."""

    values: Array
    columns: list[int]
    other_columns: list[int]
    cells: Cells


def read_wide_table(table: Table) -> WideTable:
    """Read the columns in `options.columns`, or else all numeric columns that are not ids."""
    table.id_columns = ()
    all_columns = range(len(table.names))
    requested = sorted({table.find_column(name) for name in table.options.columns})
    ignored = {table.find_column(name) for name in table.options.ignore}
    label_columns = table.text_columns | {
        column for column in all_columns if is_id_column(table, column)
    }
    label_columns |= {column for column in all_columns if _is_unix_timestamp(table, column)}
    columns = [
        column
        for column in requested or all_columns
        if column not in ignored and (requested or column not in label_columns)
    ]
    no_numbers_error = InputError(
        f"{table.format_source()} has no columns of numbers, apart from ids."
    )
    if len(table.head) == 1 and not table.has_header and all(map(is_word, table.head[0])):
        raise InputError(f"{table.format_source()} is empty below its column names.")
    if not columns:
        raise no_numbers_error
    # Without an id column, a row of separators only must count as a row of missing values.
    has_no_ids = not label_columns and not any(is_word(cell) for cell in table.head[0])
    table.keeps_empty_rows = has_no_ids and isinstance(table, TextTable)
    cells = table.load_columns(all_columns)
    values, is_text = read_numbers(table, cells, columns)
    selected = [
        index
        for index, column in enumerate(columns)
        if is_measurement_column(table, column, values[:, index], is_text[:, index])
    ]
    if not requested and len(selected) < len(columns):
        values = values[:, selected]
        is_text = is_text[:, selected]
        columns = [columns[index] for index in selected]
    check_values(table, columns, values, is_text, "exclude the column with --ignore")
    if np.isnan(values).all():
        raise no_numbers_error
    other_columns = sorted(set(all_columns) - set(columns))
    size = f"{len(values):,} rows and {len(columns):,} columns of numbers"
    header = "" if table.has_header else ", without a header"
    source = table.format_source(brief=True)
    table.notes.insert(0, f"Read {source} as a wide table of {size}{header}.")
    if unused := [
        table.format_column(column)
        for column in other_columns
        if table.names[column] or any(table.get_sample(column))
    ]:
        table.notes.append(f"Columns not used as numbers: {format_names(unused)}.")
    return WideTable(values, columns, other_columns, cells)


def read_wide_entries(table: Table) -> CoordinateEntries:
    """Return the entries, with ids from the header and from the first unique unused column."""
    wide = read_wide_table(table)
    rows, cols = np.nonzero(~np.isnan(wide.values))
    values = wide.values[rows, cols]
    row_ids = None
    for column in wide.other_columns:
        labels, codes = read_labels(wide.cells, column)
        if len(labels) == len(codes):
            check_ids(table, column, labels, codes)
            row_ids, rows = sort_ids(labels, codes[rows])
            table.notes.append(f"Row ids are from column {table.format_column(column)}.")
            break
    else:
        table.notes.append("No column has a unique id per row, so rows are numbered from 0.")
    col_ids, cols = sort_ids(_get_column_ids(table, wide.columns), cols)
    return CoordinateEntries(rows, cols, values, wide.values.shape, row_ids, col_ids)


def _get_column_ids(table: Table, columns: list[int]) -> list[str]:
    if not table.has_header:
        table.notes.append("Columns are numbered from 0, in file order.")
    column_by_id: dict[str, int] = {}
    for column in columns:
        if (
            previous := column_by_id.setdefault(table.names[column] or str(column), column)
        ) != column:
            raise InputError(
                f"{table.format_source()}: columns {previous + 1} and {column + 1} have the "
                f"duplicate name {table.format_column(column)}."
            )
    return list(column_by_id)


def _is_unix_timestamp(table: Table, column: int) -> bool:
    has_time_name = match_name(table.names[column], TIME_PATTERN)
    return has_time_name and sample_column(table, column).is_unix_time


def is_id_column(table: Table, column: int) -> bool:
    """Return whether the name of `column`, or leading zeros in its cells, indicate ids."""
    name = table.names[column]
    sample = table.get_sample(column)
    if table.has_header and column == 0 and not name:
        return not has_fraction(sample)
    return is_id_name(name, sample) or any(map(_ZERO_PADDED.fullmatch, sample))


def is_measurement_column(table: Table, column: int, values: Array, is_text: Array) -> bool:
    """Return whether `column` is numeric: neither text, empty padding nor a serial number."""
    count = np.count_nonzero(~np.isnan(values))
    if count < np.count_nonzero(is_text):
        return False
    if not count:
        is_interior = not table.has_header and column < len(table.names) - 1
        return bool(table.names[column]) or (is_interior and isinstance(table, TextTable))
    if count < max(len(values), 5) or not np.isfinite(values).all() or np.any(values % 1):
        return True
    differences = np.diff(values)
    if not table.has_header:
        return not (column == 0 and values[0] in (0, 1) and np.all(differences == 1))
    # Serial numbers strictly increase, or cover a third of their range without a duplicate.
    is_increasing = np.all(differences > 0) and (column == 0 or count >= 20)
    return not (
        is_increasing or (20 <= count == len(np.unique(values)) and np.ptp(values) < 3 * count)
    )
