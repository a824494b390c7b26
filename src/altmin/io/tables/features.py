"""Feature tables: a column of row or column ids, then numeric, date and categorical columns."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.ids import locate_ids
from altmin.io.formatting import convert_to_ids, format_names, is_word, match_known_ids, quote_text
from altmin.io.options import ReadOptions
from altmin.io.tables.cells import Cells, check_ids, check_values, read_labels, read_numbers
from altmin.io.tables.files import open_file
from altmin.io.tables.header import is_id_name
from altmin.io.tables.table import Table
from altmin.io.tables.wide import is_id_column, is_measurement_column

# The maximum number of indicator features of one categorical column.
MAX_CATEGORIES = 200
# The maximum fraction of text among the non-missing cells of a numeric column.
MAX_TEXT_FRACTION = 0.1
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d(?!\d)")
# The order of day and month is ambiguous in this format, so only the year is used.
_YEAR_LAST = re.compile(r"\d\d?[-/. ](\d\d?|[^\W\d]{3,9})[-/. ]\d{4}")


@dataclass(frozen=True)
class FeatureTable:
    """A feature matrix in which row k of `values` belongs to `ids[k]`."""

    ids: Array
    values: sp.csr_array
    notes: list[str]


def read_features(path: Path, known_ids: Array, options: ReadOptions) -> FeatureTable:
    """Read and encode a feature table, for a matrix axis whose observed ids are `known_ids`."""
    table, id_column = open_keyed_table(path, known_ids, options)
    cells = table.load_columns(range(id_column, len(table.names)))
    ids = _read_ids(table, cells, id_column, known_ids)
    match_count = np.count_nonzero(locate_ids(ids, known_ids) >= 0)
    if not match_count:
        raise InputError(
            f"{table.format_source()}: no id in column {table.format_column(id_column)}, such as "
            f"{quote_text(str(ids[0]))}, is among those of the entries, such as "
            f"{quote_text(str(known_ids[0]))}. The first column must contain the ids."
        )
    columns = list(range(id_column + 1, len(table.names)))
    numbers, is_text = read_numbers(table, cells, columns) if columns else (np.empty(0),) * 2
    blocks = []
    used = []
    unused = []
    for index, column in enumerate(columns):
        block, description = _encode_column(
            table, cells, column, numbers[:, index], is_text[:, index]
        )
        if block is not None:
            blocks.append(sp.csr_array(block))
            used.append(f"{table.format_column(column)} ({description})")
        elif table.names[column] or any(table.get_sample(column)):
            unused.append(f"{table.format_column(column)} ({description})")
    if not blocks:
        detail = f" It has {format_names(unused)}." if unused else ""
        raise InputError(f"{table.format_source()} has no column of numbers or categories.{detail}")
    name = table.format_source(brief=True)
    notes = [
        f"Read {name} as features of {match_count:,} of the {len(known_ids):,} ids with entries, "
        f"and of {len(ids) - match_count:,} more: {format_names(used)}."
    ]
    if unused:
        notes.append(f"Unused columns of {name}: {format_names(unused)}.")
    notes += [f"{name}: {note}" for note in table.notes]
    return FeatureTable(ids, sp.hstack(blocks, "csr", dtype=float), notes)


def open_keyed_table(path: Path, known_ids: Array, options: ReadOptions) -> tuple[Table, int]:
    """Open a table that is keyed by id, and return it with the index of its id column."""
    table = _open_table(path, known_ids, options)
    # pandas and R write an unnamed index column before the ids.
    has_index = table.has_header and not table.names[0] and is_id_name([*table.names, ""][1], [])
    return table, int(has_index)


def _open_table(path: Path, known_ids: Array, options: ReadOptions) -> Table:
    table = open_file(path, options)
    if not isinstance(table, Table):
        raise InputError(f"{path} is a sparse matrix. Expected a table with ids in column 1.")
    first_row, *other_rows = [table.names, *table.head] if table.has_header else table.head
    is_all_text = all(map(is_word, filter(None, first_row)))
    if (
        options.header is not None
        or not is_all_text
        or not any(is_word(row[0]) for row in other_rows)
    ):
        return table
    # In a table of text only, the first row is a header if it has no known id and no category.
    is_repeated = any(
        cell == name != "" for row in other_rows for cell, name in zip(first_row, row, strict=False)
    )
    is_unknown_id = locate_ids(known_ids, first_row[:1])[0] < 0
    header = is_unknown_id and (is_id_name(first_row[0], []) or not is_repeated)
    if header == table.has_header:
        return table
    return _open_table(path, known_ids, replace(options, header=header))


def _read_ids(table: Table, cells: Cells, column: int, known_ids: Array) -> Array:
    labels, codes = read_labels(cells, column)
    check_ids(table, column, labels, codes)
    if len(labels) < len(codes):
        code = int(np.bincount(codes).argmax())
        first, second = map(table.get_line_number, np.flatnonzero(codes == code)[:2].tolist())
        raise InputError(
            f"{table.format_source()}, {table.row_noun}s {first} and {second}: duplicate id "
            f"{quote_text(labels[code])}. Use one row per id, with the id in the first column and "
            "multiple categories as A|B."
        )
    if known_ids.dtype.kind in "iu":
        return convert_to_ids(labels)[codes]
    return np.array(match_known_ids(labels, known_ids))[codes]


def _encode_column(
    table: Table, cells: Cells, column: int, numbers: Array, is_text: Array
) -> tuple[Array | sp.csr_array | None, str]:
    """Return the features of `column`, or None if it is unusable, and a description of its type."""
    number_count = np.count_nonzero(~np.isnan(numbers))
    text_count = np.count_nonzero(is_text)
    if not number_count + text_count:
        return None, "empty"
    is_numeric = text_count <= MAX_TEXT_FRACTION * (number_count + text_count)
    if is_numeric and not is_id_column(table, column):
        no_text = np.zeros((len(numbers), 1), bool)
        check_values(table, [column], numbers[:, None], no_text, "drop the column")
        if not is_measurement_column(table, column, numbers, is_text):
            return None, "ids"
        if text_count:
            row = int(is_text.argmax())
            table.notes.append(
                f"Text in the numeric column {table.format_column(column)} is treated as missing: "
                f"{quote_text(table.get_cell(row, column))} in {table.row_noun} "
                f"{table.get_line_number(row)} ({text_count:,} in total)."
            )
        return _encode_numbers(numbers, "numbers")
    labels, codes = read_labels(cells, column)
    labels = ["" if label in table.missing_markers else label for label in labels]
    if all(map(_DATE.match, filter(None, labels))):
        try:
            days = np.array([label[:10].replace("/", "-") for label in labels], "datetime64[D]")
        except ValueError as error:
            location = f"{table.format_source()}, column {table.format_column(column)}"
            raise InputError(f"{location}: {error}.") from None
        return _encode_numbers(np.where(np.isnat(days), np.nan, days.astype(float))[codes], "dates")
    if all(map(_YEAR_LAST.fullmatch, filter(None, labels))):
        years = np.array([label[-4:] or "nan" for label in labels], float)
        block, description = _encode_numbers(years[codes], "the years of dates")
        return block, description if block is not None else "dates of one year, not as YYYY-MM-DD"
    block, description = _encode_categories(labels, codes)
    if block is None and number_count > text_count > 0 and not is_id_column(table, column):
        example = table.get_cell(int(is_text.argmax()), column)
        description = f"text among numbers, such as {quote_text(example)}"
    return block, description


def _encode_numbers(numbers: Array, description: str) -> tuple[Array | None, str]:
    """Return the mean-imputed `numbers` and a missingness indicator, omitting a constant one."""
    is_missing = np.isnan(numbers)
    features = np.column_stack([np.where(is_missing, np.nanmean(numbers), numbers), is_missing])
    is_varying = np.array([np.nanmin(numbers) < np.nanmax(numbers), is_missing.any()])
    return (features[:, is_varying], description) if is_varying.any() else (None, "constant")


def _encode_categories(labels: list[str], codes: Array) -> tuple[sp.csr_array | None, str]:
    """Return one indicator feature for each category that occurs in several rows but not all."""

    def split_labels(separators: str) -> list[set[str]]:
        return [
            {*map(str.strip, re.split(separators, label.casefold()))} - {""} for label in labels
        ]

    category_sets = split_labels("[|;,]")
    # Split at whitespace too if that reduces the number of categories, unlike for "New York".
    word_sets = split_labels(r"[|;,\s]")
    if len(set().union(*word_sets)) < min(len(set().union(*category_sets)), MAX_CATEGORIES):
        category_sets = word_sets
    counts: Counter[str] = Counter()
    for categories, count in zip(category_sets, np.bincount(codes).tolist(), strict=True):
        counts.update(dict.fromkeys(categories, count))
    if 2 * sum(count == 1 for count in counts.values()) > counts.total():
        return None, "free text or ids"
    repeated = sorted((-count, name) for name, count in counts.items() if 1 < count < len(codes))
    if not repeated:
        return None, "constant"
    feature_indices = {name: index for index, (_, name) in enumerate(repeated[:MAX_CATEGORIES])}
    pairs = [
        (index, feature_indices[name])
        for index, categories in enumerate(category_sets)
        for name in categories & feature_indices.keys()
    ]
    indicators = sp.csr_array(
        (np.ones(len(pairs)), np.transpose(pairs)), (len(labels), len(feature_indices))
    )
    description = "categories" if len(feature_indices) > 1 else "category"
    is_truncated = len(repeated) > len(feature_indices)
    prefix = f"the most frequent {len(feature_indices)} of " if is_truncated else ""
    return indicators[codes], f"{prefix}{len(repeated):,} {description}"
