"""Long tables: each row is one entry, with a row id, a column id and a value."""

import math
from dataclasses import dataclass

import numpy as np

from altmin.core.arrays import Array
from altmin.core.columns import (
    ENTRIES,
    MAX_LONG_COLUMN_COUNT,
    PAIRS,
    ColumnSample,
    TableKind,
    is_index_name,
    resolve_columns,
)
from altmin.core.errors import InputError
from altmin.core.ids import locate_ids
from altmin.io.formatting import (
    has_fraction,
    is_word,
    match_known_ids,
    parse_any_number,
    parse_integer,
    quote_text,
)
from altmin.io.tables.cells import (
    check_ids,
    check_unique_pairs,
    check_values,
    read_labels,
    read_numbers,
    sort_ids,
)
from altmin.io.tables.header import find_entry_columns
from altmin.io.tables.table import Table
from altmin.sampling.validation import CoordinateEntries

WIDE_REMEDY = "Convert it to one row per pair."
# Layout detection: a long table has a smaller fraction of missing ids, and of missing values.
MAX_MISSING_FRACTION = 0.1


@dataclass(frozen=True)
class IdColumn:
    """A column of ids as unparsed text: row k contains `labels[codes[k]]`."""

    name: str
    labels: list[str]
    codes: Array

    def get_labels(self) -> Array:
        return np.array(self.labels, object)[self.codes]

    def locate_in(self, known_ids: Array) -> Array:
        """Return each row's index in `known_ids`, or -1 for an unknown id."""
        if known_ids.dtype.kind not in "iu":
            return locate_ids(known_ids, match_known_ids(self.labels, known_ids))[self.codes]
        integers = [parse_integer(label) for label in self.labels]
        # A label that is not an integer maps to a sentinel that no model has as an id.
        sentinel = np.iinfo(np.int64).min
        ids = [sentinel if value is None else value for value in integers]
        return locate_ids(known_ids, ids)[self.codes]


def sample_column(table: Table, column: int) -> ColumnSample:
    """Parse the first cells of `column`."""
    values: list[float | str | None] = []
    for text in table.get_sample(column):
        value = parse_any_number(text)
        if text in table.missing_markers:
            values.append(None)
        else:
            values.append(text if math.isnan(value) else value)
    return ColumnSample(table.names[column], values, column in table.time_columns)


def resolve_table_columns(table: Table, kind: TableKind, check_layout: bool = False) -> list[int]:
    """Return the two id columns and any value column: from the options, or by `resolve_columns`."""
    options = table.options
    if options.columns:
        columns = [table.find_column(name) for name in options.columns]
        min_count = 3 if kind.is_value_required else 2
        if not min_count <= len(set(columns)) == len(columns) <= 3:
            roles = ", ".join(kind.roles[:min_count])
            raise InputError(f"--columns needs {min_count} different columns here: {roles}.")
    else:
        candidates = list_candidate_columns(table)
        names = [table.names[column] for column in candidates]
        has_id_names = all(name and name in names for name in options.id_names)
        indices = resolve_columns(
            [sample_column(table, column) for column in candidates],
            kind,
            table.format_source(),
            "--columns",
            id_indices=[names.index(name) for name in options.id_names if has_id_names],
            wide_remedy=WIDE_REMEDY if check_layout else None,
        )
        columns = [candidates[index] for index in indices]
    table.id_columns = columns[:2]
    return columns


def read_long_entries(table: Table, is_certain: bool = True) -> CoordinateEntries | None:
    """Return the entries of `table`. If not `is_certain`, return None for a wide table."""
    try:
        columns = resolve_table_columns(table, ENTRIES)
    except InputError:
        if is_certain:
            raise
        return None
    cells = table.load_columns(columns)
    encoded_ids = [read_labels(cells, column) for column in columns[:2]]
    shape = len(encoded_ids[0][0]), len(encoded_ids[1][0])
    if not is_certain and not max(shape) < len(cells) <= shape[0] * shape[1]:
        return None
    for column, (labels, codes) in zip(columns, encoded_ids, strict=False):
        check_ids(table, column, labels, codes)
    (row_ids, rows), (col_ids, cols) = (sort_ids(*encoded) for encoded in encoded_ids)
    values, is_text = read_numbers(table, cells, columns[2:])
    del cells, encoded_ids
    check_values(table, columns[2:], values, is_text, "choose other --columns")
    values = values[:, 0]
    is_observed = ~np.isnan(values)
    if not is_observed.any():
        name = table.format_column(columns[2])
        raise InputError(f"{table.format_source()}: column {name} is empty.")
    if not is_observed.all():
        rows, cols, values = (array[is_observed] for array in (rows, cols, values))
        table.notes.append(f"Skipped rows without a value: {len(is_observed) - len(values):,}.")

    def format_duplicate_error(first: int, second: int) -> str:
        lines = [
            table.get_line_number(row)
            for row in np.flatnonzero(is_observed)[[first, second]].tolist()
        ]
        pair = f"({quote_text(str(row_ids[rows[first]]))}, {quote_text(str(col_ids[cols[first]]))})"
        return (
            f"{table.format_source()}, {table.row_noun}s {lines[0]} and {lines[1]}: duplicate "
            f"pair {pair}. Keep one value per pair, or pass --layout wide for a wide table."
        )

    check_unique_pairs(rows, cols, shape[1], format_duplicate_error)
    roles = dict(zip(ENTRIES.roles, columns, strict=True))
    table.notes.insert(0, table.describe_columns("a long table", roles))
    return CoordinateEntries(rows, cols, values, shape, row_ids, col_ids)


def read_pairs(table: Table) -> tuple[IdColumn, IdColumn]:
    """Return the row ids and the column ids of a table of pairs."""
    columns = resolve_table_columns(table, PAIRS)[:2]
    cells = table.load_columns(columns)

    def read_id_column(column: int, default_name: str) -> IdColumn:
        labels, codes = read_labels(cells, column)
        check_ids(table, column, labels, codes)
        return IdColumn(table.names[column] or default_name, labels, codes)

    return read_id_column(columns[0], "row"), read_id_column(columns[1], "column")


def detect_long_layout(table: Table) -> bool | None:
    """Return whether `table` is long, or None if its sampled rows are inconclusive."""
    if table.options.layout != "auto":
        return table.options.layout == "long"
    if table.options.columns:
        return len(table.options.columns) <= len(ENTRIES.roles)
    roles = find_entry_columns(table.names)
    columns = list_candidate_columns(table)
    if None not in roles or (None not in roles[:2] and len(columns) <= 4):
        return True
    if not 3 <= len(columns) <= MAX_LONG_COLUMN_COUNT:
        return False
    rows = [row + [""] * len(table.names) for row in table.head if len(row) > 1] or [table.names]
    samples = [[row[column] for row in rows] for column in columns]
    if has_fraction(samples[0] + samples[1]):
        return False
    # A wide table to complete has missing values, whereas a long one lists observed entries only.
    missing_fractions = [
        sum(cell in table.missing_markers for cell in sample) / len(sample) for sample in samples
    ]
    # In a column of text ids, and in the column before it, "NA" and "null" are ids.
    for index in (0, 1):
        if any(is_word(cell) for sample in samples[index:2] for cell in sample):
            missing_fractions[index] = samples[index].count("") / len(rows)
    if missing_fractions[0] + missing_fractions[1] >= MAX_MISSING_FRACTION:
        return False
    if len(columns) == 3:
        return missing_fractions[2] < MAX_MISSING_FRACTION or None
    numeric_fractions = (
        fraction
        for fraction, sample in zip(missing_fractions, samples, strict=True)
        if not any(map(is_word, sample))
    )
    return False if sum(0 < fraction < 1 for fraction in numeric_fractions) > 1 else None


def list_candidate_columns(table: Table) -> list[int]:
    """Return the columns that are not empty, ignored, or an unnamed index from pandas or R."""
    all_columns = range(len(table.names))
    ignored = {table.find_column(name) for name in table.options.ignore}
    if table.has_header:
        columns = [column for column in all_columns if not is_index_name(table.names[column])]
    else:
        columns = [column for column in all_columns if any(table.get_sample(column))]
    return [column for column in columns or all_columns if column not in ignored]
