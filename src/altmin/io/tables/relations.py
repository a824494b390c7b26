"""Tables with two id columns over one set of ids: edge lists and pairwise comparisons."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.columns import EDGES, plain_name
from altmin.core.errors import InputError
from altmin.io.formatting import format_names, is_word, quote_text
from altmin.io.matrices import ArrayTable
from altmin.io.options import ReadOptions
from altmin.io.tables.cells import (
    Cells,
    check_ids,
    check_values,
    read_labels,
    read_numbers,
    sort_ids,
)
from altmin.io.tables.files import open_file
from altmin.io.tables.long import list_candidate_columns, resolve_table_columns
from altmin.io.tables.table import Table
from altmin.sampling.validation import CoordinateEntries

# From this row count on, two ids that occur only in the first row may be column names.
MIN_HEADER_CHECK_ROWS = 10


def open_relations(
    path: Path, options: ReadOptions, roles: Sequence[str]
) -> Table | CoordinateEntries:
    """Open `path`, and treat its first row as a header if two of its cells match `roles`.

    Header detection by cell type cannot distinguish column names from text ids.
    """
    table = open_file(path, options)
    if (
        isinstance(table, CoordinateEntries | ArrayTable)
        or table.has_header
        or options.header is not None
    ):
        return table
    requested_names = {plain_name(name) for name in options.columns if is_word(name)}

    def is_name(column: int) -> bool:
        name, *other_names = map(plain_name, table.get_sample(column))
        # An id such as "node1" matches a role too, but its column has ids with the same stem.
        stem = re.sub(r"(?<=...)[12ab]$", "", name)
        matches = (re.fullmatch(re.escape(stem) + r"(\d*|.)", other) for other in other_names)
        return (name in requested_names or bool(re.fullmatch("|".join(roles), name))) and not any(
            matches
        )

    if sum(map(is_name, range(len(table.names)))) > 1:
        return open_file(path, replace(options, header=True))
    return table


def match_columns(table: Table, pattern: str) -> list[int]:
    """Return the indices of the columns whose normalised name matches `pattern`."""
    return [
        column
        for column in list_candidate_columns(table)
        if re.fullmatch(pattern, plain_name(table.names[column]))
    ]


def get_requested_columns(
    table: Table, min_count: int, max_count: int, description: str
) -> list[int]:
    """Return the indices of the columns in `options.columns`, which may be empty."""
    columns = [table.find_column(name) for name in table.options.columns]
    if columns and not min_count <= len(set(columns)) == len(columns) <= max_count:
        raise InputError(f"--columns needs different columns here: {description}.")
    return columns


def read_endpoints(table: Table, cells: Cells, columns: Sequence[int]) -> tuple[Array, Array]:
    """Return the sorted ids of two `columns`, and indices into them of shape (2, row_count)."""
    code_by_label: dict[str, int] = {}
    codes = []
    for column in columns:
        labels, column_codes = read_labels(cells, column)
        check_ids(table, column, labels, column_codes)
        labels = [unicodedata.normalize("NFC", text) for text in labels]
        codes.append(
            np.array([code_by_label.setdefault(text, len(code_by_label)) for text in labels], int)[
                column_codes
            ]
        )
    ids, endpoints = sort_ids(list(code_by_label), np.array(codes))
    if ids.dtype.kind == "U":
        table.notes += describe_similar_ids(list(code_by_label))
    first_row = [table.get_sample(column)[0] for column in columns]
    may_be_header = (
        not table.has_header and table.options.header is None and all(map(is_word, first_row))
    )
    has_enough_rows = len(cells) >= max(MIN_HEADER_CHECK_ROWS, len(ids))
    if may_be_header and has_enough_rows and not np.isin(endpoints[:, 1:], endpoints[:, 0]).any():
        raise InputError(
            f"{table.format_source()}, {table.row_noun} {table.get_line_number(0)}: "
            f"{quote_text(first_row[0])} and {quote_text(first_row[1])} occur nowhere else. "
            "Pass --header if they are column names, or --no-header if they are data."
        )
    return ids, endpoints


def describe_similar_ids(labels: list[str]) -> list[str]:
    """Return a note on ids that differ only in case, Unicode form or trailing periods."""
    by_normal_form = defaultdict(list)
    for text in labels:
        by_normal_form[unicodedata.normalize("NFKC", text).casefold().rstrip(".")].append(text)
    pairs = [
        " and ".join(map(quote_text, texts[:2])) for texts in by_normal_form.values() if texts[1:]
    ]
    if not pairs:
        return []
    return [f"Ids that look alike, but are treated as distinct: {format_names(pairs, 4)}."]


def read_weights(table: Table, cells: Cells, column: int) -> Array:
    """Parse `column` as weights, which must be non-negative and not missing."""
    values, is_text = read_numbers(table, cells, [column])
    check_values(table, [column], values, is_text, "exclude the column with --ignore")
    weights = values[:, 0]
    if not (is_valid := weights >= 0).all():
        row = int(np.argmin(is_valid))
        cause = "negative" if weights[row] < 0 else "missing"
        raise InputError(f"{table.format_location(row, column)}: the weight is {cause}.")
    return weights


def read_edges(path: Path, options: ReadOptions) -> tuple[CoordinateEntries, list[str]]:
    """Return the entries of a graph's adjacency matrix, and notes on how the file was parsed."""
    table = open_relations(path, replace(options, allow_pattern=True), EDGES.patterns)
    matrix_notes = [f"Read {path.name} as an adjacency matrix."]
    if isinstance(table, CoordinateEntries):
        return table, matrix_notes
    if isinstance(table, ArrayTable) and len(table.names) > 3 and not options.columns:
        matrix = table.to_matrix()
        rows, cols = np.nonzero(matrix)
        return CoordinateEntries(rows, cols, matrix[rows, cols], matrix.shape), matrix_notes
    columns = resolve_table_columns(table, EDGES, check_layout=True)
    is_named = options.columns or all(
        match_columns(table, pattern) for pattern in EDGES.patterns[:2]
    )
    if not is_named and (column_count := len(list_candidate_columns(table))) > 3:
        raise InputError(
            f"{table.format_source()} has {column_count:,} columns, but an edge list has two id "
            "columns and an optional weight column. Select them with --columns."
        )
    cells = table.load_columns(columns)
    ids, endpoints = read_endpoints(table, cells, columns[:2])
    weights = read_weights(table, cells, columns[2]) if columns[2:] else np.ones(len(cells), bool)
    roles = zip(EDGES.roles, columns, strict=False)
    notes = [table.describe_columns("edges", dict(roles)), *table.notes]
    if loop_count := np.count_nonzero(endpoints[0] == endpoints[1]):
        notes.append(f"Skipped self-loops: {loop_count:,}.")
    return CoordinateEntries(endpoints[0], endpoints[1], weights, (len(ids),) * 2, ids, ids), notes


def format_id(name: object, max_length: int = 60) -> str:
    """Return `name` with control characters escaped, truncated to `max_length` characters."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(name))
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
