"""Input files of a recommender: interaction events, lists of user ids, and item titles."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.columns import EVENTS, ITEM_PATTERN, USER_PATTERN, plain_name
from altmin.core.errors import InputError
from altmin.core.ids import locate_ids
from altmin.io.formatting import is_word, quote_text
from altmin.io.matrices import ArrayTable
from altmin.io.options import ReadOptions
from altmin.io.tables import features, long
from altmin.io.tables.cells import check_ids, check_values, read_labels, read_numbers, sort_ids
from altmin.io.tables.files import LoadedEntries, open_file, read_observed
from altmin.io.tables.relations import (
    describe_similar_ids,
    match_columns,
    open_relations,
)
from altmin.io.tables.table import Table
from altmin.sampling.validation import CoordinateEntries

# The number of leading rows that `read_ids` searches for a column name.
MAX_HEADER_ROW = 10
_TITLE = r"\w*(title|name)(tokenseq)?"


def read_events(path: Path, options: ReadOptions, use_counts: bool = True) -> LoadedEntries:
    """Read rows of user, item and optional count. Pairs may repeat, and a missing count is NaN."""
    patterns = [f"({pattern})s?" for pattern in EVENTS.patterns]
    table = open_relations(path, replace(options, allow_pattern=True), patterns)
    if isinstance(table, CoordinateEntries):
        return LoadedEntries(table, [f"Read {path.name} as a matrix of counts."])
    if isinstance(table, ArrayTable) and not options.columns:
        return read_observed(path, options)
    columns = long.resolve_table_columns(table, EVENTS, check_layout=True)[: 2 + use_counts]
    cells = table.load_columns(columns)
    encoded_ids = []
    for column in columns[:2]:
        labels, codes = read_labels(cells, column)
        check_ids(table, column, labels, codes)
        ids, indices = sort_ids(labels, codes)
        encoded_ids.append((ids, indices))
        if ids.dtype.kind == "U":
            table.notes += describe_similar_ids(labels)
    counts = np.ones((len(cells), 1), np.float32)
    if columns[2:]:
        counts, is_text = read_numbers(table, cells, columns[2:])
        check_values(table, columns[2:], counts, is_text, "choose other --columns")
        if (counts < 0).any():
            location = table.format_location(int(np.argmax(counts < 0)), columns[2])
            raise InputError(f"{location}: the count is negative. For ratings, omit --implicit.")
        if missing_count := np.isnan(counts).sum():
            table.notes.append(f"Rows without a count, taken as 1: {missing_count:,}.")
    (users, rows), (items, cols) = encoded_ids
    roles = dict(zip(EVENTS.roles, columns, strict=False))
    return LoadedEntries(
        CoordinateEntries(rows, cols, counts[:, 0], (len(users), len(items)), users, items),
        [table.describe_columns("events", roles), *table.notes],
        tuple(table.names[column] for column in columns[:2]),
    )


def read_ids(path: Path, options: ReadOptions, name: str, known_ids: Array) -> list[str]:
    """Return the unique ids in the column `name`, or else in a user id column or the first."""
    pattern = f"{re.escape(plain_name(name))}|({USER_PATTERN})s?|id"
    options = replace(options, header=False)
    table = _open_id_table(path, options)
    if getattr(table, "separator", "") == " ":
        # In a single-column list, a space is part of the id.
        table = _open_id_table(path, replace(options, separator=","))
    rows = [table.names, *table.head[:MAX_HEADER_ROW]]
    header_cells = [
        (header_row, column)
        for header_row, row in enumerate(rows)
        for column, cell in enumerate(row)
        if re.fullmatch(pattern, plain_name(cell)) and locate_ids(known_ids, cell) < 0
    ]
    header_row, column = [*header_cells, (0, 0)][0]
    labels, codes = read_labels(table.load_columns([column]), column)
    ids = [labels[code] for code in dict.fromkeys(codes[header_row:].tolist()) if labels[code]]
    if not ids:
        raise InputError(f"{table.format_source()} lists no users.")
    return ids


def _open_id_table(path: Path, options: ReadOptions) -> Table:
    if not isinstance(table := open_file(path, options), Table):
        raise InputError(f"{path} is a sparse matrix, not a list of ids.")
    return table


def read_titles(path: Path, options: ReadOptions, known_ids: Array, name: str | None) -> Array:
    """Return the title of each of `known_ids` from the column `name`, or "" if it has none."""
    table, id_column = features.open_keyed_table(path, known_ids, options)
    id_columns = [
        column
        for column in match_columns(table, f"({ITEM_PATTERN})s?|id")
        if locate_ids(known_ids, table.get_sample(column)).max() >= 0
    ]
    id_column = [*id_columns, id_column][0]
    other_columns = [column for column in long.list_candidate_columns(table) if column != id_column]
    text_columns = [
        column for column in other_columns if any(map(is_word, table.get_sample(column)))
    ]
    if name:
        candidates = [table.find_column(name)]
    else:
        candidates = [*match_columns(table, _TITLE), *text_columns, *other_columns]
    if not (candidates := [column for column in candidates if column != id_column]):
        raise InputError(
            f"{table.format_source()} must have a column of item ids and a column of titles."
        )
    cells = table.load_columns([id_column, candidates[0]])
    ids = long.IdColumn("", *read_labels(cells, id_column))
    if (indices := ids.locate_in(known_ids)).max() < 0:
        raise InputError(
            f"{table.format_source()}: no id in column {table.format_column(id_column)}, such as "
            f"{quote_text(ids.labels[0])}, is among the items, "
            f"such as {quote_text(str(known_ids[0]))}. "
            "The first column must contain the item ids."
        )
    # The extra element receives unknown ids (index -1). In reverse order, the first title wins.
    titles = np.full(len(known_ids) + 1, "", object)
    title_column = long.IdColumn("", *read_labels(cells, candidates[0]))
    titles[indices[::-1]] = title_column.get_labels()[::-1]
    return titles[:-1]
